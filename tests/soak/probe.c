/*
 * Instrumentation that is linked into each unmodified server. An OS thread reports the heap size
 * and a thread dump, and makes allocations fail on request, which an rlimit cannot do under a
 * sanitizer.
 */
#include "probe.h"

#include <pthread.h>
#include <signal.h>
#include <st.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

/* ---- Failing allocations ---- */

constexpr unsigned FAILURE_PERIOD = 29; /* a prime, so that failures reach every call site */

/* Accesses are relaxed, so that ThreadSanitizer does not treat them as synchronization. */
static atomic_int is_failing_allocations;
static atomic_uint allocation_count;

static bool should_fail_allocation(void)
{
    if (!atomic_load_explicit(&is_failing_allocations, memory_order_relaxed) ||
        atomic_fetch_add_explicit(&allocation_count, 1, memory_order_relaxed) % FAILURE_PERIOD != 0)
        return false;
    errno = ENOMEM;
    return true;
}

#define WRAP(name, parameters, arguments)                                                          \
    void *real_##name parameters __asm__("__real_" #name);                                         \
    void *wrap_##name parameters __asm__("__wrap_" #name);                                         \
    void *wrap_##name parameters                                                                   \
    {                                                                                              \
        return should_fail_allocation() ? nullptr : real_##name arguments;                         \
    }

WRAP(malloc, (size_t size), (size))
WRAP(calloc, (size_t count, size_t size), (count, size))
WRAP(realloc, (void *old, size_t size), (old, size))

/* ---- Heap size: 0 if the allocator does not report it, and then only RSS is checked ---- */

struct heap {
    size_t others[4], mapped, more[2], in_use, rest[2]; /* as in mallinfo2(3) */
};

[[gnu::weak]] struct heap glibc_mallinfo2(void) __asm__("mallinfo2");
[[gnu::weak]] int glibc_malloc_trim(size_t pad) __asm__("malloc_trim");
[[gnu::weak]] size_t
get_sanitizer_heap_usage(void) __asm__("__sanitizer_get_current_allocated_bytes");

static size_t get_heap_usage(void)
{
    if (get_sanitizer_heap_usage)
        return get_sanitizer_heap_usage();
    if (!glibc_mallinfo2)
        return 0;
    glibc_malloc_trim(0);

    const struct heap heap = glibc_mallinfo2();

    return heap.in_use + heap.mapped;
}

/* ---- Requests from process.c ---- */

static void *serve_probe_requests(void *)
{
    char request, line[64];

    while (read(STDIN_FILENO, &request, 1) == 1) {
        if (request == PROBE_MEASURE)
            st_dump(STDOUT_FILENO);
        else
            atomic_store_explicit(&is_failing_allocations, request == PROBE_FAIL_ALLOCATIONS,
                                  memory_order_relaxed);

        const int size = sprintf(line, PROBE_REPLY_PREFIX "%zu\n",
                                 request == PROBE_MEASURE ? get_heap_usage() : 0);

        if (write(STDOUT_FILENO, line, (size_t)size) < 0)
            break;
    }
    return nullptr;
}

static void ignore_signal(int)
{
}

/* An ignored signal causes no EINTR, so SIGUSR1 gets a handler without SA_RESTART. */
[[gnu::constructor]] static void start_probe(void)
{
    sigset_t all_signals, old_mask;
    pthread_t thread;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, nullptr);
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &old_mask);
    if (pthread_create(&thread, nullptr, serve_probe_requests, nullptr) != 0)
        abort();
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &old_mask, nullptr);
}
