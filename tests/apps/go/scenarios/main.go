// Scenarios is an application on the official SDK that does what a test asks of it.
//
// With arguments, it runs that one scenario and exits. Otherwise it prints "ready", runs a
// scenario for each line of its input, and answers each with a line that starts with "done".
// On its way out it writes journal.json in the working directory.
package main

import (
	"bufio"
	"fmt"
	"log"
	"os"
	"runtime"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/sdk"
)

// The words after a scenario's name.
type arguments []string

func (a arguments) number(index int) int {
	return must(strconv.Atoi(a[index]))
}

var scenarios = map[string]func(arguments){
	"build":   describeBuild,
	"pid":     func(arguments) { answer = strconv.Itoa(os.Getpid()) },
	"control": func(arguments) { control() },
	"probe":   probe,
	"oracle":  oracle,

	"handed-over":        handedOver,
	"never-ended":        neverEnded,
	"unsampled-inside":   unsampledInside,
	"other-trace-inside": otherTraceInside,
	"server-spans":       serverSpans,
	"topics":             topics,
	"pushed-batch":       pushedBatch,
	"many-open":          manyOpen,
	"many-handed-over":   manyHandedOver,
	"record-only":        recordOnly,
	"siblings":           siblings,
	"shared-goroutine":   sharedGoroutine,
	"span-around-serve":  spanAroundServe,
	"unread-body":        unreadBody,
	"pooled-connection":  pooledConnection,
	"keep-alive":         keepAlive,
	"multiplexed":        multiplexed,
	"keep-alive-tls":     keepAliveTLS,
	"pipelined":          pipelined,
	"hijacked":           hijacked,
	"subscriber":         subscriber,
	"timeout-handler":    timeoutHandler,
	"two-open-replies":   twoOpenReplies,

	"fan-out":               fanOut,
	"stragglers":            stragglers,
	"older-than-child":      olderThanChild,
	"goroutine-per-message": goroutinePerMessage,
	"idle-worker":           idleWorker,
	"many-heirs":            manyHeirs,
	"helper-process":        helperProcess,
	"subprocesses":          subprocesses,
	"lingering-subprocess":  lingeringSubprocess,

	"writes":        writes,
	"connect":       connect,
	"uring":         uring,
	"two-providers": twoProviders,
	"block":         block,
	"exec":          replaceProcess,
}

// What follows "done" in the answer to the running scenario.
var answer string

func main() {
	if len(os.Args) > 1 {
		run(os.Args[1:])
	} else {
		fmt.Println("ready")
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			answer = ""
			run(strings.Fields(input.Text()))
			fmt.Println("done", answer)
		}
	}
	journal.write()
}

func run(words []string) {
	scenario, known := scenarios[words[0]]
	if !known {
		log.Fatalf("no scenario is named %q", words[0])
	}
	scenario(words[1:])
}

func describeBuild(arguments) {
	answer = fmt.Sprint(runtime.Version(), " ", sdk.Version(), " ", callsFromC)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
