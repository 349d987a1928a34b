/* A correct program that provokes false positives: `correct_program THREAD_COUNT EXIT_MODE`. */
#include "borrowed_stack.h"

#include <cstdlib>
#include <cstring>
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <st.h>
#include <stdexcept>
#include <string>
#include <sys/wait.h>

extern "C" [[gnu::weak]] int check_for_leaks() __asm__("__lsan_do_recoverable_leak_check");

static thread_local st_cond_t unsignalled_cond;
static int key;
static long shared_counter; /* shared by a VP's threads, without a lock */

static void require(bool condition)
{
    if (!condition)
        abort();
}

static void run_thread(void *(*start)(void *), void *arg = nullptr)
{
    require(st_thread_join(st_thread_create(start, arg, 1, 0), nullptr) == 0);
}

/* ---- Abandoning frames, and reusing their stack ---- */

KEEP_FRAME static void recurse(int depth, void (*at_bottom)())
{
    char local[100];

    memset(local, depth, sizeof local);
    __asm__ volatile("" : : "r"(local) : "memory");
    shared_counter++;
    st_thread_yield();
    depth > 0 ? recurse(depth - 1, at_bottom) : at_bottom();
    PREVENT_TAIL_CALL;
}

KEEP_FRAME static void *overwrite_stack(void *)
{
    explicit_bzero(__builtin_alloca(16384), 16384);
    return nullptr;
}

static void *throw_and_catch(void *)
{
    try {
        recurse(10, [] { throw std::runtime_error(std::string(100, 'x')); });
    } catch (const std::exception &error) {
        st_usleep(100);
        require(strlen(error.what()) == 100);
    }
    return overwrite_stack(nullptr);
}

static void *exit_from_recursion(void *)
{
    recurse(10, [] { st_thread_exit(nullptr); });
    return nullptr;
}

static void *run_on_borrowed_stack(void *start)
{
    return call_on_borrowed_stack(reinterpret_cast<void *(*)(void *)>(start), nullptr);
}

static void reuse_stacks()
{
    for (int round = 0; round < 4; round++) {
        st_randomize_stacks(round % 2);

        st_thread_t other = st_thread_create(throw_and_catch, nullptr, 1, 0);

        throw_and_catch(nullptr);
        run_thread(run_on_borrowed_stack, reinterpret_cast<void *>(throw_and_catch));
        st_thread_join(other, nullptr);
        run_thread(exit_from_recursion);
        run_thread(overwrite_stack);
    }
}

/* ---- Keeping pointers where only the library can see them ---- */

static void *volatile *last_holder_slot;

KEEP_FRAME static void *hold_on_the_stack(void *)
{
    void *volatile blocks[2] = {malloc(10), nullptr};

    shared_counter++;
    last_holder_slot = &blocks[1];
    st_cond_wait(unsignalled_cond);
    free(blocks[0]);
    free(blocks[1]);
    return nullptr;
}

static void *store_in_last_holder(void *)
{
    *last_holder_slot = malloc(11);
    last_holder_slot = nullptr;
    return nullptr;
}

static void *hold_in_the_library(void *)
{
    st_netfd_setspecific(st_open("/dev/null", O_RDONLY, 0), malloc(12), free);
    st_thread_setspecific(key, malloc(13));
    overwrite_stack(nullptr);
    st_cond_wait(unsignalled_cond);
    return nullptr;
}

static void *return_a_block(void *)
{
    return malloc(14);
}

static void hold_pointers(long thread_count)
{
    st_thread_create(hold_in_the_library, nullptr, 0, 0);
    st_thread_create(return_a_block, nullptr, 1, 0);
    st_thread_create(run_on_borrowed_stack, reinterpret_cast<void *>(hold_on_the_stack), 0, 0);
    st_thread_yield();
    run_thread(store_in_last_holder);
    for (long i = 0; i < thread_count; i++)
        require(st_thread_create(hold_on_the_stack, nullptr, 0, 0));
    st_thread_yield();
    run_thread([](void *) -> void * {
        void *volatile own = malloc(15);

        require(!check_for_leaks || check_for_leaks() == 0);
        free(own);
        return nullptr;
    });
    run_thread(store_in_last_holder);
}

/* ---- Other VPs, and the debugging calls ---- */

static void *run_vp(void *should_destroy)
{
    require(st_init() == 0);
    st_thread_create([](void *) -> void * { return st_sleep(-1), nullptr; }, nullptr, 0, 0);
    reuse_stacks();
    if (should_destroy)
        st_destroy();
    return nullptr;
}

static void run_other_vps()
{
    for (void *should_destroy : {static_cast<void *>(nullptr), static_cast<void *>(&key)}) {
        pthread_t os_thread;

        require(pthread_create(&os_thread, nullptr, run_vp, should_destroy) == 0);
        require(pthread_join(os_thread, nullptr) == 0);
    }
}

static void *hold_pointers_forever(void *ready)
{
    require(st_init() == 0);
    unsignalled_cond = st_cond_new();
    st_thread_create(hold_on_the_stack, nullptr, 0, 0);
    st_thread_yield();
    run_thread(store_in_last_holder);
    sem_post(static_cast<sem_t *>(ready));
    st_sleep(-1);
    return nullptr;
}

static void leave_a_vp_waiting()
{
    static sem_t ready;
    pthread_t os_thread;

    require(sem_init(&ready, 0, 0) == 0);
    require(pthread_create(&os_thread, nullptr, hold_pointers_forever, &ready) == 0);
    require(sem_wait(&ready) == 0 && pthread_detach(os_thread) == 0);
}

static void use_debugging_calls()
{
    const int null_fd = open("/dev/null", O_WRONLY);
    st_stats_t stats;

    require(st_watchdog(null_fd, 2000) == 0);
    st_thread_setname(st_thread_self(), "main");
    usleep(20000);
    st_thread_yield();
    for (const st_utime_t end = st_utime() + 30000; st_utime() < end;)
        continue;
    require(st_dump(null_fd) == 0 && st_get_stats(&stats) == 0);
}

static void continue_in_child()
{
    shared_counter++;

    const pid_t child = fork();
    int status;

    if (child == 0) {
        reuse_stacks();
        _exit(EXIT_SUCCESS);
    }
    require(waitpid(child, &status, 0) == child && status == 0);
}

int main(int argc, char **argv)
{
    void *volatile held_by_main = malloc(16);

    require(argc == 3 && st_init() == 0 && st_key_create(&key, free) == 0);
    unsignalled_cond = st_cond_new();
    reuse_stacks();
    run_other_vps();
    continue_in_child();
    hold_pointers(strtol(argv[1], nullptr, 10));
    if (check_for_leaks) /* valgrind would report what libc keeps for its OS thread */
        leave_a_vp_waiting();
    use_debugging_calls();
    if (strcmp(argv[2], "exit-in-a-thread") == 0)
        run_thread([](void *) -> void * {
            void *volatile own = malloc(17);

            exit(own ? EXIT_SUCCESS : EXIT_FAILURE);
        });
    free(held_by_main);
}
