/* Starting and stopping a server, and its shards on other VPs. */
#include "address.h"
#include "shard.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>

/* How long a drain waits for a first request: a slow round trip and a retransmission. */
constexpr st_utime_t FIRST_REQUEST_TIMEOUT_US = 2'000'000;

static void drain_shard(struct st__shard *shard)
{
    shard->is_draining = true;
    if (shard->acceptor)
        st_thread_interrupt(shard->acceptor);
    st__wake_monitor(shard);
    ST__FOR_EACH (link, &shard->streams) {
        st_stream_t stream = ST__CONTAINER_OF(link, struct st_stream, server.link);

        stream->server.is_draining = true;
        if (stream->server.is_awaiting_request)
            st__wake_stream_waiter(&stream->in);
    }
}

/* ---- Other VPs ---- */

static void deliver_ready(struct st__post *post)
{
    st_server_t server = ST__CONTAINER_OF(post, struct st__shard, post)->server;

    if (++server->ready_vp_count == server->options.vps - 1)
        st__queue_wake(&server->start_waiter);
}

static void deliver_drain(struct st__post *post)
{
    drain_shard(ST__CONTAINER_OF(post, struct st__shard, post));
}

static int run_shard(struct st__shard *shard)
{
    if (!(shard->listener = st_netfd_open(shard->osfd)) ||
        st_group_spawn(shard->group, st__run_accept_loop, shard, ST_UTIME_NO_WAIT) < 0)
        return -1;
    shard->inbox = st__get_inbox();
    st__inbox_ref(shard->inbox);
    shard->post.deliver = deliver_ready;
    st__inbox_post(shard->server->inbox, &shard->post);
    return st_group_wait(shard->group, ST_UTIME_NO_TIMEOUT);
}

static int serve_on_vp(int index, void *arg)
{
    st_server_t server = arg;
    struct st__shard *const shard = &server->shards[index + 1];

    shard->group = st_group_new(0, server->options.stack_size, ST_UTIME_NO_TIMEOUT);

    const int result = shard->group ? run_shard(shard) : -1;

    ST__PRESERVE_ERRNO {
        st__close_listener(shard);
        if (shard->group)
            st_group_destroy(shard->group);
    }
    return result;
}

static int run_other_vps(void *arg)
{
    st_server_t server = arg;
    const int result = st_vp_run(server->options.vps - 1, serve_on_vp, server);

    st__queue_wake(&server->start_waiter);
    return result;
}

static bool is_same_socket(int first, int second)
{
    struct stat first_status, second_status;

    return fstat(first, &first_status) == 0 && fstat(second, &second_status) == 0 &&
           first_status.st_ino == second_status.st_ino;
}

static int start_other_vps(st_server_t server, int listener)
{
    static const struct st__wait_type wait_type = {.name = "VPs"};
    st_group_t group = server->shards->group;

    for (int i = 1; i < server->options.vps; i++)
        if ((server->shards[i].osfd = st__share_listener(listener)) < 0)
            return -1;
    server->has_shared_backlog = is_same_socket(listener, server->shards[1].osfd);
    if (!(server->inbox = st__inbox_get_or_create()))
        return -1;
    st__inbox_ref(server->inbox);
    if (st_group_spawn(group, run_other_vps, server, ST_UTIME_NO_WAIT) < 0)
        return -1;
    st__wait(&server->start_waiter, &wait_type, ST_UTIME_NO_TIMEOUT);
    if (server->ready_vp_count == server->options.vps - 1)
        return 0;
    return st_group_wait(group, ST_UTIME_NO_TIMEOUT) < 0 ? -1 : st__fail(ECANCELED);
}

/* ---- Starting and stopping ---- */

/* Cancels the remaining tasks. Returns the number of clients cancelled or left in the backlog. */
static int free_shards(st_server_t server)
{
    int cancelled_count = 0, backlog_count = 0;

    if (server->shards->group)
        st_group_destroy(server->shards->group);

    /*
     * Streams are left only if the VP was destroyed under their threads. The lists of other VPs are
     * non-empty only in the child of a fork, where they may be inconsistent, so they are skipped.
     */
    ST__FOR_EACH (link, &server->shards->pending_streams)
        st__stream_free(ST__CONTAINER_OF(link, struct st_stream, server.link), true);
    ST__FOR_EACH (link, &server->shards->streams)
        st__stream_free(ST__CONTAINER_OF(link, struct st_stream, server.link), true);
    st__free_orphaned_connections(server->shards);
    for (struct st__shard *shard = server->shards; shard < server->shards + server->options.vps;
         shard++) {
        st__close_listener(shard);
        if (shard->inbox)
            st__inbox_unref(shard->inbox);
        cancelled_count += shard->cancelled_count + shard->connection_count;
        if (!server->has_shared_backlog)
            backlog_count += shard->backlog_count;
        else if (backlog_count < shard->backlog_count)
            backlog_count = shard->backlog_count;
        st__admission_release(&shard->admission, 0);
    }
    if (server->inbox)
        st__inbox_unref(server->inbox);
    return cancelled_count + backlog_count;
}

/* Returns the result of free_shards(), and preserves errno. */
static int free_server(st_server_t server)
{
    int client_count;

    ST__PRESERVE_ERRNO {
        client_count = free_shards(server);
        st__local_free(&server->local);
    }
    return client_count;
}

static st_server_t new_server(const struct st_server_options *options)
{
    const int vps = options->vps ? options->vps : 1;
    st_server_t server = st__local_new(sizeof *server + (size_t)vps * sizeof *server->shards, 0);

    if (!server)
        return nullptr;
    server->options = *options;
    server->options.vps = vps;
    atomic_init(&server->descriptor_reserve, ST__DEFAULT_DESCRIPTOR_RESERVE);
    st__queue_init(&server->start_waiter);
    for (struct st__shard *shard = server->shards; shard < server->shards + vps; shard++) {
        shard->server = server;
        shard->osfd = -1;
        shard->handler_return_address = st__get_handler_return_address();
        shard->admission.vp_count = vps;
        shard->admission.stack_size =
            options->stack_size > 0 ? (size_t)options->stack_size : ST__DEFAULT_STACK_SIZE;
        st__queue_init(&shard->paused_acceptor);
        st__queue_init(&shard->slot_waiters);
        st__list_init(&shard->pending_streams);
        st__list_init(&shard->streams);
        st__init_detached_set(shard);
    }
    return server;
}

st_server_t st_server_start(st_netfd_t listener, const struct st_server_options *options)
{
    if (st__netfd_check(listener) < 0)
        return nullptr;
    if (!options || !options->handler || options->max_connections < 0 || options->vps < 0 ||
        listener->kind != ST__STREAM_SOCKET ||
        st__get_option(listener->osfd, SOL_SOCKET, SO_ACCEPTCONN) == 0)
        return st__fail_null(EINVAL);

    st_server_t server = new_server(options);

    if (!server)
        return nullptr;

    struct st__shard *const first_shard = server->shards;

    /* The listener may not be st_listen()'s, nor TCP. */
    st__set_option(listener->osfd, IPPROTO_TCP, TCP_NODELAY, 1);
    first_shard->group = st_group_new(0, options->stack_size, ST_UTIME_NO_TIMEOUT);
    if (!first_shard->group ||
        (server->options.vps > 1 && start_other_vps(server, listener->osfd) < 0) ||
        st_group_spawn(first_shard->group, st__run_accept_loop, first_shard, ST_UTIME_NO_WAIT) <
            0) {
        free_server(server);
        return nullptr;
    }
    first_shard->listener = listener;
    return server;
}

int st_server_reserve_descriptors(st_server_t server, int count)
{
    if (st__local_check(server) < 0)
        return -1;
    if (count < 0)
        return st__fail(EINVAL);
    atomic_store_explicit(&server->descriptor_reserve, count, memory_order_relaxed);
    return 0;
}

int st_server_stop(st_server_t server, st_utime_t timeout)
{
    if (st__local_check_destroy(server) < 0)
        return -1;
    if (st__is_orphaned(server))
        return free_server(server);
    if (server->is_stopping)
        return st__fail(EALREADY);
    if (!server->shards->is_draining) {
        server->first_request_timeout = st__min(FIRST_REQUEST_TIMEOUT_US, timeout / 2);
        drain_shard(server->shards);
        for (int i = 1; i < server->options.vps; i++) {
            server->shards[i].post.deliver = deliver_drain;
            st__inbox_post(server->shards[i].inbox, &server->shards[i].post);
        }
    }
    server->is_stopping = true;
    if (st_group_wait(server->shards->group, timeout) < 0 && errno == EDEADLK) {
        server->is_stopping = false;
        return -1;
    }
    return free_server(server);
}
