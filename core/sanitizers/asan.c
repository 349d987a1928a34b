/* AddressSanitizer: fiber switch annotations, and the fake stacks that detect use-after-return. */
#include "tools.h"

/* NOLINTBEGIN(clang-analyzer-core.CallAndMessage): see ST__WEAK_SYMBOL. */
void asan_start_switch(void **fake_stack, const void *bottom, size_t size)
    ST__WEAK_SYMBOL(__sanitizer_start_switch_fiber);
void asan_finish_switch(void *fake_stack, const void **bottom, size_t *size)
    ST__WEAK_SYMBOL(__sanitizer_finish_switch_fiber);
void asan_unpoison(const volatile void *start, size_t size)
    ST__WEAK_SYMBOL(__asan_unpoison_memory_region);
void *asan_find_fake_frame(void *fake_stack, void *address, void **start, void **end)
    ST__WEAK_SYMBOL(__asan_addr_is_in_fake_stack);

bool st__has_asan(void)
{
    return asan_start_switch != nullptr;
}

[[gnu::no_sanitize_address]] void st__asan_begin_switch(struct st__sanitized_stack *previous,
                                                        struct st__memory_range next)
{
    if (asan_start_switch)
        asan_start_switch(&previous->fake_stack, next.bottom, next.size);
}

[[gnu::no_sanitize_address]] struct st__memory_range
st__asan_end_switch(struct st__sanitized_stack *current)
{
    const void *bottom = nullptr;
    size_t size = 0;

    if (asan_finish_switch)
        asan_finish_switch(current->fake_stack, &bottom, &size);
    current->fake_stack = nullptr;
    return (struct st__memory_range){bottom, size};
}

/* Only a final switch away frees a fake stack, so this annotates a switch to it and one back. */
[[gnu::no_sanitize_address]] static void free_fake_stack(void *fake_stack)
{
    const void *bottom;
    size_t size;
    void *current_fake_stack;

    asan_start_switch(&current_fake_stack, nullptr, 0);
    asan_finish_switch(fake_stack, &bottom, &size);
    asan_start_switch(nullptr, bottom, size);
    asan_finish_switch(current_fake_stack, nullptr, nullptr);
}

void st__asan_unregister_stack(const struct _st_thread *stack)
{
    void *const fake_stack = st__get_sanitized_stack(stack)->fake_stack;
    const struct st__memory_range range = st__stack_get_range(stack);

    if (fake_stack)
        free_fake_stack(fake_stack);
    if (asan_unpoison)
        asan_unpoison(range.bottom, range.size);
}

[[gnu::no_sanitize_address]] struct st__memory_range st__asan_find_fake_frame(void *fake_stack,
                                                                              void *address)
{
    void *start, *end;

    if (!fake_stack || !asan_find_fake_frame(fake_stack, address, &start, &end))
        return (struct st__memory_range){};
    return (struct st__memory_range){start, (size_t)((char *)end - (char *)start)};
}
/* NOLINTEND(clang-analyzer-core.CallAndMessage) */
