package main

// HTTP traffic in which a connection's last user is the wrong parent. Each request has a body
// size of its own, which its root span states, so a call's byte count tells whose it is.

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"
)

const (
	payloadKey = attribute.Key("payload")
	// Sizes are multiples of this, which is more than a message's headers take.
	payloadStep = 500
	// The largest body still fits one of net/http's buffers.
	requestCount = 6
)

var instrumentation = []otelhttp.Option{
	otelhttp.WithTracerProvider(provider),
	otelhttp.WithPropagators(propagation.TraceContext{}),
	otelhttp.WithSpanNameFormatter(func(operation string, _ *http.Request) string {
		return cmp.Or(operation, "post")
	}),
}

func echo(response http.ResponseWriter, request *http.Request) {
	body := must(io.ReadAll(request.Body))
	markOptional(request.Context())
	response.Header().Set("Content-Length", strconv.Itoa(len(body)))
	must(response.Write(body))
}

func listen() (net.Listener, string) {
	listener := must(net.Listen("tcp", "127.0.0.1:0"))
	return listener, "http://" + listener.Addr().String()
}

func serve(server *http.Server) string {
	listener, url := listen()
	go server.Serve(listener)
	return url
}

func tracedClient(protocols *http.Protocols) *http.Client {
	transport := &http.Transport{Protocols: protocols}
	return &http.Client{Transport: otelhttp.NewTransport(transport, instrumentation...)}
}

func post(ctx context.Context, client *http.Client, url string, size int) *http.Response {
	body := bytes.NewReader(make([]byte, size))
	return must(client.Do(must(http.NewRequestWithContext(ctx, http.MethodPost, url, body))))
}

func drain(response *http.Response) {
	must(io.Copy(io.Discard, response.Body))
	check(response.Body.Close())
}

// inRequest runs work in the trace with that index, and gives it the trace's body size.
func inRequest(index int, work func(ctx context.Context, size int)) {
	size := (index + 1) * payloadStep
	inSpan(noSpan, rootName(index), func(ctx context.Context) { work(ctx, size) },
		trace.WithAttributes(payloadKey.Int(size)))
}

func postInTurn(client *http.Client, url string) {
	for index := range requestCount {
		inRequest(index, func(ctx context.Context, size int) {
			drain(post(ctx, client, url, size))
			markOptional(ctx)
		})
	}
}

// A span in main is open for as long as the server runs.
func spanAroundServe(arguments) {
	listener, url := listen()
	server := &http.Server{Handler: http.HandlerFunc(echo)}
	var serving sync.WaitGroup
	serving.Go(func() {
		inSpan(noSpan, "main", func(context.Context) { _ = server.Serve(listener) })
	})
	postInTurn(tracedClient(nil), url)
	check(server.Close())
	serving.Wait()
}

// otelhttp ends a client span only when the body is read or closed.
func unreadBody(arguments) {
	url := serve(&http.Server{Handler: http.HandlerFunc(echo)})
	client := tracedClient(nil)
	for index := range requestCount {
		inRequest(index, func(ctx context.Context, size int) {
			response := post(ctx, client, url, size)
			markOptional(ctx)
			if index < requestCount/2 {
				check(response.Body.Close())
			}
			markOptional(ctx)
		})
		mark(noSpan, optional)
	}
}

func pooledConnection(arguments) {
	postInTurn(tracedClient(nil), serve(&http.Server{Handler: http.HandlerFunc(echo)}))
}

func tracedEcho() http.Handler {
	handler := func(response http.ResponseWriter, request *http.Request) {

		trace.SpanFromContext(request.Context()).SetAttributes(payloadKey.Int64(request.ContentLength))
		mark(request.Context(), required)
		echo(response, request)
	}
	return otelhttp.NewHandler(http.HandlerFunc(handler), "echo", instrumentation...)
}

// One connection's goroutine serves sampled and unsampled requests in turn.
func keepAlive(arguments) {
	postInTurn(tracedClient(nil), serve(&http.Server{Handler: tracedEcho()}))
}

// The same through TLS, on a connection that an unsampled request opens: a handshake has sizes of its own.
func keepAliveTLS(arguments) {
	server := httptest.NewUnstartedServer(tracedEcho())
	server.StartTLS()
	transport := server.Client().Transport.(*http.Transport)
	transport.TLSClientConfig.DynamicRecordSizingDisabled = true
	client := &http.Client{Transport: otelhttp.NewTransport(transport, instrumentation...)}
	inSpan(noSpan, "unsampled request", func(ctx context.Context) {
		// Records grow to their full size once 128 KiB have been sent.
		drain(post(ctx, client, server.URL, 1<<18))
	})
	postInTurn(client, server.URL)
}

// The server finds each next request in its buffer, with no read between two responses.
func pipelined(arguments) {
	address := strings.TrimPrefix(serve(&http.Server{Handler: tracedEcho()}), "http://")
	connection := must(net.Dial("tcp", address))
	defer connection.Close()
	var requests bytes.Buffer
	for index := range 3 {
		size := (index + 1) * payloadStep
		fmt.Fprintf(&requests, "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n", size)
		fmt.Fprintf(&requests, "traceparent: 00-%032x-%016x-%02x\r\n\r\n%*s", size, size, 1-index%2, size, "")
	}
	must(connection.Write(requests.Bytes()))
	responses := bufio.NewReader(connection)
	for range 3 {
		drain(must(http.ReadResponse(responses, nil)))
	}
}

// A handler takes its connection over, and has a server span for some of the messages on it.
func hijacked(arguments) {
	finished := make(chan struct{})
	url := serve(&http.Server{Handler: http.HandlerFunc(func(response http.ResponseWriter, _ *http.Request) {
		taken, _, err := http.NewResponseController(response).Hijack()
		check(err)
		for index := range requestCount {
			inSpan(noSpan, rootName(index), func(context.Context) {}, trace.WithSpanKind(trace.SpanKindServer))
			must(taken.Write(make([]byte, payloadStep)))
		}
		close(finished)
	})})
	client := must(net.Dial("tcp", strings.TrimPrefix(url, "http://")))
	defer client.Close()
	must(io.WriteString(client, "GET / HTTP/1.1\r\nHost: a\r\n\r\n"))
	<-finished
}

// An unsampled publisher writes to the response of a sampled subscriber.
func subscriber(arguments) {
	subscribers, published := make(chan http.ResponseWriter), make(chan struct{})
	handler := otelhttp.NewHandler(http.HandlerFunc(func(response http.ResponseWriter, _ *http.Request) {
		subscribers <- response
		<-published
	}), "subscribe", instrumentation...)
	url := serve(&http.Server{Handler: handler})
	var client sync.WaitGroup
	client.Go(func() { drain(must(http.Get(url))) })
	inRequest(1, func(_ context.Context, size int) {
		response := <-subscribers
		must(response.Write(make([]byte, size)))
		check(http.NewResponseController(response).Flush())
	})
	close(published)
	client.Wait()
}

// TimeoutHandler runs the handler on a goroutine of its own.
func timeoutHandler(arguments) {
	handler := http.TimeoutHandler(http.HandlerFunc(func(_ http.ResponseWriter, request *http.Request) {
		mark(request.Context(), required)
	}), time.Minute, "")
	postInTurn(tracedClient(nil), serve(&http.Server{Handler: otelhttp.NewHandler(handler, "echo", instrumentation...)}))
}

// A request sends twice before it reads either reply.
func twoOpenReplies(arguments) {
	url := serve(&http.Server{Handler: http.HandlerFunc(echo)})
	client := tracedClient(nil)
	inRequest(0, func(ctx context.Context, size int) {
		first, second := post(ctx, client, url, size), post(ctx, client, url, size)
		drain(first)
		drain(second)
		mark(ctx, required)
	})
}

// All requests are in flight at once on one HTTP/2 connection.
func multiplexed(arguments) {
	var protocols http.Protocols
	protocols.SetUnencryptedHTTP2(true)
	var arrived, answered sync.WaitGroup
	handler := func(response http.ResponseWriter, request *http.Request) {
		if request.ProtoMajor != 2 {
			log.Fatal("the request came by ", request.Proto)
		}
		arrived.Done()
		arrived.Wait()
		echo(response, request)
	}
	traced := otelhttp.NewHandler(http.HandlerFunc(handler), "echo", instrumentation...)
	url := serve(&http.Server{Handler: traced, Protocols: &protocols})
	client := tracedClient(&protocols)

	// The first request opens the connection that the others share.
	arrived.Add(1)
	inSpan(noSpan, "first request", func(ctx context.Context) { drain(post(ctx, client, url, 1)) })
	arrived.Add(requestCount)
	for index := range requestCount {
		answered.Go(func() {
			inRequest(index, func(ctx context.Context, size int) { drain(post(ctx, client, url, size)) })
		})
	}
	answered.Wait()
}
