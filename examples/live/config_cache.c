/* The cache of configuration tags, as a sorted linked list. */
#include "config_cache.h"

#include <stdlib.h>
#include <string.h>

static struct config_entry *unlink_entry(struct config_cache *cache, struct config_entry **link)
{
    struct config_entry *const entry = *link;

    *link = entry->next;
    cache->size -= entry->tag.size;
    return entry;
}

static void insert_entry(struct config_cache *cache, struct config_entry *entry)
{
    struct config_entry **link = &cache->head;

    while (*link && (*link)->tag.kind <= entry->tag.kind) {
        struct flv_tag *const older = &(*link)->tag;

        if (older->kind == entry->tag.kind)
            track_set_remove_all(&older->tracks, &entry->tag.tracks);
        if (track_set_is_empty(&older->tracks))
            free(unlink_entry(cache, link));
        else
            link = &(*link)->next;
    }
    entry->next = *link;
    *link = entry;
    cache->size += entry->tag.size;
}

int config_cache_add(struct config_cache *cache, const struct flv_tag *tag)
{
    struct config_entry *const entry = malloc(sizeof *entry + tag->size);

    if (!entry)
        return -1;
    entry->tag = *tag;
    entry->tag.bytes = memcpy(entry->bytes, tag->bytes, tag->size);
    insert_entry(cache, entry);
    return 0;
}

void config_cache_merge(struct config_cache *cache, struct config_cache *source)
{
    while (source->head)
        insert_entry(cache, unlink_entry(source, &source->head));
}

void config_cache_clear(struct config_cache *cache)
{
    while (cache->head)
        free(unlink_entry(cache, &cache->head));
}
