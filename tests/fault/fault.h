/*
 * Fault injection for allocations and system calls, and emulation of older kernels. Every suite in
 * this directory is linked so that its calls, and libst's, pass through fault.c. Not thread-safe.
 */
#ifndef FAULT_H
#define FAULT_H

#include "../support.h"

/* What madvise does with MADV_GUARD_INSTALL. */
enum guard_advice {
    ADVICE_NATIVE,
    ADVICE_REFUSED, /* with EINVAL, as before Linux 6.13 */
    ADVICE_IGNORED, /* and MADV_POPULATE_READ too, both with success, as by an emulator */
};

/* Set this before st_init(). */
extern struct fault_kernel {
    enum guard_advice guard_advice;
    int epoll_pwait2_error; /* ENOSYS before Linux 5.11, EPERM under some seccomp filters, or 0 */
    int rejected_count;     /* calls rejected because of the fields above */
} fault_kernel;

/* Counts the calls that could have been made to fail. */
extern long fault_calls;

/*
 * Runs the scenario in a child with its first call failing, then its second, and so on until it
 * makes no more. It starts with no VP and must end with none, and with as many heap blocks, mapped
 * bytes and descriptors as it found.
 */
void fault_sweep(void (*scenario)(void));

/*
 * A step of a scenario, as an expression that is true on success. It may fail only because of the
 * injected fault, with that fault's errno or ENOMEM, and must then succeed when repeated.
 */
#define ATTEMPT(succeeds)                                                                          \
    while (!(succeeds))                                                                            \
    fault_check_expected(__FILE__, __LINE__, #succeeds)

void fault_check_expected(const char *file, int line, const char *step);

#endif
