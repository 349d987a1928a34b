/* Helpers shared by the suites for pthread locks. */
#ifndef LOCKS_H
#define LOCKS_H

#include "hooked.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/syscall.h>

static inline struct timespec get_deadline(clockid_t clock, int64_t timeout_us)
{
    struct timespec now;

    clock_gettime(clock, &now);

    const int64_t nanoseconds = now.tv_nsec + timeout_us * 1000;

    return (struct timespec){now.tv_sec + nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
}

static inline bool is_under_thread_sanitizer(void)
{
    return dlsym(RTLD_DEFAULT, "__tsan_acquire") != nullptr;
}

/* QEMU's user mode has none. */
static inline bool has_robust_futexes(void)
{
    void *head;
    size_t size;

    return syscall(SYS_get_robust_list, 0, &head, &size) == 0;
}

#endif
