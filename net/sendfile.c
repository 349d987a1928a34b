/* st_stream_sendfile(): writes a file to a stream, with sendfile(2) for bulk data. */
#include "file.h"
#include "st_flow.h"
#include "zero_copy.h"

#include <string.h>
#include <sys/stat.h>

/* MSG_MORE in flush_before_file() gains at 400 KB, and loses at 520 KB. */
constexpr int MAX_CORKED_FILE_SIZE = 384 << 10;

/* The most that is read at once to probe the page cache. */
constexpr int MAX_PROBE_SIZE = 1 << 19;

/* The most that one sendfile(2) sends. Each chunk ends in a short packet. */
constexpr int MAX_CHUNK_SIZE = 1 << 21;

struct chunk {
    int socket, file;
    off_t offset;
    size_t size;
    ssize_t sent_size;
};

static void send_chunk(void *arg)
{
    struct chunk *const chunk = arg;

    chunk->sent_size = st__libc.sendfile(chunk->socket, chunk->file, &chunk->offset, chunk->size);
}

/* Flushes, with MSG_MORE before a short file. Before a long one, MSG_MORE slows BBR down. */
static int flush_before_file(st_stream_t stream, int64_t file_size, st_utime_t timeout)
{
    stream->use_msg_more = file_size <= MAX_CORKED_FILE_SIZE;

    const int result = st__stream_send(stream, nullptr, 0, timeout);

    stream->use_msg_more = false;
    return result;
}

/* Reads into the free space of `buffer` from a `file` with O_DIRECT, which needs alignment. */
ST__SLOW static ssize_t read_aligned(struct st__buffer *buffer, int file, size_t size,
                                     int64_t offset, st_utime_t timeout)
{
    constexpr size_t ALIGNMENT = 4096; /* the logical block size of disks divides it */
    const size_t skipped_size = (size_t)offset % ALIGNMENT;
    const size_t aligned_size = (skipped_size + size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;

    if (st__buffer_reserve(buffer, aligned_size + ALIGNMENT) < 0)
        return -1;

    char *const target = buffer->data + buffer->end;
    char *const aligned = target + -(uintptr_t)target % ALIGNMENT;
    const ssize_t read_size =
        st_file_pread(file, aligned, aligned_size, offset - (int64_t)skipped_size, timeout);

    if (read_size <= (ssize_t)skipped_size)
        return read_size < 0 ? -1 : 0;
    size = st__min(size, (size_t)read_size - skipped_size);
    memmove(target, aligned + skipped_size, size);
    return (ssize_t)size;
}

/* Copies through the output buffer, so a small file shares a send with the adjacent writes. */
static int64_t send_through_buffer(st_stream_t stream, int file, int64_t offset, int64_t limit,
                                   st_utime_t timeout)
{
    struct st__buffer *const buffer = &stream->out.buffer;
    int64_t total_size = 0;

    for (size_t block_size = ST__BUFFER_SIZE; total_size < limit; block_size = ST__BULK_SIZE) {
        const size_t remaining_size = (size_t)(limit - total_size);

        if (st__buffer_get_free_size(buffer) == 0 &&
            (st__stream_send(stream, nullptr, 0, timeout) < 0 ||
             st__buffer_reserve(buffer, st__min(remaining_size, block_size)) < 0))
            return -1;

        const size_t size = st__min(remaining_size, st__buffer_get_free_size(buffer));
        ssize_t read_size =
            st_file_pread(file, buffer->data + buffer->end, size, offset + total_size, timeout);

        if (read_size < 0 && errno == EINVAL)
            read_size = read_aligned(buffer, file, size, offset + total_size, timeout);
        if (read_size > 0 && !stream->out.error)
            buffer->end += (size_t)read_size;
        st__buffer_drop(buffer, 0);
        if (read_size < 0 || stream->out.error)
            return stream->out.error ? st__fail(stream->out.error) : -1;
        total_size += read_size;
        if ((size_t)read_size < size)
            break;
    }
    return total_size;
}

/* sendfile(2) blocks on the disk even with O_NONBLOCK, so uncached chunks go to the thread pool. */
static int64_t send_with_sendfile(st_stream_t stream, int file, const struct stat *status,
                                  int64_t offset, int64_t limit, st_utime_t timeout)
{
    struct chunk chunk = {stream->fd->osfd, file, offset, 0, -1};
    size_t probe_size = MAX_PROBE_SIZE;

    while (chunk.offset < offset + limit && chunk.sent_size != 0) {
        if (flush_before_file(stream, limit, timeout) < 0)
            return -1;
        stream->last_io_was_write = true;

        const size_t size = st__min((size_t)(offset + limit - chunk.offset), MAX_CHUNK_SIZE);
        const size_t cached_size =
            st__file_get_cached_size(file, status, chunk.offset, size, probe_size);

        chunk.size = cached_size ? cached_size : st__min(size, probe_size);
        if (cached_size)
            send_chunk(&chunk);
        else if (st_offload("files", send_chunk, &chunk, nullptr, timeout) < 0)
            return -1;
        if (chunk.sent_size < 0 && st__is_zero_copy_unsupported(errno)) {
            const int64_t sent_size = chunk.offset - offset;
            const int64_t rest_size =
                send_through_buffer(stream, file, chunk.offset, limit - sent_size, timeout);

            return rest_size < 0 ? -1 : sent_size + rest_size;
        }
        if ((chunk.sent_size < 0 && st__wait_after_send_error(stream, timeout) < 0) ||
            (chunk.sent_size >= MAX_PROBE_SIZE && st__yield_and_poll() < 0))
            return -1;

        /* Probing the page cache costs a read, so probe little more than the socket accepted. */
        if (chunk.sent_size > 0)
            probe_size = st__min((size_t)chunk.sent_size + ST__BULK_SIZE, MAX_PROBE_SIZE);
    }
    return chunk.offset - offset;
}

int64_t st_stream_sendfile(st_stream_t stream, int file, int64_t offset, int64_t limit,
                           st_utime_t timeout)
{
    struct stat status = {.st_size = 0};

    if (st__check_writer(stream) < 0)
        return -1;
    if (offset < 0 || limit < 0)
        return st__fail(EINVAL);
    if (limit > INT64_MAX - offset)
        limit = INT64_MAX - offset;
    if (st__is_plain_socket(stream) && limit > ST__BUFFER_SIZE && fstat(file, &status) < 0)
        return -1;

    /* Files in /proc and /sys report a wrong st_size, and are small. */
    const int64_t rest_size = status.st_size - offset;

    stream->reserved = 0;
    stream->out.is_busy = true;

    const int64_t total_size =
        rest_size > ST__BUFFER_SIZE
            ? send_with_sendfile(stream, file, &status, offset,
                                 limit < rest_size ? limit : rest_size, timeout)
            : send_through_buffer(stream, file, offset, limit, timeout);

    stream->out.is_busy = false;
    st__schedule_flush(stream);

    /* These errors mean that `file` is unreadable, so nothing was sent and the stream is usable. */
    if (total_size >= 0 || errno == EBADF || errno == EISDIR || errno == ESPIPE)
        return total_size;
    return st__stream_fail_output(stream);
}
