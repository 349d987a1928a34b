/*
 * Takes the backtrace of a VP's running thread. A handled signal makes sleep(), poll() and many
 * other calls fail with EINTR, and checking before sending one would be a race. So none is sent:
 *
 *   - If the thread is blocked, /proc gives its pc and sp, and its stack is read from here.
 *   - If it is running, a timer is set on its own CPU clock. The kernel raises that timer's signal
 *     as the thread returns to user mode, when no system call is in progress.
 */
#include "sample.h"

#include "backtrace.h"
#include "core/libc.h"
#include "core/os_thread.h"
#include "core/segv.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/utsname.h>

constexpr st_utime_t POLL_INTERVAL_US = 1000;           /* the shortest clock tick */
constexpr st_utime_t SAMPLE_TIMEOUT_US = ST__SECOND_US; /* a sample normally takes one tick */
constexpr int NO_TIMER = -1;
constexpr size_t STATUS_SIZE = 4096; /* /proc's status file has about 1,500 bytes */

struct st__sample {
    struct st__tracer tracer;
    const struct _st_thread *thread;
    uint64_t time_slice;
    struct st__trace trace;
    int timer;
    atomic_bool is_handled;
};

/* Reads /proc/self/task/TID/`name` into `text`. Returns false with errno if it is unreadable or
 * empty. */
static bool read_task_file(const struct st__vp *vp, const char *name, char *text, size_t size)
{
    snprintf(text, size, "/proc/self/task/%d/%s", (int)vp->os_thread_id, name);

    const int fd = open(text, O_RDONLY | O_CLOEXEC);
    const ssize_t length = fd < 0 ? -1 : st__libc.read(fd, text, size - 1);

    if (fd >= 0) {
        const int error = length < 0 ? errno : ENODATA;

        close(fd);
        errno = error;
    }
    text[length < 0 ? 0 : length] = '\0';
    return length > 0;
}

static const char *read_status_field(const struct st__vp *vp, const char *name,
                                     char text[STATUS_SIZE])
{
    const char *const field =
        read_task_file(vp, "status", text, STATUS_SIZE) ? strstr(text, name) : nullptr;

    return field ? field + strlen(name) : nullptr;
}

/* ---- Blocked ---- */

/* After setuid() a process can read its threads' `status` files, but not their `syscall` files. */
static bool is_blocked_without_access(const struct st__vp *vp)
{
    char text[STATUS_SIZE];
    const char *const state = read_task_file(vp, "syscall", text, sizeof text) || errno != EACCES
                                  ? nullptr
                                  : read_status_field(vp, "\nState:\t", text);

    return state && *state != 'R';
}

/* The `syscall` file contains "running", or else ends with sp and pc. */
static bool trace_if_blocked(const struct st__vp *vp, struct st__sample *sample,
                             struct st__trace *trace)
{
    char before[256], after[sizeof before];
    char *pc_text;

    if (!read_task_file(vp, "syscall", before, sizeof before) || !(pc_text = strrchr(before, ' ')))
        return false;

    const char *const sp_text = memrchr(before, ' ', (size_t)(pc_text - before));
    const struct st__registers registers = {
        .pc = strtoull(pc_text, nullptr, 16),
        .sp = sp_text ? strtoull(sp_text, nullptr, 16) : 0,
    };

    st__trace_running(&sample->tracer, sample->thread, registers, trace);
    return read_task_file(vp, "syscall", after, sizeof after) && strcmp(before, after) == 0 &&
           st__get_time_slice(vp) == sample->time_slice;
}

/* ---- Running ---- */

static struct st__signal_continuation take_sample(int, siginfo_t *, void *context)
{
    const struct st__signal_continuation continuation = {.mask = st__block_signals()};
    struct st__vp *const vp = st__vp;
    struct st__sample *const sample = atomic_exchange(&vp->sample, nullptr);

    if (!sample)
        return continuation;
    if (vp->run_queue.head == sample->time_slice && vp->current == sample->thread)
        st__trace_running(&sample->tracer, sample->thread, st__md_get_signal_registers(context),
                          &sample->trace);
    sample->is_handled = true;
    return continuation;
}

static void handle_sample_signal(int number, siginfo_t *info, void *context)
{
    if (st__vp && info->si_code == SI_TIMER)
        st__run_on_signal_stack(number, info, context, take_sample);
}

static bool is_signal_available(void)
{
    struct sigaction action;

    return sigaction(ST__SAMPLE_SIGNAL, nullptr, &action) == 0 &&
           (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN ||
            action.sa_sigaction == handle_sample_signal);
}

void st__unblock_sample_signal(void)
{
    sigset_t set;

    sigemptyset(&set);
    sigaddset(&set, ST__SAMPLE_SIGNAL);
    if (is_signal_available())
        pthread_sigmask(SIG_UNBLOCK, &set, nullptr);
}

/* A blocked signal would stay pending, and interrupt a ppoll() or sigsuspend() that unblocks it. */
static bool is_signal_unblocked(const struct st__vp *vp)
{
    char text[STATUS_SIZE];
    const char *const mask = read_status_field(vp, "\nSigBlk:\t", text);

    return mask && !(strtoull(mask, nullptr, 16) >> (ST__SAMPLE_SIGNAL - 1) & 1);
}

/*
 * Before Linux 6.6 the signal may be raised in the clock tick itself, during a system call. There
 * the timer counts only user time, which advances only on ticks outside system calls.
 */
static clockid_t get_cpu_clock(const struct st__vp *vp)
{
    enum { CLOCK_TYPE_MASK = 3, USER_TIME = 1 }; /* the low bits of a CPU clock's id */
    struct utsname system;
    clockid_t clock = 0;

    pthread_getcpuclockid(vp->os_thread, &clock);
    uname(&system);
    return strverscmp(system.release, "6.6") >= 0 ? clock : (clock & ~CLOCK_TYPE_MASK) | USER_TIME;
}

/* Uses raw system calls, since libcs name the thread id field of struct sigevent differently. */
static void set_timer(struct st__vp *vp, struct st__sample *sample)
{
    struct sigaction action = {.sa_sigaction = handle_sample_signal,
                               .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    const struct {
        union sigval value;
        int signal, notify, thread, padding[11];
    } event = {.signal = ST__SAMPLE_SIGNAL, .notify = SIGEV_THREAD_ID, .thread = vp->os_thread_id};
    int timer;

    sigfillset(&action.sa_mask);
    if (!is_signal_available() || !is_signal_unblocked(vp) ||
        sigaction(ST__SAMPLE_SIGNAL, &action, nullptr) < 0 ||
        syscall(SYS_timer_create, get_cpu_clock(vp), &event, &timer) < 0)
        return;
    sample->timer = timer;
    vp->sample = sample;
    syscall(SYS_timer_settime, timer, 0, &(struct itimerspec){.it_value.tv_nsec = 1000}, nullptr);
}

/* Returns when the signal handler has finished with `sample`, or can no longer get it. */
static void cancel_timer(struct st__vp *vp, struct st__sample *sample)
{
    if (sample->timer == NO_TIMER)
        return;
    syscall(SYS_timer_delete, sample->timer);
    if (!atomic_exchange(&vp->sample, nullptr))
        while (!sample->is_handled)
            st__sleep_os_thread(POLL_INTERVAL_US);
}

/* ---- Sampling ---- */

/* Fills in sample->trace if possible. Returns the thread's state, as text for the report. */
static const char *capture_backtrace(struct st__vp *vp, struct st__sample *sample)
{
    const st_utime_t deadline = st__get_monotonic_time() + SAMPLE_TIMEOUT_US;
    struct st__trace trace;
    bool is_blocked, is_access_denied = false;

    while (!(is_blocked = trace_if_blocked(vp, sample, &trace)) && !sample->is_handled &&
           !(is_access_denied = is_blocked_without_access(vp)) &&
           st__get_time_slice(vp) == sample->time_slice && st__get_monotonic_time() < deadline) {
        if (sample->timer == NO_TIMER)
            set_timer(vp, sample);
        st__sleep_os_thread(POLL_INTERVAL_US);
    }
    cancel_timer(vp, sample);
    if (sample->trace.depth > 0)
        return "running";
    if (is_blocked) {
        sample->trace = trace;
        return "blocked in the kernel";
    }
    if (st__get_time_slice(vp) != sample->time_slice)
        return "but yielded before its backtrace was taken";
    if (is_access_denied)
        return "blocked in the kernel; for a backtrace, call prctl(PR_SET_DUMPABLE, 1) after "
               "setuid";
    return sample->timer == NO_TIMER
               ? "and has no backtrace: SIGURG is blocked or has a handler, or /proc cannot be read"
               : "and has no backtrace: SIGURG was not delivered, and /proc shows no system call";
}

void st__sample_thread(struct st__vp *vp, const struct _st_thread *thread, uint64_t time_slice,
                       FILE *out)
{
    struct st__sample sample = {
        .tracer = {st__images_open(true), st__get_os_stack_range(vp)},
        .thread = thread,
        .time_slice = time_slice,
        .timer = NO_TIMER,
    };

    if (!sample.tracer.images) {
        fputs("and has no backtrace: out of memory\n", out);
        return;
    }
    fprintf(out, "%s\n", capture_backtrace(vp, &sample));
    st__trace_write(sample.tracer.images, &sample.trace, out);
    st__images_close(sample.tracer.images);
}
