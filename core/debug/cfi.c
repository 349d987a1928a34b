/*
 * An interpreter for unwind tables that tracks only the stack pointer, the frame pointer and the
 * return address. The unwinder behind backtrace(3) is unsuitable: it starts only from its own
 * caller, takes locks, is missing from musl, and does not validate stack addresses. The formats are
 * those of DWARF 4, section 6.4, and of the LSB's chapter "Exception Frames".
 */
#include "cfi.h"

#include "registers.h"

constexpr unsigned MAX_STATE_DEPTH = 4; /* compilers nest no deeper than one */

/* DW_EH_PE pointer encodings: the format in the low bits, and the base in the high bits. */
enum {
    PE_ULEB128 = 0x01,
    PE_UDATA2 = 0x02,
    PE_UDATA4 = 0x03,
    PE_SLEB128 = 0x09,
    PE_SDATA2 = 0x0a,
    PE_SDATA4 = 0x0b,
    PE_SIGNED = 0x08,
    PE_FORMAT = 0x0f,
    PE_PCREL = 0x10,
    PE_DATAREL = 0x30,
    PE_RELATIVE = 0x70,
};

enum {
    CFA_NOP,
    CFA_ADVANCE_LOC1 = 0x02,
    CFA_ADVANCE_LOC2,
    CFA_ADVANCE_LOC4,
    CFA_OFFSET_EXTENDED,
    CFA_RESTORE_EXTENDED,
    CFA_UNDEFINED,
    CFA_SAME_VALUE,
    CFA_REGISTER,
    CFA_REMEMBER_STATE,
    CFA_RESTORE_STATE,
    CFA_DEF_CFA,
    CFA_DEF_CFA_REGISTER,
    CFA_DEF_CFA_OFFSET,
    CFA_DEF_CFA_EXPRESSION,
    CFA_EXPRESSION,
    CFA_OFFSET_EXTENDED_SF,
    CFA_NEGATE_RA_STATE = 0x2d,
    CFA_GNU_ARGS_SIZE,
    /* These carry an operand in their low six bits. */
    CFA_ADVANCE_LOC = 0x40,
    CFA_OFFSET = 0x80,
    CFA_RESTORE = 0xc0,
};

enum { OP_DEREF = 0x06, OP_PLUS_UCONST = 0x23, OP_BREG0 = 0x70 };

/* ---- Numbers. Each reader advances *position. ---- */

static int64_t read_leb128(const uint8_t **position, bool is_signed)
{
    uint64_t value = 0;
    unsigned shift = 0;
    uint8_t byte;

    do {
        byte = *(*position)++;
        value |= (uint64_t)(byte & 0x7f) << shift % 64;
        shift += 7;
    } while (byte & 0x80);
    if (is_signed && shift < 64 && (byte & 0x40))
        value |= UINT64_MAX << shift;
    return (int64_t)value;
}

static uint64_t read_bytes(const uint8_t **position, unsigned count)
{
    uint64_t value = 0;

    for (unsigned i = 0; i < count; i++)
        value |= (uint64_t)*(*position)++ << 8 * i;
    return value;
}

static uintptr_t read_pointer(const uint8_t **position, uint8_t encoding)
{
    const uintptr_t base = (encoding & PE_RELATIVE) == PE_PCREL ? (uintptr_t)*position : 0;

    switch (encoding & PE_FORMAT) {
    case PE_ULEB128:
    case PE_SLEB128:
        return base + (uintptr_t)read_leb128(position, encoding & PE_SIGNED);
    case PE_UDATA2:
        return base + read_bytes(position, 2);
    case PE_SDATA2:
        return base + (uintptr_t)(int16_t)read_bytes(position, 2);
    case PE_UDATA4:
        return base + read_bytes(position, 4);
    case PE_SDATA4:
        return base + (uintptr_t)(int32_t)read_bytes(position, 4);
    default:
        return base + read_bytes(position, 8);
    }
}

/* ---- Entries ---- */

struct program {
    const uint8_t *position, *end;
};

/* A function's frame description entry (FDE), with its common information entry (CIE). */
struct fde {
    uintptr_t start, size;
    int64_t code_alignment, data_alignment;
    uint8_t encoding;
    bool has_augmentation, is_signal_frame;
    struct program cie_program, fde_program;
};

static struct program get_record_body(const uint8_t *record)
{
    const uint64_t length = read_bytes(&record, 4);

    return (struct program){record, record + length};
}

static void read_cie(const uint8_t *record, struct fde *fde)
{
    const uint8_t *position = get_record_body(record).position + 5; /* past its id and version */
    const char *augmentation = (const char *)position;

    while (*position++)
        continue;
    fde->code_alignment = read_leb128(&position, false);
    fde->data_alignment = read_leb128(&position, true);
    read_leb128(&position, false); /* the return address register, always ST__DWARF_RETURN */
    fde->cie_program = (struct program){position, get_record_body(record).end};
    fde->has_augmentation = *augmentation == 'z';
    if (!fde->has_augmentation)
        return;

    const int64_t size = read_leb128(&position, false);

    fde->cie_program.position = position + size;
    while (*++augmentation) {
        const uint8_t encoding =
            *augmentation == 'R' || *augmentation == 'P' || *augmentation == 'L' ? *position++ : 0;

        if (*augmentation == 'R')
            fde->encoding = encoding;
        else if (*augmentation == 'P')
            read_pointer(&position, encoding);
        else if (*augmentation == 'S')
            fde->is_signal_frame = true;
    }
}

/* Parses `record` into *fde. Returns true if it is an FDE that covers `address`. */
static bool read_fde(const uint8_t *record, uintptr_t address, struct fde *fde)
{
    const struct program body = get_record_body(record);
    const uint8_t *position = body.position;
    const uint64_t cie_offset = position == body.end ? 0 : read_bytes(&position, 4);

    if (cie_offset == 0)
        return false;
    *fde = (struct fde){};
    read_cie(body.position - cie_offset, fde);
    fde->start = read_pointer(&position, fde->encoding);
    fde->size = read_pointer(&position, fde->encoding & PE_FORMAT);

    const int64_t augmentation_size = fde->has_augmentation ? read_leb128(&position, false) : 0;

    fde->fde_program = (struct program){position + augmentation_size, body.end};
    return address - fde->start < fde->size;
}

static bool search_index(const uint8_t *index, uintptr_t address, struct fde *fde)
{
    const uint8_t *position = index + 4;

    if (index[0] != 1 || index[3] != (PE_DATAREL | PE_SDATA4))
        return false;
    read_pointer(&position, index[1]);

    size_t count = read_pointer(&position, index[2]);
    const struct row {
        int32_t function_start, record;
    } *row = (const void *)position;

    for (; count > 1; count -= count / 2)
        if ((uintptr_t)index + (uintptr_t)row[count / 2].function_start <= address)
            row += count / 2;
    return count == 1 && read_fde(index + row->record, address, fde);
}

static bool find_fde(const struct st__cfi *cfi, uintptr_t address, struct fde *fde)
{
    if (cfi->index)
        return search_index(cfi->index, address, fde);
    for (size_t offset = 0; offset + 4 <= cfi->table_size;
         offset = (size_t)(get_record_body(cfi->table + offset).end - cfi->table))
        if (read_fde(cfi->table + offset, address, fde))
            return true;
    return false;
}

/* ---- Programs ---- */

struct interpreter {
    const struct fde *fde;
    uintptr_t location;
    struct st__cfi_rules current, initial, state_stack[MAX_STATE_DEPTH];
    unsigned depth;
    struct st__cfi_rule ignored;
};

static struct st__cfi_rule *select_rule(struct interpreter *interpreter,
                                        struct st__cfi_rules *rules, int64_t register_number)
{
    if (register_number == ST__DWARF_RETURN)
        return &rules->return_address;
    return register_number == ST__DWARF_FP ? &rules->fp : &interpreter->ignored;
}

static struct st__cfi_rule make_register_rule(int64_t register_number, int64_t offset)
{
    return (struct st__cfi_rule){.base = register_number == ST__DWARF_SP   ? ST__FROM_SP
                                         : register_number == ST__DWARF_FP ? ST__FROM_FP
                                                                           : ST__UNSUPPORTED,
                                 .offset = (int32_t)offset};
}

/*
 * Supports the form that signal frames and realigned stacks use: register + offset [deref [+
 * addend]].
 */
static struct st__cfi_rule read_expression(const uint8_t **cursor, bool is_address)
{
    const int64_t size = read_leb128(cursor, false);
    const uint8_t *position = *cursor, *const end = position + size;
    const int register_number = *position++ - OP_BREG0;
    struct st__cfi_rule rule = make_register_rule(register_number, read_leb128(&position, true));

    *cursor = end;
    rule.is_indirect = is_address || (position < end && *position == OP_DEREF);
    if (rule.is_indirect && !is_address) {
        position++;
        if (position < end && *position == OP_PLUS_UCONST) {
            position++;
            rule.addend = (int32_t)read_leb128(&position, false);
        }
    }
    return position == end ? rule : (struct st__cfi_rule){.base = ST__UNSUPPORTED};
}

/* Executes an instruction that sets the rule for `register_number`. */
static void set_register_rule(struct interpreter *interpreter, uint8_t opcode,
                              int64_t register_number, const uint8_t **position)
{
    struct st__cfi_rule *const rule =
        select_rule(interpreter, &interpreter->current, register_number);

    switch (opcode) {
    case CFA_OFFSET_EXTENDED:
    case CFA_OFFSET_EXTENDED_SF: {
        const int64_t units = read_leb128(position, opcode == CFA_OFFSET_EXTENDED_SF);

        *rule = (struct st__cfi_rule){ST__FROM_CFA, true,
                                      (int32_t)(units * interpreter->fde->data_alignment), 0};
        break;
    }
    case CFA_RESTORE_EXTENDED:
        *rule = *select_rule(interpreter, &interpreter->initial, register_number);
        break;
    case CFA_REGISTER:
        *rule = make_register_rule(read_leb128(position, false), 0);
        break;
    case CFA_EXPRESSION:
        *rule = read_expression(position, true);
        break;
    default:
        *rule =
            (struct st__cfi_rule){.base = opcode == CFA_UNDEFINED ? ST__UNDEFINED : ST__UNCHANGED};
    }
}

static void set_cfa_rule(struct st__cfi_rules *rules, uint8_t opcode, const uint8_t **position)
{
    if (opcode == CFA_DEF_CFA_EXPRESSION)
        rules->cfa = read_expression(position, false);
    if (opcode == CFA_DEF_CFA || opcode == CFA_DEF_CFA_REGISTER)
        rules->cfa = make_register_rule(read_leb128(position, false), rules->cfa.offset);
    if (opcode == CFA_DEF_CFA || opcode == CFA_DEF_CFA_OFFSET)
        rules->cfa.offset = (int32_t)read_leb128(position, false);
    if (rules->cfa.base == ST__FROM_SP && !rules->cfa.is_indirect)
        rules->min_frame_size = rules->cfa.offset;
}

/* Returns false for an unsupported instruction. */
static bool execute_instruction(struct interpreter *interpreter, const uint8_t **position)
{
    const uint8_t byte = *(*position)++, operand = byte & 0x3f;
    const uint8_t opcode = byte == operand ? byte : byte - operand;

    switch (opcode) {
    case CFA_NOP:
    case CFA_NEGATE_RA_STATE:
        return true;
    case CFA_GNU_ARGS_SIZE:
        read_leb128(position, false);
        return true;
    case CFA_ADVANCE_LOC:
        interpreter->location += operand * (uintptr_t)interpreter->fde->code_alignment;
        return true;
    case CFA_ADVANCE_LOC1:
    case CFA_ADVANCE_LOC2:
    case CFA_ADVANCE_LOC4:
        interpreter->location += read_bytes(position, 1U << (opcode - CFA_ADVANCE_LOC1)) *
                                 (uintptr_t)interpreter->fde->code_alignment;
        return true;
    case CFA_OFFSET:
    case CFA_RESTORE:
        set_register_rule(interpreter,
                          opcode == CFA_OFFSET ? CFA_OFFSET_EXTENDED : CFA_RESTORE_EXTENDED,
                          operand, position);
        return true;
    case CFA_OFFSET_EXTENDED:
    case CFA_OFFSET_EXTENDED_SF:
    case CFA_RESTORE_EXTENDED:
    case CFA_UNDEFINED:
    case CFA_SAME_VALUE:
    case CFA_REGISTER:
    case CFA_EXPRESSION:
        set_register_rule(interpreter, opcode, read_leb128(position, false), position);
        return true;
    case CFA_DEF_CFA:
    case CFA_DEF_CFA_REGISTER:
    case CFA_DEF_CFA_OFFSET:
    case CFA_DEF_CFA_EXPRESSION:
        set_cfa_rule(&interpreter->current, opcode, position);
        return true;
    case CFA_REMEMBER_STATE:
        if (interpreter->depth == MAX_STATE_DEPTH)
            return false;
        interpreter->state_stack[interpreter->depth++] = interpreter->current;
        return true;
    case CFA_RESTORE_STATE:
        if (interpreter->depth == 0)
            return false;
        interpreter->current = interpreter->state_stack[--interpreter->depth];
        return true;
    default:
        return false;
    }
}

static bool run_until(struct interpreter *interpreter, struct program program, uintptr_t address)
{
    while (program.position < program.end && interpreter->location <= address)
        if (!execute_instruction(interpreter, &program.position))
            return false;
    return true;
}

bool st__cfi_find_rules(const struct st__cfi *cfi, uintptr_t address, struct st__cfi_rules *rules)
{
    struct fde fde;

    if (!find_fde(cfi, address, &fde))
        return false;

    struct interpreter interpreter = {
        .fde = &fde,
        .location = fde.start,
        .current = {.function_start = fde.start, .is_signal_frame = fde.is_signal_frame},
    };

    if (!run_until(&interpreter, fde.cie_program, address))
        return false;
    interpreter.initial = interpreter.current;
    if (!run_until(&interpreter, fde.fde_program, address))
        return false;
    *rules = interpreter.current;
    return true;
}
