/* Calls with known values in every callee-saved register. */
#ifndef REGISTER_CHECK_H
#define REGISTER_CHECK_H

#include "../support.h"

enum { MAX_REGISTERS = 24 };

struct call {
    void (*function)(void);
    uintptr_t arguments[5];
    uint64_t registers[MAX_REGISTERS];
};

/* ---- registers.S ---- */

/* Loads call->registers, calls call->function, and stores them back. Returns its result. */
int call_with_registers(struct call *call);

/* The return address of that call, where `call` is on top of the stack. Unwinding ends there. */
extern const char call_return_address[];

/* The callee-saved registers. The integer ones come first, and are listed in dwarf_numbers. */
extern const int register_count, integer_register_count, dwarf_numbers[];

/* ---- register_check.c ---- */

/* Calls function with register values unique to context_id, and checks that it preserves them. */
#define CHECKED_CALL(context_id, function, ...)                                                    \
    call_and_check_registers(context_id,                                                           \
                             &(struct call){(void (*)(void))(function), {__VA_ARGS__}, {0}})

#define WORD(argument) ((uintptr_t)(argument))

enum { MAIN_CONTEXT = 1, PEER_CONTEXT = 2 };

uint64_t get_expected_register(intptr_t context_id, int index);
int call_and_check_registers(intptr_t context_id, struct call *call);

/*
 * Switch between MAIN_CONTEXT and PEER_CONTEXT, through every instruction of the context switches.
 * Those are called directly, since an intermediate frame could save a register that they clobber.
 */
void ping_pong_by_switch(void);
void ping_pong_by_transfer(void);

#endif
