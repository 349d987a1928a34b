/* Request bodies: framing, reading, limits, unread bodies and 100 Continue. */
#include "client.h"

#define POST_WHOLE POST("/whole")
#define IGNORED OK "Content-Length: 7\r\n\r\nignored"
#define IGNORED_AND_CLOSED OK "Content-Length: 7\r\n" CLOSE "\r\nignored"
#define EXPECT "Expect: 100-Continue\r\n"
#define CONTINUE "HTTP/1.1 100 Continue\r\n\r\n"

TEST(content_length_delimits_the_body)
{
    CHECK_RESPONSE(POST_WHOLE "content-LENGTH:\t005 \r\n\r\nhello" GET("/"), HELLO HELLO);
    CHECK_BODY(POST_WHOLE "Content-Length: 0\r\n\r\n", "");
    CHECK_BODY(POST_WHOLE "\r\n", "");
}

TEST(content_length_must_be_one_decimal_number)
{
    static const char *const lengths[] = {"",
                                          "+5",
                                          "-5",
                                          "0x5",
                                          "5a",
                                          "5 5",
                                          "5.0",
                                          "5,5",
                                          "5,",
                                          "5\r\nContent-Length: 5",
                                          "5\r\nContent-Length: 6",
                                          "5\r\nContent-Length:",
                                          "9223372036854775808",
                                          "18446744073709551621"};

    for (int i = 0; i < COUNT(lengths); i++)
        CHECK_REJECTED(format_text(POST_WHOLE "Content-Length: %s\r\n\r\nhello", lengths[i]), 400);
}

TEST(transfer_encoding_must_be_chunked_without_content_length)
{
    static const char *const codings[] = {
        "",         "identity",    "chunked, gzip", "chunked,",
        "xchunked", "chunked;a=b", "\"chunked\"",   "gzip chunked"};

    CHECK_BODY(POST_WHOLE "transfer-encoding:\tChunKED \r\n\r\n0\r\n\r\n", "");
    for (int i = 0; i < COUNT(codings); i++)
        CHECK_REJECTED(format_text(POST_WHOLE "Transfer-Encoding: %s\r\n\r\n0\r\n\r\n", codings[i]),
                       400);
    CHECK_REJECTED(POST_WHOLE "Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", 501);
    CHECK_REJECTED(POST_WHOLE "Transfer-Encoding: chunked\r\n" CHUNKED "0\r\n\r\n", 501);
    CHECK_REJECTED(POST_WHOLE "Content-Length: 5\r\n" CHUNKED "0\r\n\r\n", 400);
    CHECK_REJECTED(POST_WHOLE "Content-Length:\r\n" CHUNKED "0\r\n\r\n", 400);
    CHECK_REJECTED("POST /whole HTTP/1.0\r\nConnection: keep-alive\r\n" CHUNKED "0\r\n\r\n", 400);
}

TEST(chunks_are_joined_and_their_extensions_ignored)
{
    CHECK_RESPONSE(POST_WHOLE CHUNKED "2\r\nhe\r\n003\r\nllo\r\n000\r\n\r\n" GET("/"), HELLO HELLO);
    CHECK_BODY(POST_WHOLE CHUNKED
               "A;a\r\n0123\r\n0\r\n\r\r\nb ; a = b;c=\"\\\";\t\"\r\n0123456789a\r\n"
               "0;z\r\n\r\n",
               "0123\r\n0\r\n\r0123456789a");
}

TEST(a_malformed_chunk_is_rejected)
{
    static const char *const lines[] = {"",
                                        " 1",
                                        "1 ",
                                        "+1",
                                        "-1",
                                        "0x1",
                                        "g",
                                        "1;",
                                        "1;=b",
                                        "1;a=",
                                        "1;a b",
                                        "1;a=b ",
                                        "1;a=\"b",
                                        "1;a=\"b\\",
                                        "1;a=\"b\"c",
                                        "1;a=\"\n\"",
                                        "1;a=\"\r\"",
                                        "1;a\n",
                                        "1\r",
                                        "1\n",
                                        "8000000000000000",
                                        "10000000000000001"};

    for (int i = 0; i < COUNT(lines); i++)
        CHECK_REJECTED(format_text(POST_WHOLE CHUNKED "%s\r\nx\r\n0\r\n\r\n", lines[i]), 400);
    CHECK_REJECTED(POST_WHOLE CHUNKED "1\nx\r\n0\r\n\r\n", 400);
    CHECK_REJECTED(POST_WHOLE CHUNKED "1\r\nx\n0\r\n\r\n", 400);
    CHECK_REJECTED(POST_WHOLE CHUNKED "1\r\nxyz0\r\n\r\n", 400);
    CHECK_REJECTED(POST_WHOLE CHUNKED "0\r\n\n", 400);
    CHECK_REJECTED(format_text(POST_WHOLE CHUNKED "0;%05000d\r\n\r\n", 0), 400);
}

TEST(trailers_are_separate_from_headers_and_do_not_affect_framing)
{
    CHECK_BODY(POST_WHOLE CHUNKED "1\r\nx\r\n0\r\nA: 1 \r\nContent-Length: 9\r\na: 2\r\n\r\n",
               "x\nA=1, 2\nContent-Length=9");
    CHECK_REJECTED(POST_WHOLE CHUNKED "0\r\nA : 1\r\n\r\n", 400);
    CHECK_REJECTED(POST_WHOLE CHUNKED "0\r\nA: 1\r\n 2\r\n\r\n", 400);
    CHECK_REJECTED(POST_WHOLE CHUNKED "0\r\n", 400);
    CHECK_REJECTED(format_text(POST_WHOLE CHUNKED "0\r\nA: %040000d\r\n\r\n", 0), 431);
}

TEST(a_body_truncated_at_any_offset_gets_400)
{
    static const char *const requests[] = {POST_WHOLE "Content-Length: 5\r\n\r\nhello",
                                           POST_WHOLE CHUNKED "2;a\r\nhe\r\n0\r\nA: b\r\n\r\n"};

    for (int i = 0; i < COUNT(requests); i++)
        for (size_t size = 1; size < strlen(requests[i]); size++)
            CHECK(strstr(get_response_to_bytes(requests[i], size), "HTTP/1.1 400 "));
}

TEST(a_body_may_reach_body_size_but_not_exceed_it)
{
    CHECK_REJECTED(POST_WHOLE "Content-Length: 1048577\r\n\r\n", 413);
    st_site_destroy(site);
    site = create_test_site(&(struct st_http_limits){.body_size = 5});
    CHECK_RESPONSE(POST_WHOLE "Content-Length: 5\r\n\r\nhello", HELLO);
    CHECK_RESPONSE(POST_WHOLE CHUNKED "2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n", HELLO);
    CHECK_REJECTED(POST_WHOLE "Content-Length: 6\r\n\r\nhello!", 413);
    CHECK_REJECTED(POST_WHOLE CHUNKED "2\r\nhe\r\n4\r\nllo!\r\n0\r\n\r\n", 413);
    CHECK_REJECTED(POST_WHOLE CHUNKED "2\r\nhe\r\n7ffffffffffffffe\r\n", 413);
    CHECK_REJECTED(
        format_text(POST_WHOLE CHUNKED "1;%03000d\r\nx\r\n1;%03000d\r\nx\r\n0\r\n\r\n", 0, 0), 413);
}

static int read_with_raised_limit(st_http_t http, void *)
{
    const char *body, *second_body;

    CHECK_EQ(st_http_set_limits(http, &(struct st_http_limits){.body_size = ST_UNLIMITED}), 0);
    CHECK_EQ(st_http_read(http, (char[1]){}, 1, ST_UTIME_NO_TIMEOUT), 1);
    CHECK_EQ(st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT), 49999);
    CHECK_EQ(st_http_read_all(http, &second_body, ST_UTIME_NO_TIMEOUT), 49999);
    CHECK(second_body == body && strspn(body, "0") == 49998 && strcmp(body + 49998, "7") == 0);
    CHECK_EQ(st_http_read(http, (char[1]){}, 1, ST_UTIME_NO_TIMEOUT), 0);
    return reply_with_text(http, "hello");
}

TEST(set_limits_applies_to_one_request)
{
    site = create_test_site(&(struct st_http_limits){.body_size = 1});
    add_route("POST", "/big", read_with_raised_limit, nullptr);

    const char *const response = get_response(format_text(
        POST("/big") "Content-Length: 50000\r\n\r\n%050000d" POST_WHOLE "Content-Length: 2\r\n\r\n",
        7));

    CHECK(strstr(response, HELLO "HTTP/1.1 413 ") == response);
}

static int check_read_error(st_http_t http, void *error)
{
    const char *body;

    CHECK_FAILS(st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT), *(int *)error);
    CHECK_FAILS(st_http_read(http, (char[1]){}, 1, ST_UTIME_NO_TIMEOUT), *(int *)error);
    return st_http_reply(http, 422, nullptr, nullptr, 0);
}

TEST(a_fatal_read_error_closes_the_connection_for_any_status)
{
    int error = EBADMSG;

    add_route("POST", "/", check_read_error, &error);
    CHECK_REJECTED(POST("/") CHUNKED "x\r\n0\r\n\r\n", 422);
    error = EMSGSIZE;
    CHECK_REJECTED(POST("/") "Content-Length: 9999999\r\n\r\n", 422);
    error = ENODATA;
    CHECK_REJECTED(POST("/") "Content-Length: 999\r\n\r\n", 422);
}

TEST(an_unread_body_never_becomes_a_request)
{
    CHECK_RESPONSE(POST("/ignore") "Content-Length: 27\r\n\r\n" GET("/"), IGNORED);
    CHECK_RESPONSE(POST("/ignore") CHUNKED "1b\r\n" GET("/") "\r\n0\r\n\r\n" GET("/"),
                   IGNORED HELLO);
    CHECK_RESPONSE(POST("/ignore") CHUNKED GET("/"), IGNORED);
    CHECK(!strstr(get_response(POST("/missing") "Content-Length: 27\r\n\r\n" GET("/")), "hello"));
}

TEST(only_a_short_unread_body_is_skipped)
{
    CHECK_RESPONSE(format_text(POST("/ignore") "Content-Length: 65536\r\n\r\n%065536d" GET("/"), 0),
                   IGNORED HELLO);
    CHECK_RESPONSE(format_text(POST("/ignore") "Content-Length: 65537\r\n\r\n%065537d" GET("/"), 0),
                   IGNORED_AND_CLOSED);
    CHECK_RESPONSE(
        format_text(POST("/ignore") CHUNKED "1\r\nx\r\n10000\r\n%065536d\r\n0\r\n\r\n" GET("/"), 0),
        IGNORED);
}

TEST(an_unread_body_over_the_limit_gets_connection_close)
{
    site = create_test_site(&(struct st_http_limits){.body_size = 5});
    CHECK_RESPONSE(POST("/ignore") "Content-Length: 6\r\n\r\nhello!" GET("/"), IGNORED_AND_CLOSED);
}

TEST(continue_is_sent_only_when_the_body_is_read)
{
    CHECK_RESPONSE(POST_WHOLE EXPECT "Content-Length: 5\r\n\r\nhello" GET("/"),
                   CONTINUE HELLO HELLO);
    CHECK_RESPONSE(POST_WHOLE EXPECT CHUNKED "5\r\nhello\r\n0\r\n\r\n", CONTINUE HELLO);
    CHECK_RESPONSE(POST("/ignore") EXPECT "Content-Length: 27\r\n\r\n" GET("/"),
                   IGNORED_AND_CLOSED);
    CHECK_RESPONSE("GET /" VERSION_AND_HOST EXPECT "\r\n" GET("/"), HELLO HELLO);
    CHECK_REJECTED(POST_WHOLE EXPECT "Content-Length: 9999999\r\n\r\n", 413);
    CHECK_REJECTED(POST_WHOLE "Expect: miracles\r\n\r\n", 417);
    CHECK(!strstr(get_response("POST /whole HTTP/1.0\r\n" EXPECT "Content-Length: 1\r\n\r\nx"),
                  " 100 "));
}

TEST(a_client_that_waits_for_continue_gets_it)
{
    st_stream_t client = send_text(connect_client(), POST_WHOLE EXPECT "Content-Length: 5\r\n\r\n");

    CHECK_TEXT(read_until(client, "\r\n\r\n"), CONTINUE);
    CHECK(strstr(read_until(send_text(client, "hello"), "hello"), OK));
    abort_client(client);
    stop_server();
}

static int respond_and_then_read(st_http_t http, void *status)
{
    const char *body;

    CHECK_FAILS(st_http_begin(http, 600, nullptr, 5), EINVAL);
    CHECK_EQ(st_http_begin(http, (int)(intptr_t)status, nullptr, 5), 0);
    CHECK_EQ(st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT), 5);
    return (int)st_http_write(http, body, 5, ST_UTIME_NO_TIMEOUT);
}

TEST(continue_precedes_a_streamed_2xx_response)
{
    add_route("POST", "/", respond_and_then_read, AS_POINTER(200));
    CHECK_RESPONSE(POST("/") EXPECT "Content-Length: 5\r\n\r\nhello" GET("/"),
                   CONTINUE HELLO HELLO);
    CHECK_RESPONSE(POST("/") EXPECT CHUNKED "5\r\nhello\r\n0\r\n\r\n", CONTINUE HELLO);
}

TEST(continue_is_not_sent_before_or_inside_a_streamed_error_response)
{
    add_route("POST", "/", respond_and_then_read, AS_POINTER(403));
    CHECK_RESPONSE(POST("/") EXPECT "Content-Length: 5\r\n\r\nhello",
                   "HTTP/1.1 403 Forbidden\r\nContent-Length: 5\r\n" CLOSE "\r\nhello");
}
