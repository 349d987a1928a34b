/* The automatic flush of a TLS stream, and its write timeouts. */
#include "fixture.h"

TEST(a_write_is_sent_without_a_flush)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);

    write_text(connection.client.stream, "request");
    expect_text(connection.server.stream, "request");
    abort_connection(connection);
}

TEST(a_record_that_got_eagain_is_sent_when_the_peer_reads)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);
    char *const block = create_random_bytes(10 * KIB, 1);
    int block_count = 0;

    shrink_send_buffer(connection.client.stream);
    do {
        CHECK_EQ(st_stream_write(connection.client.stream, block, 10 * KIB, 0), 10 * KIB);
        block_count++;
    } while (st_stream_flush(connection.client.stream, 0) == 0);
    CHECK_EQ(errno, ETIME);
    OK(st_usleep(MILLISECOND));
    write_text(connection.client.stream, "tail");
    for (int i = 0; i < block_count; i++)
        expect_bytes(connection.server.stream, block, 10 * KIB);
    expect_text(connection.server.stream, "tail");
    free(block);
    abort_connection(connection);
}

constexpr size_t UPLOAD_SIZE = 600 * KIB;
constexpr st_utime_t STALL_TIMEOUT_US = 400 * MILLISECOND;

static void *write_upload(void *stream)
{
    char *const bytes = create_random_bytes(UPLOAD_SIZE, 1);
    void *const result =
        encode_result(st_stream_write(stream, bytes, UPLOAD_SIZE, STALL_TIMEOUT_US));

    free(bytes);
    return result;
}

/* Returns a connection whose socket buffers hold less than UPLOAD_SIZE. */
static struct connection open_congested_connection(void)
{
    const struct connection connection = open_tls_connection(DEFAULT_OPTIONS);
    const int client_socket = st_netfd_fileno(st_stream_netfd(connection.client.stream));
    const int server_socket = st_netfd_fileno(st_stream_netfd(connection.server.stream));

    OK(setsockopt(client_socket, SOL_SOCKET, SO_SNDBUF, &(int){128 * KIB}, sizeof(int)));
    OK(setsockopt(server_socket, SOL_SOCKET, SO_RCVBUF, &(int){64 * KIB}, sizeof(int)));
    return connection;
}

TEST(a_write_outlasts_its_timeout_while_the_peer_reads)
{
    const struct connection connection = open_congested_connection();
    char *const expected = create_random_bytes(UPLOAD_SIZE, 1);
    st_thread_t writer = spawn_and_run(write_upload, connection.client.stream);

    for (size_t offset = 0; offset < UPLOAD_SIZE; offset += 10 * KIB) {
        OK(st_usleep(20 * MILLISECOND));
        expect_bytes(connection.server.stream, expected + offset, 10 * KIB);
    }
    CHECK_EQ(join(writer), UPLOAD_SIZE);
    free(expected);
    abort_connection(connection);
}

TEST(a_write_times_out_when_the_peer_reads_nothing)
{
    const struct connection connection = open_congested_connection();

    CHECK_EQ(join(spawn(write_upload, connection.client.stream)), -ETIME);
    abort_connection(connection);
}
