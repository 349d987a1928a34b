/*
 * Executes a server that can neither choose an ephemeral port nor report readiness, such as nginx.
 * Sets $PORT, and prints "listening on HOST:PORT" once the server accepts connections.
 *
 *   on_port PROGRAM ARGUMENT...
 */
#include "bench.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Binds without listening. SO_REUSEADDR lets the server bind the port, but no ephemeral bind. */
static struct sockaddr_in reserve_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int reserving_fd = socket(AF_INET, SOCK_STREAM, 0);

    REQUIRE(reserving_fd >= 0);
    REQUIRE(setsockopt(reserving_fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0);
    REQUIRE(bind(reserving_fd, (struct sockaddr *)&address, sizeof address) == 0);
    REQUIRE(getsockname(reserving_fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) ==
            0);
    return address;
}

static void report_readiness(const struct sockaddr_in *address, pid_t server)
{
    constexpr int MAX_ATTEMPTS = 5000;
    constexpr int RETRY_INTERVAL_US = 2000; /* 10 s in total */
    const int probe_fd = socket(AF_INET, SOCK_STREAM, 0);

    REQUIRE(probe_fd >= 0);
    for (int i = 0; connect(probe_fd, (const struct sockaddr *)address, sizeof *address) < 0; i++) {
        if (getppid() != server) /* the server failed, or is not installed */
            return;
        REQUIRE(i < MAX_ATTEMPTS && usleep(RETRY_INTERVAL_US) == 0);
    }
    printf("listening on 127.0.0.1:%d\n", ntohs(address->sin_port));
}

int main(int argc, char **argv)
{
    const struct sockaddr_in address = reserve_port();
    const pid_t server = getpid();
    char port[8];

    snprintf(port, sizeof port, "%d", ntohs(address.sin_port));
    REQUIRE(argc > 1 && setenv("PORT", port, 1) == 0);

    const pid_t child = fork();

    if (child == 0)
        report_readiness(&address, server);
    else
        REQUIRE(child > 0 && execvp(argv[1], argv + 1) == 0);
    return 0;
}
