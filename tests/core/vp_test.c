/* Creating and destroying VPs, their effects on the process, and concurrent VPs. */
#include "../support.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/resource.h>

TEST(a_second_init_changes_nothing)
{
    st_thread_t self = st_thread_self(), thread = spawn(return_argument, AS_POINTER(1));
    const int descriptor_count = count_descriptors();

    CHECK_EQ(st_init(), 0);
    CHECK(st_thread_self() == self);
    CHECK_EQ(count_descriptors(), descriptor_count);
    CHECK_EQ(join(thread), 1);
}

BARE_TEST(init_starts_no_os_thread)
{
    const int before = count_os_threads();

    CHECK_EQ(st_init(), 0);
    CHECK_EQ(join(spawn(sleep_for, AS_POINTER(MILLISECOND))), 0);
    CHECK_EQ(count_os_threads(), before);
}

BARE_TEST(init_raises_the_soft_descriptor_limit_and_keeps_the_hard_one)
{
    struct rlimit before, after;

    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &before), 0);
    before.rlim_cur = 64;
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &before), 0);
    CHECK_EQ(st_getfdlimit(), -1);
    CHECK_EQ(st_set_eventsys(ST_EVENTSYS_POLL), 0);
    CHECK_EQ(st_init(), 0);
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &after), 0);
    CHECK_EQ(after.rlim_max, before.rlim_max);
    CHECK_EQ(after.rlim_cur, before.rlim_max);
    CHECK_EQ(st_getfdlimit(), after.rlim_cur);
}

BARE_TEST(a_program_that_chooses_select_gets_only_descriptors_that_select_accepts)
{
    struct rlimit limit;

    CHECK_EQ(st_set_eventsys(ST_EVENTSYS_SELECT), 0);
    CHECK_EQ(st_init(), 0);
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK_EQ(limit.rlim_cur, limit.rlim_max < FD_SETSIZE ? limit.rlim_max : FD_SETSIZE);
    CHECK_EQ(st_getfdlimit(), limit.rlim_cur);
}

TEST(init_ignores_sigpipe)
{
    CHECK(signal(SIGPIPE, SIG_DFL) == SIG_IGN);
}

static volatile sig_atomic_t last_signal;

static void catch_signal(int number)
{
    last_signal = number;
}

BARE_TEST(only_the_first_init_replaces_a_sigpipe_handler)
{
    signal(SIGPIPE, catch_signal);
    CHECK_EQ(st_init(), 0);
    CHECK(signal(SIGPIPE, catch_signal) == SIG_IGN);
    st_destroy();
    CHECK_EQ(st_init(), 0);
    raise(SIGPIPE);
    CHECK_EQ(last_signal, SIGPIPE);
}

static void *choose_eventsys(void *constant)
{
    static const char *const names[] = {"epoll", "select", "poll", "epoll"};

    CHECK_FAILS(st_set_eventsys(-1), EINVAL);
    CHECK_FAILS(st_set_eventsys(ST_EVENTSYS_ALT + 1), EINVAL);
    CHECK_EQ(st_get_eventsys(), -1);
    CHECK(strcmp(st_get_eventsys_name(), "") == 0);

    CHECK_EQ(st_set_eventsys((int)(intptr_t)constant), 0);
    CHECK_FAILS(st_set_eventsys(ST_EVENTSYS_ALT), EBUSY);
    CHECK_EQ(st_init(), 0);
    CHECK_EQ(st_get_eventsys(), constant ? (intptr_t)constant : ST_EVENTSYS_ALT);
    CHECK(strcmp(st_get_eventsys_name(), names[(intptr_t)constant]) == 0);
    return nullptr;
}

BARE_TEST(each_os_thread_chooses_an_event_system_once)
{
    for (int constant = ST_EVENTSYS_DEFAULT; constant <= ST_EVENTSYS_ALT; constant++)
        run_on_os_thread(choose_eventsys, AS_POINTER(constant));
}

TEST(init_chooses_the_event_system)
{
    CHECK_EQ(st_get_eventsys(), ST_EVENTSYS_ALT);
    CHECK_FAILS(st_set_eventsys(ST_EVENTSYS_ALT), EBUSY);
}

static void *work_without_a_vp(void *unused)
{
    int key;

    CHECK(st_thread_self() == nullptr);
    CHECK_EQ(st_mutex_destroy(st_mutex_new()), 0);
    CHECK_EQ(st_cond_destroy(st_cond_new()), 0);
    CHECK_EQ(st_key_create(&key, nullptr), 0);
    CHECK(st_thread_getspecific(key) == nullptr);
    return unused;
}

BARE_TEST(some_calls_work_before_init_and_on_any_os_thread)
{
    work_without_a_vp(nullptr);
    CHECK_EQ(st_init(), 0);
    run_on_os_thread(work_without_a_vp, nullptr);
}

BARE_TEST(the_primordial_stack_may_be_declared_before_init)
{
    pthread_attr_t attributes;
    void *lowest;
    size_t size;

    CHECK_EQ(pthread_getattr_np(pthread_self(), &attributes), 0);
    CHECK_EQ(pthread_attr_getstack(&attributes, &lowest, &size), 0);
    pthread_attr_destroy(&attributes);
    st_set_primordial_stack((char *)lowest + size, lowest);
    CHECK_EQ(st_init(), 0);
    CHECK_EQ(join(spawn(sleep_for, AS_POINTER(1))), 0);
}

/* Destroys a VP that has a thread in each of its queues. */
static void *create_and_destroy_vp(void *unused)
{
    CHECK_EQ(st_init(), 0);
    const struct pair pair = open_pipe_pair();

    spawn_and_run(return_argument, nullptr);
    spawn_and_run(sleep_for, AS_POINTER(TEST_TIMEOUT_US));
    spawn_and_run(read_byte, pair.local);
    CHECK_EQ(st_usleep(1), 0);
    spawn(trace_letter, AS_POINTER('!'));

    st_destroy();
    CHECK(st_thread_self() == nullptr);
    close_pair(pair);
    return unused;
}

static void check_no_leaks(void (*run_vp)(void))
{
    const int descriptor_count = count_descriptors();

    run_vp();
    const int mapping_count = count_mappings();
    for (int i = 0; i < 50; i++)
        run_vp();
    CHECK_EQ(count_descriptors(), descriptor_count);
    CHECK(is_instrumented() || count_mappings() <= mapping_count);
}

static void run_vp_on_this_os_thread(void)
{
    create_and_destroy_vp(nullptr);
}

BARE_TEST(destroy_frees_the_vp_and_permits_a_new_one)
{
    check_no_leaks(run_vp_on_this_os_thread);
    CHECK_TRACE("");
}

TEST(a_netfd_can_be_closed_after_its_vp_is_destroyed)
{
    const struct pair pair = open_pipe_pair();
    const int descriptor_count = count_descriptors();

    spawn_and_run(read_byte, pair.local);
    st_destroy();
    CHECK_EQ(st_init(), 0);
    close_pair(pair);
    CHECK_EQ(count_descriptors(), descriptor_count - 2);
}

static void *try_to_destroy(void *unused)
{
    errno = 0;
    st_destroy();
    CHECK_EQ(errno, EPERM);
    CHECK_EQ(st_usleep(1), 0);
    return unused;
}

TEST(only_the_primordial_thread_may_destroy_the_vp)
{
    join(spawn(try_to_destroy, nullptr));
}

static void *sleep_then_print(void *text)
{
    CHECK_EQ(st_usleep(MILLISECOND), 0);
    fputs(text, stderr);
    return AS_POINTER(3);
}

static void print_at_exit(void)
{
    fputs(", exit", stderr);
}

static void *block_forever(void *unused)
{
    pause();
    return unused;
}

static void exit_primordial_thread(void)
{
    pthread_t other_thread;

    CHECK_EQ(pthread_create(&other_thread, nullptr, block_forever, nullptr), 0);
    CHECK_EQ(atexit(print_at_exit), 0);
    CHECK_EQ(st_init(), 0);
    CHECK(st_thread_create(sleep_then_print, "last thread", 0, 0));
    st_thread_exit(AS_POINTER(1));
    FAIL("st_thread_exit returned");
}

BARE_TEST(the_process_exits_with_zero_after_the_main_vps_last_thread)
{
    const struct child_result child_result = run_in_child(exit_primordial_thread);

    CHECK_EXIT_STATUS(child_result, 0);
    CHECK(strstr(child_result.errors, "last thread, exit"));
}

static void *sleep_then_trace(void *letter)
{
    CHECK_EQ(st_usleep(100), 0);
    return trace_letter(letter);
}

static void *exit_before_the_last_thread(void *letter)
{
    CHECK_EQ(st_init(), 0);
    CHECK(st_thread_create(sleep_then_trace, letter, 0, 0));
    st_thread_exit(nullptr);
    FAIL("st_thread_exit returned");
}

static void run_vp_to_its_end(void)
{
    run_on_os_thread(exit_before_the_last_thread, AS_POINTER('a'));
    CHECK_TRACE("a");
}

TEST(another_vps_last_thread_ends_only_its_os_thread_and_frees_the_vp)
{
    check_no_leaks(run_vp_to_its_end);
    CHECK_EQ(join(spawn(sleep_for, AS_POINTER(1))), 0);
}

static void *return_with_the_vp_alive(void *unused)
{
    CHECK_EQ(st_init(), 0);
    spawn_and_run(sleep_for, AS_POINTER(ST_UTIME_NO_TIMEOUT));
    return unused;
}

static void exit_os_thread_with_a_vp(void)
{
    run_on_os_thread(return_with_the_vp_alive, nullptr);
}

BARE_TEST(an_os_thread_that_returns_destroys_its_vp)
{
    check_no_leaks(exit_os_thread_with_a_vp);
}

enum { VP_COUNT = 4, ROUND_COUNT = 200 };

static int ring[VP_COUNT][2];

static void *check_os_thread(void *expected)
{
    CHECK_EQ(st_usleep(10), 0);
    CHECK(pthread_equal(pthread_self(), *(pthread_t *)expected));
    return nullptr;
}

/* Passes a counter to the next VP of the ring, and has a thread of its own work meanwhile. */
static void *forward_counter(void *arg)
{
    const int index = (int)(intptr_t)arg;
    pthread_t self = pthread_self();

    CHECK_EQ(st_init(), 0);
    const struct pair pair = {st_netfd_open(ring[index][0]),
                              st_netfd_open(ring[(index + 1) % VP_COUNT][1])};
    for (int round = 0, counter; round < ROUND_COUNT; round++) {
        st_thread_t worker = spawn(check_os_thread, &self);

        CHECK_EQ(st_read_fully(pair.local, &counter, sizeof counter, TEST_TIMEOUT_US),
                 sizeof counter);
        CHECK_EQ(counter++, round * VP_COUNT + index);
        CHECK_EQ(st_write(pair.peer, &counter, sizeof counter, TEST_TIMEOUT_US), sizeof counter);
        join(worker);
    }
    st_netfd_free(pair.local);
    st_netfd_free(pair.peer);
    st_destroy();
    return nullptr;
}

BARE_TEST(several_os_threads_each_run_a_vp_of_their_own)
{
    pthread_t threads[VP_COUNT];

    for (int i = 0; i < VP_COUNT; i++)
        CHECK_EQ(pipe(ring[i]), 0);
    CHECK_EQ(write(ring[0][1], &(int){0}, sizeof(int)), sizeof(int));
    for (int i = 0; i < VP_COUNT; i++)
        CHECK_EQ(pthread_create(&threads[i], nullptr, forward_counter, AS_POINTER(i)), 0);
    for (int i = 0; i < VP_COUNT; i++)
        CHECK_EQ(pthread_join(threads[i], nullptr), 0);
}

static void sleep_at_exit(void)
{
    _exit(st_usleep(1) == 0 && join(spawn(return_argument, AS_POINTER(7))) == 7 ? 7 : 1);
}

static void end_with_a_waiting_handler(void)
{
    CHECK_EQ(atexit(sleep_at_exit), 0);
    st_thread_exit(nullptr);
}

TEST(an_exit_handler_can_wait_after_the_last_thread_has_ended)
{
    const struct child_result child_result = run_in_child(end_with_a_waiting_handler);

    CHECK_EXIT_STATUS(child_result, 7);
}

static void *lock_from_a_new_vp(void *mutex)
{
    CHECK_EQ(st_init(), 0);
    return encode_result(st_mutex_lock(mutex));
}

TEST(a_mutex_held_on_another_vp_is_refused)
{
    st_mutex_t mutex = st_mutex_new();

    CHECK_EQ(st_mutex_lock(mutex), 0);
    CHECK_EQ((intptr_t)run_on_os_thread(lock_from_a_new_vp, mutex), -EPERM);
    CHECK_EQ(st_mutex_unlock(mutex), 0);
    CHECK_EQ(st_mutex_destroy(mutex), 0);
}

TEST(a_mutex_can_be_destroyed_after_its_owners_vp)
{
    st_mutex_t mutex = st_mutex_new();

    CHECK_EQ(st_mutex_lock(mutex), 0);
    st_destroy();
    CHECK_EQ(st_mutex_destroy(mutex), 0);
}
