/*
 * Buffer allocation. Each VP caches free blocks in a LIFO list, so threads that empty their buffers
 * before they wait reuse the same few blocks, which stay in the CPU cache.
 */
#include "buffer.h"

#include "core/runtime.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_CACHED_COUNT = 64, /* 1 MiB; more blocks would not stay in the CPU cache */
    MAX_CACHED_BULK_COUNT =
        4, /* malloc would return these to the kernel, and fault them in again */
};

struct free_block {
    struct free_block *next;
};

struct free_list {
    struct free_block *top;
    unsigned free_slot_count; /* 0 before the VP's first allocation and after st_destroy() */
};

static thread_local struct {
    struct free_list standard, bulk;
    struct st__cleanup cleanup; /* its `run` is nullptr while the cache is not initialized */
} cache;

/* A block of such a `capacity` is always allocated with the whole ST__BULK_MARGIN. */
static inline bool is_bulk(size_t capacity)
{
    return capacity >= ST__BULK_SIZE && capacity <= ST__BULK_SIZE + ST__BULK_MARGIN;
}

static inline char *pop_block(struct free_list *list)
{
    struct free_block *const block = list->top;

    list->top = block->next;
    list->free_slot_count++;
    return (char *)block;
}

static void free_blocks(struct free_list *list)
{
    while (list->top)
        free(pop_block(list));
    list->free_slot_count = 0;
}

static void free_cache(struct st__cleanup *cleanup)
{
    free_blocks(&cache.standard);
    free_blocks(&cache.bulk);
    cleanup->run = nullptr;
}

static char *allocate_block(size_t capacity)
{
    if (!is_bulk(capacity))
        return malloc(capacity);
    return cache.bulk.top ? pop_block(&cache.bulk) : malloc(ST__BULK_SIZE + ST__BULK_MARGIN);
}

void st__buffer_release(struct st__buffer *buffer)
{
    if (!buffer->data)
        return;

    const bool is_standard = buffer->capacity == ST__BUFFER_SIZE;
    struct free_list *const list = is_standard ? &cache.standard : &cache.bulk;

    if ((is_standard || is_bulk(buffer->capacity)) && list->free_slot_count > 0) {
        struct free_block *const block = (void *)buffer->data;

        block->next = list->top;
        list->top = block;
        list->free_slot_count--;
    } else {
        ST__PRESERVE_ERRNO
            free(buffer->data);
    }
    *buffer = (struct st__buffer){};
}

/* Moves the contents to the start of the block, or to a block of at least twice the capacity. */
ST__SLOW static int grow_or_compact(struct st__buffer *buffer, size_t min_free_size)
{
    const size_t size = st__buffer_get_size(buffer);
    struct st__buffer moved = {buffer->data, 0, size, buffer->capacity};

    if (min_free_size > SSIZE_MAX - size)
        return st__fail(ENOMEM);
    if (!cache.cleanup.run) {
        st__push_vp_cleanup(&cache.cleanup, free_cache);
        cache.standard.free_slot_count = MAX_CACHED_COUNT;
        cache.bulk.free_slot_count = MAX_CACHED_BULK_COUNT;
    }
    /* Compacting must free a quarter of the block, or a sliding window would move for each byte. */
    if (!moved.data || size + min_free_size > moved.capacity || size > moved.capacity / 4 * 3) {
        moved.capacity = moved.capacity ? 2 * moved.capacity : ST__BUFFER_SIZE;
        if (moved.capacity < size + min_free_size)
            moved.capacity = size + min_free_size;
        if (!(moved.data = allocate_block(moved.capacity)))
            return -1;
    }
    if (buffer->data)
        memmove(moved.data, buffer->data + buffer->start, size);
    if (moved.data != buffer->data)
        st__buffer_release(buffer);
    *buffer = moved;
    return 0;
}

int st__buffer_reserve(struct st__buffer *buffer, size_t min_free_size)
{
    if (buffer->data || !cache.standard.top || min_free_size > ST__BUFFER_SIZE)
        return min_free_size <= st__buffer_get_free_size(buffer)
                   ? 0
                   : grow_or_compact(buffer, min_free_size);
    *buffer = (struct st__buffer){pop_block(&cache.standard), 0, 0, ST__BUFFER_SIZE};
    return 0;
}
