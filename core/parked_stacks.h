/* Returns to the kernel the pages below the stack pointer of a thread that has long been parked. */
#ifndef ST_PARKED_STACKS_H
#define ST_PARKED_STACKS_H

#include "list.h"
#include "st.h"

#include <stdint.h>

struct st__vp;

/* The last trim of one thread. Not resident unless that found pages to discard. */
struct st__trim_history {
    st_utime_t time;
    uint32_t thread_id; /* the low bits of thread->id */
    bool is_repeated;   /* it followed the previous trim closely */
};

/* The result of a chunk's last scan. All zero before the first. */
struct st__chunk_scan {
    st_utime_t time;     /* the threads that were due by then have been trimmed */
    st_utime_t due_time; /* when the next of its parked threads is due */
    bool is_minimal;     /* no stack in it can need trimming without a page fault first */
};

/* A VP's passes over its chunks. */
struct st__stack_scanner {
    uint64_t run_position;     /* run_queue.head at the last call */
    st_utime_t discovery_time; /* when threads that ran since the last discovery pass can be due */
    st_utime_t due_time;       /* the earliest st__chunk_scan.due_time */
    long fault_count;          /* the process's, at the last discovery pass */

    /* The current pass, or the last one. */
    st_utime_t pass_time;
    bool is_discovery, has_new_faults;
    struct st__link *cursor; /* in st__stacks.chunks; nullptr between passes */
    unsigned slot_index;     /* in the cursor's chunk */
};

void st__stack_scanner_init(struct st__stack_scanner *scanner);

/* Must precede the removal of `chunk_link` from st__stacks.chunks. */
void st__stack_scanner_skip(struct st__stack_scanner *scanner, const struct st__link *chunk_link);

/* The part of st__stacks_trim() for parked threads. */
st_utime_t st__trim_parked_stacks(struct st__vp *vp, st_utime_t now);

#endif
