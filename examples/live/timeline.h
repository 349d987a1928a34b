/*
 * Maps publishers' timestamps to the ones that players receive. Output timestamps continue across
 * publishers and clock discontinuities, and never decrease within a track.
 */
#ifndef TIMELINE_H
#define TIMELINE_H

#include "flv.h"

struct track_clock {
    uint32_t offset;         /* added to the track's input timestamps */
    uint32_t last_timestamp; /* output for its last frame; a lower bound for the next */
    uint16_t frame_interval; /* its last regular step, or 0 if it has had none */
    bool is_started;         /* the current publisher has sent a frame of this track */
};

/* Zero-initialize. All values are in milliseconds, modulo 2^32. */
struct timeline {
    enum : uint8_t { TIMELINE_EMPTY, TIMELINE_RUNNING, TIMELINE_SESSION_ENDED } state;
    uint32_t offset; /* the newest track offset, for script tags and tracks that start later */
    uint32_t latest; /* the greatest `last_timestamp` */
    struct track_clock clocks[2 * TRACK_ID_COUNT]; /* audio tracks, then video tracks */
};

/* Replaces the input timestamp of `tag` with its output timestamp. */
void timeline_rewrite_timestamp(struct timeline *timeline, struct flv_tag *tag);

/* Records that the next tag comes from a new publisher. */
void timeline_end_session(struct timeline *timeline);

/* Returns the index in `clocks` for an audio or video tag. */
static inline int get_clock_index(const struct flv_tag *tag)
{
    return (tag->media_type == FLV_VIDEO ? TRACK_ID_COUNT : 0) + tag->first_track_id;
}

/* Compares two timestamps in serial number arithmetic. */
static inline bool is_before(uint32_t timestamp, uint32_t other)
{
    return (int32_t)(timestamp - other) < 0;
}

#endif
