/* The registers that a backtrace needs, for each architecture. */
#ifndef ST_DEBUG_REGISTERS_H
#define ST_DEBUG_REGISTERS_H

#include <signal.h>
#include <stdint.h>

/* The registers that determine a frame's caller. Zero means unknown. */
struct st__registers {
    uintptr_t pc, sp, fp;
    uintptr_t lr; /* the return address, where a call leaves it in a register */
};

/*
 * Each architecture defines its DWARF register numbers (ST__DWARF_*); the size of the context that
 * md.S saves and the indexes of fp and pc in it, in words (ST__CONTEXT_*); and how to read the
 * registers from a signal handler's `context`.
 */
#if defined(__x86_64__)

enum { ST__DWARF_FP = 6, ST__DWARF_SP = 7, ST__DWARF_RETURN = 16 };
enum { ST__CONTEXT_FP = 5, ST__CONTEXT_PC = 6, ST__CONTEXT_SIZE = 7 };

static inline struct st__registers st__md_get_signal_registers(const ucontext_t *context)
{
    const greg_t *const saved = context->uc_mcontext.gregs;

    return (struct st__registers){saved[REG_RIP], saved[REG_RSP], saved[REG_RBP], 0};
}

#elif defined(__aarch64__)

enum { ST__DWARF_FP = 29, ST__DWARF_SP = 31, ST__DWARF_RETURN = 30 };
enum { ST__CONTEXT_FP = 0, ST__CONTEXT_PC = 1, ST__CONTEXT_SIZE = 20 };

static inline struct st__registers st__md_get_signal_registers(const ucontext_t *context)
{
    const mcontext_t *const saved = &context->uc_mcontext;

    return (struct st__registers){saved->pc, saved->sp, saved->regs[29], saved->regs[30]};
}

#else

enum { ST__DWARF_FP = 8, ST__DWARF_SP = 2, ST__DWARF_RETURN = 1 };
enum { ST__CONTEXT_FP = 0, ST__CONTEXT_PC = 24, ST__CONTEXT_SIZE = 26 };

static inline struct st__registers st__md_get_signal_registers(const ucontext_t *context)
{
    const unsigned long *const saved = context->uc_mcontext.__gregs;

    return (struct st__registers){saved[0], saved[2], saved[8], saved[1]};
}

#endif

#endif
