/* A server's accept loop: admission, error handling, and emptying the backlog in a drain. */
#include "shard.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

/* The wait after a failed accept, unless a connection ends sooner. */
constexpr st_utime_t RETRY_INTERVAL_US = 20'000;

/* The minimum time between calls of on_error. */
constexpr st_utime_t ERROR_REPORT_INTERVAL_US = 1'000'000;

/* More than a listen backlog holds, so a drain reaches it only if clients keep connecting. */
constexpr int MAX_DRAIN_ACCEPT_COUNT = 65536;

/* How long a drain waits out a shortage that no connection can end by closing. */
constexpr st_utime_t SHORTAGE_TIMEOUT_US = 1'000'000;

static const struct st__wait_type pause_wait_type = {.name = "accept pause",
                                                     .abort_mask = ST__INTERRUPT | ST__CANCEL};

/* Whether an error of accept(2) concerns one call or one connection, and not the listener. */
static bool is_transient_error(int error)
{
    return st__is_connection_error(error) || error == EINTR || error == EOPNOTSUPP ||
           error == ETIMEDOUT;
}

static bool is_shortage_error(int error)
{
    return error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
}

static bool has_backlog(const struct st__shard *shard)
{
    return st__netfd_get_revents(shard->listener, POLLIN);
}

static int accept_descriptor(const struct st__shard *shard)
{
    return st__libc.accept4(st_netfd_fileno(shard->listener), nullptr, nullptr,
                            SOCK_CLOEXEC | SOCK_NONBLOCK);
}

/* Spawns the task for a connection, if there is headroom for one. */
static int spawn_connection_task(struct st__shard *shard)
{
    shard->admission.descriptor_reserve =
        atomic_load_explicit(&shard->server->descriptor_reserve, memory_order_relaxed);
    if (st__admission_begin(&shard->admission, shard->connection_count) < 0)
        return -1;

    const int result = st_group_spawn(shard->group, st__serve_connection, shard, ST_UTIME_NO_WAIT);

    st__admission_end(&shard->admission);
    return result;
}

/* Takes one client from the listen backlog, without a switch. Errors: EAGAIN, it is empty. */
static int accept_connection(struct st__shard *shard)
{
    const int osfd = spawn_connection_task(shard) < 0 ? -1 : accept_descriptor(shard);

    if (osfd < 0) {
        const int error = errno;

        if (is_transient_error(error))
            return 0;
        return st__fail(is_shortage_error(error) && !has_backlog(shard) ? EAGAIN : error);
    }

    st_stream_t stream = st__stream_adopt(st__netfd_adopt(osfd, ST__STREAM_SOCKET));

    if (!stream) {
        shard->cancelled_count += shard->is_draining;
        return -1;
    }
    stream->server.shard = shard;
    st__list_append(&shard->pending_streams, &stream->server.link);
    shard->connection_count++;
    return 0;
}

static void report_error(struct st__shard *shard, int error)
{
    const struct st_server_options *const options = &shard->server->options;

    if (options->on_error && st__get_remaining_time(shard->next_report_time) == 0) {
        shard->next_report_time = st__get_deadline(ERROR_REPORT_INTERVAL_US);
        options->on_error(error, options->arg);
    }
}

void st__close_listener(struct st__shard *shard)
{
    if (shard->listener) {
        shard->osfd = st_netfd_fileno(shard->listener);
        st_netfd_free(shard->listener);
    }
    if (shard->osfd >= 0)
        close(shard->osfd);
    shard->listener = nullptr;
    shard->osfd = -1;
}

/* Reports errno, and waits until a connection ends or RETRY_INTERVAL_US passes. */
static void pause_after_error(struct st__shard *shard)
{
    report_error(shard, errno);
    st__wait(&shard->paused_acceptor, &pause_wait_type, RETRY_INTERVAL_US);
}

/* Keeps a flood of new connections from starving the established ones. */
static void yield_after_batch(void)
{
    if (st__charge_time_slice())
        st__yield_and_poll();
}

static void accept_until_drain(struct st__shard *shard)
{
    while (!shard->is_draining && !st_cancelled()) {
        if (st__is_at_connection_limit(shard, shard->connection_count))
            st__wait(&shard->paused_acceptor, &pause_wait_type, ST_UTIME_NO_TIMEOUT);
        else if (accept_connection(shard) == 0)
            yield_after_batch();
        else if (errno == EAGAIN &&
                 st__netfd_wait(shard->listener, POLLIN, ST_UTIME_NO_TIMEOUT) == 0)
            continue;
        else if (errno != EINTR && errno != ECANCELED)
            pause_after_error(shard);
    }
}

/*
 * Accepts the listen backlog, whose clients have completed their handshakes and may have sent
 * requests. Returns whether it is empty.
 */
static bool accept_backlog(struct st__shard *shard)
{
    st_utime_t shortage_deadline = st__get_deadline(SHORTAGE_TIMEOUT_US);

    for (int accepted_count = 0; accepted_count < MAX_DRAIN_ACCEPT_COUNT && !st_cancelled();) {
        if (shard->connection_count > 0 || st__admission_has_connections())
            shortage_deadline = st__get_deadline(SHORTAGE_TIMEOUT_US);
        if (accept_connection(shard) == 0) {
            accepted_count++;
            yield_after_batch();
        } else if (is_shortage_error(errno) && st__get_remaining_time(shortage_deadline) > 0) {
            pause_after_error(shard);
        } else {
            return errno == EAGAIN;
        }
    }
    return false;
}

/* Counts the clients that closing the listener will reset. */
static void count_backlog(struct st__shard *shard)
{
    struct tcp_info info;

    if (getsockopt(st_netfd_fileno(shard->listener), IPPROTO_TCP, TCP_INFO, &info,
                   &(socklen_t){sizeof info}) == 0) {
        shard->backlog_count = (int)info.tcpi_unacked; /* for a listener, the backlog's length */
        return;
    }

    /* A Unix socket does not report that length. Cancelled handlers free descriptors first. */
    st_thread_yield();
    for (int i = 0; i < MAX_DRAIN_ACCEPT_COUNT; i++) {
        const int osfd = accept_descriptor(shard);

        if (osfd < 0) {
            shard->cancelled_count += is_shortage_error(errno) && has_backlog(shard);
            return;
        }
        close(osfd);
        shard->cancelled_count++;
    }
}

struct accept_loop {
    struct st__cleanup cleanup; /* on_error may end the task by st_thread_exit() */
    struct st__shard *shard;
};

static void restart_accept_loop(struct st__cleanup *cleanup)
{
    struct st__shard *const shard = ST__CONTAINER_OF(cleanup, struct accept_loop, cleanup)->shard;

    shard->acceptor = nullptr;
    if (!st__is_orphaned(shard->group) &&
        st_group_spawn(shard->group, st__run_accept_loop, shard, ST_UTIME_NO_WAIT) < 0)
        st__close_listener(shard);
}

/* Runs on return from the loop, and when its stack is unwound. */
static void leave_accept_loop(struct accept_loop *loop)
{
    st__remove_thread_cleanup(&loop->cleanup);
    loop->shard->acceptor = nullptr;
    st__close_listener(loop->shard);
}

int st__run_accept_loop(void *arg)
{
    struct st__shard *const shard = arg;
    [[gnu::cleanup(leave_accept_loop)]] struct accept_loop loop = {.shard = shard};

    st__push_thread_cleanup(&loop.cleanup, restart_accept_loop);
    shard->acceptor = st_thread_self();
    accept_until_drain(shard);
    if (shard->is_draining && !accept_backlog(shard))
        count_backlog(shard);
    return 0;
}
