/*
 * Hooks for the wait() family and system(). A wait makes libc's call with WNOHANG, and between two
 * attempts parks until a child has a state change to report.
 */
#include "child.h"

#include "helper_thread.h"
#include "retry.h"

ST__DEFINE_LINK_ANCHOR(child);

static const struct st__wait_type child_wait = {.name = "waitpid", .abort_mask = ST__CANCEL};
static const struct st__wait_type uncancellable_child_wait = {.name = "waitpid"};

/* ---- Waiting for a state change ---- */

/* The arguments of waitid(). */
struct child_selector {
    idtype_t type;
    id_t id;
    int options;
};

static void wait_without_reaping(void *arg)
{
    const struct child_selector *const selector = arg;

    NEXT(waitid)(selector->type, selector->id, nullptr, selector->options | WNOWAIT);
}

/*
 * Returns 0 when the caller should retry. A pidfd would report neither a stop, which a tracer
 * receives even without WSTOPPED, nor any child of a group. Errors: ECANCELED.
 */
static int wait_for_state_change(struct child_selector selector,
                                 const struct st__wait_type *wait_type)
{
    /* With __WNOTHREAD, a helper thread would see none of the caller's children. */
    if (!(selector.options & __WNOTHREAD)) {
        if (st__run_on_helper_thread(wait_without_reaping, &selector, wait_type) == 0)
            return 0;
        if (errno == ECANCELED)
            return -1;
    }
    return st__wait_retry_interval(wait_type, ST_UTIME_NO_TIMEOUT);
}

static struct child_selector make_selector(pid_t pid, int options)
{
    if (pid > 0)
        return (struct child_selector){P_PID, (id_t)pid, options | WEXITED};
    if (pid == -1)
        return (struct child_selector){P_ALL, 0, options | WEXITED};
    return (struct child_selector){P_PGID, (id_t)(pid ? -pid : getpgrp()), options | WEXITED};
}

static pid_t wait4_parking(pid_t pid, int *status, int options, struct rusage *usage,
                           const struct st__wait_type *wait_type)
{
    const int saved_errno = errno;
    pid_t child;

    while ((child = NEXT(wait4)(pid, status, options | WNOHANG, usage)) == 0)
        if (wait_for_state_change(make_selector(pid, options), wait_type) < 0)
            return -1;
    return (pid_t)st__finish_call(child, saved_errno);
}

int st__reap_child(pid_t pid)
{
    int status;

    return wait4_parking(pid, &status, 0, nullptr, &uncancellable_child_wait) < 0 ? -1 : status;
}

/* ---- The wait() family ---- */

pid_t wait4(pid_t pid, int *status, int options, struct rusage *usage)
{
    if ((options & WNOHANG) || !st__is_hooked())
        return NEXT(wait4)(pid, status, options, usage);
    return wait4_parking(pid, status, options, usage, &child_wait);
}

pid_t wait3(int *status, int options, struct rusage *usage)
{
    return wait4(-1, status, options, usage);
}

pid_t waitpid(pid_t pid, int *status, int options)
{
    return wait4(pid, status, options, nullptr);
}

pid_t wait(int *status)
{
    return wait4(-1, status, 0, nullptr);
}

int waitid(idtype_t type, id_t id, siginfo_t *info, int options)
{
    if ((options & WNOHANG) || !st__is_hooked() ||
        (type == P_PIDFD && (fcntl((int)id, F_GETFL) & O_NONBLOCK)))
        return NEXT(waitid)(type, id, info, options);

    const int saved_errno = errno;
    siginfo_t local_info;
    siginfo_t *const result = info ? info : &local_info;

    while (NEXT(waitid)(type, id, result, options | WNOHANG) == 0) {
        if (result->si_pid != 0)
            return (int)st__finish_call(0, saved_errno);
        if (wait_for_state_change((struct child_selector){type, id, options}, &child_wait) < 0)
            break;
    }
    return -1;
}

/* ---- system() ---- */

struct system_job {
    const char *command;
    sigset_t mask; /* the caller's, for the shell to inherit */
    int status, error;
};

static void run_system(void *arg)
{
    struct system_job *const job = arg;

    pthread_sigmask(SIG_SETMASK, &job->mask, nullptr);
    errno = job->error;
    job->status = NEXT(system)(job->command);
    job->error = errno;
}

/* libc's call runs on a helper thread, so it still counts the callers that ignore SIGINT. */
int system(const char *command)
{
    if (!st__is_hooked())
        return NEXT(system)(command);

    struct system_job job = {.command = command, .error = errno};

    pthread_sigmask(SIG_BLOCK, nullptr, &job.mask);
    if (st__run_on_helper_thread(run_system, &job, &uncancellable_child_wait) < 0)
        return errno == EAGAIN ? NEXT(system)(command) : -1;
    errno = job.error;
    return job.status;
}
