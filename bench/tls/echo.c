/* A TLS echo server, with a timeout on each call: echo CERTIFICATE KEY BUFFER_SIZE */
#include "../bench.h"

#include <st_tls.h>

constexpr st_utime_t TIMEOUT_US = 60'000'000;

static size_t buffer_size;

static void echo_input(st_stream_t client, void *context)
{
    char buffer[buffer_size];
    ssize_t size;

    if (st_tls_accept(client, context, TIMEOUT_US) < 0)
        return;
    while ((size = st_stream_read(client, buffer, sizeof buffer, TIMEOUT_US)) > 0)
        if (st_stream_write(client, buffer, (size_t)size, TIMEOUT_US) < 0)
            return;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 4 && st_init() == 0);
    buffer_size = (size_t)bench_parse_count(argv[3]);

    const struct st_tls_certificate files = {argv[1], argv[2]};
    const struct st_tls_options tls = {.certificates = &files, .certificate_count = 1};
    const struct st_server_options options = {.handler = echo_input,
                                              .arg = st_tls_new(ST_TLS_SERVER, &tls, TIMEOUT_US)};

    REQUIRE(options.arg && st_server_start(st_netfd_open_socket(bench_listen()), &options));
    return st_usleep(ST_UTIME_NO_TIMEOUT);
}
