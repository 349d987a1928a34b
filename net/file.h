/* The page cache probe that st_stream_sendfile() uses. */
#ifndef ST_FILE_H
#define ST_FILE_H

#include <stddef.h>
#include <stdint.h>
#include <sys/stat.h>

/*
 * Returns how many of the `size` bytes at `offset` can be read without disk I/O, counting from
 * `offset`. Only the first `probe_size` bytes are probed; past them, only earlier results count.
 */
size_t st__file_get_cached_size(int file, const struct stat *status, int64_t offset, size_t size,
                                size_t probe_size);

#endif
