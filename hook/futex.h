/*
 * Waits on a 32-bit word that green threads and OS threads share. Only the hooks for the C++
 * runtime call these: a futex wait through syscall() never parks, since it may be an allocator's.
 */
#ifndef ST_HOOK_FUTEX_H
#define ST_HOOK_FUTEX_H

#include "deadline.h"
#include "lock_wait.h"

#include <limits.h>

#pragma GCC visibility push(hidden)

/*
 * Declares a replacement for the library function `symbol`. It is weak, so that a static link with
 * the library or with a sanitizer's runtime has no duplicate definition.
 */
#define ST__REPLACES(symbol) __asm__(symbol) __attribute__((weak, visibility("default")))

struct st__futex_wait {
    const atomic_uint *word;
    unsigned value;  /* the wait ends when *word differs from this */
    bool is_private; /* an OS thread waits with FUTEX_PRIVATE_FLAG */
    struct st__deadline deadline;
};

/* These two return false on timeout. They may return true spuriously, and preserve errno. */

/* Parks the caller until st__wake_address(address). st__may_caller_park() must be true. */
bool st__park_on_futex(const struct st__futex_wait *wait, const void *address,
                       const struct st__wait_type *wait_type);

/* Blocks the calling OS thread until st__unblock_futex(wait->word). */
bool st__block_on_futex(const struct st__futex_wait *wait);

/* Wakes up to `max_count` OS threads. */
void st__unblock_futex(const atomic_uint *word, bool is_private, int max_count);

/* Wakes all green threads, and all OS threads whose wait is not private. */
static inline void st__wake_futex_waiters(const atomic_uint *word)
{
    st__wake_address(word, SIZE_MAX);
    st__unblock_futex(word, false, INT_MAX);
}

#pragma GCC visibility pop

#endif
