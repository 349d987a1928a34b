/* Child processes. A pidfd reports a child's exit, so no SIGCHLD handler is installed. */
#include "address.h"
#include "core/runtime.h"
#include "exec.h"
#include "stream.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>

/* Between calls of waitpid() where there is no pidfd to wait on. The interval doubles. */
constexpr st_utime_t MIN_POLL_INTERVAL_US = 500;
constexpr st_utime_t MAX_POLL_INTERVAL_US = 32000;

struct st_child {
    struct st__local local;
    pid_t pid;
    int pidfd; /* -1 until a thread has to wait */
    int waiter_count;
    bool has_exited; /* and was reaped, so `pid` may have been reused */
    int status;      /* -1 if it was reaped by other means */
};

/* ---- Starting ---- */

/* The pipe ends for the child's stdin, stdout and stderr; nullptr and -1 where there is no pipe. */
struct child_pipes {
    st_stream_t parent_streams[ST__STANDARD_STREAM_COUNT];
    int child_fds[ST__STANDARD_STREAM_COUNT];
};

static int add_pipe(struct child_pipes *pipes, int fd_number)
{
    const bool child_reads = fd_number == STDIN_FILENO;
    int pipe_fds[2];

    if (pipe2(pipe_fds, O_CLOEXEC) < 0)
        return -1;
    pipes->child_fds[fd_number] = pipe_fds[!child_reads];

    st_netfd_t fd = st_netfd_open(pipe_fds[child_reads]);

    if (!fd)
        return st__close_and_fail(pipe_fds[child_reads]);
    return (pipes->parent_streams[fd_number] = st__stream_adopt(fd)) ? 0 : -1;
}

st_child_t st_child_start(const char *const argv[], const char *const envp[], st_stream_t *input,
                          st_stream_t *output, st_stream_t *errors)
{
    const bool is_merged = output && output == errors;
    st_stream_t *const requested[] = {input, output, is_merged ? nullptr : errors};
    struct child_pipes pipes = {.child_fds = {-1, -1, -1}};
    int result = 0;

    if (!argv || !argv[0] || (input && (input == output || input == errors)))
        return st__fail_null(EINVAL);

    st_child_t child = st__local_new(sizeof *child, 0);

    if (!child)
        return nullptr;
    child->pidfd = -1;
    for (int i = 0; i < ST__STANDARD_STREAM_COUNT && result == 0; i++)
        result = requested[i] ? add_pipe(&pipes, i) : 0;
    if (is_merged)
        pipes.child_fds[STDERR_FILENO] = STDOUT_FILENO;
    if (result == 0 && (child->pid = st__spawn_process(argv, envp, pipes.child_fds)) < 0)
        result = -1;

    for (int i = 0; i < ST__STANDARD_STREAM_COUNT; i++) {
        if (requested[i] && pipes.child_fds[i] >= 0)
            st__close_and_fail(pipes.child_fds[i]);
        if (requested[i] && result == 0)
            *requested[i] = pipes.parent_streams[i];
        else if (pipes.parent_streams[i])
            st_stream_close(pipes.parent_streams[i], ST_UTIME_NO_WAIT);
    }
    if (result == 0)
        return child;
    st__local_free(&child->local);
    return nullptr;
}

/* ---- Waiting and killing ---- */

/* Returns whether `child` has exited, and reaps it if so. */
static bool try_reap(st_child_t child)
{
    if (!child->has_exited) {
        const pid_t reaped = waitpid(child->pid, &child->status, WNOHANG);

        child->has_exited = reaped != 0;
        if (reaped < 0)
            child->status = -1;
    }
    return child->has_exited;
}

/*
 * Waits until the child may have ended. pidfd_open fails before Linux 5.3, under some seccomp
 * filters and at the descriptor limit; then this sleeps for `poll_interval`.
 */
static int wait_for_exit(st_child_t child, st_utime_t deadline, st_utime_t poll_interval)
{
    static const struct st__wait_type wait_type = {.name = "child", .abort_mask = ST__ALL_ABORTS};
    const st_utime_t timeout = st__get_remaining_time(deadline);

    if (child->pidfd < 0)
        child->pidfd = (int)syscall(SYS_pidfd_open, child->pid, 0);
    if (child->pidfd >= 0)
        return st__wait_raw(&(struct pollfd){child->pidfd, POLLIN, 0}, 1, &wait_type, timeout);
    if (st__wait(nullptr, &wait_type, st__min(timeout, poll_interval)) == 0)
        return 0;
    return errno == ETIME && timeout > 0 ? 0 : -1;
}

int st_child_wait(st_child_t child, st_utime_t timeout)
{
    if (st__local_check(child) < 0)
        return -1;

    const st_utime_t deadline = st__get_deadline(timeout);

    for (st_utime_t interval = MIN_POLL_INTERVAL_US; !try_reap(child);
         interval = st__min(2 * interval, MAX_POLL_INTERVAL_US)) {
        child->waiter_count++;

        const int result = wait_for_exit(child, deadline, interval);

        child->waiter_count--;
        if (result < 0)
            return -1;
    }
    return child->status < 0 ? st__fail(ECHILD) : child->status;
}

int st_child_kill(st_child_t child, int signal_number)
{
    if (st__local_check(child) < 0)
        return -1;
    if (try_reap(child))
        return st__fail(ESRCH);
    return kill(child->pid, signal_number) < 0 ? st__fail(errno) : 0;
}

pid_t st_child_pid(st_child_t child)
{
    return st__local_check(child) < 0 ? -1 : child->pid;
}

/* Polls with waitpid(2), which needs no descriptor or memory and so cannot fail. */
int st_child_destroy(st_child_t child)
{
    static const struct st__wait_type wait_type = {.name = "child", .use_precise_clock = true};

    if (st__local_check_destroy(child) < 0)
        return -1;
    if (child->waiter_count > 0 && !st__is_orphaned(child))
        return st__fail(EBUSY);
    ST__PRESERVE_ERRNO {
        if (!try_reap(child))
            kill(child->pid, SIGKILL);
        child->waiter_count++;
        while (!try_reap(child)) {
            if (st__is_orphaned(child))
                st__sleep_os_thread(MIN_POLL_INTERVAL_US);
            else
                st__wait(nullptr, &wait_type, MIN_POLL_INTERVAL_US);
        }
        if (child->pidfd >= 0)
            close(child->pidfd);
        st__local_free(&child->local);
    }
    return 0;
}
