/* Streams never report EINTR for OS signals, though some non-blocking system calls return it. */
#include "net.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/time.h>
#include <termios.h>

enum { DURATION_US = 300 * MILLISECOND };

static volatile sig_atomic_t signal_count;
static int64_t end_time;
static long period_us;

/* Re-arms a one-shot timer, so that a slow machine still makes progress between signals. */
static void on_alarm(int number)
{
    signal_count += number == SIGALRM;
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, period_us}}, nullptr);
}

static void start_signals(void)
{
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = on_alarm}, nullptr));
    period_us = is_instrumented() ? 2 * MILLISECOND : 50;
    end_time = get_monotonic_time() + DURATION_US;
    raise(SIGALRM);
}

static bool should_continue(void)
{
    if (get_monotonic_time() < end_time || signal_count < 100)
        return true;
    signal(SIGALRM, SIG_IGN);
    return false;
}

static void *copy_all(void *streams)
{
    const struct streams *const pair = streams;

    CHECK_OP(st_stream_copy(pair->peer, pair->local, ST_UNLIMITED, TEST_TIMEOUT_US), >, 0);
    return nullptr;
}

TEST(splice_is_retried_after_signals)
{
    enum { SIZE = 40 * KIB };
    const struct streams in = open_streams(open_unix_pair(SOCK_STREAM));
    const struct streams out = open_streams(open_unix_pair(SOCK_STREAM));
    st_thread_t copier = spawn(copy_all, &(struct streams){in.local, out.peer});
    char *const bytes = create_random_bytes(SIZE, 1);

    for (start_signals(); should_continue(); expect_bytes(out.local, bytes, SIZE))
        CHECK_EQ(st_stream_write(in.peer, bytes, SIZE, TEST_TIMEOUT_US), SIZE);
    OK(st_stream_shutdown(in.peer, TEST_TIMEOUT_US));
    join(copier);
    free(bytes);
    abort_and_close_both(in);
    abort_and_close_both(out);
}

TEST(sendfile_is_retried_after_signals)
{
    enum { SIZE = 20 * KIB };
    const struct streams pair = open_streams(open_unix_pair(SOCK_STREAM));
    FILE *const file = tmpfile();
    char *const bytes = create_random_bytes(SIZE, 2);

    CHECK(file && write(fileno(file), bytes, SIZE) == SIZE);
    for (start_signals(); should_continue(); expect_bytes(pair.local, bytes, SIZE))
        CHECK_EQ(st_stream_sendfile(pair.peer, fileno(file), 0, SIZE, TEST_TIMEOUT_US), SIZE);
    fclose(file);
    free(bytes);
    abort_and_close_both(pair);
}

TEST(terminal_io_is_retried_after_signals)
{
    st_netfd_t master = st_open("/dev/ptmx", O_RDWR | O_NOCTTY, 0);
    struct termios raw;

    if (!master)
        test_skip("needs /dev/ptmx");
    OK(unlockpt(st_netfd_fileno(master)));
    OK(tcgetattr(st_netfd_fileno(master), &raw));
    cfmakeraw(&raw);
    OK(tcsetattr(st_netfd_fileno(master), TCSANOW, &raw));

    const struct streams pair = open_streams(
        (struct pair){master, st_open(ptsname(st_netfd_fileno(master)), O_RDWR | O_NOCTTY, 0)});

    for (start_signals(); should_continue();) {
        for (int i = 0; i < 50; i++)
            write_and_flush(pair.peer, "x");
        for (int i = 0; i < 50; i++)
            expect_text(pair.local, "x");
    }
    abort_and_close_both(pair);
}
