/* The virtual processor (VP): its queues, and the registry of all VPs. */
#ifndef ST_VP_H
#define ST_VP_H

#include "core/debug/interface.h"
#include "failure.h"
#include "poller.h"
#include "run_queue.h"
#include "st.h"
#include "stack.h"
#include "thread.h"

#include <pthread.h>
#include <stdint.h>

/* The C++ runtime's per-OS-thread exception state, in the layout of the Itanium ABI. */
struct st__exceptions {
    void *caught;
    unsigned uncaught;
};

struct st__vp {
    struct _st_thread primordial;

    st_thread_t current;
    struct st__run_queue run_queue;
    uint64_t idle_position;         /* the idle thread runs when run_queue.head reaches this */
    uint64_t stride_start_position; /* run_queue.head when it last ran */
    int *errno_location;
    struct st__exceptions *exceptions;
    st_utime_t poll_time;     /* st__get_monotonic_time() after the last poll */
    bool has_switch_observer; /* a callback, a sanitizer or an absent guard needs each switch */

    unsigned time_slice_call_count; /* ready calls since run_queue.head was time_slice_position */
    uint64_t time_slice_position;

    size_t thread_count; /* threads that have not exited, except the idle thread */
    uint64_t next_id, id_limit;
    struct st__link zombie_queue;
    struct st__link deferred_calls; /* of struct st__deferred */
    st_thread_t idle, signal_stack;
    struct st__link link; /* in st__registry */
    struct st__inbox *inbox;
    struct st__gate *gate; /* nullptr until a step is charged to it */
    struct {
        struct st__link open, closed;
    } netfds;
    struct st__cleanup *cleanups;        /* run first when the VP is destroyed */
    struct st__exceptions no_exceptions; /* used where there is no C++ runtime */
    struct st__stacks stacks;
    struct st__poller poller; /* the I/O queue */
    struct st__timers timers; /* the sleep queue */

    /* For statistics and debugging. */
    uint64_t polls, timers_expired;
    pthread_t os_thread;
    pid_t os_thread_id;
    atomic_bool debug_request_pending;   /* set by another OS thread */
    _Atomic(struct st__sample *) sample; /* a request for its signal handler to fill in */
    struct st__watchdog_state watchdog_state;
    struct st__debug_info primordial_debug_info;
    struct st__sanitizer sanitizer;
};

/* The number of forks between the program's start and this process. */
extern unsigned st__fork_count;

/* The process's VPs. While the lock is held, none of them ends, forks or unmaps a stack. */
extern struct st__link st__registry;
void st__registry_lock(void);
bool st__registry_trylock(void);
void st__registry_unlock(void);

/* The calling OS thread's VP, or nullptr. */
extern thread_local struct st__vp *st__vp;

/* Returns true if a switch has an observer or a C++ exception is in flight, with one branch. */
static inline bool st__switch_needs_slow_path(const struct st__vp *vp)
{
    return (uintptr_t)vp->exceptions->caught | vp->exceptions->uncaught | vp->has_switch_observer;
}

/* Allocates a thread record with a stack of `size` bytes, or of the default size for 0. */
static inline st_thread_t st__stack_acquire(struct st__vp *vp, size_t size)
{
    const struct st__link *const warm = &vp->stacks.default_pool.warm;
    const bool is_fast_path = size == 0 && !st__list_is_empty(warm) && !st__stacks_randomized;
    st_thread_t thread = ST__UNLIKELY(!is_fast_path)
                             ? st__stack_find_free(&vp->stacks, size)
                             : ST__CONTAINER_OF(warm->prev, struct _st_thread, link);

    if (!thread)
        return nullptr;
    st__list_remove(&thread->link);
    thread->chunk->allocated_count++;
    thread->state = ST__RESERVED;
    return thread;
}

/*
 * Frees `thread`. Its stack stays intact until the next allocation or poll, so it may be the
 * caller's.
 */
static inline void st__stack_release(const struct st__vp *vp, st_thread_t thread)
{
    thread->state = ST__FREE;
    thread->state_time = vp->poll_time;
    thread->chunk->allocated_count--;
    st__list_append(&thread->chunk->pool->warm, &thread->link);
}

/* sched.c: makes the caller the VP's primordial thread, and creates the idle one. */
int st__sched_init(struct st__vp *vp);

/* sched.c: removes every thread from its queues and runs its cleanups, without resuming it. */
void st__sched_destroy(struct st__vp *vp);

/* vp.c: ends the process or the OS thread. For the primordial stack, once no thread is alive. */
[[noreturn]] void st__vp_finish(void);

/*
 * process.c: for a child process before execve. Restores the soft RLIMIT_NOFILE that st_init()
 * found, unless the program has changed it since.
 */
void st__restore_descriptor_limit(void);

/* process.c: sets the soft RLIMIT_NOFILE for a new VP. Returns it, or -1. */
int st__raise_descriptor_limit(void);

/* process.c: the rest of st_init()'s effects on the process. `limit` is for st_getfdlimit(). */
void st__apply_process_settings(int limit);

/* process.c: lets the calling OS thread call st_set_eventsys() again. */
void st__reset_eventsys(void);

/* sync.c: for a thread whose wait on a condition is about to fail, whether or not it is parked. */
void st__abort_condition_wait(st_thread_t thread);

/* sync.c: if `wait_type` and `queue` are those of a mutex, returns its owner's id; otherwise 0. */
uint64_t st__mutex_get_owner(const struct st__wait_type *wait_type, const void *queue);

/* key.c: runs the key destructors of the exiting `thread`, and frees thread->key_values. */
void st__key_values_destroy(st_thread_t thread);

#endif
