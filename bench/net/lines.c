/*
 * A line echo server.
 *
 *   lines stream SIZE    uses a buffered stream, and scans for each newline
 *   lines plain SIZE     uses one st_read and one st_write of SIZE bytes for each line
 */
#include "../bench.h"

#include <st_net.h>
#include <string.h>

constexpr st_utime_t TIMEOUT_US = 60'000'000;
constexpr size_t MAX_LINE_SIZE = 4096;

static size_t line_size;

static void echo_with_stream(st_stream_t client, void *)
{
    char line[MAX_LINE_SIZE + 1];
    ssize_t size;

    while ((size = st_stream_read_until(client, line, sizeof line, "\n", TIMEOUT_US)) > 0)
        if (st_stream_write(client, line, (size_t)size, TIMEOUT_US) < 0)
            break;
}

static void echo_with_netfd(st_stream_t client, void *)
{
    st_netfd_t fd = st_stream_netfd(client);
    char line[MAX_LINE_SIZE];
    ssize_t size;

    while ((size = st_read(fd, line, line_size, TIMEOUT_US)) > 0)
        if (st_write(fd, line, (size_t)size, TIMEOUT_US) < 0)
            break;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 3 && st_init() == 0);
    REQUIRE((line_size = (size_t)bench_parse_count(argv[2])) <= MAX_LINE_SIZE);

    const struct st_server_options options = {
        .handler = strcmp(argv[1], "plain") == 0 ? echo_with_netfd : echo_with_stream};

    REQUIRE(st_server_start(st_netfd_open_socket(bench_listen()), &options));
    return st_sleep(-1);
}
