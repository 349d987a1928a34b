/*
 * A minimal RTMP publisher and player: chunk stream IDs below 8, and timestamps below 2^24. A
 * player must receive every frame in order, with its timestamp and payload unchanged.
 */
#include "load.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>

constexpr size_t HANDSHAKE_SIZE = 1536;
constexpr size_t DEFAULT_CHUNK_SIZE = 128;
constexpr size_t OUTPUT_CHUNK_SIZE = 1 << 16;

enum { SET_CHUNK_SIZE = 1, COMMAND = 20 };
enum { CONTROL_CHUNK_STREAM = 2, COMMAND_CHUNK_STREAM, MEDIA_CHUNK_STREAM, CHUNK_STREAM_COUNT = 8 };

/* The fields that later chunk headers inherit, and the current message's progress. */
struct chunk_stream {
    uint32_t timestamp, delta, size, received_size;
    int type;
    const struct tag *tag; /* the expected content of a media message */
};

struct state {
    uint8_t header[12];
    size_t header_size, chunk_size, chunk_remaining_size;
    struct chunk_stream chunk_streams[CHUNK_STREAM_COUNT], *chunk_stream;
    uint8_t message[512]; /* the payload of a non-media message */
    int frame_count;
};

/* ---- Sending ---- */

static void send_message(int fd, int chunk_stream, int stream, const struct tag *message)
{
    uint8_t header[12] = {chunk_stream, [7] = message->type, stream};
    const struct iovec chunk[] = {{header, sizeof header}, {(void *)message->data, message->size}};

    write_big_endian(write_big_endian(header + 1, message->timestamp, 3), message->size, 3);
    REQUIRE(message->size <= OUTPUT_CHUNK_SIZE);
    REQUIRE(writev(fd, chunk, 2) == (ssize_t)(sizeof header + message->size));
}

/* An AMF0 command is a name, a transaction ID, an object or null, and then arguments. */
#define SEND_COMMAND(fd, stream, amf)                                                              \
    send_message(fd, COMMAND_CHUNK_STREAM, stream,                                                 \
                 &(struct tag){COMMAND, 0, (const uint8_t *)(amf), sizeof(amf) - 1})

#define AMF_ZERO "\0\0\0\0\0\0\0\0\0"
#define AMF_ONE "\0\77\360\0\0\0\0\0\0"
#define AMF_TWO "\0\100\0\0\0\0\0\0\0"

static void open_stream(int fd)
{
    uint8_t c0_c1[1 + HANDSHAKE_SIZE] = {3}, s0_s1_s2[1 + 2 * HANDSHAKE_SIZE], size[4];

    send_all(fd, c0_c1, sizeof c0_c1);
    REQUIRE(recv(fd, s0_s1_s2, sizeof s0_s1_s2, MSG_WAITALL) == sizeof s0_s1_s2 &&
            s0_s1_s2[0] == 3);
    send_all(fd, s0_s1_s2 + 1, HANDSHAKE_SIZE);
    write_big_endian(size, OUTPUT_CHUNK_SIZE, 4);
    send_message(fd, CONTROL_CHUNK_STREAM, 0, &(struct tag){SET_CHUNK_SIZE, 0, size, sizeof size});
    SEND_COMMAND(fd, 0, "\2\0\7connect" AMF_ONE "\3\0\3app\2\0\4live\0\0\11");
    SEND_COMMAND(fd, 0, "\2\0\14createStream" AMF_TWO "\5");
}

static void start_publisher(int fd)
{
    open_stream(fd);
    SEND_COMMAND(fd, 1, "\2\0\7publish" AMF_ZERO "\5\2\0\5bench\2\0\4live");
}

static void send_tag(int fd, const struct tag *tag)
{
    send_message(fd, MEDIA_CHUNK_STREAM, 1, tag);
}

static void start_player(struct player *player)
{
    struct state *const state = player->state = calloc(1, sizeof *state);

    REQUIRE(state);
    state->chunk_size = DEFAULT_CHUNK_SIZE;
    open_stream(player->fd);
    SEND_COMMAND(player->fd, 1, "\2\0\4play" AMF_ZERO "\5\2\0\5bench");
}

/* ---- Receiving ---- */

static uint32_t read_big_endian(const uint8_t *bytes, int size)
{
    return size == 0 ? 0 : read_big_endian(bytes, size - 1) << 8 | bytes[size - 1];
}

/* A server may send sequence headers at any time. They are smaller than every frame. */
static const struct tag *get_expected_tag(const struct state *state,
                                          const struct chunk_stream *chunk_stream)
{
    for (const struct tag *tag = tags; tag < tags + config_count; tag++)
        if (tag->type == chunk_stream->type && tag->size == chunk_stream->size)
            return tag;
    REQUIRE(config_count + state->frame_count < tag_count);

    const struct tag *const frame = &tags[config_count + state->frame_count];

    REQUIRE(frame->type == chunk_stream->type && frame->size == chunk_stream->size);
    REQUIRE(frame->timestamp == chunk_stream->timestamp);
    return frame;
}

static void begin_chunk(struct state *state)
{
    const int format = state->header[0] >> 6, id = state->header[0] & 63;

    REQUIRE(id >= CONTROL_CHUNK_STREAM && id < CHUNK_STREAM_COUNT);

    struct chunk_stream *const chunk_stream = state->chunk_stream = &state->chunk_streams[id];

    if (format <= 2)
        chunk_stream->delta = read_big_endian(state->header + 1, 3);
    if (format <= 1) {
        chunk_stream->size = read_big_endian(state->header + 4, 3);
        chunk_stream->type = state->header[7];
    }
    if (chunk_stream->received_size == 0) {
        const bool is_media = chunk_stream->type == AUDIO || chunk_stream->type == VIDEO;

        chunk_stream->timestamp = (format == 0 ? 0 : chunk_stream->timestamp) + chunk_stream->delta;
        chunk_stream->tag = is_media ? get_expected_tag(state, chunk_stream) : nullptr;
        REQUIRE(is_media || chunk_stream->size <= sizeof state->message);
    }
    state->chunk_remaining_size =
        MIN(chunk_stream->size - chunk_stream->received_size, state->chunk_size);
    state->header_size = 0;
}

static void end_message(struct player *player, struct state *state)
{
    static const char started[] = "NetStream.Play.Start";
    struct chunk_stream *const chunk_stream = state->chunk_stream;

    if (chunk_stream->type == SET_CHUNK_SIZE)
        state->chunk_size = read_big_endian(state->message, 4);
    else if (chunk_stream->type == COMMAND)
        player->is_playing |=
            !!memmem(state->message, chunk_stream->size, started, sizeof started - 1);
    else if (chunk_stream->tag && chunk_stream->tag >= tags + config_count)
        player->received_count = config_count + ++state->frame_count;
    chunk_stream->received_size = 0;
}

static void verify_input(struct player *player, const uint8_t *bytes, size_t size)
{
    static const size_t header_sizes[] = {12, 8, 4, 1};
    struct state *const state = player->state;

    for (size_t consumed_size; size > 0; bytes += consumed_size, size -= consumed_size) {
        struct chunk_stream *const chunk_stream = state->chunk_stream;

        if (state->chunk_remaining_size == 0) {
            consumed_size = 1;
            state->header[state->header_size++] = *bytes;
            if (state->header_size == header_sizes[state->header[0] >> 6])
                begin_chunk(state);
            continue;
        }
        consumed_size = MIN(size, state->chunk_remaining_size);
        if (chunk_stream->tag)
            REQUIRE(memcmp(bytes, chunk_stream->tag->data + chunk_stream->received_size,
                           consumed_size) == 0);
        else
            memcpy(state->message + chunk_stream->received_size, bytes, consumed_size);
        state->chunk_remaining_size -= consumed_size;
        if ((chunk_stream->received_size += consumed_size) == chunk_stream->size)
            end_message(player, state);
    }
}

const struct protocol rtmp = {start_publisher, send_tag, start_player, verify_input};
