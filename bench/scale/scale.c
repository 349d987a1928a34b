/*
 * Prints the CPU time of one operation at one size, in nanoseconds, or "-" if SIZE is too large.
 *
 *   scale               lists the benchmarks' titles
 *   scale TITLE SIZE
 */
#include "scale.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr double MIN_DURATION_NS = 30e6;
constexpr long MIN_OPERATIONS_PER_CLOCK_READ = 5000; /* amortizes the CPU clock's system call */

long size;

static const struct benchmark *selected_benchmark;
static long operation_count, next_check_count;

void *allocate_array(size_t element_size)
{
    void *const elements = calloc(size, element_size);

    REQUIRE(elements);
    return elements;
}

st_thread_t *start_threads(void *(*start)(void *index))
{
    st_thread_t *const threads = allocate_array(sizeof *threads);

    for (long i = 0; i < size; i++)
        REQUIRE((threads[i] = st_thread_create(start, (void *)i, 0, 0)));
    st_usleep(0);
    return threads;
}

long get_random_below(long bound)
{
    static uint64_t state = 1;

    state = state * 6364136223846793005U + 1442695040888963407U;
    return (long)((state >> 32) * (uint64_t)bound >> 32);
}

/* The first call ends the warm-up. A later call reports the result after MIN_DURATION_NS. */
static void check_elapsed_time(void)
{
    static double start_time;
    static long warm_up_count;
    const double now = bench_read_clock(CLOCK_PROCESS_CPUTIME_ID);

    if (!warm_up_count) {
        start_time = now;
        warm_up_count = operation_count;
    } else if (now - start_time >= MIN_DURATION_NS) {
        bench_report((now - start_time) / (double)(operation_count - warm_up_count));
    }
    next_check_count =
        operation_count +
        (size > MIN_OPERATIONS_PER_CLOCK_READ ? size : MIN_OPERATIONS_PER_CLOCK_READ);
}

static void add_operations(long operations)
{
    operation_count += operations;
    if (operation_count >= next_check_count)
        check_elapsed_time();
}

static void *repeat_operation(void *index)
{
    for (;; add_operations(1))
        selected_benchmark->run_operation((long)index);
    return nullptr;
}

static void run_benchmark(const struct benchmark *benchmark)
{
    if (size > benchmark->max_size) {
        puts("-");
        exit(0);
    }
    selected_benchmark = benchmark;
    next_check_count = 2 * size + MIN_OPERATIONS_PER_CLOCK_READ;
    if (benchmark->prepare)
        benchmark->prepare();
    while (benchmark->run_batch)
        add_operations(benchmark->run_batch());
    free(start_threads(repeat_operation));
    st_sleep(-1);
}

int main(int argc, char **argv)
{
    static const struct benchmark *const lists[] = {core_benchmarks, io_benchmarks, flow_benchmarks,
                                                    http_benchmarks};

    REQUIRE((argc == 1 || argc == 3) && st_init() == 0);
    size = argc == 3 ? bench_parse_count(argv[2]) : 1;
    REQUIRE(size > 0);
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        for (const struct benchmark *benchmark = lists[i]; benchmark->title; benchmark++) {
            if (argc == 1)
                puts(benchmark->title);
            else if (strcmp(argv[1], benchmark->title) == 0)
                run_benchmark(benchmark);
        }
    }
    REQUIRE(argc == 1);
    return 0;
}
