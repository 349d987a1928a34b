/* Interrupts, timeouts and OS signals, against every call that can block. */
#include "../support.h"

#include <signal.h>
#include <sys/time.h>

/* In the order of make_blocking_call()'s cases. Those from USLEEP on take a timeout. */
enum call {
    JOIN,
    LOCK,
    COND_WAIT,
    SLEEP,
    USLEEP,
    COND_TIMEDWAIT,
    POLL,
    NETFD_POLL,
    ACCEPT,
    READ,
    READV,
    READ_FULLY,
    READ_RESID,
    READV_RESID,
    RECVFROM,
    RECVMSG,
    WRITE,
    WRITEV,
    WRITE_RESID,
    WRITEV_RESID,
    SENDTO,
    SENDMSG,
    CALL_COUNT
};

/* Objects that never become ready. */
static st_thread_t mutex_owner;
static st_mutex_t locked_mutex;
static st_cond_t unsignaled_cond;
static st_netfd_t listener, blocked_socket;

static void *hold_mutex(void *unused)
{
    CHECK_EQ(st_mutex_lock(locked_mutex), 0);
    st_sleep(-1);
    return unused;
}

static void create_blocking_objects(void)
{
    struct sockaddr_in address;

    locked_mutex = st_mutex_new();
    unsignaled_cond = st_cond_new();
    mutex_owner = spawn_and_run(hold_mutex, nullptr);
    listener = open_bound_socket(SOCK_STREAM, &address);
    blocked_socket = open_unix_pair(SOCK_STREAM).local;
    fill_send_buffer(blocked_socket);
}

static ssize_t make_blocking_call(enum call call, st_utime_t timeout)
{
    char byte = 0;
    size_t size = 1;
    int count = 1;
    struct iovec vector = {&byte, 1}, *remaining = &vector;
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    struct pollfd pollfd = {.fd = st_netfd_fileno(blocked_socket), .events = POLLIN | POLLOUT};

    /* clang-format off */
    switch (call) {
    case JOIN:           return st_thread_join(mutex_owner, nullptr);
    case LOCK:           return st_mutex_lock(locked_mutex);
    case COND_WAIT:      return st_cond_wait(unsignaled_cond);
    case SLEEP:          return st_sleep(-1);
    case USLEEP:         return st_usleep(timeout);
    case COND_TIMEDWAIT: return st_cond_timedwait(unsignaled_cond, timeout);
    case POLL:           return st_poll(&pollfd, 1, timeout);
    case NETFD_POLL:     return st_netfd_poll(blocked_socket, POLLIN | POLLOUT, timeout);
    case ACCEPT:         return st_accept(listener, nullptr, nullptr, timeout) ? 0 : -1;
    case READ:           return st_read(blocked_socket, &byte, 1, timeout);
    case READV:          return st_readv(blocked_socket, &vector, 1, timeout);
    case READ_FULLY:     return st_read_fully(blocked_socket, &byte, 1, timeout);
    case READ_RESID:     return st_read_resid(blocked_socket, &byte, &size, timeout);
    case READV_RESID:    return st_readv_resid(blocked_socket, &remaining, &count, timeout);
    case RECVFROM:       return st_recvfrom(blocked_socket, &byte, 1, nullptr, nullptr, timeout);
    case RECVMSG:        return st_recvmsg(blocked_socket, &message, 0, timeout);
    case WRITE:          return st_write(blocked_socket, &byte, 1, timeout);
    case WRITEV:         return st_writev(blocked_socket, &vector, 1, timeout);
    case WRITE_RESID:    return st_write_resid(blocked_socket, &byte, &size, timeout);
    case WRITEV_RESID:   return st_writev_resid(blocked_socket, &remaining, &count, timeout);
    case SENDTO:         return st_sendto(blocked_socket, &byte, 1, nullptr, 0, timeout);
    case SENDMSG:        return st_sendmsg(blocked_socket, &message, 0, timeout);
    default:             FAIL("there is no call %d", call);
    }
    /* clang-format on */
}

static void expect_result(enum call call, st_utime_t timeout, int expected)
{
    const intptr_t result = (intptr_t)encode_result(make_blocking_call(call, timeout));

    if (result != expected)
        FAIL("call %d with timeout %llu returned %jd, expected %d", call, timeout, (intmax_t)result,
             expected);
}

static void *expect_one_interrupt(void *call)
{
    expect_result((enum call)(intptr_t)call, ST_UTIME_NO_TIMEOUT, -EINTR);
    CHECK_EQ(st_usleep(1), 0);
    return trace_letter(AS_POINTER('i'));
}

static void expect_timeouts(st_utime_t timeout)
{
    for (enum call call = USLEEP; call < CALL_COUNT; call++) {
        const int64_t start = get_monotonic_time();

        expect_result(call, timeout, call == USLEEP || call == POLL ? 0 : -ETIME);
        CHECK_OP(get_monotonic_time() - start, >=, timeout);
    }
}

TEST(an_interrupt_ends_every_kind_of_wait_without_switching)
{
    create_blocking_objects();
    for (enum call call = 0; call < CALL_COUNT; call++) {
        st_thread_t thread = spawn_and_run(expect_one_interrupt, AS_POINTER(call));

        st_thread_interrupt(thread);
        CHECK_TRACE("");
        join(thread);
        CHECK_TRACE("i");
    }
    CHECK_EQ(st_netfd_close(blocked_socket), 0);
    CHECK_EQ(st_netfd_close(listener), 0);
    CHECK_EQ(st_cond_destroy(unsignaled_cond), 0);
}

TEST(a_pending_interrupt_is_consumed_once_by_every_kind_of_wait)
{
    create_blocking_objects();
    for (enum call call = 0; call < CALL_COUNT; call++) {
        st_thread_interrupt(st_thread_self());
        st_thread_interrupt(st_thread_self());
        expect_one_interrupt(AS_POINTER(call));
    }
}

TEST(a_pending_interrupt_takes_precedence_over_a_zero_timeout)
{
    create_blocking_objects();
    for (enum call call = USLEEP; call < CALL_COUNT; call++) {
        st_thread_interrupt(st_thread_self());
        expect_result(call, ST_UTIME_NO_WAIT, -EINTR);
    }
}

TEST(every_timed_wait_lasts_its_timeout)
{
    create_blocking_objects();
    expect_timeouts(ST_UTIME_NO_WAIT);
    expect_timeouts(2 * MILLISECOND);
    CHECK_EQ(st_netfd_close(blocked_socket), 0);
}

static volatile sig_atomic_t last_signal;

static void record_signal(int number)
{
    last_signal = number;
}

TEST(os_signals_neither_fail_nor_shorten_a_wait)
{
    const struct sigaction without_restart = {.sa_handler = record_signal};
    const struct itimerval periodic = {{0, 500}, {0, 500}}, disarmed = {{0, 0}, {0, 0}};

    create_blocking_objects();
    CHECK_EQ(sigaction(SIGALRM, &without_restart, nullptr), 0);
    CHECK_EQ(setitimer(ITIMER_REAL, &periodic, nullptr), 0);
    expect_timeouts(5 * MILLISECOND);
    CHECK_EQ(setitimer(ITIMER_REAL, &disarmed, nullptr), 0);
    CHECK_EQ(last_signal, SIGALRM);
}

TEST(a_thread_can_be_interrupted_before_it_starts)
{
    st_thread_t thread = spawn(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));

    st_thread_interrupt(thread);
    CHECK_EQ(join(thread), -EINTR);
}

TEST(interrupting_a_zombie_does_nothing)
{
    st_thread_t zombie = spawn_and_run(return_argument, AS_POINTER(3));

    st_thread_interrupt(zombie);
    st_thread_yield();
    CHECK_EQ(join(zombie), 3);
    CHECK_EQ(join(spawn(sleep_for, AS_POINTER(1))), 0);
}

TEST(a_pending_interrupt_is_discarded_at_thread_exit)
{
    st_thread_t thread = spawn(return_argument, nullptr);

    st_thread_interrupt(thread);
    join(thread);
    CHECK_EQ(join(spawn(sleep_for, AS_POINTER(1))), 0);
}

TEST(an_interrupted_join_can_be_repeated)
{
    st_thread_t thread = spawn(return_argument, AS_POINTER(4));

    st_thread_interrupt(st_thread_self());
    CHECK_FAILS(st_thread_join(thread, nullptr), EINTR);
    CHECK_EQ(join(thread), 4);
}

TEST(calls_that_need_not_wait_leave_an_interrupt_pending)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t thread = spawn(return_argument, nullptr);
    char buffer[8];

    st_thread_interrupt(st_thread_self());
    st_thread_yield();
    join(thread);

    /* Often enough to use up any budget. Each read is short, so the next may expect to wait. */
    for (int i = 0; i < 2000; i++) {
        CHECK_EQ(st_write(pair.peer, "x", 1, TEST_TIMEOUT_US), 1);
        CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, TEST_TIMEOUT_US), 1);
    }
    CHECK_FAILS(st_read(pair.local, buffer, sizeof buffer, TEST_TIMEOUT_US), EINTR);
}

TEST(a_pending_interrupt_fails_a_poll_that_is_ready)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    struct pollfd pollfd = {.fd = st_netfd_fileno(pair.local), .events = POLLOUT};

    st_thread_interrupt(st_thread_self());
    CHECK_FAILS(st_poll(&pollfd, 1, TEST_TIMEOUT_US), EINTR);
    st_thread_interrupt(st_thread_self());
    CHECK_FAILS(st_netfd_poll(pair.local, POLLOUT, TEST_TIMEOUT_US), EINTR);
    CHECK_EQ(st_usleep(1), 0);
}

static void *read_until_interrupted(void *fd)
{
    char byte;

    while (st_read(fd, &byte, 1, TEST_TIMEOUT_US) == 1)
        continue;
    CHECK_EQ(errno, EINTR);
    return sleep_for(AS_POINTER(1));
}

TEST(an_interrupt_during_the_yield_of_a_ready_read_fails_that_read)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    char byte;

    fill_send_buffer(pair.peer);

    st_thread_t reader = spawn_and_run(read_until_interrupted, pair.local);

    st_thread_interrupt(reader);
    CHECK_EQ(join(reader), 0);
    CHECK_EQ(st_read(pair.local, &byte, 1, ST_UTIME_NO_WAIT), 1);
}

static void *yield_then_sleep(void *)
{
    CHECK_EQ(st_usleep(0), 0);
    append_trace('s');
    st_thread_yield();
    return sleep_for(AS_POINTER(TEST_TIMEOUT_US));
}

TEST(an_interrupt_during_a_yield_stays_pending)
{
    st_thread_t thread = spawn_and_run(yield_then_sleep, nullptr);

    st_usleep(0);
    CHECK_TRACE("s");
    st_thread_interrupt(thread);
    CHECK_EQ(join(thread), -EINTR);
}
