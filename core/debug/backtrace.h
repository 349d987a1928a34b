/* Backtraces of threads that are suspended, running, or blocked in a system call. */
#ifndef ST_DEBUG_BACKTRACE_H
#define ST_DEBUG_BACKTRACE_H

#include "core/vp.h"
#include "image.h"
#include "registers.h"

#include <stdio.h>

constexpr size_t ST__MAX_FRAME_COUNT = 64; /* about a screen of output */

struct st__trace {
    size_t stack_used; /* in bytes, on the thread's innermost stack */
    bool is_complete;  /* it reaches the thread's entry function */
    size_t depth;
    struct st__frame {
        uintptr_t address; /* inside the call instruction, or of the running one */
        uint32_t count;    /* of consecutive frames with this address */
        uint32_t has_gap;  /* 1 if frames may be missing after it; 32 bits to avoid padding */
    } frames[ST__MAX_FRAME_COUNT];
};

/* Taking a backtrace reads only the thread's stacks, and does not lock or allocate. */
struct st__tracer {
    struct st__images *images;
    struct st__memory_range primordial; /* the stack of the VP's OS thread; empty if unknown */
};

/* Returns the range for st__tracer.primordial. */
struct st__memory_range st__get_os_stack_range(const struct st__vp *vp);

/* Takes the backtrace of a `thread` that has started and is not running. */
void st__trace_suspended(const struct st__tracer *tracer, const struct _st_thread *thread,
                         struct st__trace *trace);

/* Takes the backtrace of a running `thread`. `registers` must have at least pc and sp. */
void st__trace_running(const struct st__tracer *tracer, const struct _st_thread *thread,
                       struct st__registers registers, struct st__trace *trace);

/* Calls write_line(line, sink) for each line of `trace`. */
void st__trace_print(struct st__images *images, const struct st__trace *trace,
                     void (*write_line)(const char *line, void *sink), void *sink);
void st__trace_write(struct st__images *images, const struct st__trace *trace, FILE *out);

#endif
