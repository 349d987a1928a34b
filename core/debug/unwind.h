/* Unwinds one stack, a frame at a time. Reads only that stack; does not lock or allocate. */
#ifndef ST_DEBUG_UNWIND_H
#define ST_DEBUG_UNWIND_H

#include "image.h"
#include "registers.h"

/* aarch64's pointer authentication signs a return address in the bits above these. */
constexpr uintptr_t ST__ADDRESS_MASK = (UINT64_C(1) << 48) - 1;

struct st__unwind_cursor {
    struct st__images *images;
    uintptr_t low, high; /* the readable range of the stack */
    struct st__registers registers;
    bool is_return_address; /* so pc may be past the end of the calling function */
};

enum st__step_result : uint8_t {
    ST__STEP_CALLER,    /* the cursor has moved to the caller */
    ST__STEP_ANCESTOR,  /* it has moved to an outer frame, perhaps skipping some */
    ST__STEP_OUTERMOST, /* it is at the stack's entry function */
    ST__STEP_FAILED,
};

/* Returns the word at `address`, or 0 (unknown) if that is outside the readable range. */
uintptr_t st__read_stack_word(const struct st__unwind_cursor *cursor, uintptr_t address);

/* Returns the rules for the cursor's frame, or nullptr if its code has no unwind table. */
const struct st__cfi_rules *st__get_frame_rules(const struct st__unwind_cursor *cursor);

/* Moves `cursor` to the caller's frame by the unwind tables, or leaves it unchanged. */
enum st__step_result st__unwind_step(struct st__unwind_cursor *cursor);

/* frame_scan.c: the fallback for when st__unwind_step() has failed. */
enum st__step_result st__scan_for_caller(struct st__unwind_cursor *cursor);

#endif
