/* Connections on loopback: slow clients, handlers that block, the drain, and several VPs. */
#include "client.h"

#include <pthread.h>

#define SHORT_TIMEOUT_US (40 * MILLISECOND)

static char block[64 * KIB];

/* ---- Slow clients ---- */

static void check_final_status(st_stream_t client, const char *status)
{
    const char *const head = read_until(client, "\r\n\r\n");

    CHECK(strstr(head, status) && strstr(head, CLOSE));
    read_until(client, "\n");
    check_closed(client);
}

/* Sends `bytes` repeatedly, at an interval below every timeout, until a response arrives. */
static st_stream_t send_until_response(st_stream_t client, const char *bytes)
{
    const int64_t start_time = get_monotonic_time();
    const char *data;

    while (st_stream_peek(send_text(client, bytes), &data, 1, SHORT_TIMEOUT_US / 8) < 0)
        CHECK(errno == ETIME && get_monotonic_time() - start_time < TEST_TIMEOUT_US);
    return client;
}

TEST(a_client_that_sends_nothing_is_closed_without_a_response)
{
    const int64_t start_time = get_monotonic_time();

    site = create_test_site(&(struct st_http_limits){.head_timeout = SHORT_TIMEOUT_US});
    check_closed(connect_client());
    CHECK_OP(get_monotonic_time() - start_time, >=, SHORT_TIMEOUT_US);
    stop_server();
}

TEST(an_idle_connection_is_closed)
{
    site = create_test_site(&(struct st_http_limits){.idle_timeout = SHORT_TIMEOUT_US});

    st_stream_t client = send_text(connect_client(), GET("/"));

    read_until(client, "hello");
    check_closed(client);
    stop_server();
}

TEST(a_slow_head_gets_408)
{
    site = create_test_site(&(struct st_http_limits){.head_timeout = SHORT_TIMEOUT_US});
    check_final_status(
        send_until_response(send_text(connect_client(), "GET /" VERSION_AND_HOST "A: "), "a"),
        " 408 ");
    stop_server();
}

TEST(a_slow_body_gets_408)
{
    site = create_test_site(
        &(struct st_http_limits){.stall_timeout = SHORT_TIMEOUT_US, .body_rate = 100000});
    check_final_status(send_text(connect_client(), POST("/whole") "Content-Length: 1\r\n\r\n"),
                       " 408 ");
    check_final_status(
        send_until_response(
            send_text(connect_client(), POST("/whole") "Content-Length: 999999\r\n\r\n"), "a"),
        " 408 ");
    check_final_status(
        send_until_response(send_text(connect_client(), POST("/whole") CHUNKED), "1\r\na\r\n"),
        " 408 ");
    check_final_status(
        send_until_response(send_text(connect_client(), POST("/whole") CHUNKED "1;"), "a"),
        " 408 ");
    check_final_status(
        send_until_response(send_text(connect_client(), POST("/whole") CHUNKED "0\r\nA:"), "a"),
        " 408 ");
    stop_server();
}

TEST(stall_timeout_applies_to_an_unread_body)
{
    site = create_test_site(&(struct st_http_limits){.stall_timeout = SHORT_TIMEOUT_US});

    st_stream_t client = send_text(connect_client(), POST("/ignore") "Content-Length: 9\r\n\r\n");

    read_until(client, "ignored");
    check_closed(client);
    stop_server();
}

/* A mock clock, so that scheduling delays cannot count against body_rate. */
static st_utime_t mock_time;

static st_utime_t get_mock_time(void)
{
    return mock_time;
}

BARE_TEST(a_body_above_body_rate_has_no_total_timeout)
{
    CHECK_EQ(st_set_utime_function(get_mock_time), 0);
    CHECK_EQ(st_init(), 0);

    st_stream_t client =
        send_text(connect_client(), POST("/echo") "Content-Length: 100000\r\n\r\n");

    /* At 256 bytes per second, 1,000 bytes allow 3.9 s. */
    for (int i = 0; i < 99; i++, mock_time += 3 * SECOND)
        CHECK(
            !strstr(read_until(send_text(client, format_text("%01000d", 7)), "007\r\n"), " 408 "));
    read_until(send_text(client, format_text("%01000d", 7)), "007\r\n0\r\n\r\n");
    abort_client(client);
    stop_server();
}

static int read_after_delays(st_http_t http, void *client)
{
    const char *body;

    CHECK_FAILS(st_http_read(http, block, 1, ST_UTIME_NO_WAIT), ETIME);
    st_thread_interrupt(st_thread_self());
    CHECK_FAILS(st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT), EINTR);
    mock_time += 100 * SECOND;
    send_text(*(st_stream_t *)client, "\nhello\r\n0\r\n\r\n");
    CHECK_EQ(st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT), 5);
    return reply_with_text(http, body);
}

BARE_TEST(handler_delays_and_timeouts_do_not_count_against_body_rate)
{
    st_stream_t client;

    CHECK_EQ(st_set_utime_function(get_mock_time), 0);
    CHECK_EQ(st_init(), 0);
    add_route("POST", "/", read_after_delays, &client);
    send_text(client = connect_client(), POST("/") CHUNKED "5\r");
    CHECK_EQ(st_stream_read_until(client, block, sizeof block, "hello", ST_UTIME_NO_TIMEOUT) > 0,
             true);
    abort_client(client);
    stop_server();
}

static int write_until_error(st_http_t http, void *finished_cond)
{
    CHECK_EQ(st_http_begin(http, 200, nullptr, ST_UNLIMITED), 0);
    while (st_http_write(http, block, sizeof block, ST_UTIME_NO_TIMEOUT) > 0)
        continue;
    CHECK_EQ(errno, ETIME);
    return st_cond_signal(finished_cond);
}

TEST(a_write_times_out_if_the_client_reads_nothing)
{
    st_cond_t finished_cond = st_cond_new();

    site = create_test_site(&(struct st_http_limits){.stall_timeout = SHORT_TIMEOUT_US});
    add_route("GET", "/endless", write_until_error, finished_cond);

    st_stream_t client = send_text(connect_client(), GET("/endless"));

    CHECK_EQ(st_cond_timedwait(finished_cond, TEST_TIMEOUT_US), 0);
    stop_server();
    abort_client(client);
    st_cond_destroy(finished_cond);
}

/* ---- Large bodies ---- */

constexpr int BLOCK_COUNT = 1024;

static void *upload_blocks(void *client)
{
    for (int i = 0; i < BLOCK_COUNT; i++)
        CHECK_EQ(st_stream_write(client, block, sizeof block, TEST_TIMEOUT_US), sizeof block);
    return encode_result(st_stream_flush(client, TEST_TIMEOUT_US));
}

TEST(bodies_stream_both_ways_at_once_in_constant_memory)
{
    static char received[64 * KIB];
    const long size = BLOCK_COUNT * sizeof block, initial_size = get_resident_size();

    site = create_test_site(&(struct st_http_limits){.body_size = ST_UNLIMITED});

    st_stream_t client = send_text(
        connect_client(), format_text("POST /echo HTTP/1.0\r\nContent-Length: %ld\r\n\r\n", size));
    st_thread_t uploader = spawn(upload_blocks, client);

    read_until(client, "\r\n\r\n");
    for (int i = 0; i < BLOCK_COUNT; i++) {
        CHECK_EQ(st_stream_read_exactly(client, received, sizeof received, TEST_TIMEOUT_US),
                 sizeof received);
        if (i == BLOCK_COUNT - 9 && !is_instrumented())
            CHECK_OP(get_resident_size() - initial_size, <, 4 * MIB);
    }
    CHECK_EQ(join(uploader), 0);
    check_closed(client);
    stop_server();
}

TEST(an_error_response_reaches_a_client_that_is_still_sending)
{
    st_stream_t client =
        send_text(connect_client(), POST("/whole") "Content-Length: 2000000\r\n\r\n");

    for (int i = 0; i < 4; i++)
        CHECK_EQ(st_stream_write(client, block, sizeof block, TEST_TIMEOUT_US), sizeof block);
    check_final_status(client, " 413 ");
    stop_server();
}

TEST(a_client_that_sends_a_rejected_body_slowly_reads_the_status_afterwards)
{
    static const char *const targets[] = {"/whole", "/", "/missing"};
    static const char *const statuses[] = {" 413 ", " 405 ", " 404 "};

    for (int i = 0; i < COUNT(targets); i++) {
        st_stream_t client =
            send_text(connect_client(), format_text(POST("%s") "Content-Length: %zu\r\n\r\n",
                                                    targets[i], 64 * sizeof block));

        for (int block_index = 0; block_index < 64; block_index++) {
            if (block_index == 1)
                st_usleep(250 * MILLISECOND);
            CHECK_EQ(st_stream_write(client, block, sizeof block, TEST_TIMEOUT_US), sizeof block);
        }
        check_final_status(client, statuses[i]);
    }
    stop_server();
}

static int reject_and_close(st_http_t http, void *)
{
    CHECK_EQ(st_http_add_header(http, "Connection", "close"), 0);
    return st_http_reply(http, 409, nullptr, "busy\n", 5);
}

TEST(an_upload_of_unknown_length_can_start_after_its_rejection_and_read_the_status)
{
    static const struct {
        const char *head, *status;
    } cases[] = {
        {POST("/busy") "\r\n", " 409 "},
        {POST("/busy") CLOSE "\r\n", " 409 "},
        {"PUT /missing HTTP/1.0\r\n\r\n", " 404 "},
        {POST("/..") "Content-Length: 1048576\r\n\r\n", " 400 "},
    };
    st_stream_t clients[COUNT(cases)];

    add_route("POST", "/busy", reject_and_close, nullptr);
    for (int i = 0; i < COUNT(cases); i++) {
        clients[i] = send_text(connect_client(), cases[i].head);
        CHECK_EQ(st_netfd_poll(st_stream_netfd(clients[i]), POLLIN, TEST_TIMEOUT_US), 0);
    }
    st_usleep(250 * MILLISECOND); /* longer than a lingering close that expects no upload */
    for (int i = 0; i < COUNT(cases); i++) {
        for (int block_index = 0; block_index < 16; block_index++)
            CHECK_EQ(st_stream_write(clients[i], block, sizeof block, TEST_TIMEOUT_US),
                     sizeof block);
        check_final_status(clients[i], cases[i].status);
    }
    stop_server();
}

TEST(chunks_of_any_size_arrive_intact_in_bulk)
{
    constexpr int SIZE = 900'000;
    static char sent[SIZE], received[SIZE];
    st_stream_t client = send_text(connect_client(), POST("/whole") CHUNKED);
    uint64_t seed = 1;

    for (int i = 0; i < SIZE; i++)
        sent[i] = (char)get_random_below(&seed, 256);
    for (size_t offset = 0, size; offset < SIZE; offset += size) {
        size = 1 + get_random_below(&seed, 1 << get_random_below(&seed, 17));
        size = size < SIZE - offset ? size : SIZE - offset;
        send_text(client, format_text("%s%zx\r\n", offset ? "\r\n" : "", size));
        CHECK_EQ(st_stream_write(client, sent + offset, size, TEST_TIMEOUT_US), size);
    }
    read_until(send_text(client, "\r\n0\r\n\r\n"), "\r\n\r\n");
    CHECK_EQ(st_stream_read_exactly(client, received, SIZE, TEST_TIMEOUT_US), SIZE);
    CHECK(memcmp(received, sent, SIZE) == 0);
    abort_client(client);
    stop_server();
}

TEST(a_bodiless_request_without_keep_alive_needs_no_lingering_close)
{
    st_stream_t other = send_text(connect_client(), GET("/")), client;

    read_until(other, "hello");

    const int descriptor_count = count_descriptors();

    CHECK(
        strstr(read_until(client = send_text(connect_client(), "GET / HTTP/1.0\r\n\r\n"), "hello"),
               CLOSE));
    CHECK_EQ(count_descriptors(), descriptor_count + 1);
    check_closed(client);
    abort_client(other);
    stop_server();
}

/* ---- Handlers that block ---- */

static struct {
    st_cond_t changed_cond;
    bool is_reached, is_open;
} barrier;

static void wait_for_flag(const bool *state)
{
    while (!*state)
        CHECK_EQ(st_cond_timedwait(barrier.changed_cond, TEST_TIMEOUT_US), 0);
}

static void set_flag(bool *state)
{
    *state = true;
    st_cond_broadcast(barrier.changed_cond);
}

static int block_at_barrier(st_http_t http, void *)
{
    set_flag(&barrier.is_reached);
    while (!barrier.is_open)
        if (st_cond_wait(barrier.changed_cond) < 0)
            return -1;
    return reply_with_text(http, "passed");
}

static void add_blocking_route(void)
{
    barrier.changed_cond = st_cond_new();
    add_route("GET", "/block", block_at_barrier, nullptr);
}

TEST(a_blocked_handler_delays_no_earlier_response_and_no_other_client)
{
    add_blocking_route();

    st_stream_t client = send_text(connect_client(), GET("/") GET("/block") GET("/ignore"));
    st_stream_t other = send_text(connect_client(), GET("/"));

    read_until(client, "hello");
    read_until(other, "hello");
    set_flag(&barrier.is_open);
    CHECK(strstr(read_until(client, "ignored"), "passed"));
    abort_client(client);
    abort_client(other);
    stop_server();
}

static int fill_socket(st_http_t http, void *size)
{
    *(size_t *)size = fill_send_buffer(st_stream_netfd(st_http_stream(http)));
    return reply_with_text(http, "hello");
}

static void *serve_and_close(void *stream)
{
    st_http_serve(stream, site);
    return encode_result(st_stream_close(stream, TEST_TIMEOUT_US));
}

TEST(a_blocked_handler_does_not_delay_a_response_that_found_the_socket_full)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    size_t size;

    add_blocking_route();
    add_route("GET", "/fill", fill_socket, &size);

    st_stream_t client = send_text(st_stream_new(pair.local), GET("/fill") GET("/block"));
    st_thread_t thread = spawn(serve_and_close, st_stream_new(pair.peer));

    wait_for_flag(&barrier.is_reached);
    st_usleep(0);
    discard_bytes(pair.local, size);
    read_until(client, "hello");
    set_flag(&barrier.is_open);
    read_until(client, "passed");
    CHECK_EQ(st_stream_close(client, TEST_TIMEOUT_US), 0);
    CHECK_EQ(join(thread), 0);
}

static int count_stall(st_http_t http, void *timeout_count)
{
    const int result = st_http_reply(http, 204, nullptr, nullptr, 0);

    if (result < 0) {
        CHECK_EQ(errno, ETIME);
        ++*(int *)timeout_count;
        CHECK_FAILS(st_http_flush(http, ST_UTIME_NO_TIMEOUT), ECONNABORTED);
    }
    return result;
}

TEST(no_flush_waits_again_after_stall_timeout_has_expired)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_stream_t client = st_stream_new(pair.local);
    int timeout_count = 0;

    site = create_test_site(&(struct st_http_limits){.stall_timeout = SHORT_TIMEOUT_US});
    add_route("GET", "/count", count_stall, &timeout_count);
    fill_send_buffer(pair.peer);
    for (int i = 0; i < 400; i++)
        CHECK_OP(st_stream_write(client, GET("/count"), strlen(GET("/count")), TEST_TIMEOUT_US), >,
                 0);
    CHECK_EQ(st_stream_flush(client, TEST_TIMEOUT_US), 0);
    CHECK_EQ(join(spawn(serve_and_close, st_stream_new(pair.peer))), -ECONNABORTED);
    CHECK_EQ(timeout_count, 1);
    abort_client(client);
}

TEST(a_client_that_accepts_no_response_does_not_get_idle_timeout_too)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_stream_t client = send_text(st_stream_new(pair.local), GET("/"));

    site = create_test_site(&(struct st_http_limits){.stall_timeout = SHORT_TIMEOUT_US,
                                                     .idle_timeout = ST_UTIME_NO_TIMEOUT});
    fill_send_buffer(pair.peer);
    CHECK_EQ(join(spawn(serve_and_close, st_stream_new(pair.peer))), -ECONNABORTED);
    abort_client(client);
}

static int write_and_wait(st_http_t http, void *)
{
    CHECK_EQ(st_http_begin(http, 200, nullptr, ST_UNLIMITED), 0);
    CHECK_EQ(st_http_write(http, "event", 5, ST_UTIME_NO_TIMEOUT), 5);
    wait_for_flag(&barrier.is_open);
    return 0;
}

TEST(output_is_sent_without_a_flush_while_its_handler_waits)
{
    add_blocking_route();
    add_route("GET", "/events", write_and_wait, nullptr);

    st_stream_t client = send_text(connect_client(), GET("/events"));

    read_until(client, "event");
    set_flag(&barrier.is_open);
    read_until(client, "0\r\n\r\n");
    abort_client(client);
    stop_server();
}

/* ---- The drain ---- */

static void *drain_server(void *timeout)
{
    return encode_result(st_server_stop(server, (intptr_t)timeout));
}

TEST(a_drain_closes_idle_connections_and_lets_requests_finish)
{
    add_blocking_route();

    st_stream_t idle = send_text(connect_client(), GET("/"));
    st_stream_t partial = send_text(connect_client(), GET("/") "GET / HT");
    st_stream_t busy = send_text(connect_client(), GET("/block"));

    read_until(idle, "hello");
    read_until(partial, "hello");
    wait_for_flag(&barrier.is_reached);

    st_thread_t drain_thread = spawn_and_run(drain_server, AS_POINTER(TEST_TIMEOUT_US));

    check_closed(idle);
    CHECK(strstr(read_until(send_text(partial, "TP/1.1\r\nHost: h\r\n\r\n"), "hello"), CLOSE));
    check_closed(partial);
    set_flag(&barrier.is_open);
    CHECK(strstr(read_until(busy, "passed"), CLOSE));
    check_closed(busy);
    CHECK_EQ(join(drain_thread), 0);
}

TEST(a_drain_timeout_cancels_handlers)
{
    add_blocking_route();

    st_stream_t client = send_text(connect_client(), GET("/block"));

    wait_for_flag(&barrier.is_reached);
    CHECK_EQ(st_server_stop(server, MILLISECOND), 1);
    check_final_status(client, " 503 ");
}

/* ---- Several VPs ---- */

static int reply_with_vp_name(st_http_t http, void *first_os_thread)
{
    return reply_with_text(
        http, pthread_equal(pthread_self(), *(pthread_t *)first_os_thread) ? "first." : "other.");
}

TEST(several_vps_serve_one_site)
{
    pthread_t first_os_thread = pthread_self();
    st_netfd_t listener = st_listen("127.0.0.1:0", ST_REUSEPORT, TEST_TIMEOUT_US);
    st_stream_t clients[64];
    int other_vp_count = 0;

    add_route("GET", "/vp/{name}", reply_with_vp_name, &first_os_thread);
    CHECK(st_local_address(listener, server_address));
    server = st_server_start(
        listener, &(struct st_server_options){.handler = st_http_serve, .arg = site, .vps = 2});
    for (int i = 0; i < COUNT(clients); i++)
        clients[i] = send_text(connect_client(), GET("/") GET("/vp/a"));
    for (int i = 0; i < COUNT(clients); i++) {
        read_until(clients[i], "hello");
        read_until(clients[i], "\r\n\r\n");
        other_vp_count += strcmp(read_until(clients[i], "."), "other.") == 0;
    }
    CHECK(other_vp_count > 0 && other_vp_count < COUNT(clients));

    st_thread_t drain_thread = spawn_and_run(drain_server, AS_POINTER(TEST_TIMEOUT_US));

    for (int i = 0; i < COUNT(clients); i++)
        check_closed(clients[i]);
    CHECK_EQ(join(drain_thread), 0);
}
