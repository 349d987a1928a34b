/* Validating and converting the caller's struct timespec. */
#ifndef ST_HOOK_TIMESPEC_H
#define ST_HOOK_TIMESPEC_H

#include "hook.h"

#pragma GCC visibility push(hidden)

constexpr long ST__SECOND_NS = 1'000'000'000;

/* Returns false if `time` is nullptr, negative or not normalized. */
static inline bool st__is_valid_timespec(const struct timespec *time)
{
    return time && time->tv_sec >= 0 && time->tv_nsec >= 0 && time->tv_nsec < ST__SECOND_NS;
}

/* Converts `time` to microseconds. Rounds up, and saturates at ST_UTIME_NO_TIMEOUT. */
static inline st_utime_t st__timespec_to_us(struct timespec time)
{
    if ((st_utime_t)time.tv_sec >= ST_UTIME_NO_TIMEOUT / ST__SECOND_US)
        return ST_UTIME_NO_TIMEOUT;
    return (st_utime_t)time.tv_sec * ST__SECOND_US + ((st_utime_t)time.tv_nsec + 999) / 1000;
}

#pragma GCC visibility pop

#endif
