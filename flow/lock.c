/* The slow path of st__lock(): exponential backoff, and then a futex wait. */
#include "lock.h"

#include "spin.h"

/* The delays between tries add up to about the cost of a futex wait and wake. */
constexpr unsigned MIN_BACKOFF_CYCLES = 128;
constexpr unsigned MAX_BACKOFF_CYCLES = 8192;

void st__lock_contended(struct st__lock *lock)
{
    for (unsigned cycles = MIN_BACKOFF_CYCLES; cycles <= MAX_BACKOFF_CYCLES; cycles *= 2) {
        st__delay_cycles(cycles);
        if (lock->state == ST__UNLOCKED &&
            atomic_compare_exchange_strong(&lock->state, &(int){ST__UNLOCKED}, ST__LOCKED))
            return;
    }
    while (atomic_exchange(&lock->state, ST__CONTENDED) != ST__UNLOCKED)
        st__futex_wait(&lock->state, ST__CONTENDED, ST_UTIME_NO_TIMEOUT);
}
