/*
 * The CPU gate: admission control for steps that cost much more than a read. The scheduler runs
 * every runnable thread before it polls again, so a yield does not bound the time between polls.
 * The gate admits a time budget of steps between two polls, and queues the other callers in FIFO
 * order. A caller holds nothing, so a step that ends by an exception needs no cleanup:
 *
 *     if (st__gate_wait(ST__WORK_NEW, timeout) < 0)
 *         return -1;
 *     const st_utime_t start_time = st__gate_begin_step();
 *     compute_without_switching();
 *     st__gate_end_step(ST__WORK_NEW, start_time);
 */
#ifndef ST_CPU_GATE_H
#define ST_CPU_GATE_H

#include "st.h"

/* The first two share a budget. The third has its own, so that neither kind starves the other. */
enum st__work_class : int {
    ST__WORK_STARTED, /* a later step of a finite job; admitted before ST__WORK_NEW */
    ST__WORK_NEW,     /* the first step of a finite job */
    ST__WORK_BULK,    /* a step of a job of unbounded length, such as a transfer */
};

/* Returns true if a step of `work_class` may run now: budget remains, and no thread precedes it. */
bool st__gate_is_open(enum st__work_class work_class);

/*
 * Returns 0 when the caller may run one step, without switching if the gate is open. Otherwise it
 * parks, and can fail as st__wait() does.
 */
int st__gate_wait(enum st__work_class work_class, st_utime_t timeout);

/* Returns the `start_time` for st__gate_end_step(). */
st_utime_t st__gate_begin_step(void);

/* Charges the time since `start_time` to the budget of `work_class`. Preserves errno. */
void st__gate_end_step(enum st__work_class work_class, st_utime_t start_time);

#endif
