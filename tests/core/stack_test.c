/* Stacks: sizes, the maximum count, and returning their memory to the kernel. */
#include "../support.h"

/* The stack that the start function's and the library's frames may use. */
enum { FRAME_OVERHEAD_SIZE = 3 * KIB };

/* Fills `size` bytes of stack with a unique pattern, yields, and verifies the pattern. */
static void *use_stack(void *size)
{
    const size_t word_count = (size_t)((intptr_t)size - FRAME_OVERHEAD_SIZE) / sizeof(uintptr_t);
    volatile uintptr_t used[word_count];

    for (size_t i = 0; i < word_count; i++)
        used[i] = (uintptr_t)&used[i];
    st_thread_yield();
    for (size_t i = 0; i < word_count; i++)
        CHECK(used[i] == (uintptr_t)&used[i]);
    return nullptr;
}

static void check_usable_size(int requested_size, intptr_t usable_size)
{
    /* Enough threads to cover every offset of a stack's top. */
    st_thread_t threads[70];

    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = st_thread_create(use_stack, AS_POINTER(usable_size), 1, requested_size);
    for (int i = 0; i < COUNT(threads); i++)
        join(threads[i]);
}

TEST(the_default_stack_holds_128_kib)
{
    check_usable_size(0, 128 * KIB);
}

TEST(a_stack_holds_the_requested_size_and_at_least_16_kib)
{
    const int sizes[] = {16 * KIB, 16 * KIB + 1, 50000, 64 * KIB, 300001};

    check_usable_size(1, 16 * KIB);
    for (int i = 0; i < COUNT(sizes); i++)
        check_usable_size(sizes[i], sizes[i]);
    join(st_thread_create(use_stack, AS_POINTER(16 * MIB), 1, 16 * MIB));
}

TEST(the_largest_stack_size_works_or_gives_enomem)
{
    st_thread_t thread = st_thread_create(use_stack, AS_POINTER(MIB), 1, INT32_MAX);

    if (thread)
        join(thread);
    else
        CHECK_EQ(errno, ENOMEM);
}

static void *return_frame_address(void *)
{
    return __builtin_frame_address(0);
}

TEST(randomized_stacks_start_at_varying_aligned_offsets_and_keep_their_size)
{
    int change_count = 0;

    CHECK_EQ(st_randomize_stacks(1), 0);
    for (intptr_t i = 0, last = 0; i < 50; i++) {
        const intptr_t address = join(spawn(return_frame_address, nullptr));

        CHECK_EQ(address % 16, 0);
        change_count += address != last;
        last = address;
    }
    CHECK_OP(change_count, >, 10);
    check_usable_size(16 * KIB, 16 * KIB);
    CHECK(st_randomize_stacks(0));
    CHECK_EQ(st_randomize_stacks(0), 0);
}

TEST(stacks_of_finished_threads_are_reused)
{
    const long before = get_resident_size();

    for (int i = 0; i < 20000; i++) {
        CHECK(st_thread_create(return_argument, nullptr, 0, 0));
        join(spawn(return_argument, nullptr));
    }
    CHECK_OP(get_resident_size() - before, <, (is_instrumented() ? 64 : 8) * MIB);
}

static int parked_count, finished_count;

static void *count_and_wait(void *cond)
{
    parked_count++;
    CHECK_EQ(st_cond_wait(cond), 0);
    finished_count++;
    return nullptr;
}

TEST(a_million_threads_fit_under_the_default_map_count)
{
    enum { DEFAULT_MAP_COUNT = 65530 };
    const int count = is_instrumented() ? 5000 : 1000000;
    st_cond_t cond = st_cond_new();

    if (sysconf(_SC_PHYS_PAGES) < 3L * count / 2)
        test_skip("needs 6 GB of memory");
    for (int i = 0; i < count; i++)
        CHECK(st_thread_create(count_and_wait, cond, 0, 0));
    st_thread_yield();
    CHECK_EQ(parked_count, count);
    CHECK_OP(count_mappings(), <, DEFAULT_MAP_COUNT);
    st_cond_broadcast(cond);
    st_thread_yield();
    CHECK_EQ(finished_count, count);
    CHECK_EQ(st_cond_destroy(cond), 0);
}

enum { BURST_THREAD_COUNT = 1500, TOUCHED_SIZE = 64 * KIB };

/* The documented limit is 2 s; the remainder allows for a loaded machine. */
#define TRIM_TIMEOUT_US (2 * SECOND + 500 * MILLISECOND)

/*
 * Runs BURST_THREAD_COUNT threads, and leaves a sleeping thread after every `keep_interval` of them
 * (0 for none). Returns the upper bound for the resident size after trimming.
 */
static long run_burst(int keep_interval)
{
    const long before = get_resident_size();

    for (int i = 0; i < BURST_THREAD_COUNT; i++) {
        CHECK(st_thread_create(use_stack, AS_POINTER(TOUCHED_SIZE), 0, 0));
        if (keep_interval && i % keep_interval == 0)
            spawn(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    }
    st_thread_yield();
    const long growth = get_resident_size() - before;
    CHECK_OP(growth, >, (long)BURST_THREAD_COUNT * TOUCHED_SIZE / 2);
    st_thread_yield();

    /* A sanitizer keeps its shadow of the stacks, which can be several times their size. */
    return is_instrumented() ? before + growth - (long)BURST_THREAD_COUNT * TOUCHED_SIZE / 2
                             : before + growth / 10;
}

TEST(stacks_are_trimmed_within_two_seconds_while_the_vp_sleeps)
{
    const long max_resident_size = run_burst(0);

    CHECK_EQ(st_usleep(TRIM_TIMEOUT_US), 0);
    CHECK_OP(get_resident_size(), <, max_resident_size);
    check_usable_size(0, 128 * KIB);
}

TEST(stacks_between_live_ones_are_trimmed_while_threads_are_created)
{
    const long max_resident_size = run_burst(20);
    const int64_t deadline = get_monotonic_time() + TRIM_TIMEOUT_US;

    while (get_resident_size() >= max_resident_size) {
        CHECK_OP(get_monotonic_time(), <, deadline);
        join(spawn(sleep_for, AS_POINTER(MILLISECOND)));
    }
}

TEST(stacks_are_trimmed_without_a_long_stall)
{
    const int count = is_instrumented() ? 5000 : 100000;
    const long before = get_resident_size();
    int64_t longest = 0;

    for (int i = 0; i < count; i++)
        CHECK(st_thread_create(use_stack, AS_POINTER(FRAME_OVERHEAD_SIZE + 64), 0, 0));
    st_thread_yield();
    const long growth = get_resident_size() - before;
    st_thread_yield();

    /* Measured in CPU time, which other processes do not affect. */
    for (const int64_t end = get_monotonic_time() + TRIM_TIMEOUT_US; get_monotonic_time() < end;) {
        const int64_t start = get_cpu_time();

        CHECK_EQ(st_usleep(MILLISECOND), 0);
        const int64_t stall = get_cpu_time() - start;
        longest = stall > longest ? stall : longest;
    }
    CHECK(is_instrumented() || get_resident_size() - before < growth / 4);
    CHECK_OP(longest, <, (is_instrumented() ? 500 : 50) * MILLISECOND);
}
