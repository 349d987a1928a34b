/* Reading and writing streams. */
#include "../support.h"

#include <limits.h>

/* More than the buffers of a loopback connection hold. */
enum { PAYLOAD_SIZE = 6 * MIB + 7 };

static unsigned char sent[PAYLOAD_SIZE], received[PAYLOAD_SIZE];

static void make_payload(void)
{
    for (size_t i = 0; i < PAYLOAD_SIZE; i++)
        sent[i] = (unsigned char)(i % 251);
}

/* Splits `buffer` into `count` iovecs of random sizes, some of them empty. */
static void split_buffer(struct iovec *iovecs, int count, unsigned char *buffer, uint64_t seed)
{
    size_t remaining_size = PAYLOAD_SIZE;

    for (int i = 0; i < count; i++) {
        size_t size = get_random_below(&seed, 4)
                          ? get_random_below(&seed, 2 * remaining_size / (count - i))
                          : 0;

        size = i == count - 1 ? remaining_size : size;
        iovecs[i] = (struct iovec){buffer + PAYLOAD_SIZE - remaining_size, size};
        remaining_size -= size;
    }
}

static void *receive_payload(void *fd)
{
    memset(received, 0, PAYLOAD_SIZE);
    CHECK_EQ(st_read_fully(fd, received, PAYLOAD_SIZE, TEST_TIMEOUT_US), PAYLOAD_SIZE);
    CHECK(memcmp(sent, received, PAYLOAD_SIZE) == 0);
    return nullptr;
}

static void *send_payload(void *fd)
{
    CHECK_EQ(st_write(fd, sent, PAYLOAD_SIZE, TEST_TIMEOUT_US), PAYLOAD_SIZE);
    return nullptr;
}

TEST(read_returns_available_data_and_zero_at_eof)
{
    const struct pair pairs[] = {open_tcp_pair(), open_unix_pair(SOCK_STREAM), open_pipe_pair()};

    for (int i = 0; i < COUNT(pairs); i++) {
        char buffer[16] = "";

        write_string(pairs[i].peer, "hello");
        CHECK_EQ(st_netfd_close(pairs[i].peer), 0);
        CHECK_EQ(st_read(pairs[i].local, buffer, sizeof buffer, TEST_TIMEOUT_US), 5);
        CHECK(strcmp(buffer, "hello") == 0);
        CHECK_EQ(st_read(pairs[i].local, buffer, sizeof buffer, TEST_TIMEOUT_US), 0);
        CHECK_EQ(st_read(pairs[i].local, buffer, sizeof buffer, TEST_TIMEOUT_US), 0);
    }
}

TEST(a_waiting_reader_wakes_for_data_and_for_eof)
{
    const struct pair pairs[] = {open_tcp_pair(), open_unix_pair(SOCK_STREAM), open_pipe_pair()};

    for (int i = 0; i < COUNT(pairs); i++) {
        st_thread_t reader = spawn_and_run(read_byte, pairs[i].local);

        write_string(pairs[i].peer, "x");
        CHECK_EQ(join(reader), 'x');
        reader = spawn_and_run(read_byte, pairs[i].local);
        CHECK_EQ(st_netfd_close(pairs[i].peer), 0);
        CHECK_EQ(join(reader), 0);
    }
}

TEST(write_sends_everything_however_often_it_must_wait)
{
    const struct pair pairs[] = {open_tcp_pair(), open_unix_pair(SOCK_STREAM), open_pipe_pair()};

    make_payload();
    for (int i = 0; i < COUNT(pairs); i++) {
        st_thread_t reader = spawn(receive_payload, pairs[i].local);

        send_payload(pairs[i].peer);
        join(reader);
    }
}

static void check_writev(int count)
{
    static struct iovec iovecs[IOV_MAX], original[IOV_MAX];
    const struct pair pairs[] = {open_unix_pair(SOCK_STREAM), open_pipe_pair()};

    split_buffer(iovecs, count, sent, (uint64_t)count);
    memcpy(original, iovecs, sizeof iovecs);
    for (int i = 0; i < COUNT(pairs); i++) {
        st_thread_t reader = spawn(receive_payload, pairs[i].local);

        CHECK_EQ(st_writev(pairs[i].peer, iovecs, count, TEST_TIMEOUT_US), PAYLOAD_SIZE);
        CHECK(memcmp(original, iovecs, sizeof iovecs) == 0);
        join(reader);
    }
}

TEST(writev_sends_everything_and_does_not_modify_the_vector)
{
    make_payload();
    check_writev(1);
    check_writev(17);
    check_writev(IOV_MAX);
}

TEST(the_resid_calls_consume_whole_vectors)
{
    static struct iovec iovecs[IOV_MAX];
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    struct iovec *remaining_iovecs = iovecs;
    int count = COUNT(iovecs);

    make_payload();
    split_buffer(iovecs, count, received, 1);
    st_thread_t peer = spawn(send_payload, pair.peer);
    CHECK_EQ(st_readv_resid(pair.local, &remaining_iovecs, &count, TEST_TIMEOUT_US), 0);
    CHECK(count == 0 && remaining_iovecs == iovecs + COUNT(iovecs));
    CHECK(memcmp(sent, received, PAYLOAD_SIZE) == 0);
    join(peer);

    remaining_iovecs = iovecs;
    count = COUNT(iovecs);
    split_buffer(iovecs, count, sent, 2);
    peer = spawn(receive_payload, pair.local);
    CHECK_EQ(st_writev_resid(pair.peer, &remaining_iovecs, &count, TEST_TIMEOUT_US), 0);
    CHECK(count == 0 && remaining_iovecs == iovecs + COUNT(iovecs));
    join(peer);
}

TEST(readv_scatters_what_has_arrived)
{
    const struct pair pairs[] = {open_unix_pair(SOCK_STREAM), open_pipe_pair()};

    for (int i = 0; i < COUNT(pairs); i++) {
        char head[3] = "", tail[8] = "";
        const struct iovec iovecs[] = {{head, 2}, {nullptr, 0}, {tail, sizeof tail}};

        write_string(pairs[i].peer, "hello");
        CHECK_EQ(st_readv(pairs[i].local, iovecs, COUNT(iovecs), TEST_TIMEOUT_US), 5);
        CHECK(strcmp(head, "he") == 0 && strcmp(tail, "llo") == 0);
    }
}

TEST(read_fully_is_short_only_at_eof)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    char buffer[8];

    write_string(pair.peer, "abc");
    CHECK_FAILS(st_read_fully(pair.local, buffer, sizeof buffer, MILLISECOND), ETIME);
    write_string(pair.peer, "de");
    CHECK_EQ(st_netfd_close(pair.peer), 0);
    CHECK_EQ(st_read_fully(pair.local, buffer, sizeof buffer, TEST_TIMEOUT_US), 2);
}

TEST(read_resid_reports_the_remaining_size_after_a_timeout_and_at_eof)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    char buffer[8] = "";
    size_t remaining_size = sizeof buffer;

    write_string(pair.peer, "abc");
    CHECK_FAILS(st_read_resid(pair.local, buffer, &remaining_size, MILLISECOND), ETIME);
    CHECK_EQ(remaining_size, 5);
    write_string(pair.peer, "de");
    CHECK_EQ(st_netfd_close(pair.peer), 0);
    CHECK_EQ(st_read_resid(pair.local, buffer + 3, &remaining_size, TEST_TIMEOUT_US), 0);
    CHECK_EQ(remaining_size, 3);
    CHECK(strcmp(buffer, "abcde") == 0);
}

TEST(readv_resid_describes_what_remains)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    char buffer[10] = "";
    struct iovec iovecs[] = {{buffer, 2}, {buffer + 2, 4}, {buffer + 6, 3}},
                 *remaining_iovecs = iovecs;
    int count = COUNT(iovecs);

    write_string(pair.peer, "abc");
    CHECK_FAILS(st_readv_resid(pair.local, &remaining_iovecs, &count, MILLISECOND), ETIME);
    CHECK(remaining_iovecs == iovecs + 1 && count == 2);
    CHECK(iovecs[0].iov_base == buffer + 2 && iovecs[0].iov_len == 0);
    CHECK(iovecs[1].iov_base == buffer + 3 && iovecs[1].iov_len == 3);

    write_string(pair.peer, "def");
    CHECK_EQ(st_netfd_close(pair.peer), 0);
    CHECK_EQ(st_readv_resid(pair.local, &remaining_iovecs, &count, TEST_TIMEOUT_US), 0);
    CHECK(remaining_iovecs == iovecs + 2 && count == 1 && remaining_iovecs->iov_len == 3);
    CHECK(strcmp(buffer, "abcdef") == 0);
}

TEST(a_write_that_timed_out_can_be_resumed)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    struct iovec iovecs[100], *remaining_iovecs = iovecs;
    int count = COUNT(iovecs);
    size_t remaining_size = PAYLOAD_SIZE;

    make_payload();
    CHECK_FAILS(st_write_resid(pair.peer, sent, &remaining_size, MILLISECOND), ETIME);
    CHECK(0 < remaining_size && remaining_size < PAYLOAD_SIZE);
    st_thread_t reader = spawn(receive_payload, pair.local);
    CHECK_EQ(st_write_resid(pair.peer, sent + PAYLOAD_SIZE - remaining_size, &remaining_size,
                            TEST_TIMEOUT_US),
             0);
    CHECK_EQ(remaining_size, 0);
    join(reader);

    split_buffer(iovecs, count, sent, 3);
    CHECK_FAILS(st_writev_resid(pair.peer, &remaining_iovecs, &count, MILLISECOND), ETIME);
    CHECK(count > 0 && remaining_iovecs + count == iovecs + COUNT(iovecs));
    reader = spawn(receive_payload, pair.local);
    CHECK_EQ(st_writev_resid(pair.peer, &remaining_iovecs, &count, TEST_TIMEOUT_US), 0);
    join(reader);
}

TEST(a_partial_write_is_a_failure)
{
    CHECK_FAILS(st_write(open_pipe_pair().peer, sent, PAYLOAD_SIZE, MILLISECOND), ETIME);
    CHECK_FAILS(
        st_writev(open_pipe_pair().peer, &(struct iovec){sent, PAYLOAD_SIZE}, 1, MILLISECOND),
        ETIME);
}

TEST(empty_transfers_return_at_once)
{
    const struct pair pairs[] = {open_tcp_pair(), open_unix_pair(SOCK_STREAM), open_pipe_pair()};
    const struct iovec empty[] = {{sent, 0}, {sent, 0}};

    for (int i = 0; i < COUNT(pairs); i++) {
        CHECK_EQ(st_write(pairs[i].peer, sent, 0, SECOND), 0);
        CHECK_EQ(st_writev(pairs[i].peer, empty, 0, SECOND), 0);
        CHECK_EQ(st_writev(pairs[i].peer, empty, 2, SECOND), 0);
        CHECK_EQ(st_read_fully(pairs[i].local, received, 0, SECOND), 0);
        CHECK_EQ(st_readv(pairs[i].local, empty, 2, SECOND), 0);
        CHECK_EQ(st_read(pairs[i].local, received, 0, SECOND), 0);
    }
}

static void *write_a_byte(void *fd)
{
    return encode_result(st_write(fd, "w", 1, TEST_TIMEOUT_US));
}

TEST(a_writer_gets_epipe_when_the_reader_closes)
{
    const struct pair pairs[] = {open_unix_pair(SOCK_STREAM), open_pipe_pair()};

    for (int i = 0; i < COUNT(pairs); i++) {
        fill_send_buffer(pairs[i].peer);
        st_thread_t writer = spawn_and_run(write_a_byte, pairs[i].peer);
        CHECK_EQ(st_netfd_close(pairs[i].local), 0);
        CHECK_EQ(join(writer), -EPIPE);
    }
}

TEST(a_reset_wakes_the_reader_with_econnreset)
{
    const struct pair pair = open_tcp_pair();
    const struct linger linger = {.l_onoff = 1};
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    CHECK_EQ(setsockopt(st_netfd_fileno(pair.peer), SOL_SOCKET, SO_LINGER, &linger, sizeof linger),
             0);
    CHECK_EQ(st_netfd_close(pair.peer), 0);
    CHECK_EQ(join(reader), -ECONNRESET);
}

TEST(many_readers_and_writers_wait_on_one_descriptor)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    const size_t queued_size = fill_send_buffer(pair.local);
    st_thread_t readers[5], writers[5];

    for (int i = 0; i < 5; i++) {
        readers[i] = spawn_and_run(read_byte, pair.local);
        writers[i] = spawn_and_run(write_a_byte, pair.local);
    }
    write_string(pair.peer, "a");
    CHECK_EQ(join(readers[0]), 'a');
    discard_bytes(pair.peer, queued_size + 5);
    write_string(pair.peer, "bbbb");
    for (int i = 0; i < 5; i++) {
        CHECK_EQ(join(writers[i]), 1);
        CHECK(i == 0 || join(readers[i]) == 'b');
    }
}

TEST(a_reader_that_times_out_leaves_the_others_waiting)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    CHECK_FAILS(st_read(pair.local, received, 1, MILLISECOND), ETIME);
    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
}

TEST(data_that_follows_a_short_read_is_read_with_any_timeout)
{
    const struct pair pair = open_tcp_pair();
    const st_utime_t timeouts[] = {TEST_TIMEOUT_US, ST_UTIME_NO_WAIT, 1, ST_UTIME_NO_TIMEOUT, 1};

    for (int i = 0; i < COUNT(timeouts); i++) {
        write_string(pair.peer, "abc");
        block_until(pair.local, POLLIN);
        CHECK_EQ(st_read(pair.local, received, 100, timeouts[i]), 3);
    }
}

TEST(the_program_may_read_and_write_the_descriptor_itself)
{
    const struct pair pair = open_tcp_pair();
    const int osfd = st_netfd_fileno(pair.local);

    for (int i = 0; i < 3; i++) {
        CHECK_FAILS(read(osfd, received, 100), EAGAIN);
        CHECK_EQ(write(st_netfd_fileno(pair.peer), "abcd", 4), 4);
        CHECK_EQ(st_netfd_poll(pair.local, POLLIN, TEST_TIMEOUT_US), 0);
        CHECK_EQ(read(osfd, received, 1), 1);
        CHECK_EQ(st_netfd_poll(pair.local, POLLIN, TEST_TIMEOUT_US), 0);
        CHECK_EQ(st_read(pair.local, received, 100, TEST_TIMEOUT_US), 3);
        CHECK_FAILS(st_netfd_poll(pair.local, POLLIN, MILLISECOND), ETIME);
    }
}

static void *read_and_reply(void *fd)
{
    char buffer[64];

    for (ssize_t received_size;
         (received_size = st_read(fd, buffer, sizeof buffer, TEST_TIMEOUT_US)) != 0;)
        CHECK_EQ(st_write(fd, buffer, (size_t)received_size, TEST_TIMEOUT_US), received_size);
    return encode_result(st_netfd_close(fd));
}

TEST(hundreds_of_descriptors_become_ready_at_once)
{
    static struct pair pairs[400];
    static st_thread_t servers[COUNT(pairs)];

    for (int i = 0; i < COUNT(pairs); i++) {
        pairs[i] = open_unix_pair(SOCK_STREAM);
        servers[i] = spawn_and_run(read_and_reply, pairs[i].local);
    }
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < COUNT(pairs); i++)
            write_string(pairs[i].peer, (char[]){(char)('a' + (i + round) % 26), '\0'});
        for (int i = 0; i < COUNT(pairs); i++)
            CHECK_EQ(read_byte(pairs[i].peer), 'a' + (i + round) % 26);
    }
    for (int i = 0; i < COUNT(pairs); i++) {
        CHECK_EQ(st_netfd_close(pairs[i].peer), 0);
        CHECK_EQ(join(servers[i]), 0);
    }
}
