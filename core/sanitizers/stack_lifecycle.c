/* Reports each stack's first entry, switches and release to the tools that are present. */
#include "tools.h"

/* From st_set_primordial_stack(), or from AddressSanitizer after the first switch. */
static thread_local struct st__memory_range primordial_range;

void st_set_primordial_stack(void *top, void *bottom)
{
    primordial_range = (struct st__memory_range){bottom, (uintptr_t)top - (uintptr_t)bottom};
}

static struct st__memory_range get_stack_range(const struct _st_thread *stack)
{
    return stack->chunk ? st__stack_get_range(stack) : primordial_range;
}

bool st__has_sanitizer(void)
{
    return st__has_asan() || st__has_lsan() || st__has_tsan() || st__is_under_valgrind();
}

static void register_vp(struct st__vp *vp)
{
    vp->sanitizer.current_stack = &vp->primordial;
    st__tsan_init(&vp->sanitizer);
    st__lsan_init();
}

static void register_stack(struct st__sanitizer *sanitizer, const struct _st_thread *stack)
{
    st__get_sanitized_stack(stack)->is_registered = true;
    st__valgrind_register_stack(stack);
    st__tsan_register_stack(sanitizer, stack);
}

static void unregister_stack(struct st__sanitizer *sanitizer, st_thread_t stack)
{
    struct st__sanitized_stack *const state = st__get_sanitized_stack(stack);

    st__lsan_unregister_stack(state);
    if (stack->state == ST__FREE)
        stack->result = nullptr; /* a stale pointer in the record would hide a leak */
    st__asan_unregister_stack(stack);
    st__tsan_unregister_stack(sanitizer, stack);
    st__valgrind_unregister_stack(stack);
    *state = (struct st__sanitized_stack){};
}

void st__sanitize_release_stack(st_thread_t stack)
{
    struct st__sanitizer *const sanitizer = &st__vp->sanitizer;

    if (!sanitizer->current_stack || !st__get_sanitized_stack(stack)->is_registered)
        return;
    if (stack == sanitizer->current_stack)
        sanitizer->is_release_pending = true;
    else
        unregister_stack(sanitizer, stack);
}

[[gnu::no_sanitize_address]] void st__sanitize_begin_switch(void *const *save, st_thread_t next)
{
    struct st__vp *const vp = st__vp;
    struct st__sanitizer *const sanitizer = &vp->sanitizer;
    st_thread_t stack = next->borrowed_stack ? next->borrowed_stack : next;

    if (!sanitizer->current_stack) {
        if (!st__has_sanitizer())
            return;
        register_vp(vp);
    }
    if (stack->chunk && !st__get_sanitized_stack(stack)->is_registered) {
        ST__PRESERVE_ERRNO
            register_stack(sanitizer, stack);
    }
    sanitizer->previous_stack = sanitizer->current_stack;
    sanitizer->saved_context = save;
    sanitizer->current_stack = stack;
    st__asan_begin_switch(st__get_sanitized_stack(sanitizer->previous_stack),
                          get_stack_range(stack));
}

/* The part of st__sanitize_end_switch() that follows the switch of ThreadSanitizer's fiber. */
[[gnu::no_sanitize_address]] static void finish_switch(struct st__sanitizer *sanitizer)
{
    st_thread_t previous = sanitizer->previous_stack, current = sanitizer->current_stack;
    struct st__sanitized_stack *const previous_state = st__get_sanitized_stack(previous);
    const struct st__memory_range range = st__asan_end_switch(st__get_sanitized_stack(current));

    sanitizer->previous_stack = nullptr;
    previous_state->context = *sanitizer->saved_context;
    if (!previous->chunk && st__range_contains(range, previous_state->context))
        primordial_range = range;
    if (sanitizer->is_release_pending)
        unregister_stack(sanitizer, previous);
    else if (previous != current)
        st__lsan_suspend_stack(previous_state, get_stack_range(previous));
    st__lsan_resume_stack(current);
    sanitizer->is_release_pending = false;
}

[[gnu::no_sanitize_address]] ST__IN_MID_SWITCH void st__sanitize_end_switch(void)
{
    struct st__sanitizer *const sanitizer = &st__vp->sanitizer;
    st_thread_t current = sanitizer->current_stack;

    if (!sanitizer->previous_stack)
        return;
    ST__PRESERVE_ERRNO {
        if (current != sanitizer->previous_stack)
            st__tsan_switch_fiber(sanitizer, st__get_sanitized_stack(current)->fiber);
        finish_switch(sanitizer);
    }
}

static void release_visited_stack(st_thread_t stack, void *)
{
    st__sanitize_release_stack(stack);
}

void st__sanitize_close(void)
{
    struct st__vp *const vp = st__vp;

    if (!vp->sanitizer.current_stack)
        return;
    /* pthread_exit() returns to the OS thread's stack without an annotated switch. */
    if (vp->sanitizer.current_stack != &vp->primordial) {
        vp->primordial.borrowed_stack = nullptr;
        st__sanitize_release_stack(vp->sanitizer.current_stack);
        st__sanitize_begin_switch(&vp->current->context, &vp->primordial);
        st__sanitize_end_switch();
    }
    st__stacks_visit(&vp->stacks, release_visited_stack, nullptr);
    vp->sanitizer.current_stack = nullptr;
}
