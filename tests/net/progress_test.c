/* Write timeouts measure the time without progress by the peer. */
#include "net.h"

#include "../../net/stream.h"
#include "core/write_progress.h"

/*
 * A socket becomes writable when a third (TCP) or three quarters (Unix) of its send buffer are
 * free. The slow reader needs longer than WRITE_TIMEOUT_US for that.
 */
constexpr st_utime_t WRITE_TIMEOUT_US = SECOND;
constexpr int SLOW_READ_COUNT = 30;
constexpr st_utime_t SLOW_READ_INTERVAL_US = 50 * MILLISECOND;
constexpr size_t TCP_READ_SIZE = 8 * KIB;
constexpr size_t UNIX_READ_SIZE = 4 * KIB;
constexpr size_t PIPE_READ_SIZE = 64;

static char payload[8 * MIB];

struct reader {
    st_netfd_t fd;
    size_t slow_read_size;
    size_t total_size;
};

/* Reads slowly for longer than WRITE_TIMEOUT_US, then the rest of `total_size` at full speed. */
static void *read_slowly(void *arg)
{
    const struct reader *const reader = arg;

    for (int i = 0; i < SLOW_READ_COUNT; i++) {
        discard_bytes(reader->fd, reader->slow_read_size);
        st_usleep(SLOW_READ_INTERVAL_US);
    }
    discard_bytes(reader->fd, reader->total_size - SLOW_READ_COUNT * reader->slow_read_size);
    return nullptr;
}

/* Returns a connection whose peer has a small receive window, and so reopens it often. */
static struct pair open_small_window_pair(void)
{
    struct sockaddr_in address;
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address);

    OK(setsockopt(st_netfd_fileno(listener), SOL_SOCKET, SO_RCVBUF, &(int){16 * KIB}, sizeof(int)));
    OK(listen(st_netfd_fileno(listener), 1));

    st_netfd_t local_end = connect_to(&address),
               peer_end = st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US);

    OK(st_netfd_close(listener));
    return (struct pair){local_end, peer_end};
}

static void check_stream_write(struct pair pair, size_t slow_read_size)
{
    struct reader reader = {pair.peer, slow_read_size, sizeof payload};
    st_thread_t thread = spawn(read_slowly, &reader);
    st_stream_t stream = st_stream_new(pair.local);

    CHECK_EQ(st_stream_write(stream, payload, sizeof payload, WRITE_TIMEOUT_US), sizeof payload);
    join(thread);
    abort_and_close(stream);
}

TEST(a_stream_write_outlasts_its_timeout_for_a_slow_tcp_reader)
{
    check_stream_write(open_small_window_pair(), TCP_READ_SIZE);
}

TEST(a_stream_write_outlasts_its_timeout_for_a_slow_unix_socket_reader)
{
    check_stream_write(open_unix_pair(SOCK_STREAM), UNIX_READ_SIZE);
}

TEST(a_stream_write_outlasts_its_timeout_for_a_slow_pipe_reader)
{
    int ends[2];

    OK(pipe(ends));
    check_stream_write((struct pair){st_netfd_open(ends[1]), st_netfd_open(ends[0])},
                       PIPE_READ_SIZE);
}

TEST(sendfile_outlasts_its_timeout_for_a_slow_reader)
{
    const struct pair pair = open_small_window_pair();
    struct reader reader = {pair.peer, TCP_READ_SIZE, sizeof payload};
    st_stream_t stream = st_stream_new(pair.local);
    FILE *const file = tmpfile();

    CHECK(file);
    OK(ftruncate(fileno(file), sizeof payload));

    st_thread_t thread = spawn(read_slowly, &reader);

    CHECK_EQ(st_stream_sendfile(stream, fileno(file), 0, ST_UNLIMITED, WRITE_TIMEOUT_US),
             sizeof payload);
    join(thread);
    abort_and_close(stream);
    fclose(file);
}

TEST(st_write_outlasts_its_timeout_for_a_slow_reader)
{
    const struct pair pair = open_small_window_pair();
    struct reader reader = {pair.peer, TCP_READ_SIZE, sizeof payload};
    st_thread_t thread = spawn(read_slowly, &reader);

    CHECK_EQ(st_write(pair.local, payload, sizeof payload, WRITE_TIMEOUT_US), sizeof payload);
    join(thread);
    close_pair(pair);
}

TEST(a_server_closes_only_after_a_slow_reader_has_the_tail)
{
    const struct pair pair = open_small_window_pair();
    struct reader reader = {pair.peer, TCP_READ_SIZE, fill_send_buffer(pair.local) + 4};
    st_thread_t thread = spawn(read_slowly, &reader);
    st_stream_t stream = st_stream_new(pair.local);

    write_text(stream, "tail");
    OK(st__stream_finish(stream, WRITE_TIMEOUT_US));
    CHECK_OP(st__get_queued_size(pair.local), <=, 1);
    st__stream_free(stream, false);
    join(thread);
}

TEST(a_deadline_ends_a_write_despite_progress)
{
    const struct pair pair = open_small_window_pair();
    struct reader reader = {pair.peer, TCP_READ_SIZE, sizeof payload};
    st_stream_t stream = st_stream_new(pair.local);

    spawn(read_slowly, &reader);
    OK(st_stream_deadline(stream, POLLOUT, 300 * MILLISECOND));
    CHECK_FAILS(st_stream_write(stream, payload, sizeof payload, WRITE_TIMEOUT_US), ETIME);
}

TEST(a_peer_that_reads_nothing_costs_a_flush_and_a_server_close_one_timeout)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    const int64_t start_time = get_monotonic_time();

    fill_send_buffer(st_stream_netfd(s.local));
    write_text(s.local, "tail");
    CHECK_FAILS(st_stream_flush(s.local, 200 * MILLISECOND), ETIME);
    CHECK_OP(get_monotonic_time() - start_time, >=, 200 * MILLISECOND);

    st_thread_t other_thread = spawn(trace_letter, AS_POINTER('b'));

    CHECK_FAILS(st__stream_finish(s.local, 200 * MILLISECOND), ETIME);
    CHECK_TRACE("");
    join(other_thread);
    abort_and_close_both(s);
}

TEST(st_write_times_out_if_the_peer_reads_nothing)
{
    const struct pair pair = open_tcp_pair();

    fill_send_buffer(pair.local);
    CHECK_FAILS(st_write(pair.local, payload, sizeof payload, WRITE_TIMEOUT_US), ETIME);
    close_pair(pair);
}
