/* Finding the first timer of a radix heap. A bucket is sorted only when its earliest is due. */
#include "timer_heap.h"

void st__timer_heap_init(struct st__timer_heap *heap, st_utime_t now)
{
    heap->base = now;
    for (int level = 0; level < ST__LEVEL_COUNT; level++)
        for (int digit = 0; digit < ST__BUCKET_COUNT; digit++)
            st__list_init(&heap->buckets[level][digit].timers);
}

static inline struct st__bucket *find_first_bucket(struct st__timer_heap *heap)
{
    for (; heap->level_bitmap; heap->level_bitmap &= heap->level_bitmap - 1) {
        const int level = __builtin_ctz(heap->level_bitmap);
        uint64_t *const bitmap = &heap->bucket_bitmaps[level];

        for (; *bitmap; *bitmap &= *bitmap - 1) {
            struct st__bucket *const bucket = &heap->buckets[level][__builtin_ctzll(*bitmap)];

            if (!st__list_is_empty(&bucket->timers))
                return bucket;
        }
    }
    return nullptr;
}

st_utime_t st__timer_heap_get_earliest(struct st__timer_heap *heap)
{
    const struct st__bucket *const bucket = find_first_bucket(heap);

    return bucket ? bucket->earliest : ST_UTIME_NO_TIMEOUT;
}

struct st__timer *st__timer_heap_get_expired(struct st__timer_heap *heap, st_utime_t now)
{
    struct st__bucket *bucket;

    while ((bucket = find_first_bucket(heap)) && bucket->earliest <= now) {
        if (bucket == &heap->buckets[0][bucket->earliest % ST__BUCKET_COUNT])
            return ST__CONTAINER_OF(bucket->timers.next, struct st__timer, link);

        /* With `base` inside this bucket, its timers are reinserted into the lower levels. */
        heap->base = bucket->earliest;
        ST__FOR_EACH (link, &bucket->timers) {
            st__list_remove(link);
            st__timer_heap_insert(heap, ST__CONTAINER_OF(link, struct st__timer, link));
        }
    }
    return nullptr;
}

void st__timer_heap_visit(const struct st__timer_heap *heap,
                          void (*visit)(const struct st__timer *, void *), void *context)
{
    for (int level = 0; level < ST__LEVEL_COUNT; level++)
        for (int digit = 0; digit < ST__BUCKET_COUNT; digit++)
            ST__FOR_EACH (link, &heap->buckets[level][digit].timers)
                visit(ST__CONTAINER_OF(link, struct st__timer, link), context);
}
