/* Helpers for the suites of every layer. A helper that fails ends the test as failed. */
#ifndef SUPPORT_H
#define SUPPORT_H

#include "test.h"

#include <netinet/in.h>
#include <st.h>
#include <stdlib.h>
#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MILLISECOND 1000LL
#define SECOND 1000000LL

/* A timeout that should never expire, even on a slow machine. */
#define TEST_TIMEOUT_US (30 * SECOND)

#define KIB 1024L
#define MIB (1024 * KIB)

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Converts an integer to a thread's argument or result. */
#define AS_POINTER(number) ((void *)(intptr_t)(number))

/* ---- Threads ---- */

/* Creates a joinable thread. spawn_and_run() also lets it run until it first waits. */
st_thread_t spawn(void *(*start)(void *arg), void *arg);
st_thread_t spawn_and_run(void *(*start)(void *arg), void *arg);

/* Joins a thread, and returns its result as a number. */
intptr_t join(st_thread_t thread);

/* Converts a call's return value to a thread result: `returned`, or -errno if it is -1. */
void *encode_result(intptr_t returned);

/* Start functions. Those that make a call return its encode_result(); read_byte(), the byte. */
void *return_argument(void *arg);
void *trace_letter(void *letter);
void *sleep_for(void *microseconds);
void *wait_on_cond(void *cond);
void *read_byte(void *netfd);
void *overflow_stack(void *unused);

/* Runs start(arg) on a new OS thread, joins it, and returns its result. */
void *run_on_os_thread(void *(*start)(void *arg), void *arg);

/* ---- The order of events ---- */

/* Appends `letter` to the trace. */
void append_trace(intptr_t letter);

/* Checks that the trace equals `expected`, and clears it. */
#define CHECK_TRACE(expected) check_trace(__FILE__, __LINE__, expected)
void check_trace(const char *file, int line, const char *expected);

/* ---- Descriptors ---- */

/* Data written to `peer` can be read from `local`. Sockets are bidirectional. */
struct pair {
    st_netfd_t local, peer;
};

struct pair open_tcp_pair(void);
struct pair open_unix_pair(int type);
struct pair open_pipe_pair(void);
void close_pair(struct pair pair);

/* Opens an IPv4 socket. */
st_netfd_t open_socket(int type);

/* The same, bound to a loopback port that it stores in *address. A stream socket listens. */
st_netfd_t open_bound_socket(int type, struct sockaddr_in *address);

/* Returns a TCP connection to the address. */
st_netfd_t connect_to(const struct sockaddr_in *address);

/* Writes a short string, without switching. */
void write_string(st_netfd_t fd, const char *text);

/* Writes until EAGAIN, and returns the number of bytes written. */
size_t fill_send_buffer(st_netfd_t fd);

/* Reads and discards `size` bytes. */
void discard_bytes(st_netfd_t fd, size_t size);

/* Blocks the whole VP until the kernel reports one of the events. */
void block_until(st_netfd_t fd, short events);

/* ---- Processes ---- */

struct child_result {
    int status;        /* the exit status, or minus the number of the fatal signal */
    char errors[8192]; /* the start of what was written to stderr */
};

/* Runs `body` in a forked child, which exits with 0 if it returns. Blocks the whole VP. */
struct child_result run_in_child(void (*body)(void));

#define CHECK_EXIT_STATUS(child_result, expected)                                                  \
    ((child_result).status == (expected)                                                           \
         ? (void)0                                                                                 \
         : FAIL("the child ended with %d, not %s: %s", (child_result).status, #expected,           \
                (child_result).errors))

/* Blocks the whole VP until `child` exits, and returns its status as in struct child_result. */
int wait_for_child(pid_t child);

/* ---- Measurements ---- */

/* The monotonic clock and the process's CPU time in microseconds, read without the library. */
int64_t get_monotonic_time(void);
int64_t get_cpu_time(void);

/* Spins for `microseconds` without calling the library. */
void busy_wait(int64_t microseconds);

/* Sleeps for 100 ms, and checks that the process used less than an eighth of that in CPU time. */
void check_vp_is_idle(void);

int count_descriptors(void);
int count_mappings(void);
int count_os_threads(void);
long get_resident_size(void);

/* Returns true under a sanitizer or an emulator, which increase run time and memory use. */
bool is_instrumented(void);

/* Returns a pseudorandom number less than `bound`, and advances *seed. */
uint64_t get_random_below(uint64_t *seed, uint64_t bound);

#ifdef __cplusplus
}
#endif

#endif
