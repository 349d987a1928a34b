/* Timer coalescing, on a simulated clock and on the real one. */
#include "../support.h"

#include "core/timer.h"

constexpr int SLEEPER_COUNT = 1000;
constexpr st_utime_t WARM_UP_US = 2 * SECOND;
constexpr st_utime_t MEASURED_US = 10 * SECOND;

struct sleeper {
    struct st__timer timer;
    st_utime_t length;
    st_utime_t max_lateness; /* after the warm-up */
};

static struct st__timers timers;
static struct sleeper sleepers[SLEEPER_COUNT];
static st_utime_t simulated_time;

static st_utime_t get_simulated_time(void)
{
    return simulated_time;
}

/*
 * Runs `count` periodic sleepers on a sleep queue that wakes exactly when it asks to. Their phases
 * are `phase_step` apart. Returns the wake-ups a second after the warm-up.
 */
static long simulate(int count, st_utime_t phase_step)
{
    long wakeup_count = 0;
    st_utime_t last_deadline = 0;

    CHECK_EQ(st_set_utime_function(get_simulated_time), 0);
    st__timers_init(&timers);
    for (int i = 0; i < count; i++)
        st__timer_arm(&timers, &sleepers[i].timer, 1 + (st_utime_t)i * phase_step, true);
    while (simulated_time < WARM_UP_US + MEASURED_US) {
        simulated_time += st__timers_get_next_timeout(&timers);
        st__timers_update_time(&timers, 0);
        wakeup_count += simulated_time >= WARM_UP_US;
        for (struct st__timer *timer; (timer = st__timers_pop_expired(&timers, nullptr));) {
            struct sleeper *const sleeper = (struct sleeper *)timer;
            const st_utime_t lateness = simulated_time - timer->deadline;

            CHECK(timer->deadline <= simulated_time && timer->deadline >= last_deadline);
            CHECK_OP(lateness, <=, sleeper->length < 250 * MILLISECOND ? 0 : sleeper->length / 16);
            CHECK_OP(lateness, <=, 25 * MILLISECOND);
            last_deadline = timer->deadline;
            if (simulated_time >= WARM_UP_US && lateness > sleeper->max_lateness)
                sleeper->max_lateness = lateness;
            st__timer_arm(&timers, timer, sleeper->length, true);
        }
    }
    return wakeup_count / (long)(MEASURED_US / SECOND);
}

static void set_lengths(st_utime_t length)
{
    for (int i = 0; i < SLEEPER_COUNT; i++)
        sleepers[i].length = length;
}

static void check_all_are_precise(void)
{
    for (int i = 0; i < SLEEPER_COUNT; i++)
        CHECK_EQ(sleepers[i].max_lateness, 0);
}

BARE_TEST(many_long_sleeps_on_their_own_phases_share_wakeups)
{
    set_lengths(350 * MILLISECOND);
    CHECK_OP(simulate(SLEEPER_COUNT, 240), <=, 60);
}

BARE_TEST(each_timer_of_a_random_mix_keeps_its_own_bound)
{
    uint64_t seed = 1;

    for (int i = 0; i < SLEEPER_COUNT; i++)
        sleepers[i].length = 250 * MILLISECOND + get_random_below(&seed, SECOND);
    sleepers[0].length = 249 * MILLISECOND;
    sleepers[1].length = 20 * MILLISECOND;
    CHECK_OP(simulate(SLEEPER_COUNT, 240), <=, 150);
}

BARE_TEST(a_few_sleepers_stay_precise)
{
    set_lengths(350 * MILLISECOND);
    simulate(20, 10 * MILLISECOND);
    check_all_are_precise();
}

BARE_TEST(sleepers_that_share_a_phase_stay_precise)
{
    set_lengths(350 * MILLISECOND);
    simulate(SLEEPER_COUNT, 1);
    check_all_are_precise();
}

BARE_TEST(coalescing_can_be_turned_off)
{
    CHECK_EQ(st_set_timer_coalescing(0), 1);
    set_lengths(350 * MILLISECOND);
    CHECK_OP(simulate(SLEEPER_COUNT, 240), >, 1000);
    check_all_are_precise();
    CHECK_EQ(st_set_timer_coalescing(1), 0);
}

static void *sleep_periodically(void *phase)
{
    for (st_utime_t length = (uintptr_t)phase;; length = 300 * MILLISECOND) {
        const int64_t start = get_monotonic_time();

        if (st_usleep(length) < 0)
            return nullptr;
        CHECK_OP(get_monotonic_time() - start, >=, length);
    }
}

TEST(a_vp_with_many_sleepers_polls_less_often_than_they_wake)
{
    st_stats_t before, after;

    for (int i = 0; i < 300; i++)
        spawn(sleep_periodically, AS_POINTER(i * MILLISECOND));
    st_usleep(900 * MILLISECOND);
    CHECK_EQ(st_get_stats(&before), 0);
    st_usleep(600 * MILLISECOND);
    CHECK_EQ(st_get_stats(&after), 0);
    CHECK_OP((after.polls - before.polls) * 4, <, after.timers_expired - before.timers_expired);
}
