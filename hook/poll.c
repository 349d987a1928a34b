/* Hooks for poll(), select() and epoll_wait(). Results come from libc's call with timeout 0. */
#include "retry.h"
#include "scratch.h"
#include "timespec.h"

#include <limits.h>
#include <stdckdint.h>
#include <sys/signalfd.h>
#include <sys/syscall.h>

ST__DEFINE_LINK_ANCHOR(poll);

static const struct st__wait_type poll_wait = {.name = "poll", .abort_mask = ST__CANCEL};
static const struct timespec zero_timeout = {0, 0};

/* ---- Waiting ---- */

/* Returns the number of ready descriptors, 0 when `timeout` expires, or -1. */
static int wait_for_fds(struct pollfd *fds, nfds_t count, st_utime_t timeout)
{
    const int ready = st__wait_raw(fds, count, &poll_wait, timeout);

    return ready >= 0 ? ready : errno == ETIME ? 0 : st__fail_after_wait();
}

/* Retries on EINTR: only a signal that the call's own mask unblocks may interrupt it. */
static int poll_now(struct pollfd *fds, nfds_t count)
{
    int ready;

    do
        ready = NEXT(poll)(fds, count, 0);
    while (ready < 0 && errno == EINTR);
    return ready;
}

/* Stores the blocked signals that `mask` unblocks in *signals. Returns true if there are any. */
static bool get_unblocked_signals(const sigset_t *mask, sigset_t *signals)
{
    pthread_sigmask(SIG_BLOCK, nullptr, signals);
    for (int number = 1; number < NSIG; number++)
        if (sigismember(mask, number) == 1)
            sigdelset(signals, number);
    return !sigisemptyset(signals);
}

/*
 * The signal mask belongs to the OS thread, and cannot change for one green thread's wait. So
 * `signals` stay blocked, a signalfd reports when one is pending, and a ppoll() with `mask` and a
 * zero timeout delivers it.
 */
static int wait_with_sigmask(struct pollfd *fds, nfds_t count, st_utime_t deadline,
                             const sigset_t *mask, const sigset_t *signals)
{
    struct pollfd *const all_fds = st__scratch_alloc((count + 1) * sizeof *fds);
    struct st__scratch_fd signal_fd;
    int ready = -1;

    if (!all_fds)
        return -1;
    if (st__scratch_fd_open(&signal_fd, signalfd(-1, signals, SFD_CLOEXEC)) == 0) {
        all_fds[0] = (struct pollfd){signal_fd.fd, POLLIN, 0};
        for (nfds_t i = 0; i < count; i++)
            all_fds[i + 1] = fds[i];
        while ((ready = wait_for_fds(all_fds, count + 1, st__get_remaining_time(deadline))) > 0 &&
               (ready = NEXT(ppoll)(fds, count, &zero_timeout, mask)) == 0)
            continue;
        st__scratch_fd_close(&signal_fd);
    }
    st__scratch_free(all_fds);
    return ready;
}

/* Like ppoll(), for `fds` that the caller has just polled and found not ready. */
static int wait_for_events(struct pollfd *fds, nfds_t count, st_utime_t timeout,
                           const sigset_t *mask)
{
    sigset_t signals;

    if (mask && get_unblocked_signals(mask, &signals))
        return wait_with_sigmask(fds, count, st__get_deadline(timeout), mask, &signals);
    return wait_for_fds(fds, count, timeout);
}

static int charge_poll(void)
{
    return st__charge_time_slice() ? st__yield_and_poll() : 0;
}

static st_utime_t milliseconds_to_timeout(int timeout)
{
    return timeout < 0 ? ST_UTIME_NO_TIMEOUT : (st_utime_t)timeout * 1000;
}

static st_utime_t timespec_to_timeout(const struct timespec *timeout)
{
    return timeout ? st__timespec_to_us(*timeout) : ST_UTIME_NO_TIMEOUT;
}

/* With a zero or invalid `timeout`, libc's call returns without blocking. */
static bool may_park(const struct timespec *timeout)
{
    return st__is_hooked() &&
           (!timeout || (st__is_valid_timespec(timeout) && timespec_to_timeout(timeout) > 0));
}

/* ---- poll() ---- */

static int poll_parking(struct pollfd *fds, nfds_t count, st_utime_t timeout, const sigset_t *mask)
{
    const int saved_errno = *st__get_errno_location();
    int ready = charge_poll();

    if (ready == 0)
        ready = poll_now(fds, count);
    if (ready == 0)
        ready = wait_for_events(fds, count, timeout, mask);
    return (int)st__finish_call(ready, saved_errno);
}

int poll(struct pollfd *fds, nfds_t count, int timeout)
{
    if (timeout == 0 || !st__is_hooked())
        return fds == &st__probe ? 1 : NEXT(poll)(fds, count, timeout);
    return poll_parking(fds, count, milliseconds_to_timeout(timeout), nullptr);
}

int ppoll(struct pollfd *fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask)
{
    if (!may_park(timeout))
        return NEXT(ppoll)(fds, count, timeout, mask);
    return poll_parking(fds, count, timespec_to_timeout(timeout), mask);
}

int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t capacity)
{
    if (count > capacity / sizeof *fds)
        __chk_fail();
    return poll(fds, count, timeout);
}

int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                const sigset_t *mask, size_t capacity)
{
    if (count > capacity / sizeof *fds)
        __chk_fail();
    return ppoll(fds, count, timeout, mask);
}

/* ---- epoll_wait() ---- */

static int epoll_parking(int epoll_fd, struct epoll_event *events, int capacity, st_utime_t timeout,
                         const sigset_t *mask)
{
    const int saved_errno = errno;
    st_utime_t deadline = 0;
    int ready = charge_poll();

    while (ready == 0 && (ready = NEXT(epoll_wait)(epoll_fd, events, capacity, 0)) == 0) {
        struct pollfd poll_entry = {epoll_fd, POLLIN, 0};

        if (!deadline)
            deadline = st__get_deadline(timeout);
        if ((ready = wait_for_events(&poll_entry, 1, st__get_remaining_time(deadline), mask)) <= 0)
            break;
        ready = poll_entry.revents & POLLNVAL ? st__fail(EBADF) : 0;
    }
    return (int)st__finish_call(ready, saved_errno);
}

int epoll_wait(int epoll_fd, struct epoll_event *events, int capacity, int timeout)
{
    if (timeout == 0 || !st__is_hooked())
        return NEXT(epoll_wait)(epoll_fd, events, capacity, timeout);
    return epoll_parking(epoll_fd, events, capacity, milliseconds_to_timeout(timeout), nullptr);
}

int epoll_pwait(int epoll_fd, struct epoll_event *events, int capacity, int timeout,
                const sigset_t *mask)
{
    if (timeout == 0 || !st__is_hooked())
        return NEXT(epoll_pwait)(epoll_fd, events, capacity, timeout, mask);
    return epoll_parking(epoll_fd, events, capacity, milliseconds_to_timeout(timeout), mask);
}

/* glibc 2.34 has no definition to call. */
int epoll_pwait2(int epoll_fd, struct epoll_event *events, int capacity,
                 const struct timespec *timeout, const sigset_t *mask)
{
    if (!may_park(timeout))
        return (int)syscall(SYS_epoll_pwait2, epoll_fd, events, capacity, timeout, mask,
                            (size_t)NSIG / CHAR_BIT);
    return epoll_parking(epoll_fd, events, capacity, timespec_to_timeout(timeout), mask);
}

/* ---- select() ---- */

constexpr int SET_COUNT = 3;
constexpr int WORD_BITS = CHAR_BIT * sizeof(unsigned long);

/* A select() on at most this many descriptors allocates no memory. */
constexpr nfds_t STACK_FD_COUNT = 32;

static const short set_events[SET_COUNT] = {POLLIN, POLLOUT, POLLPRI};

/* The caller's sets may be larger or smaller than an fd_set, so they are accessed by word. */
struct select_args {
    int fd_limit;
    unsigned long *sets[SET_COUNT];
};

/* Linux reads the sets only up to the descriptor table's size, as select(getdtablesize()) needs. */
static int clamp_to_fd_table(int fd_limit)
{
    FILE *const status = fd_limit > FD_SETSIZE ? fopen("/proc/self/status", "re") : nullptr;
    char line[128];
    int size = fd_limit;

    if (!status)
        return fd_limit;
    /* NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): the kernel prints an int */
    while (fgets(line, sizeof line, status) && sscanf(line, "FDSize: %d", &size) != 1)
        continue;
    fclose(status);
    return size < fd_limit ? size : fd_limit;
}

/* Returns the number of descriptors in any set, and stores the first `capacity` in `fds`. */
static nfds_t sets_to_pollfds(const struct select_args *select_args, struct pollfd *fds,
                              nfds_t capacity)
{
    nfds_t count = 0;

    for (int base = 0; base < select_args->fd_limit; base += WORD_BITS) {
        unsigned long words[SET_COUNT], combined = 0;

        for (int set = 0; set < SET_COUNT; set++)
            combined |= words[set] =
                select_args->sets[set] ? select_args->sets[set][base / WORD_BITS] : 0;
        for (; combined && base + __builtin_ctzl(combined) < select_args->fd_limit;
             combined &= combined - 1, count++) {
            const int bit = __builtin_ctzl(combined);
            int events = 0;

            for (int set = 0; set < SET_COUNT; set++)
                events |= words[set] >> bit & 1 ? set_events[set] : 0;
            if (count < capacity)
                fds[count] = (struct pollfd){base + bit, (short)events, 0};
        }
    }
    return count;
}

static void restore_sets(const struct select_args *select_args, const struct pollfd *fds,
                         nfds_t count)
{
    for (nfds_t i = 0; i < count; i++) {
        const int fd = fds[i].fd < 0 ? ~fds[i].fd : fds[i].fd;

        for (int set = 0; set < SET_COUNT; set++)
            if (fds[i].events & set_events[set])
                select_args->sets[set][fd / WORD_BITS] |= 1UL << fd % WORD_BITS;
    }
}

static int select_now(const struct select_args *select_args)
{
    int ready;

    do
        ready = NEXT(pselect)(select_args->fd_limit, (fd_set *)select_args->sets[0],
                              (fd_set *)select_args->sets[1], (fd_set *)select_args->sets[2],
                              &zero_timeout, nullptr);
    while (ready < 0 && errno == EINTR);
    return ready;
}

static int select_with_pollfds(const struct select_args *select_args, struct pollfd *fds,
                               nfds_t count, st_utime_t deadline, const sigset_t *mask)
{
    int ready;

    while ((ready = select_now(select_args)) == 0) {
        /*
         * Disable entries with a POLLHUP or POLLERR that select() ignores, or every wait would
         * return.
         */
        for (nfds_t i = 0; i < count; i++)
            if (fds[i].revents & (POLLHUP | POLLERR))
                fds[i] = (struct pollfd){~fds[i].fd, fds[i].events, 0};
        if ((ready = wait_for_events(fds, count, st__get_remaining_time(deadline), mask)) == 0)
            break;
        restore_sets(select_args, fds, count);
        for (nfds_t i = 0; i < count; i++)
            if (fds[i].revents & POLLNVAL)
                return st__fail(EBADF);
        if (ready < 0)
            break;
    }
    return ready;
}

static int select_parking(int fd_limit, fd_set *readable, fd_set *writable, fd_set *exceptional,
                          st_utime_t deadline, const sigset_t *mask)
{
    const int saved_errno = errno;

    if (charge_poll() < 0)
        return -1;

    const struct select_args select_args = {
        clamp_to_fd_table(fd_limit), {(void *)readable, (void *)writable, (void *)exceptional}};
    struct pollfd stack_fds[STACK_FD_COUNT];
    const nfds_t count = sets_to_pollfds(&select_args, stack_fds, STACK_FD_COUNT);
    struct pollfd *const fds =
        count <= STACK_FD_COUNT ? stack_fds : st__scratch_alloc(count * sizeof *fds);

    if (!fds)
        return -1;
    if (fds != stack_fds)
        sets_to_pollfds(&select_args, fds, count);

    const int ready = select_with_pollfds(&select_args, fds, count, deadline, mask);

    if (fds != stack_fds)
        st__scratch_free(fds);
    return (int)st__finish_call(ready, saved_errno);
}

int pselect(int fd_limit, fd_set *readable, fd_set *writable, fd_set *exceptional,
            const struct timespec *timeout, const sigset_t *mask)
{
    if (!may_park(timeout))
        return NEXT(pselect)(fd_limit, readable, writable, exceptional, timeout, mask);
    return select_parking(fd_limit, readable, writable, exceptional,
                          st__get_deadline(timespec_to_timeout(timeout)), mask);
}

/* As in Linux, tv_usec may exceed one second, and *timeout is updated to the remaining time. */
int select(int fd_limit, fd_set *readable, fd_set *writable, fd_set *exceptional,
           struct timeval *timeout)
{
    if (!st__is_hooked() || (timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0 ||
                                         (timeout->tv_sec == 0 && timeout->tv_usec == 0))))
        return NEXT(select)(fd_limit, readable, writable, exceptional, timeout);

    st_utime_t time = ST_UTIME_NO_TIMEOUT;

    if (timeout &&
        ckd_add(&time, st__timespec_to_us((struct timespec){timeout->tv_sec, 0}), timeout->tv_usec))
        time = ST_UTIME_NO_TIMEOUT;

    const st_utime_t deadline = st__get_deadline(time);
    const int ready = select_parking(fd_limit, readable, writable, exceptional, deadline, nullptr);

    if (timeout && deadline != ST_UTIME_NO_TIMEOUT) {
        const struct timespec remaining =
            st__to_timespec(st__min(st__get_remaining_time(deadline), time));

        *timeout = (struct timeval){remaining.tv_sec, remaining.tv_nsec / 1000};
    }
    return ready;
}
