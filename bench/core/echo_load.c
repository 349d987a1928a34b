/*
 * A load generator for an echo server at $ADDRESS, in server_cpu's protocol. Verifies every reply.
 *
 *   echo_load keep BUSY IDLE REQUESTS     BUSY connections each have one request in flight
 *   echo_load reconnect BUSY 0 REQUESTS   the same, with a new connection for each request
 */
#include "../bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int MESSAGE_SIZE = 64;
constexpr int MAX_EVENTS = 1024;
constexpr int TIMEOUT_MS = 10'000;

struct connection {
    int fd;
    size_t received;
    char request[MESSAGE_SIZE];
};

static struct sockaddr_in server;
static int epoll_fd;
static bool reconnect;
static long sent, completed;

/* SO_LINGER makes close() send a reset, so that no port stays in TIME_WAIT for the next round. */
static void open_connection(struct connection *connection)
{
    static const struct linger reset = {.l_onoff = 1};
    struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};
    const int fd = socket(AF_INET, SOCK_STREAM, 0);

    REQUIRE(fd >= 0 && setsockopt(fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset) == 0);
    REQUIRE(connect(fd, (const struct sockaddr *)&server, sizeof server) == 0);
    REQUIRE(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0);
    connection->fd = fd;
}

static void send_request(struct connection *connection)
{
    if (!connection->fd)
        open_connection(connection);
    sent++;
    memset(connection->request, (int)(sent % 251), MESSAGE_SIZE);
    memcpy(connection->request, &sent, sizeof sent);
    connection->received = 0;
    REQUIRE(send(connection->fd, connection->request, MESSAGE_SIZE, MSG_NOSIGNAL) == MESSAGE_SIZE);
}

/* Returns true if the reply is now complete. */
static bool receive_reply(struct connection *connection)
{
    char reply[MESSAGE_SIZE + 1];
    const ssize_t size = recv(connection->fd, reply, sizeof reply, 0);

    REQUIRE(size > 0 && connection->received + size <= MESSAGE_SIZE);
    REQUIRE(memcmp(reply, connection->request + connection->received, size) == 0);
    connection->received += size;
    if (connection->received < MESSAGE_SIZE)
        return false;
    completed++;
    if (reconnect) {
        close(connection->fd);
        connection->fd = 0;
    }
    return true;
}

/* Completes `request_count` requests, and at least one on each of the `count` connections. */
static void run_requests(struct connection *connections, long count, long request_count)
{
    static struct epoll_event events[MAX_EVENTS];
    const long target_count = sent + request_count;

    for (long i = 0; i < count; i++)
        send_request(&connections[i]);
    while (completed < sent) {
        const int ready = epoll_wait(epoll_fd, events, MAX_EVENTS, TIMEOUT_MS);
        REQUIRE(ready > 0);
        for (int i = 0; i < ready; i++)
            if (receive_reply(events[i].data.ptr) && sent < target_count)
                send_request(events[i].data.ptr);
    }
}

static void report_progress(void)
{
    printf("%ld\n", completed);
    REQUIRE(fflush(stdout) == 0 && getchar() == '\n');
}

int main(int argc, char **argv)
{
    /* Connections opened at a time: fewer than the smallest default listen backlog, 128. */
    constexpr long CONNECT_BATCH_SIZE = 100;
    static struct connection *connections;

    REQUIRE(argc == 5);
    reconnect = strcmp(argv[1], "reconnect") == 0;
    const long busy_count = bench_parse_count(argv[2]),
               total_count = busy_count + bench_parse_count(argv[3]);
    const long request_count = bench_parse_count(argv[4]);
    server = bench_get_server_address();
    connections = calloc(total_count, sizeof *connections);
    epoll_fd = epoll_create1(0);
    REQUIRE(connections && epoll_fd >= 0);

    for (long i = 0; i < total_count; i += CONNECT_BATCH_SIZE)
        run_requests(connections + i,
                     total_count - i < CONNECT_BATCH_SIZE ? total_count - i : CONNECT_BATCH_SIZE,
                     0);
    run_requests(connections, busy_count, request_count / 10);
    report_progress();
    run_requests(connections, busy_count, request_count);
    report_progress();
    return 0;
}
