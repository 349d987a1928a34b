// An echo server with a goroutine for each connection, and one deadline for each request.
package main

import (
	"context"
	"fmt"
	"log"
	"net"
	"time"
)

func echo(client net.Conn) {
	defer client.Close()
	buffer := make([]byte, 2048)
	for {
		client.SetDeadline(time.Now().Add(time.Minute))
		size, err := client.Read(buffer)
		if err != nil {
			return
		}
		if _, err := client.Write(buffer[:size]); err != nil {
			return
		}
	}
}

func main() {
	config := net.ListenConfig{KeepAlive: -1} // the other servers do not set SO_KEEPALIVE either
	listener, err := config.Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening on", listener.Addr())
	for {
		client, err := listener.Accept()
		if err != nil {
			log.Fatal(err)
		}
		go echo(client)
	}
}
