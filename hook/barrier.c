/*
 * Hooks for pthread barriers. libc has no way to arrive without blocking, so all threads use the
 * implementation below for a private barrier. A process-shared one stays libc's.
 */
#include "join.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>

ST__DEFINE_LINK_ANCHOR(barrier);

/* pthread_barrier_init() has stored `thread_count`, `is_shared` and zeros so since glibc 2.23. */
struct [[gnu::may_alias]] barrier {
    _Atomic uint64_t arrival_count; /* of all rounds. Its low half is the futex word. */
    unsigned thread_count;
    int is_shared;
    atomic_uint caller_count; /* the threads that may still access the barrier */
};

static_assert(sizeof(struct barrier) <= sizeof(pthread_barrier_t) &&
              __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

static const struct st__wait_type barrier_wait_type = {.name = "pthread barrier"};

/* ---- Process-shared barriers ---- */

struct proxy_wait {
    pthread_t thread;
    pid_t pid;
    struct st__cleanup cleanup;
};

static void *run_proxy(void *barrier)
{
    return (void *)(intptr_t)NEXT(pthread_barrier_wait)(barrier);
}

/* An arrival cannot be withdrawn, so the proxy outlives a VP that is destroyed. */
static void detach_proxy(struct st__cleanup *cleanup)
{
    const struct proxy_wait *const wait = ST__CONTAINER_OF(cleanup, struct proxy_wait, cleanup);

    if (wait->pid == st__cached_pid)
        pthread_detach(wait->thread);
}

static int wait_through_proxy(pthread_barrier_t *barrier)
{
    struct proxy_wait wait = {.pid = st__cached_pid};
    void *result;

    if (st__start_proxy_thread(&wait.thread, run_proxy, barrier) != 0)
        return NEXT(pthread_barrier_wait)(barrier);
    st__push_thread_cleanup(&wait.cleanup, detach_proxy);

    const int error = st__join_os_thread(wait.thread, &result, ST__NO_DEADLINE);

    st__remove_thread_cleanup(&wait.cleanup);
    return error ? error : (int)(intptr_t)result;
}

/* ---- Private barriers ---- */

struct barrier_wait {
    struct barrier *barrier;
    uint64_t round_end; /* the arrival_count that releases the caller */
    struct st__cleanup cleanup;
};

static bool is_round_incomplete(void *arg)
{
    const struct barrier_wait *const wait = arg;

    return wait->barrier->arrival_count < wait->round_end;
}

static void leave_barrier(struct st__cleanup *cleanup)
{
    ST__CONTAINER_OF(cleanup, struct barrier_wait, cleanup)->barrier->caller_count--;
}

static void park_until_released(struct barrier_wait *wait)
{
    st__push_thread_cleanup(&wait->cleanup, leave_barrier);
    while (is_round_incomplete(wait))
        st__wait_on_address(wait->barrier, is_round_incomplete, wait, &barrier_wait_type,
                            ST_UTIME_NO_TIMEOUT);
    st__remove_thread_cleanup(&wait->cleanup);
}

static void block_until_released(const struct barrier_wait *wait)
{
    for (uint64_t count; (count = wait->barrier->arrival_count) < wait->round_end;)
        st__futex_wait((atomic_int *)wait->barrier, (int)count, ST_UTIME_NO_TIMEOUT);
}

int pthread_barrier_wait(pthread_barrier_t *object)
{
    struct barrier *const barrier = (struct barrier *)object;

    if (barrier->is_shared)
        return st__is_hooked() ? wait_through_proxy(object) : NEXT(pthread_barrier_wait)(object);
    st__sanitize_release(barrier);
    barrier->caller_count++;

    const uint64_t index = barrier->arrival_count++;
    struct barrier_wait wait = {
        .barrier = barrier,
        .round_end = (index / barrier->thread_count + 1) * barrier->thread_count,
    };
    const bool is_last = index + 1 == wait.round_end;

    if (is_last) {
        ST__PRESERVE_ERRNO
            syscall(SYS_futex, barrier, FUTEX_WAKE_PRIVATE, INT_MAX);
        st__wake_address(barrier, SIZE_MAX);
    } else if (st__is_hooked()) {
        park_until_released(&wait);
    } else {
        block_until_released(&wait);
    }
    st__sanitize_acquire(barrier);
    leave_barrier(&wait.cleanup);
    return is_last ? PTHREAD_BARRIER_SERIAL_THREAD : 0;
}

/* One thread may destroy a barrier while the others of its round have yet to return. */
int pthread_barrier_destroy(pthread_barrier_t *object)
{
    const struct barrier *const barrier = (struct barrier *)object;

    if (barrier->is_shared)
        return NEXT(pthread_barrier_destroy)(object);
    for (st_utime_t elapsed = 0; barrier->caller_count > 0;) {
        const st_utime_t interval = st__get_next_poll_interval(&elapsed);

        if (st__is_hooked())
            ST__PRESERVE_ERRNO
                st__wait(nullptr, &barrier_wait_type, interval);
        else
            st__sleep_os_thread(interval);
    }
    return 0;
}
