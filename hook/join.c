/* Hooks for pthread_join(). Only a futex reports that an OS thread has exited, so they poll. */
#include "join.h"

ST__DEFINE_LINK_ANCHOR(join);

int st__join_os_thread(pthread_t thread, void **result, struct st__deadline deadline)
{
    static const struct st__wait_type join_wait_type = {.name = "pthread join"};
    const pid_t pid = st__cached_pid;

    for (st_utime_t elapsed = 0; pid == st__cached_pid;) {
        /* Unlike pthread_tryjoin_np(), this reports EDEADLK and EINVAL. */
        const int error = NEXT(pthread_timedjoin_np)(thread, result, &(struct timespec){});
        const st_utime_t timeout = st__get_wait_timeout(deadline);

        if (error != ETIMEDOUT || timeout == 0)
            return error;
        ST__PRESERVE_ERRNO
            st__wait(nullptr, &join_wait_type,
                     st__min(timeout, st__get_next_poll_interval(&elapsed)));
    }
    return ESRCH;
}

int st__start_proxy_thread(pthread_t *thread, void *(*start)(void *arg), void *arg)
{
    pthread_attr_t attributes;
    sigset_t all_signals;

    sigfillset(&all_signals);
    pthread_attr_init(&attributes);

    int error = pthread_attr_setsigmask_np(&attributes, &all_signals);

    if (!error)
        ST__PRESERVE_ERRNO
            error = pthread_create(thread, &attributes, start, arg);
    pthread_attr_destroy(&attributes);
    return error;
}

int pthread_join(pthread_t thread, void **result)
{
    return st__may_caller_park(ST__CALLER) ? st__join_os_thread(thread, result, ST__NO_DEADLINE)
                                           : NEXT(pthread_join)(thread, result);
}

int pthread_timedjoin_np(pthread_t thread, void **result, const struct timespec *time)
{
    const struct st__deadline deadline = {CLOCK_REALTIME, time};

    return st__may_caller_park(ST__CALLER) && st__is_valid_deadline(deadline)
               ? st__join_os_thread(thread, result, deadline)
               : NEXT(pthread_timedjoin_np)(thread, result, time);
}

int pthread_clockjoin_np(pthread_t thread, void **result, clockid_t clock,
                         const struct timespec *time)
{
    const struct st__deadline deadline = {clock, time};

    return st__may_caller_park(ST__CALLER) && st__is_valid_deadline(deadline)
               ? st__join_os_thread(thread, result, deadline)
               : NEXT(pthread_clockjoin_np)(thread, result, clock, time);
}
