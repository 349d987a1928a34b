/*
 * An FLV demuxer (Adobe FLV 10.1 and Enhanced RTMP v2). It parses only what a relay needs: tag
 * boundaries, timestamps, kinds and track IDs. Depends only on libc.
 */
#ifndef FLV_H
#define FLV_H

#include "track_set.h"

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* The file header, including PreviousTagSize0. */
constexpr size_t FLV_HEADER_SIZE = 13;

/* The limit for one configuration tag. Real ones have a few KiB at most. */
constexpr size_t FLV_MAX_CONFIG_SIZE = 64 << 10;

constexpr size_t FLV_TAG_HEADER_SIZE = 11;

enum flv_media_type : uint8_t { FLV_AUDIO, FLV_VIDEO, FLV_SCRIPT };

enum flv_kind : uint8_t {
    /* Configuration: valid until the next of its kind and track, and needed before any frame. */
    FLV_METADATA,
    FLV_VIDEO_CONFIG, /* a "sequence header" */
    FLV_VIDEO_COLOR,
    FLV_AUDIO_CONFIG,
    FLV_AUDIO_CHANNELS,
    FLV_CONFIG_KIND_COUNT,

    FLV_KEYFRAME = FLV_CONFIG_KIND_COUNT,
    FLV_INTERFRAME,
    FLV_AUDIO_FRAME,
    FLV_OTHER, /* cue points, SequenceEnd, commands and unknown packet types */
};

struct flv_tag {
    uint8_t *bytes; /* from the tag header through the following PreviousTagSize */
    size_t size;
    uint32_t timestamp; /* in milliseconds, modulo 2^32 */
    enum flv_media_type media_type;
    enum flv_kind kind;
    uint8_t first_track_id;
    struct track_set tracks; /* never empty: a tag that is not multitrack belongs to track 0 */
};

/* Set `read`, `source` and `max_tag_size`, and zero the other fields. */
struct flv_reader {
    ssize_t (*read)(void *source, void *buffer, size_t size); /* as read(2) */
    void *source;
    size_t max_tag_size;

    uint8_t flags;          /* the file header's audio and video flags */
    char error_message[96]; /* describes invalid input after a failure; otherwise empty */
    uint8_t *buffer;        /* nullptr until the file header has been read */
    size_t capacity;
};

/*
 * Reads one tag, whose bytes are valid until the next call. Removes a "@setDataFrame" prefix and
 * corrects PreviousTagSize. Returns 1, or 0 at EOF. Errors: EBADMSG, malformed or truncated;
 * EMSGSIZE, too large; ENOTSUP, encrypted or an unknown multitrack type; ENOMEM; those of `read`.
 */
[[nodiscard]] int flv_read_tag(struct flv_reader *reader, struct flv_tag *tag);

void flv_reader_free(struct flv_reader *reader);

/* Returns the size of the tag that starts with `header`, including its PreviousTagSize. */
size_t flv_get_tag_size(const uint8_t header[static FLV_TAG_HEADER_SIZE]);

/* Fills in `tag` from its `bytes` and `size`. Returns 0, EBADMSG or ENOTSUP. */
int flv_parse_tag(struct flv_tag *tag);

void flv_write_header(uint8_t header[static FLV_HEADER_SIZE], uint8_t flags);
void flv_set_timestamp(struct flv_tag *tag, uint32_t timestamp);

#endif
