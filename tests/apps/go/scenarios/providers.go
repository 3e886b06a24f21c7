package main

import (
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/trace/noop"
)

// Where a provider is kept decides whether its service can be read before it makes a span.
func init() {
	scenarios["global-provider"] = func(args arguments) { otel.SetTracerProvider(newProvider(args[0])) }
	scenarios["drop-tracer"] = func(arguments) { tracer = noop.Tracer{} }
}
