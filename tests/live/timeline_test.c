/* The live example's timestamp correction. */
#include "../../examples/live/timeline.h"
#include "../test.h"

static struct timeline timeline;
static uint8_t track_id; /* of the next tag */

static uint32_t map_timestamp(enum flv_media_type media_type, enum flv_kind kind,
                              uint32_t timestamp)
{
    uint8_t bytes[15] = {};
    struct flv_tag tag = {.bytes = bytes,
                          .size = sizeof bytes,
                          .timestamp = timestamp,
                          .media_type = media_type,
                          .kind = kind,
                          .first_track_id = track_id};

    timeline_rewrite_timestamp(&timeline, &tag);
    CHECK_EQ((uint32_t)bytes[7] << 24 | bytes[4] << 16 | bytes[5] << 8 | bytes[6], tag.timestamp);
    return tag.timestamp;
}

static uint32_t map_video(uint32_t timestamp)
{
    return map_timestamp(FLV_VIDEO, FLV_KEYFRAME, timestamp);
}

static uint32_t map_audio(uint32_t timestamp)
{
    return map_timestamp(FLV_AUDIO, FLV_AUDIO_FRAME, timestamp);
}

BARE_TEST(the_first_publishers_timestamps_are_kept_across_wraparound)
{
    for (uint32_t timestamp = 0xffffff00; timestamp != 0x100; timestamp += 0x20) {
        CHECK_EQ(map_video(timestamp), timestamp);
        CHECK_EQ(map_audio(timestamp - 300), timestamp - 300);
    }
}

BARE_TEST(a_new_publisher_continues_with_its_tracks_in_sync)
{
    map_video(5000);
    map_audio(5020);
    timeline_end_session(&timeline);
    CHECK_EQ(map_timestamp(FLV_SCRIPT, FLV_METADATA, 900000), 0);
    CHECK_EQ(map_timestamp(FLV_VIDEO, FLV_VIDEO_CONFIG, 0), 5000);
    CHECK_EQ(map_timestamp(FLV_SCRIPT, FLV_OTHER, 900000), 5020);
    CHECK_EQ(map_audio(900000), 5120);
    CHECK_EQ(map_video(899960), 5080);
    CHECK_EQ(map_timestamp(FLV_SCRIPT, FLV_OTHER, 900010), 5130);
}

BARE_TEST(backward_jitter_is_clamped_and_a_reset_is_spliced)
{
    map_video(5000);
    CHECK_EQ(map_video(4990), 5000);
    CHECK_EQ(map_video(5040), 5040);
    CHECK_EQ(map_video(0), 5140);
    CHECK_EQ(map_audio(10), 5150);
    CHECK_EQ(map_timestamp(FLV_VIDEO, FLV_OTHER, 0), 5140);
}

BARE_TEST(one_outlier_timestamp_leaves_no_gap)
{
    map_video(5000);
    CHECK_EQ(map_video(0x70000000), 5100);
    CHECK_EQ(map_video(5080), 5200);
    CHECK_EQ(map_audio(5090), 5210);
}

BARE_TEST(a_track_may_begin_after_weeks_of_the_other)
{
    const uint32_t day_ms = 86400000;

    for (uint32_t timestamp = 0; timestamp <= 30 * day_ms; timestamp += 60000)
        CHECK_EQ(map_video(timestamp), timestamp);
    timeline_end_session(&timeline);
    CHECK_EQ(map_audio(0), 30 * day_ms + 100);
    CHECK_EQ(map_audio(23), 30 * day_ms + 123);
}

/* Of three tracks, those in `track_mask` jump by `jump_ms` after 2 s. No output may show it. */
static void check_clock_jump(int track_mask, int32_t jump_ms, bool jumps_back)
{
    constexpr uint32_t origin_ms = 200'000;

    timeline = (struct timeline){};
    for (uint32_t elapsed_ms = 0; elapsed_ms < 6000; elapsed_ms += 20) {
        const bool has_jumped = elapsed_ms >= 2000 && !(jumps_back && elapsed_ms >= 2040);

        for (int track = 0; track < (elapsed_ms % 40 ? 2 : 3); track++) {
            const uint32_t expected = origin_ms + elapsed_ms;
            const uint32_t input = expected + (has_jumped && track_mask >> track & 1 ? jump_ms : 0);

            track_id = track == 1;
            CHECK_EQ(track == 2 ? map_video(input) : map_audio(input), expected);
        }
    }
}

BARE_TEST(tracks_stay_in_sync_whichever_clocks_jump)
{
    const int32_t jumps_ms[] = {-202'000, -30'000, -1500, 1500, 30'000, 3'600'000, INT32_MAX};

    for (int track_mask = 1; track_mask < 8; track_mask++)
        for (size_t i = 0; i < sizeof jumps_ms / sizeof *jumps_ms; i++) {
            check_clock_jump(track_mask, jumps_ms[i], false);
            check_clock_jump(track_mask, jumps_ms[i], true);
        }
}

BARE_TEST(a_sparse_or_delayed_track_keeps_its_timestamps)
{
    for (uint32_t timestamp = 0; timestamp < 100'000; timestamp += 20) {
        CHECK_EQ(map_audio(timestamp), timestamp);
        if (timestamp >= 10'000 && timestamp % 5000 == 0)
            CHECK_EQ(map_video(timestamp - 8000), timestamp - 8000);
    }
}

BARE_TEST(tracks_with_unrelated_origins_are_aligned)
{
    for (uint32_t timestamp = 0; timestamp < 1000; timestamp += 20) {
        CHECK_EQ(map_video(timestamp), timestamp);
        CHECK_EQ(map_audio(timestamp + 9'000'000), timestamp);
    }
}
