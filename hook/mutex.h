/* Mutex operations for condition variables and the C11 calls. Each returns an error number. */
#ifndef ST_HOOK_MUTEX_H
#define ST_HOOK_MUTEX_H

#include "lock_wait.h"

#pragma GCC visibility push(hidden)

int st__lock_mutex(pthread_mutex_t *mutex, struct st__deadline deadline, const void *caller);

/* pthread_mutex_unlock() that never switches. */
int st__unlock_mutex(pthread_mutex_t *mutex);

/* Records the calling green thread, if any, as the owner if `result` means that it has `mutex`. */
int st__record_mutex_owner(pthread_mutex_t *mutex, int result);

#pragma GCC visibility pop

#endif
