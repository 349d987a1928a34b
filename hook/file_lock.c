/*
 * Hooks for flock(), lockf() and fcntl()'s record locks. A contended call runs on a helper thread,
 * which keeps the kernel's wake-ups and deadlock detection. The lock's owner is the open file or
 * the process, so the OS thread that takes it does not matter.
 */
#include "helper_thread.h"
#include "retry.h"

#include <stdarg.h>

ST__DEFINE_LINK_ANCHOR(file_lock);

static const struct st__wait_type lock_wait = {.name = "file lock", .abort_mask = ST__CANCEL};

struct lock_request {
    int fd;
    int command; /* of flock() if `range` is nullptr, otherwise F_SETLKW or F_OFD_SETLKW */
    struct flock *range;
    int error; /* of the blocking call */
};

/* Returns 0 or an error number, which is EAGAIN if the lock is held. */
static int try_lock(const struct lock_request *request)
{
    if (!request->range)
        return NEXT(flock)(request->fd, request->command | LOCK_NB) < 0 ? errno : 0;

    const int command = request->command == F_SETLKW ? F_SETLK : F_OFD_SETLK;

    return NEXT(fcntl)(request->fd, command, request->range) < 0 ? errno : 0;
}

static void lock_blocking(void *arg)
{
    struct lock_request *const request = arg;
    int result;

    if (request->range) {
        result = NEXT(fcntl)(request->fd, request->command, request->range);
    } else {
        /* NOLINTNEXTLINE(cert-pos47-c): flock() is a bare system call, but no cancellation point */
        pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, nullptr);
        result = NEXT(flock)(request->fd, request->command);
        pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, nullptr);
    }
    request->error = result < 0 ? errno : 0;
}

static int lock_parking(struct lock_request *request)
{
    const int saved_errno = errno;
    int error;

    while ((error = try_lock(request)) == EAGAIN) {
        if (st__run_on_helper_thread(lock_blocking, request, &lock_wait) == 0) {
            error = request->error;
            break;
        }
        if (errno == ECANCELED || st__wait_retry_interval(&lock_wait, ST_UTIME_NO_TIMEOUT) < 0) {
            /* The helper thread may have taken the lock just before it was cancelled. */
            error = try_lock(request) == 0 ? 0 : ECANCELED;
            break;
        }
    }
    return error ? st__fail(error) : (int)st__finish_call(0, saved_errno);
}

int flock(int fd, int operation)
{
    if (!st__is_hooked() || (operation != LOCK_SH && operation != LOCK_EX))
        return NEXT(flock)(fd, operation);
    return lock_parking(&(struct lock_request){.fd = fd, .command = operation});
}

/* As libc does, this reads the optional argument as a pointer, which can also carry an int. */
int fcntl(int fd, int command, ...)
{
    va_list arguments;

    va_start(arguments, command);

    void *const argument = va_arg(arguments, void *);

    va_end(arguments);
    if ((command != F_SETLKW && command != F_OFD_SETLKW) || !argument || !st__is_hooked())
        return NEXT(fcntl)(fd, command, argument);
    return lock_parking(&(struct lock_request){.fd = fd, .command = command, .range = argument});
}

[[gnu::alias("fcntl")]] int fcntl64(int fd, int command, ...);

int lockf(int fd, int command, off_t size)
{
    if (command != F_LOCK || !st__is_hooked())
        return NEXT(lockf)(fd, command, size);
    return fcntl(fd, F_SETLKW,
                 &(struct flock){.l_type = F_WRLCK, .l_whence = SEEK_CUR, .l_len = size});
}

int lockf64(int fd, int command, off64_t size)
{
    return lockf(fd, command, size);
}
