/* Data on a TLS stream: full duplex, EOF and errors, system calls and memory. */
#include "fixture.h"

#include "core/libc.h"

#include <malloc.h>
#include <st_flow.h>
#include <stdatomic.h>

#define TLS12 ((struct st_tls_options){.configure = restrict_to_tls12})

static int get_socket(st_stream_t stream)
{
    return st_netfd_fileno(st_stream_netfd(stream));
}

/* ---- Both directions at once ---- */

constexpr int FLOOD_SIZE = 3 * MIB;
constexpr int MAX_BLOCK_SIZE = 100 * KIB;
constexpr int PATTERN_PERIOD = 251; /* a prime, so that it does not divide the record size */

/* A stream's byte number N is N % PERIOD. */
static const char *get_pattern(size_t offset)
{
    static char bytes[4 * MAX_BLOCK_SIZE + PATTERN_PERIOD];

    if (!bytes[1])
        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] = (char)(i % PATTERN_PERIOD);
    return bytes + offset % PATTERN_PERIOD;
}

static size_t get_random_size(uint64_t *seed, size_t max_size)
{
    const size_t size = get_random_below(seed, get_random_below(seed, 2) ? MAX_BLOCK_SIZE : 300);

    return size < max_size ? size : max_size;
}

static void *write_flood(void *stream)
{
    SSL *const ssl = st_tls_openssl(stream);
    uint64_t seed = 1 + (uint64_t)SSL_is_server(ssl);

    for (size_t offset = 0; offset < FLOOD_SIZE;) {
        struct iovec iov[4];
        const int count = 1 + (int)get_random_below(&seed, COUNT(iov));

        for (int i = 0; i < count; i++) {
            iov[i] = (struct iovec){(void *)get_pattern(offset),
                                    get_random_size(&seed, FLOOD_SIZE - offset)};
            offset += iov[i].iov_len;
        }
        CHECK_OP(st_stream_writev(stream, iov, count, TEST_TIMEOUT_US), >=, 0);
        if (SSL_version(ssl) == TLS1_3_VERSION && get_random_below(&seed, 3) == 0)
            CHECK(SSL_key_update(ssl, SSL_KEY_UPDATE_REQUESTED) && SSL_do_handshake(ssl) == 1);
    }
    return encode_result(st_stream_shutdown(stream, TEST_TIMEOUT_US));
}

static void *read_flood(void *stream)
{
    char *const bytes = malloc(MAX_BLOCK_SIZE);
    uint64_t seed = 3;
    size_t offset = 0;
    ssize_t read_size;

    for (; (read_size = st_stream_read(stream, bytes, 1 + get_random_size(&seed, MAX_BLOCK_SIZE),
                                       TEST_TIMEOUT_US)) > 0;
         offset += (size_t)read_size)
        CHECK(memcmp(bytes, get_pattern(offset), (size_t)read_size) == 0);
    if (read_size < 0)
        FAIL("after %zu bytes: %s", offset, st_error_text());
    free(bytes);
    return AS_POINTER(offset);
}

TEST(each_end_reads_and_writes_at_once_through_key_updates)
{
    for (int is_tls12 = 0; is_tls12 < 2; is_tls12++) {
        const struct connection connection =
            open_tls_connection(is_tls12 ? TLS12 : DEFAULT_OPTIONS);
        st_stream_t client = connection.client.stream, server = connection.server.stream;

        shrink_send_buffer(client);
        shrink_send_buffer(server);

        st_thread_t threads[] = {spawn_and_run(write_flood, client),
                                 spawn_and_run(write_flood, server), spawn(read_flood, client),
                                 spawn(read_flood, server)};

        for (int i = 0; i < COUNT(threads); i++)
            CHECK_EQ(join(threads[i]), i < 2 ? 0 : FLOOD_SIZE);
        CHECK_EQ(st_stream_close(client, TEST_TIMEOUT_US), 0);
        CHECK_EQ(st_stream_close(server, TEST_TIMEOUT_US), 0);
    }
}

TEST(a_flush_can_be_retried_after_a_timeout)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);
    st_stream_t stream = connection.client.stream;
    size_t offset = 0;

    shrink_send_buffer(stream);
    do {
        CHECK_EQ(st_stream_write(stream, get_pattern(offset), 10000, 0), 10000);
        offset += 10000;
    } while (st_stream_flush(stream, ST_UTIME_NO_WAIT) == 0);
    CHECK_EQ(errno, ETIME);
    CHECK_EQ(st_stream_write(stream, get_pattern(offset), 1000, 0), 1000);

    st_thread_t reader = spawn(read_flood, connection.server.stream);

    CHECK_EQ(st_stream_shutdown(stream, TEST_TIMEOUT_US), 0);
    CHECK_EQ(join(reader), offset + 1000);
    abort_connection(connection);
}

/* ---- A peer whose output the test captures and delivers in parts ---- */

static typeof(st__libc) real_libc;
static int captured_socket = -1;
static char captured_bytes[8192];
static size_t captured_size;
static int send_count, recv_count;

static ssize_t intercept_send(int fd, const void *bytes, size_t size, int flags)
{
    send_count++;
    if (fd != captured_socket)
        return real_libc.send(fd, bytes, size, flags);
    CHECK_OP(captured_size + size, <=, sizeof captured_bytes);
    memcpy(captured_bytes + captured_size, bytes, size);
    captured_size += size;
    return (ssize_t)size;
}

static ssize_t intercept_recv(int fd, void *bytes, size_t size, int flags)
{
    recv_count++;
    return real_libc.recv(fd, bytes, size, flags);
}

/* Counts send() and recv() calls, and diverts the output of `stream` to `captured_bytes`. */
static void intercept_socket_calls(st_stream_t stream)
{
    if (!real_libc.send)
        real_libc = st__libc;
    st__libc.send = intercept_send;
    st__libc.recv = intercept_recv;
    captured_socket = stream ? get_socket(stream) : -1;
    captured_size = 0;
}

static void send_captured_range(size_t from, size_t to)
{
    CHECK_EQ(send(captured_socket, captured_bytes + from, to - from, 0), to - from);
}

static void *expect_pong(void *stream)
{
    expect_text(stream, "pong");
    return nullptr;
}

static void *send_ping(void *stream)
{
    write_and_flush(stream, "ping");
    return nullptr;
}

TEST(a_record_may_come_a_byte_at_a_time)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);

    intercept_socket_calls(connection.server.stream);
    write_and_flush(connection.server.stream, "pong");
    for (size_t i = 0; i < captured_size; i++) {
        CHECK_FAILS(st_stream_read(connection.client.stream, &(char){}, 1, MILLISECOND), ETIME);
        send_captured_range(i, i + 1);
    }
    expect_text(connection.client.stream, "pong");
    abort_connection(connection);
}

static void *send_bytes_slowly(void *netfd)
{
    while (st_usleep(MILLISECOND) == 0)
        write_string(netfd, "x");
    return nullptr;
}

TEST(a_slow_record_does_not_extend_the_wait_for_a_request)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);
    const int64_t start_time = get_monotonic_time();

    write_string(st_stream_netfd(connection.client.stream),
                 "\x17\x03\x03\x3f\xff"); /* a long record's header */

    st_thread_t sender = spawn(send_bytes_slowly, st_stream_netfd(connection.client.stream));

    CHECK_FAILS(st_await_request(connection.server.stream, 100 * MILLISECOND), ETIME);
    CHECK_OP(get_monotonic_time() - start_time, >=, 100 * MILLISECOND);
    st_thread_interrupt(sender);
    join(sender);
    abort_connection(connection);
}

/* A ticket holds the client's certificate, which makes it span two small records. */
TEST(a_writer_completes_a_partial_ticket_with_or_without_a_reader)
{
    st_tls_t client = create_client_context("rsa", DEFAULT_OPTIONS);
    st_tls_t server = create_server_context(
        "server", (struct st_tls_options){.ca_file = get_certificate_path("ca.crt")});

    for (int reader_mode = 0; reader_mode < 3; reader_mode++) {
        const struct connection connection = connect_and_handshake(client, server, "localhost");
        st_stream_t stream = connection.client.stream;
        SSL *const ssl = st_tls_openssl(connection.server.stream);

        check_round_trip(connection);
        intercept_socket_calls(connection.server.stream);
        CHECK(SSL_set_max_send_fragment(ssl, 512) && SSL_new_session_ticket(ssl));
        CHECK_EQ(SSL_do_handshake(ssl), 1);
        write_and_flush(connection.server.stream, "pong");
        send_captured_range(0, 600);
        block_until(st_stream_netfd(stream), POLLIN);
        CHECK_FAILS(st_stream_read(stream, &(char){}, 1, ST_UTIME_NO_WAIT), ETIME);
        CHECK(SSL_in_init(st_tls_openssl(stream)));

        st_thread_t reader = reader_mode == 1 ? spawn_and_run(expect_pong, stream) : nullptr;
        st_thread_t writer = spawn_and_run(send_ping, stream);

        send_captured_range(600, captured_size);
        if (reader_mode == 2) /* a reader that runs before the next poll */
            CHECK_EQ(st_stream_peek(stream, &(const char *){0}, 4, ST_UTIME_NO_WAIT), -1);
        expect_text(connection.server.stream, "ping");
        join(writer);
        join(reader ? reader : spawn(expect_pong, stream));
        intercept_socket_calls(nullptr);
        abort_connection(connection);
    }
    st_tls_destroy(client);
    st_tls_destroy(server);
}

TEST(data_before_a_corrupt_record_is_read_first)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);

    intercept_socket_calls(connection.server.stream);
    write_and_flush(connection.server.stream, "good");
    write_and_flush(connection.server.stream, "bad");
    captured_bytes[captured_size - 1] ^= 1;
    send_captured_range(0, captured_size);
    expect_text(connection.client.stream, "good");
    CHECK_EQ(ERR_peek_error(), 0);
    CHECK_FAILS(st_stream_read(connection.client.stream, &(char){}, 1, TEST_TIMEOUT_US), EPROTO);
    CHECK_CONTAINS(st_error_text(), "bad record mac");
    CHECK_FAILS(st_stream_read(connection.server.stream, &(char){}, 1, TEST_TIMEOUT_US), EPROTO);
    CHECK_CONTAINS(st_error_text(), "alert bad record mac");
    abort_connection(connection);
}

static ssize_t discard_send(int, const void *, size_t size, int)
{
    return (ssize_t)size;
}

static int write_until_cancelled(void *stream)
{
    for (int i = 0; i < 2000; i++)
        if (st_stream_write(stream, get_pattern(0), 10000, TEST_TIMEOUT_US) < 0)
            return -1;
    FAIL("the writer never yielded");
}

/* Encryption is slower than sending, so a fast peer may never make the writer block. */
TEST(a_writer_that_never_blocks_yields_and_can_be_cancelled)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    st__libc.send = discard_send;
    CHECK_EQ(
        st_group_spawn(group, write_until_cancelled, connection.server.stream, TEST_TIMEOUT_US), 0);
    st_thread_yield();
    CHECK_EQ(st_group_destroy(group), 0);
    CHECK_FAILS(st_stream_flush(connection.server.stream, TEST_TIMEOUT_US), EPIPE);
    abort_connection(connection);
}

/* ---- Shutdown, EOF and resets ---- */

TEST(either_side_can_write_after_a_half_close)
{
    for (int round = 0; round < 4; round++) {
        const struct connection connection =
            open_tls_connection(round < 2 ? TLS12 : DEFAULT_OPTIONS);
        st_stream_t first = round % 2 ? connection.client.stream : connection.server.stream;
        st_stream_t second = round % 2 ? connection.server.stream : connection.client.stream;

        CHECK_EQ(st_stream_write(first, "request", 7, TEST_TIMEOUT_US), 7);
        CHECK_EQ(st_stream_shutdown(first, TEST_TIMEOUT_US), 0);
        expect_text(second, "request");
        CHECK_EQ(st_stream_read(second, &(char){}, 1, TEST_TIMEOUT_US), 0);
        CHECK_EQ(st_stream_write(second, "reply", 5, TEST_TIMEOUT_US), 5);
        CHECK_EQ(st_stream_close(second, TEST_TIMEOUT_US), 0);
        expect_text(first, "reply");
        CHECK_EQ(st_stream_read(first, &(char){}, 1, TEST_TIMEOUT_US), 0);
        CHECK_EQ(st_stream_close(first, TEST_TIMEOUT_US), 0);
    }
}

/* A socket that is closed with unread input is reset, and drops the output that it still holds. */
TEST(a_client_that_only_writes_is_sent_nothing)
{
    st_tls_t client = create_client_context(nullptr, DEFAULT_OPTIONS),
             server = create_server_context("server", DEFAULT_OPTIONS);
    const struct connection connection = connect_and_handshake(client, server, "localhost");

    write_and_flush(connection.client.stream, "ping");
    CHECK_EQ(st_stream_shutdown(connection.client.stream, TEST_TIMEOUT_US), 0);
    expect_text(connection.server.stream, "ping");
    CHECK_EQ(st_stream_read(connection.server.stream, &(char){}, 1, TEST_TIMEOUT_US), 0);
    CHECK_FAILS(recv(get_socket(connection.client.stream), &(char){}, 1, MSG_PEEK), EAGAIN);

    write_and_flush(connection.server.stream, "pong");
    expect_text(connection.client.stream, "pong");
    CHECK(SSL_SESSION_has_ticket(SSL_get_session(st_tls_openssl(connection.client.stream))));
    abort_connection(connection);
    st_tls_destroy(client);
    st_tls_destroy(server);
}

TEST(eof_without_close_notify_gives_econnreset)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);

    write_and_flush(connection.server.stream, "part");
    CHECK_EQ(shutdown(get_socket(connection.server.stream), SHUT_WR), 0);
    expect_text(connection.client.stream, "part");
    for (int i = 0; i < 2; i++) {
        CHECK_FAILS(st_stream_read(connection.client.stream, &(char){}, 1, TEST_TIMEOUT_US),
                    ECONNRESET);
        CHECK_CONTAINS(st_error_text(), "without close_notify");
    }
    write_and_flush(connection.client.stream, "still here");
    expect_text(connection.server.stream, "still here");
    abort_connection(connection);
}

TEST(data_before_a_reset_is_readable_after_a_failed_write)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);
    st_stream_t stream = connection.client.stream;

    write_and_flush(connection.server.stream, "go away");
    block_until(st_stream_netfd(stream), POLLIN);
    st_stream_abort(connection.server.stream);
    st_stream_close(connection.server.stream, TEST_TIMEOUT_US);
    block_until(st_stream_netfd(stream), POLLHUP);
    CHECK_FAILS(st_stream_write(stream, get_pattern(0), MAX_BLOCK_SIZE, TEST_TIMEOUT_US),
                ECONNRESET);
    expect_text(stream, "go away");
    CHECK_FAILS(st_stream_read(stream, &(char){}, 1, TEST_TIMEOUT_US), ECONNRESET);
    CHECK_EQ(st_stream_close(stream, TEST_TIMEOUT_US), -1);
}

/* ---- OpenSSL's error queue ---- */

static void *raise_openssl_error(void *unused)
{
    ERR_raise(ERR_LIB_SSL, SSL_R_BAD_LENGTH);
    return unused;
}

TEST(an_openssl_error_left_by_another_thread_is_ignored)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);

    for (int i = 0; i < 2; i++) {
        st_thread_t other = spawn(raise_openssl_error, nullptr);

        CHECK_FAILS(st_stream_read(connection.client.stream, &(char){}, 1, MILLISECOND), ETIME);
        join(other);
        CHECK_FAILS(st_stream_read(connection.client.stream, &(char){}, 1, ST_UTIME_NO_WAIT),
                    ETIME);
        CHECK_EQ(ERR_peek_error(), 0);
    }
    raise_openssl_error(nullptr);
    check_round_trip(connection);
    CHECK_EQ(ERR_peek_error(), 0);
    abort_connection(connection);
}

/* ---- Costs ---- */

static void *reply_to_lines(void *stream)
{
    char line[16];

    while (st_stream_read_until(stream, line, sizeof line, "\n", TEST_TIMEOUT_US) > 0)
        CHECK_EQ(st_stream_writev(stream, (struct iovec[]){{"o", 1}, {"k", 1}}, 2, TEST_TIMEOUT_US),
                 2);
    return nullptr;
}

TEST(a_request_takes_one_recv_and_one_send_at_each_end)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);
    st_thread_t server = spawn_and_run(reply_to_lines, connection.server.stream);

    intercept_socket_calls(nullptr);
    for (int i = 0; i < 100; i++) {
        write_and_flush(connection.client.stream, "one\ntwo\n");
        expect_text(connection.client.stream, "okok");
    }
    CHECK_EQ(send_count, 200);
    CHECK_EQ(recv_count, 200);
    CHECK_EQ(st_stream_shutdown(connection.client.stream, TEST_TIMEOUT_US), 0);
    join(server);
    abort_connection(connection);
}

static atomic_int large_block_count;

static void count_block(void *block, int change)
{
    if (block && malloc_usable_size(block) >= 16 * KIB)
        large_block_count += change;
}

static void *counting_realloc(void *block, size_t size, const char *, int)
{
    count_block(block, -1);
    if (size == 0) {
        free(block);
        return nullptr;
    }

    void *const new_block = realloc(block, size);

    count_block(new_block, 1);
    return new_block;
}

static void *counting_malloc(size_t size, const char *source, int line)
{
    return counting_realloc(nullptr, size, source, line);
}

static void counting_free(void *block, const char *source, int line)
{
    counting_realloc(block, 0, source, line);
}

TEST(an_idle_stream_holds_none_of_openssls_buffers)
{
    CHECK(CRYPTO_set_mem_functions(counting_malloc, counting_realloc, counting_free));

    st_tls_t client = create_client_context(nullptr, DEFAULT_OPTIONS),
             server = create_server_context("server", DEFAULT_OPTIONS);

    abort_connection(connect_and_handshake(client, server, "localhost"));

    const int initial_count = large_block_count;
    const struct connection connection = connect_and_handshake(client, server, "localhost");

    CHECK_EQ(large_block_count, initial_count);
    CHECK_FAILS(st_stream_read(connection.client.stream, &(char){}, 1, MILLISECOND), ETIME);
    CHECK_EQ(large_block_count, initial_count);
    check_round_trip(connection);
    CHECK_EQ(large_block_count, initial_count);
    CHECK(SSL_key_update(st_tls_openssl(connection.client.stream), SSL_KEY_UPDATE_REQUESTED));
    check_round_trip(connection);
    CHECK_EQ(large_block_count, initial_count);
    CHECK_EQ(st_stream_shutdown(connection.client.stream, TEST_TIMEOUT_US), 0);
    CHECK_EQ(large_block_count, initial_count);
    abort_connection(connection);
    st_tls_destroy(client);
    st_tls_destroy(server);
}
