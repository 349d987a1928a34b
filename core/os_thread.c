/* Creates the library's OS threads, and wraps futex(2). */
#include "os_thread.h"

#include "vp.h"

#include <signal.h>
#include <sys/syscall.h>

/* FUTEX_WAIT_PRIVATE and FUTEX_WAKE_PRIVATE. musl has no kernel headers. */
enum { WAIT_PRIVATE = 128, WAKE_PRIVATE = 129 };

/* The new thread inherits a mask that blocks all but the synchronous signals. */
int st__os_thread_start(pthread_t *thread, void *(*start)(void *unused))
{
    static const int synchronous_signals[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t blocked, previous;

    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof synchronous_signals / sizeof *synchronous_signals; i++)
        sigdelset(&blocked, synchronous_signals[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);

    const int error = pthread_create(thread, nullptr, start, nullptr);

    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
    return error ? st__fail(EAGAIN) : 0;
}

static void call_futex(atomic_int *word, int operation, int value, const struct timespec *timeout)
{
    ST__PRESERVE_ERRNO
        syscall(SYS_futex, word, operation, value, timeout);
}

void st__futex_wait(atomic_int *word, int value, st_utime_t timeout)
{
    const struct timespec duration = st__to_timespec(timeout);

    call_futex(word, WAIT_PRIVATE, value, timeout == ST_UTIME_NO_TIMEOUT ? nullptr : &duration);
}

void st__futex_wake(atomic_int *word)
{
    call_futex(word, WAKE_PRIVATE, 1, nullptr);
}

void st__sleep_os_thread(st_utime_t duration)
{
    atomic_int word = 0;

    st__futex_wait(&word, 0, duration);
}
