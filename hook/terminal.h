/* Blocking reads and writes of a terminal, whose poll events do not predict them. */
#ifndef ST_HOOK_TERMINAL_H
#define ST_HOOK_TERMINAL_H

#include "fd_wait.h"

#include <termios.h>

#pragma GCC visibility push(hidden)

/* Returns true for a pseudoterminal's master, for which tcgetattr() describes the slave. */
bool st__is_pty_master(int fd);

/*
 * Waits as a read of `size` bytes from the blocking, non-canonical state->fd would. Returns a size
 * for which that read does not block, or 0 if it times out. Errors: as st__wait_for_fd().
 */
ssize_t st__wait_for_terminal_input(struct st__wait_state *state, const struct termios *settings,
                                    size_t size);

/* Returns a new non-blocking descriptor for writing to the terminal `fd`, or -1. */
int st__reopen_terminal(int fd);

#pragma GCC visibility pop

#endif
