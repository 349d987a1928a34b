/* Opening and closing UDP sockets. */
#include "udp.h"
#include "error_message.h"

#include <stdlib.h>

static thread_local struct st__closed_list closed_sockets;

/* Connects `bound`, or a new socket if that is -1, to the first of `addresses` that has a route. */
static int connect_first(int bound, const struct st_address *addresses, int count)
{
    for (int i = 0; i < count; i++) {
        const struct st_address *const address = &addresses[i];
        const int osfd =
            bound >= 0 ? bound : st__open_socket(address->storage.ss_family, SOCK_DGRAM);

        if (osfd >= 0 && st__libc.connect(osfd, st__get_sockaddr(address), address->size) == 0)
            return osfd;
        if (osfd >= 0 && osfd != bound)
            st__close_and_fail(osfd);
    }
    return bound >= 0 ? st__close_and_fail(bound) : -1;
}

static int bind_and_connect(const char *local, const struct st_address *addresses, int count,
                            int flags, st_utime_t deadline)
{
    const int bound =
        local ? st__open_bound_socket(local, SOCK_DGRAM, flags, st__get_remaining_time(deadline))
              : -1;

    return local && bound < 0 ? -1 : connect_first(bound, addresses, count);
}

static int open_socket(const char *local, const char *remote, int flags, st_utime_t timeout)
{
    const st_utime_t deadline = st__get_deadline(timeout);
    struct st_address addresses[ST__MAX_ADDRESS_COUNT];

    if (!remote)
        return st__open_bound_socket(local ? local : ":0", SOCK_DGRAM, flags, timeout);

    const int count =
        st__resolve(remote, ST__RESOLVE_UDP_PEER, addresses, ST__MAX_ADDRESS_COUNT, timeout);

    if (count < 0)
        return -1;
    if (addresses->storage.ss_family == AF_UNIX)
        return st__fail_with_message(EINVAL, ST__UDP_PATH_MESSAGE);
    if (!local && (flags & ~ST_REUSEPORT))
        return st__fail(EINVAL);

    const int osfd = bind_and_connect(local, addresses, count, flags, deadline);

    if (osfd < 0 || !st__is_self_connected(osfd, addresses))
        return osfd;

    /* While `osfd` holds the peer's port, a second socket gets another, unless `local` names it. */
    const int replacement = bind_and_connect(local, addresses, count, flags, deadline);

    if (replacement < 0 && local && errno == EADDRINUSE)
        return osfd;
    st__close_and_fail(osfd);
    return replacement;
}

/* Requests each datagram's destination address, if `osfd` is bound to the wildcard address. */
static void enable_pktinfo(st_udp_t udp, int osfd)
{
    union {
        struct sockaddr any;
        struct sockaddr_in in;
        struct sockaddr_in6 in6;
    } bound = {.in6 = {0}};

    getsockname(osfd, &bound.any, &(socklen_t){sizeof bound});
    if (bound.any.sa_family == AF_INET6 ? !IN6_IS_ADDR_UNSPECIFIED(&bound.in6.sin6_addr)
                                        : bound.in.sin_addr.s_addr != INADDR_ANY)
        return;
    udp->port = bound.in.sin_port;
    st__set_option(osfd, IPPROTO_IP, IP_PKTINFO, 1);
    if (bound.any.sa_family == AF_INET6)
        st__set_option(osfd, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1);
}

st_udp_t st_udp_open(const char *local, const char *remote, int flags, st_utime_t timeout)
{
    const int osfd = open_socket(local, remote, flags, timeout);
    st_udp_t udp = osfd < 0 ? nullptr : st__local_new_reusable(&closed_sockets, sizeof *udp);

    if (!udp) {
        if (osfd >= 0)
            st__close_and_fail(osfd);
        return nullptr;
    }
    if (!(udp->fd = st__netfd_adopt(osfd, ST__MESSAGE_SOCKET))) {
        st__local_recycle(&closed_sockets, &udp->local);
        return nullptr;
    }
    st__gso_init(&udp->gso, osfd);
    st__set_option(osfd, IPPROTO_UDP, ST__UDP_GRO, 1);
    enable_pktinfo(udp, osfd);
    return udp;
}

int st_udp_close(st_udp_t udp)
{
    if (st__local_check_destroy(udp) < 0)
        return -1;
    if ((udp->sender_count > 0 || udp->is_receiving) && !st__is_orphaned(udp))
        return st__fail(EBUSY);
    if (st_netfd_close(udp->fd) < 0 && errno == EBUSY)
        return -1;
    free(udp->messages);
    st__local_recycle(&closed_sockets, &udp->local);
    return 0;
}

st_netfd_t st_udp_netfd(st_udp_t udp)
{
    return st__local_check(udp) < 0 ? nullptr : udp->fd;
}
