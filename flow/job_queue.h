/* Offloaded jobs and their named queues. Unless noted, each function needs the pool's lock. */
#ifndef ST_JOB_QUEUE_H
#define ST_JOB_QUEUE_H

#include "core/runtime.h"

#include <stdatomic.h>

enum st__job_state {
    ST__JOB_QUEUED,
    ST__JOB_STARTED,
    ST__JOB_DONE,      /* `post` is being sent */
    ST__JOB_ABANDONED, /* the worker will release its argument and free it */
};

/* From malloc(). It leaves ST__JOB_QUEUED under the pool's lock, and ST__JOB_STARTED atomically. */
struct st__job {
    struct st__post post; /* to `inbox`, when it is done */
    struct st__inbox *inbox;
    struct st__link link; /* in its queue; before that, `next` links the submission stack */
    union {
        const char *queue_name; /* the caller's string, until st__jobs_enqueue_submissions() */
        struct st__job_queue *queue;
    };
    void (*run)(void *arg);
    void (*release)(void *arg);
    void *arg;
    atomic_int state;
    int error; /* errno, as `run` left it */
};

/* Push `job` on the submission stack, and test whether that has any job. Both are lock-free. */
void st__jobs_push_submission(struct st__job *job);
bool st__jobs_has_submissions(void);

/* Moves the submitted jobs into their queues, oldest first. */
void st__jobs_enqueue_submissions(void);

/* Returns whether any queue has a job that the limits allow to start. */
bool st__jobs_has_runnable(void);

/* Dequeues the next job and counts it as running. st__jobs_has_runnable() must be true. */
struct st__job *st__jobs_dequeue(void);

/* Counts the end of a running job of `queue`. The job itself may have been freed. */
void st__jobs_finish(struct st__job_queue *queue);

/* Sets a strict limit on running jobs, and returns the previous limit. */
int st__jobs_set_limit(int limit);

/* Returns the maximum number of jobs that can run at once, reserved ones included. */
int st__jobs_get_worker_limit(void);

/* Empties all queues, in the child of a fork. */
void st__jobs_clear(void);

/* Removes `job` from its queue. */
void st__jobs_remove(struct st__job *job);

#endif
