/* The HTTP-FLV publisher and player. A player must receive the published bytes unchanged. */
#include "load.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

struct state {
    char line[128];
    size_t line_size;
    size_t chunk_remaining_size, offset;
    bool is_accepted;
};

static void start_publisher(int fd)
{
    static const char head[] = "POST /live/bench.flv HTTP/1.1\r\nHost: bench\r\n"
                               "Transfer-Encoding: chunked\r\n\r\n";

    send_all(fd, head, sizeof head - 1);
}

static size_t get_end_offset(const struct tag *tag)
{
    return tag->data + tag->size + TAG_TRAILER_SIZE - flv;
}

static void send_tag(int fd, const struct tag *tag)
{
    const size_t start = tag == tags ? 0 : get_end_offset(tag - 1),
                 size = get_end_offset(tag) - start;
    char line[32];
    const size_t line_size = snprintf(line, sizeof line, "%zx\r\n", size);
    const struct iovec chunk[] = {{line, line_size}, {flv + start, size}, {"\r\n", 2}};

    REQUIRE(writev(fd, chunk, 3) == (ssize_t)(line_size + size + 2));
}

static void start_player(struct player *player)
{
    static const char head[] = "GET /live/bench.flv HTTP/1.1\r\nHost: bench\r\n\r\n";

    REQUIRE((player->state = calloc(1, sizeof(struct state))));
    send_all(player->fd, head, sizeof head - 1);
}

static void handle_line(struct player *player, struct state *state)
{
    const bool is_empty = state->line_size == 2;

    state->line[state->line_size] = '\0';
    state->line_size = 0;
    if (!state->is_accepted)
        REQUIRE((state->is_accepted = strcmp(state->line, "HTTP/1.1 200 OK\r\n") == 0));
    else if (is_empty)
        player->is_playing = true;
    else if (player->is_playing)
        REQUIRE((state->chunk_remaining_size = strtoul(state->line, nullptr, 16)) > 0);
}

static void verify_input(struct player *player, const uint8_t *bytes, size_t size)
{
    struct state *const state = player->state;

    for (size_t consumed_size; size > 0; bytes += consumed_size, size -= consumed_size) {
        if (state->chunk_remaining_size > 0) {
            consumed_size = MIN(size, state->chunk_remaining_size);
            REQUIRE(state->offset + consumed_size <= get_end_offset(&tags[tag_count - 1]));
            REQUIRE(memcmp(bytes, flv + state->offset, consumed_size) == 0);
            state->offset += consumed_size;
            state->chunk_remaining_size -= consumed_size;
        } else {
            consumed_size = 1;
            REQUIRE(state->line_size < sizeof state->line - 1);
            state->line[state->line_size++] = (char)*bytes;
            if (*bytes == '\n')
                handle_line(player, state);
        }
    }
    while (player->received_count < tag_count &&
           get_end_offset(&tags[player->received_count]) <= state->offset)
        player->received_count++;
}

const struct protocol http = {start_publisher, send_tag, start_player, verify_input};
