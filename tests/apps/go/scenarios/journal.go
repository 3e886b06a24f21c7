package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"sync"
	"time"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

// What the agent has to do with a mark.
type duty string

const (
	required duty = "required" // report it under the parent that it spells
	optional duty = "optional" // that, or stay silent
)

// mark opens a missing file whose path spells the span that the call belongs to. A call that
// belongs to no sampled span spells "forbidden".
func mark(ctx context.Context, duty duty) {
	open(markPath(ctx, duty))
}

// markPath gives such a path, which the caller has opened once.
func markPath(ctx context.Context, duty duty) string {
	span := trace.SpanContextFromContext(ctx)
	if !span.IsSampled() {
		duty = "forbidden"
	}
	path := fmt.Sprintf("/kernspan-mark/%s/%s/%s", duty, span.TraceID(), span.SpanID())
	journal.count(path)
	return path
}

// recorder keeps spans and marks in memory, so that it makes no system calls inside a span.
type recorder struct {
	lock  sync.Mutex
	spans []sdktrace.ReadOnlySpan
	marks map[string]int
}

var journal = recorder{marks: map[string]int{}}

func (r *recorder) count(path string) {
	r.lock.Lock()
	defer r.lock.Unlock()
	r.marks[path]++
}

func (r *recorder) OnStart(_ context.Context, span sdktrace.ReadWriteSpan) {
	if span.SpanContext().IsSampled() {
		r.lock.Lock()
		defer r.lock.Unlock()
		r.spans = append(r.spans, span)
	}
}

func (*recorder) OnEnd(sdktrace.ReadOnlySpan)      {}
func (*recorder) Shutdown(context.Context) error   { return nil }
func (*recorder) ForceFlush(context.Context) error { return nil }

func (r *recorder) write() {
	r.lock.Lock()
	defer r.lock.Unlock()
	now := steadyNow()
	spans := []map[string]any{}
	for _, span := range r.spans {
		entry := map[string]any{
			"trace": span.SpanContext().TraceID().String(),
			"id":    span.SpanContext().SpanID().String(),
			"name":  span.Name(),
			"start": span.StartTime().UnixNano(),
		}
		if !span.EndTime().IsZero() {
			entry["end"] = now.Add(span.EndTime().Sub(now)).UnixNano()
		}
		for _, attribute := range span.Attributes() {
			if attribute.Key == payloadKey {
				entry["payload"] = attribute.Value.AsInt64()
			}
		}
		spans = append(spans, entry)
	}
	text := must(json.Marshal(map[string]any{"spans": spans, "marks": r.marks}))
	check(os.WriteFile("journal.json", text, 0o644))
}

// steadyNow returns, of several times, the one whose wall and monotonic readings lie closest.
//
// time.Now takes one after the other, and the SDK derives a span's end from the pair at its start.
// A thread preempted between the two makes the end's wall time early by milliseconds, so the
// journal converts the end's monotonic reading itself.
func steadyNow() time.Time {
	best := time.Now()
	for range 10 {
		if next := time.Now(); next.UnixNano()-best.UnixNano() > int64(next.Sub(best)) {
			best = next
		}
	}
	return best
}
