/*
 * The timer accuracy workload, which timers_go.go also implements. Timers of 5 to 50 ms restart
 * when they expire, while Unix socket pairs exchange a byte to keep the core busy.
 *
 *   PROGRAM PERMILLE    prints that quantile of the timers' absolute error, in microseconds
 */
#ifndef TIMERS_H
#define TIMERS_H

#include "../bench.h"

#include <stdlib.h>

constexpr int TIMER_COUNT = 1000;
constexpr int SOCKET_PAIR_COUNT = 50;
constexpr int WARM_UP_COUNT = 2000;
constexpr int SAMPLE_COUNT = 10'000;

static long permille;

/* Returns the next duration in milliseconds, and stores its deadline in nanoseconds. */
static inline long get_next_duration(double *deadline)
{
    static long call_count;
    const long duration = 5 + call_count++ * 17 % 46;

    *deadline = bench_read_clock(CLOCK_MONOTONIC) + (double)duration * 1e6;
    return duration;
}

/* Records a timer's error. Reports the result and exits after the last sample. */
static inline void record_expiry(double deadline)
{
    static double samples[WARM_UP_COUNT + SAMPLE_COUNT];
    static long count;
    const double error_us = (bench_read_clock(CLOCK_MONOTONIC) - deadline) / 1000;

    samples[count++] = error_us < 0 ? -error_us : error_us;
    if (count == WARM_UP_COUNT + SAMPLE_COUNT)
        bench_report(bench_quantile(samples + WARM_UP_COUNT, SAMPLE_COUNT, permille));
}

#endif
