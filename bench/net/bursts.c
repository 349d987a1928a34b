/*
 * The time per st_sendto() when each peer has a thread that sends it bursts, on one shared socket.
 * It includes the poll before which a coalescing library sends, and the delivery on loopback. The
 * program uses only ST 1.9's calls.
 *
 *   bursts PEER_COUNT BURST_COUNT equal    every datagram is a full video packet
 *   bursts PEER_COUNT BURST_COUNT mixed    a video frame, whose last packet is short, then audio
 */
#include "../bench.h"

#include <st.h>
#include <string.h>

constexpr int MAX_PEER_COUNT = 64;
constexpr int MAX_BURST_COUNT = 64;
constexpr int VIDEO_SIZE = 1200;
constexpr int FRAME_END_SIZE = 700;
constexpr int AUDIO_SIZE = 160;
constexpr int TOTAL_DATAGRAM_COUNT = 10000;

struct peer {
    int osfd;
    struct sockaddr_in address;
};

static struct peer peers[MAX_PEER_COUNT];
static char packets[MAX_BURST_COUNT][VIDEO_SIZE];
static int sizes[MAX_BURST_COUNT];
static int burst_count;
static st_netfd_t sender;
static st_cond_t round_start;

static void *send_bursts(void *arg)
{
    const struct peer *const peer = arg;

    while (st_cond_wait(round_start) == 0)
        for (int i = 0; i < burst_count; i++)
            REQUIRE(st_sendto(sender, packets[i], sizes[i], (const struct sockaddr *)&peer->address,
                              sizeof peer->address, ST_UTIME_NO_TIMEOUT) == sizes[i]);
    return nullptr;
}

static void start_peer(struct peer *peer)
{
    struct sockaddr *const address = (struct sockaddr *)&peer->address;

    peer->address = (struct sockaddr_in){AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    REQUIRE((peer->osfd = socket(AF_INET, SOCK_DGRAM, 0)) >= 0);
    REQUIRE(bind(peer->osfd, address, sizeof peer->address) == 0);
    REQUIRE(getsockname(peer->osfd, address, &(socklen_t){sizeof peer->address}) == 0);
    REQUIRE(st_thread_create(send_bursts, peer, 0, 0));
}

/* Does not wait, so a datagram that was not sent in the measured time fails the benchmark. */
static void check_burst(const struct peer *peer)
{
    char packet[VIDEO_SIZE + 1];

    for (int i = 0; i < burst_count; i++)
        REQUIRE(recv(peer->osfd, packet, sizeof packet, MSG_DONTWAIT) == sizes[i] &&
                memcmp(packet, packets[i], (size_t)sizes[i]) == 0);
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 4 && st_init() == 0);

    const int peer_count = (int)bench_parse_count(argv[1]);

    burst_count = (int)bench_parse_count(argv[2]);
    REQUIRE(peer_count >= 1 && peer_count <= MAX_PEER_COUNT);
    REQUIRE(burst_count >= 1 && burst_count <= MAX_BURST_COUNT);
    for (int i = 0; i < burst_count; i++)
        memset(packets[i], i, (size_t)(sizes[i] = VIDEO_SIZE));
    if (strcmp(argv[3], "mixed") == 0) {
        REQUIRE(burst_count >= 2);
        sizes[burst_count - 2] = FRAME_END_SIZE;
        sizes[burst_count - 1] = AUDIO_SIZE;
    }
    REQUIRE(sender = st_netfd_open_socket(socket(AF_INET, SOCK_DGRAM, 0)));
    REQUIRE(round_start = st_cond_new());
    for (int i = 0; i < peer_count; i++)
        start_peer(&peers[i]);
    REQUIRE(st_usleep(0) == 0);

    const int round_count = TOTAL_DATAGRAM_COUNT / (peer_count * burst_count);
    double total_ns = 0;

    for (int round = -round_count / 10; round < round_count; round++) {
        const double start = bench_read_clock(CLOCK_MONOTONIC);

        REQUIRE(st_cond_broadcast(round_start) == 0 && st_usleep(0) == 0);
        if (round >= 0)
            total_ns += bench_read_clock(CLOCK_MONOTONIC) - start;
        for (int i = 0; i < peer_count; i++)
            check_burst(&peers[i]);
    }
    bench_report(total_ns / round_count / peer_count / burst_count);
}
