/* Stream reads. All input passes through read_with_retry(), which flushes before it waits. */
#include "core/runtime.h"
#include "stream.h"
#include "stream_gate.h"

#include <limits.h>
#include <string.h>

constexpr size_t MIN_READ_SIZE = 1024; /* a smaller read is not worth a system call */

/* ---- Reading from the descriptor ---- */

/*
 * Flushes, and waits for `events`. If output remains, also waits for writability, since the peer
 * may not send until it has read. Reduces `*timeout` if the wake-up may be spurious.
 */
static int flush_and_wait(st_stream_t stream, short events, st_utime_t *timeout)
{
    if (st__buffer_get_size(&stream->out.buffer) && !stream->out.is_busy)
        events = (short)(events | st__stream_try_flush(stream));
    stream->last_io_was_write = false;
    if (st__stream_wait(stream, ST__INPUT, events, *timeout) < 0)
        return -1;
    st__renew_gate_exemption(stream);
    *timeout = st__netfd_get_retry_timeout(stream->fd, *timeout);
    return 0;
}

/* With `is_request_response`, a connection saves a getsockopt(2) and a recv(2) that would fail. */
static inline bool should_wait_first(const struct st_stream *stream)
{
    st_netfd_t fd = stream->fd;

    return stream->is_request_response
               ? fd->is_drained && !fd->is_edge_triggered && !st__get_pending_aborts()
               : st__netfd_should_wait_first(fd);
}

/*
 * As st_read() does, waits first if the descriptor is probably drained, and otherwise yields at the
 * end of the time slice. Updates `*timeout` to the remaining time.
 */
static inline int wait_or_yield(st_stream_t stream, st_utime_t *timeout)
{
    const struct st__stream_side *const in = &stream->in;

    if (in->deadline != ST_UTIME_NO_TIMEOUT && st__get_remaining_time(in->deadline) == 0)
        return in->error ? st__stream_fail_with_error(stream, ST__INPUT) : st__fail(ETIME);
    if (*timeout != 0) {
        if (should_wait_first(stream)) {
            if (flush_and_wait(stream, POLLIN, timeout) == 0)
                return 0;
            if (errno != ETIME)
                return -1;
            *timeout = 0;
        } else if (st__charge_time_slice() && st__yield_interruptibly() < 0) {
            return -1;
        }
    }
    return in->error ? st__stream_fail_with_error(stream, ST__INPUT) : 0;
}

ST__SLOW static ssize_t record_eof_or_error(st_stream_t stream, ssize_t read_size)
{
    if (read_size < 0 && !stream->transport)
        st__set_errno(errno); /* clears a stale message; a transport has set its own */

    /* The kernel reports ECONNRESET once. If a write consumed it, recv(2) returns 0. */
    if (read_size == 0 && !stream->transport && stream->out.error == ECONNRESET)
        read_size = st__fail(ECONNRESET);
    if (read_size == 0)
        stream->in.is_shut_down = true;
    else if (errno != ENOMEM || stream->transport)
        stream->in.error = errno;
    return read_size;
}

/*
 * Waits until the gate admits a transport's bulk read. If `*timeout` expires first, sets it to 0
 * and returns 0: the delay was not the peer's, so the read still returns available input.
 */
static int wait_for_bulk_admission(st_stream_t stream, st_utime_t *timeout)
{
    if (*timeout == 0 || stream->in.gate_exempt_size > 0 ||
        st__stream_wait_at_gate(stream, ST__INPUT, ST__WORK_BULK, *timeout) == 0)
        return 0;
    if (errno != ETIME || stream->in.error || st__get_remaining_time(stream->in.deadline) == 0)
        return -1;
    *timeout = 0;
    return 0;
}

/* Each EAGAIN from `read_once` restarts `timeout`, but not past `retry_deadline`. */
static inline ssize_t read_with_retry(st_stream_t stream, st__read_function *read_once,
                                      void *target, size_t size, st_utime_t timeout,
                                      st_utime_t retry_deadline)
{
    if (ST__UNLIKELY(stream->in.is_shut_down))
        return 0;
    if (wait_or_yield(stream, &timeout) < 0)
        return -1;
    for (;;) {
        const bool is_bulk = stream->transport && stream->transport->has_input_backlog;

        if (ST__UNLIKELY(is_bulk) && wait_for_bulk_admission(stream, &timeout) < 0)
            return -1;

        const ssize_t read_size = read_once(stream, target, size);

        if (ST__UNLIKELY(is_bulk))
            st__spend_gate_exemption(&stream->in, read_size);
        if (read_size > 0) {
            stream->last_io_was_write = false;
            return read_size;
        }
        if (read_size < 0 && errno == EINTR)
            continue;
        if (read_size == 0 || errno != EAGAIN)
            return record_eof_or_error(stream, read_size);
        timeout = st__min(timeout, st__get_remaining_time(retry_deadline));

        const short events = st__get_retry_events(stream, POLLIN);

        if (!events && st__get_remaining_time(stream->in.deadline) == 0)
            return st__fail(ETIME);
        if (events && flush_and_wait(stream, events, &timeout) < 0)
            return -1;
    }
}

ssize_t st__stream_read_with(st_stream_t stream, st__read_function *read_once, void *target,
                             size_t size, st_utime_t timeout)
{
    return read_with_retry(stream, read_once, target, size, timeout, ST_UTIME_NO_TIMEOUT);
}

static inline ssize_t read_into(st_stream_t stream, void *buf, size_t size)
{
    st_netfd_t fd = stream->fd;

    if (stream->transport)
        return stream->transport->read(stream->transport, buf, size);
    if (fd->kind != ST__STREAM_SOCKET)
        return st__libc.read(fd->osfd, buf, size);

    const ssize_t read_size = st__libc.recv(fd->osfd, buf, size, MSG_DONTWAIT);

    fd->is_drained = read_size > 0 && (size_t)read_size < size;
    return read_size;
}

/* Releases an empty buffer if the read fails, so that a parked thread holds none. */
static inline ssize_t read_into_buffer(st_stream_t stream, void *target, size_t min_free_size)
{
    struct st__buffer *const buffer = target;

    if (st__buffer_reserve(buffer, min_free_size) < 0)
        return -1;

    const ssize_t read_size =
        read_into(stream, buffer->data + buffer->end, st__buffer_get_free_size(buffer));

    if (read_size > 0)
        buffer->end += (size_t)read_size;
    else
        st__buffer_drop(buffer, 0);
    return read_size;
}

ssize_t st__stream_fill(st_stream_t stream, size_t min_free_size, st_utime_t timeout)
{
    return read_with_retry(stream, read_into_buffer, &stream->in.buffer, min_free_size, timeout,
                           ST_UTIME_NO_TIMEOUT);
}

/* Reads until `min_size` bytes are buffered, or EOF. */
static int fill_to_size(st_stream_t stream, size_t min_size, st_utime_t timeout)
{
    ssize_t read_size;

    stream->in.is_busy = true;
    do
        read_size = st__stream_fill(stream, MIN_READ_SIZE, timeout);
    while (read_size > 0 && st__buffer_get_size(&stream->in.buffer) < min_size);
    stream->in.is_busy = false;
    return read_size < 0 ? -1 : 0;
}

static inline int ensure_buffered(st_stream_t stream, size_t min_size, st_utime_t timeout)
{
    return st__buffer_get_size(&stream->in.buffer) < min_size
               ? fill_to_size(stream, min_size, timeout)
               : 0;
}

/* ---- Zero-copy reads ---- */

ssize_t st__stream_fill_within(st_stream_t stream, st_utime_t timeout)
{
    /* Only a transport can receive indefinitely and return no data, so only it reads the clock. */
    const st_utime_t retry_deadline =
        stream->transport ? st__get_deadline(timeout) : ST_UTIME_NO_TIMEOUT;

    return read_with_retry(stream, read_into_buffer, &stream->in.buffer, 1, timeout,
                           retry_deadline);
}

ssize_t st_stream_peek(st_stream_t stream, const char **data, size_t min_size, st_utime_t timeout)
{
    if (st__check_reader(stream) < 0)
        return -1;
    if (!data || min_size > SSIZE_MAX)
        return st__fail(EINVAL);
    if (ensure_buffered(stream, min_size, timeout) < 0)
        return -1;

    const struct st__buffer *const buffer = &stream->in.buffer;

    *data = buffer->data ? buffer->data + buffer->start : "";
    return (ssize_t)st__buffer_get_size(buffer);
}

int st_stream_consume(st_stream_t stream, size_t size)
{
    if (st__check_reader(stream) < 0)
        return -1;
    if (size > st__buffer_get_size(&stream->in.buffer))
        return st__fail(stream->in.error == ECONNABORTED ? ECONNABORTED : EINVAL);
    st__buffer_drop(&stream->in.buffer, size);
    return 0;
}

/* ---- Copying reads ---- */

/* Moves up to `size` buffered bytes to `buf`, and returns the byte count. */
static inline size_t copy_from_buffer(st_stream_t stream, void *buf, size_t size)
{
    struct st__buffer *const buffer = &stream->in.buffer;

    size = st__min(size, st__buffer_get_size(buffer));
    if (size > 0) {
        memcpy(buf, buffer->data + buffer->start, size);
        st__buffer_drop(buffer, size);
    }
    return size;
}

static inline int check_read_arguments(const struct st_stream *stream, const void *buf, size_t size)
{
    if (st__check_reader(stream) < 0)
        return -1;
    return ST__UNLIKELY(size > SSIZE_MAX || (!buf && size > 0)) ? st__fail(EINVAL) : 0;
}

static ssize_t read_directly(st_stream_t stream, void *buf, size_t size, st_utime_t timeout)
{
    stream->in.is_busy = true;

    const ssize_t read_size = st__stream_read_with(stream, read_into, buf, size, timeout);

    stream->in.is_busy = false;
    return read_size;
}

ssize_t st_stream_read(st_stream_t stream, void *buf, size_t size, st_utime_t timeout)
{
    if (check_read_arguments(stream, buf, size) < 0)
        return -1;

    /* A transport has its own read-ahead buffer. */
    if (size >= (stream->transport ? MIN_READ_SIZE : ST__BUFFER_SIZE) &&
        !st__buffer_get_size(&stream->in.buffer))
        return read_directly(stream, buf, size, timeout);
    return ensure_buffered(stream, size > 0, timeout) < 0
               ? -1
               : (ssize_t)copy_from_buffer(stream, buf, size);
}

/* Copies `buf` back to the empty input buffer, since a failed read consumes nothing. Returns -1. */
ST__SLOW static int unread_and_fail(st_stream_t stream, const void *buf, size_t size)
{
    struct st__buffer *const buffer = &stream->in.buffer;

    if (size == 0 || stream->in.error == ECONNABORTED)
        return -1;
    ST__PRESERVE_ERRNO
        if (st__buffer_reserve(buffer, size) < 0) {
            stream->in.is_shut_down = false;
            return st__fail(stream->in.error = ENOMEM);
        }
    memcpy(buffer->data + buffer->end, buf, size);
    buffer->end += size;
    return -1;
}

static ssize_t read_large(st_stream_t stream, char *buf, size_t size, st_utime_t timeout)
{
    for (size_t total_size = copy_from_buffer(stream, buf, size); total_size < size;) {
        const ssize_t read_size =
            read_directly(stream, buf + total_size, size - total_size, timeout);

        if (read_size == 0 && total_size == 0)
            return 0;
        if (read_size == 0)
            st__set_errno(ENODATA);
        if (read_size <= 0)
            return unread_and_fail(stream, buf, total_size);
        total_size += (size_t)read_size;
    }
    return (ssize_t)size;
}

ssize_t st_stream_read_exactly(st_stream_t stream, void *buf, size_t size, st_utime_t timeout)
{
    if (check_read_arguments(stream, buf, size) < 0)
        return -1;
    if (size >= ST__BUFFER_SIZE)
        return read_large(stream, buf, size, timeout);
    if (ensure_buffered(stream, size, timeout) < 0)
        return -1;

    const size_t buffered_size = st__buffer_get_size(&stream->in.buffer);

    return buffered_size > 0 && buffered_size < size ? st__fail(ENODATA)
                                                     : (ssize_t)copy_from_buffer(stream, buf, size);
}

/* Returns the offset just past the first `delimiter` that ends after offset `from`, or 0. */
static inline size_t find_delimiter(const char *text, size_t from, size_t size,
                                    const char *delimiter, size_t length)
{
    for (const char *last;
         from < size && (last = memchr(text + from, delimiter[length - 1], size - from));) {
        from = (size_t)(last - text) + 1;
        if (length == 1 || (from >= length && memcmp(text + from - length, delimiter, length) == 0))
            return from;
    }
    return 0;
}

ssize_t st_stream_read_until(st_stream_t stream, char *buf, size_t size, const char *delimiter,
                             st_utime_t timeout)
{
    if (check_read_arguments(stream, buf, size) < 0)
        return -1;
    if (!delimiter || size == 0)
        return st__fail(EINVAL);

    const struct st__buffer *const buffer = &stream->in.buffer;
    const size_t length = delimiter[0] && delimiter[1] ? strlen(delimiter) : 1;

    for (size_t searched_size = 0; searched_size < size - 1;) {
        if (ensure_buffered(stream, searched_size + 1, timeout) < 0)
            return -1;

        const size_t buffered_size = st__min(st__buffer_get_size(buffer), size - 1);

        if (buffered_size == searched_size)
            return buffered_size == 0 ? 0 : st__fail(ENODATA);

        const size_t line_length = find_delimiter(buffer->data + buffer->start, searched_size,
                                                  buffered_size, delimiter, length);

        if (line_length) {
            buf[line_length] = '\0';
            return (ssize_t)copy_from_buffer(stream, buf, line_length);
        }
        searched_size = buffered_size;
    }
    return st__fail(EMSGSIZE);
}
