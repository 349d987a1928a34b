/* Connections that fragment writes, stall and disconnect, and the rules for allowed failures. */
#include "soak.h"

#include <st_tls.h>

/* A prime, so that no buffer size hides duplicated or missing data. */
constexpr size_t PATTERN_PERIOD = 1'000'003;

/* 400 KB/s: a send buffer of megabytes stays full for longer than SHORT_TIMEOUT_SECONDS. */
constexpr size_t SLOW_READ_SIZE = 4 * KIB;
constexpr st_utime_t SLOW_READ_INTERVAL_US = 10 * MILLISECOND;

const char *get_pattern(uint64_t key, size_t offset)
{
    static char random_bytes[PATTERN_PERIOD + MAX_BLOCK_SIZE];
    static uint64_t seed;

    if (seed == 0) {
        for (size_t i = 0; i < PATTERN_PERIOD; i++)
            random_bytes[i] = (char)get_random_below(&seed, 256);
        memcpy(random_bytes + PATTERN_PERIOD, random_bytes, MAX_BLOCK_SIZE);
    }
    return random_bytes + (key % PATTERN_PERIOD + offset) % PATTERN_PERIOD;
}

void check_bytes(const void *actual, const void *expected, size_t size, size_t offset)
{
    const unsigned char *const actual_bytes = actual, *const expected_bytes = expected;

    if (memcmp(actual, expected, size) == 0)
        return;
    for (size_t i = 0;; i++)
        REQUIRE(actual_bytes[i] == expected_bytes[i], "byte %zu is 0x%02x, expected 0x%02x",
                offset + i, actual_bytes[i], expected_bytes[i]);
}

size_t get_random_size(uint64_t *seed, int bits)
{
    return get_random_below(seed, (uint64_t)2 << get_random_below(seed, (uint64_t)bits));
}

/* ---- Opening and closing ---- */

enum disconnect_mode get_disconnect_mode(uint64_t seed)
{
    const uint64_t choice = get_random_below(&seed, 8);

    return choice == 0 ? DISCONNECT_RESET : choice == 1 ? DISCONNECT_HALF_CLOSE : DISCONNECT_NEVER;
}

void init_connection(struct connection *connection, st_stream_t stream, uint64_t seed,
                     unsigned exhaustion_epoch)
{
    *connection = (struct connection){.stream = stream,
                                      .seed = ~seed,
                                      .exhaustion_epoch = exhaustion_epoch,
                                      .disconnect_mode = get_disconnect_mode(seed)};
    connection->steps_left = get_random_size(&connection->seed, 7);
    connection->send_delay_count = is_one_in(&connection->seed, 4) ? 20 : 0;
    connection->read_delay_count = is_one_in(&connection->seed, 3) ? 4 : 0;
    connection->delay_period = 1 + get_random_size(&connection->seed, 6);

    /* Receive buffer autotuning would hide a stall from the server. */
    if (stream && connection->read_delay_count > 0)
        setsockopt(st_netfd_fileno(st_stream_netfd(stream)), SOL_SOCKET, SO_RCVBUF,
                   &(int){MAX_BLOCK_SIZE}, sizeof(int));
}

bool open_connection(struct connection *connection, uint64_t seed, unsigned exhaustion_epoch)
{
    /* After the server closes its listener, another process may bind the port. */
    init_connection(connection, soak.is_stopping ? nullptr : st_dial(soak.address, TEST_TIMEOUT_US),
                    seed, exhaustion_epoch);
    if (!connection->stream)
        return fail_connection(connection, "cannot connect");
    connection->is_established = !soak.is_stopping;
    connection->reads_slowly = connection->read_delay_count > 0;
    if (!soak.client_tls)
        return true;

    const bool aborts_handshake =
        connection->disconnect_mode != DISCONNECT_NEVER && is_one_in(&connection->seed, 4);

    connection->may_fail = aborts_handshake;
    return st_tls_connect(connection->stream, soak.client_tls, soak.address,
                          aborts_handshake ? get_random_size(&connection->seed, 13)
                                           : TEST_TIMEOUT_US) == 0 ||
           fail_connection(connection, "TLS handshake failed");
}

bool fail_connection(struct connection *connection, const char *message)
{
    const bool is_exhausted =
        connection->exhaustion_epoch % 2 || connection->exhaustion_epoch != soak.exhaustion_epoch;
    const bool is_shutting_down = soak.is_stopping && !(soak.drains && connection->is_established &&
                                                        !connection->is_pipelined);

    REQUIRE(connection->has_failed || connection->may_fail || is_exhausted || is_shutting_down,
            "%s%s%s", message, errno ? ": " : "", errno ? st_error_text() : "");
    connection->has_failed = true;
    st_stream_abort(connection->stream);
    return false;
}

/* Handles a failed call. A timeout or a TLS protocol error always fails the test. */
static bool handle_io_error(struct connection *connection, const char *message)
{
    REQUIRE(errno != ETIME && (errno != EPROTO || connection->has_failed), "%s: %s", message,
            st_error_text());
    return fail_connection(connection, message);
}

bool close_connection(struct connection *connection)
{
    st_stream_close(connection->stream, TEST_TIMEOUT_US);
    return !connection->has_failed;
}

/*
 * Called before each read and write. Sleeps for less than 2^bits ms, which is usually brief but can
 * exceed the server's timers, or disconnects.
 */
static void inject_fault(struct connection *connection, int *delay_count, int bits)
{
    if (*delay_count > 0 && is_one_in(&connection->seed, connection->delay_period)) {
        --*delay_count;
        st_usleep(MILLISECOND * get_random_size(&connection->seed, bits));
    }
    if (connection->disconnect_mode == DISCONNECT_NEVER || connection->steps_left-- != 0)
        return;
    connection->has_failed = true;
    if (connection->disconnect_mode == DISCONNECT_HALF_CLOSE) {
        shutdown(st_netfd_fileno(st_stream_netfd(connection->stream)), SHUT_WR);
        st_usleep(get_random_size(&connection->seed, 15));
    }
    st_stream_abort(connection->stream);
}

/* ---- Sending ---- */

bool send_bytes(struct connection *connection, const void *bytes, size_t size)
{
    for (size_t offset = 0, fragment_size; offset < size; offset += fragment_size) {
        fragment_size = get_min_size(
            size - offset,
            1 + get_random_size(&connection->seed, connection->send_delay_count > 0 ? 8 : 24));
        inject_fault(connection, &connection->send_delay_count, 5);
        if (st_stream_write(connection->stream, (const char *)bytes + offset, fragment_size,
                            TEST_TIMEOUT_US) < 0 ||
            st_stream_flush(connection->stream, TEST_TIMEOUT_US) < 0)
            return handle_io_error(connection, "cannot send");
    }
    return true;
}

bool send_pattern(struct connection *connection, uint64_t key, size_t size)
{
    for (size_t offset = 0; offset < size; offset += MAX_BLOCK_SIZE)
        if (!send_bytes(connection, get_pattern(key, offset),
                        get_min_size(size - offset, MAX_BLOCK_SIZE)))
            return false;
    return true;
}

bool half_close_connection(struct connection *connection)
{
    return st_stream_shutdown(connection->stream, TEST_TIMEOUT_US) == 0 ||
           handle_io_error(connection, "cannot half-close");
}

/* ---- Reading ---- */

ssize_t receive_bytes(struct connection *connection, void *buf, size_t size)
{
    inject_fault(connection, &connection->read_delay_count, 8);
    if (connection->reads_slowly && st_utime() < soak.slow_reading_end) {
        size = get_min_size(size, SLOW_READ_SIZE);
        st_usleep(SLOW_READ_INTERVAL_US);
    }

    const ssize_t read_size = st_stream_read(connection->stream, buf, size, TEST_TIMEOUT_US);

    if (read_size < 0)
        handle_io_error(connection, "cannot read");
    connection->is_established |= read_size > 0 && !soak.is_stopping;
    errno = 0;
    return read_size;
}

bool receive_line(struct connection *connection, char *line, size_t size)
{
    inject_fault(connection, &connection->read_delay_count, 8);
    errno = 0;

    const ssize_t read_size =
        st_stream_read_until(connection->stream, line, size, "\r\n", TEST_TIMEOUT_US);

    if (read_size <= 0) {
        REQUIRE(errno != EMSGSIZE, "a line exceeds %zu bytes", size);
        return handle_io_error(connection, "cannot read a line");
    }
    REQUIRE(strlen(line) == (size_t)read_size, "there is a NUL after '%s'", line);
    line[read_size - 2] = '\0';
    errno = 0;
    return true;
}

bool expect_connection_eof(struct connection *connection)
{
    char extra[64] = "";
    const ssize_t read_size = receive_bytes(connection, extra, sizeof extra - 1);

    REQUIRE(read_size <= 0, "expected EOF, received '%s'", extra);
    return read_size == 0;
}
