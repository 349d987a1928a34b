/* Waiting for a child process, for the other hooks. */
#ifndef ST_HOOK_CHILD_H
#define ST_HOOK_CHILD_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/* Parks until `pid` exits, even if the caller is cancelled. Returns its wait status, or -1. */
int st__reap_child(pid_t pid);

#pragma GCC visibility pop

#endif
