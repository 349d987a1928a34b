/*
 * Hooks for the calls that close a descriptor. They wake its waiters with EBADF: the kernel removes
 * it from the epoll set without an event, so they would hang, or wake after the number is reused.
 */
#include "accept.h"
#include "fd_wait.h"
#include "stream.h"
#include "stream_lock.h"

ST__DEFINE_LINK_ANCHOR(close);

static void wake_fd_waiters(int fd)
{
    struct st__vp *const vp = st__hooked_vp;

    st__forget_unhooked_acceptors(fd);
    if (!vp || (*st__get_layer_flags(st__get_current_thread()) & ST__IN_SIGNAL_HANDLER))
        return;

    struct st__slot *const slot = st__slot_find(st__get_poller(), fd);

    /* Clearing a one-shot registration saves the next file with this number two system calls. */
    if (slot && (st__list_is_empty(&slot->watches) ? slot->registration == ST__ONE_SHOT
                                                   : getpid() == st__cached_pid)) {
        ST__PRESERVE_ERRNO
            st__slot_clear(st__get_poller(), slot, POLLNVAL | ST__CLOSED_BY_HOOK);
    }
}

int close(int fd)
{
    st__send_queued_datagrams(fd);
    wake_fd_waiters(fd);
    return NEXT(close)(fd);
}

static int close_stream(int (*next)(FILE *stream), FILE *stream)
{
    st__wait_before_closing(stream);
    if (st__hooked_vp)
        ST__PRESERVE_ERRNO
            wake_fd_waiters(fileno(stream));
    return st__close_stream(next, stream);
}

int fclose(FILE *stream)
{
    return close_stream(NEXT(fclose), stream);
}

int pclose(FILE *stream)
{
    return close_stream(NEXT(pclose), stream);
}

int dup2(int old_fd, int new_fd)
{
    st__send_queued_datagrams(new_fd);

    const int result = NEXT(dup2)(old_fd, new_fd);

    if (result >= 0 && old_fd != new_fd)
        wake_fd_waiters(new_fd);
    return result;
}

int dup3(int old_fd, int new_fd, int flags)
{
    st__send_queued_datagrams(new_fd);

    const int result = NEXT(dup3)(old_fd, new_fd, flags);

    if (result >= 0)
        wake_fd_waiters(new_fd);
    return result;
}
