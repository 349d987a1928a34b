/* Condition variables and mutexes. */
#include "../support.h"

static st_cond_t cond;
static st_mutex_t mutex;

/* Every test thereby shows that both can be made before there is a VP, or even a main(). */
[[gnu::constructor]] static void make_cond_and_mutex(void)
{
    cond = st_cond_new();
    mutex = st_mutex_new();
    CHECK(cond && mutex);
}

static void *wait_then_trace(void *letter)
{
    CHECK_EQ(st_cond_wait(cond), 0);
    return trace_letter(letter);
}

static void *lock_then_trace(void *letter)
{
    CHECK_EQ(st_mutex_lock(mutex), 0);
    trace_letter(letter);
    CHECK_EQ(st_mutex_unlock(mutex), 0);
    return nullptr;
}

static void spawn_for_each_letter(void *(*start)(void *letter), const char *letters)
{
    while (*letters)
        spawn_and_run(start, AS_POINTER(*letters++));
}

static void *wait_with_timeout(void *timeout)
{
    return encode_result(st_cond_timedwait(cond, (st_utime_t)(intptr_t)timeout));
}

static void *lock_mutex(void *)
{
    return encode_result(st_mutex_lock(mutex));
}

static void *unlock_mutex(void *)
{
    return encode_result(st_mutex_unlock(mutex));
}

TEST(a_signal_wakes_the_first_waiter_without_switching)
{
    spawn_for_each_letter(wait_then_trace, "abc");
    CHECK_EQ(st_cond_signal(cond), 0);
    CHECK_TRACE("");
    st_thread_yield();
    CHECK_TRACE("a");
    CHECK_EQ(st_cond_signal(cond), 0);
    CHECK_EQ(st_cond_signal(cond), 0);
    st_thread_yield();
    CHECK_TRACE("bc");
}

TEST(a_broadcast_queues_all_waiters_in_order_without_switching)
{
    spawn_for_each_letter(wait_then_trace, "bcd");
    spawn(trace_letter, AS_POINTER('a'));
    CHECK_EQ(st_cond_broadcast(cond), 0);
    spawn(trace_letter, AS_POINTER('e'));
    CHECK_TRACE("");
    st_thread_yield();
    CHECK_TRACE("abcde");
}

TEST(a_signal_without_a_waiter_is_not_remembered)
{
    CHECK_EQ(st_cond_signal(cond), 0);
    CHECK_EQ(st_cond_broadcast(cond), 0);
    CHECK_FAILS(st_cond_timedwait(cond, ST_UTIME_NO_WAIT), ETIME);
    CHECK_FAILS(st_cond_timedwait(cond, MILLISECOND), ETIME);
}

TEST(a_waiter_that_timed_out_leaves_the_queue)
{
    spawn_for_each_letter(wait_then_trace, "a");
    st_thread_t timed_waiter = spawn_and_run(wait_with_timeout, AS_POINTER(MILLISECOND));
    spawn_for_each_letter(wait_then_trace, "b");

    CHECK_EQ(join(timed_waiter), -ETIME);
    st_cond_signal(cond);
    st_cond_signal(cond);
    st_thread_yield();
    CHECK_TRACE("ab");
}

TEST(a_signal_skips_an_interrupted_waiter)
{
    st_thread_t interrupted = spawn_and_run(wait_on_cond, cond);

    spawn_for_each_letter(wait_then_trace, "a");
    st_thread_interrupt(interrupted);
    st_cond_signal(cond);
    CHECK_EQ(join(interrupted), -EINTR);
    CHECK_TRACE("a");
}

TEST(a_signal_passes_on_from_each_waiter_that_is_interrupted_before_it_runs)
{
    st_thread_t waiters[4];

    for (int i = 0; i < COUNT(waiters); i++)
        waiters[i] = spawn_and_run(wait_with_timeout, AS_POINTER(TEST_TIMEOUT_US));
    st_cond_signal(cond);
    st_thread_interrupt(waiters[0]);
    st_thread_interrupt(waiters[0]);
    st_thread_interrupt(waiters[1]);
    CHECK_EQ(join(waiters[0]), -EINTR);
    CHECK_EQ(join(waiters[1]), -EINTR);
    CHECK_EQ(join(waiters[2]), 0);
    st_thread_interrupt(waiters[3]);
    CHECK_FAILS(st_cond_destroy(cond), EBUSY);
    CHECK_EQ(join(waiters[3]), -EINTR);
}

static void *interrupt_thread(void *thread)
{
    st_thread_interrupt(*(st_thread_t *)thread);
    return nullptr;
}

TEST(a_broadcast_does_not_pass_on_to_a_later_waiter)
{
    st_thread_t first = spawn_and_run(wait_with_timeout, AS_POINTER(TEST_TIMEOUT_US));
    st_thread_t later = spawn(wait_with_timeout, AS_POINTER(20 * MILLISECOND));

    spawn(interrupt_thread, &first);
    st_cond_broadcast(cond);
    CHECK_EQ(join(first), -EINTR);
    CHECK_EQ(join(later), -ETIME);
}

TEST(a_condition_is_busy_until_its_waiter_has_run)
{
    st_thread_t waiter = spawn_and_run(wait_with_timeout, AS_POINTER(TEST_TIMEOUT_US));

    CHECK_FAILS(st_cond_destroy(cond), EBUSY);
    st_cond_signal(cond);
    CHECK_FAILS(st_cond_destroy(cond), EBUSY);
    CHECK_EQ(join(waiter), 0);
    CHECK_EQ(st_cond_destroy(cond), 0);
}

static void *use_condition_on_new_vp(void *)
{
    CHECK_EQ(st_init(), 0);
    CHECK_FAILS(st_cond_wait(cond), EPERM);
    CHECK_FAILS(st_cond_timedwait(cond, MILLISECOND), EPERM);
    CHECK_FAILS(st_cond_broadcast(cond), EPERM);
    return nullptr;
}

TEST(a_condition_with_a_waiter_refuses_other_vps)
{
    st_thread_t waiter = spawn_and_run(wait_with_timeout, AS_POINTER(TEST_TIMEOUT_US));

    run_on_os_thread(use_condition_on_new_vp, nullptr);
    st_cond_signal(cond);
    CHECK_EQ(join(waiter), 0);
}

TEST(a_free_mutex_is_taken_without_switching)
{
    spawn(trace_letter, AS_POINTER('b'));
    lock_then_trace(AS_POINTER('a'));
    CHECK_EQ(st_mutex_trylock(mutex), 0);
    CHECK_TRACE("a");
}

TEST(unlock_hands_the_mutex_to_waiters_in_order_without_switching)
{
    CHECK_EQ(st_mutex_lock(mutex), 0);
    spawn_for_each_letter(lock_then_trace, "abc");
    CHECK_EQ(st_mutex_unlock(mutex), 0);
    CHECK_TRACE("");
    CHECK_FAILS(st_mutex_trylock(mutex), EBUSY);
    lock_then_trace(AS_POINTER('m'));
    CHECK_TRACE("abcm");
}

TEST(the_owner_cannot_lock_again)
{
    CHECK_EQ(st_mutex_lock(mutex), 0);
    CHECK_FAILS(st_mutex_lock(mutex), EDEADLK);
    CHECK_FAILS(st_mutex_trylock(mutex), EBUSY);
    CHECK_EQ(st_mutex_unlock(mutex), 0);
}

TEST(only_the_owner_can_unlock)
{
    CHECK_FAILS(st_mutex_unlock(mutex), EPERM);
    CHECK_EQ(st_mutex_trylock(mutex), 0);
    CHECK_EQ(join(spawn(unlock_mutex, nullptr)), -EPERM);
    CHECK_EQ(st_mutex_unlock(mutex), 0);
    CHECK_FAILS(st_mutex_unlock(mutex), EPERM);
}

TEST(a_mutex_is_busy_while_it_is_locked)
{
    CHECK_EQ(st_mutex_lock(mutex), 0);
    CHECK_FAILS(st_mutex_destroy(mutex), EBUSY);
    spawn_for_each_letter(lock_then_trace, "a");
    CHECK_EQ(st_mutex_unlock(mutex), 0);
    CHECK_FAILS(st_mutex_destroy(mutex), EBUSY);
    st_thread_yield();
    CHECK_EQ(st_mutex_destroy(mutex), 0);
}

TEST(a_pending_interrupt_fails_lock_on_a_free_mutex_but_not_trylock)
{
    st_thread_interrupt(st_thread_self());
    CHECK_EQ(st_mutex_trylock(mutex), 0);
    CHECK_EQ(st_mutex_unlock(mutex), 0);
    CHECK_FAILS(st_mutex_lock(mutex), EINTR);
    CHECK_EQ(st_mutex_lock(mutex), 0);
}

TEST(unlock_skips_an_interrupted_waiter)
{
    CHECK_EQ(st_mutex_lock(mutex), 0);
    st_thread_t interrupted = spawn_and_run(lock_mutex, nullptr);
    spawn_for_each_letter(lock_then_trace, "a");

    st_thread_interrupt(interrupted);
    CHECK_EQ(st_mutex_unlock(mutex), 0);
    CHECK_EQ(join(interrupted), -EINTR);
    CHECK_TRACE("a");
}

static void *lock_then_find_interrupt(void *letter)
{
    lock_then_trace(letter);
    return sleep_for(AS_POINTER(TEST_TIMEOUT_US));
}

TEST(a_waiter_handed_the_mutex_and_then_interrupted_gets_both_in_turn)
{
    CHECK_EQ(st_mutex_lock(mutex), 0);
    st_thread_t waiter = spawn_and_run(lock_then_find_interrupt, AS_POINTER('a'));

    CHECK_EQ(st_mutex_unlock(mutex), 0);
    st_thread_interrupt(waiter);
    CHECK_EQ(join(waiter), -EINTR);
    CHECK_TRACE("a");
}

TEST(no_new_thread_inherits_the_mutex_of_an_exited_thread)
{
    CHECK_EQ(join(spawn(lock_mutex, nullptr)), 0);
    for (int i = 0; i < 10; i++) {
        CHECK_EQ(join(spawn(unlock_mutex, nullptr)), -EPERM);
        st_thread_t next_thread = spawn_and_run(lock_mutex, nullptr);
        st_thread_interrupt(next_thread);
        CHECK_EQ(join(next_thread), -EINTR);
    }
    CHECK_FAILS(st_mutex_trylock(mutex), EBUSY);
}

TEST(no_thread_of_a_later_vp_inherits_a_mutex)
{
    CHECK_EQ(join(spawn(lock_mutex, nullptr)), 0);
    st_destroy();
    CHECK_EQ(st_init(), 0);
    CHECK_EQ(join(spawn(unlock_mutex, nullptr)), -EPERM);
}

TEST(destroying_the_vp_takes_its_waiters_off_a_condition)
{
    spawn_and_run(wait_on_cond, cond);
    spawn_and_run(wait_with_timeout, AS_POINTER(TEST_TIMEOUT_US));
    st_destroy();
    CHECK_EQ(st_cond_destroy(cond), 0);
}
