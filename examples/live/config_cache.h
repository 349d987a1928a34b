/* A cache of the latest metadata and sequence header tags, for each kind and track. */
#ifndef CONFIG_CACHE_H
#define CONFIG_CACHE_H

#include "flv.h"

/* Bounds the copy that each joining player gets. Real streams need a few KiB. */
constexpr size_t CONFIG_CACHE_MAX_SIZE = 1 << 20;

struct config_entry {
    struct config_entry *next;
    struct flv_tag tag; /* `tag.tracks` omits the tracks that a later entry has reconfigured */
    uint8_t bytes[];
};

/* Zero-initialize. Entries are sorted by kind and then by arrival, which is the order to send. */
struct config_cache {
    struct config_entry *head;
    size_t size; /* the sum of the entries' `tag.size` */
};

/* Stores a copy of `tag`, and frees the entries that it supersedes. Errors: ENOMEM. */
[[nodiscard]] int config_cache_add(struct config_cache *cache, const struct flv_tag *tag);

/* Moves every entry of `source` to `cache`, as if by config_cache_add(). */
void config_cache_merge(struct config_cache *cache, struct config_cache *source);

void config_cache_clear(struct config_cache *cache);

#endif
