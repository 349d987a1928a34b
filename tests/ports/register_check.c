/* Checks that each context switch in md.S preserves the registers that registers.S loads. */
#include "register_check.h"

#include "core/md.h"

uint64_t get_expected_register(intptr_t context_id, int index)
{
    return UINT64_C(0x9e3779b97f4a7c15) * (uint64_t)(context_id * MAX_REGISTERS + index);
}

int call_and_check_registers(intptr_t context_id, struct call *call)
{
    for (int i = 0; i < register_count; i++)
        call->registers[i] = get_expected_register(context_id, i);

    const int result = call_with_registers(call);

    for (int i = 0; i < register_count; i++)
        if (call->registers[i] != get_expected_register(context_id, i))
            FAIL("register %d of context %d was clobbered", i, (int)context_id);
    return result;
}

static alignas(16) char peer_stack[256 * KIB];
static void *main_context, *peer_context;

static int start_peer(struct st__resumption (*entry)(void *))
{
    return CHECKED_CALL(MAIN_CONTEXT, st__md_start, WORD(&main_context),
                        WORD(peer_stack + sizeof peer_stack), WORD(entry), WORD(&peer_context));
}

#define SWITCH_TO_PEER(function, result)                                                           \
    CHECKED_CALL(MAIN_CONTEXT, function, WORD(&main_context), WORD(&peer_context), WORD(result))
#define SWITCH_TO_MAIN(function, result)                                                           \
    CHECKED_CALL(PEER_CONTEXT, function, WORD(&peer_context), WORD(&main_context), WORD(result))

/* Switches back with number - 1 for each number received, and returns on receiving 0. */
static struct st__resumption count_down(void *arg)
{
    int number = 0;

    CHECK(arg == &peer_context);
    while ((number = SWITCH_TO_MAIN(st__md_switch, number - 1)) != 0)
        continue;
    return (struct st__resumption){&main_context, 77};
}

void ping_pong_by_switch(void)
{
    CHECK_EQ(start_peer(count_down), -1);
    CHECK_EQ(SWITCH_TO_PEER(st__md_switch, -5), -6);
    CHECK_EQ(SWITCH_TO_PEER(st__md_switch, 5), 4);
    CHECK_EQ(SWITCH_TO_PEER(st__md_switch, 0), 77);
}

static struct st__resumption transfer_in_loop(void *)
{
    int number = 0;

    while ((number = SWITCH_TO_MAIN(st__md_transfer, number - 1)) != 0)
        continue;
    FAIL("st__md_transfer returned 0 instead of the value passed to it");
}

void ping_pong_by_transfer(void)
{
    CHECK_EQ(start_peer(transfer_in_loop), -1);
    CHECK_EQ(SWITCH_TO_PEER(st__md_transfer, -5), -6);
    CHECK_EQ(SWITCH_TO_PEER(st__md_transfer, 5), 4);
}
