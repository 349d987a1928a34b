/* Heap blocks and descriptors that are registered as cleanups of the calling thread. */
#include "scratch.h"

#include <stddef.h>
#include <stdlib.h>

struct scratch {
    struct st__cleanup cleanup;
    max_align_t block[];
};

static void free_scratch(struct st__cleanup *cleanup)
{
    free(ST__CONTAINER_OF(cleanup, struct scratch, cleanup));
}

void *st__scratch_alloc(size_t size)
{
    struct scratch *const scratch = malloc(sizeof *scratch + size);

    if (!scratch)
        return nullptr;
    st__push_thread_cleanup(&scratch->cleanup, free_scratch);
    return scratch->block;
}

void st__scratch_free(void *block)
{
    struct scratch *const scratch = ST__CONTAINER_OF(block, struct scratch, block);

    st__remove_thread_cleanup(&scratch->cleanup);
    free(scratch);
}

static void close_scratch_fd(struct st__cleanup *cleanup)
{
    ST__PRESERVE_ERRNO
        close(ST__CONTAINER_OF(cleanup, struct st__scratch_fd, cleanup)->fd);
}

int st__scratch_fd_open(struct st__scratch_fd *scratch, int fd)
{
    if (fd < 0)
        return -1;
    scratch->fd = fd;
    st__push_thread_cleanup(&scratch->cleanup, close_scratch_fd);
    return 0;
}

void st__scratch_fd_close(struct st__scratch_fd *scratch)
{
    st__remove_thread_cleanup(&scratch->cleanup);
    close_scratch_fd(&scratch->cleanup);
}
