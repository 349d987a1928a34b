/* Adaptive spin-waiting for another OS thread. */
#ifndef ST_SPIN_H
#define ST_SPIN_H

#include "core/runtime.h"

/* Busy-waits for about `cycle_count` CPU cycles without accessing shared memory. */
static inline void st__delay_cycles(unsigned cycle_count)
{
    while (cycle_count-- > 0)
        __asm__ volatile("");
}

/*
 * Spins until is_done(arg), for up to `timeout` microseconds, and returns whether it became true.
 * Returns false at once if the VP has runnable threads, an abort is pending, or recent spins
 * failed.
 */
bool st__spin_until(bool (*is_done)(void *arg), void *arg, st_utime_t timeout);

/* Call on waking an OS thread: extends the caller's next spin by that thread's wake-up latency. */
void st__extend_next_spin(void);

#endif
