/*
 * Shared by the Redis clients. Each prints its CPU time per request over 1,000 connections, in
 * nanoseconds, excluding connection setup and thread creation.
 */
#ifndef BENCH_REDIS_H
#define BENCH_REDIS_H

#include "../bench.h"

#include <arpa/inet.h>
#include <hiredis/hiredis.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CLIENT_COUNT = 1000, REQUESTS_PER_CLIENT = 40, EXIT_NOT_FOUND = 127 };

static redisContext *clients[CLIENT_COUNT];

/* Returns an ephemeral port, since redis-server cannot bind to port 0. */
static int find_free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int fd = socket(AF_INET, SOCK_STREAM, 0);

    REQUIRE(fd >= 0 && bind(fd, (struct sockaddr *)&address, sizeof address) == 0);
    REQUIRE(getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    close(fd);
    return ntohs(address.sin_port);
}

/* Starts a server that ends with this process, and returns once it listens. */
static void start_server(int port)
{
    char port_text[8], line[512];
    int output[2];

    snprintf(port_text, sizeof port_text, "%d", port);
    REQUIRE(pipe(output) == 0);
    if (fork() == 0) {
        REQUIRE(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && dup2(output[1], STDOUT_FILENO) >= 0);
        execlp("redis-server", "redis-server", "--bind", "127.0.0.1", "--port", port_text, "--save",
               "", (char *)nullptr);
        _exit(EXIT_NOT_FOUND);
    }
    close(output[1]);

    FILE *const log = fdopen(output[0], "r");
    int status;

    REQUIRE(log);
    while (fgets(line, sizeof line, log))
        if (strstr(line, "Ready to accept"))
            return;
    exit(wait(&status) > 0 && WEXITSTATUS(status) == EXIT_NOT_FOUND ? EXIT_NOT_FOUND : 1);
}

static void check_reply(redisReply *reply, const char *expected)
{
    REQUIRE(reply && reply->str && strcmp(reply->str, expected) == 0);
    freeReplyObject(reply);
}

static inline void *make_requests(void *client)
{
    for (int i = 0; i < REQUESTS_PER_CLIENT; i++)
        check_reply(redisCommand(client, "GET key"), "value");
    return nullptr;
}

static void connect_clients(void)
{
    const int port = find_free_port();
    struct rlimit fd_limit;

    REQUIRE(getrlimit(RLIMIT_NOFILE, &fd_limit) == 0);
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){fd_limit.rlim_max, fd_limit.rlim_max}) == 0);
    start_server(port);
    for (int i = 0; i < CLIENT_COUNT; i++) {
        REQUIRE((clients[i] = redisConnect("127.0.0.1", port)) && !clients[i]->err);
        check_reply(redisCommand(clients[i], "SET key value"), "OK");
    }
}

static double get_cpu_ns_per_request(void)
{
    return bench_read_clock(CLOCK_PROCESS_CPUTIME_ID) / (CLIENT_COUNT * REQUESTS_PER_CLIENT);
}

#endif
