/* The benchmark of file_read.c, on uv_fs_read() with argv[1] reads in flight. */
#include "cached_file.h"

#include <uv.h>

constexpr long MAX_IN_FLIGHT = 64;

static struct read_operation {
    uv_fs_t request;
    int64_t offset;
    struct block block;
} read_operations[MAX_IN_FLIGHT];

static int file;
static long in_flight, reads_left;

static void on_read(uv_fs_t *request);

static void submit(struct read_operation *read_operation)
{
    const uv_buf_t buffer = uv_buf_init((char *)&read_operation->block, BLOCK_BYTES);

    if (reads_left-- > 0)
        REQUIRE(uv_fs_read(uv_default_loop(), &read_operation->request, file, &buffer, 1,
                           read_operation->offset = get_next_offset(), on_read) == 0);
}

static void on_read(uv_fs_t *request)
{
    struct read_operation *const read_operation = (struct read_operation *)request;

    REQUIRE(request->result == BLOCK_BYTES &&
            read_operation->block.offset == read_operation->offset);
    uv_fs_req_cleanup(request);
    submit(read_operation);
}

static long read_blocks(void)
{
    reads_left = READ_COUNT;
    for (long i = 0; i < in_flight; i++)
        submit(&read_operations[i]);
    REQUIRE(uv_run(uv_default_loop(), UV_RUN_DEFAULT) == 0);
    return READ_COUNT;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2 && (in_flight = bench_parse_count(argv[1])) <= MAX_IN_FLIGHT);
    file = create_cached_file();
    bench_report(bench_time(read_blocks));
}
