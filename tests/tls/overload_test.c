/* Floods of TLS work: the VP keeps polling, and a queued call can still be ended. */
#include "fixture.h"

#include "core/cpu_gate.h"
#include "core/vp.h"
#include "record_scanner.h"

#include <st_flow.h>

constexpr int CONNECTION_COUNT = 60;

static struct connection connections[CONNECTION_COUNT];

/* ---- Handshakes ---- */

static uint64_t last_poll_count;
static int hello_count, hellos_since_poll, max_hellos_per_poll;

/* Makes each ClientHello cost 1 ms at the endpoint whose context has this callback. */
static void count_hello(int, int, int type, const void *bytes, size_t, SSL *, void *)
{
    if (type != SSL3_RT_HANDSHAKE || *(const char *)bytes != SSL3_MT_CLIENT_HELLO)
        return;
    if (last_poll_count != st__vp->polls)
        hellos_since_poll = 0;
    last_poll_count = st__vp->polls;
    hello_count++;
    if (++hellos_since_poll > max_hellos_per_poll)
        max_hellos_per_poll = hellos_since_poll;
    busy_wait(MILLISECOND);
}

static int set_hello_counter(SSL_CTX *ssl_context, void *)
{
    SSL_CTX_set_msg_callback(ssl_context, count_hello);
    return 0;
}

static void *run_both_handshakes(void *connection)
{
    run_handshakes(connection, "localhost");
    return nullptr;
}

static void check_handshake_flood(st_tls_t client, st_tls_t server)
{
    st_thread_t threads[CONNECTION_COUNT];

    for (int i = 0; i < CONNECTION_COUNT; i++)
        connections[i] = open_plain_connection(client, server);
    for (int i = 0; i < CONNECTION_COUNT; i++)
        threads[i] = spawn(run_both_handshakes, &connections[i]);
    for (int i = 0; i < CONNECTION_COUNT; i++)
        join(threads[i]);
    for (int i = 0; i < CONNECTION_COUNT; i++) {
        check_round_trip(connections[i]);
        abort_connection(connections[i]);
    }
    CHECK_EQ(hello_count, CONNECTION_COUNT);
    CHECK_OP(max_hellos_per_poll, <=, 8);
    st_tls_destroy(client);
    st_tls_destroy(server);
}

TEST(the_vp_polls_during_a_flood_of_server_handshakes)
{
    check_handshake_flood(
        create_client_context(nullptr, DEFAULT_OPTIONS),
        create_server_context("server", (struct st_tls_options){.configure = set_hello_counter}));
}

TEST(the_vp_polls_during_a_flood_of_client_handshakes)
{
    check_handshake_flood(
        create_client_context(nullptr, (struct st_tls_options){.configure = set_hello_counter}),
        create_server_context("server", DEFAULT_OPTIONS));
}

static void *connect_tls(void *arg)
{
    const struct endpoint *const endpoint = arg;

    return encode_result(
        st_tls_connect(endpoint->stream, endpoint->context, "localhost", TEST_TIMEOUT_US));
}

TEST(started_handshakes_finish_before_queued_ones_start)
{
    st_tls_t client = create_client_context(nullptr, DEFAULT_OPTIONS);
    st_tls_t server =
        create_server_context("server", (struct st_tls_options){.configure = set_hello_counter});
    st_thread_t clients[CONNECTION_COUNT], servers[CONNECTION_COUNT];

    for (int i = 0; i < CONNECTION_COUNT; i++) {
        connections[i] = open_plain_connection(client, server);
        clients[i] = spawn(connect_tls, &connections[i].client);
        CHECK_EQ(
            st_netfd_poll(st_stream_netfd(connections[i].server.stream), POLLIN, TEST_TIMEOUT_US),
            0);
    }
    for (int i = 0; i < CONNECTION_COUNT; i++)
        servers[i] = spawn(accept_tls, &connections[i].server);
    join(servers[0]);
    CHECK_OP(hello_count, <, CONNECTION_COUNT / 2);
    for (int i = 0; i < CONNECTION_COUNT; i++) {
        CHECK_EQ(join(clients[i]), 0);
        if (i > 0)
            join(servers[i]);
        abort_connection(connections[i]);
    }
    st_tls_destroy(client);
    st_tls_destroy(server);
}

/* Spends the budget of `work_class`, and prevents a poll while any thread is runnable. */
static void close_gate(enum st__work_class work_class)
{
    st__gate_end_step(work_class, st__gate_begin_step() - SECOND / 10);
    st__vp->idle_position = UINT64_MAX;
}

TEST(a_queued_handshake_ends_on_an_interrupt_an_abort_or_a_deadline)
{
    const int expected_errors[] = {EINTR, ECONNABORTED, ETIME};
    st_tls_t client =
        create_client_context(nullptr, (struct st_tls_options){.configure = set_hello_counter});

    for (int i = 0; i < COUNT(expected_errors); i++) {
        struct connection connection = open_plain_connection(client, nullptr);

        if (expected_errors[i] == ETIME)
            OK(st_stream_deadline(connection.client.stream, POLLIN, 0));
        close_gate(ST__WORK_NEW);

        st_thread_t thread = spawn(connect_tls, &connection.client);

        st_thread_yield();
        if (expected_errors[i] == EINTR)
            st_thread_interrupt(thread);
        if (expected_errors[i] == ECONNABORTED)
            OK(st_stream_abort(connection.client.stream));
        CHECK_EQ(join(thread), -expected_errors[i]);
        CHECK_EQ(hello_count, 0);
        CHECK_FAILS(st_stream_write(connection.client.stream, "x", 1, 0), ECONNABORTED);
        abort_connection(connection);
    }
    st_tls_destroy(client);
}

/* ---- Established connections ---- */

static int record_count, records_since_poll, max_records_per_poll;

/* Makes each record cost 100 us. */
static void count_record(int, int, int type, const void *, size_t, SSL *, void *)
{
    if (type != SSL3_RT_HEADER)
        return;
    if (last_poll_count != st__vp->polls)
        records_since_poll = 0;
    last_poll_count = st__vp->polls;
    record_count++;
    if (++records_since_poll > max_records_per_poll)
        max_records_per_poll = records_since_poll;
    busy_wait(100);
}

static int set_record_counter(SSL_CTX *ssl_context, void *)
{
    SSL_CTX_set_msg_callback(ssl_context, count_record);
    return 0;
}

/* Returns a connection whose client counts the records that it reads and writes from now on. */
static struct connection open_counting_connection(void)
{
    const struct connection connection =
        open_tls_connection((struct st_tls_options){.configure = set_record_counter});

    record_count = records_since_poll = max_records_per_poll = 0;
    return connection;
}

static void send_key_updates(st_stream_t stream, int count)
{
    SSL *const ssl = st_tls_openssl(stream);

    for (int i = 0; i < count; i++)
        CHECK(SSL_key_update(ssl, SSL_KEY_UPDATE_NOT_REQUESTED) && SSL_do_handshake(ssl) == 1);
    write_and_flush(stream, "x");
}

TEST(the_vp_polls_during_a_flood_of_key_updates)
{
    constexpr int UPDATE_COUNT = 2000;
    const struct connection connection = open_counting_connection();

    send_key_updates(connection.server.stream, UPDATE_COUNT);
    expect_text(connection.client.stream, "x");
    CHECK_EQ(record_count, UPDATE_COUNT + 1);
    CHECK_OP(max_records_per_poll, <, 150);
    abort_connection(connection);
}

TEST(a_read_without_a_wait_finds_data_behind_key_updates_at_a_closed_gate)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);

    send_key_updates(connection.client.stream, 100);
    block_until(st_stream_netfd(connection.server.stream), POLLIN);
    close_gate(ST__WORK_BULK);
    CHECK_EQ(st_stream_read(connection.server.stream, &(char){}, 1, ST_UTIME_NO_WAIT), 1);
    abort_connection(connection);
}

constexpr size_t BULK_SIZE = MIB;
static char *bulk_bytes;

static void *write_bulk(void *stream)
{
    return encode_result(st_stream_write(stream, bulk_bytes, BULK_SIZE, TEST_TIMEOUT_US));
}

static void *read_bulk(void *stream)
{
    expect_bytes(stream, bulk_bytes, BULK_SIZE);
    return AS_POINTER(BULK_SIZE);
}

TEST(the_vp_polls_during_bulk_encryption_and_decryption)
{
    constexpr int BULK_CONNECTION_COUNT = 30;
    st_thread_t threads[2 * BULK_CONNECTION_COUNT];

    bulk_bytes = create_random_bytes(BULK_SIZE, 1);
    for (int i = 0; i < BULK_CONNECTION_COUNT; i++)
        connections[i] = open_counting_connection();
    for (int i = 0; i < BULK_CONNECTION_COUNT; i++) {
        threads[2 * i] = spawn(i % 2 ? write_bulk : read_bulk, connections[i].server.stream);
        threads[2 * i + 1] = spawn(i % 2 ? read_bulk : write_bulk, connections[i].client.stream);
    }
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), BULK_SIZE);
    CHECK_OP(record_count, >=, BULK_CONNECTION_COUNT * BULK_SIZE / SSL3_RT_MAX_PLAIN_LENGTH);
    CHECK_OP(max_records_per_poll, <, 150);
    for (int i = 0; i < BULK_CONNECTION_COUNT; i++)
        abort_connection(connections[i]);
    free(bulk_bytes);
}

TEST(small_messages_bypass_a_closed_gate_and_a_queued_write_can_be_interrupted)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);
    const uint64_t poll_count = st__vp->polls;

    bulk_bytes = create_random_bytes(BULK_SIZE, 1);
    close_gate(ST__WORK_BULK);
    write_and_flush(connection.client.stream, "x");
    block_until(st_stream_netfd(connection.server.stream), POLLIN);
    CHECK_EQ(st_stream_read(connection.server.stream, &(char){}, 1, ST_UTIME_NO_WAIT), 1);

    st_thread_t writer = spawn(write_bulk, connection.client.stream);

    st_thread_yield();
    st_thread_interrupt(writer);
    CHECK_EQ(join(writer), -EINTR);
    CHECK_EQ(st__vp->polls, poll_count);
    free(bulk_bytes);
    abort_connection(connection);
}

TEST(record_boundaries_are_found_however_the_input_is_split)
{
    static char bytes[5 + 0 + 5 + 300 + 5 + 1] = {23, 3,  3,          0, 0, 23, 3, 3,
                                                  1,  44, [310] = 23, 3, 3, 0,  1};

    for (size_t split = 0; split < 310; split++) {
        struct st__tls_record_scanner scanner = {};
        int first_count, second_count;

        CHECK_EQ(st__tls_scan_records(&scanner, bytes, split, 2, &first_count), split);
        CHECK_EQ(st__tls_scan_records(&scanner, bytes + split, sizeof bytes - split,
                                      2 - first_count, &second_count),
                 310 - split);
        CHECK_EQ(first_count + second_count, 2);
    }
}
