/* An idle HTTPS connection gives up its thread, and keeps its TLS session. */
#include "fixture.h"

#include <st_http.h>

static st_site_t site;

static void serve_https(st_stream_t stream, void *context)
{
    if (st_tls_accept(stream, context, TEST_TIMEOUT_US) == 0) [[clang::musttail]]
        return st_http_serve(stream, site);
}

static int reply_with_server_name(st_http_t http, void *)
{
    const char *const name = st_tls_server_name(st_http_stream(http));

    return st_http_reply(http, 200, nullptr, name, strlen(name));
}

static size_t count_threads(void)
{
    st_stats_t stats;

    OK(st_get_stats(&stats));
    return stats.runnable + stats.waiting;
}

static void check_request(st_stream_t client)
{
    char response[256];

    write_and_flush(client, "GET / HTTP/1.1\r\nHost: h\r\n\r\n");
    CHECK(st_stream_read_until(client, response, sizeof response, "localhost", TEST_TIMEOUT_US) >
          0);
}

TEST(a_detached_connection_gets_responses_and_close_notify)
{
    char address[ST_ADDRESS_TEXT_SIZE];
    st_tls_t client_context = create_client_context(nullptr, DEFAULT_OPTIONS);
    const struct st_server_options options = {
        .handler = serve_https, .arg = create_server_context("server", DEFAULT_OPTIONS)};
    st_server_t server = st_server_start(listen_on_loopback(0, address), &options);
    st_stream_t clients[2];

    site = st_site_new(nullptr);
    OK(st_site_route(site, "GET", "/", reply_with_server_name, nullptr));
    for (int i = 0; i < COUNT(clients); i++) {
        clients[i] = dial_or_fail(address);
        OK(st_tls_connect(clients[i], client_context, "localhost", TEST_TIMEOUT_US));
        check_request(clients[i]);
    }

    const size_t expected_count = count_threads() - COUNT(clients);

    for (int i = 0; i < 1000 && count_threads() > expected_count; i++)
        st_usleep(20 * MILLISECOND);
    CHECK_EQ(count_threads(), expected_count);
    check_request(clients[0]);
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), 0);
    for (int i = 0; i < COUNT(clients); i++) {
        expect_eof(clients[i]);
        abort_and_close(clients[i]);
    }
    st_tls_destroy(options.arg);
    st_tls_destroy(client_context);
    st_site_destroy(site);
}
