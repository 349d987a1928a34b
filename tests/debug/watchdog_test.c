/* The watchdog's reports, and that it interrupts no system call. */
#include "report.h"

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/wait.h>

#define THRESHOLD_US (20 * MILLISECOND)
#define STALL_PREFIX                                                                               \
    "^st: stall: thread [0-9]+ \"staller\" has held the VP of OS thread [0-9]+ for "
#define BLOCKED STALL_PREFIX "[0-9]+ ms, blocked in the kernel\n"
#define RUNNING STALL_PREFIX "[0-9]+ ms, running\n"

static void start_watchdog(void)
{
    CHECK_EQ(st_watchdog(get_report_fd(), THRESHOLD_US), 0);
}

static void run_stalling_thread(void *(*start)(void *arg), void *arg)
{
    st_thread_t thread = spawn(start, arg);

    st_thread_setname(thread, "staller");
    join(thread);
}

/* The stalling threads below run until another OS thread has seen their report. */
static _Atomic bool is_reported;
static sem_t reported_semaphore;

static void *wait_for_stall_report(void *unused)
{
    wait_for_report("\"staller\" (has held|has not yielded)");
    is_reported = true;
    sem_post(&reported_semaphore);
    return unused;
}

static void run_until_reported(void *(*start)(void *arg), void *arg)
{
    pthread_t observer;

    is_reported = false;
    CHECK_EQ(sem_init(&reported_semaphore, 0, 0), 0);
    clear_report();
    CHECK_EQ(pthread_create(&observer, nullptr, wait_for_stall_report, nullptr), 0);
    run_stalling_thread(start, arg);
    CHECK_EQ(pthread_join(observer, nullptr), 0);
}

KEEP_FRAME static void *block_on_semaphore(void *unused)
{
    CHECK_EQ(sem_wait(&reported_semaphore), 0);
    return unused;
}

KEEP_FRAME static void *spin(void *unused)
{
    while (!is_reported)
        continue;
    return unused;
}

KEEP_FRAME static void *call_function(void *function)
{
    ((void *(*)(void *))function)(nullptr);
    PREVENT_TAIL_CALL;
    return nullptr;
}

static void check_blocked_and_running_reports(void)
{
    run_until_reported(call_function, (void *)block_on_semaphore);
    CHECK_REPORTS(BLOCKED ANY_FRAMES FRAME_OF("block_on_semaphore") FRAME_OF("call_function")
                      FRAME_OF("thread_main"));
    run_until_reported(call_function, (void *)spin);
    CHECK_REPORTS(RUNNING FRAME_OF("spin") FRAME_OF("call_function") FRAME_OF("thread_main"));
}

/* ---- Reports ---- */

TEST(a_blocking_call_and_a_busy_loop_have_backtraces)
{
    start_watchdog();
    check_blocked_and_running_reports();
}

TEST(backtraces_work_on_kernels_that_raise_timer_signals_in_the_tick)
{
    if (personality(UNAME26) < 0)
        test_skip("personality(UNAME26) is not permitted");
    start_watchdog();
    check_blocked_and_running_reports();
}

TEST(a_stall_is_reported_once_and_then_its_end)
{
    start_watchdog();
    run_until_reported(block_on_semaphore, nullptr);
    wait_for_report("^st: stall over: thread 2 yielded after about [0-9]+ ms$");
    CHECK_EQ(count_in_report(STALL_PREFIX), 1);
}

KEEP_FRAME static void *block_with_a_frame_pointer(void *size)
{
    volatile char *const buffer = __builtin_alloca((size_t)size);

    buffer[0] = 0;
    block_on_semaphore(nullptr);
    return AS_POINTER(buffer[0]);
}

KEEP_FRAME static void *call_generator(void *function)
{
    call_on_borrowed_stack(call_function, function);
    PREVENT_TAIL_CALL;
    return nullptr;
}

TEST(the_backtrace_passes_frame_pointers_and_borrowed_stacks)
{
    start_watchdog();
    run_until_reported(block_with_a_frame_pointer, AS_POINTER(1000));
    CHECK_REPORTS(BLOCKED ANY_FRAMES FRAME_OF("block_with_a_frame_pointer")
                      ANY_FRAMES FRAME_OF("thread_main"));
    run_until_reported(call_generator, (void *)block_on_semaphore);
    CHECK_REPORTS(BLOCKED ANY_FRAMES FRAME_OF("block_on_semaphore")
                      ANY_FRAMES FRAME_OF("call_generator") FRAME_OF("thread_main"));
    run_until_reported(call_generator, (void *)spin);
    CHECK_REPORTS(RUNNING FRAME_OF("spin") ANY_FRAMES FRAME_OF("call_generator")
                      FRAME_OF("thread_main"));
}

KEEP_FRAME static void leave_stale_frames(int depth)
{
    volatile char *const byte = __builtin_alloca((size_t)depth + 1);

    if (depth > 0)
        leave_stale_frames(depth - 1);
    *byte = 0;
}

/* The built-in call forces a frame pointer. The buffer keeps what earlier calls left there. */
KEEP_FRAME static void *block_above_stale_frames(void *)
{
    char buffer[512];

    __asm__ volatile("" : : "r"(buffer), "r"(__builtin_frame_address(0)) : "memory");
    while (!is_reported)
        poll(nullptr, 0, 50);
    return nullptr;
}

KEEP_FRAME static void *call_after_recursion(void *)
{
    leave_stale_frames(5);
    block_above_stale_frames(nullptr);
    PREVENT_TAIL_CALL;
    return nullptr;
}

TEST(the_backtrace_omits_calls_that_have_returned)
{
    start_watchdog();
    run_until_reported(call_after_recursion, nullptr);
    CHECK_REPORTS(BLOCKED ANY_FRAMES FRAME_OF("block_above_stale_frames")
                      FRAME_OF("call_after_recursion"));
}

static void *watch_own_vp(void *unused)
{
    sigset_t all;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, nullptr);
    CHECK_EQ(st_init(), 0);
    check_blocked_and_running_reports();
    return unused;
}

BARE_TEST(a_vp_on_another_os_thread_is_watched_though_it_blocks_all_signals)
{
    start_watchdog();
    run_on_os_thread(watch_own_vp, nullptr);
}

static void *signal_and_spin(void *unused)
{
    raise(SIGUSR1);
    return spin(unused);
}

TEST(a_dump_shows_the_thread_that_keeps_a_vp_from_answering)
{
    CHECK_EQ(st_dump_on_signal(SIGUSR1, get_report_fd()), 0);
    run_until_reported(signal_and_spin, nullptr);
    CHECK_REPORTS(
        "no answer in 500 ms\n\nthread 2 \"staller\" has not yielded, running\n" FRAME_OF("spin"));
}

static void *yield_repeatedly(void *unused)
{
    for (const int64_t end = get_monotonic_time() + 600 * MILLISECOND; get_monotonic_time() < end;)
        st_thread_yield();
    return unused;
}

TEST(a_vp_that_sleeps_or_yields_is_not_reported)
{
    CHECK_EQ(st_watchdog(get_report_fd(), 500 * MILLISECOND), 0);
    st_usleep(600 * MILLISECOND);
    run_stalling_thread(yield_repeatedly, nullptr);
    CHECK_OMITS("stall");
}

TEST(a_process_that_was_stopped_is_not_reported)
{
    int status;

    get_report_fd();

    const pid_t child = fork();

    if (child == 0) {
        CHECK_EQ(st_watchdog(get_report_fd(), 800 * MILLISECOND), 0);
        usleep(150 * MILLISECOND);
        raise(SIGSTOP);
        usleep(50 * MILLISECOND);
        _exit(EXIT_SUCCESS);
    }
    CHECK_EQ(waitpid(child, &status, WUNTRACED), child);
    usleep(900 * MILLISECOND);
    CHECK_EQ(kill(child, SIGCONT), 0);
    CHECK_EQ(wait_for_child(child), 0);
    CHECK_OMITS("stall");
}

/* ---- Blocking system calls ---- */

static int idle_sockets[2], empty_epoll;

/* Makes one of the calls that a signal would interrupt. Returns true if it timed out. */
static bool make_call(int call_index, int milliseconds)
{
    struct timeval interval = {0, milliseconds * 1000L};
    const struct timespec timeout = {0, milliseconds * 1000000L};
    sigset_t empty_set;

    sigemptyset(&empty_set);
    switch (call_index) {
    case 0:
        return nanosleep(&timeout, nullptr) == 0;
    case 1:
        return usleep((useconds_t)interval.tv_usec) == 0;
    case 2:
        return poll(nullptr, 0, milliseconds) == 0;
    case 3:
        return ppoll(nullptr, 0, &timeout, &empty_set) == 0;
    case 4:
        return select(0, nullptr, nullptr, nullptr, &interval) == 0;
    case 5:
        return epoll_wait(empty_epoll, &(struct epoll_event){0}, 1, milliseconds) == 0;
    case 6:
        return sigtimedwait(&empty_set, nullptr, &timeout) < 0 && errno == EAGAIN;
    default:
        setsockopt(idle_sockets[0], SOL_SOCKET, SO_RCVTIMEO, &interval, sizeof interval);
        return read(idle_sockets[0], &(char){0}, 1) < 0 && errno == EAGAIN;
    }
}

enum { CALL_TYPE_COUNT = 8 };

static void prepare_calls(void)
{
    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, idle_sockets), 0);
    CHECK_OP(empty_epoll = epoll_create1(0), >=, 0);
}

KEEP_FRAME static void *repeat_call(void *call_index)
{
    while (!is_reported) {
        const int64_t start = get_monotonic_time();

        CHECK(make_call((int)(intptr_t)call_index, 50));
        CHECK_OP(get_monotonic_time() - start, >=,
                 40 * MILLISECOND); /* sockets count in coarse ticks */
    }
    return nullptr;
}

TEST(no_call_is_shortened_or_failed)
{
    prepare_calls();
    start_watchdog();
    for (int call_index = 0; call_index < CALL_TYPE_COUNT; call_index++) {
        run_until_reported(repeat_call, AS_POINTER(call_index));
        CHECK_REPORTS(STALL_PREFIX ".*\n" ANY_FRAMES FRAME_OF("repeat_call"));
    }
}

/* Each time slice is sampled as running, and then makes system calls while the timer is set. */
TEST(a_call_that_starts_during_a_sample_is_not_interrupted)
{
    uint64_t seed = 1;

    prepare_calls();
    CHECK_EQ(st_watchdog(get_report_fd(), MILLISECOND), 0);
    for (int iteration = 0; iteration < 100 || count_in_report("running$") < 10; iteration++) {
        CHECK_OP(iteration, <, 3000);
        if (strlen(read_report()) > 200 * KIB)
            clear_report();
        busy_wait(MILLISECOND + (int64_t)get_random_below(&seed, 2 * MILLISECOND));
        for (int i = 0; i < 2000; i++)
            CHECK(make_call(2 + i % 5, 0));
        CHECK(make_call(iteration % (CALL_TYPE_COUNT - 1), 1));
        st_thread_yield();
    }
}

static void fail_on_signal(int number)
{
    _exit(number);
}

TEST(a_program_that_handles_sigurg_keeps_it)
{
    signal(SIGURG, fail_on_signal);
    start_watchdog();
    run_until_reported(spin, nullptr);
    CHECK_REPORTS(STALL_PREFIX ".* no backtrace: SIGURG");
    CHECK(signal(SIGURG, SIG_DFL) == fail_on_signal);
}

TEST(a_report_after_dropping_privileges_explains_how_to_get_backtraces)
{
    enum { NOBODY = 65534 };

    start_watchdog();
    if (geteuid() == 0 && setuid(NOBODY) < 0)
        test_skip("there is no user to change to");
    CHECK_EQ(prctl(PR_SET_DUMPABLE, 0), 0);
    run_until_reported(block_on_semaphore, nullptr);
    CHECK_REPORTS(STALL_PREFIX ".* blocked in the kernel; .*PR_SET_DUMPABLE");
    run_until_reported(spin, nullptr);
    CHECK_REPORTS(RUNNING FRAME_OF("spin"));
    CHECK_EQ(prctl(PR_SET_DUMPABLE, 1), 0);
    check_blocked_and_running_reports();
}

/* ---- Starting and stopping ---- */

static void wait_for_os_thread_count(int count)
{
    for (const int64_t deadline = get_monotonic_time() + TEST_TIMEOUT_US;
         count_os_threads() != count;)
        CHECK_OP(get_monotonic_time(), <, deadline);
}

BARE_TEST(the_monitor_exists_only_while_enabled_and_there_is_a_vp)
{
    CHECK_EQ(st_init(), 0);

    const int base_count = count_os_threads();

    start_watchdog();
    start_watchdog();
    CHECK_EQ(count_os_threads(), base_count + 1);
    st_destroy();
    wait_for_os_thread_count(base_count);
    CHECK_EQ(st_init(), 0);
    run_until_reported(block_on_semaphore, nullptr);
    CHECK_EQ(st_watchdog(-1, ST_UTIME_NO_TIMEOUT), 0);
    wait_for_os_thread_count(base_count);
}

TEST(the_watchdog_runs_in_both_processes_after_a_fork)
{
    start_watchdog();

    const struct child_result child_result = run_in_child(check_blocked_and_running_reports);

    CHECK_EXIT_STATUS(child_result, 0);
    check_blocked_and_running_reports();
}

static void do_nothing(void)
{
}

TEST(fork_and_st_destroy_are_safe_during_a_sample)
{
    CHECK_EQ(st_watchdog(open("/dev/null", O_WRONLY), MILLISECOND), 0);
    for (int i = 0; i < 40; i++) {
        busy_wait(MILLISECOND + i * 50);
        CHECK_EQ(run_in_child(i % 2 ? st_destroy : do_nothing).status, 0);
        st_thread_yield();
        busy_wait(MILLISECOND + i * 50);
        st_destroy();
        CHECK_EQ(st_init(), 0);
    }
}

static const char *environment_value;

static void start_from_the_environment(void)
{
    const int base_count = count_os_threads();

    CHECK_EQ(setenv("ST_WATCHDOG_MS", environment_value, 1), 0);
    CHECK_EQ(dup2(get_report_fd(), STDERR_FILENO), STDERR_FILENO);
    CHECK_EQ(st_init(), 0);
    if (count_os_threads() > base_count)
        run_until_reported(block_on_semaphore, nullptr);
}

static const char *run_with_environment(const char *value)
{
    environment_value = value;
    clear_report();
    CHECK_EQ(run_in_child(start_from_the_environment).status, 0);
    return read_report();
}

BARE_TEST(st_watchdog_ms_enables_the_watchdog)
{
    CHECK(strstr(run_with_environment("20"), "st: stall: thread 2"));
    CHECK(strstr(run_with_environment(" 20 "), "st: stall: thread 2"));
    CHECK(!*run_with_environment("0"));
    CHECK(!*run_with_environment(""));
    CHECK(strstr(run_with_environment("soon"), "must be a number"));
    CHECK(strstr(run_with_environment("-1"), "must be a number"));
}

TEST(bad_arguments_are_refused)
{
    CHECK_FAILS(st_watchdog(STDERR_FILENO, 999), EINVAL);
    CHECK_FAILS(st_watchdog(-1, THRESHOLD_US), EBADF);
}

static void ignore_signal(int)
{
}

TEST(a_sample_takes_no_more_of_the_programs_signal_stack_than_any_signal)
{
    enum { FILL_BYTE = 0x5c };
    static unsigned char memory[64 * KIB];
    const struct sigaction action = {.sa_handler = ignore_signal, .sa_flags = SA_ONSTACK};
    size_t unused_size = 0;

    if (is_instrumented())
        test_skip("a sanitizer wraps each signal handler in frames of its own");
    memset(memory, FILL_BYTE, sizeof memory);
    CHECK_EQ(sigaltstack(&(stack_t){.ss_sp = memory, .ss_size = sizeof memory}, nullptr), 0);
    CHECK_EQ(sigaction(SIGUSR2, &action, nullptr), 0);
    raise(SIGUSR2);
    while (memory[unused_size] == FILL_BYTE)
        unused_size++;
    start_watchdog();
    run_until_reported(spin, nullptr);
    CHECK_REPORTS(RUNNING FRAME_OF("spin"));
    for (size_t i = 0; i < unused_size - 256; i++) /* an unoptimized build has small frames */
        CHECK_EQ(memory[i], FILL_BYTE);
}
