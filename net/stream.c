/* Stream lifecycle: creation, waiting, abort, and the lingering close. */
#include "stream.h"

#include "address.h"
#include "core/runtime.h"
#include "stream_pool.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

/* How long a close waits for EOF, once the peer has acknowledged all output. */
struct linger_limits {
    st_utime_t idle_us; /* since the last input */
    st_utime_t total_us;
};

/* Long enough for input that is already in flight. */
constexpr struct linger_limits SHORT_LINGER = {100'000, ST__SECOND_US};

/* For a peer that reads the reply only after its upload. nginx has the same defaults. */
constexpr struct linger_limits UPLOAD_LINGER = {5 * ST__SECOND_US, 30 * ST__SECOND_US};

st_stream_t st__stream_create(st_netfd_t fd)
{
    st_stream_t stream = st__stream_pool_alloc();

    if (stream) {
        st__init_automatic_flush();
        stream->fd = fd;
        stream->fork_count = st__fork_count;
        stream->in.deadline = stream->out.deadline = ST_UTIME_NO_TIMEOUT;
    }
    return stream;
}

st_stream_t st_stream_new(st_netfd_t fd)
{
    if (st__netfd_check(fd) < 0)
        return nullptr;
    if (fd->kind == ST__MESSAGE_SOCKET)
        return st__fail_null(EINVAL);
    st__set_option(fd->osfd, IPPROTO_TCP, TCP_NODELAY, 1); /* fails harmlessly if not TCP */
    return st__stream_create(fd);
}

st_stream_t st__stream_adopt(st_netfd_t fd)
{
    st_stream_t stream = fd ? st__stream_create(fd) : nullptr;

    if (fd && !stream) {
        st_netfd_close(fd);
        errno = ENOMEM;
    }
    return stream;
}

st_netfd_t st_stream_netfd(st_stream_t stream)
{
    return st__local_check(stream) < 0 ? nullptr : stream->fd;
}

int st__stream_attach(st_stream_t stream, struct st__transport *transport)
{
    if (st__local_check(stream) < 0)
        return -1;
    if (stream->transport)
        return st__fail(EALREADY);
    if (stream->fd->kind != ST__STREAM_SOCKET)
        return st__fail(ENOTSOCK);
    if (st__stream_in_use(stream) || st__buffer_get_size(&stream->in.buffer) ||
        st__buffer_get_size(&stream->out.buffer))
        return st__fail(EBUSY);
    stream->transport = transport;
    stream->fd->is_drained = false;
    return 0;
}

struct st__transport *st__stream_get_transport(st_stream_t stream)
{
    return st__local_check(stream) < 0 ? nullptr : stream->transport;
}

void st__stream_restore_error(const struct st_stream *stream, enum st__direction direction)
{
    struct st__transport *const transport = stream->transport;
    const int error = direction == ST__INPUT ? stream->in.error : stream->out.error;

    st__set_errno(error);
    if (transport && transport->restore_error_message)
        transport->restore_error_message(transport, direction);
}

/* ---- Waiting ---- */

int st_stream_deadline(st_stream_t stream, int events, st_utime_t timeout)
{
    if (st__local_check(stream) < 0)
        return -1;
    if (!events || (events & ~(POLLIN | POLLOUT)))
        return st__fail(EINVAL);

    const st_utime_t deadline = timeout == 0 ? 0 : st__get_deadline(timeout);

    if (events & POLLIN)
        stream->in.deadline = deadline;
    if (events & POLLOUT)
        stream->out.deadline = deadline;
    return 0;
}

static inline int wait_until_deadline(st_stream_t stream, enum st__direction direction,
                                      short events, st_utime_t timeout, st_utime_t deadline)
{
    struct st__stream_side *const side = direction == ST__INPUT ? &stream->in : &stream->out;

    if (ST__UNLIKELY(side->error))
        return st__stream_fail_with_error(stream, direction);
    if (deadline != ST_UTIME_NO_TIMEOUT)
        timeout = st__min(timeout, st__get_remaining_time(deadline));

    /* A transport or a lingering close may wait with input unread, which causes no new edge. */
    if (ST__UNLIKELY(stream->fd->is_edge_triggered) &&
        (st__netfd_get_revents(stream->fd, events) & events))
        st__slot_verify(st__get_poller(), stream->fd->slot);
    side->waiter = st__get_current_thread();

    const int result = timeout == 0 && !st__get_pending_aborts()
                           ? st__fail(ETIME)
                           : st__netfd_wait(stream->fd, (uint32_t)events, timeout);

    side->waiter = nullptr;
    return ST__UNLIKELY(side->error) ? st__stream_fail_with_error(stream, direction) : result;
}

int st__stream_wait(st_stream_t stream, enum st__direction direction, short events,
                    st_utime_t timeout)
{
    return wait_until_deadline(stream, direction, events, timeout,
                               direction == ST__INPUT ? stream->in.deadline : stream->out.deadline);
}

int st__stream_wait_writable(st_stream_t stream, short events, st_utime_t timeout)
{
    const st_utime_t deadline = stream->out.deadline;
    struct st__progress progress = st__start_progress(timeout);

    stream->stalled_us = 0;
    while (wait_until_deadline(stream, ST__OUTPUT, events, st__get_progress_interval(&progress),
                               deadline) < 0) {
        if (errno != ETIME || stream->out.error || st__get_remaining_time(deadline) == 0)
            return -1;
        if (st__check_progress(&progress, stream->fd) < 0) {
            stream->stalled_us = timeout;
            return -1;
        }
    }
    return 0;
}

void st__wake_stream_waiter(const struct st__stream_side *side)
{
    if (side->waiter && st__is_parked(side->waiter))
        st__unpark(side->waiter, ST__FAILED);
}

/* Keeps the buffer's memory until the close, as another thread may have a pointer into it. */
static void abort_side(struct st__stream_side *side)
{
    side->buffer.start = side->buffer.end;
    side->error = ECONNABORTED;
    side->is_shut_down = false;
    st__wake_stream_waiter(side);
}

int st_stream_abort(st_stream_t stream)
{
    if (st__local_check(stream) < 0)
        return -1;
    abort_side(&stream->in);
    abort_side(&stream->out);
    st__cancel_flush(stream);
    if (stream->server.is_detached) /* evicting its watch resumes the connection */
        st__slot_clear(st__get_poller(), stream->fd->slot, 0);

    /* End the read of a st_stream_copy() to this stream. The copy restores the deadline. */
    if (stream->source) {
        stream->source->in.deadline = 0;
        st__wake_stream_waiter(&stream->source->in);
    }
    return 0;
}

/* ---- Closing ---- */

/* Returns whether the peer's kernel has acknowledged all output. TCP's count includes the FIN. */
static bool is_delivered(const struct _st_netfd *fd)
{
    return st__get_queued_size(fd) <= 1 ||
           st__get_option(fd->osfd, SOL_SOCKET, SO_DOMAIN) == AF_UNIX;
}

static ssize_t discard_input(st_stream_t stream)
{
    struct st__buffer *const buffer = &stream->in.buffer;

    st__buffer_release(buffer);
    if (st__buffer_reserve(buffer, ST__BUFFER_SIZE) < 0)
        return -1;

    const ssize_t size = st__libc.recv(stream->fd->osfd, buffer->data, buffer->capacity, 0);

    st__buffer_release(buffer);
    return size;
}

/*
 * The staged close of RFC 9112, section 9.6. A connection that was idle needs no wait. Output that
 * the peer has yet to acknowledge is waited for until it makes no progress for `stall_timeout`.
 */
static void linger(st_stream_t stream, st_utime_t stall_timeout)
{
    /*
     * Input to a client that has stopped reading is a download, not an upload. A handler that has
     * continued to read after a shutdown has already lingered.
     */
    const bool may_have_replied =
        stream->last_io_was_write || (stream->server.shard && !stream->out.is_shut_down);
    bool has_input = stream->expects_input || st__buffer_get_size(&stream->in.buffer);
    struct st__progress progress = st__start_progress(stall_timeout);
    const st_utime_t start_time = st_utime();

    for (st_utime_t now = start_time, input_time = start_time;; now = st_utime()) {
        const ssize_t size = discard_input(stream);

        if (size == 0 || (size < 0 && errno != EAGAIN))
            return;
        if (size > 0) {
            has_input = true;
            input_time = now;
        }

        const struct linger_limits limits =
            has_input && may_have_replied ? UPLOAD_LINGER : SHORT_LINGER;
        const bool is_input_over = (!has_input && !stream->last_io_was_write) ||
                                   now - input_time >= limits.idle_us ||
                                   now - start_time >= limits.total_us;

        if (is_delivered(stream->fd) ? is_input_over
                                     : st__check_progress(&progress, stream->fd) < 0)
            return;
        if (st__stream_wait(stream, ST__INPUT, POLLIN, SHORT_LINGER.idle_us) < 0 &&
            errno != ETIME) {
            if (errno == EINTR)
                st__abort_wait(st__get_current_thread(), ST__INTERRUPT);
            return;
        }
        if (st__get_remaining_time(stream->in.deadline) == 0)
            return;
    }
}

/* Flushes, shuts down and lingers. Only a failed flush is an error: the peer may close first. */
static int finish_stream(st_stream_t stream, st_utime_t total_timeout, st_utime_t stall_timeout)
{
    const bool is_shut_down = stream->out.is_shut_down;
    const st_utime_t flush_timeout =
        stall_timeout == ST_UTIME_NO_TIMEOUT
            ? stall_timeout
            : stall_timeout - st__min(stall_timeout, stream->stalled_us);

    st_stream_deadline(stream, POLLIN | POLLOUT, total_timeout);
    if (!is_shut_down && st_stream_flush(stream, flush_timeout) < 0)
        return -1;
    stream->in.is_busy = stream->out.is_busy = true;
    if (!is_shut_down && st__stream_shutdown_transport(stream, stall_timeout) < 0)
        return 0;
    if (stream->fd->kind == ST__STREAM_SOCKET && !stream->in.is_shut_down &&
        stream->in.error != ECONNRESET &&
        (is_shut_down || shutdown(stream->fd->osfd, SHUT_WR) == 0)) {
        stream->in.error = 0; /* the socket is still readable after a transport error */
        linger(stream, stall_timeout);
    }
    return 0;
}

int st__stream_finish(st_stream_t stream, st_utime_t timeout)
{
    return finish_stream(stream, timeout == 0 ? 0 : ST_UTIME_NO_TIMEOUT, timeout);
}

void st__stream_free(st_stream_t stream, bool reset)
{
    const int osfd = stream->fd->osfd;

    /* SO_LINGER is shared across fork: a child that set it would reset its parent's connection. */
    if (reset && !(st__is_orphaned(stream) && stream->fork_count != st__fork_count))
        setsockopt(osfd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
                   sizeof(struct linger));
    st__cancel_flush(stream);
    if (stream->transport)
        stream->transport->destroy(stream->transport);
    st__buffer_release(&stream->in.buffer);
    st__buffer_release(&stream->out.buffer);

    /* Unlike st_netfd_close(), this also wakes a thread that polls the netfd directly. */
    if (!stream->fd->closed)
        st__netfd_force_close(stream->fd);
    st__stream_pool_free(stream);
}

int st_stream_close(st_stream_t stream, st_utime_t timeout)
{
    if (st__local_check_destroy(stream) < 0)
        return -1;
    if (stream->server.shard || (!st__is_orphaned(stream) && st__stream_in_use(stream)))
        return st__fail(EBUSY);

    const int caller_errno = errno;
    int result;

    if (st__is_orphaned(stream))
        result = st__buffer_get_size(&stream->out.buffer) ? st__fail(EPIPE) : 0;
    else
        result = finish_stream(stream, timeout, ST_UTIME_NO_TIMEOUT);
    if (result == 0)
        errno = caller_errno;
    ST__PRESERVE_ERRNO
        st__stream_free(stream, result < 0);
    return result;
}
