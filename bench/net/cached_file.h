/* A temporary file in the page cache, in which each block starts with its own offset. */
#ifndef CACHED_FILE_H
#define CACHED_FILE_H

#include "../bench.h"

#include <stdint.h>
#include <stdlib.h>
#include <unistd.h>

constexpr int BLOCK_BYTES = 4096;
constexpr int BLOCK_COUNT = 1024;
constexpr int READ_COUNT = 2000;

struct block {
    int64_t offset;
    char padding[BLOCK_BYTES - sizeof(int64_t)];
};

/* Uses /var/tmp, because /tmp is often a tmpfs. */
static inline int create_cached_file(void)
{
    char path[] = "/var/tmp/st-XXXXXX";
    const int file = mkstemp(path);

    REQUIRE(file >= 0 && unlink(path) == 0);
    for (struct block block = {0}; block.offset < (int64_t)BLOCK_COUNT * BLOCK_BYTES;
         block.offset += BLOCK_BYTES)
        REQUIRE(write(file, &block, BLOCK_BYTES) == BLOCK_BYTES);
    return file;
}

static inline int64_t get_next_offset(void)
{
    static int64_t block;

    return (block = (block + 389) % BLOCK_COUNT) * BLOCK_BYTES;
}

#endif
