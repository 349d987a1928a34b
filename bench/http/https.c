/* The hello example's "/" route over TLS. Usage: https PEM */
#include "../bench.h"

#include <st_http.h>
#include <st_tls.h>

constexpr st_utime_t TIMEOUT_US = 10'000'000;

static st_tls_t context;

static int handle_hello(st_http_t http, void *)
{
    return st_http_reply(http, 200, "text/plain", "Hello, World!\n", 14);
}

static void serve_https(st_stream_t stream, void *site)
{
    if (st_tls_accept(stream, context, TIMEOUT_US) == 0)
        st_http_serve(stream, site);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2 && st_init() == 0);

    const struct st_tls_certificate files = {.chain_file = argv[1]};
    const struct st_tls_options tls = {.certificates = &files, .certificate_count = 1};
    const struct st_server_options options = {.handler = serve_https, .arg = st_site_new(nullptr)};

    REQUIRE((context = st_tls_new(ST_TLS_SERVER, &tls, TIMEOUT_US)));
    REQUIRE(st_site_route(options.arg, "GET", "/", handle_hello, nullptr) == 0);
    REQUIRE(st_server_start(st_netfd_open_socket(bench_listen()), &options));
    return st_usleep(ST_UTIME_NO_TIMEOUT);
}
