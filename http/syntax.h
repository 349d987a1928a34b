/* Lexical elements of HTTP (RFC 9110, section 5.6). None depends on the locale. */
#ifndef ST_SYNTAX_H
#define ST_SYNTAX_H

#include <endian.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

/* ---- Parsing. Like strspn(), each span function returns the length of a prefix. ---- */

enum { ST__TOKEN_CHAR = 1, ST__HOST_CHAR = 2 };

extern const uint8_t st__char_classes[256];

static inline size_t st__span_class(const char *text, unsigned char_class)
{
    size_t length = 0;

#pragma GCC unroll 4
    while (st__char_classes[(uint8_t)text[length]] & char_class)
        length++;
    return length;
}

static inline size_t st__span_token(const char *text)
{
    return st__span_class(text, ST__TOKEN_CHAR);
}

static inline bool st__is_token(const char *text)
{
    return *text && !text[st__span_token(text)];
}

static inline bool st__is_whitespace(char byte)
{
    return byte == ' ' || byte == '\t';
}

static inline size_t st__span_whitespace(const char *text)
{
    size_t length = 0;

    while (st__is_whitespace(text[length]))
        length++;
    return length;
}

/* Returns a word in which the lowest set bit is in the first of 8 bytes that is not printable. */
static inline uint64_t st__find_unprintable(uint8_t min_byte, const char *text)
{
    const uint64_t low_bits = UINT64_MAX / 0xff;
    uint64_t word;

    memcpy(&word, text, sizeof word);
    word = le64toh(word);

    /*
     * The subtraction sets the top bit of a byte below `min_byte`, and the addition that of DEL. A
     * borrow can mark later bytes too, but never an earlier one.
     */
    return ((word - low_bits * min_byte) | ((word & low_bits * 0x7f) + low_bits)) & ~word &
           low_bits * 0x80;
}

/* Spans bytes other than DEL that are at least `min_byte` (<= 0x80), eight at a time. */
static inline size_t st__span_printable(uint8_t min_byte, const char *text, size_t size)
{
    size_t length = 0;

    if (size < sizeof(uint64_t)) {
        while (length < size && (uint8_t)text[length] >= min_byte && text[length] != 0x7f)
            length++;
        return length;
    }

    /* The last word may overlap the one before it. */
    const size_t last_offset = size - sizeof(uint64_t);
    uint64_t invalid_bits;

    for (; length < last_offset; length += sizeof(uint64_t))
        if ((invalid_bits = st__find_unprintable(min_byte, text + length)))
            return length + (size_t)__builtin_ctzll(invalid_bits) / 8;
    invalid_bits = st__find_unprintable(min_byte, text + last_offset);
    return invalid_bits ? last_offset + (size_t)__builtin_ctzll(invalid_bits) / 8 : size;
}

/* Spans the bytes that a field value allows: all but control characters other than tab. */
static inline size_t st__span_field_value(const char *text, size_t size)
{
    for (size_t length = 0;; length++) {
        length += st__span_printable(' ', text + length, size - length);
        if (length == size || text[length] != '\t')
            return length;
    }
}

static inline int st__to_lower(char byte)
{
    return byte >= 'A' && byte <= 'Z' ? byte | 0x20 : byte;
}

/* Returns the rest of `text` if it starts with `prefix`, ignoring case, or else nullptr. */
static inline const char *st__skip_prefix(const char *text, const char *prefix)
{
    for (; *prefix; text++, prefix++)
        if (*text != *prefix && st__to_lower(*text) != st__to_lower(*prefix))
            return nullptr;
    return text;
}

static inline bool st__equals_ignore_case(const char *text, const char *expected)
{
    const char *const rest = st__skip_prefix(text, expected);

    return rest && !*rest;
}

/* Returns the value of a hexadecimal digit, or 16 if `byte` is not one. */
static inline int st__get_digit_value(char byte)
{
    if (byte >= '0' && byte <= '9')
        return byte - '0';
    return st__to_lower(byte) >= 'a' && st__to_lower(byte) <= 'f' ? st__to_lower(byte) - 'a' + 10
                                                                  : 16;
}

/* Returns the byte that "%XX" at the start of `text` encodes, or -1. */
static inline int st__decode_percent_escape(const char *text)
{
    if (text[0] != '%' || st__get_digit_value(text[1]) > 15 || st__get_digit_value(text[2]) > 15)
        return -1;
    return st__get_digit_value(text[1]) * 16 + st__get_digit_value(text[2]);
}

/* Returns true if the `length` bytes at `segment` are "." or "..". */
static inline bool st__is_dot_segment(const char *segment, size_t length)
{
    return (length == 1 || length == 2) && segment[0] == '.' && segment[length - 1] == '.';
}

/* Parses digits and advances *text. Returns -1 if there are none. Saturates at INT64_MAX. */
int64_t st__parse_number(const char **text, int base);

/* The characters between and around list members (section 5.6.1.2). */
#define ST__LIST_SEPARATORS ", \t"

/* Returns true if the comma-separated `list`, which may be null, has `member`, ignoring case. */
bool st__has_list_member(const char *list, const char *member);

/* Parses any of the three date formats of section 5.6.7. Returns false if `text` is invalid. */
bool st__parse_date(const char *text, time_t *timestamp);

/* ---- Formatting. Each function writes at `cursor`, adds no NUL, and returns the end. ---- */

constexpr int ST__MAX_NUMBER_SIZE = 20; /* the decimal digits of UINT64_MAX */
constexpr int ST__DATE_SIZE = sizeof "Sun, 06 Nov 1994 08:49:37 GMT" - 1;

static inline char *st__put_string(char *cursor, const char *text)
{
    const size_t size = strlen(text);

    /* NOLINTNEXTLINE(bugprone-not-null-terminated-result) */
    return (char *)memcpy(cursor, text, size) + size;
}

static inline char *st__put_number(char *cursor, uint64_t number, unsigned base)
{
    char *end = cursor + 1;

    for (uint64_t rest = number; rest >= base; rest /= base)
        end++;
    for (char *digit = end; digit > cursor; number /= base)
        *--digit = "0123456789abcdef"[number % base];
    return end;
}

/* For the years 1970 to 9999. */
char *st__put_date(char *cursor, time_t timestamp);

/* Returns the reason phrase of `status`, or "". */
const char *st__get_reason_phrase(int status);

#endif
