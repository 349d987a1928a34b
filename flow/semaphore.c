/* Counting semaphores. A post hands its permit to the first waiter, so the order is FIFO. */
#include "st_flow.h"
#include "vp_local.h"

#include <limits.h>

struct st_sem {
    struct st__local local;
    int permit_count;
    struct st__queue waiters;
};

st_sem_t st_sem_new(int count)
{
    st_sem_t sem = count < 0 ? st__fail_null(EINVAL) : st__local_new(sizeof *sem, 0);

    if (sem) {
        sem->permit_count = count;
        st__queue_init(&sem->waiters);
    }
    return sem;
}

int st_sem_destroy(st_sem_t sem)
{
    if (st__local_check_destroy(sem) < 0)
        return -1;
    if (!st__queue_is_empty(&sem->waiters))
        return st__fail(EBUSY);
    st__local_free(&sem->local);
    return 0;
}

int st_sem_wait(st_sem_t sem, st_utime_t timeout)
{
    static const struct st__wait_type waiting = {.name = "semaphore",
                                                 .abort_mask = ST__INTERRUPT | ST__CANCEL};

    if (st__local_check(sem) < 0)
        return -1;
    if (sem->permit_count == 0)
        return st__wait_with_data(nullptr, &sem->waiters, &waiting, timeout);
    sem->permit_count--;
    return 0;
}

int st_sem_post(st_sem_t sem)
{
    if (st__local_check(sem) < 0)
        return -1;
    if (sem->permit_count == INT_MAX)
        return st__fail(EOVERFLOW);
    if (!st__queue_wake(&sem->waiters))
        sem->permit_count++;
    return 0;
}
