/*
 * Parking and waking: the only way to block, so that timeouts, interrupts and cancellation are
 * implemented once. The first wake-up, timeout, interrupt or cancellation makes a parked thread
 * runnable, and later ones find it no longer parked. So a waker hands a value over only if it came
 * first, and a waiter has received one exactly if its wait returns 0. Waits that receive no value
 * set ST__INTERRUPT_AFTER_WAKEUP.
 *
 * A thread that only needs FIFO order waits on a st__queue. One that passes data to its waker, or
 * waits for several objects, adds a record on its own stack to a list of each, and parks:
 *
 *     struct { struct st__waiter waiter; void *message; } receiver;
 *
 *     st__add_waiter(&channel->receivers, &receiver.waiter);
 *     return st__park(&receiving, timeout);
 *
 * Everything here is for the threads of the calling VP, which must exist.
 */
#ifndef ST_PARK_H
#define ST_PARK_H

#include "vp.h"

enum {
    ST__INTERRUPT = 1,
    ST__CANCEL = 2,
    ST__BROKEN_PIPE = 4,
    /* In abort_mask only: an interrupt also fails the wait of a woken thread that has not run. */
    ST__INTERRUPT_AFTER_WAKEUP = 8,
    /* In abort_mask only: the wait type is embedded in a condition, which handles failed waits. */
    ST__CONDITION_WAIT = 16,
    /* What ends the waits of State Threads' own calls, except that for a mutex. */
    ST__ALL_ABORTS = ST__INTERRUPT | ST__INTERRUPT_AFTER_WAKEUP | ST__CANCEL,
};

/* The holder of a lock. A field is 0 if it is unknown, or if the lock is free. */
struct st__owner {
    uint64_t thread_id;
    pid_t os_thread_id;
};

/* Describes one kind of wait. */
struct st__wait_type {
    const char *name;
    uint8_t abort_mask;     /* the aborts that end it; the others stay pending */
    bool use_precise_clock; /* its timeout is expected to expire, as a sleep's is */
    /* For thread dumps: the holder of `object`, a st__queue or a waiter's list. May be nullptr. */
    struct st__owner (*get_owner)(const void *object);
};

/* The parts of st__wait() that are not inline. */
int st__suspend(struct st__vp *vp, st_thread_t self, const struct st__wait_type *wait_type);
int st__suspend_for(struct st__vp *vp, st_thread_t self, const struct st__wait_type *wait_type,
                    st_utime_t timeout);

/* Prefetches the top of the stack of `thread`, which is rarely in the cache if there are many. */
static inline void st__prefetch_stack(const struct _st_thread *thread)
{
    __builtin_prefetch(thread->context);
    __builtin_prefetch((const char *)thread->context + ST__CACHE_LINE);
}

/* Moves the parked `thread` to the run queue, in `state`. */
static inline void st__unpark(st_thread_t thread, enum st__thread_state state)
{
    struct st__vp *const vp = st__vp;

    st__prefetch_stack(thread); /* the scheduler prefetches only in a long run queue */
    st__list_remove(&thread->link);
    thread->state = (uint8_t)state;
    st__run_queue_push(&vp->run_queue, thread);
}

/* Makes the wait of `thread` return 0. Returns false if it is not parked. Never switches. */
static inline bool st__wake(st_thread_t thread)
{
    if (thread->state != ST__PARKED)
        return false;
    st__unpark(thread, ST__RUNNABLE);
    return true;
}

/* Makes the wait of the parked `thread` fail with EPIPE, ahead of any abort. Never switches. */
static inline void st__wake_with_epipe(st_thread_t thread)
{
    thread->pending_aborts |= ST__BROKEN_PIPE;
    st__unpark(thread, ST__FAILED);
}

/* ---- Queues of threads ---- */

/* Holds only parked threads, so it may be freed whenever it is empty. */
struct st__queue {
    struct st__link threads;
};

/*
 * Parks the caller at the tail of `queue`, which may be nullptr. Returns 0 if it was woken, or else
 * -1 with ECANCELED, EINTR or ETIME, in that order of precedence.
 */
static inline int st__wait(struct st__queue *queue, const struct st__wait_type *wait_type,
                           st_utime_t timeout)
{
    struct st__vp *const vp = st__vp;
    st_thread_t self = vp->current;

    st__md_save_fp(&self->fp);
    if (queue)
        st__list_append(&queue->threads, &self->link);
    else
        st__list_init(&self->link);
    return timeout == ST_UTIME_NO_TIMEOUT ? st__suspend(vp, self, wait_type)
                                          : st__suspend_for(vp, self, wait_type, timeout);
}

static inline void st__queue_init(struct st__queue *queue)
{
    st__list_init(&queue->threads);
}

static inline bool st__queue_is_empty(const struct st__queue *queue)
{
    return st__list_is_empty(&queue->threads);
}

/* The queue must not be empty. */
static inline st_thread_t st__queue_get_first(const struct st__queue *queue)
{
    return ST__CONTAINER_OF(queue->threads.next, struct _st_thread, link);
}

/* Wakes the first thread of `queue` and returns it, or nullptr if there is none. */
static inline st_thread_t st__queue_wake(struct st__queue *queue)
{
    if (st__queue_is_empty(queue))
        return nullptr;

    st_thread_t first = st__queue_get_first(queue);

    st__unpark(first, ST__RUNNABLE);
    return first;
}

/* ---- Lists of waiter records ---- */

/* A record stays in its list until a waker removes it or its thread runs again. */
struct st__waiter {
    struct st__link link;
    st_thread_t thread;
    struct st__waiter *sibling; /* the thread's next record */
    const void *list;           /* the object that a thread dump names */
};

/* Makes thread dumps show `object` for the caller's next wait. Leaves waiter->link unchanged. */
static inline void st__record_wait_object(const void *object, struct st__waiter *waiter)
{
    st_thread_t self = st__vp->current;

    waiter->thread = self;
    waiter->sibling = self->waiters;
    waiter->list = object;
    self->waiters = waiter;
}

/*
 * Appends `waiter` to `list`. The caller's next switch must be st__park(), or follow
 * st__remove_waiters().
 */
static inline void st__add_waiter(struct st__link *list, struct st__waiter *waiter)
{
    st__record_wait_object(list, waiter);
    st__list_append(list, &waiter->link);
}

static inline void st__remove_waiters(st_thread_t thread)
{
    for (struct st__waiter *waiter = thread->waiters; waiter; waiter = waiter->sibling)
        st__list_remove(&waiter->link);
    thread->waiters = nullptr;
}

/* st__wait() on no queue, which then removes the caller's waiter records from their lists. */
static inline int st__park(const struct st__wait_type *wait_type, st_utime_t timeout)
{
    const int result = st__wait(nullptr, wait_type, timeout);

    st__remove_waiters(st__vp->current);
    return result;
}

/* ---- Interrupts, cancellation and time slices ---- */

/* Interrupts `thread` (ST__INTERRUPT), or cancels it permanently (ST__CANCEL). Never switches. */
void st__abort_wait(st_thread_t thread, uint8_t aborts);

/* Fails with EINTR if an interrupt is pending, and consumes it. */
static inline int st__consume_interrupt(st_thread_t thread)
{
    if (!ST__UNLIKELY(thread->pending_aborts & ST__INTERRUPT))
        return 0;
    thread->pending_aborts &= (uint8_t)~ST__INTERRUPT;
    return st__fail(EINTR);
}

/* st_thread_join(), with a timeout. */
int st__join(st_thread_t thread, void **result, st_utime_t timeout);

/* A thread whose calls never block could hold the VP. This many calls make up a time slice. */
enum { ST__TIME_SLICE_CALL_COUNT = 64 };

/*
 * Counts one such call, before it is made. Returns true if the time slice is exhausted: the caller
 * should call st__yield_and_poll(), and then check that the object it works on still exists.
 */
static inline bool st__charge_time_slice(void)
{
    struct st__vp *const vp = st__vp;

    if (vp->time_slice_position != vp->run_queue.head) {
        vp->time_slice_position = vp->run_queue.head;
        vp->time_slice_call_count = 0;
    }
    return ++vp->time_slice_call_count > ST__TIME_SLICE_CALL_COUNT;
}

/* Yields, and polls for I/O and timers if that is due. Returns 0, or -1 with ECANCELED. */
int st__yield_and_poll(void);

/* st__yield_and_poll(), which also fails with EINTR if an interrupt arrives before it returns. */
int st__yield_interruptibly(void);

#endif
