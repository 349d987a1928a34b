/* Runs a real server for one test, and declares the checks that every client library must pass. */
#ifndef SERVER_H
#define SERVER_H

#include "hooked.h"

/*
 * Skips the test, naming `package`, unless `program` is installed. Otherwise clears the
 * environment, so that no user setting can redirect a client, and changes to a temporary directory.
 */
void prepare_server_test(const char *program, const char *package);

/* Reserves a loopback port, exports it in the environment as `variable`, and returns it. */
int reserve_port(const char *variable);

/* Runs `script` unprivileged. It must end by exec'ing the server, which `fatal_signal` kills. */
void start_server(const char *script, int fatal_signal);

/* Checks the output and exit status of `command`. The examples come first in its PATH. */
void check_command(const char *command, const char *output, int status);

struct client {
    void *(*open)(void); /* returns a connection, or NULL if the server is not up */
    bool (*request)(void *connection, int delay_ms);
    bool (*is_connection_lost)(
        void *connection); /* after a failure: is the error a lost connection? */
    void (*close)(void *connection);
};

void wait_for_server(const struct client *client);

/* Checks that delayed requests run concurrently on one OS thread while a timer keeps firing. */
void check_requests_overlap(const struct client *client);

void check_cancelling_a_request(const struct client *client);

/* Kills the server during a request, so it must be the last check that needs one. */
void check_server_crash(const struct client *client);

#endif
