/* st_dial(): concurrent connection attempts (Happy Eyeballs, RFC 8305) in the calling thread. */
#include "address.h"
#include "core/runtime.h"
#include "stream.h"

constexpr st_utime_t ATTEMPT_DELAY_US = 250'000;        /* the RFC's Connection Attempt Delay */
constexpr st_utime_t BACKLOG_RETRY_INTERVAL_US = 2'000; /* for the full backlog of a Unix socket */

static const struct st__wait_type dial_wait_type = {.name = "dial", .abort_mask = ST__ALL_ABORTS};

struct dial_state {
    struct st__cleanup cleanup;
    struct pollfd attempts[ST__MAX_ADDRESS_COUNT]; /* those in progress */
    size_t count;
    int newest_fd; /* the attempt within its ATTEMPT_DELAY_US, or -1 */
    int error;
};

static void close_attempts(struct st__cleanup *cleanup)
{
    const struct dial_state *const dial = ST__CONTAINER_OF(cleanup, struct dial_state, cleanup);

    for (size_t i = 0; i < dial->count; i++)
        st__close_and_fail(dial->attempts[i].fd);
}

/* Keeps the first error, unless that only means that its address family is unavailable here. */
static void record_error(struct dial_state *dial, int error)
{
    if (!dial->error || dial->error == ENETUNREACH || dial->error == EAFNOSUPPORT ||
        dial->error == EADDRNOTAVAIL)
        dial->error = error;
}

/* connect(2) on a Unix socket fails with EAGAIN if the backlog is full, and cannot be polled. */
static int start_connect(int osfd, const struct st_address *address, st_utime_t deadline)
{
    while (st__libc.connect(osfd, st__get_sockaddr(address), address->size) < 0) {
        if (errno != EAGAIN || address->storage.ss_family != AF_UNIX)
            return errno == EINPROGRESS ? 0 : -1;

        const st_utime_t remaining_time = st__get_remaining_time(deadline);

        if (remaining_time == 0)
            return st__fail(ETIME);
        if (st_usleep(st__min(remaining_time, BACKLOG_RETRY_INTERVAL_US)) < 0)
            return -1;
    }
    return 0;
}

static void start_attempt(struct dial_state *dial, const struct st_address *address,
                          st_utime_t deadline)
{
    const int osfd = st__open_socket(address->storage.ss_family, SOCK_STREAM);

    if (osfd >= 0) {
        dial->attempts[dial->count++] = (struct pollfd){osfd, POLLOUT, 0};
        if (start_connect(osfd, address, deadline) == 0) {
            dial->newest_fd = osfd;
            return;
        }
        st__close_and_fail(dial->attempts[--dial->count].fd);
    }
    record_error(dial, errno);
}

/* Returns 0 if the attempt has connected to a server, its error if not, or -1 with errno. */
static int get_connect_error(const struct pollfd *attempt, const struct st_address *destination)
{
    if (attempt->revents != POLLOUT) {
        const int error = st__get_option(attempt->fd, SOL_SOCKET, SO_ERROR);

        if (error != 0)
            return error;
    }
    if (!st__is_self_connected(attempt->fd, destination))
        return 0;
    /* Close with a reset: TIME_WAIT would keep a server from binding the port. */
    setsockopt(attempt->fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1},
               sizeof(struct linger));
    return ECONNREFUSED;
}

/* Removes completed attempts up to the first successful one. Returns its descriptor, or -1. */
static int take_connected_socket(struct dial_state *dial, const struct st_address *destination)
{
    for (size_t i = 0; i < dial->count;) {
        const struct pollfd attempt = dial->attempts[i];

        if (!attempt.revents) {
            i++;
            continue;
        }
        dial->attempts[i] = dial->attempts[--dial->count];

        const int error = get_connect_error(&attempt, destination);

        if (error == 0)
            return attempt.fd;
        record_error(dial, error < 0 ? errno : error);
        close(attempt.fd);
        if (attempt.fd == dial->newest_fd)
            dial->newest_fd = -1;
    }
    return -1;
}

static int run_attempts(struct dial_state *dial, const struct st_address *addresses, int count,
                        st_utime_t deadline)
{
    st_utime_t next_attempt_time = 0;

    for (int next = 0;;) {
        while (dial->newest_fd < 0 && next < count) {
            start_attempt(dial, &addresses[next++], deadline);
            next_attempt_time =
                next < count ? st__get_deadline(ATTEMPT_DELAY_US) : ST_UTIME_NO_TIMEOUT;
        }
        if (dial->count == 0)
            return st__fail(dial->error);

        const st_utime_t wait_deadline = st__min(next_attempt_time, deadline);

        if (st__wait_raw(dial->attempts, dial->count, &dial_wait_type,
                         st__get_remaining_time(wait_deadline)) < 0) {
            if (errno != ETIME || wait_deadline == deadline)
                return -1;
            dial->newest_fd = -1;
            continue;
        }

        const int osfd = take_connected_socket(dial, addresses); /* they all have the same port */

        if (osfd >= 0)
            return osfd;
    }
}

st_stream_t st_dial(const char *address, st_utime_t timeout)
{
    const st_utime_t deadline = st__get_deadline(timeout);
    struct st_address addresses[ST__MAX_ADDRESS_COUNT];
    const int count =
        st__resolve(address, ST__RESOLVE_CONNECT, addresses, ST__MAX_ADDRESS_COUNT, timeout);
    struct dial_state dial = {.newest_fd = -1};

    if (count < 0)
        return nullptr;
    /* Fail a pending interrupt or cancellation now, before a connection is opened. */
    if (st__get_pending_aborts() && st__wait(nullptr, &dial_wait_type, ST_UTIME_NO_TIMEOUT) < 0)
        return nullptr;
    st__push_thread_cleanup(&dial.cleanup, close_attempts);

    const int osfd = run_attempts(&dial, addresses, count, deadline);

    st__remove_thread_cleanup(&dial.cleanup);
    close_attempts(&dial.cleanup);
    return osfd < 0 ? nullptr : st__stream_adopt(st__netfd_adopt(osfd, ST__STREAM_SOCKET));
}
