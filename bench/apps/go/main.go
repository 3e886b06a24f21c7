// The Go server under test: server FILE. It prints its port; OTEL_* variables set up the SDK.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"

	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

func main() {
	exporter, err := otlptracehttp.New(context.Background())
	if err != nil {
		log.Fatal(err)
	}
	tracer := sdktrace.NewTracerProvider(sdktrace.WithBatcher(exporter)).Tracer("bench")

	handle := func(route string, body func() ([]byte, error)) {
		http.HandleFunc(route, func(response http.ResponseWriter, request *http.Request) {
			_, span := tracer.Start(request.Context(), route, trace.WithSpanKind(trace.SpanKindServer))
			defer span.End()
			reply, err := body()
			if err != nil {
				http.Error(response, err.Error(), http.StatusInternalServerError)
				return
			}
			response.Write(reply)
		})
	}
	handle("GET /reply", func() ([]byte, error) { return []byte("ok\n"), nil })
	handle("GET /file", func() ([]byte, error) { return os.ReadFile(os.Args[1]) })

	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(listener.Addr().(*net.TCPAddr).Port)
	log.Fatal(http.Serve(listener, nil))
}
