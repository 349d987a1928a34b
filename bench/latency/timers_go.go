// The workload of timers.h, with a goroutine for each timer and each socket.
package main

import (
	"fmt"
	"log"
	"net"
	"os"
	"sort"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"
)

const timerCount, socketPairCount, warmUpCount, sampleCount = 1000, 50, 2000, 10000

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func echoByte(end net.Conn) {
	for bytes := make([]byte, 16); ; {
		_, err := end.Read(bytes)
		check(err)
		_, err = end.Write(bytes[:1])
		check(err)
	}
}

func main() {
	permille, err := strconv.Atoi(os.Args[1])
	check(err)
	for i := 0; i < socketPairCount; i++ {
		ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
		check(err)
		_, err = syscall.Write(ends[0], []byte{0})
		check(err)
		for _, fd := range ends {
			end, err := net.FileConn(os.NewFile(uintptr(fd), ""))
			check(err)
			go echoByte(end)
		}
	}

	var startedCount, expiredCount, storedCount atomic.Int64
	errorsUs := make([]float64, warmUpCount+sampleCount)
	done := make(chan bool)
	for i := 0; i < timerCount; i++ {
		go func() {
			for {
				duration := time.Duration(5+startedCount.Add(1)*17%46) * time.Millisecond
				start := time.Now()
				time.Sleep(duration)
				overrun := time.Since(start) - duration
				index := expiredCount.Add(1) - 1
				if index >= warmUpCount+sampleCount {
					return
				}
				errorsUs[index] = overrun.Seconds() * 1e6
				if storedCount.Add(1) == warmUpCount+sampleCount {
					close(done)
				}
			}
		}()
	}
	<-done
	sort.Float64s(errorsUs[warmUpCount:])
	fmt.Printf("%.3f\n", errorsUs[warmUpCount+(sampleCount-1)*permille/1000])
}
