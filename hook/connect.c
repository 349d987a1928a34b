/* The hook for connect(), which has no equivalent of MSG_DONTWAIT. */
#include "fd_wait.h"

#include <sys/ioctl.h>

ST__DEFINE_LINK_ANCHOR(connect);

/* Sets O_NONBLOCK for one connect(). That is safe, as an unconnected socket has no other user. */
static int try_connect(int fd, const struct sockaddr *address, socklen_t size)
{
    ioctl(fd, FIONBIO, &(int){1});

    const int result = NEXT(connect)(fd, address, size);

    ST__PRESERVE_ERRNO
        ioctl(fd, FIONBIO, &(int){0});
    return result;
}

/* Repeats connect(), which unlike reading SO_ERROR leaves the socket in a blocking call's state. */
static int connect_parking(struct st__wait_state *state, const struct sockaddr *address,
                           socklen_t size)
{
    int timeout_errno = 0;

    while (try_connect(state->fd, address, size) < 0) {
        const bool is_backlog_full = errno == EAGAIN && address->sa_family == AF_UNIX;

        if (!is_backlog_full && errno != EINPROGRESS && errno != EALREADY)
            return timeout_errno && errno == EISCONN ? 0 : -1;
        if (!timeout_errno)
            timeout_errno = errno;
        if ((is_backlog_full ? st__sleep_before_retry(state) : st__wait_for_fd(state)) < 0)
            return errno == EAGAIN ? st__fail(timeout_errno) : -1;
    }
    return 0;
}

int connect(int fd, const struct sockaddr *address, socklen_t size)
{
    struct st__wait_state state = {.fd = fd, .events = POLLOUT};
    const int saved_errno = errno;

    st__send_queued_datagrams(fd);
    if (!st__is_hooked() || !st__is_blocking_fd(&state))
        return NEXT(connect)(fd, address, size);

    const int type = st__get_socket_option(fd, SO_TYPE);

    if (type < 0 || type == SOCK_DGRAM)
        return NEXT(connect)(fd, address, size);
    return (int)st__finish_call(connect_parking(&state, address, size), saved_errno);
}
