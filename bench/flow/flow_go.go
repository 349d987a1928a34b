// The channel and group benchmarks of flow.c, in Go.
package main

import (
	"fmt"
	"os"
	"strconv"
	"sync"
	"time"
)

const batchSize = 20000

func require(condition bool) {
	if !condition {
		panic("wrong result")
	}
}

// The timing loop of bench.h.
func measure(runBatch func() int) float64 {
	runBatch()
	operations, startTime := 0, time.Now()
	for time.Since(startTime) < 50*time.Millisecond {
		operations += runBatch()
	}
	return float64(time.Since(startTime).Nanoseconds()) / float64(operations)
}

func makeChannels(count, capacity int) []chan int {
	chans := make([]chan int, count)
	for i := range chans {
		chans[i] = make(chan int, capacity)
	}
	return chans
}

func makeRingBatch(size int) func() int {
	chans := makeChannels(size, 0)
	for i := 1; i < size; i++ {
		go func(in, out chan int) {
			for number := range in {
				out <- number + 1
			}
		}(chans[i], chans[(i+1)%size])
	}
	return func() int {
		number, roundCount := 0, batchSize/size+1
		for i := 0; i < roundCount; i++ {
			chans[1] <- number + 1
			number = <-chans[0]
		}
		require(number == roundCount*size)
		return number
	}
}

// A WaitGroup has no cancellation or error propagation, so it does less than st_group_t.
func makeGroupBatch(size int) func() int {
	var tasks sync.WaitGroup
	runCount := 0
	task := func() {
		runCount++ // no race: the process is pinned to one core
		tasks.Done()
	}
	return func() int {
		for runCount = 0; runCount < batchSize; tasks.Wait() {
			tasks.Add(size)
			for i := 0; i < size; i++ {
				go task()
			}
		}
		return runCount
	}
}

func sendRoundRobin(chans []chan int) {
	for number := 0; ; number++ {
		chans[number&(len(chans)-1)] <- number
	}
}

func makeSelectBatch(capacity int) func() int {
	chans, expected := makeChannels(4, capacity), [4]int{0, 1, 2, 3}
	go sendRoundRobin(chans)
	return func() int {
		for i := 0; i < batchSize; i++ {
			var number, chosen int
			select {
			case number = <-chans[0]:
			case number = <-chans[1]:
				chosen = 1
			case number = <-chans[2]:
				chosen = 2
			case number = <-chans[3]:
				chosen = 3
			}
			require(number == expected[chosen])
			expected[chosen] += 4
		}
		return batchSize
	}
}

func makeCrossCoreBatch(capacity int) func() int {
	chans, expected := makeChannels(1, capacity), 0
	go sendRoundRobin(chans)
	return func() int {
		for i := 0; i < batchSize; i++ {
			require(<-chans[0] == expected)
			expected++
		}
		return batchSize
	}
}

func main() {
	benchmarks := map[string]func(int) func() int{
		"ring": makeRingBatch, "group": makeGroupBatch, "select": makeSelectBatch, "across": makeCrossCoreBatch,
	}
	size := 0
	if len(os.Args) > 2 {
		var err error
		size, err = strconv.Atoi(os.Args[2])
		require(err == nil)
	}
	fmt.Printf("%.2f\n", measure(benchmarks[os.Args[1]](size)))
}
