/* Floods on many connections: the VP polls between their time slices, and no byte is lost. */
#include "client.h"

constexpr int CONNECTION_COUNT = 100;

/* What each handler computes for one unit of its flood: a request, a read or a write. */
constexpr int64_t UNIT_CPU_US = 20;

/* With no time slices, all units of all connections run between two polls. */
static int unit_count, peak_unit_count;
static bool is_finished;

static void run_unit(void)
{
    busy_wait(UNIT_CPU_US);
    if (++unit_count > peak_unit_count)
        peak_unit_count = unit_count;
}

/* Timers expire only at a poll. */
static void *reset_count_at_each_poll(void *)
{
    for (; !is_finished; unit_count = 0)
        st_usleep(1);
    return nullptr;
}

static void *serve_and_close(void *stream)
{
    st_http_serve(stream, site);
    return encode_result(st_stream_close(stream, 0));
}

/* Queues `input` on every connection before any is served. Each has `total_count` units. */
static void check_flood(int (*handler)(st_http_t, void *), const char *input, int total_count)
{
    st_thread_t threads[CONNECTION_COUNT];
    struct pair pairs[CONNECTION_COUNT];

    add_route(nullptr, "/flood", handler, nullptr);
    for (int i = 0; i < CONNECTION_COUNT; i++) {
        pairs[i] = open_unix_pair(SOCK_STREAM);
        CHECK_EQ(write(st_netfd_fileno(pairs[i].local), input, strlen(input)), strlen(input));
        CHECK_EQ(shutdown(st_netfd_fileno(pairs[i].local), SHUT_WR), 0);
    }

    st_thread_t monitor = spawn_and_run(reset_count_at_each_poll, nullptr);

    for (int i = 0; i < CONNECTION_COUNT; i++)
        threads[i] = spawn(serve_and_close, st_stream_new(pairs[i].peer));
    for (int i = 0; i < CONNECTION_COUNT; i++) {
        CHECK_EQ(join(threads[i]), 0);
        st_netfd_close(pairs[i].local);
    }
    is_finished = true;
    join(monitor);
    CHECK_OP(peak_unit_count, >, 0);
    CHECK_OP(peak_unit_count, <, CONNECTION_COUNT * total_count / 3);
}

static char *append_repeated(char *end, const char *unit, int count)
{
    while (count-- > 0)
        end = stpcpy(end, unit);
    return end;
}

static char flood_input[128 * KIB];

static int handle_request(st_http_t http, void *)
{
    run_unit();
    return st_http_reply(http, 204, nullptr, nullptr, 0);
}

TEST(pipelined_requests_let_the_vp_poll)
{
    append_repeated(flood_input, GET("/flood"), 200);
    check_flood(handle_request, flood_input, 200);
}

static int read_chunks(st_http_t http, void *)
{
    int size = 0;

    while (st_http_read(http, (char[1]){}, 1, ST_UTIME_NO_TIMEOUT) == 1)
        if (++size % 100 == 0)
            run_unit();
    CHECK_EQ(size, 5000);
    return st_http_reply(http, 204, nullptr, nullptr, 0);
}

TEST(tiny_request_chunks_let_the_vp_poll)
{
    char *const end = stpcpy(flood_input, POST("/flood") CHUNKED);

    stpcpy(append_repeated(end, "1\r\na\r\n", 5000), "0\r\n\r\n");
    check_flood(read_chunks, flood_input, 50);
}

static int write_chunks(st_http_t http, void *)
{
    CHECK_EQ(st_http_begin(http, 200, nullptr, ST_UNLIMITED), 0);
    for (int i = 1; i <= 5000; i++) {
        CHECK_EQ(st_http_write(http, "a", 1, ST_UTIME_NO_TIMEOUT), 1);
        if (i % 100 == 0)
            run_unit();
    }
    return 0;
}

TEST(tiny_response_chunks_let_the_vp_poll)
{
    check_flood(write_chunks, GET("/flood"), 50);
}

/* ---- Large responses, which are sent in parts ---- */

static char large_body[5 * MIB + 1];

static int write_random_vector(st_http_t http, void *seed)
{
    struct iovec iov[200];
    size_t offset = 0;

    for (int i = 0; i < COUNT(iov); offset += iov[i++].iov_len) {
        const size_t size = get_random_below(seed, 1 << get_random_below(seed, 22));
        const size_t remaining_size = sizeof large_body - offset;

        iov[i].iov_base = large_body + offset;
        iov[i].iov_len = i == COUNT(iov) - 1 || size > remaining_size ? remaining_size : size;
    }
    CHECK_EQ(st_http_begin(http, 200, nullptr, sizeof large_body), 0);
    CHECK_EQ(st_http_writev(http, iov, COUNT(iov), ST_UTIME_NO_TIMEOUT), sizeof large_body);
    return 0;
}

static int reply_with_large_body(st_http_t http, void *)
{
    return st_http_reply(http, 200, nullptr, large_body, sizeof large_body);
}

static void check_download(st_stream_t client, const char *request, size_t offset)
{
    static char received[sizeof large_body];
    const size_t size = sizeof large_body - offset;

    CHECK(strstr(read_until(send_text(client, request), "\r\n\r\n"), "HTTP/1.1 20"));
    CHECK_EQ(st_stream_read_exactly(client, received, size, TEST_TIMEOUT_US), size);
    CHECK(memcmp(received, large_body + offset, size) == 0);
}

TEST(a_large_response_arrives_intact)
{
    const int file = create_memory_file("");
    uint64_t seed = 1;

    for (size_t i = 0; i < sizeof large_body; i++)
        large_body[i] = (char)get_random_below(&seed, 256);
    CHECK_EQ(write(file, large_body, sizeof large_body), sizeof large_body);
    add_route("GET", "/vector", write_random_vector, &seed);
    add_route("GET", "/reply", reply_with_large_body, nullptr);
    add_route("GET", "/file", send_file, AS_POINTER(file));

    st_stream_t client = connect_client();

    for (int i = 0; i < 10; i++)
        check_download(client, GET("/vector"), 0);
    check_download(client, GET("/reply"), 0);
    check_download(client, GET("/file"), 0);
    check_download(client, "GET /file" VERSION_AND_HOST "Range: bytes=77-\r\n\r\n", 77);
    abort_client(client);
    stop_server();
}
