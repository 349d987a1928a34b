/* Stream reads where epoll and recv(2) disagree, or where another event races with a wake-up. */
#include "net.h"

#include <signal.h>
#include <sys/wait.h>

static int get_descriptor(st_stream_t stream)
{
    return st_netfd_fileno(st_stream_netfd(stream));
}

/* Registers `s.local` with epoll and makes a short read, so that its next read waits first. */
static void make_short_read(struct streams s)
{
    CHECK_FAILS(st_stream_read(s.local, &(char){0}, 1, MILLISECOND), ETIME);
    write_and_flush(s.peer, "a");
    block_until(st_stream_netfd(s.local), POLLIN);
    expect_text(s.local, "a");
}

TEST(so_rcvlowat_does_not_hide_queued_bytes)
{
    const struct streams s = open_streams(open_tcp_pair());
    const int64_t start_time = get_monotonic_time();

    OK(setsockopt(get_descriptor(s.local), SOL_SOCKET, SO_RCVLOWAT, &(int){100}, sizeof(int)));
    CHECK_FAILS(st_stream_read(s.local, &(char){0}, 1, MILLISECOND), ETIME);
    for (int i = 0; i < 3; i++) {
        write_and_flush(s.peer, "short");
        WAIT_UNTIL(recv(get_descriptor(s.local), &(char){0}, 1, MSG_PEEK) == 1);
        expect_text(s.local, "short");
    }
    CHECK_OP(get_monotonic_time() - start_time, <, TEST_TIMEOUT_US / 2);
    abort_and_close_both(s);
}

static void *write_periodically(void *stream)
{
    while (st_usleep(10 * MILLISECOND) == 0)
        write_and_flush(stream, "x");
    return nullptr;
}

TEST(entries_in_the_error_queue_neither_renew_a_timeout_nor_hide_input)
{
    /* SOF_TIMESTAMPING_TX_SOFTWARE and SOF_TIMESTAMPING_SOFTWARE; musl has no <linux/...>. */
    constexpr int TIMESTAMP_FLAGS = 1 << 1 | 1 << 4;
    const struct streams s = open_streams(open_tcp_pair());

    if (setsockopt(get_descriptor(s.local), SOL_SOCKET, SO_TIMESTAMPING, &(int){TIMESTAMP_FLAGS},
                   sizeof(int)) < 0)
        test_skip("SO_TIMESTAMPING is not supported");

    st_thread_t writer = spawn_and_run(write_periodically, s.local);

    CHECK_FAILS(st_stream_read(s.local, &(char){0}, 1, 100 * MILLISECOND), ETIME);
    st_thread_interrupt(writer);
    join(writer);

    st_thread_t reader = spawn_and_run(read_one_byte, s.local);

    check_vp_is_idle();
    write_and_flush(s.peer, "y");
    CHECK_EQ(join(reader), 1);
    abort_and_close_both(s);
}

static void *read_and_sleep(void *stream)
{
    CHECK_EQ((intptr_t)read_one_byte(stream), -EINTR);
    return encode_result(st_usleep(MILLISECOND));
}

TEST(an_interrupt_fails_a_waiting_read_once_and_leaves_its_input)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));

    make_short_read(s);

    st_thread_t reader = spawn_and_run(read_and_sleep, s.local);

    write_and_flush(s.peer, "kept");
    st_thread_interrupt(reader);
    OK(join(reader));
    expect_text(s.local, "kept");
    abort_and_close_both(s);
}

TEST(input_that_arrives_while_the_process_is_stopped_is_not_a_timeout)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    const pid_t child = fork();
    int status;

    if (child == 0) {
        write_and_flush(s.local, "ready");
        _exit(st_stream_read(s.local, &(char){0}, 1, SECOND) != 1);
    }
    expect_text(s.peer, "ready");
    OK(st_usleep(10 * MILLISECOND));
    OK(kill(child, SIGSTOP));
    CHECK_EQ(waitpid(child, &status, WUNTRACED), child);
    write_and_flush(s.peer, "x");
    OK(st_usleep(SECOND));
    OK(kill(child, SIGCONT));
    OK(wait_for_child(child));
    abort_and_close_both(s);
}
