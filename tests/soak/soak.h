/*
 * The soak test: a server under fault injection, and clients that verify every byte of its output.
 * Each target has its own process with one VP, so the globals here describe one server.
 */
#ifndef SOAK_H
#define SOAK_H

#include "../support.h"

#include <st_net.h>

/* ---- soak.c: the driver ---- */

extern struct soak {
    char address[ST_ADDRESS_TEXT_SIZE]; /* the server's */
    struct st_tls *client_tls, *backend_tls;

    /* Incremented when resource exhaustion starts and when it ends, so it is odd meanwhile. */
    unsigned exhaustion_epoch;

    bool is_stopping; /* the server was signalled to stop; do not connect */
    bool drains;      /* it must still complete the earlier connections */

    st_utime_t slow_reading_end; /* until this time, some clients read slowly */
} soak;

/* Prints the message, the seed and the server's diagnostics, and exits with a failure. */
[[noreturn, gnu::format(printf, 1, 2)]] void report_failure(const char *format, ...);

#define REQUIRE(condition, ...) ((condition) ? (void)0 : report_failure(__VA_ARGS__))

/* ---- process.c: the server process ---- */

enum resource { GREEN_THREADS, OS_THREADS, DESCRIPTORS, EVENTFDS, HEAP, RESIDENT, RESOURCE_COUNT };

/* stop_server() sends `signal`, and requires exit status 0. */
void start_server(const char *const argv[]);
void stop_server(int signal);

/* Sends a signal to the process, or to each of its OS threads. */
void signal_server(int signal, bool each_thread);

/*
 * Limit the server to its current usage plus `headroom`, which may be negative, or make its
 * allocations fail, until remove_server_limits().
 */
void limit_server_descriptors(long headroom);
void limit_server_memory(long headroom);
void fail_server_allocations(void);
void remove_server_limits(void);

/* Stores the server's resource usage. Returns false if it is incomplete, as during startup. */
bool measure_server(long usage[RESOURCE_COUNT]);

/* Writes a thread dump of the server and the end of its log to stderr. */
void print_server_diagnostics(void);

/* ---- connection.c: connections with injected faults ---- */

constexpr size_t MAX_BLOCK_SIZE = 64 << 10;

/* Returns MAX_BLOCK_SIZE bytes at `offset` in the infinite pattern that `key` selects. */
const char *get_pattern(uint64_t key, size_t offset);

/* Returns a number below 2^bits, whose bit length is roughly uniform. */
size_t get_random_size(uint64_t *seed, int bits);

/* Returns true with a probability of 1 / `denominator`. */
static inline bool is_one_in(uint64_t *seed, uint64_t denominator)
{
    return get_random_below(seed, denominator) == 0;
}

static inline size_t get_min_size(size_t a, size_t b)
{
    return a < b ? a : b;
}

enum disconnect_mode { DISCONNECT_NEVER, DISCONNECT_RESET, DISCONNECT_HALF_CLOSE };

/* One thread may send while another reads. */
struct connection {
    st_stream_t stream;
    uint64_t seed;
    unsigned exhaustion_epoch; /* `soak.exhaustion_epoch` when the session started */
    enum disconnect_mode disconnect_mode;
    size_t steps_left;                      /* reads and writes until it disconnects */
    int send_delay_count, read_delay_count; /* remaining delays */
    size_t delay_period;                    /* a step is delayed with probability 1 / this */
    bool is_established;                    /* connected or received data before the stop signal */
    bool is_pipelined;                      /* a drain may end it between two responses */
    bool reads_slowly;
    bool may_fail; /* the client gave the server a reason to close it */
    bool has_failed;
};

/* Returns how a connection with this `seed` ends. */
enum disconnect_mode get_disconnect_mode(uint64_t seed);

/* Initialize `connection` from `stream`, or by connecting to the server, which can fail. */
void init_connection(struct connection *connection, st_stream_t stream, uint64_t seed,
                     unsigned exhaustion_epoch);
bool open_connection(struct connection *connection, uint64_t seed, unsigned exhaustion_epoch);

/* Returns true if the connection has not failed. */
bool close_connection(struct connection *connection);

/*
 * Marks the connection as failed and returns false. Fails the test with `message` unless the
 * client, resource exhaustion or a shutdown explains the failure.
 */
bool fail_connection(struct connection *connection, const char *message);

/* These return false or -1 after calling fail_connection(). */
bool send_bytes(struct connection *connection, const void *bytes, size_t size);
bool send_pattern(struct connection *connection, uint64_t key, size_t size);
bool half_close_connection(struct connection *connection);
ssize_t receive_bytes(struct connection *connection, void *buf, size_t size);
bool receive_line(struct connection *connection, char *line, size_t size);
bool expect_connection_eof(struct connection *connection);

/* Fails the test at the first differing byte. `offset` is added to its index in the message. */
void check_bytes(const void *actual, const void *expected, size_t size, size_t offset);

/* ---- http.c: HTTP messages ---- */

struct response {
    struct connection *connection;
    int status;
    bool is_last; /* the server closes the connection after it */
    char type[32];
    bool chunked, in_chunk;
    size_t remaining_size; /* bytes of the body or the current chunk */
};

/* An empty chunk ends the body. */
bool send_chunk(struct connection *connection, const void *bytes, size_t size);

/* Reads a response head, which must have `status` and `type` unless a failure is allowed. */
bool read_head(struct response *response, struct connection *connection, int status,
               const char *type);

/*
 * Reads up to `size` bytes of the body. Returns the count, which is less than `size` only at the
 * end of the body, or -1.
 */
ssize_t read_body(struct response *response, void *buf, size_t size);

/* ---- Clients. Each runs one session, and returns true if it completed. ---- */

bool run_echo_session(uint64_t seed);
bool run_proxy_session(uint64_t seed);
bool run_hello_session(uint64_t seed);
bool run_live_session(uint64_t seed);
bool run_chaos_session(uint64_t seed);

/* The proxy's upstream server: a handler for st_server_start(). */
void serve_as_backend(st_stream_t stream, void *);

#endif
