/* Groups: waiting, failure, limits, deadlines and cancellation. */
#include "flow.h"

static int ended_count;

/* Yields twice after it is cancelled, and then fails with ECANCELED. */
static int exit_slowly_after_cancel(void *unused)
{
    CHECK_FAILS(sleep_forever(unused), ECANCELED);
    CHECK(st_cancelled());
    st_thread_yield();
    st_thread_yield();
    ended_count++;
    errno = ECANCELED;
    return -1;
}

TEST(a_group_waits_for_all_and_can_be_used_again)
{
    st_group_t group = new_group();
    int count = 0;

    for (int round = 1; round <= 3; round++) {
        for (int i = 0; i < 100; i++)
            spawn_task(group, increment_counter, &count);
        CHECK_EQ(count, 100 * (round - 1));
        OK(st_group_wait(group, ST_UTIME_NO_TIMEOUT));
        CHECK_EQ(count, 100 * round);
    }
    join_group(group);
}

TEST(the_first_failure_is_reported_and_cancels_the_rest)
{
    st_group_t group = start_group(exit_slowly_after_cancel, nullptr);

    spawn_task(group, fail_with, (void *)EDOM);
    spawn_task(group, fail_with, (void *)ERANGE);
    spawn_task(group, exit_slowly_after_cancel, nullptr);
    CHECK_FAILS(st_group_wait(group, ST_UTIME_NO_TIMEOUT), EDOM);
    CHECK_EQ(ended_count, 2);
    CHECK(!st_cancelled());
    CHECK_FAILS(st_group_spawn(group, exit_slowly_after_cancel, nullptr, ST_UTIME_NO_TIMEOUT),
                ECANCELED);
    join_failed_group(group, EDOM);
    join_failed_group(start_group(fail_with, nullptr), EIO);
}

static int running_count, max_running_count;

static int record_concurrency(void *unused)
{
    if (++running_count > max_running_count)
        max_running_count = running_count;
    OK(st_usleep(0));
    running_count--;
    return unused != nullptr;
}

TEST(a_limit_makes_spawn_wait)
{
    st_group_t group = st_group_new(3, 0, ST_UTIME_NO_TIMEOUT);

    for (int i = 0; i < 50; i++)
        spawn_task(group, record_concurrency, nullptr);
    OK(st_group_wait(group, ST_UTIME_NO_TIMEOUT));
    CHECK_EQ(max_running_count, 3);

    for (int i = 0; i < 3; i++)
        spawn_task(group, sleep_forever, nullptr);
    CHECK_FAILS(st_group_spawn(group, record_concurrency, nullptr, ST_UTIME_NO_WAIT), ETIME);
    CHECK_FAILS(st_group_spawn(group, record_concurrency, nullptr, 100), ETIME);
    OK(st_group_destroy(group));
}

static int spawn_into(void *group)
{
    return st_group_spawn(group, sleep_forever, nullptr, ST_UTIME_NO_TIMEOUT);
}

static int wait_for_group(void *group)
{
    return st_group_wait(group, ST_UTIME_NO_TIMEOUT);
}

TEST(destroying_a_group_fails_its_spawners_and_waiters)
{
    st_group_t full = st_group_new(1, 0, ST_UTIME_NO_TIMEOUT);

    spawn_task(full, exit_slowly_after_cancel, nullptr);

    st_group_t spawner = start_group(spawn_into, full), waiter = start_group(wait_for_group, full);

    errno = EDOM;
    OK(st_group_destroy(full));
    CHECK_EQ(errno, EDOM);
    CHECK_EQ(ended_count, 1);
    join_failed_group(spawner, ECANCELED);
    join_failed_group(waiter, ECANCELED);
}

static int yield_until_ended(void *unused)
{
    while (!ended_count)
        st_thread_yield();
    return unused != nullptr;
}

TEST(a_cancelled_group_refuses_spawners_while_it_is_still_full)
{
    st_group_t full = st_group_new(1, 0, ST_UTIME_NO_TIMEOUT);

    spawn_task(full, yield_until_ended, nullptr);

    st_group_t spawner = start_group(spawn_into, full);

    OK(st_group_cancel(full));
    join_failed_group(spawner, ECANCELED);
    CHECK_FAILS(st_group_spawn(full, exit_slowly_after_cancel, nullptr, ST_UTIME_NO_WAIT),
                ECANCELED);
    ended_count++;
    join_group(full);
}

static int cancel_group(void *group)
{
    return st_group_cancel(group);
}

TEST(a_wait_ends_when_the_last_slot_is_released_unused)
{
    st_group_t full = st_group_new(1, 0, ST_UTIME_NO_TIMEOUT);

    spawn_task(full, yield_until_ended, nullptr);

    st_group_t spawner = start_group(spawn_into, full);

    ended_count++;
    spawn_task(spawner, cancel_group, full);
    join_group(full);
    join_failed_group(spawner, ECANCELED);
}

TEST(a_timeout_that_passes_as_the_last_task_ends_is_no_failure)
{
    for (int round = 0; round < 10; round++) {
        st_group_t group = start_group(record_concurrency, nullptr);

        OK(st_group_wait(group, ST_UTIME_NO_WAIT));
        OK(st_group_destroy(group));
    }
}

static void exit_before_a_deadline(void)
{
    st_group_t group = st_group_new(0, 0, 3600 * SECOND);

    st_thread_yield();
    join_group(group);
    st_thread_exit(nullptr);
}

TEST(a_destroyed_groups_deadline_keeps_no_thread_alive)
{
    const struct child_result child_result = run_in_child(exit_before_a_deadline);

    CHECK_EXIT_STATUS(child_result, 0);
}

TEST(a_deadline_cancels_tasks_without_a_waiter)
{
    const st_utime_t start_time = st_utime();
    st_group_t group = st_group_new(0, 0, 5000);

    spawn_task(group, exit_slowly_after_cancel, nullptr);
    while (!ended_count)
        OK(st_usleep(500));
    CHECK_OP(st_utime() - start_time, >=, 5000);
    join_failed_group(group, ETIME);
}

TEST(a_deadline_with_no_running_task_is_no_failure)
{
    st_group_t group = st_group_new(0, 0, 100);

    OK(st_usleep(2000));
    OK(st_usleep(2000));
    CHECK_FAILS(st_group_spawn(group, exit_slowly_after_cancel, nullptr, ST_UTIME_NO_TIMEOUT),
                ECANCELED);
    join_group(group);
    OK(st_group_destroy(st_group_new(0, 0, 100)));
    OK(st_usleep(1000));
}

TEST(a_timeout_or_interrupt_cancels_and_still_waits)
{
    st_group_t group = start_group(exit_slowly_after_cancel, nullptr);

    CHECK_FAILS(st_group_wait(group, 1000), ETIME);
    CHECK_EQ(ended_count, 1);
    OK(st_group_destroy(group));

    group = start_group(exit_slowly_after_cancel, nullptr);
    st_thread_interrupt(st_thread_self());
    join_failed_group(group, EINTR);
    CHECK_EQ(ended_count, 2);
}

TEST(cancelling_a_waiter_cancels_a_group_that_it_did_not_make)
{
    st_group_t group = start_group(exit_slowly_after_cancel, nullptr),
               waiter = start_group(wait_for_group, group);

    OK(st_group_destroy(waiter));
    CHECK_EQ(ended_count, 1);
    join_failed_group(group, ECANCELED);
}

static int compute_until_cancelled(void *unused)
{
    while (!st_cancelled())
        st_thread_yield();
    return unused != nullptr;
}

static int run_nested_computation(void *unused)
{
    st_group_t group = new_group();

    CHECK(st_group_spawn(group, compute_until_cancelled, unused, ST_UTIME_NO_TIMEOUT) == 0 ||
          st_cancelled());
    join_group(group);
    return 0;
}

TEST(a_deadline_reaches_a_computation_and_is_no_failure_of_the_groups_within)
{
    st_group_t group = st_group_new(0, 0, 5 * MILLISECOND);

    spawn_task(group, run_nested_computation, nullptr);
    join_failed_group(group, ETIME);
}

static void *spawn_late(void *group)
{
    return encode_result(spawn_into(group));
}

TEST(a_timeout_covers_a_task_spawned_as_the_last_one_ends)
{
    st_group_t group = new_group();

    spawn_task(group, increment_counter, &ended_count);

    st_thread_t spawner = spawn(spawn_late, group);

    CHECK_FAILS(st_group_wait(group, 100 * MILLISECOND), ETIME);
    OK(join(spawner));
    OK(st_group_destroy(group));
}

static int depth;

static int nest_groups(void *levels)
{
    if (++depth == (intptr_t)levels)
        return exit_slowly_after_cancel(nullptr);

    st_group_t group = new_group();

    spawn_task(group, nest_groups, levels);
    join_failed_group(group, ECANCELED);
    CHECK_EQ(ended_count, 1);
    errno = ECANCELED;
    return -1;
}

TEST(cancellation_reaches_deeply_nested_groups)
{
    st_group_t group = start_group(nest_groups, (void *)2000);

    while (depth < 2000)
        st_thread_yield();
    OK(st_group_cancel(group));
    join_failed_group(group, ECANCELED);
}

static int make_group_late(void *unused)
{
    st_group_t group = st_group_new(0, 0, 1000000);

    CHECK_FAILS(st_group_spawn(group, exit_slowly_after_cancel, unused, ST_UTIME_NO_TIMEOUT),
                ECANCELED);
    join_group(group);
    return increment_counter(&ended_count);
}

TEST(a_task_cancelled_before_it_starts_runs_cancelled)
{
    st_group_t group = new_group();

    spawn_task(group, make_group_late, nullptr);
    OK(st_group_cancel(group));
    join_group(group);
    CHECK_EQ(ended_count, 1);
}

static void *return_without_destroying_group(void *group)
{
    *(st_group_t *)group = start_group(exit_slowly_after_cancel, nullptr);
    return nullptr;
}

static int exit_from_task(void *group)
{
    st_thread_exit(return_without_destroying_group(group));
    return -1;
}

TEST(no_task_outlives_the_thread_that_made_its_group)
{
    st_group_t group;

    OK(st_thread_join(st_thread_create(return_without_destroying_group, &group, 1, 0), nullptr));
    CHECK_EQ(ended_count, 1);
    join_failed_group(group, ECANCELED);
    join_group(start_group(exit_from_task, &group));
    CHECK_EQ(ended_count, 2);
    join_failed_group(group, ECANCELED);
}

static void slow_destructor(void *counter)
{
    OK(st_usleep(100));
    increment_counter(counter);
}

static int set_key(void *key)
{
    return st_thread_setspecific(*(int *)key, &ended_count);
}

TEST(a_group_waits_for_key_destructors)
{
    int key;

    OK(st_key_create(&key, slow_destructor));
    join_group(start_group(set_key, &key));
    CHECK_EQ(ended_count, 1);
}

static int wait_for_grandparent(void *group)
{
    CHECK_FAILS(st_group_destroy(group), EDEADLK);
    join_failed_group(start_group(wait_for_group, group), EDEADLK);
    return 0;
}

TEST(waiting_from_inside_is_refused)
{
    st_group_t group = new_group();

    spawn_task(group, wait_for_grandparent, group);
    join_group(group);
}

static void *await_interrupt(void *result)
{
    CHECK_FAILS(sleep_forever(nullptr), EINTR);
    return result;
}

TEST(a_join_that_timed_out_can_be_repeated)
{
    st_thread_t thread = st_thread_create(await_interrupt, &ended_count, 1, 0);
    void *result = nullptr;

    CHECK_FAILS(st_thread_timedjoin(thread, &result, 100), ETIME);
    st_thread_interrupt(thread);
    OK(st_thread_timedjoin(thread, &result, TEST_TIMEOUT_US));
    CHECK(result == &ended_count);
}

TEST(a_group_can_be_destroyed_after_its_vp)
{
    st_group_t group = st_group_new(0, 0, TEST_TIMEOUT_US), waiter;

    spawn_task(group, sleep_forever, nullptr);
    waiter = start_group(wait_for_group, group);
    spawn_task(group, sleep_forever, nullptr);
    st_destroy();
    CHECK_NULL(st_group_new(0, 0, ST_UTIME_NO_TIMEOUT), EPERM);
    OK(st_init());
    CHECK_FAILS(st_group_cancel(group), EPERM);
    OK(st_group_destroy(group));
    OK(st_group_destroy(waiter));
}

static int yield_forever(void *unused)
{
    while (!unused)
        st_thread_yield();
    return 0;
}

static int create_unending_group(void *group)
{
    *(st_group_t *)group = start_group(yield_forever, nullptr);
    return increment_counter(&ended_count);
}

TEST(a_vp_can_be_destroyed_while_an_exiting_task_waits_for_its_group)
{
    st_group_t inner, outer = start_group(create_unending_group, &inner);

    while (!ended_count)
        st_thread_yield();
    st_destroy();
    OK(st_group_destroy(inner));
    OK(st_group_destroy(outer));
}

TEST(bad_arguments_are_refused)
{
    st_group_t group = new_group();

    CHECK_NULL(st_group_new(-1, 0, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_NULL(st_group_new(0, -1, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_FAILS(st_group_spawn(group, nullptr, nullptr, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_FAILS(st_group_spawn(nullptr, exit_slowly_after_cancel, nullptr, ST_UTIME_NO_TIMEOUT),
                EINVAL);
    CHECK_FAILS(st_group_wait(nullptr, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_FAILS(st_group_cancel(nullptr), EINVAL);
    CHECK_FAILS(st_group_destroy(nullptr), EINVAL);
    join_group(group);
}
