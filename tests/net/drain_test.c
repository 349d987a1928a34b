/* A drain answers every client that has connected, or counts it. */
#include "net.h"

#include <stdatomic.h>
#include <sys/resource.h>

static char address[ST_ADDRESS_TEXT_SIZE];
static atomic_int handler_count, error_count;

static void echo_requests(st_stream_t stream, void *greeting)
{
    char line[64];
    ssize_t size;

    handler_count++;
    if (greeting)
        write_text(stream, greeting);
    while (st_await_request(stream, ST_UTIME_NO_TIMEOUT) > 0 &&
           (size = st_stream_read_until(stream, line, sizeof line, "\n", ST_UTIME_NO_TIMEOUT)) > 0)
        st_stream_write(stream, line, (size_t)size, TEST_TIMEOUT_US);
}

static st_server_t start_server(st_netfd_t listener, struct st_server_options options)
{
    options.handler = echo_requests;

    st_server_t server = st_server_start(listener, &options);

    CHECK(server);
    return server;
}

static st_netfd_t listen_on_unix_socket(void)
{
    snprintf(address, sizeof address, "@st-drain-%d", (int)getpid());
    return st_listen(address, 0, TEST_TIMEOUT_US);
}

static void *stop_server(void *server)
{
    return encode_result(st_server_stop(server, TEST_TIMEOUT_US));
}

static void expect_reply_and_close(st_stream_t client, const char *expected)
{
    expect_text(client, expected);
    expect_eof(client);
    OK(st_stream_close(client, TEST_TIMEOUT_US));
}

TEST(a_first_request_that_arrives_late_and_in_pieces_is_answered)
{
    for (int vp_count = 1; vp_count <= 3; vp_count++) {
        st_server_t server =
            start_server(listen_on_loopback(vp_count == 2 ? ST_REUSEPORT : 0, address),
                         (struct st_server_options){.vps = vp_count});
        st_stream_t clients[12], idle_client = dial_or_fail(address);

        write_and_flush(idle_client, "first\n");
        expect_text(idle_client, "first\n");
        for (int i = 0; i < COUNT(clients); i++)
            clients[i] = dial_or_fail(address);

        st_thread_t stopper = spawn_and_run(stop_server, server);

        expect_reply_and_close(idle_client, "");
        st_usleep(20 * MILLISECOND);
        for (int i = 0; i < COUNT(clients); i++)
            write_and_flush(clients[i], "la");
        st_usleep(MILLISECOND);
        for (int i = 0; i < COUNT(clients); i++) {
            write_and_flush(clients[i], "te\n");
            expect_reply_and_close(clients[i], "late\n");
        }
        OK(join(stopper));
    }
}

TEST(idle_clients_are_closed_before_the_timeout_even_over_max_connections)
{
    st_server_t server = start_server(listen_on_loopback(0, address),
                                      (struct st_server_options){.max_connections = 2});
    st_stream_t clients[10];

    for (int i = 0; i < COUNT(clients); i++)
        clients[i] = dial_or_fail(address);
    OK(st_server_stop(server, 2 * SECOND));
    for (int i = 0; i < COUNT(clients); i++)
        expect_reply_and_close(clients[i], "");
}

TEST(a_client_that_waits_for_a_greeting_is_answered)
{
    static char greeting[] = "ready\n";
    st_server_t server =
        start_server(listen_on_loopback(0, address),
                     (struct st_server_options){.arg = greeting, .max_connections = 1});
    st_stream_t silent_client = dial_or_fail(address), client = dial_or_fail(address);
    st_thread_t stopper = spawn_and_run(stop_server, server);

    expect_text(client, greeting);
    write_and_flush(client, "request\n");
    expect_reply_and_close(client, "request\n");
    expect_reply_and_close(silent_client, greeting);
    OK(join(stopper));
}

static void set_descriptor_limit(rlim_t count)
{
    struct rlimit limit;

    OK(getrlimit(RLIMIT_NOFILE, &limit));
    limit.rlim_cur = count;
    OK(setrlimit(RLIMIT_NOFILE, &limit));
}

TEST(the_backlog_is_served_at_the_descriptor_limit)
{
    st_netfd_t listener = listen_on_loopback(0, address);
    st_stream_t clients[100];

    for (int i = 0; i < COUNT(clients); i++) {
        write_and_flush(clients[i] = dial_or_fail(address), "queued\n");
        OK(st_stream_shutdown(clients[i], TEST_TIMEOUT_US));
    }
    set_descriptor_limit((rlim_t)count_descriptors() + 24);
    OK(st_server_stop(start_server(listener, (struct st_server_options){.max_connections = 3}),
                      TEST_TIMEOUT_US));
    for (int i = 0; i < COUNT(clients); i++)
        expect_reply_and_close(clients[i], "queued\n");
}

TEST(a_backlog_that_cannot_be_accepted_is_counted_once)
{
    for (int vp_count = 1; vp_count <= 2; vp_count++) {
        st_netfd_t listener = listen_on_loopback(0, address);
        st_server_t server = start_server(listener, (struct st_server_options){.vps = vp_count});
        st_stream_t clients[7];

        OK(st_server_reserve_descriptors(server, 1 << 30));
        st_usleep(20 * MILLISECOND); /* so that no accept loop has credits left */
        for (int i = 0; i < COUNT(clients); i++)
            clients[i] = dial_or_fail(address);
        CHECK_EQ(st_server_stop(server, vp_count == 1 ? ST_UTIME_NO_TIMEOUT : 20 * MILLISECOND),
                 COUNT(clients));
        for (int i = 0; i < COUNT(clients); i++)
            abort_and_close(clients[i]);
    }
}

TEST(the_backlog_of_a_unix_socket_is_counted)
{
    st_server_t server = start_server(listen_on_unix_socket(), (struct st_server_options){});
    st_stream_t clients[5];

    OK(st_server_reserve_descriptors(server, 1 << 30));
    for (int i = 0; i < COUNT(clients); i++)
        clients[i] = dial_or_fail(address);
    CHECK_EQ(st_server_stop(server, 20 * MILLISECOND), COUNT(clients));
    for (int i = 0; i < COUNT(clients); i++)
        abort_and_close(clients[i]);
}

static void exit_on_error(int, void *)
{
    error_count++;
    st_thread_exit(nullptr);
}

TEST(a_server_accepts_and_drains_after_on_error_exits_its_thread)
{
    st_netfd_t listener = listen_on_loopback(0, address);
    st_stream_t client = dial_or_fail(address);

    write_and_flush(client, "request\n");
    set_descriptor_limit(3);

    st_server_t server =
        start_server(listener, (struct st_server_options){.on_error = exit_on_error});

    WAIT_UNTIL(error_count > 0);
    set_descriptor_limit(256);
    expect_text(client, "request\n");
    OK(st_server_stop(server, TEST_TIMEOUT_US));
    expect_reply_and_close(client, "");
}
