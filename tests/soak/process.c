/* Controls the server process: starts and stops it, sets its limits, and measures its resources. */
#include "probe.h"
#include "soak.h"

#include <dirent.h>
#include <signal.h>
#include <st_flow.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

constexpr size_t LINE_SIZE = 4096;

static st_child_t child;
static st_stream_t requests, replies, errors;
static st_thread_t log_reader;
static char log_tail[16 * KIB], reply[256 * KIB];
static bool is_probe_busy;

/* ---- /proc ---- */

static DIR *open_proc_directory(const char *name)
{
    char path[64];

    sprintf(path, "/proc/%d/%s", (int)st_child_pid(child), name);

    DIR *const directory = opendir(path);

    REQUIRE(directory, "cannot read %s", path);
    return directory;
}

static long read_status_field(const char *name)
{
    char line[256];
    long value = 0;

    sprintf(line, "/proc/%d/status", (int)st_child_pid(child));

    FILE *const status = fopen(line, "re");

    REQUIRE(status, "cannot read %s", line);
    while (fgets(line, sizeof line, status))
        if (strncmp(line, name, strlen(name)) == 0)
            value = strtol(line + strlen(name), nullptr, 10);
    fclose(status);
    return value;
}

static void count_open_files(long usage[RESOURCE_COUNT])
{
    DIR *const directory = open_proc_directory("fd");
    const int directory_fd = dirfd(directory);

    CHECK(directory_fd >= 0);
    usage[DESCRIPTORS] = usage[EVENTFDS] = 0;
    for (const struct dirent *entry; (entry = readdir(directory));) {
        char link[64] = "";

        if (readlinkat(directory_fd, entry->d_name, link, sizeof link - 1) > 0)
            usage[strstr(link, "[eventfd]") ? EVENTFDS : DESCRIPTORS]++;
    }
    closedir(directory);
}

/* ---- The probe ---- */

/* Stores as much of the reply as fits in `reply`. Returns the heap size, or -1 without a reply. */
static long query_probe(char request, st_utime_t timeout)
{
    char line[LINE_SIZE];
    size_t size = 0;

    is_probe_busy = true;
    *reply = '\0';
    if (st_stream_write(requests, &request, 1, timeout) < 0 ||
        st_stream_flush(requests, timeout) < 0)
        return -1;
    while (st_stream_read_until(replies, line, sizeof line, "\n", timeout) > 0) {
        if (strncmp(line, PROBE_REPLY_PREFIX, strlen(PROBE_REPLY_PREFIX)) == 0) {
            is_probe_busy = false;
            return strtol(line + strlen(PROBE_REPLY_PREFIX), nullptr, 10);
        }
        if (size + strlen(line) < sizeof reply)
            size += (size_t)sprintf(reply + size, "%s", line);
    }
    return -1;
}

static long require_probe_reply(char request)
{
    while (is_probe_busy)
        st_sleep(1); /* a failure report is using the probe */

    const long heap = query_probe(request, TEST_TIMEOUT_US);

    REQUIRE(heap >= 0, "no reply from the server's probe to request '%c'", request);
    return heap;
}

bool measure_server(long usage[RESOURCE_COUNT])
{
    usage[HEAP] = require_probe_reply(PROBE_MEASURE);
    usage[GREEN_THREADS] = 0;
    for (const char *vp = reply; (vp = strstr(vp, "VP of OS thread ")); vp++)
        usage[GREEN_THREADS] += strtol(strchr(vp, ':') + 1, nullptr, 10);
    usage[OS_THREADS] = read_status_field("Threads:");
    usage[RESIDENT] = is_instrumented() ? 0 : read_status_field("RssAnon:") * KIB;
    count_open_files(usage);

    /* Every server waits for a signal once it has started. */
    return strstr(reply, "waiting (signal)") && !strstr(reply, "no answer");
}

static const char *format_exit_status(int status)
{
    static char text[32];

    if (WIFSIGNALED(status))
        sprintf(text, "was killed by signal %d", WTERMSIG(status));
    else
        sprintf(text, "exited with status %d", WEXITSTATUS(status));
    return text;
}

void print_server_diagnostics(void)
{
    if (!child)
        return;
    st_usleep(100 * MILLISECOND); /* lets its last log lines arrive */
    if (!is_probe_busy && query_probe(PROBE_ALLOW_ALLOCATIONS, 2 * SECOND) == 0)
        query_probe(PROBE_MEASURE, 2 * SECOND);
    fprintf(stderr, "---- Thread dump\n%s---- End of the log\n%s", reply, log_tail);

    const int status = st_child_wait(child, ST_UTIME_NO_WAIT);

    if (status > 0)
        fprintf(stderr, "---- The server %s\n", format_exit_status(status));
}

/* ---- Fault injection ---- */

void signal_server(int signal, bool each_thread)
{
    if (!each_thread) {
        st_child_kill(child, signal);
        return;
    }

    DIR *const directory = open_proc_directory("task");

    for (const struct dirent *entry; (entry = readdir(directory));)
        if (entry->d_name[0] != '.')
            syscall(SYS_tgkill, st_child_pid(child), strtol(entry->d_name, nullptr, 10), signal);
    closedir(directory);
}

/* Sets the soft limit of `resource` to `value`, or to the hard limit if `value` is negative. */
static void set_soft_limit(int resource, long value)
{
    struct rlimit limits;

    if (prlimit(st_child_pid(child), resource, nullptr, &limits) == 0) {
        limits.rlim_cur =
            value < 0 ? limits.rlim_max : get_min_size((size_t)value, limits.rlim_max);
        if (prlimit(st_child_pid(child), resource, &limits, nullptr) == 0)
            return;
    }
    report_failure("cannot limit the server: %s", strerror(errno));
}

void limit_server_descriptors(long headroom)
{
    long usage[RESOURCE_COUNT];

    count_open_files(usage);
    headroom += usage[DESCRIPTORS] + usage[EVENTFDS];
    set_soft_limit(RLIMIT_NOFILE, headroom > 0 ? headroom : 0);
}

void limit_server_memory(long headroom)
{
    headroom += read_status_field("VmData:") * KIB;
    set_soft_limit(RLIMIT_DATA, headroom > 1 ? headroom : 1); /* 0 would mean no limit */
}

void fail_server_allocations(void)
{
    require_probe_reply(PROBE_FAIL_ALLOCATIONS);
}

void remove_server_limits(void)
{
    set_soft_limit(RLIMIT_NOFILE, -1);
    set_soft_limit(RLIMIT_DATA, -1);
    require_probe_reply(PROBE_ALLOW_ALLOCATIONS);
}

/* ---- Starting and stopping ---- */

static void *read_log_until_exit(void *)
{
    size_t size = 0;

    for (ssize_t read_size; (read_size = st_stream_read(errors, log_tail + size, LINE_SIZE,
                                                        ST_UTIME_NO_TIMEOUT)) > 0;) {
        size += (size_t)read_size;
        if (size >= sizeof log_tail - LINE_SIZE)
            memmove(log_tail, log_tail + LINE_SIZE, size -= LINE_SIZE);
        log_tail[size] = '\0';
    }

    const int status = st_child_wait(child, TEST_TIMEOUT_US);

    REQUIRE(status == 0 && soak.is_stopping, "the server %s", format_exit_status(status));
    return nullptr;
}

void start_server(const char *const argv[])
{
    char line[LINE_SIZE];

    soak.is_stopping = false;
    *log_tail = '\0';
    child = st_child_start(argv, nullptr, &requests, &replies, &errors);
    REQUIRE(child, "cannot start %s: %s", argv[0], st_error_text());
    log_reader = spawn(read_log_until_exit, nullptr);
    REQUIRE(st_stream_read_until(replies, line, sizeof line, "\n", TEST_TIMEOUT_US) > 0 &&
                sscanf(line, "listening on %100s", soak.address) == 1,
            "the server did not print its listening address");
}

void stop_server(int signal)
{
    soak.is_stopping = true;
    st_child_kill(child, signal);
    REQUIRE(st_thread_timedjoin(log_reader, nullptr, TEST_TIMEOUT_US) == 0,
            "the server did not exit after signal %d", signal);
    st_stream_close(requests, ST_UTIME_NO_WAIT);
    st_stream_close(replies, ST_UTIME_NO_WAIT);
    st_stream_close(errors, ST_UTIME_NO_WAIT);
    st_child_destroy(child);
    child = nullptr;
}
