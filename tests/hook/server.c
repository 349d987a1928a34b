/* Starting and killing servers, and the checks that client libraries share. */
#include "server.h"

#include <fcntl.h>
#include <glob.h>
#include <grp.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

enum { NOBODY_ID = 65534, CLIENT_COUNT = 200, DELAY_MS = 200, LONG_DELAY_MS = 100000 };

static pid_t server_pid;
static int server_signal;

/* ---- The server ---- */

/* Returns the allocated name of the Debian directory that holds `program`, or nullptr. */
static char *find_program_directory(const char *program)
{
    char pattern[256];
    glob_t found;

    snprintf(pattern, sizeof pattern, "/usr/{bin,sbin,lib/postgresql/*/bin}/%s", program);
    if (glob(pattern, GLOB_BRACE, nullptr, &found) != 0)
        return nullptr;

    char *const directory = strdup(dirname(found.gl_pathv[0]));

    globfree(&found);
    return directory;
}

/* A shell removes the directory at EOF on its stdin, which occurs when this process exits. */
static void enter_temp_directory(void)
{
    char directory[] = "/tmp/st-hook-XXXXXX", command[128];

    CHECK(mkdtemp(directory) && chdir(directory) == 0);
    CHECK(geteuid() != 0 || chown(directory, NOBODY_ID, NOBODY_ID) == 0);
    snprintf(command, sizeof command, "trap '' INT TERM; read -r _; rm -rf %s", directory);
    /* NOLINTNEXTLINE(bugprone-command-processor): command is a shell command of the test */
    CHECK(popen(command, "we"));
}

void prepare_server_test(const char *program, const char *package)
{
    char *const directory = find_program_directory(program),
                *const self = realpath("/proc/self/exe", nullptr), *text;

    if (!directory) {
        fprintf(stderr, "needs ");
        test_skip(package);
    }
    CHECK(asprintf(&text, "%s/../../examples:%s:/usr/bin:/bin", dirname(self), directory) > 0);
    CHECK(clearenv() == 0 && setenv("PATH", text, 1) == 0);
    free(text);
    free(self);
    free(directory);
    enter_temp_directory();
}

/* Servers also set SO_REUSEADDR, so they can listen on a port that is only bound here. */
int reserve_port(const char *variable)
{
    struct sockaddr_in address;
    const int fd = bind_loopback(SOCK_STREAM | SOCK_CLOEXEC, &address);
    char text[8];

    CHECK_EQ(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    snprintf(text, sizeof text, "%d", ntohs(address.sin_port));
    CHECK_EQ(setenv(variable, text, 1), 0);
    return ntohs(address.sin_port);
}

void start_server(const char *script, int fatal_signal)
{
    server_signal = fatal_signal;
    CHECK_OP(server_pid = fork(), >=, 0);
    if (server_pid > 0)
        return;
    CHECK(geteuid() != 0 ||
          (setgroups(0, nullptr) == 0 && setgid(NOBODY_ID) == 0 && setuid(NOBODY_ID) == 0));
    CHECK_EQ(prctl(PR_SET_PDEATHSIG, fatal_signal), 0);
    execl("/bin/sh", "sh", "-ec", script, (char *)nullptr);
    FAIL("cannot exec /bin/sh");
}

void wait_for_server(const struct client *client)
{
    const int64_t deadline = get_monotonic_time() + 3 * TEST_TIMEOUT_US;
    void *connection;

    while (!(connection = client->open())) {
        CHECK(waitpid(server_pid, nullptr, WNOHANG) == 0 && get_monotonic_time() < deadline);
        CHECK_EQ(st_usleep(20 * MILLISECOND), 0);
    }
    client->close(connection);
}

void check_command(const char *command, const char *expected_output, int expected_status)
{
    /* NOLINTNEXTLINE(bugprone-command-processor): command is a shell command of the test */
    FILE *const stream = popen(command, "re");
    char text[4096];

    CHECK(stream);
    text[fread(text, 1, sizeof text - 1, stream)] = '\0';

    const int wait_status = pclose(stream);

    if (strcmp(text, expected_output) != 0 || wait_status != W_EXITCODE(expected_status, 0))
        FAIL("%s exited with wait status %#x and output:\n%s", command, wait_status, text);
}

/* ---- The client ---- */

struct call {
    const struct client *client;
    void *connection;
    int delay_ms;
    bool succeeded;
};

static int in_flight, max_in_flight, tick_count;

static void *open_connection(void *arg)
{
    struct call *const call = arg;

    CHECK(call->connection = call->client->open());
    return nullptr;
}

static void *make_call(void *arg)
{
    struct call *const call = arg;

    if (++in_flight > max_in_flight)
        max_in_flight = in_flight;
    call->succeeded = call->client->request(call->connection, call->delay_ms);
    in_flight--;
    return nullptr;
}

static void *count_ticks(void *unused)
{
    while (st_usleep(MILLISECOND) == 0)
        tick_count += in_flight > 0;
    return unused;
}

static void for_each_call(struct call *calls, void *(*start)(void *call))
{
    st_thread_t threads[CLIENT_COUNT];

    for (int i = 0; i < CLIENT_COUNT; i++)
        threads[i] = spawn(start, &calls[i]);
    for (int i = 0; i < CLIENT_COUNT; i++)
        join(threads[i]);
}

void check_requests_overlap(const struct client *client)
{
    struct call calls[CLIENT_COUNT];

    for (int i = 0; i < CLIENT_COUNT; i++)
        calls[i] = (struct call){.client = client, .delay_ms = DELAY_MS};
    for_each_call(calls, open_connection);
    max_in_flight = tick_count = 0;

    st_thread_t timer = spawn(count_ticks, nullptr);
    const int64_t start = get_monotonic_time();

    for_each_call(calls, make_call);

    const int64_t elapsed_ms = (get_monotonic_time() - start) / MILLISECOND;

    printf("%d requests took %d ms, with %d ticks\n", CLIENT_COUNT, (int)elapsed_ms, tick_count);
    st_thread_interrupt(timer);
    join(timer);
    for (int i = 0; i < CLIENT_COUNT; i++) {
        CHECK(calls[i].succeeded);
        client->close(calls[i].connection);
    }
    CHECK_OP(elapsed_ms, >=, DELAY_MS * 9 / 10);
    CHECK_OP(elapsed_ms, <, CLIENT_COUNT * DELAY_MS / 2); /* half of the sequential time */
    CHECK(max_in_flight == CLIENT_COUNT && tick_count > 0);
    CHECK_EQ(count_os_threads(), 1);
}

static int call_as_task(void *call)
{
    make_call(call);
    return 0;
}

/* Starts a request that the server delays by LONG_DELAY_MS, and waits 50 ms for it to arrive. */
static st_group_t start_long_request(struct call *call, const struct client *client)
{
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    *call = (struct call){.client = client, .delay_ms = LONG_DELAY_MS};
    open_connection(call);
    CHECK(group && st_group_spawn(group, call_as_task, call, ST_UTIME_NO_TIMEOUT) == 0);
    CHECK(st_usleep(50 * MILLISECOND) == 0 && in_flight == 1);
    return group;
}

void check_cancelling_a_request(const struct client *client)
{
    struct call call;
    st_group_t group = start_long_request(&call, client);
    const int64_t start = get_monotonic_time();

    CHECK_EQ(st_group_destroy(group), 0);
    CHECK(!call.succeeded && get_monotonic_time() - start < 5 * SECOND);
    client->close(call.connection);
}

void check_server_crash(const struct client *client)
{
    struct call call;
    st_group_t group = start_long_request(&call, client);

    CHECK_EQ(kill(server_pid, server_signal), 0);
    CHECK(st_group_wait(group, TEST_TIMEOUT_US) == 0 && st_group_destroy(group) == 0);
    CHECK(!call.succeeded && client->is_connection_lost(call.connection));
    client->close(call.connection);
    wait_for_child(server_pid);
}
