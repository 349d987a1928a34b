/* Reads request and body files for the HTTP benchmarks. */
#ifndef READ_FILE_H
#define READ_FILE_H

#include "../bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr size_t MAX_FILE_SIZE = 4 << 20;

struct bytes {
    char *data;
    size_t size;
};

/* Returns the contents of `path` repeated `copies` times, followed by a NUL. */
static inline struct bytes read_file(const char *path, long copies)
{
    FILE *file = fopen(path, "re");
    char *data = calloc(MAX_FILE_SIZE, 1);

    REQUIRE(file && data);
    const size_t size = fread(data, 1, MAX_FILE_SIZE, file);
    REQUIRE(fclose(file) == 0 && size * copies < MAX_FILE_SIZE);
    for (long i = 1; i < copies; i++)
        memcpy(data + i * size, data, size);
    return (struct bytes){data, size * copies};
}

#endif
