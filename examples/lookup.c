/* Resolves host names concurrently, so that the total time is that of the slowest DNS lookup. */
#include "example.h"

#include <st_flow.h>

static const char usage[] =
    "usage: lookup [-t SECONDS] NAME...\n"
    "Prints each name with its addresses, in order of preference, as the lookups complete.\n"
    "  -t  the timeout of each lookup (10)\n";

/* The thread pool's limit for lookups, so that no timeout is spent in its queue. */
constexpr int MAX_CONCURRENT_LOOKUPS = 48;
constexpr int MAX_ADDRESS_COUNT = 32;

static st_utime_t timeout = 10 * SECOND;
static int exit_status = EXIT_SUCCESS;

/* Returns 0 even if the lookup fails, because a failed task would cancel the group. */
static int resolve_name(void *arg)
{
    const char *name = arg;
    struct st_address addresses[MAX_ADDRESS_COUNT];
    char text[ST_ADDRESS_TEXT_SIZE];
    const int count = st_resolve(name, addresses, MAX_ADDRESS_COUNT, timeout);

    if (count < 0) {
        warnx("%s: %s", name, errno == ETIME ? "timed out" : st_error_text());
        exit_status = EXIT_FAILURE;
        return 0;
    }
    fputs(name, stdout);
    for (int i = 0; i < count; i++)
        printf(" %s", st_address_text(&addresses[i], text));
    putchar('\n');
    return fflush(stdout);
}

int main(int argc, char **argv)
{
    while (get_next_option(argc, argv, "t:h", usage) != -1)
        timeout = parse_number("-t", optarg, 1, 86400) * SECOND;
    if (optind == argc) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }

    st_group_t lookups =
        st_init() < 0 ? nullptr : st_group_new(MAX_CONCURRENT_LOOKUPS, 0, ST_UTIME_NO_TIMEOUT);
    if (!lookups)
        err(EXIT_FAILURE, "cannot start");
    for (int i = optind; i < argc; i++)
        if (st_group_spawn(lookups, resolve_name, argv[i], ST_UTIME_NO_TIMEOUT) < 0 &&
            errno != ECANCELED)
            err(EXIT_FAILURE, "cannot look up %s", argv[i]);
    if (st_group_wait(lookups, ST_UTIME_NO_TIMEOUT) < 0)
        err(EXIT_FAILURE, "cannot print");
    st_group_destroy(lookups);
    return exit_status;
}
