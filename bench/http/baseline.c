/*
 * The baseline HTTP server: an epoll loop that parses nothing. For every request-sized run of input
 * bytes, it sends a precomputed response. It has no timeouts.
 *
 *   baseline REQUEST_FILE BODY_FILE
 */
#include "../bench.h"
#include "read_file.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int MAX_EVENTS = 1024;
constexpr int MAX_DESCRIPTORS = 1024;
constexpr int MAX_DEPTH = 16;

static struct bytes request, response; /* `response.data` has MAX_DEPTH copies */
static bool closes_connection;

static void add_to_epoll(int epoll_fd, int fd)
{
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};

    REQUIRE(fd < MAX_DESCRIPTORS && epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0);
}

static void serve_requests(int fd)
{
    static char buffer[64 * 1024];
    static size_t partial_sizes[MAX_DESCRIPTORS];
    const ssize_t read_size = recv(fd, buffer, sizeof buffer, 0);
    const size_t input_size = read_size > 0 ? partial_sizes[fd] + read_size : 0,
                 count = input_size / request.size;

    partial_sizes[fd] = input_size % request.size;
    REQUIRE(count <= MAX_DEPTH);
    if (count > 0)
        REQUIRE(send(fd, response.data, count * response.size, closes_connection ? MSG_MORE : 0) >
                0);
    if (read_size <= 0 || (count > 0 && closes_connection))
        close(fd);
}

int main(int argc, char **argv)
{
    static struct epoll_event events[MAX_EVENTS];

    REQUIRE(argc == 3);
    request = read_file(argv[1], 1);
    closes_connection = strstr(request.data, "Connection: close");
    const struct bytes body = read_file(argv[2], 1);
    FILE *copies = open_memstream(&response.data, &response.size);
    for (int i = 0; i < MAX_DEPTH; i++)
        fprintf(copies,
                "HTTP/1.1 200 OK\r\nDate: Sun, 06 Nov 1994 08:49:37 GMT\r\n"
                "Content-Type: text/plain\r\nContent-Length: %zu\r\n\r\n%s",
                body.size, body.data);
    REQUIRE(fclose(copies) == 0);
    response.size /= MAX_DEPTH;
    free(body.data);

    const int epoll_fd = epoll_create1(0), listener = bench_listen();
    add_to_epoll(epoll_fd, listener);
    for (;;) {
        const int ready = epoll_wait(epoll_fd, events, MAX_EVENTS, -1);
        for (int i = 0; i < ready; i++) {
            if (events[i].data.fd != listener)
                serve_requests(events[i].data.fd);
            else
                for (int fd; (fd = accept(listener, nullptr, nullptr)) >= 0;)
                    add_to_epoll(epoll_fd, fd);
        }
    }
}
