/* What must precede a context switch while `vp->has_switch_observer` is set. */
#ifndef ST_OBSERVED_SWITCH_H
#define ST_OBSERVED_SWITCH_H

#include "guard.h"
#include "vp.h"

/*
 * Prepares a switch that stores its context in *save and resumes the innermost stack of `next`:
 * installs that stack's guard if it is absent, and notifies the sanitizers. The resumed side calls
 * st__sanitize_end_switch().
 */
[[gnu::always_inline]] static inline void
st__begin_observed_switch(const struct st__vp *vp, void *const *save, st_thread_t next)
{
    st_thread_t stack = next->borrowed_stack ? next->borrowed_stack : next;

    if (vp->stacks.guards.absent_count > 0 && stack->chunk)
        st__guard_ensure(stack);
    st__sanitize_begin_switch(save, next);
}

#endif
