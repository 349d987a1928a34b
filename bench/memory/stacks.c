/*
 * The memory of thread stacks, as RSS plus page tables in bytes for each remaining thread. Uses
 * only the ST 1.9 API.
 *
 *   stacks parked|survivors|locked THREAD_COUNT
 */
#include "../bench.h"

#include <st.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

constexpr int STACK_SIZE = 128 * 1024;
constexpr size_t DEEP_SIZE = 50'000;
constexpr int IDLE_SECONDS = 5;

/* Evenly spaced survivors are the worst case: no two share a page table or a page of records. */
constexpr long SURVIVOR_INTERVAL = 1000;

static long thread_count, parked_count, exited_count;
static st_cond_t never_signaled, exit_signal;

static void *wait_and_exit(void *condition)
{
    parked_count++;
    REQUIRE(st_cond_wait(condition) == 0);
    exited_count++;
    return nullptr;
}

[[gnu::noinline]] static void touch_stack(void)
{
    volatile char bytes[DEEP_SIZE];

    for (size_t i = 0; i < sizeof bytes; i += 512)
        bytes[i] = 1;
}

static void *touch_stack_and_wait(void *condition)
{
    touch_stack();
    return wait_and_exit(condition);
}

/* Every `survivor_interval`th thread waits forever, and the others for exit_signal. */
static void park_threads(void *(*start)(void *), long survivor_interval)
{
    for (long i = 0; i < thread_count; i++) {
        st_cond_t condition = (i + 1) % survivor_interval == 0 ? never_signaled : exit_signal;

        REQUIRE(st_thread_create(start, condition, 0, STACK_SIZE));
    }
    st_usleep(0);
    REQUIRE(parked_count == thread_count);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 3);
    thread_count = bench_parse_count(argv[2]);

    const bool is_locked = strcmp(argv[1], "locked") == 0;

    REQUIRE(!is_locked || mlockall(MCL_CURRENT | MCL_FUTURE) == 0);

    const double before = bench_memory(getpid());

    REQUIRE(st_init() == 0 && (never_signaled = st_cond_new()) && (exit_signal = st_cond_new()));
    if (is_locked) {
        park_threads(wait_and_exit, 1);
    } else if (strcmp(argv[1], "parked") == 0) {
        park_threads(touch_stack_and_wait, 1);
        st_sleep(IDLE_SECONDS);
    } else {
        REQUIRE(strcmp(argv[1], "survivors") == 0);
        park_threads(wait_and_exit, SURVIVOR_INTERVAL);
        st_cond_broadcast(exit_signal);
        st_usleep(0);
        st_sleep(IDLE_SECONDS);
        REQUIRE(exited_count == thread_count - thread_count / SURVIVOR_INTERVAL);
    }
    REQUIRE(thread_count > exited_count);
    bench_report((bench_memory(getpid()) - before) / (double)(thread_count - exited_count));
}
