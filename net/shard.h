/*
 * A server's internal structures. Each VP that serves has a shard: a listener, and a group with the
 * accept task and a task for each connection. A drain asks those to end; the group cancels them.
 */
#ifndef ST_SHARD_H
#define ST_SHARD_H

#include "admission.h"
#include "core/runtime.h"
#include "detach.h"
#include "st_flow.h"
#include "stream.h"

#include <stdatomic.h>

struct st__shard {
    st_server_t server;
    int osfd; /* the listening descriptor, before `listener` wraps it; or -1 */
    st_netfd_t listener;
    st_group_t group;
    st_thread_t acceptor;
    struct st__queue paused_acceptor; /* waits for a connection to end */
    struct st__queue slot_waiters;    /* connections over max_connections */
    struct st__admission admission;
    st_utime_t next_report_time;

    struct st__link pending_streams; /* accepted, and not yet taken by a task */
    struct st__link streams;
    struct st__detached_set detached;
    const void *handler_return_address; /* st__get_handler_return_address() */
    int connection_count;               /* exceeds max_connections only in a drain */
    int active_handler_count;           /* connections whose handlers have started */
    int cancelled_count;                /* clients that were cancelled or reset */
    int backlog_count;                  /* clients left in the TCP listen backlog by the drain */
    bool is_draining;

    /* Only on a VP that the server started. `post` carries deliver_ready, then deliver_drain. */
    struct st__inbox *inbox;
    struct st__post post;
};

struct st_server {
    struct st__local local;
    struct st_server_options options;
    atomic_int descriptor_reserve;
    st_utime_t first_request_timeout; /* set before any shard drains */
    bool has_shared_backlog;          /* the shards' listeners are duplicates of one socket */
    bool is_stopping;

    struct st__inbox *inbox;
    struct st__queue start_waiter; /* waits for the other VPs */
    int ready_vp_count;

    struct st__shard shards[]; /* the first is the caller's */
};

static inline bool st__is_at_connection_limit(const struct st__shard *shard, int connection_count)
{
    const int max_count = shard->server->options.max_connections;

    return max_count > 0 && connection_count >= max_count;
}

/* handler.c: the task that serves the first of `pending_streams`. `arg` is the shard. */
int st__serve_connection(void *arg);

/* handler.c: the task that calls the handler again for a resumed connection's stream, `arg`. */
int st__serve_resumed_connection(void *arg);

/* handler.c: returns the address that every handler returns to. */
const void *st__get_handler_return_address(void);

/* handler.c: closes a connection whose handler has started and no longer runs. Can switch. */
void st__close_connection(st_stream_t stream, bool is_cancelled);

/* handler.c: decrements `connection_count`, and wakes the tasks that wait for that. */
void st__count_closed_connection(struct st__shard *shard);

/* accept.c: the task that accepts until the drain, and closes the listener. `arg` is the shard. */
int st__run_accept_loop(void *arg);

void st__close_listener(struct st__shard *shard);

#endif
