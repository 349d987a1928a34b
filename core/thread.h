/* The thread record. */
#ifndef ST_THREAD_H
#define ST_THREAD_H

#include "cleanup.h"
#include "fp_control.h"
#include "list.h"
#include "md.h"
#include "st.h"
#include "timer.h"

/* A thread in one of the last three states is running or in the run queue. */
enum st__thread_state : uint8_t {
    ST__FREE,     /* zero, so that a record whose memory was returned to the kernel is free */
    ST__RESERVED, /* the stack is in use, but not as a thread's own */
    ST__ZOMBIE,   /* exited and not yet joined; in the zombie queue */
    ST__PARKED,
    ST__NEW,      /* not yet started */
    ST__FAILED,   /* its wait will return -1: timeout, interrupt or cancellation */
    ST__RUNNABLE, /* woken, yielded or running */
};

/* Arguments for a new thread that runs a function on behalf of an object. */
struct st__task_start {
    void *owner;
    int (*function)(void *arg);
    void *arg;
};

/*
 * Three cache lines. An untimed wait on a condition variable touches only the first.
 *
 * A reserved stack has a record too, in state ST__RESERVED; see borrowed_stack.h.
 */
struct _st_thread {
    alignas(ST__CACHE_LINE) union {
        struct st__link link; /* in a st__queue, the zombie queue or a stack pool */
        /* Once woken from a condition: the last waiter that its signal may pass to, or nullptr. */
        st_thread_t last_signal_candidate;
    };

    void *context; /* the saved stack pointer */
    struct st__vp *vp;
    const struct st__wait_type *wait_type; /* of its last wait or yield; invalid once it runs */
    st_utime_t state_time;                 /* vp->poll_time when it last parked or was freed */
    struct st__fp_control fp;              /* saved before each switch; initially its creator's */
    int saved_errno;
    enum st__thread_state state;
    uint8_t pending_aborts; /* ST__INTERRUPT, ST__CANCEL and ST__BROKEN_PIPE */
    bool is_joinable;
    bool calls_switch_in; /* it calls the switch-in callback itself when it resumes */

    union {
        struct st__timer timer;           /* during a timed wait */
        struct st__task_start task_start; /* in state ST__NEW */
        void *stack_owner;                /* in state ST__RESERVED: the object that reserved it */
    };
    struct st__waiter *waiters; /* its wait records, until st__park() returns */
    uint64_t id;                /* never reused within the process */
    union {
        void *arg;             /* of `start` */
        void *wait_data;       /* during a wait on a st__queue: data for the waker */
        void *result;          /* in state ST__ZOMBIE */
        void *resumer_context; /* of a borrowed stack: the context saved on the previous stack */
    };
    st_thread_t joiner; /* the thread inside st_thread_join() on it, or nullptr */
    struct st__chunk
        *chunk; /* nullptr for the primordial thread, which has the OS thread's stack */

    char *top; /* the address of its first frame */
    void *(*start)(void *);
    struct st__key_values *key_values;
    struct st__cleanup *cleanups; /* run when it exits, or when its VP is destroyed first */
    st_thread_t borrowed_stack;   /* the reserved stack that it runs on, or nullptr */

    /* Per-thread storage for layers. */
    void *layer_pointer;    /* nullptr in a new thread; its user resets it before the exit */
    uint32_t layer_flags;   /* 0 in a new thread */
    int errno_with_message; /* the errno that the stored error message describes, or 0 */
};

/* With its stack page and page tables, a parked thread then costs under 4,700 bytes. */
static_assert(sizeof(struct _st_thread) == 3 * ST__CACHE_LINE,
              "struct _st_thread is not 192 bytes");

static inline bool st__is_alive(const struct _st_thread *thread)
{
    return thread->state >= ST__PARKED;
}

#endif
