/*
 * Mutual exclusion between green threads on one FILE. libc's stream lock is recursive and owned by
 * an OS thread, so it would admit every thread of a VP and block every other VP. A thread that may
 * park inside a stream therefore records a claim in it, and others wait until it is released.
 */
#ifndef ST_HOOK_STREAM_LOCK_H
#define ST_HOOK_STREAM_LOCK_H

#include "hook.h"

#pragma GCC visibility push(hidden)

/* A stream's claims all belong to one thread, and nest. libc's stream lock protects them. */
struct st__stream_claim {
    struct st__cleanup cleanup;
    FILE *stream;
    FILE *previous; /* what this claim replaced in `stream` */
    const struct st__vp *vp;
    st_thread_t owner;
    pid_t pid;
    struct st__queue waiters; /* of the same VP */
    int lock_count;           /* the recursion count of libc's lock when the claim was made */
    int flockfile_count;      /* not 0 for the claim of flockfile(), which is on the heap */
    bool is_in_system_call;   /* the owner has released libc's lock, and is using the buffer */
};

/*
 * Waits until no other thread has a claim on `stream`. Returns false if one is in a system call and
 * the caller, which is on the same VP, may not park. Preserves errno.
 */
bool st__wait_for_stream(FILE *stream);

/* The same, and also lets the threads that were waiting for `stream` finish with it. */
void st__wait_before_closing(FILE *stream);

/* For a hooked thread, after st__wait_for_stream(). */
void st__claim_stream(struct st__stream_claim *claim, FILE *stream);
void st__release_stream(struct st__stream_claim *claim);

/* Returns `transfer(stream, buffer, size)`, which may park. Other threads wait meanwhile. */
ssize_t st__transfer_with_claim(ssize_t (*transfer)(FILE *stream, void *buffer, size_t size),
                                FILE *stream, void *buffer, size_t size);

#pragma GCC visibility pop

#endif
