/*
 * pthread_once() and call_once(), for every thread. libc's cannot be used: it links a record from
 * the caller's stack into a LIFO list of the OS thread, which a context switch would corrupt.
 */
#include "cxx_once.h"
#include "lock_wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>

ST__DEFINE_LINK_ANCHOR(once);

/* A control is NOT_STARTED, DONE, or RUNNING plus the OS thread's ID shifted by STATE_BITS. */
enum : int { NOT_STARTED = PTHREAD_ONCE_INIT, RUNNING = 1, DONE = 2, STATE_BITS = 2 };

struct once_call {
    atomic_int *control;
    int next_state;
    struct st__link link; /* in running_calls, if `cleanup.run` is set */
    struct st__cleanup cleanup;
};

/* The routines that green threads of this OS thread are running. */
static thread_local struct st__link running_calls;

static int get_running_state(void)
{
    return gettid() << STATE_BITS | RUNNING;
}

static void adopt_calls_after_fork(void)
{
    if (running_calls.next)
        ST__FOR_EACH (link, &running_calls)
            *ST__CONTAINER_OF(link, struct once_call, link)->control = get_running_state();
}

[[gnu::constructor(101)]] static void register_fork_handler(void)
{
    pthread_atfork(nullptr, nullptr, adopt_calls_after_fork);
}

/* ---- Acquiring a control ---- */

static struct st__owner get_owner(const void *control)
{
    const struct st__owner holder = st__find_lock_holder(control);

    return (struct st__owner){holder.thread_id, *(const atomic_int *)control >> STATE_BITS};
}

/* Returns 0 if the caller must run the routine, EALREADY if it has run, or EBUSY. */
static int try_acquire_control(void *object)
{
    atomic_int *const control = object;
    int state = *control;

    if (state == DONE)
        return EALREADY;

    /* In the child of fork(), the OS thread that was running the routine may not exist. */
    if (state != NOT_STARTED && (tgkill(getpid(), state >> STATE_BITS, 0) == 0 || errno != ESRCH))
        return EBUSY;
    return atomic_compare_exchange_strong(control, &state, get_running_state()) ? 0 : EBUSY;
}

static int block_on_control(void *object, st_utime_t timeout)
{
    atomic_int *const control = object;
    const int state = *control;

    if (state & RUNNING)
        st__futex_wait(control, state, timeout);
    return try_acquire_control(control);
}

static const struct st__lock_type once_type = {
    .wait_type = {.name = "pthread once", .get_owner = get_owner},
    .try_lock = try_acquire_control,
    .block_on_lock = block_on_control,
};

static int wait_for_control(atomic_int *control, void (*routine)(void), const void *caller)
{
    const struct st__once_arguments arguments = st__save_once_arguments(routine);
    const int result = st__wait_for_lock(&once_type, control, ST__NO_DEADLINE, caller);

    st__restore_once_arguments(&arguments);
    return result;
}

/* ---- Running the routine ---- */

static void release_control(const struct once_call *call)
{
    st__sanitize_release(call->control);
    *call->control = call->next_state;
    ST__PRESERVE_ERRNO
        syscall(SYS_futex, call->control, FUTEX_WAKE_PRIVATE, INT_MAX);
    st__wake_address(call->control, SIZE_MAX);
}

/* The thread exits in the routine, or its VP is destroyed. */
static void abandon_call(struct st__cleanup *cleanup)
{
    struct once_call *const call = ST__CONTAINER_OF(cleanup, struct once_call, cleanup);

    cleanup->run = nullptr;
    st__list_remove(&call->link);
    st__remove_held_lock(call->control);
    release_control(call);
    call->control = nullptr; /* pthread_exit() may still unwind the primordial thread's stack */
}

/* Also runs for a C++ exception and for pthread_cancel(), after which the next caller retries. */
static void finish_call(struct once_call *call)
{
    if (call->cleanup.run) {
        st__remove_thread_cleanup(&call->cleanup);
        abandon_call(&call->cleanup);
    } else if (call->control) {
        release_control(call);
    }
}

static void run_routine(atomic_int *control, void (*routine)(void))
{
    [[gnu::cleanup(finish_call)]] struct once_call call = {control, NOT_STARTED, {}, {}};

    if (st__is_hooked()) {
        if (!running_calls.next)
            st__list_init(&running_calls);
        st__list_append(&running_calls, &call.link);
        st__push_thread_cleanup(&call.cleanup, abandon_call);
        st__add_held_lock(control);
    }
    st__sanitize_acquire(control);
    routine();
    call.next_state = DONE;
}

ST__SLOW static void run_or_wait(atomic_int *control, void (*routine)(void), const void *caller)
{
    int result = EBUSY;

    ST__PRESERVE_ERRNO {
        result = try_acquire_control(control);
        while (result == EBUSY)
            result = st__is_hooked() ? wait_for_control(control, routine, caller)
                                     : block_on_control(control, ST_UTIME_NO_TIMEOUT);
    }
    if (result == 0)
        run_routine(control, routine);
}

static inline void run_once(atomic_int *control, void (*routine)(void), const void *caller)
{
    if (ST__UNLIKELY(atomic_load_explicit(control, memory_order_acquire) != DONE))
        run_or_wait(control, routine, caller);
    st__sanitize_acquire(control);
}

int pthread_once(pthread_once_t *once, void (*routine)(void))
{
    run_once((atomic_int *)once, routine, ST__CALLER);
    return 0;
}

void call_once(once_flag *once, void (*routine)(void))
{
    run_once((atomic_int *)&once->__data, routine, ST__CALLER);
}
