/* The blocking I/O calls on netfds. Each tries its system call, and parks on EAGAIN. */
#include "core/iovec.h"
#include "core/libc.h"
#include "core/netfd.h"
#include "core/private_fd.h"
#include "core/udp_coalescing.h"
#include "core/write_progress.h"

#include <limits.h>

/* After a system call has failed: returns 0 when it should be retried, or -1 with its error. */
static int wait_for_retry(st_netfd_t fd, uint32_t events, st_utime_t timeout)
{
    if (errno == EINTR)
        return 0;
    return errno == EAGAIN ? st__netfd_wait(fd, events, timeout) : st__fail(errno);
}

/* wait_for_retry() for a call that reads. Shortens *timeout if the wake-up may bring no input. */
static int wait_for_read_retry(st_netfd_t fd, uint32_t events, st_utime_t *timeout)
{
    if (errno != EAGAIN)
        return wait_for_retry(fd, events, *timeout);
    if (st__netfd_wait(fd, events, *timeout) < 0)
        return -1;
    *timeout = st__netfd_get_retry_timeout(fd, *timeout);
    return 0;
}

/* After recv or send has failed: returns true if dup2() has replaced the socket with a file. */
static bool detect_replaced_socket(st_netfd_t fd)
{
    if (errno != ENOTSOCK || fd->kind != ST__STREAM_SOCKET)
        return false;
    fd->kind = ST__FILE;
    return true;
}

/* A program may use a shorter write timeout as a timer, so peer progress does not renew it. */
constexpr st_utime_t MIN_RENEWABLE_TIMEOUT_US = ST__SECOND_US;

/* wait_for_retry() for a write. */
static int wait_for_write_retry(st_netfd_t fd, st_utime_t timeout)
{
    if (detect_replaced_socket(fd))
        return 0;
    if (errno == EAGAIN && timeout >= MIN_RENEWABLE_TIMEOUT_US && fd->kind != ST__MESSAGE_SOCKET)
        return st__wait_writable(fd, timeout);
    return wait_for_retry(fd, POLLOUT, timeout);
}

/*
 * No event reports free space in the queue of a Unix socket that `fd` is not connected to, so such
 * a call is retried with exponential backoff. *slept_time is the total so far.
 */
static int sleep_with_backoff(const struct _st_netfd *fd, st_utime_t *slept_time,
                              st_utime_t timeout)
{
    constexpr st_utime_t MIN_INTERVAL_US = 200;
    constexpr st_utime_t MAX_INTERVAL_US = 20000; /* low latency at first, then low cost */
    static const struct st__wait_type backoff_wait_type = {
        .name = "full peer", .abort_mask = ST__ALL_ABORTS, .use_precise_clock = true};
    const uint32_t generation = fd->generation;
    const st_utime_t interval =
        st__min(st__min(*slept_time + MIN_INTERVAL_US, MAX_INTERVAL_US), timeout - *slept_time);

    if (st__wait(nullptr, &backoff_wait_type, interval) < 0 && errno != ETIME)
        return -1;
    *slept_time += interval;
    if (fd->generation != generation)
        return st__fail(EBADF);
    return *slept_time == timeout ? st__fail(ETIME) : 0;
}

/* wait_for_retry() for a datagram, which can give EAGAIN although the socket is writable. */
static int wait_for_send_retry(st_netfd_t fd, st_utime_t *slept_time, st_utime_t timeout)
{
    if (errno != EAGAIN || fd->kind != ST__MESSAGE_SOCKET)
        return wait_for_write_retry(fd, timeout);
    return st__netfd_get_revents(fd, POLLOUT) ? sleep_with_backoff(fd, slept_time, timeout)
                                              : st__netfd_wait(fd, POLLOUT, timeout);
}

/* ---- iovec arrays ---- */

/* Returns how many of `count` elements to pass to one system call. A datagram cannot be split. */
static int limit_iovec_count(const struct _st_netfd *fd, int count)
{
    return count > IOV_MAX && fd->kind != ST__MESSAGE_SOCKET ? IOV_MAX : count;
}

/* Removes `size` bytes from the front of the array *iov, in place, and skips empty elements. */
static void consume_iovec(struct iovec **iov, int *count, size_t size)
{
    struct st__iovec_cursor rest = st__iovec_begin(*iov, *count);

    st__iovec_advance(&rest, size);
    for (; *count > rest.count; ++*iov, --*count)
        if ((*iov)->iov_len > 0)
            **iov = (struct iovec){(char *)(*iov)->iov_base + (*iov)->iov_len, 0};
    if (rest.count > 0)
        **iov = st__iovec_get_first(&rest);
}

/* ---- Reading ---- */

/*
 * Precedes each read or accept. Waits if the call would very likely give EAGAIN, which saves that
 * call, and otherwise charges the time slice. Reduces *timeout by the time waited.
 */
static inline int prepare_read(st_netfd_t fd, st_utime_t *timeout)
{
    if (st__netfd_check(fd) < 0)
        return -1;
    if (*timeout == 0)
        return 0;
    if (!st__netfd_should_wait_first(fd))
        return st__charge_time_slice() ? st__netfd_yield(fd) : 0;

    const uint32_t generation = fd->generation;

    if (st__netfd_wait(fd, POLLIN, *timeout) == 0) {
        *timeout = st__netfd_get_retry_timeout(fd, *timeout);
        return 0;
    }
    if (errno != ETIME || fd->generation != generation)
        return -1;
    *timeout = 0;
    return 0;
}

static ssize_t record_read(st_netfd_t fd, ssize_t read_size, size_t requested_size)
{
    fd->is_drained =
        fd->kind == ST__STREAM_SOCKET && read_size > 0 && (size_t)read_size < requested_size;
    return read_size;
}

ssize_t st_read(st_netfd_t fd, void *buf, size_t nbyte, st_utime_t timeout)
{
    if (nbyte > SSIZE_MAX)
        return st__fail(EINVAL);
    if (nbyte == 0)
        return st__netfd_check(fd) < 0 || st__libc.read(fd->osfd, buf, 0) < 0 ? st__fail(errno) : 0;
    if (prepare_read(fd, &timeout) < 0)
        return -1;
    for (;;) {
        /* recv and send skip the file layer that read and write go through. */
        const ssize_t read_size = fd->kind == ST__STREAM_SOCKET
                                      ? st__libc.recv(fd->osfd, buf, nbyte, MSG_DONTWAIT)
                                      : st__libc.read(fd->osfd, buf, nbyte);

        if (read_size >= 0)
            return record_read(fd, read_size, nbyte);
        if (!detect_replaced_socket(fd) && wait_for_read_retry(fd, POLLIN, &timeout) < 0)
            return -1;
    }
}

ssize_t st_readv(st_netfd_t fd, const struct iovec *iov, int iov_size, st_utime_t timeout)
{
    if (st__netfd_check(fd) < 0)
        return -1;

    /* Empty elements could fill a whole system call, whose result of 0 would look like EOF. */
    while (iov && iov_size > 0 && iov->iov_len == 0) {
        iov++;
        iov_size--;
    }

    const int count = limit_iovec_count(fd, iov_size);
    const ssize_t size = st__iovec_get_size(iov, count);
    ssize_t read_size;

    if (size <= 0)
        return size;
    if (prepare_read(fd, &timeout) < 0)
        return -1;
    while ((read_size = st__libc.readv(fd->osfd, iov, count)) < 0)
        if (wait_for_read_retry(fd, POLLIN, &timeout) < 0)
            return -1;
    return record_read(fd, read_size, (size_t)size);
}

int st_read_resid(st_netfd_t fd, void *buf, size_t *resid, st_utime_t timeout)
{
    if (!resid)
        return st__fail(EINVAL);
    if (st__netfd_check(fd) < 0)
        return -1;
    for (char *next = buf; *resid > 0;) {
        const ssize_t read_size = st_read(fd, next, *resid, timeout);

        if (read_size <= 0)
            return (int)read_size;
        next += read_size;
        *resid -= (size_t)read_size;
    }
    return 0;
}

ssize_t st_read_fully(st_netfd_t fd, void *buf, size_t nbyte, st_utime_t timeout)
{
    size_t resid = nbyte;

    return st_read_resid(fd, buf, &resid, timeout) < 0 ? -1 : (ssize_t)(nbyte - resid);
}

static int check_resid_iovec(const struct _st_netfd *fd, struct iovec *const *iov, const int *count)
{
    if (!iov || !count || st__iovec_get_size(*iov, *count) < 0)
        return st__fail(EINVAL);
    return st__netfd_check(fd);
}

int st_readv_resid(st_netfd_t fd, struct iovec **iov, int *iov_size, st_utime_t timeout)
{
    if (check_resid_iovec(fd, iov, iov_size) < 0)
        return -1;
    for (consume_iovec(iov, iov_size, 0); *iov_size > 0;) {
        const ssize_t read_size = st_readv(fd, *iov, *iov_size, timeout);

        if (read_size <= 0)
            return (int)read_size;
        consume_iovec(iov, iov_size, (size_t)read_size);
    }
    return 0;
}

/* ---- Writing ---- */

static inline int write_all(st_netfd_t fd, const char *next, size_t *resid, st_utime_t timeout)
{
    if (*resid > SSIZE_MAX)
        return st__fail(EINVAL);
    if (st__netfd_check(fd) < 0 || st__flush_datagrams(fd, timeout) < 0)
        return -1;
    for (;;) {
        const ssize_t written_size = fd->kind == ST__STREAM_SOCKET
                                         ? st__libc.send(fd->osfd, next, *resid, MSG_DONTWAIT)
                                         : st__libc.write(fd->osfd, next, *resid);

        if (written_size < 0) {
            if (wait_for_write_retry(fd, timeout) < 0)
                return -1;
            continue;
        }
        *resid -= (size_t)written_size;
        if (*resid == 0)
            return 0;
        next += written_size;
    }
}

int st_write_resid(st_netfd_t fd, const void *buf, size_t *resid, st_utime_t timeout)
{
    return resid ? write_all(fd, buf, resid, timeout) : st__fail(EINVAL);
}

ssize_t st_write(st_netfd_t fd, const void *buf, size_t nbyte, st_utime_t timeout)
{
    size_t resid = nbyte;

    return write_all(fd, buf, &resid, timeout) < 0 ? -1 : (ssize_t)nbyte;
}

/* Writes a prefix of `iov`, waiting until the descriptor takes some of it. Returns its size. */
static ssize_t write_some(st_netfd_t fd, const struct iovec *iov, int count, st_utime_t timeout)
{
    struct msghdr message = {.msg_iov = (struct iovec *)iov};

    if (st__flush_datagrams(fd, timeout) < 0)
        return -1;
    count = limit_iovec_count(fd, count);
    message.msg_iovlen = (unsigned)count;
    for (;;) {
        const ssize_t written_size = fd->kind == ST__STREAM_SOCKET
                                         ? st__libc.sendmsg(fd->osfd, &message, MSG_DONTWAIT)
                                         : st__libc.writev(fd->osfd, iov, count);

        if (written_size >= 0 || wait_for_write_retry(fd, timeout) < 0)
            return written_size;
    }
}

int st_writev_resid(st_netfd_t fd, struct iovec **iov, int *iov_size, st_utime_t timeout)
{
    if (check_resid_iovec(fd, iov, iov_size) < 0)
        return -1;
    while (*iov_size > 0) {
        const ssize_t written_size = write_some(fd, *iov, *iov_size, timeout);

        if (written_size < 0)
            return -1;
        consume_iovec(iov, iov_size, (size_t)written_size);
    }
    return 0;
}

/* `iov` is const, so a partly written element is completed by a call of its own. */
ssize_t st_writev(st_netfd_t fd, const struct iovec *iov, int iov_size, st_utime_t timeout)
{
    const ssize_t size = st__iovec_get_size(iov, iov_size);

    if (size < 0 || st__netfd_check(fd) < 0)
        return -1;

    struct st__iovec_cursor rest = st__iovec_begin(iov, iov_size);

    for (ssize_t remaining_size = size; remaining_size > 0;) {
        const struct iovec first = st__iovec_get_first(&rest);
        const ssize_t written_size = rest.done > 0 ? write_some(fd, &first, 1, timeout)
                                                   : write_some(fd, rest.iov, rest.count, timeout);

        if (written_size < 0)
            return -1;
        if ((remaining_size -= written_size) > 0)
            st__iovec_advance(&rest, (size_t)written_size);
    }
    return size;
}

/* ---- Datagrams and messages ---- */

/* st.h has int where the system has socklen_t. They are the same size, and may alias. */
static int check_address_size(const int *size)
{
    return size && *size < 0 ? st__fail(EINVAL) : 0;
}

int st_recvfrom(st_netfd_t fd, void *buf, int len, struct sockaddr *from, int *fromlen,
                st_utime_t timeout)
{
    ssize_t read_size;

    if (len < 0 || (from && check_address_size(fromlen) < 0))
        return st__fail(EINVAL);
    if (prepare_read(fd, &timeout) < 0)
        return -1;
    while ((read_size = st__libc.recvfrom(fd->osfd, buf, (size_t)len, MSG_DONTWAIT, from,
                                          (socklen_t *)fromlen)) < 0)
        if (wait_for_read_retry(fd, POLLIN, &timeout) < 0)
            return -1;
    return (int)read_size;
}

int st_recvmsg(st_netfd_t fd, struct msghdr *msg, int flags, st_utime_t timeout)
{
    ssize_t read_size;

    if (!msg)
        return st__fail(EINVAL);
    if (st__netfd_check(fd) < 0)
        return -1;
    fd->is_drained = false; /* the flags may ask for something other than the stream */
    if (prepare_read(fd, &timeout) < 0)
        return -1;
    while ((read_size = st__libc.recvmsg(fd->osfd, msg, flags | MSG_DONTWAIT)) < 0)
        if (wait_for_read_retry(fd, flags & MSG_OOB ? POLLPRI : POLLIN, &timeout) < 0)
            return -1;
    return (int)read_size;
}

int st_sendto(st_netfd_t fd, const void *msg, int len, const struct sockaddr *to, int tolen,
              st_utime_t timeout)
{
    st_utime_t slept_time = 0;
    ssize_t written_size;

    if (len < 0 || tolen < 0)
        return st__fail(EINVAL);
    if (st__netfd_check(fd) < 0)
        return -1;
    if (ST__UNLIKELY(fd->coalescer)) {
        const struct msghdr message = {.msg_name = (void *)to,
                                       .msg_namelen = (socklen_t)tolen,
                                       .msg_iov = &(struct iovec){(void *)msg, (size_t)len},
                                       .msg_iovlen = 1};
        const int result = st__queue_datagram(fd, &message, 0, timeout);

        if (result != 0)
            return result < 0 ? -1 : len;
    }
    while ((written_size = st__libc.sendto(fd->osfd, msg, (size_t)len, MSG_DONTWAIT, to,
                                           (socklen_t)tolen)) < 0)
        if (wait_for_send_retry(fd, &slept_time, timeout) < 0)
            return -1;
    return (int)written_size;
}

int st_sendmsg(st_netfd_t fd, const struct msghdr *msg, int flags, st_utime_t timeout)
{
    st_utime_t slept_time = 0;
    ssize_t written_size;

    if (!msg)
        return st__fail(EINVAL);
    if (st__netfd_check(fd) < 0)
        return -1;
    if (ST__UNLIKELY(fd->coalescer)) {
        const int result = st__queue_datagram(fd, msg, flags, timeout);

        if (result != 0)
            return result < 0 ? -1 : (int)st__iovec_get_size(msg->msg_iov, (int)msg->msg_iovlen);
    }
    while ((written_size = st__libc.sendmsg(fd->osfd, msg, flags | MSG_DONTWAIT)) < 0)
        if (wait_for_send_retry(fd, &slept_time, timeout) < 0)
            return -1;
    return (int)written_size;
}

/* ---- Connections ---- */

st_netfd_t st__accept(st_netfd_t fd, struct sockaddr *addr, socklen_t *addrlen, int flags,
                      st_utime_t timeout)
{
    int osfd;

    if (prepare_read(fd, &timeout) < 0)
        return nullptr;
    while ((osfd = st__accept_private_fd(fd->osfd, addr, addrlen, flags | SOCK_NONBLOCK)) < 0)
        if (!st__is_connection_error(errno) && wait_for_read_retry(fd, POLLIN, &timeout) < 0)
            return nullptr;
    return st__netfd_adopt(osfd, fd->kind);
}

st_netfd_t st_accept(st_netfd_t fd, struct sockaddr *addr, int *addrlen, st_utime_t timeout)
{
    /* The kernel would detect this only after dequeuing the connection, and would drop it. */
    if (addr && (!addrlen || check_address_size(addrlen) < 0))
        return st__fail_null(EINVAL);
    return st__accept(fd, addr, (socklen_t *)addrlen, 0, timeout);
}

int st_connect(st_netfd_t fd, const struct sockaddr *addr, int addrlen, st_utime_t timeout)
{
    int error;

    if (!addr || addrlen < 0)
        return st__fail(EINVAL);
    if (st__netfd_check(fd) < 0 || st__wait_for_empty_queue(fd, timeout) < 0)
        return -1;
    for (st_utime_t slept_time = 0;;) {
        if (st__libc.connect(fd->osfd, addr, (socklen_t)addrlen) == 0)
            return 0;
        if (errno != EAGAIN || addr->sa_family != AF_UNIX)
            break;
        if (sleep_with_backoff(fd, &slept_time, timeout) < 0)
            return -1;
    }
    if (errno != EINPROGRESS && errno != EALREADY && errno != EINTR)
        return st__fail(errno);
    if (st__netfd_wait(fd, POLLOUT, timeout) < 0 ||
        getsockopt(fd->osfd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}) < 0)
        return -1;
    return error ? st__fail(error) : 0;
}
