/* Datagram coalescing: st_sendto() copies datagrams into a queue, which is sent with GSO later. */
#ifndef ST_UDP_COALESCING_H
#define ST_UDP_COALESCING_H

#include "netfd.h"

/* For a new netfd of a message socket: turns coalescing on if ST_UDP_COALESCE asks for it. */
void st__coalescing_open(st_netfd_t fd);

/* Sends the queued datagrams of `fd`, which has a coalescer, and frees that. Never switches. */
void st__coalescing_close(st_netfd_t fd);

/* Sends every datagram that the calling VP has queued, and frees its queues. Never switches. */
void st__coalescing_destroy(void);

/*
 * For `fd` with a coalescer, in place of sendmsg(2). Returns 1 if `message` was queued; 0 if the
 * caller must send it, as nothing is queued before it; or -1 as st__flush_datagrams() does.
 */
int st__queue_datagram(st_netfd_t fd, const struct msghdr *message, int flags, st_utime_t timeout);

/* Parks until `fd` has no queued datagram. Fails as st__netfd_wait() does. */
int st__wait_for_empty_queue(st_netfd_t fd, st_utime_t timeout);

/* The part of st__flush_datagrams() that is not inline. */
int st__flush_coalescer(st_netfd_t fd, st_utime_t timeout);

/*
 * Precedes any other send on `fd`, to keep the order. st__wait_for_empty_queue(), which then also
 * fails with the deferred error, once.
 */
static inline int st__flush_datagrams(st_netfd_t fd, st_utime_t timeout)
{
    return ST__UNLIKELY(fd->coalescer) ? st__flush_coalescer(fd, timeout) : 0;
}

/*
 * Sends the datagrams that the calling OS thread has queued for the descriptor `osfd`, if any.
 * Needs no VP, never switches, and preserves errno.
 */
void st__drain_datagrams(int osfd);

#endif
