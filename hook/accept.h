/* What the hooks that close a descriptor need from the accept hooks. */
#ifndef ST_HOOK_ACCEPT_H
#define ST_HOOK_ACCEPT_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/*
 * Call when `fd` is closed. An unhooked accept on it stays blocked on the old socket, and must not
 * exclude the acceptors of the next socket with that number. Async-signal-safe.
 */
void st__forget_unhooked_acceptors(int fd);

#pragma GCC visibility pop

#endif
