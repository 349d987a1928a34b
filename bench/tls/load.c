/*
 * A load generator for an echo server at $ADDRESS, in server_cpu's protocol. Verifies every reply.
 *
 *   load keep|reconnect CONNECTIONS SIZE REQUESTS [CA_FILE]      CA_FILE enables TLS
 */
#include "../bench.h"

#include <openssl/ssl.h>
#include <st_flow.h>
#include <st_tls.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr st_utime_t TIMEOUT_US = 20'000'000;

constexpr size_t OFFSET_COUNT =
    251; /* successive requests start at different offsets in `payload` */

static st_tls_t context;
static bool reconnect;
static size_t size;
static char *payload;
static long sent, target_count;

/* Fixes the cipher suite and groups to those of Go and browsers, so that servers do equal work. */
static int set_algorithms(SSL_CTX *settings, void *)
{
    REQUIRE(SSL_CTX_set_ciphersuites(settings, "TLS_AES_128_GCM_SHA256") &&
            SSL_CTX_set1_groups_list(settings, "X25519:P-256"));
    return 0;
}

static st_stream_t open_stream(void)
{
    st_stream_t stream = st_dial(getenv("ADDRESS"), TIMEOUT_US);

    REQUIRE(stream && (!context || st_tls_connect(stream, context, "localhost", TIMEOUT_US) == 0));
    return stream;
}

static void run_round_trip(st_stream_t stream)
{
    const char *const request = payload + sent++ % OFFSET_COUNT, *reply;

    REQUIRE(st_stream_write(stream, request, size, TIMEOUT_US) >= 0);
    REQUIRE(st_stream_peek(stream, &reply, size, TIMEOUT_US) == (ssize_t)size);
    REQUIRE(memcmp(reply, request, size) == 0 && st_stream_consume(stream, size) == 0);
}

static int run_client(void *arg)
{
    st_stream_t *const stream = arg;

    do {
        if (!*stream)
            *stream = open_stream();
        run_round_trip(*stream);
        if (reconnect) {
            REQUIRE(st_stream_close(*stream, TIMEOUT_US) == 0);
            *stream = nullptr;
        }
    } while (sent < target_count);
    return 0;
}

static void run_requests(st_stream_t *streams, long count, long requests)
{
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    target_count = sent + requests;
    for (long i = 0; i < count; i++)
        REQUIRE(st_group_spawn(group, run_client, &streams[i], TIMEOUT_US) == 0);
    REQUIRE(st_group_wait(group, ST_UTIME_NO_TIMEOUT) == 0 && st_group_destroy(group) == 0);
    printf("%ld\n", sent);
    REQUIRE(fflush(stdout) == 0 && getchar() == '\n');
}

int main(int argc, char **argv)
{
    REQUIRE((argc == 5 || argc == 6) && getenv("ADDRESS") && st_init() == 0);
    reconnect = strcmp(argv[1], "reconnect") == 0;
    size = (size_t)bench_parse_count(argv[3]);

    const long count = bench_parse_count(argv[2]), requests = bench_parse_count(argv[4]);
    const struct st_tls_options options = {.ca_file = argv[5], .configure = set_algorithms};
    static st_stream_t *streams;

    REQUIRE((streams = calloc((size_t)count, sizeof *streams)) &&
            (payload = malloc(size + OFFSET_COUNT)));
    for (size_t i = 0; i < size + OFFSET_COUNT; i++)
        payload[i] = (char)random();
    if (options.ca_file)
        REQUIRE((context = st_tls_new(ST_TLS_CLIENT, &options, TIMEOUT_US)));
    run_requests(streams, count, requests / 10);
    run_requests(streams, count, requests);
    return 0;
}
