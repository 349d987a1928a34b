/* The time per cached 4 KiB read: `file_read st` uses st_file_pread, `file_read libc` pread. */
#include "cached_file.h"

#include <st_net.h>
#include <string.h>

static int file;
static bool uses_libc;

static long read_blocks(void)
{
    static struct block block;

    for (int i = 0; i < READ_COUNT; i++) {
        const int64_t offset = get_next_offset();
        const ssize_t result = uses_libc
                                   ? pread(file, &block, BLOCK_BYTES, offset)
                                   : st_file_pread(file, &block, BLOCK_BYTES, offset, 1000000);

        REQUIRE(result == BLOCK_BYTES && block.offset == offset);
    }
    return READ_COUNT;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2 && st_init() == 0);
    uses_libc = strcmp(argv[1], "libc") == 0;
    file = create_cached_file();
    bench_report(bench_time(read_blocks));
}
