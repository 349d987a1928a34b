/* Timing, memory and reporting for benchmark programs. */
#include "bench.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

/* Short rounds keep the contenders close in time, so that noise affects them equally. */
constexpr double ROUND_NS = 30e6;

void bench_fail(const char *file, int line, const char *condition)
{
    fprintf(stderr, "%s:%d: failed: %s (last error: %s)\n", file, line, condition, strerror(errno));
    exit(1);
}

long bench_parse_count(const char *text)
{
    char *end;
    const long count = strtol(text, &end, 10);

    REQUIRE(end != text && *end == '\0' && count >= 0);
    return count;
}

double bench_read_clock(clockid_t clock)
{
    struct timespec now;

    REQUIRE(clock_gettime(clock, &now) == 0);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

double bench_time(long (*batch)(void))
{
    batch();

    const double start = bench_read_clock(CLOCK_MONOTONIC);
    double elapsed;
    long operations = 0;
    do {
        operations += batch();
        elapsed = bench_read_clock(CLOCK_MONOTONIC) - start;
    } while (elapsed < ROUND_NS);
    return elapsed / (double)operations;
}

double bench_memory(int pid)
{
    char line[256];
    double kibibytes = 0;

    snprintf(line, sizeof line, "/proc/%d/status", pid);
    FILE *status = fopen(line, "re");
    REQUIRE(status);
    while (fgets(line, sizeof line, status))
        if (strncmp(line, "VmRSS:", 6) == 0 || strncmp(line, "VmPTE:", 6) == 0)
            kibibytes += strtod(line + 6, nullptr);
    fclose(status);
    return kibibytes * 1024;
}

static int compare_doubles(const void *a, const void *b)
{
    const double left = *(const double *)a, right = *(const double *)b;

    return (left > right) - (left < right);
}

double bench_quantile(double *samples, long count, long permille)
{
    qsort(samples, count, sizeof *samples, compare_doubles);
    return samples[(count - 1) * permille / 1000];
}

void bench_report(double value)
{
    printf("%.3f\n", value);
    REQUIRE(fflush(stdout) == 0);
    _Exit(0); /* some peers' destructors would wait for parked threads */
}

int bench_listen(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), on = 1;

    REQUIRE(fd >= 0);
    REQUIRE(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0);
    REQUIRE(bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, SOMAXCONN) == 0);
    REQUIRE(getsockname(fd, (struct sockaddr *)&address, &size) == 0);
    printf("listening on 127.0.0.1:%d\n", ntohs(address.sin_port));
    fflush(stdout);
    return fd;
}

struct sockaddr_in bench_get_server_address(void)
{
    const char *const address = getenv("ADDRESS");

    REQUIRE(address && strrchr(address, ':'));
    return (struct sockaddr_in){
        .sin_family = AF_INET,
        .sin_addr = {htonl(INADDR_LOOPBACK)},
        .sin_port = htons(bench_parse_count(strrchr(address, ':') + 1)),
    };
}
