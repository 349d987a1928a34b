/* Builds a thread's backtrace across its own and its borrowed stacks, and formats it. */
#include "backtrace.h"

#include "unwind.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/auxv.h>

constexpr int MAX_BORROWED_STACK_COUNT = 64; /* bounds the loop if the list is corrupt */
constexpr uintptr_t RED_ZONE_SIZE = 128;     /* below sp, where a leaf function may keep data */
constexpr size_t DEFAULT_OS_STACK_SIZE = 8 << 20; /* the usual RLIMIT_STACK */

/* ---- Stacks ---- */

/* Returns false if `trace` is full. */
static bool add_frame(struct st__trace *trace, uintptr_t address)
{
    if (trace->depth > 0 && trace->frames[trace->depth - 1].address == address)
        trace->frames[trace->depth - 1].count++;
    else if (trace->depth < ST__MAX_FRAME_COUNT)
        trace->frames[trace->depth++] = (struct st__frame){address, 1, 0};
    else
        return false;
    return true;
}

/* Adds each frame but the outermost, which is md.S's or libc's. Returns true if it reached that. */
static bool walk_stack(struct st__unwind_cursor *cursor, struct st__trace *trace)
{
    for (;;) {
        const uintptr_t address = cursor->registers.pc - cursor->is_return_address;
        enum st__step_result result = st__unwind_step(cursor);

        if (result == ST__STEP_FAILED)
            result = st__scan_for_caller(cursor);
        if (result == ST__STEP_OUTERMOST)
            return true;
        if (!add_frame(trace, address) || result == ST__STEP_FAILED)
            return false;
        trace->frames[trace->depth - 1].has_gap = result == ST__STEP_ANCESTOR;
    }
}

/* Limits `cursor` to `stack`. Returns false if `sp` is neither in it nor in its guard. */
static bool set_stack_bounds(struct st__unwind_cursor *cursor, const struct st__tracer *tracer,
                             const struct _st_thread *stack, uintptr_t sp)
{
    const struct st__memory_range range =
        stack->chunk ? st__stack_get_range(stack) : tracer->primordial;
    const uintptr_t bottom = (uintptr_t)range.bottom;

    cursor->low = sp > bottom + RED_ZONE_SIZE ? sp - RED_ZONE_SIZE : bottom;
    cursor->high = bottom + range.size;
    return sp < cursor->high &&
           sp + (stack->chunk ? stack->chunk->guard_size : ST__GUARD_SIZE) >= bottom;
}

static void load_context(struct st__unwind_cursor *cursor, const void *context)
{
    const uintptr_t address = (uintptr_t)context;

    cursor->is_return_address = true;
    cursor->registers = (struct st__registers){
        .pc = st__read_stack_word(cursor, address + ST__CONTEXT_PC * sizeof address) &
              ST__ADDRESS_MASK,
        .sp = address + ST__CONTEXT_SIZE * sizeof address,
        .fp = st__read_stack_word(cursor, address + ST__CONTEXT_FP * sizeof address),
    };
}

/*
 * Starts from `context`, or from the registers in `cursor` if that is nullptr, and continues from
 * each borrowed stack to the previous one.
 */
static void walk_thread(const struct st__tracer *tracer, const struct _st_thread *thread,
                        const void *context, struct st__unwind_cursor *cursor,
                        struct st__trace *trace)
{
    const struct _st_thread *borrowed = thread->borrowed_stack;

    trace->depth = trace->stack_used = 0;
    trace->is_complete = false;
    for (int i = 0; i <= MAX_BORROWED_STACK_COUNT; i++, borrowed = borrowed->borrowed_stack) {
        const struct _st_thread *const stack = borrowed ? borrowed : thread;
        const uintptr_t sp = context ? (uintptr_t)context : cursor->registers.sp;

        /* A running thread may have pushed a borrowed stack that it has not yet entered. */
        if (set_stack_bounds(cursor, tracer, stack, sp)) {
            if (context)
                load_context(cursor, context);
            if (trace->depth == 0)
                trace->stack_used = (stack->chunk ? (uintptr_t)stack->top : cursor->high) - sp;
            if (!walk_stack(cursor, trace))
                return;
            trace->is_complete = !borrowed;
            context = stack->resumer_context;
        }
        if (!borrowed)
            return;
    }
}

void st__trace_suspended(const struct st__tracer *tracer, const struct _st_thread *thread,
                         struct st__trace *trace)
{
    walk_thread(tracer, thread, thread->context,
                &(struct st__unwind_cursor){.images = tracer->images}, trace);
}

void st__trace_running(const struct st__tracer *tracer, const struct _st_thread *thread,
                       struct st__registers registers, struct st__trace *trace)
{
    struct st__unwind_cursor cursor = {.images = tracer->images, .registers = registers};

    walk_thread(tracer, thread, nullptr, &cursor, trace);
    if (trace->depth == 0)
        add_frame(trace, registers.pc);
}

struct st__memory_range st__get_os_stack_range(const struct st__vp *vp)
{
    pthread_attr_t attributes;
    void *bottom;
    size_t size;

    /* For the main thread glibc reads /proc, which can fail. AT_EXECFN is near that stack's top. */
    if (pthread_getattr_np(vp->os_thread, &attributes) != 0) {
        const char *const top = (const char *)(getauxval(AT_EXECFN) & -sizeof top);

        return (struct st__memory_range){top - DEFAULT_OS_STACK_SIZE, DEFAULT_OS_STACK_SIZE};
    }
    pthread_attr_getstack(&attributes, &bottom, &size);
    pthread_attr_destroy(&attributes);
    return (struct st__memory_range){bottom, size};
}

/* ---- Formatting ---- */

void st__trace_print(struct st__images *images, const struct st__trace *trace,
                     void (*write_line)(const char *line, void *sink), void *sink)
{
    char location[ST__LOCATION_TEXT_SIZE], line[ST__LOCATION_TEXT_SIZE + 80], repeat_text[40] = "";
    size_t frame_index = 0;

    for (const struct st__frame *frame = trace->frames; frame < trace->frames + trace->depth;
         frame_index += frame++->count) {
        st__format_location(images, frame->address, location);
        snprintf(repeat_text, sizeof repeat_text, ", %" PRIu32 " times", frame->count);
        snprintf(line, sizeof line, "    #%zu %s%s\n", frame_index, location,
                 frame->count > 1 ? repeat_text : "");
        write_line(line, sink);
        if (frame->has_gap)
            write_line("    ...\n", sink);
    }
    if (trace->depth > 0 && !trace->is_complete)
        write_line("    ...\n", sink);
}

static void write_line_to_file(const char *line, void *out)
{
    fputs(line, out);
}

void st__trace_write(struct st__images *images, const struct st__trace *trace, FILE *out)
{
    st__trace_print(images, trace, write_line_to_file, out);
}
