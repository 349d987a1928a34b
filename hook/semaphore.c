/* Hooks for POSIX semaphores. The count stays libc's; a green thread waits on the address. */
#include "address_wait.h"

ST__DEFINE_LINK_ANCHOR(semaphore);

/* The start of a sem_t on 64-bit targets. Process-shared semaphores make it part of the ABI. */
struct [[gnu::may_alias]] semaphore {
    uint64_t value_and_waiter_count;
    int is_shared;
};

static bool is_zero(void *semaphore)
{
    int value;

    return sem_getvalue(semaphore, &value) == 0 && value <= 0;
}

static int wait_on_semaphore(sem_t *semaphore, struct st__deadline deadline)
{
    static const struct st__wait_type semaphore_wait_type = {.name = "POSIX semaphore"};
    const int saved_errno = errno;

    if (!st__is_valid_deadline(deadline))
        return st__fail(EINVAL);
    for (st_utime_t elapsed = 0; sem_trywait(semaphore) < 0;) {
        st_utime_t timeout = st__get_wait_timeout(deadline);

        if (timeout == 0)
            return st__fail(ETIMEDOUT);
        /* A post by another process, or through another mapping, wakes no green thread here. */
        if (((const struct semaphore *)semaphore)->is_shared)
            timeout = st__min(timeout, st__get_next_poll_interval(&elapsed));
        st__wait_on_address(semaphore, is_zero, semaphore, &semaphore_wait_type, timeout);
    }
    return (int)st__finish_call(0, saved_errno);
}

int sem_wait(sem_t *semaphore)
{
    return st__is_hooked() ? wait_on_semaphore(semaphore, ST__NO_DEADLINE)
                           : NEXT(sem_wait)(semaphore);
}

int sem_timedwait(sem_t *semaphore, const struct timespec *time)
{
    return st__is_hooked()
               ? wait_on_semaphore(semaphore, (struct st__deadline){CLOCK_REALTIME, time})
               : NEXT(sem_timedwait)(semaphore, time);
}

int sem_clockwait(sem_t *semaphore, clockid_t clock, const struct timespec *time)
{
    return st__is_hooked() ? wait_on_semaphore(semaphore, (struct st__deadline){clock, time})
                           : NEXT(sem_clockwait)(semaphore, clock, time);
}

int sem_post(sem_t *semaphore)
{
    const int result = NEXT(sem_post)(semaphore);

    st__wake_address(semaphore, 1);
    return result;
}
