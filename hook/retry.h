/* Delays between attempts: for a call that polls, and for a caller that ignores ECANCELED. */
#ifndef ST_HOOK_RETRY_H
#define ST_HOOK_RETRY_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/* The interval between attempts when no poll event signals progress. It bounds their CPU cost. */
constexpr st_utime_t ST__RETRY_INTERVAL_US = 2000;

/* Sleeps for ST__RETRY_INTERVAL_US, or `timeout` if that is shorter. Errors: ECANCELED. */
int st__wait_retry_interval(const struct st__wait_type *wait_type, st_utime_t timeout);

/*
 * Call after a failed wait. Returns -1 and preserves errno. A library may retry after ECANCELED in
 * a loop, so a thread's first such failures yield, and later ones sleep for up to `max_delay`.
 */
int st__fail_with_backoff(st_utime_t max_delay);

static inline int st__fail_after_wait(void)
{
    return st__fail_with_backoff(ST__RETRY_INTERVAL_US);
}

#pragma GCC visibility pop

#endif
