/* Helpers for the HTTP suites: in-memory request and response checks, and a loopback server. */
#ifndef CLIENT_H
#define CLIENT_H

#include "fixture.h"

#include <stdarg.h>
#include <stdio.h>

/* The end of a request line, and the mandatory Host header. */
#define VERSION_AND_HOST " HTTP/1.1\r\nHost: h\r\n"
#define GET(target) "GET " target VERSION_AND_HOST "\r\n"
#define POST(target) "POST " target VERSION_AND_HOST
#define CHUNKED "Transfer-Encoding: chunked\r\n\r\n"

#define OK "HTTP/1.1 200 OK\r\n"
#define CLOSE "Connection: close\r\n"
#define HELLO OK "Content-Length: 5\r\n\r\nhello"

/* The site under test. get_site() creates the default one if a test has not set it. */
static st_site_t site;

static inline st_site_t get_site(void)
{
    return site ? site : (site = create_test_site(nullptr));
}

static inline void add_route(const char *method, const char *pattern,
                             int (*handler)(st_http_t http, void *arg), void *arg)
{
    CHECK_EQ(st_site_route(get_site(), method, pattern, handler, arg), 0);
}

/* Returns the formatted string, which is valid for the next 7 calls. */
[[gnu::format(printf, 1, 2)]] static inline const char *format_text(const char *format, ...)
{
    static char *texts[8];
    static unsigned next;
    char **const slot = &texts[next++ % COUNT(texts)];
    va_list arguments;

    free(*slot);
    va_start(arguments, format);
    CHECK(vasprintf(slot, format, arguments) >= 0);
    va_end(arguments);
    return *slot;
}

/* ---- In-memory connections ---- */

/* Returns the output for `input`, and checks that it does not depend on how `input` is split. */
static inline const char *get_response_to_bytes(const char *input, size_t size)
{
    static char *unsplit_response;

    free(unsplit_response);
    unsplit_response = serve_input(get_site(), input, size, 0);
    for (uint64_t seed = 1; seed <= 3; seed++) {
        char *const split_response = serve_input(site, input, size, seed);

        if (strcmp(split_response, unsplit_response) != 0)
            FAIL("'%.500s' got '%.500s', but when split '%.500s'", input, unsplit_response,
                 split_response);
        free(split_response);
    }
    return unsplit_response;
}

static inline const char *get_response(const char *input)
{
    return get_response_to_bytes(input, strlen(input));
}

#define CHECK_TEXT(actual, expected) check_text(__FILE__, __LINE__, actual, expected)

static inline void check_text(const char *file, int line, const char *actual, const char *expected)
{
    if (!actual || strcmp(actual, expected) != 0)
        test_fail(file, line, "got '%.900s', expected '%.900s'", actual ? actual : "NULL",
                  expected);
}

#define CHECK_RESPONSE(input, expected) CHECK_TEXT(get_response(input), expected)

/* Checks for a single response, with that body. */
#define CHECK_BODY(input, body)                                                                    \
    CHECK_RESPONSE(input, format_text(OK "Content-Length: %zu\r\n\r\n%s", strlen(body), body))

/* Checks that `input` gets `status`, and that a request pipelined after it gets no response. */
#define CHECK_REJECTED(input, status) check_rejected(__FILE__, __LINE__, input, status)

static inline void check_rejected(const char *file, int line, const char *input, int status)
{
    const char *const response = get_response(format_text("%s%s", input, GET("/")));

    if (strstr(response, format_text("HTTP/1.1 %d ", status)) != response ||
        !strstr(response, CLOSE) || strstr(response + 1, "HTTP/1.1 "))
        test_fail(file, line, "'%.500s' got '%.500s', expected a final %d", input, response,
                  status);
}

/* ---- A server on loopback ---- */

static st_server_t server;
static char server_address[ST_ADDRESS_TEXT_SIZE];

/* Connects to a server for the site, which the first call starts. */
static inline st_stream_t connect_client(void)
{
    if (!server) {
        st_netfd_t listener = st_listen("127.0.0.1:0", 0, TEST_TIMEOUT_US);

        CHECK(st_local_address(listener, server_address));
        server = st_server_start(
            listener, &(struct st_server_options){.handler = st_http_serve, .arg = get_site()});
    }

    st_stream_t client = st_dial(server_address, TEST_TIMEOUT_US);

    CHECK(server && client);
    return client;
}

static inline st_stream_t send_text(st_stream_t client, const char *bytes)
{
    CHECK_EQ(st_stream_write(client, bytes, strlen(bytes), TEST_TIMEOUT_US), strlen(bytes));
    CHECK_EQ(st_stream_flush(client, TEST_TIMEOUT_US), 0);
    return client;
}

/* Reads up to and including `end`. The result is valid until the next call. */
static inline const char *read_until(st_stream_t client, const char *end)
{
    static char bytes[4096];

    if (st_stream_read_until(client, bytes, sizeof bytes, end, TEST_TIMEOUT_US) <= 0)
        FAIL("'%s' was not received", end);
    return bytes;
}

/* Checks that the server has closed the connection, and closes it too. */
static inline void check_closed(st_stream_t client)
{
    CHECK_EQ(st_stream_read(client, (char[1]){}, 1, TEST_TIMEOUT_US), 0);
    CHECK_EQ(st_stream_close(client, TEST_TIMEOUT_US), 0);
}

/* Closes without waiting for the server to. */
static inline void abort_client(st_stream_t client)
{
    st_stream_abort(client);
    st_stream_close(client, 0);
}

/* Stops the server, and checks that no handler had to be cancelled. */
static inline void stop_server(void)
{
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), 0);
    server = nullptr;
}

#endif
