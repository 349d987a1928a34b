/* The automatic flush of buffered output. */
#include "net.h"

#include <fcntl.h>
#include <sys/resource.h>

static int get_descriptor(st_stream_t stream)
{
    return st_netfd_fileno(st_stream_netfd(stream));
}

/* Does not switch, so it does not cause a flush. */
static bool is_readable(st_stream_t stream)
{
    return poll(&(struct pollfd){get_descriptor(stream), POLLIN, 0}, 1, 0) == 1;
}

/* Leaves "tail" buffered behind a full descriptor. Returns the byte count in the descriptor. */
static size_t block_flush(st_stream_t stream)
{
    const size_t queued_size = fill_send_buffer(st_stream_netfd(stream));

    write_text(stream, "tail");
    OK(st_usleep(MILLISECOND));
    return queued_size;
}

TEST(each_kind_of_write_is_sent_before_the_vp_sleeps)
{
    const struct streams pairs[] = {open_streams(open_tcp_pair()),
                                    attach_scramblers(open_streams(open_tcp_pair())),
                                    open_streams(open_unix_pair(SOCK_STREAM))};
    const int file = open("/proc/version", O_RDONLY);

    for (int i = 0; i < COUNT(pairs); i++) {
        const struct streams s = pairs[i];

        write_text(s.local, "write");
        expect_text(s.peer, "write");
        CHECK_EQ(st_stream_writev(s.local, (struct iovec[]){{"wri", 3}, {"tev", 3}}, 2, 0), 6);
        expect_text(s.peer, "writev");
        memcpy(st_stream_reserve(s.local, 10, 0), "commit", 6);
        OK(st_stream_commit(s.local, 6));
        expect_text(s.peer, "commit");
        CHECK_EQ(st_stream_sendfile(s.local, file, 0, 5, TEST_TIMEOUT_US), 5);
        expect_text(s.peer, "Linux");
        abort_and_close_both(s);
    }
}

TEST(output_is_sent_while_the_vp_never_sleeps)
{
    const struct streams s = open_streams(open_tcp_pair());
    const int64_t deadline = get_monotonic_time() + TEST_TIMEOUT_US;

    write_text(s.local, "x");
    while (!is_readable(s.peer)) {
        CHECK(get_monotonic_time() < deadline);
        st_thread_yield();
    }
    abort_and_close_both(s);
}

TEST(output_to_a_regular_file_is_written)
{
    FILE *const file = tmpfile();

    CHECK(file);

    st_stream_t stream = st_stream_new(st_netfd_open(dup(fileno(file))));

    write_text(stream, "line\n");
    WAIT_UNTIL(lseek(fileno(file), 0, SEEK_CUR) == 5);
    OK(st_stream_close(stream, TEST_TIMEOUT_US));
    fclose(file);
}

TEST(a_flush_resumes_when_a_full_socket_drains)
{
    for (int flush_times_out = 0; flush_times_out <= 1; flush_times_out++) {
        const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
        const size_t queued_size = block_flush(s.local);

        if (flush_times_out)
            CHECK_FAILS(st_stream_flush(s.local, MILLISECOND), ETIME);
        write_text(s.local, " and more");
        check_vp_is_idle();
        discard_bytes(st_stream_netfd(s.peer), queued_size);
        expect_text(s.peer, "tail and more");
        abort_and_close_both(s);
    }
}

/* Does not use the VP, which sleeps meanwhile. */
static int drain_and_acknowledge(int descriptor, size_t size)
{
    char block[4096];

    usleep(50 * MILLISECOND);
    while (size > 0 &&
           poll(&(struct pollfd){descriptor, POLLIN, 0}, 1, TEST_TIMEOUT_US / MILLISECOND) == 1)
        size -= (size_t)read(descriptor, block, sizeof block);
    return size == 0 && write(descriptor, "!", 1) == 1 ? 0 : 1;
}

TEST(a_flush_resumes_even_if_no_thread_can_be_created)
{
    if (is_instrumented())
        test_skip("RLIMIT_AS would stop the instrumentation");

    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    const size_t queued_size = fill_send_buffer(st_stream_netfd(s.local));
    const pid_t child = fork();
    struct rlimit limit;

    if (child == 0)
        _exit(drain_and_acknowledge(get_descriptor(s.peer), queued_size + 4));
    write_text(s.local, "tail");
    OK(getrlimit(RLIMIT_AS, &limit));
    OK(setrlimit(RLIMIT_AS, &(struct rlimit){0, limit.rlim_max}));
    for (int i = 0; st_thread_create(sleep_for, AS_POINTER(TEST_TIMEOUT_US), 0, 0); i++)
        if (i == 100'000)
            test_skip("RLIMIT_AS is not enforced");
    OK(st_netfd_poll(st_stream_netfd(s.local), POLLIN, TEST_TIMEOUT_US));
    OK(setrlimit(RLIMIT_AS, &limit));
    OK(wait_for_child(child));
}

TEST(a_flush_preserves_a_reservation)
{
    static const char SECOND_TEXT[] = {'s', 'e', 'c', 'o', 'n', 'd'};
    const struct streams s = open_streams(open_tcp_pair());

    write_text(s.local, "first");

    char *const reservation = st_stream_reserve(s.local, 6, 0);

    memcpy(reservation, SECOND_TEXT, sizeof SECOND_TEXT);
    expect_text(s.peer, "first");
    OK(st_stream_commit(s.local, 6));
    expect_text(s.peer, "second");
    abort_and_close_both(s);
}

static void *shut_down_stream(void *stream)
{
    return encode_result(st_stream_shutdown(stream, TEST_TIMEOUT_US));
}

static void *close_stream(void *stream)
{
    return encode_result(st_stream_close(stream, TEST_TIMEOUT_US));
}

TEST(a_shutdown_or_close_takes_over_a_blocked_flush)
{
    for (int closes = 0; closes <= 1; closes++) {
        const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
        const size_t queued_size = block_flush(s.local);
        st_thread_t thread = spawn_and_run(closes ? close_stream : shut_down_stream, s.local);

        discard_bytes(st_stream_netfd(s.peer), queued_size);
        expect_text(s.peer, "tail");
        expect_eof(s.peer);
        OK(st_stream_close(s.peer, TEST_TIMEOUT_US));
        OK(join(thread));
        if (!closes)
            OK(st_stream_close(s.local, TEST_TIMEOUT_US));
    }
}

TEST(an_abort_cancels_a_blocked_flush_before_the_handle_is_reused)
{
    const struct streams old = open_streams(open_unix_pair(SOCK_STREAM));

    block_flush(old.local);
    abort_and_close_both(old);

    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));

    write_text(s.local, "new");
    expect_text(s.peer, "new");
    check_vp_is_idle();
    abort_and_close_both(s);
}

TEST(the_next_call_reports_the_error_of_a_flush)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));

    OK(st_stream_close(s.peer, 0));
    write_text(s.local, "x");
    OK(st_usleep(MILLISECOND));
    CHECK_FAILS(st_stream_write(s.local, "x", 1, 0), EPIPE);
    CHECK_FAILS(st_stream_close(s.local, 0), EPIPE);
}

TEST(a_vp_can_be_destroyed_during_a_blocked_flush)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));

    block_flush(s.local);
    write_text(s.local, "deferred");
    st_destroy();
    CHECK_FAILS(st_stream_close(s.local, 0), EPIPE);
    OK(st_stream_close(s.peer, 0));
}

TEST(output_that_precedes_a_fork_is_sent_once_and_the_child_can_add_to_it)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));

    write_text(s.local, "parent ");

    const pid_t child = fork();

    if (child == 0) {
        write_text(s.local, "child");
        _exit(st_usleep(MILLISECOND));
    }
    OK(wait_for_child(child));
    expect_text(s.peer, "parent child");
    OK(st_usleep(MILLISECOND));
    CHECK_FAILS(st_stream_read(s.peer, &(char){0}, 1, 0), ETIME);
    abort_and_close_both(s);
}

TEST(a_child_does_not_resume_the_blocked_flush_of_its_parent)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    const size_t queued_size = block_flush(s.local);
    const pid_t child = fork();

    if (child == 0) {
        discard_bytes(st_stream_netfd(s.peer), queued_size);
        write_text(s.local, "more");
        st_usleep(10 * MILLISECOND);
        _exit(is_readable(s.peer));
    }
    OK(wait_for_child(child));
    expect_text(s.peer, "tail");
    abort_and_close_both(s);
}
