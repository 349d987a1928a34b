/* st_http.h with each allocation and system call failing in turn. */
#include "fault.h"

#include <st_http.h>
#include <stdio.h>

#define VERSION_AND_HOST " HTTP/1.1\r\nHost: h\r\n"

static int echo_request(st_http_t http, void *)
{
    const char *body;
    const ssize_t size = st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT);

    if (size < 0 || st_http_add_header(http, "Name", st_http_param(http, "name")) < 0 ||
        st_http_add_header(http, "Query", st_http_query(http, "q")) < 0 ||
        st_http_begin(http, 200, nullptr, ST_UNLIMITED) < 0 ||
        st_http_write(http, body, (size_t)size, ST_UTIME_NO_TIMEOUT) < 0)
        return -1;
    return st_http_add_trailer(http, "Both", st_http_trailer(http, "T"));
}

/* Returns true if both responses arrived. A complete response must be correct. */
static bool exchange_requests(const char *address)
{
    static const char requests[] =
        "GET /echo/a" VERSION_AND_HOST "\r\n"
        "POST /echo/n?q=v" VERSION_AND_HOST "A: 1\r\nA: 2\r\nConnection: close\r\n"
        "Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nT: 1\r\nT: 2\r\n\r\n";
    static const char expected_tail[] =
        "Name: n\r\nQuery: v\r\n\r\n2\r\nhi\r\n0\r\nBoth: 1, 2\r\n\r\n";
    st_stream_t stream = st_dial(address, TEST_TIMEOUT_US);
    char response[1024] = "";
    const char *data;

    if (!stream)
        return false;

    const ssize_t size = st_stream_write(stream, requests, strlen(requests), TEST_TIMEOUT_US) < 0
                             ? -1
                             : st_stream_peek(stream, &data, sizeof response, TEST_TIMEOUT_US);

    CHECK_OP(size, <, sizeof response);
    if (size > 0)
        memcpy(response, data, (size_t)size);
    st_stream_close(stream, TEST_TIMEOUT_US);
    CHECK(!strstr(response, " 400 ") && !strstr(response, " 404 "));
    CHECK(!strstr(response, "\r\n0\r\n") || strstr(response, expected_tail));
    return strstr(response, "\r\nAllow: POST\r\n") && strstr(response, expected_tail);
}

/* Large enough that its buffer starts on the heap and moves to a mapping. */
static char large_body[20000];

static int check_large_body(st_http_t http, void *)
{
    const char *body;

    CHECK_EQ(st_http_set_limits(http, &(struct st_http_limits){.body_size = 16 * MIB}), 0);
    if (st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT) < 0)
        return -1;
    CHECK(memcmp(body, large_body, sizeof large_body) == 0);
    CHECK(strcmp(st_http_param(http, "name"), "a/b") == 0);
    return st_http_reply(http, 204, nullptr, nullptr, 0);
}

/* Returns true if the response is 204. */
static bool upload_large_body(const char *address)
{
    st_stream_t stream = st_dial(address, TEST_TIMEOUT_US);
    char line[256];

    if (!stream)
        return false;
    memset(large_body, 'x', sizeof large_body);
    sprintf(line, "PUT /large/a%%2Fb" VERSION_AND_HOST "Transfer-Encoding: chunked\r\n\r\n%zx\r\n",
            sizeof large_body);

    const struct iovec request[] = {
        {line, strlen(line)}, {large_body, sizeof large_body}, {"\r\n0\r\n\r\n", 7}};
    const bool has_response =
        st_stream_writev(stream, request, COUNT(request), TEST_TIMEOUT_US) > 0 &&
        st_stream_read_until(stream, line, sizeof line, "\n", TEST_TIMEOUT_US) > 0;

    st_stream_close(stream, TEST_TIMEOUT_US);
    return has_response && strstr(line, " 204 ");
}

static void use_site(void)
{
    char address[ST_ADDRESS_TEXT_SIZE];
    st_netfd_t listener;
    st_server_t server;
    st_site_t site;

    ATTEMPT(st_init() == 0);
    ATTEMPT(site = st_site_new(nullptr));
    ATTEMPT(st_site_route(site, "GET", "/other/{rest...}", echo_request, nullptr) == 0);
    ATTEMPT(st_site_route(site, "POST", "/echo/{name}", echo_request, nullptr) == 0);
    ATTEMPT(st_site_route(site, "PUT", "/large/{name...}", check_large_body, nullptr) == 0);
    ATTEMPT(listener = st_listen("127.0.0.1:0", 0, TEST_TIMEOUT_US));
    CHECK(st_local_address(listener, address));
    ATTEMPT(server = st_server_start(
                listener, &(struct st_server_options){.handler = st_http_serve, .arg = site}));

    /* One injected fault fails at most one attempt. */
    CHECK(exchange_requests(address) || exchange_requests(address));
    CHECK(upload_large_body(address) || upload_large_body(address));
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), 0);
    CHECK_EQ(st_site_destroy(site), 0);
    st_destroy();
}

BARE_TEST(sites_and_exchanges_survive_any_failure)
{
    fault_sweep(use_site);
}
