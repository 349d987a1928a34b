/* OS signals and child processes. */
#include "net.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define SIGNALS(...) st_signals_new((const int[]){__VA_ARGS__}, COUNT(((const int[]){__VA_ARGS__})))
#define STRINGS(...) ((const char *const[]){__VA_ARGS__, nullptr})

/* ---- Signals ---- */

static void *await_signal(void *signals)
{
    return encode_result(st_signals_wait(signals, TEST_TIMEOUT_US));
}

static void *raise_signal(void *number)
{
    return encode_result(raise((int)(intptr_t)number));
}

TEST(a_signal_stays_pending_and_repeats_coalesce)
{
    st_signals_t signals = SIGNALS(SIGHUP, SIGTERM, SIGHUP);

    CHECK_FAILS(st_signals_wait(signals, MILLISECOND), ETIME);
    CHECK(raise(SIGHUP) == 0 && raise(SIGHUP) == 0 && raise(SIGTERM) == 0);
    CHECK_EQ(st_signals_wait(signals, 0), SIGHUP);
    OK(raise(SIGHUP));
    CHECK_EQ(st_signals_wait(signals, 0), SIGTERM);
    CHECK_EQ(st_signals_wait(signals, 0), SIGHUP);
    CHECK_FAILS(st_signals_wait(signals, 0), ETIME);

    st_thread_t waiter = spawn_and_run(await_signal, signals);

    check_vp_is_idle();
    CHECK_FAILS(st_signals_destroy(signals), EBUSY);
    run_on_os_thread(raise_signal, AS_POINTER(SIGTERM));
    CHECK_EQ(join(waiter), SIGTERM);
    st_thread_interrupt(waiter = spawn_and_run(await_signal, signals));
    CHECK_EQ(join(waiter), -EINTR);
    OK(st_signals_destroy(signals));
}

TEST(two_signals_reach_two_waiters)
{
    st_signals_t signals = SIGNALS(SIGHUP, SIGTERM);
    st_thread_t waiter = spawn_and_run(await_signal, signals);

    CHECK(raise(SIGHUP) == 0 && raise(SIGTERM) == 0);
    CHECK_EQ(st_signals_wait(signals, 0), SIGHUP);
    CHECK_EQ(join(waiter), SIGTERM);
    OK(st_signals_destroy(signals));
}

static int receive_on_every_vp(int index, void *barrier)
{
    st_signals_t signals = SIGNALS(SIGUSR1);

    pthread_barrier_wait(barrier);
    if (index == 0)
        OK(kill(getpid(), SIGUSR1));
    CHECK_EQ(st_signals_wait(signals, TEST_TIMEOUT_US), SIGUSR1);
    return st_signals_destroy(signals);
}

TEST(every_set_receives_a_signal_and_the_last_restores_the_old_action)
{
    pthread_barrier_t barrier;

    signal(SIGUSR1, SIG_IGN);
    OK(pthread_barrier_init(&barrier, nullptr, 3));
    OK(st_vp_run(3, receive_on_every_vp, &barrier));
    CHECK(signal(SIGUSR1, SIG_DFL) == SIG_IGN);
}

TEST(a_blocked_pending_signal_is_received)
{
    sigset_t mask;

    sigemptyset(&mask);
    sigaddset(&mask, SIGTERM);
    CHECK(pthread_sigmask(SIG_BLOCK, &mask, nullptr) == 0 && raise(SIGTERM) == 0);

    st_signals_t signals = SIGNALS(SIGTERM);

    CHECK_EQ(st_signals_wait(signals, TEST_TIMEOUT_US), SIGTERM);
    st_destroy();
    OK(st_signals_destroy(signals));
}

TEST(a_set_with_a_bad_signal_changes_nothing)
{
    static const int bad[] = {0, -1, 1000, SIGKILL, SIGSEGV};

    signal(SIGHUP, SIG_DFL);
    for (int i = 0; i < COUNT(bad); i++)
        CHECK_NULL(SIGNALS(SIGHUP, bad[i]), EINVAL);
    CHECK_NULL(st_signals_new(nullptr, 1), EINVAL);
    CHECK(signal(SIGHUP, SIG_DFL) == SIG_DFL);
}

static st_signals_t inherited;
static st_thread_t inherited_waiter;

static void signal_both_processes(void)
{
    OK(kill(getppid(), SIGUSR1));
    OK(raise(SIGUSR2));
    CHECK_EQ(join(inherited_waiter), SIGUSR2);
    CHECK_FAILS(st_signals_wait(inherited, 20 * MILLISECOND), ETIME);
}

TEST(after_a_fork_each_process_receives_its_own_signals)
{
    inherited_waiter = spawn_and_run(await_signal, inherited = SIGNALS(SIGUSR1, SIGUSR2));

    const struct child_result child_result = run_in_child(signal_both_processes);

    CHECK_EXIT_STATUS(child_result, 0);
    CHECK_EQ(join(inherited_waiter), SIGUSR1);
    OK(st_signals_destroy(inherited));
}

/* ---- Children ---- */

static void check_exit(st_child_t child, int code)
{
    const int status = st_child_wait(child, TEST_TIMEOUT_US);

    CHECK(status >= 0 && WIFEXITED(status));
    CHECK_EQ(WEXITSTATUS(status), code);
    CHECK_EQ(st_child_wait(child, 0), status);
    CHECK_FAILS(st_child_kill(child, SIGTERM), ESRCH);
    OK(st_child_destroy(child));
}

static void expect_output_and_close(st_stream_t stream, const char *expected)
{
    expect_text(stream, expected);
    expect_eof(stream);
    OK(st_stream_close(stream, TEST_TIMEOUT_US));
}

static void check_three_pipes(void)
{
    st_stream_t input, output, errors;
    st_child_t child = st_child_start(
        STRINGS("sh", "-c", "read a; echo \"$a $0 $B\"; echo oh >&2; exit 3", "$(x); *"),
        STRINGS("B=b"), &input, &output, &errors);

    CHECK(child);
    write_and_flush(input, "a\n");
    OK(st_stream_close(input, TEST_TIMEOUT_US));
    expect_output_and_close(output, "a $(x); * b\n");
    expect_output_and_close(errors, "oh\n");
    check_exit(child, 3);
}

TEST(a_child_gets_verbatim_arguments_its_environment_and_its_pipes)
{
    const int descriptor_count = count_descriptors();

    check_three_pipes();
    CHECK_EQ(count_descriptors(), descriptor_count);
}

TEST(pipes_reach_the_child_of_a_daemon_that_has_closed_its_standard_streams)
{
    for (int i = 0; i < 3; i++)
        close(i);
    check_three_pipes();
}

TEST(output_and_errors_can_share_a_pipe)
{
    st_stream_t both;
    st_child_t child = st_child_start(STRINGS("sh", "-c", "echo 1; echo 2 >&2; echo 3"), nullptr,
                                      nullptr, &both, &both);

    expect_output_and_close(both, "1\n2\n3\n");
    check_exit(child, 0);
}

static void *write_input(void *input)
{
    char *const bytes = create_random_bytes(MIB, 1);

    CHECK_EQ(st_stream_write(input, bytes, MIB, TEST_TIMEOUT_US), MIB);
    free(bytes);
    return encode_result(st_stream_close(input, TEST_TIMEOUT_US));
}

TEST(a_child_reads_eof_although_a_sibling_started_later)
{
    st_stream_t input, output, sibling_input;
    st_child_t cat = st_child_start(STRINGS("cat"), nullptr, &input, &output, nullptr);
    st_child_t sibling = st_child_start(STRINGS("cat"), nullptr, &sibling_input, nullptr, nullptr);
    st_thread_t writer = spawn(write_input, input);
    char *const bytes = create_random_bytes(MIB, 1);

    expect_bytes(output, bytes, MIB);
    expect_output_and_close(output, "");
    OK(join(writer));
    check_exit(cat, 0);
    OK(st_stream_close(sibling_input, TEST_TIMEOUT_US));
    check_exit(sibling, 0);
    free(bytes);
}

TEST(a_child_inherits_neither_the_ignored_sigpipe_nor_a_blocked_mask)
{
    static const int fatal[] = {SIGPIPE, SIGTERM};
    sigset_t all;

    sigfillset(&all);
    OK(pthread_sigmask(SIG_BLOCK, &all, nullptr));
    for (int i = 0; i < COUNT(fatal); i++) {
        st_stream_t input, output;
        st_child_t child = st_child_start(STRINGS("cat"), nullptr, &input, &output, nullptr);

        write_and_flush(input, "running\n");
        expect_text(output, "running\n");
        OK(st_child_kill(child, fatal[i]));

        const int status = st_child_wait(child, TEST_TIMEOUT_US);

        CHECK(status >= 0 && WIFSIGNALED(status) && WTERMSIG(status) == fatal[i]);
        OK(st_child_destroy(child));
        abort_and_close_both((struct streams){input, output});
    }
}

static void *await_child(void *child)
{
    return encode_result(st_child_wait(child, TEST_TIMEOUT_US));
}

TEST(a_wait_is_interruptible_and_destroy_kills_and_reaps)
{
    for (int destroys_vp = 0; destroys_vp <= 1; destroys_vp++) {
        st_child_t child =
            st_child_start(STRINGS("sleep", "100"), nullptr, nullptr, nullptr, nullptr);
        st_thread_t waiter = spawn_and_run(await_child, child);
        const pid_t pid = st_child_pid(child);

        CHECK_FAILS(st_child_wait(child, MILLISECOND), ETIME);
        CHECK_FAILS(st_child_destroy(child), EBUSY);
        st_thread_interrupt(waiter);
        CHECK_EQ(join(waiter), -EINTR);
        if (destroys_vp)
            st_destroy();
        OK(st_child_destroy(child));
        CHECK_FAILS(waitpid(pid, nullptr, WNOHANG), ECHILD);
    }
}

TEST(a_child_that_was_reaped_by_other_means_has_no_status)
{
    signal(SIGCHLD, SIG_IGN);

    st_child_t child = st_child_start(STRINGS("true"), nullptr, nullptr, nullptr, nullptr);

    CHECK_FAILS(st_child_wait(child, TEST_TIMEOUT_US), ECHILD);
    OK(st_child_destroy(child));
}

TEST(a_program_that_is_missing_is_an_error_and_leaks_nothing)
{
    const int descriptor_count = count_descriptors();
    st_stream_t output;
    st_child_t child =
        st_child_start(STRINGS("/no/such/program"), nullptr, nullptr, &output, nullptr);

    /* An emulator's vfork shares no memory, so the child cannot report the error. */
    if (child && is_instrumented()) {
        abort_and_close(output);
        check_exit(child, 127);
    } else {
        CHECK(!child && errno == ENOENT);
    }
    CHECK_NULL(st_child_start(STRINGS(nullptr), nullptr, nullptr, nullptr, nullptr), EINVAL);
    CHECK_EQ(count_descriptors(), descriptor_count);
}

/* ---- What a child inherits ---- */

static void check_output(const char *const argv[], const char *expected)
{
    st_stream_t output;
    st_child_t child = st_child_start(argv, nullptr, nullptr, &output, nullptr);

    CHECK(child);
    expect_output_and_close(output, expected);
    check_exit(child, 0);
}

static void set_soft_limit(rlim_t soft_limit)
{
    struct rlimit limit;

    OK(getrlimit(RLIMIT_NOFILE, &limit));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){soft_limit, limit.rlim_max}));
}

static int check_child_limit(int, void *expected)
{
    check_output(STRINGS("sh", "-c", "ulimit -Sn"), expected);
    return 0;
}

BARE_TEST(a_child_gets_the_original_descriptor_limit_unless_the_program_has_set_one)
{
    struct rlimit limit;

    if (is_instrumented())
        test_skip("valgrind and emulators virtualize resource limits");
    set_soft_limit(200);
    OK(st_init());
    check_child_limit(0, "200\n");
    OK(st_vp_run(2, check_child_limit, "200\n"));
    OK(getrlimit(RLIMIT_NOFILE, &limit));
    CHECK_EQ(limit.rlim_cur, limit.rlim_max);
    set_soft_limit(300);
    check_child_limit(0, "300\n");
}

TEST(a_child_has_no_signal_blocked_or_ignored_and_the_parent_keeps_its_mask)
{
    sigset_t mask;

    if (is_instrumented())
        test_skip("valgrind and emulators virtualize signals");
    signal(SIGRTMAX, SIG_IGN);
    sigemptyset(&mask);
    sigaddset(&mask, SIGUSR1);
    OK(pthread_sigmask(SIG_SETMASK, &mask, nullptr));
    check_output(STRINGS("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"),
                 "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    OK(pthread_sigmask(SIG_BLOCK, nullptr, &mask));
    CHECK(sigismember(&mask, SIGUSR1) && !sigismember(&mask, SIGTERM));
}

static st_netfd_t accept_connection(void)
{
    struct sockaddr_in address;
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address), client = connect_to(&address);
    st_netfd_t accepted = st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US);

    CHECK(accepted);
    OK(st_netfd_close(listener));
    OK(st_netfd_close(client));
    return accepted;
}

static const char *format_fd_path(int fd)
{
    static char path[32];

    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return path;
}

static bool is_inherited(int fd)
{
    st_child_t child = st_child_start(STRINGS("test", "-e", format_fd_path(fd)), nullptr, nullptr,
                                      nullptr, nullptr);
    const int status = st_child_wait(child, TEST_TIMEOUT_US);

    CHECK(status >= 0 && WIFEXITED(status));
    OK(st_child_destroy(child));
    return WEXITSTATUS(status) == 0;
}

TEST(a_child_inherits_only_descriptors_that_the_program_owns)
{
    st_netfd_t netfds[] = {accept_connection(), st_open("/dev/null", O_RDONLY, 0)};

    for (int i = 0; i < COUNT(netfds); i++) {
        const int fd = st_netfd_fileno(netfds[i]), duplicate = dup(fd);

        CHECK(duplicate >= 0);
        CHECK(!is_inherited(fd));
        CHECK(is_inherited(duplicate));
        OK(st_netfd_close(netfds[i]));
        CHECK_EQ(dup2(duplicate, fd), fd);
        CHECK(is_inherited(fd));
        CHECK(close(fd) == 0 && close(duplicate) == 0);
    }
}

TEST(a_programs_own_exec_inherits_accepted_sockets_and_opened_files)
{
    st_netfd_t netfds[] = {accept_connection(), st_open("/dev/null", O_RDONLY, 0)};

    for (int i = 0; i < COUNT(netfds); i++) {
        const char *const path = format_fd_path(st_netfd_fileno(netfds[i]));
        const pid_t pid = fork();

        if (pid == 0)
            _exit(execlp("test", "test", "-e", path, (char *)nullptr));
        OK(wait_for_child(pid));
        OK(st_netfd_close(netfds[i]));
    }
}

static atomic_bool is_spawning_done;

static void open_and_close_descriptors(void)
{
    char address[ST_ADDRESS_TEXT_SIZE];

    snprintf(address, sizeof address, "@libst-process-test-%d", gettid());

    st_netfd_t listener = st_listen(address, 0, TEST_TIMEOUT_US);

    while (!is_spawning_done) {
        st_stream_t client = dial_or_fail(address);

        OK(st_netfd_close(st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US)));
        abort_and_close(client);
        client = dial_or_fail(address);
        abort_and_close(st_stream_new(st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US)));
        OK(st_netfd_close(st_open("/dev/zero", O_RDONLY, 0)));
        abort_and_close(client);
    }
    OK(st_netfd_close(listener));
}

static void list_child_descriptors(char *list, size_t size)
{
    st_stream_t output;
    st_child_t child =
        st_child_start(STRINGS("ls", "-m", "/proc/self/fd"), nullptr, nullptr, &output, nullptr);

    CHECK_OP(st_stream_read_until(output, list, size, "\n", TEST_TIMEOUT_US), >, 0);
    check_exit(child, 0);
    abort_and_close(output);
}

static int run_spawn_race(int index, void *expected)
{
    char list[256];

    if (index > 0) {
        open_and_close_descriptors();
        return 0;
    }
    for (int i = 0; i < 50; i++) {
        list_child_descriptors(list, sizeof list);
        CHECK_TEXT(list, (const char *)expected);
    }
    is_spawning_done = true;
    return 0;
}

TEST(descriptors_that_other_vps_open_and_close_during_a_spawn_do_not_leak)
{
    char expected[256];

    list_child_descriptors(expected, sizeof expected);
    OK(st_vp_run(3, run_spawn_race, expected));
}

TEST(the_path_search_skips_bad_entries_and_runs_no_shell)
{
    char directory[] = "/tmp/libst-test-XXXXXX";

    if (is_instrumented())
        test_skip("needs a vfork that shares memory");
    CHECK(mkdtemp(directory) && chdir(directory) == 0);

    const int file = open("true", O_WRONLY | O_CREAT, 0600);

    CHECK(write(file, "exit 0\n", 7) == 7 && close(file) == 0);
    OK(setenv("PATH", "/no/such/directory:/dev/null::/usr/bin:/bin", 1));
    check_output(STRINGS("true"), "");
    CHECK_NULL(st_child_start(STRINGS(""), nullptr, nullptr, nullptr, nullptr), ENOENT);
    CHECK_NULL(st_child_start(STRINGS("no-such-program"), nullptr, nullptr, nullptr, nullptr),
               ENOENT);
    OK(setenv("PATH", ".:/no/such/directory", 1));
    CHECK_NULL(st_child_start(STRINGS("true"), nullptr, nullptr, nullptr, nullptr), EACCES);
    OK(chmod("true", 0700));
    CHECK_NULL(st_child_start(STRINGS("true"), nullptr, nullptr, nullptr, nullptr), ENOEXEC);
    CHECK_FAILS(waitpid(-1, nullptr, WNOHANG), ECHILD);
    CHECK(unlink("true") == 0 && rmdir(directory) == 0);
}

TEST(waiting_for_a_child_works_when_pidfd_open_fails)
{
    st_stream_t input;
    st_child_t child = st_child_start(STRINGS("cat"), nullptr, &input, nullptr, nullptr);

    set_soft_limit(0);

    st_thread_t waiter = spawn_and_run(await_child, child);

    CHECK_FAILS(st_child_wait(child, ST_UTIME_NO_WAIT), ETIME);
    CHECK_FAILS(st_child_wait(child, 5 * MILLISECOND), ETIME);
    CHECK_FAILS(st_child_destroy(child), EBUSY);
    st_thread_interrupt(waiter);
    CHECK_EQ(join(waiter), -EINTR);
    waiter = spawn_and_run(await_child, child);
    OK(st_stream_close(input, TEST_TIMEOUT_US));
    OK(join(waiter));
    check_exit(child, 0);
    set_soft_limit(200);
}
