/* Waiting for one descriptor with the blocking mode and timeout that the kernel would apply. */
#ifndef ST_HOOK_FD_WAIT_H
#define ST_HOOK_FD_WAIT_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/*
 * Set in revents, with POLLNVAL, by a hooked close. The poller also reports POLLNVAL when a file
 * that it registered has been closed, which a thread that registered no events must ignore.
 */
constexpr int ST__CLOSED_BY_HOOK = 1 << 16;

/* Running this many threads takes about one round trip to a nearby peer. */
constexpr size_t ST__MIN_RUNNABLE_TO_YIELD = 16;

/* The state of one hooked call's waits. All fields but `fd` and `events` start as zero. */
struct st__wait_state {
    int fd;
    short events;        /* POLLIN or POLLOUT */
    short revents;       /* from the last wait; the caller clears it after progress */
    bool is_blocking;    /* `fd` is known to lack O_NONBLOCK */
    bool has_yielded;    /* the last wait was a yield, without the poller */
    bool is_shut_down;   /* the last wait found POLLRDHUP, so a read cannot block */
    st_utime_t deadline; /* from SO_RCVTIMEO or SO_SNDTIMEO; 0 until queried */
};

/* Returns true if state->fd is open and lacks O_NONBLOCK. */
bool st__is_blocking_fd(struct st__wait_state *state);

/*
 * Call after an attempt failed with EAGAIN. Returns 0 when the caller should retry. Errors: EAGAIN,
 * state->fd is non-blocking or its timeout expired; ECANCELED; EBADF, it was closed.
 */
int st__wait_for_fd(struct st__wait_state *state);

/* The same, for a condition that has no poll event: sleeps for at most ST__RETRY_INTERVAL_US. */
int st__sleep_before_retry(struct st__wait_state *state);

/*
 * For a read's first wait, with ST__MIN_RUNNABLE_TO_YIELD threads runnable. Returns true if
 * st__wait_for_fd() would only yield, and so is harmless even if data has arrived.
 */
bool st__will_yield_before_polling(struct st__wait_state *state);

/* Returns the revents of poll(2) with a timeout of 0. */
int st__poll_fd(int fd, short events);

/* Returns the integer SOL_SOCKET option `name`, or -1. */
int st__get_socket_option(int fd, int name);

/* The slow path of st__charge_read(). Yields only if a read of `fd` could have parked. */
int st__end_time_slice(int fd, bool is_socket);

/*
 * Call before a read or accept, so that an always-ready `fd` cannot starve other threads. Yields if
 * the time slice has expired. Errors: ECANCELED; EBADF, `fd` was closed during the yield.
 */
static inline int st__charge_read(int fd, bool is_socket)
{
    return ST__UNLIKELY(st__charge_time_slice()) ? st__end_time_slice(fd, is_socket) : 0;
}

#pragma GCC visibility pop

#endif
