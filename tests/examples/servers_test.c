/* Tests of the echo and prefork examples, from clients with blocking sockets. */
#include "../test.h"

#include <netdb.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t server_pid;
static FILE *server_log;
static struct addrinfo *server_address;

/* Reads the log up to the next line that contains `text`, and returns the rest of that line. */
static char *wait_for_log(const char *text)
{
    static char line[256];

    while (fgets(line, sizeof line, server_log))
        if (strstr(line, text))
            return strstr(line, text) + strlen(text);
    FAIL("the server's log does not contain '%s'", text);
}

/* Runs the shell commands in `setup`, and then `example` on an ephemeral port. */
static void start_server_with_setup(const char *setup, const char *example)
{
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICHOST};
    char command[256];
    int output[2];

    snprintf(command, sizeof command,
             "%s\nexec $EMULATOR \"${BUILD:-build}\"/examples/%s 127.0.0.1:0", setup, example);
    CHECK(pipe(output) == 0 && (server_pid = fork()) >= 0);
    if (server_pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(output[1], STDOUT_FILENO);
        dup2(output[1], STDERR_FILENO);
        execlp("sh", "sh", "-c", command, (char *)nullptr);
        _exit(127);
    }
    close(output[1]);
    server_log = fdopen(output[0], "r");
    CHECK(server_log);
    const char *port = strtok(wait_for_log("listening on 127.0.0.1:"), "\n");
    CHECK_EQ(getaddrinfo("127.0.0.1", port, &hints, &server_address), 0);
}

static void start_server(const char *example)
{
    start_server_with_setup("", example);
}

static void check_clean_exit(void)
{
    int status;

    CHECK_EQ(waitpid(server_pid, &status, 0), server_pid);
    CHECK_EQ(status, 0);
}

static void stop_server(void)
{
    kill(server_pid, SIGTERM);
    check_clean_exit();
}

static int try_connect(void)
{
    const int fd = socket(AF_INET, SOCK_STREAM, 0);

    CHECK(fd >= 0);
    if (connect(fd, server_address->ai_addr, server_address->ai_addrlen) == 0)
        return fd;
    close(fd);
    return -1;
}

static int connect_client(void)
{
    const int fd = try_connect();

    CHECK(fd >= 0);
    return fd;
}

static void check_echo(int fd)
{
    char reply[5];

    CHECK_EQ(send(fd, "hello", 5, MSG_NOSIGNAL), 5);
    CHECK_EQ(recv(fd, reply, 5, MSG_WAITALL), 5);
    CHECK(memcmp(reply, "hello", 5) == 0);
}

/* Returns a connection that the server has accepted. */
static int connect_and_echo(void)
{
    const int fd = connect_client();

    check_echo(fd);
    return fd;
}

static void expect_eof(int fd)
{
    char byte;

    CHECK_EQ(recv(fd, &byte, 1, 0), 0);
}

static void wait_until_connect_fails(void)
{
    for (int fd, attempt_count = 0; (fd = try_connect()) >= 0; attempt_count++) {
        CHECK_OP(attempt_count, <, 2000);
        close(fd);
        usleep(10000);
    }
}

/* Defines a test for each server. */
#define SERVER_TEST(name)                                                                          \
    static void name(const char *example);                                                         \
    BARE_TEST(echo_##name)                                                                         \
    {                                                                                              \
        name("echo");                                                                              \
    }                                                                                              \
    BARE_TEST(prefork_##name)                                                                      \
    {                                                                                              \
        name("prefork -p 2 -w 32");                                                                \
    }                                                                                              \
    static void name(const char *example)

static const char *append_options(const char *example, const char *options)
{
    static char command[128];

    snprintf(command, sizeof command, "%s %s", example, options);
    return command;
}

SERVER_TEST(returns_a_stream_larger_than_the_socket_buffers)
{
    enum { SIZE = 8 << 20 };
    static unsigned char sent[SIZE], received[SIZE + 1];

    for (size_t i = 0; i < SIZE; i++)
        sent[i] = (unsigned char)(i % 251 + i / 65536);
    start_server(example);
    const int fd = connect_client();
    if (fork() == 0)
        _exit(write(fd, sent, SIZE) != SIZE || shutdown(fd, SHUT_WR) < 0);
    CHECK_EQ(recv(fd, received, sizeof received, MSG_WAITALL), SIZE);
    CHECK(memcmp(sent, received, SIZE) == 0);
    stop_server();
}

SERVER_TEST(serves_open_connections_while_it_drains)
{
    start_server(append_options(example, "-d 1000"));
    const int fd = connect_and_echo();
    kill(server_pid, SIGTERM);
    wait_until_connect_fails();
    check_echo(fd);
    close(fd);
    check_clean_exit();
}

SERVER_TEST(closes_connections_when_the_drain_times_out)
{
    start_server(append_options(example, "-d 0"));
    const int fd = connect_and_echo();
    stop_server();
    expect_eof(fd);
    wait_for_log("connections aborted: 1");
}

SERVER_TEST(stops_on_sigint_even_as_a_background_job)
{
    start_server_with_setup("trap '' INT", example);
    kill(server_pid, SIGINT);
    check_clean_exit();
}

SERVER_TEST(closes_an_idle_connection)
{
    start_server(append_options(example, "-t 1"));
    expect_eof(connect_client());
    stop_server();
}

SERVER_TEST(recovers_from_descriptor_exhaustion)
{
    int clients[60];

    start_server_with_setup("ulimit -n 24", example);
    close(connect_and_echo());
    for (int i = 0; i < 60; i++)
        clients[i] = connect_client();
    wait_for_log("cannot accept");
    for (int i = 0; i < 60; i++) {
        check_echo(clients[i]);
        close(clients[i]);
    }
    stop_server();
}

BARE_TEST(prefork_uses_every_worker_and_then_makes_clients_wait)
{
    int clients[6];

    start_server("prefork -p 3 -w 2 -d 0");
    for (int i = 0; i < 6; i++)
        clients[i] = connect_and_echo();

    struct pollfd extra = {.fd = connect_client(), .events = POLLIN};
    CHECK_EQ(write(extra.fd, "x", 1), 1);
    CHECK_EQ(poll(&extra, 1, 100), 0);
    close(clients[3]);
    CHECK_EQ(poll(&extra, 1, -1), 1);
    stop_server();
}

BARE_TEST(prefork_replaces_a_dead_child)
{
    start_server("prefork -p 1");
    const pid_t child = (pid_t)strtol(wait_for_log("process "), nullptr, 10);
    const int fd = connect_and_echo();
    CHECK(child > 1 && kill(child, SIGKILL) == 0);
    expect_eof(fd);
    wait_for_log("died");
    close(connect_and_echo());
    stop_server();
}

BARE_TEST(prefork_leaves_no_child_when_it_is_killed)
{
    start_server("prefork -p 2");
    close(connect_and_echo());
    kill(server_pid, SIGKILL);
    wait_until_connect_fails();
}

SERVER_TEST(serves_the_listen_backlog_while_it_drains)
{
    int clients[100];

    start_server_with_setup("ulimit -n 32", append_options(example, "-d 1000"));
    close(connect_and_echo());
    for (int i = 0; i < 100; i++)
        clients[i] = connect_client();
    wait_for_log("cannot accept");
    kill(server_pid, SIGTERM);
    usleep(50000); /* so that the requests arrive during the drain */
    for (int i = 0; i < 100; i++) {
        check_echo(clients[i]);
        close(clients[i]);
    }
    check_clean_exit();
}
