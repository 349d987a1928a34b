/* The monitor OS thread's interface to the watchdog and to dumps. */
#ifndef ST_DEBUG_MONITOR_H
#define ST_DEBUG_MONITOR_H

#include "st.h"

#include <stdatomic.h>

/* The descriptor given to st_dump_on_signal(), or -1. */
extern atomic_int st__signal_dump_fd;

/* Starts, wakes or stops the monitor as the settings require. Returns -1 if it cannot start. */
int st__monitor_apply_settings(void);

/* Makes the monitor write a dump to st__signal_dump_fd. Async-signal-safe. */
void st__monitor_request_dump(void);

/* watchdog.c: checks each VP, `elapsed` after the previous check, and reports stalls to `osfd`. */
void st__watchdog_check(int osfd, st_utime_t threshold, st_utime_t elapsed);

#endif
