// The same routes on net/http, without timeouts. Usage: site_go DIRECTORY
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
)

var greeting = []byte("Hello, World!\n")
var contentType = []string{"text/plain"}

func handleHello(response http.ResponseWriter, request *http.Request) {
	if request.ContentLength != 0 {
		if _, err := io.Copy(io.Discard, request.Body); err != nil {
			return
		}
	}
	response.Header()["Content-Type"] = contentType
	response.Write(greeting)
}

func main() {
	config := net.ListenConfig{KeepAlive: -1} // the other servers do not set SO_KEEPALIVE either
	listener, err := config.Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening on", listener.Addr())
	http.HandleFunc("/", handleHello)
	http.Handle("/files/", http.StripPrefix("/files", http.FileServer(http.Dir(os.Args[1]))))
	log.Fatal(http.Serve(listener, nil))
}
