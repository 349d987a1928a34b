/* The stack overflow report, which the SIGSEGV handler writes for a fault in a guard. */
#include "interface.h"

#include "backtrace.h"
#include "core/libc.h"
#include "report_output.h"

#include <string.h>

struct owner_search {
    const struct _st_thread *stack, *owner;
};

static void match_owner(st_thread_t thread, void *arg)
{
    struct owner_search *const owner_search = arg;

    if (!st__is_alive(thread))
        return;
    for (const struct _st_thread *stack = thread; stack; stack = stack->borrowed_stack)
        if (stack == owner_search->stack)
            owner_search->owner = thread;
}

/* Returns the thread that owns or has borrowed `stack`. During a switch it is not vp->current. */
static const struct _st_thread *find_stack_owner(struct st__vp *vp, const struct _st_thread *stack)
{
    struct owner_search owner_search = {stack, vp->current};

    match_owner(&vp->primordial, &owner_search);
    st__stacks_visit(&vp->stacks, match_owner, &owner_search);
    return owner_search.owner;
}

static void print_line(const char *line, void *)
{
    (void)!st__libc.write(STDERR_FILENO, line, strlen(line));
}

static void print_backtrace(const struct _st_thread *thread, const ucontext_t *context)
{
    const struct st__tracer tracer = {.images = st__images_open(false)};
    struct st__trace trace;

    if (!tracer.images)
        return;
    st__trace_running(&tracer, thread, st__md_get_signal_registers(context), &trace);
    st__trace_print(tracer.images, &trace, print_line, nullptr);
    st__images_close(tracer.images);
}

/* With only strings and integers to format, snprintf neither locks nor allocates. */
bool st__report_overflow(const void *address, const ucontext_t *context)
{
    struct st__vp *const vp = st__vp;
    const struct _st_thread *const stack =
        vp ? st__stack_find_by_guard(&vp->stacks, address) : nullptr;
    char label[ST__LABEL_SIZE], text[ST__LABEL_SIZE + 128];

    if (!stack)
        return false;

    const struct _st_thread *const thread = find_stack_owner(vp, stack);

    st__format_thread_label(thread, label);
    snprintf(text, sizeof text, "st: stack overflow in %s (%p), whose %s size is %zu bytes\n",
             label, (const void *)thread, thread == stack ? "stack" : "borrowed stack's",
             stack->chunk->pool->stack_size);
    print_line(text, nullptr);
    print_backtrace(thread, context);
    return true;
}
