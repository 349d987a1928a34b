/* The CPU gate: its budget between polls, its queue order, and the ways in which a wait ends. */
#include "../support.h"

#include "core/cpu_gate.h"
#include "core/vp.h"

#include <st_flow.h>

/* Exceeds the largest budget. */
constexpr int64_t LONG_STEP_US = 7 * MILLISECOND;

static void run_step(enum st__work_class work_class, int64_t duration)
{
    const st_utime_t start_time = st__gate_begin_step();

    busy_wait(duration);
    st__gate_end_step(work_class, start_time);
}

/* The case and range of `letter` select the class: a-m new, n-z bulk, upper case started. */
static void *run_long_step(void *letter)
{
    const intptr_t value = (intptr_t)letter;
    const enum st__work_class work_class = value < 'a'   ? ST__WORK_STARTED
                                           : value < 'n' ? ST__WORK_NEW
                                                         : ST__WORK_BULK;

    if (st__gate_wait(work_class, ST_UTIME_NO_TIMEOUT) < 0)
        return encode_result(-1);
    append_trace(value);
    run_step(work_class, LONG_STEP_US);
    return nullptr;
}

/* Makes all runnable threads reach the gate before the next poll. */
static void postpone_poll(void)
{
    st__vp->idle_position = UINT64_MAX;
}

static void run_long_steps(const char *letters)
{
    st_thread_t threads[16];

    for (size_t i = 0; letters[i]; i++)
        threads[i] = spawn(run_long_step, AS_POINTER(letters[i]));
    postpone_poll();
    for (size_t i = 0; letters[i]; i++)
        CHECK_EQ(join(threads[i]), 0);
}

TEST(a_single_step_is_admitted_without_a_switch)
{
    for (int i = 0; i < 3; i++) {
        const uint64_t switch_count = st__vp->run_queue.head;

        CHECK_EQ(st__gate_wait(ST__WORK_NEW, ST_UTIME_NO_WAIT), 0);
        CHECK_EQ(st__vp->run_queue.head, switch_count);
        run_step(ST__WORK_NEW, LONG_STEP_US);
        CHECK(!st__gate_is_open(ST__WORK_NEW));
        st_usleep(MILLISECOND);
    }
    check_vp_is_idle();
}

/* A start function that spends the budget of `work_class`. */
static void *close_gate(void *work_class)
{
    run_step((enum st__work_class)(intptr_t)work_class, LONG_STEP_US);
    return nullptr;
}

TEST(started_jobs_precede_new_jobs_and_each_class_is_fifo)
{
    run_long_steps("abcAdB");
    CHECK_TRACE("aABbcd");
}

TEST(bulk_work_and_jobs_do_not_starve_each_other)
{
    run_long_steps("nopabc");
    CHECK_TRACE("nabocp");
}

static void *check_poll_precedes_step(void *last_poll_count)
{
    CHECK_EQ(st__gate_wait(ST__WORK_NEW, ST_UTIME_NO_TIMEOUT), 0);
    CHECK_OP(st__vp->polls, >, *(int64_t *)last_poll_count);
    *(int64_t *)last_poll_count = (int64_t)st__vp->polls;
    run_step(ST__WORK_NEW, LONG_STEP_US);
    return nullptr;
}

TEST(the_vp_polls_whenever_the_budget_is_spent)
{
    st_thread_t threads[10];
    int64_t last_poll_count = -1;

    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = spawn(check_poll_precedes_step, &last_poll_count);
    for (int i = 0; i < COUNT(threads); i++)
        join(threads[i]);
}

static void *wait_without_step(void *timeout)
{
    return encode_result(st__gate_wait(ST__WORK_NEW, (st_utime_t)(intptr_t)timeout));
}

TEST(the_queue_drains_when_admitted_threads_charge_nothing)
{
    st_thread_t threads[1000] = {spawn(close_gate, AS_POINTER(ST__WORK_NEW))};

    for (int i = 1; i < COUNT(threads); i++)
        threads[i] = spawn(wait_without_step, AS_POINTER(30 * SECOND));
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), 0);
}

static int wait_as_task(void *)
{
    return st__gate_wait(ST__WORK_NEW, ST_UTIME_NO_TIMEOUT);
}

TEST(a_timeout_an_interrupt_or_a_cancellation_ends_the_wait)
{
    st_thread_t steps[5];
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    for (int i = 0; i < COUNT(steps); i++)
        steps[i] = spawn(run_long_step, AS_POINTER('a' + i));

    st_thread_t timed = spawn(wait_without_step, AS_POINTER(MILLISECOND));
    st_thread_t interrupted = spawn(run_long_step, AS_POINTER('m'));

    CHECK_EQ(st_group_spawn(group, wait_as_task, nullptr, ST_UTIME_NO_TIMEOUT), 0);
    postpone_poll();
    st_thread_yield();
    st_thread_interrupt(interrupted);
    CHECK_EQ(st_group_cancel(group), 0);
    CHECK_EQ(join(interrupted), -EINTR);
    CHECK_FAILS(st_group_wait(group, ST_UTIME_NO_TIMEOUT), ECANCELED);
    CHECK_EQ(join(timed), -ETIME);
    for (int i = 0; i < COUNT(steps); i++)
        CHECK_EQ(join(steps[i]), 0);
    CHECK_TRACE("abcde");
    st_group_destroy(group);
}

TEST(a_vp_can_be_destroyed_with_queued_threads)
{
    for (int i = 0; i < 5; i++)
        spawn(run_long_step, AS_POINTER('a' + i));
    postpone_poll();
    st_thread_yield();
    st_destroy();
    CHECK_EQ(st_init(), 0);
    CHECK(st__gate_is_open(ST__WORK_NEW));
}
