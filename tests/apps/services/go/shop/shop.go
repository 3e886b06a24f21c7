// Package shop has what the services share: the SDK's usual set-up, and how they meet a test.
package shop

import (
	"context"
	"fmt"
	"hash/crc32"
	"log"
	"net"
	"net/http"
	"time"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/propagation"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
)

// StartTelemetry installs a provider that exports as the OTEL_* variables say.
func StartTelemetry() {
	exporter := Must(otlptracehttp.New(context.Background()))
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter)))
	otel.SetTextMapPropagator(propagation.TraceContext{})
}

// Listen takes a free port on loopback.
func Listen() net.Listener {
	return Must(net.Listen("tcp", "127.0.0.1:0"))
}

// ServeOrders answers POST /orders/{tag} until the process is killed.
func ServeOrders(order http.HandlerFunc) {
	routes := http.NewServeMux()
	routes.Handle("POST /orders/{tag}", order)
	listener := Listen()
	log.Printf("listening on http://%s", listener.Addr())
	fmt.Println("ready")
	Check(http.Serve(listener, otelhttp.NewHandler(routes, "orders")))
}

// Check ends the process on an error.
func Check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Must is Check for a call that has a result.
func Must[T any](value T, err error) T {
	Check(err)
	return value
}

// Stock is the work behind a multiplexed call. It takes a time that depends on the tag, so that
// replies overtake each other, and answers with the tag.
func Stock(tag string) string {
	time.Sleep(time.Duration(crc32.ChecksumIEEE([]byte(tag))%8) * time.Millisecond)
	return tag
}
