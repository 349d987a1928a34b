/* stdio under hooks. */
#ifndef ST_HOOK_STREAM_H
#define ST_HOOK_STREAM_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/* Routes stdio's reads and writes through the hooks, in the whole process. It is idempotent. */
void st__install_stream_hooks(void);

/* Returns `close_stream(stream)`. For a stream of popen(), parks until the child has exited. */
int st__close_stream(int (*close_stream)(FILE *stream), FILE *stream);

#pragma GCC visibility pop

#endif
