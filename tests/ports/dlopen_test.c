/* The shared library, loaded into a program that is already running. */
#include "../support.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>

static void *library;

/* The loaded library's function of that name, and not the one linked into this program. */
#define LOADED(name) ((typeof(name) *)dlsym(library, #name))

static void load_library(void)
{
    char path[PATH_MAX];

    snprintf(path, sizeof path, "%s/libst.so.1", getenv("BUILD") ? getenv("BUILD") : "build");
    /* NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): the test runner sets BUILD */
    library = dlopen(path, RTLD_NOW);
    if (!library)
        FAIL("%s", dlerror());
}

static void *trace_three_times(void *letter)
{
    for (int i = 0; i < 3; i++) {
        append_trace((intptr_t)letter);
        CHECK_EQ(LOADED(st_usleep)(0), 0);
    }
    return nullptr;
}

static void run_alternating_threads(void)
{
    CHECK_EQ(LOADED(st_init)(), 0);

    st_thread_t first = LOADED(st_thread_create)(trace_three_times, AS_POINTER('a'), 1, 0);
    st_thread_t second = LOADED(st_thread_create)(trace_three_times, AS_POINTER('b'), 1, 0);

    CHECK_EQ(LOADED(st_thread_join)(first, nullptr), 0);
    CHECK_EQ(LOADED(st_thread_join)(second, nullptr), 0);
    CHECK_TRACE("ababab");
    CHECK(!st_thread_self());
}

static void *load_use_and_unload(void *unused)
{
    load_library();
    run_alternating_threads();
    CHECK_EQ(dlclose(library), 0);
    return unused;
}

/* The OS thread's exit handler calls into the library after dlclose. */
BARE_TEST(a_loaded_library_runs_threads_and_stays_loaded_after_dlclose)
{
    run_on_os_thread(load_use_and_unload, nullptr);
    load_library();
    run_alternating_threads();
    LOADED(st_destroy)();
}
