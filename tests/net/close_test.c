/* Shutdown, close, abort and reset of streams. */
#include "net.h"

#include "../../net/stream.h"

TEST(reads_continue_after_a_shutdown)
{
    const struct streams s = open_streams(open_tcp_pair());

    write_text(s.local, "question");
    OK(st_stream_shutdown(s.local, TEST_TIMEOUT_US));
    OK(st_stream_shutdown(s.local, TEST_TIMEOUT_US));
    CHECK_FAILS(st_stream_write(s.local, "x", 1, TEST_TIMEOUT_US), EPIPE);
    expect_text(s.peer, "question");
    expect_eof(s.peer);
    write_text(s.peer, "answer");
    OK(st_stream_close(s.peer, ST_UTIME_NO_TIMEOUT));
    expect_text(s.local, "answer");
    expect_eof(s.local);
    OK(st_stream_close(s.local, ST_UTIME_NO_TIMEOUT));
}

static void *reply_and_close(void *stream)
{
    char *const reply = create_random_bytes(2 * MIB, 3);

    CHECK_EQ(st_stream_write(stream, reply, 2 * MIB, TEST_TIMEOUT_US), 2 * MIB);
    free(reply);
    return encode_result(st_stream_close(stream, TEST_TIMEOUT_US));
}

TEST(closing_with_input_unread_does_not_lose_the_last_reply)
{
    const struct streams s = open_streams(open_tcp_pair());
    char *const reply = create_random_bytes(2 * MIB, 3);

    write_and_flush(s.peer, "a request, and more that is never read");

    st_thread_t server = spawn_and_run(reply_and_close, s.local);

    for (size_t done = 0; done < 2 * MIB; done += 64 * KIB) {
        write_and_flush(s.peer, "and more");
        st_usleep(MILLISECOND);
        expect_bytes(s.peer, reply + done, 64 * KIB);
    }
    expect_eof(s.peer);
    OK(st_stream_close(s.peer, TEST_TIMEOUT_US));
    OK(join(server));
    free(reply);
}

TEST(a_close_is_bounded_for_an_idle_peer_and_does_not_switch_after_a_read)
{
    struct streams s = open_streams(open_tcp_pair());

    write_text(s.local, "bye");
    OK(st_stream_close(s.local, ST_UTIME_NO_TIMEOUT));
    expect_text(s.peer, "bye");
    abort_and_close(s.peer);

    s = open_streams(open_tcp_pair());
    write_and_flush(s.local, "question");
    CHECK_FAILS(st_stream_read(s.local, &(char){0}, 1, 0), ETIME);
    expect_text(s.peer, "question");
    write_and_flush(s.peer, "answer");
    expect_text(s.local, "answer");

    st_thread_t other_thread = spawn(trace_letter, AS_POINTER('b'));

    errno = EDOM;
    OK(st_stream_close(s.local, ST_UTIME_NO_TIMEOUT));
    CHECK_EQ(errno, EDOM);
    CHECK_TRACE("");
    join(other_thread);
    expect_eof(s.peer);
    abort_and_close(s.peer);
}

static void *close_stream(void *stream)
{
    return encode_result(st_stream_close(stream, TEST_TIMEOUT_US));
}

TEST(a_peer_that_pauses_its_upload_can_finish_it_and_read_the_reply)
{
    const struct streams s = open_streams(open_tcp_pair());

    write_and_flush(s.peer, "head, body");
    expect_text(s.local, "head");
    write_text(s.local, "refused");

    st_thread_t server = spawn_and_run(close_stream, s.local);

    for (int i = 0; i < 6; i++) {
        OK(st_usleep(250 * MILLISECOND));
        write_and_flush(s.peer, "more body");
    }
    expect_text(s.peer, "refused");
    OK(st_stream_close(s.peer, TEST_TIMEOUT_US));
    OK(join(server));
}

TEST(a_close_waits_for_an_announced_upload_that_begins_late)
{
    const struct streams s = open_streams(open_tcp_pair());

    write_text(s.local, "refused");
    s.local->expects_input = true;

    st_thread_t server = spawn_and_run(close_stream, s.local);

    for (int i = 0; i < 3; i++) {
        OK(st_usleep(200 * MILLISECOND));
        write_and_flush(s.peer, "body");
    }
    expect_text(s.peer, "refused");
    OK(st_stream_close(s.peer, TEST_TIMEOUT_US));
    OK(join(server));
}

static void *write_until_failure(void *stream)
{
    while (st_stream_write(stream, "data", 4, TEST_TIMEOUT_US) > 0)
        st_usleep(MILLISECOND);
    return nullptr;
}

TEST(closing_does_not_treat_an_endless_download_as_an_upload)
{
    const struct streams s = open_streams(open_tcp_pair());
    st_thread_t server = spawn_and_run(write_until_failure, s.peer);
    const int64_t start_time = get_monotonic_time();

    write_and_flush(s.local, "request");
    expect_text(s.local, "data");
    OK(st_stream_close(s.local, ST_UTIME_NO_TIMEOUT));
    CHECK_OP(get_monotonic_time() - start_time, <, 15 * SECOND);
    join(server);
    abort_and_close(s.peer);
}

static int close_cancelled(void *stream)
{
    return st_stream_close(stream, ST_UTIME_NO_TIMEOUT);
}

TEST(a_cancelled_thread_closes_without_waiting_and_reports_lost_output)
{
    for (int is_full = 0; is_full <= 1; is_full++) {
        const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
        st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

        if (is_full)
            fill_send_buffer(st_stream_netfd(s.local));
        write_text(s.local, "bye");
        OK(st_group_spawn(group, close_cancelled, s.local, ST_UTIME_NO_TIMEOUT));
        OK(st_group_cancel(group));
        CHECK_EQ((intptr_t)encode_result(st_group_wait(group, ST_UTIME_NO_TIMEOUT)),
                 is_full ? -ECANCELED : 0);
        if (!is_full)
            expect_text(s.peer, "bye");
        OK(st_group_destroy(group));
        abort_and_close(s.peer);
    }
}

static void *write_large_block(void *stream)
{
    static char large[32 * MIB];

    return encode_result(st_stream_write(stream, large, sizeof large, TEST_TIMEOUT_US));
}

TEST(a_second_reader_or_writer_gets_ebusy_and_an_abort_ends_the_first)
{
    const struct streams s = open_streams(open_tcp_pair());
    st_thread_t reader = spawn_and_run(read_one_byte, s.local),
                writer = spawn_and_run(write_large_block, s.local);
    char buf[4096];
    ssize_t received;

    CHECK_EQ((intptr_t)read_one_byte(s.local), -EBUSY);
    CHECK_FAILS(st_stream_write(s.local, "x", 1, TEST_TIMEOUT_US), EBUSY);
    CHECK_FAILS(st_stream_close(s.local, TEST_TIMEOUT_US), EBUSY);
    OK(st_stream_abort(s.local));
    CHECK_EQ(join(reader), -ECONNABORTED);
    CHECK_EQ(join(writer), -ECONNABORTED);
    CHECK_FAILS(st_stream_close(s.local, TEST_TIMEOUT_US), ECONNABORTED);
    while ((received = st_stream_read(s.peer, buf, sizeof buf, TEST_TIMEOUT_US)) > 0)
        continue;
    CHECK(received == -1 && errno == ECONNRESET);
    CHECK_EQ((intptr_t)read_one_byte(s.peer), -ECONNRESET);
    abort_and_close(s.peer);
}

TEST(a_reset_reported_to_a_write_is_not_read_as_eof)
{
    const struct streams s = open_streams(open_tcp_pair());

    abort_and_close(s.peer);
    block_until(st_stream_netfd(s.local), POLLIN);
    write_text(s.local, "x");
    CHECK_FAILS(st_stream_flush(s.local, TEST_TIMEOUT_US), ECONNRESET);
    CHECK_EQ((intptr_t)read_one_byte(s.local), -ECONNRESET);
    CHECK_FAILS(st_stream_close(s.local, TEST_TIMEOUT_US), ECONNRESET);
}

TEST(a_closed_stream_fails_with_ebadf_until_its_handle_is_reused)
{
    const struct streams old = open_streams(open_tcp_pair());

    abort_and_close_both(old);
    CHECK_FAILS(st_stream_close(old.local, 0), EBADF);
    CHECK_FAILS(st_stream_abort(old.local), EBADF);
    CHECK_FAILS(st_stream_write(old.local, "x", 1, 0), EBADF);
    CHECK_EQ((intptr_t)read_one_byte(old.local), -EBADF);
    CHECK_NULL(st_stream_netfd(old.local), EBADF);

    const struct streams reused = open_streams(open_tcp_pair());

    CHECK(reused.local == old.local && reused.peer == old.peer);
    write_and_flush(reused.local, "no longer aborted");
    expect_text(reused.peer, "no longer aborted");
    abort_and_close_both(reused);
}

TEST(a_stream_can_be_closed_after_st_destroy)
{
    const struct streams s = open_streams(open_tcp_pair());

    spawn_and_run(read_one_byte, s.local);
    write_text(s.peer, "never sent");
    st_destroy();
    CHECK_FAILS(st_stream_flush(s.peer, 0), EPERM);
    OK(st_stream_close(s.local, TEST_TIMEOUT_US));
    CHECK_FAILS(st_stream_close(s.peer, TEST_TIMEOUT_US), EPIPE);
}
