/* Creating, binding and duplicating listening sockets. */
#include "address.h"
#include "core/runtime.h"
#include "error_message.h"

#include <fcntl.h>
#include <limits.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <sys/un.h>

constexpr int MAX_BACKLOG = INT_MAX; /* the kernel lowers it to net.core.somaxconn */

int st__open_socket(int family, int type)
{
    const int osfd = socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (osfd < 0 || family == AF_UNIX)
        return osfd;
    /* Streams do their own buffering. Accepted sockets inherit TCP_NODELAY from the listener. */
    if ((type == SOCK_STREAM && st__set_option(osfd, IPPROTO_TCP, TCP_NODELAY, 1) < 0) ||
        (family == AF_INET6 && st__set_option(osfd, IPPROTO_IPV6, IPV6_V6ONLY, 0) < 0))
        return st__close_and_fail(osfd);
    return osfd;
}

/*
 * Unlinks the socket file of `address` if no socket is bound to it. The probe is a datagram socket,
 * so a live listener causes EPROTOTYPE and sees no connection.
 */
static bool remove_stale_socket(const struct st_address *address)
{
    const char *const path =
        (const char *)&address->storage + offsetof(struct sockaddr_un, sun_path);
    struct stat file;
    bool is_stale = false;

    if (*path && lstat(path, &file) == 0 && S_ISSOCK(file.st_mode)) {
        const int probe = st__open_socket(AF_UNIX, SOCK_DGRAM);

        if (probe < 0)
            return false;
        is_stale = st__libc.connect(probe, st__get_sockaddr(address), address->size) < 0 &&
                   errno == ECONNREFUSED;
        close(probe);
    }
    errno = EADDRINUSE;
    return is_stale && unlink(path) == 0;
}

/* Copies the integer options that affect a listener or that its connections inherit. */
static int copy_options(int to, int from)
{
    constexpr int BOUND_INTERFACE = 62; /* SO_BINDTOIFINDEX, which not every libc names */
    static const int options[][2] = {
        {SOL_SOCKET, BOUND_INTERFACE}, {IPPROTO_IPV6, IPV6_V6ONLY},
        {IPPROTO_IP, IP_FREEBIND},     {SOL_SOCKET, SO_KEEPALIVE},
        {IPPROTO_TCP, TCP_KEEPIDLE},   {IPPROTO_TCP, TCP_KEEPINTVL},
        {IPPROTO_TCP, TCP_KEEPCNT},    {IPPROTO_TCP, TCP_USER_TIMEOUT},
        {IPPROTO_IP, IP_TRANSPARENT},  {IPPROTO_IP, IP_TOS},
        {IPPROTO_IP, IP_TTL},          {IPPROTO_IP, IP_MINTTL},
        {IPPROTO_IPV6, IPV6_TCLASS},   {IPPROTO_IPV6, IPV6_UNICAST_HOPS},
        {SOL_SOCKET, SO_MARK},         {SOL_SOCKET, SO_PRIORITY},
        {SOL_SOCKET, SO_OOBINLINE},    {SOL_SOCKET, SO_RCVLOWAT},
        {SOL_SOCKET, SO_RCVBUF},       {SOL_SOCKET, SO_SNDBUF},
        {IPPROTO_TCP, TCP_MAXSEG},     {IPPROTO_TCP, TCP_DEFER_ACCEPT},
        {IPPROTO_TCP, TCP_FASTOPEN},   {IPPROTO_TCP, TCP_NOTSENT_LOWAT},
    };

    for (size_t i = 0; i < sizeof options / sizeof *options; i++) {
        const int level = options[i][0], name = options[i][1];
        const int value = st__get_option(from, level, name);
        const bool is_doubled = level == SOL_SOCKET && (name == SO_RCVBUF || name == SO_SNDBUF);

        if (value != st__get_option(to, level, name) &&
            st__set_option(to, level, name, is_doubled ? value / 2 : value) < 0)
            return -1;
    }
    return 0;
}

/* Returns a socket bound to `address`, with the options of `template_fd` unless that is -1. */
static int bind_new_socket(const struct st_address *address, int type, int flags, int template_fd)
{
    const int family = address->storage.ss_family;
    const int osfd = st__open_socket(family, type);

    if (osfd < 0)
        return -1;
    /* For TCP, SO_REUSEADDR lets a server restart at once. For UDP it would let two bind. */
    if (family != AF_UNIX &&
        (st__set_option(osfd, SOL_SOCKET, SO_REUSEADDR, type == SOCK_STREAM) < 0 ||
         st__set_option(osfd, SOL_SOCKET, SO_REUSEPORT, flags & ST_REUSEPORT) < 0))
        return st__close_and_fail(osfd);
    if (template_fd >= 0 && copy_options(osfd, template_fd) < 0)
        return st__close_and_fail(osfd);
    if (bind(osfd, st__get_sockaddr(address), address->size) == 0 ||
        (family == AF_UNIX && errno == EADDRINUSE && remove_stale_socket(address) &&
         bind(osfd, st__get_sockaddr(address), address->size) == 0))
        return osfd;
    return st__close_and_fail(osfd);
}

int st__open_bound_socket(const char *text, int type, int flags, st_utime_t timeout)
{
    struct st_address addresses[ST__MAX_ADDRESS_COUNT];
    const int count =
        st__resolve(text, ST__RESOLVE_BIND, addresses, ST__MAX_ADDRESS_COUNT, timeout);

    if (count < 0)
        return -1;
    if (flags & ~ST_REUSEPORT)
        return st__fail(EINVAL);
    if (type == SOCK_DGRAM && addresses->storage.ss_family == AF_UNIX)
        return st__fail_with_message(EINVAL, ST__UDP_PATH_MESSAGE);
    for (int i = 0; i < count; i++) {
        const int osfd = bind_new_socket(&addresses[i], type, flags, -1);

        /* Trying the next address after EADDRINUSE would hide a second instance of the server. */
        if (osfd >= 0 || (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT))
            return osfd;
    }
    return st__fail_with_message(EADDRNOTAVAIL, "'%s' is not an address of this machine", text);
}

static int start_listening(int osfd)
{
    return osfd < 0 || listen(osfd, MAX_BACKLOG) == 0 ? osfd : st__close_and_fail(osfd);
}

st_netfd_t st_listen(const char *address, int flags, st_utime_t timeout)
{
    const int osfd = start_listening(st__open_bound_socket(address, SOCK_STREAM, flags, timeout));

    return osfd < 0 ? nullptr : st__netfd_adopt(osfd, ST__STREAM_SOCKET);
}

int st__share_listener(int listener)
{
    struct st_address address = {.size = sizeof address.storage};

    if (getsockname(listener, (struct sockaddr *)&address.storage, &address.size) < 0)
        return -1;

    const bool reuses_port = address.storage.ss_family != AF_UNIX &&
                             st__get_option(listener, SOL_SOCKET, SO_REUSEPORT) > 0;
    const int osfd =
        reuses_port
            ? start_listening(bind_new_socket(&address, SOCK_STREAM, ST_REUSEPORT, listener))
            : -1;

    /* Binding needs the listener's user and privileges, which a daemon may have dropped. */
    return osfd >= 0 ? osfd : fcntl(listener, F_DUPFD_CLOEXEC, 0);
}
