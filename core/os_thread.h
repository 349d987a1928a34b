/* Creation of the library's OS threads, and futex waits. */
#ifndef ST_OS_THREAD_H
#define ST_OS_THREAD_H

#include "st.h"

#include <pthread.h>
#include <stdatomic.h>

/* Runs start(nullptr) on a new OS thread with asynchronous signals blocked. Errors: EAGAIN. */
int st__os_thread_start(pthread_t *thread, void *(*start)(void *unused));

/* The following preserve errno, and libst-hook does not intercept them. */

/* Blocks while *word equals `value`, until a wake or `timeout`. May return spuriously. */
void st__futex_wait(atomic_int *word, int value, st_utime_t timeout);
void st__futex_wake(atomic_int *word);

/* Blocks the calling OS thread for at most `duration` microseconds. */
void st__sleep_os_thread(st_utime_t duration);

#endif
