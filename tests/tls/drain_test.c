/* A drain answers TLS clients at every stage before their first request. */
#include "fixture.h"

static void echo_over_tls(st_stream_t stream, void *context)
{
    char byte;

    if (st_await_request(stream, TEST_TIMEOUT_US) <= 0 ||
        st_tls_accept(stream, context, TEST_TIMEOUT_US) < 0)
        return;
    while (st_await_request(stream, TEST_TIMEOUT_US) > 0 &&
           st_stream_read(stream, &byte, 1, TEST_TIMEOUT_US) == 1)
        st_stream_write(stream, &byte, 1, TEST_TIMEOUT_US);
}

static void *stop_server(void *server)
{
    return encode_result(st_server_stop(server, TEST_TIMEOUT_US));
}

TEST(the_first_request_is_answered_if_the_handshake_is_before_or_during_the_drain)
{
    char address[ST_ADDRESS_TEXT_SIZE];
    st_tls_t server_context = create_server_context("server", DEFAULT_OPTIONS);
    st_tls_t client_context = create_client_context(nullptr, DEFAULT_OPTIONS);
    st_server_t server =
        st_server_start(listen_on_loopback(0, address),
                        &(struct st_server_options){echo_over_tls, .arg = server_context});
    st_stream_t clients[] = {dial_or_fail(address), dial_or_fail(address)};

    OK(st_tls_connect(clients[0], client_context, "localhost", TEST_TIMEOUT_US));
    st_usleep(10 * MILLISECOND);

    st_thread_t drain_thread = spawn_and_run(stop_server, server);

    st_usleep(10 * MILLISECOND);
    OK(st_tls_connect(clients[1], client_context, "localhost", TEST_TIMEOUT_US));
    st_usleep(10 * MILLISECOND);
    for (int i = 0; i < COUNT(clients); i++) {
        write_and_flush(clients[i], "x");
        expect_text(clients[i], "x");
        expect_eof(clients[i]);
        OK(st_stream_close(clients[i], TEST_TIMEOUT_US));
    }
    OK(join(drain_thread));
    OK(st_tls_destroy(client_context));
    OK(st_tls_destroy(server_context));
}
