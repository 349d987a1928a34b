/* The thread lifecycle: creation, scheduling order, joins, and per-thread state. */
#include "../support.h"

#include <fenv.h>

TEST(create_does_not_switch_and_threads_start_in_order)
{
    spawn(trace_letter, AS_POINTER('a'));
    spawn(trace_letter, AS_POINTER('b'));
    st_thread_t last = spawn(trace_letter, AS_POINTER('c'));
    CHECK_TRACE("");
    join(last);
    CHECK_TRACE("abc");
}

static void *trace_three_times(void *letter)
{
    for (int i = 0; i < 3; i++) {
        trace_letter(letter);
        st_thread_yield();
    }
    return nullptr;
}

TEST(yield_schedules_in_round_robin_order)
{
    spawn(trace_three_times, AS_POINTER('a'));
    spawn(trace_three_times, AS_POINTER('b'));
    trace_three_times(AS_POINTER('m'));
    CHECK_TRACE("mabmabmab");
}

static int wakeup_count;

static void *count_wakeups(void *cond)
{
    for (;; wakeup_count++)
        CHECK_EQ(st_cond_wait(cond), 0);
}

static void check_all_waiters_run(st_cond_t cond, int waiter_count)
{
    wakeup_count = 0;
    st_cond_broadcast(cond);
    st_thread_yield();
    CHECK_EQ(wakeup_count, waiter_count);
}

TEST(the_run_queue_holds_every_thread_as_it_grows_and_shrinks)
{
    enum { WAITER_COUNT = 600, SHORT_LIVED_COUNT = 8000 };
    static st_cond_t cond;

    cond = st_cond_new();
    for (int waiter_count = 1; waiter_count <= WAITER_COUNT; waiter_count++) {
        spawn(count_wakeups, cond);
        st_thread_yield();
        check_all_waiters_run(cond, waiter_count);
    }
    for (int i = 0; i < SHORT_LIVED_COUNT; i++)
        CHECK(st_thread_create(return_argument, nullptr, 0, 0));
    CHECK_EQ(st_usleep(1), 0);
    CHECK_EQ(st_usleep(1), 0);
    check_all_waiters_run(cond, WAITER_COUNT);
}

TEST(yield_returns_when_nothing_else_can_run)
{
    spawn_and_run(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    trace_three_times(AS_POINTER('m'));
    CHECK_TRACE("mmm");
    join(spawn(trace_three_times, AS_POINTER('a')));
    CHECK_TRACE("aaa");
}

static void *return_self(void *)
{
    return st_thread_self();
}

TEST(self_is_the_handle_that_create_returned)
{
    st_thread_t primordial = st_thread_self(), thread = spawn(return_self, nullptr);

    CHECK(primordial && primordial != thread);
    CHECK_EQ(join(thread), thread);
    CHECK(st_thread_self() == primordial);
}

static void *exit_with(void *result)
{
    st_thread_exit(result);
    FAIL("st_thread_exit returned");
}

TEST(join_gives_what_was_returned_or_passed_to_exit)
{
    CHECK_EQ(join(spawn(return_argument, AS_POINTER(7))), 7);
    CHECK_EQ(join(spawn(exit_with, AS_POINTER(8))), 8);
    CHECK_EQ(st_thread_join(spawn(return_argument, AS_POINTER(9)), nullptr), 0);
}

TEST(a_zombie_keeps_its_result_while_other_threads_start_and_exit)
{
    st_thread_t zombie = spawn_and_run(return_argument, AS_POINTER(-5));

    for (int i = 0; i < 100; i++)
        CHECK_EQ(join(spawn(return_argument, AS_POINTER(i))), i);
    CHECK_EQ(join(zombie), -5);
}

TEST(joining_a_zombie_does_not_switch)
{
    st_thread_t zombie = spawn_and_run(return_argument, nullptr);

    spawn(trace_letter, AS_POINTER('a'));
    join(zombie);
    CHECK_TRACE("");
}

TEST(an_unjoinable_thread_runs_but_cannot_be_joined)
{
    st_thread_t thread = st_thread_create(trace_letter, AS_POINTER('a'), 0, 0);

    CHECK_FAILS(st_thread_join(thread, nullptr), EINVAL);
    st_thread_yield();
    CHECK_TRACE("a");
}

static void *join_self(void *)
{
    return encode_result(st_thread_join(st_thread_self(), nullptr));
}

TEST(joining_oneself_is_a_deadlock)
{
    CHECK_EQ(join(spawn_and_run(join_self, nullptr)), -EDEADLK);
}

static void *join_other(void *thread)
{
    return AS_POINTER(join(thread));
}

TEST(a_thread_has_one_joiner_even_after_it_exits)
{
    st_thread_t target = spawn_and_run(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    st_thread_t joiner = spawn_and_run(join_other, target);

    CHECK_FAILS(st_thread_join(target, nullptr), EINVAL);
    st_thread_interrupt(target);
    st_thread_yield(); /* The target exits; its joiner is runnable, behind this thread. */
    CHECK_FAILS(st_thread_join(target, nullptr), EINVAL);
    CHECK_EQ(join(joiner), -EINTR);
}

static void *build_chain(void *length)
{
    const intptr_t remaining_length = (intptr_t)length - 1;

    return AS_POINTER(
        remaining_length < 0 ? 0 : 1 + join(spawn(build_chain, AS_POINTER(remaining_length))));
}

TEST(threads_create_and_join_threads)
{
    CHECK_EQ(build_chain(AS_POINTER(500)), 500);
}

static void *keep_errno(void *value)
{
    errno = (int)(intptr_t)value;
    st_thread_yield();
    CHECK_EQ(errno, value);
    CHECK_EQ(st_usleep(MILLISECOND), 0);
    CHECK_EQ(errno, value);
    return nullptr;
}

TEST(errno_survives_a_switch)
{
    st_thread_t first = spawn(keep_errno, AS_POINTER(EDOM));
    st_thread_t second = spawn(keep_errno, AS_POINTER(ERANGE));

    keep_errno(AS_POINTER(ENOTTY));
    join(first);
    join(second);
}

static void *swap_errno(void *error)
{
    const int found = errno;

    errno = (int)(intptr_t)error;
    st_thread_yield();
    return AS_POINTER(found);
}

TEST(a_new_thread_starts_with_no_errno)
{
    for (int i = 0; i < 2; i++) {
        errno = EDOM;
        CHECK_EQ(join(spawn(swap_errno, AS_POINTER(ERANGE))), 0);
    }
}

/* On x86 these two are rounded by different units, each with a control word of its own. */
static volatile double one = 1;
static volatile long double long_one = 1;

static void *check_rounding(void *mode)
{
    CHECK_EQ(fegetround(), mode);
    CHECK_EQ(fesetround(FE_TOWARDZERO), 0); /* which must end with this thread */
    return nullptr;
}

static void *keep_rounding(void *mode)
{
    CHECK_EQ(fesetround((int)(intptr_t)mode), 0);
    const volatile double tenth = one / 10;
    const volatile long double long_tenth = long_one / 10;

    for (int i = 0; i < 9; i++) {
        if (i % 3 == 0)
            CHECK_EQ(st_usleep(100), 0);
        else if (i % 3 == 1)
            st_thread_yield();
        else
            join(spawn(check_rounding, mode));
        CHECK_EQ(fegetround(), mode);
        CHECK(one / 10 == tenth && long_one / 10 == long_tenth);
    }
    return nullptr;
}

TEST(the_rounding_mode_is_inherited_and_survives_a_switch)
{
    st_thread_t up = spawn(keep_rounding, AS_POINTER(FE_UPWARD));
    st_thread_t down = spawn(keep_rounding, AS_POINTER(FE_DOWNWARD));

    keep_rounding(AS_POINTER(FE_TONEAREST));
    join(up);
    join(down);
    CHECK_EQ(fegetround(), FE_TONEAREST);
}

static void round_upward(void)
{
    CHECK_EQ(fesetround(FE_UPWARD), 0);
}

TEST(a_rounding_mode_set_just_before_a_switch_stays_with_its_thread)
{
    spawn(check_rounding, AS_POINTER(FE_TONEAREST));
    round_upward();
    st_thread_yield();
    CHECK_EQ(fegetround(), FE_UPWARD);

    CHECK_EQ(fesetround(FE_TONEAREST), 0);
    spawn(check_rounding, AS_POINTER(FE_TONEAREST));
    st_set_switch_out_cb(round_upward);
    st_thread_yield();
    CHECK_EQ(fegetround(), FE_UPWARD);
}

/* Keeps more values alive across `pause` than any architecture has callee-saved registers. */
[[gnu::noinline]] static uint64_t compute_checksum(uint64_t seed, void (*switch_function)(void))
{
#define EACH(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12) X(13)
#define DECLARE(n)                                                                                 \
    uint64_t whole##n = seed * (n);                                                                \
    double real##n = (double)seed / (n);
#define MIX(n) seed = seed * 31 + (whole##n ^= seed) + (uint64_t)(real##n += (double)(seed & 7));
    EACH(DECLARE)
    for (int i = 0; i < 20; i++) {
        switch_function();
        EACH(MIX)
    }
    return seed;
}

static void do_nothing(void)
{
}

static void *compare_checksums(void *seed)
{
    CHECK_EQ(compute_checksum((uintptr_t)seed, st_thread_yield),
             compute_checksum((uintptr_t)seed, do_nothing));
    return nullptr;
}

TEST(registers_survive_a_switch)
{
    st_thread_t other = spawn(compare_checksums, AS_POINTER(12345));

    compare_checksums(AS_POINTER(777));
    join(other);
}

static st_thread_t primordial;

static void trace_switch_in(void)
{
    append_trace(st_thread_self() == primordial ? 'M' : 'T');
}

static void trace_switch_out(void)
{
    append_trace(st_thread_self() == primordial ? 'm' : 't');
}

TEST(switch_callbacks_run_in_the_thread_that_stops_or_resumes)
{
    primordial = st_thread_self();
    st_thread_t other = spawn_and_run(trace_three_times, AS_POINTER('.'));
    CHECK_TRACE(".");

    CHECK(st_set_switch_in_cb(trace_switch_in) == nullptr);
    CHECK(st_set_switch_out_cb(trace_switch_out) == nullptr);
    st_thread_yield();
    CHECK_TRACE("mT.tM");

    CHECK(st_set_switch_in_cb(nullptr) == trace_switch_in);
    CHECK(st_set_switch_out_cb(nullptr) == trace_switch_out);
    join(other);
    CHECK_TRACE(".");
}

TEST(switch_callbacks_see_a_thread_end_but_not_start)
{
    primordial = st_thread_self();
    st_set_switch_in_cb(trace_switch_in);
    st_set_switch_out_cb(trace_switch_out);
    CHECK(st_thread_create(trace_letter, AS_POINTER('.'), 0, 0));
    st_thread_yield();
    CHECK_TRACE("m.tM");
}

TEST(switch_callbacks_see_a_sleep_but_not_the_idle_thread)
{
    primordial = st_thread_self();
    st_set_switch_in_cb(trace_switch_in);
    st_set_switch_out_cb(trace_switch_out);
    CHECK_EQ(st_usleep(MILLISECOND), 0);
    CHECK_TRACE("mM");
}
