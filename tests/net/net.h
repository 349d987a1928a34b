/* Helpers for the tests of st_net.h. */
#ifndef TEST_NET_H
#define TEST_NET_H

#include "scramble.h"

#include <st_flow.h>
#include <st_net.h>
#include <stdio.h>

#define OK(call) CHECK_EQ(call, 0)

#define CHECK_TEXT(text, expected)                                                                 \
    do {                                                                                           \
        const char *const text_ = (text);                                                          \
        if (!text_ || strcmp(text_, expected) != 0)                                                \
            FAIL("%s is '%s', not '%s'", #text, text_ ? text_ : "NULL", expected);                 \
    } while (0)

/* The two ends of a connection. */
struct streams {
    st_stream_t local, peer;
};

static inline struct streams open_streams(struct pair pair)
{
    const struct streams streams = {st_stream_new(pair.local), st_stream_new(pair.peer)};

    CHECK(streams.local && streams.peer);
    return streams;
}

static inline struct streams attach_scramblers(struct streams streams)
{
    attach_scrambler(streams.local);
    attach_scrambler(streams.peer);
    return streams;
}

/* Aborts and closes `stream`, in any state. */
static inline void abort_and_close(st_stream_t stream)
{
    OK(st_stream_abort(stream));
    CHECK_FAILS(st_stream_close(stream, ST_UTIME_NO_WAIT), ECONNABORTED);
}

static inline void abort_and_close_both(struct streams streams)
{
    abort_and_close(streams.local);
    abort_and_close(streams.peer);
}

/* Both write `text`; the second also flushes it. */
static inline void write_text(st_stream_t stream, const char *text)
{
    CHECK_EQ(st_stream_write(stream, text, strlen(text), TEST_TIMEOUT_US), strlen(text));
}

static inline void write_and_flush(st_stream_t stream, const char *text)
{
    write_text(stream, text);
    OK(st_stream_flush(stream, TEST_TIMEOUT_US));
}

/* Requires the next input to be `expected`. */
static inline void expect_text(st_stream_t stream, const char *expected)
{
    char text[256] = "";

    CHECK_EQ(st_stream_read_exactly(stream, text, strlen(expected), TEST_TIMEOUT_US),
             strlen(expected));
    CHECK_TEXT(text, expected);
}

static inline void expect_eof(st_stream_t stream)
{
    OK(st_stream_read(stream, &(char){0}, 1, TEST_TIMEOUT_US));
}

/* A thread function that reads one byte of `stream`, and returns encode_result(). */
static inline void *read_one_byte(void *stream)
{
    return encode_result(st_stream_read(stream, &(char){0}, 1, TEST_TIMEOUT_US));
}

/* Returns `size` pseudo-random bytes, which reveal loss or reordering. The caller frees them. */
static inline char *create_random_bytes(size_t size, uint64_t seed)
{
    char *const bytes = malloc(size + sizeof seed);

    CHECK(bytes);
    for (size_t i = 0; i < size; i += sizeof seed)
        memcpy(bytes + i, &(uint64_t){get_random_below(&seed, UINT64_MAX)}, sizeof seed);
    return bytes;
}

static inline void expect_bytes(st_stream_t stream, const char *expected, size_t size)
{
    char *const bytes = malloc(size);

    CHECK(bytes);
    CHECK_EQ(st_stream_read_exactly(stream, bytes, size, TEST_TIMEOUT_US), size);
    CHECK(memcmp(bytes, expected, size) == 0);
    free(bytes);
}

/* Sets a small SO_SNDBUF on `stream`. */
static inline void shrink_send_buffer(st_stream_t stream)
{
    OK(setsockopt(st_netfd_fileno(st_stream_netfd(stream)), SOL_SOCKET, SO_SNDBUF, &(int){64 * KIB},
                  sizeof(int)));
}

/* Listens on an ephemeral loopback port, and stores its `address`. */
static inline st_netfd_t listen_on_loopback(int flags, char address[ST_ADDRESS_TEXT_SIZE])
{
    st_netfd_t listener = st_listen("127.0.0.1:0", flags, TEST_TIMEOUT_US);

    CHECK(listener && st_local_address(listener, address));
    return listener;
}

static inline st_stream_t dial_or_fail(const char *address)
{
    st_stream_t stream = st_dial(address, TEST_TIMEOUT_US);

    if (!stream)
        FAIL("cannot dial %s: %s", address, st_error_text());
    return stream;
}

/* Sleeps in steps until `condition` holds. Fails after TEST_TIMEOUT_US. */
#define WAIT_UNTIL(condition)                                                                      \
    do {                                                                                           \
        const int64_t end_ = get_monotonic_time() + TEST_TIMEOUT_US;                               \
        while (!(condition)) {                                                                     \
            CHECK(get_monotonic_time() < end_);                                                    \
            st_usleep(MILLISECOND);                                                                \
        }                                                                                          \
    } while (0)

#endif
