// The workloads of stacks.c with goroutines. It forces the collections that shrink and free stacks.
//
//	stacks_go parked|survivors GOROUTINE_COUNT
package main

import (
	"fmt"
	"log"
	"os"
	"runtime/debug"
	"strconv"
	"strings"
	"sync"
	"time"
)

const (
	deepSize         = 50000
	idleSeconds      = 5
	survivorInterval = 1000
)

// getMemory returns the RSS plus the page tables, in bytes.
func getMemory() (size int) {
	status, err := os.ReadFile("/proc/self/status")
	if err != nil {
		log.Fatal(err)
	}
	for _, line := range strings.Split(string(status), "\n") {
		if strings.HasPrefix(line, "VmRSS:") || strings.HasPrefix(line, "VmPTE:") {
			kibibytes, _ := strconv.Atoi(strings.Fields(line)[1])
			size += kibibytes * 1024
		}
	}
	return size
}

//go:noinline
func touchStack(index int) byte {
	var bytes [deepSize]byte
	for i := 0; i < deepSize; i += 512 {
		bytes[i] = 1
	}
	return bytes[index%deepSize]
}

func main() {
	if len(os.Args) != 3 || (os.Args[1] != "parked" && os.Args[1] != "survivors") {
		log.Fatal("usage: stacks_go parked|survivors GOROUTINE_COUNT")
	}
	count, err := strconv.Atoi(os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	isDeep := os.Args[1] == "parked"
	neverClosed, exitSignal := make(chan struct{}), make(chan struct{})
	before, survivorCount := getMemory(), 0

	var started sync.WaitGroup
	started.Add(count)
	for i := 0; i < count; i++ {
		channel := exitSignal
		if isDeep || (i+1)%survivorInterval == 0 {
			channel = neverClosed
			survivorCount++
		}
		go func(index int) {
			if isDeep {
				touchStack(index)
			}
			started.Done()
			<-channel
		}(i)
	}
	started.Wait()
	close(exitSignal)
	for i := 0; i < idleSeconds; i++ {
		time.Sleep(time.Second)
		debug.FreeOSMemory()
	}
	fmt.Println((getMemory() - before) / survivorCount)
}
