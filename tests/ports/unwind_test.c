/* md.S's unwind tables, as a debugger or a profiler reads them. */
#include "core/md.h"
#include "register_check.h"

#include <signal.h>
#include <sys/time.h>
#include <unwind.h>

static bool is_switch(uintptr_t function)
{
    return function == WORD(st__md_start) || function == WORD(st__md_switch) ||
           function == WORD(st__md_transfer);
}

static _Unwind_Reason_Code record_function(struct _Unwind_Context *frame, void *outermost)
{
    if (_Unwind_GetIP(frame) != 0)
        *(uintptr_t *)outermost = _Unwind_GetRegionStart(frame);
    return _URC_NO_REASON;
}

static void *get_outermost_function(void *)
{
    uintptr_t outermost = 0;

    CHECK_EQ(_Unwind_Backtrace(record_function, &outermost), _URC_END_OF_STACK);
    return AS_POINTER(outermost);
}

TEST(a_backtrace_ends_at_the_thread_entry_point)
{
    CHECK_EQ(join(spawn(get_outermost_function, nullptr)), st__md_start);
}

static volatile sig_atomic_t sample_count, timer_fired;

static void check_caller(struct _Unwind_Context *frame)
{
    const bool is_main_context =
        _Unwind_GetGR(frame, dwarf_numbers[0]) == get_expected_register(MAIN_CONTEXT, 0);
    const struct call *const *const stack_pointer = (void *)_Unwind_GetCFA(frame);

    CHECK_EQ(_Unwind_GetIP(frame), call_return_address);
    CHECK(is_switch(WORD((*stack_pointer)->function)));
    for (int i = 0; i < integer_register_count; i++)
        CHECK_EQ(_Unwind_GetGR(frame, dwarf_numbers[i]),
                 get_expected_register(is_main_context ? MAIN_CONTEXT : PEER_CONTEXT, i));
    sample_count++;
}

/* Unwinds to the frame that the signal interrupted and, if that is a switch, to its caller. */
static _Unwind_Reason_Code visit_frame(struct _Unwind_Context *frame, void *arg)
{
    uintptr_t *const interrupted = arg;
    int is_signal_frame;
    const uintptr_t address = _Unwind_GetIPInfo(frame, &is_signal_frame);

    if (*interrupted) {
        if (address != 0 || *interrupted != WORD(st__md_start))
            check_caller(frame);
        return _URC_END_OF_STACK;
    }
    if (is_signal_frame)
        *interrupted = _Unwind_GetRegionStart(frame);
    return !is_signal_frame || is_switch(*interrupted) ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static void take_sample(int)
{
    _Unwind_Backtrace(visit_frame, &(uintptr_t){0});
    timer_fired = true;
}

/* qemu delivers a signal only between translation blocks, unless QEMU_SINGLESTEP is set. */
BARE_TEST(unwinding_from_inside_a_switch_finds_the_caller_and_its_registers)
{
    uint64_t seed = 1;

    CHECK_EQ(sigaction(SIGALRM, &(struct sigaction){.sa_handler = take_sample}, nullptr), 0);
    for (int attempt = 0; sample_count < 300 && attempt < 20000; attempt++) {
        const struct itimerval timer = {.it_value = {0, 1 + (long)get_random_below(&seed, 100)}};

        timer_fired = false;
        CHECK_EQ(setitimer(ITIMER_REAL, &timer, nullptr), 0);
        while (!timer_fired) {
            ping_pong_by_switch();
            ping_pong_by_transfer();
        }
    }
    CHECK_OP(sample_count, >, 0);
}
