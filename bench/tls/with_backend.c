/*
 * Forks an echo server for requests of SIZE bytes, and executes a proxy in front of it.
 *
 *   with_backend SIZE PROGRAM ARGUMENT...
 *
 * The server's address is in $BACKEND, and replaces any argument "BACKEND". Without such an
 * argument, the proxy also inherits a listening socket, whose descriptor is in $LISTENER.
 */
#include "../bench.h"

#include <signal.h>
#include <st_net.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

static size_t size;

/* Replies only to a complete request, so that the two ends cannot deadlock in writes. */
static void echo_input(st_stream_t stream, void *)
{
    const char *request;

    while (st_stream_peek(stream, &request, size, ST_UTIME_NO_TIMEOUT) == (ssize_t)size &&
           st_stream_write(stream, request, size, ST_UTIME_NO_TIMEOUT) >= 0)
        st_stream_consume(stream, size);
}

int main(int argc, char **argv)
{
    char backend[ST_ADDRESS_TEXT_SIZE], number[16];
    bool has_backend_argument = false;

    REQUIRE(argc > 2 && st_init() == 0);
    size = (size_t)bench_parse_count(argv[1]);

    st_netfd_t listener = st_listen("127.0.0.1:0", 0, ST_UTIME_NO_TIMEOUT);

    REQUIRE(listener && st_local_address(listener, backend) && setenv("BACKEND", backend, 1) == 0);

    const pid_t child = fork();

    if (child == 0) {
        REQUIRE(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && close(STDOUT_FILENO) == 0);
        REQUIRE(st_server_start(listener, &(struct st_server_options){.handler = echo_input}));
        return st_usleep(ST_UTIME_NO_TIMEOUT);
    }
    for (int i = 2; i < argc; i++) {
        if (strcmp(argv[i], "BACKEND") == 0) {
            argv[i] = backend;
            has_backend_argument = true;
        }
    }
    if (!has_backend_argument) {
        snprintf(number, sizeof number, "%d", bench_listen());
        REQUIRE(setenv("LISTENER", number, 1) == 0);
    }
    REQUIRE(child > 0 && execvp(argv[2], argv + 2) == 0);
}
