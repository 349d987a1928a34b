/* Resource pools. st_pool_take() acquires a slot, and creates a resource if the slot is empty. */
#include "st_flow.h"
#include "vp_local.h"

#include <stdlib.h>

struct st_pool {
    struct st__local local;
    void *(*create)(void *arg, st_utime_t timeout);
    void (*dispose)(void *resource);
    void *arg;
    size_t limit;       /* 0 once st_pool_destroy() has begun */
    size_t taken_count; /* slots in use, also while create() or dispose() runs */
    size_t idle_count;
    void **idle_resources;    /* a LIFO stack */
    size_t idle_capacity;     /* fits every resource, so that st_pool_give() cannot fail */
    struct st__queue waiters; /* each has a result pointer for the resource */
};

st_pool_t st_pool_new(int limit, void *(*create)(void *arg, st_utime_t timeout),
                      void (*dispose)(void *resource), void *arg)
{
    if (limit < 1 || !create || !dispose)
        return st__fail_null(EINVAL);

    st_pool_t pool = st__local_new(sizeof *pool, 0);

    if (!pool)
        return nullptr;
    pool->create = create;
    pool->dispose = dispose;
    pool->arg = arg;
    pool->limit = (size_t)limit;
    st__queue_init(&pool->waiters);
    return pool;
}

/* Passes a slot and its `resource` (possibly nullptr) to the first waiter, or frees the slot. */
static void release_slot(st_pool_t pool, void *resource)
{
    st_thread_t waiter = st__queue_wake(&pool->waiters);

    if (waiter) {
        *st__get_result_pointer(waiter) = resource;
        return;
    }
    pool->taken_count--;
    if (resource)
        pool->idle_resources[pool->idle_count++] = resource;
}

/*
 * A slot of the pool while create() or dispose() runs. It is released however the callback ends:
 * by returning, by a C++ exception, or by the end of its thread.
 */
struct slot_guard {
    struct st__cleanup cleanup;
    st_pool_t pool; /* nullptr once the slot holds a resource */
};

static void release_guarded_slot(struct st__cleanup *cleanup)
{
    const struct slot_guard *const guard = ST__CONTAINER_OF(cleanup, struct slot_guard, cleanup);

    if (guard->pool)
        release_slot(guard->pool, nullptr);
}

static void end_slot_guard(struct slot_guard *guard)
{
    st__remove_thread_cleanup(&guard->cleanup);
    release_guarded_slot(&guard->cleanup);
}

static int reserve_idle_capacity(st_pool_t pool)
{
    const size_t resource_count = pool->taken_count + pool->idle_count;

    if (resource_count <= pool->idle_capacity)
        return 0;

    void **const idle_resources =
        reallocarray(pool->idle_resources, 2 * resource_count, sizeof *idle_resources);

    if (!idle_resources)
        return -1;
    pool->idle_resources = idle_resources;
    pool->idle_capacity = 2 * resource_count;
    return 0;
}

/* Creates a resource for the caller's slot. On failure, releases the slot and returns nullptr. */
static void *create_resource(st_pool_t pool, st_utime_t timeout)
{
    [[gnu::cleanup(end_slot_guard)]] struct slot_guard guard = {.pool = pool};

    st__push_thread_cleanup(&guard.cleanup, release_guarded_slot);

    void *const resource =
        reserve_idle_capacity(pool) == 0 ? pool->create(pool->arg, timeout) : nullptr;

    if (resource)
        guard.pool = nullptr;
    return resource;
}

void *st_pool_take(st_pool_t pool, st_utime_t timeout)
{
    static const struct st__wait_type taking = {.name = "pool",
                                                .abort_mask = ST__INTERRUPT | ST__CANCEL};
    void *resource = nullptr;

    if (st__local_check(pool) < 0)
        return nullptr;
    if (pool->taken_count < pool->limit) {
        pool->taken_count++;
        if (pool->idle_count > 0)
            return pool->idle_resources[--pool->idle_count];
    } else if (pool->limit == 0) {
        return st__fail_null(EPERM);
    } else if (st__wait_with_data(&resource, &pool->waiters, &taking, timeout) < 0) {
        return nullptr;
    }
    return resource ? resource : create_resource(pool, timeout);
}

static int check_return(const struct st_pool *pool, const void *resource)
{
    if (st__local_check(pool) < 0)
        return -1;
    if (pool->limit == 0)
        return st__fail(EPERM);
    return resource && pool->taken_count > 0 ? 0 : st__fail(EINVAL);
}

int st_pool_give(st_pool_t pool, void *resource)
{
    if (check_return(pool, resource) < 0)
        return -1;
    release_slot(pool, resource);
    return 0;
}

/* Disposes of `resource`, and then releases the slot that the caller holds. */
static void dispose_resource(st_pool_t pool, void *resource)
{

    [[gnu::cleanup(end_slot_guard)]] struct slot_guard guard = {.pool = pool};

    st__push_thread_cleanup(&guard.cleanup, release_guarded_slot);
    pool->dispose(resource);
}

int st_pool_discard(st_pool_t pool, void *resource)
{
    if (check_return(pool, resource) < 0)
        return -1;
    dispose_resource(pool, resource);
    return 0;
}

int st_pool_destroy(st_pool_t pool)
{
    if (st__local_check_destroy(pool) < 0)
        return -1;
    if (pool->taken_count > 0 && !st__is_orphaned(pool))
        return st__fail(EBUSY);
    pool->limit = 0;
    while (pool->idle_count > 0) {
        void *const resource = pool->idle_resources[--pool->idle_count];

        if (st__is_orphaned(pool)) {
            pool->dispose(resource);
        } else {
            pool->taken_count++; /* a second st_pool_destroy() gets EBUSY while dispose() blocks */
            dispose_resource(pool, resource);
        }
    }
    free(pool->idle_resources);
    st__local_free(&pool->local);
    return 0;
}
