/*
 * A futex for green threads: wait on an address, and wake by address from any OS thread. The
 * address is only a key and is never dereferenced, so a waker may pass one that is already freed.
 *
 * No wake-up is lost if the waker changes the state with an atomic read-modify-write or a seq_cst
 * store before it wakes, and the waiter's validation step reads that state.
 */
#ifndef ST_HOOK_ADDRESS_WAIT_H
#define ST_HOOK_ADDRESS_WAIT_H

#include "deadline.h"

#pragma GCC visibility push(hidden)

/*
 * Queues the caller, for which st__is_hooked() must be true, on `address`. Then calls
 * should_park(arg), which may wake addresses but must not switch, and parks if it returns true.
 *
 * Returns 0 if the caller was woken, which may be spurious. Otherwise it has consumed no wake-up,
 * and returns EAGAIN if should_park() returned false, ETIMEDOUT after `timeout` microseconds, or
 * ECANCELED or EINTR if wait_type->abort_mask allows that. Preserves errno.
 */
int st__wait_on_address(const void *address, bool (*should_park)(void *arg), void *arg,
                        const struct st__wait_type *wait_type, st_utime_t timeout);

/* The same with a valid `deadline`, which follows changes of its clock. */
int st__wait_on_address_until(const void *address, bool (*should_park)(void *arg), void *arg,
                              const struct st__wait_type *wait_type, struct st__deadline deadline);

/* 1,024 buckets take 16 KiB, and keep a search short with 100,000 addresses in use. */
constexpr unsigned ST__ADDRESS_HASH_BITS = 10;

extern struct st__address_bucket {
    _Atomic(struct st__address_waiter *) queues; /* the first waiter of each address */
    atomic_uint lock;
} st__address_buckets[1 << ST__ADDRESS_HASH_BITS];

static inline struct st__address_bucket *st__get_address_bucket(const void *address)
{
    constexpr uint64_t FIBONACCI_MULTIPLIER = 0x9e3779b97f4a7c15;

    return &st__address_buckets[(uintptr_t)address * FIBONACCI_MULTIPLIER >>
                                (64 - ST__ADDRESS_HASH_BITS)];
}

/* Returns false only if `address` has no waiter. Takes no lock. */
static inline bool st__may_have_address_waiters(const void *address)
{
    return st__get_address_bucket(address)->queues != nullptr;
}

/* Returns true if `address` has a waiter. */
bool st__has_address_waiters(const void *address);

size_t st__wake_address_slow_path(const void *address, size_t max_count);

/*
 * Wakes the first `max_count` waiters of `address`, or all for SIZE_MAX, and returns their number.
 * Any OS thread may call it. It is async-signal-safe, never switches, and preserves errno.
 */
static inline size_t st__wake_address(const void *address, size_t max_count)
{
    return ST__UNLIKELY(st__may_have_address_waiters(address))
               ? st__wake_address_slow_path(address, max_count)
               : 0;
}

/* Prepares the calling VP for st__wait_on_address(). */
void st__init_address_waits(void);

#pragma GCC visibility pop

#endif
