/* Captures the library's reports in a file, and matches patterns against them. */
#include "report.h"

#include <fcntl.h>
#include <regex.h>
#include <stdarg.h>
#include <stdio.h>

int get_report_fd(void)
{
    static FILE *file;

    if (!file) {
        CHECK(file = tmpfile());
        CHECK_EQ(fcntl(fileno(file), F_SETFL, O_APPEND), 0);
    }
    return fileno(file);
}

const char *read_report(void)
{
    static char text[256 * KIB];
    const ssize_t size = pread(get_report_fd(), text, sizeof text, 0);

    CHECK(size >= 0 && size < (ssize_t)sizeof text);
    text[size] = '\0';
    return text;
}

void clear_report(void)
{
    CHECK_EQ(ftruncate(get_report_fd(), 0), 0);
}

const char *take_dump(void)
{
    clear_report();
    CHECK_EQ(st_dump(get_report_fd()), 0);
    return read_report();
}

int count_in_report(const char *format, ...)
{
    char pattern[2048];
    va_list arguments;
    regex_t compiled;
    regmatch_t match;
    int count = 0;

    va_start(arguments, format);
    vsnprintf(pattern, sizeof pattern, format, arguments);
    va_end(arguments);
    CHECK_EQ(regcomp(&compiled, pattern, REG_EXTENDED | REG_NEWLINE), 0);
    for (const char *text = read_report(); regexec(&compiled, text, 1, &match, 0) == 0; count++)
        text += match.rm_eo;
    regfree(&compiled);
    return count;
}

void wait_for_report(const char *pattern)
{
    const int64_t deadline = get_monotonic_time() + TEST_TIMEOUT_US;

    while (count_in_report("%s", pattern) == 0) {
        if (get_monotonic_time() > deadline)
            FAIL("no %s in:\n%s", pattern, read_report());
        usleep(2 * MILLISECOND);
    }
}
