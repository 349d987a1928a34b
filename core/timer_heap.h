/* A radix heap of timers: insertion and removal in O(1), exact order to the microsecond. */
#ifndef ST_TIMER_HEAP_H
#define ST_TIMER_HEAP_H

#include "list.h"
#include "st.h"

#include <stdint.h>

struct st__timer {
    struct st__link link;
    st_utime_t deadline;
};

enum {
    ST__DIGIT_BITS = 6, /* so that one word says which of a level's buckets are in use */
    ST__BUCKET_COUNT = 1 << ST__DIGIT_BITS,
    ST__LEVEL_COUNT = (64 + ST__DIGIT_BITS - 1) / ST__DIGIT_BITS,
};

/*
 * A timer's level is the highest digit in which its deadline differs from `base`, and its bucket is
 * that digit. So buckets are in order of deadline, a bucket of level 0 holds only one deadline, and
 * equal deadlines share a bucket in FIFO order. A timer is removed by unlinking it, which leaves
 * the bitmaps and `earliest` as conservative bounds.
 */
struct st__timer_heap {
    st_utime_t base;                          /* no later than the present or any deadline */
    uint32_t level_bitmap;                    /* a bit for each nonzero element of bucket_bitmaps */
    uint64_t bucket_bitmaps[ST__LEVEL_COUNT]; /* a bit for each bucket that may have timers */
    struct st__bucket {
        struct st__link timers;
        st_utime_t earliest; /* no later than any deadline here, and within the bucket's range */
    } buckets[ST__LEVEL_COUNT][ST__BUCKET_COUNT];
};

void st__timer_heap_init(struct st__timer_heap *heap, st_utime_t now);

static inline void st__timer_heap_insert(struct st__timer_heap *heap, struct st__timer *timer)
{
    const st_utime_t deadline = timer->deadline;
    const unsigned highest_bit = 63 - (unsigned)__builtin_clzll((deadline ^ heap->base) | 1);
    const unsigned level = highest_bit / ST__DIGIT_BITS;
    const unsigned digit = (deadline >> (level * ST__DIGIT_BITS)) % ST__BUCKET_COUNT;
    struct st__bucket *const bucket = &heap->buckets[level][digit];

    if (st__list_is_empty(&bucket->timers) || deadline < bucket->earliest) {
        bucket->earliest = deadline;
        heap->bucket_bitmaps[level] |= UINT64_C(1) << digit;
        heap->level_bitmap |= UINT32_C(1) << level;
    }
    st__list_append(&bucket->timers, &timer->link);
}

/* Returns a lower bound of the deadlines, or ST_UTIME_NO_TIMEOUT if `heap` is empty. */
st_utime_t st__timer_heap_get_earliest(struct st__timer_heap *heap);

/* Returns the first timer, without removing it, if its deadline is not after `now`; or nullptr. */
struct st__timer *st__timer_heap_get_expired(struct st__timer_heap *heap, st_utime_t now);

/* Calls visit(timer, context) for each timer. */
void st__timer_heap_visit(const struct st__timer_heap *heap,
                          void (*visit)(const struct st__timer *, void *), void *context);

#endif
