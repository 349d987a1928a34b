/* Hooks for the recv() and send() families. MSG_DONTWAIT makes each attempt non-blocking. */
#include "timespec.h"
#include "transfer.h"

#include <limits.h>

ST__DEFINE_LINK_ANCHOR(socket);

/* A receive with any of these flags never blocks. */
constexpr int NONBLOCKING_RECV_FLAGS = MSG_DONTWAIT | MSG_ERRQUEUE | MSG_OOB;

/* After one reply that was not ready, this many are assumed not to be. */
constexpr unsigned LATE_REPLY_PREDICTION_COUNT = 32;

/* The descriptor of the last complete send() since the last recv(), or -1. It is only a hint. */
static thread_local int request_fd = -1;

/* ---- Attempts ---- */

/*
 * After shutdown() a receive cannot block, and a datagram socket returns 0 only without
 * MSG_DONTWAIT.
 */
static int get_recv_flags(const struct st__transfer *transfer)
{
    return transfer->flags | (transfer->state.is_shut_down ? 0 : MSG_DONTWAIT);
}

/* After a partial send, the kernel would raise no SIGPIPE, and MSG_FASTOPEN has connected. */
static int get_send_flags(const struct st__transfer *transfer)
{
    return MSG_DONTWAIT | (transfer->done_size ? (transfer->flags & ~MSG_FASTOPEN) | MSG_NOSIGNAL
                                               : transfer->flags);
}

/* Maps TCP Fast Open's EINPROGRESS to EAGAIN on a blocking socket, so that the caller waits. */
static ssize_t handle_fast_open(struct st__transfer *transfer, ssize_t sent)
{
    if (sent >= 0 || errno != EINPROGRESS || !st__is_blocking_fd(&transfer->state))
        return sent;
    transfer->flags &= ~MSG_FASTOPEN;
    return st__fail(EAGAIN);
}

ssize_t st__receive_bytes(struct st__transfer *transfer, const struct iovec *iov, size_t)
{
    return NEXT(recvfrom)(transfer->state.fd, iov->iov_base, iov->iov_len, get_recv_flags(transfer),
                          (struct sockaddr *)transfer->address, transfer->address_size);
}

ssize_t st__send_bytes(struct st__transfer *transfer, const struct iovec *iov, size_t)
{
    return handle_fast_open(
        transfer, NEXT(sendto)(transfer->state.fd, iov->iov_base, iov->iov_len,
                               get_send_flags(transfer), (struct sockaddr *)transfer->address,
                               transfer->address ? *transfer->address_size : 0));
}

static struct msghdr make_header(const struct st__transfer *transfer, const struct iovec *iov,
                                 size_t count)
{
    struct msghdr header = transfer->header ? *transfer->header : (struct msghdr){};

    header.msg_iov = (struct iovec *)iov;
    header.msg_iovlen = count;
    return header;
}

static bool has_scm_rights(struct msghdr *header)
{
    for (struct cmsghdr *item = CMSG_FIRSTHDR(header); item; item = CMSG_NXTHDR(header, item))
        if (item->cmsg_level == SOL_SOCKET && item->cmsg_type == SCM_RIGHTS)
            return true;
    return header->msg_flags & MSG_CTRUNC;
}

ssize_t st__receive_message(struct st__transfer *transfer, const struct iovec *iov, size_t count)
{
    struct msghdr header = make_header(transfer, iov, count);

    header.msg_controllen = transfer->control_capacity;

    const ssize_t received = NEXT(recvmsg)(transfer->state.fd, &header, get_recv_flags(transfer));

    if (received >= 0 && transfer->header) {
        transfer->header->msg_namelen = header.msg_namelen;
        transfer->header->msg_controllen = header.msg_controllen;
        transfer->header->msg_flags = header.msg_flags;
        if (transfer->wait_all && has_scm_rights(&header))
            transfer->wait_all = false;
    }
    return received;
}

ssize_t st__send_message(struct st__transfer *transfer, const struct iovec *iov, size_t count)
{
    struct msghdr header = make_header(transfer, iov, count);

    if (transfer->done_size > 0)
        header.msg_controllen = 0; /* control data was sent with the first byte */
    return handle_fast_open(transfer,
                            NEXT(sendmsg)(transfer->state.fd, &header, get_send_flags(transfer)));
}

/* ---- Receiving ---- */

/*
 * The first attempt of a receive that follows a send on a busy VP. The peer has rarely replied yet,
 * so this usually fails with EAGAIN without a system call, and the caller yields first.
 */
static ssize_t attempt_reply(struct st__transfer *transfer)
{
    static thread_local unsigned prediction_count;

    if (prediction_count > 0 && st__will_yield_before_polling(&transfer->state)) {
        prediction_count--;
        errno = EAGAIN;
        return -1;
    }

    const ssize_t received = st__receive_bytes(transfer, transfer->iov, 1);
    const bool is_late = received < 0 && errno == EAGAIN && st__is_blocking_fd(&transfer->state);

    prediction_count = is_late ? LATE_REPLY_PREDICTION_COUNT : 0;
    return received;
}

/*
 * Each hook makes its first attempt directly, and initializes a st__transfer only if that did not
 * complete the call: the stores add measurable time to a system call.
 */

static ssize_t recvfrom_parking(int fd, void *buffer, size_t size, int flags, struct sockaddr *from,
                                socklen_t *from_size)
{
    const int saved_errno = *st__get_errno_location();

    if (st__charge_read(fd, true) < 0)
        return -1;

    const bool is_reply = fd == request_fd && st__get_runnable_count() >= ST__MIN_RUNNABLE_TO_YIELD;

    request_fd = -1;

    const ssize_t received =
        is_reply ? -1 : NEXT(recvfrom)(fd, buffer, size, flags | MSG_DONTWAIT, from, from_size);

    if (received >= 0 && !(flags & MSG_WAITALL))
        return received;

    struct st__transfer transfer = {
        .state = {.fd = fd, .events = POLLIN},
        .attempt = st__receive_bytes,
        .iov = &(struct iovec){buffer, size},
        .count = 1,
        .wait_all = flags & MSG_WAITALL,
        .flags = flags,
        .address = from,
        .address_size = from_size,
    };

    return st__finish_call(
        st__transfer_finish(&transfer, is_reply ? attempt_reply(&transfer) : received),
        saved_errno);
}

ssize_t recv(int fd, void *buffer, size_t size, int flags)
{
    if (!st__is_hooked() || (flags & NONBLOCKING_RECV_FLAGS))
        return NEXT(recv)(fd, buffer, size, flags);
    return recvfrom_parking(fd, buffer, size, flags, nullptr, nullptr);
}

ssize_t recvfrom(int fd, void *buffer, size_t size, int flags, struct sockaddr *from,
                 socklen_t *from_size)
{
    if (!st__is_hooked() || (flags & NONBLOCKING_RECV_FLAGS))
        return NEXT(recvfrom)(fd, buffer, size, flags, from, from_size);
    return recvfrom_parking(fd, buffer, size, flags, from, from_size);
}

ssize_t __recv_chk(int fd, void *buffer, size_t size, size_t buffer_size, int flags)
{
    if (size > buffer_size)
        __chk_fail();
    return recv(fd, buffer, size, flags);
}

ssize_t __recvfrom_chk(int fd, void *buffer, size_t size, size_t buffer_size, int flags,
                       struct sockaddr *from, socklen_t *from_size)
{
    if (size > buffer_size)
        __chk_fail();
    return recvfrom(fd, buffer, size, flags, from, from_size);
}

ssize_t recvmsg(int fd, struct msghdr *header, int flags)
{
    if (!st__is_hooked() || (flags & NONBLOCKING_RECV_FLAGS) || !header)
        return NEXT(recvmsg)(fd, header, flags);
    if (st__charge_read(fd, true) < 0)
        return -1;

    const int saved_errno = *st__get_errno_location();
    const size_t control_capacity = header->msg_controllen;
    const ssize_t received = NEXT(recvmsg)(fd, header, flags | MSG_DONTWAIT);

    if (received >= 0 && (!(flags & MSG_WAITALL) || has_scm_rights(header)))
        return received;

    struct st__transfer transfer = {
        .state = {.fd = fd, .events = POLLIN},
        .attempt = st__receive_message,
        .iov = header->msg_iov,
        .count = header->msg_iovlen,
        .wait_all = flags & MSG_WAITALL,
        .flags = flags,
        .header = header,
        .control_capacity = control_capacity,
    };

    return st__finish_call(st__transfer_finish(&transfer, received), saved_errno);
}

/* Receives queued messages in batches, and parks in recvmsg() when the queue is empty. */
static int recvmmsg_parking(int fd, struct mmsghdr *messages, int count, int flags,
                            st_utime_t deadline)
{
    const int message_flags = flags & ~MSG_WAITFORONE;
    int done = 0;

    do {
        struct mmsghdr *const next = messages + done;
        int received = flags & MSG_WAITALL ? st__fail(EAGAIN)
                                           : NEXT(recvmmsg)(fd, next, (unsigned)(count - done),
                                                            message_flags | MSG_DONTWAIT, nullptr);

        if (received < 0 && errno == EAGAIN) {
            const bool can_return = done > 0 && (flags & MSG_WAITFORONE);
            const ssize_t size =
                recvmsg(fd, &next->msg_hdr, message_flags | (can_return ? MSG_DONTWAIT : 0));

            if (size >= 0) {
                next->msg_len = (unsigned)size;
                received = 1;
            }
        } else if (received > 0 && (flags & MSG_WAITFORONE)) {
            return done + received;
        }
        if (received < 0)
            return done > 0 ? done : -1;
        done += received;
    } while (done < count && st__get_remaining_time(deadline) > 0);
    return done;
}

/* As in Linux, `timeout` is checked only after a message has been received. */
int recvmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags, struct timespec *timeout)
{
    if (!st__is_hooked() || (flags & NONBLOCKING_RECV_FLAGS) || !messages || count == 0 ||
        (timeout && !st__is_valid_timespec(timeout)))
        return NEXT(recvmmsg)(fd, messages, count, flags, timeout);

    const int saved_errno = errno;
    const st_utime_t deadline =
        st__get_deadline(timeout ? st__timespec_to_us(*timeout) : ST_UTIME_NO_TIMEOUT);

    if (st__charge_read(fd, true) < 0)
        return -1;

    const int received =
        recvmmsg_parking(fd, messages, count < INT_MAX ? (int)count : INT_MAX, flags, deadline);

    if (received > 0 && timeout && deadline != ST_UTIME_NO_TIMEOUT)
        *timeout = st__to_timespec(st__get_remaining_time(deadline));
    return (int)st__finish_call(received, saved_errno);
}

/* ---- Sending ---- */

static ssize_t sendto_parking(int fd, const void *buffer, size_t size, int flags,
                              const struct sockaddr *to, socklen_t to_size)
{
    const int saved_errno = *st__get_errno_location();
    const ssize_t sent = NEXT(sendto)(fd, buffer, size, flags | MSG_DONTWAIT, to, to_size);

    if (sent >= 0 && (size_t)sent == size) {
        request_fd = fd;
        return sent;
    }

    struct st__transfer transfer = {
        .state = {.fd = fd, .events = POLLOUT},
        .attempt = st__send_bytes,
        .iov = &(struct iovec){(void *)buffer, size},
        .count = 1,
        .wait_all = true,
        .flags = flags & ~MSG_PEEK,
        .address = (void *)to,
        .address_size = &(socklen_t){to_size},
    };

    return st__finish_call(st__transfer_finish(&transfer, handle_fast_open(&transfer, sent)),
                           saved_errno);
}

ssize_t send(int fd, const void *buffer, size_t size, int flags)
{
    st__send_queued_datagrams(fd);
    if (!st__is_hooked() || (flags & MSG_DONTWAIT))
        return NEXT(send)(fd, buffer, size, flags);
    return sendto_parking(fd, buffer, size, flags, nullptr, 0);
}

ssize_t sendto(int fd, const void *buffer, size_t size, int flags, const struct sockaddr *to,
               socklen_t to_size)
{
    st__send_queued_datagrams(fd);
    if (!st__is_hooked() || (flags & MSG_DONTWAIT))
        return NEXT(sendto)(fd, buffer, size, flags, to, to_size);
    return sendto_parking(fd, buffer, size, flags, to, to_size);
}

static struct st__transfer make_send_transfer(int fd, const struct msghdr *header, int flags)
{
    return (struct st__transfer){
        .state = {.fd = fd, .events = POLLOUT},
        .attempt = st__send_message,
        .iov = header->msg_iov,
        .count = header->msg_iovlen,
        .wait_all = true,
        .flags = flags & ~MSG_PEEK,
        .header = (struct msghdr *)header,
    };
}

ssize_t sendmsg(int fd, const struct msghdr *header, int flags)
{
    st__send_queued_datagrams(fd);
    if (!st__is_hooked() || (flags & MSG_DONTWAIT) || !header)
        return NEXT(sendmsg)(fd, header, flags);

    const int saved_errno = *st__get_errno_location();
    const ssize_t sent = NEXT(sendmsg)(fd, header, flags | MSG_DONTWAIT);

    if (sent >= 0 && (size_t)sent == st__sum_iov_lengths(header->msg_iov, header->msg_iovlen))
        return sent;

    struct st__transfer transfer = make_send_transfer(fd, header, flags);

    return st__finish_call(st__transfer_finish(&transfer, handle_fast_open(&transfer, sent)),
                           saved_errno);
}

/* A batch stops at a partly sent or unsent message, which st__transfer_finish() then completes. */
static int sendmmsg_parking(int fd, struct mmsghdr *messages, int count, int flags)
{
    int done = 0;

    while (done < count) {
        const int batch = NEXT(sendmmsg)(fd, messages + done, (unsigned)(count - done),
                                         flags | MSG_DONTWAIT | (done ? MSG_NOSIGNAL : 0));

        done += batch > 0 ? batch - 1 : 0;

        struct mmsghdr *const last = &messages[done];
        struct st__transfer transfer = make_send_transfer(fd, &last->msg_hdr, flags);
        const ssize_t sent = st__transfer_finish(
            &transfer, handle_fast_open(&transfer, batch > 0 ? (ssize_t)last->msg_len : -1));

        if (sent < 0)
            return done > 0 ? done : -1;
        last->msg_len = (unsigned)sent;
        done++;
        if ((size_t)sent < st__sum_iov_lengths(transfer.iov, transfer.count))
            break;
    }
    return done;
}

int sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags)
{
    st__send_queued_datagrams(fd);
    if (!st__is_hooked() || (flags & MSG_DONTWAIT) || !messages || count == 0)
        return NEXT(sendmmsg)(fd, messages, count, flags);

    const int saved_errno = errno;

    return (int)st__finish_call(
        sendmmsg_parking(fd, messages, count < IOV_MAX ? (int)count : IOV_MAX, flags), saved_errno);
}
