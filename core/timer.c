/* The clocks, and the sleep queue with its timer coalescing. */
#include "timer.h"

#include "vp.h"

#include <stdatomic.h>
#include <stdckdint.h>

/*
 * The coarse clock costs a fifth of the precise one but lags behind it, at times by more than its
 * stated resolution. The margin covers the lag, and is at most 2% of the timeouts that use it.
 */
constexpr st_utime_t COARSE_MARGIN_US = 20000;
constexpr st_utime_t COARSE_MIN_TIMEOUT_US = ST__SECOND_US;

/* While coalescing is active, a timer this long may be late by a fraction of its length. */
constexpr st_utime_t MIN_LONG_TIMEOUT_US = 250000;
constexpr st_utime_t SLACK_DIVISOR = 16;
constexpr st_utime_t MAX_SLACK_US = 25000;

/* This much of the slack is left for the kernel's own, and for waking the VP. */
constexpr st_utime_t SLACK_MARGIN_US = 1000;

constexpr st_utime_t COALESCING_WINDOW_US = MAX_SLACK_US * SLACK_DIVISOR;

/* Coalescing starts at 200 wake-ups a second, and lasts while as many long timers expire. */
constexpr unsigned MIN_WINDOW_COUNT = 200 * COALESCING_WINDOW_US / ST__SECOND_US;

/* Deadlines closer than this to the last one are not counted as a wake-up of their own. */
constexpr st_utime_t MIN_WAKEUP_DISTANCE_US = 500;

static atomic_bool is_coalescing_enabled = true;
static st_utime_t (*program_clock)(void);

static st_utime_t read_clock(clockid_t clock)
{
    struct timespec time;

    clock_gettime(clock, &time);
    return (st_utime_t)time.tv_sec * ST__SECOND_US + (uint32_t)time.tv_nsec / 1000;
}

st_utime_t st__get_monotonic_time(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

void st__set_clock(st_utime_t (*clock)(void))
{
    program_clock = clock;
}

/* The program's clock may step back. timers->skew then keeps the result monotonic. */
static st_utime_t read_program_clock(struct st__timers *timers)
{
    const st_utime_t time = program_clock();

    if (time + timers->skew < timers->now)
        timers->skew = timers->now - time;
    return time + timers->skew;
}

/* ---- Coalescing ---- */

static void advance_window(struct st__coalescing *coalescing, st_utime_t now)
{
    const bool is_adjacent = now - coalescing->window_end < COALESCING_WINDOW_US;

    *coalescing = (struct st__coalescing){
        .is_active =
            coalescing->is_active && is_adjacent && coalescing->expired_count >= MIN_WINDOW_COUNT,
        .window_end = now + COALESCING_WINDOW_US,
        .min_slack = MAX_SLACK_US,
        .previous_min_slack = coalescing->min_slack,
    };
}

static void count_long_timer(struct st__coalescing *coalescing, st_utime_t deadline)
{
    coalescing->expired_count++;
    if (deadline - coalescing->last_wakeup_deadline < MIN_WAKEUP_DISTANCE_US)
        return;
    coalescing->last_wakeup_deadline = deadline;
    if (++coalescing->wakeup_count >= MIN_WINDOW_COUNT)
        coalescing->is_active = true;
}

/* Returns how late the first long timer may expire. */
static st_utime_t get_slack(const struct st__coalescing *coalescing)
{
    if (!coalescing->is_active ||
        !atomic_load_explicit(&is_coalescing_enabled, memory_order_relaxed))
        return 0;
    return st__min(coalescing->min_slack, coalescing->previous_min_slack) - SLACK_MARGIN_US;
}

int st_set_timer_coalescing(int on)
{
    return atomic_exchange(&is_coalescing_enabled, on != 0);
}

/* ---- The sleep queue ---- */

void st__timers_init(struct st__timers *timers)
{
    st__list_init(&timers->recent);
    timers->coalescing.min_slack = MAX_SLACK_US;
    st__timers_update_time(timers, st__get_monotonic_time());
    st__timer_heap_init(&timers->short_timers, timers->now);
    st__timer_heap_init(&timers->long_timers, timers->now);
}

/* Moves the recent timers into the heap. `monotonic` is a reading taken after they were armed. */
static void insert_recent_timers(struct st__timers *timers, st_utime_t monotonic)
{
    const st_utime_t excess = timers->recent_start - st__min(timers->recent_start, monotonic + 1);

    ST__FOR_EACH (link, &timers->recent) {
        struct st__timer *const timer = ST__CONTAINER_OF(link, struct st__timer, link);

        timer->deadline -= excess;
        st__timer_heap_insert(&timers->long_timers, timer);
    }
    st__list_init(&timers->recent);
}

/* Returns the time on the timers' clock, given a fresh st__get_monotonic_time(). */
static inline st_utime_t synchronize_clock(struct st__timers *timers, st_utime_t monotonic)
{
    if (!st__list_is_empty(&timers->recent))
        insert_recent_timers(timers, monotonic);
    return program_clock ? read_program_clock(timers) : monotonic;
}

static inline void set_deadline(struct st__timer *timer, st_utime_t start, st_utime_t timeout)
{
    if (ckd_add(&timer->deadline, start, timeout))
        timer->deadline = ST_UTIME_NO_TIMEOUT;
}

static void arm_precisely(struct st__timers *timers, struct st__timer *timer, st_utime_t timeout)
{
    const bool rounds_up = timeout > 0 && !program_clock; /* to a whole microsecond */

    set_deadline(timer, synchronize_clock(timers, st__get_monotonic_time()) + rounds_up, timeout);
    if (timeout < MIN_LONG_TIMEOUT_US) {
        st__timer_heap_insert(&timers->short_timers, timer);
        return;
    }
    timers->coalescing.min_slack = st__min(timers->coalescing.min_slack, timeout / SLACK_DIVISOR);
    st__timer_heap_insert(&timers->long_timers, timer);
}

void st__timer_arm(struct st__timers *timers, struct st__timer *timer, st_utime_t timeout,
                   bool use_precise_clock)
{
    if (timeout >= COARSE_MIN_TIMEOUT_US && !use_precise_clock && !program_clock) {
        const st_utime_t start = read_clock(CLOCK_MONOTONIC_COARSE) + COARSE_MARGIN_US;

        if (start > timers->now &&
            (start == timers->recent_start || st__list_is_empty(&timers->recent))) {
            timers->recent_start = start;
            set_deadline(timer, start, timeout);
            st__list_append(&timers->recent, &timer->link);
            return;
        }
    }
    arm_precisely(timers, timer, timeout);
}

void st__timers_update_time(struct st__timers *timers, st_utime_t monotonic)
{
    timers->now = synchronize_clock(timers, monotonic);
    if (timers->now >= timers->coalescing.window_end)
        advance_window(&timers->coalescing, timers->now);
}

st_utime_t st__timers_get_next_timeout(struct st__timers *timers)
{
    st_utime_t time = st__timer_heap_get_earliest(&timers->long_timers);

    if (ckd_add(&time, time, get_slack(&timers->coalescing)))
        time = ST_UTIME_NO_TIMEOUT;
    time = st__min(time, st__timer_heap_get_earliest(&timers->short_timers));
    if (time == ST_UTIME_NO_TIMEOUT)
        return ST_UTIME_NO_TIMEOUT;
    return time > timers->now ? time - timers->now : 0;
}

struct st__timer *st__timers_pop_expired(struct st__timers *timers,
                                         bool (*filter)(const struct st__timer *))
{
    struct st__timer *const long_timer =
        st__timer_heap_get_expired(&timers->long_timers, timers->now);
    struct st__timer *timer = st__timer_heap_get_expired(&timers->short_timers, timers->now);

    /* Of two equal deadlines, the long timer's was set first. */
    if (long_timer && (!timer || long_timer->deadline <= timer->deadline))
        timer = long_timer;
    if (!timer || (filter && !filter(timer)))
        return nullptr;
    if (timer == long_timer)
        count_long_timer(&timers->coalescing, timer->deadline);
    st__list_detach(&timer->link);
    return timer;
}

void st__timers_visit(const struct st__timers *timers,
                      void (*visit)(const struct st__timer *, void *), void *context)
{
    ST__FOR_EACH (link, &timers->recent)
        visit(ST__CONTAINER_OF(link, struct st__timer, link), context);
    st__timer_heap_visit(&timers->short_timers, visit, context);
    st__timer_heap_visit(&timers->long_timers, visit, context);
}

/* ---- The public clocks ---- */

st_utime_t st_utime(void)
{
    return program_clock ? program_clock() : st__get_monotonic_time();
}

st_utime_t st_utime_last_clock(void)
{
    const struct st__vp *const vp = st__vp;

    return vp ? vp->timers.now - vp->timers.skew : st_utime();
}

time_t st_time(void)
{
    return time(nullptr);
}

int st_timecache_set(int on)
{
    static atomic_int setting;

    return atomic_exchange(&setting, on != 0);
}
