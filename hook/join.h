/* Waiting for an OS thread from a hooked thread. Each function returns an error number. */
#ifndef ST_HOOK_JOIN_H
#define ST_HOOK_JOIN_H

#include "lock_wait.h"

#pragma GCC visibility push(hidden)

/* pthread_clockjoin_np(). Fails with ESRCH in a child that is forked during the wait. */
int st__join_os_thread(pthread_t thread, void **result, struct st__deadline deadline);

/*
 * Starts start(arg) on a joinable OS thread with signals blocked. Such a proxy makes a blocking
 * libc call whose end would wake no green thread, such as a wait for another process.
 */
int st__start_proxy_thread(pthread_t *thread, void *(*start)(void *arg), void *arg);

#pragma GCC visibility pop

#endif
