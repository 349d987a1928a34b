/* Grows and shrinks the run queue. */
#include "run_queue.h"

#include <stdlib.h>

constexpr size_t MIN_CAPACITY = 256; /* 2 KiB, so that a small program never resizes it */

int st__run_queue_resize(struct st__run_queue *queue, size_t thread_count)
{
    size_t capacity = MIN_CAPACITY;

    while (capacity < thread_count)
        capacity *= 2;
    if (capacity == queue->mask + 1)
        return 0;

    st_thread_t *const ring = malloc(capacity * sizeof *ring);

    if (!ring)
        return -1;
    for (uint64_t i = queue->head; i != queue->tail; i++)
        ring[i & (capacity - 1)] = queue->ring[i & queue->mask];
    free(queue->ring);
    queue->ring = ring;
    queue->mask = capacity - 1;
    return 0;
}
