/* Splits FLV into tags and classifies them. */
#include "flv.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr size_t FILE_HEADER_SIZE = 9;
constexpr size_t TAG_TRAILER_SIZE = 4; /* PreviousTagSize */
constexpr size_t FOURCC_SIZE = 4;      /* the codec ID in an enhanced header */
constexpr size_t AVC_HEADER_SIZE = 5;  /* frame type and codec, packet type, composition time */

/* The file header's flags. */
enum { HAS_VIDEO = 1, HAS_AUDIO = 4 };

/* TagType, and the Filter bit. */
enum { TAG_AUDIO = 8, TAG_VIDEO = 9, TAG_SCRIPT = 18, TAG_ENCRYPTED = 0x20 };

/* Fields of the first data byte. Codecs 12 and 13 are nonstandard, but SRS and CDNs use them. */
enum { SOUND_ENHANCED = 9, SOUND_AAC = 10 };
enum { VIDEO_ENHANCED = 0x80, FRAME_KEY = 1, FRAME_COMMAND = 5 };
enum { CODEC_AVC = 7, CODEC_MPEG4 = 9, CODEC_HEVC = 12, CODEC_AV1 = 13 };

/* Packet types. The first three are the same in legacy and enhanced headers. */
enum { SEQUENCE_START, CODED_FRAMES, SEQUENCE_END, MODEX = 7 };
enum { AUDIO_MULTICHANNEL_CONFIG = 4, AUDIO_MULTITRACK };
enum { VIDEO_CODED_FRAMES_X = 3, VIDEO_METADATA, VIDEO_TS_SEQUENCE_START, VIDEO_MULTITRACK };

static uint32_t read_big_endian(const uint8_t *bytes, int size)
{
    uint32_t value = 0;

    while (size-- > 0)
        value = value << 8 | *bytes++;
    return value;
}

static void write_big_endian(uint8_t *bytes, size_t value, int size)
{
    while (size-- > 0)
        *bytes++ = (uint8_t)(value >> 8 * size);
}

[[gnu::format(printf, 3, 4)]]
static int reject_input(struct flv_reader *reader, int error, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(reader->error_message, sizeof reader->error_message, format, arguments);
    va_end(arguments);
    errno = error;
    return -1;
}

/* ---- Parsing a tag's data. A negative packet type or kind is a negated errno value. ---- */

/* AvMultitrackType. */
enum { ONE_TRACK, MANY_TRACKS, MANY_TRACKS_MANY_CODECS };

/* Returns the offset of the byte that holds the packet type after any ModEx, or >= `size`. */
static size_t skip_modex(const uint8_t *data, size_t size)
{
    size_t offset = 0;

    while (offset < size && (data[offset] & 0x0f) == MODEX) {
        if (size - offset < 4)
            return size;
        offset += data[offset + 1] < 0xff ? 3U + data[offset + 1]
                                          : 5 + read_big_endian(data + offset + 2, 2);
    }
    return offset;
}

/* Parses from the AvMultitrackType byte on, and records the track IDs. Returns the packet type. */
static int parse_multitrack(struct flv_tag *tag, const uint8_t *data, size_t size)
{
    const int layout = data[0] >> 4;
    const size_t codec_size = layout == MANY_TRACKS_MANY_CODECS ? FOURCC_SIZE : 0;
    const size_t track_header_size = codec_size + (layout == ONE_TRACK ? 1 : 4);
    size_t offset = 1 + FOURCC_SIZE - codec_size;

    if (layout > MANY_TRACKS_MANY_CODECS)
        return -ENOTSUP;
    do {
        if (offset + track_header_size > size)
            return -EBADMSG;

        const uint8_t *const track_id = data + offset + codec_size;

        if (track_set_is_empty(&tag->tracks))
            tag->first_track_id = *track_id;
        track_set_add(&tag->tracks, *track_id);
        offset = layout == ONE_TRACK
                     ? size
                     : offset + track_header_size + read_big_endian(track_id + 1, 3);
    } while (offset != size);
    return data[0] & 0x0f;
}

/* Parses an ExAudioTagHeader or ExVideoTagHeader, and returns its packet type. */
static int parse_enhanced_header(struct flv_tag *tag, const uint8_t *data, size_t size,
                                 int multitrack_type)
{
    const size_t offset = skip_modex(data, size);

    if (offset + FOURCC_SIZE >= size)
        return -EBADMSG;
    if ((data[offset] & 0x0f) != multitrack_type)
        return data[offset] & 0x0f;

    const int type = parse_multitrack(tag, data + offset + 1, size - offset - 1);

    return type == multitrack_type ? -EBADMSG : type;
}

static int parse_audio(struct flv_tag *tag, const uint8_t *data, size_t size)
{
    int type = CODED_FRAMES;

    if (data[0] >> 4 == SOUND_ENHANCED)
        type = parse_enhanced_header(tag, data, size, AUDIO_MULTITRACK);
    else if (data[0] >> 4 == SOUND_AAC)
        type = size < 2 || data[1] > CODED_FRAMES ? -EBADMSG : data[1];

    switch (type) {
    case SEQUENCE_START:
        return FLV_AUDIO_CONFIG;
    case AUDIO_MULTICHANNEL_CONFIG:
        return FLV_AUDIO_CHANNELS;
    case CODED_FRAMES:
        return FLV_AUDIO_FRAME;
    default:
        return type < 0 ? type : FLV_OTHER;
    }
}

static int parse_video(struct flv_tag *tag, const uint8_t *data, size_t size)
{
    const int frame_type = data[0] >> 4 & 7, codec = data[0] & 0x0f;
    const bool is_enhanced = data[0] & VIDEO_ENHANCED;
    int type = CODED_FRAMES;

    if (is_enhanced)
        type = parse_enhanced_header(tag, data, size, VIDEO_MULTITRACK);
    else if (codec == CODEC_AVC || codec == CODEC_MPEG4 || codec == CODEC_HEVC ||
             codec == CODEC_AV1)
        type = size < AVC_HEADER_SIZE || data[1] > SEQUENCE_END ? -EBADMSG : data[1];

    /* A command has no FourCC or body. A metadata packet's frame type is ignored. */
    if (frame_type == FRAME_COMMAND && type != VIDEO_METADATA)
        return FLV_OTHER;

    switch (type) {
    case SEQUENCE_START:
    case VIDEO_TS_SEQUENCE_START:
        return FLV_VIDEO_CONFIG;
    case VIDEO_METADATA:
        return FLV_VIDEO_COLOR;
    case CODED_FRAMES:
    case VIDEO_CODED_FRAMES_X:
        return frame_type == FRAME_KEY ? FLV_KEYFRAME : FLV_INTERFRAME;
    default:
        return type < 0 ? type : FLV_OTHER;
    }
}

constexpr size_t AMF_STRING_HEADER_SIZE = 3; /* the type marker 2, and a 16-bit length */

static bool starts_with_amf_string(const uint8_t *data, size_t size, const char *text)
{
    const size_t length = strlen(text);

    return size >= AMF_STRING_HEADER_SIZE + length && data[0] == 2 &&
           read_big_endian(data + 1, 2) == length &&
           memcmp(data + AMF_STRING_HEADER_SIZE, text, length) == 0;
}

static size_t get_data_size(const struct flv_tag *tag)
{
    return tag->size - FLV_TAG_HEADER_SIZE - TAG_TRAILER_SIZE;
}

size_t flv_get_tag_size(const uint8_t header[static FLV_TAG_HEADER_SIZE])
{
    return FLV_TAG_HEADER_SIZE + read_big_endian(header + 1, 3) + TAG_TRAILER_SIZE;
}

int flv_parse_tag(struct flv_tag *tag)
{
    const uint8_t *const data = tag->bytes + FLV_TAG_HEADER_SIZE;
    const size_t size = get_data_size(tag);
    const int type = tag->bytes[0];
    int kind = FLV_OTHER;

    tag->timestamp = (uint32_t)tag->bytes[7] << 24 | read_big_endian(tag->bytes + 4, 3);
    tag->media_type = type == TAG_AUDIO ? FLV_AUDIO : type == TAG_VIDEO ? FLV_VIDEO : FLV_SCRIPT;
    tag->first_track_id = 0;
    tag->tracks = (struct track_set){};
    if (type == TAG_SCRIPT && starts_with_amf_string(data, size, "onMetaData"))
        kind = FLV_METADATA;
    else if (type != TAG_SCRIPT && size > 0)
        kind = type == TAG_AUDIO ? parse_audio(tag, data, size) : parse_video(tag, data, size);
    if (kind < 0)
        return -kind;
    track_set_add(&tag->tracks, tag->first_track_id);
    tag->kind = (enum flv_kind)kind;
    return 0;
}

/* "@setDataFrame" tells an RTMP server to store the rest. Players do not recognize such a tag. */
static void strip_set_data_frame(struct flv_tag *tag)
{
    static const char name[] = "@setDataFrame";
    constexpr size_t prefix_size = AMF_STRING_HEADER_SIZE + sizeof name - 1;

    if (!starts_with_amf_string(tag->bytes + FLV_TAG_HEADER_SIZE, get_data_size(tag), name))
        return;
    tag->bytes = memmove(tag->bytes + prefix_size, tag->bytes, FLV_TAG_HEADER_SIZE);
    tag->size -= prefix_size;
    write_big_endian(tag->bytes + 1, get_data_size(tag), 3);
}

/* ---- Reading ---- */

/* Reads into `buffer` from `offset` to `end`. Returns 1, 0 for EOF at offset 0, or -1. */
static int fill_buffer(struct flv_reader *reader, size_t offset, size_t end)
{
    if (!reader->buffer || end > reader->capacity) {
        uint8_t *const new_buffer = realloc(reader->buffer, end);

        if (!new_buffer)
            return -1;
        reader->buffer = new_buffer;
        reader->capacity = end;
    }
    while (offset < end) {
        const ssize_t read_size =
            reader->read(reader->source, reader->buffer + offset, end - offset);

        if (read_size <= 0)
            return read_size < 0 ? -1
                   : offset == 0 ? 0
                                 : reject_input(reader, EBADMSG, "FLV is truncated");
        offset += (size_t)read_size;
    }
    return 1;
}

static int read_file_header(struct flv_reader *reader)
{
    const int result = fill_buffer(reader, 0, FILE_HEADER_SIZE);

    if (result <= 0)
        return result;

    const size_t size = read_big_endian(reader->buffer + 5, 4);

    if (memcmp(reader->buffer, "FLV\1", 4) != 0 || size < FILE_HEADER_SIZE ||
        size > FLV_MAX_CONFIG_SIZE)
        return reject_input(reader, EBADMSG, "invalid FLV file header");
    reader->flags = reader->buffer[4] & (HAS_AUDIO | HAS_VIDEO);
    return fill_buffer(reader, FILE_HEADER_SIZE, size + TAG_TRAILER_SIZE);
}

int flv_read_tag(struct flv_reader *reader, struct flv_tag *tag)
{
    int result = reader->buffer ? 1 : read_file_header(reader);

    if (result <= 0 || (result = fill_buffer(reader, 0, FLV_TAG_HEADER_SIZE)) <= 0)
        return result;

    const int type = reader->buffer[0] & ~TAG_ENCRYPTED;
    const size_t size = flv_get_tag_size(reader->buffer), expected = size - TAG_TRAILER_SIZE;

    if (type != TAG_AUDIO && type != TAG_VIDEO && type != TAG_SCRIPT)
        return reject_input(reader, EBADMSG, "unknown tag type %d", type);
    if (reader->buffer[0] & TAG_ENCRYPTED)
        return reject_input(reader, ENOTSUP, "encrypted tags are not supported");
    if (size > reader->max_tag_size)
        return reject_input(reader, EMSGSIZE, "tag size %zu exceeds the limit of %zu", size,
                            reader->max_tag_size);
    if (fill_buffer(reader, FLV_TAG_HEADER_SIZE, size) < 0)
        return -1;

    /* Some muxers leave the first byte, or the whole tag header, out of PreviousTagSize. */
    const size_t actual = read_big_endian(reader->buffer + expected, TAG_TRAILER_SIZE);

    if (actual != expected && actual != expected - 1 && actual != expected - FLV_TAG_HEADER_SIZE)
        return reject_input(reader, EBADMSG, "PreviousTagSize %zu does not match tag size %zu",
                            actual, expected);

    *tag = (struct flv_tag){.bytes = reader->buffer, .size = size};
    if (type == TAG_SCRIPT)
        strip_set_data_frame(tag);
    write_big_endian(reader->buffer + expected, tag->size - TAG_TRAILER_SIZE, TAG_TRAILER_SIZE);

    const int error = flv_parse_tag(tag);

    if (error)
        return reject_input(reader, error, "%s in %s tag at %u ms",
                            error == ENOTSUP ? "unknown multitrack type" : "malformed header",
                            type == TAG_AUDIO ? "audio" : "video", tag->timestamp);
    if (tag->kind < FLV_CONFIG_KIND_COUNT && tag->size > FLV_MAX_CONFIG_SIZE)
        return reject_input(reader, EMSGSIZE,
                            "metadata or sequence header size %zu exceeds the limit of %zu",
                            tag->size, FLV_MAX_CONFIG_SIZE);
    return 1;
}

void flv_reader_free(struct flv_reader *reader)
{
    free(reader->buffer);
}

/* ---- Writing ---- */

void flv_write_header(uint8_t header[static FLV_HEADER_SIZE], uint8_t flags)
{
    const uint8_t bytes[FLV_HEADER_SIZE] = {'F', 'L', 'V', 1, flags, 0, 0, 0, FILE_HEADER_SIZE};

    memcpy(header, bytes, sizeof bytes);
}

void flv_set_timestamp(struct flv_tag *tag, uint32_t timestamp)
{
    const uint8_t bytes[] = {timestamp >> 16, timestamp >> 8, timestamp, timestamp >> 24};

    memcpy(tag->bytes + 4, bytes, sizeof bytes);
    tag->timestamp = timestamp;
}
