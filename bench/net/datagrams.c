/*
 * The time per datagram on loopback, in batches. The kernel delivers during the sender's system
 * call, so the send time includes delivery.
 *
 *   datagrams SENDER RECEIVER send COUNT SIZE    times only sending
 *   datagrams SENDER RECEIVER both COUNT SIZE    times sending and receiving
 *
 * SENDER is `batch`, `sendto` or `sendmmsg`; RECEIVER is `batch` or `recv`.
 */
#include "../bench.h"

#include <netinet/in.h>
#include <st_net.h>
#include <string.h>

constexpr size_t MAX_DATAGRAM_SIZE = 1472; /* the UDP payload of a 1500-byte IPv4 packet */
constexpr int MAX_BATCH_COUNT = 64;
constexpr int ROUND_COUNT = 500;

static int count;
static size_t size;

/* The padding makes the payloads non-contiguous, as they would be behind headers. */
static char packets[MAX_BATCH_COUNT][MAX_DATAGRAM_SIZE + 64];
static struct st_address peer = {.size = sizeof peer.storage};
static st_udp_t sender, receiver;
static int plain_sender, plain_receiver;

static void send_batch(void)
{
    struct st_datagram batch[MAX_BATCH_COUNT];

    for (int i = 0; i < count; i++)
        batch[i] = (struct st_datagram){packets[i], size, &peer, nullptr};
    REQUIRE(st_udp_send(sender, batch, count, ST_UTIME_NO_TIMEOUT) == count);
}

static void send_each(void)
{
    for (int i = 0; i < count; i++)
        REQUIRE(sendto(plain_sender, packets[i], size, 0, (struct sockaddr *)&peer.storage,
                       peer.size) == (ssize_t)size);
}

static void send_messages(void)
{
    struct mmsghdr messages[MAX_BATCH_COUNT];
    struct iovec iov[MAX_BATCH_COUNT];

    for (int i = 0; i < count; i++) {
        iov[i] = (struct iovec){packets[i], size};
        messages[i].msg_hdr = (struct msghdr){.msg_name = &peer.storage,
                                              .msg_namelen = peer.size,
                                              .msg_iov = &iov[i],
                                              .msg_iovlen = 1};
    }
    REQUIRE(sendmmsg(plain_sender, messages, (unsigned)count, 0) == count);
}

static void receive_batch(void)
{
    struct st_datagram batch[MAX_BATCH_COUNT];

    for (int done = 0; done < count;) {
        const int result = st_udp_recv(receiver, batch, count, 1000000);

        REQUIRE(result > 0);
        for (int i = 0; i < result; i++)
            REQUIRE(batch[i].size == size && memcmp(batch[i].data, packets[done++], size) == 0);
    }
}

static void receive_each(void)
{
    char packet[MAX_DATAGRAM_SIZE + 1];

    for (int i = 0; i < count; i++)
        REQUIRE(recv(plain_receiver, packet, sizeof packet, MSG_DONTWAIT) == (ssize_t)size &&
                memcmp(packet, packets[i], size) == 0);
}

/* Opens the receiver as a plain socket or as an st_udp_t, and returns its descriptor. */
static int open_receiver(bool is_plain)
{
    const struct sockaddr_in loopback = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};

    if (!is_plain) {
        REQUIRE(receiver = st_udp_open("127.0.0.1:0", nullptr, 0, 0));
        return st_netfd_fileno(st_udp_netfd(receiver));
    }
    plain_receiver = socket(AF_INET, SOCK_DGRAM, 0);
    REQUIRE(plain_receiver >= 0);
    REQUIRE(bind(plain_receiver, (const struct sockaddr *)&loopback, sizeof loopback) == 0);
    return plain_receiver;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 6 && st_init() == 0);
    REQUIRE((count = (int)bench_parse_count(argv[4])) <= MAX_BATCH_COUNT);
    REQUIRE((size = (size_t)bench_parse_count(argv[5])) <= MAX_DATAGRAM_SIZE);

    void (*const send_all)(void) = strcmp(argv[1], "batch") == 0    ? send_batch
                                   : strcmp(argv[1], "sendto") == 0 ? send_each
                                                                    : send_messages;
    const bool is_plain = strcmp(argv[2], "recv") == 0;
    double send_ns = 0, receive_ns = 0;

    REQUIRE(getsockname(open_receiver(is_plain), (struct sockaddr *)&peer.storage, &peer.size) ==
            0);
    REQUIRE(sender = st_udp_open("127.0.0.1:0", nullptr, 0, 0));
    plain_sender = st_netfd_fileno(st_udp_netfd(sender));
    for (int i = 0; i < count; i++)
        memset(packets[i], i, size);

    for (int round = -ROUND_COUNT / 10; round < ROUND_COUNT; round++) {
        const double start = bench_read_clock(CLOCK_MONOTONIC);
        send_all();
        const double middle = bench_read_clock(CLOCK_MONOTONIC);
        (is_plain ? receive_each : receive_batch)();

        if (round >= 0) {
            send_ns += middle - start;
            receive_ns += bench_read_clock(CLOCK_MONOTONIC) - middle;
        }
    }
    bench_report((send_ns + (strcmp(argv[3], "both") == 0 ? receive_ns : 0)) / ROUND_COUNT / count);
}
