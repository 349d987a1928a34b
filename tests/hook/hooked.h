/* Test helpers shared by the suites of libst-hook. */
#ifndef HOOKED_H
#define HOOKED_H

#include "../support.h"

#include <st_flow.h>
#include <st_hook.h>
#include <sys/time.h>

/* Defines a test that starts as the primordial thread of a new VP, with hooks on. */
#define HOOKED_TEST(name)                                                                          \
    static void hooked_##name(void);                                                               \
    TEST(name)                                                                                     \
    {                                                                                              \
        CHECK_EQ(st_hook_enable(1), 0);                                                            \
        hooked_##name();                                                                           \
    }                                                                                              \
    static void hooked_##name(void)

/* Two blocking descriptors. Data written to `peer` can be read from `local`. */
struct fd_pair {
    int local, peer;
};

static inline struct fd_pair open_unix_fds(int type)
{
    int fds[2];

    CHECK_EQ(socketpair(AF_UNIX, type, 0, fds), 0);
    return (struct fd_pair){fds[0], fds[1]};
}

static inline struct fd_pair open_pipe_fds(void)
{
    int fds[2];

    CHECK_EQ(pipe(fds), 0);
    return (struct fd_pair){fds[0], fds[1]};
}

static inline int create_socket(int family, int type)
{
    const int fd = socket(family, type, 0);

    CHECK_OP(fd, >=, 0);
    return fd;
}

/* Returns a socket on a loopback port, which it stores in *address. */
static inline int bind_loopback(int type, struct sockaddr_in *address)
{
    const int fd = create_socket(AF_INET, type);
    socklen_t size = sizeof *address;

    memset(address, 0, size);
    address->sin_family = AF_INET;
    address->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    CHECK_EQ(bind(fd, (struct sockaddr *)address, size), 0);
    CHECK_EQ(getsockname(fd, (struct sockaddr *)address, &size), 0);
    return fd;
}

static inline int listen_on_loopback(int backlog, struct sockaddr_in *address)
{
    const int fd = bind_loopback(SOCK_STREAM, address);

    CHECK_EQ(listen(fd, backlog), 0);
    return fd;
}

static inline int connect_loopback(int type, const struct sockaddr_in *address)
{
    const int fd = create_socket(AF_INET, type);

    CHECK_EQ(connect(fd, (const struct sockaddr *)address, sizeof *address), 0);
    return fd;
}

static inline struct fd_pair open_tcp_fds(void)
{
    struct sockaddr_in address;
    const int listener = listen_on_loopback(1, &address),
              client_fd = connect_loopback(SOCK_STREAM, &address);
    const struct fd_pair fds = {accept(listener, nullptr, nullptr), client_fd};

    CHECK_OP(fds.local, >=, 0);
    close(listener);
    return fds;
}

static inline void set_socket_timeout(int fd, int option, long microseconds)
{
    const struct timeval timeout = {microseconds / SECOND, microseconds % SECOND};

    CHECK_EQ(setsockopt(fd, SOL_SOCKET, option, &timeout, sizeof timeout), 0);
}

/* A start function: reads one byte from `fd`. Returns it, or the encode_result() of read(). */
static inline void *read_one_byte(void *fd)
{
    unsigned char byte;
    const ssize_t received = read((int)(intptr_t)fd, &byte, 1);

    return encode_result(received == 1 ? byte : received);
}

static inline void *set_flag(void *flag)
{
    *(bool *)flag = true;
    return nullptr;
}

/* Returns true if usleep() lets another thread run, which means that it is hooked. */
static inline bool does_sleep_yield(void)
{
    bool ran = false;
    st_thread_t other = spawn(set_flag, &ran);

    CHECK_EQ(usleep(1), 0);

    const bool switched = ran;

    join(other);
    return switched;
}

/* Starts `task` in a new group, cancels it when it parks, and waits for it to exit. */
static inline void cancel_when_parked(int (*task)(void *arg), void *arg)
{
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    CHECK(group);
    CHECK_EQ(st_group_spawn(group, task, arg, ST_UTIME_NO_TIMEOUT), 0);
    st_thread_yield();
    CHECK_EQ(st_group_destroy(group), 0);
}

#endif
