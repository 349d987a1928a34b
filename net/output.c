/* Stream writes. Small writes are buffered; a large one is sent together with the buffer. */
#include "core/runtime.h"
#include "stream.h"
#include "stream_gate.h"

#include <limits.h>
#include <string.h>

constexpr int SEND_FLAGS = MSG_DONTWAIT | MSG_NOSIGNAL;
constexpr int MAX_GATHER_COUNT = 64; /* iovec elements that send_gathered() copies to the stack */

/* ---- Sending ---- */

int st__stream_fail_output(st_stream_t stream)
{
    struct st__stream_side *const out = &stream->out;

    /* These errors are transient, so a caller would retry forever if they were stored. */
    if (!out->error)
        out->error = errno == ETIME || errno == EINTR || errno == ECANCELED ? EPIPE : errno;
    out->buffer.start = out->buffer.end;
    return stream->transport ? -1 : st__fail(errno); /* a transport has set its own message */
}

static inline ssize_t send_once(st_stream_t stream, const struct iovec *iov, int count)
{
    const int osfd = stream->fd->osfd;

    stream->last_io_was_write = true;
    if (stream->transport)
        return stream->transport->write(stream->transport, iov, count);
    if (stream->fd->kind != ST__STREAM_SOCKET)
        return st__libc.writev(osfd, iov, count);
    if (count == 1)
        return st__libc.send(osfd, iov->iov_base, iov->iov_len,
                             SEND_FLAGS | (stream->use_msg_more ? MSG_MORE : 0));

    const struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = (unsigned)count};

    return st__libc.sendmsg(osfd, &message, SEND_FLAGS);
}

static inline struct iovec get_buffered_output(const struct st_stream *stream)
{
    const struct st__buffer *const buffer = &stream->out.buffer;

    return (struct iovec){buffer->data + buffer->start, st__buffer_get_size(buffer)};
}

static inline void drop_sent(st_stream_t stream, size_t size)
{
    stream->stalled_us = 0;
    if (stream->reserved)
        stream->out.buffer.start += size;
    else
        st__buffer_drop(&stream->out.buffer, size);
}

short st__stream_try_flush(st_stream_t stream)
{
    while (st__buffer_get_size(&stream->out.buffer)) {
        const struct iovec bytes = get_buffered_output(stream);
        const ssize_t sent_size = send_once(stream, &bytes, 1);

        if (sent_size >= 0)
            drop_sent(stream, (size_t)sent_size);
        else if (errno == EAGAIN)
            return st__get_retry_events(stream, POLLOUT);
        else if (errno != EINTR)
            st__stream_fail_output(stream);
    }
    st__cancel_deferred(&stream->flush.call);
    return 0;
}

/* Sends the buffer and `rest` together. Not inlined, so `elements` is off the stack in a wait. */
[[gnu::noinline]] static ssize_t send_gathered(st_stream_t stream,
                                               const struct st__iovec_cursor *rest)
{
    struct iovec elements[MAX_GATHER_COUNT];
    int count = 0;

    if (st__buffer_get_size(&stream->out.buffer))
        elements[count++] = get_buffered_output(stream);
    for (int i = 0; i < rest->count && count < MAX_GATHER_COUNT; i++)
        elements[count++] = i == 0 ? st__iovec_get_first(rest) : rest->iov[i];
    return send_once(stream, elements, count);
}

/*
 * A transport may never fill its socket, and so never wait. An interrupt or cancellation during the
 * yield fails a write, but not a flush, whose `count` is 0.
 */
static inline int yield_if_slice_expired(const struct st_stream *stream, int count,
                                         st_utime_t timeout)
{
    if (!stream->transport || timeout == 0 || !st__charge_time_slice())
        return 0;
    return st__yield_and_poll() < 0 && count > 0 ? -1 : 0;
}

/* Whether the next send takes at least a buffer's worth of bytes from the buffer and `rest`. */
static bool is_bulk_send(const struct st_stream *stream, const struct st__iovec_cursor *rest)
{
    size_t size = st__buffer_get_size(&stream->out.buffer);

    for (int i = 0; i < rest->count && size < ST__BUFFER_SIZE; i++)
        size += i == 0 ? st__iovec_get_first(rest).iov_len : rest->iov[i].iov_len;
    return size >= ST__BUFFER_SIZE;
}

/*
 * Waits until the gate admits a transport's bulk send. A timeout ends the wait but not the write,
 * since it measures the peer's progress. A flush, whose `count` is 0, fails only if it is aborted.
 */
static int wait_for_bulk_admission(st_stream_t stream, int count, st_utime_t timeout)
{
    if (stream->out.gate_exempt_size > 0 ||
        st__stream_wait_at_gate(stream, ST__OUTPUT, ST__WORK_BULK, timeout) == 0)
        return 0;
    if (stream->out.error || (count > 0 && errno != ETIME))
        return st__stream_fail_output(stream);
    if (errno == EINTR)
        st__abort_wait(st__get_current_thread(), ST__INTERRUPT);
    return 0;
}

int st__stream_send(st_stream_t stream, const struct iovec *iov, int count, st_utime_t timeout)
{
    struct st__iovec_cursor rest = st__iovec_begin(iov, count);

    while (!stream->out.error) {
        const size_t buffered_size = st__buffer_get_size(&stream->out.buffer);

        if (buffered_size == 0 && rest.count == 0)
            return 0;

        const bool is_gated = stream->transport && timeout != 0 && is_bulk_send(stream, &rest);

        if (is_gated && wait_for_bulk_admission(stream, count, timeout) < 0)
            return -1;

        const st_utime_t start_time = is_gated ? st__gate_begin_step() : 0;
        const ssize_t sent_size =
            buffered_size || rest.done
                ? send_gathered(stream, &rest)
                : send_once(stream, rest.iov, rest.count < IOV_MAX ? rest.count : IOV_MAX);

        if (is_gated) {
            st__gate_end_step(ST__WORK_BULK, start_time);
            st__spend_gate_exemption(&stream->out, sent_size);
        }
        if (sent_size >= 0) {
            drop_sent(stream, st__min((size_t)sent_size, buffered_size));
            st__iovec_advance(&rest, (size_t)sent_size - st__min((size_t)sent_size, buffered_size));
            if (yield_if_slice_expired(stream, count, timeout) < 0)
                return st__stream_fail_output(stream);
        } else if (errno == EINTR) {
            continue; /* a terminal returns EINTR even in non-blocking mode */
        } else if (errno != EAGAIN) {
            return st__stream_fail_output(stream);
        } else if (st__stream_wait_writable(stream, st__get_retry_events(stream, POLLOUT),
                                            timeout) < 0) {
            if (count > 0)
                return st__stream_fail_output(stream);
            st__schedule_flush(stream);
            return -1;
        }
    }
    return st__stream_fail_with_error(stream, ST__OUTPUT);
}

static int send_all(st_stream_t stream, const struct iovec *iov, int count, st_utime_t timeout)
{
    stream->out.is_busy = true;

    const int result = st__stream_send(stream, iov, count, timeout);

    stream->out.is_busy = false;
    return result;
}

int st_stream_flush(st_stream_t stream, st_utime_t timeout)
{
    return st__check_writer(stream) < 0 ? -1 : send_all(stream, nullptr, 0, timeout);
}

/* ---- Writing ---- */

/* Returns whether `size` bytes can be copied to the output buffer, allocating it if necessary. */
static inline bool try_reserve(st_stream_t stream, size_t size)
{
    struct st__buffer *const buffer = &stream->out.buffer;

    stream->reserved = 0;
    return size <= st__buffer_get_free_size(buffer) ||
           (!buffer->data && size < ST__BUFFER_SIZE && st__buffer_reserve(buffer, size) == 0);
}

/* Appends `size` bytes of free space to the output. A non-empty buffer already has a flush due. */
static inline void extend_output(st_stream_t stream, size_t size)
{
    if (ST__UNLIKELY(!st__buffer_get_size(&stream->out.buffer)))
        st__schedule_flush(stream);
    stream->out.buffer.end += size;
}

static inline void append_output(st_stream_t stream, const void *bytes, size_t size)
{
    struct st__buffer *const buffer = &stream->out.buffer;

    if (size > 0) {
        char *const destination = buffer->data + buffer->end;

        extend_output(stream, size);
        memcpy(destination, bytes, size);
    }
}

ssize_t st_stream_write(st_stream_t stream, const void *buf, size_t size, st_utime_t timeout)
{
    if (st__check_writer(stream) < 0)
        return -1;
    if (ST__UNLIKELY(size > SSIZE_MAX || (!buf && size > 0)))
        return st__fail(EINVAL);
    if (!try_reserve(stream, size))
        return send_all(stream, &(struct iovec){(void *)buf, size}, 1, timeout) < 0 ? -1
                                                                                    : (ssize_t)size;
    append_output(stream, buf, size);
    return (ssize_t)size;
}

ssize_t st_stream_writev(st_stream_t stream, const struct iovec *iov, int count, st_utime_t timeout)
{
    const ssize_t size = st__check_writer(stream) < 0 ? -1 : st__iovec_get_size(iov, count);

    if (size < 0)
        return -1;
    if (!try_reserve(stream, (size_t)size))
        return send_all(stream, iov, count, timeout) < 0 ? -1 : size;
    for (int i = 0; i < count; i++)
        append_output(stream, iov[i].iov_base, iov[i].iov_len);
    return size;
}

char *st_stream_reserve(st_stream_t stream, size_t size, st_utime_t timeout)
{
    if (st__check_writer(stream) < 0)
        return nullptr;

    struct st__buffer *const buffer = &stream->out.buffer;
    const size_t reserve_size = size ? size : 1; /* so that the result is not nullptr */

    if (!try_reserve(stream, reserve_size) &&
        (send_all(stream, nullptr, 0, timeout) < 0 || st__buffer_reserve(buffer, reserve_size) < 0))
        return nullptr;
    stream->reserved = size;
    return buffer->data + buffer->end;
}

int st_stream_commit(st_stream_t stream, size_t size)
{
    if (st__check_writer(stream) < 0)
        return -1;
    if (size > stream->reserved)
        return st__fail(EINVAL);
    stream->reserved = 0;
    extend_output(stream, size);
    st__buffer_drop(&stream->out.buffer, 0);
    return 0;
}

/* ---- Shutdown ---- */

int st__stream_shutdown_transport(st_stream_t stream, st_utime_t timeout)
{
    struct st__transport *const transport = stream->transport;

    while (transport && transport->shutdown(transport) < 0)
        if (errno != EAGAIN ||
            st__stream_wait_writable(stream, transport->retry_events, timeout) < 0)
            return -1;
    return 0;
}

int st_stream_shutdown(st_stream_t stream, st_utime_t timeout)
{
    if (st__local_check(stream) < 0)
        return -1;
    if (stream->out.is_shut_down)
        return 0;
    if (st_stream_flush(stream, timeout) < 0)
        return -1;
    if (stream->fd->kind != ST__STREAM_SOCKET)
        return st__fail(ENOTSOCK);
    stream->out.is_busy = true;

    const int result = st__stream_shutdown_transport(stream, timeout);

    stream->out.is_busy = false;
    if (result < 0 || shutdown(stream->fd->osfd, SHUT_WR) < 0)
        return st__stream_fail_output(stream);
    stream->out.is_shut_down = true;
    stream->out.error = EPIPE;
    return 0;
}
