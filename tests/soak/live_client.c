/*
 * The client for live: one publisher and several players. Each frame contains its index, so a
 * player can verify every byte, and that any skip ends at a keyframe.
 */
#include "soak.h"

#include <stdio.h>

constexpr int MAX_PLAYER_COUNT = 4;
constexpr int FRAME_COUNT_BITS = 9;
constexpr int PICTURE_BITS = 15;
constexpr int KEYFRAME_INTERVAL = 8; /* in frames */
constexpr size_t FRAME_DURATION_MS = 40;
constexpr size_t TAG_HEADER_SIZE = 11;
constexpr size_t VIDEO_HEADER_SIZE =
    5; /* frame type, packet type, and the index as composition time */
constexpr size_t MAX_TAG_SIZE = TAG_HEADER_SIZE + VIDEO_HEADER_SIZE + (1 << PICTURE_BITS) + 4;
constexpr size_t RING_SIZE = MIB; /* the server's -b in soak.c */
constexpr long CONFIG_FRAME = -1; /* the frame index of the codec configuration */

static const char file_header[13] = "FLV\1\1\0\0\0\11";

struct feed {
    struct connection connection; /* the publisher's */
    uint64_t key;
    long frame_count;
    bool may_overrun;         /* larger than RING_SIZE, so a player may be dropped */
    int pending_player_count; /* players that must join before publishing starts */
    st_cond_t player_joined;
};

struct player {
    struct feed *feed;
    uint64_t seed;
    bool joins_early;
    long last_frame; /* the index of the last frame received, or CONFIG_FRAME */
};

static size_t read_uint24(const unsigned char *bytes)
{
    return (size_t)bytes[0] << 16 | (size_t)bytes[1] << 8 | bytes[2];
}

static void write_uint24(unsigned char *bytes, size_t number)
{
    for (int i = 0; i < 3; i++)
        bytes[i] = (unsigned char)(number >> (16 - 8 * i));
}

static size_t make_tag(unsigned char *tag, const struct feed *feed, long frame)
{
    uint64_t seed = feed->key + (uint64_t)frame;
    const size_t picture_size = get_random_size(&seed, PICTURE_BITS),
                 end = TAG_HEADER_SIZE + VIDEO_HEADER_SIZE + picture_size;

    memset(tag, 0, TAG_HEADER_SIZE + VIDEO_HEADER_SIZE);
    tag[0] = 9;
    write_uint24(tag + 1, VIDEO_HEADER_SIZE + picture_size);
    tag[TAG_HEADER_SIZE] = frame == CONFIG_FRAME || frame % KEYFRAME_INTERVAL == 0 ? 0x17 : 0x27;
    if (frame != CONFIG_FRAME) {
        write_uint24(tag + 4, (size_t)frame * FRAME_DURATION_MS);
        tag[TAG_HEADER_SIZE + 1] = 1;
        write_uint24(tag + TAG_HEADER_SIZE + 2, (size_t)frame);
    }
    memcpy(tag + TAG_HEADER_SIZE + VIDEO_HEADER_SIZE, get_pattern(seed, 0), picture_size);
    tag[end] = 0;
    write_uint24(tag + end + 1, end);
    return end + 4;
}

static bool send_request(struct connection *connection, const struct feed *feed, const char *method,
                         const char *fields)
{
    char text[256];
    const int size = sprintf(text, "%s /live/%jx.flv HTTP/1.1\r\nHost: soak\r\n%s\r\n", method,
                             (uintmax_t)feed->key, fields);

    return send_bytes(connection, text, (size_t)size);
}

/* ---- Players ---- */

static bool exceeds_ring_size(const struct feed *feed)
{
    unsigned char tag[MAX_TAG_SIZE];
    size_t size = 0;

    for (long frame = CONFIG_FRAME; frame < feed->frame_count; frame++)
        size += make_tag(tag, feed, frame);
    return size > RING_SIZE;
}

/* Verifies the next tag and stores its index in `frame`. Returns false at EOF or on truncation. */
static bool check_tag(struct response *response, const struct feed *feed, long *frame)
{
    unsigned char tag[MAX_TAG_SIZE], expected[MAX_TAG_SIZE];
    const size_t header_size = TAG_HEADER_SIZE + VIDEO_HEADER_SIZE;
    ssize_t read_size = read_body(response, tag, header_size);

    if (read_size <= 0)
        return false;
    REQUIRE((size_t)read_size == header_size, "the FLV ends inside a tag");
    *frame = tag[TAG_HEADER_SIZE + 1] ? (long)read_uint24(tag + TAG_HEADER_SIZE + 2) : CONFIG_FRAME;
    REQUIRE(*frame < feed->frame_count, "frame %ld was never sent", *frame);

    const size_t size = make_tag(expected, feed, *frame);

    /* A configuration tag has the timestamp of the keyframe that follows it. */
    if (*frame == CONFIG_FRAME &&
        read_uint24(tag + 4) % (KEYFRAME_INTERVAL * FRAME_DURATION_MS) == 0)
        memcpy(expected + 4, tag + 4, 3);
    check_bytes(tag, expected, header_size, 0);
    if ((read_size = read_body(response, tag + header_size, size - header_size)) < 0)
        return false;
    REQUIRE((size_t)read_size == size - header_size, "the FLV ends inside a tag");
    check_bytes(tag, expected, size, 0);
    return true;
}

static void check_flv_body(struct player *player, struct response *response)
{
    char header[sizeof file_header];
    const ssize_t read_size = read_body(response, header, sizeof header);
    bool follows_config = false;

    if (read_size <= 0)
        return;
    REQUIRE(read_size == sizeof header, "the FLV ends inside its header");
    check_bytes(header, file_header, sizeof header, 0);
    for (long frame; check_tag(response, player->feed, &frame);
         follows_config = frame == CONFIG_FRAME) {
        if (frame == CONFIG_FRAME)
            continue;
        REQUIRE(follows_config ? frame % KEYFRAME_INTERVAL == 0 && frame > player->last_frame
                               : frame == player->last_frame + 1 && frame > 0,
                "frame %ld follows frame %ld", frame, player->last_frame);
        player->last_frame = frame;
    }
}

/* A player's thread. Returns nullptr if the response was incomplete. */
static void *run_player(void *arg)
{
    struct player *const player = arg;
    struct feed *const feed = player->feed;
    struct response response;
    struct connection connection;

    if (!player->joins_early)
        st_usleep(get_random_size(&player->seed, 16));

    bool has_joined =
        open_connection(&connection, player->seed, feed->connection.exhaustion_epoch) &&
        send_request(&connection, feed, "GET", "");

    connection.may_fail = !player->joins_early; /* the publisher may have finished */
    has_joined = has_joined && read_head(&response, &connection, 200, "video/x-flv");
    feed->pending_player_count -= player->joins_early;
    st_cond_signal(feed->player_joined);
    connection.may_fail = feed->may_overrun;
    if (has_joined)
        check_flv_body(player, &response);
    return AS_POINTER(close_connection(&connection));
}

/* ---- The publisher ---- */

/* The server sends 100 Continue once it has registered the publisher. */
static bool start_publishing(struct feed *feed)
{
    struct response response;

    return send_request(&feed->connection, feed, "POST",
                        "Transfer-Encoding: chunked\r\nExpect: 100-continue\r\n") &&
           read_head(&response, &feed->connection, 100, "");
}

static bool publish_frames(struct feed *feed)
{
    unsigned char tag[MAX_TAG_SIZE];
    struct response response;
    bool is_ok = send_chunk(&feed->connection, file_header, sizeof file_header);

    for (long frame = CONFIG_FRAME; is_ok && frame < feed->frame_count; frame++) {
        is_ok = send_chunk(&feed->connection, tag, make_tag(tag, feed, frame));
        if (is_one_in(&feed->connection.seed, KEYFRAME_INTERVAL))
            st_usleep(MILLISECOND);
    }
    return is_ok && send_chunk(&feed->connection, "", 0) &&
           read_head(&response, &feed->connection, 204, "");
}

bool run_live_session(uint64_t seed)
{
    struct feed feed = {.key = seed,
                        .frame_count = 1 + (long)get_random_size(&seed, FRAME_COUNT_BITS)};
    struct player players[MAX_PLAYER_COUNT];
    st_thread_t threads[MAX_PLAYER_COUNT];
    const int count = (int)get_random_below(&seed, MAX_PLAYER_COUNT + 1);

    feed.may_overrun = exceeds_ring_size(&feed);
    if (!open_connection(&feed.connection, seed, soak.exhaustion_epoch) || !start_publishing(&feed))
        return close_connection(&feed.connection);
    CHECK((feed.player_joined = st_cond_new()));
    for (int i = 0; i < count; i++) {
        players[i] =
            (struct player){&feed, get_random_below(&seed, UINT64_MAX), i % 2 == 0, CONFIG_FRAME};
        feed.pending_player_count += players[i].joins_early;
        threads[i] = spawn(run_player, &players[i]);
    }
    while (feed.pending_player_count > 0)
        st_cond_wait(feed.player_joined);
    publish_frames(&feed);

    const bool published = close_connection(&feed.connection);

    /* Only a late player may have received no frame. */
    for (int i = 0; i < count; i++)
        if (join(threads[i]) && published &&
            (players[i].joins_early || players[i].last_frame != CONFIG_FRAME))
            REQUIRE(players[i].last_frame == feed.frame_count - 1,
                    "a player's FLV ends at frame %ld of %ld", players[i].last_frame,
                    feed.frame_count);
    st_cond_destroy(feed.player_joined);
    return published;
}
