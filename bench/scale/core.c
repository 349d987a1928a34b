/* Scalability benchmarks of threads, timers, condition variables and mutexes. */
#include "scale.h"

#include <stddef.h>

static st_cond_t cond;
static st_mutex_t mutex;
static st_thread_t *threads;
static long woken_count;
static int key;

static void make_objects(void)
{
    cond = st_cond_new();
    mutex = st_mutex_new();
    REQUIRE(cond && mutex && st_key_create(&key, nullptr) == 0);
}

static void yield_once(long)
{
    st_thread_yield();
}

/* Spreads the deadlines so that about a million expire per second, for any `size`. */
static void sleep_randomly(long)
{
    REQUIRE(st_usleep(get_random_below(2 * size)) == 0);
}

static void hold_mutex(long)
{
    REQUIRE(st_mutex_lock(mutex) == 0);
    st_thread_yield();
    REQUIRE(st_mutex_unlock(mutex) == 0);
}

static long set_and_get(void)
{
    REQUIRE(st_thread_setspecific(key, &key) == 0 && st_thread_getspecific(key) == &key);
    return 1;
}

static long read_clock(void)
{
    return st_utime() != 0;
}

/* ---- `size` threads wait, and one thread wakes them ---- */

static void *wait_untimed(void *index)
{
    for (;; woken_count++)
        st_cond_wait(cond);
    return index;
}

static void *wait_timed(void *index)
{
    for (;; woken_count++)
        st_cond_timedwait(cond, 60 * SECOND + get_random_below(3600 * SECOND));
    return index;
}

static void start_untimed(void)
{
    make_objects();
    threads = start_threads(wait_untimed);
}

static void start_timed(void)
{
    make_objects();
    threads = start_threads(wait_timed);
}

static long run_woken_threads(void)
{
    woken_count = 0;
    st_thread_yield();
    REQUIRE(woken_count == size);
    return size;
}

static long broadcast_to_all(void)
{
    REQUIRE(st_cond_broadcast(cond) == 0);
    return run_woken_threads();
}

static long signal_each(void)
{
    for (long i = 0; i < size; i++)
        REQUIRE(st_cond_signal(cond) == 0);
    return run_woken_threads();
}

static long interrupt_each(void)
{
    for (long i = 0; i < size; i++)
        st_thread_interrupt(threads[i]);
    return run_woken_threads();
}

/* ---- Creation ---- */

static void make_handles(void)
{
    threads = allocate_array(sizeof *threads);
}

static void *return_argument(void *arg)
{
    return arg;
}

static long create_and_join(int stack_size)
{
    for (long i = 0; i < size; i++)
        REQUIRE((threads[i] = st_thread_create(return_argument, nullptr, 1, stack_size)));
    for (long i = 0; i < size; i++)
        REQUIRE(st_thread_join(threads[i], nullptr) == 0);
    return size;
}

static long create_default(void)
{
    return create_and_join(0);
}

static long create_sized(void)
{
    return create_and_join(48 * 1024);
}

const struct benchmark core_benchmarks[] = {
    {"`st_thread_yield`", MAX_SIZE, nullptr, yield_once, nullptr},
    {"`st_usleep`, scattered deadlines", MAX_SIZE, nullptr, sleep_randomly, nullptr},
    {"`st_mutex_lock`, yield, unlock", MAX_SIZE, make_objects, hold_mutex, nullptr},
    {"`st_cond_broadcast`, a waiter", MAX_SIZE, start_untimed, nullptr, broadcast_to_all},
    {"`st_cond_signal` and `st_cond_timedwait`", MAX_SIZE, start_timed, nullptr, signal_each},
    {"`st_thread_interrupt`", MAX_SIZE, start_untimed, nullptr, interrupt_each},
    {"`st_thread_create` and join", MAX_SIZE, make_handles, nullptr, create_default},
    {"`st_thread_create` with a stack size, and join", MAX_SIZE, make_handles, nullptr,
     create_sized},
    {"`st_thread_setspecific` and get", MAX_SIZE_ONE, make_objects, nullptr, set_and_get},
    {"`st_utime`", MAX_SIZE_ONE, nullptr, nullptr, read_clock},
    {},
};
