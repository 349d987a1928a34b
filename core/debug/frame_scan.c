/*
 * Stack scanning, for the two cases in which the unwind tables cannot find a frame's caller:
 *
 *   - The frame is addressed by its frame pointer, and the thread is blocked in a system call.
 * /proc gives only pc and sp, and a signal or ptrace(2) would make some calls fail with EINTR.
 *   - The code has no unwind tables, as in musl.
 *
 * A candidate is accepted only if the tables lead from it to the stack's outermost frame.
 */
#include "unwind.h"

#include <string.h>

constexpr uintptr_t MAX_SCAN_SIZE = 256 * 1024; /* twice the default stack; bounds a scan's time */

/*
 * Returns the stack size that the prologue at `code` allocates, or a lower bound. x86-64's tables
 * stop tracking sp once rbp is set, before the locals are allocated. Those may still hold the
 * frames of calls that have returned, which would pass for live ones.
 */
static size_t decode_prologue([[maybe_unused]] const uint8_t *code)
{
#ifdef __x86_64__
    constexpr uint8_t REX_B = 0x41;
    size_t size = sizeof(void *); /* the return address */
    uint32_t operand;

    for (;;) {
        if (!memcmp(code, "\xf3\x0f\x1e\xfa", 4)) { /* endbr64 */
            code += 4;
        } else if (!memcmp(code, "\x48\x89\xe5", 3)) { /* mov %rsp, %rbp */
            code += 3;
        } else if (!memcmp(code, "\x48\x83\x0c\x24\x00", 5)) { /* orq $0, (%rsp): a stack probe */
            code += 5;
        } else if ((code[code[0] == REX_B] & 0xf8) == 0x50) { /* push */
            size += sizeof(void *);
            code += 1 + (code[0] == REX_B);
        } else if (!memcmp(code, "\x48\x83\xec", 3)) { /* sub $imm8, %rsp */
            size += code[3];
            code += 4;
        } else if (!memcmp(code, "\x48\x81\xec", 3)) { /* sub $imm32, %rsp */
            memcpy(&operand, code + 3, sizeof operand);
            size += operand;
            code += 7;
        } else {
            return size;
        }
    }
#else
    return 0;
#endif
}

/* Moves `cursor` as far as the tables allow. Returns true if that is the outermost frame. */
static bool unwind_to_outermost(struct st__unwind_cursor *cursor)
{
    enum st__step_result result;

    while ((result = st__unwind_step(cursor)) == ST__STEP_CALLER)
        continue;
    return result == ST__STEP_OUTERMOST;
}

static bool needs_frame_pointer(const struct st__unwind_cursor *cursor)
{
    const struct st__cfi_rules *const rules = st__get_frame_rules(cursor);

    return rules && rules->cfa.base == ST__FROM_FP && !cursor->registers.fp;
}

/* Tries each address above the frame's locals as its frame pointer. */
static bool find_frame_pointer(struct st__unwind_cursor *cursor)
{
    const struct st__cfi_rules rules = *st__get_frame_rules(cursor);
    const size_t decoded_size = decode_prologue((const uint8_t *)rules.function_start);
    const size_t min_size =
        decoded_size > (size_t)rules.min_frame_size ? decoded_size : (size_t)rules.min_frame_size;
    const uintptr_t start =
        cursor->registers.sp + (rules.cfa.is_indirect ? 0 : min_size - rules.cfa.offset);

    for (uintptr_t fp = start; fp < cursor->high && fp - start < MAX_SCAN_SIZE; fp += sizeof fp) {
        struct st__unwind_cursor candidate = *cursor;

        candidate.registers.fp = fp;
        if (unwind_to_outermost(&candidate)) {
            cursor->registers.fp = fp;
            return true;
        }
    }
    return false;
}

/* Tries each word above sp as a return address, with the caller's frame just above it. */
static bool find_return_address(struct st__unwind_cursor *cursor)
{
    const uintptr_t start = cursor->registers.sp;

    for (uintptr_t slot = start; slot < cursor->high && slot - start < MAX_SCAN_SIZE;
         slot += sizeof slot) {
        struct st__unwind_cursor candidate = *cursor;

        candidate.registers = (struct st__registers){.pc = st__read_stack_word(cursor, slot),
                                                     .sp = slot + sizeof slot};
        candidate.is_return_address = true;

        struct st__unwind_cursor outer = candidate;

        if (unwind_to_outermost(&outer) ||
            (needs_frame_pointer(&outer) && find_frame_pointer(&outer))) {
            *cursor = candidate;
            return true;
        }
    }
    return false;
}

enum st__step_result st__scan_for_caller(struct st__unwind_cursor *cursor)
{
    if (needs_frame_pointer(cursor))
        return find_frame_pointer(cursor) ? st__unwind_step(cursor) : ST__STEP_FAILED;
    return find_return_address(cursor) ? ST__STEP_ANCESTOR : ST__STEP_FAILED;
}
