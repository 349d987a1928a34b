/* Sleeps and timeouts on the real clock. */
#include "../support.h"

static int64_t measure_sleep(st_utime_t duration)
{
    const int64_t start = get_monotonic_time();

    CHECK_EQ(st_usleep(duration), 0);
    return get_monotonic_time() - start;
}

BARE_TEST(utime_is_the_monotonic_clock_and_needs_no_vp)
{
    const int64_t before = get_monotonic_time();
    const st_utime_t now = st_utime();

    CHECK_OP(before, <=, now);
    CHECK_OP(now, <=, get_monotonic_time());
}

TEST(last_clock_moves_with_the_scheduler_only)
{
    const st_utime_t start = st_utime();

    CHECK_EQ(st_usleep(MILLISECOND), 0);
    const st_utime_t last = st_utime_last_clock();
    CHECK_OP(last, >=, start + MILLISECOND);
    CHECK_OP(last, <=, st_utime());
    busy_wait(MILLISECOND);
    CHECK_EQ(st_utime_last_clock(), last);
}

TEST(time_is_current_with_or_without_the_cache)
{
    for (int on = 1; on >= 0; on--) {
        CHECK_EQ(st_timecache_set(on * 5), !on);
        const time_t before = time(nullptr), now = st_time();
        CHECK(before <= now && now <= time(nullptr));
    }
}

TEST(sleep_counts_seconds)
{
    const int64_t start = get_monotonic_time();

    CHECK_EQ(st_sleep(1), 0);
    CHECK_OP(get_monotonic_time() - start, >=, SECOND);
    CHECK_OP(get_monotonic_time() - start, <, TEST_TIMEOUT_US);
}

TEST(a_sleep_of_zero_lets_every_runnable_thread_run)
{
    for (const char *letter = "abcdef"; *letter; letter++)
        spawn(trace_letter, AS_POINTER(*letter));
    CHECK_EQ(st_usleep(0), 0);
    CHECK_TRACE("abcdef");
    spawn(trace_letter, AS_POINTER('g'));
    CHECK_EQ(st_sleep(0), 0);
    CHECK_TRACE("g");
}

TEST(a_short_sleep_is_neither_rounded_to_a_millisecond_nor_spun)
{
    enum { SLEEP_COUNT = 200, DURATION_US = 100 };
    const int64_t start = get_monotonic_time(), cpu_before = get_cpu_time();
    int64_t shortest = INT64_MAX;

    for (int i = 0; i < SLEEP_COUNT; i++) {
        const int64_t elapsed = measure_sleep(DURATION_US);

        shortest = elapsed < shortest ? elapsed : shortest;
    }
    CHECK_OP(shortest, >=, DURATION_US);
    CHECK_OP(shortest, <=, is_instrumented() ? 900 : 400);
    if (!is_instrumented())
        CHECK_OP(get_cpu_time() - cpu_before, <, (get_monotonic_time() - start) * 3 / 4);
}

/* A busy machine makes some sleeps late, but not every one. */
TEST(a_long_sleep_does_not_end_late)
{
    for (int attempt_count = 1; measure_sleep(200 * MILLISECOND) > 240 * MILLISECOND;
         attempt_count++)
        CHECK_OP(attempt_count, <, 20);
}

TEST(an_idle_vp_uses_no_cpu)
{
    spawn_and_run(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    spawn_and_run(read_byte, open_pipe_pair().local);
    check_vp_is_idle();
}

TEST(a_sleep_after_a_long_computation_counts_from_the_call)
{
    busy_wait(30 * MILLISECOND);
    CHECK_OP(measure_sleep(20 * MILLISECOND), >=, 20 * MILLISECOND);
}

static void *time_out_after_computing(void *timeout)
{
    st_cond_t cond = st_cond_new();

    busy_wait(3 * MILLISECOND);
    const int64_t start = get_monotonic_time();
    CHECK_FAILS(st_cond_timedwait(cond, (st_utime_t)(intptr_t)timeout), ETIME);
    CHECK_OP(get_monotonic_time() - start, >=, timeout);
    CHECK_OP(get_monotonic_time() - start, <, TEST_TIMEOUT_US);
    return encode_result(st_cond_destroy(cond));
}

/* Long timeouts may be armed by a coarse clock, so these start at many points of its tick. */
TEST(timeouts_around_a_second_never_fire_early)
{
    st_thread_t threads[20];

    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = spawn(time_out_after_computing, AS_POINTER(SECOND - 2 + i));
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), 0);
}

TEST(a_short_timer_is_not_delayed_by_a_long_one_armed_earlier)
{
    spawn_and_run(sleep_for, AS_POINTER(10 * TEST_TIMEOUT_US));
    CHECK_OP(measure_sleep(MILLISECOND), <, TEST_TIMEOUT_US);
}

static void *sleep_then_trace(void *letter)
{
    CHECK_EQ(st_usleep(20 * MILLISECOND), 0);
    return trace_letter(letter);
}

TEST(a_deadline_is_not_extended_by_another_threads_computation)
{
    spawn_and_run(sleep_then_trace, AS_POINTER('a'));
    busy_wait(20 * MILLISECOND);
    CHECK_EQ(st_usleep(1), 0);
    CHECK_TRACE("a");
}

static void *wait_briefly_then_sleep(void *cond)
{
    /* On a stalled machine this may time out first; the sleep must be whole either way. */
    st_cond_timedwait(cond, 10 * MILLISECOND);
    return AS_POINTER(measure_sleep(30 * MILLISECOND));
}

TEST(a_cancelled_timeout_does_not_end_a_later_wait)
{
    st_cond_t cond = st_cond_new();
    st_thread_t thread = spawn_and_run(wait_briefly_then_sleep, cond);

    st_cond_signal(cond);
    CHECK_OP(join(thread), >=, 30 * MILLISECOND);
    CHECK_EQ(st_cond_destroy(cond), 0);
}

static st_cond_t unsignaled_cond;

static void *wait_with_timeout(void *timeout)
{
    return encode_result(st_cond_timedwait(unsignaled_cond, (st_utime_t)(intptr_t)timeout));
}

static void *sleep_for_seconds(void *seconds)
{
    return encode_result(st_sleep((int)(intptr_t)seconds));
}

static void check_still_waiting(st_thread_t thread)
{
    CHECK_EQ(st_usleep(2 * MILLISECOND), 0);
    st_thread_interrupt(thread);
    CHECK_EQ(join(thread), -EINTR);
}

TEST(huge_timeouts_saturate)
{
    const st_utime_t huge[] = {ST_UTIME_NO_TIMEOUT - 1,
                               ST_UTIME_NO_TIMEOUT - st_utime(),
                               ST_UTIME_NO_TIMEOUT - 20 * MILLISECOND,
                               INT64_MAX,
                               1ULL << 63,
                               ST_UTIME_NO_TIMEOUT / 1000 + 1,
                               1000ULL << 32,
                               1ULL << 32};

    unsignaled_cond = st_cond_new();
    for (int i = 0; i < COUNT(huge); i++) {
        check_still_waiting(spawn_and_run(sleep_for, AS_POINTER(huge[i])));
        check_still_waiting(spawn_and_run(wait_with_timeout, AS_POINTER(huge[i])));
    }
    check_still_waiting(spawn_and_run(sleep_for_seconds, AS_POINTER(INT32_MAX)));
    check_still_waiting(spawn_and_run(sleep_for_seconds, AS_POINTER(4295))); /* just past 2^32 us */
}
