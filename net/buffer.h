/* Byte queues that own memory only while they are not empty. */
#ifndef ST_BUFFER_H
#define ST_BUFFER_H

#include <stddef.h>

enum {
    ST__BUFFER_SIZE = 16384,             /* the maximum payload of a TLS record */
    ST__BULK_SIZE = 4 * ST__BUFFER_SIZE, /* large enough to amortize a system call */
    ST__BULK_MARGIN = 1024,              /* the extra capacity of a cached bulk block */
};

/* All zero while it has no memory. The contents are data[start] to data[end - 1]. */
struct st__buffer {
    char *data;
    size_t start, end, capacity;
};

static inline size_t st__buffer_get_size(const struct st__buffer *buffer)
{
    return buffer->end - buffer->start;
}

static inline size_t st__buffer_get_free_size(const struct st__buffer *buffer)
{
    return buffer->capacity - buffer->end;
}

/* Ensures `min_free_size` bytes after `end`; may move the contents. Needs a VP. Errors: ENOMEM. */
int st__buffer_reserve(struct st__buffer *buffer, size_t min_free_size);

/* Discards the contents and releases the memory. Preserves errno. */
void st__buffer_release(struct st__buffer *buffer);

/* Discards the first `size` bytes, and releases the memory if the buffer is then empty. */
static inline void st__buffer_drop(struct st__buffer *buffer, size_t size)
{
    buffer->start += size;
    if (buffer->start == buffer->end)
        st__buffer_release(buffer);
}

#endif
