package main

import (
	"cmp"
	"context"
	"os"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

var (
	// APP_SERVICE is this application's own setting, so the agent sees a name set in code.
	provider = newProvider(cmp.Or(os.Getenv("APP_SERVICE"), "go-scenarios"))
	tracer   = provider.Tracer("scenarios")
	noSpan   = context.Background()
)

func newProvider(service string) *sdktrace.TracerProvider {
	return sdktrace.NewTracerProvider(
		sdktrace.WithSampler(sdktrace.ParentBased(samplerByName{})),
		sdktrace.WithSpanProcessor(&journal),
		sdktrace.WithResource(resource.NewSchemaless(
			attribute.String("service.name", service),
			attribute.String("service.version", "1.2.3"),
			attribute.String("deployment.environment.name", "staging"),
		)),
	)
}

// samplerByName lets a root span's name choose its sampling decision.
type samplerByName struct{}

func (samplerByName) ShouldSample(span sdktrace.SamplingParameters) sdktrace.SamplingResult {
	switch {
	case strings.HasPrefix(span.Name, "unsampled"):
		return sdktrace.SamplingResult{Decision: sdktrace.Drop}
	case strings.HasPrefix(span.Name, "record-only"):
		return sdktrace.SamplingResult{Decision: sdktrace.RecordOnly}
	}
	return sdktrace.SamplingResult{Decision: sdktrace.RecordAndSample}
}

func (samplerByName) Description() string { return "by name" }

func inSpan(parent context.Context, name string, work func(context.Context), options ...trace.SpanStartOption) {
	ctx, span := tracer.Start(parent, name, options...)
	defer span.End()
	work(ctx)
}

// rootName makes every second trace an unsampled one.
func rootName(index int) string {
	if index%2 == 1 {
		return "unsampled request"
	}
	return "request"
}
