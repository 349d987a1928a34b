/* Starts a program in a child process. */
#ifndef ST_EXEC_H
#define ST_EXEC_H

#include <sys/types.h>

constexpr int ST__STANDARD_STREAM_COUNT = 3;

/*
 * Runs `argv` as st_child_start() describes, and returns the process id, or -1. Each element of
 * `standard_fds` that is not -1 is duplicated, in order, to the descriptor of its index.
 */
pid_t st__spawn_process(const char *const argv[], const char *const envp[],
                        const int standard_fds[ST__STANDARD_STREAM_COUNT]);

#endif
