/* Threads that never need to wait starve neither timers nor I/O. */
#include "../support.h"

#include <fcntl.h>
#include <sys/resource.h>

static bool should_stop;

/* Far more calls than any budget allows. */
enum { CALL_COUNT = 5000 };

static bool should_continue(void)
{
    static int64_t deadline;

    if (!deadline)
        deadline = get_monotonic_time() + TEST_TIMEOUT_US;
    if (get_monotonic_time() > deadline)
        FAIL("the other threads starved");
    return !should_stop;
}

/* `busy_function` starts only when this thread waits, so each wake-up must compete with it. */
static void check_no_starvation(void *(*busy_function)(void *arg), void *arg, struct pair pair)
{
    st_thread_t reader = spawn_and_run(read_byte, pair.local), thread = spawn(busy_function, arg);

    CHECK_EQ(st_usleep(2 * MILLISECOND), 0);
    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
    CHECK_EQ(st_usleep(0), 0);
    should_stop = true;
    join(thread);
}

static void *yield_in_a_loop(void *unused)
{
    while (should_continue())
        st_thread_yield();
    return unused;
}

TEST(a_yield_loop_causes_no_starvation)
{
    check_no_starvation(yield_in_a_loop, nullptr, open_pipe_pair());
}

static void *sleep_zero_in_a_loop(void *unused)
{
    while (should_continue())
        CHECK_EQ(st_usleep(0), 0);
    return unused;
}

TEST(a_loop_of_zero_sleeps_causes_no_starvation)
{
    check_no_starvation(sleep_zero_in_a_loop, nullptr, open_pipe_pair());
}

static void *signal_and_wait_in_a_loop(void *cond)
{
    while (should_continue()) {
        st_cond_signal(cond);
        CHECK_EQ(st_cond_wait(cond), 0);
    }
    return encode_result(st_cond_signal(cond));
}

TEST(two_threads_that_signal_each_other_cause_no_starvation)
{
    st_cond_t cond = st_cond_new();
    st_thread_t partner = spawn_and_run(signal_and_wait_in_a_loop, cond);

    check_no_starvation(signal_and_wait_in_a_loop, cond, open_pipe_pair());
    join(partner);
    CHECK_EQ(st_cond_destroy(cond), 0);
}

static void *create_and_join_in_a_loop(void *unused)
{
    while (should_continue())
        join(spawn(return_argument, nullptr));
    return unused;
}

TEST(a_loop_of_creates_and_joins_causes_no_starvation)
{
    check_no_starvation(create_and_join_in_a_loop, nullptr, open_pipe_pair());
}

static void *create_next_thread(void *unused)
{
    if (should_continue())
        CHECK(st_thread_create(create_next_thread, nullptr, 0, 0));
    return unused;
}

TEST(threads_that_each_create_the_next_and_exit_cause_no_starvation)
{
    check_no_starvation(create_next_thread, nullptr, open_pipe_pair());
}

static void *read_own_writes(void *arg)
{
    const struct pair *const pair = arg;

    while (should_continue()) {
        write_string(pair->peer, "x");
        CHECK_EQ(read_byte(pair->local), 'x');
    }
    return nullptr;
}

TEST(a_reader_whose_socket_is_always_ready_causes_no_starvation)
{
    struct pair busy = open_unix_pair(SOCK_STREAM);

    check_no_starvation(read_own_writes, &busy, open_pipe_pair());
}

static void *receive_own_datagrams(void *arg)
{
    const struct pair *const pair = arg;

    for (char byte; should_continue();) {
        write_string(pair->peer, "x");
        CHECK_EQ(st_recvfrom(pair->local, &byte, 1, nullptr, nullptr, ST_UTIME_NO_TIMEOUT), 1);
    }
    return nullptr;
}

TEST(a_receiver_that_always_finds_a_datagram_causes_no_starvation)
{
    struct pair busy = open_unix_pair(SOCK_DGRAM);

    check_no_starvation(receive_own_datagrams, &busy, open_pipe_pair());
}

static void *poll_in_a_loop(void *writable)
{
    while (should_continue())
        CHECK_EQ(st_netfd_poll(writable, POLLOUT, ST_UTIME_NO_TIMEOUT), 0);
    return nullptr;
}

TEST(polling_a_netfd_that_is_always_ready_causes_no_starvation)
{
    check_no_starvation(poll_in_a_loop, open_pipe_pair().peer, open_pipe_pair());
}

static void *poll_raw_in_a_loop(void *writable)
{
    struct pollfd pollfd = {.fd = st_netfd_fileno(writable), .events = POLLOUT};

    while (should_continue())
        CHECK_EQ(st_poll(&pollfd, 1, ST_UTIME_NO_TIMEOUT), 1);
    return nullptr;
}

TEST(polling_a_descriptor_that_is_always_ready_causes_no_starvation)
{
    check_no_starvation(poll_raw_in_a_loop, open_pipe_pair().peer, open_pipe_pair());
}

static void *retry_accept(void *listener)
{
    while (should_continue())
        CHECK_NULL(st_accept(listener, nullptr, nullptr, ST_UTIME_NO_TIMEOUT), EMFILE);
    return nullptr;
}

TEST(an_accept_loop_retrying_on_emfile_causes_no_starvation)
{
    struct sockaddr_in address;
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address);
    const struct pair pair = open_pipe_pair();
    struct rlimit limit;

    connect_to(&address);
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max}), 0);
    check_no_starvation(retry_accept, listener, pair);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK(st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US));
}

TEST(a_write_that_fits_and_a_ready_read_with_a_zero_timeout_never_switch)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    char buffer[8];

    spawn(trace_letter, AS_POINTER('!'));
    for (int i = 0; i < CALL_COUNT; i++) {
        CHECK_EQ(st_write(pair.peer, "x", 1, TEST_TIMEOUT_US), 1);
        CHECK_EQ(st_writev(pair.peer, &(struct iovec){"y", 1}, 1, ST_UTIME_NO_TIMEOUT), 1);
        CHECK_EQ(st_sendto(pair.peer, "z", 1, nullptr, 0, TEST_TIMEOUT_US), 1);
        CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, ST_UTIME_NO_WAIT), 3);
    }
    CHECK_TRACE("");
}

TEST(a_ready_poll_lets_runnable_threads_run_first)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    struct pollfd pollfd = {.fd = st_netfd_fileno(pair.local), .events = POLLOUT};

    spawn(trace_letter, AS_POINTER('a'));
    CHECK_EQ(st_poll(&pollfd, 1, ST_UTIME_NO_WAIT), 1);
    CHECK_TRACE("a");
    spawn(trace_letter, AS_POINTER('b'));
    CHECK_EQ(st_netfd_poll(pair.local, POLLOUT, ST_UTIME_NO_WAIT), 0);
    CHECK_TRACE("b");
}

static char read_buffer;

static void *check_buffer_is_unwritten(void *unused)
{
    CHECK_EQ(read_buffer, 0);
    should_stop = true;
    return unused;
}

TEST(a_busy_reader_yields_before_it_reads_not_after)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);

    spawn(check_buffer_is_unwritten, nullptr);
    while (should_continue()) {
        write_string(pair.peer, "x");
        read_buffer = 0;
        CHECK_EQ(st_read(pair.local, &read_buffer, 1, ST_UTIME_NO_TIMEOUT), 1);
    }
}

static int long_slice_count;

static void *run_long_time_slices(void *unused)
{
    CHECK_EQ(st_usleep(1), 0);
    for (; !should_stop; long_slice_count++) {
        busy_wait(2 * MILLISECOND);
        st_thread_yield();
    }
    return unused;
}

TEST(a_timer_is_delayed_by_few_long_time_slices)
{
    st_thread_t busy_function = spawn(run_long_time_slices, nullptr);

    for (int i = 0; i < 8; i++) {
        long_slice_count = 0;
        CHECK_EQ(st_usleep(3 * MILLISECOND), 0);
        CHECK_OP(long_slice_count, <=, 4);
    }
    should_stop = true;
    join(busy_function);
}

static int slow_read_count;

static void *read_slowly(void *zeros)
{
    for (slow_read_count = 0; !should_stop; slow_read_count++) {
        busy_wait(10);
        CHECK_EQ(read_byte(zeros), 0);
    }
    return nullptr;
}

/* After short time slices the scheduler reads the clock less often. */
TEST(a_busy_reader_delays_a_timer_little_even_after_short_time_slices)
{
    st_netfd_t zeros = st_open("/dev/zero", O_RDONLY, 0);

    for (int i = 0; i < 8; i++) {
        for (int yield_count = 0; yield_count < 1000 + 9 * i; yield_count++)
            st_thread_yield();
        should_stop = false;

        st_thread_t busy_function = spawn(read_slowly, zeros);

        CHECK_EQ(st_usleep(1), 0);
        CHECK_OP(slow_read_count, <, 200);
        should_stop = true;
        join(busy_function);
    }
}

TEST(an_interrupt_ends_a_loop_of_polls_that_are_always_ready)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    struct pollfd writable = {st_netfd_fileno(pair.local), POLLOUT, 0};
    int call_count = 0;

    st_thread_interrupt(st_thread_self());
    while (st_netfd_poll(pair.local, POLLOUT, ST_UTIME_NO_TIMEOUT) == 0)
        CHECK_OP(++call_count, <, 1000);
    CHECK_EQ(errno, EINTR);
    st_thread_interrupt(st_thread_self());
    while (st_poll(&writable, 1, ST_UTIME_NO_TIMEOUT) == 1)
        CHECK_OP(++call_count, <, 1000);
    CHECK_EQ(errno, EINTR);
    close_pair(pair);
}
