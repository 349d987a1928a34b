/* A cursor over a const iovec array. */
#ifndef ST_IOVEC_H
#define ST_IOVEC_H

#include "failure.h"

#include <stdckdint.h>
#include <sys/uio.h>

/*
 * The rest of an array. Unless `count` is 0, iov[0] is longer than `done`, the bytes consumed of
 * it.
 */
struct st__iovec_cursor {
    const struct iovec *iov;
    int count;
    size_t done;
};

static inline void st__iovec_advance(struct st__iovec_cursor *cursor, size_t size)
{
    cursor->done += size;
    for (; cursor->count > 0 && cursor->done >= cursor->iov->iov_len; cursor->iov++) {
        cursor->done -= cursor->iov->iov_len;
        cursor->count--;
    }
}

static inline struct st__iovec_cursor st__iovec_begin(const struct iovec *iov, int count)
{
    struct st__iovec_cursor cursor = {iov, count, 0};

    st__iovec_advance(&cursor, 0);
    return cursor;
}

/* Returns the unconsumed part of the first element. */
static inline struct iovec st__iovec_get_first(const struct st__iovec_cursor *cursor)
{
    return (struct iovec){(char *)cursor->iov->iov_base + cursor->done,
                          cursor->iov->iov_len - cursor->done};
}

/* Returns the size of `iov` in bytes, or -1 with EINVAL. */
static inline ssize_t st__iovec_get_size(const struct iovec *iov, int count)
{
    ssize_t total = 0;

    if (count < 0 || (count > 0 && !iov))
        return st__fail(EINVAL);
    for (int i = 0; i < count; i++)
        if (ckd_add(&total, total, iov[i].iov_len))
            return st__fail(EINVAL);
    return total;
}

#endif
