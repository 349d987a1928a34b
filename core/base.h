/* Branch hints and small helpers that every part of the library uses. */
#ifndef ST_BASE_H
#define ST_BASE_H

#define ST__UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Marks the slow path beside a fast one, which must not be inlined into it. */
#define ST__SLOW [[gnu::noinline, gnu::cold]]

static inline unsigned long long st__min(unsigned long long a, unsigned long long b)
{
    return a < b ? a : b;
}

#endif
