/*
 * The stack allocator: divides large mappings into guarded stacks, reuses free stacks in LIFO
 * order, and returns the memory of long-unused ones to the kernel.
 */
#include "stack.h"

#include "guard.h"
#include "mapping.h"
#include "vp.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

constexpr size_t MIN_STACK_SIZE = 16 << 10;  /* a signal frame or lazy binding can use half */
constexpr size_t MIN_SLOT_COUNT = 8;         /* the VP's own two stacks, and a few threads */
constexpr size_t MAX_CHUNK_SIZE = 256 << 20; /* a chunk with a single slot may exceed it */
constexpr size_t COLOR_COUNT = 32; /* half a page, so that a shallow thread touches only one */

constexpr st_utime_t TRIM_DELAY_US = 500'000;  /* for which a free stack keeps its memory */
constexpr st_utime_t RETRY_INTERVAL_US = 1000; /* while a dump or the watchdog locks the registry */
constexpr size_t TRIM_BATCH_COUNT = 128;       /* stacks trimmed between two polls */

/* Slots are decommitted in aligned groups of this many: by default, more than a page table maps. */
constexpr size_t GROUP_SLOT_COUNT = 16;

/* An offset in the first chunk's `threads`, past its records and aligned for any page size. */
constexpr size_t UNUSED_PAGE_OFFSET = 128 << 10;

/* These differ from the metadata's flags, or it would merge with stacks that gcore cannot read. */
constexpr int STACK_MAP_FLAGS = MAP_NORESERVE | MAP_STACK;

constexpr long LARGE_GUARD_COUNT = 256;    /* all the stacks of a typical test run */
constexpr long VP_STACK_COUNT = 2;         /* the idle and signal stacks, in addition to those */
constexpr rlim_t LARGE_GUARD_DIVISOR = 32; /* large guards use at most RLIMIT_AS divided by this */

/* The size of a chunk's mapping for `threads`, `debug_infos`, `guards` and `trim_histories`. */
constexpr size_t METADATA_SIZE =
    ST__MAX_SLOT_COUNT * (sizeof(struct _st_thread) + sizeof(struct st__debug_info) +
                          sizeof(struct st__guard) + sizeof(struct st__trim_history));

atomic_int st__stacks_randomized;

/* Process-wide: slots with a large guard, those of them that are initialized, and their limit. */
static atomic_long large_slot_count, large_guard_count, large_guard_limit = LARGE_GUARD_COUNT;

static long add_count(atomic_long *count, long change)
{
    return atomic_fetch_add_explicit(count, change, memory_order_relaxed) + change;
}

/* ---- Pools ---- */

static size_t round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}

/* Four size classes for each power of two bound the number of pools. */
static size_t get_size_class(size_t size)
{
    if (size < MIN_STACK_SIZE)
        size = MIN_STACK_SIZE;
    return round_up(size, (size_t)1 << (63 - __builtin_clzll(size) - 2));
}

static void add_pool(struct st__stacks *stacks, struct st__pool *pool, size_t stack_size)
{
    const size_t page_size = (size_t)sysconf(_SC_PAGESIZE);

    *pool = (struct st__pool){
        .stack_size = stack_size,
        .span_size = round_up(stack_size, page_size) + page_size,
    };
    st__list_init(&pool->warm);
    st__list_init(&pool->cold);
    st__list_init(&pool->partial_chunks);
    st__list_append(&stacks->pools, &pool->link);
}

static struct st__pool *get_or_create_pool(struct st__stacks *stacks, size_t size)
{
    const size_t stack_size = get_size_class(size);
    struct st__pool *pool;

    ST__FOR_EACH (link, &stacks->pools) {
        pool = ST__CONTAINER_OF(link, struct st__pool, link);
        if (pool->stack_size == stack_size)
            return pool;
    }
    pool = malloc(sizeof *pool);
    if (pool)
        add_pool(stacks, pool, stack_size);
    return pool;
}

/* ---- Chunks ---- */

static struct st__chunk *get_spare_chunk(struct st__stacks *stacks, bool would_populate)
{
    if (!st__list_is_empty(&stacks->spare_chunks))
        return ST__CONTAINER_OF(stacks->spare_chunks.next, struct st__chunk, link);

    struct st__chunk *const chunk = calloc(1, sizeof *chunk);

    if (!chunk || !(chunk->threads = st__map_sparse(nullptr, METADATA_SIZE, 0, would_populate))) {
        free(chunk);
        return nullptr;
    }
    chunk->debug_infos = (struct st__debug_info *)(chunk->threads + ST__MAX_SLOT_COUNT);
    chunk->guards = (struct st__guard *)(chunk->debug_infos + ST__MAX_SLOT_COUNT);
    chunk->trim_histories = (struct st__trim_history *)(chunk->guards + ST__MAX_SLOT_COUNT);
    st__sanitize_add_root(chunk->threads, METADATA_SIZE);
    st__list_append(&stacks->spare_chunks, &chunk->link);
    return chunk;
}

static char *get_slot_bottom(const struct st__chunk *chunk, size_t index)
{
    return chunk->base + (index + 1) * chunk->slot_size - chunk->pool->span_size;
}

static bool has_gaps(const struct st__chunk *chunk)
{
    return chunk->guard_size + chunk->pool->span_size != chunk->slot_size;
}

static bool is_decommitted(const struct st__chunk *chunk, size_t index)
{
    return chunk->decommitted_bitmap[index / 64] >> index % 64 & 1;
}

/* Frees the pages that hold only the metadata of slots `first` to `end` - 1. */
static void discard_metadata(const struct st__chunk *chunk, size_t first, size_t end)
{
    if (end - first == ST__MAX_SLOT_COUNT) {
        st__discard_pages(chunk->threads, (char *)chunk->threads + METADATA_SIZE);
        return;
    }
    st__discard_pages(chunk->threads + first, chunk->threads + end);
    st__discard_pages(chunk->debug_infos + first, chunk->debug_infos + end);
    st__discard_pages(chunk->guards + first, chunk->guards + end);
    st__discard_pages(chunk->trim_histories + first, chunk->trim_histories + end);
}

/* Returns how many more stacks may have a large guard, if they are mapped now for `spare`. */
static size_t count_available_large_guards(const struct st__chunk *spare)
{
    const long count = add_count(&large_guard_limit, 0) - add_count(&large_guard_count, 0);
    struct rlimit address_space;

    /* The advice fails under mlockall(MCL_FUTURE), where guards count against RLIMIT_MEMLOCK. */
    if (count <= 0 || getrlimit(RLIMIT_AS, &address_space) < 0 ||
        madvise(spare->threads, 1, MADV_DONTNEED) < 0)
        return 0;

    const long permitted_count =
        (long)(address_space.rlim_cur / LARGE_GUARD_DIVISOR / ST__LARGE_GUARD_SIZE) -
        add_count(&large_slot_count, 0);

    return permitted_count <= 0 ? 0 : st__min(permitted_count, count);
}

static void subtract_large_guards(const struct st__chunk *chunk)
{
    add_count(&large_slot_count, -(long)chunk->slot_count);
    add_count(&large_guard_count, -(long)chunk->initialized_count);
}

/* Unmaps all but ST__GUARD_SIZE of each large guard. Returns false if the VP has none. */
static bool shrink_large_guards(struct st__stacks *stacks)
{
    bool has_shrunk = false;

    ST__FOR_EACH (link, &stacks->chunks) {
        struct st__chunk *const chunk = ST__CONTAINER_OF(link, struct st__chunk, link);

        if (chunk->guard_size != ST__LARGE_GUARD_SIZE)
            continue;
        for (size_t i = 0; i < chunk->slot_count; i++)
            munmap(chunk->base + i * chunk->slot_size, ST__LARGE_GUARD_SIZE - ST__GUARD_SIZE);
        chunk->guard_size = ST__GUARD_SIZE;
        subtract_large_guards(chunk);
        has_shrunk = true;
    }
    return has_shrunk;
}

/* Maps up to slot_count slots for chunk->pool. Returns false if not even one fits. */
static bool map_slots(struct st__chunk *chunk, size_t slot_count, size_t guard_size)
{
    chunk->guard_size = guard_size;
    chunk->slot_size = guard_size + chunk->pool->span_size;
    while (slot_count > 1 && slot_count * chunk->slot_size > MAX_CHUNK_SIZE)
        slot_count /= 2;
    for (; slot_count > 0; slot_count /= 2) {
        chunk->base = st__map_sparse(nullptr, slot_count * chunk->slot_size, STACK_MAP_FLAGS,
                                     chunk->is_locked);
        if (chunk->base)
            break;
    }
    chunk->slot_count = (unsigned)slot_count;
    return slot_count > 0;
}

/* Distinguishes ENOMEM from RLIMIT_AS and from vm.max_map_count, which munmap cannot relieve. */
static bool is_address_space_limited(void)
{
    struct rlimit address_space;

    return getrlimit(RLIMIT_AS, &address_space) == 0 && address_space.rlim_cur != RLIM_INFINITY;
}

/* Doubles the pool, or adds as many slots as fit in the address space. */
static bool map_chunk(struct st__stacks *stacks, struct st__pool *pool)
{
    st__stacks_adapt_to_mlockall(stacks);

    const bool would_populate = st__are_new_mappings_populated();
    struct st__chunk *const chunk = get_spare_chunk(stacks, would_populate);
    size_t slot_count = pool->capacity < MIN_SLOT_COUNT ? MIN_SLOT_COUNT : pool->capacity;

    if (!chunk)
        return false;
    if (slot_count > ST__MAX_SLOT_COUNT)
        slot_count = ST__MAX_SLOT_COUNT;

    const size_t large_count = count_available_large_guards(chunk);

    chunk->pool = pool;
    chunk->is_locked = would_populate;
    chunk->fork_count = st__fork_count;
    if (!map_slots(chunk, st__min(large_count, slot_count), ST__LARGE_GUARD_SIZE) &&
        !map_slots(chunk, slot_count, ST__GUARD_SIZE))
        return false;

    /* The parts of a split mapping can merge again only if it was written before the split. */
    *(volatile char *)(chunk->base + chunk->slot_size - 1) = 0;
    st__sanitize_mark_inaccessible(chunk->base, chunk->slot_count * chunk->slot_size);
    if (chunk->guard_size == ST__LARGE_GUARD_SIZE)
        add_count(&large_slot_count, chunk->slot_count);
    pool->capacity += chunk->slot_count;
    st__list_remove(&chunk->link);
    st__list_append(&stacks->chunks, &chunk->link);
    st__list_append(&pool->partial_chunks, &chunk->partial_link);
    return true;
}

static void unmap_stacks(struct st__chunk *chunk)
{
    const size_t mapped_size = chunk->guard_size + chunk->pool->span_size;

    for (unsigned i = 0; i < chunk->initialized_count; i++)
        if (!is_decommitted(chunk, i))
            st__guard_release(&chunk->threads[i]);
    if (chunk->guard_size == ST__LARGE_GUARD_SIZE)
        subtract_large_guards(chunk);
    if (!has_gaps(chunk)) {
        munmap(chunk->base, chunk->slot_count * chunk->slot_size);
        return;
    }
    /* The gaps may hold other mappings by now. */
    for (size_t i = 0; i < chunk->slot_count; i++)
        munmap(get_slot_bottom(chunk, i) - chunk->guard_size, mapped_size);
}

static void release_chunk(struct st__stacks *stacks, struct st__chunk *chunk)
{
    struct st__pool *const pool = chunk->pool;

    for (unsigned i = 0; i < chunk->initialized_count; i++)
        if (!is_decommitted(chunk, i))
            st__list_remove(&chunk->threads[i].link);
    st__list_remove(&chunk->partial_link);
    pool->capacity -= chunk->slot_count;
    st__stack_scanner_skip(&stacks->scanner, &chunk->link);
    st__list_remove(&chunk->link);

    unmap_stacks(chunk);
    discard_metadata(chunk, 0, ST__MAX_SLOT_COUNT);
    *chunk = (struct st__chunk){.threads = chunk->threads,
                                .debug_infos = chunk->debug_infos,
                                .guards = chunk->guards,
                                .trim_histories = chunk->trim_histories};
    st__list_append(&stacks->spare_chunks, &chunk->link);
}

static void free_chunks(struct st__link *chunks)
{
    ST__FOR_EACH (link, chunks) {
        struct st__chunk *const chunk = ST__CONTAINER_OF(link, struct st__chunk, link);

        if (chunk->base)
            unmap_stacks(chunk);
        st__sanitize_remove_root(chunk->threads, METADATA_SIZE);
        munmap(chunk->threads, METADATA_SIZE);
        free(chunk);
    }
}

void st__stacks_init(struct st__stacks *stacks)
{
    st__list_init(&stacks->pools);
    st__list_init(&stacks->chunks);
    st__list_init(&stacks->spare_chunks);
    st__guards_init(&stacks->guards);
    st__stack_scanner_init(&stacks->scanner);
    add_count(&large_guard_limit, VP_STACK_COUNT);
    stacks->seed = (unsigned)st__get_monotonic_time();
    add_pool(stacks, &stacks->default_pool, ST__DEFAULT_STACK_SIZE);
}

void st__stacks_destroy(struct st__stacks *stacks)
{
    free_chunks(&stacks->chunks);
    free_chunks(&stacks->spare_chunks);
    st__guards_destroy(&stacks->guards);
    add_count(&large_guard_limit, -VP_STACK_COUNT);
    st__list_remove(&stacks->default_pool.link);
    ST__FOR_EACH (link, &stacks->pools)
        free(ST__CONTAINER_OF(link, struct st__pool, link));
}

/* ---- Locked memory ---- */

/* Frees what mlockall() has populated in `chunk`, except for its initialized stacks. */
static void adapt_chunk_to_mlockall(struct st__chunk *chunk)
{
    chunk->is_locked = true;
    if (!has_gaps(chunk))
        mlock2(chunk->base, chunk->slot_count * chunk->slot_size, MLOCK_ONFAULT);
    for (size_t i = 0; i < chunk->slot_count; i++) {
        char *const bottom = get_slot_bottom(chunk, i);

        if (i >= chunk->initialized_count || is_decommitted(chunk, i))
            st__discard_pages(bottom - chunk->guard_size, bottom + chunk->pool->span_size);
        else if (chunk->guards[i].state != ST__GUARD_MARKER)
            st__discard_pages(bottom - chunk->guard_size, bottom);
    }
    discard_metadata(chunk, chunk->initialized_count, ST__MAX_SLOT_COUNT);
}

void st__stacks_adapt_to_mlockall(struct st__stacks *stacks)
{
    if (st__list_is_empty(&stacks->chunks))
        return;

    /* The first chunk holds the idle thread, so it is never released. */
    char *const page =
        (char *)ST__CONTAINER_OF(stacks->chunks.next, struct st__chunk, link)->threads +
        UNUSED_PAGE_OFFSET;

    /* A debugger's read also makes the page resident, but MADV_DONTNEED fails only if locked. */
    if (!st__is_page_resident(page) || madvise(page, 1, MADV_DONTNEED) == 0 ||
        !st__discard_pages(page, page + sysconf(_SC_PAGESIZE)))
        return;
    ST__FOR_EACH (link, &stacks->chunks)
        adapt_chunk_to_mlockall(ST__CONTAINER_OF(link, struct st__chunk, link));
    ST__FOR_EACH (link, &stacks->spare_chunks)
        discard_metadata(ST__CONTAINER_OF(link, struct st__chunk, link), 0, ST__MAX_SLOT_COUNT);
}

/* Populates the stack's size. The additional page for cache coloring is locked on first use. */
static void populate_stack(const struct _st_thread *thread)
{
    char *const bottom = st__stack_get_bottom(thread);

    st__populate_pages(bottom + sysconf(_SC_PAGESIZE), bottom + st__stack_get_size(thread));
}

/* ---- Stacks ---- */

static size_t find_uninitialized_slot(const struct st__chunk *chunk)
{
    size_t word_index = 0;

    if (chunk->decommitted_count == 0)
        return chunk->initialized_count;
    while (chunk->decommitted_bitmap[word_index] == 0)
        word_index++;
    return word_index * 64 + (size_t)__builtin_ctzll(chunk->decommitted_bitmap[word_index]);
}

/* Initializes a slot of `pool` and appends it to pool->cold. Returns 0 or -1. */
static int add_stack(struct st__stacks *stacks, struct st__pool *pool)
{
    while (st__list_is_empty(&pool->partial_chunks) && !map_chunk(stacks, pool))
        if (!is_address_space_limited() || !shrink_large_guards(stacks))
            return -1;

    struct st__chunk *const chunk =
        ST__CONTAINER_OF(pool->partial_chunks.next, struct st__chunk, partial_link);
    const size_t index = find_uninitialized_slot(chunk);
    st_thread_t thread = &chunk->threads[index];

    /* Programs usually call mlockall() at startup. Later, map_chunk() or trimming notices it. */
    if (&chunk->link == stacks->chunks.next)
        st__stacks_adapt_to_mlockall(stacks);
    *thread =
        (struct _st_thread){.vp = ST__CONTAINER_OF(stacks, struct st__vp, stacks), .chunk = chunk};
    if (!st__guard_install(thread))
        return -1;
    if (chunk->guard_size == ST__LARGE_GUARD_SIZE)
        add_count(&large_guard_count, 1);
    if (index == chunk->initialized_count) {
        chunk->initialized_count++;
    } else {
        chunk->decommitted_bitmap[index / 64] &= ~(UINT64_C(1) << index % 64);
        chunk->decommitted_count--;
    }
    if (chunk->initialized_count - chunk->decommitted_count == chunk->slot_count)
        st__list_detach(&chunk->partial_link);
    st__list_append(&pool->cold, &thread->link);
    return 0;
}

/* Cache coloring: stack tops with equal page offsets would map to the same few cache sets. */
static void set_stack_top(st_thread_t thread)
{
    size_t color = (size_t)(thread - thread->chunk->threads);

    if (st__stacks_randomized)
        color = (size_t)rand_r(&thread->vp->stacks.seed);
    thread->top = st__stack_get_bottom(thread) + st__stack_get_size(thread) -
                  color % COLOR_COUNT * ST__CACHE_LINE;
}

st_thread_t st__stack_find_free(struct st__stacks *stacks, size_t size)
{
    struct st__pool *const pool = size ? get_or_create_pool(stacks, size) : &stacks->default_pool;

    if (!pool)
        return st__fail_null(ENOMEM);

    struct st__link *const list = st__list_is_empty(&pool->warm) ? &pool->cold : &pool->warm;

    if (st__list_is_empty(list) && add_stack(stacks, pool) < 0)
        return st__fail_null(ENOMEM);

    st_thread_t thread = ST__CONTAINER_OF(list->prev, struct _st_thread, link);

    if (list == &pool->cold && thread->chunk->is_locked)
        populate_stack(thread);
    set_stack_top(thread);
    return thread;
}

char *st__stack_get_bottom(const struct _st_thread *thread)
{
    return get_slot_bottom(thread->chunk, (size_t)(thread - thread->chunk->threads));
}

size_t st__stack_get_size(const struct _st_thread *thread)
{
    return thread->chunk->pool->span_size;
}

bool st__stack_contains(const struct _st_thread *thread, const void *address)
{
    return (uintptr_t)address - (uintptr_t)st__stack_get_bottom(thread) <
           st__stack_get_size(thread);
}

struct st__memory_range st__stack_get_range(const struct _st_thread *thread)
{
    return (struct st__memory_range){st__stack_get_bottom(thread), st__stack_get_size(thread)};
}

struct st__debug_info *st__get_debug_info(const struct _st_thread *thread)
{
    const struct st__chunk *const chunk = thread->chunk;

    return chunk ? &chunk->debug_infos[thread - chunk->threads]
                 : &thread->vp->primordial_debug_info;
}

int st_randomize_stacks(int on)
{
    return atomic_exchange(&st__stacks_randomized, on != 0);
}

st_thread_t st__stack_find_by_guard(const struct st__stacks *stacks, const void *address)
{
    ST__FOR_EACH (link, &stacks->chunks) {
        const struct st__chunk *const chunk = ST__CONTAINER_OF(link, struct st__chunk, link);
        const size_t offset = (uintptr_t)address - (uintptr_t)chunk->base;
        const size_t index = offset / chunk->slot_size;

        if (index < chunk->initialized_count && !is_decommitted(chunk, index) &&
            (uintptr_t)get_slot_bottom(chunk, index) - 1 - (uintptr_t)address < chunk->guard_size)
            return &chunk->threads[index];
    }
    return nullptr;
}

void st__stacks_visit(const struct st__stacks *stacks, void (*visit)(st_thread_t, void *),
                      void *context)
{
    ST__FOR_EACH (link, &stacks->chunks) {
        const struct st__chunk *const chunk = ST__CONTAINER_OF(link, struct st__chunk, link);

        for (unsigned i = 0; i < chunk->initialized_count; i++)
            if (chunk->threads[i].state != ST__FREE)
                visit(&chunk->threads[i], context);
    }
}

/* Counts the resident bytes of slot_count adjacent slots, from the stack of slot `index` on. */
static size_t count_resident_bytes(const struct st__chunk *chunk, size_t index, size_t slot_count)
{
    const size_t page_size = (size_t)sysconf(_SC_PAGESIZE);
    const size_t slot_pages = chunk->slot_size / page_size,
                 span_pages = chunk->pool->span_size / page_size;
    const size_t page_count = (slot_count - 1) * slot_pages + span_pages;
    unsigned char residency[2048];
    size_t count = 0, page_index = 0;

    for (size_t page_offset = 0; page_offset < page_count; page_offset += sizeof residency) {
        const size_t batch_size = st__min(page_count - page_offset, sizeof residency);

        if (mincore(get_slot_bottom(chunk, index) + page_offset * page_size, batch_size * page_size,
                    residency) < 0)
            break;
        /* The kernel may count a guard's marker as a page. */
        for (size_t i = 0; i < batch_size;
             i++, page_index = page_index + 1 < slot_pages ? page_index + 1 : 0)
            count += (residency[i] & 1) && page_index < span_pages;
    }
    return count * page_size;
}

void st__stacks_measure(const struct st__stacks *stacks, size_t *mapped, size_t *resident)
{
    ST__FOR_EACH (link, &stacks->chunks) {
        const struct st__chunk *const chunk = ST__CONTAINER_OF(link, struct st__chunk, link);
        const size_t mapped_size = chunk->guard_size + chunk->pool->span_size;
        const size_t step = has_gaps(chunk) ? 1 : chunk->initialized_count;

        *mapped += chunk->slot_count * mapped_size;
        for (size_t i = 0; i < chunk->initialized_count; i += step)
            *resident += count_resident_bytes(chunk, i, step);
    }
}

/* ---- Trimming ---- */

/* Returns true if no slot is allocated in the group that starts at slot `first`. */
static bool is_group_free(const struct st__chunk *chunk, size_t first)
{
    for (size_t i = first; i < st__min(first + GROUP_SLOT_COUNT, chunk->initialized_count); i++)
        if (!is_decommitted(chunk, i) && chunk->threads[i].state != ST__FREE)
            return false;
    return true;
}

/*
 * Returns true if a new mapping over some slots of `chunk` would merge with the rest. One that a
 * fork has copied never merges. The few chunks with large guards have no need.
 */
static bool can_remap_slots(const struct st__chunk *chunk)
{
    return chunk->slot_size == ST__GUARD_SIZE + chunk->pool->span_size &&
           chunk->fork_count == st__fork_count &&
           chunk->is_locked == st__are_new_mappings_populated();
}

/*
 * Decommits the run of free groups around the one that starts at slot `first`. Only replacing the
 * mapping frees page tables on every kernel, and only those that the new mapping covers entirely,
 * so the run includes groups that are decommitted already. Returns the number of other slots.
 */
static size_t decommit_slots(struct st__chunk *chunk, size_t first)
{
    size_t end = first + GROUP_SLOT_COUNT;
    const unsigned previous_count = chunk->decommitted_count;

    while (first > 0 && is_group_free(chunk, first - GROUP_SLOT_COUNT))
        first -= GROUP_SLOT_COUNT;
    while (end < chunk->initialized_count && is_group_free(chunk, end))
        end += GROUP_SLOT_COUNT;
    end = st__min(end, chunk->initialized_count);

    char *const start = chunk->base + first * chunk->slot_size;
    const size_t size = (end - first) * chunk->slot_size;

    if (!st__map_sparse(start, size, STACK_MAP_FLAGS | MAP_FIXED, chunk->is_locked))
        return 0;
    st__sanitize_mark_inaccessible(start, size);
    for (size_t i = first; i < end; i++) {
        if (is_decommitted(chunk, i))
            continue;
        st__list_remove(&chunk->threads[i].link);
        st__guard_release(&chunk->threads[i]);
        chunk->decommitted_bitmap[i / 64] |= UINT64_C(1) << i % 64;
        chunk->decommitted_count++;
    }
    discard_metadata(chunk, first, end == chunk->initialized_count ? ST__MAX_SLOT_COUNT : end);
    if (st__list_is_empty(&chunk->partial_link))
        st__list_append(&chunk->pool->partial_chunks, &chunk->partial_link);
    return chunk->decommitted_count - previous_count;
}

/*
 * Frees the memory of the warm `stack`, and of the free slots around it. Returns the number of
 * stacks, or 0 if another OS thread holds the registry and may be reading them.
 */
static size_t trim_free_stack(struct st__stacks *stacks, st_thread_t stack)
{
    struct st__chunk *const chunk = stack->chunk;
    const size_t first = (size_t)(stack - chunk->threads) / GROUP_SLOT_COUNT * GROUP_SLOT_COUNT;
    size_t trimmed_count = 0;

    if (chunk->allocated_count == 0 || (is_group_free(chunk, first) && can_remap_slots(chunk))) {
        if (!st__registry_trylock())
            return 0;
        if (chunk->allocated_count == 0) {
            release_chunk(stacks, chunk);
            trimmed_count = TRIM_BATCH_COUNT;
        } else {
            trimmed_count = decommit_slots(chunk, first);
        }
        st__registry_unlock();
    }
    if (trimmed_count > 0)
        return trimmed_count;

    char *const bottom = st__stack_get_bottom(stack);

    st__discard_pages(bottom, bottom + st__stack_get_size(stack));
    st__list_remove(&stack->link);
    st__list_append(&chunk->pool->cold, &stack->link);
    return 1;
}

/* Returns the time until `pool` needs trimming again, as st__stacks_trim() does. */
static st_utime_t trim_pool(struct st__stacks *stacks, struct st__pool *pool, st_utime_t now)
{
    for (size_t total_count = 0; !st__list_is_empty(&pool->warm);) {
        st_thread_t oldest = ST__CONTAINER_OF(pool->warm.next, struct _st_thread, link);

        if (now < oldest->state_time + TRIM_DELAY_US)
            return oldest->state_time + TRIM_DELAY_US - now;
        if (total_count >= TRIM_BATCH_COUNT)
            return 0;

        const size_t trimmed_count = trim_free_stack(stacks, oldest);

        if (trimmed_count == 0)
            return RETRY_INTERVAL_US;
        total_count += trimmed_count;
    }
    return ST_UTIME_NO_TIMEOUT;
}

st_utime_t st__stacks_trim(struct st__stacks *stacks, st_utime_t now)
{
    st_utime_t timeout =
        st__trim_parked_stacks(ST__CONTAINER_OF(stacks, struct st__vp, stacks), now);

    st__guards_rebalance(&stacks->guards);
    ST__FOR_EACH (link, &stacks->pools) {
        const st_utime_t pool_timeout =
            trim_pool(stacks, ST__CONTAINER_OF(link, struct st__pool, link), now);

        if (pool_timeout == 0)
            return 0;
        timeout = st__min(timeout, pool_timeout);
    }
    return timeout;
}
