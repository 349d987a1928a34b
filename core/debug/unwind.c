/* Computes a caller's registers from a frame's unwind rules. */
#include "unwind.h"

[[gnu::no_sanitize_address]] uintptr_t st__read_stack_word(const struct st__unwind_cursor *cursor,
                                                           uintptr_t address)
{
    if (address < cursor->low || address >= cursor->high || address % sizeof address != 0)
        return 0;
    return *(const volatile uintptr_t *)address;
}

static uintptr_t evaluate_rule(const struct st__unwind_cursor *cursor, struct st__cfi_rule rule,
                               uintptr_t cfa, uintptr_t unchanged)
{
    const uintptr_t base = rule.base == ST__FROM_CFA  ? cfa
                           : rule.base == ST__FROM_SP ? cursor->registers.sp
                           : rule.base == ST__FROM_FP ? cursor->registers.fp
                                                      : 0;

    if (!base)
        return rule.base == ST__UNCHANGED ? unchanged : 0;

    const uintptr_t address = base + (uintptr_t)rule.offset;

    return rule.is_indirect ? st__read_stack_word(cursor, address) + (uintptr_t)rule.addend
                            : address;
}

const struct st__cfi_rules *st__get_frame_rules(const struct st__unwind_cursor *cursor)
{
    return st__find_unwind_rules(cursor->images, cursor->registers.pc - cursor->is_return_address);
}

enum st__step_result st__unwind_step(struct st__unwind_cursor *cursor)
{
    const struct st__cfi_rules *const rules = st__get_frame_rules(cursor);
    const struct st__registers callee = cursor->registers;

    if (!rules)
        return ST__STEP_FAILED;
    if (rules->return_address.base == ST__UNDEFINED)
        return ST__STEP_OUTERMOST;

    const uintptr_t cfa = evaluate_rule(cursor, rules->cfa, 0, 0);
    const uintptr_t pc =
        evaluate_rule(cursor, rules->return_address, cfa, callee.lr) & ST__ADDRESS_MASK;

    if (!pc || cfa < callee.sp + cursor->is_return_address || cfa > cursor->high ||
        (cfa == callee.sp && pc == callee.pc))
        return ST__STEP_FAILED;
    cursor->is_return_address = !rules->is_signal_frame;
    cursor->registers =
        (struct st__registers){pc, cfa, evaluate_rule(cursor, rules->fp, cfa, callee.fp), 0};
    return ST__STEP_CALLER;
}
