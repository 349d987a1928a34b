/* An echo server with a thread for each connection, on one core or several. */
#include "example.h"

static const char usage[] =
    "usage: echo [-j N] [-t SECONDS] [-d SECONDS] [HOST:PORT]\n"
    "Sends back whatever its clients send. Listens on " DEFAULT_ADDRESS " by default.\n"
    "  -j  serve on this many VPs, each on an OS thread of its own (1)\n"
    "  -t  drop a client that stalls for this long (60)\n"
    "  -d  after SIGTERM or SIGINT, give open connections this long to finish (2)\n";

static st_utime_t timeout = 60 * SECOND;

/* Echoes the input until EOF, an error, or `timeout` without progress. */
static void echo_input(st_stream_t client, void *)
{
    st_stream_copy(client, client, ST_UNLIMITED, timeout);
}

int main(int argc, char **argv)
{
    struct st_server_options options = {.handler = echo_input, .on_error = log_accept_error};
    st_utime_t drain_time = 2 * SECOND;

    for (int option; (option = get_next_option(argc, argv, "j:t:d:h", usage)) != -1;) {
        if (option == 'j')
            options.vps = parse_number("-j", optarg, 1, 1024);
        else if (option == 't')
            timeout = parse_number("-t", optarg, 1, 86400) * SECOND;
        else
            drain_time = parse_number("-d", optarg, 0, 86400) * SECOND;
    }
    if (st_init() < 0)
        err(EXIT_FAILURE, "cannot start");

    st_signals_t signals = catch_stop_signals();
    st_netfd_t listener =
        listen_on(get_address_argument(argc, argv), options.vps > 1 ? ST_REUSEPORT : 0);
    st_server_t server = st_server_start(listener, &options);

    if (server)
        st_server_reserve_descriptors(server, 0); /* a copy works without its splice(2) pipe */
    stop_on_signal(server, signals, drain_time);
    return EXIT_SUCCESS;
}
