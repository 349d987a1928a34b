/* The stack allocator. Each stack is permanently paired with one thread record. */
#ifndef ST_STACK_H
#define ST_STACK_H

#include "core/sanitizers/sanitize.h"
#include "guard.h"
#include "list.h"
#include "parked_stacks.h"
#include "st.h"

#include <stdatomic.h>

enum {
    ST__DEFAULT_STACK_SIZE = 128 * 1024,
    ST__NAME_SIZE = 32,
    ST__GUARD_SIZE = 64 * 1024,         /* larger than nearly all frames; costs only page tables */
    ST__LARGE_GUARD_SIZE = 1024 * 1024, /* for the process's first stacks */
};

/* The most stacks in a chunk, which bounds the latency of one munmap. */
constexpr size_t ST__MAX_SLOT_COUNT = 1024;

/* A thread's debugging data. Its pages are not resident until it is written. */
struct st__debug_info {
    uint64_t named_thread_id; /* the id of the thread that `name` belongs to */
    char name[ST__NAME_SIZE];
    struct st__sanitized_stack sanitized;
};

/* The stacks of one size class. Free stacks are linked through thread->link. */
struct st__pool {
    struct st__link link;
    struct st__link warm;           /* free and resident, least recently used first */
    struct st__link cold;           /* free and not resident */
    struct st__link partial_chunks; /* the chunks with uninitialized slots */
    size_t stack_size;
    size_t span_size; /* stack_size plus one page for cache coloring */
    size_t capacity;  /* slots in all chunks */
};

/*
 * A mapping of stacks, and another of their metadata. When `allocated_count` is 0 the first can be
 * unmapped. The second is then zeroed but stays mapped, so that a stale handle reads as a free
 * thread.
 *
 * A slot is initialized when it gets a guard and a thread record. A run of free slots can be
 * decommitted, which frees their page tables and records and makes them uninitialized again.
 */
struct st__chunk {
    struct st__link link;
    struct st__link partial_link; /* in pool->partial_chunks, or an empty list */
    struct st__pool *pool;
    st_thread_t threads;
    struct st__debug_info *debug_infos;      /* one for each thread, in the same mapping */
    struct st__guard *guards;                /* one for each thread, in the same mapping */
    struct st__trim_history *trim_histories; /* likewise */
    char *base;
    size_t slot_size;  /* a guard and then the pool's span_size */
    size_t guard_size; /* if this has shrunk, each slot starts with an unmapped gap */
    unsigned slot_count;
    unsigned initialized_count; /* the leading slots that are initialized, or decommitted since */
    unsigned allocated_count;
    unsigned decommitted_count;
    unsigned fork_count; /* st__fork_count when it was mapped */
    bool is_locked;      /* by mlockall() without MCL_ONFAULT: stacks in use must be resident */
    struct st__chunk_scan scan;
    uint64_t decommitted_bitmap[ST__MAX_SLOT_COUNT / 64];
};

struct st__stacks {
    struct st__link pools, chunks;
    struct st__link spare_chunks; /* without stacks */
    struct st__pool default_pool; /* of the default size; the first of `pools` */
    struct st__guards guards;
    struct st__stack_scanner scanner;
    unsigned seed; /* for st_randomize_stacks() */
};

extern atomic_int st__stacks_randomized;

void st__stacks_init(struct st__stacks *stacks);
void st__stacks_destroy(struct st__stacks *stacks);

/*
 * Returns a free thread with a stack of at least `size` bytes (0 for the default), preferring the
 * most recently used. Errors: ENOMEM.
 */
st_thread_t st__stack_find_free(struct st__stacks *stacks, size_t size);

/* The lowest address of the thread's stack, just above its guard, and the size from there. */
char *st__stack_get_bottom(const struct _st_thread *thread);
size_t st__stack_get_size(const struct _st_thread *thread);

bool st__stack_contains(const struct _st_thread *thread, const void *address);

/* st__stack_get_bottom() and st__stack_get_size() together. */
struct st__memory_range st__stack_get_range(const struct _st_thread *thread);

struct st__debug_info *st__get_debug_info(const struct _st_thread *thread);

/* Returns the thread whose guard contains `address`, or nullptr. Async-signal-safe. */
st_thread_t st__stack_find_by_guard(const struct st__stacks *stacks, const void *address);

/* Calls visit(thread, context) for each thread whose stack is allocated. */
void st__stacks_visit(const struct st__stacks *stacks, void (*visit)(st_thread_t, void *),
                      void *context);

/* Adds the virtual size of stacks and guards to *mapped, and their resident size to *resident. */
void st__stacks_measure(const struct st__stacks *stacks, size_t *mapped, size_t *resident);

/* If mlockall(MCL_CURRENT) has populated the chunks, frees their guards and unused slots again. */
void st__stacks_adapt_to_mlockall(struct st__stacks *stacks);

/*
 * Returns a batch of long-unused stack memory to the kernel, in about a millisecond at most: free
 * stacks, and the unused pages of parked threads. No thread may be in the middle of parking. `now`
 * is vp->poll_time. Returns the time until the next call is due, or ST_UTIME_NO_TIMEOUT.
 */
st_utime_t st__stacks_trim(struct st__stacks *stacks, st_utime_t now);

#endif
