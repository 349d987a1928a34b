/*
 * The libFuzzer target for the FLV reader, the timeline and the configuration cache. The result
 * must not depend on read sizes, each output tag must parse again, each failure must have a
 * message, no track's timestamps may decrease, and the cache must hold the newest configuration.
 */
#include "../../examples/live/config_cache.h"
#include "../../examples/live/timeline.h"
#include "../fuzz/fuzz.h"
#include "memory_source.h"

static void check_tags_equal(const struct flv_tag *tag, const struct flv_tag *other)
{
    CHECK(tag->size == other->size && tag->kind == other->kind &&
          tag->timestamp == other->timestamp);
    CHECK(memcmp(&tag->tracks, &other->tracks, sizeof tag->tracks) == 0);
    CHECK(memcmp(tag->bytes, other->bytes, tag->size) == 0);
}

static void check_cached(const struct config_cache *cache, const struct flv_tag *tag)
{
    size_t size = 0;
    int match_count = 0;

    for (const struct config_entry *entry = cache->head; entry; entry = entry->next) {
        size += entry->tag.size;
        if (entry->tag.kind == tag->kind &&
            track_set_intersects(&entry->tag.tracks, &tag->tracks)) {
            check_tags_equal(&entry->tag, tag);
            match_count++;
        }
    }
    CHECK(match_count == 1 && size == cache->size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct memory_source whole = {data, size, 0}, fragmented = {data, size, (uint32_t)size + 1};
    struct flv_reader reader = create_reader(&whole), other_reader = create_reader(&fragmented);
    struct timeline timeline = {};
    struct config_cache cache = {};
    struct flv_tag tag, other_tag;
    int result;

    while ((result = flv_read_tag(&reader, &tag)) > 0) {
        const size_t data_size = tag.size - FLV_TAG_HEADER_SIZE - 4;

        CHECK(memcmp(tag.bytes + FLV_TAG_HEADER_SIZE, whole.bytes - 4 - data_size, data_size) == 0);
        CHECK(flv_read_tag(&other_reader, &other_tag) == 1);
        check_tags_equal(&tag, &other_tag);
        CHECK(flv_get_tag_size(tag.bytes) == tag.size && flv_parse_tag(&other_tag) == 0);
        check_tags_equal(&tag, &other_tag);

        const bool has_lower_bound =
            tag.media_type != FLV_SCRIPT && timeline.state != TIMELINE_EMPTY;
        const uint32_t lower_bound = timeline.clocks[get_clock_index(&tag)].last_timestamp;

        timeline_rewrite_timestamp(&timeline, &tag);
        CHECK(!has_lower_bound || !is_before(tag.timestamp, lower_bound));
        if (tag.kind < FLV_CONFIG_KIND_COUNT) {
            CHECK(config_cache_add(&cache, &tag) == 0);
            check_cached(&cache, &tag);
        }
        if (tag.kind == FLV_OTHER)
            timeline_end_session(&timeline);
    }
    CHECK(result == 0 ? whole.remaining_size == 0 : *reader.error_message != '\0');
    CHECK(flv_read_tag(&other_reader, &other_tag) == result);
    CHECK(strcmp(other_reader.error_message, reader.error_message) == 0);
    config_cache_clear(&cache);
    flv_reader_free(&reader);
    flv_reader_free(&other_reader);
    return 0;
}
