/* The process's thread pool, which runs offloaded jobs. */
#ifndef ST_THREAD_POOL_H
#define ST_THREAD_POOL_H

#include "job_queue.h"

/* Queues `job`, and wakes or starts a worker if none is searching. Errors: EAGAIN. */
int st__job_submit(struct st__job *job);

/* Removes `job` from its queue. Returns false if it has started. */
bool st__job_withdraw(struct st__job *job);

/* Sets the maximum number of workers to `limit`, and returns the previous limit. */
int st__workers_set_limit(int limit);

/* For pthread_atfork(). The child has no workers, and its queues are emptied. */
void st__workers_before_fork(void);
void st__workers_after_fork_in_parent(void);
void st__workers_after_fork_in_child(void);

#endif
