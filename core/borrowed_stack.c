/* The switches between one thread's stacks that must save C++ exceptions or notify a sanitizer. */
#include "borrowed_stack.h"

#include "observed_switch.h"

/* Starts `entry` on `stack`, or resumes `context` if `stack` is nullptr. */
static int switch_stack(void **save, void *const *context, int result, st_thread_t stack,
                        struct st__resumption (*entry)(void *), void *arg)
{
    struct st__vp *const vp = st__vp;
    const struct st__exceptions exceptions = *vp->exceptions;

    *vp->exceptions = (struct st__exceptions){};
    if (vp->has_switch_observer)
        st__begin_observed_switch(vp, save, vp->current);
    if (stack)
        result = st__md_start(save, stack->top, entry, arg);
    else
        result = st__md_transfer(save, context, result);
    if (vp->has_switch_observer)
        st__sanitize_end_switch();
    *vp->exceptions = exceptions;
    return result;
}

int st__start_borrowed_stack(st_thread_t stack, struct st__resumption (*entry)(void *), void *arg)
{
    stack->id = st__vp->current->id;
    return switch_stack(&stack->resumer_context, nullptr, 0, stack, entry, arg);
}

int st__transfer_slow_path(void **save, void *const *context, int result)
{
    return switch_stack(save, context, result, nullptr, nullptr, nullptr);
}
