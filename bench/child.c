/* The child processes of a benchmark. */
#include "child.h"

#include "bench.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* The shell's status for a command that is not installed. */
constexpr int EXIT_NOT_FOUND = 127;

struct child child_start(const char *command)
{
    int input[2], output[2];

    REQUIRE(pipe2(input, O_CLOEXEC) == 0 && pipe2(output, O_CLOEXEC) == 0);
    const pid_t pid = fork();
    REQUIRE(pid >= 0);
    if (pid == 0) {
        REQUIRE(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
        REQUIRE(dup2(input[0], STDIN_FILENO) >= 0 && dup2(output[1], STDOUT_FILENO) >= 0);
        execlp("sh", "sh", "-c", command, (char *)nullptr);
        _exit(EXIT_NOT_FOUND);
    }
    close(output[1]); /* with input[0] open, a write after the child exits is no SIGPIPE */
    return (struct child){pid, input[1], fdopen(output[0], "r")};
}

struct child child_start_server(const char *command)
{
    static const char prefix[] = "listening on ";
    struct rlimit files;
    char *script;

    REQUIRE(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    REQUIRE(setrlimit(RLIMIT_NOFILE, &files) == 0);
    REQUIRE(asprintf(&script, "exec %s", command) >= 0);

    const struct child server = child_start(script);
    const char *const line = child_read_line(&server);

    free(script);
    REQUIRE(strncmp(line, prefix, strlen(prefix)) == 0);
    REQUIRE(setenv("ADDRESS", line + strlen(prefix), 1) == 0);
    return server;
}

const char *child_read_line(const struct child *child)
{
    static char line[256];

    if (!fgets(line, sizeof line, child->output))
        exit(child_wait(child) == EXIT_NOT_FOUND ? EXIT_NOT_FOUND : 1);
    *strchrnul(line, '\n') = '\0';
    return line;
}

int child_wait(const struct child *child)
{
    int status;

    REQUIRE(waitpid(child->pid, &status, 0) == child->pid);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 1;
}

void child_kill(const struct child *child)
{
    kill(child->pid, SIGKILL);
    child_wait(child);
}
