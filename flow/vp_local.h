/* VP-local objects: ownership checks, their state after st_destroy(), and wait helpers. */
#ifndef ST_VP_LOCAL_H
#define ST_VP_LOCAL_H

#include "core/runtime.h"

/* The first member of each such object. */
struct st__local {
    struct st__link link;    /* in the VP's list; first, so that valgrind sees it as reachable */
    const struct st__vp *vp; /* the owning VP, or a sentinel below */
};

/*
 * Sentinels for `vp`. They differ from each other, from any VP's address and from nullptr, so the
 * one comparison with st__vp rejects them all, on an OS thread without a VP too.
 */
#define ST__ORPHANED ((const struct st__vp *)-1) /* its VP is destroyed; it can only be freed */
#define ST__CLOSED ((const struct st__vp *)-2)   /* in a st__closed_list; any use gives EBADF */
#define ST__SHARED ((const struct st__vp *)-3)   /* a shared channel, which no VP owns */

/*
 * Returns an object of `size` zeroed bytes, followed by `extra_size` uninitialized ones, that the
 * calling VP owns. Errors: EPERM, ENOMEM.
 */
void *st__local_new(size_t size, size_t extra_size);
void st__local_free(struct st__local *object);

/*
 * A free list of a VP's closed objects of one type. They stay allocated until the VP is destroyed,
 * so that a stale handle gives EBADF. Each list is thread-local and zero-initialized.
 */
struct st__closed_list {
    struct st__link objects; /* FIFO, to delay the reuse of a stale handle */
    struct st__cleanup cleanup;
};

/* st__local_new() and st__local_free() for a type that has a free list. */
void *st__local_new_reusable(struct st__closed_list *closed, size_t size);
void st__local_recycle(struct st__closed_list *closed, struct st__local *object);

/* Returns 0 if the calling VP owns `handle`. Errors: EINVAL, nullptr; EBADF, closed; EPERM. */
static inline int st__local_check(const void *handle)
{
    const struct st__local *const object = handle;

    if (ST__UNLIKELY(!object || object->vp != st__vp))
        return st__fail(!object ? EINVAL : object->vp == ST__CLOSED ? EBADF : EPERM);
    return 0;
}

static inline bool st__is_orphaned(const void *handle)
{
    return handle && ((const struct st__local *)handle)->vp == ST__ORPHANED;
}

/* As st__local_check(), but any OS thread may destroy an orphaned object. */
static inline int st__local_check_destroy(const void *handle)
{
    return st__is_orphaned(handle) ? 0 : st__local_check(handle);
}

/*
 * Waits on `queue` with `wait_data` stored in the thread for the waker to read. There is no wait
 * record to unlink afterwards, so this can be a tail call.
 */
static inline int st__wait_with_data(void *wait_data, struct st__queue *queue,
                                     const struct st__wait_type *wait_type, st_utime_t timeout)
{
    if (ST__UNLIKELY(timeout == ST_UTIME_NO_WAIT))
        return st__fail(ETIME);
    *st__get_wait_data(st__get_current_thread()) = wait_data;
    return st__wait(queue, wait_type, timeout);
}

/* For a `waiter` whose wait data is the address at which it expects a pointer. */
static inline void **st__get_result_pointer(st_thread_t waiter)
{
    return *st__get_wait_data(waiter);
}

static inline void st__queue_wake_all(struct st__queue *queue)
{
    while (st__queue_wake(queue))
        continue;
}

/* Returns the error number for a task's return value `result`, or 0 if it succeeded. */
static inline int st__get_task_error(int result)
{
    return result >= 0 ? 0 : errno ? errno : EIO;
}

#endif
