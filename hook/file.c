/*
 * Hooks for read(), write(), their vector forms and sendfile(), which accept any descriptor. Reads
 * and writes try the socket call first. None sets O_NONBLOCK, which is shared by every process that
 * has the open file.
 */
#include "scratch.h"
#include "terminal.h"
#include "transfer.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

ST__DEFINE_LINK_ANCHOR(file);

/* Without output processing, a writable terminal accepts this many bytes. */
constexpr size_t TERMINAL_CHUNK_SIZE = 1024;

/* Large enough to amortize the two system calls that each copy makes. */
constexpr size_t SENDFILE_BUFFER_SIZE = 128 * 1024;

/* The buffer alignment that a file opened with O_DIRECT may require. */
constexpr size_t O_DIRECT_ALIGNMENT = 4096;

/* ---- Descriptors that are not sockets ---- */

static bool is_reading(const struct st__transfer *transfer)
{
    return transfer->state.events == POLLIN;
}

static ssize_t call_libc(struct st__transfer *transfer, const struct iovec *iov, size_t count)
{
    const int fd = transfer->state.fd;

    /* Some devices treat read() and a readv() of one element differently. */
    if (count == 1)
        return is_reading(transfer) ? NEXT(read)(fd, iov->iov_base, iov->iov_len)
                                    : NEXT(write)(fd, iov->iov_base, iov->iov_len);
    return (is_reading(transfer) ? NEXT(readv) : NEXT(writev))(fd, iov, (int)count);
}

/* Transfers the elements that fit in max_chunk_size, or that much of the first nonempty one. */
static ssize_t transfer_chunk(struct st__transfer *transfer, const struct iovec *iov, size_t count)
{
    size_t element_count = 0, capacity = transfer->max_chunk_size;

    for (; element_count < count && iov[element_count].iov_len <= capacity; element_count++)
        capacity -= iov[element_count].iov_len;
    if (capacity < transfer->max_chunk_size)
        return call_libc(transfer, iov, element_count);
    return call_libc(transfer, &(struct iovec){iov[element_count].iov_base, capacity}, 1);
}

/* The attempt for files without RWF_NOWAIT: poll(2) predicts whether the call would block. */
static ssize_t attempt_after_poll(struct st__transfer *transfer, const struct iovec *iov,
                                  size_t count)
{
    const struct st__wait_state *const state = &transfer->state;
    const int mode = fcntl(state->fd, F_GETFL);

    if ((mode & O_NONBLOCK) || (mode & O_ACCMODE) == (is_reading(transfer) ? O_WRONLY : O_RDONLY))
        return call_libc(transfer, iov, count);
    if (st__poll_fd(state->fd, state->events))
        return (is_reading(transfer) ? call_libc : transfer_chunk)(transfer, iov, count);
    if ((mode & O_ACCMODE) != O_RDONLY)
        return st__fail(EAGAIN);

    /* A FIFO that has never had a writer is at EOF, although poll(2) reports no event. */
    const ssize_t received = vmsplice(state->fd, iov, count, SPLICE_F_NONBLOCK);

    return received >= 0 ? received : st__fail(EAGAIN);
}

/* The attempt for event descriptors and, since Linux 6.4, pipes. FIFOs reject RWF_NOWAIT. */
static ssize_t attempt_with_nowait(struct st__transfer *transfer, const struct iovec *iov,
                                   size_t count)
{
    const ssize_t byte_count = (is_reading(transfer) ? preadv2 : pwritev2)(
        transfer->state.fd, iov, (int)count, -1, RWF_NOWAIT);

    if (byte_count >= 0 || errno != EOPNOTSUPP)
        return byte_count;
    transfer->attempt = attempt_after_poll;
    return attempt_after_poll(transfer, iov, count);
}

/*
 * The attempt to write to a terminal. With output processing, POLLOUT guarantees space for only one
 * byte, so this writes through a second open file, whose O_NONBLOCK is private.
 */
static ssize_t attempt_terminal_write(struct st__transfer *transfer, const struct iovec *iov,
                                      size_t count)
{
    const int fd = transfer->state.fd;

    /* A new open file would not share a hangup, nor the access mode. */
    if ((fcntl(fd, F_GETFL) & O_ACCMODE) == O_RDONLY || (st__poll_fd(fd, 0) & POLLHUP))
        return call_libc(transfer, iov, count);

    const int nonblocking_fd = st__reopen_terminal(fd);

    if (nonblocking_fd < 0)
        return attempt_after_poll(transfer, iov, count);

    const ssize_t written_size = NEXT(writev)(nonblocking_fd, iov, (int)count);

    ST__PRESERVE_ERRNO
        NEXT(close)(nonblocking_fd);
    return written_size;
}

static ssize_t read_noncanonical_terminal(struct st__transfer *transfer,
                                          const struct termios *settings)
{
    const size_t size = st__sum_iov_lengths(transfer->iov, transfer->count);
    const ssize_t ready_size = st__wait_for_terminal_input(&transfer->state, settings, size);

    if (ready_size <= 0)
        return ready_size;
    transfer->max_chunk_size = (size_t)ready_size;
    return transfer_chunk(transfer, transfer->iov, transfer->count);
}

static ssize_t transfer_non_socket(struct st__transfer *transfer)
{
    struct st__wait_state *const state = &transfer->state;
    struct termios terminal;
    struct stat status;

    if (st__sum_iov_lengths(transfer->iov, transfer->count) == 0 || fstat(state->fd, &status) < 0)
        return call_libc(transfer, transfer->iov, transfer->count);
    if (S_ISFIFO(status.st_mode) || (is_reading(transfer) && !(status.st_mode & S_IFMT))) {
        transfer->attempt = attempt_with_nowait;
        transfer->max_chunk_size = PIPE_BUF;
    } else if (S_ISCHR(status.st_mode) && tcgetattr(state->fd, &terminal) == 0) {
        const bool is_blocking_slave = st__is_blocking_fd(state) && !st__is_pty_master(state->fd);

        if (is_blocking_slave && is_reading(transfer) && !(terminal.c_lflag & ICANON) &&
            (fcntl(state->fd, F_GETFL) & O_ACCMODE) != O_WRONLY)
            return read_noncanonical_terminal(transfer, &terminal);
        transfer->attempt = is_blocking_slave && !is_reading(transfer) ? attempt_terminal_write
                                                                       : attempt_after_poll;
        transfer->max_chunk_size = TERMINAL_CHUNK_SIZE;
    } else if (is_reading(transfer) && S_ISCHR(status.st_mode)) {
        transfer->attempt = attempt_after_poll;
    } else {
        /* poll(2) reports disk files as always ready, and some devices as never writable. */
        return call_libc(transfer, transfer->iov, transfer->count);
    }
    return st__transfer_finish(transfer,
                               transfer->attempt(transfer, transfer->iov, transfer->count));
}

static inline ssize_t transfer_any_fd(int fd, short events, st__attempt_t *socket_attempt,
                                      const struct iovec *iov, int count)
{
    if (events == POLLIN && st__charge_read(fd, false) < 0)
        return -1;

    struct st__transfer transfer = {
        .state = {.fd = fd, .events = events},
        .attempt = socket_attempt,
        .iov = iov,
        .count = (size_t)count,
        .wait_all = events == POLLOUT,
    };
    const int saved_errno = *st__get_errno_location();
    const ssize_t byte_count = socket_attempt(&transfer, iov, transfer.count);

    if (byte_count > 0 &&
        (!transfer.wait_all || (size_t)byte_count == st__sum_iov_lengths(iov, (size_t)count)))
        return byte_count;
    return st__finish_call(byte_count < 0 && errno == ENOTSOCK
                               ? transfer_non_socket(&transfer)
                               : st__transfer_finish(&transfer, byte_count),
                           saved_errno);
}

/* ---- Hooks ---- */

/* Unlike recv(), a read() of size 0 neither waits nor consumes a datagram. */
ssize_t read(int fd, void *buffer, size_t size)
{
    if (!st__is_hooked() || size == 0)
        return NEXT(read)(fd, buffer, size);
    return transfer_any_fd(fd, POLLIN, st__receive_bytes, &(struct iovec){buffer, size}, 1);
}

ssize_t __read_chk(int fd, void *buffer, size_t size, size_t capacity)
{
    if (size > capacity)
        __chk_fail();
    return read(fd, buffer, size);
}

ssize_t write(int fd, const void *buffer, size_t size)
{
    st__send_queued_datagrams(fd);
    if (!st__is_hooked())
        return NEXT(write)(fd, buffer, size);
    return transfer_any_fd(fd, POLLOUT, st__send_bytes, &(struct iovec){(void *)buffer, size}, 1);
}

/* If this is false, libc's call returns without blocking. */
static bool is_nonempty_iovec(const struct iovec *iov, int count)
{
    return iov && count > 0 && count <= IOV_MAX && st__sum_iov_lengths(iov, (size_t)count) > 0;
}

ssize_t readv(int fd, const struct iovec *iov, int count)
{
    if (!st__is_hooked() || !is_nonempty_iovec(iov, count))
        return NEXT(readv)(fd, iov, count);
    return transfer_any_fd(fd, POLLIN, st__receive_message, iov, count);
}

ssize_t writev(int fd, const struct iovec *iov, int count)
{
    st__send_queued_datagrams(fd);
    if (!st__is_hooked() || !is_nonempty_iovec(iov, count))
        return NEXT(writev)(fd, iov, count);
    return transfer_any_fd(fd, POLLOUT, st__send_message, iov, count);
}

/* ---- sendfile() ---- */

/* sendfile() has no non-blocking flag, so this emulates it with pread() and the hooked write(). */
static ssize_t copy_through_buffer(int out_fd, int in_fd, off_t start, size_t size)
{
    const size_t capacity = size < SENDFILE_BUFFER_SIZE ? size : SENDFILE_BUFFER_SIZE;
    char *const block = st__scratch_alloc(capacity + O_DIRECT_ALIGNMENT);
    ssize_t received, sent;
    size_t done = 0;

    if (!block)
        return -1;

    char *const buffer = block + -(uintptr_t)block % O_DIRECT_ALIGNMENT;

    do {
        received = pread(in_fd, buffer, size - done < capacity ? size - done : capacity,
                         start + (off_t)done);
        sent = received > 0 ? write(out_fd, buffer, (size_t)received) : received;
        done += sent > 0 ? (size_t)sent : 0;
    } while (sent > 0 && sent == received && done < size);
    st__scratch_free(block);
    if (done > 0)
        return (ssize_t)done;
    return sent < 0 && errno == EISDIR ? st__fail(EINVAL) : sent;
}

ssize_t sendfile(int out_fd, int in_fd, off_t *offset, size_t size)
{
    const int saved_errno = errno;
    struct stat status;

    if (!st__is_hooked() || size == 0 ||
        !st__is_blocking_fd(&(struct st__wait_state){.fd = out_fd}) || fstat(out_fd, &status) < 0 ||
        !(S_ISSOCK(status.st_mode) || S_ISFIFO(status.st_mode)))
        return NEXT(sendfile)(out_fd, in_fd, offset, size);

    off_t start = -1;

    ST__PRESERVE_ERRNO
        start = offset ? *offset : lseek(in_fd, 0, SEEK_CUR);
    if (start < 0 || size > (size_t)(SSIZE_MAX - start))
        return NEXT(sendfile)(out_fd, in_fd, offset, size);

    const ssize_t sent = copy_through_buffer(out_fd, in_fd, start, size);

    if (sent > 0 && offset)
        *offset = start + sent;
    else if (sent > 0)
        lseek(in_fd, start + sent, SEEK_SET);
    return st__finish_call(sent, saved_errno);
}

ssize_t sendfile64(int out_fd, int in_fd, off64_t *offset, size_t size)
{
    return sendfile(out_fd, in_fd, offset, size);
}
