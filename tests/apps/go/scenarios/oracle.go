package main

import (
	"context"
	"runtime"
	"sync"
)

// oracle WORKERS TRACES: each worker runs that many traces of 20 marks, half of them unsampled.
func oracle(args arguments) {
	var workers sync.WaitGroup
	for worker := range args.number(0) {
		workers.Go(func() {
			for index := range args.number(1) {
				nestedTrace(rootName(worker + index))
				mark(noSpan, required)
			}
		})
	}
	workers.Wait()
}

func nestedTrace(name string) {
	inSpan(noSpan, name, func(root context.Context) {
		markAndYield(root)
		inSpan(root, "query", func(query context.Context) {
			markAndYield(query)
			inSpan(query, "fetch", markAndYield)
			markAndYield(query)
		})
		markAndYield(root)
	})
}

// The yield lets the goroutine resume on another thread, and others run on this one.
func markAndYield(ctx context.Context) {
	for range 4 {
		mark(ctx, required)
	}
	runtime.Gosched()
}

// control makes a call that must be found, on a goroutine with no history.
func control() {
	onNewGoroutine(func() {
		inSpan(noSpan, "control", func(ctx context.Context) { mark(ctx, required) })
	})
}

// probe makes a call for a test that waits for tracing to begin.
func probe(arguments) {
	inSpan(noSpan, "probe", markOptional)
}

func markOptional(ctx context.Context) { mark(ctx, optional) }

func onNewGoroutine(work func()) {
	var group sync.WaitGroup
	group.Go(work)
	group.Wait()
}
