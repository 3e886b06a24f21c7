// Checkout makes one trace, exports it by OTLP as each span ends, prints its id and exits.
// Its argument is the exporter's protocol: grpc or http/protobuf.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracegrpc"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

func main() {
	if len(os.Args) != 2 || os.Getenv("OTEL_EXPORTER_OTLP_ENDPOINT") == "" {
		log.Fatal("usage: OTEL_EXPORTER_OTLP_ENDPOINT=URL checkout grpc|http/protobuf")
	}
	if err := checkout(context.Background(), os.Args[1]); err != nil {
		log.Fatal(err)
	}
}

func newExporter(ctx context.Context, protocol string) (sdktrace.SpanExporter, error) {
	if protocol == "grpc" {
		return otlptracegrpc.New(ctx)
	}
	return otlptracehttp.New(ctx)
}

func checkout(ctx context.Context, protocol string) error {
	exporter, err := newExporter(ctx, protocol)
	if err != nil {
		return err
	}
	provider := sdktrace.NewTracerProvider(
		sdktrace.WithSyncer(exporter),
		sdktrace.WithResource(resource.NewSchemaless(attribute.String("service.name", "checkout"))),
	)
	tracer := provider.Tracer("checkout")

	orderCtx, order := tracer.Start(ctx, "place order")
	_, save := tracer.Start(orderCtx, "save order")
	err = os.WriteFile("order.db", []byte("one order"), 0o644)
	save.End()
	order.End()
	if err != nil {
		return err
	}
	fmt.Println(order.SpanContext().TraceID())
	return provider.Shutdown(ctx)
}
