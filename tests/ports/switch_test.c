/* The ABI requirements of a context switch: callee-saved registers and stack alignment. */
#include "register_check.h"

/* ---- Through the public calls ---- */

static st_cond_t never_signalled;

static void *check_registers_across_waits(void *arg)
{
    const intptr_t context_id = (intptr_t)arg;

    for (int round = 0; round < 3; round++) {
        CHECKED_CALL(context_id, st_thread_yield, 0);
        CHECK_EQ(CHECKED_CALL(context_id, st_usleep, 100), 0);
        CHECK_FAILS(CHECKED_CALL(context_id, st_cond_timedwait, WORD(never_signalled), 0), ETIME);
        CHECK_EQ(CHECKED_CALL(context_id, st_thread_join, WORD(spawn(return_argument, nullptr)), 0),
                 0);
    }
    return nullptr;
}

TEST(every_kind_of_wait_preserves_callee_saved_registers)
{
    st_thread_t threads[4];

    never_signalled = st_cond_new();
    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = spawn(check_registers_across_waits, AS_POINTER(PEER_CONTEXT + i));
    check_registers_across_waits(AS_POINTER(MAIN_CONTEXT));
    for (int i = 0; i < COUNT(threads); i++)
        join(threads[i]);
    CHECK_EQ(st_cond_destroy(never_signalled), 0);
}

static void *exit_with_registers_loaded(void *unused)
{
    CHECKED_CALL(PEER_CONTEXT, st_thread_exit, WORD(unused));
    FAIL("st_thread_exit returned");
}

TEST(a_thread_that_exits_does_not_clobber_its_joiners_registers)
{
    CHECK_EQ(CHECKED_CALL(MAIN_CONTEXT, st_thread_join,
                          WORD(spawn(exit_with_registers_loaded, nullptr)), 0),
             0);
}

static void *get_stack_misalignment(void *)
{
    alignas(16) char local[16];
    char *volatile const address = local;

    return AS_POINTER(WORD(address) % 16);
}

TEST(every_stack_is_aligned)
{
    st_randomize_stacks(1);
    for (int size = 0; size < 100; size++)
        CHECK_EQ(join(st_thread_create(get_stack_misalignment, nullptr, 1, size * 1001)), 0);
}

/* ---- Through md.h ---- */

BARE_TEST(a_switch_preserves_registers_and_passes_a_result)
{
    ping_pong_by_switch();
}

BARE_TEST(a_transfer_preserves_registers_and_passes_a_result)
{
    ping_pong_by_transfer();
}
