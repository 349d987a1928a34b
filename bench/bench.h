/* Helpers for benchmark programs. They do not use libst, so that peers can link them too. */
#ifndef BENCH_H
#define BENCH_H

#include <netinet/in.h>
#include <time.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Exits with status 1 unless `condition` holds, so that failed work produces no measurement. */
#define REQUIRE(condition) ((condition) ? (void)0 : bench_fail(__FILE__, __LINE__, #condition))

[[noreturn]] void bench_fail(const char *file, int line, const char *condition);

/* Parses `text` as a non-negative integer, or exits. */
long bench_parse_count(const char *text);

/* Returns the value of `clock` in nanoseconds. */
double bench_read_clock(clockid_t clock);

/*
 * Calls batch(), which returns its operation count, once as a warm-up and then repeatedly for 30
 * ms. Returns nanoseconds per operation. A batch should take at least 10 us.
 */
double bench_time(long (*batch)(void));

/* Returns the RSS plus the page tables of process `pid`, in bytes. */
double bench_memory(int pid);

/* Sorts `samples`, and returns their quantile at `permille` / 1000. */
double bench_quantile(double *samples, long count, long permille);

/* Prints `value`, the program's only result, and exits. */
[[noreturn]] void bench_report(double value);

/* Returns a non-blocking socket that listens on loopback, and prints "listening on HOST:PORT". */
int bench_listen(void);

/* Returns the loopback address with the port from $ADDRESS. */
struct sockaddr_in bench_get_server_address(void);

#ifdef __cplusplus
}
#endif

#endif
