/* The test site on loopback, for real clients: `server until_killed`. /file is the file $PAGE. */
#include "client.h"

#include <fcntl.h>

TEST(until_killed)
{
    const char *const page = getenv("PAGE");

    site = create_test_site(&(struct st_http_limits){.body_size = 4 * MIB});
    add_route("GET", "/file", send_file, AS_POINTER(page ? open(page, O_RDONLY) : -1));
    abort_client(connect_client());
    printf("listening on %s\n", server_address);
    fflush(stdout);
    st_usleep(ST_UTIME_NO_TIMEOUT);
}
