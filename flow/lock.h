/*
 * A mutex between OS threads, for critical sections of a few dozen instructions. Unlike a pthread
 * mutex it is inlined, spins before it sleeps, and is not interposed by libst-hook. Its holder
 * never switches green threads.
 *
 * No wake-up is lost, because every change of `state` is an atomic read-modify-write. A thread
 * sleeps only while `state` is ST__CONTENDED, and only st__unlock() changes that value, after which
 * it wakes one sleeper. That thread stores ST__CONTENDED again, whether it acquires the lock or
 * goes back to sleep, so a later unlock wakes the next.
 */
#ifndef ST_LOCK_H
#define ST_LOCK_H

#include "core/runtime.h"

#include <stdatomic.h>

enum : int { ST__UNLOCKED, ST__LOCKED, ST__CONTENDED };

/* CPUs prefetch cache lines in pairs, so this alignment prevents false sharing. */
constexpr size_t ST__CACHE_LINE_PAIR_SIZE = 2 * ST__CACHE_LINE;

struct st__lock {
    atomic_int state;
};

void st__lock_contended(struct st__lock *lock);

static inline void st__lock(struct st__lock *lock)
{
    if (ST__UNLIKELY(!atomic_compare_exchange_strong_explicit(&lock->state, &(int){ST__UNLOCKED},
                                                              ST__LOCKED, memory_order_acquire,
                                                              memory_order_relaxed)))
        st__lock_contended(lock);
    st__sanitize_acquire(lock);
}

static inline void st__unlock(struct st__lock *lock)
{
    st__sanitize_release(lock);
    if (ST__UNLIKELY(atomic_exchange_explicit(&lock->state, ST__UNLOCKED, memory_order_release) ==
                     ST__CONTENDED))
        st__futex_wake(&lock->state);
}

#endif
