/*
 * Trims the stacks of parked threads. The context switch records nothing for this, so the idle
 * thread scans the thread records, in passes of short batches.
 *
 * A discovery pass follows TRIM_DELAY_US after any thread has run, and finds out when each chunk's
 * next thread is due. Other passes visit only the chunks that are due. So a VP whose threads all
 * stay parked stops scanning, and without page faults it scans only the chunks that are in use.
 */
#include "parked_stacks.h"

#include "core/debug/unwind.h"
#include "mapping.h"
#include "vp.h"

#include <sys/mman.h>
#include <sys/resource.h>

/* A thread is trimmed after it has been parked for between the first and the sum of these. */
constexpr st_utime_t TRIM_DELAY_US = 3'250'000;
constexpr st_utime_t PASS_INTERVAL_US = 500'000;

/* The delay of a thread that was trimmed twice within this time: it needs its pages regularly. */
constexpr st_utime_t BACKOFF_DELAY_US = 30'000'000;

constexpr st_utime_t BATCH_DURATION_US = 250;    /* several times the cost of open_images() */
constexpr st_utime_t RETRY_INTERVAL_US = 10'000; /* after a blocked batch */
constexpr size_t MAX_DISCARD_SIZE = 2 << 20;     /* takes less than BATCH_DURATION_US */
constexpr size_t RED_ZONE_SIZE = 128;            /* x86-64's; the other ABIs have none */
constexpr size_t MINIMAL_PAGE_COUNT = 2;         /* a few frames can straddle a page boundary */

/* What the trims between two polls share. No thread runs meanwhile, so it stays valid. */
struct batch {
    size_t page_size;
    st_utime_t deadline;
    bool is_blocked;           /* by a dump, or for lack of memory */
    struct st__images *images; /* opened on first use */
    const char *window_start;  /* `residency` describes window_size bytes from here */
    size_t window_size;
    unsigned char residency[1024];
};

/* ---- One stack ---- */

/* Reads the residency of as much of [start, end) as batch->residency holds. */
static bool read_window(struct batch *batch, char *start, const char *end)
{
    const size_t size = st__min((size_t)(end - start), sizeof batch->residency * batch->page_size);

    batch->window_start = start;
    batch->window_size = mincore(start, size, batch->residency) == 0 ? size : 0;
    return batch->window_size > 0;
}

/*
 * Returns the first resident page in [page, end), or nullptr. Reads ahead as far as `limit`, for
 * the following stacks. That fails across a gap in the chunk, and in an emulator across a guard.
 */
static char *find_resident_page(struct batch *batch, char *page, const char *end, const char *limit)
{
    for (; page < end; page += batch->page_size) {
        if ((uintptr_t)page - (uintptr_t)batch->window_start >= batch->window_size &&
            !read_window(batch, page, limit) && !read_window(batch, page, end))
            return nullptr;
        if (batch->residency[(size_t)(page - batch->window_start) >>
                             __builtin_ctzl(batch->page_size)] &
            1)
            return page;
    }
    return nullptr;
}

/*
 * Opens batch->images, or sets batch->is_blocked. The registry's lock keeps another VP from forking
 * while dl_iterate_phdr() holds the loader's, which would stay locked in the child.
 */
static bool open_images(struct batch *batch)
{
    if (!batch->images && st__registry_trylock()) {
        batch->images = st__images_open(false);
        st__registry_unlock();
        batch->deadline = st__get_monotonic_time() + BATCH_DURATION_US;
    }
    batch->is_blocked = !batch->images;
    return !batch->is_blocked;
}

/*
 * Returns true if the frames from `context` lead to the entry of `stack`. Otherwise the thread may
 * be on a stack of the program's own (makecontext, sigaltstack) that is a local array, with live
 * frames below it.
 */
static bool is_innermost_context(const struct batch *batch, const struct _st_thread *stack,
                                 const void *context)
{
    const uintptr_t address = (uintptr_t)context;
    struct st__unwind_cursor cursor = {.images = batch->images,
                                       .low = address,
                                       .high = (uintptr_t)stack->top,
                                       .is_return_address = true};
    enum st__step_result result;

    cursor.registers = (struct st__registers){
        .pc = st__read_stack_word(&cursor, address + ST__CONTEXT_PC * sizeof address) &
              ST__ADDRESS_MASK,
        .sp = address + ST__CONTEXT_SIZE * sizeof address,
        .fp = st__read_stack_word(&cursor, address + ST__CONTEXT_FP * sizeof address),
    };
    while ((result = st__unwind_step(&cursor)) == ST__STEP_CALLER)
        continue;
    return result == ST__STEP_OUTERMOST && cursor.registers.sp == (uintptr_t)stack->top;
}

enum trim_result { NOTHING_RESIDENT, TRIMMED, INCOMPLETE };

/* Discards the pages of `stack` below `context`. `limit`, if not nullptr, bounds read-ahead. */
static enum trim_result trim_stack(struct batch *batch, const struct _st_thread *stack,
                                   char *context, const char *limit)
{
    if (!st__stack_contains(stack, context))
        return NOTHING_RESIDENT;

    char *const end =
        context - RED_ZONE_SIZE - ((uintptr_t)context - RED_ZONE_SIZE) % batch->page_size;
    char *const start =
        find_resident_page(batch, st__stack_get_bottom(stack), end, limit ? limit : end);

    if (!start)
        return NOTHING_RESIDENT;
    if (!open_images(batch))
        return INCOMPLETE;

    const size_t size = st__min((size_t)(end - start), MAX_DISCARD_SIZE);

    /* The advice fails on locked memory, which must stay resident. Failures back off too. */
    if (!is_innermost_context(batch, stack, context) || madvise(start, size, MADV_DONTNEED) < 0 ||
        start + size == end)
        return TRIMMED;
    batch->window_size = 0;
    return INCOMPLETE;
}

/* ---- One thread ---- */

static void record_trim(struct st__trim_history *history, const struct _st_thread *thread,
                        st_utime_t now)
{
    *history = (struct st__trim_history){
        .time = now,
        .thread_id = (uint32_t)thread->id,
        .is_repeated =
            history->thread_id == (uint32_t)thread->id && now - history->time < BACKOFF_DELAY_US,
    };
}

/* Returns when the thread in slot `index` is due, or ST_UTIME_NO_TIMEOUT if it is not parked. */
static st_utime_t get_due_time(const struct st__chunk *chunk, size_t index)
{
    const struct _st_thread *const thread = &chunk->threads[index];
    const struct st__trim_history *const history = &chunk->trim_histories[index];

    if (thread->state != ST__PARKED)
        return ST_UTIME_NO_TIMEOUT;
    return thread->state_time + (history->is_repeated && history->thread_id == (uint32_t)thread->id
                                     ? BACKOFF_DELAY_US
                                     : TRIM_DELAY_US);
}

static bool needs_trim(const struct st__chunk *chunk, size_t index, st_utime_t now)
{
    const st_utime_t due_time = get_due_time(chunk, index);

    return due_time > chunk->scan.time && due_time <= now;
}

/* Trims each stack of the thread in slot `index`. Returns false if it must be called again. */
static bool trim_thread(struct batch *batch, const struct st__chunk *chunk, size_t index,
                        st_utime_t now)
{
    const struct _st_thread *const thread = &chunk->threads[index];
    const bool reads_ahead =
        index + 1 < chunk->initialized_count && needs_trim(chunk, index + 1, now);
    char *context = thread->context;
    enum trim_result result = NOTHING_RESIDENT;

    for (const struct _st_thread *stack = thread;;) {
        const struct _st_thread *const borrowed = stack->borrowed_stack;
        const char *const limit = reads_ahead && !borrowed
                                      ? chunk->base + chunk->initialized_count * chunk->slot_size
                                      : nullptr;
        const enum trim_result stack_result =
            trim_stack(batch, borrowed ? borrowed : thread, context, limit);

        if (stack_result == INCOMPLETE)
            return false;
        if (stack_result == TRIMMED)
            result = TRIMMED;
        if (!borrowed)
            break;
        context = borrowed->resumer_context;
        stack = borrowed;
    }
    if (result == TRIMMED)
        record_trim(&chunk->trim_histories[index], thread, now);
    return true;
}

/* ---- Passes ---- */

/* Sets chunk->scan, once every thread that was due by `now` has been trimmed. */
static void finish_chunk(const struct batch *batch, struct st__chunk *chunk, st_utime_t now)
{
    struct st__chunk_scan scan = {.time = now, .due_time = ST_UTIME_NO_TIMEOUT, .is_minimal = true};

    for (size_t i = 0; i < chunk->initialized_count; i++) {
        const struct _st_thread *const thread = &chunk->threads[i];
        const st_utime_t due_time = get_due_time(chunk, i);
        const uintptr_t slot_end = (uintptr_t)chunk->base + (i + 1) * chunk->slot_size;

        if (due_time > now)
            scan.due_time = st__min(scan.due_time, due_time);
        /* A stack that was freed recently may be reused with its pages. */
        if (thread->state == ST__FREE)
            scan.is_minimal &= thread->state_time + TRIM_DELAY_US <= now;
        else
            scan.is_minimal &=
                due_time <= now && slot_end - (uintptr_t)thread->context <=
                                       MINIMAL_PAGE_COUNT * batch->page_size - RED_ZONE_SIZE;
    }
    chunk->scan = scan;
}

static bool is_batch_over(const struct batch *batch)
{
    return batch->is_blocked || st__get_monotonic_time() >= batch->deadline;
}

/* Continues the scan of `chunk` at scanner->slot_index. Returns false if the batch ends first. */
static bool scan_chunk(struct st__stack_scanner *scanner, struct batch *batch,
                       struct st__chunk *chunk)
{
    while (scanner->slot_index < chunk->initialized_count) {
        if (!needs_trim(chunk, scanner->slot_index, scanner->pass_time)) {
            scanner->slot_index++;
            continue;
        }
        scanner->slot_index += trim_thread(batch, chunk, scanner->slot_index, scanner->pass_time);
        if (is_batch_over(batch))
            return false;
    }
    finish_chunk(batch, chunk, scanner->pass_time);
    return true;
}

static bool needs_scan(const struct st__stack_scanner *scanner, const struct st__chunk *chunk)
{
    return chunk->scan.due_time <= scanner->pass_time ||
           (scanner->is_discovery && (scanner->has_new_faults || !chunk->scan.is_minimal));
}

/* Returns the time until the next batch, if the pass is not finished. */
ST__SLOW static st_utime_t run_batch(struct st__stacks *stacks)
{
    struct st__stack_scanner *const scanner = &stacks->scanner;
    struct batch batch = {.page_size = (size_t)sysconf(_SC_PAGESIZE),
                          .deadline = st__get_monotonic_time() + BATCH_DURATION_US};

    for (bool is_over = false; !is_over && scanner->cursor != &stacks->chunks;) {
        struct st__chunk *const chunk = ST__CONTAINER_OF(scanner->cursor, struct st__chunk, link);

        if (needs_scan(scanner, chunk)) {
            if (!scan_chunk(scanner, &batch, chunk))
                break;
            is_over = is_batch_over(&batch);
        }
        scanner->due_time = st__min(scanner->due_time, chunk->scan.due_time);
        st__stack_scanner_skip(scanner, scanner->cursor);
    }
    if (scanner->cursor == &stacks->chunks)
        scanner->cursor = nullptr;
    st__images_close(batch.images);
    return batch.is_blocked ? RETRY_INTERVAL_US : 0;
}

ST__SLOW static void start_pass(struct st__stacks *stacks, st_utime_t now)
{
    struct st__stack_scanner *const scanner = &stacks->scanner;
    struct rusage usage = {};

    scanner->pass_time = now;
    scanner->due_time = ST_UTIME_NO_TIMEOUT;
    scanner->cursor = stacks->chunks.next;
    scanner->is_discovery = scanner->discovery_time <= now;
    if (!scanner->is_discovery)
        return;
    scanner->discovery_time = ST_UTIME_NO_TIMEOUT;
    st__stacks_adapt_to_mlockall(stacks);

    /* Other OS threads write to stacks too. A kernel that counts no faults reports 0. */
    getrusage(RUSAGE_SELF, &usage);

    const long fault_count = usage.ru_minflt + usage.ru_majflt;

    scanner->has_new_faults = fault_count != scanner->fault_count || fault_count == 0;
    scanner->fault_count = fault_count;
}

void st__stack_scanner_init(struct st__stack_scanner *scanner)
{
    *scanner = (struct st__stack_scanner){.discovery_time = ST_UTIME_NO_TIMEOUT,
                                          .due_time = ST_UTIME_NO_TIMEOUT};
}

void st__stack_scanner_skip(struct st__stack_scanner *scanner, const struct st__link *chunk_link)
{
    if (scanner->cursor != chunk_link)
        return;
    scanner->cursor = chunk_link->next;
    scanner->slot_index = 0;
}

/* Returns the time from `now` until the next pass is due. */
static st_utime_t get_pass_timeout(const struct st__stack_scanner *scanner, st_utime_t now)
{
    st_utime_t time = st__min(scanner->discovery_time, scanner->due_time);

    if (time == ST_UTIME_NO_TIMEOUT)
        return ST_UTIME_NO_TIMEOUT;
    if (time < scanner->pass_time + PASS_INTERVAL_US)
        time = scanner->pass_time + PASS_INTERVAL_US;
    return time > now ? time - now : 0;
}

st_utime_t st__trim_parked_stacks(struct st__vp *vp, st_utime_t now)
{
    struct st__stack_scanner *const scanner = &vp->stacks.scanner;

    if (scanner->run_position != vp->run_queue.head) {
        scanner->run_position = vp->run_queue.head;
        scanner->discovery_time = st__min(scanner->discovery_time, now + TRIM_DELAY_US);
    }
    if (!scanner->cursor) {
        const st_utime_t timeout = get_pass_timeout(scanner, now);

        if (timeout > 0)
            return timeout;
        start_pass(&vp->stacks, now);
    }

    const st_utime_t batch_timeout = run_batch(&vp->stacks);

    return scanner->cursor ? batch_timeout : get_pass_timeout(scanner, now);
}
