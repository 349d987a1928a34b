/* The absolute deadlines of the timed pthread calls, and polling where no wake-up can be had. */
#ifndef ST_HOOK_DEADLINE_H
#define ST_HOOK_DEADLINE_H

#include "timespec.h"

#pragma GCC visibility push(hidden)

struct st__deadline {
    clockid_t clock;
    const struct timespec *time; /* nullptr for no deadline */
};

#define ST__NO_DEADLINE ((struct st__deadline){CLOCK_REALTIME, nullptr})

static inline bool st__is_futex_clock(clockid_t clock)
{
    return clock == CLOCK_REALTIME || clock == CLOCK_MONOTONIC;
}

/* Returns false if libc fails with EINVAL for `deadline`. A negative tv_sec is in the past. */
static inline bool st__is_valid_deadline(struct st__deadline deadline)
{
    return st__is_futex_clock(deadline.clock) &&
           (!deadline.time ||
            (deadline.time->tv_nsec >= 0 && deadline.time->tv_nsec < ST__SECOND_NS));
}

/*
 * Returns how many microseconds to wait before calling this again, or 0 if `deadline` has passed.
 * Timers use CLOCK_MONOTONIC. Any other clock can jump, so it is read again every second.
 */
static inline st_utime_t st__get_wait_timeout(struct st__deadline deadline)
{
    struct timespec now;

    if (!deadline.time)
        return ST_UTIME_NO_TIMEOUT;
    clock_gettime(deadline.clock, &now);

    const struct timespec end = *deadline.time;
    const bool borrow = end.tv_nsec < now.tv_nsec;

    if (end.tv_sec < now.tv_sec + borrow)
        return 0;

    const st_utime_t timeout = st__timespec_to_us(
        (struct timespec){end.tv_sec - now.tv_sec - borrow,
                          end.tv_nsec - now.tv_nsec + (borrow ? ST__SECOND_NS : 0)});

    return deadline.clock == CLOCK_MONOTONIC ? timeout : st__min(timeout, ST__SECOND_US);
}

/*
 * Returns the time until the next poll, and adds it to *elapsed, which starts at 0. Polling adds
 * at most an eighth to a wait, and a long wait costs 50 wake-ups a second.
 */
static inline st_utime_t st__get_next_poll_interval(st_utime_t *elapsed)
{
    constexpr st_utime_t MIN_INTERVAL_US = 50;
    constexpr st_utime_t MAX_INTERVAL_US = 20'000;
    const st_utime_t interval = st__min(MIN_INTERVAL_US + *elapsed / 8, MAX_INTERVAL_US);

    *elapsed += interval;
    return interval;
}

#pragma GCC visibility pop

#endif
