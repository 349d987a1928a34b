/*
 * Prints a quantile of an echo server's latency at a fixed request rate, in microseconds.
 *
 *   paced 'SERVER COMMAND' CONNECTIONS REQUESTS_PER_SECOND PERMILLE
 *
 * The server is pinned to one core, and this program busy-polls on another. Latency is measured
 * from a request's scheduled time, which avoids coordinated omission. The result is the median of
 * several windows, because a virtual machine pauses for milliseconds every second or two.
 */
#include "../bench.h"
#include "../child.h"

#include <netinet/tcp.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <unistd.h>

constexpr int MAX_EVENTS = 64;
constexpr int TIMEOUT_SECONDS = 10;
constexpr int WINDOW_COUNT = 5;
constexpr long WINDOW_REQUEST_COUNT = 10'000;

/* Small enough that TCP never splits it. */
struct request {
    long number;
    char padding[56];
};

static long connection_count, rate;
static int *sockets, epoll_fd;

/* Pins this process to the CPU at index `rank` in `allowed`, counting from the last. */
static void pin_to_cpu(const cpu_set_t *allowed, int rank)
{
    cpu_set_t selected;
    int cpu = CPU_SETSIZE;

    while (rank >= 0) {
        REQUIRE(--cpu >= 0);
        rank -= CPU_ISSET(cpu, allowed) != 0;
    }
    CPU_ZERO(&selected);
    CPU_SET(cpu, &selected);
    REQUIRE(sched_setaffinity(0, sizeof selected, &selected) == 0);
}

static void connect_all(void)
{
    const struct sockaddr_in server = bench_get_server_address();

    sockets = calloc(connection_count, sizeof *sockets);
    epoll_fd = epoll_create1(0);
    REQUIRE(sockets && epoll_fd >= 0);
    for (long i = 0; i < connection_count; i++) {
        struct epoll_event event = {.events = EPOLLIN, .data.u64 = i};
        const int fd = sockets[i] = socket(AF_INET, SOCK_STREAM, 0);

        REQUIRE(fd >= 0 && setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
        REQUIRE(connect(fd, (const struct sockaddr *)&server, sizeof server) == 0);
        REQUIRE(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event) == 0);
    }
}

/* Sends `count` requests round-robin, and returns their latencies in a malloc'ed array. */
static double *run_requests(long count)
{
    double *const latencies = malloc(count * sizeof *latencies);
    const double start_time = bench_read_clock(CLOCK_MONOTONIC), period = 1e9 / (double)rate;
    struct epoll_event events[MAX_EVENTS];
    struct request reply;

    REQUIRE(latencies);
    for (long sent = 0, reply_count = 0; reply_count < count;) {
        const double elapsed = bench_read_clock(CLOCK_MONOTONIC) - start_time;

        REQUIRE(elapsed < TIMEOUT_SECONDS * 1e9);
        if (sent < count && elapsed >= (double)sent * period) {
            const struct request request = {.number = sent};

            REQUIRE(send(sockets[sent++ % connection_count], &request, sizeof request, 0) ==
                    sizeof request);
        }
        for (int i = epoll_wait(epoll_fd, events, MAX_EVENTS, 0); i-- > 0; reply_count++) {
            const long connection = (long)events[i].data.u64;

            REQUIRE(recv(sockets[connection], &reply, sizeof reply, MSG_WAITALL) == sizeof reply);
            REQUIRE(reply.number >= 0 && reply.number < sent);
            REQUIRE(reply.number % connection_count == connection);
            latencies[reply.number] =
                bench_read_clock(CLOCK_MONOTONIC) - start_time - (double)reply.number * period;
        }
    }
    return latencies;
}

int main(int argc, char **argv)
{
    cpu_set_t allowed;

    REQUIRE(argc == 5 && sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    connection_count = bench_parse_count(argv[2]);
    rate = bench_parse_count(argv[3]);
    REQUIRE(connection_count > 0 && rate > 1);

    pin_to_cpu(&allowed, 0);
    const struct child server = child_start_server(argv[1]);
    pin_to_cpu(&allowed, CPU_COUNT(&allowed) > 1);

    connect_all();
    free(run_requests(3 * connection_count));

    double quantiles[WINDOW_COUNT];

    for (int i = 0; i < WINDOW_COUNT; i++) {
        double *const latencies = run_requests(WINDOW_REQUEST_COUNT);

        quantiles[i] = bench_quantile(latencies, WINDOW_REQUEST_COUNT, bench_parse_count(argv[4]));
        free(latencies);
    }
    child_kill(&server);
    bench_report(bench_quantile(quantiles, WINDOW_COUNT, 500) / 1000);
}
