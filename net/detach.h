/* A shard's detached connections: idle ones that have given up their threads. */
#ifndef ST_DETACH_H
#define ST_DETACH_H

#include "core/runtime.h"
#include "st_net.h"

/*
 * The detached connections that have had a request, or those that have not. All in one list have
 * the same timeout, so keeping it in order of deadline takes constant time.
 */
struct st__detached_list {
    struct st__watch_handler handler;
    struct st__link connections;
    st_utime_t timeout;
    struct st__shard *shard;
};

struct st__detached_set {
    struct st__detached_list lists[2]; /* indexed by `has_request` */
    struct st__link ready_connections; /* need a thread: for input, a timeout or a drain */

    /* These are set for the first connection that could be detached. */
    void (*handler)(st_stream_t stream, void *arg); /* what a resumed connection runs */
    bool keeps_streams;  /* `handler` is not the server's, but is tail-called by it */
    st_thread_t monitor; /* the task that resumes connections, from its start until the drain */

    st_thread_t reserved_stack; /* for a thread when no other can be created, or nullptr */
    bool has_shortage;          /* a ready connection waits for memory */
};

void st__init_detached_set(struct st__shard *shard);

/* Makes the monitor task, if there is one, look at the shard again. */
void st__wake_monitor(struct st__shard *shard);

/* Closes the detached connections of a shard whose VP has been destroyed. */
void st__free_orphaned_connections(struct st__shard *shard);

#endif
