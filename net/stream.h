/* The stream structure, and the internal functions of the files that implement it. */
#ifndef ST_STREAM_H
#define ST_STREAM_H

#include "buffer.h"
#include "core/runtime.h"
#include "flow/flow_internal.h"
#include "server.h"
#include "transport.h"

/* One direction of a stream. */
struct st__stream_side {
    struct st__buffer buffer;
    bool is_busy;      /* a thread has exclusive use of this direction, in a call that may switch */
    bool is_shut_down; /* input: EOF was read; output: it was shut down */
    int error;         /* the errno of every later call that needs the descriptor, or 0 */
    st_thread_t waiter; /* the thread inside st__stream_wait() */
    st_utime_t deadline;
    size_t gate_exempt_size; /* bytes of bulk work that skip the CPU gate's queue */
};

/* The state of a stream's automatic flush. */
struct st__flush_state {
    struct st__deferred call;
    st_thread_t thread;  /* waits for a full descriptor, or nullptr */
    unsigned fork_count; /* st__fork_count when it was scheduled: only that process runs it */
};

struct st_stream {
    struct st__local local; /* only stream_pool.c uses its `link` */
    struct st__stream_block *block;
    st_netfd_t fd;
    struct st__transport *transport; /* nullptr for direct I/O on `fd` */
    struct st__stream_side in, out;
    size_t reserved; /* bytes from st_stream_reserve(); the buffer is not released while nonzero */
    bool last_io_was_write;   /* set by a send; cleared by a read or a wait for input */
    bool is_request_response; /* a read after a short one waits first, whatever SO_RCVLOWAT is */
    bool use_msg_more;        /* send with MSG_MORE, as more output follows at once */
    unsigned fork_count;      /* st__fork_count when the stream was created */
    st_stream_t source;       /* the `from` of a st_stream_copy() that writes to this stream */

    bool expects_input;    /* the protocol has announced an upload, which may not have started */
    st_utime_t stalled_us; /* the timeout of the last wait for output if that expired, or else 0 */

    struct st__flush_state flush;
    struct st__server_state server;
};

ST__SLOW void st__stream_restore_error(const struct st_stream *stream,
                                       enum st__direction direction);

/* Sets errno and the error message to the stored error of `direction`, and returns -1. */
static inline int st__stream_fail_with_error(const struct st_stream *stream,
                                             enum st__direction direction)
{
    st__stream_restore_error(stream, direction);
    return -1;
}

/* Return 0 if the calling thread may read, or write, and otherwise -1 with errno. */
static inline int st__check_reader(const struct st_stream *stream)
{
    if (st__local_check(stream) < 0)
        return -1;
    return ST__UNLIKELY(stream->in.is_busy) ? st__fail(EBUSY) : 0;
}

static inline int st__check_writer(const struct st_stream *stream)
{
    if (st__local_check(stream) < 0)
        return -1;
    if (ST__UNLIKELY(stream->out.is_busy | stream->out.error))
        return stream->out.is_busy ? st__fail(EBUSY)
                                   : st__stream_fail_with_error(stream, ST__OUTPUT);
    return 0;
}

static inline bool st__stream_in_use(const struct st_stream *stream)
{
    return stream->in.is_busy || stream->out.is_busy || stream->in.waiter || stream->out.waiter;
}

/* Returns true if st_await_request() would only return 1, as it does for a pipelined request. */
static inline bool st__has_next_request(const struct st_stream *stream)
{
    return st__buffer_get_size(&stream->in.buffer) && !stream->in.is_busy &&
           stream->server.has_request && stream->server.has_transport == !!stream->transport;
}

/* Returns the poll(2) events to wait for after EAGAIN: the transport's, or `default_events`. */
static inline short st__get_retry_events(const struct st_stream *stream, short default_events)
{
    return (short)(stream->transport ? stream->transport->retry_events : default_events);
}

/* ---- stream.c ---- */

/* Returns a stream that owns `fd`, without st_stream_new()'s checks. Errors: ENOMEM. */
st_stream_t st__stream_create(st_netfd_t fd);

/* Returns a stream for the new netfd `fd`, which may be nullptr. Closes `fd` on failure. */
st_stream_t st__stream_adopt(st_netfd_t fd);

/* st__stream_wait() for the output. Progress by the peer restarts `timeout`. */
int st__stream_wait_writable(st_stream_t stream, short events, st_utime_t timeout);

/* Ends the wait on `side`, if any, as a timeout would. */
void st__wake_stream_waiter(const struct st__stream_side *side);

/*
 * The two steps of closing. st__stream_finish() flushes and lingers, and returns -1 if output was
 * lost. Then pass `reset` to st__stream_free(), since a FIN would tell the peer that the output is
 * complete. `timeout` bounds the time without progress by the peer, including that of a write which
 * has just timed out.
 */
int st__stream_finish(st_stream_t stream, st_utime_t timeout);
void st__stream_free(st_stream_t stream, bool reset);

/* ---- input.c: the caller has set `in.is_busy` ---- */

/* One non-blocking read into `target`. Any error but EAGAIN and EINTR ends the read. */
typedef ssize_t st__read_function(st_stream_t stream, void *target, size_t size);

/* Calls `read_once` until it succeeds, flushing before each wait. Returns 0 at EOF. */
ssize_t st__stream_read_with(st_stream_t stream, st__read_function *read_once, void *target,
                             size_t size, st_utime_t timeout);

/* Reads once into the input buffer, after reserving `min_free_size` bytes. Returns 0 at EOF. */
ssize_t st__stream_fill(st_stream_t stream, size_t min_free_size, st_utime_t timeout);

/* Like st__stream_fill(), but a transport's partial or control records do not restart `timeout`. */
ssize_t st__stream_fill_within(st_stream_t stream, st_utime_t timeout);

/* ---- output.c ---- */

/* Sends buffered output without waiting. Returns the events to wait for, or 0 if none remains. */
short st__stream_try_flush(st_stream_t stream);

/* Sends the buffered output and then `iov`. The caller has set `out.is_busy`. */
int st__stream_send(st_stream_t stream, const struct iovec *iov, int count, st_utime_t timeout);

/* Calls the transport's `shutdown`, if there is a transport. The caller has set `out.is_busy`. */
int st__stream_shutdown_transport(st_stream_t stream, st_utime_t timeout);

/* Stores errno as the permanent output error, discards the buffered output, and returns -1. */
int st__stream_fail_output(st_stream_t stream);

/* ---- flush.c ---- */

/* Must precede the process's first st__schedule_flush(). */
void st__init_automatic_flush(void);

void st__run_deferred_flush(struct st__deferred *call);

/* Schedules a flush of the output buffer before the VP's next poll. Never switches. */
static inline void st__schedule_flush(st_stream_t stream)
{
    stream->flush.fork_count = st__fork_count;
    st__defer(&stream->flush.call, st__run_deferred_flush);
}

/* Cancels the deferred call and ends the flush thread. Never switches. */
void st__cancel_flush(st_stream_t stream);

#endif
