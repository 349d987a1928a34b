/* The allocator of stream structures. */
#ifndef ST_STREAM_POOL_H
#define ST_STREAM_POOL_H

#include "st_net.h"

/* Returns a zeroed stream that the calling VP owns. Errors: ENOMEM. */
st_stream_t st__stream_pool_alloc(void);

/* Frees `stream`, which may be orphaned. Until it is reused, a call on it fails with EBADF. */
void st__stream_pool_free(st_stream_t stream);

/*
 * Frees `stream`, to which the program has no valid handle. Returns each page that then holds only
 * such streams to the kernel.
 */
void st__stream_pool_discard(st_stream_t stream);

#endif
