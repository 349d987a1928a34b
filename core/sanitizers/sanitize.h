/*
 * Annotations for the sanitizers and valgrind. Each is a no-op unless the program runs with the
 * tool, so the library needs no rebuild.
 *
 * The tools track stacks, not threads. If `vp->has_switch_observer` is set, every switch between
 * two stacks, borrowed ones included, is annotated:
 *
 *     self->borrowed_stack = destination;       (nullptr for the thread's own stack)
 *     st__sanitize_begin_switch(save, self);
 *     st__md_transfer(save, context, result);   (or st__md_start)
 *     st__sanitize_end_switch();                (also the first call on a new stack)
 *
 * and st__sanitize_release_stack() precedes the release of a stack.
 */
#ifndef ST_SANITIZE_H
#define ST_SANITIZE_H

#include "core/list.h"
#include "st.h"

#include <stdint.h>

/*
 * If libst itself is built with ThreadSanitizer, each call and return updates the current fiber's
 * shadow call stack. This exempts a function that is entered or left between a switch and
 * st__sanitize_end_switch(), while the current fiber is still the previous stack's.
 */
#if __has_c_attribute(clang::disable_sanitizer_instrumentation)
#define ST__IN_MID_SWITCH [[clang::disable_sanitizer_instrumentation]]
#else
#define ST__IN_MID_SWITCH [[gnu::no_sanitize_thread]]
#endif

struct st__memory_range {
    const char *bottom;
    size_t size;
};

/* The tools' state for one stack. All zero until the stack is first entered. */
struct st__sanitized_stack {
    bool is_registered;
    unsigned valgrind_id;
    void *fake_stack;          /* AddressSanitizer's, while the stack is suspended */
    struct st__fiber *fiber;   /* ThreadSanitizer's */
    const char *context, *top; /* the bounds of the live frames when it was last suspended */
    struct st__memory_range root, fake_root; /* LeakSanitizer's root regions */
    uintptr_t *copy;                         /* or, instead, a heap copy of the live words */
    struct st__link link;                    /* in the list of stacks that have a copy */
};

/* The tools' state for one VP. All zero until its first switch. */
struct st__sanitizer {
    st_thread_t current_stack;      /* set by st__sanitize_begin_switch() */
    st_thread_t previous_stack;     /* nullptr except during a switch */
    void *const *saved_context;     /* where that switch stores previous_stack's context */
    bool is_release_pending;        /* the next switch leaves its stack permanently */
    void *os_thread_fiber;          /* the fiber of the primordial stack */
    struct st__fiber *shared_fiber; /* a shared fiber that accepts more stacks, or nullptr */
};

/* Returns true if a sanitizer or valgrind is present, so that switches must be annotated. */
bool st__has_sanitizer(void);
bool st__is_under_valgrind(void);

/* Bracket a switch that stores its context in *save and resumes the innermost stack of `next`. */
void st__sanitize_begin_switch(void *const *save, st_thread_t next);
void st__sanitize_end_switch(void);

/* Unregisters `stack`: immediately, or after the next switch if it is the running one. */
void st__sanitize_release_stack(st_thread_t stack);

/* Declare a happens-before edge between OS threads, from a release of `object` to an acquire. */
void st__sanitize_release(void *object);
void st__sanitize_acquire(void *object);

/* ThreadSanitizer ignores the caller's reads between these calls. */
void st__sanitize_begin_racy_reads(void);
void st__sanitize_end_racy_reads(void);

/* Gives the name of `thread` to its ThreadSanitizer fiber. */
void st__sanitize_set_name(const struct _st_thread *thread);

/* Called by the OS thread that is about to fork. */
void st__sanitize_fork(void);

/* ThreadSanitizer terminates a multithreaded process's child if it starts an OS thread. */
bool st__sanitize_allows_threads_after_fork(void);

/* Register and unregister a mapping that LeakSanitizer must scan for heap pointers. */
void st__sanitize_add_root(const void *start, size_t size);
void st__sanitize_remove_root(const void *start, size_t size);

/* Mark a range as inaccessible to valgrind's memcheck, or as accessible but uninitialized. */
void st__sanitize_mark_inaccessible(const void *start, size_t size);
void st__sanitize_mark_accessible(const void *start, size_t size);

/* Unregisters all of the calling VP's stacks. */
void st__sanitize_close(void);

#endif
