/*
 * Waiting for a contended lock, and the records of which green thread holds one.
 *
 * libc's state stays authoritative, so plain pthreads and other processes share a lock as before.
 * A green thread tries the lock, and then either parks on its address or blocks as libc does.
 * Every unlock, on any OS thread, wakes that address.
 */
#ifndef ST_HOOK_LOCK_WAIT_H
#define ST_HOOK_LOCK_WAIT_H

#include "address_wait.h"

#pragma GCC visibility push(hidden)

/* Accesses to a field of a libc object, which other OS threads access concurrently. */
#define ST__LOAD_FIELD(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define ST__STORE_FIELD(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELAXED)

/* In a hook: an address in the code that called it. */
#define ST__CALLER __builtin_return_address(0)

/* One way to acquire one kind of lock. */
struct st__lock_type {
    struct st__wait_type
        wait_type;     /* get_owner is required, and is given the lock plus key_offset */
    size_t key_offset; /* waiters park on the lock's address plus this */

    /* These return EBUSY if the lock is still held, and otherwise the result of the call. */
    int (*try_lock)(void *lock);
    int (*block_on_lock)(void *lock, st_utime_t timeout); /* blocks the OS thread */
};

/* Acquires `lock` for a hooked thread. Returns ETIMEDOUT, or a result of `type` but not EBUSY. */
int st__wait_for_lock(const struct st__lock_type *type, void *lock, struct st__deadline deadline,
                      const void *caller);

/* Returns true if the thread is hooked and `caller` is not in a library that must never park. */
bool st__may_caller_park(const void *caller);

/* Returns the CLOCK_REALTIME time that is `timeout` microseconds from now. */
struct timespec st__get_realtime_after(st_utime_t timeout);

/* Call after a failed trylock. Yields now and then, so that a retry loop lets `owner` run. */
void st__yield_to_owner(struct st__owner owner);

/* Call after waking a waiter. Yields, or else a caller that locks again at once would starve it. */
static inline void st__yield_to_waiter(void)
{
    if (st__is_hooked())
        st_thread_yield();
}

/* ---- Owners ---- */

static inline uint64_t st__get_current_thread_id(void)
{
    return st__get_thread_id(st__get_current_thread());
}

static inline bool st__is_on_this_vp(struct st__owner owner)
{
    return owner.os_thread_id == st__get_os_thread_id();
}

/* A lock without a thread_id was acquired before st_init(), so by the primordial thread. */
static inline bool st__is_current_thread(struct st__owner owner)
{
    return st__is_on_this_vp(owner) &&
           (owner.thread_id ? owner.thread_id == st__get_current_thread_id()
                            : st__is_primordial(st__get_current_thread()));
}

/*
 * The locks that this VP's threads hold and that have no field for an owner: read locks, spin locks
 * and once controls. A lock that does not fit is not recorded. Its waiters then block for up to a
 * millisecond before they park, and thread dumps name no holder.
 */
constexpr size_t ST__MAX_HELD_LOCK_COUNT = 32;

extern thread_local struct st__held_locks {
    size_t count;
    struct st__held_lock {
        const volatile void *lock;
        uint64_t thread_id;
    } entries[ST__MAX_HELD_LOCK_COUNT];
} st__held_locks;

static inline void st__add_held_lock(const volatile void *lock)
{
    if (st__is_hooked() && st__held_locks.count < ST__MAX_HELD_LOCK_COUNT)
        st__held_locks.entries[st__held_locks.count++] =
            (struct st__held_lock){lock, st__get_current_thread_id()};
}

static inline void st__remove_held_lock(const volatile void *lock)
{
    for (size_t i = st__held_locks.count; i-- > 0;) {
        struct st__held_lock *const entry = &st__held_locks.entries[i];

        if (entry->lock == lock && entry->thread_id == st__get_current_thread_id()) {
            *entry = st__held_locks.entries[--st__held_locks.count];
            return;
        }
    }
}

/* Returns a recorded holder of `lock`, or zeros. */
struct st__owner st__find_lock_holder(const void *lock);

/* Prepares the calling VP for the above. */
void st__init_lock_waits(void);

#pragma GCC visibility pop

#endif
