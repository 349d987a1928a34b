/* The internal interface between local channels, shared channels and select. */
#ifndef ST_CHANNEL_H
#define ST_CHANNEL_H

#include "core/runtime.h"
#include "st_flow.h"
#include "vp_local.h"

#include <stdatomic.h>
#include <string.h>

/* Forces inlining, so that the function is specialized for each caller's constant arguments. */
#define ST__SPECIALIZED [[gnu::always_inline]] static inline

/* What a non-blocking transfer returns, besides 0 and EPIPE, if it would have to wait. */
constexpr int ST__NOT_READY = EAGAIN;

/* The cost of a wake-up by another OS thread, and so the longest that it pays to spin. */
constexpr st_utime_t ST__WAKE_COST_US = 10;

/* The state of a waiting select. The first thread to set `chosen` decides its result. */
struct st__select_state {
    _Atomic(struct st__case_waiter *) chosen;
    int outcome;    /* for `chosen`: 0, EPIPE, or ST__NOT_READY to retry it */
    bool is_shared; /* other OS threads may set `chosen` */

    /* Other OS threads wake it by `post` if it has a VP, or else by the futex `woken`. */
    struct st__inbox *inbox;
    struct st__post post;
    atomic_int woken;
};

/*
 * The wait record of one select case. A local channel queues these and plain threads in one FIFO
 * list, and distinguishes them by the alignment of their links.
 */
struct st__case_waiter {
    alignas(16) struct st__select_state *select_state;
    struct st__waiter waiter;
    const struct st_case *select_case;
};

static_assert(offsetof(struct st__case_waiter, waiter.link) % 16 == 8,
              "waiter.link must not be 16-byte aligned, as a thread's link is");

static inline struct st__case_waiter *st__get_case_waiter(struct st__link *link)
{
    return ST__CONTAINER_OF(link, struct st__case_waiter, waiter.link);
}

/* A local channel. Threads wait to send only if it is full, and to receive only if it is empty. */
struct st_chan {
    struct st__local local;
    size_t size, capacity;
    size_t count;
    char *read_cursor, *write_cursor, *end; /* in `ring` */
    bool is_closed;
    struct st__queue senders, receivers;
    size_t refcount; /* the handle and each select that may retry a case on it */
    char ring[];
};

extern const struct st__wait_type st__sending, st__receiving;

/* A shared channel has only `local` and `size` in common with struct st_chan. */
static inline bool st__is_shared(const struct st_chan *chan)
{
    return chan->local.vp == ST__SHARED;
}

/* Sets `select_state->chosen` to `case_waiter`. Returns false if it is already set. */
static inline bool st__claim_select(struct st__select_state *select_state,
                                    struct st__case_waiter *case_waiter)
{
    if (select_state->is_shared)
        return atomic_compare_exchange_strong(&select_state->chosen,
                                              &(struct st__case_waiter *){nullptr}, case_waiter);
    if (atomic_load_explicit(&select_state->chosen, memory_order_relaxed))
        return false;
    atomic_store_explicit(&select_state->chosen, case_waiter, memory_order_relaxed);
    return true;
}

/* memcpy(), inlined for the usual `size` of one word. */
static inline void st__copy_message(void *to, const void *from, size_t size)
{
    if (size == sizeof(void *))
        memcpy(to, from, sizeof(void *));
    else if (size > 0)
        memcpy(to, from, size); /* NOLINT(clang-analyzer-core.NonNullParamChecker): has a size */
}

/* Returns whether `queue` has a waiter. Unlinks the records of selects that have ended. */
bool st__chan_has_waiter(struct st__queue *queue);

/* Returns whether `op` can proceed, unless another OS thread claims the waiting peer first. */
static inline bool st__chan_is_ready(st_chan_t chan, enum st_op op)
{
    struct st__queue *const partners = op == ST_SEND ? &chan->receivers : &chan->senders;

    return (op == ST_SEND ? chan->count < chan->capacity : chan->count > 0) || chan->is_closed ||
           (!st__queue_is_empty(partners) && st__chan_has_waiter(partners));
}

/* Sends or receives without waiting. Returns 0, EPIPE or ST__NOT_READY. */
int st__chan_try_transfer(st_chan_t chan, enum st_op op, void *message);

/* Reference counting for either kind of channel, for a select that may be woken to retry. */
void st__chan_ref(st_chan_t chan);
void st__chan_unref(st_chan_t chan);

/* shared_channel.c: the same calls for a shared channel. */
st_chan_t st__shared_new(size_t size, size_t capacity);
int st__shared_destroy(st_chan_t handle);
void st__shared_ref(st_chan_t chan);
void st__shared_unref(st_chan_t chan);
int st__shared_close(st_chan_t handle);
int st__shared_transfer(st_chan_t chan, enum st_op op, void *message, st_utime_t timeout);
bool st__shared_is_ready(st_chan_t handle, enum st_op op);
int st__shared_try_transfer(st_chan_t chan, enum st_op op, void *message);

/* Adds `case_waiter` to its channel. Returns false if the channel is ready: do not wait. */
bool st__shared_add_waiter(struct st__case_waiter *case_waiter);

/* Removes `case_waiter`. After this, no other OS thread uses it. */
void st__shared_remove_waiter(struct st__case_waiter *case_waiter);

/* Passes a wake-up for `select_case` to another waiter, when the woken one's VP is destroyed. */
void st__shared_forward_wakeup(const struct st_case *select_case);

/* select.c: st_select() for `cases` that are valid and were just found not ready. */
int st__select_wait(struct st_case *cases, int count, st_utime_t timeout);

/* Returns whether the caller's time slice is used up, and `timeout` allows it to yield. */
static inline bool st__must_yield(st_utime_t timeout)
{
    return ST__UNLIKELY(st__charge_time_slice()) && timeout != ST_UTIME_NO_WAIT;
}

/*
 * st_select() that checks for cancellation first and yields last, since a channel could be
 * destroyed during the yield.
 */
int st__select_and_yield(struct st_case *cases, int count, st_utime_t timeout);

/* Converts the result of a select on one case to that of a send or receive. */
static inline int st__to_transfer_result(int chosen, const struct st_case *single_case)
{
    return chosen == 0 && single_case->error ? st__fail(single_case->error) : chosen;
}

#endif
