/* Netfds, and waiting for them and for raw descriptors. */
#ifndef ST_NETFD_H
#define ST_NETFD_H

#include "park.h"

/* The events that poll(2) and epoll can be asked for. Both use the same bits. */
constexpr int ST__POLL_EVENTS =
    POLLIN | POLLPRI | POLLOUT | POLLRDNORM | POLLRDBAND | POLLWRNORM | POLLWRBAND | POLLRDHUP;

extern const struct st__wait_type st__poll_wait_type;

/* The waiter record for a descriptor. It stays in the slot until its thread runs again. */
struct st__watch {
    struct st__waiter waiter;
    uint32_t events;
    uint32_t revents;  /* POLLNVAL: the descriptor was closed; 0 after a wake-up: register again */
    bool skipped_read; /* the thread waits without having tried to read */
    bool is_direct;    /* ppoll() reports its events, and epoll does not */
};

enum st__netfd_kind : uint8_t { ST__FILE, ST__STREAM_SOCKET, ST__MESSAGE_SOCKET };

/* A closed netfd is kept for reuse, so that a stale handle does not point to freed memory. */
struct _st_netfd {
    struct st__link link; /* first, so that valgrind sees the netfd as reachable */
    struct st__vp *vp;    /* nullptr once the VP is destroyed */
    struct st__slot *slot;
    int osfd;            /* -1 once it is closed and its destructor has run */
    uint32_t generation; /* incremented by each close, to detect one during a wait */
    enum st__netfd_kind kind;
    bool closed;
    bool is_drained;        /* the last read was short, so the next would very likely give EAGAIN */
    bool is_edge_triggered; /* it has reported an error or a shutdown, which may never clear */
    struct st__coalescer *coalescer; /* nullptr unless datagram coalescing is on */
    void *value;
    void (*destructor)(void *value);
};

void st__netfds_init(struct st__vp *vp);
void st__netfds_destroy(struct st__vp *vp);

/* Wraps `osfd`, which is non-blocking already. Closes it on failure. */
st_netfd_t st__netfd_adopt(int osfd, enum st__netfd_kind kind);

/* st_netfd_close() without its checks. Threads that wait for `fd` fail with EBADF. */
int st__netfd_force_close(st_netfd_t fd);

/* Returns 0 if the calling VP may use `fd`. Errors: EBADF, EPERM. */
static inline int st__netfd_check(const struct _st_netfd *fd)
{
    if (ST__UNLIKELY(!fd || fd->closed))
        return st__fail(EBADF);
    return ST__UNLIKELY(!fd->vp || fd->vp != st__vp) ? st__fail(EPERM) : 0;
}

/* Parks until `fd` has one of the poll(2) `events`. Fails as st__wait() does, or with EBADF. */
int st__netfd_wait(st_netfd_t fd, uint32_t events, st_utime_t timeout);

/*
 * After st__netfd_wait() with `timeout` has returned 0: the timeout for the next wait, if the call
 * still would block. Entries that arrive in a socket's error queue wake it but are not progress.
 */
static inline st_utime_t st__netfd_get_retry_timeout(const struct _st_netfd *fd, st_utime_t timeout)
{
    if (!ST__UNLIKELY(fd->is_edge_triggered) || timeout == ST_UTIME_NO_TIMEOUT)
        return timeout;

    const st_utime_t deadline = fd->vp->current->timer.deadline, now = fd->vp->timers.now;

    return deadline > now ? st__min(deadline - now, timeout) : 0;
}

/*
 * Returns true if a read of `fd` should wait first, because it would very likely fail with EAGAIN.
 * If that wait fails with ETIME, the caller must still try the read: epoll does not report data
 * below SO_RCVLOWAT, nor a file that dup2() has just installed at the descriptor.
 */
static inline bool st__netfd_should_wait_first(st_netfd_t fd)
{
    if (!fd->is_drained || fd->slot->registration != ST__PERSISTENT || fd->is_edge_triggered ||
        fd->vp->current->pending_aborts)
        return false;
    if (ST__UNLIKELY(fd->slot->rcvlowat == ST__RCVLOWAT_UNKNOWN))
        st__slot_query_rcvlowat(fd->slot);
    return fd->slot->rcvlowat == ST__RCVLOWAT_DEFAULT;
}

/* st__yield_interruptibly(), failing with EBADF if the netfd is closed meanwhile. */
int st__netfd_yield(const struct _st_netfd *fd);

/* poll(2) with a zero timeout, retried after EINTR. */
int st__poll_now(struct pollfd *pollfds, size_t count);

/* Returns the revents that poll(2) gives for `events` now. */
short st__netfd_get_revents(const struct _st_netfd *fd, short events);

/*
 * Parks until one of `pollfds` has an event, without calling poll(2) first. Sets revents, and
 * returns how many are nonzero. Fails as st__park() does, or with the errors of epoll_ctl().
 */
int st__wait_raw(struct pollfd *pollfds, size_t count, const struct st__wait_type *wait_type,
                 st_utime_t timeout);

/*
 * Returns true if `error` belongs to a connection that failed in the listen backlog, not to the
 * listener. accept(2) lists these, and also EOPNOTSUPP, which a datagram socket always returns.
 */
static inline bool st__is_connection_error(int error)
{
    return error == ECONNABORTED || error == ENETDOWN || error == EPROTO || error == ENOPROTOOPT ||
           error == EHOSTDOWN || error == ENONET || error == EHOSTUNREACH || error == ENETUNREACH;
}

/* st_accept(), with accept4's flags. */
st_netfd_t st__accept(st_netfd_t fd, struct sockaddr *addr, socklen_t *addrlen, int flags,
                      st_utime_t timeout);

#endif
