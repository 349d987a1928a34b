/*
 * The allocator of stream structures. Each VP keeps them in blocks that last as long as it does, so
 * that a stale handle never points to freed memory. With no other allocations between them, the
 * pages of streams that idle connections have given up can be returned to the kernel.
 */
#include "stream_pool.h"

#include "stream.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* The partial pages at the ends of a block stay resident, at a cost of 16 bytes for each stream. */
constexpr size_t BLOCK_STREAM_COUNT = 256;

struct st__stream_block {
    struct st__link link; /* in pool.available_blocks or pool.full_blocks */
    size_t used_count;
    atomic_size_t orphan_count; /* `used_count` after st_destroy(), when any OS thread may free */
    unsigned char is_used[BLOCK_STREAM_COUNT]; /* the stream is open or in pool.closed_streams */
    struct st_stream streams[BLOCK_STREAM_COUNT];
};

static thread_local struct {
    struct st__link available_blocks, full_blocks;
    struct st__link closed_streams; /* FIFO, to delay the reuse of a stale handle */
    struct st__cleanup cleanup;     /* its `run` is nullptr while the pool is not initialized */
} pool;

static void move_block(struct st__stream_block *block, struct st__link *list)
{
    st__list_remove(&block->link);
    st__list_append(list, &block->link);
}

static void mark_unused(st_stream_t stream)
{
    struct st__stream_block *const block = stream->block;

    stream->local.vp = ST__CLOSED;
    block->is_used[stream - block->streams] = false;
    if (block->used_count-- == BLOCK_STREAM_COUNT)
        move_block(block, &pool.available_blocks);
}

static void orphan_blocks(struct st__link *blocks)
{
    ST__FOR_EACH (link, blocks) {
        struct st__stream_block *const block =
            ST__CONTAINER_OF(link, struct st__stream_block, link);

        block->orphan_count = block->used_count;
        for (size_t i = 0; i < BLOCK_STREAM_COUNT; i++)
            if (block->is_used[i])
                block->streams[i].local.vp = ST__ORPHANED;
        if (block->used_count == 0)
            free(block);
    }
}

static void destroy_pool(struct st__cleanup *cleanup)
{
    ST__FOR_EACH (link, &pool.closed_streams)
        mark_unused(ST__CONTAINER_OF(link, struct st_stream, local.link));
    orphan_blocks(&pool.available_blocks);
    orphan_blocks(&pool.full_blocks);
    cleanup->run = nullptr;
}

ST__SLOW static int add_block(void)
{
    struct st__stream_block *const block = malloc(sizeof *block);

    if (!block)
        return -1;
    if (!pool.cleanup.run) {
        st__list_init(&pool.available_blocks);
        st__list_init(&pool.full_blocks);
        st__list_init(&pool.closed_streams);
        st__push_vp_cleanup(&pool.cleanup, destroy_pool);
    }
    memset(block, 0, offsetof(struct st__stream_block, streams));
    st__list_append(&pool.available_blocks, &block->link);
    return 0;
}

static st_stream_t take_unused_stream(void)
{
    if ((!pool.cleanup.run || st__list_is_empty(&pool.available_blocks)) && add_block() < 0)
        return nullptr;

    struct st__stream_block *const block =
        ST__CONTAINER_OF(pool.available_blocks.next, struct st__stream_block, link);
    const ptrdiff_t index =
        (unsigned char *)memchr(block->is_used, false, BLOCK_STREAM_COUNT) - block->is_used;

    block->is_used[index] = true;
    if (++block->used_count == BLOCK_STREAM_COUNT)
        move_block(block, &pool.full_blocks);
    block->streams[index].block = block;
    return &block->streams[index];
}

st_stream_t st__stream_pool_alloc(void)
{
    st_stream_t stream;

    if (pool.cleanup.run && !st__list_is_empty(&pool.closed_streams)) {
        stream = ST__CONTAINER_OF(pool.closed_streams.next, struct st_stream, local.link);
        st__list_remove(&stream->local.link);
    } else if (!(stream = take_unused_stream())) {
        return nullptr;
    }
    *stream = (struct st_stream){.local.vp = st__vp, .block = stream->block};
    return stream;
}

void st__stream_pool_free(st_stream_t stream)
{
    if (!st__is_orphaned(stream)) {
        stream->local.vp = ST__CLOSED;
        st__list_append(&pool.closed_streams, &stream->local.link);
    } else if (--stream->block->orphan_count == 0) {
        ST__PRESERVE_ERRNO
            free(stream->block);
    }
}

/* Releases the page at `page` if it lies within block->streams and none of them is used. */
static void release_page_if_unused(struct st__stream_block *block, char *page, size_t page_size)
{
    const uintptr_t offset = (uintptr_t)page - (uintptr_t)block->streams;

    if (offset > sizeof block->streams || page_size > sizeof block->streams - offset)
        return;

    const size_t first_index = offset / sizeof *block->streams;
    const size_t last_index = (offset + page_size - 1) / sizeof *block->streams;

    if (!memchr(block->is_used + first_index, true, last_index + 1 - first_index))
        madvise(page, page_size, MADV_DONTNEED);
}

void st__stream_pool_discard(st_stream_t stream)
{
    struct st__stream_block *const block = stream->block;
    const size_t page_size = (size_t)sysconf(_SC_PAGESIZE);

    mark_unused(stream);
    for (char *page = (char *)stream - (uintptr_t)stream % page_size; page < (char *)(stream + 1);
         page += page_size)
        release_page_if_unused(block, page, page_size);
}
