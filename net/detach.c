/*
 * Idle connections without threads. If a server's handler keeps no state between requests, a
 * connection that has been idle for DETACH_DELAY_US is detached: the handler returns, and only the
 * netfd and a descriptor watch remain. Input, the timeout or a drain resumes the connection: the
 * shard's monitor task calls the handler again, with a new thread and a new stream.
 *
 * A handler of the program that ends in a tail call of such a function leaves no frame either, so
 * that function is what gets resumed. Those connections keep their streams, since the program has
 * had their handles, and they may have transports.
 *
 * A detached connection still counts in `connection_count` and `active_handler_count`.
 */
#include "shard.h"
#include "stream_pool.h"

#include <stdlib.h>

/* Longer than the interval of clients that poll each second, which then keep their threads. */
constexpr st_utime_t DETACH_DELAY_US = 2'000'000;

/* The wait after a failure to resume a connection, unless a thread ends sooner. */
constexpr st_utime_t RETRY_INTERVAL_US = 20'000;

/* The monitor task ends when its shard has had no connection for this long. */
constexpr st_utime_t MONITOR_LINGER_US = 500'000;

/* The cleanups of a connection's thread when it has no other state: task, server and handler. */
constexpr int STATELESS_CLEANUP_COUNT = 3;

struct detached_connection {
    struct st__link link; /* in its st__detached_list, or in `ready_connections` */
    struct st__watch watch;
    union {
        st_netfd_t fd;
        st_stream_t stream; /* if the set `keeps_streams` */
    };
    st_utime_t deadline;
};

static struct detached_connection *get_connection(struct st__link *link)
{
    return ST__CONTAINER_OF(link, struct detached_connection, link);
}

static struct st__detached_list *get_list(const struct detached_connection *connection)
{
    return ST__CONTAINER_OF(st__get_watch_handler(&connection->watch), struct st__detached_list,
                            handler);
}

static bool has_had_request(const struct detached_connection *connection)
{
    const struct st__detached_list *const list = get_list(connection);

    return list == &list->shard->detached.lists[true];
}

static void free_connection(struct detached_connection *connection)
{
    st__list_remove(&connection->link);
    free(connection);
}

void st__wake_monitor(struct st__shard *shard)
{
    if (shard->detached.monitor)
        st__wake(shard->detached.monitor);
}

/* ---- Resuming ---- */

static void mark_ready(struct st__watch *watch)
{
    struct detached_connection *const connection =
        ST__CONTAINER_OF(watch, struct detached_connection, watch);
    struct st__shard *const shard = get_list(connection)->shard;

    st__list_remove(&connection->link);
    st__list_append(&shard->detached.ready_connections, &connection->link);
    st__wake_monitor(shard);
}

/* Marks the connections ready whose deadline is at most `time`. Returns the next deadline. */
static st_utime_t expire_connections(struct st__detached_set *set, st_utime_t time)
{
    st_utime_t next_deadline = ST_UTIME_NO_TIMEOUT;

    for (int has_request = 0; has_request <= 1; has_request++) {
        ST__FOR_EACH (link, &set->lists[has_request].connections) {
            struct detached_connection *const connection = get_connection(link);

            if (connection->deadline > time) {
                next_deadline = st__min(next_deadline, connection->deadline);
                break;
            }
            st__remove_callback_watch(&connection->watch);
            mark_ready(&connection->watch);
        }
    }
    return next_deadline;
}

static void release_reserved_stack(struct st__detached_set *set)
{
    if (set->reserved_stack)
        st__unreserve_stack(set->reserved_stack);
    set->reserved_stack = nullptr;
}

static int spawn_handler(struct st__shard *shard, st_stream_t stream)
{
    if (st_group_spawn(shard->group, st__serve_resumed_connection, stream, ST_UTIME_NO_WAIT) == 0)
        return 0;
    if (!shard->detached.reserved_stack)
        return -1;
    release_reserved_stack(&shard->detached);
    return spawn_handler(shard, stream);
}

/* On failure `connection` stays ready, and its request stays in the socket. */
static int resume_connection(struct st__shard *shard, struct detached_connection *connection)
{
    const bool keeps_stream = shard->detached.keeps_streams;
    st_stream_t stream = keeps_stream ? connection->stream : st__stream_create(connection->fd);

    if (!stream)
        return -1;
    if (spawn_handler(shard, stream) < 0) {
        if (!keeps_stream)
            st__stream_pool_discard(stream);
        return -1;
    }
    if (!keeps_stream) {
        stream->server = (struct st__server_state){.shard = shard,
                                                   .is_draining = shard->is_draining,
                                                   .has_request = has_had_request(connection),
                                                   .handler_arg = shard->server->options.arg};
        st__list_append(&shard->streams, &stream->server.link);
    }
    stream->server.is_detached = false;
    stream->server.resumed_deadline = connection->deadline;
    free_connection(connection);
    return 0;
}

/* Returns false if a connection has to wait for memory. */
static bool resume_ready_connections(struct st__shard *shard)
{
    const struct st__link *const ready_connections = &shard->detached.ready_connections;

    while (!st__list_is_empty(ready_connections) && !st_cancelled()) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a freed connection has left the list */
        if (resume_connection(shard, get_connection(ready_connections->next)) < 0)
            return false;
        /* Threads that only close their connections then leave their stacks to the next batch. */
        if (st__charge_time_slice())
            st__yield_and_poll();
    }
    return true;
}

/* A connection that a drain would have closed without a response does not count as cancelled. */
static void cancel_connection(struct st__shard *shard, struct detached_connection *connection)
{
    st_stream_t stream = shard->detached.keeps_streams ? connection->stream : nullptr;
    st_netfd_t fd = stream ? stream->fd : connection->fd;
    const bool is_cancelled =
        !shard->is_draining || !has_had_request(connection) || st__netfd_get_revents(fd, POLLIN);

    free_connection(connection);
    if (stream) {
        stream->server.is_detached = false;
        st__close_connection(stream, is_cancelled);
        return;
    }
    shutdown(fd->osfd, SHUT_WR); /* a child process may share the socket */
    st__netfd_force_close(fd);
    shard->cancelled_count += is_cancelled;
    shard->active_handler_count--;
    st__count_closed_connection(shard);
}

static int monitor_connections(void *arg)
{
    static const struct st__wait_type wait_type = {.name = "idle connections",
                                                   .abort_mask = ST__CANCEL};
    struct st__shard *const shard = arg;
    struct st__detached_set *const set = &shard->detached;

    for (set->monitor = st__get_current_thread(); !st_cancelled();) {
        set->has_shortage = !resume_ready_connections(shard);

        const st_utime_t deadline =
            expire_connections(set, shard->is_draining ? ST_UTIME_NO_TIMEOUT : st_utime());

        if (set->has_shortage) {
            st__wait(nullptr, &wait_type, RETRY_INTERVAL_US);
        } else if (st__list_is_empty(&set->ready_connections)) {
            if (shard->is_draining)
                break;
            if (shard->connection_count == 0) {
                if (st__wait(nullptr, &wait_type, MONITOR_LINGER_US) == 0 ||
                    shard->connection_count > 0)
                    continue;
                set->handler = nullptr; /* the next connection starts another monitor */
                break;
            }
            if (!set->reserved_stack)
                set->reserved_stack =
                    st__reserve_stack((size_t)shard->server->options.stack_size, nullptr, nullptr);
            st__wait(nullptr, &wait_type, st__get_remaining_time(deadline));
        }
    }
    expire_connections(set, ST_UTIME_NO_TIMEOUT);
    ST__FOR_EACH (link, &set->ready_connections)
        cancel_connection(shard, get_connection(link));
    release_reserved_stack(set);
    set->monitor = nullptr;
    return 0;
}

/* ---- Detaching ---- */

/* Returns true if the calling thread has state that a later request, or its exit, could show. */
static bool has_thread_state(void)
{
    st_thread_t self = st__get_current_thread();
    int cleanup_count = 0;

    for (int key = 0; key < st_key_getlimit(); key++)
        if (st_thread_getspecific(key))
            return true;
    for (struct st__cleanup *cleanup = *st__get_thread_cleanups(self); cleanup;
         cleanup = cleanup->next)
        cleanup_count++;
    return cleanup_count > STATELESS_CLEANUP_COUNT || st__get_pending_aborts() ||
           *st__get_layer_flags(self) || st__owns_group(self) || *st_thread_getname(self);
}

static bool has_side_state(const struct st__stream_side *side)
{
    return side->buffer.data || side->is_shut_down || side->error ||
           side->deadline != ST_UTIME_NO_TIMEOUT;
}

/* A netfd's destructor tells the program when the connection ends, so it may keep handles. */
static bool has_stream_state(const struct st_stream *stream)
{
    return has_side_state(&stream->in) || has_side_state(&stream->out) ||
           st__stream_in_use(stream) || st__get_retry_events(stream, POLLIN) != POLLIN ||
           stream->source || stream->fd->destructor || stream->fd->is_edge_triggered;
}

/* Under a memory limit, a connection's own stack is the guarantee that it can be served. */
static bool can_detach(const struct st_stream *stream, st_utime_t timeout)
{
    const struct st__shard *const shard = stream->server.shard;
    const struct st__detached_list *const list = &shard->detached.lists[stream->server.has_request];

    return shard->detached.monitor && !shard->is_draining && !shard->admission.has_memory_limit &&
           (st__list_is_empty(&list->connections) || list->timeout == timeout) &&
           (shard->detached.keeps_streams || !stream->transport) && !has_stream_state(stream) &&
           !has_thread_state();
}

static int detach_connection(st_stream_t stream, st_utime_t timeout, st_utime_t deadline)
{
    struct st__shard *const shard = stream->server.shard;
    struct st__detached_set *const set = &shard->detached;
    struct st__detached_list *const list = &set->lists[stream->server.has_request];
    struct detached_connection *const connection = malloc(sizeof *connection);

    if (!connection || st__add_callback_watch(stream->fd->slot, &connection->watch, POLLIN,
                                              &list->handler, set->monitor) < 0) {
        free(connection);
        return -1;
    }
    if (set->keeps_streams)
        connection->stream = stream;
    else
        connection->fd = stream->fd;
    connection->deadline = deadline;
    list->timeout = timeout;

    struct st__link *successor = &list->connections;

    while (successor->prev != &list->connections &&
           get_connection(successor->prev)->deadline > connection->deadline)
        successor = successor->prev;
    st__list_append(successor, &connection->link);
    if (list->connections.next == &connection->link || !set->reserved_stack)
        st__wake_monitor(shard);
    stream->server.is_detached = true;
    return 0;
}

/* Continues a wait of `timeout` that has lasted `elapsed`, without this thread if possible. */
ST__SLOW static int continue_idle_wait(st_stream_t stream, st_utime_t timeout, st_utime_t elapsed)
{
    const st_utime_t remaining_time = timeout == ST_UTIME_NO_TIMEOUT ? timeout : timeout - elapsed;

    if (can_detach(stream, timeout) &&
        detach_connection(stream, timeout, st__get_deadline(remaining_time)) == 0)
        return 0;
    return st_await_request(stream, remaining_time);
}

/* It is not detached again, since inserting its old deadline would take linear time. */
ST__SLOW static int continue_resumed_wait(st_stream_t stream)
{
    const st_utime_t timeout = st__get_remaining_time(stream->server.resumed_deadline);

    stream->server.resumed_deadline = 0;
    return st_await_request(stream, timeout);
}

int st__await_request_or_detach(st_stream_t stream, st_utime_t timeout)
{
    if (ST__UNLIKELY(stream->server.resumed_deadline))
        return continue_resumed_wait(stream);

    /* In a shortage, other connections are waiting for this thread's stack. */
    const st_utime_t delay = stream->server.shard->detached.has_shortage ? 0 : DETACH_DELAY_US;
    const int result = st_await_request(stream, st__min(timeout, delay));

    if (result >= 0 || errno != ETIME || timeout <= delay)
        return result;
    return continue_idle_wait(stream, timeout, delay);
}

bool st__enable_detaching(st_stream_t stream, void (*handler)(st_stream_t, void *), void *arg,
                          const void *return_address)
{
    struct st__shard *const shard = stream->server.shard;

    if (!shard || stream->server.thread != st__get_current_thread() ||
        return_address != shard->handler_return_address)
        return false;

    struct st__detached_set *const set = &shard->detached;

    if (ST__UNLIKELY(!set->handler)) {
        if (st_group_spawn(shard->group, monitor_connections, shard, ST_UTIME_NO_WAIT) < 0)
            return false;
        set->handler = handler;
        set->keeps_streams = handler != shard->server->options.handler;
    }
    stream->server.handler_arg = arg;
    return handler == set->handler;
}

/* ---- The set ---- */

void st__init_detached_set(struct st__shard *shard)
{
    for (int has_request = 0; has_request <= 1; has_request++) {
        struct st__detached_list *const list = &shard->detached.lists[has_request];

        *list = (struct st__detached_list){.handler = {mark_ready}, .shard = shard};
        st__list_init(&list->connections);
    }
    st__list_init(&shard->detached.ready_connections);
}

/* The watches are not removed, since their slots were freed with the VP. */
static void free_orphaned_list(const struct st__detached_set *set, struct st__link *connections)
{
    ST__FOR_EACH (link, connections) {
        if (!set->keeps_streams) /* otherwise the shard's `streams` has it */
            st__netfd_force_close(get_connection(link)->fd);
        free_connection(get_connection(link));
    }
}

void st__free_orphaned_connections(struct st__shard *shard)
{
    free_orphaned_list(&shard->detached, &shard->detached.lists[false].connections);
    free_orphaned_list(&shard->detached, &shard->detached.lists[true].connections);
    free_orphaned_list(&shard->detached, &shard->detached.ready_connections);
}
