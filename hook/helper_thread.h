/*
 * Helper threads, for a call that can block indefinitely and has no poll event. Each call gets its
 * own OS thread: in a bounded pool, waiters for a lock could starve the job that releases it.
 */
#ifndef ST_HOOK_HELPER_THREAD_H
#define ST_HOOK_HELPER_THREAD_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/*
 * Runs `function(arg)` on a new OS thread with all signals blocked, and parks until it returns. If
 * the wait is aborted or the VP is destroyed, cancels that thread with pthread_cancel() and joins
 * it. Errors: ECANCELED, the wait was aborted; ECHILD, the caller is now in the child of a fork;
 * EAGAIN, no thread or descriptor was available, so `function` did not run.
 */
int st__run_on_helper_thread(void (*function)(void *arg), void *arg,
                             const struct st__wait_type *wait_type);

#pragma GCC visibility pop

#endif
