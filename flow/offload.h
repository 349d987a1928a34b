/* The internal entry point to the thread pool. */
#ifndef ST_OFFLOAD_H
#define ST_OFFLOAD_H

#include "core/runtime.h"

/* st_offload() that only the aborts in `wait_type->abort_mask` end early. Others stay pending. */
int st__offload(const char *queue, void (*job)(void *arg), void *arg, void (*release)(void *arg),
                const struct st__wait_type *wait_type, st_utime_t timeout);

#endif
