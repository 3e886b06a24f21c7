// Orders is a net/http service with otelhttp and pgx. It answers with the request's body, the
// downstream's reply and a database row.
package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"

	"github.com/exaring/otelpgx"
	"github.com/jackc/pgx/v5/pgxpool"
	"go.opentelemetry.io/contrib/instrumentation/net/http/otelhttp"

	"kernspan.test/services/shop"
)

// Fewer than the clients, so that connections pass from one request to the next.
const poolSize = 6

func main() {
	shop.StartTelemetry()
	database := openDatabase()
	pool := &http.Transport{MaxConnsPerHost: poolSize, MaxIdleConnsPerHost: poolSize}
	client := &http.Client{Transport: otelhttp.NewTransport(pool)}

	shop.ServeOrders(func(response http.ResponseWriter, request *http.Request) {
		ctx, tag := request.Context(), request.PathValue("tag")
		body := shop.Must(io.ReadAll(request.Body))
		stock := fetch(ctx, client, os.Getenv("APP_DOWNSTREAM")+"/stock/"+tag)
		var row string
		query := fmt.Sprintf("SELECT '%s' FROM pg_sleep(0.001)", tag)
		shop.Check(database.QueryRow(ctx, query).Scan(&row))

		answer := slices.Concat(body, stock, []byte(row))
		response.Header().Set("Content-Length", strconv.Itoa(len(answer)))
		shop.Must(response.Write(answer))
	})
}

func openDatabase() *pgxpool.Pool {
	config := shop.Must(pgxpool.ParseConfig(os.Getenv("APP_DATABASE")))
	config.MaxConns = poolSize
	config.ConnConfig.Tracer = otelpgx.NewTracer()
	// A ping carries no tag, so a test could not tell whose it is.
	config.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	pool := shop.Must(pgxpool.NewWithConfig(context.Background(), config))
	for range poolSize {
		defer shop.Must(pool.Acquire(context.Background())).Release()
	}
	return pool
}

func fetch(ctx context.Context, client *http.Client, url string) []byte {
	reply := shop.Must(client.Do(shop.Must(http.NewRequestWithContext(ctx, "GET", url, nil))))
	defer reply.Body.Close()
	return shop.Must(io.ReadAll(reply.Body))
}
