/* At a limit, a server leaves clients in the listen backlog and its handlers keep working. */
#include "core/libc.h"
#include "net.h"

#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

constexpr int CLIENT_COUNT = 400;

static char address[ST_ADDRESS_TEXT_SIZE];
static atomic_int last_error, handler_count;
static int file_count;

/* Holds `file_count` files and a heap block from its request until the client closes. */
static void serve_with_resources(st_stream_t stream, void *)
{
    int files[3] = {-1, -1, -1};
    char byte;

    handler_count++;
    if (st_stream_read(stream, &byte, 1, ST_UTIME_NO_TIMEOUT) != 1)
        return;

    void *volatile block = malloc(32 * KIB);

    CHECK(block);
    for (int i = 0; i < file_count; i++)
        CHECK((files[i] = open("/dev/null", O_RDONLY)) >= 0);
    write_text(stream, "ok");
    st_stream_read(stream, &byte, 1, ST_UTIME_NO_TIMEOUT);
    for (int i = 0; i < file_count; i++)
        close(files[i]);
    free(block);
}

static void record_error(int error, void *)
{
    last_error = error;
}

static void set_soft_limit(int resource, rlim_t value)
{
    struct rlimit limit;

    OK(getrlimit(resource, &limit));
    limit.rlim_cur = value;
    OK(setrlimit(resource, &limit));
}

/* The client process: connects all clients, and sends requests once `start_fd` is readable. */
static void run_clients(int start_fd)
{
    st_stream_t clients[CLIENT_COUNT];
    char byte;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    OK(st_init());
    CHECK_EQ(read(start_fd, address, sizeof address), sizeof address);
    for (int i = 0; i < CLIENT_COUNT; i++)
        clients[i] = dial_or_fail(address);
    CHECK_EQ(read(start_fd, &byte, 1), 1);
    for (int i = 0; i < CLIENT_COUNT; i++)
        write_and_flush(clients[i], "x");
    st_usleep(50 * MILLISECOND); /* so that all accepted handlers hold their resources at once */
    for (int i = 0; i < CLIENT_COUNT; i++)
        OK(st_stream_shutdown(clients[i], TEST_TIMEOUT_US));
    for (int i = 0; i < CLIENT_COUNT; i++)
        expect_text(clients[i], "ok");
    _exit(0);
}

static rlim_t get_address_space_size(void)
{
    FILE *const file = fopen("/proc/self/statm", "re");
    char line[128];

    CHECK(file && fgets(line, sizeof line, file));
    fclose(file);
    return strtoul(line, nullptr, 10) * (rlim_t)sysconf(_SC_PAGESIZE);
}

/* Lowers the limit while the server runs. `reserve` is -1 for the default. */
static void check_overload(int resource, int vp_count, int reserve)
{
    int start_pipe[2], status;

    OK(pipe(start_pipe));

    const pid_t child = fork();

    CHECK(child >= 0);
    if (child == 0)
        run_clients(start_pipe[0]);
    OK(st_init());

    st_server_t server =
        st_server_start(listen_on_loopback(ST_REUSEPORT, address),
                        &(struct st_server_options){serve_with_resources, .vps = vp_count,
                                                    .on_error = record_error});

    CHECK(server);
    file_count = reserve < 0 ? 1 : reserve;
    if (reserve >= 0)
        OK(st_server_reserve_descriptors(server, reserve));
    st_usleep(20 * MILLISECOND);
    set_soft_limit(resource, resource == RLIMIT_NOFILE ? 200 : get_address_space_size() + 32 * MIB);
    CHECK_EQ(write(start_pipe[1], address, sizeof address), sizeof address);
    WAIT_UNTIL(last_error != 0);
    CHECK_EQ(last_error, resource == RLIMIT_NOFILE ? EMFILE : ENOMEM);
    if (resource == RLIMIT_NOFILE && vp_count == 1)
        WAIT_UNTIL(handler_count > 160 / (1 + file_count));
    CHECK_EQ(write(start_pipe[1], "x", 1), 1);
    WAIT_UNTIL(waitpid(child, &status, WNOHANG) == child);
    CHECK_EQ(status, 0);
    OK(st_server_stop(server, TEST_TIMEOUT_US));
}

BARE_TEST(every_handler_can_open_a_file_at_the_descriptor_limit)
{
    check_overload(RLIMIT_NOFILE, 1, -1);
}

BARE_TEST(several_vps_share_the_descriptor_headroom)
{
    check_overload(RLIMIT_NOFILE, 3, -1);
}

BARE_TEST(an_explicit_descriptor_reserve_is_kept)
{
    check_overload(RLIMIT_NOFILE, 1, 3);
}

BARE_TEST(a_reserve_of_zero_uses_nearly_all_descriptors)
{
    check_overload(RLIMIT_NOFILE, 1, 0);
}

BARE_TEST(every_handler_can_allocate_at_the_address_space_limit)
{
    if (is_instrumented())
        test_skip("needs a process whose address space can be limited");
    check_overload(RLIMIT_AS, 1, -1);
}

static void write_greeting(st_stream_t stream, void *)
{
    write_text(stream, "hello");
}

static void expect_greeting(void)
{
    st_stream_t client = dial_or_fail(address);

    expect_text(client, "hello");
    OK(st_stream_close(client, TEST_TIMEOUT_US));
}

static int (*real_accept4)(int, struct sockaddr *, socklen_t *, int);
static const int transient_errors[] = {ECONNABORTED, ENETDOWN, EPROTO,       ENOPROTOOPT,
                                       EHOSTDOWN,    ENONET,   EHOSTUNREACH, EOPNOTSUPP,
                                       ENETUNREACH,  EINTR};
static int injected_count;

static int inject_accept_error(int fd, struct sockaddr *peer, socklen_t *size, int flags)
{
    if (injected_count == COUNT(transient_errors))
        return real_accept4(fd, peer, size, flags);
    errno = transient_errors[injected_count++];
    return -1;
}

TEST(transient_accept_errors_are_retried_and_not_reported)
{
    real_accept4 = st__libc.accept4;
    st__libc.accept4 = inject_accept_error;

    st_server_t server =
        st_server_start(listen_on_loopback(0, address),
                        &(struct st_server_options){write_greeting, .on_error = record_error});

    expect_greeting();
    CHECK_EQ(injected_count, COUNT(transient_errors));
    CHECK_EQ(last_error, 0);
    CHECK_FAILS(st_server_reserve_descriptors(server, -1), EINVAL);
    OK(st_server_stop(server, TEST_TIMEOUT_US));
}

TEST(several_vps_serve_a_reused_port_after_a_change_of_user)
{
    st_netfd_t listener = listen_on_loopback(ST_REUSEPORT, address);

    if (geteuid() != 0 || seteuid(65534) < 0)
        test_skip("needs root");

    st_server_t server =
        st_server_start(listener, &(struct st_server_options){write_greeting, .vps = 3});

    CHECK(server);
    for (int i = 0; i < 16; i++)
        expect_greeting();
    OK(st_server_stop(server, TEST_TIMEOUT_US));
    OK(seteuid(0));
}
