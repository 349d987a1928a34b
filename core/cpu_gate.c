/* The CPU gate: each VP's budgets, its queues of waiting threads, and the refill before a poll. */
#include "cpu_gate.h"

#include "deferred.h"
#include "park.h"

#include <stdlib.h>

/* Long enough that the extra polls cost about 0.1%. */
constexpr st_utime_t MIN_BUDGET_US = 2000;

/*
 * On a VP that is busy with other work, a budget grows to this fraction of it, up to a limit. That
 * of finite jobs is higher, since their clients time out, but still half of a 50 ms latency.
 */
constexpr st_utime_t BUDGET_SHARE_DIVISOR = 2;
constexpr st_utime_t MAX_JOB_BUDGET_US = 25000;
constexpr st_utime_t MAX_BULK_BUDGET_US = 6000;

/*
 * The cost of a step is unknown until it has run. A refill wakes enough threads to use the budget
 * with steps of this length, and those that find it spent park again at the same queue position.
 */
constexpr st_utime_t SHORT_STEP_US = 40;

constexpr int CLASS_COUNT = ST__WORK_BULK + 1;

struct st__gate {
    struct st__link waiters[CLASS_COUNT]; /* of struct gate_waiter */
    st_utime_t job_time, bulk_time;       /* charged since the last refill */
    st_utime_t budget;                    /* the limit for job_time; see get_budget() */
    struct st__deferred refill;           /* pending if time is charged or a thread waits */
    struct st__cleanup cleanup;
};

/* It is on the waiting thread's stack, and stays in its queue until st__gate_wait() returns. */
struct gate_waiter {
    struct st__link link;
    st_thread_t thread;
};

static st_utime_t *get_charged_time(struct st__gate *gate, enum st__work_class work_class)
{
    return work_class == ST__WORK_BULK ? &gate->bulk_time : &gate->job_time;
}

static st_utime_t get_budget(const struct st__gate *gate, enum st__work_class work_class)
{
    return work_class == ST__WORK_BULK ? st__min(gate->budget, MAX_BULK_BUDGET_US) : gate->budget;
}

static bool has_budget(struct st__gate *gate, enum st__work_class work_class)
{
    return *get_charged_time(gate, work_class) < get_budget(gate, work_class);
}

/* Wakes the first `max_count` threads of `waiters`. Returns how many there were. */
static size_t wake_waiters(const struct st__link *waiters, size_t max_count)
{
    size_t count = 0;

    for (struct st__link *link = waiters->next; link != waiters && count < max_count;
         link = link->next, count++)
        st__wake(ST__CONTAINER_OF(link, struct gate_waiter, link)->thread);
    return count;
}

static void refill_budgets(struct st__deferred *deferred)
{
    struct st__gate *const gate = ST__CONTAINER_OF(deferred, struct st__gate, refill);
    const st_utime_t charged_time = gate->job_time + gate->bulk_time;
    const st_utime_t elapsed = st__get_monotonic_time() - st__vp->poll_time;
    const st_utime_t share =
        elapsed > charged_time ? (elapsed - charged_time) / BUDGET_SHARE_DIVISOR : 0;

    gate->budget = st__min(share < MIN_BUDGET_US ? MIN_BUDGET_US : share, MAX_JOB_BUDGET_US);
    gate->job_time = gate->bulk_time = 0;

    const size_t max_count = gate->budget / SHORT_STEP_US;
    size_t woken_count = wake_waiters(&gate->waiters[ST__WORK_STARTED], max_count);

    woken_count += wake_waiters(&gate->waiters[ST__WORK_NEW], max_count - woken_count);
    woken_count += wake_waiters(&gate->waiters[ST__WORK_BULK],
                                get_budget(gate, ST__WORK_BULK) / SHORT_STEP_US);
    if (woken_count > 0)
        st__defer(&gate->refill, refill_budgets);
}

static void destroy_gate(struct st__cleanup *cleanup)
{
    struct st__gate *const gate = ST__CONTAINER_OF(cleanup, struct st__gate, cleanup);

    st__cancel_deferred(&gate->refill);
    st__vp->gate = nullptr;
    free(gate);
}

/* Without memory the VP has no gate and admits every step, until a later attempt succeeds. */
ST__SLOW static struct st__gate *create_gate(struct st__vp *vp)
{
    struct st__gate *gate = nullptr;

    ST__PRESERVE_ERRNO
        gate = calloc(1, sizeof *gate);
    if (!gate)
        return nullptr;
    for (int i = 0; i < CLASS_COUNT; i++)
        st__list_init(&gate->waiters[i]);
    gate->budget = MIN_BUDGET_US;
    st__cleanup_push(&vp->cleanups, &gate->cleanup, destroy_gate);
    return vp->gate = gate;
}

bool st__gate_is_open(enum st__work_class work_class)
{
    struct st__gate *const gate = st__vp->gate;

    return !gate ||
           (has_budget(gate, work_class) && st__list_is_empty(&gate->waiters[work_class]) &&
            (work_class != ST__WORK_NEW || st__list_is_empty(&gate->waiters[ST__WORK_STARTED])));
}

int st__gate_wait(enum st__work_class work_class, st_utime_t timeout)
{
    static const struct st__wait_type waiting_for_cpu = {.name = "cpu gate",
                                                         .abort_mask = ST__INTERRUPT | ST__CANCEL};

    if (st__gate_is_open(work_class))
        return 0;

    struct st__gate *const gate = st__vp->gate;
    struct gate_waiter waiter = {.thread = st__vp->current};
    const st_utime_t deadline = timeout == 0 ? 0 : st__get_deadline(timeout);
    int result;

    st__list_append(&gate->waiters[work_class], &waiter.link);
    do {
        /* A refill wakes the thread before its timer can, so expiry is checked here too. */
        const st_utime_t time_left = st__get_remaining_time(deadline);

        result = time_left == 0 ? st__fail(ETIME) : st__wait(nullptr, &waiting_for_cpu, time_left);
    } while (result == 0 && !has_budget(gate, work_class));
    st__list_remove(&waiter.link);
    return result;
}

st_utime_t st__gate_begin_step(void)
{
    return st__get_monotonic_time();
}

void st__gate_end_step(enum st__work_class work_class, st_utime_t start_time)
{
    struct st__gate *const gate = st__vp->gate ? st__vp->gate : create_gate(st__vp);

    if (gate) {
        *get_charged_time(gate, work_class) += st__get_monotonic_time() - start_time;
        st__defer(&gate->refill, refill_budgets);
    }
}
