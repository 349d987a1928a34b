/* Stack guards, on kernels with and without MADV_GUARD_INSTALL. */
#include "fault.h"

#include <pthread.h>
#include <signal.h>
#include <st_flow.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

enum { GUARD_SIZE = 64 * KIB, DEFAULT_STACK_SIZE = 128 * KIB };

/* The first stacks are guarded by mprotect on any kernel. Only later ones try the advice. */
enum { MPROTECT_GUARD_COUNT = 256 };

static thread_local int probe_pipe[2];

/* Has the kernel read a byte, which it refuses without a signal. Sanitizers do not see this. */
static bool is_readable(uintptr_t address)
{
    if (syscall(SYS_write, probe_pipe[1], address, 1) == 1)
        return read(probe_pipe[0], &(char){0}, 1) == 1;
    CHECK_EQ(errno, EFAULT);
    return false;
}

/* Checks that guard_size unreadable bytes lie below the caller's stack, of stack_size bytes. */
static void check_guard(size_t stack_size, size_t guard_size)
{
    const uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    const uintptr_t top = (uintptr_t)__builtin_frame_address(0);
    uintptr_t below = (top & -page) - stack_size / page * page + 2 * page;

    while (is_readable(below)) {
        CHECK_OP(top - below, <, stack_size + stack_size / 4 + 2 * page);
        below -= page;
    }
    for (uintptr_t depth = 0; depth < guard_size; depth += page)
        CHECK(!is_readable(below - depth));
}

static void *check_own_guard(void *size)
{
    check_guard((size_t)size, GUARD_SIZE);
    return nullptr;
}

static void check_every_guard(void)
{
    const int sizes[] = {DEFAULT_STACK_SIZE, 16 * KIB, 100001, MIB};
    st_thread_t threads[MPROTECT_GUARD_COUNT + 40];

    CHECK_EQ(pipe(probe_pipe), 0);
    CHECK_EQ(st_init(), 0);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < COUNT(threads); i++) {
            const int size = sizes[i % COUNT(sizes)];

            threads[i] = st_thread_create(check_own_guard, AS_POINTER(size), 1, size);
        }
        for (int i = 0; i < COUNT(threads); i++)
            join(threads[i]);
    }
}

static void cause_overflow(void)
{
    signal(SIGSEGV, SIG_DFL);
    check_every_guard();
    CHECK_EQ(fault_kernel.rejected_count > 0, fault_kernel.guard_advice != ADVICE_NATIVE);
    /* No stack has had this size, so it is a new one. */
    join(st_thread_create(overflow_stack, nullptr, 1, DEFAULT_STACK_SIZE / 2));
}

static void check_guards_with(enum guard_advice advice)
{
    fault_kernel.guard_advice = advice;
    const struct child_result child_result = run_in_child(cause_overflow);
    CHECK_EXIT_STATUS(child_result, -SIGSEGV);
    CHECK(strstr(child_result.errors, "stack overflow"));
}

BARE_TEST(every_stack_has_a_guard_of_64_kib)
{
    check_guards_with(ADVICE_NATIVE);
}

BARE_TEST(every_stack_has_a_guard_where_the_advice_is_refused)
{
    check_guards_with(ADVICE_REFUSED);
}

BARE_TEST(every_stack_has_a_guard_where_the_advice_is_accepted_and_ignored)
{
    check_guards_with(ADVICE_IGNORED);
}

/* ---- Slots whose page tables were freed ---- */

static void *wait_then_check_guard(void *cond)
{
    CHECK_EQ(st_cond_wait(cond), 0);
    return check_own_guard(AS_POINTER(DEFAULT_STACK_SIZE));
}

static void check_guards_of_reused_slots(enum guard_advice advice)
{
    enum { THREAD_COUNT = 2000, SURVIVOR_INTERVAL = 100 };
    static st_thread_t threads[THREAD_COUNT];
    st_stats_t stats;

    fault_kernel.guard_advice = advice;
    CHECK_EQ(pipe(probe_pipe), 0);
    CHECK_EQ(st_init(), 0);

    st_cond_t cond = st_cond_new();

    for (int i = 0; i < THREAD_COUNT; i++)
        threads[i] = spawn(i % SURVIVOR_INTERVAL ? return_argument : wait_then_check_guard, cond);
    for (int i = 0; i < THREAD_COUNT; i++)
        if (i % SURVIVOR_INTERVAL)
            join(threads[i]);

    const int64_t deadline = get_monotonic_time() + TEST_TIMEOUT_US;

    do {
        CHECK_OP(get_monotonic_time(), <, deadline);
        CHECK_EQ(st_usleep(50 * MILLISECOND), 0);
        CHECK_EQ(st_get_stats(&stats), 0);
    } while (stats.stack_resident > (size_t)(THREAD_COUNT / 20 * sysconf(_SC_PAGESIZE)));

    for (int i = 0; i < THREAD_COUNT; i++)
        if (i % SURVIVOR_INTERVAL)
            threads[i] = spawn(check_own_guard, AS_POINTER(DEFAULT_STACK_SIZE));
    st_cond_broadcast(cond);
    for (int i = 0; i < THREAD_COUNT; i++)
        join(threads[i]);
    CHECK_EQ(st_cond_destroy(cond), 0);
}

BARE_TEST(survivors_and_reused_slots_have_guards)
{
    check_guards_of_reused_slots(ADVICE_NATIVE);
}

BARE_TEST(survivors_and_reused_slots_have_guards_where_the_advice_is_refused)
{
    check_guards_of_reused_slots(ADVICE_REFUSED);
}

BARE_TEST(every_stack_has_a_guard_under_mlockall)
{
    if (is_instrumented() || geteuid() != 0 || mlockall(MCL_CURRENT | MCL_FUTURE) < 0)
        test_skip("needs unlimited locked memory, and no sanitizer");
    check_every_guard();
}

/* Returns the first integer in the file at `path`. */
static long read_integer(const char *path)
{
    FILE *const file = fopen(path, "re");
    char text[32];

    CHECK(file && fgets(text, sizeof text, file));
    fclose(file);
    return strtol(text, nullptr, 10);
}

static int read_map_limit(void)
{
    return (int)read_integer("/proc/sys/vm/max_map_count");
}

/* ---- Large guards ---- */

static void *check_large_guard(void *size)
{
    check_guard((size_t)size, MIB);
    return nullptr;
}

BARE_TEST(the_first_256_stacks_have_guards_of_1_mib)
{
    const int sizes[] = {DEFAULT_STACK_SIZE, DEFAULT_STACK_SIZE, 16 * KIB, 100001, MIB};
    st_thread_t threads[256];

    CHECK_EQ(pipe(probe_pipe), 0);
    for (int size_count = 1; size_count <= COUNT(sizes); size_count += COUNT(sizes) - 1) {
        CHECK_EQ(st_init(), 0);
        for (int i = 0; i < COUNT(threads); i++) {
            const int size = sizes[i % size_count];

            threads[i] = st_thread_create(check_large_guard, AS_POINTER(size), 1, size);
        }
        for (int i = 0; i < COUNT(threads); i++)
            join(threads[i]);
        st_destroy();
    }
}

static size_t get_mapped_stack_size(void)
{
    st_stats_t stats;

    CHECK_EQ(st_get_stats(&stats), 0);
    return stats.stack_mapped;
}

BARE_TEST(large_guards_cost_no_threads_under_an_address_space_limit)
{
    const long page = sysconf(_SC_PAGESIZE), available_size = 128 * MIB;
    const long page_count = read_integer("/proc/self/statm");
    long thread_count = 0;

    if (is_instrumented())
        test_skip("sanitizers and emulators do not work under RLIMIT_AS");

    const rlim_t limit = (rlim_t)(page_count * page + available_size);

    CHECK_EQ(pipe(probe_pipe), 0);
    CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}), 0);
    CHECK_EQ(st_init(), 0);
    CHECK_OP(get_mapped_stack_size(), <, limit / 20);
    while (st_thread_create(check_own_guard, AS_POINTER(DEFAULT_STACK_SIZE), 0, 0))
        thread_count++;
    CHECK_EQ(errno, ENOMEM);
    CHECK_OP(get_mapped_stack_size(), <=,
             (thread_count + 2) * (GUARD_SIZE + DEFAULT_STACK_SIZE + page));
    CHECK_OP(get_mapped_stack_size(), >, available_size * 9 / 10);
    st_thread_yield();
    st_destroy();
}

/* ---- More stacks than mappings ---- */

enum { SMALL_STACK_SIZE = 16 * KIB, ROUND_COUNT = 2 };

/* Returns more stacks than the budget of mappings can guard at once. */
static int prepare_mapping_shortage(void)
{
    if (read_map_limit() > 1 << 17 || is_instrumented())
        test_skip("vm.max_map_count takes too long to reach");
    fault_kernel.guard_advice = ADVICE_REFUSED;
    CHECK_EQ(pipe(probe_pipe), 0);
    CHECK_EQ(st_init(), 0);
    return read_map_limit() * 3 / 8 + 1000;
}

static void check_small_guard(void)
{
    check_guard(SMALL_STACK_SIZE, 1);
}

static thread_local int finished_count;

static void *check_guard_in_each_round(void *)
{
    for (int round = 0; round < ROUND_COUNT; round++) {
        check_small_guard();
        errno = EDOM;
        st_thread_yield();
        CHECK_EQ(errno, EDOM);
    }
    finished_count++;
    return nullptr;
}

static void create_threads(void *(*start)(void *arg), void *arg, int thread_count)
{
    for (int i = 0; i < thread_count; i++)
        CHECK(st_thread_create(start, arg, 0, SMALL_STACK_SIZE));
}

static void run_until_finished(int thread_count)
{
    while (finished_count < thread_count)
        st_thread_yield();
    finished_count = 0;
}

BARE_TEST(every_running_thread_has_a_guard_within_three_quarters_of_the_map_limit)
{
    const int thread_count = prepare_mapping_shortage(), other_count = count_mappings();

    create_threads(check_guard_in_each_round, nullptr, thread_count);
    run_until_finished(thread_count);
    CHECK_OP(count_mappings() - other_count, <, read_map_limit() * 3 / 4 + 200);
    st_destroy();
    CHECK_OP(count_mappings(), <=, other_count);
}

static void *yield_after_each_check(void *)
{
    do
        check_small_guard();
    while (st_gen_yield(nullptr, nullptr) >= 0);
    return nullptr;
}

/* Its own stack is unused meanwhile, for long enough to lose its guard. */
static void *resume_many_generators(void *count)
{
    const intptr_t generator_count = (intptr_t)count;
    st_gen_t *const generators = calloc((size_t)generator_count, sizeof *generators);

    CHECK(generators);
    for (int i = 0; i < generator_count; i++)
        CHECK(generators[i] = st_gen_new(yield_after_each_check, nullptr, SMALL_STACK_SIZE));
    for (int i = 0; i < generator_count; i++)
        CHECK_EQ(st_gen_resume(generators[i], nullptr, nullptr), 1);
    CHECK_EQ(st_gen_resume(generators[0], nullptr, nullptr), 1);
    check_small_guard();
    free(generators);
    return nullptr;
}

static void *run_in_generator(void *count)
{
    st_gen_t generator = st_gen_new(resume_many_generators, count, SMALL_STACK_SIZE);

    CHECK_EQ(st_gen_resume(generator, nullptr, nullptr), 0);
    check_small_guard();
    return nullptr;
}

BARE_TEST(generators_and_their_callers_have_guards_past_the_map_limit)
{
    const int generator_count = prepare_mapping_shortage();

    join(st_thread_create(run_in_generator, AS_POINTER(generator_count), 1, SMALL_STACK_SIZE));
}

static void *run_second_vp(void *)
{
    CHECK_EQ(pipe(probe_pipe), 0);
    CHECK_EQ(st_init(), 0);
    create_threads(check_guard_in_each_round, nullptr, 5000);
    run_until_finished(5000);
    CHECK_OP(count_mappings(), <, read_map_limit() * 7 / 8);
    return nullptr;
}

BARE_TEST(a_second_vp_has_guards_when_the_first_has_spent_the_budget)
{
    const int thread_count = prepare_mapping_shortage();

    create_threads(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT), thread_count);
    run_on_os_thread(run_second_vp, nullptr);
}

static int inherited_count;

static void run_inherited_threads(void)
{
    run_until_finished(inherited_count);
    CHECK_OP(count_mappings(), <, read_map_limit() * 7 / 8);
}

BARE_TEST(the_child_of_a_fork_has_guards_past_the_map_limit)
{
    inherited_count = prepare_mapping_shortage();
    create_threads(check_guard_in_each_round, nullptr, inherited_count);

    const struct child_result child_result = run_in_child(run_inherited_threads);

    CHECK_EXIT_STATUS(child_result, 0);
}

static void exhaust_mappings(void)
{
    static thread_local int protection =
        PROT_READ; /* alternates, so that neighbours do not merge */

    while (mmap(nullptr, 1, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
        protection ^= PROT_READ;
}

static void *exhaust_mappings_and_check_guard(void *)
{
    exhaust_mappings();
    return check_guard_in_each_round(nullptr);
}

BARE_TEST(threads_have_guards_when_the_program_takes_every_free_mapping)
{
    int thread_count = 600; /* leaves slots that are mapped but have no guard yet */

    prepare_mapping_shortage();
    create_threads(exhaust_mappings_and_check_guard, nullptr, thread_count);
    exhaust_mappings();
    while (thread_count < 2000 &&
           st_thread_create(exhaust_mappings_and_check_guard, nullptr, 0, SMALL_STACK_SIZE))
        thread_count++;
    CHECK_OP(thread_count, >, 700);
    run_until_finished(thread_count);
}

static pthread_barrier_t vp_barrier;

static void *run_vp_without_free_mappings(void *)
{
    enum { THREAD_COUNT = 9000 };

    CHECK_EQ(pipe(probe_pipe), 0);
    CHECK_EQ(st_init(), 0);
    create_threads(check_guard_in_each_round, nullptr, THREAD_COUNT);
    pthread_barrier_wait(&vp_barrier);
    exhaust_mappings();
    pthread_barrier_wait(&vp_barrier);
    run_until_finished(THREAD_COUNT);
    return nullptr;
}

BARE_TEST(concurrent_vps_have_guards_when_no_mapping_is_free)
{
    pthread_t os_threads[4];

    prepare_mapping_shortage();
    CHECK_EQ(pthread_barrier_init(&vp_barrier, nullptr, COUNT(os_threads)), 0);
    for (int i = 0; i < COUNT(os_threads); i++)
        CHECK_EQ(pthread_create(&os_threads[i], nullptr, run_vp_without_free_mappings, nullptr), 0);
    for (int i = 0; i < COUNT(os_threads); i++)
        CHECK_EQ(pthread_join(os_threads[i], nullptr), 0);
}

static void overflow_stack_past_the_limit(void)
{
    join(spawn(overflow_stack, nullptr));
}

BARE_TEST(an_overflow_past_the_map_limit_is_reported)
{
    create_threads(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT), prepare_mapping_shortage());

    const struct child_result child_result = run_in_child(overflow_stack_past_the_limit);

    CHECK_EXIT_STATUS(child_result, -SIGSEGV);
    CHECK(strstr(child_result.errors, "st: stack overflow") == child_result.errors);
}
