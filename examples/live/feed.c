/* Fans out one publisher's tags to many players, each starting at a decodable frame. */
#include "feed.h"

#include "config_cache.h"
#include "timeline.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

constexpr uint64_t NO_POSITION = UINT64_MAX;

/* After this much stream time without video, or without its keyframes, start elsewhere. */
constexpr uint32_t VIDEO_TIMEOUT_MS = 30'000;

/* The most bytes in one write, after which a slow player frees ring space and can skip. */
constexpr size_t MAX_WRITE_SIZE = 256 << 10;

/* While a publisher has been idle for less than this, a second one is refused without waiting. */
constexpr st_utime_t MIN_IDLE_TIME_US = 1'000'000;

/* An idle publisher is replaced after this long, or twice its longest earlier pause if greater. */
constexpr st_utime_t MIN_TAKEOVER_TIME_US = 3'000'000;

/* The state of the current publisher, which is reset when it leaves. */
struct session {
    bool is_active;
    uint8_t flags; /* of its file header */
    st_utime_t idle_time, max_idle_time;

    /* The configuration in effect at the feed's `start`, and the changes since. */
    struct config_cache start_config, pending_config;

    /* Sets of video tracks. */
    struct track_set decodable_tracks; /* have had a keyframe */
    struct track_set start_tracks;     /* have their keyframe at `start` */
    struct track_set unsynced_tracks;  /* were in use at `start`, but have no keyframe there */
    struct track_set recent_tracks;    /* have had a frame since `start` */

    uint32_t start_timestamp, last_video_timestamp;
};

struct feed {
    const char *name; /* must be first: a pointer to a name is the search key in `feed_tree` */
    struct session session;
    struct timeline *timeline; /* allocated with `ring` */
    int waiting_publisher_count;
    struct player *players;

    uint8_t *ring;
    uint64_t end;          /* the offset after the latest tag */
    uint64_t start;        /* the latest tag at which decoding can begin, or NOWHERE */
    uint64_t min_position; /* a lower bound of the players' positions */

    st_cond_t updated;
    uint64_t notified_end;    /* `end`, when the players were last woken */
    st_utime_t wake_deadline; /* when to wake them, if `notified_end` < `end` */
};

struct feed_options feed_options;

static void *feed_tree; /* the root for tsearch(3) */
static int ring_count, player_count;

/* ---- Lookup by name ---- */

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void close_feed_if_unused(struct feed *feed)
{
    if (feed->session.is_active || feed->players || feed->waiting_publisher_count)
        return;
    tdelete(feed, &feed_tree, compare_names);
    if (feed->updated)
        st_cond_destroy(feed->updated);
    ring_count -= feed->ring != nullptr;
    free(feed->ring);
    free(feed->timeline);
    free(feed);
}

static void *release_and_fail(struct feed *feed, int error)
{
    close_feed_if_unused(feed);
    errno = error;
    return nullptr;
}

static struct feed *open_feed(const char *name)
{
    struct feed *const *const node = tfind(&name, &feed_tree, compare_names);
    if (node)
        return *node;

    const size_t name_size = strlen(name) + 1;
    struct feed *const feed = malloc(sizeof *feed + name_size);
    if (!feed)
        return nullptr;
    *feed = (struct feed){
        .name = memcpy(feed + 1, name, name_size), .start = NO_POSITION, .updated = st_cond_new()};
    return feed->updated && tsearch(feed, &feed_tree, compare_names)
               ? feed
               : release_and_fail(feed, ENOMEM);
}

/* ---- The GOP cache ---- */

static int cache_config(struct session *session, const struct flv_tag *tag)
{
    if (config_cache_add(&session->pending_config, tag) < 0)
        return -1;
    if (session->start_config.size + session->pending_config.size <= CONFIG_CACHE_MAX_SIZE)
        return 0;
    errno = EMSGSIZE;
    return -1;
}

/*
 * Decoding can start at a keyframe, or at an audio frame if there is no video. With several video
 * tracks, `start` follows the keyframes of one, so that the others' do not hide them.
 */
static bool can_start_at(const struct feed *feed, const struct flv_tag *tag)
{
    const struct session *const session = &feed->session;

    if (tag->kind == FLV_AUDIO_FRAME)
        return track_set_is_empty(&session->decodable_tracks) ||
               is_before(session->last_video_timestamp + VIDEO_TIMEOUT_MS, tag->timestamp);
    return tag->kind == FLV_KEYFRAME &&
           (feed->start == NO_POSITION || track_set_is_empty(&session->start_tracks) ||
            track_set_intersects(&session->start_tracks, &tag->tracks) ||
            is_before(session->start_timestamp + VIDEO_TIMEOUT_MS, tag->timestamp));
}

/* Makes `tag`, which is about to be appended, the point at which players start. */
static void set_start(struct feed *feed, const struct flv_tag *tag)
{
    struct session *const session = &feed->session;

    config_cache_merge(&session->start_config, &session->pending_config);
    for (struct config_entry *entry = session->start_config.head; entry; entry = entry->next)
        timeline_rewrite_timestamp(feed->timeline, &entry->tag);
    session->start_tracks = tag->kind == FLV_KEYFRAME ? tag->tracks : (struct track_set){};
    session->unsynced_tracks = session->recent_tracks;
    track_set_remove_all(&session->unsynced_tracks, &session->start_tracks);
    session->recent_tracks = (struct track_set){};
    session->start_timestamp = tag->timestamp;
    feed->start = feed->end;
}

/* ---- Publishing ---- */

static void wake_players(struct feed *feed)
{
    feed->notified_end = feed->end;
    st_cond_broadcast(feed->updated);
}

/* An aborted write does not read its bytes again, so they can be overwritten immediately. */
static void abort_players_before(struct feed *feed, uint64_t position)
{
    feed->min_position = feed->end;
    for (struct player *player = feed->players; player; player = player->next) {
        if (player->position < position) {
            player->is_overrun = true;
            st_stream_abort(player->connection);
        } else {
            feed->min_position = MIN(feed->min_position, player->position);
        }
    }
}

static void append_to_ring(struct feed *feed, const uint8_t *bytes, size_t size)
{
    const size_t ring_size = feed_options.ring_size, index = feed->end % ring_size;
    const size_t size_before_wrap = MIN(size, ring_size - index);

    if (feed->end + size - feed->min_position > ring_size)
        abort_players_before(feed, feed->end + size - ring_size);
    memcpy(feed->ring + index, bytes, size_before_wrap);
    memcpy(feed->ring, bytes + size_before_wrap, size - size_before_wrap);
    if (feed->notified_end == feed->end)
        feed->wake_deadline = st_utime() + feed_options.merge_delay;
    feed->end += size;
    if (feed->start != NO_POSITION && feed->end - feed->start > ring_size / 2)
        feed->start = NO_POSITION;
}

int feed_append_tag(struct feed *feed, struct flv_tag *tag, uint8_t flags)
{
    struct session *const session = &feed->session;
    const bool had_start = feed->start != NO_POSITION;

    session->flags = flags;
    if (tag->kind == FLV_KEYFRAME)
        track_set_add_all(&session->decodable_tracks, &tag->tracks);
    if (tag->kind == FLV_INTERFRAME &&
        !track_set_intersects(&session->decodable_tracks, &tag->tracks))
        return 0; /* no player could decode it */
    timeline_rewrite_timestamp(feed->timeline, tag);
    if (tag->kind < FLV_CONFIG_KIND_COUNT && cache_config(session, tag) < 0)
        return -1;
    if (can_start_at(feed, tag))
        set_start(feed, tag);
    if (tag->kind == FLV_KEYFRAME || tag->kind == FLV_INTERFRAME) {
        track_set_add_all(&session->recent_tracks, &tag->tracks);
        session->last_video_timestamp = tag->timestamp;
    }
    append_to_ring(feed, tag->bytes, tag->size);

    /* Let players run before their first `start` advances, and before a burst overruns them. */
    if ((!had_start && feed->start != NO_POSITION) ||
        feed->end - feed->notified_end > feed_options.ring_size / 8) {
        wake_players(feed);
        st_thread_yield();
    }
    return 0;
}

st_utime_t feed_flush_if_due(struct feed *feed)
{
    if (feed->notified_end != feed->end) {
        const st_utime_t now = st_utime();

        if (now < feed->wake_deadline)
            return feed->wake_deadline - now;
        wake_players(feed);
    }
    return ST_UTIME_NO_TIMEOUT;
}

void feed_record_input(struct feed *feed)
{
    struct session *const session = &feed->session;

    if (session->idle_time > session->max_idle_time)
        session->max_idle_time = session->idle_time;
    session->idle_time = 0;
    if (feed->waiting_publisher_count)
        wake_players(feed);
}

bool feed_record_idle_time(struct feed *feed, st_utime_t duration)
{
    struct session *const session = &feed->session;

    session->idle_time += duration;
    return feed->waiting_publisher_count && session->idle_time >= MIN_TAKEOVER_TIME_US &&
           session->idle_time >= 2 * session->max_idle_time;
}

/* Waits until the current publisher, if it is idle, has sent input or left. */
static int wait_for_idle_publisher(struct feed *feed)
{
    int result = 0;

    feed->waiting_publisher_count++;
    while (result == 0 && feed->session.idle_time >= MIN_IDLE_TIME_US)
        result = st_cond_wait(feed->updated);
    feed->waiting_publisher_count--;
    return result;
}

struct feed *feed_publish(const char *name)
{
    struct feed *const feed = open_feed(name);

    if (!feed)
        return nullptr;
    if (wait_for_idle_publisher(feed) < 0)
        return release_and_fail(feed, errno);
    if (feed->session.is_active)
        return release_and_fail(feed, EEXIST);
    if (!feed->ring) {
        if (ring_count == feed_options.max_streams)
            return release_and_fail(feed, ENOSPC);
        if (!feed->timeline)
            feed->timeline = calloc(1, sizeof *feed->timeline);
        if (!feed->timeline || !(feed->ring = malloc(feed_options.ring_size)))
            return release_and_fail(feed, ENOMEM);
        ring_count++;
    }
    feed->session.is_active = true;
    return feed;
}

void feed_unpublish(struct feed *feed)
{
    config_cache_clear(&feed->session.start_config);
    config_cache_clear(&feed->session.pending_config);
    feed->session = (struct session){};
    feed->start = NO_POSITION;
    timeline_end_session(feed->timeline);
    wake_players(feed);
    close_feed_if_unused(feed);
}

/* ---- Playing ---- */

int player_join(struct player *player, const char *name, st_stream_t connection)
{
    if (player_count == feed_options.max_players) {
        errno = ENOSPC;
        return -1;
    }

    struct feed *const feed = open_feed(name);
    if (!feed)
        return -1;
    *player = (struct player){.feed = feed,
                              .next = feed->players,
                              .link = &feed->players,
                              .connection = connection,
                              .position = NO_POSITION,
                              .segment_end = NO_POSITION,
                              .catch_up_end = NO_POSITION};
    if (player->next)
        player->next->link = &player->next;
    feed->players = player;
    player_count++;
    return 0;
}

void player_leave(struct player *player)
{
    *player->link = player->next;
    if (player->next)
        player->next->link = player->link;
    player_count--;
    free(player->private_buffer);
    close_feed_if_unused(player->feed);
}

/* Moves `player` to `start`, and stores the file header and configuration in `bytes`. */
static int skip_to_start(struct player *player, struct iovec *bytes)
{
    struct feed *const feed = player->feed;
    const struct config_cache *const config = &feed->session.start_config;

    if (!(player->private_buffer = malloc(FLV_HEADER_SIZE + config->size)))
        return -1;

    uint8_t *end = player->private_buffer;
    if (!player->has_header) {
        flv_write_header(end, feed->session.flags);
        end += FLV_HEADER_SIZE;
        player->has_header = true;
    }
    for (const struct config_entry *entry = config->head; entry; entry = entry->next) {
        memcpy(end, entry->bytes, entry->tag.size);
        end += entry->tag.size;
    }
    *bytes = (struct iovec){player->private_buffer, (size_t)(end - player->private_buffer)};

    player->position = player->segment_end = player->catch_up_end = feed->start;
    player->unsynced_tracks = feed->session.unsynced_tracks;
    player->catch_up_start_time = 0;
    feed->min_position = MIN(feed->min_position, feed->start);
    return 1;
}

/* A player lags by at least the time since `catch_up_end` was the end of the feed. */
static bool is_lagging(const struct player *player)
{
    return player->catch_up_start_time &&
           st_utime() - player->catch_up_start_time > feed_options.max_lag;
}

static void copy_from_ring(const struct feed *feed, uint64_t position, uint8_t *buffer, size_t size)
{
    const size_t index = position % feed_options.ring_size;
    const size_t size_before_wrap = MIN(size, feed_options.ring_size - index);

    memcpy(buffer, feed->ring + index, size_before_wrap);
    memcpy((char *)buffer + size_before_wrap, feed->ring, size - size_before_wrap);
}

static size_t get_tag_size(const struct feed *feed, uint64_t position)
{
    uint8_t header[FLV_TAG_HEADER_SIZE];

    copy_from_ring(feed, position, header, sizeof header);
    return flv_get_tag_size(header);
}

/* Returns the end of as many tags as fit in MAX_WRITE_SIZE, and of at least one. */
static uint64_t find_segment_end(const struct player *player)
{
    const uint64_t limit = player->position + MAX_WRITE_SIZE;

    if (player->catch_up_end <= limit)
        return player->catch_up_end;

    uint64_t end = player->position + get_tag_size(player->feed, player->position);

    for (uint64_t next; end < limit && (next = end + get_tag_size(player->feed, end)) <= limit;)
        end = next;
    return end;
}

/* Takes one tag for a player with `unsynced_tracks`. Returns 1, 0 if it is undecodable, or -1. */
static int filter_next_tag(struct player *player, struct iovec *bytes)
{
    struct flv_tag tag = {.size = get_tag_size(player->feed, player->position)};

    if (!(tag.bytes = malloc(tag.size)))
        return -1;
    copy_from_ring(player->feed, player->position, tag.bytes, tag.size);
    flv_parse_tag(&tag); /* flv_read_tag() has validated it */
    player->segment_end = player->position += tag.size;
    if (tag.kind == FLV_KEYFRAME)
        track_set_remove_all(&player->unsynced_tracks, &tag.tracks);
    track_set_remove_all(&tag.tracks, &player->unsynced_tracks);
    if (tag.kind == FLV_INTERFRAME && track_set_is_empty(&tag.tracks)) {
        free(tag.bytes);
        return 0;
    }
    *bytes = (struct iovec){player->private_buffer = tag.bytes, tag.size};
    return 1;
}

int player_get_next_bytes(struct player *player, struct iovec *bytes)
{
    const struct feed *const feed = player->feed;

    free(player->private_buffer);
    player->private_buffer = nullptr;
    player->position += player->write_size;
    player->write_size = 0;
    if (player->is_overrun) {
        errno = ECONNABORTED;
        return -1;
    }

    while (player->position == player->segment_end) {
        const bool has_start = feed->start != NO_POSITION;

        if (has_start && (player->position == NO_POSITION ||
                          (feed->start > player->position && is_lagging(player))))
            return skip_to_start(player, bytes);

        /* With no keyframe to skip to, wait for one rather than be overwritten. */
        if (!has_start && feed->session.is_active && player->position < feed->end &&
            feed->end - player->position > feed_options.ring_size / 2 && is_lagging(player))
            player->position = player->segment_end = player->catch_up_end = NO_POSITION;
        if (player->position >= feed->end) {
            player->catch_up_start_time = 0;
            return 0;
        }
        if (player->position == player->catch_up_end) {
            player->catch_up_end = feed->end;
            player->catch_up_start_time = st_utime();
        }
        if (track_set_is_empty(&player->unsynced_tracks)) {
            player->segment_end = find_segment_end(player);
        } else {
            const int result = filter_next_tag(player, bytes);

            if (result != 0)
                return result;
        }
    }

    const size_t index = player->position % feed_options.ring_size;

    player->write_size =
        MIN(player->segment_end - player->position, feed_options.ring_size - index);
    player->write_size = MIN(player->write_size, MAX_WRITE_SIZE);
    *bytes = (struct iovec){feed->ring + index, player->write_size};
    return 1;
}

int player_wait(const struct player *player, st_utime_t timeout)
{
    return st_cond_timedwait(player->feed->updated, timeout);
}

bool player_has_publisher(const struct player *player)
{
    return player->feed->session.is_active;
}
