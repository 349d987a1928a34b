/*
 * LeakSanitizer: makes it scan the live frames of each suspended stack, and no dead frames, whose
 * stale pointers would hide leaks.
 */
#include "core/libc.h"
#include "tools.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* NOLINTBEGIN(clang-analyzer-core.CallAndMessage): see ST__WEAK_SYMBOL. */
void lsan_add_root(const void *start, size_t size) ST__WEAK_SYMBOL(__lsan_register_root_region);
void lsan_remove_root(const void *start, size_t size)
    ST__WEAK_SYMBOL(__lsan_unregister_root_region);

/*
 * Each root region costs a read of /proc/self/maps in every check, and a linear search to remove.
 * Beyond this count, a stack's live words are copied to the heap instead.
 */
constexpr int MAX_STACK_ROOT_COUNT = 256;

static atomic_int stack_root_count;

/* Shared by all VPs. While a stack is listed, its `context`, `top` and `fake_stack` stay valid. */
static struct st__link copied_stacks = {&copied_stacks, &copied_stacks};
static pthread_mutex_t copies_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_copies(void)
{
    st__libc.pthread_mutex_lock(&copies_lock);
}

static void unlock_copies(void)
{
    pthread_mutex_unlock(&copies_lock);
}

bool st__has_lsan(void)
{
    return lsan_add_root != nullptr;
}

/* ---- Root regions ---- */

void st__sanitize_add_root(const void *start, size_t size)
{
    if (lsan_add_root)
        lsan_add_root(start, size);
}

void st__sanitize_remove_root(const void *start, size_t size)
{
    if (lsan_remove_root)
        lsan_remove_root(start, size);
}

static void add_stack_root(struct st__memory_range *root, const char *start, const char *end)
{
    *root = (struct st__memory_range){start, (size_t)(end - start)};
    lsan_add_root(root->bottom, root->size);
    stack_root_count++;
}

static void remove_stack_root(struct st__memory_range *root)
{
    if (root->bottom) {
        lsan_remove_root(root->bottom, root->size);
        stack_root_count--;
    }
    root->bottom = nullptr;
}

/* ---- Heap copies ---- */

struct word_collector {
    const char *fake_start, *fake_end; /* the bounds of the fake frames found */
    uintptr_t *words;
    size_t count, capacity; /* non-zero words beyond `capacity` are counted but not stored */
};

[[gnu::no_sanitize_address]] static void collect_words(struct word_collector *collector,
                                                       const void *start, const void *end)
{
    for (const volatile uintptr_t *word = start; word < (const uintptr_t *)end; word++) {
        if (*word && collector->count < collector->capacity)
            collector->words[collector->count] = *word;
        collector->count += *word != 0;
    }
}

/* Locals may be in AddressSanitizer's fake frames, which are scanned only for the running stack. */
[[gnu::no_sanitize_address]] static void
collect_fake_frames(struct word_collector *collector, const struct st__sanitized_stack *state)
{
    void *const fake_stack = state->fake_stack;

    for (const char *word = state->context; fake_stack && word < state->top;
         word += sizeof(void *)) {
        const struct st__memory_range frame =
            st__asan_find_fake_frame(fake_stack, *(void *const *)word);

        if (!frame.bottom)
            continue;

        const char *const end = frame.bottom + frame.size;

        if (!collector->fake_start || frame.bottom < collector->fake_start)
            collector->fake_start = frame.bottom;
        if (end > collector->fake_end)
            collector->fake_end = end;
        collect_words(collector, frame.bottom, end);
    }
}

static void collect_live_words(struct word_collector *collector,
                               const struct st__sanitized_stack *state)
{
    collect_fake_frames(collector, state);
    collect_words(collector, state->context, state->top);
}

static void update_copy(struct st__sanitized_stack *state)
{
    struct word_collector counter = {};

    collect_live_words(&counter, state);
    free(state->copy);
    state->copy = calloc(counter.count + 1, sizeof *state->copy);
    if (state->copy)
        collect_live_words(
            &(struct word_collector){.words = state->copy, .capacity = counter.count}, state);
}

/* Precedes the leak check at exit: other threads may have written to a stack since its copy. */
static void update_all_copies(void)
{
    lock_copies();
    ST__FOR_EACH (link, &copied_stacks)
        update_copy(ST__CONTAINER_OF(link, struct st__sanitized_stack, link));
    unlock_copies();
}

static void install_process_handlers(void)
{
    pthread_atfork(lock_copies, unlock_copies, unlock_copies);
    atexit(update_all_copies);
}

void st__lsan_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (lsan_add_root)
        st__libc.pthread_once(&once, install_process_handlers);
}

/* ---- Stacks ---- */

void st__lsan_unregister_stack(struct st__sanitized_stack *state)
{
    remove_stack_root(&state->root);
    remove_stack_root(&state->fake_root);
    if (!state->link.next)
        return;
    lock_copies();
    st__list_remove(&state->link);
    unlock_copies();
    free(state->copy);
    state->copy = nullptr;
    state->link.next = nullptr;
}

void st__lsan_suspend_stack(struct st__sanitized_stack *state, struct st__memory_range range)
{
    struct word_collector collector = {};

    st__lsan_unregister_stack(state);
    /* Without AddressSanitizer the OS thread's stack has no known range, but is always scanned. */
    if (!lsan_add_root || !st__range_contains(range, state->context))
        return;
    state->top = range.bottom + range.size;
    if (stack_root_count >= MAX_STACK_ROOT_COUNT) {
        update_copy(state);
        lock_copies();
        st__list_append(&copied_stacks, &state->link);
        unlock_copies();
        return;
    }
    add_stack_root(&state->root, state->context, state->top);
    collect_fake_frames(&collector, state);
    if (collector.fake_start) /* the dead frames in this range are poisoned, and so are skipped */
        add_stack_root(&state->fake_root, collector.fake_start, collector.fake_end);
}

/* LeakSanitizer finds the running stack by itself only through AddressSanitizer's annotations. */
void st__lsan_resume_stack(const struct _st_thread *stack)
{
    struct st__sanitized_stack *const state = st__get_sanitized_stack(stack);

    st__lsan_unregister_stack(state);
    if (lsan_add_root && !st__has_asan() && stack->chunk) {
        const struct st__memory_range range = st__stack_get_range(stack);

        add_stack_root(&state->root, range.bottom, range.bottom + range.size);
    }
}
/* NOLINTEND(clang-analyzer-core.CallAndMessage) */
