/*
 * The interface of a transport, such as TLS, between a stream and its socket.
 *
 * A transport never parks: it fails with EAGAIN, and the stream waits. So timeouts, deadlines,
 * drains and flushing are implemented once, and a reader and a writer are never inside the
 * transport together. Any other error is permanent for that direction.
 */
#ifndef ST_TRANSPORT_H
#define ST_TRANSPORT_H

#include "st_net.h"

enum st__direction : unsigned char { ST__INPUT, ST__OUTPUT };

/* The first member of a transport's per-stream state. */
struct st__transport {
    /*
     * Returns the byte count, or 0 at a clean EOF. Should set the netfd's `is_drained` if it has no
     * buffered input and its last recv(2) was short, and otherwise clear it. While that is set, the
     * stream waits for the socket before it calls again.
     */
    ssize_t (*read)(struct st__transport *transport, void *buf, size_t size);

    /*
     * Returns the number of bytes from the start of `iov` that were written to the socket. `iov`
     * holds at least one byte, though elements may be empty. The call after EAGAIN passes the same
     * bytes first, possibly at another address and followed by more.
     */
    ssize_t (*write)(struct st__transport *transport, const struct iovec *iov, int count);

    /* Signals EOF to the peer, as by close_notify. The stream then shuts the socket down. */
    int (*shutdown)(struct st__transport *transport);

    /* Optional. Restores the error message, if errno is the transport's error for `direction`. */
    void (*restore_error_message)(const struct st__transport *transport,
                                  enum st__direction direction);

    /* Frees the transport, without I/O. The VP may have been destroyed. */
    void (*destroy)(struct st__transport *transport);

    /*
     * Set along with EAGAIN: the poll(2) events after which to call again. A read sets 0 if it
     * stopped only to bound its CPU time, and has more input to process.
     */
    short retry_events;

    /* The last read was charged to ST__WORK_BULK and left input, so the next passes the gate. */
    bool has_input_backlog;
};

/*
 * Transfers ownership of `transport` to `stream`. The caller first flushes, and peeks at and
 * consumes any buffered input, which is the start of the handshake. Errors: EBUSY, `stream` is in
 * use or has buffered data; EALREADY, it has a transport; ENOTSOCK.
 */
int st__stream_attach(st_stream_t stream, struct st__transport *transport);

/* Returns the transport of `stream`, or nullptr. */
struct st__transport *st__stream_get_transport(st_stream_t stream);

/*
 * Waits for the poll(2) `events` on the socket of `stream`, within the deadline of `direction`.
 * Fails with ECONNABORTED if the stream is aborted.
 */
int st__stream_wait(st_stream_t stream, enum st__direction direction, short events,
                    st_utime_t timeout);

#endif
