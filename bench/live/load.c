/*
 * The load generator for a live relay at $ADDRESS, in server_cpu's protocol: a real-time 1 Mbit/s
 * publisher, and players that verify every byte. It counts milliseconds of stream received.
 *
 *   load http|rtmp video|both PLAYERS GOPS
 *
 * It fails if a player misses anything, or if the relay falls behind.
 */
#include "load.h"

#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int BYTES_PER_MS = 125;
constexpr int FRAME_MS = 40;
constexpr int GOP_MS = 1440; /* four merge delays of 350 ms, each rounded up to whole frames */
constexpr int WARMUP_MS = GOP_MS / 2;
constexpr int KEYFRAME_WEIGHT = 8; /* a keyframe's size, in interframes */
constexpr int SAMPLES_PER_FRAME = 1024;
constexpr int SAMPLES_PER_SECOND = 44100;
constexpr int AUDIO_FRAME_SIZE = 372; /* 128 kbit/s */
constexpr int MAX_DELAY_MS = 1000;    /* from when the last tag is due until every player has it */
constexpr int RECEIVE_TIMEOUT_MS = 10000;
constexpr int MAX_EVENTS = 256;

uint8_t *flv;
struct tag *tags;
int tag_count, config_count;

static const struct protocol *protocol;
static int epoll_fd;
static long playing_count, received_count;

void send_all(int fd, const void *bytes, size_t size)
{
    REQUIRE(send(fd, bytes, size, MSG_NOSIGNAL) == (ssize_t)size);
}

uint8_t *write_big_endian(uint8_t *cursor, uint32_t value, int size)
{
    while (size-- > 0)
        *cursor++ = (uint8_t)(value >> 8 * size);
    return cursor;
}

/* ---- The stream: H.264 and AAC headers with random payloads ---- */

static uint8_t *add_tag(uint8_t *cursor, int type, uint32_t timestamp, const char *prefix,
                        size_t size)
{
    static uint32_t random_state = 1;
    uint8_t *const data = cursor + TAG_HEADER_SIZE;

    write_big_endian(write_big_endian(write_big_endian(cursor, type, 1), size, 3), timestamp, 3);
    for (size_t i = 2; i < size; i++)
        data[i] = (random_state = random_state * 1664525 + 1013904223) >> 24;
    memcpy(data, prefix, 2);
    tags[tag_count++] = (struct tag){type, timestamp, data, size};
    return write_big_endian(data + size, TAG_HEADER_SIZE + size, TAG_TRAILER_SIZE);
}

static void make_stream(bool with_audio, long length_ms)
{
    const size_t video_rate = BYTES_PER_MS - (with_audio ? 16 : 0);
    const size_t frame_size = video_rate * GOP_MS / (GOP_MS / FRAME_MS - 1 + KEYFRAME_WEIGHT);

    flv = calloc(length_ms + GOP_MS, 2 * BYTES_PER_MS);
    tags = calloc(length_ms, sizeof *tags);
    REQUIRE(flv && tags);

    uint8_t *cursor =
        mempcpy(flv, with_audio ? "FLV\1\5\0\0\0\11\0\0\0" : "FLV\1\1\0\0\0\11\0\0\0", 13);

    cursor = add_tag(cursor, VIDEO, 0, "\x17\0", 40);
    if (with_audio)
        cursor = add_tag(cursor, AUDIO, 0, "\xaf\0", 4);
    config_count = tag_count;
    for (long timestamp = 0, sample_count = 0; timestamp < length_ms; timestamp++) {
        if (timestamp % GOP_MS == 0)
            cursor = add_tag(cursor, VIDEO, timestamp, "\x17\1", KEYFRAME_WEIGHT * frame_size);
        else if (timestamp % FRAME_MS == 0)
            cursor = add_tag(cursor, VIDEO, timestamp, "\x27\1", frame_size);
        if (with_audio && sample_count * 1000 / SAMPLES_PER_SECOND == timestamp) {
            cursor = add_tag(cursor, AUDIO, timestamp, "\xaf\1", AUDIO_FRAME_SIZE);
            sample_count += SAMPLES_PER_FRAME;
        }
    }
}

/* ---- Connections ---- */

/* SO_LINGER makes close send a reset, so that no ports stay in TIME_WAIT for the next round. */
static int connect_to_server(void)
{
    const struct sockaddr_in server = bench_get_server_address();
    const int fd = socket(AF_INET, SOCK_STREAM, 0);

    REQUIRE(fd >= 0);
    REQUIRE(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) ==
            0);
    REQUIRE(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    REQUIRE(connect(fd, (const struct sockaddr *)&server, sizeof server) == 0);
    return fd;
}

/* Verifies the input of one epoll_wait(). Returns false on timeout. */
static bool receive_input(int timeout_ms)
{
    static struct epoll_event events[MAX_EVENTS];
    static uint8_t bytes[256 << 10];
    const int ready_count = epoll_wait(epoll_fd, events, MAX_EVENTS, timeout_ms);

    for (int i = 0; i < ready_count; i++) {
        struct player *const player = events[i].data.ptr;
        const struct player before = *player;
        const ssize_t size = recv(player->fd, bytes, sizeof bytes, 0);

        REQUIRE(size > 0);
        protocol->verify_input(player, bytes, size);
        playing_count += player->is_playing - before.is_playing;
        received_count += player->received_count - before.received_count;
    }
    return ready_count > 0;
}

static void add_players(long count)
{
    constexpr int batch_size = 100; /* fits the smallest default backlog */
    static struct player *players;

    REQUIRE((players = calloc(count, sizeof *players)));
    for (long i = 0; i < count; i++) {
        struct epoll_event event = {.events = EPOLLIN, .data.ptr = &players[i]};

        players[i].fd = connect_to_server();
        protocol->start_player(&players[i]);
        REQUIRE(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, players[i].fd, &event) == 0);
        while (playing_count <= i && (i % batch_size == 0 || i == count - 1))
            REQUIRE(receive_input(RECEIVE_TIMEOUT_MS));
    }
}

static long get_time_ms(void)
{
    return (long)(bench_read_clock(CLOCK_MONOTONIC) / 1e6);
}

/* Publishes up to `end_ms`, waits until every player has received it, and prints the total. */
static void publish_until(int publisher, long end_ms)
{
    static int sent_count;
    const long origin = get_time_ms() - tags[sent_count].timestamp;

    for (; sent_count < tag_count && tags[sent_count].timestamp < end_ms; sent_count++) {
        for (long remaining_ms;
             (remaining_ms = origin + tags[sent_count].timestamp - get_time_ms()) > 0;)
            receive_input((int)remaining_ms);
        protocol->send_tag(publisher, &tags[sent_count]);
    }
    while (received_count < playing_count * sent_count)
        REQUIRE(receive_input(RECEIVE_TIMEOUT_MS));
    REQUIRE(get_time_ms() - origin - end_ms < MAX_DELAY_MS);
    printf("%ld\n", playing_count * end_ms);
    REQUIRE(fflush(stdout) == 0 && getchar() == '\n');
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 5 && (epoll_fd = epoll_create1(0)) >= 0);
    protocol = strcmp(argv[1], "rtmp") == 0 ? &rtmp : &http;

    const long length_ms = WARMUP_MS + bench_parse_count(argv[4]) * GOP_MS;
    const int publisher = connect_to_server();

    make_stream(strcmp(argv[2], "both") == 0, length_ms);
    protocol->start_publisher(publisher);
    add_players(bench_parse_count(argv[3]));
    publish_until(publisher, WARMUP_MS);
    publish_until(publisher, length_ms);
    return 0;
}
