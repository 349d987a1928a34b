/*
 * Channels within one VP. The second party to arrive copies the message and wakes the first, so a
 * message is transferred if and only if the wait succeeds.
 */
#include "channel.h"

const struct st__wait_type st__sending = {.name = "send", .abort_mask = ST__INTERRUPT | ST__CANCEL};
const struct st__wait_type st__receiving = {.name = "receive",
                                            .abort_mask = ST__INTERRUPT | ST__CANCEL};

/* ---- Waiters ---- */

static inline void *get_message_buffer(st_thread_t waiter)
{
    return *st__get_wait_data(waiter);
}

static inline bool is_case_waiter(const struct st__link *link)
{
    return (uintptr_t)link % alignof(struct st__case_waiter) != 0;
}

/*
 * Ends the select of `case_waiter` with `outcome`. Returns false if it has already ended: a record
 * stays queued until its thread runs.
 */
static inline bool complete_case(struct st__case_waiter *case_waiter, int outcome)
{
    st__list_detach(&case_waiter->waiter.link);
    if (!st__is_parked(case_waiter->waiter.thread) ||
        !st__claim_select(case_waiter->select_state, case_waiter))
        return false;
    case_waiter->select_state->outcome = outcome;
    st__unpark(case_waiter->waiter.thread, ST__RUNNABLE);
    return true;
}

/* Wakes the first waiter and stores its message buffer in `*message`. Returns false if none. */
ST__SPECIALIZED bool wake_first_waiter(struct st__queue *queue, void **message)
{
    while (!st__queue_is_empty(queue)) {
        struct st__link *const first = queue->threads.next;

        if (!is_case_waiter(first)) {
            *message = get_message_buffer(st__queue_wake(queue));
            return true;
        }
        if (complete_case(st__get_case_waiter(first), 0)) {
            *message = st__get_case_waiter(first)->select_case->message;
            return true;
        }
    }
    return false;
}

static void fail_waiters(struct st__queue *queue)
{
    ST__FOR_EACH (link, &queue->threads) {
        if (is_case_waiter(link))
            complete_case(st__get_case_waiter(link), EPIPE);
        else
            st__wake_with_epipe(st__get_queued_thread(link));
    }
}

bool st__chan_has_waiter(struct st__queue *queue)
{
    ST__FOR_EACH (link, &queue->threads) {
        if (!is_case_waiter(link) || (st__is_parked(st__get_case_waiter(link)->waiter.thread) &&
                                      !st__get_case_waiter(link)->select_state->chosen))
            return true;
        st__list_detach(link);
    }
    return false;
}

/* ---- Moving a message ---- */

/* Returns the slot at `*cursor`, and advances `*cursor` in the ring buffer. */
static inline char *advance_cursor(st_chan_t chan, char **cursor)
{
    char *const slot = *cursor, *const next = slot + chan->size;

    *cursor = next == chan->end ? chan->ring : next;
    return slot;
}

ST__SPECIALIZED int try_send(st_chan_t chan, const void *message, size_t size)
{
    void *target;

    if (ST__UNLIKELY(chan->is_closed))
        return EPIPE;
    if (!wake_first_waiter(&chan->receivers, &target)) {
        if (chan->count == chan->capacity)
            return ST__NOT_READY;
        chan->count++;
        target = advance_cursor(chan, &chan->write_cursor);
    }
    st__copy_message(target, message, size);
    return 0;
}

ST__SPECIALIZED int try_recv(st_chan_t chan, void *message, size_t size)
{
    void *source;

    if (chan->count == 0) {
        if (!wake_first_waiter(&chan->senders, &source))
            return chan->is_closed ? EPIPE : ST__NOT_READY;
        st__copy_message(message, source, size);
        return 0;
    }
    st__copy_message(message, advance_cursor(chan, &chan->read_cursor), size);
    if (wake_first_waiter(&chan->senders, &source))
        st__copy_message(advance_cursor(chan, &chan->write_cursor), source, size);
    else
        chan->count--;
    return 0;
}

int st__chan_try_transfer(st_chan_t chan, enum st_op op, void *message)
{
    return op == ST_SEND ? try_send(chan, message, chan->size)
                         : try_recv(chan, message, chan->size);
}

/* The slow path, for invalid arguments or a time slice that is used up. */
ST__SLOW static int transfer_by_select(st_chan_t chan, enum st_op op, void *message,
                                       st_utime_t timeout)
{
    struct st_case single_case = {.op = op, .chan = chan, .message = message};

    return st__to_transfer_result(st__select_and_yield(&single_case, 1, timeout), &single_case);
}

ST__SPECIALIZED int transfer_sized(st_chan_t chan, enum st_op op, void *message, size_t size,
                                   st_utime_t timeout)
{
    const int outcome =
        op == ST_SEND ? try_send(chan, message, size) : try_recv(chan, message, size);

    if (outcome != ST__NOT_READY)
        return outcome ? st__fail(outcome) : 0;
    return op == ST_SEND ? st__wait_with_data(message, &chan->senders, &st__sending, timeout)
                         : st__wait_with_data(message, &chan->receivers, &st__receiving, timeout);
}

/* Not inlined, so that the path for one-word messages needs no stack frame for memcpy(). */
[[gnu::noinline]] static int transfer_any_size(st_chan_t chan, enum st_op op, void *message,
                                               st_utime_t timeout)
{
    return transfer_sized(chan, op, message, chan->size, timeout);
}

ST__SPECIALIZED int transfer_message(st_chan_t chan, enum st_op op, void *message,
                                     st_utime_t timeout)
{
    struct st__vp *const vp = st__vp;

    if (ST__UNLIKELY(!chan || (!message && chan->size > 0) || (vp && st__must_yield(timeout))))
        return transfer_by_select(chan, op, message, timeout);
    if (ST__UNLIKELY(chan->local.vp != vp))
        return st__is_shared(chan) ? st__shared_transfer(chan, op, message, timeout)
                                   : st__fail(EPERM);
    if (ST__UNLIKELY(chan->size != sizeof(void *)))
        return transfer_any_size(chan, op, message, timeout);
    return transfer_sized(chan, op, message, sizeof(void *), timeout);
}

int st_chan_send(st_chan_t chan, const void *message, st_utime_t timeout)
{
    return transfer_message(chan, ST_SEND, (void *)message, timeout);
}

int st_chan_recv(st_chan_t chan, void *message, st_utime_t timeout)
{
    return transfer_message(chan, ST_RECV, message, timeout);
}

/* ---- Creation and destruction ---- */

st_chan_t st_chan_new(size_t size, size_t capacity, int flags)
{
    if (flags & ~ST_CHAN_SHARED)
        return st__fail_null(EINVAL);
    if (size > 0 && capacity > PTRDIFF_MAX / 2 / size)
        return st__fail_null(ENOMEM);
    if (flags & ST_CHAN_SHARED)
        return st__shared_new(size, capacity);

    st_chan_t chan = st__local_new(sizeof *chan, size * capacity);

    if (!chan)
        return nullptr;
    chan->refcount = 1;
    chan->size = size;
    chan->capacity = capacity;
    chan->read_cursor = chan->write_cursor = chan->ring;
    chan->end = chan->ring + size * capacity;
    st__queue_init(&chan->senders);
    st__queue_init(&chan->receivers);
    return chan;
}

void st__chan_ref(st_chan_t chan)
{
    if (st__is_shared(chan))
        st__shared_ref(chan);
    else
        chan->refcount++;
}

void st__chan_unref(st_chan_t chan)
{
    if (st__is_shared(chan))
        st__shared_unref(chan);
    else if (--chan->refcount == 0)
        st__local_free(&chan->local);
}

static void close_channel(st_chan_t chan)
{
    chan->is_closed = true;
    fail_waiters(&chan->senders);
    fail_waiters(&chan->receivers);
}

int st_chan_close(st_chan_t chan)
{
    if (chan && st__is_shared(chan))
        return st__shared_close(chan);
    if (st__local_check(chan) < 0)
        return -1;
    if (chan->is_closed)
        return st__fail(EPIPE);
    close_channel(chan);
    return 0;
}

int st_chan_destroy(st_chan_t chan)
{
    if (chan && st__is_shared(chan))
        return st__shared_destroy(chan);
    if (st__local_check_destroy(chan) < 0)
        return -1;
    if (st__chan_has_waiter(&chan->senders) || st__chan_has_waiter(&chan->receivers))
        return st__fail(EBUSY);
    close_channel(chan);
    st__chan_unref(chan);
    return 0;
}
