/* The loaded ELF images (the program and its shared libraries): unwind tables and symbols. */
#ifndef ST_DEBUG_IMAGE_H
#define ST_DEBUG_IMAGE_H

#include "cfi.h"

#include <elf.h>

struct st__image {
    const char *path;
    uintptr_t bias;       /* the load bias: run-time address minus file address */
    uintptr_t start, end; /* of its code */
    const Elf64_Phdr *segments;
    unsigned segment_count;
    struct st__cfi cfi;
    bool is_file_probed;
    const Elf64_Ehdr *file; /* mapped on first use; nullptr if deleted or replaced */
    size_t file_size;
};

/* Fixed, so that one mmap() holds a snapshot. Untouched entries take no memory. */
constexpr size_t ST__MAX_IMAGE_COUNT = 1024;
constexpr size_t ST__LOCATION_CACHE_COUNT = 2048;

/* A snapshot of the loaded images. Only demangling calls malloc(). */
struct st__images {
    bool demangle; /* demangling also needs a large stack */
    size_t count;
    char program[1024];
    struct st__image images[ST__MAX_IMAGE_COUNT];
    struct st__location {
        uintptr_t address;
        bool has_rules, is_symbolized;
        struct st__cfi_rules rules;
        const char *function;
        uintptr_t function_start;
    } locations[ST__LOCATION_CACHE_COUNT];
};

/* Returns nullptr with ENOMEM on failure. */
struct st__images *st__images_open(bool demangle);
void st__images_close(struct st__images *images);

/* Returns the unwind rules for the code at `address`, or nullptr. Async-signal-safe. */
const struct st__cfi_rules *st__find_unwind_rules(struct st__images *images, uintptr_t address);

/* Returns the symbol of the function at `address`, or nullptr. Valid until `images` is closed. */
const char *st__find_symbol(struct st__images *images, uintptr_t address);

/* The size of `text` in the next two calls, which truncate longer output. */
constexpr size_t ST__LOCATION_TEXT_SIZE = 640;

/* Stores "function+0x1c (/path/to/file+0x11f4)". The file and offset are valid for addr2line. */
void st__format_location(struct st__images *images, uintptr_t address,
                         char text[ST__LOCATION_TEXT_SIZE]);

/* Stores only the function's name, or `address` if it has none. */
void st__format_function_name(struct st__images *images, uintptr_t address,
                              char text[ST__LOCATION_TEXT_SIZE]);

#endif
