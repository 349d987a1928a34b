/* Dumps under allocation failures, and the guards of stacks after the first 256. */
#include "../fault/fault.h"
#include "report.h"

#include <signal.h>
#include <stdio.h>

FILE *real_open_memstream(char **text, size_t *size) __asm__("__real_open_memstream");
FILE *counted_open_memstream(char **text, size_t *size) __asm__("__wrap_open_memstream");
void uncounted_free(void *block) __asm__("__real_free");

/* libc's own allocation is not wrapped, so this makes a wrapped one that can fail instead. */
FILE *counted_open_memstream(char **text, size_t *size)
{
    void *const block = malloc(1);

    if (!block)
        return nullptr;
    uncounted_free(block);
    return real_open_memstream(text, size);
}

static void dump_with_waiters(void)
{
    ATTEMPT(st_init() == 0);
    ATTEMPT(st_thread_create(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT), 1, 0));
    st_thread_yield();
    clear_report();
    ATTEMPT(st_dump(get_report_fd()) == 0);
    CHECK(strstr(read_report(), ": sleep for"));
    st_destroy();
}

BARE_TEST(a_failed_dump_returns_an_error_and_leaks_nothing)
{
    get_report_fd();
    fault_sweep(dump_with_waiters);
}

static void overflow_a_late_stack(void)
{
    signal(SIGSEGV, SIG_DFL);
    CHECK_EQ(st_init(), 0);
    for (int i = 0; i < 300; i++)
        spawn(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    join(spawn(overflow_stack, nullptr));
}

BARE_TEST(a_late_stack_is_guarded_with_any_madvise_behaviour)
{
    for (enum guard_advice advice = ADVICE_NATIVE; advice <= ADVICE_IGNORED; advice++) {
        fault_kernel.guard_advice = advice;

        const struct child_result child_result = run_in_child(overflow_a_late_stack);

        CHECK_EXIT_STATUS(child_result, -SIGSEGV);
        CHECK(strstr(child_result.errors, "stack overflow in thread 302 "));
    }
}
