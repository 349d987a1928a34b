/* Threads' ids and names, and a VP's counters. */
#include "report.h"

static st_stats_t get_stats(void)
{
    st_stats_t stats;

    CHECK_EQ(st_get_stats(&stats), 0);
    return stats;
}

static void *get_own_id(void *)
{
    CHECK_EQ(st_init(), 0);
    return AS_POINTER(st_thread_id(st_thread_self()));
}

TEST(an_id_is_stable_and_never_reused)
{
    st_thread_t first = spawn(get_own_id, nullptr);
    const unsigned long long id = st_thread_id(first);

    CHECK_EQ(st_thread_id(st_thread_self()), 1);
    CHECK_EQ(join(first), id);

    st_thread_t second = spawn(get_own_id, nullptr);

    CHECK(second == first);
    CHECK_OP(join(second), >, id);
    CHECK_OP(run_on_os_thread(get_own_id, nullptr), >, id + 1);
}

TEST(a_name_is_copied_and_lasts_until_the_join)
{
    char name[] = "worker";
    st_thread_t thread = spawn(return_argument, nullptr);

    CHECK(strcmp(st_thread_getname(thread), "") == 0);
    CHECK_EQ(st_thread_setname(thread, name), 0);
    CHECK_EQ(st_thread_setname(st_thread_self(), "first"), 0);
    name[0] = 'x';
    st_thread_yield();
    CHECK(strcmp(st_thread_getname(thread), "worker") == 0);
    CHECK(strcmp(st_thread_getname(st_thread_self()), "first") == 0);
    join(thread);
    CHECK(spawn(return_argument, nullptr) == thread);
    CHECK(strcmp(st_thread_getname(thread), "") == 0);
}

TEST(a_long_name_is_truncated_at_a_character_boundary)
{
    st_thread_t self = st_thread_self();

    CHECK_EQ(st_thread_setname(self, "0123456789012345678901234567890123"), 0);
    CHECK(strcmp(st_thread_getname(self), "0123456789012345678901234567890") == 0);
    CHECK_EQ(st_thread_setname(self, "012345678901234567890123456789\xc3\xa9"), 0);
    CHECK(strcmp(st_thread_getname(self), "012345678901234567890123456789") == 0);
    CHECK_EQ(st_thread_setname(self, st_thread_getname(self) + 27), 0);
    CHECK(strcmp(st_thread_getname(self), "789") == 0);
}

static void *call_from_another_os_thread(void *thread)
{
    CHECK_FAILS(st_thread_setname(thread, "x"), EPERM);
    CHECK_NULL(st_thread_getname(thread), EPERM);
    CHECK_FAILS(st_get_stats(&(st_stats_t){0}), EPERM);
    return nullptr;
}

TEST(misuse_gives_an_error)
{
    st_thread_t stale = spawn(return_argument, nullptr);

    join(stale);
    CHECK_ERROR(st_thread_id(nullptr), 0, EINVAL);
    CHECK_ERROR(st_thread_id(stale), 0, EINVAL);
    CHECK_FAILS(st_thread_setname(nullptr, "x"), EINVAL);
    CHECK_FAILS(st_thread_setname(stale, "x"), EINVAL);
    CHECK_FAILS(st_thread_setname(st_thread_self(), nullptr), EINVAL);
    CHECK_NULL(st_thread_getname(nullptr), EINVAL);
    CHECK_FAILS(st_get_stats(nullptr), EINVAL);
    run_on_os_thread(call_from_another_os_thread, st_thread_self());
}

TEST(threads_are_counted_by_state)
{
    for (int i = 0; i < 2; i++)
        spawn_and_run(sleep_for, AS_POINTER(TEST_TIMEOUT_US));
    for (int i = 0; i < 3; i++)
        spawn_and_run(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    spawn_and_run(return_argument, nullptr);
    st_thread_interrupt(spawn_and_run(sleep_for, AS_POINTER(TEST_TIMEOUT_US)));
    for (int i = 0; i < 4; i++)
        spawn(return_argument, nullptr);

    const st_stats_t stats = get_stats();

    CHECK_EQ(stats.runnable, 6);
    CHECK_EQ(stats.waiting, 5);
    CHECK_EQ(stats.zombies, 1);
    CHECK_EQ(stats.timers, 2);
}

TEST(switches_polls_and_expired_timers_are_counted)
{
    const st_stats_t before = get_stats();

    for (int i = 0; i < 10; i++)
        join(spawn(return_argument, nullptr));
    CHECK_EQ(get_stats().switches - before.switches, 20);
    for (int i = 0; i < 3; i++)
        st_usleep(100);
    CHECK_EQ(get_stats().timers_expired - before.timers_expired, 3);
    CHECK_OP(get_stats().polls - before.polls, >=, 3);
}

static void *touch_64_kib(void *unused)
{
    volatile char *const block = __builtin_alloca(64 * KIB);

    __asm__ volatile("" : : "r"(block) : "memory"); /* or clang allocates only the written bytes */
    for (int i = 0; i < 64 * KIB; i += KIB)
        block[i] = 1;
    st_sleep(-1);
    return unused;
}

TEST(stack_memory_is_counted)
{
    enum { THREAD_COUNT = 400 };

    for (int i = 0; i < THREAD_COUNT; i++)
        spawn(touch_64_kib, nullptr);
    st_thread_yield();

    const st_stats_t stats = get_stats();

    CHECK_OP(stats.stack_mapped, >=, THREAD_COUNT * 192 * KIB);
    CHECK_OP(stats.stack_mapped, <,
             THREAD_COUNT * 512 * KIB + 256 * MIB); /* with the large guards */
    CHECK_OP(stats.stack_resident, >=, THREAD_COUNT * 64 * KIB);
    CHECK_OP(stats.stack_resident, <=, (THREAD_COUNT + 2) * (80 * KIB + sysconf(_SC_PAGESIZE)));
}
