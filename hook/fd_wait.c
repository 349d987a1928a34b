/*
 * Descriptor waits for hooked calls. Flags and timeouts are queried in each call and never cached,
 * so dup(), ioctl() and other processes cannot make them stale.
 */
#include "fd_wait.h"
#include "retry.h"
#include "timespec.h"

#include <fcntl.h>
#include <sys/stat.h>

/*
 * After a descriptor is found unable to block, only one call in this many checks again. It is prime
 * so that it does not synchronize with a caller's loop.
 */
constexpr unsigned YIELD_CHECK_PERIOD = 61;

/* The number of waits that skip the yield, for each yield after which no data had arrived. */
constexpr unsigned YIELD_BACKOFF_COUNT = 4;

static const struct st__wait_type read_wait = {.name = "read", .abort_mask = ST__CANCEL};
static const struct st__wait_type write_wait = {.name = "write", .abort_mask = ST__CANCEL};

/* The number of waits that still skip the yield. */
static thread_local unsigned yield_skip_count;

/* ---- Querying the descriptor ---- */

bool st__is_blocking_fd(struct st__wait_state *state)
{
    if (!state->is_blocking)
        state->is_blocking =
            !(NEXT(fcntl)(state->fd, F_GETFL) & O_NONBLOCK); /* an error, -1, has every bit set */
    return state->is_blocking;
}

int st__poll_fd(int fd, short events)
{
    struct pollfd poll_entry = {fd, events, 0};

    NEXT(poll)(&poll_entry, 1, 0);
    return poll_entry.revents;
}

int st__get_socket_option(int fd, int name)
{
    int value;

    return getsockopt(fd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value}) < 0 ? -1 : value;
}

static st_utime_t get_socket_timeout(int fd, int name)
{
    struct timeval timeout;

    if (getsockopt(fd, SOL_SOCKET, name, &timeout, &(socklen_t){sizeof timeout}) < 0 ||
        (timeout.tv_sec == 0 && timeout.tv_usec == 0))
        return ST_UTIME_NO_TIMEOUT;
    return st__timespec_to_us((struct timespec){timeout.tv_sec, timeout.tv_usec * 1000});
}

/* Returns how much longer the kernel would block: 0 for a non-blocking descriptor. */
static st_utime_t get_remaining_timeout(struct st__wait_state *state)
{
    if (state->deadline)
        return st__get_remaining_time(state->deadline);
    if (!st__is_blocking_fd(state))
        return 0;

    const st_utime_t timeout =
        get_socket_timeout(state->fd, state->events == POLLIN ? SO_RCVTIMEO : SO_SNDTIMEO);

    state->deadline = st__get_deadline(timeout);
    return timeout;
}

/* ---- Waiting ---- */

/* Sleeps for `duration`, or yields if that is 0. Fails with EBADF if `fd` is closed meanwhile. */
static int yield_watching_fd(int fd, const struct st__wait_type *wait_type, st_utime_t duration)
{
    struct st__slot *const slot = st__slot_get_or_create(st__get_poller(), fd);
    struct st__watch watch = {.events = 0};

    if (!slot)
        return -1;
    st__add_waiter(&slot->watches, &watch.waiter);

    const int result = duration ? st__wait(nullptr, wait_type, duration) : st__yield_and_poll();

    st__remove_waiters(st__get_current_thread());
    if (result < 0 && errno != ETIME)
        return st__fail_after_wait();
    return watch.revents & ST__CLOSED_BY_HOOK ? st__fail(EBADF) : 0;
}

static const struct st__wait_type *get_wait_type(const struct st__wait_state *state)
{
    return state->events == POLLIN ? &read_wait : &write_wait;
}

int st__sleep_before_retry(struct st__wait_state *state)
{
    const st_utime_t timeout = get_remaining_timeout(state);

    if (timeout == 0)
        return st__fail(EAGAIN);
    return yield_watching_fd(state->fd, get_wait_type(state),
                             st__min(timeout, ST__RETRY_INTERVAL_US));
}

/*
 * On a busy VP, data often arrives while the other runnable threads run. Retrying the read after a
 * yield then saves the timeout query and the poller registration.
 */
static bool should_yield_before_polling(struct st__wait_state *state)
{
    if (state->has_yielded) {
        yield_skip_count += YIELD_BACKOFF_COUNT;
        return false;
    }
    if (state->events != POLLIN || state->deadline ||
        st__get_runnable_count() < ST__MIN_RUNNABLE_TO_YIELD || !st__is_blocking_fd(state))
        return false;
    if (yield_skip_count == 0)
        return true;
    yield_skip_count--;
    return false;
}

bool st__will_yield_before_polling(struct st__wait_state *state)
{
    return yield_skip_count == 0 && !(st__get_pending_aborts() & ST__CANCEL) &&
           st__is_blocking_fd(state);
}

int st__wait_for_fd(struct st__wait_state *state)
{
    struct pollfd poll_entry = {state->fd, state->events == POLLIN ? POLLIN | POLLRDHUP : POLLOUT,
                                0};

    /*
     * A descriptor can stay ready while the call would block, for example if its error queue has
     * entries or a datagram's destination Unix socket is full. Polling it would busy-loop.
     */
    if (state->revents && (state->revents = (short)st__poll_fd(poll_entry.fd, poll_entry.events))) {
        state->is_shut_down = !state->is_shut_down && (state->revents & POLLRDHUP);
        return state->is_shut_down ? 0 : st__sleep_before_retry(state);
    }
    if ((state->has_yielded = should_yield_before_polling(state)))
        return yield_watching_fd(poll_entry.fd, &read_wait, 0);

    const st_utime_t timeout = get_remaining_timeout(state);

    if (timeout == 0)
        return st__fail(EAGAIN);
    if (st__wait_raw(&poll_entry, 1, get_wait_type(state), timeout) < 0)
        return errno == ETIME ? st__fail(EAGAIN) : st__fail_after_wait();
    state->revents = poll_entry.revents;
    return poll_entry.revents & POLLNVAL ? st__fail(EBADF) : 0;
}

static bool is_disk_file(int fd)
{
    struct stat status;

    return fstat(fd, &status) == 0 && (S_ISREG(status.st_mode) || S_ISBLK(status.st_mode));
}

/* A call that cannot block, on a disk file or with O_NONBLOCK, must not context switch. */
int st__end_time_slice(int fd, bool is_socket)
{
    static thread_local unsigned skip_count;

    if (skip_count > 0) {
        skip_count--;
        return 0;
    }
    if (st__is_blocking_fd(&(struct st__wait_state){.fd = fd}) && (is_socket || !is_disk_file(fd)))
        return yield_watching_fd(fd, &read_wait, 0);
    skip_count = YIELD_CHECK_PERIOD - 1;
    return 0;
}
