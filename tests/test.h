/*
 * The harness for suites in C. A suite is a program: `suite --list` names its tests, and
 * `suite NAME` runs one and exits with 0, with TEST_SKIPPED, or otherwise for a failure.
 */
#ifndef TEST_H
#define TEST_H

#include <errno.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { TEST_SKIPPED = 77 };

/* Defines a test that starts with no VP. */
#define BARE_TEST(name) DEFINE_TEST(name, 0)

/* Defines a test that starts as the primordial thread of a new VP. */
#define TEST(name) DEFINE_TEST(name, 1)

#define DEFINE_TEST(name, needs_vp)                                                                \
    static void test_##name(void);                                                                 \
    [[gnu::constructor]] static void add_##name(void)                                              \
    {                                                                                              \
        test_add(#name, test_##name, needs_vp);                                                    \
    }                                                                                              \
    static void test_##name(void)

#define FAIL(...) test_fail(__FILE__, __LINE__, __VA_ARGS__)

#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))

/* Compares two integers, and shows both if the comparison is false. */
#define CHECK_OP(left, op, right)                                                                  \
    do {                                                                                           \
        const intmax_t left_ = (intmax_t)(left), right_ = (intmax_t)(right);                       \
        if (!(left_ op right_))                                                                    \
            FAIL("%s %s %s, with %jd and %jd", #left, #op, #right, left_, right_);                 \
    } while (0)

#define CHECK_EQ(left, right) CHECK_OP(left, ==, right)

/* Checks that a call returns -1, or nullptr, and sets errno as given. */
#define CHECK_FAILS(call, error) CHECK_ERROR(call, -1, error)
#define CHECK_NULL(call, error) CHECK_ERROR(call, nullptr, error)

#define CHECK_ERROR(call, failure, error)                                                          \
    do {                                                                                           \
        errno = 0;                                                                                 \
        if ((call) != (failure) || errno != (error))                                               \
            FAIL("%s should fail with %s", #call, #error);                                         \
    } while (0)

void test_add(const char *name, void (*run)(void), int needs_vp);

/* These end the test as failed or skipped, from any thread or OS thread. */
[[noreturn, gnu::format(printf, 3, 4)]] void test_fail(const char *file, int line,
                                                       const char *format, ...);
[[noreturn]] void test_skip(const char *reason);

#ifdef __cplusplus
}
#endif

#endif
