/*
 * The baseline for a live relay: buffers the publisher's chunks for the merge delay, and forwards
 * them unchanged with one system call per player. It parses nothing, supports no late players, and
 * blocks on a slow one.
 *
 *   floor MERGE_MS
 */
#include "../bench.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int MAX_PLAYERS = 10'000;

static char buffer[1 << 20];
static int players[MAX_PLAYERS], player_count;

/* The load generator sends each request head in one write, and no body until all players join. */
static int accept_request(int listener)
{
    REQUIRE(poll(&(struct pollfd){.fd = listener, .events = POLLIN}, 1, -1) == 1);

    const int fd = accept(listener, nullptr, nullptr);

    REQUIRE(fd >= 0 && recv(fd, buffer, sizeof buffer, 0) > 0);
    return fd;
}

static void accept_players(int listener, int publisher)
{
    static const char head[] = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    struct pollfd poll_fds[] = {{.fd = listener, .events = POLLIN},
                                {.fd = publisher, .events = POLLIN}};

    while (poll(poll_fds, 2, -1) > 0 && !poll_fds[1].revents) {
        REQUIRE(player_count < MAX_PLAYERS);
        players[player_count] = accept_request(listener);
        REQUIRE(send(players[player_count++], head, sizeof head - 1, 0) == sizeof head - 1);
    }
}

/* Returns the size of the input within `delay_ms` of its first byte, or 0 at EOF. */
static ssize_t read_merged(int publisher, long delay_ms)
{
    if (poll(&(struct pollfd){.fd = publisher, .events = POLLIN}, 1, -1) != 1)
        return 0;
    if (delay_ms > 0)
        usleep(delay_ms * 1000);
    return recv(publisher, buffer, sizeof buffer, 0);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2);

    const long delay_ms = bench_parse_count(argv[1]);
    const int listener = bench_listen(), publisher = accept_request(listener);

    accept_players(listener, publisher);
    for (ssize_t size; (size = read_merged(publisher, delay_ms)) > 0;)
        for (int i = 0; i < player_count; i++)
            REQUIRE(send(players[i], buffer, size, MSG_NOSIGNAL) == size);
    return 0;
}
