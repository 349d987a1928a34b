/*
 * The SIGSEGV handler, which reports a stack overflow and then calls the program's handler. It may
 * start on a small alternate signal stack of the program's, so it works on vp->signal_stack.
 */
#include "segv.h"

#include "core/debug/interface.h"
#include "guard.h"
#include "vp.h"

#include <signal.h>
#include <string.h>
#include <sys/syscall.h>

/* ---- The VP's signal stack ---- */

/* A copy of vp->signal_stack's bounds, which a handler can read without a call. */
static thread_local char *signal_stack_bottom, *signal_stack_top;

int st__signal_stack_open(struct st__vp *vp)
{
    vp->signal_stack = st__stack_acquire(vp, 0);
    if (!vp->signal_stack)
        return -1;

    const stack_t stack = {
        .ss_sp = st__stack_get_bottom(vp->signal_stack),
        .ss_size = st__stack_get_size(vp->signal_stack),
    };
    stack_t current;

    signal_stack_bottom = stack.ss_sp;
    signal_stack_top = signal_stack_bottom + stack.ss_size;
    st__guard_pin(vp->signal_stack);
    st__sanitize_mark_accessible(stack.ss_sp, stack.ss_size);
    if (sigaltstack(nullptr, &current) == 0 && !(current.ss_flags & SS_DISABLE))
        return 0;
    return sigaltstack(&stack, nullptr);
}

void st__signal_stack_close(const struct st__vp *vp)
{
    stack_t stack;

    signal_stack_bottom = signal_stack_top = nullptr;
    if (vp->signal_stack && sigaltstack(nullptr, &stack) == 0 &&
        stack.ss_sp == st__stack_get_bottom(vp->signal_stack))
        sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, nullptr);
}

/* The kernel has put `context` on the current stack. */
void st__run_on_signal_stack(int number, siginfo_t *info, void *context,
                             st__signal_function *function)
{
    const bool is_on_signal_stack = (uintptr_t)context >= (uintptr_t)signal_stack_bottom &&
                                    (uintptr_t)context < (uintptr_t)signal_stack_top;

    st__md_handle_signal(number, info, context, function,
                         is_on_signal_stack ? nullptr : signal_stack_top);
}

uint64_t *st__block_signals(void)
{
    static const uint64_t all_signals = UINT64_MAX;
    static thread_local uint64_t previous_mask;

    syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all_signals, &previous_mask, sizeof all_signals);
    return &previous_mask;
}

/* ---- The handler ---- */

static struct sigaction previous_action;

/* The kernel's mask is the first word of a sigset_t. */
static uint64_t get_kernel_mask(const sigset_t *set)
{
    uint64_t mask;

    memcpy(&mask, set, sizeof mask);
    return mask;
}

/* Returns the program's handler, and stores the *mask that the kernel would have given it. */
static st__signal_handler *select_previous_handler(const ucontext_t *context, uint64_t *mask)
{
    /* The kernel too passes three arguments, with or without SA_SIGINFO. */
    st__signal_handler *const handler = previous_action.sa_sigaction;

    *mask = get_kernel_mask(&context->uc_sigmask) | get_kernel_mask(&previous_action.sa_mask);
    if (!(previous_action.sa_flags & SA_NODEFER))
        *mask |= UINT64_C(1) << (SIGSEGV - 1);
    if (previous_action.sa_flags & SA_RESETHAND)
        previous_action.sa_handler = SIG_DFL;
    return handler;
}

/* Reports an overflow. Returns the program's handler, or nullptr, and may update *mask for it. */
static st__signal_handler *dispatch_fault(int number, siginfo_t *info, void *context,
                                          uint64_t *mask)
{
    const bool was_sent = info->si_code <= 0;
    const bool will_recur = !was_sent && info->si_code != SI_KERNEL;
    const bool is_overflow = will_recur && st__report_overflow(info->si_addr, context);
    st__signal_handler *handler = nullptr;

    if (previous_action.sa_handler != SIG_DFL && previous_action.sa_handler != SIG_IGN) {
        handler = select_previous_handler(context, mask);
        /* If that returns, the fault recurs with SIGSEGV blocked, which terminates the process. */
        if (is_overflow)
            sigaddset(&((ucontext_t *)context)->uc_sigmask, number);
    } else if (!was_sent || previous_action.sa_handler == SIG_DFL) {
        /* Terminating by the repeated fault, where there is one, leaves an exact core file. */
        signal(number, SIG_DFL);
        if (!will_recur)
            raise(number);
    }
    return handler;
}

static struct st__signal_continuation handle_fault(int number, siginfo_t *info, void *context)
{
    uint64_t *const mask = st__block_signals();
    struct st__signal_continuation continuation = {.mask = mask};

    ST__PRESERVE_ERRNO
        continuation.handler = dispatch_fault(number, info, context, mask);
    return continuation;
}

static void handle_segv(int number, siginfo_t *info, void *context)
{
    st__run_on_signal_stack(number, info, context, handle_fault);
}

void st__install_segv_handler(void)
{
    struct sigaction action = {.sa_sigaction = handle_segv, .sa_flags = SA_SIGINFO | SA_ONSTACK};

    sigfillset(&action.sa_mask);
    sigaction(SIGSEGV, &action, &previous_action);
}
