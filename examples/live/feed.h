/*
 * A feed is a live stream: a name, at most one publisher, and any number of players.
 *
 * Its tags are contiguous in one ring buffer. A player is an offset into it, and is sent bytes
 * without a copy. The publisher never blocks: a player whose unsent bytes it overwrites is
 * disconnected. Everything belongs to one VP, so there are no locks.
 */
#ifndef FEED_H
#define FEED_H

#include "flv.h"

#include <st_net.h>

/* Set before the first feed is opened. */
extern struct feed_options {
    size_t ring_size;       /* a tag may use a quarter, and the GOP cache half */
    int max_streams;        /* feeds that have had a publisher and are still in use */
    int max_players;        /* across all feeds */
    st_utime_t merge_delay; /* how long tags accumulate before the players are woken */
    st_utime_t max_lag;     /* beyond this, a player skips to the last keyframe */
} feed_options;

struct feed;

/* ---- Publishing ---- */

/*
 * Makes the caller the publisher of `name`. If the current publisher is idle, waits until that one
 * resumes or leaves. Errors: EEXIST, it has an active publisher; ENOSPC, the stream limit is
 * reached; ENOMEM; those of st_cond_wait().
 */
[[nodiscard]] struct feed *feed_publish(const char *name);
void feed_unpublish(struct feed *feed);

/* Records that the publisher's connection has delivered input. */
void feed_record_input(struct feed *feed);

/*
 * Records that the publisher has timed out after `duration` of no input. Returns true if it must
 * now unpublish, because it is presumed dead and another publisher is waiting for the name.
 */
[[nodiscard]] bool feed_record_idle_time(struct feed *feed, st_utime_t duration);

/*
 * Rewrites the timestamp of `tag` and appends it. `flags` are the file header's. Can switch.
 * Errors: EMSGSIZE, the cached configuration tags exceed CONFIG_CACHE_MAX_SIZE; ENOMEM.
 */
[[nodiscard]] int feed_append_tag(struct feed *feed, struct flv_tag *tag, uint8_t flags);

/*
 * Wakes the players if the merge delay has expired. Returns the time until the next call is due, or
 * ST_UTIME_NO_TIMEOUT if no tag is pending.
 */
st_utime_t feed_flush_if_due(struct feed *feed);

/* ---- Playing ---- */

struct player {
    struct feed *feed;
    struct player *next, **link;
    st_stream_t connection; /* aborted if the player is overrun */

    /* Offsets in bytes since the feed was opened. All but `position` are tag boundaries. */
    uint64_t position;
    uint64_t segment_end;           /* the next offset at which the player can skip */
    uint64_t catch_up_end;          /* the feed's `end` at `catch_up_start_time` */
    size_t write_size;              /* bytes at `position` that are being sent */
    st_utime_t catch_up_start_time; /* when `catch_up_end` was set, or 0 if it is not behind */

    struct track_set unsynced_tracks; /* video tracks whose first keyframe it has yet to get */

    uint8_t *private_buffer; /* bytes that are being sent from outside the ring */
    bool has_header;
    bool is_overrun; /* the ring has been overwritten at `position` */
};

/* Adds `player` to the feed `name`, published or not. Errors: ENOSPC, `max_players`; ENOMEM. */
[[nodiscard]] int player_join(struct player *player, const char *name, st_stream_t connection);
void player_leave(struct player *player);

/*
 * Stores the next bytes to send in `bytes`. They are valid until the next call, or until the
 * connection is aborted. Returns 1, or 0 if none are available. Errors: ECONNABORTED, the player
 * was overrun; ENOMEM.
 */
[[nodiscard]] int player_get_next_bytes(struct player *player, struct iovec *bytes);

/* Waits for new tags or for the publisher to leave. Errors: those of st_cond_timedwait(). */
int player_wait(const struct player *player, st_utime_t timeout);

bool player_has_publisher(const struct player *player);

#endif
