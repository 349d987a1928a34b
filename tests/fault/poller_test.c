/* The poller's system calls: how many it makes, and what it does without epoll_pwait2. */
#include "fault.h"

static void check_waits_without_epoll_pwait2(int error)
{
    int64_t shortest = INT64_MAX;

    fault_kernel.epoll_pwait2_error = error;
    CHECK_EQ(st_init(), 0);
    const struct pair pair = open_pipe_pair();
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    for (int i = 0; i < 200; i++) {
        const int64_t start = get_monotonic_time();

        CHECK_EQ(st_usleep(100), 0);
        const int64_t elapsed = get_monotonic_time() - start;
        shortest = elapsed < shortest ? elapsed : shortest;
    }
    CHECK_OP(shortest, >=, 100);
    CHECK_OP(shortest, <=, is_instrumented() ? 900 : 400);
    CHECK_EQ(fault_kernel.rejected_count, 1);
    CHECK_OP(fault_calls, <, 200 * 5);
    check_vp_is_idle();

    const int64_t start = get_monotonic_time();
    const pid_t writer = fork();
    if (writer == 0) {
        usleep(10 * MILLISECOND);
        write_string(pair.peer, "x");
        _exit(EXIT_SUCCESS);
    }
    CHECK_EQ(join(reader), 'x');
    CHECK_OP(get_monotonic_time() - start, <, TEST_TIMEOUT_US / 2);
    CHECK_EQ(wait_for_child(writer), 0);
}

BARE_TEST(waits_are_precise_on_a_kernel_without_epoll_pwait2)
{
    check_waits_without_epoll_pwait2(ENOSYS);
}

BARE_TEST(waits_are_precise_where_epoll_pwait2_is_forbidden)
{
    check_waits_without_epoll_pwait2(EPERM);
}

enum { REQUEST_COUNT = 500 };

static void *serve_requests(void *fd)
{
    for (char request[16];;) {
        CHECK_EQ(st_read(fd, request, sizeof request, TEST_TIMEOUT_US), 1);
        write_string(fd, "a");
    }
}

static long count_calls_for_requests(st_netfd_t fd)
{
    const long before = fault_calls;
    char reply[16];

    for (int i = 0; i < REQUEST_COUNT; i++) {
        write_string(fd, "q");
        CHECK_EQ(st_read(fd, reply, sizeof reply, TEST_TIMEOUT_US), 1);
    }
    return fault_calls - before;
}

static st_netfd_t start_server(void)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);

    spawn_and_run(serve_requests, pair.local);
    return pair.peer;
}

TEST(a_message_costs_one_send_one_poll_and_one_receive)
{
    CHECK_OP(count_calls_for_requests(start_server()), <,
             2 * REQUEST_COUNT * 3 + REQUEST_COUNT / 4);
}

static int64_t measure_min_cpu_time(st_netfd_t fd)
{
    int64_t min_time = INT64_MAX;

    for (int i = 0; i < 7; i++) {
        const int64_t start = get_cpu_time();

        count_calls_for_requests(fd);
        const int64_t elapsed = get_cpu_time() - start;
        min_time = elapsed < min_time ? elapsed : min_time;
    }
    return min_time;
}

/* A poll that visited each idle waiter would make a request tens of times slower. */
TEST(the_cost_of_a_poll_does_not_depend_on_how_many_threads_wait)
{
    st_netfd_t fd = start_server();
    const int64_t baseline = measure_min_cpu_time(fd);

    for (int i = 0; i < 400; i++) {
        st_netfd_t idle = open_unix_pair(SOCK_STREAM).local;

        for (int j = 0; j < 10; j++)
            spawn_and_run(read_byte, idle);
    }
    CHECK_OP(measure_min_cpu_time(fd), <, 4 * baseline);
}
