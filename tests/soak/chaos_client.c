/* The client for chaos_server.c. A body must be echoed completely, or be visibly truncated. */
#include "soak.h"

#include <stdio.h>

struct exchange {
    struct connection connection;
    uint64_t key;
    size_t size;
    bool chunked;
    bool is_last; /* also set by the response's "Connection: close" */
};

static bool send_chunks(struct exchange *exchange)
{
    struct connection *const connection = &exchange->connection;

    for (size_t offset = 0, block = 1; block > 0; offset += block) {
        block = get_min_size(exchange->size - offset, 1 + get_random_size(&connection->seed, 16));
        if (!send_chunk(connection, get_pattern(exchange->key, offset), block))
            return false;
    }
    return true;
}

static void *send_body(void *arg)
{
    struct exchange *const exchange = arg;
    struct connection *const connection = &exchange->connection;
    const bool sent = exchange->chunked ? send_chunks(exchange)
                                        : send_pattern(connection, exchange->key, exchange->size);

    if (sent && exchange->is_last && is_one_in(&connection->seed, 2))
        half_close_connection(connection);
    return nullptr;
}

static void check_echoed_body(struct exchange *exchange)
{
    char block[MAX_BLOCK_SIZE];
    struct response response;
    size_t offset = 0;
    ssize_t read_size;

    if (!read_head(&response, &exchange->connection, 200, "application/octet-stream"))
        return;
    exchange->is_last |= response.is_last;
    for (; (read_size = read_body(&response, block, sizeof block)) > 0; offset += (size_t)read_size)
        check_bytes(block, get_pattern(exchange->key, offset), (size_t)read_size, offset);
    REQUIRE(read_size < 0 || offset == exchange->size,
            "the body ended normally after %zu bytes of %zu", offset, exchange->size);
}

static void run_exchange(struct exchange *exchange, uint64_t *seed)
{
    static const char *const nonfatal_faults[] = {"none", "none", "fork", "child"};
    static const char *const fatal_faults[] = {"cancel", "timeout", "interrupt", "exit"};
    const bool is_fatal = is_one_in(seed, 4);
    const char *const fault =
        (is_fatal ? fatal_faults : nonfatal_faults)[get_random_below(seed, 4)];
    char head[256];

    exchange->key = get_random_below(seed, UINT64_MAX);
    exchange->size = get_random_size(seed, 22);
    exchange->chunked = is_one_in(seed, 2);
    exchange->is_last = is_fatal || is_one_in(seed, 4);
    exchange->connection.may_fail = is_fatal;

    int size = sprintf(head, "POST /%s/%ju HTTP/1.1\r\nHost: soak\r\n%s", fault,
                       (uintmax_t)exchange->key, exchange->is_last ? "Connection: close\r\n" : "");

    size += exchange->chunked ? sprintf(head + size, "Transfer-Encoding: chunked\r\n\r\n")
                              : sprintf(head + size, "Content-Length: %zu\r\n\r\n", exchange->size);
    if (send_bytes(&exchange->connection, head, (size_t)size)) {
        st_thread_t sender = spawn(send_body, exchange);

        check_echoed_body(exchange);
        join(sender);
    }
}

bool run_chaos_session(uint64_t seed)
{
    struct exchange exchange = {};

    open_connection(&exchange.connection, seed, soak.exhaustion_epoch);
    while (!exchange.is_last && !exchange.connection.has_failed)
        run_exchange(&exchange, &seed);
    if (!exchange.connection.has_failed)
        expect_connection_eof(&exchange.connection);
    return close_connection(&exchange.connection);
}
