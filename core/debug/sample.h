/* Takes the backtrace of a VP's running thread from another OS thread, without interrupting it. */
#ifndef ST_DEBUG_SAMPLE_H
#define ST_DEBUG_SAMPLE_H

#include "core/vp.h"

#include <signal.h>
#include <stdio.h>

/* Few programs use it, debuggers pass it on silently, and its default action is to ignore it. */
enum { ST__SAMPLE_SIGNAL = SIGURG };

/* The VP writes these fields without synchronization, so the values may be stale. */
static inline uint64_t st__get_time_slice(const struct st__vp *vp)
{
    return __atomic_load_n(&vp->run_queue.head, __ATOMIC_RELAXED);
}

static inline st_thread_t st__get_running_thread(const struct st__vp *vp)
{
    return __atomic_load_n(&vp->current, __ATOMIC_RELAXED);
}

/*
 * Completes the current line of `out` with the state of `thread`, which runs in `time_slice`, and
 * adds its backtrace. Takes a few milliseconds. The caller holds the registry lock, which keeps
 * `vp` and its stacks mapped.
 */
void st__sample_thread(struct st__vp *vp, const struct _st_thread *thread, uint64_t time_slice,
                       FILE *out);

/* Unblocks ST__SAMPLE_SIGNAL in the calling OS thread, unless the program handles it. */
void st__unblock_sample_signal(void);

#endif
