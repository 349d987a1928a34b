/* Hooked connect, accept, poll and sleep calls return the same results and errno as libc's. */
#include "parity.h"

#include <sys/epoll.h>
#include <sys/un.h>
#include <threads.h>

/* ---- Connections ---- */

static struct sockaddr_in address;

static void accept_and_close(int listener)
{
    close_fd(accept(listener, nullptr, nullptr));
}

static void connect_and_close(int)
{
    close_fd(connect_loopback(SOCK_STREAM, &address));
}

static int connect_to_address(int fd)
{
    return connect(fd, (struct sockaddr *)&address, sizeof address);
}

PARITY_TEST(connecting)
{
    const int listener = bind_loopback(SOCK_STREAM, &address);
    const int fd = create_socket(AF_INET, SOCK_STREAM),
              timed_fd = create_socket(AF_INET, SOCK_STREAM);

    RECORD(connect_to_address(fd));
    CHECK_EQ(listen(listener, 0), 0);
    RECORD(connect_to_address(fd));
    RECORD(connect_to_address(fd));
    RECORD(fcntl(fd, F_GETFL) & O_NONBLOCK);
    RECORD(connect(fd, (struct sockaddr *)&address, 1));
    RECORD(connect_to_address(open_pipe_fds().local));

    /* The backlog is full, so the kernel drops these SYNs. */
    CHECK_EQ(poll(&(struct pollfd){listener, POLLIN, 0}, 1, -1), 1);
    RECORD(connect_to_address(create_socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK)));
    set_socket_timeout(timed_fd, SO_SNDTIMEO, SHORT_DELAY_US);
    RECORD(connect_to_address(timed_fd));
    RECORD(connect_to_address(timed_fd));
}

PARITY_TEST(connecting_to_a_full_unix_socket)
{
    const int listener = create_socket(AF_UNIX, SOCK_STREAM),
              timed_fd = create_socket(AF_UNIX, SOCK_STREAM);
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    struct sockaddr *const to = (struct sockaddr *)&name;
    socklen_t size = sizeof name;

    CHECK(bind(listener, to, sizeof name.sun_family) == 0 && listen(listener, 0) == 0);
    CHECK_EQ(getsockname(listener, to, &size), 0);
    RECORD(connect(create_socket(AF_UNIX, SOCK_STREAM), to, size));
    set_socket_timeout(timed_fd, SO_SNDTIMEO, SHORT_DELAY_US);
    RECORD(connect(timed_fd, to, size));
    run_after_delay(accept_and_close, listener);
    RECORD(connect(create_socket(AF_UNIX, SOCK_STREAM), to, size));
}

PARITY_TEST(accepting)
{
    const int listener = listen_on_loopback(8, &address);
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;

    run_after_delay(connect_and_close, -1);
    RECORD(fcntl(accept(listener, (struct sockaddr *)&peer, &size), F_GETFL));
    RECORD(size);
    run_after_delay(connect_and_close, -1);
    RECORD(fcntl(accept4(listener, nullptr, nullptr, SOCK_NONBLOCK), F_GETFL));
    RECORD(fcntl(listener, F_GETFL));
    RECORD(accept4(listener, nullptr, nullptr, -1));
    RECORD(accept(create_socket(AF_INET, SOCK_STREAM), nullptr, nullptr));
    RECORD(accept(create_socket(AF_INET, SOCK_DGRAM), nullptr, nullptr));
    RECORD(accept(open_pipe_fds().local, nullptr, nullptr));
    RECORD(accept(open_unix_fds(SOCK_STREAM).local, nullptr, nullptr));
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): tests an invalid descriptor */
    RECORD(accept(-1, nullptr, nullptr));
    set_socket_timeout(listener, SO_RCVTIMEO, SHORT_DELAY_US);
    RECORD(accept(listener, nullptr, nullptr));
    set_socket_timeout(listener, SO_RCVTIMEO, 0);
    CHECK_EQ(fcntl(listener, F_SETFL, O_NONBLOCK), 0);
    RECORD(accept(listener, nullptr, nullptr));
    CHECK_EQ(fcntl(listener, F_SETFL, 0), 0);
    run_after_delay(shut_down_socket, listener);
    RECORD(accept(listener, nullptr, nullptr));
}

/* ---- Polling and sleeping ---- */

static const struct timespec short_timeout = {0, SHORT_DELAY_US * 1000}, invalid_timeout = {0, -1};

PARITY_TEST(polling)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM);
    struct pollfd poll_fds[] = {
        {fds.local, POLLIN, -1}, {-1, POLLIN, -1}, {fds.local, POLLPRI, -1}};

    RECORD(poll(poll_fds, COUNT(poll_fds), 1));
    RECORD(ppoll(poll_fds, COUNT(poll_fds), &short_timeout, nullptr));
    RECORD(ppoll(poll_fds, COUNT(poll_fds), &invalid_timeout, nullptr));
    RECORD(poll(nullptr, 0, 1));
    run_after_delay(write_hello, fds.peer);
    RECORD(poll(poll_fds, COUNT(poll_fds), -1));
    RECORD(poll_fds[0].revents << 16 | poll_fds[1].revents | poll_fds[2].revents);
    RECORD(read(fds.local, (char[8]){0}, 8));
    run_after_delay(close_fd, fds.peer);
    RECORD(ppoll(poll_fds, COUNT(poll_fds), nullptr, nullptr));
    RECORD(poll_fds[0].revents << 16 | poll_fds[2].revents);
    join_helper();
    poll_fds[1].fd = fds.peer;
    RECORD(poll(poll_fds, COUNT(poll_fds), -1));
    RECORD(poll_fds[1].revents);
}

static fd_set *make_singleton_set(fd_set *set, int fd)
{
    FD_ZERO(set);
    FD_SET(fd, set);
    return set;
}

PARITY_TEST(selecting)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM), hung_up = open_pipe_fds();
    struct timeval timeout = {0, SHORT_DELAY_US};
    fd_set readable, exceptional;

    close_fd(hung_up.peer);
    RECORD(select(FD_SETSIZE, make_singleton_set(&readable, fds.local), nullptr,
                  make_singleton_set(&exceptional, hung_up.local), &timeout));
    RECORD(FD_ISSET(fds.local, &readable) || FD_ISSET(hung_up.local, &exceptional) ||
           timeout.tv_usec);
    RECORD(pselect(fds.local + 1, make_singleton_set(&readable, fds.local), nullptr, nullptr,
                   &short_timeout, nullptr));
    RECORD(
        select(FD_SETSIZE, make_singleton_set(&readable, hung_up.peer), nullptr, nullptr, nullptr));
    RECORD(select(-1, nullptr, nullptr, nullptr, nullptr));
    RECORD(select(0, nullptr, nullptr, nullptr, &(struct timeval){-1, 0}));

    FD_ZERO(&readable);
    for (int i = 0; i < 40; i++) {
        const int copy = dup(fds.local);

        FD_SET(copy, &readable);
    }
    timeout = (struct timeval){0, 100 * SECOND};
    run_after_delay(write_hello, fds.peer);
    RECORD(select(FD_SETSIZE, &readable, nullptr, make_singleton_set(&exceptional, hung_up.local),
                  &timeout));
    RECORD(FD_ISSET(hung_up.local, &exceptional));
    RECORD(timeout.tv_sec > 50 && timeout.tv_sec <= 100);
}

PARITY_TEST(selecting_beyond_fd_setsize)
{
    fd_set writable;

    RECORD(select(getdtablesize(), nullptr, make_singleton_set(&writable, open_pipe_fds().peer),
                  nullptr, nullptr));
}

PARITY_TEST(epoll)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM);
    const int epoll = epoll_create1(0);
    struct epoll_event event = {EPOLLIN | EPOLLET, {.u32 = 7}};

    CHECK_EQ(epoll_ctl(epoll, EPOLL_CTL_ADD, fds.local, &event), 0);
    run_after_delay(write_hello, fds.peer);
    RECORD(epoll_wait(epoll, &event, 1, -1));
    RECORD(event.data.u32);
    RECORD(epoll_wait(epoll, &event, 1, 1));
    run_after_delay(write_hello, fds.peer);
    RECORD(epoll_pwait(epoll, &event, 1, -1, nullptr));
    RECORD(epoll_wait(fds.local, &event, 1, -1));
}

PARITY_TEST(epoll_with_a_timespec)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM);
    const int epoll = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};

    CHECK_EQ(epoll_ctl(epoll, EPOLL_CTL_ADD, fds.local, &event), 0);
    RECORD(epoll_pwait2(epoll, &event, 1, &short_timeout, nullptr));
    RECORD(epoll_pwait2(epoll, &event, 1, &invalid_timeout, nullptr));
    run_after_delay(write_hello, fds.peer);
    RECORD(epoll_pwait2(epoll, &event, 1, nullptr, nullptr));
}

static void handle_signal(int)
{
}

PARITY_TEST(a_mask_that_unblocks_a_signal)
{
    struct epoll_event event;
    sigset_t blocked, empty_mask;
    fd_set readable;

    sigemptyset(&empty_mask);
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    CHECK(signal(SIGUSR1, handle_signal) != SIG_ERR &&
          sigprocmask(SIG_BLOCK, &blocked, nullptr) == 0);
    run_after_delay(signal_process, SIGUSR1);
    RECORD(ppoll(nullptr, 0, nullptr, &empty_mask));
    run_after_delay(signal_process, SIGUSR1);
    RECORD(pselect(FD_SETSIZE, make_singleton_set(&readable, open_pipe_fds().local), nullptr,
                   nullptr, nullptr, &empty_mask));
    run_after_delay(signal_process, SIGUSR1);
    RECORD(epoll_pwait(epoll_create1(0), &event, 1, -1, &empty_mask));
    RECORD(ppoll(nullptr, 0, &short_timeout, &empty_mask));
    signal_process(SIGUSR1);
    RECORD(ppoll(nullptr, 0, &short_timeout, &blocked));
    RECORD(ppoll(nullptr, 0, nullptr, &empty_mask));
}

PARITY_TEST(sleeping)
{
    RECORD(sleep(0));
    RECORD(usleep(1));
    RECORD(nanosleep(&short_timeout, nullptr));
    RECORD(nanosleep(&invalid_timeout, nullptr));
    RECORD(clock_nanosleep(CLOCK_MONOTONIC, 0, &short_timeout, nullptr));
    RECORD(clock_nanosleep(CLOCK_REALTIME, TIMER_ABSTIME, &short_timeout, nullptr));
    RECORD(clock_nanosleep(CLOCK_MONOTONIC, 0, &invalid_timeout, nullptr));
    RECORD(thrd_sleep(&short_timeout, nullptr));
    RECORD(thrd_sleep(&invalid_timeout, nullptr));
    RECORD(clock_nanosleep(CLOCK_THREAD_CPUTIME_ID, 0, &short_timeout, nullptr));
}
