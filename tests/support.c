/* Threads, loopback pairs, child processes and measurements for the suites. */
#include "support.h"

#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>

st_thread_t spawn(void *(*start)(void *arg), void *arg)
{
    st_thread_t thread = st_thread_create(start, arg, 1, 0);

    CHECK(thread);
    return thread;
}

st_thread_t spawn_and_run(void *(*start)(void *arg), void *arg)
{
    st_thread_t thread = spawn(start, arg);

    st_thread_yield();
    return thread;
}

intptr_t join(st_thread_t thread)
{
    void *result;

    CHECK_EQ(st_thread_join(thread, &result), 0);
    return (intptr_t)result;
}

void *encode_result(intptr_t returned)
{
    return AS_POINTER(returned == -1 ? -errno : returned);
}

void *return_argument(void *arg)
{
    return arg;
}

void *trace_letter(void *letter)
{
    append_trace((intptr_t)letter);
    return nullptr;
}

void *sleep_for(void *microseconds)
{
    return encode_result(st_usleep((st_utime_t)(intptr_t)microseconds));
}

void *wait_on_cond(void *cond)
{
    return encode_result(st_cond_wait(cond));
}

void *read_byte(void *netfd)
{
    unsigned char byte;
    const ssize_t received_size = st_read(netfd, &byte, 1, TEST_TIMEOUT_US);

    return encode_result(received_size == 1 ? byte : received_size);
}

void *overflow_stack(void *unused)
{
    /* The volatile pointer and result prevent inlining and tail call elimination. */
    void *(*volatile const recurse)(void *) = overflow_stack;
    void *volatile result = recurse(unused);

    return result;
}

void *run_on_os_thread(void *(*start)(void *arg), void *arg)
{
    pthread_t thread;
    void *result;

    CHECK_EQ(pthread_create(&thread, nullptr, start, arg), 0);
    CHECK_EQ(pthread_join(thread, &result), 0);
    return result;
}

static char trace[256];
static size_t trace_length;

void append_trace(intptr_t letter)
{
    CHECK(trace_length < sizeof trace - 1);
    trace[trace_length++] = (char)letter;
}

void check_trace(const char *file, int line, const char *expected)
{
    trace[trace_length] = '\0';
    trace_length = 0;
    if (strcmp(trace, expected) != 0)
        test_fail(file, line, "the trace is \"%s\", expected \"%s\"", trace, expected);
}

struct pair open_tcp_pair(void)
{
    struct sockaddr_in address;
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address);
    struct pair pair = {.peer = connect_to(&address)};

    pair.local = st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US);
    CHECK(pair.local);
    CHECK_EQ(st_netfd_close(listener), 0);
    return pair;
}

static struct pair wrap_pair(st_netfd_t (*wrap)(int), const int fds[2])
{
    const struct pair pair = {wrap(fds[0]), wrap(fds[1])};

    CHECK(pair.local && pair.peer);
    return pair;
}

struct pair open_unix_pair(int type)
{
    int fds[2];

    CHECK_EQ(socketpair(AF_UNIX, type, 0, fds), 0);
    return wrap_pair(st_netfd_open_socket, fds);
}

struct pair open_pipe_pair(void)
{
    int fds[2];

    CHECK_EQ(pipe(fds), 0);
    return wrap_pair(st_netfd_open, fds);
}

void close_pair(struct pair pair)
{
    CHECK_EQ(st_netfd_close(pair.local), 0);
    CHECK_EQ(st_netfd_close(pair.peer), 0);
}

st_netfd_t open_socket(int type)
{
    st_netfd_t fd = st_netfd_open_socket(socket(AF_INET, type, 0));

    CHECK(fd);
    return fd;
}

st_netfd_t open_bound_socket(int type, struct sockaddr_in *address)
{
    st_netfd_t fd = open_socket(type);
    const int osfd = st_netfd_fileno(fd);
    socklen_t size = sizeof *address;

    *address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    CHECK_EQ(bind(osfd, (struct sockaddr *)address, size), 0);
    CHECK_EQ(getsockname(osfd, (struct sockaddr *)address, &size), 0);
    if (type == SOCK_STREAM)
        CHECK_EQ(listen(osfd, SOMAXCONN), 0);
    return fd;
}

st_netfd_t connect_to(const struct sockaddr_in *address)
{
    st_netfd_t fd = open_socket(SOCK_STREAM);

    CHECK_EQ(st_connect(fd, (const struct sockaddr *)address, sizeof *address, TEST_TIMEOUT_US), 0);
    return fd;
}

void write_string(st_netfd_t fd, const char *text)
{
    CHECK_EQ(st_write(fd, text, strlen(text), ST_UTIME_NO_WAIT), strlen(text));
}

size_t fill_send_buffer(st_netfd_t fd)
{
    static const char block[4096];
    size_t total = 0;

    for (ssize_t sent; (sent = write(st_netfd_fileno(fd), block, sizeof block)) > 0;)
        total += (size_t)sent;
    CHECK_EQ(errno, EAGAIN);
    return total;
}

void discard_bytes(st_netfd_t fd, size_t size)
{
    char block[4096];

    while (size > 0) {
        const ssize_t received_size =
            st_read(fd, block, size < sizeof block ? size : sizeof block, TEST_TIMEOUT_US);

        CHECK_OP(received_size, >, 0);
        size -= (size_t)received_size;
    }
}

void block_until(st_netfd_t fd, short events)
{
    struct pollfd pollfd = {.fd = st_netfd_fileno(fd), .events = events};

    CHECK_EQ(poll(&pollfd, 1, TEST_TIMEOUT_US / MILLISECOND), 1);
}

struct child_result run_in_child(void (*body)(void))
{
    FILE *const errors = tmpfile();
    struct child_result child_result;

    CHECK(errors);
    fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
        CHECK_EQ(dup2(fileno(errors), STDERR_FILENO), STDERR_FILENO);
        CHECK_EQ(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}), 0);
        body();
        _exit(EXIT_SUCCESS);
    }
    child_result.status = wait_for_child(child);
    CHECK_EQ(fseek(errors, 0, SEEK_SET), 0);
    child_result.errors[fread(child_result.errors, 1, sizeof child_result.errors - 1, errors)] =
        '\0';
    fclose(errors);
    return child_result;
}

int wait_for_child(pid_t child)
{
    int status;

    CHECK_OP(child, >, 0);
    CHECK_EQ(waitpid(child, &status, 0), child);
    return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

static int64_t read_clock(clockid_t clock)
{
    struct timespec now;

    CHECK_EQ(clock_gettime(clock, &now), 0);
    return now.tv_sec * SECOND + now.tv_nsec / 1000;
}

int64_t get_monotonic_time(void)
{
    return read_clock(CLOCK_MONOTONIC);
}

int64_t get_cpu_time(void)
{
    return read_clock(CLOCK_PROCESS_CPUTIME_ID);
}

void busy_wait(int64_t microseconds)
{
    const int64_t end = get_monotonic_time() + microseconds;

    while (get_monotonic_time() < end)
        continue;
}

void check_vp_is_idle(void)
{
    const int64_t duration = 100 * MILLISECOND;

    /* The first sleep pays for one-off work, such as an emulator's translation. */
    CHECK_EQ(st_usleep(duration / 10), 0);
    const int64_t before = get_cpu_time();
    CHECK_EQ(st_usleep(duration), 0);
    CHECK_OP(get_cpu_time() - before, <, duration / 8);
}

static int count_entries(const char *path)
{
    DIR *const directory = opendir(path);
    int count = 0;

    CHECK(directory);
    for (const struct dirent *entry; (entry = readdir(directory));)
        count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

int count_descriptors(void)
{
    return count_entries("/proc/self/fd") - 1; /* less the one that reads the list */
}

int count_os_threads(void)
{
    return count_entries("/proc/self/task");
}

int count_mappings(void)
{
    FILE *const maps = fopen("/proc/self/maps", "re");
    int count = 0;

    CHECK(maps);
    for (int c; (c = getc(maps)) != EOF;)
        count += c == '\n';
    fclose(maps);
    return count;
}

long get_resident_size(void)
{
    FILE *const statm = fopen("/proc/self/statm", "re");
    char text[32];

    CHECK(statm);
    CHECK_EQ(fscanf(statm, "%*s %31s", text), 1);
    fclose(statm);
    return strtol(text, nullptr, 10) * sysconf(_SC_PAGESIZE);
}

[[gnu::weak]] void init_asan(void) __asm__("__asan_init");
[[gnu::weak]] void init_tsan(void) __asm__("__tsan_init");

bool is_instrumented(void)
{
    const char *const emulator = getenv("EMULATOR");

    return init_asan || init_tsan || (emulator && *emulator);
}

uint64_t get_random_below(uint64_t *seed, uint64_t bound)
{
    /* SplitMix64, for which neighbouring seeds are as good as any. */
    uint64_t bits = *seed += 0x9e3779b97f4a7c15;

    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) % bound;
}
