/* Runs a server or a load generator as a child process, and reads its output. */
#ifndef CHILD_H
#define CHILD_H

#include <stdio.h>
#include <sys/types.h>

struct child {
    pid_t pid;
    int input;
    FILE *output;
};

/* Starts the shell command `command`, which is killed when this process exits. */
struct child child_start(const char *command);

/* Raises the descriptor limit, starts a server, and sets $ADDRESS to its listening address. */
struct child child_start_server(const char *command);

/* Returns the child's next line. At EOF, exits with 127 if the child did, and otherwise with 1. */
const char *child_read_line(const struct child *child);

/* Returns the child's exit status, or 1 if a signal ended it. */
int child_wait(const struct child *child);

void child_kill(const struct child *child);

#endif
