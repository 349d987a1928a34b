/* Hooks for the sleep calls. */
#include "retry.h"
#include "timespec.h"

ST__DEFINE_LINK_ANCHOR(sleep);

/* The longest that a sleep lasts in a cancelled thread that keeps retrying it. */
constexpr st_utime_t MAX_CANCELLED_SLEEP_US = 100'000;

/* Fails only with ECANCELED, and then stores the unslept time in *remaining if that is given. */
static int sleep_for(st_utime_t duration, struct timespec *remaining)
{
    static const struct st__wait_type sleep_wait = {
        .name = "sleep", .abort_mask = ST__CANCEL, .use_precise_clock = true};
    const st_utime_t deadline = remaining ? st__get_deadline(duration) : 0;
    const int saved_errno = errno;

    if (st__wait(nullptr, &sleep_wait, duration) == 0 || errno == ETIME)
        return (int)st__finish_call(0, saved_errno);
    st__fail_with_backoff(st__min(duration, MAX_CANCELLED_SLEEP_US));
    if (remaining)
        *remaining = st__to_timespec(st__min(st__get_remaining_time(deadline), duration));
    return -1;
}

/* Timers use CLOCK_MONOTONIC. Any other `clock` can jump, so it is read again every second. */
static int sleep_until(clockid_t clock, struct timespec end)
{
    for (bool is_first_iteration = true;; is_first_iteration = false) {
        struct timespec now;

        clock_gettime(clock, &now);

        const bool borrow = end.tv_nsec < now.tv_nsec;
        const struct timespec remaining = {end.tv_sec - now.tv_sec - borrow,
                                           end.tv_nsec - now.tv_nsec +
                                               (borrow ? ST__SECOND_NS : 0)};
        const st_utime_t duration = remaining.tv_sec < 0 ? 0 : st__timespec_to_us(remaining);

        /* Yield even if `end` has passed, so that a late periodic loop cannot starve others. */
        if (duration == 0)
            return is_first_iteration ? sleep_for(0, nullptr) : 0;
        if (sleep_for(clock == CLOCK_MONOTONIC ? duration : st__min(duration, ST__SECOND_US),
                      nullptr) < 0)
            return -1;
    }
}

unsigned sleep(unsigned seconds)
{
    struct timespec remaining;

    if (!st__is_hooked())
        return NEXT(sleep)(seconds);
    return sleep_for(seconds * ST__SECOND_US, &remaining) < 0 ? (unsigned)remaining.tv_sec : 0;
}

int usleep(useconds_t duration)
{
    return st__is_hooked() ? sleep_for(duration, nullptr) : NEXT(usleep)(duration);
}

int nanosleep(const struct timespec *duration, struct timespec *remaining)
{
    if (!st__is_hooked() || !st__is_valid_timespec(duration))
        return NEXT(nanosleep)(duration, remaining);
    return sleep_for(st__timespec_to_us(*duration), remaining);
}

/* Returns the error number, and leaves errno unchanged. */
int clock_nanosleep(clockid_t clock, int flags, const struct timespec *duration,
                    struct timespec *remaining)
{
    const bool is_supported_clock = clock == CLOCK_MONOTONIC || clock == CLOCK_REALTIME ||
                                    clock == CLOCK_BOOTTIME || clock == CLOCK_TAI;

    if (!st__is_hooked() || !is_supported_clock || !st__is_valid_timespec(duration))
        return NEXT(clock_nanosleep)(clock, flags, duration, remaining);

    int result = 0;

    ST__PRESERVE_ERRNO
        result = flags & TIMER_ABSTIME ? sleep_until(clock, *duration)
                                       : sleep_for(st__timespec_to_us(*duration), remaining);
    return result < 0 ? ECANCELED : 0;
}

/* C11 specifies -1 for an interruption by a signal, and another negative value for other errors. */
int thrd_sleep(const struct timespec *duration, struct timespec *remaining)
{
    const int error = clock_nanosleep(CLOCK_REALTIME, 0, duration, remaining);

    return error == 0 ? 0 : error == EINTR ? -1 : -2;
}
