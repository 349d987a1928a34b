/* The retry loop of every hooked read and write. */
#include "transfer.h"

#include <sys/ioctl.h>

/* Linux's MAX_RW_COUNT: the most bytes that one call transfers. */
constexpr size_t MAX_TRANSFER_SIZE = 0x7ffff000;

/* The caller's iovec array is read-only, so a partly transferred element is attempted alone. */
static ssize_t attempt_remainder(struct st__transfer *transfer)
{
    if (transfer->done_size == 0 || (transfer->flags & MSG_PEEK))
        return transfer->attempt(transfer, transfer->iov, transfer->count);

    struct st__iovec_cursor cursor = st__iovec_begin(transfer->iov, (int)transfer->count);

    st__iovec_advance(&cursor, transfer->done_size);
    if (cursor.done == 0)
        return transfer->attempt(transfer, cursor.iov, (size_t)cursor.count);

    const struct iovec remainder = st__iovec_get_first(&cursor);

    return transfer->attempt(transfer, &remainder, 1);
}

/* Returns true if the kernel would keep blocking after this partial transfer. */
static bool should_continue(struct st__transfer *transfer)
{
    struct st__wait_state *const state = &transfer->state;

    if (!transfer->wait_all || transfer->done_size >= MAX_TRANSFER_SIZE ||
        transfer->done_size >= st__sum_iov_lengths(transfer->iov, transfer->count) ||
        !st__is_blocking_fd(state))
        return false;
    if (state->events == POLLOUT) {
        /* SO_SNDTIMEO limits each wait on a Unix socket, and the whole call on others. */
        if (state->deadline != ST_UTIME_NO_TIMEOUT &&
            st__get_socket_option(state->fd, SO_DOMAIN) == AF_UNIX)
            state->deadline = 0;
        return true;
    }
    if (st__get_socket_option(state->fd, SO_TYPE) != SOCK_STREAM)
        return false;
    return !(transfer->flags & MSG_PEEK) ||
           (st__get_socket_option(state->fd, SO_DOMAIN) != AF_UNIX &&
            !(state->revents & POLLRDHUP));
}

/*
 * Returns true if another attempt could consume a socket error. After a partial transfer, the call
 * must return its byte count and leave that error for the next call.
 */
static bool is_error_pending(const struct st__wait_state *state)
{
    int unread_size = 0;

    if (!(st__poll_fd(state->fd, 0) & POLLHUP))
        return false;
    return state->events == POLLOUT || ioctl(state->fd, FIONREAD, &unread_size) < 0 ||
           unread_size == 0;
}

ssize_t st__transfer_finish(struct st__transfer *transfer, ssize_t byte_count)
{
    struct st__wait_state *const state = &transfer->state;
    const bool is_peek = transfer->flags & MSG_PEEK;

    for (;; byte_count = attempt_remainder(transfer)) {
        if (byte_count > 0) {
            transfer->done_size = (size_t)byte_count + (is_peek ? 0 : transfer->done_size);
            if (!should_continue(transfer) || (is_peek && st__wait_for_fd(state) < 0))
                break;
            if (!is_peek)
                state->revents = 0;
        } else if (byte_count == 0 || errno != EAGAIN || st__wait_for_fd(state) < 0) {
            break;
        }
        if (transfer->done_size > 0 && is_error_pending(state))
            break;
    }
    return transfer->done_size > 0 ? (ssize_t)transfer->done_size : byte_count;
}
