// H2-stock answers POST /stock with its body, in HTTP/2 without TLS. It prints its URL, and has no SDK.
package main

import (
	"fmt"
	"io"
	"net/http"

	"kernspan.test/services/shop"
)

func main() {
	http.HandleFunc("POST /stock", func(response http.ResponseWriter, request *http.Request) {
		fmt.Fprint(response, shop.Stock(string(shop.Must(io.ReadAll(request.Body)))))
	})
	server := http.Server{Protocols: new(http.Protocols)}
	server.Protocols.SetUnencryptedHTTP2(true)
	listener := shop.Listen()
	fmt.Printf("http://%s\n", listener.Addr())
	shop.Check(server.Serve(listener))
}
