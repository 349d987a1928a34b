/*
 * Scalability benchmarks of the HTTP server. The clients run in a child process, whose CPU time is
 * not counted.
 */
#include "scale.h"

#include <signal.h>
#include <st_http.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>

constexpr long CONNECTION_COUNT = 50; /* for the benchmark of routes */
constexpr size_t BUFFER_SIZE = 256;

static char address[ST_ADDRESS_TEXT_SIZE];
static long routes, response_count;

static int handle_request(st_http_t http, void *)
{
    response_count++;
    return st_http_reply(http, 204, nullptr, nullptr, 0);
}

/* Sends requests until the server closes the connection, and then exits the process. */
static void *send_requests_forever(void *stream)
{
    for (char text[BUFFER_SIZE];;) {
        const int length =
            snprintf(text, BUFFER_SIZE, "GET /pages/%ld/x HTTP/1.1\r\nHost: h\r\n\r\n",
                     get_random_below(routes));

        if (st_stream_write(stream, text, length, ST_UTIME_NO_TIMEOUT) < 0 ||
            st_stream_read_until(stream, text, BUFFER_SIZE, "\r\n\r\n", ST_UTIME_NO_TIMEOUT) <= 0)
            _exit(0);
        REQUIRE(strncmp(text, "HTTP/1.1 204", 12) == 0);
    }
    return nullptr;
}

static void run_clients(long connections)
{
    static st_stream_t streams[MAX_FD_COUNT];

    REQUIRE(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
    for (long i = 0; i < connections; i++)
        REQUIRE((streams[i] = st_dial(address, 60 * SECOND)));
    for (long i = 0; i < connections; i++)
        REQUIRE(st_thread_create(send_requests_forever, streams[i], 0, 0));
    st_sleep(-1);
}

static void start_server(long connections, long route_count)
{
    static struct st_server_options options = {.handler = st_http_serve};
    st_netfd_t listener = st_listen("127.0.0.1:0", 0, ST_UTIME_NO_TIMEOUT);

    REQUIRE(listener && st_local_address(listener, address));
    routes = route_count;

    const pid_t child = fork();

    REQUIRE(child >= 0);
    if (child == 0)
        run_clients(connections);
    options.arg = st_site_new(nullptr);
    for (long i = 0; i < routes; i++) {
        char pattern[BUFFER_SIZE];

        snprintf(pattern, BUFFER_SIZE, "/pages/%ld/{name}", i);
        REQUIRE(st_site_route(options.arg, "GET", pattern, handle_request, nullptr) == 0);
    }
    REQUIRE(st_server_start(listener, &options));
}

static void serve_many_connections(void)
{
    start_server(size, 1);
}

static void serve_many_routes(void)
{
    start_server(CONNECTION_COUNT, size);
}

static long count_responses(void)
{
    response_count = 0;
    REQUIRE(st_usleep(SECOND / 200) == 0);
    return response_count;
}

const struct benchmark http_benchmarks[] = {
    {"An HTTP request, by connections", MAX_FD_COUNT, serve_many_connections, nullptr,
     count_responses},
    {"An HTTP request, by routes", MAX_SIZE, serve_many_routes, nullptr, count_responses},
    {},
};
