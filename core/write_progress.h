/*
 * Write timeouts that measure the time without progress by the peer. A full socket becomes writable
 * only after the peer has taken a large part of the send buffer, which can be megabytes, so a
 * writer waits in intervals and checks between them whether the kernel's queue has shrunk.
 */
#ifndef ST_WRITE_PROGRESS_H
#define ST_WRITE_PROGRESS_H

#include "netfd.h"

struct st__progress {
    st_utime_t timeout;
    st_utime_t deadline; /* `timeout` after the start, or after the last observed progress */
    int queued_size;     /* at the last check, or -1 before the first */
};

/* Makes no system call, so a wait that ends within its first interval costs no more than others. */
static inline struct st__progress st__start_progress(st_utime_t timeout)
{
    return (struct st__progress){timeout, st__get_deadline(timeout), -1};
}

/* Returns how long to wait before the next st__check_progress(). */
st_utime_t st__get_progress_interval(const struct st__progress *progress);

/* Renews the deadline if the peer has made progress. Fails with ETIME once it has passed. */
int st__check_progress(struct st__progress *progress, const struct _st_netfd *fd);

/* Returns the size of the output that the peer has yet to take, or 0 if `fd` cannot tell. */
int st__get_queued_size(const struct _st_netfd *fd);

/* st__netfd_wait() for POLLOUT, with a `timeout` that the peer's progress renews. */
int st__wait_writable(st_netfd_t fd, st_utime_t timeout);

#endif
