/* Responses: headers, framing, truncation after a handler's failure, and upgrades. */
#include "client.h"

#include <limits.h>

#define HEAD(target) "HEAD " target VERSION_AND_HOST "\r\n"
#define GET_HTTP_1_0(target) "GET " target " HTTP/1.0\r\nConnection: keep-alive\r\n\r\n"
#define RESPONSE_500                                                                               \
    "HTTP/1.1 500 Internal Server Error\r\nContent-Type: text/plain\r\nContent-Length: 26\r\n\r\n" \
    "500 Internal Server Error\n"

static int reply_with_status(st_http_t http, void *)
{
    const int status = (int)strtol(st_http_param(http, "status"), nullptr, 10);

    return st_http_reply(http, status, nullptr, "body", 4);
}

TEST(some_statuses_have_no_body)
{
    add_route("GET", "/{status}", reply_with_status, nullptr);
    CHECK_RESPONSE(GET("/204") GET("/"), "HTTP/1.1 204 No Content\r\n\r\n" HELLO);
    CHECK_RESPONSE(GET("/304") GET("/"), "HTTP/1.1 304 Not Modified\r\n\r\n" HELLO);
    CHECK_RESPONSE(GET("/205") GET("/"),
                   "HTTP/1.1 205 Reset Content\r\nContent-Length: 0\r\n\r\n" HELLO);
    CHECK_RESPONSE(GET("/599"), "HTTP/1.1 599 \r\nContent-Length: 4\r\n\r\nbody");
    CHECK_RESPONSE(GET("/199") GET("/600") GET("/-1"), RESPONSE_500 RESPONSE_500 RESPONSE_500);
}

TEST(the_date_header_has_the_current_time)
{
    const time_t before = time(nullptr);
    st_stream_t client = send_text(connect_client(), GET("/"));
    const char *const date = strstr(read_until(client, "hello"), "\r\nDate: ");
    struct tm parts = {0};
    char formatted_date[64];

    CHECK(date && strptime(date + 8, "%a, %d %b %Y %H:%M:%S GMT", &parts));

    const time_t timestamp = timegm(&parts);

    CHECK(before <= timestamp && timestamp <= time(nullptr));
    strftime(formatted_date, sizeof formatted_date, "\r\nDate: %a, %d %b %Y %H:%M:%S GMT\r\n",
             &parts);
    CHECK(strstr(date, formatted_date) == date);
    abort_client(client);
    stop_server();
}

static int add_headers(st_http_t http, void *)
{
    static const char *const bad_values[] = {"a\r\nB: c", "a\nb",        "a\r",
                                             "\x7f",      "01234567\x1", nullptr};
    static const char *const bad_names[] = {"",
                                            "a b",
                                            "a:",
                                            "a\r\nb",
                                            "content-length",
                                            "CONTENT-TYPE",
                                            "Date",
                                            "Transfer-Encoding",
                                            nullptr};

    for (int i = 0; i < COUNT(bad_values); i++)
        CHECK_FAILS(st_http_add_header(http, "A", bad_values[i]), EINVAL);
    for (int i = 0; i < COUNT(bad_names); i++)
        CHECK_FAILS(st_http_add_header(http, bad_names[i], "a"), EINVAL);
    CHECK_FAILS(st_http_reply(http, 200, "a/b\r\nC: d", nullptr, 0), EINVAL);
    CHECK_FAILS(st_http_add_trailer(http, "A", "b"), EINVAL);
    CHECK_EQ(st_http_add_header(http, "Set-Cookie", "a=\t\xe9"), 0);
    CHECK_EQ(st_http_add_header(http, "Set-Cookie", ""), 0);
    CHECK_EQ(st_http_begin(http, 200, "a/b", ST_UNLIMITED), 0);
    CHECK_FAILS(st_http_add_header(http, "A", "b"), EALREADY);
    CHECK_FAILS(st_http_reply(http, 200, nullptr, nullptr, 0), EALREADY);
    CHECK_FAILS(st_http_reply_file(http, nullptr, 0), EALREADY);
    CHECK_NULL(st_http_upgrade(http, "a"), EALREADY);
    CHECK_FAILS(st_http_add_trailer(http, "A", "b\r\n\r\n"), EINVAL);
    return 0;
}

TEST(header_injection_is_rejected)
{
    add_route("GET", "/a", add_headers, nullptr);
    CHECK_RESPONSE(GET("/a") GET("/"),
                   OK "Content-Type: a/b\r\nTransfer-Encoding: chunked\r\n"
                      "Set-Cookie: a=\t\xe9\r\nSet-Cookie: \r\n\r\n0\r\n\r\n" HELLO);
}

static int set_connection(st_http_t http, void *value)
{
    CHECK_EQ(st_http_add_header(http, "connection", value), 0);
    return reply_with_text(http, "hello");
}

TEST(a_handler_can_force_close_but_not_keep_alive)
{
    static const char closing_response[] = OK "Content-Length: 5\r\n" CLOSE "\r\nhello";

    add_route("GET", "/close", set_connection, "Close");
    add_route("GET", "/keep", set_connection, "Keep-Alive");
    CHECK_RESPONSE(GET("/close") GET("/"), closing_response);
    CHECK_RESPONSE(GET("/keep") GET("/"), HELLO HELLO);
    CHECK_RESPONSE("GET /keep HTTP/1.0\r\n\r\n" GET("/"), closing_response);
}

TEST(other_connection_options_are_kept)
{
    static const char closing_response[] =
        OK "Content-Length: 5\r\n" CLOSE "Connection: closed\r\n\r\nhello";

    add_route("GET", "/close", set_connection, "closed,close ");
    add_route("GET", "/keep", set_connection, " keep-alive, closed");
    CHECK_RESPONSE(GET("/close") GET("/"), closing_response);
    CHECK_RESPONSE("GET /keep HTTP/1.0\r\n\r\n" GET("/"), closing_response);
}

static int require_upgrade(st_http_t http, void *)
{
    CHECK_EQ(st_http_add_header(http, "upgrade", "chat"), 0);
    CHECK_EQ(st_http_add_header(http, "Upgraded", "1"), 0);
    CHECK_EQ(st_http_add_header(http, "Connection", "upgrade"), 0);
    return st_http_upgrade(http, "chat") ? 0 : st_http_reply(http, 426, nullptr, nullptr, 0);
}

TEST(an_upgrade_writes_its_headers_once)
{
    add_route("GET", "/a", require_upgrade, nullptr);
    CHECK_RESPONSE("GET /a" VERSION_AND_HOST "Connection: upgrade\r\nUpgrade: chat\r\n\r\n",
                   "HTTP/1.1 101 Switching Protocols\r\n"
                   "Connection: Upgrade\r\nUpgraded: 1\r\nUpgrade: chat\r\n\r\n");
    CHECK_RESPONSE(GET("/a"), "HTTP/1.1 426 Upgrade Required\r\nContent-Length: 0\r\n"
                              "upgrade: chat\r\nUpgraded: 1\r\nConnection: upgrade\r\n\r\n");
}

static int add_large_header(st_http_t http, void *value)
{
    CHECK_EQ(st_http_add_header(http, "A", value), 0);
    return reply_with_text(http, "hello");
}

TEST(a_head_may_be_larger_than_the_buffer)
{
    char *const value = strdup(format_text("%040000d", 1));

    add_route("GET", "/a", add_large_header, value);
    CHECK_RESPONSE(GET("/") GET("/a"),
                   format_text(HELLO OK "Content-Length: 5\r\nA: %s\r\n\r\nhello", value));
    free(value);
}

static int write_fragments(st_http_t http, void *result)
{
    const struct iovec iov[] = {{"0123456789", 10}, {nullptr, 0}, {"abcdef", 6}};

    CHECK_FAILS(st_http_write(http, "a", 1, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_EQ(st_http_begin(http, 200, nullptr, ST_UNLIMITED), 0);
    if (st_http_write(http, "ab", 2, ST_UTIME_NO_TIMEOUT) < 0) {
        CHECK_EQ(errno, EPIPE);
        return -1;
    }
    CHECK_EQ(st_http_write(http, nullptr, 0, ST_UTIME_NO_TIMEOUT), 0);
    CHECK_EQ(st_http_writev(http, &iov[1], 1, ST_UTIME_NO_TIMEOUT), 0);
    CHECK_EQ(st_http_add_trailer(http, "Sum", "1"), 0);
    CHECK_EQ(st_http_writev(http, iov, 3, ST_UTIME_NO_TIMEOUT), 16);
    return (int)(intptr_t)result;
}

#define FRAGMENTS_RESPONSE OK CHUNKED "2\r\nab\r\n10\r\n0123456789abcdef\r\n"

TEST(a_body_of_unknown_length_goes_in_chunks_or_ends_the_connection)
{
    add_route("GET", "/a", write_fragments, nullptr);
    CHECK_RESPONSE(GET("/a") GET("/"), FRAGMENTS_RESPONSE "0\r\nSum: 1\r\n\r\n" HELLO);
    CHECK_RESPONSE(GET_HTTP_1_0("/a") GET("/"), OK CLOSE "\r\nab0123456789abcdef");
}

TEST(head_gets_the_fields_of_get_and_no_body)
{
    add_route("GET", "/a", write_fragments, nullptr);
    CHECK_RESPONSE(HEAD("/") HEAD("/a") GET("/"), OK "Content-Length: 5\r\n\r\n" OK CHUNKED HELLO);
    CHECK(!strstr(get_response(HEAD("/missing")), "\r\n\r\n4"));
    CHECK(!strstr(get_response("HEAD / HTTP/1.1\r\n\r\n"), "\r\n\r\n4"));
}

static int write_long_vector(st_http_t http, void *)
{
    static struct iovec iov[IOV_MAX];

    for (int i = 0; i < IOV_MAX; i++)
        iov[i] = (struct iovec){"0", 1};
    CHECK_EQ(st_http_begin(http, 200, nullptr, ST_UNLIMITED), 0);
    CHECK_EQ(st_http_writev(http, iov, IOV_MAX, ST_UTIME_NO_TIMEOUT), IOV_MAX);
    return 0;
}

TEST(iov_max_elements_are_split_into_two_chunks)
{
    add_route("GET", "/a", write_long_vector, nullptr);
    CHECK_RESPONSE(GET("/a"), format_text(OK CHUNKED "3fe\r\n%01022d\r\n2\r\n00\r\n0\r\n\r\n", 0));
}

static int write_with_length_5(st_http_t http, void *text)
{
    CHECK_EQ(st_http_begin(http, 200, nullptr, 5), 0);
    CHECK_FAILS(st_http_write(http, "123456", 6, ST_UTIME_NO_TIMEOUT), EMSGSIZE);
    CHECK_EQ(st_http_write(http, text, 2, ST_UTIME_NO_TIMEOUT), 2);
    CHECK_FAILS(st_http_writev(http, &(struct iovec){"1234", 4}, 1, ST_UTIME_NO_TIMEOUT), EMSGSIZE);
    return (int)st_http_writev(http, &(struct iovec){(char *)text + 2, strlen(text) - 2}, 1,
                               ST_UTIME_NO_TIMEOUT);
}

TEST(the_body_must_match_the_declared_length)
{
    add_route("GET", "/all", write_with_length_5, "hello");
    add_route("GET", "/short", write_with_length_5, "hell");
    CHECK_RESPONSE(GET("/all") GET("/"), HELLO HELLO);
    CHECK_RESPONSE(GET("/short") GET("/"), OK "Content-Length: 5\r\n\r\nhell");
}

static int return_without_response(st_http_t http, void *result)
{
    CHECK_EQ(st_http_add_header(http, "Cache-Control", "max-age=9999"), 0);
    return (int)(intptr_t)result;
}

TEST(no_response_becomes_500_without_the_handlers_headers)
{
    add_route("GET", "/fails", return_without_response, AS_POINTER(-1));
    add_route("GET", "/forgets", return_without_response, nullptr);
    CHECK_RESPONSE(GET("/fails") GET("/forgets") GET("/"), RESPONSE_500 RESPONSE_500 HELLO);
}

static int exit_during_response(st_http_t http, void *unused)
{
    write_fragments(http, unused);
    st_thread_exit(nullptr);
    return 0;
}

static void check_reset(const char *request)
{
    st_stream_t client = send_text(connect_client(), request);
    const char *data;

    CHECK_FAILS(st_stream_peek(client, &data, MIB, TEST_TIMEOUT_US), ECONNRESET);
    abort_client(client);
}

TEST(a_truncated_response_is_detectable)
{
    add_route("GET", "/fails", write_fragments, AS_POINTER(-1));
    add_route("GET", "/exits", exit_during_response, nullptr);
    CHECK_RESPONSE(GET("/fails") GET("/"), FRAGMENTS_RESPONSE);
    check_reset(GET_HTTP_1_0("/fails"));
    check_reset(GET_HTTP_1_0("/exits"));

    st_stream_t client = send_text(connect_client(), GET("/exits"));

    read_until(client, "abcdef\r\n");
    check_closed(client);
    stop_server();
}

/* ---- Upgrade ---- */

#define UPGRADE_HEADERS "Connection: keep-alive, UPGRADE\r\nUpgrade: other/1 , Echo\r\n"
#define RESPONSE_101                                                                               \
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nA: b\r\nUpgrade: echo\r\n\r\n"

static int upgrade_and_echo(st_http_t http, void *)
{
    CHECK_EQ(st_http_add_header(http, "A", "b"), 0);

    st_stream_t stream = st_http_upgrade(http, "echo");

    if (!stream)
        return errno == EPROTONOSUPPORT ? st_http_reply(http, 426, nullptr, nullptr, 0) : -1;
    CHECK_FAILS(st_http_write(http, "a", 1, ST_UTIME_NO_TIMEOUT), EINVAL);
    return (int)st_stream_copy(stream, stream, ST_UNLIMITED, ST_UTIME_NO_TIMEOUT);
}

TEST(an_upgrade_preserves_input_after_the_request)
{
    add_route(nullptr, "/up", upgrade_and_echo, nullptr);
    CHECK_RESPONSE("GET /up" VERSION_AND_HOST UPGRADE_HEADERS "\r\n" GET("/"),
                   RESPONSE_101 GET("/"));
    CHECK_RESPONSE(POST("/up") UPGRADE_HEADERS CHUNKED "1\r\nx\r\n0\r\n\r\nafter",
                   RESPONSE_101 "after");
    CHECK_RESPONSE(POST("/up") UPGRADE_HEADERS
                   "Expect: 100-continue\r\nContent-Length: 1\r\n\r\nxafter",
                   "HTTP/1.1 100 Continue\r\n\r\n" RESPONSE_101 "after");
    CHECK_REJECTED(POST("/up") UPGRADE_HEADERS CHUNKED "x\r\n", 400);
}

TEST(an_upgrade_must_have_been_offered)
{
    static const char response_426[] =
        "HTTP/1.1 426 Upgrade Required\r\nContent-Length: 0\r\nA: b\r\n\r\n" HELLO;

    add_route(nullptr, "/up", upgrade_and_echo, nullptr);
    CHECK_RESPONSE(GET("/up") GET("/"), response_426);
    CHECK_RESPONSE("GET /up" VERSION_AND_HOST "Upgrade: echo\r\n\r\n" GET("/"), response_426);
    CHECK_RESPONSE("GET /up" VERSION_AND_HOST
                   "Connection: upgrade\r\nUpgrade: echo2\r\n\r\n" GET("/"),
                   response_426);
    CHECK(strstr(get_response("GET /up HTTP/1.0\r\n" UPGRADE_HEADERS "\r\n"), " 426 "));
    CHECK_RESPONSE("GET /" VERSION_AND_HOST UPGRADE_HEADERS "\r\n" GET("/"), HELLO HELLO);
}

TEST(an_upgraded_connection_has_no_timeout)
{
    const st_utime_t short_timeout = 10 * MILLISECOND;

    site = create_test_site(
        &(struct st_http_limits){.idle_timeout = short_timeout, .stall_timeout = short_timeout});
    add_route(nullptr, "/up", upgrade_and_echo, nullptr);

    st_stream_t client =
        send_text(connect_client(), "GET /up" VERSION_AND_HOST UPGRADE_HEADERS "\r\n");

    read_until(client, "\r\n\r\n");
    st_usleep(3 * short_timeout);
    CHECK_TEXT(read_until(send_text(client, "ping"), "ping"), "ping");
    abort_client(client);
    stop_server();
}
