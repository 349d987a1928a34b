/*
 * The monitor: an OS thread that runs the watchdog and writes the dumps that signals request, since
 * a stalled VP can do neither. It exists while either is enabled and the process has a VP.
 */
#include "monitor.h"

#include "core/libc.h"
#include "core/os_thread.h"
#include "dump.h"
#include "interface.h"
#include "report_output.h"
#include "sample.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Weak, so that a static program links the dump code only if it calls st_dump*() itself. */
#pragma weak st_dump
#pragma weak st__answer_dump_requests
#pragma weak st__dump_reset_after_fork

constexpr st_utime_t CHECKS_PER_THRESHOLD = 8; /* so a stall is detected at most an eighth late */
constexpr st_utime_t MIN_THRESHOLD_US = 1000;  /* Linux often preempts an OS thread for this long */
constexpr st_utime_t MAX_CHECK_INTERVAL_US = ST__SECOND_US; /* keeps reported durations close */
constexpr st_utime_t FORK_LOCK_RETRY_US = 100; /* about the duration of a check or a fork */

atomic_int st__signal_dump_fd = -1;

static _Atomic st_utime_t stall_threshold; /* 0 while the watchdog is off */
static atomic_int watchdog_fd;
static atomic_bool is_threshold_set, is_dump_requested, is_stopping;
static atomic_int wakeup_count; /* the futex on which the monitor sleeps */

static pthread_mutex_t control_lock = PTHREAD_MUTEX_INITIALIZER; /* protects the next two */
static pthread_t monitor_thread;
static bool is_running;

/* ---- The OS thread ---- */

/*
 * A sanitizer's malloc stays locked in the child of a fork if another OS thread was inside it,
 * which a single-threaded program cannot expect. This lock excludes forks while the monitor works.
 */
static atomic_bool is_fork_lock_held;

static void acquire_fork_lock(void)
{
    while (atomic_exchange(&is_fork_lock_held, true))
        st__sleep_os_thread(FORK_LOCK_RETRY_US);
}

static void release_fork_lock(void)
{
    is_fork_lock_held = false;
}

static void wake_monitor(void)
{
    wakeup_count++;
    st__futex_wake(&wakeup_count);
}

static void *monitor_main(void *unused)
{
    st_utime_t last_check_time = st__get_monotonic_time();

    pthread_setname_np(pthread_self(), "st-monitor");
    for (int seen_count = wakeup_count; !is_stopping; seen_count = wakeup_count) {
        const st_utime_t threshold = stall_threshold, now = st__get_monotonic_time();
        const st_utime_t interval =
            st__min(threshold / CHECKS_PER_THRESHOLD, MAX_CHECK_INTERVAL_US);

        /* A late wake-up means that the whole process was stopped, which is not a stall. */
        if (threshold)
            st__watchdog_check(watchdog_fd, threshold,
                               st__min(now - last_check_time, 2 * interval));
        last_check_time = now;
        if (atomic_exchange(&is_dump_requested, false))
            st_dump(st__signal_dump_fd);
        release_fork_lock();
        st__futex_wait(&wakeup_count, seen_count, threshold ? interval : ST_UTIME_NO_TIMEOUT);
        acquire_fork_lock();
    }
    release_fork_lock();
    return unused;
}

static void stop_monitor(void)
{
    is_stopping = true;
    wake_monitor();
    st__libc.pthread_join(monitor_thread, nullptr);
    is_running = false;
}

/* Valgrind reports what libc keeps for a live OS thread as possibly lost. */
static void stop_monitor_at_exit(void)
{
    st__libc.pthread_mutex_lock(&control_lock);
    if (is_running)
        stop_monitor();
    pthread_mutex_unlock(&control_lock);
}

static void install_sanitizer_handlers(void)
{
    if (st__has_sanitizer())
        pthread_atfork(acquire_fork_lock, release_fork_lock, nullptr);
    if (st__is_under_valgrind())
        atexit(stop_monitor_at_exit);
}

static int start_monitor(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    st__libc.pthread_once(&once, install_sanitizer_handlers);
    acquire_fork_lock(); /* monitor_main() releases it */
    is_stopping = false;
    is_running = st__os_thread_start(&monitor_thread, monitor_main) == 0;
    if (!is_running)
        release_fork_lock();
    return is_running ? 0 : -1;
}

static bool is_monitor_enabled(void)
{
    return stall_threshold || st__signal_dump_fd >= 0;
}

static void prepare_vp_for_sampling(void)
{
    if (is_monitor_enabled() && st__vp)
        st__unblock_sample_signal();
}

int st__monitor_apply_settings(void)
{
    int result = 0;

    st__libc.pthread_mutex_lock(&control_lock);
    st__registry_lock();

    const bool is_needed = is_monitor_enabled() && !st__list_is_empty(&st__registry);

    if (is_needed)
        ST__FOR_EACH (link, &st__registry)
            ST__CONTAINER_OF(link, struct st__vp, link)->debug_request_pending = true;
    st__registry_unlock();
    prepare_vp_for_sampling();
    if (is_needed && is_running)
        wake_monitor();
    else if (is_needed)
        result = start_monitor();
    else if (is_running)
        stop_monitor();
    pthread_mutex_unlock(&control_lock);
    return result;
}

static void print_error(const char *text)
{
    st__write_report(STDERR_FILENO, text, strlen(text));
}

static void read_environment(void)
{
    const char *const text = secure_getenv("ST_WATCHDOG_MS");
    char *end;

    if (!text)
        return;

    const long long milliseconds = strtoll(text, &end, 10);

    if (milliseconds < 0 || milliseconds > INT32_MAX || end[strspn(end, " \t\n")]) {
        print_error("st: ST_WATCHDOG_MS must be a number of milliseconds; the watchdog is off\n");
        return;
    }
    watchdog_fd = STDERR_FILENO;
    stall_threshold = (st_utime_t)milliseconds * 1000;
}

void st__monitor_update(void)
{
    ST__PRESERVE_ERRNO {
        if (!atomic_exchange(&is_threshold_set, true))
            read_environment();
        if (st__monitor_apply_settings() < 0)
            print_error(
                "st: cannot start the monitor OS thread for the watchdog and signal dumps\n");
    }
}

void st__handle_debug_request(struct st__vp *vp)
{
    vp->debug_request_pending = false;
    prepare_vp_for_sampling();
    if (st__answer_dump_requests)
        st__answer_dump_requests(vp);
}

void st__monitor_reset_after_fork(void)
{
    if (st__dump_reset_after_fork)
        st__dump_reset_after_fork();
    pthread_mutex_init(&control_lock, nullptr);
    release_fork_lock();
    is_running = false;
    is_dump_requested = false;
    if (st__vp)
        st__vp->watchdog_state = (struct st__watchdog_state){};
    if (is_monitor_enabled() && st__sanitize_allows_threads_after_fork())
        st__monitor_update();
}

/* ---- Settings ---- */

int st_watchdog(int osfd, st_utime_t threshold)
{
    if (threshold == ST_UTIME_NO_TIMEOUT)
        threshold = 0;
    else if (threshold < MIN_THRESHOLD_US)
        return st__fail(EINVAL);
    else if (fcntl(osfd, F_GETFD) < 0)
        return -1;
    is_threshold_set = true;
    watchdog_fd = osfd;
    stall_threshold = threshold;
    if (st__monitor_apply_settings() == 0)
        return 0;
    stall_threshold = 0;
    return -1;
}

void st__monitor_request_dump(void)
{
    is_dump_requested = true;
    wake_monitor();
}
