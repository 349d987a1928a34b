/* The state that a server keeps in each stream that it has accepted. */
#ifndef ST_SERVER_H
#define ST_SERVER_H

#include "core/runtime.h"
#include "st_net.h"

/* All zero in a stream that belongs to no server. */
struct st__server_state {
    struct st__shard *shard;  /* the part of the server that runs on the stream's VP */
    struct st__link link;     /* in that shard's list of streams */
    bool is_awaiting_request; /* the stream's reader is in st_await_request() */
    bool is_draining;

    /* A drain waits for the first request. One that began a TLS handshake does not count. */
    bool has_request;
    bool has_transport;                /* as of the last st_await_request() */
    st_utime_t first_request_deadline; /* 0 until a drain sets it */

    /* For detach.c. */
    bool is_detached;            /* the connection stays open when the handler returns */
    st_thread_t thread;          /* on which the server last called a handler */
    void *handler_arg;           /* for the handler that a resumed connection runs */
    st_utime_t resumed_deadline; /* of the wait that a new thread has to continue, or 0 */
};

/*
 * For a `handler` that keeps no state between requests, has one thread cleanup, and is not inlined.
 * It passes its `arg` and `return_address`. Returns true if it will return directly to the server
 * of `stream`, which can then call it again.
 */
bool st__enable_detaching(st_stream_t stream, void (*handler)(st_stream_t, void *), void *arg,
                          const void *return_address);

/*
 * st_await_request(), after st__enable_detaching() has returned true. Also returns 0 if it has
 * detached the idle connection. Then the handler must return without a switch or any I/O. The next
 * call of the handler has `has_request` preserved, and its first wait continues this one.
 */
int st__await_request_or_detach(st_stream_t stream, st_utime_t timeout);

#endif
