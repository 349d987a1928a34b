/* Hooked waits for children and for signals return the same results and errno as libc's. */
#include "parity.h"

#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/wait.h>

/* ---- Children ---- */

constexpr int CHILD_EXIT_STATUS = 7;

/* Starts a child in its own process group. The helper thread makes it exit. */
static pid_t start_child(void)
{
    const struct fd_pair fds = open_pipe_fds();

    join_helper();

    const pid_t child = fork();

    if (child == 0) {
        st_hook_bypass(1);
        close(fds.peer);
        read_one_byte(AS_POINTER(fds.local));
        _exit(CHILD_EXIT_STATUS);
    }
    CHECK_EQ(setpgid(child, child), 0);
    close_fd(fds.local);
    run_after_delay(close_fd, fds.peer);
    return child;
}

PARITY_TEST(waiting_for_a_child)
{
    struct rusage usage;
    siginfo_t info;
    int status = 0;
    pid_t child;

    for (int variant = 0; variant < 5; variant++) {
        child = start_child();
        RECORD((variant == 0   ? wait(&status)
                : variant == 1 ? waitpid(child, &status, 0)
                : variant == 2 ? waitpid(-child, &status, 0)
                : variant == 3 ? wait3(&status, 0, &usage)
                               : wait4(child, &status, __WNOTHREAD, &usage)) == child);
        RECORD(status);
    }
    child = start_child();
    RECORD(waitid(P_PID, (id_t)child, &info, WEXITED | WNOWAIT));
    RECORD(waitid(P_ALL, 0, &info, WEXITED));
    RECORD(info.si_pid == child ? info.si_status : -1);
    RECORD(wait(nullptr));
    RECORD(waitpid(0, nullptr, 0));
    RECORD(waitid(P_ALL, 0, &info, 0));
}

static void stop_process(int pid)
{
    CHECK_EQ(kill(pid, SIGSTOP), 0);
}

PARITY_TEST(waiting_for_a_stop)
{
    const pid_t child = fork();
    int status;

    if (child == 0) {
        st_hook_bypass(1);
        _exit((int)sleep(TEST_TIMEOUT_US / SECOND));
    }
    RECORD(waitpid(child, &status, WNOHANG));
    run_after_delay(stop_process, child);
    RECORD(waitpid(child, &status, WUNTRACED) == child);
    RECORD(status);
    CHECK_EQ(kill(child, SIGKILL), 0);
    RECORD(waitpid(child, &status, 0) == child);
    RECORD(status);
}

/* Returns a command that exits with 3 once the helper thread has run. */
static const char *prepare_command(const char *prefix)
{
    static char command[128];
    const struct fd_pair fds = open_pipe_fds();

    CHECK_EQ(fcntl(fds.peer, F_SETFD, FD_CLOEXEC), 0);
    snprintf(command, sizeof command, "%s read line </dev/fd/%d; exit 3", prefix, fds.local);
    run_after_delay(close_fd, fds.peer);
    return command;
}

/* NOLINTBEGIN(bugprone-command-processor,cert-env33-c): these are the calls under test */

PARITY_TEST(running_a_command)
{
    RECORD(system(prepare_command("")));
    RECORD(system("kill -TERM $$"));
    RECORD(system(nullptr));
}

PARITY_TEST(piping_a_command)
{
    char line[16];
    FILE *stream;

    CHECK(stream = popen(prepare_command("echo first;"), "r"));
    RECORD(fgets(line, sizeof line, stream) && strcmp(line, "first\n") == 0);
    RECORD(fgetc(stream));
    RECORD(pclose(stream));

    CHECK(stream = popen(prepare_command(""), "r"));
    RECORD(pclose(stream));

    CHECK(stream = popen("exit $(cat)", "w"));
    RECORD(fputs("5", stream));
    RECORD(pclose(stream));
    RECORD(wait(nullptr));
}

static int wait_after_cancellation(void *)
{
    CHECK_FAILS(wait(nullptr), ECANCELED);
    CHECK_EQ(system("exit 3"), W_EXITCODE(3, 0));
    CHECK_EQ(pclose(popen("exit 4", "r")), W_EXITCODE(4, 0));
    return 0;
}

/* NOLINTEND(bugprone-command-processor,cert-env33-c) */

HOOKED_TEST(a_cancelled_wait_leaves_the_child_to_be_reaped)
{
    const struct fd_pair fds = open_pipe_fds();
    const pid_t child = fork();

    if (child == 0)
        _exit((int)(intptr_t)read_one_byte(AS_POINTER(fds.local)));
    cancel_when_parked(wait_after_cancellation, nullptr);
    write_hello(fds.peer);
    CHECK_EQ(wait_for_child(child), 'h');
}

/* ---- Signals ---- */

static sigset_t block_signal(int number)
{
    sigset_t signals;

    sigemptyset(&signals);
    sigaddset(&signals, number);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, &signals, nullptr), 0);
    return signals;
}

PARITY_TEST(waiting_for_a_signal)
{
    const sigset_t signals = block_signal(SIGUSR1);
    siginfo_t info;
    int number;

    run_after_delay(signal_process, SIGUSR1);
    RECORD(sigwait(&signals, &number));
    RECORD(number);
    run_after_delay(signal_process, SIGUSR1);
    RECORD(sigwaitinfo(&signals, &info));
    RECORD(info.si_pid == getpid() ? info.si_code : -1);
    run_after_delay(signal_process, SIGUSR1);
    RECORD(sigtimedwait(&signals, nullptr, &(struct timespec){100, 0}));
    RECORD(sigtimedwait(&signals, &info, &(struct timespec){0, SHORT_DELAY_US * 1000}));
    RECORD(sigtimedwait(&signals, &info, &(struct timespec){}));
    RECORD(sigtimedwait(&signals, &info, &(struct timespec){0, -1}));
}

static pthread_t main_thread;
static atomic_bool has_resumed;

static void ignore_signal(int)
{
}

/* pause() misses a signal that precedes it, so this repeats. */
static void signal_main_thread(int number)
{
    for (; !has_resumed; usleep(SHORT_DELAY_US))
        CHECK_EQ(pthread_kill(main_thread, number), 0);
}

PARITY_TEST(waiting_for_a_handler)
{
    sigset_t empty_mask;

    sigemptyset(&empty_mask);
    main_thread = pthread_self();
    CHECK(signal(SIGUSR1, ignore_signal) != SIG_ERR && signal(SIGUSR2, ignore_signal) != SIG_ERR);
    block_signal(SIGUSR1);
    run_after_delay(signal_process, SIGUSR1);
    RECORD(sigsuspend(&empty_mask));
    for (int variant = 0; variant < 2; variant++) {
        join_helper();
        has_resumed = false;
        run_after_delay(signal_main_thread, SIGUSR2);
        RECORD(variant ? sigsuspend(&empty_mask) : pause());
        has_resumed = true;
    }
}
