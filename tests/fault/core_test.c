/* The core with each allocation and system call failing in turn. */
#include "fault.h"

#include <fcntl.h>

static st_thread_t attempt_spawn(void *(*start)(void *arg), void *arg, int stack_size)
{
    st_thread_t thread;

    ATTEMPT(thread = st_thread_create(start, arg, 1, stack_size));
    return thread;
}

static struct pair attempt_pair(int type)
{
    struct pair pair;
    int fds[2];

    CHECK_EQ(type ? socketpair(AF_UNIX, type, 0, fds) : pipe(fds), 0);
    ATTEMPT(pair.local = st_netfd_open(fds[0]));
    ATTEMPT(pair.peer = type ? st_netfd_open_socket(fds[1]) : st_netfd_open(fds[1]));
    return pair;
}

static st_mutex_t mutex;
static st_cond_t cond;
static int key;

static void *keep_value_and_wait(void *value)
{
    ATTEMPT(st_thread_setspecific(key, value) == 0);
    CHECK_EQ(st_cond_timedwait(cond, TEST_TIMEOUT_US), 0);
    CHECK_EQ(st_mutex_lock(mutex), 0);
    CHECK_EQ(st_usleep(1), 0);
    CHECK_EQ(st_mutex_unlock(mutex), 0);
    return st_thread_getspecific(key);
}

static void use_threads(void)
{
    st_thread_t threads[12];

    ATTEMPT(mutex = st_mutex_new());
    ATTEMPT(cond = st_cond_new());
    CHECK_EQ(st_key_create(&key, nullptr), 0);
    ATTEMPT(st_init() == 0);
    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = attempt_spawn(keep_value_and_wait, AS_POINTER(i + 1), i % 4 ? 0 : i * 20000);
    st_thread_yield();
    st_cond_broadcast(cond);
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), i + 1);

    /* This thread is still waiting when the VP is destroyed. */
    attempt_spawn(keep_value_and_wait, &key, 0);
    ATTEMPT(st_thread_setspecific2(st_thread_self(), key, &key) == 0);
    st_thread_yield();
    st_destroy();
    CHECK_EQ(st_cond_destroy(cond), 0);
    CHECK_EQ(st_mutex_destroy(mutex), 0);
}

BARE_TEST(threads_survive_any_failure)
{
    fault_sweep(use_threads);
}

BARE_TEST(threads_guarded_by_mprotect_survive_any_failure)
{
    fault_kernel.guard_advice = ADVICE_REFUSED;
    fault_sweep(use_threads);
}

static void *echo_one_connection(void *listener)
{
    st_netfd_t connection;
    char buffer[16];

    ATTEMPT(connection = st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US));
    ATTEMPT(st_write(connection, "!", 1, TEST_TIMEOUT_US) == 1);
    for (ssize_t received_size;;) {
        ATTEMPT((received_size = st_read(connection, buffer, sizeof buffer, TEST_TIMEOUT_US)) >= 0);
        if (received_size == 0)
            return encode_result(st_netfd_close(connection));
        ATTEMPT(st_write(connection, buffer, (size_t)received_size, TEST_TIMEOUT_US) ==
                received_size);
    }
}

/* st_accept() closes a connection that it cannot wrap, so this reconnects until it reads a byte. */
static st_netfd_t connect_until_accepted(const struct sockaddr_in *address)
{
    for (;;) {
        const int osfd = socket(AF_INET, SOCK_STREAM, 0);
        st_netfd_t fd;
        ssize_t received_size;

        ATTEMPT(fd = st_netfd_open_socket(osfd));
        ATTEMPT(st_connect(fd, (const struct sockaddr *)address, sizeof *address,
                           TEST_TIMEOUT_US) == 0);
        ATTEMPT((received_size = st_read(fd, &(char){0}, 1, TEST_TIMEOUT_US)) >= 0);
        if (received_size == 1)
            return fd;
        CHECK_EQ(st_netfd_close(fd), 0);
    }
}

static void run_server_and_client(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int listener_fd = socket(AF_INET, SOCK_STREAM, 0);
    st_netfd_t listener;

    CHECK_OP(listener_fd, >=, 0);
    CHECK_EQ(bind(listener_fd, (struct sockaddr *)&address, sizeof address), 0);
    CHECK_EQ(getsockname(listener_fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}),
             0);
    CHECK_EQ(listen(listener_fd, 1), 0);
    ATTEMPT(st_init() == 0);
    ATTEMPT(listener = st_netfd_open_socket(listener_fd));
    st_thread_t server = attempt_spawn(echo_one_connection, listener, 0);
    st_thread_yield();

    st_netfd_t client = connect_until_accepted(&address);
    for (int i = 0; i < 3; i++) {
        char reply[4];

        ATTEMPT(st_writev(client, (struct iovec[]){{"pi", 2}, {"ng", 2}}, 2, TEST_TIMEOUT_US) == 4);
        ATTEMPT(st_readv(client, (struct iovec[]){{reply, 1}, {reply + 1, 3}}, 2,
                         TEST_TIMEOUT_US) == 4);
        CHECK(memcmp(reply, "ping", 4) == 0);
    }
    close_pair((struct pair){listener, client});
    CHECK_EQ(join(server), 0);
    st_destroy();
}

BARE_TEST(a_server_and_its_client_survive_any_failure)
{
    fault_sweep(run_server_and_client);
}

static char sent[150 * KIB], received[sizeof sent];

static void *send_in_bulk(void *fd)
{
    size_t remaining_size = sizeof sent;

    ATTEMPT(st_write_resid(fd, sent + sizeof sent - remaining_size, &remaining_size,
                           TEST_TIMEOUT_US) == 0);
    return nullptr;
}

static void *receive_in_bulk(void *fd)
{
    size_t remaining_size = sizeof received;

    ATTEMPT(st_read_resid(fd, received + sizeof received - remaining_size, &remaining_size,
                          TEST_TIMEOUT_US) == 0);
    return nullptr;
}

static void copy_through_a_pipe(void)
{
    ATTEMPT(st_init() == 0);
    const struct pair pair = attempt_pair(0);
    st_thread_t receiver = attempt_spawn(receive_in_bulk, pair.local, 0);

    join(attempt_spawn(send_in_bulk, pair.peer, 0));
    join(receiver);
    CHECK(memcmp(sent, received, sizeof sent) == 0);
    close_pair(pair);
    st_destroy();
}

BARE_TEST(a_long_transfer_loses_no_byte_to_any_failure)
{
    for (size_t i = 0; i < sizeof sent; i++)
        sent[i] = (char)(i % 127);
    fault_sweep(copy_through_a_pipe);
}

static struct pair pairs[20];

static void *poll_then_receive(void *unused)
{
    struct pollfd set[COUNT(pairs)];
    char byte;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1};

    for (int i = 0; i < COUNT(pairs); i++)
        set[i] = (struct pollfd){.fd = st_netfd_fileno(pairs[i].local), .events = POLLIN};
    ATTEMPT(st_poll(set, COUNT(set), TEST_TIMEOUT_US) == 1);
    CHECK_EQ(set[0].revents, POLLIN);
    ATTEMPT(st_recvfrom(pairs[0].local, &byte, 1, nullptr, nullptr, TEST_TIMEOUT_US) == 1);
    ATTEMPT(st_netfd_poll(pairs[1].local, POLLIN, TEST_TIMEOUT_US) == 0);
    ATTEMPT(st_recvmsg(pairs[1].local, &message, 0, TEST_TIMEOUT_US) == 1);
    return unused;
}

static void poll_for_datagrams(void)
{
    const struct msghdr message = {.msg_iov = &(struct iovec){"y", 1}, .msg_iovlen = 1};
    st_netfd_t device;

    ATTEMPT(st_init() == 0);
    ATTEMPT(device = st_open("/dev/null", O_RDONLY, 0));
    for (int i = 0; i < COUNT(pairs); i++)
        pairs[i] = attempt_pair(SOCK_DGRAM);
    st_thread_t poller = attempt_spawn(poll_then_receive, nullptr, 0);

    st_thread_yield();
    ATTEMPT(st_sendto(pairs[0].peer, "x", 1, nullptr, 0, TEST_TIMEOUT_US) == 1);
    while (recv(st_netfd_fileno(pairs[0].local), &(char){0}, 1, MSG_PEEK) == 1 || errno != EAGAIN)
        CHECK_EQ(st_usleep(1), 0);
    ATTEMPT(st_sendmsg(pairs[1].peer, &message, 0, TEST_TIMEOUT_US) == 1);
    join(poller);

    for (int i = 0; i < COUNT(pairs); i++)
        close_pair(pairs[i]);
    CHECK_EQ(st_netfd_close(device), 0);
    st_destroy();
}

BARE_TEST(polls_and_datagrams_survive_any_failure)
{
    fault_sweep(poll_for_datagrams);
}

static void *poll_forever(void *fd)
{
    struct pollfd set[100];

    for (int i = 0; i < COUNT(set); i++)
        set[i] = (struct pollfd){.fd = st_netfd_fileno(fd), .events = POLLIN};
    ATTEMPT(st_poll(set, COUNT(set), ST_UTIME_NO_TIMEOUT) != -1);
    FAIL("the poll returned");
}

static void destroy_under_a_large_poll(void)
{
    ATTEMPT(st_init() == 0);
    const struct pair pair = attempt_pair(0);

    attempt_spawn(poll_forever, pair.local, 0);
    CHECK_EQ(st_usleep(1), 0);
    st_destroy();
    close_pair(pair);
}

BARE_TEST(a_poll_destroyed_with_its_vp_leaks_nothing)
{
    fault_sweep(destroy_under_a_large_poll);
}

static void *attempt_read(void *fd)
{
    char byte;

    ATTEMPT(st_read(fd, &byte, 1, TEST_TIMEOUT_US) == 1);
    return AS_POINTER(byte);
}

/* A registration that cannot be removed makes the VP build a new poller, as a fork does. */
static void rebuild_poller(void)
{
    ATTEMPT(st_init() == 0);
    const struct pair stale = attempt_pair(SOCK_STREAM), live = attempt_pair(SOCK_STREAM);
    const int duplicate = dup(st_netfd_fileno(stale.local));
    st_thread_t reader = attempt_spawn(attempt_read, live.local, 0);

    ATTEMPT(st_netfd_poll(stale.local, POLLIN, 1) == -1 && errno == ETIME);
    CHECK_EQ(close(st_netfd_fileno(stale.local)), 0);
    st_netfd_free(stale.local);
    CHECK_EQ(st_netfd_close(stale.peer), 0);
    for (int i = 0; i < 3; i++)
        CHECK_EQ(st_usleep(100), 0);

    const int64_t start = get_monotonic_time();
    ATTEMPT(st_write(live.peer, "x", 1, TEST_TIMEOUT_US) == 1);
    CHECK_EQ(join(reader), 'x');
    CHECK_OP(get_monotonic_time() - start, <, TEST_TIMEOUT_US / 2);
    close_pair(live);
    CHECK_EQ(close(duplicate), 0);
    st_destroy();
}

BARE_TEST(rebuilding_the_poller_survives_any_failure)
{
    fault_sweep(rebuild_poller);
}

static void grow_tables(void)
{
    st_thread_t threads[260];
    int fds[2];

    ATTEMPT(st_init() == 0);
    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = attempt_spawn(return_argument, AS_POINTER(i), 0);
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), i);

    CHECK_EQ(pipe(fds), 0);
    struct pollfd high = {.fd = fcntl(fds[0], F_DUPFD, 500), .events = POLLIN};

    ATTEMPT(st_poll(&high, 1, 1) == 0);
    CHECK(close(high.fd) == 0 && close(fds[0]) == 0 && close(fds[1]) == 0);
    st_destroy();
}

BARE_TEST(a_growing_run_queue_and_descriptor_table_survive_any_failure)
{
    fault_sweep(grow_tables);
}
