/*
 * Blocking libc calls that park a thread instead of its VP, so that code written for pthreads can
 * run on State Threads: I/O, stdio, sleeps, locks, and waits for threads, children and signals.
 * Link with -lst-hook -lst. docs/hooks.md lists the calls, and the limits.
 *
 * A hooked call gives libc's results and errno, and can context switch wherever libc's could block,
 * even while the caller holds a pthread lock. It differs in three ways:
 *
 *   - In a cancelled thread it fails with ECANCELED instead of waiting, unless it cannot report
 *     that or would lose data. After a few such failures it sleeps briefly before it fails, so that
 *     a retry loop does not spin.
 *   - Neither st_thread_interrupt(), which stays pending, nor an OS signal interrupts it, unless it
 *     is a call that waits for signals.
 *   - A wait for I/O fails with EBADF if another thread of the VP closes its descriptor meanwhile.
 *
 * In a signal handler, the calls block as libc's do.
 */
#ifndef ST_HOOK_H
#define ST_HOOK_H

#include "st.h"

#ifdef __cplusplus
extern "C" {
#endif

/*
 * Enables hooks for the calling VP if `enable` is not 0, and disables them otherwise. They start
 * disabled, except that a VP started by st_vp_run() or by a server takes the setting of the VP that
 * starts it. Never switches. Returns the previous setting, 0 or 1. Errors: EPERM, there is no VP;
 * ENOTSUP, the process's calls do not reach libst-hook, or it has two copies of libst.
 */
int st_hook_enable(int enable);

/*
 * Bypasses hooks for the calling thread if `enable` is not 0: its calls go to libc, block the VP,
 * and never context switch. A new thread starts without a bypass. Returns the previous setting, 0
 * or 1; pass it back to end a nested bypass. Errors: EPERM, there is no VP.
 */
int st_hook_bypass(int enable);

#ifdef __cplusplus
}
#endif

#endif
