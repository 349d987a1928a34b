/*
 * An optimized libuv echo server with timeouts: one buffer, uv_try_write(), and a timer that is
 * restarted only when it fires. It closes a connection if the reply does not fit the send buffer.
 */
#include "../bench.h"

#include <signal.h>
#include <stdlib.h>
#include <uv.h>

constexpr uint64_t TIMEOUT_MS = 60'000;

struct client {
    uv_tcp_t socket;
    uv_timer_t timer;
    uint64_t last_active;
};

static void free_client(uv_handle_t *timer)
{
    free(timer->data);
}

static void close_timer(uv_handle_t *socket)
{
    uv_close((uv_handle_t *)&((struct client *)socket)->timer, free_client);
}

static void close_client(struct client *client)
{
    uv_timer_stop(&client->timer);
    uv_close((uv_handle_t *)&client->socket, close_timer);
}

static void check_idle(uv_timer_t *timer)
{
    struct client *client = timer->data;
    const uint64_t idle = uv_now(timer->loop) - client->last_active;

    if (idle >= TIMEOUT_MS)
        close_client(client);
    else
        uv_timer_start(timer, check_idle, TIMEOUT_MS - idle, 0);
}

static void get_read_buffer(uv_handle_t *, size_t, uv_buf_t *buffer)
{
    static char bytes[2048];

    *buffer = uv_buf_init(bytes, sizeof bytes);
}

static void echo_input(uv_stream_t *socket, ssize_t size, const uv_buf_t *buffer)
{
    struct client *client = (struct client *)socket;
    const uv_buf_t reply = {.base = buffer->base, .len = size};

    client->last_active = uv_now(socket->loop);
    if (size < 0 || (size > 0 && uv_try_write(socket, &reply, 1) != size))
        close_client(client);
}

static void accept_client(uv_stream_t *listener, int status)
{
    struct client *client = malloc(sizeof *client);

    REQUIRE(status == 0 && client);
    uv_tcp_init(listener->loop, &client->socket);
    uv_timer_init(listener->loop, &client->timer);
    client->timer.data = client;
    client->last_active = uv_now(listener->loop);
    REQUIRE(uv_accept(listener, (uv_stream_t *)&client->socket) == 0);
    uv_read_start((uv_stream_t *)&client->socket, get_read_buffer, echo_input);
    uv_timer_start(&client->timer, check_idle, TIMEOUT_MS, 0);
}

int main(void)
{
    uv_tcp_t listener;

    signal(SIGPIPE, SIG_IGN);
    REQUIRE(uv_tcp_init(uv_default_loop(), &listener) == 0);
    REQUIRE(uv_tcp_open(&listener, bench_listen()) == 0);
    REQUIRE(uv_listen((uv_stream_t *)&listener, SOMAXCONN, accept_client) == 0);
    return uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}
