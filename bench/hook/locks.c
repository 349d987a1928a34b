/*
 * Prints the cost of pthread synchronization on green threads, in nanoseconds.
 *
 *   locks mutex single-threaded|multi-threaded|recursive   a lock and an unlock, beyond libc's
 *   locks handoff green|pthreads     one hand-off between two threads by a condition variable
 */
#include "../bench.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <pthread.h>
#include <st_hook.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

/* The overhead is far smaller than the noise, so hooked and libc batches alternate. */
enum { BATCH_SIZE = 512, SAMPLE_COUNT = 1501 };

static struct calls {
    typeof(pthread_mutex_lock) *lock, *unlock;
    typeof(pthread_cond_wait) *wait;
    typeof(pthread_cond_signal) *signal;
} hooked_calls, libc_calls, *handoff_calls;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t cond = PTHREAD_COND_INITIALIZER;

#define RESOLVE(library, name) (typeof(name) *)dlsym(library, #name)

static struct calls resolve_calls(void *library)
{
    return (struct calls){
        RESOLVE(library, pthread_mutex_lock), RESOLVE(library, pthread_mutex_unlock),
        RESOLVE(library, pthread_cond_wait), RESOLVE(library, pthread_cond_signal)};
}

/* ---- An uncontended mutex ---- */

static double measure_pair_ns(const struct calls *calls)
{
    const double start = bench_read_clock(CLOCK_MONOTONIC);

    for (int i = 0; i < BATCH_SIZE; i++)
        REQUIRE(calls->lock(&mutex) == 0 && calls->unlock(&mutex) == 0);
    return (bench_read_clock(CLOCK_MONOTONIC) - start) / BATCH_SIZE;
}

static void *sleep_forever(void *)
{
    pause();
    return nullptr;
}

static double measure_mutex_overhead(const char *kind)
{
    static double overhead_ns[SAMPLE_COUNT];

    if (strcmp(kind, "recursive") == 0)
        mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    if (strcmp(kind, "single-threaded") != 0)
        REQUIRE(pthread_create(&(pthread_t){}, nullptr, sleep_forever, nullptr) == 0);
    for (int i = 0; i < SAMPLE_COUNT; i++) {
        overhead_ns[i] = measure_pair_ns(&hooked_calls);
        overhead_ns[i] -= measure_pair_ns(&libc_calls);
    }

    const double median = bench_quantile(overhead_ns, SAMPLE_COUNT, 500);

    return median > 0 ? median : 0; /* reports are unsigned */
}

/* ---- A hand-off ---- */

static int next_index; /* of the thread that runs next */

/* Signals after the unlock, which spares a pthread a second wait. */
static void run_turn(int index)
{
    REQUIRE(handoff_calls->lock(&mutex) == 0);
    while (next_index != index)
        REQUIRE(handoff_calls->wait(&cond, &mutex) == 0);
    next_index = !index;
    REQUIRE(handoff_calls->unlock(&mutex) == 0 && handoff_calls->signal(&cond) == 0);
}

static void *run_second_thread(void *)
{
    for (;;)
        run_turn(1);
    return nullptr;
}

static long run_handoff_batch(void)
{
    for (int i = 0; i < BATCH_SIZE; i++)
        run_turn(0);
    return 2L * BATCH_SIZE;
}

int main(int argc, char **argv)
{
    hooked_calls = resolve_calls(RTLD_DEFAULT);
    libc_calls = resolve_calls(dlopen(LIBC_SO, RTLD_NOW));
    REQUIRE(argc == 3 && hooked_calls.wait != libc_calls.wait);
    if (strcmp(argv[2], "pthreads") == 0) {
        handoff_calls = &libc_calls;
        REQUIRE(pthread_create(&(pthread_t){}, nullptr, run_second_thread, nullptr) == 0);
        bench_report(bench_time(run_handoff_batch));
    }
    REQUIRE(st_init() == 0 && st_hook_enable(1) == 0);
    if (strcmp(argv[1], "mutex") == 0)
        bench_report(measure_mutex_overhead(argv[2]));
    handoff_calls = &hooked_calls;
    REQUIRE(st_thread_create(run_second_thread, nullptr, 0, 0));
    bench_report(bench_time(run_handoff_batch));
}
