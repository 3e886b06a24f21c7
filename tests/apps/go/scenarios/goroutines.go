package main

// Ordinary code in which the goroutine's innermost open span is the wrong parent.

import (
	"context"
	"fmt"
	"sync"

	"go.opentelemetry.io/otel/trace"
)

// A producer starts a span for each message, and the sender ends it.
func handedOver(arguments) {
	onNewGoroutine(func() {
		for range 5 {
			message, span := tracer.Start(noSpan, "publish")
			mark(noSpan, optional)
			onNewGoroutine(func() {
				markOptional(message)
				span.End()
			})
			mark(noSpan, optional)
		}
		inSpan(noSpan, "request", func(request context.Context) {
			_, span := tracer.Start(request, "publish")
			markOptional(request)
			onNewGoroutine(func() { span.End() })
			markOptional(request)
		})
	})
}

func neverEnded(arguments) {
	onNewGoroutine(func() {
		inSpan(noSpan, "request", func(request context.Context) {
			tracer.Start(request, "leaked child")
			markOptional(request)
		})
		mark(noSpan, optional)
		tracer.Start(noSpan, "leaked root")
		mark(noSpan, optional)
		inSpan(noSpan, "unsampled request", markOptional)
		inSpan(noSpan, "next request", markOptional)
		mark(noSpan, optional)
	})
}

// A consumer's batch span lies around the spans of messages that their producers did not sample.
func unsampledInside(arguments) {
	consumeBatch(0)
}

// The same, with messages of other sampled traces.
func otherTraceInside(arguments) {
	consumeBatch(trace.FlagsSampled)
}

func consumeBatch(flags trace.TraceFlags) {
	for round := range byte(3) {
		inSpan(noSpan, "batch", func(batch context.Context) {
			markOptional(batch)
			for index := range byte(3) {
				producer := remoteParent(round, index, flags)
				inSpan(producer, "message", markOptional)
				markOptional(batch)
			}
		})
	}
}

func remoteParent(round, index byte, flags trace.TraceFlags) context.Context {
	return trace.ContextWithRemoteSpanContext(noSpan, trace.NewSpanContext(trace.SpanContextConfig{
		TraceID:    trace.TraceID{1, round, index},
		SpanID:     trace.SpanID{1, round, index},
		TraceFlags: flags,
		Remote:     true,
	}))
}

// A span for each message, named for its topic and ended by defer; the work comes after the loop.
func topics(arguments) {
	consume := func(parent func(byte) context.Context) {
		var messages []context.Context
		for index := range byte(2) {
			message, span := tracer.Start(parent(index), fmt.Sprint("topic ", index))
			defer span.End()
			messages = append(messages, message)
		}
		for _, message := range messages {
			markOptional(message)
		}
	}
	consume(func(index byte) context.Context { return remoteParent(9, index, trace.FlagsSampled) })
	consume(func(byte) context.Context { return noSpan })
}

// A sampled request carries an item with an unsampled context of its own.
func pushedBatch(arguments) {
	inSpan(noSpan, "push", func(context.Context) {
		inSpan(remoteParent(8, 0, 0), "item", markOptional)
	}, trace.WithSpanKind(trace.SpanKindServer))
}

// many-open COUNT: that many goroutines have a span open at once.
func manyOpen(args arguments) {
	var started, ended sync.WaitGroup
	started.Add(args.number(0))
	for range args.number(0) {
		ended.Go(func() {
			inSpan(noSpan, "request", func(request context.Context) {
				started.Done()
				started.Wait()
				mark(request, required)
			})
		})
	}
	ended.Wait()
}

// many-handed-over COUNT: a slow request lasts while that many short goroutines hand a span over.
func manyHandedOver(args arguments) {
	inSpan(noSpan, "slow request", func(request context.Context) {
		mark(request, required)
		onNewGoroutine(func() {
			for range args.number(0) {
				var span trace.Span
				onNewGoroutine(func() { _, span = tracer.Start(noSpan, "publish") })
				span.End()
			}
		})
		mark(request, required)
	})
}

// server-spans COUNT: the process looks like one that only ever serves requests.
func serverSpans(args arguments) {
	for index := range args.number(0) {
		inSpan(noSpan, rootName(index), func(ctx context.Context) { mark(ctx, required) },
			trace.WithSpanKind(trace.SpanKindServer))
	}
}

func recordOnly(arguments) {
	inSpan(noSpan, "record-only request", markOptional)
	inSpan(noSpan, "batch", func(context.Context) {
		inSpan(noSpan, "record-only message", markOptional)
	})
}

// Spans are started in a loop, worked on in turn, and ended in either order.
func siblings(arguments) {
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}, {1, 2, 0}} {
		inSpan(noSpan, "batch", func(batch context.Context) {
			sendAll(batch, order)
			markOptional(batch)
		})
		sendAll(noSpan, order)
	}
}

func sendAll(parent context.Context, endOrder []int) {
	sends := make([]context.Context, len(endOrder))
	for index := range sends {
		sends[index], _ = tracer.Start(parent, "send")
	}
	for _, index := range endOrder {
		markOptional(sends[index])
		trace.SpanFromContext(sends[index]).End()
	}
}

// The first request starts a worker, which serves later requests too, while the first is still
// open and after its end.
func sharedGoroutine(arguments) {
	jobs, finished := make(chan context.Context), make(chan struct{})
	defer close(jobs)
	submit := func(ctx context.Context) {
		jobs <- ctx
		<-finished
	}
	inSpan(noSpan, "first request", func(first context.Context) {
		go func() {
			for job := range jobs {
				markOptional(job)
				finished <- struct{}{}
			}
		}()
		submit(first)
		onNewGoroutine(func() { inSpan(noSpan, "concurrent request", submit) })
	})
	for index := range 4 {
		inSpan(noSpan, rootName(index), submit)
		submit(noSpan)
	}
}
