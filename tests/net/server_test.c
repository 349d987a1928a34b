/* The server loop. */
#include "net.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/resource.h>

static char address[ST_ADDRESS_TEXT_SIZE];
static atomic_int started_count, finished_count, last_error, report_count;

/* Echoes each line, with the prefix "last " during a drain. */
static void echo_lines(st_stream_t stream, void *)
{
    char line[64];
    ssize_t size;

    started_count++;
    while (st_await_request(stream, ST_UTIME_NO_TIMEOUT) > 0) {
        if ((size = st_stream_read_until(stream, line, sizeof line, "\n", ST_UTIME_NO_TIMEOUT)) <
            0) {
            last_error = errno;
            break;
        }
        if (st_draining(stream))
            write_text(stream, "last ");
        CHECK_EQ(st_stream_write(stream, line, (size_t)size, TEST_TIMEOUT_US), size);
    }
    finished_count++;
}

static st_server_t start_server_on(st_netfd_t listener, struct st_server_options options)
{
    if (!options.handler)
        options.handler = echo_lines;

    st_server_t server = st_server_start(listener, &options);

    CHECK(server);
    return server;
}

static st_server_t start_server(struct st_server_options options)
{
    return start_server_on(listen_on_loopback(0, address), options);
}

static st_stream_t connect_idle_client(void)
{
    st_stream_t client = dial_or_fail(address);

    write_and_flush(client, "hello\n");
    expect_text(client, "hello\n");
    return client;
}

/* Returns a client that has sent a partial request. */
static st_stream_t connect_busy_client(void)
{
    st_stream_t client = dial_or_fail(address);

    write_and_flush(client, "hello\nhalf ");
    expect_text(client, "hello\n");
    return client;
}

static void *stop_server(void *server)
{
    return encode_result(st_server_stop(server, TEST_TIMEOUT_US));
}

static void check_drain(st_server_t server)
{
    st_stream_t idle[16], busy = connect_busy_client();

    for (int i = 0; i < COUNT(idle); i++)
        idle[i] = connect_idle_client();

    st_thread_t stopper = spawn_and_run(stop_server, server);

    CHECK_FAILS(st_server_stop(server, 0), EALREADY);
    for (int i = 0; i < COUNT(idle); i++)
        expect_eof(idle[i]);
    write_and_flush(busy, "done\n");

    char line[64];

    CHECK_OP(st_stream_read_until(busy, line, sizeof line, "\n", TEST_TIMEOUT_US), >, 0);
    CHECK(strstr(line, "half done\n"));
    expect_eof(busy);
    OK(join(stopper));
    CHECK(!st_dial(address, TEST_TIMEOUT_US) && errno == ECONNREFUSED);
    for (int i = 0; i < COUNT(idle); i++)
        OK(st_stream_close(idle[i], TEST_TIMEOUT_US));
    OK(st_stream_close(busy, TEST_TIMEOUT_US));
}

TEST(a_drain_closes_idle_connections_and_lets_requests_finish)
{
    const int descriptor_count = count_descriptors();

    check_drain(start_server((struct st_server_options){0}));
    CHECK_EQ(count_descriptors(), descriptor_count);
}

TEST(several_vps_drain_with_each_kind_of_listener)
{
    check_drain(start_server((struct st_server_options){.vps = 3}));
    check_drain(start_server_on(listen_on_loopback(ST_REUSEPORT, address),
                                (struct st_server_options){.vps = 3}));
    snprintf(address, sizeof address, "@st-test-%d", (int)getpid());
    check_drain(
        start_server_on(st_listen(address, ST_REUSEPORT, 0), (struct st_server_options){.vps = 2}));
}

TEST(the_deadline_cancels_handlers_that_remain)
{
    for (int vps = 1; vps <= 2; vps++) {
        st_server_t server = start_server_on(listen_on_loopback(ST_REUSEPORT, address),
                                             (struct st_server_options){.vps = vps});
        st_stream_t clients[8];

        for (int i = 0; i < COUNT(clients); i++)
            clients[i] = connect_busy_client();
        CHECK_EQ(st_server_stop(server, 5 * MILLISECOND), COUNT(clients));
        CHECK_EQ(last_error, ECANCELED);
        CHECK_EQ(finished_count, started_count);
        for (int i = 0; i < COUNT(clients); i++)
            abort_and_close(clients[i]);
    }
}

TEST(a_request_in_the_backlog_is_served_by_the_drain)
{
    st_netfd_t listener = listen_on_loopback(0, address);
    st_stream_t client = dial_or_fail(address);

    write_and_flush(client, "early\n");
    OK(st_stream_shutdown(client, TEST_TIMEOUT_US));
    block_until(listener, POLLIN);
    OK(st_server_stop(start_server_on(listener, (struct st_server_options){0}), TEST_TIMEOUT_US));
    expect_text(client, "last early\n");
    OK(st_stream_close(client, TEST_TIMEOUT_US));
}

TEST(connections_over_max_connections_wait)
{
    st_server_t server = start_server((struct st_server_options){.max_connections = 2});
    st_stream_t first = connect_idle_client(), second = connect_idle_client(),
                third = dial_or_fail(address);

    write_and_flush(third, "me too\n");
    check_vp_is_idle();
    CHECK_EQ(started_count, 2);
    OK(st_stream_close(first, TEST_TIMEOUT_US));
    expect_text(third, "me too\n");
    OK(st_server_stop(server, TEST_TIMEOUT_US));
    abort_and_close(second);
    abort_and_close(third);
}

TEST(a_drain_serves_the_backlog_within_max_connections)
{
    for (int has_long_timeout = 0; has_long_timeout <= 1; has_long_timeout++) {
        st_netfd_t listener = listen_on_loopback(0, address);
        st_server_t server =
            start_server_on(listener, (struct st_server_options){.max_connections = 1});
        st_stream_t busy = connect_busy_client(), queued = dial_or_fail(address);

        write_and_flush(queued, "me too\n");
        OK(st_stream_shutdown(queued, TEST_TIMEOUT_US));
        block_until(listener, POLLIN);
        if (has_long_timeout) {
            st_thread_t stopper = spawn_and_run(stop_server, server);

            check_vp_is_idle();
            CHECK_EQ(started_count - finished_count, 1);
            OK(st_stream_shutdown(busy, TEST_TIMEOUT_US));
            expect_text(queued, "last me too\n");
            OK(join(stopper));
        } else {
            CHECK_OP(st_server_stop(server, 5 * MILLISECOND), >=, 1);
            CHECK_EQ((intptr_t)read_one_byte(queued), -ECONNRESET);
        }
        abort_and_close(busy);
        abort_and_close(queued);
    }
}

static void leave_unsent_output(st_stream_t stream, void *)
{
    fill_send_buffer(st_stream_netfd(stream));
    write_text(stream, "never sent");
    finished_count++;
}

TEST(a_reply_truncated_by_the_deadline_is_counted)
{
    snprintf(address, sizeof address, "@st-test-%d", (int)getpid());

    st_server_t server = start_server_on(
        st_listen(address, 0, 0), (struct st_server_options){.handler = leave_unsent_output});
    st_stream_t client = dial_or_fail(address);

    WAIT_UNTIL(finished_count == 1);
    CHECK_EQ(st_server_stop(server, MILLISECOND), 1);
    abort_and_close(client);
}

static void count_report(int error, void *arg)
{
    CHECK(error == EMFILE && arg == &report_count);
    report_count++;
}

TEST(emfile_is_reported_and_accept_is_retried)
{
    st_netfd_t listener = listen_on_loopback(0, address);
    st_stream_t client = dial_or_fail(address);
    struct rlimit limit;

    OK(getrlimit(RLIMIT_NOFILE, &limit));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max}));

    st_server_t server = start_server_on(
        listener, (struct st_server_options){.on_error = count_report, .arg = &report_count});

    WAIT_UNTIL(report_count > 0);
    check_vp_is_idle();
    OK(setrlimit(RLIMIT_NOFILE, &limit));
    write_and_flush(client, "at last\n");
    expect_text(client, "at last\n");
    OK(st_server_stop(server, TEST_TIMEOUT_US));
    abort_and_close(client);
}

static void write_vp_index(st_stream_t stream, void *)
{
    CHECK(fcntl(st_netfd_fileno(st_stream_netfd(stream)), F_GETFD) & FD_CLOEXEC);
    CHECK_FAILS(st_stream_close(stream, 0), EBUSY);
    write_text(stream, gettid() == getpid() ? "0" : "1");
    st_thread_exit(nullptr);
}

TEST(vps_share_the_clients_of_a_reused_port)
{
    st_server_t server = start_server_on(listen_on_loopback(ST_REUSEPORT, address),
                                         (struct st_server_options){write_vp_index, .vps = 2});
    int served_counts[2] = {0, 0};

    for (int i = 0; i < 64; i++) {
        st_stream_t client = dial_or_fail(address);
        char vp;

        CHECK_EQ(st_stream_read(client, &vp, 1, TEST_TIMEOUT_US), 1);
        served_counts[vp == '1']++;
        OK(st_stream_close(client, TEST_TIMEOUT_US));
    }
    CHECK(served_counts[0] > 0 && served_counts[1] > 0);
    OK(st_server_stop(server, TEST_TIMEOUT_US));
}

static void write_keepalive_state(st_stream_t stream, void *)
{
    int is_enabled = 0;

    OK(getsockopt(st_netfd_fileno(st_stream_netfd(stream)), SOL_SOCKET, SO_KEEPALIVE, &is_enabled,
                  &(socklen_t){sizeof is_enabled}));
    write_text(stream, is_enabled ? "yes" : "no!");
}

TEST(every_vp_has_the_listeners_options)
{
    st_netfd_t listener = listen_on_loopback(ST_REUSEPORT, address);

    OK(setsockopt(st_netfd_fileno(listener), SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int)));

    st_server_t server = start_server_on(
        listener, (struct st_server_options){.handler = write_keepalive_state, .vps = 3});

    for (int i = 0; i < 16; i++) {
        st_stream_t client = dial_or_fail(address);

        expect_text(client, "yes");
        OK(st_stream_close(client, TEST_TIMEOUT_US));
    }
    OK(st_server_stop(server, TEST_TIMEOUT_US));
}

static int run_server_task(void *arg)
{
    st_server_t *const server = arg;

    *server = start_server((struct st_server_options){.vps = 2});
    st_usleep(ST_UTIME_NO_TIMEOUT);
    return st_server_stop(*server, ST_UTIME_NO_TIMEOUT) == 1 ? 0 : -1;
}

TEST(cancelling_the_starting_thread_cancels_the_handlers)
{
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);
    st_server_t server = nullptr;

    OK(st_group_spawn(group, run_server_task, &server, ST_UTIME_NO_TIMEOUT));
    WAIT_UNTIL(server);

    st_stream_t client = connect_busy_client();

    OK(st_group_cancel(group));
    OK(st_group_wait(group, ST_UTIME_NO_TIMEOUT));
    OK(st_group_destroy(group));
    abort_and_close(client);
}

static void stop_from_handler(st_stream_t stream, void *server)
{
    CHECK_FAILS(st_server_stop(*(st_server_t *)server, ST_UTIME_NO_TIMEOUT), EDEADLK);
    CHECK_EQ(st_draining(stream), 1);
}

TEST(a_handler_can_begin_the_drain_but_not_wait_for_it)
{
    st_server_t server =
        start_server((struct st_server_options){stop_from_handler, .arg = &server});
    st_stream_t client = dial_or_fail(address);

    expect_eof(client);
    OK(st_server_stop(server, TEST_TIMEOUT_US));
    abort_and_close(client);
}

static void spawn_reader(st_stream_t stream, void *reader)
{
    *(st_thread_t *)reader = spawn_and_run(read_one_byte, stream);
}

TEST(a_read_that_outlives_its_handler_is_aborted)
{
    st_thread_t reader = nullptr;
    st_server_t server = start_server((struct st_server_options){spawn_reader, .arg = &reader});
    st_stream_t client = dial_or_fail(address);

    CHECK_EQ((intptr_t)read_one_byte(client), -ECONNRESET);
    CHECK_EQ(join(reader), -ECONNABORTED);
    OK(st_server_stop(server, TEST_TIMEOUT_US));
    abort_and_close(client);
}

TEST(a_failed_start_leaves_the_listener_open)
{
    st_netfd_t listener = listen_on_loopback(0, address), other = open_socket(SOCK_STREAM);

    CHECK_NULL(st_server_start(other, &(struct st_server_options){.handler = echo_lines}), EINVAL);
    CHECK_NULL(st_server_start(listener, &(struct st_server_options){0}), EINVAL);
    CHECK_NULL(st_server_start(listener, &(struct st_server_options){echo_lines, .stack_size = -1}),
               EINVAL);
    CHECK_FAILS(st_server_stop(nullptr, 0), EINVAL);
    OK(st_netfd_close(listener));
    OK(st_netfd_close(other));
}

TEST(a_server_can_be_freed_after_st_destroy)
{
    const int descriptor_count = count_descriptors();
    st_server_t server = start_server_on(listen_on_loopback(ST_REUSEPORT, address),
                                         (struct st_server_options){.vps = 2});
    st_stream_t clients[8];

    for (int i = 0; i < COUNT(clients); i++)
        clients[i] = connect_busy_client();
    st_destroy();
    CHECK_EQ(st_server_stop(server, ST_UTIME_NO_TIMEOUT), COUNT(clients));
    for (int i = 0; i < COUNT(clients); i++)
        OK(st_stream_close(clients[i], 0));
    OK(st_init());
    CHECK_EQ(count_descriptors(), descriptor_count);
}

static struct {
    st_server_t server;
    st_stream_t clients[16]; /* enough to reach both VPs */
} inherited;

static void release_inherited_objects(void)
{
    write_text(inherited.clients[0], "unsent");
    st_destroy();
    CHECK_EQ(st_server_stop(inherited.server, ST_UTIME_NO_TIMEOUT), COUNT(inherited.clients));
    CHECK_FAILS(st_stream_close(inherited.clients[0], 0), EPIPE);
}

static void check_linger_is_off(st_stream_t stream)
{
    struct linger linger;

    OK(getsockopt(st_netfd_fileno(st_stream_netfd(stream)), SOL_SOCKET, SO_LINGER, &linger,
                  &(socklen_t){sizeof linger}));
    CHECK(!linger.l_onoff);
}

static void greet_and_check_linger(st_stream_t stream, void *)
{
    write_and_flush(stream, "hello\n");
    expect_text(stream, "child exited\n");
    check_linger_is_off(stream);
}

TEST(a_child_that_frees_what_it_inherited_resets_nothing_of_its_parent)
{
    inherited.server =
        start_server_on(listen_on_loopback(ST_REUSEPORT, address),
                        (struct st_server_options){greet_and_check_linger, .vps = 2});
    for (int i = 0; i < COUNT(inherited.clients); i++)
        expect_text(inherited.clients[i] = dial_or_fail(address), "hello\n");

    const struct child_result child = run_in_child(release_inherited_objects);

    CHECK_EXIT_STATUS(child, 0);
    for (int i = 0; i < COUNT(inherited.clients); i++) {
        check_linger_is_off(inherited.clients[i]);
        write_and_flush(inherited.clients[i], "child exited\n");
        expect_eof(inherited.clients[i]);
        OK(st_stream_close(inherited.clients[i], TEST_TIMEOUT_US));
    }
    OK(st_server_stop(inherited.server, TEST_TIMEOUT_US));
}

TEST(an_idle_connection_holds_no_buffer)
{
    enum { CLIENT_COUNT = 400 };
    static char line[64 * 200 + 1];
    static st_stream_t clients[CLIENT_COUNT];

    if (is_instrumented() || sysconf(_SC_PAGESIZE) > 4096)
        return;
    for (int i = 0; i < 64 * 200; i++)
        line[i] = i % 32 == 31 ? '\n' : 'x';

    st_server_t server = start_server((struct st_server_options){0});
    const long before = get_resident_size();

    for (int i = 0; i < CLIENT_COUNT; i++) {
        write_and_flush(clients[i] = dial_or_fail(address), line);
        expect_bytes(clients[i], line, strlen(line));
    }
    CHECK_OP((get_resident_size() - before) / CLIENT_COUNT, <, 8 * KIB);
    OK(st_server_stop(server, TEST_TIMEOUT_US));
    for (int i = 0; i < CLIENT_COUNT; i++)
        abort_and_close(clients[i]);
}
