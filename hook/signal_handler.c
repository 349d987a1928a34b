/*
 * Hooks that track signal handlers. A handler may have interrupted the scheduler or malloc(), so
 * its calls must not park. Each handler is installed behind a wrapper that sets
 * ST__IN_SIGNAL_HANDLER. Queries return the program's handler, never the wrapper.
 */
#include "signal_wait.h"

#include <stddef.h>

ST__DEFINE_LINK_ANCHOR(signal_handler);

/* Linux's ABIs allow calling a one-argument handler with three arguments, as the kernel does. */
union handler {
    sighandler_t plain;
    void (*with_siginfo)(int signal_number, siginfo_t *info, void *context);
};

static _Atomic(sighandler_t) handlers[NSIG];

static void run_handler(int signal_number, siginfo_t *info, void *context)
{
    union handler handler;
    st_thread_t thread = st__vp ? st__get_current_thread() : nullptr;
    const bool is_outermost = thread && !(*st__get_layer_flags(thread) & ST__IN_SIGNAL_HANDLER);

    handler.plain = handlers[signal_number];
    if (is_outermost)
        *st__get_layer_flags(thread) |= ST__IN_SIGNAL_HANDLER;
    st__wake_paused_threads();
    handler.with_siginfo(signal_number, info, context);
    if (is_outermost)
        *st__get_layer_flags(thread) &= ~ST__IN_SIGNAL_HANDLER;
}

static const union handler wrapper = {.with_siginfo = run_handler};

/* ---- Installing ---- */

/* Records `handler`, and returns the one to install. Stores the last recorded one in *previous. */
static sighandler_t wrap_handler(int signal_number, sighandler_t handler, sighandler_t *previous)
{
    const bool is_function = handler != SIG_DFL && handler != SIG_IGN && handler != SIG_ERR;

    *previous = nullptr;
    if (signal_number <= 0 || signal_number >= NSIG)
        return handler;
    if (!is_function || handler == wrapper.plain) {
        *previous = handlers[signal_number];
        return handler;
    }
    *previous = atomic_exchange(&handlers[signal_number], handler);
    return wrapper.plain;
}

static sighandler_t unwrap_handler(sighandler_t installed, sighandler_t previous)
{
    return installed == wrapper.plain ? previous : installed;
}

int sigaction(int signal_number, const struct sigaction *action, struct sigaction *old)
{
    struct sigaction wrapped = action ? *action : (struct sigaction){.sa_handler = SIG_DFL};
    sighandler_t previous;

    wrapped.sa_handler = wrap_handler(signal_number, wrapped.sa_handler, &previous);
    if (NEXT(sigaction)(signal_number, action ? &wrapped : nullptr, old) < 0)
        return -1;
    if (old)
        old->sa_handler = unwrap_handler(old->sa_handler, previous);
    return 0;
}

static sighandler_t install_handler(typeof(signal) *next, int signal_number, sighandler_t handler)
{
    sighandler_t previous;
    const sighandler_t installed =
        next(signal_number, wrap_handler(signal_number, handler, &previous));

    return unwrap_handler(installed, previous);
}

sighandler_t signal(int signal_number, sighandler_t handler)
{
    return install_handler(NEXT(signal), signal_number, handler);
}

sighandler_t sysv_signal(int signal_number, sighandler_t handler)
{
    return install_handler(NEXT(sysv_signal), signal_number, handler);
}

/* A program compiled as strict ISO C calls this for signal(). */
sighandler_t __sysv_signal(int signal_number, sighandler_t handler)
{
    return sysv_signal(signal_number, handler);
}

/* ---- Jumping out of a handler ---- */

[[noreturn]] static void jump_out_of_handler(void (*next)(struct __jmp_buf_tag *, int),
                                             struct __jmp_buf_tag *env, int value)
{
    if (st__vp)
        *st__get_layer_flags(st__get_current_thread()) &= ~ST__IN_SIGNAL_HANDLER;
    next(env, value);
    unreachable();
}

/* In glibc, siglongjmp(), longjmp() and _longjmp() are aliases. */
void siglongjmp(sigjmp_buf env, int value)
{
    jump_out_of_handler(NEXT(siglongjmp), env, value);
}

void longjmp(jmp_buf env, int value)
{
    jump_out_of_handler(NEXT(siglongjmp), env, value);
}

void _longjmp(jmp_buf env, int value)
{
    jump_out_of_handler(NEXT(siglongjmp), env, value);
}

void __longjmp_chk(struct __jmp_buf_tag *env, int value)
{
    jump_out_of_handler(NEXT(__longjmp_chk), env, value);
}
