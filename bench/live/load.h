/* The interface between the load generator and its protocols, HTTP-FLV and RTMP. */
#ifndef LOAD_H
#define LOAD_H

#include "../bench.h"

#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>

/* Types of FLV tag, and of RTMP message. */
enum { AUDIO = 8, VIDEO = 9 };

constexpr int TAG_HEADER_SIZE = 11;
constexpr int TAG_TRAILER_SIZE = 4;

struct tag {
    int type;
    uint32_t timestamp;
    const uint8_t *data; /* in `flv`, after the tag's header */
    size_t size;
};

/* The stream, as a file and as tags. The first `config_count` are sequence headers. */
extern uint8_t *flv;
extern struct tag *tags;
extern int tag_count, config_count;

struct player {
    int fd;
    bool is_playing;    /* the server has accepted the play request */
    int received_count; /* complete tags that have been verified */
    void *state;        /* protocol-specific */
};

struct protocol {
    void (*start_publisher)(int fd);
    void (*send_tag)(int fd, const struct tag *tag);
    void (*start_player)(struct player *player);
    void (*verify_input)(struct player *player, const uint8_t *bytes, size_t size);
};

extern const struct protocol http, rtmp;

void send_all(int fd, const void *bytes, size_t size);

/* Writes `value` in `size` bytes at `cursor`, and returns the end of the output. */
uint8_t *write_big_endian(uint8_t *cursor, uint32_t value, int size);

#endif
