/*
 * std::call_once() passes its callable to the routine of pthread_once() in two thread-local
 * variables of libstdc++. Other green threads overwrite them while the caller is parked, and the
 * caller still needs them if it has to run the routine after another's attempt has thrown.
 */
#ifndef ST_HOOK_CXX_ONCE_H
#define ST_HOOK_CXX_ONCE_H

#include "hook.h"

#pragma GCC visibility push(hidden)

struct st__once_arguments {
    void **variables[2]; /* nullptr if the routine is not std::call_once()'s */
    void *values[2];
};

/* Call before parking in pthread_once(). Preserves errno. */
struct st__once_arguments st__save_once_arguments(void (*routine)(void));

/* Call after the last park, before running the routine. */
void st__restore_once_arguments(const struct st__once_arguments *arguments);

#pragma GCC visibility pop

#endif
