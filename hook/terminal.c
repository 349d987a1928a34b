/* The rules of a terminal's reads and writes: VMIN, VTIME, and non-blocking output. */
#include "terminal.h"

#include <sys/ioctl.h>

bool st__is_pty_master(int fd)
{
    return ioctl(fd, TIOCGPTN, &(unsigned){0}) == 0;
}

ssize_t st__wait_for_terminal_input(struct st__wait_state *state, const struct termios *settings,
                                    size_t size)
{
    const size_t min_size = settings->c_cc[VMIN];
    const size_t needed_size = min_size == 0 ? 1 : st__min(min_size, size);
    const st_utime_t timeout = settings->c_cc[VTIME] * ST__SECOND_US / 10;
    int previous_size = 0, queued_size;

    /* With VMIN 0, VTIME limits the whole read. Otherwise it limits the gap after each byte. */
    state->deadline = min_size == 0 ? st__get_deadline(timeout) : ST_UTIME_NO_TIMEOUT;
    for (;;) {
        if ((st__poll_fd(state->fd, POLLIN) & ~POLLIN) ||
            ioctl(state->fd, FIONREAD, &queued_size) < 0 || (size_t)queued_size >= needed_size)
            return (ssize_t)size;
        if (queued_size > previous_size && timeout > 0)
            state->deadline = st__get_deadline(timeout);
        previous_size = queued_size;

        /* POLLIN needs one byte if VTIME is set, and otherwise VMIN bytes. */
        const bool has_poll_event = timeout > 0 ? queued_size == 0 : needed_size >= min_size;

        state->revents = 0;
        if ((has_poll_event ? st__wait_for_fd(state) : st__sleep_before_retry(state)) < 0)
            return errno == EAGAIN ? queued_size : -1;
    }
}

int st__reopen_terminal(int fd)
{
    char path[sizeof "/proc/thread-self/fd/-2147483648"];

    snprintf(path, sizeof path, "/proc/thread-self/fd/%d", fd);
    return open(path, O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
}
