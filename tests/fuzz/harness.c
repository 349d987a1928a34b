/* Replaces tests/test.c under libFuzzer, which provides main(). */
#include "fuzz.h"

#include <err.h>
#include <stdarg.h>

int LLVMFuzzerInitialize(int *, char ***);

int LLVMFuzzerInitialize(int *, char ***)
{
    CHECK_EQ(st_init(), 0);
    return 0;
}

/* Calls abort(), because libFuzzer saves the input on a fatal signal. */
void test_fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;

    warnx("failed at %s:%d", file, line);
    va_start(arguments, format);
    vwarn(format, arguments);
    va_end(arguments);
    abort();
}

void test_skip(const char *reason)
{
    FAIL("%s", reason);
}
