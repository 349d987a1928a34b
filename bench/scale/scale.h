/* Times a fast path with a given number of threads, timers, waiters or connections. */
#ifndef SCALE_H
#define SCALE_H

#include "../bench.h"

#include <st.h>

constexpr st_utime_t SECOND = 1'000'000;

/* Values of `max_size`. */
constexpr long MAX_SIZE_ONE = 1;
constexpr long MAX_FD_COUNT = 15'000;
constexpr long MAX_SIZE = 1'000'000;

struct benchmark {
    const char *title;
    long max_size;
    void (*prepare)(void); /* may be NULL */

    /* Exactly one of these is set, and is called repeatedly. */
    void (*run_operation)(long index); /* by each of `size` threads */
    long (*run_batch)(void);           /* by one thread; returns its operation count */
};

/* Each list ends with an empty entry. */
extern const struct benchmark core_benchmarks[], flow_benchmarks[], http_benchmarks[],
    io_benchmarks[];

extern long size;

/* Returns `size` zeroed elements. */
void *allocate_array(size_t element_size);

/* Starts `size` threads, each with its index as argument, and runs them until they wait. */
st_thread_t *start_threads(void *(*start)(void *index));

/* Returns the next deterministic pseudo-random number below `bound`. */
long get_random_below(long bound);

#endif
