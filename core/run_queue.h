/* The run queue: a ring buffer, so that the scheduler can prefetch the next threads. */
#ifndef ST_RUN_QUEUE_H
#define ST_RUN_QUEUE_H

#include "st.h"

#include <stdint.h>

/* The capacity is at least the number of live threads, so a push cannot fail. */
struct st__run_queue {
    st_thread_t *ring;
    uint64_t mask;       /* the capacity, a power of two, minus 1 */
    uint64_t head, tail; /* the total number of pops and of pushes */
};

/* Grows or shrinks the ring to hold `thread_count` threads. Errors: ENOMEM. */
int st__run_queue_resize(struct st__run_queue *queue, size_t thread_count);

static inline size_t st__run_queue_get_length(const struct st__run_queue *queue)
{
    return queue->tail - queue->head;
}

static inline void st__run_queue_push(struct st__run_queue *queue, st_thread_t thread)
{
    queue->ring[queue->tail++ & queue->mask] = thread;
}

static inline st_thread_t st__run_queue_pop(struct st__run_queue *queue)
{
    return queue->ring[queue->head++ & queue->mask];
}

static inline st_thread_t st__run_queue_peek(const struct st__run_queue *queue, size_t index)
{
    return queue->ring[(queue->head + index) & queue->mask];
}

#endif
