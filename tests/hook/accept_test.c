/* A blocking listener that VPs, pthreads and processes share never blocks a VP. */
#include "hooked.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

enum { ACCEPTOR_COUNT = 4, CONNECTION_COUNT = 400 };

static int shared_listener;
static struct fd_pair stop_pipe;

static void *run_accept_loop(void *unused)
{
    for (int client; (client = accept(shared_listener, nullptr, nullptr)) >= 0; close(client))
        CHECK_EQ(write(client, "x", 1), 1);
    return unused;
}

/* An acceptor that lost a race and blocked in accept() would never read EOF from stop_pipe. */
static void *run_acceptor_vp(void *unused)
{
    CHECK(st_init() == 0 && st_hook_enable(1) >= 0);
    spawn(run_accept_loop, nullptr);
    CHECK_EQ(read_one_byte(AS_POINTER(stop_pipe.local)), 0);
    st_destroy();
    return unused;
}

HOOKED_TEST(processes_and_vps_can_share_a_blocking_listener)
{
    struct sockaddr_in address;
    pid_t children[ACCEPTOR_COUNT / 2];

    shared_listener = listen_on_loopback(SOMAXCONN, &address);
    stop_pipe = open_pipe_fds();
    for (int i = 0; i < COUNT(children); i++) {
        if ((children[i] = fork()) == 0) {
            pthread_t second;

            close(stop_pipe.peer);
            CHECK_EQ(pthread_create(&second, nullptr, run_acceptor_vp, nullptr), 0);
            run_acceptor_vp(nullptr);
            _exit(pthread_join(second, nullptr));
        }
    }
    for (int i = 0; i < CONNECTION_COUNT; i++) {
        const int fd = connect_loopback(SOCK_STREAM, &address);

        CHECK_EQ(read_one_byte(AS_POINTER(fd)), 'x');
        close(fd);
    }
    close(stop_pipe.peer);
    for (int i = 0; i < COUNT(children); i++)
        CHECK_EQ(wait_for_child(children[i]), 0);
}

/* The child holds the lock that any version of libst-hook holds between its poll() and its
 * accept(). */
HOOKED_TEST(accept_leaves_a_connection_to_the_process_that_has_locked_the_listener)
{
    struct sockaddr_in address;
    const int listener = listen_on_loopback(8, &address);
    const struct fd_pair channel = open_unix_fds(SOCK_STREAM);

    connect_loopback(SOCK_STREAM, &address);
    CHECK_OP(accept(listener, nullptr, nullptr), >=, 0);

    const pid_t child = fork();

    if (child == 0) {
        CHECK_EQ(fcntl(listener, F_SETLK, &(struct flock){.l_type = F_WRLCK}), 0);
        CHECK_EQ(write(channel.peer, "x", 1), 1);
        _exit(read_one_byte(AS_POINTER(channel.peer)) != AS_POINTER('x'));
    }
    CHECK_EQ(read_one_byte(AS_POINTER(channel.local)), 'x');
    connect_loopback(SOCK_STREAM, &address);
    set_socket_timeout(listener, SO_RCVTIMEO, 10'000);
    CHECK_FAILS(accept(listener, nullptr, nullptr), EAGAIN);
    CHECK_EQ(write(channel.local, "x", 1), 1);
    CHECK_EQ(wait_for_child(child), 0);
    CHECK_OP(accept(listener, nullptr, nullptr), >=, 0);
}

static void *run_unhooked_accept_loop(void *listener)
{
    for (int client; (client = accept((int)(intptr_t)listener, nullptr, nullptr)) >= 0;
         close(client))
        CHECK_EQ(write(client, "x", 1), 1);
    return nullptr;
}

/* The clients run on the acceptor's VP, so they stop if it loses a race and blocks. */
HOOKED_TEST(a_pthread_and_a_vp_can_share_a_blocking_listener)
{
    struct sockaddr_in address;
    pthread_t thread;

    shared_listener = listen_on_loopback(SOMAXCONN, &address);
    CHECK_EQ(pthread_create(&thread, nullptr, run_unhooked_accept_loop,
                            AS_POINTER(dup(shared_listener))),
             0);

    st_thread_t acceptor = spawn(run_accept_loop, nullptr);

    for (int i = 0; i < 5 * CONNECTION_COUNT; i++) {
        const int fd = connect_loopback(SOCK_STREAM, &address);

        CHECK_EQ(read_one_byte(AS_POINTER(fd)), 'x');
        close(fd);
    }
    CHECK_EQ(shutdown(shared_listener, SHUT_RDWR), 0);
    join(acceptor);
    CHECK_EQ(pthread_join(thread, nullptr), 0);
}

static atomic_int acceptor_tid;

static void *publish_tid_and_accept(void *listener)
{
    acceptor_tid = gettid();
    return encode_result(accept((int)(intptr_t)listener, nullptr, nullptr));
}

static bool is_thread_sleeping(int tid)
{
    char path[64], state = 0;

    snprintf(path, sizeof path, "/proc/self/task/%d/stat", tid);

    FILE *const file = fopen(path, "r");

    CHECK(file && fscanf(file, "%*d (%*[^)]) %c", &state) == 1);
    fclose(file);
    return state == 'S';
}

/* Returns a pthread that is blocked in accept(). */
static pthread_t start_unhooked_acceptor(int listener)
{
    pthread_t thread;

    acceptor_tid = 0;
    CHECK_EQ(pthread_create(&thread, nullptr, publish_tid_and_accept, AS_POINTER(listener)), 0);
    do
        usleep(1000);
    while (!acceptor_tid || !is_thread_sleeping(acceptor_tid));
    return thread;
}

HOOKED_TEST(a_pthread_that_was_cancelled_in_accept_excludes_no_acceptor)
{
    struct sockaddr_in address;
    const int listener = listen_on_loopback(8, &address);
    const pthread_t thread = start_unhooked_acceptor(listener);

    CHECK(pthread_cancel(thread) == 0 && pthread_join(thread, nullptr) == 0);
    connect_loopback(SOCK_STREAM, &address);
    CHECK_OP(accept(listener, nullptr, nullptr), >=, 0);
}

HOOKED_TEST(a_pthread_that_accepts_on_a_closed_listener_does_not_exclude_its_successor)
{
    struct sockaddr_in old_address, address;
    const int listener = listen_on_loopback(8, &old_address);
    const pthread_t thread = start_unhooked_acceptor(listener);

    CHECK_EQ(dup2(listen_on_loopback(8, &address), listener), listener);
    connect_loopback(SOCK_STREAM, &address);
    CHECK_OP(accept(listener, nullptr, nullptr), >=, 0);
    connect_loopback(SOCK_STREAM, &old_address);
    CHECK_EQ(pthread_join(thread, nullptr), 0);
}
