/* Latches: countdowns that have no value. */
#include "countdown.h"
#include "st_flow.h"

st_latch_t st_latch_new(const char *name, int count)
{
    return count < 0 ? st__fail_null(EINVAL) : st__countdown_new(ST__LATCH, name, count);
}

st_latch_t st_latch_find(const char *name)
{
    return st__countdown_find(ST__LATCH, name);
}

int st_latch_destroy(st_latch_t latch)
{
    return st__countdown_destroy(latch);
}

int st_latch_arrive(st_latch_t latch)
{
    return st__countdown_decrement(latch, nullptr);
}

int st_latch_wait(st_latch_t latch, st_utime_t timeout)
{
    static const struct st__wait_type waiting = {.name = "latch",
                                                 .abort_mask = ST__INTERRUPT | ST__CANCEL};

    return st__countdown_wait(latch, nullptr, &waiting, timeout);
}
