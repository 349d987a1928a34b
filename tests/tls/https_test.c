/* The HTTP server over TLS. */
#include "fixture.h"

#include <st_http.h>
#include <sys/mman.h>

#define GET "GET / HTTP/1.1\r\nHost: h\r\n\r\n"

static st_site_t site;
static st_server_t server;
static char address[ST_ADDRESS_TEXT_SIZE];

static void serve_https(st_stream_t stream, void *context)
{
    if (st_tls_accept(stream, context, TEST_TIMEOUT_US) == 0)
        st_http_serve(stream, site);
}

static int reply_with_protocol(st_http_t http, void *)
{
    const char *const protocol = st_tls_protocol(st_http_stream(http));

    return st_http_reply(http, 200, nullptr, protocol, strlen(protocol));
}

static int echo_through_file(st_http_t http, void *)
{
    const char *body;
    const ssize_t size = st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT);
    const int copy = memfd_create("body", MFD_CLOEXEC);

    CHECK(size > 0 && write(copy, body, (size_t)size) == size);
    CHECK_EQ(st_http_reply_file(http, nullptr, copy), 0);
    return close(copy);
}

static int fail_during_response(st_http_t http, void *)
{
    CHECK_EQ(st_http_begin(http, 200, nullptr, ST_UNLIMITED), 0);
    return -1;
}

static struct st_server_options options = {.handler = serve_https};

static void start_https_server(struct st_http_limits limits)
{
    st_netfd_t listener = listen_on_loopback(0, address);

    site = st_site_new(&limits);
    CHECK_EQ(st_site_route(site, "GET", "/", reply_with_protocol, nullptr), 0);
    CHECK_EQ(st_site_route(site, "PUT", "/echo", echo_through_file, nullptr), 0);
    CHECK_EQ(st_site_route(site, "GET", "/fails", fail_during_response, nullptr), 0);
    options.arg = create_server_context("server", (struct st_tls_options){.protocols = "http/1.1"});
    CHECK((server = st_server_start(listener, &options)));
}

static st_stream_t dial_tls(void)
{
    st_tls_t context =
        create_client_context(nullptr, (struct st_tls_options){.protocols = "h2,http/1.1"});
    st_stream_t client = dial_or_fail(address);

    CHECK_EQ(st_tls_connect(client, context, address, TEST_TIMEOUT_US), 0);
    st_tls_destroy(context);
    return client;
}

static void expect_response(st_stream_t client)
{
    char head[256];

    CHECK(st_stream_read_until(client, head, sizeof head, "\r\n\r\n", TEST_TIMEOUT_US) > 0);
    CHECK_CONTAINS(head, " 200 OK");
    expect_text(client, "http/1.1");
}

static void abort_client_and_stop(st_stream_t client)
{
    st_stream_abort(client);
    st_stream_close(client, 0);
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), 0);
}

TEST(pipelined_requests_are_answered_and_followed_by_close_notify)
{
    start_https_server((struct st_http_limits){0});

    st_stream_t client = dial_tls();

    write_and_flush(client, GET GET "GET / HTTP/1.0\r\n\r\n");
    for (int i = 0; i < 3; i++)
        expect_response(client);
    CHECK_EQ(st_stream_read(client, (char[1]){}, 1, TEST_TIMEOUT_US), 0);
    abort_client_and_stop(client);
}

TEST(a_truncated_response_has_no_close_notify)
{
    const char *data;

    start_https_server((struct st_http_limits){0});

    st_stream_t client = dial_tls();

    write_and_flush(client, "GET /fails HTTP/1.0\r\n\r\n");
    CHECK_FAILS(st_stream_peek(client, &data, MIB, TEST_TIMEOUT_US), ECONNRESET);
    abort_client_and_stop(client);
}

TEST(a_drain_closes_an_idle_connection)
{
    start_https_server((struct st_http_limits){0});

    st_stream_t client = dial_tls();

    write_and_flush(client, GET);
    expect_response(client);
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), 0);
    CHECK_EQ(st_stream_read(client, (char[1]){}, 1, TEST_TIMEOUT_US), 0);
    st_stream_close(client, 0);
}

static void *stop_server(void *timeout)
{
    return encode_result(st_server_stop(server, (st_utime_t)(intptr_t)timeout));
}

TEST(a_drain_serves_a_client_that_starts_its_handshake_and_request_late)
{
    start_https_server((struct st_http_limits){0});

    st_tls_t context =
        create_client_context(nullptr, (struct st_tls_options){.protocols = "http/1.1"});
    st_stream_t client = dial_or_fail(address);

    OK(st_usleep(20 * MILLISECOND));

    st_thread_t drain_thread = spawn_and_run(stop_server, AS_POINTER(TEST_TIMEOUT_US));

    OK(st_usleep(20 * MILLISECOND));
    OK(st_tls_connect(client, context, address, TEST_TIMEOUT_US));
    OK(st_usleep(20 * MILLISECOND));
    write_and_flush(client, GET);
    expect_response(client);
    expect_eof(client);
    st_stream_close(client, TEST_TIMEOUT_US);
    CHECK_EQ(join(drain_thread), 0);
    st_tls_destroy(context);
}

/* st_server_stop() returns the number of clients that it had to cancel at its timeout. */
TEST(a_client_that_sends_no_client_hello_does_not_prolong_a_drain)
{
    start_https_server((struct st_http_limits){0});

    st_stream_t client = dial_or_fail(address);

    OK(st_usleep(20 * MILLISECOND));
    CHECK_EQ(st_server_stop(server, 2 * SECOND), 0);
    abort_and_close(client);
}

TEST(a_slow_record_does_not_extend_idle_timeout)
{
    start_https_server((struct st_http_limits){.idle_timeout = 50 * MILLISECOND});

    st_stream_t client = dial_tls();
    const int64_t start_time = get_monotonic_time();

    write_and_flush(client, GET);
    expect_response(client);
    write_string(st_stream_netfd(client), "\x17\x03\x03\x3f\xff"); /* the header of a long record */
    while (st_stream_read(client, (char[1]){}, 1, 5 * MILLISECOND) < 0 && errno == ETIME) {
        CHECK_OP(get_monotonic_time() - start_time, <, TEST_TIMEOUT_US);
        write_string(st_stream_netfd(client), "x");
    }
    abort_client_and_stop(client);
}

TEST(curl_uploads_in_chunks_and_gets_a_file_back)
{
    static const char script[] =
        "command -v curl >/dev/null || exit 127\n"
        "[ \"$(seq 100000 | curl -q -sS --noproxy '*' --cacert \"$0\" -T - \"https://$1/echo\")\" "
        "= \"$(seq 100000)\" ]";

    start_https_server((struct st_http_limits){0});

    st_child_t child = st_child_start(
        (const char *[]){"sh", "-c", script, get_certificate_path("ca.crt"), address, nullptr},
        nullptr, nullptr, nullptr, nullptr);
    const int status = st_child_wait(child, TEST_TIMEOUT_US);

    if (WIFEXITED(status) && WEXITSTATUS(status) == 127)
        test_skip("needs curl");
    CHECK_EQ(status, 0);
    st_child_destroy(child);
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), 0);
}
