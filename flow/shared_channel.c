/*
 * Channels between OS threads. Each end has its own lock and publishes only a counter, so a busy
 * sender and a busy receiver seldom share a cache line.
 *
 * A thread waits in the other end's list, under that end's lock, so no wake-up is lost. A wake-up
 * only tells it to retry. In an unbuffered channel the ends share one lock, and the second party to
 * arrive copies the message.
 */
#include "channel.h"
#include "core/runtime.h"
#include "lock.h"
#include "spin.h"

#include <stdlib.h>

/* An end that trails the other by fewer messages than this contends for its cache lines. */
constexpr size_t MIN_LAG_COUNT = 256;

/* How far ahead to prefetch the ring buffer, as each lock waits for earlier cache misses. */
constexpr size_t PREFETCH_SIZE = 512;

enum backoff { NO_BACKOFF, MAY_BACK_OFF };

struct end {
    alignas(ST__CACHE_LINE_PAIR_SIZE) struct st__lock *lock;
    struct st__lock own_lock;
    size_t position;          /* messages transferred; never reset */
    size_t position_limit;    /* cached bound on `position`, from the other end's */
    bool is_trailing_closely; /* the last refresh gained few messages or free slots */
    char *slot;               /* the next in the ring */
    struct st__link waiters;  /* threads that wait for the other end to become ready */

    alignas(ST__CACHE_LINE_PAIR_SIZE)
        atomic_size_t published_position; /* `position`, for the other end */
};

struct shared_channel {
    struct st__local local;
    size_t size, capacity;
    size_t ring_size;     /* in bytes */
    atomic_int is_closed; /* changes under both locks */
    struct end sending, receiving;
    atomic_size_t refcount; /* as for a local channel */
    alignas(ST__CACHE_LINE_PAIR_SIZE) char ring[];
};

static_assert(offsetof(struct shared_channel, size) == offsetof(struct st_chan, size),
              "size must have the same offset in both kinds of channel");

static struct shared_channel *get_shared_channel(st_chan_t chan)
{
    return (struct shared_channel *)(void *)chan;
}

static struct end *get_own_end(struct shared_channel *chan, enum st_op op)
{
    return op == ST_SEND ? &chan->sending : &chan->receiving;
}

static struct end *get_other_end(struct shared_channel *chan, enum st_op op)
{
    return op == ST_SEND ? &chan->receiving : &chan->sending;
}

/* ---- Waiters. All of this needs the lock of the end that lists them. ---- */

/* Claims and returns the first record whose select is still waiting, or returns nullptr. */
static struct st__case_waiter *claim_waiter(struct end *end)
{
    ST__FOR_EACH (link, &end->waiters) {
        st__list_detach(link);
        if (st__claim_select(st__get_case_waiter(link)->select_state, st__get_case_waiter(link)))
            return st__get_case_waiter(link);
    }
    return nullptr;
}

/* Wakes a claimed waiter with `outcome`. Returns false if its VP has been destroyed. */
static bool wake_waiter(const struct st__case_waiter *case_waiter, int outcome)
{
    struct st__select_state *const select_state = case_waiter->select_state;

    select_state->outcome = outcome;
    st__extend_next_spin();
    if (select_state->inbox)
        return st__inbox_post(select_state->inbox, &select_state->post);
    select_state->woken = true;
    st__futex_wake(&select_state->woken);
    return true;
}

/* Wakes one waiter to retry. Returns false if there is none. */
static bool notify_waiter(struct end *end)
{
    for (const struct st__case_waiter *case_waiter; (case_waiter = claim_waiter(end));)
        if (wake_waiter(case_waiter, ST__NOT_READY))
            return true;
    return false;
}

/* Returns whether a select other than `own` waits at `end`. Unlinks those that have ended. */
static bool has_waiter(struct end *end, const struct st__select_state *own)
{
    ST__FOR_EACH (link, &end->waiters) {
        if (st__get_case_waiter(link)->select_state->chosen)
            st__list_detach(link);
        else if (st__get_case_waiter(link)->select_state != own)
            return true;
    }
    return false;
}

/* ---- Moving a message ---- */

/* Returns the bound on the position of the end for `op`, from the other end's position. */
static size_t load_position_limit(struct shared_channel *chan, enum st_op op)
{
    struct end *const other = get_other_end(chan, op);
    const size_t position = atomic_load_explicit(&other->published_position, memory_order_acquire);

    st__sanitize_acquire(&other->published_position);
    return op == ST_SEND ? position + chan->capacity : position;
}

static inline void copy_message(const struct shared_channel *chan, enum st_op op, void *message,
                                void *peer_buffer)
{
    if (op == ST_SEND)
        st__copy_message(peer_buffer, message, chan->size);
    else
        st__copy_message(message, peer_buffer, chan->size);
}

static int try_rendezvous(struct shared_channel *chan, enum st_op op, void *message)
{
    const struct st__case_waiter *const case_waiter =
        chan->is_closed ? nullptr : claim_waiter(get_own_end(chan, op));

    if (!case_waiter)
        return chan->is_closed ? EPIPE : ST__NOT_READY;
    copy_message(chan, op, message, case_waiter->select_case->message);
    wake_waiter(case_waiter, 0);
    return 0;
}

/* Prefetches `distance` bytes past the end's slot, unless the other end may be using it. */
static inline void prefetch_ring(struct shared_channel *chan, enum st_op op, size_t distance)
{
    const struct end *const end = get_own_end(chan, op);
    size_t offset = (size_t)(end->slot - chan->ring) + distance;

    if (distance + ST__CACHE_LINE > (end->position_limit - end->position) * chan->size)
        return;
    if (offset >= chan->ring_size)
        offset -= chan->ring_size;
    if (op == ST_SEND)
        st__md_prefetch_to_write(chan->ring + offset);
    else
        __builtin_prefetch(chan->ring + offset);
}

/*
 * Refreshes `position_limit`, and returns whether the end can proceed. Reading the other end's
 * position slows that end, and two ends can lock into doing so for every message. So with
 * MAY_BACK_OFF, an end that trails closely returns false instead.
 */
static bool refresh_position_limit(struct shared_channel *chan, enum st_op op, enum backoff backoff)
{
    struct end *const end = get_own_end(chan, op);

    if (backoff == MAY_BACK_OFF && end->is_trailing_closely)
        return false;
    end->position_limit = load_position_limit(chan, op);

    const size_t available_count = end->position_limit - end->position;

    end->is_trailing_closely =
        available_count < MIN_LAG_COUNT && available_count < chan->capacity / 2;
    for (size_t distance = 0; distance < PREFETCH_SIZE; distance += ST__CACHE_LINE)
        prefetch_ring(chan, op, distance);
    return available_count > 0;
}

ST__SPECIALIZED int try_ring_transfer(struct shared_channel *chan, enum st_op op, void *message,
                                      enum backoff backoff)
{
    struct end *const end = get_own_end(chan, op);
    const bool is_closed = atomic_load_explicit(&chan->is_closed, memory_order_relaxed);

    if (is_closed && op == ST_SEND)
        return EPIPE;
    if (end->position == end->position_limit &&
        !refresh_position_limit(chan, op, is_closed ? NO_BACKOFF : backoff))
        return is_closed ? EPIPE : ST__NOT_READY;
    prefetch_ring(chan, op, PREFETCH_SIZE);
    copy_message(chan, op, message, end->slot);
    end->slot += chan->size;
    if (end->slot == chan->ring + chan->ring_size)
        end->slot = chan->ring;
    st__sanitize_release(&end->published_position);
    atomic_store_explicit(&end->published_position, ++end->position, memory_order_release);
    if (ST__UNLIKELY(!st__list_is_empty(&end->waiters)))
        notify_waiter(end);
    return 0;
}

ST__SPECIALIZED int try_transfer(struct shared_channel *chan, enum st_op op, void *message,
                                 enum backoff backoff)
{
    struct st__lock *const lock = get_own_end(chan, op)->lock;

    st__lock(lock);

    const int outcome = chan->capacity ? try_ring_transfer(chan, op, message, backoff)
                                       : try_rendezvous(chan, op, message);

    st__unlock(lock);
    return outcome;
}

int st__shared_try_transfer(st_chan_t chan, enum st_op op, void *message)
{
    return try_transfer(get_shared_channel(chan), op, message, NO_BACKOFF);
}

/* Lock-free. It reads the caller's end first, so it can give only false positives. */
static bool is_ring_ready(struct shared_channel *chan, enum st_op op)
{
    const size_t position = get_own_end(chan, op)->published_position;

    return position != load_position_limit(chan, op) || chan->is_closed;
}

static bool is_case_ready(void *select_case)
{
    const struct st_case *const single_case = select_case;

    return is_ring_ready(get_shared_channel(single_case->chan), single_case->op);
}

static int transfer_slow_path(st_chan_t chan, enum st_op op, void *message, st_utime_t timeout)
{
    struct st_case single_case = {.op = op, .chan = chan, .message = message};

    /* Spin before registering, so that the other end gets ahead without having to wake this one. */
    if (get_shared_channel(chan)->capacity > 0 && timeout >= ST__WAKE_COST_US)
        st__spin_until(is_case_ready, &single_case, ST__WAKE_COST_US);
    single_case.error = st__shared_try_transfer(chan, op, message);
    return st__to_transfer_result(
        single_case.error == ST__NOT_READY ? st__select_wait(&single_case, 1, timeout) : 0,
        &single_case);
}

int st__shared_transfer(st_chan_t chan, enum st_op op, void *message, st_utime_t timeout)
{
    const int outcome =
        op == ST_SEND ? try_transfer(get_shared_channel(chan), ST_SEND, message, MAY_BACK_OFF)
                      : try_transfer(get_shared_channel(chan), ST_RECV, message, MAY_BACK_OFF);

    if (outcome == ST__NOT_READY)
        return transfer_slow_path(chan, op, message, timeout);
    return outcome ? st__fail(outcome) : 0;
}

/* ---- For select ---- */

static bool is_ready(struct shared_channel *chan, enum st_op op, const struct st__select_state *own)
{
    return chan->capacity ? is_ring_ready(chan, op)
                          : chan->is_closed || has_waiter(get_own_end(chan, op), own);
}

bool st__shared_is_ready(st_chan_t handle, enum st_op op)
{
    struct shared_channel *const chan = get_shared_channel(handle);

    if (chan->capacity)
        return is_ring_ready(chan, op);
    st__lock(chan->sending.lock);

    const bool result = is_ready(chan, op, nullptr);

    st__unlock(chan->sending.lock);
    return result;
}

bool st__shared_add_waiter(struct st__case_waiter *case_waiter)
{
    struct shared_channel *const chan = get_shared_channel(case_waiter->select_case->chan);
    struct end *const end = get_other_end(chan, case_waiter->select_case->op);

    st__lock(end->lock);
    /* A duplicate of the previous case could never be chosen, and would lengthen each scan. */
    if (!st__list_is_empty(&end->waiters) &&
        st__get_case_waiter(end->waiters.prev)->select_state == case_waiter->select_state)
        st__list_init(&case_waiter->waiter.link);
    else
        st__list_append(&end->waiters, &case_waiter->waiter.link);

    const bool must_wait = !is_ready(chan, case_waiter->select_case->op, case_waiter->select_state);

    st__unlock(end->lock);
    return must_wait;
}

void st__shared_remove_waiter(struct st__case_waiter *case_waiter)
{
    struct end *const end = get_other_end(get_shared_channel(case_waiter->select_case->chan),
                                          case_waiter->select_case->op);

    st__lock(end->lock);
    st__list_remove(&case_waiter->waiter.link);
    st__unlock(end->lock);
}

void st__shared_forward_wakeup(const struct st_case *select_case)
{
    struct end *const end = get_other_end(get_shared_channel(select_case->chan), select_case->op);

    st__lock(end->lock);
    notify_waiter(end);
    st__unlock(end->lock);
}

/* ---- Creation and destruction ---- */

static void lock_both(struct shared_channel *chan)
{
    st__lock(&chan->sending.own_lock);
    st__lock(&chan->receiving.own_lock);
}

static void unlock_both(struct shared_channel *chan)
{
    st__unlock(&chan->receiving.own_lock);
    st__unlock(&chan->sending.own_lock);
}

st_chan_t st__shared_new(size_t size, size_t capacity)
{
    const size_t line_pair_count =
        (size * capacity + ST__CACHE_LINE_PAIR_SIZE - 1) / ST__CACHE_LINE_PAIR_SIZE;
    struct shared_channel *const chan = aligned_alloc(
        ST__CACHE_LINE_PAIR_SIZE, sizeof *chan + line_pair_count * ST__CACHE_LINE_PAIR_SIZE);

    if (!chan)
        return nullptr;
    memset(chan, 0, sizeof *chan);
    chan->local.vp = ST__SHARED;
    chan->refcount = 1;
    chan->size = size;
    chan->capacity = capacity;
    chan->ring_size = size * capacity;
    chan->sending.lock = &chan->sending.own_lock;
    chan->receiving.lock = capacity ? &chan->receiving.own_lock : chan->sending.lock;
    chan->sending.slot = chan->receiving.slot = chan->ring;
    st__list_init(&chan->sending.waiters);
    st__list_init(&chan->receiving.waiters);
    return (st_chan_t)(void *)chan;
}

void st__shared_ref(st_chan_t chan)
{
    get_shared_channel(chan)->refcount++;
}

void st__shared_unref(st_chan_t chan)
{
    st__sanitize_release(&get_shared_channel(chan)->refcount);
    if (--get_shared_channel(chan)->refcount > 0)
        return;
    st__sanitize_acquire(&get_shared_channel(chan)->refcount);
    free(chan);
}

int st__shared_close(st_chan_t handle)
{
    struct shared_channel *const chan = get_shared_channel(handle);

    lock_both(chan);

    const bool was_closed = atomic_exchange(&chan->is_closed, true);

    while (notify_waiter(&chan->sending) || notify_waiter(&chan->receiving))
        continue;
    unlock_both(chan);
    return was_closed ? st__fail(EPIPE) : 0;
}

/* Taking both locks waits for any call that has had its effect but has not returned. */
int st__shared_destroy(st_chan_t handle)
{
    struct shared_channel *const chan = get_shared_channel(handle);

    lock_both(chan);

    const bool is_busy =
        has_waiter(&chan->sending, nullptr) || has_waiter(&chan->receiving, nullptr);

    if (!is_busy)
        chan->is_closed = true;
    unlock_both(chan);
    if (is_busy)
        return st__fail(EBUSY);
    st__shared_unref(handle);
    return 0;
}
