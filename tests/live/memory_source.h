/* An in-memory source for the FLV reader, with short reads of random sizes. */
#ifndef MEMORY_SOURCE_H
#define MEMORY_SOURCE_H

#include "../../examples/live/flv.h"

#include <string.h>

struct memory_source {
    const uint8_t *bytes;
    size_t remaining_size;
    uint32_t seed; /* selects the read sizes; 0 disables short reads */
};

static inline ssize_t read_memory(void *arg, void *buffer, size_t size)
{
    struct memory_source *const source = arg;

    if (source->seed) {
        source->seed = (source->seed * 1664525 + 1013904223) | 1;
        size = 1 + (source->seed >> 8) % (source->seed >> 31 ? size : 1);
    }
    size = size < source->remaining_size ? size : source->remaining_size;
    memcpy(buffer, source->bytes, size);
    source->bytes += size;
    source->remaining_size -= size;
    return (ssize_t)size;
}

static inline struct flv_reader create_reader(struct memory_source *source)
{
    return (struct flv_reader){.read = read_memory, .source = source, .max_tag_size = 1 << 17};
}

#endif
