/* What the users of splice(2) and sendfile(2) share. */
#ifndef ST_ZERO_COPY_H
#define ST_ZERO_COPY_H

#include "stream.h"

static inline bool st__is_plain_socket(const struct st_stream *stream)
{
    return !stream->transport && stream->fd->kind == ST__STREAM_SOCKET;
}

/* Handles errno of a failed splice(2) or sendfile(2) to `stream`. Returns 0 to retry, or -1. */
static inline int st__wait_after_send_error(st_stream_t stream, st_utime_t timeout)
{
    if (errno == EINTR)
        return 0; /* both calls return EINTR even in non-blocking mode */
    return errno == EAGAIN ? st__stream_wait_writable(stream, POLLOUT, timeout) : -1;
}

/*
 * Whether splice(2) or sendfile(2) has failed where read(2) and write(2) may succeed: because of
 * the file system, the protocol, O_APPEND, O_DIRECT's alignment or a seccomp filter.
 */
static inline bool st__is_zero_copy_unsupported(int error)
{
    return error == EINVAL || error == ENOSYS || error == EOPNOTSUPP || error == EPERM;
}

#endif
