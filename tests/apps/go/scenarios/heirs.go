package main

// Goroutines and processes that are started in a span.

import (
	"bufio"
	"context"
	"io"
	"os/exec"
	"runtime"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/trace"
	"golang.org/x/sync/errgroup"
)

// fan-out WORKERS REQUESTS: each worker serves that many requests in turn, with help from new goroutines.
func fanOut(args arguments) {
	var workers sync.WaitGroup
	for range args.number(0) {
		workers.Go(func() {
			for index := range args.number(1) {
				inSpan(noSpan, rootName(index), func(request context.Context) {
					// It may wake on another processor, which has other ids to give.
					time.Sleep(time.Microsecond)
					inEachKindOfGoroutine(request)
					inSpan(request, "step", inEachKindOfGoroutine)
				}, trace.WithSpanKind(trace.SpanKindServer))
			}
		})
	}
	workers.Wait()
}

func inEachKindOfGoroutine(ctx context.Context) {
	onNewGoroutine(func() { mark(ctx, required) })
	var waiting sync.WaitGroup
	waiting.Go(func() {
		mark(ctx, required)
		inSpan(ctx, "own span", func(own context.Context) { mark(own, required) })
		mark(ctx, required)
	})
	var group errgroup.Group
	group.Go(func() error {
		mark(ctx, required)
		return nil
	})
	check(group.Wait())
	waiting.Wait()
}

// paused starts a goroutine that makes its call, and ends, only when the result is called.
func paused(ctx context.Context, duty duty) func() {
	resume, finished := make(chan struct{}), make(chan struct{})
	go func() {
		<-resume
		mark(ctx, duty)
		close(finished)
	}()
	return func() {
		close(resume)
		<-finished
		runtime.Gosched()
	}
}

// Each request's goroutine does all its work during the next request of the same parent.
func stragglers(arguments) {
	previous := paused(noSpan, optional)
	for index := range 200 {
		inSpan(noSpan, rootName(index/2), func(request context.Context) {
			previous()
			previous = paused(request, optional)
		})
	}
	previous()
}

// A goroutine works for the request while its parent has gone on to a child span.
func olderThanChild(arguments) {
	inSpan(noSpan, "request", func(request context.Context) {
		work := paused(request, required)
		inSpan(request, "step", func(context.Context) { work() })
	})
}

// A consumer starts a goroutine for each message, which continues its producer's trace.
func goroutinePerMessage(arguments) {
	inSpan(noSpan, "batch", func(context.Context) {
		for index := range byte(4) {
			onNewGoroutine(func() {
				inSpan(remoteParent(7, index, trace.TraceFlags(index%2)), "message", markOptional)
			})
		}
	})
}

// A worker that is born in one request serves another, and then waits for good.
func idleWorker(arguments) {
	jobs, finished := make(chan context.Context), make(chan struct{})
	inSpan(noSpan, "first request", func(context.Context) {
		go func() {
			for job := range jobs {
				markOptional(job)
				finished <- struct{}{}
			}
		}()
		onNewGoroutine(func() {
			inSpan(noSpan, "concurrent request", func(request context.Context) {
				jobs <- request
				<-finished
			})
		})
	})
}

// many-heirs COUNT: one span starts that many goroutines in turn.
func manyHeirs(args arguments) {
	inSpan(noSpan, "consumer", func(consumer context.Context) {
		for range args.number(0) {
			onNewGoroutine(func() { mark(consumer, required) })
		}
	})
}

// subprocesses COUNT: that many requests at once each run a shell, which runs a command.
func subprocesses(args arguments) {
	var requests sync.WaitGroup
	for index := range args.number(0) {
		requests.Go(func() {
			inSpan(noSpan, rootName(index), func(request context.Context) {
				run := func() { _ = exec.Command("sh", "-c", `cat "$0"; true`, markPath(request, required)).Run() }
				run()
				onNewGoroutine(run)
			})
		})
	}
	requests.Wait()
}

func lingeringSubprocess(arguments) {
	var finish func()
	inSpan(noSpan, "request", func(request context.Context) {
		script := `cat "$0"; echo; read line; cat "$1"; true`
		shell := exec.Command("sh", "-c", script, markPath(request, required), markPath(noSpan, optional))
		input, output := must(shell.StdinPipe()), must(shell.StdoutPipe())
		check(shell.Start())
		must(bufio.NewReader(output).ReadByte())
		finish = func() {
			check(input.Close())
			check(shell.Wait())
		}
	})
	inSpan(noSpan, "next request", func(context.Context) { finish() })
}

// The first request starts a helper, which works for another while the first is open. Another helper is its own.
func helperProcess(arguments) {
	const script = `while read path; do cat "$path"; echo; done`
	helper := exec.Command("sh", "-c", script)
	input, output := must(helper.StdinPipe()), must(helper.StdoutPipe())
	inSpan(noSpan, "first request", func(first context.Context) {
		check(helper.Start())
		must(io.WriteString(input, markPath(noSpan, optional)+"\n"))
		must(output.Read(make([]byte, 1)))

		own := exec.Command("sh", "-c", script)
		own.Stdin = strings.NewReader(markPath(first, required) + "\n")
		check(own.Run())
	})
	check(input.Close())
	check(helper.Wait())
}
