/* st_stream_copy(): copies between streams, with splice(2) for bulk data. */
#include "admission.h"
#include "zero_copy.h"

/* Half or twice this size costs more CPU, and the pipes of a user share a quota. */
constexpr int PIPE_SIZE = 1 << 17;

/* The time without input after which the pipe is closed. */
constexpr st_utime_t PIPE_IDLE_TIMEOUT_US = 100'000;

constexpr unsigned SPLICE_FLAGS = SPLICE_F_MOVE | SPLICE_F_NONBLOCK;

/*
 * The state of a st_stream_copy(). A small message costs less through a buffer than through a pipe,
 * and an idle connection should not hold two more descriptors. So the pipe exists only during a
 * burst, which begins with a read that fills the buffer. It is empty between chunks.
 */
struct copy {
    struct st__cleanup cleanup;
    st_thread_t thread;
    st_stream_t to, from;
    st_utime_t timeout;
    int pipe[2];     /* -1 while closed */
    bool can_splice; /* cleared when splice(2) or creating the pipe fails */
    bool is_bulk;
};

static void close_pipe(struct st__cleanup *cleanup)
{
    struct copy *const copy = ST__CONTAINER_OF(cleanup, struct copy, cleanup);

    if (copy->pipe[0] >= 0) {
        ST__PRESERVE_ERRNO {
            close(copy->pipe[0]);
            close(copy->pipe[1]);
        }
    }
    copy->pipe[0] = copy->pipe[1] = -1;
}

/* Over fs.pipe-user-pages-soft, a pipe is smaller than a buffer and F_SETPIPE_SZ fails. */
static void open_pipe(struct copy *copy)
{
    if (pipe2(copy->pipe, O_NONBLOCK | O_CLOEXEC) < 0 || st__admission_is_reserved(copy->pipe[1]) ||
        fcntl(copy->pipe[1], F_SETPIPE_SZ, PIPE_SIZE) < 0) {
        close_pipe(&copy->cleanup);
        copy->can_splice = false;
    }
}

/* splice(2) never reads past TCP's urgent mark, so move one byte with recv(2). */
ST__SLOW static ssize_t skip_urgent_mark(int osfd, int pipe)
{
    char byte;
    const ssize_t read_size = st__libc.recv(osfd, &byte, 1, MSG_DONTWAIT);

    return read_size > 0 ? st__libc.write(pipe, &byte, 1) : read_size;
}

static ssize_t splice_in(st_stream_t from, void *target, size_t size)
{
    struct copy *const copy = target;
    const int osfd = from->fd->osfd, pipe = copy->pipe[1];
    ssize_t read_size = st__libc.splice(osfd, nullptr, pipe, nullptr, size, SPLICE_FLAGS);

    if (read_size < 0 && st__is_zero_copy_unsupported(errno))
        copy->can_splice = false;
    if (read_size == 0 || (read_size < 0 && (errno == EAGAIN || !copy->can_splice)))
        read_size = skip_urgent_mark(osfd, pipe);

    /* A short splice may only mean a full pipe, but then the next wait returns at once. */
    from->fd->is_drained = copy->can_splice && read_size > 0 && (size_t)read_size < size;
    return read_size;
}

/* Sends the `size` bytes that are in the pipe through the input buffer, which is empty. */
ST__SLOW static int send_pipe_contents(struct copy *copy, size_t size)
{
    struct st__buffer *const buffer = &copy->from->in.buffer;

    copy->can_splice = false;
    if (st__buffer_reserve(buffer, size) < 0 ||
        st__libc.read(copy->pipe[0], buffer->data, size) < 0)
        return st__stream_fail_output(copy->to);

    const int result =
        st__stream_send(copy->to, &(struct iovec){buffer->data, size}, 1, copy->timeout);

    st__buffer_release(buffer);
    return result;
}

static ssize_t copy_through_pipe(struct copy *copy, size_t max_size)
{
    const ssize_t read_size =
        st__stream_read_with(copy->from, splice_in, copy, st__min(max_size, PIPE_SIZE),
                             st__min(copy->timeout, PIPE_IDLE_TIMEOUT_US));

    for (ssize_t remaining_size = read_size; remaining_size > 0;) {
        const ssize_t sent_size =
            copy->to->out.error ? st__fail(copy->to->out.error)
                                : st__libc.splice(copy->pipe[0], nullptr, copy->to->fd->osfd,
                                                  nullptr, (size_t)remaining_size, SPLICE_FLAGS);

        copy->to->last_io_was_write = true;
        if (sent_size > 0)
            remaining_size -= sent_size;
        else if (!copy->to->out.error && st__is_zero_copy_unsupported(errno))
            return send_pipe_contents(copy, (size_t)remaining_size) < 0 ? -1 : read_size;
        else if (st__wait_after_send_error(copy->to, copy->timeout) < 0)
            return st__stream_fail_output(copy->to);
    }
    return read_size;
}

static ssize_t copy_through_buffer(struct copy *copy, size_t max_size, st_utime_t timeout)
{
    struct st__buffer *const buffer = &copy->from->in.buffer;

    if (!st__buffer_get_size(buffer)) {
        const ssize_t read_size =
            st__stream_fill(copy->from, copy->is_bulk ? ST__BULK_SIZE : 1, timeout);

        if (read_size <= 0)
            return read_size;
        copy->is_bulk = read_size >= ST__BUFFER_SIZE;
    }

    const struct iovec bytes = {buffer->data + buffer->start,
                                st__min(max_size, st__buffer_get_size(buffer))};

    if (st__stream_send(copy->to, &bytes, 1, copy->timeout) < 0)
        return -1;
    st__buffer_drop(buffer, st__min(bytes.iov_len, st__buffer_get_size(buffer)));
    return (ssize_t)bytes.iov_len;
}

/* Copies up to `max_size` bytes. Returns the byte count, 0 at EOF, or -1. */
static ssize_t copy_chunk(struct copy *copy, size_t max_size)
{
    st_utime_t timeout = copy->timeout;

    if (!copy->can_splice)
        close_pipe(&copy->cleanup);
    else if (copy->is_bulk && copy->pipe[0] < 0 && max_size >= ST__BULK_SIZE)
        open_pipe(copy);
    if (copy->pipe[0] >= 0) {
        const ssize_t copied_size = copy_through_pipe(copy, max_size);

        if (copied_size >= 0 || errno != ETIME || copy->to->out.error ||
            timeout <= PIPE_IDLE_TIMEOUT_US)
            return copied_size;
        close_pipe(&copy->cleanup);
        copy->is_bulk = false;
        if (timeout != ST_UTIME_NO_TIMEOUT)
            timeout -= PIPE_IDLE_TIMEOUT_US;
    }
    return copy_through_buffer(copy, max_size, timeout);
}

/* Runs on return and on thread exit. When st_destroy() runs it, the streams may be closed. */
static void finish_copy(struct st__cleanup *cleanup)
{
    struct copy *const copy = ST__CONTAINER_OF(cleanup, struct copy, cleanup);

    close_pipe(cleanup);
    if (st__get_current_thread() == copy->thread) {
        copy->to->out.is_busy = copy->from->in.is_busy = false;
        copy->to->source = nullptr;
    }
}

/* Also runs when a C++ exception from a transport's callback passes through. */
static void release_copy(struct copy *copy)
{
    st__cleanup_remove(st__get_thread_cleanups(copy->thread), &copy->cleanup);
    finish_copy(&copy->cleanup);
}

int64_t st_stream_copy(st_stream_t to, st_stream_t from, int64_t limit, st_utime_t timeout)
{
    if (st__check_writer(to) < 0 || st__check_reader(from) < 0)
        return -1;
    if (limit < 0)
        return st__fail(EINVAL);

    [[gnu::cleanup(release_copy)]] struct copy copy = {.thread = st__get_current_thread(),
                                                       .to = to,
                                                       .from = from,
                                                       .timeout = timeout,
                                                       .pipe = {-1, -1}};
    int64_t remaining_size = limit;
    ssize_t copied_size = 1;
    const st_utime_t deadline = from->in.deadline;

    copy.can_splice = st__is_plain_socket(to) && st__is_plain_socket(from);
    to->reserved = 0;
    to->source = from;
    to->out.is_busy = from->in.is_busy = true;
    st__push_thread_cleanup(&copy.cleanup, finish_copy);

    /* If input is already buffered, the buffered output of `to` is sent together with it. */
    if (limit > 0 && !st__buffer_get_size(&from->in.buffer) &&
        st__stream_send(to, nullptr, 0, timeout) < 0)
        copied_size = -1;
    while (remaining_size > 0 && copied_size > 0 &&
           (copied_size = copy_chunk(&copy, (size_t)remaining_size)) > 0)
        remaining_size -= copied_size;

    st__schedule_flush(to);
    if (to->out.error == ECONNABORTED) {
        from->in.deadline = deadline;
        return st__fail(ECONNABORTED);
    }
    return copied_size < 0 ? -1 : limit - remaining_size;
}
