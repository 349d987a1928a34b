/*
 * Timestamp correction. Each track has its own offset, since one clock can jump while the others
 * continue. Tracks whose clocks jump together end up with the same offset, so they stay in sync.
 */
#include "timeline.h"

/* Longer than a frame, and too short to stall a player. */
constexpr uint32_t SPLICE_GAP_MS = 100;

/* A step of up to this size is jitter, in either direction. */
constexpr uint32_t MAX_JITTER_MS = 1000;

/* Half of that, so that a jump near the threshold cannot be corrected in only one track. */
constexpr uint32_t MAX_REGULAR_STEP_MS = MAX_JITTER_MS / 2;

/* The longest plausible gap in a lone track, or skew between the first frames of two tracks. */
constexpr uint32_t MAX_GAP_MS = 60'000;

/* Keeps the `last_timestamp` of a long-idle track within the range of is_before(). */
constexpr uint32_t MAX_IDLE_MS = 1 << 30;

constexpr int CLOCK_COUNT = 2 * TRACK_ID_COUNT;

static uint32_t get_distance(uint32_t timestamp, uint32_t other)
{
    return is_before(timestamp, other) ? other - timestamp : timestamp - other;
}

/* Starts a publisher's timeline at its first frame, whose input timestamp is `input`. */
static void restart_clocks(struct timeline *timeline, uint32_t input)
{
    uint32_t lower_bound = timeline->latest;

    if (timeline->state == TIMELINE_EMPTY) {
        lower_bound = input > MAX_GAP_MS ? input - MAX_GAP_MS : 0;
        timeline->latest = input;
    } else {
        timeline->offset = timeline->latest + SPLICE_GAP_MS - input;
    }
    for (int i = 0; i < CLOCK_COUNT; i++)
        timeline->clocks[i] = (struct track_clock){.last_timestamp = lower_bound};
    timeline->state = TIMELINE_RUNNING;
}

/* Returns true if a track other than `clock` has regular frames up to about `latest`. */
static bool has_reference_track(const struct timeline *timeline, const struct track_clock *clock)
{
    for (const struct track_clock *other = timeline->clocks; other < timeline->clocks + CLOCK_COUNT;
         other++)
        if (other != clock && other->frame_interval &&
            timeline->latest - other->last_timestamp <= MAX_JITTER_MS)
            return true;
    return false;
}

/* Returns the offset, of `fallback` and those in use, that maps `input` nearest to `latest`. */
static uint32_t find_nearest_offset(const struct timeline *timeline, uint32_t input,
                                    uint32_t fallback)
{
    const uint32_t exact = timeline->latest - input;
    uint32_t nearest = fallback;

    for (const struct track_clock *clock = timeline->clocks; clock < timeline->clocks + CLOCK_COUNT;
         clock++)
        if (clock->is_started && get_distance(clock->offset, exact) < get_distance(nearest, exact))
            nearest = clock->offset;
    return nearest;
}

/* Chooses the offset for a track's first frame, or for one that follows an irregular step. */
static uint32_t choose_offset(const struct timeline *timeline, const struct track_clock *clock,
                              uint32_t input)
{
    const uint32_t latest = timeline->latest, last = clock->last_timestamp;
    const uint32_t offset =
        find_nearest_offset(timeline, input, clock->is_started ? clock->offset : timeline->offset);
    const uint32_t output = input + offset;

    if (!clock->is_started)
        return get_distance(output, latest) <= MAX_GAP_MS ? offset : latest - input;

    const bool has_reference = has_reference_track(timeline, clock);

    if (!is_before(output + MAX_JITTER_MS, last) &&
        !is_before(latest + (has_reference ? MAX_JITTER_MS : MAX_GAP_MS), output))
        return offset;
    if (!has_reference)
        return latest + SPLICE_GAP_MS - input;

    /* Continue at the track's own frame rate, or else where the other tracks are. */
    const bool is_current = clock->frame_interval && latest - last <= MAX_JITTER_MS;

    return (is_current ? last + clock->frame_interval : latest) - input;
}

static uint32_t map_frame_timestamp(struct timeline *timeline, const struct flv_tag *frame)
{
    struct track_clock *const clock = &timeline->clocks[get_clock_index(frame)];

    if (timeline->state != TIMELINE_RUNNING)
        restart_clocks(timeline, frame->timestamp);
    if (timeline->latest - clock->last_timestamp > MAX_IDLE_MS)
        clock->last_timestamp = timeline->latest - MAX_IDLE_MS;

    const uint32_t step = frame->timestamp + clock->offset - clock->last_timestamp;

    if (!clock->is_started || step > MAX_REGULAR_STEP_MS) {
        timeline->offset = clock->offset = choose_offset(timeline, clock, frame->timestamp);
        clock->is_started = true;
    } else if (step > 0) {
        clock->frame_interval = (uint16_t)step;
    }
    if (is_before(clock->last_timestamp, frame->timestamp + clock->offset))
        clock->last_timestamp = frame->timestamp + clock->offset;
    if (is_before(timeline->latest, clock->last_timestamp))
        timeline->latest = clock->last_timestamp;
    return clock->last_timestamp;
}

/* A script tag may follow any track's clock. */
static uint32_t map_script_timestamp(const struct timeline *timeline, uint32_t input)
{
    if (timeline->state != TIMELINE_RUNNING)
        return timeline->state == TIMELINE_EMPTY ? input : timeline->latest;

    const uint32_t output = input + find_nearest_offset(timeline, input, timeline->offset);

    return get_distance(output, timeline->latest) <= MAX_GAP_MS ? output : timeline->latest;
}

void timeline_rewrite_timestamp(struct timeline *timeline, struct flv_tag *tag)
{
    if (tag->kind ==
        FLV_METADATA) /* ffmpeg treats onMetaData at any other timestamp as a subtitle */
        flv_set_timestamp(tag, 0);
    else if (tag->media_type == FLV_SCRIPT)
        flv_set_timestamp(tag, map_script_timestamp(timeline, tag->timestamp));
    else if (tag->kind < FLV_CONFIG_KIND_COUNT || tag->kind == FLV_OTHER)
        flv_set_timestamp(tag, timeline->clocks[get_clock_index(tag)].last_timestamp);
    else
        flv_set_timestamp(tag, map_frame_timestamp(timeline, tag));
}

void timeline_end_session(struct timeline *timeline)
{
    if (timeline->state == TIMELINE_RUNNING)
        timeline->state = TIMELINE_SESSION_ENDED;
}
