/*
 * A load generator for an HTTP server at $ADDRESS, in server_cpu's protocol. Every response must
 * have status 200 and the body in BODY_FILE. Linked with transport_tls.c it is tls_load, for HTTPS.
 *
 *   load REQUEST_FILE BODY_FILE CONNECTIONS DEPTH REQUESTS   pipelines DEPTH requests at a time
 *   load REQUEST_FILE BODY_FILE CONNECTIONS idle SERVER      prints SERVER's bytes per connection
 */
#include "../bench.h"
#include "../child.h"
#include "read_file.h"
#include "transport.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

constexpr int MAX_EVENTS = 1024;
constexpr int TIMEOUT_MS = 10'000;

struct connection {
    struct transport transport;
    long pending_count;
    char head[512];
    size_t head_size, body_size;
    bool in_body;
};

static struct sockaddr_in server;
static struct bytes batch, body;
static long depth, sent, completed;
static bool reconnect;
static int epoll_fd;

/* SO_LINGER makes close() send a reset, so that no port stays in TIME_WAIT for the next round. */
static void send_batch(struct connection *connection)
{
    if (!connection->transport.fd) {
        const int fd = connection->transport.fd = socket(AF_INET, SOCK_STREAM, 0);
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = connection};

        REQUIRE(fd >= 0);
        REQUIRE(
            !setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)));
        REQUIRE(!connect(fd, (const struct sockaddr *)&server, sizeof server));
        REQUIRE(!epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event));
        open_transport(&connection->transport);
    }
    sent += connection->pending_count = depth;
    REQUIRE(send_bytes(&connection->transport, batch.data, batch.size) == (ssize_t)batch.size);
}

/* check_head() and check_body() return how many bytes of `data` they consumed. */

static size_t check_head(struct connection *connection, const char *data, size_t size)
{
    static const char field[] = "\r\nContent-Length: ";
    const size_t before = connection->head_size, free_size = sizeof connection->head - 1 - before;

    REQUIRE(free_size > 0 && connection->pending_count > 0);
    size = size < free_size ? size : free_size;
    *(char *)mempcpy(connection->head + before, data, size) = '\0';
    connection->head_size += size;

    const char *end = strstr(connection->head, "\r\n\r\n");
    if (!end)
        return size;
    const char *length = strstr(connection->head, field);
    REQUIRE(strstr(connection->head, "HTTP/1.1 200 OK\r\n") == connection->head);
    REQUIRE(length && length < end && strtoul(length + strlen(field), nullptr, 10) == body.size);
    connection->in_body = true;
    return (size_t)(end + 4 - connection->head) - before;
}

static size_t check_body(struct connection *connection, const char *data, size_t size)
{
    const size_t left = body.size - connection->body_size;

    size = size < left ? size : left;
    REQUIRE(memcmp(data, body.data + connection->body_size, size) == 0);
    connection->body_size += size;
    if (size == left) {
        connection->head_size = connection->body_size = connection->in_body = 0;
        connection->pending_count--;
        completed++;
    }
    return size;
}

/* Returns true if every response of the batch has now arrived. */
static bool receive_responses(struct connection *connection)
{
    static char data[256 * 1024];
    const ssize_t size = receive_bytes(&connection->transport, data, sizeof data);

    REQUIRE(size > 0);
    for (size_t done = 0; done < (size_t)size;)
        done +=
            (connection->in_body ? check_body : check_head)(connection, data + done, size - done);
    if (connection->pending_count == 0 && reconnect) {
        close_transport(&connection->transport);
        connection->transport.fd = 0;
    }
    return connection->pending_count == 0;
}

/* Completes `requests` requests, and at least one batch on each of the `count` connections. */
static void run_requests(struct connection *connections, long count, long requests)
{
    static struct epoll_event events[MAX_EVENTS];
    const long target_count = sent + requests;

    for (long i = 0; i < count; i++)
        send_batch(&connections[i]);
    while (completed < sent) {
        const int ready = epoll_wait(epoll_fd, events, MAX_EVENTS, TIMEOUT_MS);
        REQUIRE(ready > 0);
        for (int i = 0; i < ready; i++)
            if (receive_responses(events[i].data.ptr) && sent < target_count)
                send_batch(events[i].data.ptr);
    }
}

static void measure_memory(struct connection *connections, long count, const char *command)
{
    constexpr long CONNECT_BATCH_SIZE = 100; /* fits the smallest default listen backlog */
    constexpr unsigned IDLE_TIME_S = 5;
    const struct child child = child_start_server(command);

    REQUIRE(count % CONNECT_BATCH_SIZE == 0);
    server = bench_get_server_address();

    run_requests(connections, CONNECT_BATCH_SIZE, 0);
    sleep(IDLE_TIME_S);
    const double before = bench_memory(child.pid);
    for (long i = CONNECT_BATCH_SIZE; i < count; i += CONNECT_BATCH_SIZE)
        run_requests(connections + i, CONNECT_BATCH_SIZE, 0);
    sleep(IDLE_TIME_S);
    const double after = bench_memory(child.pid);
    child_kill(&child);
    bench_report((after - before) / (double)(count - CONNECT_BATCH_SIZE));
}

int main(int argc, char **argv)
{
    static struct connection *connections;

    REQUIRE(argc == 6);
    const bool idle = strcmp(argv[4], "idle") == 0;
    const long count = bench_parse_count(argv[3]);
    depth = idle ? 1 : bench_parse_count(argv[4]);
    batch = read_file(argv[1], depth);
    body = read_file(argv[2], 1);
    reconnect = strstr(batch.data, "Connection: close");
    connections = calloc(count, sizeof *connections);
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    REQUIRE(connections && epoll_fd >= 0);
    if (idle)
        measure_memory(connections, count, argv[5]);

    server = bench_get_server_address();
    for (long requests = bench_parse_count(argv[5]), divisor = 10; divisor > 0; divisor /= 10) {
        run_requests(connections, count, requests / divisor);
        printf("%ld\n", completed);
        REQUIRE(fflush(stdout) == 0 && getchar() == '\n');
    }
    return 0;
}
