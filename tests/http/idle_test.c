/* Idle connections give up their threads, and behave as if they had kept them. */
#include "client.h"

#include <st_flow.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* Longer than the idle time after which a connection is detached, and shorter than head_timeout. */
constexpr st_utime_t IDLE_TIME_US = 3 * SECOND;

constexpr int CLIENT_COUNT = 20;
constexpr size_t SERVER_THREAD_COUNT = 2; /* the accept loop and the monitor */

static _Atomic st_utime_t clock_offset;
static st_stream_t clients[CLIENT_COUNT];

static st_utime_t read_test_clock(void)
{
    return (st_utime_t)get_monotonic_time() + clock_offset;
}

/* Lets the server's threads reach their waits, moves the clock, and lets their timers expire. */
static void advance_clock(st_utime_t duration)
{
    st_usleep(5 * MILLISECOND);
    clock_offset += duration;
    st_usleep(5 * MILLISECOND);
}

static size_t count_other_threads(void)
{
    st_stats_t stats;

    CHECK_EQ(st_get_stats(&stats), 0);
    return stats.runnable + stats.waiting - 1;
}

static void wait_for_thread_count(size_t expected_count)
{
    const int64_t deadline = get_monotonic_time() + TEST_TIMEOUT_US;

    while (count_other_threads() != expected_count && get_monotonic_time() < deadline)
        st_usleep(MILLISECOND);
    CHECK_EQ(count_other_threads(), expected_count);
}

static void start_server(struct st_server_options options)
{
    CHECK_EQ(st_set_utime_function(read_test_clock), 0);
    CHECK_EQ(st_init(), 0);

    st_netfd_t listener = st_listen("127.0.0.1:0", ST_REUSEPORT, TEST_TIMEOUT_US);

    options.handler = options.handler ? options.handler : st_http_serve;
    options.arg = get_site();
    CHECK(st_local_address(listener, server_address));
    CHECK((server = st_server_start(listener, &options)));
}

static st_stream_t request_hello(st_stream_t client)
{
    CHECK(strstr(read_until(send_text(client, GET("/")), "hello"), OK));
    return client;
}

static void check_open(st_stream_t client)
{
    CHECK_FAILS(st_stream_read(client, (char[1]){}, 1, MILLISECOND), ETIME);
}

static void connect_idle_clients(void)
{
    for (int i = 0; i < CLIENT_COUNT; i++)
        clients[i] = request_hello(connect_client());
    advance_clock(IDLE_TIME_US);
}

static void start_with_detached_clients(struct st_server_options options)
{
    start_server(options);
    connect_idle_clients();
    wait_for_thread_count(SERVER_THREAD_COUNT);
}

static void check_all_closed(void)
{
    for (int i = 0; i < CLIENT_COUNT; i++)
        check_closed(clients[i]);
}

BARE_TEST(idle_connections_have_no_threads_and_still_get_responses)
{
    start_with_detached_clients((struct st_server_options){});
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < CLIENT_COUNT; i++)
            request_hello(clients[i]);
        CHECK_EQ(count_other_threads(), SERVER_THREAD_COUNT + CLIENT_COUNT);
        advance_clock(IDLE_TIME_US);
        wait_for_thread_count(SERVER_THREAD_COUNT);
    }
    check_vp_is_idle();
    stop_server();
    check_all_closed();
    CHECK_EQ(count_other_threads(), 0);
}

BARE_TEST(a_busy_connection_keeps_its_thread)
{
    start_server((struct st_server_options){});

    st_stream_t client = request_hello(connect_client());

    advance_clock(SECOND);
    CHECK_EQ(count_other_threads(), SERVER_THREAD_COUNT + 1);
    abort_client(client);
    stop_server();
}

BARE_TEST(head_timeout_and_idle_timeout_apply_to_detached_connections)
{
    site = create_test_site(
        &(struct st_http_limits){.idle_timeout = 60 * SECOND, .head_timeout = 20 * SECOND});
    start_server((struct st_server_options){});

    st_stream_t used = request_hello(connect_client()), silent = connect_client();
    st_stream_t late = connect_client();

    advance_clock(2 * SECOND + 100 * MILLISECOND);
    wait_for_thread_count(SERVER_THREAD_COUNT);
    advance_clock(14 * SECOND);
    check_open(silent);
    request_hello(late);
    advance_clock(2 * SECOND + 100 * MILLISECOND);
    advance_clock(2 * SECOND);
    check_closed(silent);
    advance_clock(36 * SECOND);
    check_open(used);
    advance_clock(4 * SECOND);
    check_closed(used);
    check_open(late);
    advance_clock(17 * SECOND);
    check_closed(late);
    stop_server();
}

BARE_TEST(detached_connections_count_towards_max_connections)
{
    start_with_detached_clients((struct st_server_options){.max_connections = CLIENT_COUNT});

    st_stream_t excess = send_text(connect_client(), GET("/"));

    advance_clock(IDLE_TIME_US);
    check_open(excess);
    request_hello(clients[1]);
    abort_client(clients[0]);
    read_until(excess, "hello");
    stop_server();
}

BARE_TEST(a_drain_serves_a_pending_request_and_waits_for_a_first_one)
{
    start_server((struct st_server_options){});

    st_stream_t silent = connect_client();

    connect_idle_clients();
    wait_for_thread_count(SERVER_THREAD_COUNT);
    send_text(clients[0], GET("/"));
    st_stream_write(silent, GET("/"), strlen(GET("/")), 0); /* sent after the drain has started */
    stop_server();
    CHECK(strstr(read_until(clients[0], "hello"), CLOSE));
    CHECK(strstr(read_until(silent, "hello"), CLOSE));
    check_closed(silent);
    check_all_closed();
}

static void *run_server_until_idle(void *options)
{
    st_netfd_t listener = st_listen("127.0.0.1:0", 0, TEST_TIMEOUT_US);

    CHECK(st_local_address(listener, server_address));
    server = st_server_start(listener, options);
    connect_idle_clients();
    return nullptr;
}

static void check_cancellation(void (*handler)(st_stream_t, void *))
{
    CHECK_EQ(st_set_utime_function(read_test_clock), 0);
    CHECK_EQ(st_init(), 0);
    struct st_server_options options = {.handler = handler, .arg = get_site()};

    join(spawn(run_server_until_idle, &options)); /* its exit cancels the server */
    check_all_closed();
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), CLIENT_COUNT);
}

BARE_TEST(cancellation_closes_and_counts_detached_connections)
{
    check_cancellation(st_http_serve);
}

BARE_TEST(several_vps_resume_and_drain_their_connections)
{
    start_server((struct st_server_options){.vps = 3});
    connect_idle_clients();
    for (int i = 0; i < CLIENT_COUNT; i++)
        abort_client(request_hello(connect_client())); /* makes the other VPs read the clock */
    for (int i = 0; i < CLIENT_COUNT / 2; i++)
        request_hello(clients[i]);
    stop_server();
    check_all_closed();
}

static void release_inherited_server(void)
{
    const int descriptor_count = count_descriptors();

    st_destroy();
    CHECK_EQ(st_server_stop(server, 0), CLIENT_COUNT);
    CHECK_OP(count_descriptors(), <, descriptor_count - CLIENT_COUNT);
}

static void serve_in_child(void)
{
    request_hello(clients[0]);
}

BARE_TEST(a_forked_child_can_release_or_serve_detached_connections)
{
    start_with_detached_clients((struct st_server_options){});

    struct child_result result = run_in_child(release_inherited_server);

    CHECK_EXIT_STATUS(result, 0);
    result = run_in_child(serve_in_child);
    CHECK_EXIT_STATUS(result, 0);
    for (int i = 0; i < CLIENT_COUNT; i++)
        request_hello(clients[i]);
    stop_server();
}

BARE_TEST(a_dump_shows_the_monitor_and_no_connection_threads)
{
    const int file = memfd_create("dump", MFD_CLOEXEC);
    static char text[64 * KIB];

    start_with_detached_clients((struct st_server_options){});
    CHECK_EQ(st_dump(file), 0);
    CHECK_OP(pread(file, text, sizeof text - 1, 0), >, 0);
    CHECK(strstr(text, "idle connections") && !strstr(text, "st_http_serve"));
    stop_server();
}

static void *sleep_forever(void *)
{
    st_usleep(ST_UTIME_NO_TIMEOUT);
    return nullptr;
}

BARE_TEST(requests_get_responses_when_no_thread_can_be_created)
{
    struct rlimit limit;

    if (is_instrumented())
        test_skip("RLIMIT_DATA does not work under a sanitizer or an emulator");
    start_with_detached_clients((struct st_server_options){});
    CHECK_EQ(getrlimit(RLIMIT_DATA, &limit), 0);
    limit.rlim_cur = 1;
    CHECK_EQ(setrlimit(RLIMIT_DATA, &limit), 0);
    for (int i = 0; st_thread_create(sleep_forever, nullptr, 0, 0); i++)
        CHECK_OP(i, <, 10'000);
    for (int i = 0; i < CLIENT_COUNT; i++)
        send_text(clients[i], GET("/"));
    for (int i = 0; i < CLIENT_COUNT; i++)
        read_until(clients[i], "hello");
    stop_server();
    check_all_closed();
}

/* ---- Connections that must keep their threads ---- */

static int key;

static void ignore_value(void *)
{
}

static int create_state(st_http_t http, void *)
{
    const char *const kind = st_http_param(http, "kind");

    if (strcmp(kind, "key") == 0)
        CHECK_EQ(st_thread_setspecific(key, &key), 0);
    else if (strcmp(kind, "group") == 0)
        CHECK(st_group_new(0, 0, ST_UTIME_NO_TIMEOUT));
    else if (strcmp(kind, "name") == 0)
        st_thread_setname(st_thread_self(), "session");
    else if (strcmp(kind, "deadline") == 0)
        CHECK_EQ(st_stream_deadline(st_http_stream(http), POLLIN, 60 * SECOND), 0);
    else
        st_netfd_setspecific(st_stream_netfd(st_http_stream(http)), &key, ignore_value);
    return reply_with_text(http, "done");
}

BARE_TEST(a_connection_with_state_keeps_its_thread)
{
    static const char *const kinds[] = {"key", "group", "name", "deadline", "destructor"};

    add_route("GET", "/state/{kind}", create_state, nullptr);
    CHECK_EQ(st_key_create(&key, nullptr), 0);
    start_server((struct st_server_options){});
    for (int i = 0; i < COUNT(kinds); i++)
        read_until(
            send_text(clients[i] = connect_client(), format_text(GET("/state/%s"), kinds[i])),
            "done");
    advance_clock(IDLE_TIME_US);
    CHECK_EQ(count_other_threads(), SERVER_THREAD_COUNT + COUNT(kinds));
    for (int i = 0; i < COUNT(kinds); i++)
        request_hello(clients[i]);
    stop_server();
}

static int handler_call_count;
static st_stream_t last_stream;

static void count_and_serve(st_stream_t stream, void *served_site)
{
    handler_call_count++;
    last_stream = stream;
    st_http_serve(stream, served_site);
}

static void serve_and_count(st_stream_t stream, void *served_site)
{
    st_http_serve(stream, served_site);
    handler_call_count++;
}

BARE_TEST(st_http_serve_returns_to_the_program_only_at_the_end_of_the_connection)
{
    start_server((struct st_server_options){.handler = serve_and_count});
    connect_idle_clients();
    CHECK_EQ(handler_call_count, 0);
    stop_server();
    CHECK_EQ(handler_call_count, CLIENT_COUNT);
}

/* Whether they are detached depends on the compiler making a tail call. */
BARE_TEST(streams_of_a_handler_of_the_program_can_be_aborted_while_idle)
{
    start_server((struct st_server_options){.handler = count_and_serve});
    connect_idle_clients();
    CHECK_EQ(st_stream_abort(last_stream), 0);
    CHECK_FAILS(st_stream_read(clients[CLIENT_COUNT - 1], (char[1]){}, 1, TEST_TIMEOUT_US),
                ECONNRESET);
    stop_server();
}

BARE_TEST(a_handler_of_the_program_is_called_once_for_each_connection)
{
    start_server((struct st_server_options){.handler = count_and_serve});
    connect_idle_clients();
    for (int i = 0; i < CLIENT_COUNT; i++)
        request_hello(clients[i]);
    CHECK_EQ(handler_call_count, CLIENT_COUNT);
    stop_server();
}

BARE_TEST(cancellation_closes_and_counts_idle_connections_of_such_a_handler)
{
    check_cancellation(count_and_serve);
}

BARE_TEST(idle_connections_of_such_a_handler_are_freed_after_st_destroy)
{
    start_server((struct st_server_options){.handler = count_and_serve});
    connect_idle_clients();
    release_inherited_server();
}
