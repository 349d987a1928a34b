/* Reading and writing streams. */
#include "net.h"

#include <fcntl.h>
#include <netinet/tcp.h>

static bool has_input(st_stream_t stream)
{
    return poll(&(struct pollfd){st_netfd_fileno(st_stream_netfd(stream)), POLLIN, 0}, 1, 0) == 1;
}

/* ---- Reading ---- */

TEST(peeking_shows_input_until_it_is_consumed)
{
    const struct streams s = open_streams(open_tcp_pair());
    const char *data;

    OK(st_stream_peek(s.local, &data, 0, TEST_TIMEOUT_US));
    write_and_flush(s.peer, "abc");
    CHECK_EQ(st_stream_peek(s.local, &data, 1, TEST_TIMEOUT_US), 3);
    CHECK_FAILS(st_stream_peek(s.local, &data, 4, MILLISECOND), ETIME);
    write_and_flush(s.peer, "de");
    CHECK_EQ(st_stream_peek(s.local, &data, 4, TEST_TIMEOUT_US), 5);
    CHECK(memcmp(data, "abcde", 5) == 0);
    CHECK_FAILS(st_stream_consume(s.local, 6), EINVAL);
    OK(st_stream_consume(s.local, 2));
    OK(st_stream_shutdown(s.peer, TEST_TIMEOUT_US));
    CHECK_EQ(st_stream_peek(s.local, &data, 100, TEST_TIMEOUT_US), 3);
    expect_text(s.local, "cde");
    expect_eof(s.local);
    OK(st_stream_close(s.local, TEST_TIMEOUT_US));
    OK(st_stream_close(s.peer, TEST_TIMEOUT_US));
}

TEST(lines_are_read_to_their_delimiter_within_a_limit)
{
    const struct streams s = open_streams(open_tcp_pair());
    char line[8];

    CHECK_EQ(st_stream_write(s.peer, "a\nb\r\n123456\n1234567\nx\0tail", 26, TEST_TIMEOUT_US), 26);
    OK(st_stream_shutdown(s.peer, TEST_TIMEOUT_US));
    CHECK_EQ(st_stream_read_until(s.local, line, sizeof line, "\r\n", TEST_TIMEOUT_US), 5);
    CHECK_TEXT(line, "a\nb\r\n");
    CHECK_EQ(st_stream_read_until(s.local, line, sizeof line, "\n", TEST_TIMEOUT_US), 7);
    CHECK_FAILS(st_stream_read_until(s.local, line, sizeof line, "\n", TEST_TIMEOUT_US), EMSGSIZE);
    expect_text(s.local, "1234567\n");
    CHECK_EQ(st_stream_read_until(s.local, line, sizeof line, "", TEST_TIMEOUT_US), 2);
    CHECK_FAILS(st_stream_read_until(s.local, line, sizeof line, "\n", TEST_TIMEOUT_US), ENODATA);
    CHECK_FAILS(st_stream_read_exactly(s.local, line, 5, TEST_TIMEOUT_US), ENODATA);
    expect_text(s.local, "tail");
    OK(st_stream_read_until(s.local, line, sizeof line, "\n", TEST_TIMEOUT_US));
    OK(st_stream_read_exactly(s.local, line, 5, TEST_TIMEOUT_US));
    abort_and_close_both(s);
}

TEST(a_delimiter_may_be_split_between_reads)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    char head[32];

    for (const char *next = "\na\r\n\rb\r\n\r"; *next; next++) {
        write_and_flush(s.peer, (char[]){*next, '\0'});
        CHECK_FAILS(st_stream_read_until(s.local, head, sizeof head, "\r\n\r\n", 0), ETIME);
    }
    write_and_flush(s.peer, "\nbody");
    CHECK_EQ(st_stream_read_until(s.local, head, sizeof head, "\r\n\r\n", TEST_TIMEOUT_US), 10);
    expect_text(s.local, "body");
    abort_and_close_both(s);
}

TEST(a_large_read_that_fails_consumes_nothing)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    char *const sent = create_random_bytes(60000, 1), *const received = malloc(70000);

    CHECK_EQ(st_stream_write(s.peer, sent, 40000, TEST_TIMEOUT_US), 40000);
    CHECK_FAILS(st_stream_read_exactly(s.local, received, 60000, MILLISECOND), ETIME);
    CHECK_EQ(st_stream_write(s.peer, sent + 40000, 20000, TEST_TIMEOUT_US), 20000);
    OK(st_stream_shutdown(s.peer, TEST_TIMEOUT_US));
    CHECK_FAILS(st_stream_read_exactly(s.local, received, 70000, TEST_TIMEOUT_US), ENODATA);
    expect_bytes(s.local, sent, 60000);
    OK(st_stream_read_exactly(s.local, received, 70000, TEST_TIMEOUT_US));
    free(sent);
    free(received);
    abort_and_close_both(s);
}

static void *write_slowly(void *stream)
{
    while (st_usleep(MILLISECOND) == 0)
        write_and_flush(stream, "x");
    return nullptr;
}

TEST(a_deadline_bounds_a_slow_sender)
{
    const struct streams s = open_streams(open_tcp_pair());
    st_thread_t sender = spawn(write_slowly, s.peer);
    const int64_t start = get_monotonic_time();
    static char line[100000];

    OK(st_stream_deadline(s.local, POLLIN, 30 * MILLISECOND));
    CHECK_FAILS(st_stream_read_until(s.local, line, sizeof line, "\n", ST_UTIME_NO_TIMEOUT), ETIME);
    CHECK_OP(get_monotonic_time() - start, >=, 30 * MILLISECOND);
    write_and_flush(s.local, "too slow");
    expect_text(s.peer, "too slow");
    OK(st_stream_deadline(s.local, POLLIN, ST_UTIME_NO_TIMEOUT));
    expect_text(s.local, "xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx");
    st_thread_interrupt(sender);
    join(sender);
    abort_and_close_both(s);
}

TEST(available_input_is_read_and_an_interrupt_stays_pending)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));

    write_and_flush(s.peer, "a");
    expect_text(s.local, "a");
    write_and_flush(s.peer, "b");
    st_thread_interrupt(st_thread_self());
    expect_text(s.local, "b");
    CHECK_EQ((intptr_t)read_one_byte(s.local), -EINTR);
    abort_and_close_both(s);
}

TEST(a_reader_whose_input_is_always_ready_yields)
{
    st_stream_t zeros = st_stream_new(st_open("/dev/zero", O_RDONLY, 0));
    static char block[16 * KIB];

    spawn(trace_letter, AS_POINTER('a'));
    for (int i = 0; i < 100; i++)
        CHECK_EQ(st_stream_read(zeros, block, sizeof block, TEST_TIMEOUT_US), sizeof block);
    CHECK_TRACE("a");
    OK(st_stream_close(zeros, TEST_TIMEOUT_US));
}

/* ---- Writing ---- */

TEST(replies_are_buffered_until_a_read_waits)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    char line[8];

    write_and_flush(s.peer, "1\n2\n3\n");
    for (int i = 0; i < 3; i++) {
        CHECK_EQ(st_stream_read_until(s.local, line, sizeof line, "\n", TEST_TIMEOUT_US), 2);
        write_text(s.local, line);
        CHECK(!has_input(s.peer));
    }
    CHECK_FAILS(st_stream_read_until(s.local, line, sizeof line, "\n", 0), ETIME);
    CHECK_EQ(st_stream_read(s.peer, line, sizeof line, 0), 6);
    abort_and_close_both(s);
}

TEST(st_stream_new_sets_tcp_nodelay)
{
    const struct pair pair = open_tcp_pair();
    const int osfd = st_netfd_fileno(pair.local);
    int no_delay = 0;

    OK(setsockopt(osfd, IPPROTO_TCP, TCP_NODELAY, &no_delay, sizeof no_delay));

    const struct streams s = open_streams(pair);

    OK(getsockopt(osfd, IPPROTO_TCP, TCP_NODELAY, &no_delay, &(socklen_t){sizeof no_delay}));
    CHECK(no_delay);
    abort_and_close_both(s);
}

TEST(output_is_formatted_in_place)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    char *const large = create_random_bytes(50000, 2), *reservation;

    write_text(s.local, "n=");
    CHECK((reservation = st_stream_reserve(s.local, 20, TEST_TIMEOUT_US)));
    CHECK_FAILS(st_stream_read(s.local, large, 1, 0), ETIME); /* which flushes */
    CHECK_FAILS(st_stream_commit(s.local, 21), EINVAL);
    OK(st_stream_commit(s.local, (size_t)snprintf(reservation, 20, "%d;", 42)));
    CHECK_FAILS(st_stream_commit(s.local, 1), EINVAL);
    CHECK((reservation = st_stream_reserve(s.local, 50000, TEST_TIMEOUT_US)));
    memcpy(reservation, large, 50000);
    OK(st_stream_commit(s.local, 50000));
    OK(st_stream_flush(s.local, TEST_TIMEOUT_US));
    expect_text(s.peer, "n=42;");
    expect_bytes(s.peer, large, 50000);
    free(large);
    abort_and_close_both(s);
}

enum { TRAFFIC_SIZE = 3 * MIB };

struct traffic {
    st_stream_t stream;
    const char *bytes;
    uint64_t seed;
};

static size_t get_random_size(uint64_t *seed, size_t max_size)
{
    const size_t size = get_random_below(seed, 1 << get_random_below(seed, 18));

    return size < max_size ? size : max_size;
}

static void *write_randomly(void *arg)
{
    struct traffic t = *(struct traffic *)arg;
    struct iovec *const iov = calloc(2000, sizeof *iov);

    for (size_t done = 0, size; done < TRAFFIC_SIZE; done += size) {
        const uint64_t method = get_random_below(&t.seed, 4);
        char *reservation;

        size = get_random_size(&t.seed, TRAFFIC_SIZE - done);
        if (method == 0) {
            CHECK_EQ(st_stream_write(t.stream, t.bytes + done, size, TEST_TIMEOUT_US), size);
        } else if (method == 1) {
            CHECK((reservation = st_stream_reserve(t.stream, size + 3, TEST_TIMEOUT_US)));
            memcpy(reservation, t.bytes + done, size);
            OK(st_stream_commit(t.stream, size));
        } else {
            const size_t count = 1 + get_random_size(&t.seed, 1999);

            for (size_t i = 0; i < count; i++)
                iov[i] = (struct iovec){(char *)t.bytes + done + size * i / count,
                                        size * (i + 1) / count - size * i / count};
            CHECK_EQ(st_stream_writev(t.stream, iov, (int)count, TEST_TIMEOUT_US), size);
        }
        if (get_random_below(&t.seed, 8) == 0)
            st_usleep(0);
    }
    free(iov);
    return encode_result(st_stream_shutdown(t.stream, TEST_TIMEOUT_US));
}

static void *read_randomly(void *arg)
{
    struct traffic t = *(struct traffic *)arg;
    char *const buf = malloc(TRAFFIC_SIZE + 1);

    for (size_t done = 0; done < TRAFFIC_SIZE;) {
        const size_t size = 1 + get_random_size(&t.seed, TRAFFIC_SIZE - done - 1);
        const uint64_t method = get_random_below(&t.seed, 4);
        const char *data = buf;
        const ssize_t received =
            method == 0   ? st_stream_read(t.stream, buf, size, TEST_TIMEOUT_US)
            : method == 1 ? st_stream_read_exactly(t.stream, buf, size, TEST_TIMEOUT_US)
            : method == 2 ? st_stream_peek(t.stream, &data, size, TEST_TIMEOUT_US)
                          : st_stream_read_until(t.stream, buf, size + 1, "\n", TEST_TIMEOUT_US);

        if (received < 0 && method == 3 && errno == EMSGSIZE)
            continue;
        CHECK_OP(received, >=, method == 1 || method == 2 ? size : 1);
        CHECK(memcmp(data, t.bytes + done, (size_t)received) == 0);
        if (method == 2)
            OK(st_stream_consume(t.stream, size));
        done += method == 2 ? size : (size_t)received;
    }
    expect_eof(t.stream);
    free(buf);
    return nullptr;
}

TEST(bytes_survive_any_mix_of_calls_by_a_reader_and_a_writer_at_each_end)
{
    for (uint64_t seed = 1; seed <= 4; seed++) {
        const struct streams s =
            open_streams(seed % 2 ? open_tcp_pair() : open_unix_pair(SOCK_STREAM));
        char *const bytes = create_random_bytes(TRAFFIC_SIZE, seed);
        struct traffic local_end = {s.local, bytes, seed}, peer_end = {s.peer, bytes, ~seed};
        st_thread_t threads[] = {spawn(write_randomly, &local_end),
                                 spawn(read_randomly, &local_end), spawn(write_randomly, &peer_end),
                                 spawn(read_randomly, &peer_end)};

        shrink_send_buffer(s.local);
        if (seed > 2)
            attach_scramblers(s);
        for (int i = 0; i < COUNT(threads); i++)
            OK(join(threads[i]));
        OK(st_stream_close(s.local, TEST_TIMEOUT_US));
        OK(st_stream_close(s.peer, TEST_TIMEOUT_US));
        free(bytes);
    }
}

TEST(a_read_continues_while_its_flush_is_blocked)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    const size_t queued_size = fill_send_buffer(st_stream_netfd(s.local));

    write_text(s.local, "last");
    write_and_flush(s.peer, "a");
    expect_text(s.local, "a");

    st_thread_t reader = spawn_and_run(read_one_byte, s.local);

    discard_bytes(st_stream_netfd(s.peer), queued_size);
    expect_text(s.peer, "last");
    write_and_flush(s.peer, "b");
    CHECK_EQ(join(reader), 1);
    abort_and_close_both(s);
}

TEST(a_flush_that_times_out_can_be_repeated_and_a_write_cannot)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    const size_t queued_size = fill_send_buffer(st_stream_netfd(s.local));
    static char large[4 * MIB];

    write_text(s.local, "kept");
    CHECK_FAILS(st_stream_flush(s.local, MILLISECOND), ETIME);
    discard_bytes(st_stream_netfd(s.peer), queued_size);
    OK(st_stream_flush(s.local, TEST_TIMEOUT_US));
    expect_text(s.peer, "kept");
    OK(st_stream_deadline(s.local, POLLOUT, MILLISECOND));
    CHECK_FAILS(st_stream_write(s.local, large, sizeof large, ST_UTIME_NO_TIMEOUT), ETIME);
    CHECK_FAILS(st_stream_write(s.local, "x", 1, TEST_TIMEOUT_US), EPIPE);
    CHECK_FAILS(st_stream_close(s.local, TEST_TIMEOUT_US), EPIPE);
    abort_and_close(s.peer);
}

/* ---- Descriptor types and invalid arguments ---- */

TEST(a_pipe_makes_a_stream_and_a_datagram_socket_does_not)
{
    const struct streams s = open_streams(open_pipe_pair());
    const struct pair messages = open_unix_pair(SOCK_DGRAM);

    write_text(s.peer, "through a pipe");
    CHECK_FAILS(st_stream_shutdown(s.peer, TEST_TIMEOUT_US), ENOTSOCK);
    OK(st_stream_close(s.peer, TEST_TIMEOUT_US));
    expect_text(s.local, "through a pipe");
    expect_eof(s.local);
    OK(st_stream_close(s.local, TEST_TIMEOUT_US));
    CHECK_NULL(st_stream_new(messages.local), EINVAL);
    close_pair(messages);
}

static void *use_from_other_os_thread(void *stream)
{
    CHECK_EQ((intptr_t)read_one_byte(stream), -EPERM);
    CHECK_FAILS(st_stream_write(stream, "x", 1, 0), EPERM);
    CHECK_FAILS(st_stream_close(stream, 0), EPERM);
    return nullptr;
}

TEST(misuse_is_an_error)
{
    const struct streams s = open_streams(open_tcp_pair());
    char buf[4];

    CHECK_NULL(st_stream_new(nullptr), EBADF);
    CHECK_FAILS(st_stream_read(nullptr, buf, 1, 0), EINVAL);
    CHECK_FAILS(st_stream_close(nullptr, 0), EINVAL);
    CHECK_FAILS(st_stream_read(s.local, nullptr, 1, 0), EINVAL);
    CHECK_FAILS(st_stream_read_until(s.local, buf, 0, "\n", 0), EINVAL);
    CHECK_FAILS(st_stream_peek(s.local, nullptr, 1, 0), EINVAL);
    CHECK_FAILS(st_stream_write(s.local, buf, (size_t)-1, 0), EINVAL);
    CHECK_FAILS(st_stream_writev(s.local, nullptr, 1, 0), EINVAL);
    CHECK_NULL(st_stream_reserve(s.local, (size_t)-1, 0), ENOMEM);
    CHECK_FAILS(st_stream_deadline(s.local, POLLPRI, 0), EINVAL);
    run_on_os_thread(use_from_other_os_thread, s.local);
    write_and_flush(s.local, "intact");
    expect_text(s.peer, "intact");
    abort_and_close_both(s);
}
