/* Scheduling under hooks: which calls park, fairness, and wake-ups by close and cancellation. */
#include "hooked.h"

#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <threads.h>

/* ---- st_hook_enable() and st_hook_bypass() ---- */

BARE_TEST(enable_and_bypass_need_a_vp)
{
    CHECK_FAILS(st_hook_enable(1), EPERM);
    CHECK_FAILS(st_hook_bypass(1), EPERM);
    CHECK_EQ(usleep(1), 0);
}

TEST(hooks_are_off_until_enabled)
{
    CHECK(!does_sleep_yield());
    CHECK_EQ(st_hook_enable(1), 0);
    CHECK_EQ(st_hook_enable(2), 1);
    CHECK(does_sleep_yield());
    CHECK_EQ(st_hook_enable(0), 1);
    CHECK(!does_sleep_yield());
}

static void *report_switching(void *)
{
    return AS_POINTER(does_sleep_yield());
}

HOOKED_TEST(a_bypass_is_for_one_thread)
{
    CHECK_EQ(st_hook_bypass(1), 0);
    CHECK_EQ(st_hook_bypass(1), 1);
    CHECK(!does_sleep_yield());
    CHECK(join(spawn(report_switching, nullptr)));
    CHECK_EQ(st_hook_bypass(0), 1);
    CHECK(does_sleep_yield());
}

static void *report_on_new_vp(void *unused)
{
    CHECK_EQ(st_init(), 0);
    return report_switching(unused);
}

HOOKED_TEST(each_vp_has_its_own_setting)
{
    CHECK(!run_on_os_thread(report_on_new_vp, nullptr));
    st_destroy();
    CHECK_EQ(usleep(1), 0);
    CHECK(!report_on_new_vp(nullptr));
    CHECK_EQ(st_hook_enable(1), 0);
    CHECK(does_sleep_yield());
}

static int check_inherited_setting(int, void *expected)
{
    CHECK_EQ(does_sleep_yield(), expected != nullptr);
    return 0;
}

static int start_nested_vp(int, void *expected)
{
    return st_vp_run(1, check_inherited_setting, expected);
}

HOOKED_TEST(started_vps_inherit_the_setting)
{
    CHECK_EQ(st_vp_run(2, check_inherited_setting, AS_POINTER(1)), 0);
    CHECK_EQ(st_vp_run(1, start_nested_vp, AS_POINTER(1)), 0);
    CHECK_EQ(st_hook_enable(0), 1);
    CHECK_EQ(st_vp_run(1, check_inherited_setting, nullptr), 0);
    CHECK_EQ(st_hook_enable(1), 0);
    st_destroy();
    CHECK_EQ(st_vp_run(1, check_inherited_setting, nullptr), 0);
}

HOOKED_TEST(netfds_keep_their_timeouts_and_stay_non_blocking)
{
    const struct pair pair = open_pipe_pair();
    char byte;

    CHECK_FAILS(st_read(pair.local, &byte, 1, MILLISECOND), ETIME);
    CHECK_FAILS(read(st_netfd_fileno(pair.local), &byte, 1), EAGAIN);
    close_pair(pair);
}

/* ---- Descriptors ---- */

static void check_reader_wakes(struct fd_pair fds)
{
    st_thread_t reader = spawn_and_run(read_one_byte, AS_POINTER(fds.local));

    CHECK_EQ(write(fds.peer, "x", 1), 1);
    CHECK_EQ(join(reader), 'x');
}

HOOKED_TEST(a_read_has_no_default_timeout)
{
    const struct fd_pair fds = open_tcp_fds();
    st_thread_t reader = spawn_and_run(read_one_byte, AS_POINTER(fds.local));
    const int64_t start = get_monotonic_time();

    CHECK_EQ(sleep(1), 0);
    CHECK_OP(get_monotonic_time() - start, >=, SECOND);
    check_vp_is_idle();
    CHECK_EQ(write(fds.peer, "x", 1), 1);
    CHECK_EQ(join(reader), 'x');
}

HOOKED_TEST(flags_follow_dup_and_ioctl)
{
    const struct fd_pair fds = open_tcp_fds();
    const int copy = dup(fds.local);

    for (int round = 0; round < 2; round++) {
        check_reader_wakes((struct fd_pair){copy, fds.peer});
        CHECK_EQ(ioctl(fds.local, FIONBIO, &(int){1}), 0);
        CHECK_EQ(read_one_byte(AS_POINTER(copy)), -EAGAIN);
        CHECK_EQ(ioctl(fds.local, FIONBIO, &(int){0}), 0);
    }
}

static void *connect_and_close(void *address)
{
    return encode_result(close(connect_loopback(SOCK_STREAM, address)));
}

HOOKED_TEST(a_slow_connect_parks_until_established)
{
    struct sockaddr_in address;
    const int listener = listen_on_loopback(0, &address);

    connect_loopback(SOCK_STREAM, &address);

    st_thread_t caller = spawn_and_run(connect_and_close, &address);

    for (int i = 0; i < 2; i++)
        CHECK_OP(accept(listener, nullptr, nullptr), >=, 0);
    CHECK_EQ(join(caller), 0);
}

HOOKED_TEST(closing_a_descriptor_wakes_its_reader)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM), other = open_unix_fds(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_one_byte, AS_POINTER(fds.local));

    CHECK_EQ(close(fds.local), 0);
    CHECK_EQ(write(other.peer, "x", 1), 1);
    CHECK_EQ(dup(other.local), fds.local);
    CHECK_EQ(join(reader), -EBADF);

    reader = spawn_and_run(read_one_byte, AS_POINTER(other.peer));
    CHECK_EQ(dup2(other.local, other.peer), other.peer);
    CHECK_EQ(join(reader), -EBADF);
    CHECK_EQ(read_one_byte(AS_POINTER(fds.local)), 'x');

    const int stream_fd = open_pipe_fds().local;
    FILE *const stream = fdopen(stream_fd, "r");

    CHECK(stream);
    reader = spawn_and_run(read_one_byte, AS_POINTER(stream_fd));
    CHECK_EQ(fclose(stream), 0);
    CHECK_EQ(join(reader), -EBADF);
}

HOOKED_TEST(a_descriptor_number_is_reusable_after_any_close)
{
    for (int variant = 0; variant < 4; variant++) {
        const bool is_raw_close = variant & 1, keeps_file_open = variant & 2;
        const struct fd_pair old = open_unix_fds(SOCK_STREAM);

        for (int i = 0; i < 20; i++)
            check_reader_wakes(old);

        const int copy = keeps_file_open ? dup(old.local) : -1;

        CHECK_EQ(is_raw_close ? syscall(SYS_close, old.local) : close(old.local), 0);

        const struct fd_pair fds = open_unix_fds(SOCK_STREAM);

        CHECK_EQ(fds.local, old.local);
        CHECK_EQ(shutdown(old.peer, SHUT_RD), 0);
        check_reader_wakes(fds);
        if (keeps_file_open) {
            CHECK_EQ(dup2(copy, old.local), old.local);
            check_reader_wakes(old);
        }
    }
}

/* EOF on the old file wakes the reader, which must not assume that the new file cannot block. */
HOOKED_TEST(a_raw_dup3_during_a_read_does_not_block_the_vp)
{
    const struct fd_pair old = open_unix_fds(SOCK_STREAM), fds = open_unix_fds(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_one_byte, AS_POINTER(old.local));

    CHECK_OP(dup(old.local), >=, 0);
    CHECK_EQ(syscall(SYS_dup3, fds.local, old.local, 0), old.local);
    CHECK_EQ(close(old.peer), 0);
    check_vp_is_idle();
    CHECK_EQ(write(fds.peer, "x", 1), 1);
    CHECK_EQ(join(reader), 'x');
}

HOOKED_TEST(a_close_in_the_child_of_vfork_wakes_no_waiter)
{
    const struct fd_pair fds = open_pipe_fds();
    st_thread_t reader = spawn_and_run(read_one_byte, AS_POINTER(fds.local));
    /* NOLINTBEGIN(clang-analyzer-*,bugprone-unsafe-functions): this tests vfork */
    const pid_t child = vfork();

    if (child == 0)
        _exit(close(fds.local));
    /* NOLINTEND(clang-analyzer-*,bugprone-unsafe-functions) */
    CHECK_EQ(wait_for_child(child), 0);
    CHECK_EQ(write(fds.peer, "x", 1), 1);
    CHECK_EQ(join(reader), 'x');
}

static struct sockaddr_un receiver = {.sun_family = AF_UNIX};
static socklen_t receiver_size = sizeof receiver;

static void *send_datagram(void *flags)
{
    const int fd = create_socket(AF_UNIX, SOCK_DGRAM);
    const ssize_t sent =
        sendto(fd, "x", 1, (int)(intptr_t)flags, (struct sockaddr *)&receiver, receiver_size);

    close(fd);
    return encode_result(sent);
}

HOOKED_TEST(spurious_readiness_does_not_busy_loop)
{
    const int fd = create_socket(AF_UNIX, SOCK_DGRAM);

    CHECK_EQ(bind(fd, (struct sockaddr *)&receiver, sizeof receiver.sun_family), 0);
    CHECK_EQ(getsockname(fd, (struct sockaddr *)&receiver, &receiver_size), 0);
    while (send_datagram(AS_POINTER(MSG_DONTWAIT)) == AS_POINTER(1))
        continue;

    st_thread_t sender = spawn_and_run(send_datagram, 0);

    check_vp_is_idle();
    CHECK_EQ(read_one_byte(AS_POINTER(fd)), 'x');
    CHECK_EQ(join(sender), 1);
}

/* ---- A long run queue, where a read yields before it uses the poller ---- */

static void *yield_three_times(void *unused)
{
    for (int i = 0; i < 3; i++)
        st_thread_yield();
    return unused;
}

/* Returns a reader that found `fd` empty, and is behind 100 threads in the run queue. */
static st_thread_t spawn_reader_on_busy_vp(int fd)
{
    for (int i = 0; i < 100; i++)
        CHECK(st_thread_create(yield_three_times, nullptr, 0, 0));
    return spawn_and_run(read_one_byte, AS_POINTER(fd));
}

static intptr_t drain_run_queue_and_join(st_thread_t reader)
{
    yield_three_times(nullptr);
    yield_three_times(nullptr);
    return join(reader);
}

HOOKED_TEST(a_read_on_a_busy_vp_gets_early_and_late_data)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM);

    for (int round = 0; round < 12; round++) {
        st_thread_t reader = spawn_reader_on_busy_vp(fds.local);

        if (round % 2)
            CHECK_EQ(usleep(MILLISECOND), 0);
        CHECK_EQ(write(fds.peer, "x", 1), 1);
        CHECK_EQ(drain_run_queue_and_join(reader), 'x');
    }
}

HOOKED_TEST(a_read_on_a_busy_vp_honours_close_flags_and_timeouts)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM), other = open_unix_fds(SOCK_STREAM);
    st_thread_t reader = spawn_reader_on_busy_vp(fds.local);

    CHECK(write(other.peer, "x", 1) == 1 && dup2(other.local, fds.local) == fds.local);
    CHECK_EQ(drain_run_queue_and_join(reader), -EBADF);

    const struct fd_pair nonblocking_fds = open_unix_fds(SOCK_STREAM | SOCK_NONBLOCK);

    reader = spawn_reader_on_busy_vp(nonblocking_fds.local);
    CHECK_EQ(write(nonblocking_fds.peer, "x", 1), 1);
    CHECK_EQ(drain_run_queue_and_join(reader), -EAGAIN);

    set_socket_timeout(other.peer, SO_RCVTIMEO, MILLISECOND);
    CHECK_EQ(drain_run_queue_and_join(spawn_reader_on_busy_vp(other.peer)), -EAGAIN);
}

HOOKED_TEST(a_read_on_a_busy_vp_ignores_a_stale_registration)
{
    const struct fd_pair old = open_unix_fds(SOCK_STREAM), fds = open_unix_fds(SOCK_STREAM);

    check_reader_wakes(old);
    CHECK_EQ(syscall(SYS_dup3, fds.local, old.local, 0), old.local);

    st_thread_t reader = spawn_reader_on_busy_vp(old.local);

    CHECK_EQ(poll(&(struct pollfd){old.local, POLLIN, 0}, 1, 1), 0);
    CHECK_EQ(write(fds.peer, "x", 1), 1);
    CHECK_EQ(drain_run_queue_and_join(reader), 'x');
}

static void *exchange_bytes(void *fd_pointer)
{
    const int fd = (int)(intptr_t)fd_pointer;

    for (unsigned char round = 0, reply; round < 50; round++) {
        CHECK_EQ(send(fd, &round, 1, 0), 1);
        CHECK(recv(fd, &reply, 1, 0) == 1 && reply == round);
    }

    const struct fd_pair fds = open_unix_fds(SOCK_STREAM | SOCK_NONBLOCK);
    bool ran = false;
    st_thread_t witness = spawn(set_flag, &ran);

    CHECK_EQ(send(fds.local, "x", 1, 0), 1);
    CHECK_FAILS(recv(fds.local, &(char){0}, 1, 0), EAGAIN);
    CHECK(!ran);
    join(witness);
    return nullptr;
}

HOOKED_TEST(replies_on_a_busy_vp_arrive_in_order_and_honour_flags)
{
    st_thread_t threads[64];

    for (int i = 0; i < COUNT(threads); i += 2) {
        const struct fd_pair fds = open_unix_fds(SOCK_STREAM);

        threads[i] = spawn(exchange_bytes, AS_POINTER(fds.local));
        threads[i + 1] = spawn(exchange_bytes, AS_POINTER(fds.peer));
    }
    for (int i = 0; i < COUNT(threads); i++)
        join(threads[i]);
}

/* ---- Fairness ---- */

HOOKED_TEST(reads_that_are_always_ready_yield)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM);
    bool ran = false;
    char byte;

    CHECK_EQ(write(fds.peer, "x", 1), 1);
    for (int variant = 0; variant < 2; variant++, ran = false) {
        st_thread_t other = spawn(set_flag, &ran);

        for (int i = 0; i < 1000; i++)
            CHECK_EQ(variant ? recv(fds.local, &byte, 1, MSG_PEEK)
                             : poll(&(struct pollfd){fds.local, POLLIN, 0}, 1, -1),
                     1);
        CHECK(ran);
        join(other);
    }
}

HOOKED_TEST(calls_that_could_not_block_never_switch)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM | SOCK_NONBLOCK);
    const int file = memfd_create("file", 0);
    bool ran = false;
    st_thread_t other = spawn(set_flag, &ran);

    for (int i = 0; i < 1000; i++) {
        CHECK_EQ(read_one_byte(AS_POINTER(fds.local)), -EAGAIN);
        CHECK_EQ(read_one_byte(AS_POINTER(file)), 0);
        CHECK_EQ(poll(nullptr, 0, 0), 0);
    }
    CHECK(!ran);
    join(other);
}

/* ---- Interrupts and cancellation ---- */

static void *read_then_sleep(void *fd)
{
    CHECK_EQ(read_one_byte(fd), 'x');
    CHECK_EQ(usleep(1), 0);
    return encode_result(st_usleep(TEST_TIMEOUT_US));
}

HOOKED_TEST(an_interrupt_stays_pending)
{
    const struct fd_pair fds = open_pipe_fds();
    st_thread_t reader = spawn_and_run(read_then_sleep, AS_POINTER(fds.local));

    st_thread_interrupt(reader);
    st_thread_yield();
    CHECK_EQ(write(fds.peer, "x", 1), 1);
    CHECK_EQ(join(reader), -EINTR);
}

static int make_each_blocking_call(void *)
{
    static char large_buffer[4 * MIB];
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM);
    struct timespec remaining = {100, 0};
    struct sockaddr_in address;
    const int listener = listen_on_loopback(0, &address);

    CHECK_FAILS(read(fds.local, large_buffer, 1), ECANCELED);
    CHECK_FAILS(read(open_pipe_fds().local, large_buffer, 1), ECANCELED);
    CHECK_OP(write(fds.peer, large_buffer, sizeof large_buffer), >, 0);
    CHECK_FAILS(write(fds.peer, large_buffer, sizeof large_buffer), ECANCELED);
    CHECK_EQ(read(fds.local, large_buffer, 1), 1);
    CHECK_FAILS(accept(listener, nullptr, nullptr), ECANCELED);
    st_hook_bypass(1);
    connect_loopback(SOCK_STREAM, &address);
    CHECK_EQ(poll(&(struct pollfd){listener, POLLIN, 0}, 1, -1), 1);
    st_hook_bypass(0);
    CHECK_FAILS(connect(create_socket(AF_INET, SOCK_STREAM), (void *)&address, sizeof address),
                ECANCELED);
    CHECK_FAILS(poll(nullptr, 0, -1), ECANCELED);
    CHECK_FAILS(select(0, nullptr, nullptr, nullptr, nullptr), ECANCELED);
    CHECK_FAILS(epoll_wait(epoll_create1(0), &(struct epoll_event){0}, 1, -1), ECANCELED);
    CHECK_FAILS(nanosleep(&remaining, &remaining), ECANCELED);
    CHECK(remaining.tv_sec > 50 && remaining.tv_sec <= 100);
    CHECK_EQ(clock_nanosleep(CLOCK_MONOTONIC, 0, &remaining, nullptr), ECANCELED);
    CHECK_OP(sleep(100), >, 50);
    CHECK_OP(thrd_sleep(&remaining, nullptr), <, -1);
    append_trace('c');
    return 0;
}

HOOKED_TEST(blocking_calls_fail_in_a_cancelled_thread)
{
    cancel_when_parked(make_each_blocking_call, nullptr);
    CHECK_TRACE("c");
}

static void *set_flag_later(void *flag)
{
    CHECK_EQ(st_usleep(1), 0);
    return set_flag(flag);
}

static int retry_ignoring_cancellation(void *)
{
    static char large_buffer[4 * MIB];
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM);

    CHECK_OP(write(fds.peer, large_buffer, sizeof large_buffer), >, 0);
    for (int variant = 0; variant < 5; variant++) {
        bool done = false;
        st_thread_t other = spawn(set_flag_later, &done);

        while (!done)
            CHECK_FAILS(variant == 0   ? usleep(1000)
                        : variant == 1 ? write(fds.peer, "x", 1)
                        : variant == 2 ? read(fds.peer, large_buffer, 1)
                        : variant == 3 ? poll(nullptr, 0, -1)
                                       : (gethostbyname("127.0.0.1") ? 0 : -1),
                        ECANCELED);
        join(other);
    }
    return 0;
}

HOOKED_TEST(a_library_that_ignores_cancellation_does_not_starve_others)
{
    cancel_when_parked(retry_ignoring_cancellation, nullptr);
}

/* Without a backoff there would be tens of thousands of attempts. */
static int retry_until_deadline(void *variant)
{
    const int fd = open_pipe_fds().local;
    const int64_t deadline = get_monotonic_time() + 100 * MILLISECOND;
    int attempt_count = 0;

    for (int64_t remaining; (remaining = deadline - get_monotonic_time()) > 0; attempt_count++)
        CHECK_FAILS(variant == AS_POINTER(0)   ? usleep((useconds_t)remaining)
                    : variant == AS_POINTER(1) ? read(fd, &(char){0}, 1)
                                               : poll(nullptr, 0, -1),
                    ECANCELED);
    CHECK_OP(attempt_count, <, 100);
    return 0;
}

HOOKED_TEST(a_cancelled_retry_loop_does_not_spin)
{
    for (int variant = 0; variant < 3; variant++)
        cancel_when_parked(retry_until_deadline, AS_POINTER(variant));
}

HOOKED_TEST(an_absolute_sleep_ends_after_its_time)
{
    static const clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_BOOTTIME};

    for (int i = 0; i < COUNT(clocks); i++) {
        st_thread_t other = spawn(trace_letter, AS_POINTER('o'));
        struct timespec end, now;

        clock_gettime(clocks[i], &end);
        end.tv_sec += (end.tv_nsec + 5000000) / 1000000000;
        end.tv_nsec = (end.tv_nsec + 5000000) % 1000000000;
        CHECK_EQ(clock_nanosleep(clocks[i], TIMER_ABSTIME, &end, nullptr), 0);
        clock_gettime(clocks[i], &now);
        CHECK_OP((now.tv_sec - end.tv_sec) * 1000000000 + now.tv_nsec - end.tv_nsec, >=, 0);
        CHECK_TRACE("o");
        join(other);
    }
}

static void *select_on_many(void *fd)
{
    sigset_t empty_mask;
    fd_set readable;

    FD_ZERO(&readable);
    for (int i = 0; i < 100; i++) {
        const int copy = dup((int)(intptr_t)fd);

        FD_SET(copy, &readable);
    }
    sigemptyset(&empty_mask);
    return encode_result(pselect(FD_SETSIZE, &readable, nullptr, nullptr, nullptr, &empty_mask));
}

HOOKED_TEST(destroying_a_vp_frees_the_resources_of_its_waits)
{
    const struct fd_pair fds = open_pipe_fds();
    const int initial_fd_count = count_descriptors();
    sigset_t signals;

    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    CHECK_EQ(sigprocmask(SIG_BLOCK, &signals, nullptr), 0);
    spawn_and_run(select_on_many, AS_POINTER(fds.local));
    st_destroy();
    CHECK_EQ(count_descriptors(), initial_fd_count + 100 - 1); /* minus the VP's epoll descriptor */
}
