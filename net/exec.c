/*
 * Starts a program by vfork and execve. posix_spawn(3) cannot set a resource limit in the child.
 *
 * The child shares the parent's memory until execve. It makes raw system calls wherever libst-hook
 * or a sanitizer would intercept the libc function and change the parent's state.
 */
#include "exec.h"

#include "core/runtime.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

constexpr int EXEC_FAILURE_STATUS = 127;
constexpr int KERNEL_SIGNAL_COUNT = 64;

struct exec_request {
    char *const *argv, *const *envp;
    const int *standard_fds;
    const char *search_path; /* nullptr if argv[0] is not looked up */
    char *path_buffer;       /* large enough for any directory of `search_path` and argv[0] */

    /* The child writes these. */
    volatile bool is_frozen;
    volatile int error;
};

/* Includes the signals that libc reserves, and returns the previous mask. */
static uint64_t set_signal_mask(uint64_t mask)
{
    uint64_t previous_mask = 0;

    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, &previous_mask, sizeof mask);
    return previous_mask;
}

static void reset_signals(void)
{
    /* The kernel's struct sigaction for SIG_DFL is all zero on every architecture. */
    static const uint64_t default_action[4];

    for (int number = 1; number <= KERNEL_SIGNAL_COUNT; number++)
        syscall(SYS_rt_sigaction, number, default_action, nullptr, sizeof(uint64_t));
    set_signal_mask(0);
}

/*
 * If the process has closed its own standard streams, the pipes have their numbers, but in rising
 * order, so no dup3 overwrites a descriptor that a later one needs.
 */
static int redirect_standard_streams(const int standard_fds[ST__STANDARD_STREAM_COUNT])
{
    for (int target = 0; target < ST__STANDARD_STREAM_COUNT; target++) {
        const int source = standard_fds[target];

        if (source >= 0 && (source == target ? syscall(SYS_fcntl, target, F_SETFD, 0)
                                             : syscall(SYS_dup3, source, target, 0)) < 0)
            return -1;
    }
    return 0;
}

/* Returns the error. Unlike execvp(3), it does not pass a file of unknown format to a shell. */
static int execute_program(const struct exec_request *request)
{
    int error = ENOENT;

    if (!request->search_path) {
        execve(request->argv[0], request->argv, request->envp);
        return errno;
    }
    for (const char *directory = request->search_path;; directory++) {
        const size_t length = strcspn(directory, ":");
        char *name = mempcpy(request->path_buffer, directory, length);

        if (length > 0) /* an empty entry is the working directory */
            *name++ = '/';
        memcpy(name, request->argv[0], strlen(request->argv[0]) + 1);
        execve(request->path_buffer, request->argv, request->envp);
        if (errno == EACCES || (errno == ENAMETOOLONG && error == ENOENT))
            error = errno;
        else if (errno != ENOENT && errno != ENOTDIR && errno != ENAMETOOLONG && errno != ESTALE &&
                 errno != ENODEV && errno != ETIMEDOUT)
            return errno;
        directory += length;
        if (*directory == '\0')
            return error;
    }
}

/* Its frames are never popped, so AddressSanitizer must not poison them. */
[[noreturn, gnu::noinline, gnu::no_sanitize_address]] static void
run_child(struct exec_request *request)
{
    st__close_private_fds_in_child();
    st__unfreeze_private_fds(); /* other VPs need not wait for the program to load */
    request->is_frozen = false;
    if (redirect_standard_streams(request->standard_fds) < 0) {
        request->error = errno;
    } else {
        st__restore_descriptor_limit();
        reset_signals();
        request->error = execute_program(request);
    }
    for (;;)
        syscall(SYS_exit_group, EXEC_FAILURE_STATUS);
}

/* Signals are blocked so that no handler runs in the child, on the parent's memory. */
[[gnu::noinline]] static pid_t start_child(struct exec_request *request)
{
    const uint64_t previous_mask = set_signal_mask(UINT64_MAX);

    st__freeze_private_fds();
    request->is_frozen = true;

    const pid_t pid = vfork(); /* NOLINT(*vfork, *Vfork, cert-pos33-c, *unsafe-functions) */

    if (pid == 0)
        run_child(request); /* NOLINT(*Vfork) */
    if (pid < 0)
        request->error = errno;
    if (request->is_frozen)
        st__unfreeze_private_fds();
    if (pid > 0 && request->error)
        syscall(SYS_wait4, pid, nullptr, 0, nullptr);
    set_signal_mask(previous_mask);
    return pid;
}

/*
 * This runs on the VP and not on the offload pool, whose threads end when idle: PR_SET_PDEATHSIG
 * fires when the OS thread that started the child ends.
 */
pid_t st__spawn_process(const char *const argv[], const char *const envp[],
                        const int standard_fds[ST__STANDARD_STREAM_COUNT])
{
    struct exec_request request = {
        .argv = (char *const *)argv,
        .envp = envp ? (char *const *)envp : environ,
        .standard_fds = standard_fds,
    };

    if (*argv[0] && !strchr(argv[0], '/')) {
        const char *const search_path = getenv("PATH");

        request.search_path = search_path ? search_path : "/bin:/usr/bin";
        request.path_buffer = malloc(strlen(request.search_path) + sizeof "/" + strlen(argv[0]));
        if (!request.path_buffer)
            return -1;
    }

    const pid_t pid = start_child(&request);

    free(request.path_buffer);
    return request.error ? st__fail(request.error) : pid;
}
