/*
 * Networking and OS services for daemons: address parsing and DNS, buffered streams, a server loop,
 * batched UDP, file I/O, signals and child processes. The rules at the top of st.h apply, and also:
 *
 *   - An object belongs to the VP that created it; a call from another OS thread fails with EPERM.
 *     After st_destroy() it can only be closed, stopped or destroyed. The child of a fork releases
 *     inherited connections that way without affecting the parent's.
 *   - A call on a closed stream or UDP socket fails with EBADF, until the handle is reused or its
 *     VP is destroyed.
 *   - A call with a `timeout` can switch. Any call can fail with ENOMEM, and with the errors of the
 *     system calls that it wraps.
 *   - Descriptors that these calls create are close-on-exec.
 */
#ifndef ST_NET_H
#define ST_NET_H

#include "st.h"

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct st_stream *st_stream_t;
typedef struct st_server *st_server_t;
typedef struct st_udp *st_udp_t;
typedef struct st_signals *st_signals_t;
typedef struct st_child *st_child_t;

/*
 * Returns the error message for the calling thread's last failure in this library, provided that
 * errno is unchanged. That is strerror(errno) unless the call stored a detailed message, as for an
 * invalid address or certificate. A message that has been returned is valid until the thread
 * switches. Use strerror() for failures outside the library. Preserves errno.
 */
const char *st_error_text(void);

/*
 * ---- Addresses and DNS ----
 *
 *     example.org:80   192.0.2.1:80   [2001:db8::1]:80   [fe80::1%eth0]:80
 *     :80                       the wildcard address for binding, loopback for connecting
 *     /run/x.sock   ./x.sock    a Unix socket
 *     @x                        a Unix socket in the abstract namespace
 *
 * Leading and trailing whitespace is ignored. Host names are resolved by getaddrinfo(3) on the
 * thread pool of st_offload(). The `timeout` of a call that takes an address bounds the whole call.
 * Errors, with details in st_error_text(): EINVAL, malformed address; ENXIO, unknown host; EAGAIN,
 * temporary resolver failure; EIO, permanent resolver failure; EMFILE or ENFILE, the resolver could
 * not open a descriptor.
 */

/* The buffer size for any formatted address, including its NUL. */
#define ST_ADDRESS_TEXT_SIZE 112

/*
 * Addresses from st_resolve() or st_udp_recv() are equal if the first `size` bytes of `storage`
 * are.
 */
struct st_address {
    struct sockaddr_storage storage;
    socklen_t size;
};

/*
 * Resolves `address`, stores up to `count` results in order of preference, and returns their
 * number. Only this call accepts an address without a port, and sets the port to 0.
 */
int st_resolve(const char *address, struct st_address *addresses, int count, st_utime_t timeout);

/*
 * Format `address`, or the local or peer address of `fd`, numerically, and return `text`. Port 0 is
 * omitted, and an unnamed Unix socket is "@". Errors: EAFNOSUPPORT; ENOTCONN, `fd` has no peer, or
 * the peer has reset the connection.
 */
char *st_address_text(const struct st_address *address, char text[ST_ADDRESS_TEXT_SIZE]);
char *st_local_address(st_netfd_t fd, char text[ST_ADDRESS_TEXT_SIZE]);
char *st_peer_address(st_netfd_t fd, char text[ST_ADDRESS_TEXT_SIZE]);

/* Sets SO_REUSEPORT: sockets with this flag can bind the same port, and share its traffic. */
#define ST_REUSEPORT 1

/*
 * Returns a listening socket for st_server_start() or st_accept(). Port 0 selects an ephemeral
 * port. A host name binds to the first of its addresses that is local, IPv4 before IPv6. The stale
 * socket file of a terminated process is replaced. `flags` is 0 or ST_REUSEPORT.
 */
st_netfd_t st_listen(const char *address, int flags, st_utime_t timeout);

/*
 * Connects to `address` with Happy Eyeballs (RFC 8305): attempts alternate between IPv6 and IPv4,
 * and each starts when the previous one fails or after 250 ms. If all fail, errno is that of the
 * first failure, preferring one that is not caused by an unavailable address family.
 */
st_stream_t st_dial(const char *address, st_utime_t timeout);

/*
 * ---- Streams: buffered I/O on a socket, a pipe or TLS ----
 *
 * Output is flushed automatically: when 16 KiB is buffered, when a read of the same stream is about
 * to wait, and before the VP next sleeps or polls. The next call that writes reports a failure of
 * that flush. Nagle's algorithm is off (TCP_NODELAY).
 *
 * The `timeout` of a call that writes bounds the time without progress by the peer;
 * st_stream_deadline() bounds the total.
 *
 * One thread may read while another writes; a second reader or writer gets EBUSY. An automatic
 * flush does not count as a writer. A buffer is allocated only while it is not empty.
 *
 * A failed read consumes no input. A failed write may have sent part of its data, so later writes
 * fail too, and closing resets the connection.
 */

/*
 * Returns a stream that owns `fd`. On failure `fd` stays open. Errors: EINVAL, `fd` is a datagram
 * or other message-oriented socket.
 */
st_stream_t st_stream_new(st_netfd_t fd);

/*
 * Flushes, closes and frees `stream`, with a lingering close. Closing a socket that still receives
 * input would reset it and could destroy the last reply, so this first discards input until the
 * peer closes, or has acknowledged all output and stopped sending; an upload gets up to 30 s.
 * `timeout` bounds the whole call. In a cancelled thread it skips the steps that would wait.
 * Returns -1 and resets the connection if output was lost; otherwise preserves errno. Errors:
 * EBUSY, `stream` is in use or belongs to a server, and is unchanged.
 */
int st_stream_close(st_stream_t stream, st_utime_t timeout);

/*
 * Discards the buffered data of `stream`, and makes current and later reads and writes fail with
 * ECONNABORTED. Closing it then resets the connection. Any thread of the VP may call this.
 */
int st_stream_abort(st_stream_t stream);

/* Returns the netfd, for querying addresses and socket options. `stream` still owns it. */
st_netfd_t st_stream_netfd(st_stream_t stream);

/*
 * Sets a deadline `timeout` from now for a series of calls. After it, reads (POLLIN in `events`)
 * that need more input, and writes (POLLOUT) that need to wait, fail with ETIME.
 * ST_UTIME_NO_TIMEOUT clears the deadline. A wait in progress is not affected.
 */
int st_stream_deadline(st_stream_t stream, int events, st_utime_t timeout);

/* Reads up to `size` bytes of available input. Returns the byte count, or 0 at EOF. */
ssize_t st_stream_read(st_stream_t stream, void *buf, size_t size, st_utime_t timeout);

/*
 * Reads `size` bytes and returns `size`, or 0 at EOF. Errors: ENODATA, EOF after fewer than `size`
 * bytes.
 */
ssize_t st_stream_read_exactly(st_stream_t stream, void *buf, size_t size, st_utime_t timeout);

/*
 * Reads up to and including `delimiter` ("" means a NUL byte) into `buf`, and appends a NUL.
 * Returns the length read, or 0 at EOF. Errors: EMSGSIZE, the result would exceed `size` bytes;
 * ENODATA, EOF before `delimiter`.
 */
ssize_t st_stream_read_until(st_stream_t stream, char *buf, size_t size, const char *delimiter,
                             st_utime_t timeout);

/*
 * Waits until `min_size` bytes are buffered, points `*data` at the buffered input, and returns its
 * size, which is less than `min_size` only at EOF. `*data` is valid until the next call that reads,
 * peeks or consumes. For more input, pass the last result plus one. The buffer grows as input
 * arrives.
 */
ssize_t st_stream_peek(st_stream_t stream, const char **data, size_t min_size, st_utime_t timeout);

/* Discards `size` bytes of peeked input. Errors: EINVAL, fewer than `size` bytes are buffered. */
int st_stream_consume(st_stream_t stream, size_t size);

/*
 * Write all of the data and return its size. Data that fits in the output buffer is copied there,
 * without a switch. Larger data is sent without a copy, after the buffered output, before the call
 * returns.
 */
ssize_t st_stream_write(st_stream_t stream, const void *buf, size_t size, st_utime_t timeout);
ssize_t st_stream_writev(st_stream_t stream, const struct iovec *iov, int count,
                         st_utime_t timeout);

/*
 * st_stream_reserve() returns a pointer to `size` writable bytes in the output buffer, flushing if
 * necessary. Before any other write, st_stream_commit() appends the first `size` of them to the
 * output. Errors of st_stream_commit(): EINVAL, `size` exceeds the reservation.
 */
char *st_stream_reserve(st_stream_t stream, size_t size, st_utime_t timeout);
int st_stream_commit(st_stream_t stream, size_t size);

/* Sends the buffered output. After a timeout or an interrupt, the rest is flushed automatically. */
int st_stream_flush(st_stream_t stream, st_utime_t timeout);

/*
 * Flushes and half-closes `stream`: the peer reads EOF, and reads still work. Errors: ENOTSOCK,
 * `stream` is a pipe, which must be closed instead.
 */
int st_stream_shutdown(st_stream_t stream, st_utime_t timeout);

/* As a `limit`: until EOF. */
#define ST_UNLIMITED INT64_MAX

/*
 * Copies from `from` to `to` until EOF or `limit` bytes, and returns the byte count. No data stays
 * buffered while it waits for input. `to` may equal `from`. Bulk data uses splice(2) if both
 * support it. After -1, the amount copied is unknown.
 */
int64_t st_stream_copy(st_stream_t to, st_stream_t from, int64_t limit, st_utime_t timeout);

/*
 * Writes `file` from `offset` until EOF or `limit` bytes, and returns the byte count. Bulk data
 * uses sendfile(2) if both support it. A slow disk blocks only the calling thread. Errors that
 * leave `stream` usable: EBADF, EISDIR, ESPIPE, `file` is not a readable, seekable file.
 */
int64_t st_stream_sendfile(st_stream_t stream, int file, int64_t offset, int64_t limit,
                           st_utime_t timeout);

/* ---- Servers: a thread for each connection ---- */

/* Every field but `handler` may be 0. */
struct st_server_options {
    /* Serves one connection, as a task in a group. The server closes `stream` afterwards. */
    void (*handler)(st_stream_t stream, void *arg);
    void *arg;

    /* The connection limit of each VP. Further clients stay in the listen backlog. */
    int max_connections;

    /* The stack size of handlers, as for st_thread_create(). */
    int stack_size;

    /*
     * The number of VPs: the caller's, and `vps` - 1 that the server starts. If the listener has
     * ST_REUSEPORT, each VP binds its own socket. Otherwise, or if the process has since dropped
     * the privileges to bind that port, all accept from one socket.
     */
    int vps;

    /*
     * Called at most once a second on each VP while clients cannot be accepted. `error` is EMFILE
     * or ENOMEM if the process is near a limit. Clients stay in the listen backlog, and the server
     * retries.
     */
    void (*on_error)(int error, void *arg);
};

/*
 * Starts a server with a copy of `options`. The server owns `listener`, whose address can be
 * queried until the server stops; on failure `listener` stays open. As in a group, the handlers are
 * cancelled if the caller is cancelled or exits. Can switch only if `options->vps` > 1. Errors:
 * EINVAL, `options->handler` is NULL or `listener` is not listening; those of st_vp_run().
 */
st_server_t st_server_start(st_netfd_t listener, const struct st_server_options *options);

/*
 * Sets how many free descriptors the server keeps for each connection, for the files and sockets
 * that its handler opens. The default is 1, up to a total of 512 or 1/32 of RLIMIT_NOFILE,
 * whichever is more. Errors: EINVAL, `count` is negative.
 */
int st_server_reserve_descriptors(st_server_t server, int count);

/*
 * Shuts `server` down gracefully (a drain): accepts the listen backlog, closes the listener, and
 * waits for the handlers. After `timeout`, an interrupt or a cancellation, it cancels the remaining
 * handlers and waits for them. Frees `server`, and returns the number of clients that were
 * cancelled or left in the listen backlog. Errors: EDEADLK, the caller is a handler of `server`,
 * and the drain has only started; EALREADY, another thread is stopping `server`.
 */
int st_server_stop(st_server_t server, st_utime_t timeout);

/*
 * Waits for the next request on a keep-alive connection; a drain ends this wait and no other.
 * Returns 1 when input is buffered, or 0 at EOF or if the server is draining and there is no input.
 * A drain still waits for a connection's first request, for 2 s or half of st_server_stop()'s
 * `timeout`, whichever is less, and again after a TLS handshake. A partial TLS record does not
 * restart `timeout`.
 */
int st_await_request(st_stream_t stream, st_utime_t timeout);

/* Returns 1 if the server of `stream` is draining, so this request should be the last, or 0. */
int st_draining(st_stream_t stream);

/*
 * ---- UDP datagrams, in batches ----
 *
 * Consecutive datagrams of one size to one peer, optionally followed by a shorter one, are sent
 * with segmentation offload (GSO) for little more than the cost of one, and received with GRO.
 * Datagram boundaries and order are the same with or without offload.
 */

struct st_datagram {
    const void *data;
    size_t size;
    const struct st_address *peer; /* in a send, NULL means the socket's `remote` */

    /*
     * On a socket that is bound to the wildcard address, the destination address of a received
     * datagram, which a reply should use as its source. Otherwise NULL, which in a send lets the
     * route select the source.
     */
    const struct st_address *local;
};

/*
 * Returns a UDP socket that is bound to `local` as by st_listen(), and connected to the first
 * address of `remote` that has a route, IPv4 before IPv6. Either may be NULL. `flags` is 0 or
 * ST_REUSEPORT.
 */
st_udp_t st_udp_open(const char *local, const char *remote, int flags, st_utime_t timeout);

/* Closes and frees `udp`. Errors: EBUSY, a thread is in a call on it. */
int st_udp_close(st_udp_t udp);

/* Returns the netfd, for querying addresses and options. Receive only with st_udp_recv(). */
st_netfd_t st_udp_netfd(st_udp_t udp);

/*
 * Sends `datagrams` in order, and returns `count`. If one fails, sets errno and returns the number
 * sent before it, or -1 if that is 0. Any number of threads may send concurrently.
 */
int st_udp_send(st_udp_t udp, const struct st_datagram *datagrams, int count, st_utime_t timeout);

/*
 * Waits for a datagram, stores up to `count` in `datagrams`, and returns their number. None is
 * truncated. Their data and addresses belong to `udp`, and are valid until the next receive.
 * Errors: EBUSY, another thread is receiving.
 */
int st_udp_recv(st_udp_t udp, struct st_datagram *datagrams, int count, st_utime_t timeout);

/*
 * ---- File I/O ----
 *
 * These run the system calls of the same names, on plain descriptors, on the thread pool of
 * st_offload(). A read from the page cache runs on the VP instead. A timeout, interrupt or
 * cancellation ends only the wait for a pool thread: a system call that has started is completed,
 * since it uses the caller's memory.
 */

/* Unlike the others, can be abandoned after it has started: opening a FIFO may block forever. */
int st_file_open(const char *path, int oflags, mode_t mode, st_utime_t timeout);

/* Read the full size and return it, or a smaller byte count at EOF. */
ssize_t st_file_pread(int file, void *buf, size_t size, int64_t offset, st_utime_t timeout);
ssize_t st_file_preadv(int file, const struct iovec *iov, int count, int64_t offset,
                       st_utime_t timeout);

/* Write all of the data and return its size. After -1, the amount written is unknown. */
ssize_t st_file_pwrite(int file, const void *buf, size_t size, int64_t offset, st_utime_t timeout);
ssize_t st_file_pwritev(int file, const struct iovec *iov, int count, int64_t offset,
                        st_utime_t timeout);

int st_file_fsync(int file, st_utime_t timeout);
int st_file_fdatasync(int file, st_utime_t timeout);

/* ---- OS signals ---- */

/*
 * Installs a handler for the `count` signals in `signal_numbers`, which catches them on any OS
 * thread, and unblocks them in the caller's. A signal is delivered to every set that contains it.
 * Errors: EINVAL, a signal cannot be caught, or is a fault such as SIGSEGV.
 */
st_signals_t st_signals_new(const int *signal_numbers, int count);

/*
 * Frees `signals`, and restores the previous action of each signal that is in no other set. Errors:
 * EBUSY, a thread is waiting on it.
 */
int st_signals_destroy(st_signals_t signals);

/* Waits for a signal of the set and returns its number. Repeats of a pending signal coalesce. */
int st_signals_wait(st_signals_t signals, st_utime_t timeout);

/* ---- Child processes ---- */

/*
 * Runs argv[0], searching PATH unless it contains a slash. No shell is involved. `envp` is its
 * environment, or NULL for the caller's. It starts with no signal blocked or ignored, and with the
 * soft RLIMIT_NOFILE that st_init() found, unless the program has changed that since. It inherits
 * descriptors without FD_CLOEXEC, except those above 2 from st_accept() and st_open(); to pass
 * one of those, dup(2) it.
 *
 * Each of `input`, `output` and `errors` receives a stream on a pipe, which the caller must close;
 * with NULL the child inherits the process's own. If the last two are the same pointer they share a
 * pipe. The VP is blocked until the program is loaded. Errors: execve's, such as ENOENT.
 */
st_child_t st_child_start(const char *const argv[], const char *const envp[], st_stream_t *input,
                          st_stream_t *output, st_stream_t *errors);

/*
 * Sends SIGKILL unless `child` has exited, waits for it uninterruptibly, and frees it. Can switch.
 * Preserves errno. Errors: EBUSY, a thread is waiting for it.
 */
int st_child_destroy(st_child_t child);

/*
 * Waits for `child` to exit, and returns its waitpid(2) status. Can be called repeatedly. Errors:
 * ECHILD, the program reaped it by other means, or ignores SIGCHLD.
 */
int st_child_wait(st_child_t child, st_utime_t timeout);

/* Sends `signal_number` to `child`. Errors: ESRCH, it has exited. */
int st_child_kill(st_child_t child, int signal_number);

/* Returns the process id of `child`. */
pid_t st_child_pid(st_child_t child);

#ifdef __cplusplus
}
#endif

#endif
