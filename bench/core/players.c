/*
 * The pattern of a media server such as SRS: each player's thread sleeps 350 ms on its own phase,
 * and then writes the frames that have accumulated of a 1 Mbit/s stream, as three iovecs for each.
 * A child process receives and counts the bytes.
 *
 *   players cpu COUNT default|precise       prints the CPU microseconds for each second of stream
 *   players wakeups COUNT default|precise   only sleeps, and prints the wake-ups a second
 *
 * "precise" turns timer coalescing off, which gives the wake-ups of the library that SRS bundles.
 * ST 1.9 is no peer here: it rounds its poll's timeout down to milliseconds, and spins for the
 * rest.
 */
#include "../bench.h"

#include <netinet/tcp.h>
#include <st.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/wait.h>

constexpr st_utime_t SLEEP_US = 350000;
constexpr st_utime_t WARM_UP_US = 2 * SLEEP_US;
constexpr st_utime_t MEASURED_US = 4 * SLEEP_US;

/* 25 video and 43 audio frames a second. */
constexpr st_utime_t FRAME_US = 14706;
constexpr size_t VIDEO_SIZE = 4360;
constexpr size_t AUDIO_SIZE = 372;
constexpr size_t HEADER_SIZE = 11;
constexpr size_t TRAILER_SIZE = 4;
constexpr int MAX_FRAME_COUNT = 128; /* in one write, and in the ring of payloads */

struct player {
    st_netfd_t fd; /* nullptr if it only sleeps */
    st_utime_t phase;
    char framing[MAX_FRAME_COUNT][HEADER_SIZE + TRAILER_SIZE];
    struct iovec iov[3 * MAX_FRAME_COUNT];
};

static char payloads[MAX_FRAME_COUNT][VIDEO_SIZE];
static unsigned long long sent_frame_count, sent_size;

static void send_frames(struct player *player, st_utime_t first, int count)
{
    struct iovec *iov = player->iov;

    REQUIRE(count <= MAX_FRAME_COUNT);
    for (int i = 0; i < count; i++) {
        const st_utime_t frame = first + i;
        const bool is_video = frame * 25 % 68 < 25;

        memset(player->framing[i], (int)frame, sizeof *player->framing);
        *iov++ = (struct iovec){player->framing[i], HEADER_SIZE};
        *iov++ =
            (struct iovec){payloads[frame % MAX_FRAME_COUNT], is_video ? VIDEO_SIZE : AUDIO_SIZE};
        *iov++ = (struct iovec){player->framing[i] + HEADER_SIZE, TRAILER_SIZE};
    }

    const ssize_t size = st_writev(player->fd, player->iov, 3 * count, 30000000);

    REQUIRE(size > 0);
    sent_size += size;
    sent_frame_count += count;
}

static void *run_player(void *arg)
{
    struct player *const player = arg;

    st_usleep(player->phase);
    for (st_utime_t first = st_utime() / FRAME_US, end;; first = end) {
        st_usleep(SLEEP_US);
        end = st_utime() / FRAME_US;
        if (player->fd)
            send_frames(player, first, (int)(end - first));
    }
    return nullptr;
}

/* Reads `count` connections until EOF, and writes the total size to `result_fd`. */
[[noreturn]] static void run_receiver(const struct sockaddr_in *address, long count, int result_fd)
{
    static char buffer[256 << 10];
    struct epoll_event events[256];
    const int epoll_fd = epoll_create1(0);
    unsigned long long total_size = 0;

    for (long i = 0; i < count; i++) {
        const int fd = socket(AF_INET, SOCK_STREAM, 0);

        REQUIRE(fd >= 0);
        REQUIRE(connect(fd, (const struct sockaddr *)address, sizeof *address) == 0);
        REQUIRE(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd,
                          &(struct epoll_event){EPOLLIN, {.fd = fd}}) == 0);
    }
    while (count > 0) {
        for (int i = epoll_wait(epoll_fd, events, 256, -1); i-- > 0;) {
            const ssize_t size = read(events[i].data.fd, buffer, sizeof buffer);

            REQUIRE(size >= 0);
            total_size += size;
            if (size == 0 && close(events[i].data.fd) == 0)
                count--;
        }
    }
    _exit(write(result_fd, &total_size, sizeof total_size) < 0);
}

/* Returns the descriptor from which to read the receiver's result. */
static int connect_players(struct player *players, long count)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    int result_fds[2];

    REQUIRE(listener >= 0);
    REQUIRE(bind(listener, (struct sockaddr *)&address, sizeof address) == 0);
    REQUIRE(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    REQUIRE(listen(listener, (int)count) == 0 && pipe(result_fds) == 0);
    if (fork() == 0)
        run_receiver(&address, count, result_fds[1]);
    close(result_fds[1]);
    for (long i = 0; i < count; i++)
        REQUIRE((players[i].fd = st_netfd_open_socket(accept(listener, nullptr, nullptr))));
    return result_fds[0];
}

static double count_wakeups(void)
{
    struct rusage usage;

    REQUIRE(getrusage(RUSAGE_SELF, &usage) == 0);
    return (double)usage.ru_nvcsw;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 4 && st_init() == 0);
    st_set_timer_coalescing(strcmp(argv[3], "default") == 0);

    const long count = bench_parse_count(argv[2]);
    const bool only_sleeps = strcmp(argv[1], "wakeups") == 0;
    struct player *const players = calloc(count, sizeof *players);

    REQUIRE(players);
    memset(payloads, 'p', sizeof payloads);

    const int result_fd = only_sleeps ? -1 : connect_players(players, count);

    for (long i = 0; i < count; i++) {
        players[i].phase = SLEEP_US * i / count;
        REQUIRE(st_thread_create(run_player, &players[i], 0, 0));
    }
    st_usleep(0);
    st_usleep(WARM_UP_US);

    const double start_cpu = bench_read_clock(CLOCK_PROCESS_CPUTIME_ID),
                 start_wakeups = count_wakeups();
    const st_utime_t start_time = st_utime();
    const unsigned long long start_frame_count = sent_frame_count;

    st_usleep(MEASURED_US);
    if (only_sleeps)
        bench_report((count_wakeups() - start_wakeups) * 1e6 / (double)(st_utime() - start_time));

    const double cpu_us = (bench_read_clock(CLOCK_PROCESS_CPUTIME_ID) - start_cpu) / 1000;
    const double stream_seconds =
        (double)((sent_frame_count - start_frame_count) * FRAME_US) / 1e6 / (double)count;
    unsigned long long received_size;

    for (long i = 0; i < count; i++)
        REQUIRE(shutdown(st_netfd_fileno(players[i].fd), SHUT_WR) == 0);
    REQUIRE(read(result_fd, &received_size, sizeof received_size) > 0 &&
            received_size == sent_size);
    bench_report(cpu_us / stream_seconds);
}
