/* Hooked calls in a signal handler never park, and the wrapper of handlers is transparent. */
#include "hooked.h"

#include <setjmp.h>
#include <signal.h>

static void sleep_in_handler(int)
{
    usleep(1); /* NOLINT(bugprone-signal-handler) */
}

static void sleep_in_siginfo_handler(int number, siginfo_t *info, void *context)
{
    CHECK(info->si_signo == number && context);
    raise(SIGUSR1);
    sleep_in_handler(number);
}

HOOKED_TEST(a_handler_never_switches)
{
    const struct sigaction action = {.sa_sigaction = sleep_in_siginfo_handler,
                                     .sa_flags = SA_SIGINFO};
    bool ran = false;
    st_thread_t other = spawn(set_flag, &ran);

    CHECK(signal(SIGUSR1, sleep_in_handler) == SIG_DFL &&
          sigaction(SIGUSR2, &action, nullptr) == 0);
    CHECK(raise(SIGUSR1) == 0 && raise(SIGUSR2) == 0 && !ran);
    CHECK(sysv_signal(SIGUSR1, sleep_in_handler) != SIG_ERR && raise(SIGUSR1) == 0 && !ran);
    join(other);
    CHECK(does_sleep_yield());
}

BARE_TEST(queries_return_the_installed_handler)
{
    struct sigaction action = {.sa_sigaction = sleep_in_siginfo_handler, .sa_flags = SA_SIGINFO};
    struct sigaction old;

    CHECK(signal(SIGUSR1, sleep_in_handler) == SIG_DFL);
    CHECK(sigaction(SIGUSR1, &action, &old) == 0 && old.sa_handler == sleep_in_handler);
    CHECK(sigaction(SIGUSR1, nullptr, &action) == 0 && (action.sa_flags & SA_SIGINFO));
    CHECK(action.sa_sigaction == sleep_in_siginfo_handler);
    CHECK(sigaction(SIGUSR1, &old, nullptr) == 0 && signal(SIGUSR1, SIG_IGN) == sleep_in_handler);
    CHECK(signal(SIGUSR1, SIG_DFL) == SIG_IGN);
    CHECK_FAILS(sigaction(SIGKILL, &action, nullptr), EINVAL);
    CHECK_ERROR(signal(NSIG, sleep_in_handler), SIG_ERR, EINVAL);
}

static sigjmp_buf jump_buffer;

static void jump_out(int number)
{
    siglongjmp(jump_buffer, number); /* NOLINT(bugprone-signal-handler) */
}

HOOKED_TEST(jumping_out_of_a_handler_restores_hooks)
{
    signal(SIGUSR1, jump_out);
    if (sigsetjmp(jump_buffer, 1) == 0)
        FAIL("raise() returned %d", raise(SIGUSR1));
    CHECK(does_sleep_yield());
}

static struct fd_pair self_pipe;

static void write_to_self_pipe(int number)
{
    const int error = errno;

    sleep_in_handler(number);
    if (write(self_pipe.peer, "x", 1) != 1)
        abort();
    errno = error;
}

static void *yield_until(void *done)
{
    while (!*(bool *)done)
        st_thread_yield();
    return nullptr;
}

/* The first 50 signals interrupt the idle thread, and the rest interrupt context switches. */
HOOKED_TEST(a_self_pipe_works_in_any_interrupted_context)
{
    const struct sigaction action = {.sa_handler = write_to_self_pipe};
    st_thread_t busy_threads[2];
    bool done = false;

    self_pipe = open_pipe_fds();
    CHECK_EQ(sigaction(SIGALRM, &action, nullptr), 0);
    for (int i = 0; i < 200; i++) {
        for (int j = 0; i == 50 && j < COUNT(busy_threads); j++)
            busy_threads[j] = spawn(yield_until, &done);
        CHECK_EQ(setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 50 + i}}, nullptr), 0);
        CHECK_EQ(read_one_byte(AS_POINTER(self_pipe.local)), 'x');
    }
    done = true;
    CHECK(join(busy_threads[0]) == 0 && join(busy_threads[1]) == 0);
}
