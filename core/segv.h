/* The SIGSEGV handler, and the VP's signal stack on which the library's signal handlers run. */
#ifndef ST_SEGV_H
#define ST_SEGV_H

#include "md.h"

struct st__vp;

/* Installs the SIGSEGV handler. Once for the process. */
void st__install_segv_handler(void);

/* Reserves vp->signal_stack, and makes it the alternate signal stack unless there is one. */
int st__signal_stack_open(struct st__vp *vp);
void st__signal_stack_close(const struct st__vp *vp);

/*
 * A signal handler may start on an alternate stack of the program's, of any size. It tail-calls
 * this to run `function` on vp->signal_stack, or on the current stack where there is no VP.
 */
void st__run_on_signal_stack(int number, siginfo_t *info, void *context,
                             st__signal_function *function);

/*
 * `function` calls this first: while it is off the alternate stack, the kernel would put another
 * signal's frame over this one's. Returns the previous mask, for the continuation. The handler's
 * sa_mask is full too; this call is for a program's handler that chains to it.
 */
uint64_t *st__block_signals(void);

#endif
