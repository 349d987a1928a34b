/* The proxy example without TLS. The test is both its client and its upstream server. */
#include "../net/net.h"

#include <signal.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

static pid_t proxy;
static FILE *proxy_log;
static st_netfd_t listener;
static char address[256];

/* Reads log lines until one contains `text`, and stores the remainder of that line in `rest`. */
static void wait_for_log(const char *text, char rest[256])
{
    char line[256];

    do
        CHECK(fgets(line, sizeof line, proxy_log));
    while (!strstr(line, text));
    snprintf(rest, 256, "%s", strstr(line, text) + strlen(text));
}

static void start_proxy(const char *options)
{
    char command[512], target[ST_ADDRESS_TEXT_SIZE];
    int output[2];

    listener = listen_on_loopback(0, target);
    snprintf(command, sizeof command,
             "exec $EMULATOR \"${BUILD:-build}\"/examples/proxy %s --to %s 127.0.0.1:0 2>&1",
             options, target);
    CHECK(pipe(output) == 0 && (proxy = fork()) >= 0);
    if (proxy == 0) {
        if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && dup2(output[1], STDOUT_FILENO) >= 0)
            execlp("sh", "sh", "-c", command, (char *)nullptr);
        _exit(127);
    }
    close(output[1]);
    CHECK((proxy_log = fdopen(output[0], "r")));
    wait_for_log("listening on ", address);
}

static void stop_proxy(void)
{
    kill(proxy, SIGTERM);
    CHECK_EQ(wait_for_child(proxy), 0);
}

static void check_byte_relayed(st_stream_t from, st_stream_t to, char byte)
{
    char received;

    CHECK(st_stream_write(from, &byte, 1, TEST_TIMEOUT_US) == 1 &&
          st_stream_flush(from, TEST_TIMEOUT_US) == 0);
    CHECK_EQ(st_stream_read(to, &received, 1, TEST_TIMEOUT_US), 1);
    CHECK_EQ(received, byte);
}

/* Stores the client's stream in streams[0], and the server's in streams[1]. */
static void connect_through(st_stream_t streams[2])
{
    streams[0] = dial_or_fail(address);
    CHECK((streams[1] = st_stream_new(st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US))));
    check_byte_relayed(streams[1], streams[0], 's');
    check_byte_relayed(streams[0], streams[1], 'c');
}

static void check_reset(st_stream_t stream)
{
    CHECK_FAILS(st_stream_read(stream, &(char){}, 1, TEST_TIMEOUT_US), ECONNRESET);
    st_stream_close(stream, TEST_TIMEOUT_US);
}

static void reset_stream(st_stream_t stream)
{
    st_stream_abort(stream);
    st_stream_close(stream, TEST_TIMEOUT_US);
}

static void close_both_directions(st_stream_t streams[2], int first)
{
    CHECK_EQ(st_stream_shutdown(streams[first], TEST_TIMEOUT_US), 0);
    expect_eof(streams[!first]);
    check_byte_relayed(streams[!first], streams[first], 'h');
    CHECK_EQ(st_stream_shutdown(streams[!first], TEST_TIMEOUT_US), 0);
    expect_eof(streams[first]);
    CHECK(st_stream_close(streams[0], TEST_TIMEOUT_US) == 0 &&
          st_stream_close(streams[1], TEST_TIMEOUT_US) == 0);
}

TEST(either_side_may_half_close)
{
    st_stream_t streams[2];

    start_proxy("");
    for (int first = 0; first < 2; first++) {
        connect_through(streams);
        close_both_directions(streams, first);
    }
    stop_proxy();
}

TEST(a_reset_is_forwarded_after_earlier_data)
{
    st_stream_t streams[2];
    char received;

    start_proxy("");
    for (int side = 0; side < 2; side++) {
        connect_through(streams);
        st_stream_write(streams[side], "x", 1, TEST_TIMEOUT_US);
        st_stream_flush(streams[side], TEST_TIMEOUT_US);
        reset_stream(streams[side]);
        CHECK_EQ(st_stream_read(streams[!side], &received, 1, TEST_TIMEOUT_US), 1);
        check_reset(streams[!side]);
    }
    stop_proxy();
}

TEST(a_reset_waits_for_a_slow_reader_to_get_what_came_before)
{
    static char bytes[300 * KIB]; /* more than the reader's socket takes unread */
    st_stream_t streams[2];

    start_proxy("");
    for (int side = 0; side < 2; side++) {
        connect_through(streams);
        CHECK_EQ(st_stream_write(streams[side], bytes, sizeof bytes, TEST_TIMEOUT_US),
                 sizeof bytes);
        for (int unsent = 1; unsent > 0; st_usleep(MILLISECOND))
            CHECK_EQ(ioctl(st_netfd_fileno(st_stream_netfd(streams[side])), TIOCOUTQ, &unsent), 0);
        reset_stream(streams[side]);
        st_usleep(100 * MILLISECOND);
        CHECK_EQ(st_stream_read_exactly(streams[!side], bytes, sizeof bytes, TEST_TIMEOUT_US),
                 sizeof bytes);
        check_reset(streams[!side]);
    }
    stop_proxy();
}

TEST(a_client_is_reset_if_the_server_is_down)
{
    char reason[256];

    start_proxy("");
    CHECK_EQ(shutdown(st_netfd_fileno(listener), SHUT_RD), 0);

    st_stream_t client = st_dial(address, TEST_TIMEOUT_US);

    if (client)
        check_reset(client);
    else
        CHECK_EQ(errno, ECONNRESET);
    wait_for_log("cannot reach 127.0.0.1:", reason);
    CHECK(strstr(reason, "refused"));
    stop_proxy();
}

/* Exceeds the socket buffers on the path. Each word of the data is its own offset. */
constexpr uint32_t BULK_SIZE = 32 * MIB;
constexpr uint32_t WORD_COUNT = 4096;

static void *write_bulk(void *stream)
{
    uint32_t words[WORD_COUNT];

    for (uint32_t offset = 0; offset < BULK_SIZE; offset += sizeof words) {
        for (uint32_t i = 0; i < WORD_COUNT; i++)
            words[i] = offset + 4 * i;
        CHECK_EQ(st_stream_write(stream, words, sizeof words, TEST_TIMEOUT_US), sizeof words);
    }
    return encode_result(st_stream_flush(stream, TEST_TIMEOUT_US));
}

static void *read_bulk(void *stream)
{
    uint32_t words[WORD_COUNT];

    for (uint32_t offset = 0; offset < BULK_SIZE; offset += sizeof words) {
        CHECK_EQ(st_stream_read_exactly(stream, words, sizeof words, TEST_TIMEOUT_US),
                 sizeof words);
        for (uint32_t i = 0; i < WORD_COUNT; i++)
            CHECK_EQ(words[i], offset + 4 * i);
    }
    return nullptr;
}

TEST(bulk_passes_both_ways_at_once)
{
    st_stream_t streams[2];

    start_proxy("");
    connect_through(streams);

    st_thread_t threads[] = {spawn(write_bulk, streams[0]), spawn(write_bulk, streams[1]),
                             spawn(read_bulk, streams[0]), spawn(read_bulk, streams[1])};

    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), 0);
    close_both_directions(streams, 0);
    stop_proxy();
}

TEST(only_a_connection_idle_in_both_directions_times_out)
{
    st_stream_t silent[2], stalled[2];

    start_proxy("-t 2");
    connect_through(silent);
    connect_through(stalled);

    st_thread_t writer = spawn(write_bulk, stalled[0]);

    for (const int64_t start_time = get_monotonic_time();
         get_monotonic_time() - start_time < 2500 * MILLISECOND;) {
        st_usleep(50 * MILLISECOND);
        check_byte_relayed(silent[0], silent[1], 'x');
        check_byte_relayed(stalled[1], stalled[0], 'y');
    }

    const int64_t last_activity_time = get_monotonic_time();

    check_byte_relayed(silent[1], silent[0], 'z');
    read_bulk(stalled[1]);
    CHECK_EQ(join(writer), 0);
    close_both_directions(stalled, 0);
    check_reset(silent[0]);
    check_reset(silent[1]);
    CHECK_OP(get_monotonic_time() - last_activity_time, >=, 2 * SECOND);
    stop_proxy();
}

TEST(a_drain_lets_connections_finish_on_every_vp)
{
    st_stream_t streams[12][2], probe;

    start_proxy("-j 3 -d 60");
    for (int i = 0; i < COUNT(streams); i++)
        connect_through(streams[i]);
    kill(proxy, SIGTERM);
    while ((probe = st_dial(address, TEST_TIMEOUT_US)) || errno != ECONNREFUSED) {
        reset_stream(probe);
        st_usleep(10 * MILLISECOND);
    }
    kill(proxy, SIGHUP); /* a drain ignores SIGHUP */
    for (int i = 0; i < COUNT(streams); i++)
        close_both_directions(streams[i], i % 2);
    CHECK_EQ(wait_for_child(proxy), 0);
}

TEST(connections_that_outlast_a_drain_are_reset)
{
    st_stream_t streams[2];
    char count[256];

    start_proxy("-j 2 -d 0");
    connect_through(streams);
    stop_proxy();
    check_reset(streams[0]);
    check_reset(streams[1]);
    wait_for_log("connections aborted: ", count);
    CHECK_EQ(strtol(count, nullptr, 10), 1);
}
