/*
 * Hooks for splice() and tee(). SPLICE_F_NONBLOCK applies only to pipes, so a socket or terminal is
 * polled before each attempt, and is sent no more than it can take.
 */
#include "fd_wait.h"

#include <sys/stat.h>

ST__DEFINE_LINK_ANCHOR(splice);

/* What a writable terminal is sent at once. */
constexpr size_t TERMINAL_CHUNK_SIZE = 256;

/* A writable socket has at least a third of its send buffer free, some of it for overhead. */
constexpr int SEND_BUFFER_DIVISOR = 4;

struct endpoint {
    struct st__wait_state state;
    off64_t *offset;
    enum { DISK_FILE, PIPE, SOCKET, TERMINAL } type;
};

/* Sets endpoint->type. Returns false if libc's call would fail at once because of `endpoint`. */
static bool classify_endpoint(struct endpoint *endpoint)
{
    const int fd = endpoint->state.fd, flags = fcntl(fd, F_GETFL);
    struct stat status;

    if ((flags & O_ACCMODE) == (endpoint->state.events == POLLIN ? O_WRONLY : O_RDONLY) ||
        fstat(fd, &status) < 0)
        return false;
    endpoint->state.is_blocking = !(flags & O_NONBLOCK);
    endpoint->type = S_ISFIFO(status.st_mode)                ? PIPE
                     : S_ISSOCK(status.st_mode)              ? SOCKET
                     : S_ISCHR(status.st_mode) && isatty(fd) ? TERMINAL
                                                             : DISK_FILE;
    return endpoint->type == DISK_FILE || !endpoint->offset;
}

static bool is_ready(const struct endpoint *endpoint)
{
    return st__poll_fd(endpoint->state.fd, endpoint->state.events) != 0;
}

/* A Unix socket is the only source besides a pipe that honours SPLICE_F_NONBLOCK. */
static bool is_nonblocking_source(const struct endpoint *in, unsigned flags)
{
    return (flags & SPLICE_F_NONBLOCK) && in->type == SOCKET &&
           st__get_socket_option(in->state.fd, SO_DOMAIN) == AF_UNIX;
}

/* Returns true if an attempt could block on `endpoint` despite SPLICE_F_NONBLOCK. */
static bool needs_poll(const struct endpoint *endpoint)
{
    return endpoint->type >= SOCKET && endpoint->state.is_blocking;
}

static size_t get_max_chunk_size(const struct endpoint *out)
{
    if (!needs_poll(out))
        return SIZE_MAX;
    if (out->type == TERMINAL)
        return TERMINAL_CHUNK_SIZE;
    if (st__get_socket_option(out->state.fd, SO_TYPE) != SOCK_STREAM)
        return SIZE_MAX; /* a datagram cannot be split */
    return (size_t)st__get_socket_option(out->state.fd, SO_SNDBUF) / SEND_BUFFER_DIVISOR;
}

/* As in the kernel, a wait for the pipe precedes a wait for the other endpoint. */
static struct endpoint *get_blocked_endpoint(struct endpoint *in, struct endpoint *out)
{
    struct endpoint *const pipe = in->type == PIPE ? in : out, *const other = pipe == in ? out : in;

    return other->type == DISK_FILE || !is_ready(pipe) ? pipe : other;
}

static ssize_t call_tee(int in_fd, off64_t *, int out_fd, off64_t *, size_t size, unsigned flags)
{
    return NEXT(tee)(in_fd, out_fd, size, flags);
}

static ssize_t splice_parking(typeof(splice) *call, struct endpoint *in, struct endpoint *out,
                              size_t size, unsigned flags)
{
    const size_t max_chunk_size = get_max_chunk_size(out);
    const bool may_wait_for_pipe = !(flags & SPLICE_F_NONBLOCK) &&
                                   (in->type != PIPE || in->state.is_blocking) &&
                                   (out->type != PIPE || out->state.is_blocking);
    size_t done_size = 0;

    for (;;) {
        const size_t chunk_size = st__min(size - done_size, max_chunk_size);
        ssize_t moved_size = -1;

        if ((!needs_poll(in) || is_ready(in)) && (!needs_poll(out) || is_ready(out)))
            moved_size = call(in->state.fd, in->offset, out->state.fd, out->offset, chunk_size,
                              flags | SPLICE_F_NONBLOCK);
        else
            errno = EAGAIN;
        if (moved_size > 0) {
            done_size += (size_t)moved_size;
            out->state.revents = 0;
            if ((size_t)moved_size == max_chunk_size && done_size < size && is_ready(in))
                continue;
        } else if (moved_size < 0 && errno == EAGAIN) {
            struct endpoint *const blocked = get_blocked_endpoint(in, out);

            if (blocked->type == PIPE && !may_wait_for_pipe)
                errno = EAGAIN;
            else if (st__wait_for_fd(&blocked->state) == 0)
                continue;
        }
        return done_size > 0 ? (ssize_t)done_size : moved_size;
    }
}

static ssize_t splice_or_tee(typeof(splice) *call, int in_fd, off64_t *in_offset, int out_fd,
                             off64_t *out_offset, size_t size, unsigned flags)
{
    struct endpoint in = {.state = {.fd = in_fd, .events = POLLIN}, .offset = in_offset};
    struct endpoint out = {.state = {.fd = out_fd, .events = POLLOUT}, .offset = out_offset};
    bool may_block = false;

    ST__PRESERVE_ERRNO
        may_block = st__is_hooked() && size > 0 && classify_endpoint(&in) &&
                    classify_endpoint(&out) &&
                    (in.type == PIPE) + (out.type == PIPE) >= (call == call_tee ? 2 : 1) &&
                    !is_nonblocking_source(&in, flags);
    if (!may_block)
        return call(in_fd, in_offset, out_fd, out_offset, size, flags);

    const int saved_errno = errno;

    if (!(flags & SPLICE_F_NONBLOCK) && st__charge_read(in_fd, in.type == SOCKET) < 0)
        return -1;
    return st__finish_call(splice_parking(call, &in, &out, size, flags), saved_errno);
}

ssize_t splice(int in_fd, off64_t *in_offset, int out_fd, off64_t *out_offset, size_t size,
               unsigned flags)
{
    return splice_or_tee(NEXT(splice), in_fd, in_offset, out_fd, out_offset, size, flags);
}

ssize_t tee(int in_fd, int out_fd, size_t size, unsigned flags)
{
    return splice_or_tee(call_tee, in_fd, nullptr, out_fd, nullptr, size, flags);
}
