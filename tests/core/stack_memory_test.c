/* The memory of stacks: of parked threads, of the survivors of a burst, and under mlockall(). */
#include "../support.h"

#include "core/vp.h"

#include <signal.h>
#include <st_flow.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <ucontext.h>

enum { DEEP_SIZE = 50 * KIB, DEFAULT_STACK_SIZE = 128 * KIB, LIVE_WORD_COUNT = 40 };

static long get_page_size(void)
{
    return sysconf(_SC_PAGESIZE);
}

/* ---- Simulated time ---- */

static void age_thread(st_thread_t thread, void *duration)
{
    thread->state_time -= (st_utime_t)(intptr_t)duration;
}

static void age_time(st_utime_t *time, int64_t duration)
{
    if (*time != ST_UTIME_NO_TIMEOUT)
        *time -= st__min(*time, (st_utime_t)duration);
}

/* Moves the times that trimming depends on one second into the past, and lets it finish. */
static void simulate_second(void)
{
    struct st__stacks *const stacks = &st__vp->stacks;

    CHECK_EQ(st_usleep(1), 0);
    st__stacks_visit(stacks, age_thread, AS_POINTER(SECOND));
    ST__FOR_EACH (link, &stacks->chunks) {
        struct st__chunk *const chunk = ST__CONTAINER_OF(link, struct st__chunk, link);

        age_time(&chunk->scan.time, SECOND);
        age_time(&chunk->scan.due_time, SECOND);
        for (unsigned i = 0; i < chunk->initialized_count; i++)
            if (chunk->trim_histories[i].time)
                age_time(&chunk->trim_histories[i].time, SECOND);
    }
    age_time(&stacks->scanner.discovery_time, SECOND);
    age_time(&stacks->scanner.due_time, SECOND);
    age_time(&stacks->scanner.pass_time, SECOND);
    do
        CHECK_EQ(st_usleep(1), 0);
    while (stacks->scanner.cursor);
}

static void simulate_seconds(int count)
{
    if (get_monotonic_time() < 200 * SECOND)
        test_skip("the monotonic clock is too near 0 to simulate the past");
    for (int i = 0; i < count; i++)
        simulate_second();
}

/* ---- Parked threads ---- */

static st_cond_t wakeup;

static long count_resident_pages(const struct _st_thread *stack)
{
    long count = 0;

    for (size_t offset = 0; offset < st__stack_get_size(stack); offset += (size_t)get_page_size()) {
        unsigned char residency;

        CHECK_EQ(mincore(st__stack_get_bottom(stack) + offset, 1, &residency), 0);
        count += residency & 1;
    }
    return count;
}

/* Sanitizers enlarge frames. */
static bool is_trimmed(const struct _st_thread *stack)
{
    return count_resident_pages(stack) <= (is_instrumented() ? 4 : 2);
}

[[gnu::noinline, gnu::no_sanitize_address]] static void touch_stack(size_t size)
{
    volatile char bytes[size];

    for (size_t i = 0; i < size; i += KIB)
        bytes[i] = 1;
    CHECK_EQ(bytes[0], 1);
}

/* Waits for `wakeup`, and checks that `word_count` words of its frame are unchanged then. */
[[gnu::noinline]] static void park_with_live_words(size_t word_count)
{
    volatile uintptr_t words[word_count];

    for (size_t i = 0; i < word_count; i++)
        words[i] = (uintptr_t)&words[i];
    CHECK_EQ(st_cond_wait(wakeup), 0);
    for (size_t i = 0; i < word_count; i++)
        CHECK(words[i] == (uintptr_t)&words[i]);
}

static void *touch_and_park(void *size)
{
    touch_stack((size_t)size);
    park_with_live_words(LIVE_WORD_COUNT);
    return nullptr;
}

static st_thread_t start_thread(void *(*start)(void *), intptr_t arg)
{
    if (!wakeup)
        CHECK(wakeup = st_cond_new());
    return spawn_and_run(start, AS_POINTER(arg));
}

static void wake_and_join(st_thread_t thread)
{
    st_cond_broadcast(wakeup);
    join(thread);
}

static void skip_with_large_pages(void)
{
    if (get_page_size() > 4 * KIB)
        test_skip("the sizes assume pages of 4 KiB");
}

TEST(stacks_are_trimmed_after_five_seconds_parked_and_the_vp_then_sleeps)
{
    st_thread_t threads[600];
    st_stats_t before, after;

    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = start_thread(touch_and_park, DEEP_SIZE);
    CHECK_EQ(st_get_stats(&before), 0);
    CHECK_EQ(st_usleep(5 * SECOND), 0);
    CHECK_EQ(st_get_stats(&after), 0);
    CHECK_OP(after.polls - before.polls, <, 2 * COUNT(threads));
    CHECK(st__vp->stacks.scanner.due_time == ST_UTIME_NO_TIMEOUT);
    CHECK(st__vp->stacks.scanner.discovery_time == ST_UTIME_NO_TIMEOUT);
    for (int i = 0; i < COUNT(threads); i++)
        CHECK(is_trimmed(threads[i]));
    for (int i = 0; i < COUNT(threads); i++)
        wake_and_join(threads[i]);
}

static void *park_at_depth(void *word_count)
{
    touch_stack(DEEP_SIZE);
    park_with_live_words((size_t)word_count);
    return nullptr;
}

TEST(live_frames_are_kept_at_every_offset_in_a_page)
{
    st_thread_t threads[512];

    skip_with_large_pages();
    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = start_thread(park_at_depth, 1024 + i);
    simulate_seconds(5);
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_OP(count_resident_pages(threads[i]), <=, 6);
    for (int i = 0; i < COUNT(threads); i++)
        wake_and_join(threads[i]);
}

TEST(a_large_stack_is_trimmed)
{
    CHECK(wakeup = st_cond_new());

    st_thread_t thread = st_thread_create(touch_and_park, AS_POINTER(30 * MIB), 1, 32 * MIB);

    simulate_seconds(6);
    CHECK(is_trimmed(thread));
    wake_and_join(thread);
}

static void *park_deep_then_shallow(void *)
{
    park_with_live_words(DEEP_SIZE / sizeof(uintptr_t));
    park_with_live_words(LIVE_WORD_COUNT);
    return nullptr;
}

TEST(a_thread_that_returns_from_a_deep_wait_is_trimmed)
{
    for (int i = 0; i < 20; i++)
        start_thread(touch_and_park, KIB); /* the first chunk is always scanned */

    st_thread_t thread = start_thread(park_deep_then_shallow, 0);

    simulate_seconds(40);
    st_cond_broadcast(wakeup);
    simulate_seconds(5);
    CHECK(is_trimmed(thread));
    wake_and_join(thread);
}

[[noreturn]] static void *touch_at_each_wakeup(void *size)
{
    for (;;)
        touch_and_park(size);
}

static int count_trims(st_thread_t thread, int period_seconds)
{
    int count = 0;

    for (int i = 0; i < 8; i++) {
        st_cond_broadcast(wakeup);
        simulate_seconds(period_seconds);
        count += is_trimmed(thread);
    }
    return count;
}

TEST(a_thread_that_wakes_regularly_keeps_its_pages_until_it_stops)
{
    skip_with_large_pages();

    st_thread_t thread = start_thread(touch_at_each_wakeup, DEEP_SIZE);

    CHECK_EQ(count_trims(thread, 2), 0);
    CHECK_EQ(count_trims(thread, 6), 2);
    simulate_seconds(30);
    CHECK(is_trimmed(thread));
}

TEST(a_busy_thread_does_not_cause_scans_of_parked_ones)
{
    st_thread_t thread = nullptr;

    if (is_instrumented())
        test_skip("sanitizers and emulators cause page faults of their own");
    for (int i = 0; i < 100; i++)
        thread = start_thread(touch_and_park, DEEP_SIZE);
    simulate_seconds(20);

    const st_utime_t scan_time = thread->chunk->scan.time;

    simulate_seconds(10);
    CHECK_EQ(thread->chunk->scan.time, scan_time - 10 * SECOND);
}

static void *touch_and_resume_generator(void *depth)
{
    st_gen_t generator = (intptr_t)depth > 1 ? st_gen_new(touch_and_resume_generator,
                                                          AS_POINTER((intptr_t)depth - 1), 0)
                                             : st_gen_new(touch_and_park, AS_POINTER(DEEP_SIZE), 0);

    touch_stack(DEEP_SIZE);
    CHECK_EQ(st_gen_resume(generator, nullptr, nullptr), 0);
    CHECK_EQ(st_gen_destroy(generator), 0);
    return nullptr;
}

TEST(each_stack_of_a_thread_that_parks_inside_generators_is_trimmed)
{
    st_thread_t thread = start_thread(touch_and_resume_generator, 2);

    simulate_seconds(5);
    CHECK(is_trimmed(thread));
    CHECK(is_trimmed(thread->borrowed_stack));
    CHECK(is_trimmed(thread->borrowed_stack->borrowed_stack));
    wake_and_join(thread);
}

static st_thread_t inherited_thread;

static void trim_and_join_inherited_thread(void)
{
    simulate_seconds(5);
    CHECK(is_trimmed(inherited_thread));
    wake_and_join(inherited_thread);
}

TEST(the_child_of_a_fork_trims_its_own_copy_of_a_stack)
{
    simulate_seconds(0);
    inherited_thread = start_thread(touch_and_park, DEEP_SIZE);

    const struct child_result child_result = run_in_child(trim_and_join_inherited_thread);

    CHECK_EXIT_STATUS(child_result, 0);
    wake_and_join(inherited_thread);
}

/* ---- Stacks within a stack ---- */

static void park_in_handler(int)
{
    touch_and_park(AS_POINTER(8 * KIB));
}

/* Calls `function` with live data below the caller's frame. */
[[gnu::noinline]] static void call_with_live_frame(void (*function)(void))
{
    volatile uintptr_t words[2 * KIB];

    for (int i = 0; i < COUNT(words); i++)
        words[i] = (uintptr_t)&words[i];
    function();
    for (int i = 0; i < COUNT(words); i++)
        CHECK(words[i] == (uintptr_t)&words[i]);
}

static void raise_signal(void)
{
    CHECK_EQ(raise(SIGUSR1), 0);
}

enum handler_stack { THREAD_STACK, VP_SIGNAL_STACK, LOCAL_ARRAY };

static void *park_in_signal_handler(void *handler_stack)
{
    char array[64 * KIB];
    stack_t previous;
    const struct sigaction action = {.sa_handler = park_in_handler,
                                     .sa_flags =
                                         (intptr_t)handler_stack == THREAD_STACK ? 0 : SA_ONSTACK};
    const stack_t local = {.ss_sp = array, .ss_size = sizeof array};

    CHECK_EQ(sigaltstack((intptr_t)handler_stack == LOCAL_ARRAY ? &local : nullptr, &previous), 0);
    CHECK_EQ(sigaction(SIGUSR1, &action, nullptr), 0);
    call_with_live_frame(raise_signal);
    CHECK_EQ(sigaltstack(&previous, nullptr), 0);
    return nullptr;
}

TEST(a_thread_that_parks_in_a_signal_handler_keeps_the_interrupted_frames)
{
    if (is_instrumented())
        test_skip("sanitizers do not follow a switch from a signal stack");
    for (intptr_t stack = THREAD_STACK; stack <= LOCAL_ARRAY; stack++) {
        st_thread_t thread = start_thread(park_in_signal_handler, stack);

        simulate_seconds(5);
        wake_and_join(thread);
    }
}

/* musl has none of these. */
#pragma weak getcontext
#pragma weak makecontext
#pragma weak swapcontext

static ucontext_t coroutine, coroutine_caller;

static void park_in_coroutine(void)
{
    touch_and_park(AS_POINTER(8 * KIB));
}

static void enter_coroutine(void)
{
    CHECK_EQ(swapcontext(&coroutine_caller, &coroutine), 0);
}

static void *run_coroutine_on_local_array(void *)
{
    char array[32 * KIB];

    CHECK_EQ(getcontext(&coroutine), 0);
    coroutine.uc_stack = (stack_t){.ss_sp = array, .ss_size = sizeof array};
    coroutine.uc_link = &coroutine_caller;
    makecontext(&coroutine, park_in_coroutine, 0);
    call_with_live_frame(enter_coroutine);
    return nullptr;
}

TEST(a_thread_that_parks_on_a_makecontext_stack_in_a_local_array_keeps_its_frames)
{
    if (is_instrumented() || !getcontext || !makecontext || !swapcontext)
        test_skip("needs makecontext() without a sanitizer");

    st_thread_t thread = start_thread(run_coroutine_on_local_array, 0);

    simulate_seconds(5);
    wake_and_join(thread);
}

/* ---- Survivors ---- */

/* Returns the process's resident anonymous memory plus its page tables, in bytes. */
static long get_memory_size(void)
{
    FILE *const status = fopen("/proc/self/status", "re");
    long size = 0;

    CHECK(status);
    for (char line[256]; fgets(line, sizeof line, status);)
        if (strncmp(line, "RssAnon:", 8) == 0 || strncmp(line, "VmPTE:", 6) == 0)
            size += strtol(strchr(line, ':') + 1, nullptr, 10) * KIB;
    fclose(status);
    return size;
}

static void skip_if_memory_is_not_measurable(void)
{
    skip_with_large_pages();
    if (is_instrumented())
        test_skip("sanitizers and emulators use memory of their own");
}

TEST(survivors_of_a_burst_cost_at_most_100_kib_each_and_the_other_slots_are_reused)
{
    enum { THREAD_COUNT = 40000, SURVIVOR_INTERVAL = 1000 };
    constexpr long SURVIVOR_COUNT = THREAD_COUNT / SURVIVOR_INTERVAL;
    static st_thread_t threads[THREAD_COUNT];
    st_stats_t first, second;

    skip_if_memory_is_not_measurable();
    CHECK(wakeup = st_cond_new());
    memset(threads, 1, sizeof threads);

    const long before = get_memory_size();
    const int mapping_count = count_mappings();

    for (int i = 0; i < THREAD_COUNT; i++)
        threads[i] =
            spawn(i % SURVIVOR_INTERVAL == 500 ? touch_and_park : return_argument, AS_POINTER(KIB));
    CHECK_EQ(st_get_stats(&first), 0);
    for (int i = 0; i < THREAD_COUNT; i++)
        if (i % SURVIVOR_INTERVAL != 500)
            join(threads[i]);
    for (const int64_t deadline = get_monotonic_time() + TEST_TIMEOUT_US;
         !st__list_is_empty(&st__vp->stacks.default_pool.warm); st_usleep(10 * MILLISECOND))
        CHECK_OP(get_monotonic_time(), <, deadline);
    CHECK_OP(get_memory_size() - before, <, SURVIVOR_COUNT * 100 * KIB);
    CHECK_OP(count_mappings() - mapping_count, <, 1000 + 40 * SURVIVOR_COUNT);
    CHECK_FAILS(st_thread_join(threads[THREAD_COUNT / 2], nullptr), EINVAL); /* a stale handle */

    for (int i = 0; i < THREAD_COUNT; i++)
        if (i % SURVIVOR_INTERVAL != 500)
            threads[i] = spawn(touch_and_park, AS_POINTER(KIB));
    CHECK_EQ(st_get_stats(&second), 0);
    CHECK_OP(second.stack_mapped, <, first.stack_mapped * 11 / 10);
    st_thread_yield();
    for (int i = 0; i < THREAD_COUNT; i++)
        wake_and_join(threads[i]);
}

/* ---- Locked memory ---- */

enum { LOCKED_THREAD_COUNT = 600 };

static void lock_memory(int flags)
{
    if (mlockall(flags) < 0)
        test_skip("mlockall() is not permitted");
}

/* Skips the test unless all of its threads can be locked. */
static void prepare_locking(void)
{
    skip_if_memory_is_not_measurable();

    void *const memory = mmap(nullptr, 1024 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    if (mlock2(memory, 1024 * MIB, MLOCK_ONFAULT) < 0)
        test_skip("RLIMIT_MEMLOCK is too low");
    munmap(memory, 1024 * MIB);
    if (madvise(nullptr, 0, 24 /* MADV_DONTNEED_LOCKED */) < 0)
        test_skip("needs Linux 5.18");
}

static long count_page_faults(void)
{
    struct rusage usage;

    CHECK_EQ(getrusage(RUSAGE_SELF, &usage), 0);
    return usage.ru_minflt;
}

static void *count_faults_and_park(void *expects_no_faults)
{
    const long before = count_page_faults();

    touch_stack(120 * KIB);
    CHECK(!expects_no_faults || count_page_faults() - before < 10);
    park_with_live_words(LIVE_WORD_COUNT);
    return nullptr;
}

/* The bound includes the VP itself, the rest of the locked heap and the OS thread's stack. */
static void check_locked_threads(int flags, bool locks_before_init)
{
    prepare_locking();

    const long before = get_memory_size();
    st_thread_t thread = nullptr;

    if (locks_before_init)
        lock_memory(flags);
    CHECK_EQ(st_init(), 0);
    if (!locks_before_init)
        lock_memory(flags);
    for (int i = 0; i < LOCKED_THREAD_COUNT; i++)
        thread = start_thread(count_faults_and_park, flags == (MCL_CURRENT | MCL_FUTURE));
    CHECK_OP(get_memory_size() - before, <,
             LOCKED_THREAD_COUNT * (DEFAULT_STACK_SIZE + get_page_size()) + MIB);
    simulate_seconds(5);
    CHECK_EQ(is_trimmed(thread), !(flags & MCL_FUTURE));
    wake_and_join(thread);
}

BARE_TEST(a_thread_costs_its_stack_and_a_page_with_mcl_current_before_init)
{
    check_locked_threads(MCL_CURRENT, true);
}

BARE_TEST(a_thread_costs_its_stack_and_a_page_with_mcl_current_after_init)
{
    check_locked_threads(MCL_CURRENT, false);
}

BARE_TEST(a_thread_costs_its_stack_and_a_page_with_mcl_future_before_init)
{
    check_locked_threads(MCL_FUTURE, true);
}

BARE_TEST(a_thread_costs_its_stack_and_a_page_with_mcl_future_after_init)
{
    check_locked_threads(MCL_FUTURE, false);
}

BARE_TEST(a_thread_costs_its_stack_and_a_page_with_both_flags_before_init)
{
    check_locked_threads(MCL_CURRENT | MCL_FUTURE, true);
}

BARE_TEST(a_thread_costs_its_stack_and_a_page_with_both_flags_after_init)
{
    check_locked_threads(MCL_CURRENT | MCL_FUTURE, false);
}

TEST(mlockall_after_the_last_creation_is_noticed)
{
    enum { THREAD_COUNT = 130 }; /* the last chunk is nearly empty */

    prepare_locking();

    const long before = get_memory_size();

    for (int i = 0; i < THREAD_COUNT; i++)
        start_thread(touch_and_park, KIB);
    lock_memory(MCL_CURRENT);
    simulate_seconds(5);
    /* The unused slots take 140 MiB. Their page tables remain, as does the rest of the process. */
    CHECK_OP(get_memory_size() - before, <,
             THREAD_COUNT * (DEFAULT_STACK_SIZE + get_page_size()) + 4 * MIB);
}

BARE_TEST(mcl_onfault_populates_no_stack)
{
    prepare_locking();
    lock_memory(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT);
    CHECK_EQ(st_init(), 0);
    CHECK(is_trimmed(start_thread(touch_and_park, KIB)));
}
