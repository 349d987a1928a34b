/* Deferred calls: functions that the idle thread runs once, just before the VP's next poll. */
#ifndef ST_DEFERRED_H
#define ST_DEFERRED_H

#include "vp.h"

/*
 * The caller embeds this record in its own object. `run` executes on the idle thread, so it must
 * not park, but it may wake or create threads. A VP polls before it sleeps, and about every
 * POLL_INTERVAL_US while it has runnable threads. A call that `run` defers waits one more poll.
 */
struct st__deferred {
    struct st__link link; /* link.next is nullptr unless the call is pending */
    void (*run)(struct st__deferred *deferred);
};

/* Schedules `run` on the calling VP, unless `deferred` is pending. A zeroed record is not. */
static inline void st__defer(struct st__deferred *deferred, void (*run)(struct st__deferred *))
{
    if (deferred->link.next)
        return;
    deferred->run = run;
    st__list_append(&st__vp->deferred_calls, &deferred->link);
}

/* Removes `deferred` from its VP's list if it is pending. Destroying a VP removes them all. */
static inline void st__cancel_deferred(struct st__deferred *deferred)
{
    if (!deferred->link.next)
        return;
    st__list_remove(&deferred->link);
    deferred->link.next = nullptr;
}

#endif
