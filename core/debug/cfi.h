/* Reads the unwind tables (DWARF call frame information) that compilers put in .eh_frame. */
#ifndef ST_DEBUG_CFI_H
#define ST_DEBUG_CFI_H

#include <stddef.h>
#include <stdint.h>

/* A loaded file's tables: `index` is its .eh_frame_hdr; without one, `table` is its .eh_frame. */
struct st__cfi {
    const uint8_t *index;
    const uint8_t *table;
    size_t table_size;
};

/* A caller's value is base + offset, or if `is_indirect`, the word at that address + addend. */
struct st__cfi_rule {
    enum : uint8_t {
        ST__UNCHANGED, /* the callee has not modified the register */
        ST__UNDEFINED, /* for a return address, this marks the outermost frame */
        ST__UNSUPPORTED,
        ST__FROM_CFA,
        ST__FROM_SP,
        ST__FROM_FP,
    } base;
    bool is_indirect;
    int32_t offset, addend;
};

/* The canonical frame address (CFA) is the caller's stack pointer. */
struct st__cfi_rules {
    struct st__cfi_rule cfa, fp, return_address;
    uintptr_t function_start; /* of the function that contains the address */
    int32_t min_frame_size;   /* the CFA's last known offset from sp */
    bool is_signal_frame;     /* the outer frame was interrupted by a signal */
};

/* Stores in *rules the rules for the code at `address`. Returns false if there are none. */
bool st__cfi_find_rules(const struct st__cfi *cfi, uintptr_t address, struct st__cfi_rules *rules);

#endif
