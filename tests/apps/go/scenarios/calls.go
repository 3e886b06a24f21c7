package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
)

// writes COUNT: that many writes of 7 bytes to one file, in one span.
func writes(args arguments) {
	file := must(os.Create("writes.log"))
	defer file.Close()
	inSpan(noSpan, "writes", func(context.Context) {
		for range args.number(0) {
			must(file.WriteString("1234567"))
		}
	})
}

// connect ADDRESS: sends 11 bytes there.
func connect(args arguments) {
	inSpan(noSpan, "connect", func(context.Context) {
		connection := must(net.Dial("tcp", args[0]))
		defer connection.Close()
		must(connection.Write(make([]byte, 11)))
	})
}

// Each span is named after its provider's service.
func twoProviders(arguments) {
	services := []string{"billing", "shipping"}
	for _, service := range services {
		tracer := newProvider(service).Tracer("scenarios")
		ctx, span := tracer.Start(noSpan, service)
		mark(ctx, required)
		span.End()
	}
}

// block stays in a call, inside a span, until the process is killed.
func block(arguments) {
	var pipe [2]int
	check(syscall.Pipe(pipe[:]))
	inSpan(noSpan, "block", func(context.Context) {
		fmt.Println("done")
		for {
			_, _ = syscall.Read(pipe[0], make([]byte, 1))
		}
	})
}

func replaceProcess(arguments) {
	command := strings.Split(os.Getenv("APP_SUCCESSOR"), "\n")
	inSpan(noSpan, "exec", func(context.Context) {
		check(syscall.Exec(command[0], command, os.Environ()))
	})
}
