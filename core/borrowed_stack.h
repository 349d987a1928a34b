/*
 * Borrowed stacks: a thread can continue on a reserved stack and come back, as in a generator. The
 * scheduler treats it as one thread throughout. The stacks that a thread is on form a list:
 * thread->borrowed_stack is the innermost, and each one's borrowed_stack is the previous one, or
 * nullptr for the thread's own. Backtraces follow that list and each stack's resumer_context.
 */
#ifndef ST_BORROWED_STACK_H
#define ST_BORROWED_STACK_H

#include "vp.h"

/* Reserves a stack for `owner`. Backtraces name it after `body`. Errors: ENOMEM. */
static inline st_thread_t st__reserve_stack(size_t size, void *(*body)(void *), void *owner)
{
    st_thread_t stack = st__stack_acquire(st__vp, size);

    if (stack) {
        stack->start = body;
        stack->stack_owner = owner;
    }
    return stack;
}

/* Frees `stack`, which may be the running one until the next switch. */
static inline void st__unreserve_stack(st_thread_t stack)
{
    if (st__vp->has_switch_observer)
        st__sanitize_release_stack(stack);
    stack->borrowed_stack = nullptr;
    st__stack_release(st__vp, stack);
}

static inline void *st__get_stack_owner(const struct _st_thread *stack)
{
    return stack->stack_owner;
}

/* Returns the innermost stack of a thread, or the one before a borrowed stack, or nullptr. */
static inline st_thread_t st__get_borrowed_stack(const struct _st_thread *thread_or_stack)
{
    return thread_or_stack->borrowed_stack;
}

/* Makes `stack` the innermost stack of `thread`. The switch to it must follow. */
static inline void st__push_borrowed_stack(st_thread_t thread, st_thread_t stack)
{
    stack->borrowed_stack = thread->borrowed_stack;
    thread->borrowed_stack = stack;
}

/* Undoes that for `stack`, and for any stacks inside it. */
static inline void st__pop_borrowed_stack(st_thread_t thread, const struct _st_thread *stack)
{
    thread->borrowed_stack = stack->borrowed_stack;
}

/* Calls entry(arg) on `stack`, which was just pushed. Returns the `result` that suspends it. */
int st__start_borrowed_stack(st_thread_t stack, struct st__resumption (*entry)(void *), void *arg);

/* `entry` calls this first. It is ST__IN_MID_SWITCH, and ends by st__suspend_borrowed_stack(). */
ST__IN_MID_SWITCH static inline void st__begin_borrowed_stack(void)
{
    if (st__vp->has_switch_observer)
        st__sanitize_end_switch();
}

ST__SLOW int st__transfer_slow_path(void **save, void *const *context, int result);

static inline int st__transfer(void **save, void *const *context, int result)
{
    if (ST__UNLIKELY(st__switch_needs_slow_path(st__vp)))
        return st__transfer_slow_path(save, context, result);
    return st__md_transfer(save, context, result);
}

/* Switch to `stack` after a push, or from it after a pop. The other side receives `result`. */
static inline int st__resume_borrowed_stack(st_thread_t stack, int result)
{
    return st__transfer(&stack->resumer_context, &stack->context, result);
}

static inline int st__suspend_borrowed_stack(st_thread_t stack, int result)
{
    return st__transfer(&stack->context, &stack->resumer_context, result);
}

#endif
