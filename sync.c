/* Condition variables and mutexes. Each is a FIFO queue of waiting threads of one VP. */
#include "core/park.h"

#include <stdlib.h>

struct _st_cond {
    struct st__queue waiters;
    struct st__wait_type
        wait_type;          /* of its waiters, so that a waiter leads back to the condition */
    uint64_t last_position; /* in the run queue, of the waiter that left `waiters` last */
};

struct _st_mutex {
    struct st__queue waiters;
    uint64_t owner;      /* an id, since a handle can be reused; 0 if unlocked */
    uint64_t vp_id;      /* the id of the primordial thread of the last owner's VP */
    size_t waiter_count; /* those on `waiters`, and those that have left it but have yet to run */
};

/* ---- Condition variables ---- */

st_cond_t st_cond_new(void)
{
    st_cond_t cond = malloc(sizeof *cond);

    if (cond) {
        *cond = (struct _st_cond){
            .wait_type = {.name = "condition", .abort_mask = ST__ALL_ABORTS | ST__CONDITION_WAIT}};
        st__queue_init(&cond->waiters);
    }
    return cond;
}

/* Returns true if a thread has left the queue of `cond` but has not returned from its wait. */
static bool has_runnable_waiter(const struct _st_cond *cond)
{
    if (!st__vp)
        return false;

    const struct st__run_queue *const queue = &st__vp->run_queue;
    const uint64_t index = cond->last_position - queue->head;

    if (index >= st__run_queue_get_length(queue))
        return false;

    const struct _st_thread *const thread = st__run_queue_peek(queue, index);

    return thread->state != ST__NEW && thread->wait_type == &cond->wait_type;
}

int st_cond_destroy(st_cond_t cond)
{
    if (!cond)
        return st__fail(EINVAL);
    if (!st__queue_is_empty(&cond->waiters) || has_runnable_waiter(cond))
        return st__fail(EBUSY);
    free(cond);
    return 0;
}

static inline bool has_waiter_on_other_vp(const struct _st_cond *cond)
{
    return !st__queue_is_empty(&cond->waiters) && st__queue_get_first(&cond->waiters)->vp != st__vp;
}

static inline int wait_for_signal(st_cond_t cond, st_utime_t timeout)
{
    if (ST__UNLIKELY(!cond || !st__vp || has_waiter_on_other_vp(cond)))
        return st__fail(cond ? EPERM : EINVAL);
    return st__wait(&cond->waiters, &cond->wait_type, timeout);
}

int st_cond_timedwait(st_cond_t cond, st_utime_t timeout)
{
    return wait_for_signal(cond, timeout);
}

int st_cond_wait(st_cond_t cond)
{
    return wait_for_signal(cond, ST_UTIME_NO_TIMEOUT);
}

/* Wakes the first waiter of `cond`, which must have one. */
static inline void wake_first_waiter(st_cond_t cond, bool is_signal)
{
    st_thread_t last = ST__CONTAINER_OF(cond->waiters.threads.prev, struct _st_thread, link);

    cond->last_position = st__vp->run_queue.tail;

    st_thread_t first = st__queue_wake(&cond->waiters);

    first->last_signal_candidate = is_signal && last != first ? last : nullptr;
}

int st_cond_signal(st_cond_t cond)
{
    if (ST__UNLIKELY(!cond || has_waiter_on_other_vp(cond)))
        return st__fail(cond ? EPERM : EINVAL);
    if (!st__queue_is_empty(&cond->waiters))
        wake_first_waiter(cond, true);
    return 0;
}

int st_cond_broadcast(st_cond_t cond)
{
    if (ST__UNLIKELY(!cond || has_waiter_on_other_vp(cond)))
        return st__fail(cond ? EPERM : EINVAL);
    while (!st__queue_is_empty(&cond->waiters))
        wake_first_waiter(cond, false);
    return 0;
}

void st__abort_condition_wait(st_thread_t thread)
{
    st_cond_t cond = ST__CONTAINER_OF(thread->wait_type, struct _st_cond, wait_type);

    if (thread->state == ST__PARKED) {
        cond->last_position = thread->vp->run_queue.tail;
        return;
    }

    /*
     * `thread` will not report its signal, so the next waiter gets it, unless that began to wait
     * after the signal. The candidate cannot have run, since the run queue is FIFO.
     */
    const struct _st_thread *const candidate = thread->last_signal_candidate;

    if (candidate && candidate->state != ST__RUNNABLE)
        st_cond_signal(cond);
}

/* ---- Mutexes ---- */

/* tools/st-gdb.py looks this variable up by name. */
static const struct st__wait_type st__mutex_wait_type = {.name = "mutex",
                                                         .abort_mask = ST__INTERRUPT | ST__CANCEL};

st_mutex_t st_mutex_new(void)
{
    st_mutex_t mutex = calloc(1, sizeof *mutex);

    if (mutex)
        st__queue_init(&mutex->waiters);
    return mutex;
}

static bool was_last_locked_on_this_vp(const struct _st_mutex *mutex)
{
    return st__vp && mutex->vp_id == st__vp->primordial.id;
}

/* An owner on another VP is assumed to have been destroyed with that VP. */
int st_mutex_destroy(st_mutex_t mutex)
{
    if (!mutex)
        return st__fail(EINVAL);
    if ((was_last_locked_on_this_vp(mutex) && (mutex->owner || mutex->waiter_count > 0)) ||
        !st__queue_is_empty(&mutex->waiters))
        return st__fail(EBUSY);
    free(mutex);
    return 0;
}

static inline st_thread_t check_mutex_caller(const struct _st_mutex *mutex)
{
    if (ST__UNLIKELY(!mutex || !st__vp))
        return st__fail_null(mutex ? EPERM : EINVAL);
    return st__vp->current;
}

static inline int acquire_mutex(st_mutex_t mutex, const struct _st_thread *self)
{
    mutex->owner = self->id;
    mutex->vp_id = self->vp->primordial.id;
    return 0;
}

int st_mutex_lock(st_mutex_t mutex)
{
    st_thread_t self = check_mutex_caller(mutex);

    if (!self || st__consume_interrupt(self) < 0)
        return -1;
    if (!mutex->owner)
        return acquire_mutex(mutex, self);
    if (mutex->owner == self->id)
        return st__fail(EDEADLK);
    if (!was_last_locked_on_this_vp(mutex))
        return st__fail(EPERM);
    mutex->waiter_count++;

    const int result = st__wait(&mutex->waiters, &st__mutex_wait_type, ST_UTIME_NO_TIMEOUT);

    mutex->waiter_count--;
    return result;
}

int st_mutex_trylock(st_mutex_t mutex)
{
    const struct _st_thread *const self = check_mutex_caller(mutex);

    if (!self)
        return -1;
    return mutex->owner ? st__fail(EBUSY) : acquire_mutex(mutex, self);
}

int st_mutex_unlock(st_mutex_t mutex)
{
    const struct _st_thread *const self = check_mutex_caller(mutex);

    if (!self)
        return -1;
    if (mutex->owner != self->id)
        return st__fail(EPERM);

    const struct _st_thread *const next_owner = st__queue_wake(&mutex->waiters);

    mutex->owner = next_owner ? next_owner->id : 0;
    return 0;
}

uint64_t st__mutex_get_owner(const struct st__wait_type *wait_type, const void *queue)
{
    return wait_type == &st__mutex_wait_type
               ? ST__CONTAINER_OF(queue, struct _st_mutex, waiters)->owner
               : 0;
}
