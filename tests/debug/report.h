/* Captures the library's reports in a file, and matches patterns against them. */
#ifndef REPORT_H
#define REPORT_H

#include "../support.h"
#include "borrowed_stack.h"

/* Returns the descriptor of a file to report to, which is the same in children. */
int get_report_fd(void);

/* Returns the file's contents, which are valid until the next call. */
const char *read_report(void);

void clear_report(void);

/* Empties the file, has st_dump() write to it, and returns read_report(). */
const char *take_dump(void);

/* Counts the matches of an extended regular expression, in which "." stops at a newline. */
[[gnu::format(printf, 1, 2)]] int count_in_report(const char *format, ...);

#define CHECK_REPORTS(...)                                                                         \
    (count_in_report(__VA_ARGS__) > 0 ? (void)0                                                    \
                                      : FAIL("no %s in:\n%s", #__VA_ARGS__, read_report()))

#define CHECK_OMITS(...)                                                                           \
    (count_in_report(__VA_ARGS__) == 0 ? (void)0 : FAIL("%s in:\n%s", #__VA_ARGS__, read_report()))

/* Blocks the whole VP until the report has a match. */
void wait_for_report(const char *pattern);

/* Pattern fragments: one frame of `function`, and any number of frames. */
#define FRAME_OF(function) "    #[0-9]+ " function "(\\.[a-z_.0-9]+)?\\+0x[0-9a-f]+ .*\n"
#define ANY_FRAMES "(    .*\n)*"

#endif
