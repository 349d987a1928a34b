/*
 * Hooks for pthread condition variables. Green threads wait on the address of one, and other
 * threads wait in libc. A signal goes to a green thread if there is one, and otherwise to libc.
 */
#include "join.h"
#include "mutex.h"

ST__DEFINE_LINK_ANCHOR(condition);

/* The attributes in __wrefs, since glibc 2.25. */
enum : unsigned { PROCESS_SHARED = 1, USES_MONOTONIC_CLOCK = 2 };

static const struct st__wait_type condition_wait_type = {.name = "pthread condition"};

static unsigned get_attributes(const pthread_cond_t *cond)
{
    return ST__LOAD_FIELD(cond->__data.__wrefs);
}

static clockid_t get_clock(const pthread_cond_t *cond)
{
    return get_attributes(cond) & USES_MONOTONIC_CLOCK ? CLOCK_MONOTONIC : CLOCK_REALTIME;
}

/* ---- Waiting in libc ---- */

static int call_libc(pthread_cond_t *cond, pthread_mutex_t *mutex, struct st__deadline deadline)
{
    if (!deadline.time)
        return NEXT(pthread_cond_wait)(cond, mutex);
    if (deadline.clock == get_clock(cond))
        return NEXT(pthread_cond_timedwait)(cond, mutex, deadline.time);
    return NEXT(pthread_cond_clockwait)(cond, mutex, deadline.clock, deadline.time);
}

/* libc releases `mutex` without its hook, so a green waiter is woken beforehand to block on it. */
static int wait_in_libc(pthread_cond_t *cond, pthread_mutex_t *mutex, struct st__deadline deadline)
{
    st__wake_address(mutex, 1);

    const int result = call_libc(cond, mutex, deadline);

    st__record_mutex_owner(mutex, result == ETIMEDOUT ? 0 : result);
    return result;
}

/* ---- Process-shared condition variables ---- */

struct proxy_wait {
    pthread_cond_t *cond;
    struct st__deadline deadline;
    pthread_mutex_t mutex; /* the proxy's own: it cannot release the caller's */
    atomic_bool has_started;
    pthread_t thread;
    pid_t pid;
    struct st__cleanup cleanup;
};

static void unlock_proxy_mutex(struct proxy_wait *const *wait)
{
    pthread_mutex_unlock(&(*wait)->mutex);
}

static void *run_proxy(void *arg)
{
    [[gnu::cleanup(unlock_proxy_mutex)]] struct proxy_wait *const wait = arg;

    pthread_mutex_lock(&wait->mutex);
    wait->has_started = true;
    st__wake_address(wait, 1);
    return (void *)(intptr_t)wait_in_libc(wait->cond, &wait->mutex, wait->deadline);
}

static bool is_proxy_starting(void *arg)
{
    const struct proxy_wait *const wait = arg;

    return !wait->has_started && wait->pid == st__cached_pid;
}

static void cancel_proxy(struct st__cleanup *cleanup)
{
    const struct proxy_wait *const wait = ST__CONTAINER_OF(cleanup, struct proxy_wait, cleanup);

    if (wait->pid == st__cached_pid) {
        pthread_cancel(wait->thread);
        NEXT(pthread_join)(wait->thread, nullptr);
    }
}

ST__SLOW static int wait_through_proxy(pthread_cond_t *cond, pthread_mutex_t *mutex,
                                       struct st__deadline deadline, const void *caller)
{
    struct proxy_wait wait = {.cond = cond,
                              .deadline = deadline,
                              .mutex = PTHREAD_MUTEX_INITIALIZER,
                              .pid = st__cached_pid};
    void *wait_result = nullptr; /* in a forked child, a spurious wake-up */

    if (st__start_proxy_thread(&wait.thread, run_proxy, &wait) != 0)
        return wait_in_libc(cond, mutex, deadline);
    st__push_thread_cleanup(&wait.cleanup, cancel_proxy);
    while (is_proxy_starting(&wait))
        st__wait_on_address(&wait, is_proxy_starting, &wait, &condition_wait_type,
                            ST_UTIME_NO_TIMEOUT);

    /* Once the proxy has released its mutex, it is a waiter and cannot miss a signal. */
    if (wait.pid == st__cached_pid) {
        NEXT(pthread_mutex_lock)(&wait.mutex);
        NEXT(pthread_mutex_unlock)(&wait.mutex);
    }

    int error = st__unlock_mutex(mutex);

    if (error)
        cancel_proxy(&wait.cleanup);
    else if (wait.pid == st__cached_pid)
        st__join_os_thread(wait.thread, &wait_result, ST__NO_DEADLINE);
    st__remove_thread_cleanup(&wait.cleanup);
    if (!error)
        error = st__lock_mutex(mutex, ST__NO_DEADLINE, caller);
    return error ? error : (int)(intptr_t)wait_result;
}

/* ---- Waiting ---- */

struct mutex_release {
    pthread_mutex_t *mutex;
    int error;
};

/* The validation step. The caller is already queued, so releasing and waiting are atomic. */
static bool release_mutex(void *arg)
{
    struct mutex_release *const release = arg;

    release->error = st__unlock_mutex(release->mutex);
    return release->error == 0;
}

/* Does not access `cond` after a wake-up, when another thread may have destroyed it. */
static int wait_on_condition(pthread_cond_t *cond, pthread_mutex_t *mutex,
                             struct st__deadline deadline, const void *caller)
{
    if (!st__may_caller_park(caller) || !st__is_valid_deadline(deadline))
        return wait_in_libc(cond, mutex, deadline);
    if (get_attributes(cond) & PROCESS_SHARED)
        return wait_through_proxy(cond, mutex, deadline, caller);

    struct mutex_release release = {.mutex = mutex};
    const int wait_error =
        st__wait_on_address_until(cond, release_mutex, &release, &condition_wait_type, deadline);

    if (release.error)
        return release.error;

    const int lock_error = st__lock_mutex(mutex, ST__NO_DEADLINE, caller);

    return lock_error ? lock_error : wait_error == ETIMEDOUT ? ETIMEDOUT : 0;
}

int pthread_cond_wait(pthread_cond_t *cond, pthread_mutex_t *mutex)
{
    return wait_on_condition(cond, mutex, ST__NO_DEADLINE, ST__CALLER);
}

int pthread_cond_timedwait(pthread_cond_t *cond, pthread_mutex_t *mutex,
                           const struct timespec *time)
{
    return wait_on_condition(cond, mutex, (struct st__deadline){get_clock(cond), time}, ST__CALLER);
}

int pthread_cond_clockwait(pthread_cond_t *cond, pthread_mutex_t *mutex, clockid_t clock,
                           const struct timespec *time)
{
    return wait_on_condition(cond, mutex, (struct st__deadline){clock, time}, ST__CALLER);
}

/* ---- Signalling ---- */

int pthread_cond_signal(pthread_cond_t *cond)
{
    return st__wake_address(cond, 1) > 0 ? 0 : NEXT(pthread_cond_signal)(cond);
}

/* libc's call comes first, because a woken green thread may destroy `cond`. */
int pthread_cond_broadcast(pthread_cond_t *cond)
{
    const int result = NEXT(pthread_cond_broadcast)(cond);

    st__wake_address(cond, SIZE_MAX);
    return result;
}
