/* File I/O. Calls that may block on a disk run on the thread pool; page cache reads run inline. */
#include "file.h"

#include "core/runtime.h"
#include "st_flow.h"
#include "st_net.h"

#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define OFFLOAD_QUEUE "files"

constexpr int READ_NOWAIT_FLAG = 8; /* RWF_NOWAIT */
constexpr size_t SECTOR_SIZE = 512; /* the minimum alignment for O_DIRECT */

/* Copying more than this from the page cache would block the VP for over 100 us. */
constexpr ssize_t MAX_INLINE_READ_SIZE = 1 << 20;

/* ---- Opening ---- */

struct open_request {
    int oflags;
    mode_t mode;
    int file;
    char path[];
};

static void run_open(void *arg)
{
    struct open_request *const request = arg;

    request->file = open(request->path, request->oflags | O_CLOEXEC, request->mode);
}

static void abandon_open(void *arg)
{
    struct open_request *const request = arg;

    if (request->file >= 0)
        close(request->file);
    free(request);
}

int st_file_open(const char *path, int oflags, mode_t mode, st_utime_t timeout)
{
    if (!path)
        return st__fail(EINVAL);

    const size_t size = strlen(path) + 1;
    struct open_request *const request = malloc(sizeof *request + size);

    if (!request)
        return -1;
    *request = (struct open_request){oflags, mode, -1};
    memcpy(request->path, path, size);
    if (st_offload(OFFLOAD_QUEUE, run_open, request, abandon_open, timeout) < 0)
        return -1;

    const int file = request->file, error = errno;

    free(request);
    return file < 0 ? st__fail(error) : file;
}

/* ---- Reading and writing ---- */

struct transfer {
    ssize_t (*call)(int file, const struct iovec *iov, int count, off_t offset);
    int file;
    struct st__iovec_cursor rest;
    int64_t offset;
    ssize_t total_size; /* bytes transferred, or -1 */
};

/* preadv2(RWF_NOWAIT): fails with EAGAIN if uncached. Not every libc has the wrapper. */
static ssize_t read_cached(int file, const struct iovec *iov, int count, off_t offset)
{
    return syscall(SYS_preadv2, file, iov, count, (long)offset, (long)((uint64_t)offset >> 32),
                   READ_NOWAIT_FLAG);
}

static inline ssize_t transfer_once(struct transfer *transfer)
{
    const struct st__iovec_cursor *const rest = &transfer->rest;
    const struct iovec first = st__iovec_get_first(rest);
    const int count = rest->done ? 1 : rest->count < IOV_MAX ? rest->count : IOV_MAX;
    const ssize_t size = transfer->call(transfer->file, rest->done ? &first : rest->iov, count,
                                        transfer->offset + transfer->total_size);

    if (size > 0) {
        transfer->total_size += size;
        st__iovec_advance(&transfer->rest, (size_t)size);
    }
    return size;
}

/* Repeats the system call until the transfer is complete, or EOF. */
static void run_transfer(void *arg)
{
    struct transfer *const transfer = arg;
    ssize_t size = 1;

    while (transfer->rest.count > 0 && size > 0)
        size = transfer_once(transfer);
    if (size < 0)
        transfer->total_size = -1;
}

static ssize_t offload_transfer(struct transfer *transfer, st_utime_t timeout)
{
    return st_offload(OFFLOAD_QUEUE, run_transfer, transfer, nullptr, timeout) < 0
               ? -1
               : transfer->total_size;
}

/* Validates the arguments, and returns the total size of `iov`, or -1. */
static inline ssize_t check_transfer(const struct iovec *iov, int count, int64_t offset)
{
    const ssize_t size = st__vp ? st__iovec_get_size(iov, count) : st__fail(EPERM);

    return size >= 0 && (offset < 0 || size > INT64_MAX - offset) ? st__fail(EINVAL) : size;
}

/* An O_DIRECT read blocks despite RWF_NOWAIT. Only aligned reads pay for the fcntl(2). */
static inline bool bypasses_cache(const struct transfer *transfer)
{
    const struct iovec *const first = transfer->rest.iov;
    const uint64_t bits = (uintptr_t)first->iov_base | first->iov_len | (uint64_t)transfer->offset;

    return bits % SECTOR_SIZE == 0 && (fcntl(transfer->file, F_GETFL) & O_DIRECT);
}

/*
 * Uses fstat(2) because with RWF_NOWAIT, Linux 5.9 and 5.10 can return 0 before EOF. A file that
 * returned bytes beyond its st_size reports a wrong size, and may have more.
 */
static bool is_at_eof(const struct transfer *transfer)
{
    struct stat status;

    return fstat(transfer->file, &status) == 0 && S_ISREG(status.st_mode) &&
           (transfer->total_size == 0 ? transfer->offset >= status.st_size
                                      : transfer->offset + transfer->total_size == status.st_size);
}

ssize_t st_file_preadv(int file, const struct iovec *iov, int count, int64_t offset,
                       st_utime_t timeout)
{
    const ssize_t size = check_transfer(iov, count, offset);

    if (size < 0 || (timeout != 0 && st__charge_time_slice() && st__yield_and_poll() < 0))
        return -1;

    struct transfer transfer = {read_cached, file, st__iovec_begin(iov, count), offset, 0};

    if (transfer.rest.count <= 0)
        return 0;
    if (size <= MAX_INLINE_READ_SIZE && !bypasses_cache(&transfer) &&
        transfer_once(&transfer) >= 0 && (transfer.total_size == size || is_at_eof(&transfer)))
        return transfer.total_size;
    transfer.call = preadv;
    return offload_transfer(&transfer, timeout);
}

ssize_t st_file_pread(int file, void *buf, size_t size, int64_t offset, st_utime_t timeout)
{
    return st_file_preadv(file, &(struct iovec){buf, size}, 1, offset, timeout);
}

ssize_t st_file_pwritev(int file, const struct iovec *iov, int count, int64_t offset,
                        st_utime_t timeout)
{
    const ssize_t size = check_transfer(iov, count, offset);

    if (size < 0)
        return -1;

    struct transfer transfer = {pwritev, file, st__iovec_begin(iov, count), offset, 0};
    const ssize_t done = offload_transfer(&transfer, timeout);

    return done < 0 || done == size ? done : st__fail(EIO);
}

ssize_t st_file_pwrite(int file, const void *buf, size_t size, int64_t offset, st_utime_t timeout)
{
    return st_file_pwritev(file, &(struct iovec){(void *)buf, size}, 1, offset, timeout);
}

/*
 * ---- Probing the page cache ----
 *
 * The probe is a read: mincore(2) and cachestat(2) need write permission on the file, and the
 * latter counts pages whose I/O is in progress. So that a popular file is not read for each client,
 * a result is valid for up to PROBE_LIFETIME_US. Recently read pages are evicted last.
 */

constexpr int PROBE_BLOCK_SIZE = 1 << 16;
constexpr st_utime_t PROBE_LIFETIME_US = 100'000;
constexpr size_t PROBE_TABLE_COUNT = 4096; /* covers 256 MiB */

/* Not inlined, so that `page` is off the stack while the thread waits. */
[[gnu::noinline]] static bool is_block_cached(int file, int64_t offset, int64_t size)
{
    char page[4096];
    struct iovec pages[PROBE_BLOCK_SIZE / sizeof page];

    for (size_t i = 0; i < PROBE_BLOCK_SIZE / sizeof page; i++)
        pages[i] = (struct iovec){page, sizeof page};
    return read_cached(file, pages, PROBE_BLOCK_SIZE / sizeof page, offset) >= size;
}

static uint64_t mix_hash(uint64_t hash, uint64_t word)
{
    hash = (hash ^ word) * 0x9e3779b97f4a7c15; /* 2^64 over the golden ratio */
    return hash ^ hash >> 32;
}

size_t st__file_get_cached_size(int file, const struct stat *status, int64_t offset, size_t size,
                                size_t probe_size)
{
    static _Atomic uint64_t probe_table[PROBE_TABLE_COUNT]; /* hashes of file, block and epoch */
    const uint64_t file_hash =
        mix_hash(mix_hash(mix_hash(0, status->st_dev), status->st_ino), status->st_size);
    const uint64_t epoch = st__get_monotonic_time() / PROBE_LIFETIME_US;
    const int64_t end = offset + (int64_t)size;

    if (fcntl(file, F_GETFL) & O_DIRECT)
        return 0;
    for (int64_t block = offset - offset % PROBE_BLOCK_SIZE; block < end;
         block += PROBE_BLOCK_SIZE) {
        const int64_t rest = status->st_size - block;
        const uint64_t block_hash = mix_hash(file_hash, block), tag = mix_hash(block_hash, epoch);
        _Atomic uint64_t *const entry = &probe_table[block_hash % PROBE_TABLE_COUNT];

        if (atomic_load_explicit(entry, memory_order_relaxed) == tag)
            continue;
        if (block - offset >= (int64_t)probe_size ||
            !is_block_cached(file, block, rest < PROBE_BLOCK_SIZE ? rest : PROBE_BLOCK_SIZE))
            return block > offset ? (size_t)(block - offset) : 0;
        atomic_store_explicit(entry, tag, memory_order_relaxed);
    }
    return size;
}

/* ---- Syncing ---- */

struct sync_request {
    int (*call)(int file);
    int file;
    int result;
};

static void run_sync(void *arg)
{
    struct sync_request *const request = arg;

    request->result = request->call(request->file);
}

static int offload_sync(int (*call)(int), int file, st_utime_t timeout)
{
    struct sync_request request = {call, file, -1};

    return st_offload(OFFLOAD_QUEUE, run_sync, &request, nullptr, timeout) < 0 ? -1
                                                                               : request.result;
}

int st_file_fsync(int file, st_utime_t timeout)
{
    return offload_sync(fsync, file, timeout);
}

int st_file_fdatasync(int file, st_utime_t timeout)
{
    return offload_sync(fdatasync, file, timeout);
}
