/* What latches and futures share: a counter that wakes all waiters at 0, a value and a name. */
#ifndef ST_COUNTDOWN_H
#define ST_COUNTDOWN_H

#include "vp_local.h"

/* Each kind has its own namespace. */
enum st__countdown_kind { ST__LATCH, ST__FUTURE };

/* An st_latch_t or st_future_t, the `handle` below, points to one of these. */
struct st__countdown {
    struct st__local local;
    enum st__countdown_kind kind;
    const char *name; /* nullptr, or stored after the struct */
    int remaining_count;
    void *value;
    struct st__queue waiters; /* each has a result pointer, which may be nullptr */
};

/* These implement the public calls, and have the errors that st_flow.h lists. */
void *st__countdown_new(enum st__countdown_kind kind, const char *name, int count);
void *st__countdown_find(enum st__countdown_kind kind, const char *name);
int st__countdown_destroy(void *handle);

/* Waiters get `value` now, so the countdown may be destroyed before they run. */
static inline int st__countdown_decrement(void *handle, void *value)
{
    struct st__countdown *const countdown = handle;

    if (st__local_check(countdown) < 0)
        return -1;
    if (countdown->remaining_count == 0)
        return st__fail(EALREADY);
    countdown->value = value;
    if (--countdown->remaining_count == 0)
        for (st_thread_t waiter; (waiter = st__queue_wake(&countdown->waiters));)
            if (st__get_result_pointer(waiter))
                *st__get_result_pointer(waiter) = value;
    return 0;
}

static inline int st__countdown_wait(void *handle, void **value,
                                     const struct st__wait_type *wait_type, st_utime_t timeout)
{
    struct st__countdown *const countdown = handle;

    if (st__local_check(countdown) < 0)
        return -1;
    if (countdown->remaining_count > 0)
        return st__wait_with_data(value, &countdown->waiters, wait_type, timeout);
    if (value)
        *value = countdown->value;
    return 0;
}

#endif
