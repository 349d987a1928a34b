/* What happens on a stack overflow, and on any other fault. */
#include "../support.h"

#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>

#define REPORT "stack overflow"

enum { HANDLED_STATUS = 42 };

/* A sanitizer's handler would otherwise be the one that was there before. */
[[gnu::constructor]] static void start_with_no_handler(void)
{
    signal(SIGSEGV, SIG_DFL);
}

static void check_termination(void (*body)(void), int status, bool reports_overflow)
{
    const struct child_result child_result = run_in_child(body);

    CHECK_EXIT_STATUS(child_result, status);
    CHECK_EQ(strstr(child_result.errors, REPORT) != nullptr, reports_overflow);
}

static void overflow_a_named_thread(void)
{
    CHECK_EQ(st_init(), 0);
    spawn_and_run(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    st_thread_t thread = st_thread_create(overflow_stack, nullptr, 1, 256 * KIB);
    fprintf(stderr, "%p\n", (void *)thread);
    join(thread);
}

BARE_TEST(an_overflow_ends_the_process_by_signal_naming_the_thread_and_its_size)
{
    struct child_result child_result = run_in_child(overflow_a_named_thread);
    char *report = child_result.errors;
    const char *const handle = strsep(&report, "\n");

    CHECK_EXIT_STATUS(child_result, -SIGSEGV);
    CHECK(report && strstr(report, REPORT) && strstr(report, handle) && strstr(report, "262144"));
}

static void *overflow_own_vp(void *unused)
{
    CHECK_EQ(st_init(), 0);
    join(spawn(overflow_stack, nullptr));
    return unused;
}

static void cause_overflow(void)
{
    overflow_own_vp(nullptr);
}

static void overflow_on_an_os_thread(void)
{
    run_on_os_thread(overflow_own_vp, nullptr);
}

BARE_TEST(an_overflow_on_another_os_thread_is_reported)
{
    check_termination(overflow_on_an_os_thread, -SIGSEGV, true);
}

TEST(an_overflow_is_reported_after_a_fork_and_in_a_second_vp)
{
    check_termination(cause_overflow, -SIGSEGV, true);
    st_destroy();
    check_termination(cause_overflow, -SIGSEGV, true);
}

static void *overflow_while_switching(void *unused)
{
    void *(*volatile const recurse)(void *) = overflow_while_switching;

    st_thread_yield();
    void *volatile result = recurse(unused);
    return result;
}

static void overflow_inside_the_library(void)
{
    spawn(overflow_while_switching, nullptr);
    for (int i = 0; i < 100000; i++)
        st_thread_yield();
}

TEST(an_overflow_in_the_middle_of_a_switch_is_reported)
{
    check_termination(overflow_inside_the_library, -SIGSEGV, true);
}

static void *write_far_below_the_stack(void *unused)
{
    *(volatile char *)((uintptr_t)__builtin_frame_address(0) - (128 + 1000) * KIB) = 1;
    return unused;
}

static void write_deep_into_the_guard(void)
{
    join(spawn(write_far_below_the_stack, nullptr));
}

TEST(a_large_frame_that_faults_deep_in_the_guard_is_reported)
{
    check_termination(write_deep_into_the_guard, -SIGSEGV, true);
}

static volatile char *protected_page;

static void *write_to_protected_page(void *unused)
{
    protected_page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(protected_page != MAP_FAILED);
    *protected_page = 1;
    return unused;
}

static void cause_fault(void)
{
    CHECK_EQ(st_init(), 0);
    join(spawn(write_to_protected_page, nullptr));
}

static void cause_fault_without_a_vp(void)
{
    CHECK_EQ(st_init(), 0);
    run_on_os_thread(write_to_protected_page, nullptr);
}

static void send_the_signal(void)
{
    CHECK_EQ(st_init(), 0);
    raise(SIGSEGV);
}

BARE_TEST(any_other_fault_ends_the_process_with_no_report)
{
    check_termination(cause_fault, -SIGSEGV, false);
    check_termination(cause_fault_without_a_vp, -SIGSEGV, false);
    check_termination(send_the_signal, -SIGSEGV, false);
}

static void exit_as_handled(int number)
{
    _exit(number == SIGSEGV ? HANDLED_STATUS : EXIT_FAILURE);
}

BARE_TEST(the_earlier_handler_gets_other_faults_and_an_overflow_after_its_report)
{
    signal(SIGSEGV, exit_as_handled);
    check_termination(cause_fault, HANDLED_STATUS, false);
    check_termination(cause_overflow, HANDLED_STATUS, true);
}

static void unprotect_page(int number, siginfo_t *fault_info, void *context)
{
    if (number != SIGSEGV || !context || fault_info->si_addr != protected_page)
        _exit(HANDLED_STATUS);
    mprotect(fault_info->si_addr, 1, PROT_READ | PROT_WRITE);
}

BARE_TEST(the_earlier_handler_can_resolve_faults_and_overflows_are_still_reported)
{
    const struct sigaction action = {.sa_sigaction = unprotect_page, .sa_flags = SA_SIGINFO};

    CHECK_EQ(sigaction(SIGSEGV, &action, nullptr), 0);
    cause_fault();
    cause_fault();
    CHECK_EQ(*protected_page, 1);
    check_termination(cause_overflow, HANDLED_STATUS, true);
}

static void do_nothing(int)
{
}

BARE_TEST(an_overflow_ends_the_process_even_if_the_earlier_handler_returns)
{
    signal(SIGSEGV, do_nothing);
    check_termination(cause_overflow, -SIGSEGV, true);
}

BARE_TEST(an_earlier_handler_with_sa_resethand_runs_once)
{
    const struct sigaction action = {.sa_handler = do_nothing, .sa_flags = SA_RESETHAND};

    CHECK_EQ(sigaction(SIGSEGV, &action, nullptr), 0);
    check_termination(cause_fault, -SIGSEGV, false);
}

BARE_TEST(a_signal_that_was_ignored_stays_so_but_a_fault_cannot_be)
{
    signal(SIGSEGV, SIG_IGN);
    check_termination(send_the_signal, 0, false);
    check_termination(cause_fault, -SIGSEGV, false);
}

BARE_TEST(the_programs_own_signal_stack_is_kept)
{
    static char memory[256 * KIB];
    stack_t current;

    CHECK_EQ(sigaltstack(&(stack_t){.ss_sp = memory, .ss_size = sizeof memory}, nullptr), 0);
    check_termination(cause_overflow, -SIGSEGV, true);
    CHECK_EQ(st_init(), 0);
    st_destroy();
    CHECK_EQ(sigaltstack(nullptr, &current), 0);
    CHECK(current.ss_sp == memory && !(current.ss_flags & SS_DISABLE));
}

enum { FILL_BYTE = 0x5c, SIGNAL_MEMORY_SIZE = 128 * KIB };

/* Only an optimizing compiler makes the tail calls that leave the library's handler no frame. */
#ifdef __OPTIMIZE__
enum { HANDLER_FRAME_SIZE = 0 };
#else
enum { HANDLER_FRAME_SIZE = 256 };
#endif

/* Shared with the child. The signal stack is its last signal_stack_size bytes. */
static unsigned char *signal_memory;
static size_t signal_stack_size;

static void install_signal_stack(void)
{
    const stack_t stack = {.ss_sp = signal_memory + SIGNAL_MEMORY_SIZE - signal_stack_size,
                           .ss_size = signal_stack_size};

    CHECK_EQ(sigaltstack(&stack, nullptr), 0);
}

static void install_handler(void)
{
    const struct sigaction action = {.sa_handler = exit_as_handled, .sa_flags = SA_ONSTACK};

    CHECK_EQ(sigaction(SIGSEGV, &action, nullptr), 0);
}

static void raise_without_the_library(void)
{
    install_handler();
    install_signal_stack();
    raise(SIGSEGV);
}

static void overflow_with_an_earlier_signal_stack(void)
{
    install_handler();
    install_signal_stack();
    cause_overflow();
}

static void overflow_with_a_later_signal_stack(void)
{
    install_handler();
    CHECK_EQ(st_init(), 0);
    install_signal_stack();
    cause_overflow();
}

/* Returns how many bytes of signal_memory the child used. */
static size_t measure_signal_stack_use(void (*body)(void), bool reports_overflow)
{
    size_t index = 0;

    memset(signal_memory, FILL_BYTE, SIGNAL_MEMORY_SIZE);
    check_termination(body, HANDLED_STATUS, reports_overflow);
    while (signal_memory[index] == FILL_BYTE)
        index++;
    return SIGNAL_MEMORY_SIZE - index;
}

BARE_TEST(the_report_fits_the_signal_stack_that_the_programs_handler_needs)
{
    if (is_instrumented())
        test_skip("a sanitizer wraps each signal handler in frames of its own");
    signal_memory = mmap(nullptr, SIGNAL_MEMORY_SIZE, PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(signal_memory != MAP_FAILED);
    signal_stack_size = SIGNAL_MEMORY_SIZE;

    const size_t handler_use = measure_signal_stack_use(raise_without_the_library, false);

    signal_stack_size = handler_use + KIB > 8 * KIB ? handler_use + KIB : 8 * KIB;
    CHECK_OP(measure_signal_stack_use(overflow_with_an_earlier_signal_stack, true), <=,
             handler_use + HANDLER_FRAME_SIZE);
    CHECK_OP(measure_signal_stack_use(overflow_with_a_later_signal_stack, true), <=,
             handler_use + HANDLER_FRAME_SIZE);
}
