/* The link between signal handlers and the threads that are parked in pause() or sigsuspend(). */
#ifndef ST_HOOK_SIGNAL_WAIT_H
#define ST_HOOK_SIGNAL_WAIT_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/* Wakes the calling OS thread's such threads. It is async-signal-safe, and preserves errno. */
void st__wake_paused_threads(void);

#pragma GCC visibility pop

#endif
