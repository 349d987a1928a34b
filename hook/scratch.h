/* Memory and descriptors of one hooked call, released even if the VP is destroyed meanwhile. */
#ifndef ST_HOOK_SCRATCH_H
#define ST_HOOK_SCRATCH_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/* Returns `size` uninitialized bytes, or nullptr with ENOMEM. */
[[nodiscard]] void *st__scratch_alloc(size_t size);

/* Must be called by the thread that allocated `block`. */
void st__scratch_free(void *block);

struct st__scratch_fd {
    struct st__cleanup cleanup;
    int fd;
};

/* Takes ownership of `fd`. Returns -1 if `fd` is negative, and otherwise 0. */
[[nodiscard]] int st__scratch_fd_open(struct st__scratch_fd *scratch, int fd);

/* Must be called by the thread that opened `scratch`. Preserves errno. */
void st__scratch_fd_close(struct st__scratch_fd *scratch);

#pragma GCC visibility pop

#endif
