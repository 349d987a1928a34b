/* Character classes, numbers, lists, dates and reason phrases. */
#include "syntax.h"

#include <stdckdint.h>
#include <stdio.h>

enum { TOKEN = ST__TOKEN_CHAR, HOST = ST__HOST_CHAR, BOTH = TOKEN | HOST };

/* clang-format off */
const uint8_t st__char_classes[256] = {
    ['0' ... '9'] = BOTH, ['A' ... 'Z'] = BOTH, ['a' ... 'z'] = BOTH,
    ['!'] = BOTH, ['$'] = BOTH, ['%'] = BOTH, ['&'] = BOTH, ['\''] = BOTH, ['*'] = BOTH,
    ['+'] = BOTH, ['-'] = BOTH, ['.'] = BOTH, ['_'] = BOTH, ['~'] = BOTH,
    ['#'] = TOKEN, ['^'] = TOKEN, ['`'] = TOKEN, ['|'] = TOKEN,
    ['('] = HOST, [')'] = HOST, [';'] = HOST, ['='] = HOST,
};
/* clang-format on */

int64_t st__parse_number(const char **text, int base)
{
    int64_t number = 0;

    if (st__get_digit_value(**text) >= base)
        return -1;
    for (int digit; (digit = st__get_digit_value(**text)) < base; ++*text)
        if (ckd_mul(&number, number, base) || ckd_add(&number, number, digit))
            number = INT64_MAX;
    return number;
}

bool st__has_list_member(const char *list, const char *member)
{
    while (list) {
        const char *rest = st__skip_prefix(list + st__span_whitespace(list), member);

        if (rest) {
            rest += st__span_whitespace(rest);
            if (*rest == ',' || !*rest)
                return true;
        }
        if ((list = strchr(list, ',')))
            list++;
    }
    return false;
}

/* ---- Dates ---- */

static const char days[7][4] = {"Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat"};
static const char months[12][4] = {"Jan", "Feb", "Mar", "Apr", "May", "Jun",
                                   "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"};

static char *put_two_digits(char *cursor, int number, const char *suffix)
{
    cursor[0] = (char)('0' + number / 10);
    cursor[1] = (char)('0' + number % 10);
    return st__put_string(cursor + 2, suffix);
}

/* snprintf() would cost more than the rest of a response, and one more page of stack. */
char *st__put_date(char *cursor, time_t timestamp)
{
    struct tm date;

    gmtime_r(&timestamp, &date);
    cursor = put_two_digits(st__put_string(mempcpy(cursor, days[date.tm_wday], 3), ", "),
                            date.tm_mday, " ");
    cursor = st__put_string(mempcpy(cursor, months[date.tm_mon], 3), " ");
    cursor = put_two_digits(put_two_digits(cursor, 19 + date.tm_year / 100, ""), date.tm_year % 100,
                            " ");
    cursor = put_two_digits(put_two_digits(cursor, date.tm_hour, ":"), date.tm_min, ":");
    return put_two_digits(cursor, date.tm_sec, " GMT");
}

/* A two-digit `year` is the latest matching year that is at most 50 years in the future. */
static int expand_year(int year)
{
    struct tm today;

    gmtime_r(&(time_t){time(nullptr)}, &today);

    const int latest = today.tm_year + 1900 + 50;

    return year >= 100 ? year : latest - (latest - year) % 100;
}

bool st__parse_date(const char *text, time_t *timestamp)
{
    struct tm date = {};
    char month[4];
    int year, length = 0;

    /* "Sun, 06 Nov 1994 08:49:37 GMT" or "Sunday, 06-Nov-94 ..."; then "Sun Nov  6 ... 1994". */
    /* NOLINTBEGIN(bugprone-unchecked-string-to-number-conversion): widths prevent overflow */
    if (sscanf(text, "%*[A-Za-z], %2d%*1[ -]%3s%*1[ -]%4d %2d:%2d:%2d GMT%n", &date.tm_mday, month,
               &year, &date.tm_hour, &date.tm_min, &date.tm_sec, &length) != 6 &&
        sscanf(text, "%*3s %3s %2d %2d:%2d:%2d %4d%n", month, &date.tm_mday, &date.tm_hour,
               &date.tm_min, &date.tm_sec, &year, &length) != 6)
        return false;
    /* NOLINTEND(bugprone-unchecked-string-to-number-conversion) */
    while (date.tm_mon < 12 && strcmp(month, months[date.tm_mon]) != 0)
        date.tm_mon++;
    date.tm_year = expand_year(year) - 1900;

    /* timegm() normalizes a field that is out of range, which the comparison detects. */
    const struct tm parsed = date;

    *timestamp = timegm(&date);
    return !text[length] && date.tm_mon == parsed.tm_mon && date.tm_mday == parsed.tm_mday &&
           date.tm_hour == parsed.tm_hour && date.tm_min == parsed.tm_min;
}

/* ---- Reason phrases ---- */

const char *st__get_reason_phrase(int status)
{
    static const char *const phrases[6][32] = {
        [1] = {"Continue", "Switching Protocols"},
        [2] = {"OK", "Created", "Accepted", "Non-Authoritative Information", "No Content",
               "Reset Content", "Partial Content"},
        [3] = {"Multiple Choices", "Moved Permanently", "Found", "See Other", "Not Modified",
               [7] = "Temporary Redirect", "Permanent Redirect"},
        [4] = {"Bad Request",
               "Unauthorized",
               "Payment Required",
               "Forbidden",
               "Not Found",
               "Method Not Allowed",
               "Not Acceptable",
               "Proxy Authentication Required",
               "Request Timeout",
               "Conflict",
               "Gone",
               "Length Required",
               "Precondition Failed",
               "Content Too Large",
               "URI Too Long",
               "Unsupported Media Type",
               "Range Not Satisfiable",
               "Expectation Failed",
               [21] = "Misdirected Request",
               "Unprocessable Content",
               [26] = "Upgrade Required",
               [28] = "Precondition Required",
               "Too Many Requests",
               [31] = "Request Header Fields Too Large"},
        [5] = {"Internal Server Error", "Not Implemented", "Bad Gateway", "Service Unavailable",
               "Gateway Timeout", "HTTP Version Not Supported"},
    };
    const char *const phrase = status % 100 < 32 ? phrases[status / 100][status % 100] : nullptr;

    return phrase ? phrase : "";
}
