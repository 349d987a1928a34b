/*
 * Prints a server's CPU time per request, in nanoseconds.
 *
 *   server_cpu 'SERVER COMMAND' 'LOAD COMMAND'
 *
 * The server is one process, and prints "listening on HOST:PORT". The load generator then starts
 * with that address in $ADDRESS. It prints its count of completed requests on a line, once after
 * its warm-up and once at the end. Each line is acknowledged on its stdin after the server's CPU
 * clock has been read, so a generator that waits for this excludes its setup and cleanup from the
 * result.
 */
#include "bench.h"
#include "child.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

struct sample {
    double request_count, cpu_ns;
};

static struct sample take_sample(const struct child *load, clockid_t server_clock)
{
    const long request_count = bench_parse_count(child_read_line(load));
    const struct sample sample = {(double)request_count, bench_read_clock(server_clock)};

    REQUIRE(write(load->input, "\n", 1) == 1);
    return sample;
}

int main(int argc, char **argv)
{
    clockid_t server_clock;

    REQUIRE(argc == 3);

    /*
     * A SCHED_BATCH process does not preempt when it wakes. On a shared core, the server and the
     * load generator then each process all pending work, as under saturation, which keeps the
     * kernel's context switches out of the result.
     */
    REQUIRE(pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){}) == 0);

    const struct child server = child_start_server(argv[1]);
    REQUIRE(clock_getcpuclockid(server.pid, &server_clock) == 0);

    const struct child load = child_start(argv[2]);
    const struct sample first = take_sample(&load, server_clock);
    const struct sample last = take_sample(&load, server_clock);
    REQUIRE(child_wait(&load) == 0 && last.request_count > first.request_count);

    child_kill(&server);
    bench_report((last.cpu_ns - first.cpu_ns) / (last.request_count - first.request_count));
}
