/* The guard pages below stacks. */
#ifndef ST_GUARD_H
#define ST_GUARD_H

#include "list.h"
#include "st.h"

#include <stdint.h>

struct st__vp;

enum st__guard_state : uint8_t {
    ST__GUARD_MARKER,  /* by MADV_GUARD_INSTALL; zero, so that its record is never written */
    ST__GUARD_PINNED,  /* by mprotect, until the stack is unmapped */
    ST__GUARD_MOVABLE, /* by mprotect; may be evicted while nothing runs on the stack */
    ST__GUARD_ABSENT,  /* must be installed before the next switch to the stack */
};

/* The guard of one stack. */
struct st__guard {
    struct st__link link; /* in st__guards.movable */
    st_thread_t stack;
    enum st__guard_state state;
};

/* Enough for the four guards that a VP needs in order to keep switching. */
enum { ST__SPARE_MAPPING_COUNT = 8 };

/* A VP's guards. While absent_count is not 0, vp->has_switch_observer is set. */
struct st__guards {
    struct st__link movable; /* least recently used first */
    long movable_count, absent_count;
    unsigned fork_count; /* st__fork_count when the movable guards were installed */
    unsigned spare_count;
    void *spare_mappings[ST__SPARE_MAPPING_COUNT]; /* unmapped when mprotect needs a mapping */
};

void st__guards_init(struct st__guards *guards);
void st__guards_destroy(struct st__guards *guards);

/* Evicts some guards if the process exceeds its budget and this VP its share. Called at polls. */
void st__guards_rebalance(struct st__guards *guards);

/*
 * Installs the guard of a new stack, or leaves that to st__guard_ensure(). Returns false if the
 * process has no mapping left and the VP has too few guards to move one. Preserves errno.
 */
[[nodiscard]] bool st__guard_install(st_thread_t stack);

/* Gives `stack` a guard if it has none. Precedes each switch while absent_count is not 0. */
void st__guard_ensure(st_thread_t stack);

/* Keeps the guard of a stack that is entered without st__guard_ensure(). */
void st__guard_pin(st_thread_t stack);

/* Returns the guard's mappings to the budget. The caller unmaps `stack`. */
void st__guard_release(st_thread_t stack);

/* sched.c: recomputes vp->has_switch_observer. */
void st__update_switch_observer(struct st__vp *vp);

#endif
