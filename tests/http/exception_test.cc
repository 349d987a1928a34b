/* A C++ exception that a route throws, and that the caller of st_http_serve() catches. */
#include "../support.h"

#include <st_http.h>
#include <string>

namespace
{

struct RouteError {
};

int read_body_and_throw(st_http_t http, void *)
{
    const char *body;

    CHECK_OP(st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT), >=, 0);
    CHECK_EQ(st_http_add_header(http, "Unsent", "1"), 0);
    if (st_http_query(http, "begin")) {
        CHECK_EQ(st_http_begin(http, 200, nullptr, ST_UNLIMITED), 0);
        CHECK_EQ(st_http_write(http, "part", 4, ST_UTIME_NO_TIMEOUT), 4);
    }
    throw RouteError{};
}

void serve_and_catch(st_stream_t stream, void *site)
{
    try {
        st_http_serve(stream, site);
    } catch (const RouteError &) {
        append_trace('c');
    }
}

/* Sends `request` twice, each on a new connection. Both must end with `expected_error` or 0. */
std::string get_response(const std::string &request, int expected_error)
{
    char address[ST_ADDRESS_TEXT_SIZE], block[512];
    st_site_t site = st_site_new(nullptr);
    st_netfd_t listener = st_listen("127.0.0.1:0", 0, TEST_TIMEOUT_US);
    st_server_options options{};
    std::string response;

    options.handler = serve_and_catch;
    options.arg = site;
    CHECK(st_local_address(listener, address));
    CHECK_EQ(st_site_route(site, nullptr, "/", read_body_and_throw, nullptr), 0);

    /* The second request would wait if the first did not return its body's memory. */
    CHECK_EQ(st_site_set_body_memory_limit(site, 1), 0);

    st_server_t server = st_server_start(listener, &options);

    for (int i = 0; i < 2; i++) {
        st_stream_t client = st_dial(address, TEST_TIMEOUT_US);
        ssize_t size;

        response.clear();
        CHECK_EQ(st_stream_write(client, request.data(), request.size(), TEST_TIMEOUT_US),
                 request.size());
        while ((size = st_stream_read(client, block, sizeof block, TEST_TIMEOUT_US)) > 0)
            response.append(block, size);
        CHECK_EQ(size < 0 ? errno : 0, expected_error);
        st_stream_close(client, TEST_TIMEOUT_US);
    }
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), 0);
    CHECK_EQ(st_site_destroy(site), 0);
    CHECK_TRACE("cc");
    return response;
}

} // namespace

TEST(an_exception_before_the_response_gives_500_and_frees_the_body)
{
    const std::string response = get_response(
        "PUT / HTTP/1.1\r\nHost: h\r\nContent-Length: 99999\r\n\r\n" + std::string(99999, 'a'), 0);

    CHECK(response.starts_with("HTTP/1.1 500 ") && response.contains("Connection: close"));
    CHECK(!response.contains("Unsent"));
}

TEST(an_exception_leaves_a_chunked_response_without_its_last_chunk)
{
    CHECK(get_response("GET /?begin HTTP/1.1\r\nHost: h\r\n\r\n", 0).ends_with("part\r\n"));
}

TEST(an_exception_resets_a_response_that_only_closing_delimits)
{
    get_response("GET /?begin HTTP/1.0\r\n\r\n", ECONNRESET);
}
