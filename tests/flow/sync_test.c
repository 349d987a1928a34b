/* Latches, futures, semaphores, read-write locks and pools. */
#include "flow.h"

#include <limits.h>
#include <stdio.h>

static int await_latch(void *name)
{
    OK(st_latch_wait(st_latch_find(name), ST_UTIME_NO_TIMEOUT));
    append_trace('o');
    return 0;
}

TEST(a_latch_wakes_all_waiters_and_stays_open)
{
    st_latch_t latch = st_latch_new("gate", 3);

    OK(st_latch_arrive(latch));

    st_group_t group = start_group(await_latch, "gate");

    spawn_task(group, await_latch, "gate");
    OK(st_latch_arrive(latch));
    CHECK_FAILS(st_latch_wait(latch, 100), ETIME);
    CHECK_FAILS(st_latch_destroy(latch), EBUSY);
    CHECK_TRACE("");
    OK(st_latch_arrive(latch));
    CHECK_FAILS(st_latch_arrive(latch), EALREADY);
    OK(st_latch_wait(latch, ST_UTIME_NO_WAIT));
    OK(st_latch_destroy(latch));
    join_group(group);
    CHECK_TRACE("oo");
}

static int trace_value(void *future)
{
    void *value = nullptr;

    OK(st_future_get(future, &value, ST_UTIME_NO_TIMEOUT));
    append_trace((intptr_t)value);
    return 0;
}

TEST(a_future_gives_its_one_value_to_early_and_late_waiters)
{
    st_future_t future = st_future_new(nullptr);
    st_group_t group = start_group(trace_value, future);

    CHECK_FAILS(st_future_get(future, nullptr, ST_UTIME_NO_WAIT), ETIME);
    OK(st_future_set(future, AS_POINTER('a')));
    CHECK_FAILS(st_future_set(future, AS_POINTER('b')), EALREADY);
    OK(st_future_get(future, nullptr, ST_UTIME_NO_TIMEOUT));
    OK(trace_value(future));
    OK(st_future_destroy(future));
    join_group(group);
    CHECK_TRACE("aa");
}

TEST(names_last_as_long_as_their_objects_and_their_vp)
{
    static st_future_t futures[1000];
    st_latch_t latch = st_latch_new("7", 0);
    char name[16];

    for (int i = 0; i < COUNT(futures); i++) {
        snprintf(name, sizeof name, "%d", i);
        CHECK(futures[i] = st_future_new(name));
    }
    CHECK_NULL(st_future_new("7"), EEXIST);
    CHECK(st_future_find("7") == futures[7] && st_latch_find("7") == latch);
    CHECK_NULL(st_latch_find("8"), ENOENT);
    OK(st_latch_destroy(latch));
    CHECK_NULL(st_latch_find("7"), ENOENT);

    st_destroy();
    OK(st_init());
    CHECK_NULL(st_future_find("7"), ENOENT);

    st_future_t same_name_future = st_future_new("7");

    for (int i = 0; i < COUNT(futures); i++)
        OK(st_future_destroy(futures[i]));
    CHECK(same_name_future && st_future_find("7") == same_name_future);
    OK(st_future_destroy(same_name_future));
}

static st_sem_t sem;

static int take_permit(void *letter)
{
    OK(st_sem_wait(sem, ST_UTIME_NO_TIMEOUT));
    append_trace((intptr_t)letter);
    return 0;
}

TEST(a_semaphore_hands_permits_over_in_order)
{
    sem = st_sem_new(1);

    st_group_t group = start_group(take_permit, AS_POINTER('a'));

    spawn_task(group, take_permit, AS_POINTER('b'));
    spawn_task(group, take_permit, AS_POINTER('c'));
    st_thread_yield();
    CHECK_TRACE("a");
    CHECK_FAILS(st_sem_destroy(sem), EBUSY);
    OK(st_sem_post(sem));
    CHECK_FAILS(st_sem_wait(sem, ST_UTIME_NO_WAIT), ETIME);
    OK(st_sem_post(sem));
    OK(st_sem_destroy(sem));
    join_group(group);
    CHECK_TRACE("bc");

    sem = st_sem_new(INT_MAX);
    CHECK_FAILS(st_sem_post(sem), EOVERFLOW);
    OK(st_sem_destroy(sem));
}

static st_rwlock_t lock;

/* Traces `letter` after locking and '.' before unlocking. An uppercase letter is a writer. */
static int hold_lock(void *letter)
{
    if (((intptr_t)letter < 'a' ? st_rwlock_wrlock : st_rwlock_rdlock)(lock, ST_UTIME_NO_TIMEOUT) <
        0)
        return -1;
    append_trace((intptr_t)letter);
    st_thread_yield();
    append_trace('.');
    return st_rwlock_unlock(lock);
}

TEST(readers_share_and_queue_behind_a_writer)
{
    st_group_t group = new_group();

    lock = st_rwlock_new();
    for (const char *letter = "abCdeFG"; *letter; letter++)
        spawn_task(group, hold_lock, AS_POINTER(*letter));
    join_group(group);
    CHECK_TRACE("ab..C.de..F.G.");
    OK(st_rwlock_destroy(lock));
}

TEST(a_cancelled_writer_unblocks_readers)
{
    lock = st_rwlock_new();
    OK(st_rwlock_rdlock(lock, ST_UTIME_NO_TIMEOUT));

    st_group_t writer = start_group(hold_lock, AS_POINTER('W'));
    st_group_t reader = start_group(hold_lock, AS_POINTER('r'));

    CHECK_TRACE("");
    OK(st_group_destroy(writer));
    join_group(reader);
    CHECK_TRACE("r.");
    OK(st_rwlock_unlock(lock));
    OK(st_rwlock_destroy(lock));
}

static int unlock_rwlock(void *held)
{
    return st_rwlock_unlock(held);
}

TEST(a_lock_refuses_misuse)
{
    lock = st_rwlock_new();
    CHECK_FAILS(st_rwlock_unlock(lock), EPERM);
    OK(st_rwlock_wrlock(lock, ST_UTIME_NO_TIMEOUT));
    CHECK_FAILS(st_rwlock_wrlock(lock, ST_UTIME_NO_TIMEOUT), EDEADLK);
    CHECK_FAILS(st_rwlock_rdlock(lock, ST_UTIME_NO_TIMEOUT), EDEADLK);
    CHECK_FAILS(st_rwlock_destroy(lock), EBUSY);
    join_failed_group(start_group(unlock_rwlock, lock), EPERM);
    OK(st_rwlock_unlock(lock));
    OK(st_rwlock_destroy(lock));
}

/* Makes resources from the letters of a string, and fails at each '!'. */
static void *create_next_letter(void *cursor, st_utime_t timeout)
{
    const char letter = *(*(const char **)cursor)++;

    CHECK_EQ(timeout, TEST_TIMEOUT_US);
    OK(st_usleep(0));
    errno = ECONNREFUSED;
    return letter == '!' ? nullptr : AS_POINTER(letter);
}

static void trace_disposal(void *letter)
{
    append_trace('-');
    append_trace((intptr_t)letter);
}

static int take_and_give(void *pool)
{
    void *const resource = st_pool_take(pool, TEST_TIMEOUT_US);

    append_trace(resource ? (intptr_t)resource : '!');
    return resource ? st_pool_give(pool, resource) : 0;
}

TEST(a_pool_reuses_hands_over_and_replaces)
{
    st_pool_t pool = st_pool_new(2, create_next_letter, trace_disposal, &(const char *){"a!b!c"});
    void *const a = st_pool_take(pool, TEST_TIMEOUT_US);

    CHECK_NULL(st_pool_take(pool, TEST_TIMEOUT_US), ECONNREFUSED);

    void *const b = st_pool_take(pool, TEST_TIMEOUT_US);
    st_group_t group = start_group(take_and_give, pool);

    CHECK_NULL(st_pool_take(pool, 100), ETIME);
    CHECK_FAILS(st_pool_destroy(pool), EBUSY);
    OK(st_pool_give(pool, b));
    OK(st_group_wait(group, ST_UTIME_NO_TIMEOUT));
    CHECK(st_pool_take(pool, TEST_TIMEOUT_US) == b);
    CHECK_TRACE("b");

    /* The first waiter fails to make a replacement, and the second gets to try. */
    spawn_task(group, take_and_give, pool);
    spawn_task(group, take_and_give, pool);
    st_thread_yield();
    OK(st_pool_discard(pool, b));
    join_group(group);
    CHECK_TRACE("-b!c");

    OK(st_pool_give(pool, a));
    CHECK_FAILS(st_pool_give(pool, a), EINVAL);
    OK(st_pool_destroy(pool));
    CHECK_TRACE("-a-c");
}

static void *exit_the_first_time(void *calls, st_utime_t)
{
    if (++*(int *)calls == 1)
        st_thread_exit(nullptr);
    return calls;
}

static int take_and_discard(void *pool)
{
    return st_pool_discard(pool, st_pool_take(pool, ST_UTIME_NO_WAIT));
}

TEST(a_thread_that_exits_in_create_or_dispose_releases_its_slot)
{
    int calls = 0;
    st_pool_t pool = st_pool_new(1, exit_the_first_time, st_thread_exit, &calls);

    for (int i = 1; i <= 3; i++) {
        join_group(start_group(take_and_discard, pool));
        CHECK_EQ(calls, i);
    }
    OK(st_pool_destroy(pool));
}

static struct {
    st_group_t group;
    st_graph_t graph;
    st_chan_t chan;
    st_latch_t latch;
    st_future_t future;
    st_pool_t pool;
    st_gen_t gen;
} foreign;

static void *use_foreign_objects(void *with_vp)
{
    if (with_vp)
        OK(st_init());
    CHECK_FAILS(st_group_spawn(foreign.group, sleep_forever, nullptr, ST_UTIME_NO_TIMEOUT), EPERM);
    CHECK_FAILS(st_group_destroy(foreign.group), EPERM);
    CHECK_FAILS(st_graph_run(foreign.graph, ST_UTIME_NO_TIMEOUT), EPERM);
    CHECK_FAILS(st_chan_send(foreign.chan, nullptr, ST_UTIME_NO_TIMEOUT), EPERM);
    CHECK_FAILS(st_chan_close(foreign.chan), EPERM);
    CHECK_FAILS(st_select(&(struct st_case){.op = ST_RECV, .chan = foreign.chan}, 1, 0), EPERM);
    CHECK_FAILS(st_latch_arrive(foreign.latch), EPERM);
    CHECK_NULL(st_latch_find("mine"), with_vp ? ENOENT : EPERM);
    CHECK_FAILS(st_future_set(foreign.future, nullptr), EPERM);
    CHECK_FAILS(st_sem_post(sem), EPERM);
    CHECK_FAILS(st_rwlock_rdlock(lock, ST_UTIME_NO_TIMEOUT), EPERM);
    CHECK_NULL(st_pool_take(foreign.pool, ST_UTIME_NO_TIMEOUT), EPERM);
    CHECK_FAILS(st_gen_resume(foreign.gen, nullptr, nullptr), EPERM);
    return nullptr;
}

TEST(objects_refuse_other_os_threads_and_can_be_destroyed_after_their_vp)
{
    foreign.group = new_group();
    foreign.graph = st_graph_new(0, 0);
    foreign.chan = st_chan_new(0, 1, 0);
    foreign.latch = st_latch_new("mine", 1);
    foreign.future = st_future_new(nullptr);
    foreign.pool = st_pool_new(1, create_next_letter, trace_disposal, nullptr);
    foreign.gen = st_gen_new(return_argument, nullptr, 0);
    sem = st_sem_new(0);
    lock = st_rwlock_new();
    run_on_os_thread(use_foreign_objects, nullptr);
    run_on_os_thread(use_foreign_objects, &foreign);

    st_destroy();
    OK(st_group_destroy(foreign.group));
    OK(st_graph_destroy(foreign.graph));
    OK(st_chan_destroy(foreign.chan));
    OK(st_latch_destroy(foreign.latch));
    OK(st_future_destroy(foreign.future));
    OK(st_pool_destroy(foreign.pool));
    OK(st_gen_destroy(foreign.gen));
    OK(st_sem_destroy(sem));
    OK(st_rwlock_destroy(lock));
}

TEST(bad_arguments_are_refused)
{
    CHECK_NULL(st_latch_new(nullptr, -1), EINVAL);
    CHECK_NULL(st_future_find(nullptr), EINVAL);
    CHECK_FAILS(st_future_get(nullptr, nullptr, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_NULL(st_sem_new(-1), EINVAL);
    CHECK_FAILS(st_sem_wait(nullptr, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_FAILS(st_rwlock_destroy(nullptr), EINVAL);
    CHECK_NULL(st_pool_new(0, create_next_letter, trace_disposal, nullptr), EINVAL);
    CHECK_NULL(st_pool_new(1, nullptr, trace_disposal, nullptr), EINVAL);
}
