/* The live example's FLV reader. */
#include "memory_source.h"
#include "tags.h"

static uint8_t file[MIB];

/* Encodes a one-tag FLV in `file`, and returns its size. */
static size_t encode_file(struct tag tag)
{
    return (size_t)(encode_tag(mempcpy(file, FILE_HEADER, FILE_HEADER_SIZE), tag) - file);
}

/* Returns the kind of the file's first tag, or -errno. */
static int read_first_kind(size_t size)
{
    struct memory_source source = {file, size, 0};
    struct flv_reader reader = create_reader(&source);
    struct flv_tag tag;
    const int read_result = flv_read_tag(&reader, &tag),
              result = read_result > 0 ? (int)tag.kind : -errno;

    CHECK(read_result > 0 || *reader.error_message);
    flv_reader_free(&reader);
    return result;
}

#define CHECK_KIND(tag, expected) CHECK_EQ(read_first_kind(encode_file(tag)), expected)

BARE_TEST(legacy_tags_are_classified)
{
    CHECK_KIND(METADATA, FLV_METADATA);
    CHECK_KIND(CUE, FLV_OTHER);
    CHECK_KIND(AVC_CONFIG, FLV_VIDEO_CONFIG);
    CHECK_KIND(AVC_KEY, FLV_KEYFRAME);
    CHECK_KIND(AVC_INTER, FLV_INTERFRAME);
    CHECK_KIND(TAG(VIDEO, "\x17\2\0\0\0"), FLV_OTHER);        /* the end of a sequence */
    CHECK_KIND(TAG(VIDEO, "\x57\0"), FLV_OTHER);              /* a command */
    CHECK_KIND(TAG(VIDEO, "\x1c\0\0\0\0"), FLV_VIDEO_CONFIG); /* HEVC as codec 12 */
    CHECK_KIND(TAG(VIDEO, "\x12\0"), FLV_KEYFRAME);           /* H.263 has no packet type */
    CHECK_KIND(TAG(VIDEO, ""), FLV_OTHER);
    CHECK_KIND(AAC_CONFIG, FLV_AUDIO_CONFIG);
    CHECK_KIND(AAC_FRAME, FLV_AUDIO_FRAME);
    CHECK_KIND(TAG(AUDIO, "\x2f\0"), FLV_AUDIO_FRAME); /* MP3 has no packet type */
}

BARE_TEST(enhanced_tags_are_classified)
{
    CHECK_KIND(ENHANCED(VIDEO, "\x90", "hvc1"), FLV_VIDEO_CONFIG);
    CHECK_KIND(ENHANCED(VIDEO, "\x90", "av01"), FLV_VIDEO_CONFIG);
    CHECK_KIND(ENHANCED(VIDEO, "\x95", "av01"), FLV_VIDEO_CONFIG);
    CHECK_KIND(ENHANCED(VIDEO, "\x91", "av01"), FLV_KEYFRAME);
    CHECK_KIND(ENHANCED(VIDEO, "\x93", "hvc1"), FLV_KEYFRAME);
    CHECK_KIND(ENHANCED(VIDEO, "\xa3", "hvc1"), FLV_INTERFRAME);
    CHECK_KIND(ENHANCED(VIDEO, "\x92", "hvc1"), FLV_OTHER);
    CHECK_KIND(ENHANCED(VIDEO, "\xd4", "hvc1"), FLV_VIDEO_COLOR);
    CHECK_KIND(ENHANCED(VIDEO, "\x94", "hvc1"), FLV_VIDEO_COLOR);
    CHECK_KIND(TAG(VIDEO, "\xd1\0"), FLV_OTHER); /* a command */
    CHECK_KIND(ENHANCED(AUDIO, "\x90", "Opus"), FLV_AUDIO_CONFIG);
    CHECK_KIND(ENHANCED(AUDIO, "\x94", "Opus"), FLV_AUDIO_CHANNELS);
    CHECK_KIND(ENHANCED(AUDIO, "\x91", "Opus"), FLV_AUDIO_FRAME);
}

BARE_TEST(modex_data_is_skipped)
{
    CHECK_KIND(ENHANCED(VIDEO, "\x97\2...\1", "av01"), FLV_KEYFRAME);
    CHECK_KIND(ENHANCED(VIDEO, "\x97\0.\7\xff\0\1..\0", "av01"), FLV_VIDEO_CONFIG);
    CHECK_KIND(ENHANCED(AUDIO, "\x97\2...\1", "Opus"), FLV_AUDIO_FRAME);
}

/* `expected_tracks` is a bitmap of the track IDs below 64. */
static void check_tracks(struct tag input, enum flv_kind expected_kind, uint64_t expected_tracks)
{
    struct flv_tag tag = {.bytes = file, .size = (size_t)(encode_tag(file, input) - file)};

    CHECK_EQ(flv_parse_tag(&tag), 0);
    CHECK_EQ(tag.kind, expected_kind);
    CHECK_EQ(tag.tracks.words[0], expected_tracks);
}

BARE_TEST(multitrack_tags_give_their_track_ids)
{
    check_tracks(AAC_FRAME, FLV_AUDIO_FRAME, 1 << 0);
    check_tracks(TAG(AUDIO, "\x95\0mp4a\3.."), FLV_AUDIO_CONFIG, 1 << 3);
    check_tracks(TAG(AUDIO, "\x95\4Opus\3.."), FLV_AUDIO_CHANNELS, 1 << 3);
    check_tracks(TAG(AUDIO, "\x95\x11Opus\1\0\0\2..\4\0\0\0"), FLV_AUDIO_FRAME, 1 << 1 | 1 << 4);
    check_tracks(TAG(VIDEO, "\x96\x20hvc1\0\0\0\1.vp09\2\0\0\1."), FLV_VIDEO_CONFIG,
                 1 << 0 | 1 << 2);
    check_tracks(TAG(VIDEO, "\x97\2...\6\3hvc1\5."), FLV_KEYFRAME, 1 << 5);
    check_tracks(TAG(VIDEO, "\xa6\1hvc1\xff..."), FLV_INTERFRAME, 0);
    check_tracks(TAG(VIDEO, "\xd6\4hvc1\1."), FLV_VIDEO_COLOR, 1 << 1);
}

BARE_TEST(malformed_multitrack_tags_are_rejected)
{
    CHECK_KIND(TAG(AUDIO, "\x95\5Opus\1"), -EBADMSG);              /* nested */
    CHECK_KIND(TAG(AUDIO, "\x95\x11Opus\1\0\0\3.."), -EBADMSG);    /* truncated track */
    CHECK_KIND(TAG(VIDEO, "\x96\x21hvc1\1\0\0\1.hvc1"), -EBADMSG); /* truncated track header */
}

BARE_TEST(a_short_previous_tag_size_is_corrected)
{
    const int deficits[] = {1, TAG_HEADER_SIZE};

    for (int i = 0; i < COUNT(deficits); i++) {
        struct memory_source source = {file, encode_file(AVC_KEY), 0};
        struct flv_reader reader = create_reader(&source);
        struct flv_tag tag;

        file[source.remaining_size - 1] -= deficits[i];
        CHECK_EQ(flv_read_tag(&reader, &tag), 1);
        CHECK_EQ(tag.bytes[tag.size - 1], tag.size - 4);
        flv_reader_free(&reader);
    }
}

BARE_TEST(invalid_tags_are_rejected)
{
    CHECK_KIND(TAG(7, "x"), -EBADMSG);
    CHECK_KIND(TAG(AUDIO, "\xaf"), -EBADMSG);
    CHECK_KIND(TAG(AUDIO, "\xaf\2"), -EBADMSG);
    CHECK_KIND(TAG(VIDEO, "\x17\0\0\0"), -EBADMSG);
    CHECK_KIND(TAG(VIDEO, "\x17\3\0\0\0"), -EBADMSG);
    CHECK_KIND(ENHANCED(VIDEO, "\x90", "hvc"), -EBADMSG);
    CHECK_KIND(ENHANCED(AUDIO, "\x90", ""), -EBADMSG);
    CHECK_KIND(ENHANCED(VIDEO, "\x97\x09", "av01"), -EBADMSG);
    CHECK_KIND(ENHANCED(VIDEO, "\x96\x31", "av01\1"), -ENOTSUP);
    CHECK_KIND(ENHANCED(AUDIO, "\x95\1", "Opus"), -EBADMSG);
    CHECK_KIND(TAG(0x20 | VIDEO, "x"), -ENOTSUP);
}

BARE_TEST(size_limits_are_exact)
{
    const size_t max_size = create_reader(nullptr).max_tag_size,
                 base_size = get_encoded_size(AVC_KEY);

    CHECK_KIND(with_padding(max_size - base_size, AVC_KEY), FLV_KEYFRAME);
    CHECK_KIND(with_padding(max_size - base_size + 1, AVC_KEY), -EMSGSIZE);
    CHECK_KIND(with_padding(FLV_MAX_CONFIG_SIZE - base_size, AVC_CONFIG), FLV_VIDEO_CONFIG);
    CHECK_KIND(with_padding(FLV_MAX_CONFIG_SIZE - base_size + 1, AVC_CONFIG), -EMSGSIZE);
}

BARE_TEST(invalid_framing_is_rejected)
{
    const size_t size = encode_file(AVC_KEY), corrupt_offsets[] = {0, 3, 5, 8, size - 1};

    for (size_t truncated_size = 1; truncated_size < size; truncated_size++)
        if (truncated_size != FILE_HEADER_SIZE)
            CHECK_EQ(read_first_kind(truncated_size), -EBADMSG);
    for (int i = 0; i < COUNT(corrupt_offsets); i++) {
        encode_file(AVC_KEY);
        file[corrupt_offsets[i]] ^= 1;
        CHECK_EQ(read_first_kind(size), -EBADMSG);
    }
}

BARE_TEST(a_longer_file_header_is_skipped)
{
    static const char header[] = "FLV\1\5\0\0\0\13..\0\0\0\0";

    CHECK_EQ(read_first_kind(encode_tag(mempcpy(file, header, sizeof header - 1), AVC_KEY) - file),
             FLV_KEYFRAME);
}

BARE_TEST(short_reads_give_the_same_tags)
{
    const struct {
        struct tag tag;
        enum flv_kind kind;
    } candidates[] = {
        {METADATA, FLV_METADATA},     {AVC_CONFIG, FLV_VIDEO_CONFIG},
        {AVC_INTER, FLV_INTERFRAME},  {ENHANCED(VIDEO, "\x97\2...\1", "av01"), FLV_KEYFRAME},
        {AAC_FRAME, FLV_AUDIO_FRAME}, {CUE, FLV_OTHER}};

    for (uint32_t round = 0; round < 300; round++) {
        uint64_t seed = round + 1;
        uint8_t *end = mempcpy(file, FILE_HEADER, FILE_HEADER_SIZE);
        struct flv_tag expected[40], actual;

        for (int i = 0; i < COUNT(expected); i++) {
            const int index = (int)get_random_below(&seed, COUNT(candidates));
            struct tag tag =
                with_timestamp(get_random_below(&seed, 1ULL << 32), candidates[index].tag);

            tag.padding = get_random_below(&seed, 1 << get_random_below(&seed, 14));
            expected[i] = (struct flv_tag){.bytes = end,
                                           .size = get_encoded_size(tag),
                                           .timestamp = tag.timestamp,
                                           .kind = candidates[index].kind};
            end = encode_tag(end, tag);
        }

        struct memory_source source = {file, (size_t)(end - file), round};
        struct flv_reader reader = create_reader(&source);

        for (int i = 0; i < COUNT(expected); i++) {
            CHECK_EQ(flv_read_tag(&reader, &actual), 1);
            CHECK(actual.size == expected[i].size && actual.timestamp == expected[i].timestamp &&
                  actual.kind == expected[i].kind);
            CHECK(memcmp(actual.bytes, expected[i].bytes, actual.size) == 0);
        }
        CHECK_EQ(flv_read_tag(&reader, &actual), 0);
        CHECK_EQ(reader.flags, 5);
        flv_reader_free(&reader);
    }
}
