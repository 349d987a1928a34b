/*
 * A load generator for a line echo server at $ADDRESS, in server_cpu's protocol.
 *
 *   lines_load CONNECTIONS DEPTH SIZE ROUNDS
 *
 * In each round, each connection sends DEPTH lines of SIZE bytes, and verifies the replies.
 */
#include "../bench.h"

#include <st_net.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr st_utime_t TIMEOUT_US = 10'000'000;
constexpr long MAX_CONNECTION_COUNT = 1000;
constexpr long MAX_BATCH_SIZE = 65536;

static st_stream_t streams[MAX_CONNECTION_COUNT];
static long count, depth, line_size, completed;

static void run_rounds(long rounds)
{
    static char requests[MAX_BATCH_SIZE + 1], replies[MAX_BATCH_SIZE];
    const ssize_t size = depth * line_size;

    for (; rounds > 0; rounds--, completed += count * depth) {
        for (long i = 0; i < depth; i++)
            snprintf(requests + i * line_size, (size_t)line_size + 1, "%0*ld\n", (int)line_size - 1,
                     completed + i);
        for (long i = 0; i < count; i++)
            REQUIRE(st_stream_write(streams[i], requests, (size_t)size, TIMEOUT_US) == size &&
                    st_stream_flush(streams[i], TIMEOUT_US) == 0);
        for (long i = 0; i < count; i++)
            REQUIRE(st_stream_read_exactly(streams[i], replies, (size_t)size, TIMEOUT_US) == size &&
                    memcmp(replies, requests, (size_t)size) == 0);
    }
    printf("%ld\n", completed);
    REQUIRE(fflush(stdout) == 0 && getchar() == '\n');
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 5 && st_init() == 0);
    REQUIRE((count = bench_parse_count(argv[1])) <= MAX_CONNECTION_COUNT);
    depth = bench_parse_count(argv[2]);
    REQUIRE((line_size = bench_parse_count(argv[3])) > 10 && depth * line_size <= MAX_BATCH_SIZE);
    for (long i = 0; i < count; i++)
        REQUIRE(streams[i] = st_dial(getenv("ADDRESS"), TIMEOUT_US));
    run_rounds(bench_parse_count(argv[4]) / 10);
    run_rounds(bench_parse_count(argv[4]));
    return 0;
}
