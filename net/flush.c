/*
 * The automatic flush: sends buffered output before the VP's next poll. If the descriptor does not
 * take it all, a thread that exists only for that long waits for the descriptor and sends the rest.
 *
 * Neither marks the output busy, and neither touches an output that is busy. So a call that leaves
 * bytes in the buffer must call st__schedule_flush() after its last switch.
 */
#include "stream.h"

/* Sends what it can without waiting. Returns the poll(2) events to wait for, or 0. */
static short flush_if_idle(st_stream_t stream)
{
    /* Bytes that were buffered before a fork are the parent's to send. */
    if (stream->out.is_busy || stream->flush.fork_count != st__fork_count)
        return 0;
    return st__stream_try_flush(stream);
}

/* The thread's argument is its stream, until st__cancel_flush() clears it. */
static void *run_flush_thread(void *)
{
    st_thread_t self = st__get_current_thread();

    for (st_stream_t stream; (stream = *st__get_thread_arg(self));) {
        const short events = flush_if_idle(stream);

        if (!events) {
            stream->flush.thread = nullptr;
            break;
        }
        if (st__netfd_wait(stream->fd, (uint32_t)events, ST_UTIME_NO_TIMEOUT) < 0 &&
            *st__get_thread_arg(self) && errno != EINTR)
            st__stream_fail_output(stream);
    }
    return nullptr;
}

/* Leaves `events` in the epoll set with no waiter, so that they end the VP's next sleep. */
static void register_events(st_stream_t stream, short events)
{
    struct st__watch watch;

    if (st__add_watch(stream->fd->slot, &watch, (uint32_t)events, ST__PERSISTENT) < 0)
        st__stream_fail_output(stream);
    st__remove_waiters(st__get_current_thread());
}

void st__run_deferred_flush(struct st__deferred *call)
{
    st_stream_t stream = ST__CONTAINER_OF(call, struct st_stream, flush.call);
    const short events = stream->flush.thread ? 0 : flush_if_idle(stream);

    if (!events || (stream->flush.thread = st_thread_create(run_flush_thread, stream, 0, 0)))
        return;

    /* There is no memory for a thread, so try again before each poll. */
    register_events(stream, events);
    st__schedule_flush(stream);
}

void st__cancel_flush(st_stream_t stream)
{
    st__cancel_deferred(&stream->flush.call);
    if (stream->flush.thread && !st__is_orphaned(stream)) {
        *st__get_thread_arg(stream->flush.thread) = nullptr;
        st__abort_wait(stream->flush.thread, ST__INTERRUPT);
    }
    stream->flush.thread = nullptr;
}

/* Empties the buffers where possible, so that either process can go on writing after the fork. */
static void flush_before_fork(void)
{
    if (!st__vp)
        return;
    ST__FOR_EACH (link, st__get_deferred_calls()) {
        struct st__deferred *const call = ST__CONTAINER_OF(link, struct st__deferred, link);

        if (call->run == st__run_deferred_flush)
            ST__PRESERVE_ERRNO
                flush_if_idle(ST__CONTAINER_OF(call, struct st_stream, flush.call));
    }
}

static void register_fork_handler(void)
{
    pthread_atfork(flush_before_fork, nullptr, nullptr);
}

void st__init_automatic_flush(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, register_fork_handler);
}
