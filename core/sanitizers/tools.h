/* The interface between stack_lifecycle.c and the file for each tool. */
#ifndef ST_SANITIZERS_TOOLS_H
#define ST_SANITIZERS_TOOLS_H

#include "core/vp.h"
#include "sanitize.h"

/*
 * Binds a declaration to a sanitizer's `symbol`, which is nullptr if the program lacks it. One
 * sanitizer's symbols are all present or all absent.
 */
#define ST__WEAK_SYMBOL(symbol) __asm__(#symbol) __attribute__((weak))

static inline struct st__sanitized_stack *st__get_sanitized_stack(const struct _st_thread *stack)
{
    return &st__get_debug_info(stack)->sanitized;
}

static inline bool st__range_contains(struct st__memory_range range, const void *address)
{
    return (uintptr_t)address - (uintptr_t)range.bottom < range.size;
}

/* ---- valgrind.c ---- */

void st__valgrind_register_stack(const struct _st_thread *stack);
void st__valgrind_unregister_stack(const struct _st_thread *stack);

/* ---- asan.c. Each call is a no-op without AddressSanitizer. ---- */

bool st__has_asan(void);
void st__asan_begin_switch(struct st__sanitized_stack *previous, struct st__memory_range next);

/* Returns the bounds of the previous stack as AddressSanitizer knows them, or an empty range. */
struct st__memory_range st__asan_end_switch(struct st__sanitized_stack *current);

/* Frees the fake stack of `stack`, and unpoisons the frames that never returned. */
void st__asan_unregister_stack(const struct _st_thread *stack);

/* Returns the frame of `fake_stack` that contains `address`, or an empty range. */
struct st__memory_range st__asan_find_fake_frame(void *fake_stack, void *address);

/* ---- lsan.c. Each call is a no-op without LeakSanitizer. ---- */

bool st__has_lsan(void);
void st__lsan_init(void);

/* Make the live frames of a stack visible to leak checks. `range` is the whole stack. */
void st__lsan_suspend_stack(struct st__sanitized_stack *state, struct st__memory_range range);
void st__lsan_resume_stack(const struct _st_thread *stack);
void st__lsan_unregister_stack(struct st__sanitized_stack *state);

/* ---- tsan.c. Each call is a no-op without ThreadSanitizer. ---- */

bool st__has_tsan(void);
void st__tsan_init(struct st__sanitizer *sanitizer);
void st__tsan_register_stack(struct st__sanitizer *sanitizer, const struct _st_thread *stack);
void st__tsan_unregister_stack(struct st__sanitizer *sanitizer, const struct _st_thread *stack);

/* Makes `fiber` current, or the OS thread's fiber if it is nullptr. */
void st__tsan_switch_fiber(struct st__sanitizer *sanitizer, const struct st__fiber *fiber);

#endif
