/*
 * Generators. The resuming thread borrows the generator's stack, so the scheduler is not involved.
 * Resume and yield each store the value for the other side and tail-call the context switch, which
 * returns directly to the program.
 */
#include "core/runtime.h"
#include "st_flow.h"
#include "vp_local.h"

enum state { NOT_STARTED, SUSPENDED, RUNNING, UNWINDING, ENDED };

struct st_gen {
    struct st__local local;
    st_thread_t stack; /* nullptr once it is released */
    enum state state;
    void **result; /* the suspended side's result pointer, or nullptr */
    void *(*body)(void *arg);
    void *arg;

    /* Valid while this is the outermost generator that `thread` is in. */
    struct st__cleanup cleanup;
    st_thread_t thread;
};

static inline st_gen_t get_generator(st_thread_t stack)
{
    return st__get_stack_owner(stack);
}

static void release_stack(st_gen_t gen)
{
    st__unreserve_stack(gen->stack);
    gen->stack = nullptr;
}

/* ---- Entering and leaving ---- */

/*
 * Ends the generators that an exiting thread is in. Its other cleanups run first, as they may wait
 * while on these stacks.
 */
static void end_at_thread_exit(struct st__cleanup *cleanup)
{
    st_thread_t thread = ST__CONTAINER_OF(cleanup, struct st_gen, cleanup)->thread;

    st__cleanups_run(st__get_thread_cleanups(thread));
    /* The primordial thread will run once more, to end the VP, and so it keeps its stack. */
    if (st__is_primordial(thread))
        get_generator(st__get_borrowed_stack(thread))->stack = nullptr;

    st_thread_t outermost = thread;

    for (st_thread_t stack = thread; (stack = st__get_borrowed_stack(stack)); outermost = stack)
        get_generator(stack)->state = ENDED;
    if (!st__is_primordial(thread))
        st__pop_borrowed_stack(thread, outermost);
}

static inline void exchange_value(st_gen_t gen, void *value, void **result)
{
    if (gen->result)
        *gen->result = value;
    gen->result = result;
}

static inline void enter_generator(st_thread_t self, st_gen_t gen, enum state state)
{
    if (!st__get_borrowed_stack(self)) {
        gen->thread = self;
        st__cleanup_push(st__get_thread_cleanups(self), &gen->cleanup, end_at_thread_exit);
    }
    gen->state = state;
    st__push_borrowed_stack(self, gen->stack);
}

static inline void leave_generator(st_thread_t self, st_gen_t gen, enum state state)
{
    gen->state = state;
    st__pop_borrowed_stack(self, gen->stack);
    if (!st__get_borrowed_stack(self))
        st__cleanup_remove(st__get_thread_cleanups(self), &gen->cleanup);
}

/* ---- Switching ---- */

/* Never returns: a context that st__md_transfer() saved can be resumed only by it. */
ST__IN_MID_SWITCH static struct st__resumption generator_main(void *arg)
{
    st_gen_t gen = arg;
    st_thread_t stack = gen->stack;

    st__begin_borrowed_stack();

    void *const value = gen->body(gen->arg);

    exchange_value(gen, value, nullptr);
    leave_generator(st__get_current_thread(), gen, ENDED);
    release_stack(gen);
    st__suspend_borrowed_stack(stack, 0);
    __builtin_unreachable(); /* musl has no unreachable() */
}

static int start_generator(st_gen_t gen, void **result)
{
    if (gen->state != NOT_STARTED)
        return st__fail(gen->state == ENDED ? ESRCH : EBUSY);
    gen->result = result;
    enter_generator(st__get_current_thread(), gen, RUNNING);
    return st__start_borrowed_stack(gen->stack, generator_main, gen);
}

int st_gen_resume(st_gen_t gen, void *value, void **result)
{
    if (st__local_check(gen) < 0)
        return -1;
    if (ST__UNLIKELY(gen->state != SUSPENDED))
        return start_generator(gen, result);

    st_thread_t stack = gen->stack;

    enter_generator(st__get_current_thread(), gen, RUNNING);
    exchange_value(gen, value, result);
    return st__resume_borrowed_stack(stack, 0);
}

int st_gen_yield(void *value, void **result)
{
    st_thread_t stack = st__vp ? st__get_borrowed_stack(st__get_current_thread()) : nullptr;

    if (ST__UNLIKELY(!stack))
        return st__fail(EPERM);

    st_gen_t gen = get_generator(stack);

    if (ST__UNLIKELY(gen->state != RUNNING))
        return st__fail(ECANCELED);
    leave_generator(st__get_current_thread(), gen, SUSPENDED);
    exchange_value(gen, value, result);
    return st__suspend_borrowed_stack(stack, 1);
}

/* ---- Creation and destruction ---- */

st_gen_t st_gen_new(void *(*body)(void *arg), void *arg, int stack_size)
{
    if (!body || stack_size < 0)
        return st__fail_null(EINVAL);

    st_gen_t gen = st__local_new(sizeof *gen, 0);

    if (!gen)
        return nullptr;
    gen->stack = st__reserve_stack((size_t)stack_size, body, gen);
    if (!gen->stack) {
        st__local_free(&gen->local);
        return nullptr;
    }
    gen->arg = arg;
    gen->body = body;
    return gen;
}

static void unwind_generator(st_gen_t gen)
{
    gen->result = nullptr;
    enter_generator(st__get_current_thread(), gen, UNWINDING);
    errno = ECANCELED;
    st__resume_borrowed_stack(gen->stack, -1);
}

int st_gen_destroy(st_gen_t gen)
{
    if (st__local_check_destroy(gen) < 0)
        return -1;
    if (!st__is_orphaned(gen)) {
        if (gen->state == RUNNING || gen->state == UNWINDING)
            return st__fail(EBUSY);
        if (gen->state == SUSPENDED)
            ST__PRESERVE_ERRNO
                unwind_generator(gen);
        if (gen->stack)
            release_stack(gen);
    }
    st__local_free(&gen->local);
    return 0;
}
