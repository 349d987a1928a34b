/*
 * What the core offers to the layers, and the only core header that they include. To a layer,
 * threads and VPs are opaque: it reaches their fields through the functions below, and uses st__vp
 * only as an identity, which is nullptr on an OS thread without a VP. Unless it says otherwise,
 * each function needs a VP, and a `thread` of that VP.
 */
#ifndef ST_RUNTIME_H
#define ST_RUNTIME_H

#include "borrowed_stack.h" /* running on another stack */
#include "cpu_gate.h"       /* admission control for expensive steps */
#include "deferred.h"       /* calls before the next poll */
#include "gso.h"            /* sending datagrams in batches */
#include "inbox.h"          /* posting to a VP from any OS thread */
#include "iovec.h"          /* iterating over an iovec array */
#include "libc.h"           /* libc calls that bypass hooks */
#include "netfd.h"          /* descriptor waits */
#include "os_thread.h"      /* starting OS threads; futexes */
#include "park.h"           /* wait, wake, interrupt and cancel */
#include "private_fd.h"     /* descriptors that children do not inherit */
#include "udp_coalescing.h" /* datagrams that st_sendto() has queued */
#include "write_progress.h" /* write timeouts that the peer's progress renews */

/* ---- Threads ---- */

static inline st_thread_t st__get_current_thread(void)
{
    return st__vp->current;
}

static inline uint64_t st__get_thread_id(const struct _st_thread *thread)
{
    return thread->id;
}

static inline bool st__is_primordial(const struct _st_thread *thread)
{
    return !thread->chunk;
}

static inline bool st__is_parked(const struct _st_thread *thread)
{
    return thread->state == ST__PARKED;
}

/* Returns the thread whose link in a st__queue is `link`. */
static inline st_thread_t st__get_queued_thread(struct st__link *link)
{
    return ST__CONTAINER_OF(link, struct _st_thread, link);
}

/* Returns which of ST__INTERRUPT and ST__CANCEL are pending for the caller. */
static inline uint8_t st__get_pending_aborts(void)
{
    return st__vp->current->pending_aborts;
}

/* Makes `aborts` pending for the caller. */
static inline void st__add_pending_aborts(uint8_t aborts)
{
    st__vp->current->pending_aborts |= aborts;
}

/* Returns the size of the stack that the caller is on, or SIZE_MAX for the OS thread's own. */
static inline size_t st__get_current_stack_size(void)
{
    const struct _st_thread *const self = st__vp->current;
    const struct st__chunk *const chunk =
        (self->borrowed_stack ? self->borrowed_stack : self)->chunk;

    return chunk ? chunk->pool->stack_size : SIZE_MAX;
}

/* Sets the start function that dumps and reports show for `thread`, which has started. */
static inline void st__set_reported_function(st_thread_t thread, void (*function)(void))
{
    thread->start = (void *(*)(void *))function;
}

/* Runs the key destructors of `thread`, the caller, as its exit would. */
static inline void st__run_key_destructors(st_thread_t thread)
{
    if (thread->key_values)
        st__key_values_destroy(thread);
}

/* ---- Cleanups ---- */

/* Returns the list that runs when `thread` exits, or when its VP is destroyed first. */
static inline struct st__cleanup **st__get_thread_cleanups(st_thread_t thread)
{
    return &thread->cleanups;
}

/* Push onto the caller's list, and remove from it without running. */
static inline void st__push_thread_cleanup(struct st__cleanup *cleanup,
                                           void (*run)(struct st__cleanup *))
{
    st__cleanup_push(&st__vp->current->cleanups, cleanup, run);
}

static inline void st__remove_thread_cleanup(const struct st__cleanup *cleanup)
{
    st__cleanup_remove(&st__vp->current->cleanups, cleanup);
}

/* Makes `run` execute when the VP is destroyed, before its threads' cleanups. */
static inline void st__push_vp_cleanup(struct st__cleanup *cleanup,
                                       void (*run)(struct st__cleanup *))
{
    st__cleanup_push(&st__vp->cleanups, cleanup, run);
}

/* ---- Per-thread storage ---- */

/* Each returns the address of a field. thread.h says when it is valid. */

static inline struct st__task_start *st__get_task_start(st_thread_t thread)
{
    return &thread->task_start;
}

/* The argument of the start function. It stays until the thread stores wait data. */
static inline void **st__get_thread_arg(st_thread_t thread)
{
    return &thread->arg;
}

static inline void **st__get_wait_data(st_thread_t thread)
{
    return &thread->wait_data;
}

static inline void **st__get_layer_pointer(st_thread_t thread)
{
    return &thread->layer_pointer;
}

static inline uint32_t *st__get_layer_flags(st_thread_t thread)
{
    return &thread->layer_flags;
}

/* st__set_errno() resets this if it is given the same value. */
static inline int *st__get_errno_with_message(st_thread_t thread)
{
    return &thread->errno_with_message;
}

/* ---- Callback watches (see poller.h) ---- */

static inline struct st__watch_handler *st__get_watch_handler(const struct st__watch *watch)
{
    return (struct st__watch_handler *)watch->waiter.list;
}

/* For a `watch` whose handler has not run. */
static inline void st__remove_callback_watch(struct st__watch *watch)
{
    st__list_remove(&watch->waiter.link);
}

/* ---- The VP ---- */

/* For a caller that has `vp` at hand, which saves a load of st__vp. */
static inline st_thread_t st__get_current_thread_of(const struct st__vp *vp)
{
    return vp->current;
}

/* Returns gettid(), without a system call. */
static inline pid_t st__get_os_thread_id(void)
{
    return st__vp->os_thread_id;
}

static inline st_thread_t st__get_idle_thread(void)
{
    return st__vp->idle;
}

/* Returns &errno, without a call into libc. */
static inline int *st__get_errno_location(void)
{
    return st__vp->errno_location;
}

/* Returns the length of the run queue, which does not include the caller. */
static inline size_t st__get_runnable_count(void)
{
    return st__run_queue_get_length(&st__vp->run_queue);
}

/* Returns a number that changes at each context switch, and so identifies a time slice. */
static inline uint64_t st__get_switch_count(void)
{
    return st__vp->run_queue.head;
}

/* These sample another OS thread's `vp`, which the caller must keep from being destroyed. */
static inline uint64_t st__load_switch_count(const struct st__vp *vp)
{
    return __atomic_load_n(&vp->run_queue.head, __ATOMIC_ACQUIRE);
}

static inline uint64_t st__load_running_thread_id(const struct st__vp *vp)
{
    return __atomic_load_n(&__atomic_load_n(&vp->current, __ATOMIC_ACQUIRE)->id, __ATOMIC_ACQUIRE);
}

/* Returns the VP's inbox, or nullptr before st__inbox_get_or_create(). */
static inline struct st__inbox *st__get_inbox(void)
{
    return st__vp->inbox;
}

static inline struct st__poller *st__get_poller(void)
{
    return &st__vp->poller;
}

/* Returns the list of pending struct st__deferred. */
static inline struct st__link *st__get_deferred_calls(void)
{
    return &st__vp->deferred_calls;
}

#endif
