/*
 * Differential tests. A PARITY_TEST runs twice, on pthreads with libc's calls and on green threads
 * with hooks, and both runs must RECORD the same results. A helper thread of the same kind ends
 * each wait, so a hook that blocked the VP would hang.
 */
#ifndef PARITY_H
#define PARITY_H

#include "hooked.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>

/* Long enough for the main thread to block first, as a rule. */
constexpr long SHORT_DELAY_US = 10000;

/* ---- The harness ---- */

static FILE *result_log;
static bool is_green_run;

/* Logs the result of `call` and errno, which starts as EDOM to detect a success that changes it. */
#define RECORD(call) (errno = EDOM, log_result(#call, (long)(call)))

static void log_result(const char *call, long result)
{
    fprintf(result_log, "%s = %ld, %s\n", call, result, strerror(errno));
}

static struct {
    void (*action)(int fd);
    int fd;
    pthread_t os_thread;
    st_thread_t thread;
} helper;

static void *run_helper(void *unused)
{
    usleep(SHORT_DELAY_US);
    helper.action(helper.fd);
    return unused;
}

static void join_helper(void)
{
    if (helper.action && is_green_run)
        join(helper.thread);
    else if (helper.action)
        CHECK_EQ(pthread_join(helper.os_thread, nullptr), 0);
    helper.action = nullptr;
}

/* Joins the previous helper thread, and starts one that calls `action(fd)` after SHORT_DELAY_US. */
static inline void run_after_delay(void (*action)(int fd), int fd)
{
    join_helper();
    helper.action = action;
    helper.fd = fd;
    if (is_green_run)
        helper.thread = spawn(run_helper, nullptr);
    else
        CHECK_EQ(pthread_create(&helper.os_thread, nullptr, run_helper, nullptr), 0);
}

static char *run_scenario(void (*scenario)(void))
{
    char *text;
    size_t size;

    CHECK(result_log = open_memstream(&text, &size));
    scenario();
    join_helper();
    fclose(result_log);
    return text;
}

static void compare_with_libc(void (*scenario)(void))
{
    signal(SIGPIPE, SIG_IGN);

    char *const expected = run_scenario(scenario);

    CHECK(st_init() == 0 && st_hook_enable(1) == 0);
    is_green_run = true;

    char *const actual = run_scenario(scenario);

    CHECK(*expected);
    if (strcmp(actual, expected) != 0)
        FAIL("expected (libc):\n%sactual (hooks):\n%s", expected, actual);
    free(expected);
    free(actual);
}

#define PARITY_TEST(name)                                                                          \
    static void scenario_##name(void);                                                             \
    BARE_TEST(name)                                                                                \
    {                                                                                              \
        compare_with_libc(scenario_##name);                                                        \
    }                                                                                              \
    static void scenario_##name(void)

/* ---- Actions for the helper thread ---- */

static inline void write_hello(int fd)
{
    CHECK_EQ(write(fd, "hello", 5), 5);
}

static inline void close_fd(int fd)
{
    CHECK_EQ(close(fd), 0);
}

static inline void shut_down_socket(int fd)
{
    shutdown(fd, SHUT_RDWR);
}

static inline void signal_process(int number)
{
    CHECK_EQ(kill(getpid(), number), 0);
}

#endif
