/* Spin-waiting that backs off exponentially on an OS thread whose spins fail. */
#include "spin.h"

/* The delay between polls, each of which takes a cache line from the awaited thread. */
constexpr unsigned POLL_INTERVAL_CYCLES = 1024;

/* The most spins that are skipped after one that fails. With one CPU, every spin fails. */
constexpr unsigned MAX_SKIP_COUNT = 255;

/* About the time that an idle CPU takes to run a woken thread, in a virtual machine. */
constexpr unsigned WAKE_LATENCY_US = 50;

static thread_local unsigned skip_count, remaining_skip_count, extra_timeout_us;

void st__extend_next_spin(void)
{
    extra_timeout_us = WAKE_LATENCY_US;
}

bool st__spin_until(bool (*is_done)(void *arg), void *arg, st_utime_t timeout)
{
    timeout += extra_timeout_us;
    extra_timeout_us = 0;
    if (st__vp && (st__get_runnable_count() > 0 || st__get_pending_aborts()))
        return false;
    if (remaining_skip_count > 0) {
        remaining_skip_count--;
        return false;
    }
    for (const st_utime_t deadline = st__get_monotonic_time() + timeout;
         st__get_monotonic_time() < deadline;) {
        st__delay_cycles(POLL_INTERVAL_CYCLES);
        if (is_done(arg)) {
            skip_count /= 2;
            return true;
        }
    }
    if (skip_count < MAX_SKIP_COUNT)
        skip_count = 2 * skip_count + 1;
    remaining_skip_count = skip_count;
    return false;
}
