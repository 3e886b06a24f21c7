// Relay answers each order after a call on a multiplexed connection. The argument is the protocol:
// grpc, to a server in this process, or h2, to APP_DOWNSTREAM.
//
// The first client connects before any request. Now and then a request makes a new one, which the
// requests after it share.
package main

import (
	"context"
	"io"
	"net/http"
	"os"
	"strings"
	"sync/atomic"

	"go.opentelemetry.io/contrib/instrumentation/google.golang.org/grpc/otelgrpc"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"kernspan.test/services/shop"
)

const requestsPerClient = 60

// A client sends a tag, and returns the reply.
type client func(ctx context.Context, tag string) string

func main() {
	shop.StartTelemetry()
	newClient := newHTTP2Client
	if os.Args[1] == "grpc" {
		address := serveGRPC()
		newClient = func() client { return newGRPCClient(address) }
	}
	var shared atomic.Pointer[client]
	shared.Store(new(newClient()))
	(*shared.Load())(context.Background(), "warm-up")

	var served atomic.Int64
	shop.ServeOrders(func(response http.ResponseWriter, request *http.Request) {
		tag := request.PathValue("tag")
		body := shop.Must(io.ReadAll(request.Body))
		if served.Add(1)%requestsPerClient == 0 {
			shared.Store(new(newClient()))
		}
		stock := (*shared.Load())(request.Context(), tag)
		mark(tag)
		shop.Must(response.Write(append(body, stock...)))
	})
}

// mark makes a call that names its request.
func mark(tag string) {
	_, _ = os.Stat("/kernspan-mark/" + tag)
}

func newHTTP2Client() client {
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	traced := http.Client{Transport: otelhttp.NewTransport(transport)}
	return func(ctx context.Context, tag string) string {
		url := os.Getenv("APP_DOWNSTREAM") + "/stock"
		request := shop.Must(http.NewRequestWithContext(ctx, "POST", url, strings.NewReader(tag)))
		reply := shop.Must(traced.Do(request))
		defer reply.Body.Close()
		return string(shop.Must(io.ReadAll(reply.Body)))
	}
}

func newGRPCClient(address string) client {
	connection := shop.Must(grpc.NewClient(address,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithStatsHandler(otelgrpc.NewClientHandler())))
	return func(ctx context.Context, tag string) string {
		var reply wrapperspb.StringValue
		shop.Check(connection.Invoke(ctx, "/shop.Stock/Get", wrapperspb.String(tag), &reply))
		return reply.Value
	}
}

// serveGRPC returns the server's address.
func serveGRPC() string {
	get := func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
		var tag wrapperspb.StringValue
		shop.Check(decode(&tag))
		return wrapperspb.String(shop.Stock(tag.Value)), nil
	}
	server := grpc.NewServer(grpc.StatsHandler(otelgrpc.NewServerHandler()))
	methods := []grpc.MethodDesc{{MethodName: "Get", Handler: get}}
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "shop.Stock", Methods: methods}, nil)
	listener := shop.Listen()
	go func() { shop.Check(server.Serve(listener)) }()
	return listener.Addr().String()
}
