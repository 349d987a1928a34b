/* Hooks for the calls that wait for a signal: the sigwait() family, sigsuspend() and pause(). */
#include "signal_wait.h"

#include "retry.h"
#include "scratch.h"
#include "timespec.h"

#include <sys/eventfd.h>
#include <sys/signalfd.h>

ST__DEFINE_LINK_ANCHOR(signal_wait);

static const struct st__wait_type signal_wait = {.name = "signal", .abort_mask = ST__CANCEL};

/* ---- The sigwait() family ---- */

/* Returns 0 when one of `signals` may be pending, or `timeout` has expired. Errors: ECANCELED. */
static int wait_until_pending(const sigset_t *signals, st_utime_t timeout)
{
    struct st__scratch_fd signal_fd;

    if (st__scratch_fd_open(&signal_fd, signalfd(-1, signals, SFD_CLOEXEC)) == 0) {
        const int ready_count =
            st__wait_raw(&(struct pollfd){signal_fd.fd, POLLIN, 0}, 1, &signal_wait, timeout);

        st__scratch_fd_close(&signal_fd);
        if (ready_count > 0 || errno == ETIME)
            return 0;
    }
    return st__wait_retry_interval(&signal_wait, timeout);
}

int sigtimedwait(const sigset_t *signals, siginfo_t *info, const struct timespec *timeout)
{
    if (!st__is_hooked() || (timeout && !st__is_valid_timespec(timeout)))
        return NEXT(sigtimedwait)(signals, info, timeout);

    const int saved_errno = errno;
    const st_utime_t deadline =
        st__get_deadline(timeout ? st__timespec_to_us(*timeout) : ST_UTIME_NO_TIMEOUT);
    int number;

    while ((number = NEXT(sigtimedwait)(signals, info, &(struct timespec){})) < 0 &&
           errno == EAGAIN) {
        const st_utime_t remaining = st__get_remaining_time(deadline);

        if (remaining == 0 || wait_until_pending(signals, remaining) < 0)
            break;
    }
    return (int)st__finish_call(number, saved_errno);
}

int sigwaitinfo(const sigset_t *signals, siginfo_t *info)
{
    return sigtimedwait(signals, info, nullptr);
}

/* Callers rarely check the result and then read *number, so a failure sets it to 0. */
int sigwait(const sigset_t *signals, int *number)
{
    if (!st__is_hooked())
        return NEXT(sigwait)(signals, number);

    const int result = sigtimedwait(signals, nullptr, nullptr);

    *number = result < 0 ? 0 : result;
    return result < 0 ? errno : 0;
}

/* ---- sigsuspend() and pause() ---- */

struct paused_thread {
    struct st__cleanup cleanup;
    struct st__scratch_fd event;
    struct paused_thread *_Atomic next;
};

/* Each change is one store, so a signal handler on this OS thread can traverse the list. */
static thread_local struct paused_thread *_Atomic paused_threads;

void st__wake_paused_threads(void)
{
    for (const struct paused_thread *paused = paused_threads; paused; paused = paused->next)
        ST__PRESERVE_ERRNO
            eventfd_write(paused->event.fd, 1);
}

static void unlink_paused_thread(struct st__cleanup *cleanup)
{
    struct paused_thread *const paused = ST__CONTAINER_OF(cleanup, struct paused_thread, cleanup);
    struct paused_thread *_Atomic *link = &paused_threads;

    while (*link != paused)
        link = &(*link)->next;
    *link = paused->next;
}

/* Parks until a handler has run on this OS thread. The hooked ppoll() applies `mask`, if given. */
static int wait_for_handler(const sigset_t *mask)
{
    struct paused_thread paused = {.next = paused_threads};

    if (st__scratch_fd_open(&paused.event, eventfd(0, EFD_CLOEXEC)) < 0)
        return mask ? NEXT(sigsuspend)(mask) : NEXT(pause)();
    paused_threads = &paused;
    st__push_thread_cleanup(&paused.cleanup, unlink_paused_thread);

    const int ready_count = ppoll(&(struct pollfd){paused.event.fd, POLLIN, 0}, 1, nullptr, mask);

    st__remove_thread_cleanup(&paused.cleanup);
    unlink_paused_thread(&paused.cleanup);
    st__scratch_fd_close(&paused.event);
    return ready_count < 0 ? -1 : st__fail(EINTR);
}

int sigsuspend(const sigset_t *mask)
{
    return st__is_hooked() ? wait_for_handler(mask) : NEXT(sigsuspend)(mask);
}

int pause(void)
{
    return st__is_hooked() ? wait_for_handler(nullptr) : NEXT(pause)();
}
