/* jemalloc and tcmalloc never switch green threads, while other OS threads contend in them. */
#include "locks.h"

#include <stdatomic.h>

enum : int { THREAD_COUNT = 3, BLOCK_COUNT = 64, ROUND_COUNT = 150 };

static atomic_bool should_stop;
static thread_local bool is_in_allocator;

/* Runs the test `name` again in this process, with `library` as the allocator. */
static void preload_allocator(const char *library, const char *symbol, const char *name)
{
    if (dlsym(RTLD_DEFAULT, symbol))
        return;
    if (is_instrumented() || getenv("LD_PRELOAD"))
        test_skip("the allocator is not installed, or cannot replace malloc()");
    CHECK(setenv("LD_PRELOAD", library, 1) == 0);
    CHECK(setenv("MALLOC_CONF", "narenas:1,tcache:false", 1) == 0); /* maximizes contention */
    execl("/proc/self/exe", "allocator_test", name, nullptr);
    FAIL("execl");
}

static void allocate_and_free(uint64_t *seed)
{
    unsigned char *blocks[BLOCK_COUNT];

    CHECK(!is_in_allocator);
    is_in_allocator = true;
    for (int i = 0; i < BLOCK_COUNT; i++) {
        CHECK(blocks[i] = malloc(1 + get_random_below(seed, i % 2 ? 512 : 512 * KIB)));
        *blocks[i] = (unsigned char)i;
    }
    for (int i = 0; i < BLOCK_COUNT; i++) {
        CHECK_EQ(*blocks[i], i);
        free(blocks[i]);
    }
    is_in_allocator = false;
}

static void *run_os_thread(void *index)
{
    for (uint64_t seed = (uintptr_t)index + 1; !should_stop;)
        allocate_and_free(&seed);
    return nullptr;
}

static void *run_green_thread(void *index)
{
    uint64_t seed = (uintptr_t)index + 100;

    for (int i = 0; i < ROUND_COUNT; i++) {
        allocate_and_free(&seed);
        st_thread_yield();
    }
    return nullptr;
}

static void check_contention(void)
{
    pthread_t os_threads[THREAD_COUNT];
    st_thread_t threads[THREAD_COUNT];

    CHECK(st_init() == 0 && st_hook_enable(1) == 0);
    for (int i = 0; i < THREAD_COUNT; i++) {
        CHECK_EQ(pthread_create(&os_threads[i], nullptr, run_os_thread, AS_POINTER(i)), 0);
        threads[i] = spawn(run_green_thread, AS_POINTER(i));
    }
    for (int i = 0; i < THREAD_COUNT; i++)
        join(threads[i]);
    should_stop = true;
    for (int i = 0; i < THREAD_COUNT; i++)
        CHECK_EQ(pthread_join(os_threads[i], nullptr), 0);
}

BARE_TEST(jemalloc_never_parks)
{
    preload_allocator("libjemalloc.so.2", "mallocx", "jemalloc_never_parks");
    check_contention();
}

BARE_TEST(tcmalloc_never_parks)
{
    preload_allocator("libtcmalloc_minimal.so.4", "tc_malloc", "tcmalloc_never_parks");
    check_contention();
}
