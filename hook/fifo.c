/*
 * Hooks for open() and fopen(), which block on a FIFO until its other end is opened. The FIFO is
 * opened with O_NONBLOCK instead. No poll event reports a new peer, so the wait polls.
 */
#include "fd_wait.h"
#include "retry.h"
#include "scratch.h"

#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>

ST__DEFINE_LINK_ANCHOR(fifo);

/* A daemon may wait for days, so this is longer than ST__RETRY_INTERVAL_US. */
constexpr st_utime_t PEER_POLL_INTERVAL_US = 10'000;

/* Waits for `fd`, if it is not -1, to be readable. Returns 0 after the interval too. */
static int wait_poll_interval(int fd)
{
    static const struct st__wait_type fifo_wait = {.name = "FIFO open", .abort_mask = ST__CANCEL};

    if (st__wait_raw(&(struct pollfd){fd, POLLIN, 0}, 1, &fifo_wait, PEER_POLL_INTERVAL_US) < 0 &&
        errno != ETIME)
        return st__fail_after_wait();
    return 0;
}

/* On an empty FIFO, tee() returns 0 only if there is no writer. It consumes no data. */
static bool has_had_writer(int fd)
{
    int probe[2];

    if (st__poll_fd(fd, POLLIN))
        return true;
    if (pipe2(probe, O_CLOEXEC) < 0)
        return false;

    const bool has_writer = NEXT(tee)(fd, probe[1], 1, SPLICE_F_NONBLOCK) != 0;

    close(probe[0]);
    close(probe[1]);
    return has_writer;
}

/* Returns `fd`, or -1 after closing it. */
static int wait_for_writer(int fd)
{
    struct st__scratch_fd reader;

    if (st__scratch_fd_open(&reader, fd) < 0)
        return -1;
    while (!has_had_writer(fd)) {
        if (wait_poll_interval(fd) < 0) {
            st__scratch_fd_close(&reader);
            return -1;
        }
    }
    st__remove_thread_cleanup(&reader.cleanup);
    return fd;
}

static int open_fifo(int directory_fd, const char *path, int flags, mode_t mode)
{
    const int saved_errno = errno;
    int fd;

    while ((fd = NEXT(openat)(directory_fd, path, flags | O_NONBLOCK, mode)) < 0 && errno == ENXIO)
        if (wait_poll_interval(-1) < 0)
            return -1;
    if ((flags & O_ACCMODE) == O_RDONLY)
        fd = wait_for_writer(fd);
    if (fd >= 0)
        fcntl(fd, F_SETFL, flags);
    return (int)st__finish_call(fd, saved_errno);
}

static bool is_blocking_fifo_open(int directory_fd, const char *path, int flags)
{
    struct stat status;
    bool is_fifo = false;

    if (!st__is_hooked() || (flags & (O_NONBLOCK | O_RDWR | O_PATH | O_DIRECTORY | O_EXCL)))
        return false;
    ST__PRESERVE_ERRNO
        is_fifo = fstatat(directory_fd, path, &status, 0) == 0 && S_ISFIFO(status.st_mode);
    return is_fifo;
}

/* ---- open() ---- */

static bool needs_mode(int flags)
{
    return (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;
}

int open(const char *path, int flags, ...)
{
    va_list arguments;

    va_start(arguments, flags);

    const mode_t mode = needs_mode(flags) ? va_arg(arguments, mode_t) : 0;

    va_end(arguments);
    return is_blocking_fifo_open(AT_FDCWD, path, flags) ? open_fifo(AT_FDCWD, path, flags, mode)
                                                        : NEXT(open)(path, flags, mode);
}

int openat(int directory_fd, const char *path, int flags, ...)
{
    va_list arguments;

    va_start(arguments, flags);

    const mode_t mode = needs_mode(flags) ? va_arg(arguments, mode_t) : 0;

    va_end(arguments);
    return is_blocking_fifo_open(directory_fd, path, flags)
               ? open_fifo(directory_fd, path, flags, mode)
               : NEXT(openat)(directory_fd, path, flags, mode);
}

/* libc's definition aborts if `flags` needs a mode. */
int __openat_2(int directory_fd, const char *path, int flags)
{
    return (needs_mode(flags) ? NEXT(__openat_2)(directory_fd, path, flags)
                              : openat(directory_fd, path, flags));
}

int __open_2(const char *path, int flags)
{
    return needs_mode(flags) ? NEXT(__openat_2)(AT_FDCWD, path, flags) : open(path, flags);
}

int creat(const char *path, mode_t mode)
{
    return open(path, O_WRONLY | O_CREAT | O_TRUNC, mode);
}

[[gnu::alias("open"), gnu::nonnull(1)]] int open64(const char *path, int flags, ...);
[[gnu::alias("openat"), gnu::nonnull(2)]] int openat64(int, const char *path, int flags, ...);
[[gnu::alias("__open_2")]] int __open64_2(const char *path, int flags);
[[gnu::alias("__openat_2")]] int __openat64_2(int directory_fd, const char *path, int flags);
[[gnu::alias("creat"), gnu::nonnull(1)]] int creat64(const char *path, mode_t mode);

/* ---- fopen() ---- */

/* Returns the flags of open() that matter to a FIFO, or O_RDWR if `mode` is left to libc. */
static int parse_stream_mode(const char *mode)
{
    const int flags = strchr(mode, 'e') ? O_CLOEXEC : 0;

    if (strpbrk(mode, "+x,"))
        return O_RDWR;
    switch (mode[0]) {
    case 'r':
        return flags | O_RDONLY;
    case 'w':
        return flags | O_WRONLY;
    case 'a':
        return flags | O_WRONLY | O_APPEND;
    default:
        return O_RDWR;
    }
}

FILE *fopen(const char *path, const char *mode)
{
    const int flags = parse_stream_mode(mode);

    if (!is_blocking_fifo_open(AT_FDCWD, path, flags))
        return NEXT(fopen)(path, mode);

    const int fd = open_fifo(AT_FDCWD, path, flags, 0);
    FILE *const stream = fd < 0 ? nullptr : fdopen(fd, mode);

    if (fd >= 0 && !stream)
        ST__PRESERVE_ERRNO
            close(fd);
    return stream;
}

FILE *fopen64(const char *path, const char *mode)
{
    return fopen(path, mode);
}
