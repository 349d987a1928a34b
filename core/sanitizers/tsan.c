/* ThreadSanitizer: a fiber for each stack, and happens-before annotations. */
#include "tools.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>

/* NOLINTBEGIN(clang-analyzer-core.CallAndMessage): see ST__WEAK_SYMBOL. */
void *tsan_get_current_fiber(void) ST__WEAK_SYMBOL(__tsan_get_current_fiber);
void *tsan_create_fiber(unsigned flags) ST__WEAK_SYMBOL(__tsan_create_fiber);
void tsan_destroy_fiber(void *fiber) ST__WEAK_SYMBOL(__tsan_destroy_fiber);
void tsan_switch_to_fiber(void *fiber, unsigned flags) ST__WEAK_SYMBOL(__tsan_switch_to_fiber);
void tsan_set_fiber_name(void *fiber, const char *name) ST__WEAK_SYMBOL(__tsan_set_fiber_name);
void tsan_release(void *object) ST__WEAK_SYMBOL(__tsan_release);
void tsan_acquire(void *object) ST__WEAK_SYMBOL(__tsan_acquire);
void tsan_begin_ignoring(const char *file, int line) ST__WEAK_SYMBOL(AnnotateIgnoreReadsBegin);
void tsan_end_ignoring(const char *file, int line) ST__WEAK_SYMBOL(AnnotateIgnoreReadsEnd);

/*
 * A fiber has its own shadow call stack, but costs up to a megabyte, and some versions allow only
 * 8,128. Beyond the first limit stacks share fibers, which mixes the outer frames of their reports.
 */
constexpr int MAX_PRIVATE_FIBER_COUNT = 1024;
constexpr unsigned STACKS_PER_SHARED_FIBER = 128;

constexpr unsigned SWITCH_WITHOUT_SYNC = 1; /* __tsan_switch_to_fiber_no_sync */

struct st__fiber {
    void *handle;
    unsigned refcount;
    unsigned remaining_stack_count; /* how many more stacks may be assigned to it */
    bool is_shared;
};

bool st__has_tsan(void)
{
    return tsan_create_fiber != nullptr;
}

void st__tsan_init(struct st__sanitizer *sanitizer)
{
    if (tsan_get_current_fiber)
        sanitizer->os_thread_fiber = tsan_get_current_fiber();
}

/* ---- Fibers ---- */

/* Returns the previous count. A stronger memory order would hide races between VPs. */
static int add_to_fiber_count(int delta)
{
    static atomic_int fiber_count;

    return atomic_fetch_add_explicit(&fiber_count, delta, memory_order_relaxed);
}

static struct st__fiber *acquire_fiber(struct st__sanitizer *sanitizer)
{
    struct st__fiber *fiber = sanitizer->shared_fiber;

    if (!fiber || add_to_fiber_count(0) < MAX_PRIVATE_FIBER_COUNT) {
        if (!(fiber = malloc(sizeof *fiber)))
            return nullptr;
        *fiber = (struct st__fiber){
            .handle = tsan_create_fiber(0),
            .remaining_stack_count = STACKS_PER_SHARED_FIBER,
            .is_shared = add_to_fiber_count(1) >= MAX_PRIVATE_FIBER_COUNT,
        };
        if (fiber->is_shared)
            sanitizer->shared_fiber = fiber;
    }
    fiber->refcount++;
    if (--fiber->remaining_stack_count == 0)
        sanitizer->shared_fiber = nullptr;
    return fiber;
}

void st__tsan_register_stack(struct st__sanitizer *sanitizer, const struct _st_thread *stack)
{
    if (tsan_create_fiber)
        st__get_sanitized_stack(stack)->fiber = acquire_fiber(sanitizer);
    st__sanitize_set_name(stack);
}

/*
 * ThreadSanitizer defers a signal until the fiber that received it next calls libc, which a fiber
 * that is being suspended or destroyed may never do. This is such a call, and blocks new signals.
 */
static void block_signals(sigset_t *previous_mask)
{
    sigset_t all_signals;

    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, previous_mask);
}

void st__tsan_unregister_stack(struct st__sanitizer *sanitizer, const struct _st_thread *stack)
{
    struct st__fiber *const fiber = st__get_sanitized_stack(stack)->fiber;
    sigset_t mask;

    if (!fiber || --fiber->refcount > 0)
        return;
    if (sanitizer->shared_fiber == fiber)
        sanitizer->shared_fiber = nullptr;
    block_signals(&mask);
    tsan_destroy_fiber(fiber->handle);
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    free(fiber);
    add_to_fiber_count(-1);
}

/*
 * A VP's threads never race. They synchronize through `sanitizer`, and not from fiber to fiber,
 * because after a fork ThreadSanitizer ignores all events of the fiber that forked.
 */
ST__IN_MID_SWITCH void st__tsan_switch_fiber(struct st__sanitizer *sanitizer,
                                             const struct st__fiber *fiber)
{
    sigset_t mask;

    if (!tsan_switch_to_fiber)
        return;
    block_signals(&mask);
    tsan_release(sanitizer);
    tsan_switch_to_fiber(fiber ? fiber->handle : sanitizer->os_thread_fiber, SWITCH_WITHOUT_SYNC);
    tsan_acquire(sanitizer);
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
}

/* For the same reason, the forking fiber must release its earlier accesses before the fork. */
void st__sanitize_fork(void)
{
    if (st__vp)
        st__sanitize_release(&st__vp->sanitizer);
}

void st__sanitize_set_name(const struct _st_thread *thread)
{
    const struct st__debug_info *const info = st__get_debug_info(thread);
    const struct st__fiber *const fiber = info->sanitized.fiber;

    if (fiber && !fiber->is_shared && info->named_thread_id == thread->id &&
        thread->state != ST__RESERVED)
        tsan_set_fiber_name(fiber->handle, info->name);
}

/* ---- Annotations ---- */

bool st__sanitize_allows_threads_after_fork(void)
{
    return !st__has_tsan();
}

void st__sanitize_release(void *object)
{
    if (tsan_release)
        tsan_release(object);
}

void st__sanitize_acquire(void *object)
{
    if (tsan_acquire)
        tsan_acquire(object);
}

void st__sanitize_begin_racy_reads(void)
{
    if (tsan_begin_ignoring)
        tsan_begin_ignoring(__FILE__, __LINE__);
}

void st__sanitize_end_racy_reads(void)
{
    if (tsan_end_ignoring)
        tsan_end_ignoring(__FILE__, __LINE__);
}
/* NOLINTEND(clang-analyzer-core.CallAndMessage) */
