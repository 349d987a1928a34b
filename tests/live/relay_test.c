/* End-to-end tests of the live example, which compare every byte that players receive. */
#include "tags.h"

#include <signal.h>
#include <st_net.h>
#include <stdio.h>

constexpr size_t MAX_TAG_SIZE = 300 * KIB;
constexpr size_t LARGE_FRAME_SIZE = 64 * KIB;

/* ---- The server ---- */

static st_child_t server;
static st_stream_t server_log;
static char address[ST_ADDRESS_TEXT_SIZE];

/* Reads through the delimiter `text`, and returns the input in a static buffer. */
static const char *read_until(st_stream_t stream, const char *text)
{
    static char bytes[8192];

    if (st_stream_read_until(stream, bytes, sizeof bytes, text, TEST_TIMEOUT_US) <= 0)
        FAIL("expected '%s' before EOF or timeout", text);
    return bytes;
}

static void kill_server(void)
{
    st_child_kill(server, SIGKILL);
}

/* Unless `options` overrides them, merging is off and timeouts are too long to expire. */
static void start_server(const char *options)
{
    static const char script[] =
        "exec $EMULATOR \"${BUILD:-build}\"/examples/live -m 0 -l 99000 -t 99 -d 99 $0 127.0.0.1:0";

    server = st_child_start((const char *[]){"sh", "-c", script, options, nullptr}, nullptr,
                            nullptr, &server_log, &server_log);
    CHECK(server && atexit(kill_server) == 0);
    read_until(server_log, "listening on ");
    CHECK(st_stream_read_until(server_log, address, sizeof address, "\n", TEST_TIMEOUT_US) > 0);
}

static void stop_server(void)
{
    CHECK_EQ(st_child_kill(server, SIGTERM), 0);
    CHECK_EQ(st_child_wait(server, TEST_TIMEOUT_US), 0);
}

static long get_peak_memory(void)
{
    char text[256];
    long kib = 0;

    snprintf(text, sizeof text, "/proc/%d/status", (int)st_child_pid(server));

    FILE *const status = fopen(text, "re");

    while (status && fgets(text, sizeof text, status))
        if (strncmp(text, "VmHWM:", 6) == 0)
            kib = strtol(text + 6, nullptr, 10);
    CHECK(kib > 0 && fclose(status) == 0);
    return kib * KIB;
}

/* ---- Clients ---- */

static void send_bytes(st_stream_t stream, const void *bytes, size_t size)
{
    CHECK_EQ(st_stream_write(stream, bytes, size, TEST_TIMEOUT_US), size);
}

static st_stream_t send_request(const char *method, const char *name, const char *head_suffix)
{
    st_stream_t stream = st_dial(address, TEST_TIMEOUT_US);
    char head[512];

    send_bytes(stream, head,
               snprintf(head, sizeof head, "%s /live/%s %s\r\n", method, name, head_suffix));
    return stream;
}

static int read_status(st_stream_t stream)
{
    return (int)strtol(read_until(stream, "\r\n\r\n") + strlen("HTTP/1.1 "), nullptr, 10);
}

static void abort_connection(st_stream_t stream)
{
    st_stream_abort(stream);
    st_stream_close(stream, 0);
}

static void expect_error(st_stream_t stream, int status, const char *message)
{
    CHECK_EQ(read_status(stream), status);
    read_until(stream, message);
    abort_connection(stream);
}

static void send_chunk(st_stream_t publisher, const void *bytes, size_t size)
{
    char line[32];

    send_bytes(publisher, line, snprintf(line, sizeof line, "%zx\r\n", size));
    send_bytes(publisher, bytes, size);
    send_bytes(publisher, "\r\n", 2);
    CHECK_EQ(st_stream_flush(publisher, TEST_TIMEOUT_US), 0);
}

static st_stream_t send_post(const char *name)
{
    st_stream_t publisher =
        send_request("POST", name, "HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n");

    send_chunk(publisher, FILE_HEADER, FILE_HEADER_SIZE);
    return publisher;
}

static st_stream_t start_publisher(const char *name)
{
    st_stream_t publisher = send_post(name);

    read_until(server_log, ": published\n");
    return publisher;
}

static void finish_publisher(st_stream_t publisher)
{
    send_chunk(publisher, "", 0);
    CHECK_EQ(read_status(publisher), 204);
    abort_connection(publisher);
}

/* An HTTP/1.0 response is not chunked. It ends at EOF, or with a reset if it is truncated. */
static st_stream_t send_get(const char *name)
{
    return send_request("GET", name, "HTTP/1.0\r\n");
}

static st_stream_t start_player(const char *name)
{
    st_stream_t player = send_get(name);

    CHECK_EQ(read_status(player), 200);
    return player;
}

static void send_tag(st_stream_t publisher, struct tag tag)
{
    static uint8_t bytes[MAX_TAG_SIZE];

    send_chunk(publisher, bytes, encode_tag(bytes, tag) - bytes);
}

static bool consume_if_equal(st_stream_t player, const void *bytes, size_t size)
{
    const char *actual;

    return st_stream_peek(player, &actual, size, TEST_TIMEOUT_US) >= (ssize_t)size &&
           memcmp(actual, bytes, size) == 0 && st_stream_consume(player, size) == 0;
}

/* Consumes `tag` and returns true if it is next in the player's input. */
static bool consume_tag_if_equal(st_stream_t player, struct tag tag)
{
    static uint8_t bytes[MAX_TAG_SIZE];

    return consume_if_equal(player, bytes, encode_tag(bytes, tag) - bytes);
}

/* Sends `tags` from `publisher` and expects them at `player`. Either may be nullptr. */
static void relay_tags(int line, st_stream_t publisher, st_stream_t player, const struct tag *tags)
{
    for (int i = 0; publisher && tags[i].prefix; i++)
        send_tag(publisher, tags[i]);
    for (int i = 0; player && tags[i].prefix; i++)
        if (!consume_tag_if_equal(player, tags[i]))
            test_fail(__FILE__, line, "expected tag %d was not received", i);
}

#define RELAY(from, to, ...) relay_tags(__LINE__, from, to, (const struct tag[]){__VA_ARGS__, {}})
#define SEND(publisher, ...) RELAY(publisher, nullptr, __VA_ARGS__)
#define EXPECT(player, ...) RELAY(nullptr, player, __VA_ARGS__)

static st_stream_t expect_file_header(st_stream_t player)
{
    CHECK(consume_if_equal(player, FILE_HEADER, FILE_HEADER_SIZE));
    return player;
}

static void expect_eof(st_stream_t player)
{
    CHECK_EQ(st_stream_read(player, (char[1]){}, 1, TEST_TIMEOUT_US), 0);
    abort_connection(player);
}

/* A publisher, and a player that has received its sequence header and first keyframe. */
struct session {
    st_stream_t publisher, player;
};

static struct session start_session(const char *name)
{
    const struct session session = {start_publisher(name), start_player(name)};

    SEND(session.publisher, AVC_CONFIG, AVC_KEY);
    EXPECT(expect_file_header(session.player), AVC_CONFIG, AVC_KEY);
    return session;
}

/* ---- Joining ---- */

TEST(early_players_receive_every_tag)
{
    st_stream_t players[20];

    start_server("");
    for (int i = 0; i < COUNT(players); i++)
        players[i] = start_player("a.flv");

    st_stream_t publisher = start_publisher("a.flv");

    for (int i = -1; i < COUNT(players); i++)
        RELAY(i < 0 ? publisher : nullptr, i < 0 ? nullptr : expect_file_header(players[i]),
              METADATA, AVC_CONFIG, AAC_CONFIG, AAC_FRAME, with_timestamp(10, AVC_KEY),
              with_timestamp(20, CUE), with_timestamp(50, AVC_INTER), with_timestamp(90, AVC_KEY));
}

static void check_late_player(struct tag config, struct tag key, struct tag inter)
{
    const struct tag color = ENHANCED(VIDEO, "\xd4", "hvc1");

    start_server("");

    st_stream_t publisher = start_publisher("a.flv"), early_player = start_player("a.flv");

    SEND(publisher, METADATA, config, color, AAC_CONFIG, key);
    EXPECT(expect_file_header(early_player), METADATA, config, color, AAC_CONFIG, key);
    RELAY(publisher, early_player, with_timestamp(40, inter), with_timestamp(70, AAC_FRAME),
          with_timestamp(80, key), with_timestamp(93, AAC_FRAME), with_timestamp(120, inter));

    st_stream_t late = expect_file_header(start_player("a.flv"));

    EXPECT(late, METADATA, with_timestamp(80, config), with_timestamp(80, color),
           with_timestamp(70, AAC_CONFIG), with_timestamp(80, key), with_timestamp(93, AAC_FRAME),
           with_timestamp(120, inter));
    RELAY(publisher, late, with_timestamp(160, inter));
}

TEST(a_late_player_starts_at_the_last_keyframe)
{
    check_late_player(AVC_CONFIG, AVC_KEY, AVC_INTER);
}

TEST(a_late_player_starts_at_the_last_keyframe_of_hevc)
{
    check_late_player(ENHANCED(VIDEO, "\x90", "hvc1"), ENHANCED(VIDEO, "\x93", "hvc1"),
                      ENHANCED(VIDEO, "\xa3", "hvc1"));
}

TEST(a_late_player_starts_at_the_last_keyframe_of_av1)
{
    check_late_player(ENHANCED(VIDEO, "\x90", "av01"), ENHANCED(VIDEO, "\x91", "av01"),
                      ENHANCED(VIDEO, "\xa1", "av01"));
}

TEST(a_late_player_gets_the_sequence_header_of_its_keyframe)
{
    const struct tag changed = with_padding(9, AVC_CONFIG);

    start_server("");

    const struct session session = start_session("a.flv");

    RELAY(session.publisher, session.player, changed);
    EXPECT(expect_file_header(start_player("a.flv")), AVC_CONFIG, AVC_KEY, changed);
    RELAY(session.publisher, session.player, with_timestamp(40, AVC_KEY));
    EXPECT(expect_file_header(start_player("a.flv")), with_timestamp(40, changed),
           with_timestamp(40, AVC_KEY));
}

TEST(an_audio_only_stream_is_joined_at_the_last_frame)
{
    start_server("");

    st_stream_t publisher = start_publisher("a.flv"), early_player = start_player("a.flv");

    SEND(publisher, AAC_CONFIG, AAC_FRAME, with_timestamp(23, AAC_FRAME));
    EXPECT(expect_file_header(early_player), AAC_CONFIG, AAC_FRAME, with_timestamp(23, AAC_FRAME));
    EXPECT(expect_file_header(start_player("a.flv")), with_timestamp(23, AAC_CONFIG),
           with_timestamp(23, AAC_FRAME));
}

TEST(a_stream_whose_video_stops_is_joined_at_an_audio_frame)
{
    start_server("");

    const struct session session = start_session("a.flv");

    RELAY(session.publisher, session.player, with_timestamp(20, AAC_FRAME),
          with_timestamp(31000, AAC_FRAME));
    EXPECT(expect_file_header(start_player("a.flv")), AVC_CONFIG, with_timestamp(31000, AAC_FRAME));
}

TEST(a_late_player_waits_for_a_keyframe_if_the_gop_is_too_large)
{
    start_server("-b 1");

    const struct session session = start_session("a.flv");

    for (int i = 0; i < 20; i++)
        RELAY(session.publisher, session.player, with_padding(LARGE_FRAME_SIZE, AVC_INTER));

    st_stream_t late = start_player("a.flv");

    SEND(session.publisher, AVC_INTER, with_timestamp(40, AVC_KEY));
    EXPECT(expect_file_header(late), with_timestamp(40, AVC_CONFIG), with_timestamp(40, AVC_KEY));
}

TEST(tags_within_the_merge_delay_share_a_write)
{
    constexpr int frame_count = 40;
    st_stream_t player;
    int chunk_count = 0;

    start_server("-m 1000");

    const struct session session = start_session("a.flv");

    CHECK_EQ(read_status(player = send_request("GET", "a.flv", "HTTP/1.1\r\nHost: h\r\n")), 200);
    for (int i = 0; i < frame_count; i++) {
        SEND(session.publisher, AVC_INTER);
        st_usleep(MILLISECOND);
    }
    for (size_t remaining_size = FILE_HEADER_SIZE + (2 + frame_count) * get_encoded_size(AVC_INTER);
         remaining_size > 0; chunk_count++) {
        const size_t size = strtoul(read_until(player, "\r\n"), nullptr, 16);

        CHECK(size > 0 && size <= remaining_size);
        CHECK_EQ(st_stream_read_exactly(player, (char[4096]){}, size + 2, TEST_TIMEOUT_US),
                 size + 2);
        remaining_size -= size;
    }
    CHECK_OP(chunk_count, <, frame_count / 2);
}

TEST(set_data_frame_is_removed_from_metadata)
{
    start_server("");

    st_stream_t player = start_player("a.flv");

    SEND(start_publisher("a.flv"),
         TAG(SCRIPT, "\2\0\15@setDataFrame\2\0\12onMetaData\10\0\0\0\0\0\0\11"), AVC_KEY);
    EXPECT(expect_file_header(player), METADATA, AVC_KEY);
    EXPECT(expect_file_header(start_player("a.flv")), METADATA, AVC_KEY);
}

/* ---- Multitrack ---- */

TEST(a_late_player_gets_the_sequence_header_of_each_track)
{
    const struct tag both = TAG(AUDIO, "\x95\x10Opus\1\0\0\1.\2\0\0\1.");
    const struct tag first = TAG(AUDIO, "\x95\0Opus\1new"), second = TAG(AUDIO, "\x95\0Opus\2new");

    start_server("");

    const struct session session = start_session("a.flv");

    RELAY(session.publisher, session.player, AAC_CONFIG, both, first, AVC_KEY);
    EXPECT(expect_file_header(start_player("a.flv")), AVC_CONFIG, AAC_CONFIG, both, first, AVC_KEY);
    RELAY(session.publisher, session.player, second, AVC_KEY);
    EXPECT(expect_file_header(start_player("a.flv")), AVC_CONFIG, AAC_CONFIG, first, second,
           AVC_KEY);
}

TEST(each_video_track_starts_at_its_own_keyframe)
{
    const struct tag config = TAG(VIDEO, "\x96\0hvc1\1"), key = TAG(VIDEO, "\x96\3hvc1\1");
    const struct tag inter = TAG(VIDEO, "\xa6\3hvc1\1");

    start_server("");

    const struct session session = start_session("a.flv");

    SEND(session.publisher, inter);
    RELAY(session.publisher, session.player, config, key, with_timestamp(40, AVC_KEY),
          with_timestamp(40, inter), with_timestamp(80, AVC_INTER), with_timestamp(80, key),
          with_timestamp(120, inter));
    EXPECT(expect_file_header(start_player("a.flv")), with_timestamp(40, AVC_CONFIG), config,
           with_timestamp(40, AVC_KEY), with_timestamp(80, AVC_INTER), with_timestamp(80, key),
           with_timestamp(120, inter));
}

TEST(the_total_size_of_sequence_headers_is_limited)
{
    start_server("");

    st_stream_t publisher = start_publisher("a.flv");
    char header[] = "\x95\0Opus\0";

    for (header[6] = 0; header[6] < 18; header[6]++)
        SEND(publisher, with_padding(60'000, TAG(AUDIO, header)));
    expect_error(publisher, 413, "1 MiB in total");
}

/* ---- CORS ---- */

TEST(every_response_is_readable_from_another_origin)
{
    const struct {
        const char *method, *name, *status;
    } cases[] = {{"GET", "a.flv", " 200 "},
                 {"GET", "a.flv", " 503 "},
                 {"GET", "a.mp4", " 404 "},
                 {"GET", "a/b.flv", " 404 "},
                 {"PUT", "a.flv", " 405 "}};

    start_server("-p 1");
    for (int i = 0; i < COUNT(cases); i++) {
        const char *const head = read_until(
            send_request(cases[i].method, cases[i].name, "HTTP/1.0\r\nOrigin: http://o\r\n"),
            "\r\n\r\n");

        CHECK(strstr(head, cases[i].status) && strstr(head, "Access-Control-Allow-Origin: *\r\n"));
    }
}

TEST(a_preflight_allows_a_players_headers)
{
    start_server("");

    const char *const head = read_until(
        send_request("OPTIONS", "a.flv",
                     "HTTP/1.0\r\nOrigin: http://o\r\nAccess-Control-Request-Method: GET\r\n"
                     "Access-Control-Request-Headers: authorization,range\r\n"),
        "\r\n\r\n");

    CHECK(strstr(head, " 204 ") && strstr(head, "Access-Control-Allow-Origin: *\r\n"));
    CHECK(strstr(head, "Access-Control-Allow-Methods: GET, HEAD\r\n"));
    CHECK(strstr(head, "Access-Control-Allow-Headers: authorization,range\r\n"));
}

/* ---- Players that fall behind ---- */

static struct tag make_large_frame(int index)
{
    return with_timestamp(40 * index,
                          with_padding(LARGE_FRAME_SIZE + index, index % 4 ? AVC_INTER : AVC_KEY));
}

/* `session.player` receives each frame before the next is sent, so any blocking fails the test. */
static void relay_large_frames(struct session session, int frame_count)
{
    for (int i = 1; i <= frame_count; i++)
        RELAY(session.publisher, session.player, make_large_frame(i));
}

TEST(stalled_players_are_dropped_without_blocking_or_memory_growth)
{
    st_stream_t stalled[20];

    start_server("-b 1");

    const struct session session = start_session("a.flv");
    const long before = get_peak_memory();

    for (int i = 0; i < COUNT(stalled); i++)
        stalled[i] = start_player("a.flv");
    relay_large_frames(session, 400);
    if (!is_instrumented())
        CHECK_OP(get_peak_memory() - before, <, 4 * MIB);

    /* The bytes that each received are intact, although the ring has been overwritten. */
    for (int i = 0; i < COUNT(stalled); i++) {
        int frame = 1;

        read_until(server_log, "a.flv: dropped a player that fell behind");
        EXPECT(expect_file_header(stalled[i]), AVC_CONFIG, AVC_KEY);
        for (errno = 0; consume_tag_if_equal(stalled[i], make_large_frame(frame)); errno = 0)
            frame++;
        CHECK_EQ(errno, ECONNRESET);
    }
}

TEST(a_stalled_player_times_out)
{
    start_server("-t 2");

    const struct session session = start_session("a.flv");

    start_player("a.flv");
    relay_large_frames(session, 100);
    finish_publisher(session.publisher);
    read_until(server_log, "a.flv: dropped a player that fell behind");
}

TEST(a_player_that_resumes_skips_to_the_last_keyframe)
{
    constexpr int last_keyframe_index = 100;
    int frame = 1;

    start_server("-l 1");

    const struct session session = start_session("a.flv");
    st_stream_t slow = expect_file_header(start_player("a.flv"));

    relay_large_frames(session, last_keyframe_index + 1);
    st_usleep(2 * MILLISECOND);
    EXPECT(slow, AVC_CONFIG, AVC_KEY);
    while (consume_tag_if_equal(slow, make_large_frame(frame)))
        CHECK_OP(++frame, <, last_keyframe_index);
    EXPECT(slow, with_timestamp(40 * last_keyframe_index, AVC_CONFIG),
           make_large_frame(last_keyframe_index), make_large_frame(last_keyframe_index + 1));
    RELAY(session.publisher, slow, make_large_frame(last_keyframe_index + 2));
}

TEST(a_slow_player_skips_without_finishing_its_backlog)
{
    constexpr int backlog_count = 100;
    const struct tag frame = with_padding(LARGE_FRAME_SIZE, AVC_INTER);
    int received_count = 0;

    start_server("-l 1");

    const struct session session = start_session("a.flv");

    for (int i = 0; i < backlog_count; i++)
        RELAY(session.publisher, session.player, frame);

    st_stream_t slow = expect_file_header(start_player("a.flv"));

    EXPECT(slow, AVC_CONFIG, AVC_KEY);
    RELAY(session.publisher, session.player, with_timestamp(40, AVC_KEY));
    st_usleep(2 * MILLISECOND);
    while (consume_tag_if_equal(slow, frame))
        CHECK_OP(++received_count, <, backlog_count);
    EXPECT(slow, with_timestamp(40, AVC_CONFIG), with_timestamp(40, AVC_KEY));
}

/* ---- Publishers ---- */

TEST(players_stay_connected_across_a_republish)
{
    const struct tag changed = with_padding(9, AVC_CONFIG);

    start_server("");

    const struct session session = start_session("a.flv");

    RELAY(session.publisher, session.player, with_timestamp(5000, AVC_INTER));
    finish_publisher(session.publisher);

    st_stream_t between = start_player("a.flv"), publisher = start_publisher("a.flv");

    SEND(publisher, changed, AVC_INTER, with_timestamp(40, AVC_KEY), with_timestamp(80, AVC_INTER));
    EXPECT(session.player, with_timestamp(5000, changed), with_timestamp(5100, AVC_KEY),
           with_timestamp(5140, AVC_INTER));
    EXPECT(expect_file_header(between), with_timestamp(5100, changed),
           with_timestamp(5100, AVC_KEY), with_timestamp(5140, AVC_INTER));
}

TEST(a_truncated_tag_is_not_relayed)
{
    start_server("");

    const struct session session = start_session("a.flv");

    send_chunk(session.publisher, "\11\0\1\0\0\0\0\0\0\0\0half", 15);
    CHECK_EQ(st_stream_shutdown(session.publisher, TEST_TIMEOUT_US), 0);
    expect_error(session.publisher, 400, "disconnected");
    SEND(start_publisher("a.flv"), AVC_KEY);
    EXPECT(session.player, with_timestamp(100, AVC_KEY));
}

TEST(an_idle_publisher_times_out)
{
    start_server("-t 1");
    expect_error(start_publisher("a.flv"), 408, "stalled");
    start_publisher("a.flv");
}

TEST(a_second_publisher_is_refused)
{
    start_server("");

    const struct session session = start_session("a.flv");

    st_stream_t second = send_post("a.flv");

    RELAY(session.publisher, session.player, with_timestamp(40, AVC_INTER));
    expect_error(second, 409, "already has a publisher");
    RELAY(session.publisher, session.player, with_timestamp(80, AVC_INTER));
}

TEST(a_reconnecting_publisher_replaces_an_idle_one)
{
    start_server("");

    const struct session session = start_session("a.flv");

    st_usleep(2 * SECOND);
    SEND(start_publisher("a.flv"), AVC_KEY);
    expect_error(session.publisher, 409, "replaced");
    EXPECT(session.player, with_timestamp(100, AVC_KEY));
}

TEST(a_publisher_that_only_pauses_is_not_replaced)
{
    start_server("");

    const struct session session = start_session("a.flv");

    st_usleep(1400 * MILLISECOND);

    st_stream_t second = send_post("a.flv");

    st_usleep(100 * MILLISECOND);
    RELAY(session.publisher, session.player, with_timestamp(1500, AVC_INTER));
    expect_error(second, 409, "already has a publisher");
    RELAY(session.publisher, session.player, with_timestamp(1540, AVC_INTER));
}

TEST(a_post_without_framing_is_relayed_until_eof)
{
    uint8_t bytes[64];

    start_server("");

    st_stream_t player = start_player("a.flv");
    st_stream_t publisher = send_request("POST", "a.flv", "HTTP/1.1\r\nHost: h\r\n");

    send_bytes(publisher, FILE_HEADER, FILE_HEADER_SIZE);
    send_bytes(publisher, bytes, encode_tag(bytes, AVC_KEY) - bytes);
    CHECK_EQ(st_stream_shutdown(publisher, TEST_TIMEOUT_US), 0);
    CHECK_EQ(read_status(publisher), 204);
    EXPECT(expect_file_header(player), AVC_KEY);
}

TEST(an_idle_post_without_framing_times_out)
{
    start_server("-t 1");
    expect_error(send_request("POST", "a.flv", "HTTP/1.1\r\nHost: h\r\n"), 408, "stalled");
}

TEST(malformed_flv_ends_that_publisher_only)
{
    const struct {
        struct tag tag;
        int status;
        const char *message;
    } cases[] = {{TAG(7, "x"), 400, "unknown tag type 7"},
                 {TAG(VIDEO, "\x17\7\0\0\0"), 400, "malformed header"},
                 {with_padding(256 * KIB, AVC_KEY), 413, "exceeds the limit"},
                 {ENHANCED(VIDEO, "\x96\x31", "av01"), 415, "multitrack"}};

    start_server("-b 1");

    const struct session other = start_session("b.flv"), session = start_session("a.flv");

    finish_publisher(session.publisher);
    for (int i = 0; i < COUNT(cases); i++) {
        st_stream_t publisher = start_publisher("a.flv");

        SEND(publisher, AVC_KEY, cases[i].tag);
        expect_error(publisher, cases[i].status, cases[i].message);
        EXPECT(session.player, with_timestamp(100 * (i + 1), AVC_KEY));
        RELAY(other.publisher, other.player, with_timestamp(40 * i, AVC_INTER));
    }
}

/* ---- Limits and shutdown ---- */

TEST(only_names_that_end_in_flv_and_are_text_are_streams)
{
    const char *const names[] = {"a", ".flv", "a.mp4", "a%0Ab.flv", "a/b.flv"};

    start_server("");
    for (int i = 0; i < COUNT(names); i++) {
        expect_error(send_get(names[i]), 404, "\n");
        expect_error(send_post(names[i]), 404, "\n");
    }
}

TEST(stream_and_player_slots_are_limited_and_released)
{
    start_server("-s 1 -p 1");

    const struct session session = start_session("a.flv");

    expect_error(send_post("b.flv"), 503, "too many streams");
    expect_error(send_get("a.flv"), 503, "too many players");
    abort_connection(session.player);
    finish_publisher(session.publisher);
    for (int attempt_count = 0, status = 503; status != 200; attempt_count++) {
        st_stream_t probe = send_request("HEAD", "b.flv", "HTTP/1.0\r\n");

        status = read_status(probe);
        abort_connection(probe);
        CHECK(attempt_count < 1000 && st_usleep(20 * MILLISECOND) == 0);
    }
    start_session("b.flv");
}

TEST(waiting_for_a_publisher_times_out)
{
    start_server("-w 1");
    expect_eof(start_player("a.flv"));
}

TEST(with_no_wait_a_stream_lasts_as_long_as_its_publisher)
{
    start_server("-w 0");
    expect_error(send_get("a.flv"), 404, "has no publisher");

    const struct session session = start_session("a.flv");

    finish_publisher(session.publisher);
    expect_eof(session.player);
}

TEST(a_drain_sends_remaining_tags_and_eof)
{
    start_server("");

    const struct session session = start_session("a.flv");
    st_stream_t lagging_player = start_player("a.flv"), waiting = start_player("b.flv");

    relay_large_frames(session, 30);
    CHECK_EQ(st_child_kill(server, SIGTERM), 0);
    expect_error(session.publisher, 503, "server is shutting down");
    EXPECT(expect_file_header(lagging_player), AVC_CONFIG, AVC_KEY);
    for (int i = 1; i <= 30; i++)
        EXPECT(lagging_player, make_large_frame(i));
    expect_eof(lagging_player);
    expect_eof(session.player);
    expect_eof(waiting);
    CHECK_EQ(st_child_wait(server, TEST_TIMEOUT_US), 0);
}

TEST(a_drain_relays_input_that_has_already_arrived)
{
    start_server("");

    const struct session session = start_session("a.flv");

    CHECK_EQ(st_child_kill(server, SIGSTOP), 0);
    for (int i = 1; i <= 20; i++)
        SEND(session.publisher, with_timestamp(40 * i, AVC_INTER));
    send_chunk(session.publisher, "", 0);
    CHECK(st_child_kill(server, SIGTERM) == 0 && st_child_kill(server, SIGCONT) == 0);
    CHECK_EQ(read_status(session.publisher), 204);
    for (int i = 1; i <= 20; i++)
        EXPECT(session.player, with_timestamp(40 * i, AVC_INTER));
    expect_eof(session.player);
}

TEST(a_stalled_player_cannot_block_a_drain)
{
    start_server("-d 0");

    const struct session session = start_session("a.flv");

    start_player("a.flv");
    relay_large_frames(session, 100);
    stop_server();
    read_until(server_log, "connections aborted");
}
