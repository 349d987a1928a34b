/* An HTTP server for the upload and file rows. `site DIRECTORY` keeps four files there open. */
#include "../bench.h"

#include <fcntl.h>
#include <st_http.h>
#include <string.h>

static int handle_upload(st_http_t http, void *)
{
    static char buffer[64 * 1024];
    ssize_t read_size;

    while ((read_size = st_http_read(http, buffer, sizeof buffer, ST_UTIME_NO_TIMEOUT)) > 0)
        continue;
    return read_size < 0 ? -1 : st_http_reply(http, 200, "text/plain", "Hello, World!\n", 14);
}

static int handle_download(st_http_t http, void *file)
{
    return st_http_reply_file(http, "text/plain", *(int *)file);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2 && chdir(argv[1]) == 0 && st_init() == 0);

    static const char *const paths[] = {"/files/small", "/files/medium", "/files/photo",
                                        "/files/large"};
    int files[sizeof paths / sizeof *paths];
    st_site_t site = st_site_new(nullptr);
    const struct st_server_options options = {.handler = st_http_serve, .arg = site};

    REQUIRE(st_site_route(site, "POST", "/upload", handle_upload, nullptr) == 0);
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++) {
        REQUIRE((files[i] = open(strrchr(paths[i], '/') + 1, O_RDONLY)) >= 0);
        REQUIRE(st_site_route(site, "GET", paths[i], handle_download, &files[i]) == 0);
    }
    REQUIRE(st_server_start(st_netfd_open_socket(bench_listen()), &options));
    return st_usleep(ST_UTIME_NO_TIMEOUT);
}
