/* Observing a peer's progress in the kernel's output queue. */
#include "write_progress.h"

#include <sys/ioctl.h>

/* Progress is noticed, and so a timeout can be late, by this fraction of the timeout. */
constexpr st_utime_t CHECKS_PER_TIMEOUT = 16;

/* More frequent checks would measure only the scheduling of the peer. */
constexpr st_utime_t MIN_INTERVAL_US = 10'000;

/* The first check only takes a baseline, and progress before it is not seen. */
constexpr st_utime_t MAX_FIRST_INTERVAL_US = 200'000;

st_utime_t st__get_progress_interval(const struct st__progress *progress)
{
    if (progress->timeout == ST_UTIME_NO_TIMEOUT || progress->timeout <= MIN_INTERVAL_US)
        return progress->timeout;

    st_utime_t interval = progress->timeout / CHECKS_PER_TIMEOUT;

    if (interval < MIN_INTERVAL_US)
        interval = MIN_INTERVAL_US;
    if (progress->queued_size < 0)
        return st__min(interval, MAX_FIRST_INTERVAL_US);
    return st__min(interval, st__get_remaining_time(progress->deadline));
}

/* TIOCOUTQ is SIOCOUTQ, for sockets and terminals. Either end of a pipe answers FIONREAD. */
int st__get_queued_size(const struct _st_netfd *fd)
{
    int size;

    if (ioctl(fd->osfd, TIOCOUTQ, &size) == 0)
        return size;
    return fd->kind == ST__FILE && ioctl(fd->osfd, FIONREAD, &size) == 0 ? size : 0;
}

int st__check_progress(struct st__progress *progress, const struct _st_netfd *fd)
{
    if (progress->timeout <= MIN_INTERVAL_US)
        return st__fail(ETIME);

    const int queued_size = st__get_queued_size(fd);

    if (queued_size < progress->queued_size)
        progress->deadline = st__get_deadline(progress->timeout);
    progress->queued_size = queued_size;
    return st__get_remaining_time(progress->deadline) == 0 ? st__fail(ETIME) : 0;
}

int st__wait_writable(st_netfd_t fd, st_utime_t timeout)
{
    const uint32_t generation = fd->generation;
    struct st__progress progress = st__start_progress(timeout);

    while (st__netfd_wait(fd, POLLOUT, st__get_progress_interval(&progress)) < 0) {
        if (errno != ETIME)
            return -1;
        if (fd->generation != generation)
            return st__fail(EBADF);
        if (st__check_progress(&progress, fd) < 0)
            return -1;
    }
    return 0;
}
