/* An FLV encoder that is independent of the code under test. */
#ifndef TAGS_H
#define TAGS_H

#include "../support.h"

#define FILE_HEADER "FLV\1\5\0\0\0\11\0\0\0\0"

enum { AUDIO = 8, VIDEO = 9, SCRIPT = 18 };

constexpr size_t FILE_HEADER_SIZE = sizeof FILE_HEADER - 1;
constexpr int TAG_HEADER_SIZE = 11;
constexpr size_t TAG_OVERHEAD = TAG_HEADER_SIZE + 4;

/* A tag's data is `prefix`, then `padding` bytes whose values depend only on `padding`. */
struct tag {
    int type;
    const char *prefix;
    size_t prefix_size;
    uint32_t timestamp;
    size_t padding;
};

#define TAG(type, prefix) ((struct tag){type, prefix, sizeof(prefix) - 1, 0, 0})

#define METADATA TAG(SCRIPT, "\2\0\12onMetaData\10\0\0\0\0\0\0\11")
#define CUE TAG(SCRIPT, "\2\0\12onCuePoint")
#define AVC_CONFIG TAG(VIDEO, "\x17\0\0\0\0")
#define AVC_KEY TAG(VIDEO, "\x17\1\0\0\0")
#define AVC_INTER TAG(VIDEO, "\x27\1\0\0\0")
#define AAC_CONFIG TAG(AUDIO, "\xaf\0\x12\x10")
#define AAC_FRAME TAG(AUDIO, "\xaf\1")

/* A tag with an enhanced header: its first byte, and then the FourCC. */
#define ENHANCED(type, first_byte, codec) TAG(type, first_byte codec)

static inline struct tag with_timestamp(uint32_t timestamp, struct tag tag)
{
    tag.timestamp = timestamp;
    return tag;
}

static inline struct tag with_padding(size_t padding, struct tag tag)
{
    tag.padding = padding;
    return tag;
}

static inline size_t get_encoded_size(struct tag tag)
{
    return TAG_OVERHEAD + tag.prefix_size + tag.padding;
}

static inline uint8_t *write_big_endian(uint8_t *cursor, size_t number, int size)
{
    while (size-- > 0)
        *cursor++ = (uint8_t)(number >> 8 * size);
    return cursor;
}

/* Encodes `tag` at `cursor`, and returns the end of the output. */
static inline uint8_t *encode_tag(uint8_t *cursor, struct tag tag)
{
    cursor = write_big_endian(cursor, tag.type, 1);
    cursor = write_big_endian(cursor, tag.prefix_size + tag.padding, 3);
    cursor = write_big_endian(cursor, tag.timestamp, 3);
    cursor = write_big_endian(cursor, tag.timestamp >> 24, 1);
    cursor = write_big_endian(cursor, 0, 3); /* StreamID */
    cursor = mempcpy(cursor, tag.prefix, tag.prefix_size);
    for (size_t i = 0; i < tag.padding; i++)
        *cursor++ = (uint8_t)((i + tag.padding) % 251);
    return write_big_endian(cursor, get_encoded_size(tag) - 4, 4);
}

#endif
