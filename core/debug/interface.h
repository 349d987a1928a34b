/* The core's only calls into this directory. None is on the path of a context switch. */
#ifndef ST_DEBUG_INTERFACE_H
#define ST_DEBUG_INTERFACE_H

#include "st.h"

#include <signal.h>
#include <stdint.h>

struct st__vp;

/* The watchdog's state for one VP, protected by the registry lock. */
struct st__watchdog_state {
    bool is_initialized;
    uint64_t time_slice;
    st_utime_t duration;  /* for which `time_slice` has been seen unchanged */
    uint64_t reported_id; /* the id of the thread reported for this time slice, or 0 */
};

/* Starts or stops the monitor after a VP has been added to the registry or removed from it. */
void st__monitor_update(void);

/* In the child of a fork: restarts the monitor, and discards dumps in progress. */
void st__monitor_reset_after_fork(void);

/* Handles `debug_request_pending`, which another OS thread has set on the calling VP. */
void st__handle_debug_request(struct st__vp *vp);

/* Reports a stack overflow and returns true if `address` is in a guard. For a signal handler. */
bool st__report_overflow(const void *address, const ucontext_t *context);

#endif
