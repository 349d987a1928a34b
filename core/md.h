/* The context switch. md.S has it for each architecture; a context is a saved stack pointer. */
#ifndef ST_MD_H
#define ST_MD_H

#include <signal.h>
#include <stdint.h>

/* A context to resume, and the return value of the call that saved it. */
struct st__resumption {
    void *const *context;
    long result;
};

/*
 * Saves the caller's context in *save (MD_SETJMP), then resumes *context (MD_LONGJMP), where the
 * saving call returns `result`. `save` and `context` may be equal.
 */
int st__md_switch(void **save, void *const *context, long result);

/* Saves the context in *save, calls entry(arg) on the stack below `top`, and resumes its result. */
int st__md_start(void **save, void *top, struct st__resumption (*entry)(void *), void *arg);

/*
 * st__md_switch() for two stacks of one thread. It resumes by an indirect jump: the two sides have
 * different return addresses, so a return would always be mispredicted.
 */
int st__md_transfer(void **save, void *const *context, long result);

typedef void st__signal_handler(int number, siginfo_t *info, void *context);

/* The signal mask to set after an st__signal_function, and the handler to call then, or nullptr. */
struct st__signal_continuation {
    st__signal_handler *handler;
    const uint64_t *mask;
};

typedef struct st__signal_continuation st__signal_function(int number, siginfo_t *info,
                                                           void *context);

/*
 * Calls `function` on the stack below `top` (nullptr for the current one), switches back, and acts
 * on the result, ending in a tail call. Given a `top`, it writes nothing to the current stack.
 */
void st__md_handle_signal(int number, siginfo_t *info, void *context, st__signal_function *function,
                          void *top);

/* Makes a valgrind client request of six words. Returns its answer, or 0 outside valgrind. */
uintptr_t st__md_valgrind(const uintptr_t request[6]);

enum { ST__CACHE_LINE = 64 };

/* Prefetches for writing. For baseline x86-64, __builtin_prefetch emits only a read prefetch. */
static inline void st__md_prefetch_to_write(const char *address)
{
#ifdef __x86_64__
    __asm__("prefetchw %0" : : "m"(*address));
#else
    __builtin_prefetch(address, 1);
#endif
}

#endif
