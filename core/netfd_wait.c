/* Waiting until a netfd is ready. */
#include "netfd.h"

int st__netfd_yield(const struct _st_netfd *fd)
{
    const uint32_t generation = fd->generation;

    if (st__yield_interruptibly() < 0)
        return -1;
    return fd->generation == generation ? 0 : st__fail(EBADF);
}

static const struct st__wait_type *get_wait_type(uint32_t events)
{
    static const struct st__wait_type read_wait_type = {.name = "read",
                                                        .abort_mask = ST__ALL_ABORTS};
    static const struct st__wait_type write_wait_type = {.name = "write",
                                                         .abort_mask = ST__ALL_ABORTS};

    if (events == POLLIN)
        return &read_wait_type;
    return events == POLLOUT ? &write_wait_type : &st__poll_wait_type;
}

static inline int wait_for_events(st_netfd_t fd, uint32_t events,
                                  enum st__registration registration,
                                  const struct st__wait_type *wait_type, st_utime_t timeout)
{
    const uint32_t generation = fd->generation;
    struct st__watch watch;

    watch.revents = 0;
    for (;;) {
        if (st__add_watch(fd->slot, &watch, events, registration) < 0) {
            if (errno != EPERM)
                return -1;
            /*
             * A file that epoll does not support is always readable and writable, and has no other
             * events.
             */
            if (events & (POLLIN | POLLOUT))
                return st__netfd_yield(fd) < 0 ? -1 : (int)events;
        }
        watch.skipped_read = fd->is_drained;
        if (st__park(wait_type, timeout) < 0)
            return -1;
        if (fd->generation != generation || (watch.revents & POLLNVAL))
            return st__fail(EBADF);
        if (watch.revents)
            break;
    }
    if (events & POLLIN)
        fd->is_drained = false;
    return (int)watch.revents;
}

/*
 * A socket with entries in its error queue, and a datagram socket after shutdown(), stay ready for
 * epoll while their calls fail with EAGAIN. Level-triggered waits for them would spin.
 */
int st__netfd_wait(st_netfd_t fd, uint32_t events, st_utime_t timeout)
{
    const bool reads_messages = fd->kind == ST__MESSAGE_SOCKET && (events & POLLIN);
    const int revents = wait_for_events(fd, events | (reads_messages ? POLLRDHUP : 0),
                                        fd->is_edge_triggered ? ST__EDGE_TRIGGERED : ST__PERSISTENT,
                                        get_wait_type(events), timeout);

    if (revents < 0)
        return -1;
    if (ST__UNLIKELY(revents & (POLLERR | POLLHUP | POLLRDHUP)))
        fd->is_edge_triggered = true;
    return 0;
}

short st__netfd_get_revents(const struct _st_netfd *fd, short events)
{
    struct pollfd pollfd = {fd->osfd, events, 0};

    st__poll_now(&pollfd, 1);
    return pollfd.revents;
}

int st_netfd_poll(st_netfd_t fd, int how, st_utime_t timeout)
{
    const short events = (short)(how & ST__POLL_EVENTS);

    if (st__netfd_check(fd) < 0)
        return -1;
    if (!events && !(how & (POLLERR | POLLHUP)))
        return st__fail(EINVAL);

    for (const uint32_t generation = fd->generation;;) {
        const int result = wait_for_events(fd, (uint32_t)events, ST__PERSISTENT,
                                           get_wait_type((uint32_t)events), timeout);

        if (result < 0 && errno != ETIME)
            return -1;
        if (fd->generation != generation)
            return st__fail(EBADF);

        /* The registration may be for a file that dup2() has replaced, so poll(2) confirms it. */
        const int revents = st__netfd_get_revents(fd, events);

        if (revents)
            return revents & POLLNVAL ? st__fail(EBADF) : 0;
        if (result < 0)
            return -1;
        if (st__slot_verify(&fd->vp->poller, fd->slot))
            return 0; /* the event was real, and another thread has consumed it */
    }
}
