/*
 * st_select(). It first tries a random ready case. If there is none, it registers a wait record for
 * each case and parks, and the first thread to claim a record ends the wait. It tries no case while
 * it is registered, so at most one case is executed.
 */
#include "channel.h"
#include "core/runtime.h"
#include "spin.h"

#include <stdlib.h>

constexpr int STACK_RECORD_COUNT = 8; /* enough for most selects; more are allocated */
constexpr int NO_CASE = -2; /* instead of an index: no case was executed, and nothing failed */

union record {
    struct {
        struct st__case_waiter case_waiter;
        struct st__waiter debug_waiter; /* names a shared channel in thread dumps */
    };
    struct {
        struct st__watch watch;
        uint32_t generation; /* the netfd's */
    };
};

struct wait {
    struct st__select_state select_state;
    struct st_case *cases;
    int count;
    int registered_count; /* the number of leading cases that are registered */
    union record *records;
    bool has_descriptor; /* some case is on a descriptor */
    st_thread_t thread;  /* nullptr without a VP */
    struct st__cleanup cleanup;
};

static const struct st__wait_type selecting = {.name = "select",
                                               .abort_mask = ST__INTERRUPT | ST__CANCEL};

static inline bool is_channel_case(const struct st_case *select_case)
{
    return select_case->op == ST_RECV || select_case->op == ST_SEND;
}

static inline bool is_shared_channel_case(const struct st_case *select_case)
{
    return is_channel_case(select_case) && st__is_shared(select_case->chan);
}

static inline bool is_descriptor_case(const struct st_case *select_case)
{
    return select_case->op == ST_READABLE || select_case->op == ST_WRITABLE;
}

static short get_poll_events(const struct st_case *select_case)
{
    return select_case->op == ST_READABLE ? POLLIN : POLLOUT;
}

/* ---- Without waiting ---- */

/* Returns 1 if the case is ready, 0 if not, and -1 if it is not valid. */
static inline int poll_case(const struct st_case *select_case)
{
    if (is_channel_case(select_case)) {
        if (ST__UNLIKELY(!select_case->chan ||
                         (!select_case->message && select_case->chan->size > 0)))
            return st__fail(EINVAL);
        if (select_case->chan->local.vp == st__vp)
            return st__chan_is_ready(select_case->chan, select_case->op);
        return st__is_shared(select_case->chan)
                   ? st__shared_is_ready(select_case->chan, select_case->op)
                   : st__fail(EPERM);
    }
    if (!is_descriptor_case(select_case))
        return select_case->op == ST_SKIP ? 0 : st__fail(EINVAL);
    if (st__netfd_check(select_case->fd) < 0)
        return -1;
    return st__netfd_get_revents(select_case->fd, get_poll_events(select_case)) != 0;
}

/* A linear congruential generator, with Knuth's constants. Its high bits decide comparisons. */
static inline uint64_t get_next_random(void)
{
    static thread_local uint64_t state;

    return state = state * 6364136223846793005U + 1442695040888963407U;
}

static inline int try_case(struct st_case *select_case)
{
    if (is_descriptor_case(select_case)) {
        if (select_case->op == ST_READABLE)
            select_case->fd->is_drained = false;
        return 0;
    }
    return st__is_shared(select_case->chan)
               ? st__shared_try_transfer(select_case->chan, select_case->op, select_case->message)
               : st__chan_try_transfer(select_case->chan, select_case->op, select_case->message);
}

/* Executes a random ready case. Returns its index, NO_CASE, or -1 for an invalid case. */
static inline int try_any_case(struct st_case *cases, int count)
{
    for (;;) {
        uint64_t highest = 0;
        int chosen_index = NO_CASE;

        for (int i = 0; i < count; i++) {
            const int ready = poll_case(&cases[i]);

            if (ready < 0)
                return -1;
            if (ready) {
                const uint64_t priority = get_next_random();

                chosen_index = priority >= highest ? i : chosen_index;
                highest = priority >= highest ? priority : highest;
            }
        }
        if (chosen_index == NO_CASE)
            return NO_CASE;

        const int outcome = try_case(&cases[chosen_index]);

        if (outcome != ST__NOT_READY) {
            cases[chosen_index].error = outcome;
            return chosen_index;
        }
    }
}

/* ---- One round of waiting ---- */

/* Registers `record` for `select_case`. Returns 0, -1, or NO_CASE if the case has become ready. */
static inline int register_case(struct wait *wait, const struct st_case *select_case,
                                union record *record)
{
    if (is_descriptor_case(select_case)) {
        record->generation = select_case->fd->generation;
        return st__add_watch(select_case->fd->slot, &record->watch,
                             (uint32_t)get_poll_events(select_case), ST__PERSISTENT);
    }
    if (!is_channel_case(select_case))
        return 0;
    record->case_waiter.select_state = &wait->select_state;
    record->case_waiter.select_case = select_case;
    if (st__is_shared(select_case->chan)) {
        st__list_init(&record->debug_waiter.link);
        if (wait->thread)
            st__record_wait_object(select_case->chan, &record->debug_waiter);
        return st__shared_add_waiter(&record->case_waiter) ? 0 : NO_CASE;
    }
    st__add_waiter(select_case->op == ST_SEND ? &select_case->chan->senders.threads
                                              : &select_case->chan->receivers.threads,
                   &record->case_waiter.waiter);
    return 0;
}

static inline int register_cases(struct wait *wait)
{
    int result = 0;

    atomic_store_explicit(&wait->select_state.chosen, nullptr, memory_order_relaxed);
    for (wait->registered_count = 0; result == 0 && wait->registered_count < wait->count;
         wait->registered_count++)
        result = register_case(wait, &wait->cases[wait->registered_count],
                               &wait->records[wait->registered_count]);
    return result;
}

/* Stops other OS threads from claiming a record. Returns the one that was claimed, or nullptr. */
static struct st__case_waiter *unregister_shared_cases(struct wait *wait)
{
    static struct st__case_waiter none;
    const bool is_unclaimed = st__claim_select(&wait->select_state, &none);

    for (int i = 0; i < wait->registered_count; i++)
        if (is_shared_channel_case(&wait->cases[i]))
            st__shared_remove_waiter(&wait->records[i].case_waiter);
    return is_unclaimed ? nullptr : wait->select_state.chosen;
}

static void deliver_wake(struct st__post *post)
{
    st__wake(ST__CONTAINER_OF(post, struct wait, select_state.post)->thread);
}

static bool is_chosen(void *select_state)
{
    return ((struct st__select_state *)select_state)->chosen != nullptr;
}

/* A plain send or receive on a shared channel comes here too, as a single case. */
static const struct st__wait_type *get_wait_type(const struct wait *wait)
{
    if (wait->count != 1 || !is_channel_case(wait->cases))
        return &selecting;
    return wait->cases->op == ST_SEND ? &st__sending : &st__receiving;
}

/* Spins and then blocks. Returns as st__park() does, but may also return 0 spuriously. */
static int block_caller(struct wait *wait, st_utime_t timeout)
{
    struct st__select_state *const select_state = &wait->select_state;

    if (!wait->has_descriptor && timeout >= ST__WAKE_COST_US &&
        st__spin_until(is_chosen, select_state, ST__WAKE_COST_US))
        return 0;
    if (wait->thread)
        return st__park(get_wait_type(wait), timeout);
    st__futex_wait(&select_state->woken, false, timeout);
    return 0;
}

static int complete_case(const struct wait *wait, const struct st_case *select_case, int outcome)
{
    const int index = (int)(select_case - wait->cases);

    if (outcome == ST__NOT_READY && (outcome = try_case(&wait->cases[index])) == ST__NOT_READY)
        return NO_CASE;
    wait->cases[index].error = outcome;
    return index;
}

/* Reports a case whose netfd was closed. Ready ones are left to try_any_case(), which is fair. */
static int report_closed_descriptor(const struct wait *wait)
{
    for (int i = 0; i < wait->registered_count; i++) {
        const struct st_case *const select_case = &wait->cases[i];

        if (is_descriptor_case(select_case) &&
            select_case->fd->generation != wait->records[i].generation)
            return complete_case(wait, select_case, EBADF);
    }
    return NO_CASE;
}

static int wait_once(struct wait *wait, st_utime_t timeout)
{
    wait->select_state.woken = false;

    int result = register_cases(wait);

    if (result == 0)
        result = block_caller(wait, timeout);
    if (wait->thread)
        st__remove_waiters(wait->thread);

    const int error = errno;
    const struct st__case_waiter *const chosen = unregister_shared_cases(wait);

    if (!chosen)
        return result == -1 ? st__fail(error) : report_closed_descriptor(wait);
    /* The post must not outlive the round, and an interrupt that lost the race stays pending. */
    if (wait->select_state.inbox)
        st__inbox_deliver(wait->select_state.inbox);
    if (result == -1 && error == EINTR && wait->thread)
        st__add_pending_aborts(ST__INTERRUPT);
    result = complete_case(wait, chosen->select_case, wait->select_state.outcome);
    return result == NO_CASE ? report_closed_descriptor(wait) : result;
}

/* ---- The retry loop ---- */

static void release_wait(struct wait *wait)
{
    for (int i = 0; i < wait->count; i++)
        if (is_channel_case(&wait->cases[i]))
            st__chan_unref(wait->cases[i].chan);
    if (wait->select_state.inbox)
        st__inbox_unref(wait->select_state.inbox);
    if (wait->count > STACK_RECORD_COUNT)
        free(wait->records);
}

/* Runs if the VP is destroyed during the wait. */
static void end_wait_at_teardown(struct st__cleanup *cleanup)
{
    struct wait *const wait = ST__CONTAINER_OF(cleanup, struct wait, cleanup);
    const struct st__case_waiter *const chosen = unregister_shared_cases(wait);

    if (chosen && wait->select_state.outcome == ST__NOT_READY)
        st__shared_forward_wakeup(chosen->select_case);
    release_wait(wait);
}

static int prepare_wait(struct wait *wait)
{
    for (int i = 0; i < wait->count; i++) {
        wait->select_state.is_shared |= is_shared_channel_case(&wait->cases[i]);
        wait->has_descriptor |= is_descriptor_case(&wait->cases[i]);
    }
    if (wait->thread && wait->select_state.is_shared &&
        !(wait->select_state.inbox = st__inbox_get_or_create()))
        return -1;
    if (wait->count > STACK_RECORD_COUNT &&
        !(wait->records = malloc((size_t)wait->count * sizeof *wait->records)))
        return -1;

    if (wait->select_state.inbox)
        st__inbox_ref(wait->select_state.inbox);
    for (int i = 0; i < wait->count; i++)
        if (is_channel_case(&wait->cases[i]))
            st__chan_ref(wait->cases[i].chan);
    if (wait->thread)
        st__cleanup_push(st__get_thread_cleanups(wait->thread), &wait->cleanup,
                         end_wait_at_teardown);
    return 0;
}

int st__select_wait(struct st_case *cases, int count, st_utime_t timeout)
{
    if (timeout == ST_UTIME_NO_WAIT)
        return st__fail(ETIME);

    const st_utime_t deadline = st__get_deadline(timeout);
    union record records[STACK_RECORD_COUNT];
    struct wait wait = {
        .select_state.post.deliver = deliver_wake,
        .cases = cases,
        .count = count,
        .records = records,
        .thread = st_thread_self(),
    };
    int result;

    if (prepare_wait(&wait) < 0)
        return -1;
    while ((result = wait_once(&wait, timeout)) == NO_CASE &&
           (result = try_any_case(cases, count)) == NO_CASE &&
           (timeout = st__get_remaining_time(deadline)) > 0)
        continue;

    const int error = result == NO_CASE ? ETIME : errno;

    if (wait.thread)
        st__cleanup_remove(st__get_thread_cleanups(wait.thread), &wait.cleanup);
    release_wait(&wait);
    return result < 0 ? st__fail(error) : result;
}

/* ---- Entry points ---- */

static inline bool can_wait_locally(const struct st_case *cases, int count)
{
    for (int i = 0; i < count; i++)
        if (is_descriptor_case(&cases[i]) || is_shared_channel_case(&cases[i]))
            return false;
    return count <= STACK_RECORD_COUNT && st__vp;
}

/* Waits for local channels only. The waker executes the case, so there is no retry. */
static inline int wait_locally(struct st_case *cases, int count, st_utime_t timeout)
{
    union record records[STACK_RECORD_COUNT];
    struct wait wait;

    wait.select_state.is_shared = false;
    wait.cases = cases;
    wait.count = count;
    wait.records = records;
    register_cases(&wait);
    if (st__park(&selecting, timeout) < 0)
        return -1;

    const struct st__case_waiter *const chosen =
        atomic_load_explicit(&wait.select_state.chosen, memory_order_relaxed);

    cases[chosen->select_case - cases].error = wait.select_state.outcome;
    return (int)(chosen->select_case - cases);
}

static int choose_case(struct st_case *cases, int count, st_utime_t timeout)
{
    if (count < 0 || (count > 0 && !cases))
        return st__fail(EINVAL);

    const int result = try_any_case(cases, count);

    if (result != NO_CASE)
        return result;
    return timeout != ST_UTIME_NO_WAIT && can_wait_locally(cases, count)
               ? wait_locally(cases, count, timeout)
               : st__select_wait(cases, count, timeout);
}

int st__select_and_yield(struct st_case *cases, int count, st_utime_t timeout)
{
    if (st_cancelled())
        return st__fail(ECANCELED);

    const int result = choose_case(cases, count, timeout);

    if (result >= 0)
        st__yield_and_poll();
    return result;
}

int st_select(struct st_case *cases, int count, st_utime_t timeout)
{
    if (st__vp && st__must_yield(timeout))
        return st__select_and_yield(cases, count, timeout);
    return choose_case(cases, count, timeout);
}
