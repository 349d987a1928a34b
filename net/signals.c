/*
 * Signal sets. A signal handler marks the signal pending in each set and writes to the set's
 * eventfd. A signalfd would need every OS thread to block the signals, including those of other
 * libraries.
 */
#include "core/runtime.h"
#include "flow/flow_internal.h"
#include "st_net.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>

enum { NOT_IN_SET, NOT_PENDING, PENDING };

struct st_signals {
    struct st__local local;
    _Atomic(st_signals_t) next;
    int wakeup_fd;
    int waiter_count;
    int last_number; /* the next scan starts after it, so that a frequent signal starves no other */
    atomic_int states[NSIG];
};

/* `lock` serializes changes. Signal handlers read `sets` without it, and are counted meanwhile. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(st_signals_t) sets;
static atomic_int running_handler_count;
static bool has_fork_handlers;

static struct {
    int set_count;
    struct sigaction previous_action;
} dispositions[NSIG];

static void wake_waiters(const struct st_signals *set)
{
    (void)!st__libc.write(set->wakeup_fd, &(uint64_t){1}, sizeof(uint64_t));
}

static void handle_signal(int number)
{
    running_handler_count++;
    for (st_signals_t set = sets; set; set = set->next)
        if (atomic_compare_exchange_strong(&set->states[number], &(int){NOT_PENDING}, PENDING))
            ST__PRESERVE_ERRNO
                wake_waiters(set);
    running_handler_count--;
}

/* ---- Forking ---- */

static void acquire_lock(void)
{
    st__libc.pthread_mutex_lock(&lock);
}

static void release_lock(void)
{
    pthread_mutex_unlock(&lock);
}

/* Replaces each eventfd, which either process could drain. It starts at 1 so no wake-up is lost. */
static void after_fork_in_child(void)
{
    for (st_signals_t set = sets; set; set = set->next) {
        close(set->wakeup_fd);

        const int wakeup_fd = eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK);

        if (wakeup_fd != set->wakeup_fd) {
            dup3(wakeup_fd, set->wakeup_fd, O_CLOEXEC);
            close(wakeup_fd);
        }
    }
    running_handler_count = 0;
    release_lock();
}

/* ---- Installing handlers ---- */

/* Returning from the handler of a fault would execute the faulting instruction again. */
static bool is_fault(int number)
{
    return number == SIGSEGV || number == SIGBUS || number == SIGILL || number == SIGFPE;
}

static int catch_signal(st_signals_t set, int number)
{
    /* SA_ONSTACK keeps the signal frame off a green thread's small stack. */
    const struct sigaction action = {.sa_handler = handle_signal,
                                     .sa_flags = SA_RESTART | SA_ONSTACK};

    if (number < 1 || number >= NSIG || is_fault(number))
        return st__fail(EINVAL);
    if (set->states[number] != NOT_IN_SET)
        return 0;
    set->states[number] = NOT_PENDING;
    if (dispositions[number].set_count == 0 &&
        sigaction(number, &action, &dispositions[number].previous_action) < 0) {
        set->states[number] = NOT_IN_SET;
        return -1;
    }
    dispositions[number].set_count++;
    return 0;
}

static int catch_signals(st_signals_t set, const int *signal_numbers, int count)
{
    int result = 0;

    acquire_lock();
    set->next = sets;
    sets = set;
    if (!has_fork_handlers)
        has_fork_handlers = pthread_atfork(acquire_lock, release_lock, after_fork_in_child) == 0;
    if (!has_fork_handlers)
        result = st__fail(ENOMEM);
    for (int i = 0; i < count && result == 0; i++)
        result = catch_signal(set, signal_numbers[i]);
    release_lock();
    return result;
}

static void free_set(st_signals_t set)
{
    _Atomic(st_signals_t) *link = &sets;

    acquire_lock();
    for (int number = 1; number < NSIG; number++)
        if (set->states[number] != NOT_IN_SET && --dispositions[number].set_count == 0)
            sigaction(number, &dispositions[number].previous_action, nullptr);
    while (*link != set)
        link = &(*link)->next;
    *link = set->next;
    release_lock();
    while (running_handler_count > 0)
        sched_yield();
    close(set->wakeup_fd);
    st__local_free(&set->local);
}

st_signals_t st_signals_new(const int *signal_numbers, int count)
{
    sigset_t mask;

    if (!signal_numbers || count < 1)
        return st__fail_null(EINVAL);

    st_signals_t set = st__local_new(sizeof *set, 0);

    if (!set)
        return nullptr;
    if ((set->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) {
        st__local_free(&set->local);
        return nullptr;
    }
    if (catch_signals(set, signal_numbers, count) < 0) {
        ST__PRESERVE_ERRNO
            free_set(set);
        return st__fail_null(errno);
    }
    sigemptyset(&mask);
    for (int i = 0; i < count; i++)
        sigaddset(&mask, signal_numbers[i]);
    pthread_sigmask(SIG_UNBLOCK, &mask, nullptr);
    return set;
}

int st_signals_destroy(st_signals_t signals)
{
    if (st__local_check_destroy(signals) < 0)
        return -1;
    if (signals->waiter_count > 0 && !st__is_orphaned(signals))
        return st__fail(EBUSY);
    ST__PRESERVE_ERRNO
        free_set(signals);
    return 0;
}

/* ---- Waiting ---- */

/* Clears and returns a pending signal, or returns 0. */
static int take_pending(st_signals_t set)
{
    for (int i = 1; i <= NSIG; i++) {
        const int number = (set->last_number + i) % NSIG;

        if (set->states[number] == PENDING) {
            set->states[number] = NOT_PENDING;
            return set->last_number = number;
        }
    }
    return 0;
}

int st_signals_wait(st_signals_t signals, st_utime_t timeout)
{
    static const struct st__wait_type wait_type = {.name = "signal", .abort_mask = ST__ALL_ABORTS};
    int number;

    if (st__local_check(signals) < 0)
        return -1;
    signals->waiter_count++;
    do {
        (void)!st__libc.read(signals->wakeup_fd, &(uint64_t){0}, sizeof(uint64_t));
        number = take_pending(signals);
    } while (!number && st__wait_raw(&(struct pollfd){signals->wakeup_fd, POLLIN, 0}, 1, &wait_type,
                                     timeout) > 0);

    /* The eventfd count that this thread consumed may include a second signal. */
    if (--signals->waiter_count > 0 && number)
        wake_waiters(signals);
    return number ? number : -1;
}
