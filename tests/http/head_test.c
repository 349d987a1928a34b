/* The request head: the request line, headers, the target and their limits. */
#include "client.h"

#define CHECK_PATH(target, path) CHECK_BODY(GET(target), "GET " path "\nHost=h")
#define CHECK_QUERY(query, fields) CHECK_BODY(GET("/show/?" query), "GET /show/" fields "\nHost=h")
#define GET_WITH_HEADERS(lines) "GET /show/" VERSION_AND_HOST lines "\r\n"
#define CHECK_FIELDS(lines, fields)                                                                \
    CHECK_BODY(GET_WITH_HEADERS(lines), "GET /show/\nHost=h\n" fields)

TEST(pipelined_requests_are_answered_in_order)
{
    CHECK_RESPONSE(GET("/") GET("/ignore") GET("/"),
                   HELLO OK "Content-Length: 7\r\n\r\nignored" HELLO);
    CHECK_RESPONSE("", "");
}

TEST(a_few_empty_lines_may_come_before_a_request)
{
    CHECK_RESPONSE("\r\n" GET("/") "\r\n\r\n" GET("/") "\r\n", HELLO HELLO);
    CHECK_REJECTED("\r\n\r\n\r\n\r\n\r\n", 400);
    CHECK_REJECTED("\n", 400);
    CHECK_REJECTED("\r", 400);
}

TEST(a_request_line_has_three_parts_and_two_spaces)
{
    static const char *const lines[] = {
        "GET",
        "GET /",
        "GET / ",
        "GET  / HTTP/1.1",
        " GET / HTTP/1.1",
        "GET /  HTTP/1.1",
        "GET / HTTP/1.1 ",
        "GET\t/ HTTP/1.1",
        "GET /\tHTTP/1.1",
        "GET  HTTP/1.1",
        "GET /a b HTTP/1.1",
        "GET /\x7f HTTP/1.1",
        "GET /\r HTTP/1.1",
        "G(T / HTTP/1.1",
        "GET / http/1.1",
        "GET / HTTP/1",
        "GET / HTTP/1.10",
        "GET / HTTP/1,1",
        "GET / HTTP/a.1",
        "GET / HTTP/1.a",
        "GET / HTTP/1.1\r",
    };

    for (int i = 0; i < COUNT(lines); i++)
        CHECK_REJECTED(format_text("%s\r\nHost: h\r\n\r\n", lines[i]), 400);
}

TEST(only_http_version_1_is_supported)
{
    CHECK_RESPONSE("GET / HTTP/1.9\r\nHost: h\r\n\r\n", HELLO);
    CHECK_REJECTED("GET / HTTP/0.9\r\n\r\n", 505);
    CHECK_REJECTED("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505);
}

TEST(a_tls_client_hello_is_rejected_without_waiting_for_a_line)
{
    st_stream_t client = send_text(connect_client(), "\x16\x03\x01");

    CHECK(strstr(read_until(client, "Request\n"), " 400 "));
    check_closed(client);
    stop_server();
}

TEST(a_truncated_head_is_rejected)
{
    CHECK(strstr(get_response("GET /" VERSION_AND_HOST), " 400 "));
}

TEST(lines_end_in_cr_lf_and_nothing_else)
{
    CHECK_REJECTED("GET / HTTP/1.1\nHost: h\n\n", 400);
    CHECK_REJECTED(GET_WITH_HEADERS("A: b\nC: d\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS("A: b\rC: d\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS("A: b\r\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS("\rA: b\r\n"), 400);
    CHECK_REJECTED("GET /" VERSION_AND_HOST "\n", 400);
}

TEST(a_field_is_a_token_and_a_colon)
{
    CHECK_REJECTED(GET_WITH_HEADERS("A : b\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS("A\t: b\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS(": b\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS("A\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS("A: b\r\n folded\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS("A: b\r\n\tC: d\r\n"), 400);
    CHECK_REJECTED("GET / HTTP/1.1\r\n Host: h\r\n\r\n", 400);
}

/* Values are scanned 8 bytes at a time, so each byte is tested at each offset in a word. */
TEST(every_byte_is_classified_correctly_in_a_name_and_in_a_value)
{
    for (int byte = 0; byte < 256; byte++) {
        const bool is_valid_in_value = byte == '\t' || (byte >= ' ' && byte != 0x7f);
        const bool is_valid_in_name =
            byte > ' ' && byte < 0x7f && !strchr("\"(),/;<=>?@[\\]{}", byte);

        for (int offset = 1; offset < 14; offset += offset == 1 ? 4 : 1) {
            char request[] = "GET /" VERSION_AND_HOST "aaa:\xff~~~~ \x80~~~~~~~~~~~~\r\n\r\n";

            request[strlen("GET /" VERSION_AND_HOST) + offset] = (char)byte;

            char *const response = serve_input(get_site(), request, sizeof request - 1, 0);

            if ((strcmp(response, HELLO) == 0) !=
                (offset == 1 ? is_valid_in_name : is_valid_in_value))
                FAIL("byte %d at %d got %s", byte, offset, response);
            free(response);
        }
    }
}

TEST(whitespace_around_a_value_is_trimmed)
{
    CHECK_FIELDS("A:b\r\nB: \t b \t c \t\r\nC:\r\nD:  \r\n", "A=b\nB=b \t c\nC=\nD=");
}

TEST(duplicate_fields_are_joined)
{
    CHECK_FIELDS("A: 1\r\nB: 2\r\na: 3\r\nb: 4\r\nC: 5\r\nA:6\r\n", "A=1, 3, 6\nB=2, 4\nC=5");
    CHECK_FIELDS("Cookie: a=1\r\nCOOKIE: b=2\r\n", "Cookie=a=1; b=2");
}

static int check_field_lookups(st_http_t http, void *)
{
    const struct st_http_field *fields;

    CHECK_TEXT(st_http_target(http), "/look/%61?k=1&K=2&k=3");
    CHECK_TEXT(st_http_header(http, "x-ONE"), "1");
    CHECK_TEXT(st_http_query(http, "k"), "1");
    CHECK_TEXT(st_http_query(http, "K"), "2");
    CHECK_TEXT(st_http_param(http, "name"), "a");
    CHECK_NULL(st_http_header(http, "X-On"), ENOENT);
    CHECK_NULL(st_http_header(http, "X-Ones"), ENOENT);
    CHECK_NULL(st_http_param(http, "Name"), ENOENT);
    CHECK_NULL(st_http_trailer(http, "X-One"), ENOENT);
    CHECK_NULL(st_http_header(http, nullptr), EINVAL);
    /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): the error under test */
    CHECK_FAILS(st_http_fields(http, ST_HTTP_PARAMS + 1, &fields), EINVAL);
    return reply_with_text(http, "hello");
}

TEST(only_header_lookups_ignore_case)
{
    add_route("GET", "/look/{name}", check_field_lookups, nullptr);
    CHECK_RESPONSE("GET /look/%61?k=1&K=2&k=3" VERSION_AND_HOST "X-One: 1\r\n\r\n", HELLO);
}

TEST(exactly_one_valid_host_is_required)
{
    static const char *const valid_hosts[] = {"",     "a.b:80", "a:", "[::1]", "[::ffff:1.2.3.4]:1",
                                              "a_b-c"};
    static const char *const invalid_hosts[] = {"a b",   "a,b", "a/b",  "u@a", "a:x",
                                                "a:1:2", "::1", "[::1", "[]",  "[::1]x",
                                                "[g]",   "a?",  "a\\b", "\xe9"};

    for (int i = 0; i < COUNT(valid_hosts); i++)
        CHECK_RESPONSE(format_text("GET / HTTP/1.1\r\nhOsT: %s\r\n\r\n", valid_hosts[i]), HELLO);
    for (int i = 0; i < COUNT(invalid_hosts); i++)
        CHECK_REJECTED(format_text("GET / HTTP/1.1\r\nHost: %s\r\n\r\n", invalid_hosts[i]), 400);
    CHECK_REJECTED("GET / HTTP/1.1\r\n\r\n", 400);
    CHECK_REJECTED(GET_WITH_HEADERS("host: h\r\n"), 400);
    CHECK_REJECTED(GET_WITH_HEADERS("Host:\r\n"), 400);
    CHECK_REJECTED("GET / HTTP/1.0\r\nHost: a\r\nHost: b\r\n\r\n", 400);
}

TEST(an_absolute_target_names_the_host)
{
    CHECK_BODY(GET("HTTP://a:1/show/b?c"), "GET /show/b\n?c=\nHost=a:1");
    CHECK_RESPONSE(GET("https://[::1]") GET("http://a?b"), HELLO HELLO);
    CHECK(strstr(get_response("GET http://a/show/ HTTP/1.0\r\nB: c\r\n\r\n"), "\nB=c\nHost=a"));
    CHECK_REJECTED("GET http://a/ HTTP/1.1\r\n\r\n", 400);
    CHECK_REJECTED(GET("http:///"), 400);
    CHECK_REJECTED(GET("http://:80/"), 400);
    CHECK_REJECTED(GET("http://user@a/"), 400);
    CHECK_REJECTED(GET("ftp://a/"), 400);
    CHECK_REJECTED(GET("show/"), 400);
}

TEST(asterisk_form_needs_options_and_connect_gets_501)
{
    CHECK_BODY("OPTIONS *" VERSION_AND_HOST "\r\n", "");
    CHECK_REJECTED(GET("*"), 400);
    CHECK_REJECTED("CONNECT h:1" VERSION_AND_HOST "\r\n", 501);
}

TEST(a_path_is_decoded_once_and_then_resolved)
{
    CHECK_PATH("/%73how/a%20b+c%3f%C3%a9", "/show/a b+c?\xc3\xa9");
    CHECK_PATH("/show/%252e%252e/%252f", "/show/%2e%2e/%2f");
    CHECK_PATH("//show///a//", "/show/a/");
    CHECK_PATH("/show/a/./b/../c/.", "/show/a/c/");
    CHECK_PATH("/show/a/b/..", "/show/a/");
    CHECK_PATH("/x/%2E%2e/show/a//.%2e/b", "/show/b");
    CHECK_PATH("/show/.../..a/a../.a", "/show/.../..a/a../.a");
    CHECK_RESPONSE(GET("/show/.."), HELLO);
}

TEST(a_path_traversal_or_invalid_escape_is_rejected)
{
    static const char *const paths[] = {"/..",   "/../show/", "/show/../../a", "/./%2e%2e",
                                        "/%2fb", "/..%2F",    "/a%00",         "/%",
                                        "/%4",   "/%4g",      "/a#b",          "/?a#b"};

    for (int i = 0; i < COUNT(paths); i++)
        CHECK_REJECTED(format_text(GET("%s"), paths[i]), 400);
}

TEST(a_query_is_decoded_as_a_form)
{
    CHECK_QUERY("", "");
    CHECK_QUERY("a=1&b&&c=&=d&a=2&", "\n?a=1\n?b=\n?c=\n?=d\n?a=2");
    CHECK_QUERY("a+%26=%3d+%2B=?/../%2f", "\n?a &== +=?/..//");
    CHECK_QUERY("a=100%&b=%4&%zz", "\n?a=100%\n?b=%4\n?%zz=");
    CHECK_REJECTED(GET("/?a=%00"), 400);
    CHECK_REJECTED(GET("/?%00"), 400);
}

TEST(the_limits_on_a_head_are_exact)
{
    const int line = 8 * KIB - (int)strlen("GET /? HTTP/1.1\r\n");
    const int value = 32 * KIB - (int)strlen("GET /" VERSION_AND_HOST "A:\r\n\r\n");
    char fields[1000] = "";

    CHECK_RESPONSE(format_text(GET("/?%0*d"), line, 0), HELLO);
    CHECK_REJECTED(format_text(GET("/?%0*d"), line + 1, 0), 414);
    CHECK_RESPONSE(format_text("GET /" VERSION_AND_HOST "A:%0*d\r\n\r\n", value, 0), HELLO);
    CHECK_REJECTED(format_text("GET /" VERSION_AND_HOST "A:%0*d\r\n\r\n", value + 1, 0), 431);
    for (int i = 1; i < 100; i++)
        sprintf(fields + strlen(fields), "%d:\r\n", i);
    CHECK_RESPONSE(format_text("GET /" VERSION_AND_HOST "%s\r\n", fields), HELLO);
    CHECK_REJECTED(format_text("GET /" VERSION_AND_HOST "%sA:\r\n\r\n", fields), 431);
}

TEST(a_site_sets_its_own_limits)
{
    site = create_test_site(&(struct st_http_limits){.line_size = 16, .head_size = 27});
    CHECK_RESPONSE(GET("/"), HELLO);
    CHECK_REJECTED(GET("/?"), 414);
    CHECK_REJECTED("GET /" VERSION_AND_HOST "A:\r\n\r\n", 431);
}

TEST(the_connection_header_controls_keep_alive)
{
    static const char closing_response[] = OK "Content-Length: 5\r\n" CLOSE "\r\nhello";

    CHECK_RESPONSE("GET /" VERSION_AND_HOST "connection: a ,\tCLOSE , b\r\n\r\n" GET("/"),
                   closing_response);
    CHECK_RESPONSE("GET /" VERSION_AND_HOST "Connection: a\r\nConnection: close\r\n\r\n" GET("/"),
                   closing_response);
    CHECK_RESPONSE("GET /" VERSION_AND_HOST "Connection: closed, unclose\r\n\r\n" GET("/"),
                   HELLO HELLO);
    CHECK_RESPONSE("GET / HTTP/1.0\r\n\r\n" GET("/"), closing_response);
    CHECK_RESPONSE("GET / HTTP/1.0\r\nConnection: keep-alive, close\r\n\r\n" GET("/"),
                   closing_response);
    CHECK_RESPONSE("GET / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n" GET("/"),
                   OK "Content-Length: 5\r\nConnection: keep-alive\r\n\r\nhello" HELLO);
}
