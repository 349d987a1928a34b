/* Waits on descriptors for which epoll and the I/O calls disagree. */
#include "../support.h"

#include <signal.h>
#include <sys/ioctl.h>

constexpr st_utime_t TIMEOUT_US = 200 * MILLISECOND;

/* SOF_TIMESTAMPING_TX_SOFTWARE | SOF_TIMESTAMPING_SOFTWARE. musl has no kernel headers. */
constexpr int SEND_TIMESTAMP_FLAGS = 1 << 1 | 1 << 4;

static char buffer[256];

static void set_option(st_netfd_t fd, int level, int name, int value)
{
    if (setsockopt(st_netfd_fileno(fd), level, name, &value, sizeof value) < 0)
        test_skip("needs a socket option that this system lacks");
}

static unsigned long long count_polls(void)
{
    st_stats_t stats;

    CHECK_EQ(st_get_stats(&stats), 0);
    return stats.polls;
}

static void check_read_times_out_without_spinning(st_netfd_t fd)
{
    const unsigned long long poll_count = count_polls();
    const int64_t start = get_monotonic_time();

    CHECK_FAILS(st_read(fd, buffer, sizeof buffer, TIMEOUT_US), ETIME);
    CHECK_OP(get_monotonic_time() - start, >=, TIMEOUT_US);
    CHECK_OP(count_polls() - poll_count, <, 200);
}

/* Leaves `pair.local` registered with epoll, and with a short read as its last. */
static void make_short_read(struct pair pair)
{
    CHECK_FAILS(st_read(pair.local, buffer, sizeof buffer, 1), ETIME);
    write_string(pair.peer, "x");
    CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, TEST_TIMEOUT_US), 1);
}

static void *write_periodically(void *fd)
{
    while (st_usleep(TIMEOUT_US / 10) == 0)
        write_string(fd, "x");
    return nullptr;
}

TEST(entries_in_the_error_queue_neither_end_nor_extend_a_read)
{
    const struct pair pair = open_tcp_pair();

    make_short_read(pair);
    set_option(pair.local, SOL_SOCKET, SO_TIMESTAMPING, SEND_TIMESTAMP_FLAGS);

    st_thread_t writer = spawn(write_periodically, pair.local);

    check_read_times_out_without_spinning(pair.local);
    st_thread_interrupt(writer);
    join(writer);
    check_read_times_out_without_spinning(pair.local);

    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    write_string(pair.peer, "y");
    CHECK_EQ(join(reader), 'y');
    write_string(pair.peer, "z");
    shutdown(st_netfd_fileno(pair.peer), SHUT_WR);
    CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, ST_UTIME_NO_TIMEOUT), 1);
    CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, ST_UTIME_NO_TIMEOUT), 0);
}

TEST(a_datagram_socket_that_is_shut_down_times_out)
{
    for (int how = SHUT_RD; how <= SHUT_RDWR; how++) {
        st_netfd_t fd = open_bound_socket(SOCK_DGRAM, &(struct sockaddr_in){});

        shutdown(st_netfd_fileno(fd), how);
        check_read_times_out_without_spinning(fd);
    }
}

static void check_read_below_rcvlowat(struct pair pair, st_utime_t timeout)
{
    int size = 0;

    set_option(pair.local, SOL_SOCKET, SO_RCVLOWAT, 64);
    write_string(pair.peer, "abc");
    while (size == 0)
        CHECK_EQ(ioctl(st_netfd_fileno(pair.local), FIONREAD, &size), 0);
    CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, timeout), 3);
}

TEST(a_read_returns_queued_data_below_rcvlowat)
{
    const struct pair pair = open_tcp_pair();

    make_short_read(pair);
    check_read_below_rcvlowat(pair, ST_UTIME_NO_TIMEOUT);
    check_read_below_rcvlowat(pair, ST_UTIME_NO_TIMEOUT);
}

TEST(a_read_does_not_time_out_with_data_below_a_newly_raised_rcvlowat)
{
    const struct pair pair = open_tcp_pair();

    make_short_read(pair);
    make_short_read(pair);
    check_read_below_rcvlowat(pair, TIMEOUT_US);
}

static void replace_file(st_netfd_t fd, st_netfd_t replacement)
{
    CHECK_OP(dup2(st_netfd_fileno(replacement), st_netfd_fileno(fd)), >=, 0);
}

TEST(a_netfd_follows_its_number_to_another_file)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    const struct pair replacements[] = {open_tcp_pair(), open_pipe_pair(),
                                        open_unix_pair(SOCK_STREAM)};

    make_short_read(pair);
    for (int i = 0; i < COUNT(replacements); i++) {
        replace_file(pair.local, replacements[i].local);

        st_thread_t reader = spawn_and_run(read_byte, pair.local);

        write_string(replacements[i].peer, "y");
        CHECK_EQ(join(reader), 'y');
    }
}

TEST(a_poll_ignores_the_file_that_the_number_had_before)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM), replacement = open_unix_pair(SOCK_STREAM);

    make_short_read(pair);
    CHECK_OP(dup(st_netfd_fileno(pair.local)), >=, 0);
    replace_file(pair.local, replacement.local);
    write_string(pair.peer, "x");
    CHECK_FAILS(st_netfd_poll(pair.local, POLLIN, MILLISECOND), ETIME);
    write_string(replacement.peer, "y");
    CHECK_EQ(st_netfd_poll(pair.local, POLLIN, ST_UTIME_NO_TIMEOUT), 0);
}

static void *read_byte_with_timeout(void *fd)
{
    return encode_result(st_read(fd, buffer, 1, 5 * TIMEOUT_US));
}

TEST(a_descriptor_that_becomes_ready_while_the_process_is_stopped_does_not_time_out)
{
    const struct pair data = open_unix_pair(SOCK_STREAM), control = open_unix_pair(SOCK_STREAM);
    const pid_t child = fork();

    if (child == 0) {
        st_thread_t reader = spawn_and_run(read_byte_with_timeout, data.local);

        write_string(control.peer, "x");
        _exit(join(reader) != 1);
    }
    CHECK_EQ((intptr_t)read_byte(control.local), 'x');
    st_usleep(20 * MILLISECOND); /* so that the child is most likely in epoll_wait() */
    kill(child, SIGSTOP);
    st_usleep(20 * MILLISECOND);
    write_string(data.peer, "x");
    st_usleep(6 * TIMEOUT_US);
    kill(child, SIGCONT);
    CHECK_EQ(wait_for_child(child), 0);
}

static void *time_out_then_trace(void *letter)
{
    st_cond_t cond = st_cond_new();

    CHECK_FAILS(st_cond_timedwait(cond, SECOND), ETIME);
    st_cond_destroy(cond);
    return trace_letter(letter);
}

TEST(a_long_timeout_expires_before_a_later_sleep_of_the_same_length)
{
    st_thread_t waiter = spawn_and_run(time_out_then_trace, AS_POINTER('t'));

    st_usleep(SECOND);
    CHECK_TRACE("t");
    join(waiter);
}
