/* A server's connections: running the handler, waiting for a request, and closing. */
#include "shard.h"
#include "stream_pool.h"

/* How long the close waits for a client that makes no progress in reading the last reply. */
constexpr st_utime_t CLOSE_TIMEOUT_US = 30'000'000;

/* Between checks that the threads which were using an aborted stream have returned. */
constexpr st_utime_t ABORT_POLL_INTERVAL_US = 20'000;

static const struct st__wait_type slot_wait_type = {.name = "connection slot",
                                                    .abort_mask = ST__INTERRUPT | ST__CANCEL};

struct connection {
    struct st__cleanup cleanup; /* a handler may end by st_thread_exit() */
    st_stream_t stream;
};

void st__count_closed_connection(struct st__shard *shard)
{
    shard->connection_count--;
    st__admission_release(&shard->admission, shard->connection_count);
    st__queue_wake(&shard->slot_waiters);
    st__queue_wake(&shard->paused_acceptor);
    if (shard->connection_count == 0 || shard->detached.has_shortage)
        st__wake_monitor(shard);
}

static void release_connection(st_stream_t stream, bool reset)
{
    struct st__shard *const shard = stream->server.shard;

    st__list_remove(&stream->server.link);
    st__stream_free(stream, reset);
    st__count_closed_connection(shard);
}

void st__close_connection(st_stream_t stream, bool is_cancelled)
{
    static const struct st__wait_type wait_type = {.name = "stream", .use_precise_clock = true};

    /* Another thread that the handler started is still in a call on the stream. */
    while (ST__UNLIKELY(st__stream_in_use(stream))) {
        st_stream_abort(stream);
        st__wait(nullptr, &wait_type, ABORT_POLL_INTERVAL_US);
    }

    const bool has_lost_output = st__stream_finish(stream, CLOSE_TIMEOUT_US) < 0;

    stream->server.shard->cancelled_count +=
        is_cancelled || (has_lost_output && errno == ECANCELED);
    stream->server.shard->active_handler_count--;
    release_connection(stream, has_lost_output);
}

static void end_connection(struct st__cleanup *cleanup)
{
    st_stream_t stream = ST__CONTAINER_OF(cleanup, struct connection, cleanup)->stream;

    if (st__is_orphaned(stream))
        return;
    if (!stream->server.is_detached) {
        st__close_connection(stream, st_cancelled());
    } else if (!stream->server.shard->detached.keeps_streams) {
        st__list_remove(&stream->server.link);
        st__cancel_flush(stream);
        st__stream_pool_discard(stream);
    }
}

/* Runs on return from the handler, and when its stack is unwound. */
static void leave_connection(struct connection *connection)
{
    st__remove_thread_cleanup(&connection->cleanup);
    end_connection(&connection->cleanup);
}

/* The one call site of handlers. The asm statement prevents a tail call. */
static void call_handler(st_stream_t stream, void *arg, void (*handler)(st_stream_t, void *))
{
    handler(stream, arg);
    __asm__ volatile("");
}

/* Being volatile, this keeps the compiler from inlining or cloning that call site. */
static typeof(call_handler) *const volatile handler_caller = call_handler;

static void store_return_address(st_stream_t, void *address)
{
    *(const void **)address = __builtin_return_address(0);
}

const void *st__get_handler_return_address(void)
{
    const void *address = nullptr;

    handler_caller(nullptr, (void *)&address, store_return_address);
    return address;
}

static void run_handler(st_stream_t stream, void (*handler)(st_stream_t, void *), void *arg)
{
    [[gnu::cleanup(leave_connection)]] struct connection connection = {.stream = stream};

    st__push_thread_cleanup(&connection.cleanup, end_connection);
    stream->server.thread = st__get_current_thread();
    handler_caller(stream, arg, handler);
}

/* The task is spawned before accept(2), so there is no connection for it if that has failed. */
int st__serve_connection(void *arg)
{
    struct st__shard *const shard = arg;

    if (st__list_is_empty(&shard->pending_streams))
        return 0;

    st_stream_t stream =
        ST__CONTAINER_OF(shard->pending_streams.next, struct st_stream, server.link);

    st__list_remove(&stream->server.link);
    st__list_append(&shard->streams, &stream->server.link);
    stream->server.is_draining = shard->is_draining;
    if (shard->is_draining)
        stream->server.first_request_deadline =
            st__get_deadline(shard->server->first_request_timeout);
    while (st__is_at_connection_limit(shard, shard->active_handler_count)) {
        if (st__wait(&shard->slot_waiters, &slot_wait_type, ST_UTIME_NO_TIMEOUT) < 0) {
            shard->cancelled_count++;
            release_connection(stream, true);
            return 0;
        }
    }
    shard->active_handler_count++;
    run_handler(stream, shard->server->options.handler, shard->server->options.arg);
    return 0;
}

int st__serve_resumed_connection(void *arg)
{
    st_stream_t stream = arg;

    run_handler(stream, stream->server.shard->detached.handler, stream->server.handler_arg);
    return 0;
}

int st_draining(st_stream_t stream)
{
    return st__local_check(stream) < 0 ? -1 : stream->server.is_draining;
}

/* Returns how much longer a drain lets the stream wait for a request. */
static st_utime_t get_drain_timeout(st_stream_t stream)
{
    struct st__server_state *const state = &stream->server;

    if (state->has_request)
        return 0;

    /* A client that waits for a greeting has had no chance to send yet. */
    if (!state->first_request_deadline || stream->last_io_was_write ||
        st__buffer_get_size(&stream->out.buffer))
        state->first_request_deadline =
            st__get_deadline(state->shard->server->first_request_timeout);
    return st__get_remaining_time(state->first_request_deadline);
}

/* st__stream_fill_within() during a drain. Returns 0 if the drain ends the wait. */
ST__SLOW static ssize_t fill_during_drain(st_stream_t stream, st_utime_t timeout)
{
    const st_utime_t drain_timeout = get_drain_timeout(stream);
    const ssize_t size = st__stream_fill_within(stream, st__min(timeout, drain_timeout));

    return size < 0 && errno == ETIME && drain_timeout <= timeout ? 0 : size;
}

static ssize_t fill_with_request(st_stream_t stream, st_utime_t timeout)
{
    struct st__server_state *const state = &stream->server;

    if (ST__UNLIKELY(state->is_draining))
        return fill_during_drain(stream, timeout);

    /* The start of a drain ends this wait as a timeout would. */
    state->is_awaiting_request = true;

    const ssize_t size = st__stream_fill_within(stream, timeout);

    state->is_awaiting_request = false;
    if (size < 0 && errno == ETIME && state->is_draining)
        return fill_during_drain(stream, timeout);
    return size;
}

int st_await_request(st_stream_t stream, st_utime_t timeout)
{
    if (st__check_reader(stream) < 0)
        return -1;

    struct st__server_state *const state = &stream->server;

    if (ST__UNLIKELY(stream->transport && !state->has_transport)) {
        state->has_transport = true;
        state->has_request = false;
        state->first_request_deadline = 0;
    }
    if (!st__buffer_get_size(&stream->in.buffer)) {
        stream->in.is_busy = true;

        const ssize_t size = fill_with_request(stream, timeout);

        stream->in.is_busy = false;
        if (size <= 0)
            return (int)size;
    }
    state->has_request = true;
    return 1;
}
