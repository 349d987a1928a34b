/* The clock, and the sleep queue: timers that are armed and cancelled in O(1). */
#ifndef ST_TIMER_H
#define ST_TIMER_H

#include "timer_heap.h"

#include <stdckdint.h>
#include <stdint.h>

#define ST__SECOND_US ((st_utime_t)1000000)

/*
 * The state of timer coalescing. It is measured in windows as long as the shortest timer that has
 * the largest slack, so two windows cover every armed timer with less.
 */
struct st__coalescing {
    bool is_active;
    st_utime_t window_end;
    st_utime_t min_slack, previous_min_slack; /* of the long timers armed in each window */
    unsigned expired_count;                   /* long timers that expired in this window */
    unsigned wakeup_count;                    /* of those, the ones that would wake the VP */
    st_utime_t last_wakeup_deadline;          /* the deadline of the last such timer */
};

struct st__timers {
    st_utime_t now;  /* the last reading of the clock, plus `skew` */
    st_utime_t skew; /* how far a program's own clock has stepped back in total */

    /*
     * Long timeouts armed since the precise clock was last read. Their deadlines count from
     * `recent_start`, an upper bound from the coarse clock, until the next reading corrects them.
     */
    struct st__link recent;
    st_utime_t recent_start;

    struct st__coalescing coalescing;
    struct st__timer_heap short_timers; /* always precise */
    struct st__timer_heap long_timers;  /* may expire late while coalescing is active */
};

/* Returns CLOCK_MONOTONIC in microseconds, regardless of st_set_utime_function(). */
st_utime_t st__get_monotonic_time(void);

static inline struct timespec st__to_timespec(st_utime_t duration)
{
    return (struct timespec){(time_t)(duration / ST__SECOND_US),
                             (long)(duration % ST__SECOND_US * 1000)};
}

/* Returns the st_utime() at which `timeout` expires, rounded up, or ST_UTIME_NO_TIMEOUT. */
static inline st_utime_t st__get_deadline(st_utime_t timeout)
{
    st_utime_t deadline;

    if (timeout == ST_UTIME_NO_TIMEOUT || ckd_add(&deadline, st_utime() + 1, timeout))
        return ST_UTIME_NO_TIMEOUT;
    return deadline;
}

static inline st_utime_t st__get_remaining_time(st_utime_t deadline)
{
    if (deadline == ST_UTIME_NO_TIMEOUT)
        return ST_UTIME_NO_TIMEOUT;

    const st_utime_t now = st_utime();

    return deadline > now ? deadline - now : 0;
}

/* Replaces the clock. No VP may exist. */
void st__set_clock(st_utime_t (*clock)(void));

void st__timers_init(struct st__timers *timers);

/* Arms `timer`. Without `use_precise_clock`, a long `timeout` starts at the next clock reading. */
void st__timer_arm(struct st__timers *timers, struct st__timer *timer, st_utime_t timeout,
                   bool use_precise_clock);

/* Disarms a timer that was armed, whether or not it has expired since. */
static inline void st__timer_cancel(struct st__timer *timer)
{
    st__list_remove(&timer->link);
}

/* Updates timers->now. `monotonic` is a fresh st__get_monotonic_time(). */
void st__timers_update_time(struct st__timers *timers, st_utime_t monotonic);

/* Returns how long after timers->now the VP must be awake, or ST_UTIME_NO_TIMEOUT. */
st_utime_t st__timers_get_next_timeout(struct st__timers *timers);

static inline bool st__timers_may_be_armed(const struct st__timers *timers)
{
    return !st__list_is_empty(&timers->recent) ||
           (timers->short_timers.level_bitmap | timers->long_timers.level_bitmap);
}

/*
 * Removes and returns the first timer if it has expired by timers->now, and `filter` is nullptr or
 * accepts it. Otherwise returns nullptr.
 */
struct st__timer *st__timers_pop_expired(struct st__timers *timers,
                                         bool (*filter)(const struct st__timer *));

/* Calls visit(timer, context) for each armed timer. */
void st__timers_visit(const struct st__timers *timers,
                      void (*visit)(const struct st__timer *, void *), void *context);

#endif
