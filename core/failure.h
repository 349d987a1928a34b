/* Setting and preserving errno. */
#ifndef ST_FAILURE_H
#define ST_FAILURE_H

#include <errno.h>

/*
 * Runs the statement that follows, and then restores errno to its value from before. Leaving the
 * statement by `return` keeps the new value.
 */
#define ST__PRESERVE_ERRNO                                                                         \
    for (int st__saved_errno = errno, st__is_done = 0; !st__is_done;                               \
         st__is_done = 1, errno = st__saved_errno)

/*
 * Sets errno to `error` for a new failure, which the thread's stored error message no longer
 * describes. So a system call's failure is passed on by st__fail(errno). It is out of line so that
 * a fast path needs no stack frame for its errors.
 */
[[gnu::cold]] void st__set_errno(int error);

static inline int st__fail(int error)
{
    st__set_errno(error);
    return -1;
}

static inline void *st__fail_null(int error)
{
    st__set_errno(error);
    return nullptr;
}

#endif
