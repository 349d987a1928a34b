/* Hooks for fsync() and fdatasync(), which run on the offload thread pool. */
#include "hook.h"

#include "flow/flow_internal.h"

ST__DEFINE_LINK_ANCHOR(file_sync);

struct sync_job {
    int (*call)(int fd);
    int fd, result;
};

static void run_sync_job(void *arg)
{
    struct sync_job *const job = arg;

    job->result = job->call(job->fd);
}

/* Cancellation does not end the wait, because callers treat a failed sync as lost data. */
static int sync_file(int (*call)(int fd), int fd)
{
    static const struct st__wait_type sync_wait = {.name = "fsync"};
    struct sync_job job = {.call = call, .fd = fd};
    bool has_run = false;

    ST__PRESERVE_ERRNO {
        has_run = st__is_hooked() && st__offload("fsync", run_sync_job, &job, nullptr, &sync_wait,
                                                 ST_UTIME_NO_TIMEOUT) >= 0;
        if (has_run && job.result < 0)
            return -1;
    }
    return has_run ? 0 : call(fd);
}

int fsync(int fd)
{
    return sync_file(NEXT(fsync), fd);
}

int fdatasync(int fd)
{
    return sync_file(NEXT(fdatasync), fd);
}
