/* Futex waits for green threads and OS threads, and the hook that reports raw futex wakes. */
#include "futex.h"

#include <linux/futex.h>
#include <stdarg.h>
#include <sys/syscall.h>

ST__DEFINE_LINK_ANCHOR(futex);

static bool is_word_unchanged(void *arg)
{
    const struct st__futex_wait *const wait = arg;

    return *wait->word == wait->value;
}

bool st__park_on_futex(const struct st__futex_wait *wait, const void *address,
                       const struct st__wait_type *wait_type)
{
    st_utime_t timeout = st__get_wait_timeout(wait->deadline);

    do {
        if (st__wait_on_address(address, is_word_unchanged, (void *)wait, wait_type, timeout) !=
            ETIMEDOUT)
            return true;
        timeout = st__get_wait_timeout(wait->deadline);
    } while (timeout > 0);
    return false;
}

bool st__block_on_futex(const struct st__futex_wait *wait)
{
    const struct timespec *const end = wait->deadline.time;
    const int operation =
        FUTEX_WAIT_BITSET | (wait->is_private ? FUTEX_PRIVATE_FLAG : 0) |
        (end && wait->deadline.clock == CLOCK_REALTIME ? FUTEX_CLOCK_REALTIME : 0);
    bool has_timed_out;

    /* The kernel rejects a deadline before the clock's epoch. */
    if (end && !st__is_valid_timespec(end))
        return false;
    ST__PRESERVE_ERRNO
        has_timed_out = NEXT(syscall)(SYS_futex, wait->word, operation, wait->value, end, nullptr,
                                      FUTEX_BITSET_MATCH_ANY) < 0 &&
                        errno == ETIMEDOUT;
    return !has_timed_out;
}

void st__unblock_futex(const atomic_uint *word, bool is_private, int max_count)
{
    ST__PRESERVE_ERRNO
        NEXT(syscall)(SYS_futex, word, is_private ? FUTEX_WAKE_PRIVATE : FUTEX_WAKE, max_count);
}

/*
 * Never parks. A library with a private copy of libstdc++ does not reach the other hooks, but can
 * complete a std::future that a green thread waits for. Like libc's, this reads six arguments
 * however many were passed.
 */
[[gnu::no_sanitize_address]] long syscall(long number, ...)
{
    va_list list;

    va_start(list);

    void *const address = va_arg(list, void *);
    const long operation = va_arg(list, long), third = va_arg(list, long),
               fourth = va_arg(list, long), fifth = va_arg(list, long), sixth = va_arg(list, long);

    va_end(list);
    if (number == SYS_futex && ((int)operation & FUTEX_CMD_MASK) == FUTEX_WAKE)
        st__wake_address(address, SIZE_MAX);
    return NEXT(syscall)(number, address, operation, third, fourth, fifth, sixth);
}
