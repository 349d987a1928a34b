/* Address resolution, and helpers that create and configure sockets. */
#ifndef ST_ADDRESS_H
#define ST_ADDRESS_H

#include "core/runtime.h"
#include "st_net.h"

constexpr int ST__MAX_ADDRESS_COUNT = 16; /* addresses of one host name that are tried */

#define ST__UDP_PATH_MESSAGE "UDP needs HOST:PORT, not a path"

enum st__resolve_mode : unsigned char {
    ST__RESOLVE_LOOKUP,   /* the port is optional */
    ST__RESOLVE_CONNECT,  /* address families alternate */
    ST__RESOLVE_UDP_PEER, /* IPv4 first, as connect(2) cannot detect an absent peer */
    ST__RESOLVE_BIND,     /* IPv4 first; an empty host is the wildcard address */
};

/* st_resolve(), with the result order and defaults of `mode`. Never returns 0. */
int st__resolve(const char *text, enum st__resolve_mode mode, struct st_address *addresses,
                int count, st_utime_t timeout);

/* Converts an IPv4-mapped IPv6 `address` to AF_INET. Leaves any other unchanged. */
void st__unmap_ipv4(struct st_address *address);

/*
 * Returns whether `osfd`, which is connected to the port of `destination`, is its own peer. The
 * kernel can choose a local destination's port as the ephemeral port if nothing is bound to it.
 */
bool st__is_self_connected(int osfd, const struct st_address *destination);

/* listen.c: returns a non-blocking socket, which is dual-stack if `family` is AF_INET6. */
int st__open_socket(int family, int type);

/* listen.c: returns such a socket, bound to `text` as st_listen() describes. */
int st__open_bound_socket(const char *text, int type, int flags, st_utime_t timeout);

/* listen.c: returns a descriptor on which another VP can accept clients of `listener`. */
int st__share_listener(int listener);

static inline const struct sockaddr *st__get_sockaddr(const struct st_address *address)
{
    return (const struct sockaddr *)&address->storage;
}

/* Set and get socket options of type int. */
static inline int st__set_option(int osfd, int level, int name, int value)
{
    return setsockopt(osfd, level, name, &value, sizeof value);
}

static inline int st__get_option(int osfd, int level, int name)
{
    int value;

    return getsockopt(osfd, level, name, &value, &(socklen_t){sizeof value}) < 0 ? -1 : value;
}

/* Closes `osfd` on an error path, and returns -1 with the current errno. */
static inline int st__close_and_fail(int osfd)
{
    ST__PRESERVE_ERRNO
        close(osfd);
    return st__fail(errno);
}

#endif
