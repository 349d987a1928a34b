/* Futures: countdowns from 1 that carry a value. */
#include "countdown.h"
#include "st_flow.h"

st_future_t st_future_new(const char *name)
{
    return st__countdown_new(ST__FUTURE, name, 1);
}

st_future_t st_future_find(const char *name)
{
    return st__countdown_find(ST__FUTURE, name);
}

int st_future_destroy(st_future_t future)
{
    return st__countdown_destroy(future);
}

int st_future_set(st_future_t future, void *value)
{
    return st__countdown_decrement(future, value);
}

int st_future_get(st_future_t future, void **valuep, st_utime_t timeout)
{
    static const struct st__wait_type waiting = {.name = "future",
                                                 .abort_mask = ST__INTERRUPT | ST__CANCEL};

    return st__countdown_wait(future, valuep, &waiting, timeout);
}
