/* pthread locks and the life of green threads: other holders, cancellation, fork and teardown. */
#include "locks.h"

#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t cond = PTHREAD_COND_INITIALIZER;
static sem_t acquired, may_release;

static void init_semaphores(void)
{
    CHECK(sem_init(&acquired, 0, 0) == 0 && sem_init(&may_release, 0, 0) == 0);
}

static void *hold_mutex(void *)
{
    CHECK(pthread_mutex_lock(&mutex) == 0 && sem_post(&acquired) == 0);
    CHECK(sem_wait(&may_release) == 0 && pthread_mutex_unlock(&mutex) == 0);
    return nullptr;
}

static void *trace_under_mutex(void *letter)
{
    CHECK_EQ(pthread_mutex_lock(&mutex), 0);
    append_trace((intptr_t)letter);
    return encode_result(pthread_mutex_unlock(&mutex));
}

static void *wait_for_signal(void *letter)
{
    CHECK(pthread_mutex_lock(&mutex) == 0 && pthread_cond_wait(&cond, &mutex) == 0);
    append_trace((intptr_t)letter);
    return encode_result(pthread_mutex_unlock(&mutex));
}

static pthread_t start_os_thread(void *(*start)(void *))
{
    pthread_t thread;

    CHECK_EQ(pthread_create(&thread, nullptr, start, nullptr), 0);
    return thread;
}

/* ---- Holders ---- */

HOOKED_TEST(a_blocking_call_under_a_mutex_parks)
{
    CHECK(pthread_mutex_lock(&mutex) == 0 && does_sleep_yield());
    CHECK_EQ(pthread_mutex_unlock(&mutex), 0);
}

HOOKED_TEST(waiters_get_a_mutex_in_order_before_its_holder_locks_again)
{
    CHECK_EQ(pthread_mutex_lock(&mutex), 0);

    st_thread_t a = spawn_and_run(trace_under_mutex, AS_POINTER('a'));
    st_thread_t b = spawn_and_run(trace_under_mutex, AS_POINTER('b'));

    CHECK_EQ(pthread_mutex_unlock(&mutex), 0);
    CHECK_TRACE("a");
    CHECK(join(a) == 0 && join(b) == 0);
    CHECK_TRACE("b");
}

static void *hold_mutex_on_vp(void *)
{
    CHECK(st_init() == 0 && st_hook_enable(1) == 0);
    return hold_mutex(nullptr);
}

/* The holder releases the mutex only after the waiter's VP has run another thread. */
static void check_waiter_parks(void *(*holder_main)(void *))
{
    init_semaphores();

    const pthread_t holder = start_os_thread(holder_main);

    CHECK_EQ(sem_wait(&acquired), 0);

    st_thread_t waiter = spawn_and_run(trace_under_mutex, AS_POINTER('w'));

    CHECK_TRACE("");
    CHECK(sem_post(&may_release) == 0 && join(waiter) == 0 && pthread_join(holder, nullptr) == 0);
    CHECK_TRACE("w");
}

HOOKED_TEST(a_mutex_that_another_os_thread_holds_parks)
{
    check_waiter_parks(hold_mutex);
    check_waiter_parks(hold_mutex_on_vp);
}

static void *try_mutex(void *object)
{
    return AS_POINTER(pthread_mutex_trylock(object));
}

BARE_TEST(a_mutex_locked_before_st_init_belongs_to_the_primordial_thread)
{
    pthread_mutex_t recursive = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;

    CHECK(pthread_mutex_lock(&recursive) == 0 && st_init() == 0 && st_hook_enable(1) == 0);
    CHECK_EQ(join(spawn(try_mutex, &recursive)), EBUSY);
    CHECK(pthread_mutex_lock(&recursive) == 0 && pthread_mutex_unlock(&recursive) == 0);
    CHECK_EQ(join(spawn(try_mutex, &recursive)), EBUSY);
    CHECK_EQ(pthread_mutex_unlock(&recursive), 0);
}

TEST(a_mutex_locked_before_hooks_are_enabled_keeps_its_owner)
{
    init_semaphores();
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    CHECK(pthread_mutex_lock(&mutex) == 0 && st_hook_enable(1) == 0);

    st_thread_t waiter = spawn_and_run(trace_under_mutex, AS_POINTER('w'));

    CHECK_TRACE("");
    CHECK(pthread_mutex_unlock(&mutex) == 0 && join(waiter) == 0);
    CHECK_TRACE("w");
}

HOOKED_TEST(many_condition_variables_wake_only_their_own_waiters)
{
    enum { WAITER_COUNT = 100 };
    st_thread_t threads[WAITER_COUNT];
    pthread_cond_t others[4096];

    for (int i = 0; i < WAITER_COUNT; i++)
        threads[i] = spawn_and_run(wait_for_signal, AS_POINTER('w'));
    for (int i = 0; i < COUNT(others); i++)
        CHECK(pthread_cond_init(&others[i], nullptr) == 0 &&
              pthread_cond_broadcast(&others[i]) == 0);
    for (int i = 0; i < WAITER_COUNT; i++) {
        CHECK(pthread_cond_signal(&cond) == 0 && join(threads[i]) == 0);
        CHECK_TRACE("w");
    }
}

/* ---- Cancellation, signals and limits ---- */

static int wait_through_cancellation(void *)
{
    wait_for_signal(AS_POINTER('c'));
    CHECK_EQ(sem_wait(&may_release), 0);
    append_trace('s');
    return 0;
}

HOOKED_TEST(a_cancelled_thread_keeps_waiting_without_spinning)
{
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    init_semaphores();
    CHECK(group &&
          st_group_spawn(group, wait_through_cancellation, nullptr, ST_UTIME_NO_TIMEOUT) == 0);
    st_thread_yield();
    st_group_cancel(group);
    check_vp_is_idle();
    CHECK_TRACE("");
    CHECK_EQ(pthread_cond_signal(&cond), 0);
    check_vp_is_idle();
    CHECK_TRACE("c");
    CHECK(sem_post(&may_release) == 0 && st_group_destroy(group) == 0);
    CHECK_TRACE("s");
}

static void post_from_handler(int)
{
    sem_post(&may_release);
}

static void *wait_for_posts(void *count)
{
    for (intptr_t i = 0; i < (intptr_t)count; i++)
        CHECK_EQ(sem_wait(&may_release), 0);
    return nullptr;
}

/* The handler interrupts, among other things, the operations on the semaphore's wait queue. */
HOOKED_TEST(a_signal_handler_can_post_a_semaphore)
{
    const struct timespec past_deadline = {0, 0};

    init_semaphores();
    signal(SIGALRM, post_from_handler);

    st_thread_t waiter = spawn(wait_for_posts, AS_POINTER(1000));

    CHECK_EQ(setitimer(ITIMER_REAL, &(struct itimerval){{0, 100}, {0, 100}}, nullptr), 0);
    CHECK_EQ(pthread_mutex_lock(&mutex), 0);
    while (st_thread_timedjoin(waiter, nullptr, 0) < 0)
        pthread_cond_timedwait(&cond, &mutex, &past_deadline);
    CHECK_EQ(setitimer(ITIMER_REAL, &(struct itimerval){}, nullptr), 0);
}

static void *post_after_delay(void *)
{
    usleep(20 * MILLISECOND);
    return encode_result(sem_post(&may_release));
}

HOOKED_TEST(waits_work_when_no_descriptor_is_available)
{
    struct rlimit limit;

    init_semaphores();

    const pthread_t poster = start_os_thread(post_after_delay);

    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max}), 0);
    CHECK_EQ(sem_wait(&may_release), 0);
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0 && pthread_join(poster, nullptr) == 0);
}

/* ---- Exit and teardown ---- */

static pthread_once_t once = PTHREAD_ONCE_INIT;

static void exit_in_routine(void)
{
    usleep(1000);
    st_thread_exit(nullptr);
}

static void *call_once_and_exit(void *)
{
    return AS_POINTER(pthread_once(&once, exit_in_routine));
}

static void trace_routine(void)
{
    append_trace('r');
}

HOOKED_TEST(a_once_routine_runs_again_if_its_thread_exits)
{
    st_thread_t first = spawn_and_run(call_once_and_exit, nullptr);

    CHECK(pthread_once(&once, trace_routine) == 0 && join(first) == 0);
    CHECK_TRACE("r");
}

static void *destroy_vp_with_waiter(void *)
{
    CHECK(st_init() == 0 && st_hook_enable(1) == 0);
    spawn_and_run(wait_for_posts, AS_POINTER(1));
    spawn_and_run(wait_for_posts, AS_POINTER(1));
    CHECK_EQ(sem_post(&acquired), 0);

    /* The post wakes a waiter that never runs. */
    st_hook_bypass(1);
    for (int value = 0; value == 0; usleep(1000))
        sem_getvalue(&may_release, &value);
    st_destroy();
    return nullptr;
}

HOOKED_TEST(a_destroyed_vp_passes_on_the_wakeup_of_its_waiter)
{
    init_semaphores();

    const pthread_t other_vp = start_os_thread(destroy_vp_with_waiter);

    CHECK_EQ(sem_wait(&acquired), 0);

    st_thread_t waiter = spawn_and_run(wait_for_posts, AS_POINTER(1));

    CHECK(sem_post(&may_release) == 0 && join(waiter) == 0 && pthread_join(other_vp, nullptr) == 0);
}

static pthread_barrier_t *barrier;

static void *wait_on_barrier(void *)
{
    return AS_POINTER(pthread_barrier_wait(barrier));
}

HOOKED_TEST(the_last_thread_can_free_a_barrier_at_once)
{
    CHECK((barrier = malloc(sizeof *barrier)) && pthread_barrier_init(barrier, nullptr, 2) == 0);

    st_thread_t other = spawn_and_run(wait_on_barrier, nullptr);

    CHECK_EQ(pthread_barrier_wait(barrier), PTHREAD_BARRIER_SERIAL_THREAD);
    CHECK_EQ(pthread_barrier_destroy(barrier), 0);
    memset(barrier, 0, sizeof *barrier);
    CHECK_EQ(join(other), 0);
    free(barrier);
}

/* ---- Processes ---- */

static st_thread_t inherited_threads[2];

static void release_inherited_threads(void)
{
    CHECK_EQ(sem_post(&may_release), 0);
    CHECK(join(inherited_threads[0]) == 0 && join(inherited_threads[1]) == 0);
    CHECK_TRACE("w");
}

HOOKED_TEST(holders_and_waiters_continue_in_a_forked_child)
{
    init_semaphores();
    mutex = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
    inherited_threads[0] = spawn_and_run(hold_mutex, nullptr);
    inherited_threads[1] = spawn_and_run(trace_under_mutex, AS_POINTER('w'));

    const struct child_result child = run_in_child(release_inherited_threads);

    CHECK_EXIT_STATUS(child, 0);
    release_inherited_threads();
}

struct shared_state {
    pthread_mutex_t mutex;
    pthread_cond_t cond;
    pthread_barrier_t barrier;
    sem_t semaphore;
    int turn_count;
};

/* Takes every second turn, starting with turn `parity`. */
static void take_turns(struct shared_state *state, int parity)
{
    for (int i = 0; i < 20; i++) {
        CHECK_EQ(pthread_mutex_lock(&state->mutex), 0);
        while (state->turn_count % 2 != parity)
            CHECK_EQ(pthread_cond_wait(&state->cond, &state->mutex), 0);
        state->turn_count++;
        CHECK(pthread_cond_signal(&state->cond) == 0 && pthread_mutex_unlock(&state->mutex) == 0);
    }
    pthread_barrier_wait(&state->barrier);
}

static struct shared_state *create_shared_state(void)
{
    struct shared_state *const state =
        mmap(nullptr, sizeof *state, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_mutexattr_t mutex_attributes;
    pthread_condattr_t cond_attributes;
    pthread_barrierattr_t barrier_attributes;

    CHECK(state != MAP_FAILED);
    pthread_mutexattr_init(&mutex_attributes);
    pthread_mutexattr_setpshared(&mutex_attributes, PTHREAD_PROCESS_SHARED);
    if (has_robust_futexes())
        pthread_mutexattr_setrobust(&mutex_attributes, PTHREAD_MUTEX_ROBUST);
    pthread_condattr_init(&cond_attributes);
    pthread_condattr_setpshared(&cond_attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrierattr_init(&barrier_attributes);
    pthread_barrierattr_setpshared(&barrier_attributes, PTHREAD_PROCESS_SHARED);
    CHECK_EQ(pthread_mutex_init(&state->mutex, &mutex_attributes), 0);
    CHECK_EQ(pthread_cond_init(&state->cond, &cond_attributes), 0);
    CHECK_EQ(pthread_barrier_init(&state->barrier, &barrier_attributes, 2), 0);
    CHECK_EQ(sem_init(&state->semaphore, 1, 0), 0);
    return state;
}

BARE_TEST(process_shared_objects_work_between_processes)
{
    struct shared_state *const state = create_shared_state();
    const pid_t child = fork();

    if (child == 0) {
        take_turns(state, 1);
        CHECK(pthread_mutex_lock(&state->mutex) == 0 && sem_post(&state->semaphore) == 0);
        usleep(20 * MILLISECOND);
        _exit(0);
    }
    CHECK(child > 0 && st_init() == 0 && st_hook_enable(1) == 0);
    take_turns(state, 0);
    CHECK(sem_wait(&state->semaphore) == 0 && state->turn_count == 40);
    if (has_robust_futexes())
        CHECK_EQ(pthread_mutex_lock(&state->mutex), EOWNERDEAD);
    CHECK_EQ(wait_for_child(child), 0);
}

/* ---- Writer preference ---- */

static pthread_rwlock_t writer_first_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;

static void *write_lock_and_unlock(void *)
{
    CHECK_EQ(pthread_rwlock_wrlock(&writer_first_lock), 0);
    CHECK_EQ(pthread_rwlock_unlock(&writer_first_lock), 0);
    return nullptr;
}

static void *expect_read_lock_failures(void *uses_hooks)
{
    if (uses_hooks)
        CHECK(st_init() == 0 && st_hook_enable(1) == 0);

    const struct timespec deadline = get_deadline(CLOCK_REALTIME, 5000);

    CHECK_EQ(pthread_rwlock_tryrdlock(&writer_first_lock), EBUSY);
    CHECK_EQ(pthread_rwlock_timedrdlock(&writer_first_lock, &deadline), ETIMEDOUT);
    if (uses_hooks)
        st_destroy();
    return nullptr;
}

/* Otherwise readers whose critical sections overlap would starve the writer. */
HOOKED_TEST(a_parked_preferred_writer_excludes_new_readers_of_other_os_threads)
{
    CHECK_EQ(pthread_rwlock_rdlock(&writer_first_lock), 0);

    st_thread_t writer = spawn(write_lock_and_unlock, nullptr);

    st_thread_yield();
    for (int uses_hooks = 0; uses_hooks <= 1; uses_hooks++) {
        pthread_t reader;

        CHECK_EQ(
            pthread_create(&reader, nullptr, expect_read_lock_failures, AS_POINTER(uses_hooks)), 0);
        CHECK_EQ(pthread_join(reader, nullptr), 0);
    }
    CHECK_EQ(pthread_rwlock_unlock(&writer_first_lock), 0);
    join(writer);
    CHECK_EQ(pthread_rwlock_tryrdlock(&writer_first_lock), 0);
}
