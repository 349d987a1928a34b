/*
 * The baseline echo server: one epoll loop, one buffer, and a recv and a send per request. It has
 * no timeouts, and closes a connection if the reply does not fit the send buffer.
 */
#include "../bench.h"

#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int MAX_EVENTS = 1024;

static void add_to_epoll(int epoll_fd, int fd)
{
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};

    REQUIRE(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0);
}

static void echo_input(int fd)
{
    static char buffer[2048];
    const ssize_t size = recv(fd, buffer, sizeof buffer, 0);

    if (size <= 0 || send(fd, buffer, size, MSG_NOSIGNAL) != size)
        close(fd);
}

int main(void)
{
    static struct epoll_event events[MAX_EVENTS];
    const int epoll_fd = epoll_create1(0), listener = bench_listen();

    add_to_epoll(epoll_fd, listener);
    for (;;) {
        const int ready = epoll_wait(epoll_fd, events, MAX_EVENTS, -1);
        for (int i = 0; i < ready; i++) {
            if (events[i].data.fd != listener)
                echo_input(events[i].data.fd);
            else
                for (int fd; (fd = accept4(listener, nullptr, nullptr, SOCK_NONBLOCK)) >= 0;)
                    add_to_epoll(epoll_fd, fd);
        }
    }
}
