/*
 * The cost of context switches, thread creation and parked threads. Uses only the ST 1.9 API.
 *
 *   threads ring|timed-ring|join|first|memory THREAD_COUNT
 *   threads poll DESCRIPTOR_COUNT
 */
#include "../bench.h"

#include <limits.h>
#include <st.h>
#include <stdlib.h>
#include <string.h>

/* Operations between two clock reads. */
constexpr long BATCH_SIZE = 20'000;

static long thread_count;

/* ---- A token is passed around a ring of threads, each with its own condition variable ---- */

static st_cond_t *conditions;
static st_utime_t ring_timeout = ST_UTIME_NO_TIMEOUT;
static long handoff_count;

/* Not inlined, so that the primordial thread runs the same code as the ring's other members. */
[[gnu::noinline]] static void pass_token(long index, long round_count)
{
    st_cond_t own_condition = conditions[index], next = conditions[(index + 1) % thread_count];

    while (round_count-- > 0) {
        handoff_count++;
        st_cond_signal(next);
        if (ring_timeout == ST_UTIME_NO_TIMEOUT)
            REQUIRE(st_cond_wait(own_condition) == 0);
        else
            REQUIRE(st_cond_timedwait(own_condition, ring_timeout) == 0);
    }
}

static void *run_ring_thread(void *index)
{
    REQUIRE(st_cond_wait(conditions[(long)index]) == 0);
    pass_token((long)index, LONG_MAX);
    return nullptr;
}

static long run_ring_batch(void)
{
    const long round_count = BATCH_SIZE / thread_count + 1;

    handoff_count = 0;
    pass_token(0, round_count);
    REQUIRE(handoff_count == round_count * thread_count);
    return handoff_count;
}

static double measure_ring(void)
{
    conditions = calloc(thread_count, sizeof *conditions);
    REQUIRE(conditions && thread_count >= 2);
    for (long i = 0; i < thread_count; i++) {
        conditions[i] = st_cond_new();
        REQUIRE(conditions[i] && (i == 0 || st_thread_create(run_ring_thread, (void *)i, 0, 0)));
    }
    st_usleep(0);
    return bench_time(run_ring_batch);
}

static double measure_timed_ring(void)
{
    ring_timeout = 60 * 1000 * 1000;
    return measure_ring();
}

/* ---- Thread creation and join, on cached stacks ---- */

static st_thread_t *threads;

static void *return_argument(void *arg)
{
    return arg;
}

static long create_then_join(void)
{
    long done = 0;

    for (; done < BATCH_SIZE; done += thread_count) {
        for (long i = 0; i < thread_count; i++) {
            threads[i] = st_thread_create(return_argument, (void *)i, 1, 0);
            REQUIRE(threads[i]);
        }
        for (long i = 0; i < thread_count; i++) {
            void *result;
            REQUIRE(st_thread_join(threads[i], &result) == 0 && result == (void *)i);
        }
    }
    return done;
}

static double measure_join(void)
{
    threads = calloc(thread_count, sizeof *threads);
    REQUIRE(threads);
    create_then_join(); /* a second warm-up: ST 1.9 frees a batch's stacks during the next one */
    return bench_time(create_then_join);
}

/* ---- Thread creation on new stacks, until each thread parks ---- */

static long parked_count;

static void *park_forever(void *condition)
{
    parked_count++;
    st_cond_wait(condition);
    abort();
}

static void park_threads(void)
{
    st_cond_t condition = st_cond_new();

    REQUIRE(condition);
    for (long i = 0; i < thread_count; i++)
        REQUIRE(st_thread_create(park_forever, condition, 0, 0));
    st_usleep(0);
    REQUIRE(parked_count == thread_count);
}

static double measure_first_run(void)
{
    const double start = bench_read_clock(CLOCK_MONOTONIC);

    park_threads();
    return (bench_read_clock(CLOCK_MONOTONIC) - start) / (double)thread_count;
}

static double measure_memory(void)
{
    const double before = bench_memory(getpid());

    park_threads();
    return (bench_memory(getpid()) - before) / (double)thread_count;
}

/* ---- A blocking st_poll, which another thread ends by a write to one of its descriptors ---- */

static struct pollfd *pollfds;
static int *write_fds;
static long poll_count;
static st_cond_t poll_started;

static void *run_writer(void *)
{
    for (;;) {
        REQUIRE(st_cond_wait(poll_started) == 0);
        REQUIRE(write(write_fds[poll_count % thread_count], "", 1) == 1);
    }
}

static long run_poll_batch(void)
{
    constexpr long count = 100;

    for (long i = 0; i < count; i++, poll_count++) {
        const struct pollfd *const expected = &pollfds[poll_count % thread_count];

        st_cond_signal(poll_started);
        REQUIRE(st_poll(pollfds, (int)thread_count, ST_UTIME_NO_TIMEOUT) == 1);
        REQUIRE(expected->revents == POLLIN && read(expected->fd, &(char){}, 1) == 1);
    }
    return count;
}

static double measure_poll(void)
{
    pollfds = calloc(thread_count, sizeof *pollfds);
    write_fds = calloc(thread_count, sizeof *write_fds);
    poll_started = st_cond_new();
    REQUIRE(pollfds && write_fds && poll_started && st_thread_create(run_writer, nullptr, 0, 0));
    for (long i = 0; i < thread_count; i++) {
        int fds[2];

        REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, fds) == 0);
        pollfds[i] = (struct pollfd){.fd = fds[0], .events = POLLIN};
        write_fds[i] = fds[1];
    }
    st_usleep(0);
    return bench_time(run_poll_batch);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        double (*measure)(void);
    } benchmarks[] = {
        {"ring", measure_ring},       {"timed-ring", measure_timed_ring}, {"join", measure_join},
        {"first", measure_first_run}, {"memory", measure_memory},         {"poll", measure_poll},
    };

    REQUIRE(argc == 3 && st_init() == 0);
    thread_count = bench_parse_count(argv[2]);
    REQUIRE(thread_count > 0);
    for (size_t i = 0; i < sizeof benchmarks / sizeof *benchmarks; i++)
        if (strcmp(argv[1], benchmarks[i].name) == 0)
            bench_report(benchmarks[i].measure());
    bench_fail(__FILE__, __LINE__, "argv[1] is ring, timed-ring, join, first, memory or poll");
}
