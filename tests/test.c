/* The main function of every suite in C. */
#include "test.h"

#include <st.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TEST_COUNT = 256 };

static struct test {
    const char *name;
    void (*run)(void);
    int needs_vp;
} tests[MAX_TEST_COUNT];
static size_t test_count;

/* The process whose test has not yet returned, if any. */
static pid_t running_pid;

void test_add(const char *name, void (*run)(void), int needs_vp)
{
    CHECK(test_count < MAX_TEST_COUNT);
    tests[test_count++] = (struct test){name, run, needs_vp};
}

void test_fail(const char *file, int line, const char *format, ...)
{
    const int error = errno;
    va_list arguments;

    fflush(stdout);
    fprintf(stderr, "%s:%d: ", file, line);
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fprintf(stderr, " (errno: %s)\n", strerror(error));
    _exit(EXIT_FAILURE);
}

void test_skip(const char *reason)
{
    fprintf(stderr, "%s\n", reason);
    _exit(TEST_SKIPPED);
}

/* A VP exits with status 0 when its last thread ends, which must not count as a pass. */
static void check_test_returned(void)
{
    if (running_pid == getpid())
        FAIL("the process exited before the test returned");
}

static void run_test(const struct test *test)
{
    running_pid = getpid();
    CHECK_EQ(atexit(check_test_returned), 0);
    if (test->needs_vp)
        CHECK_EQ(st_init(), 0);
    test->run();
    running_pid = 0;
}

int main(int argc, char **argv)
{
    const char *const argument = argc == 2 ? argv[1] : "";

    if (strcmp(argument, "--list") == 0) {
        for (size_t i = 0; i < test_count; i++)
            puts(tests[i].name);
        return EXIT_SUCCESS;
    }
    for (size_t i = 0; i < test_count; i++) {
        if (strcmp(argument, tests[i].name) == 0) {
            run_test(&tests[i]);
            return EXIT_SUCCESS;
        }
    }
    fprintf(stderr, "usage: %s --list | TEST\n", argv[0]);
    return EXIT_FAILURE;
}
