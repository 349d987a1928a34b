/* The memory that st_http_read_all() reads a body into, and the limit on its total. */
#ifndef ST_BODY_BUFFER_H
#define ST_BODY_BUFFER_H

#include "core/runtime.h"
#include "st_http.h"

#include <stdatomic.h>

/* Each pool is half of the limit. body_buffer.c explains the two. */
enum st__body_pool : unsigned char { ST__GROWTH_POOL, ST__RESERVATION_POOL, ST__BODY_POOL_COUNT };

/* One for each site, shared by all VPs that serve it. */
struct st__body_budget {
    size_t limit;
    atomic_size_t charged_sizes[ST__BODY_POOL_COUNT];
};

/* All zero before the first st__body_buffer_grow() of a request. */
struct st__body_buffer {
    char *data;
    size_t size, capacity;
    size_t maximum_capacity; /* enough for the largest body that the request can have, and a NUL */
    size_t charged_size;     /* against `pool` */
    enum st__body_pool pool;
    bool is_mapped;       /* `data` is from mmap(), not malloc() */
    struct st__link link; /* in the VP's queue; link.next is nullptr outside it */
    st_thread_t waiter;   /* the thread that is parked for memory, or nullptr */
};

size_t st__get_default_body_memory_limit(void);

/*
 * Enlarges the request's buffer, and first waits for the budget to allow that. Errors: ETIME,
 * EINTR, ECANCELED, ECONNABORTED, ENOMEM; ENOBUFS, the queue did not advance for twice
 * stall_timeout.
 */
int st__body_buffer_grow(st_http_t http, size_t maximum_remaining_size, st_utime_t timeout);

/* Appends the NUL to a buffer that will not grow again. */
void st__body_buffer_complete(struct st__body_buffer *buffer);

/* Frees the request's buffer and passes its share of the budget on. Never switches. */
void st__body_buffer_release(st_http_t http);

#endif
