/* Parity of the pthread and C11 synchronization calls: pthreads with libc, green threads with
 * hooks. */
#include "locks.h"
#include "parity.h"

#include <semaphore.h>
#include <threads.h>

static const struct timespec past_deadline = {0, 0}, negative_deadline = {-1, 0},
                             invalid_deadline = {0, 1'000'000'000};

static bool has_passed(clockid_t clock, struct timespec deadline)
{
    const struct timespec now = get_deadline(clock, 0);

    return now.tv_sec > deadline.tv_sec ||
           (now.tv_sec == deadline.tv_sec && now.tv_nsec >= deadline.tv_nsec);
}

/* Records `call`, which uses `deadline`, and whether that had passed when it returned. */
#define RECORD_TIMED(clock, timeout_us, call)                                                      \
    do {                                                                                           \
        const struct timespec deadline = get_deadline(clock, timeout_us);                          \
                                                                                                   \
        RECORD(call);                                                                              \
        RECORD(has_passed(clock, deadline));                                                       \
    } while (0)

/* Runs action(0) on a second thread, and waits for it. */
static void run_on_helper(void (*action)(int))
{
    run_after_delay(action, 0);
    join_helper();
}

/* A second thread that holds a lock posts `acquired`, and releases it after `may_release`. */
static sem_t acquired, may_release;

static void start_holder(void (*action)(int))
{
    join_helper();
    CHECK(sem_init(&acquired, 0, 0) == 0 && sem_init(&may_release, 0, 0) == 0);
    run_after_delay(action, 0);
    CHECK_EQ(sem_wait(&acquired), 0);
}

static void hold_until_released(void)
{
    CHECK(sem_post(&acquired) == 0 && sem_wait(&may_release) == 0);
    usleep(SHORT_DELAY_US);
}

/* ---- Mutexes ---- */

static pthread_mutex_t mutex;

enum : unsigned { IS_ROBUST = 1, IS_SHARED = 2, INHERITS_PRIORITY = 4 };

/* Returns false if the kernel or emulator does not support `flags`. */
static bool init_mutex(int type, unsigned flags)
{
    pthread_mutexattr_t attributes;

    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, type);
    if (flags & IS_ROBUST)
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    if (flags & IS_SHARED)
        pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    if (flags & INHERITS_PRIORITY)
        pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    return pthread_mutex_init(&mutex, &attributes) == 0;
}

static void hold_mutex(int)
{
    CHECK_EQ(pthread_mutex_lock(&mutex), 0);
    hold_until_released();
    CHECK_EQ(pthread_mutex_unlock(&mutex), 0);
}

static void record_contended_mutex(int type, unsigned flags)
{
    if (!init_mutex(type, flags))
        return;
    start_holder(hold_mutex);
    RECORD(pthread_mutex_trylock(&mutex));
    RECORD(pthread_mutex_timedlock(&mutex, &past_deadline));
    if (!(flags & INHERITS_PRIORITY)) /* glibc passes on the kernel's EINVAL, against POSIX */
        RECORD(pthread_mutex_timedlock(&mutex, &negative_deadline));
    if (!is_under_thread_sanitizer()) { /* it reports EINVAL as an invalid mutex */
        RECORD(pthread_mutex_timedlock(&mutex, &invalid_deadline));
        RECORD(pthread_mutex_clocklock(&mutex, CLOCK_BOOTTIME, &past_deadline));
    }
    RECORD_TIMED(CLOCK_REALTIME, 1000, pthread_mutex_timedlock(&mutex, &deadline));
    RECORD_TIMED(CLOCK_MONOTONIC, 1000,
                 pthread_mutex_clocklock(&mutex, CLOCK_MONOTONIC, &deadline));
    sem_post(&may_release);
    RECORD(pthread_mutex_lock(&mutex));
    RECORD(pthread_mutex_unlock(&mutex));
    RECORD(pthread_mutex_timedlock(&mutex, &invalid_deadline));
    RECORD(pthread_mutex_unlock(&mutex));
    join_helper();
    RECORD(pthread_mutex_destroy(&mutex));
}

PARITY_TEST(contended_mutexes_of_every_kind)
{
    static const int types[] = {PTHREAD_MUTEX_NORMAL, PTHREAD_MUTEX_RECURSIVE,
                                PTHREAD_MUTEX_ERRORCHECK, PTHREAD_MUTEX_ADAPTIVE_NP};
    static const unsigned flags[] = {0, IS_ROBUST, IS_SHARED, INHERITS_PRIORITY};

    for (int i = 0; i < COUNT(types); i++)
        for (int j = 0; j < COUNT(flags); j++)
            record_contended_mutex(types[i], flags[j]);
}

static void record_calls_by_non_owner(int)
{
    RECORD(pthread_mutex_trylock(&mutex));
    if (is_under_thread_sanitizer())
        return; /* it reports the misuse */

    pthread_cond_t cond = PTHREAD_COND_INITIALIZER;

    RECORD(pthread_mutex_unlock(&mutex));
    RECORD(pthread_cond_wait(&cond, &mutex));
}

PARITY_TEST(mutexes_distinguish_their_owner)
{
    static const int types[] = {PTHREAD_MUTEX_RECURSIVE, PTHREAD_MUTEX_ERRORCHECK};

    for (int i = 0; i < 2 * COUNT(types); i++) {
        const bool is_recursive = types[i / 2] == PTHREAD_MUTEX_RECURSIVE;

        if (!init_mutex(types[i / 2], i % 2 ? IS_ROBUST : 0))
            continue;
        RECORD(pthread_mutex_lock(&mutex));
        RECORD(pthread_mutex_lock(&mutex));
        RECORD(pthread_mutex_trylock(&mutex));
        RECORD(pthread_mutex_timedlock(&mutex, &past_deadline));
        for (int count = is_recursive ? 4 : 1; count > 0; count--) {
            run_on_helper(record_calls_by_non_owner);
            RECORD(pthread_mutex_unlock(&mutex));
        }
        if (!is_under_thread_sanitizer())
            RECORD(pthread_mutex_unlock(&mutex));
        RECORD(pthread_mutex_destroy(&mutex));
    }
}

static void exit_holding_mutex(int)
{
    CHECK_EQ(pthread_mutex_lock(&mutex), 0);
    hold_until_released();
}

PARITY_TEST(a_robust_mutex_reports_an_owner_that_exited)
{
    RECORD(has_robust_futexes());
    for (int is_repaired = 0; is_repaired < 2 && has_robust_futexes(); is_repaired++) {
        CHECK(init_mutex(PTHREAD_MUTEX_NORMAL, IS_ROBUST));
        start_holder(exit_holding_mutex);
        sem_post(&may_release);
        RECORD(pthread_mutex_lock(&mutex));
        if (is_repaired)
            RECORD(pthread_mutex_consistent(&mutex));
        RECORD(pthread_mutex_unlock(&mutex));
        RECORD(pthread_mutex_lock(&mutex));
        if (is_repaired)
            RECORD(pthread_mutex_unlock(&mutex));
        pthread_mutex_destroy(&mutex);
    }
}

/* ---- Read-write locks and spin locks ---- */

static pthread_rwlock_t rwlock;

static void hold_read_lock(int)
{
    CHECK_EQ(pthread_rwlock_rdlock(&rwlock), 0);
    hold_until_released();
    CHECK_EQ(pthread_rwlock_unlock(&rwlock), 0);
}

static void hold_write_lock(int)
{
    CHECK_EQ(pthread_rwlock_wrlock(&rwlock), 0);
    hold_until_released();
    CHECK_EQ(pthread_rwlock_unlock(&rwlock), 0);
}

PARITY_TEST(contended_rwlocks)
{
    pthread_rwlock_init(&rwlock, nullptr);
    start_holder(hold_write_lock);
    RECORD(pthread_rwlock_tryrdlock(&rwlock));
    RECORD(pthread_rwlock_trywrlock(&rwlock));
    RECORD(pthread_rwlock_timedrdlock(&rwlock, &invalid_deadline));
    RECORD(pthread_rwlock_timedwrlock(&rwlock, &negative_deadline));
    RECORD(pthread_rwlock_clockwrlock(&rwlock, CLOCK_BOOTTIME, &past_deadline));
    RECORD_TIMED(CLOCK_REALTIME, 1000, pthread_rwlock_timedrdlock(&rwlock, &deadline));
    RECORD_TIMED(CLOCK_MONOTONIC, 1000,
                 pthread_rwlock_clockrdlock(&rwlock, CLOCK_MONOTONIC, &deadline));
    sem_post(&may_release);
    RECORD(pthread_rwlock_rdlock(&rwlock));
    RECORD(pthread_rwlock_unlock(&rwlock));

    start_holder(hold_read_lock);
    RECORD(pthread_rwlock_rdlock(&rwlock));
    RECORD(pthread_rwlock_unlock(&rwlock));
    RECORD_TIMED(CLOCK_REALTIME, 1000, pthread_rwlock_timedwrlock(&rwlock, &deadline));
    RECORD_TIMED(CLOCK_MONOTONIC, 1000,
                 pthread_rwlock_clockwrlock(&rwlock, CLOCK_MONOTONIC, &deadline));
    sem_post(&may_release);
    RECORD(pthread_rwlock_wrlock(&rwlock));
    RECORD(pthread_rwlock_wrlock(&rwlock));
    RECORD(pthread_rwlock_rdlock(&rwlock));
    RECORD(pthread_rwlock_tryrdlock(&rwlock));
    RECORD(pthread_rwlock_unlock(&rwlock));
    join_helper();
    RECORD(pthread_rwlock_destroy(&rwlock));
}

static void lock_for_writing(int)
{
    CHECK(pthread_rwlock_wrlock(&rwlock) == 0 && pthread_rwlock_unlock(&rwlock) == 0);
}

PARITY_TEST(a_preferred_writer_excludes_new_readers)
{
    int result;

    rwlock = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
    RECORD(pthread_rwlock_rdlock(&rwlock));
    run_after_delay(lock_for_writing, 0);
    while ((result = pthread_rwlock_tryrdlock(&rwlock)) == 0) {
        pthread_rwlock_unlock(&rwlock);
        usleep(1000);
    }
    RECORD(result);
    RECORD(pthread_rwlock_unlock(&rwlock));
}

static pthread_spinlock_t spin_lock;

static void hold_spin_lock(int)
{
    CHECK_EQ(pthread_spin_lock(&spin_lock), 0);
    hold_until_released();
    CHECK_EQ(pthread_spin_unlock(&spin_lock), 0);
}

PARITY_TEST(contended_spin_locks)
{
    pthread_spin_init(&spin_lock, PTHREAD_PROCESS_PRIVATE);
    start_holder(hold_spin_lock);
    RECORD(pthread_spin_trylock(&spin_lock));
    sem_post(&may_release);
    RECORD(pthread_spin_lock(&spin_lock));
    RECORD(pthread_spin_unlock(&spin_lock));

    start_holder(hold_spin_lock);
    sem_post(&may_release);
    while (pthread_spin_trylock(&spin_lock) == EBUSY)
        continue;
    RECORD(pthread_spin_unlock(&spin_lock));
}

/* ---- Condition variables ---- */

static pthread_cond_t cond;

static void signal_condition(int is_broadcast)
{
    CHECK_EQ(pthread_mutex_lock(&mutex), 0);
    CHECK_EQ(is_broadcast ? pthread_cond_broadcast(&cond) : pthread_cond_signal(&cond), 0);
    CHECK_EQ(pthread_mutex_unlock(&mutex), 0);
}

static void record_condition_waits(clockid_t clock, int sharing)
{
    const clockid_t other_clock = clock == CLOCK_REALTIME ? CLOCK_MONOTONIC : CLOCK_REALTIME;
    pthread_condattr_t attributes;

    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, clock);
    pthread_condattr_setpshared(&attributes, sharing);
    CHECK(pthread_cond_init(&cond, &attributes) == 0 && init_mutex(PTHREAD_MUTEX_ERRORCHECK, 0));
    RECORD(pthread_cond_signal(&cond));
    RECORD(pthread_mutex_lock(&mutex));
    RECORD(pthread_cond_timedwait(&cond, &mutex, &past_deadline));
    RECORD(pthread_cond_timedwait(&cond, &mutex, &negative_deadline));
    RECORD(pthread_cond_timedwait(&cond, &mutex, &invalid_deadline));
    RECORD(pthread_cond_clockwait(&cond, &mutex, CLOCK_BOOTTIME, &past_deadline));
    RECORD_TIMED(clock, 2000, pthread_cond_timedwait(&cond, &mutex, &deadline));
    RECORD_TIMED(other_clock, 2000, pthread_cond_clockwait(&cond, &mutex, other_clock, &deadline));
    run_after_delay(signal_condition, false);
    RECORD(pthread_cond_wait(&cond, &mutex));
    run_after_delay(signal_condition, true);
    RECORD_TIMED(clock, TEST_TIMEOUT_US, pthread_cond_timedwait(&cond, &mutex, &deadline));
    RECORD(pthread_mutex_unlock(&mutex));
    join_helper();
    RECORD(pthread_cond_destroy(&cond));
    RECORD(pthread_mutex_destroy(&mutex));
}

PARITY_TEST(condition_variables_on_each_clock)
{
    record_condition_waits(CLOCK_REALTIME, PTHREAD_PROCESS_PRIVATE);
    record_condition_waits(CLOCK_MONOTONIC, PTHREAD_PROCESS_PRIVATE);
    record_condition_waits(CLOCK_MONOTONIC, PTHREAD_PROCESS_SHARED);
}

/* ---- Semaphores, barriers, once and join ---- */

static sem_t semaphore;

static void post_semaphore(int)
{
    CHECK_EQ(sem_post(&semaphore), 0);
}

PARITY_TEST(semaphores)
{
    for (int is_shared = 0; is_shared < 2; is_shared++) {
        sem_init(&semaphore, is_shared, 1);
        RECORD(sem_timedwait(&semaphore, &invalid_deadline));
        RECORD(sem_timedwait(&semaphore, &past_deadline));
        RECORD(sem_timedwait(&semaphore, &negative_deadline));
        RECORD(sem_clockwait(&semaphore, CLOCK_BOOTTIME, &past_deadline));
        RECORD_TIMED(CLOCK_REALTIME, 1000, sem_timedwait(&semaphore, &deadline));
        RECORD_TIMED(CLOCK_MONOTONIC, 1000, sem_clockwait(&semaphore, CLOCK_MONOTONIC, &deadline));
        run_after_delay(post_semaphore, 0);
        RECORD(sem_wait(&semaphore));
        join_helper();
        sem_destroy(&semaphore);
    }
}

static pthread_barrier_t barrier;
static int helper_barrier_result;

static void wait_on_barrier(int)
{
    helper_barrier_result = pthread_barrier_wait(&barrier);
}

PARITY_TEST(barriers_have_one_serial_thread_in_each_round)
{
    for (int sharing = PTHREAD_PROCESS_PRIVATE; sharing <= PTHREAD_PROCESS_SHARED; sharing++) {
        pthread_barrierattr_t attributes;

        pthread_barrierattr_init(&attributes);
        pthread_barrierattr_setpshared(&attributes, sharing);
        pthread_barrier_init(&barrier, &attributes, 2);
        for (int round = 0; round < 3; round++) {
            run_after_delay(wait_on_barrier, 0);

            const int result = pthread_barrier_wait(&barrier);

            join_helper();
            CHECK_EQ(result + helper_barrier_result, PTHREAD_BARRIER_SERIAL_THREAD);
        }
        RECORD(pthread_barrier_destroy(&barrier));
    }
}

static pthread_once_t once;
static int once_run_count;

static void initialize_slowly(void)
{
    hold_until_released();
    once_run_count++;
}

static void call_pthread_once(int)
{
    CHECK_EQ(pthread_once(&once, initialize_slowly), 0);
}

PARITY_TEST(once_waits_for_a_routine_that_blocks)
{
    once = PTHREAD_ONCE_INIT;
    once_run_count = 0;
    start_holder(call_pthread_once);
    sem_post(&may_release);
    RECORD(pthread_once(&once, initialize_slowly));
    CHECK_EQ(once_run_count, 1);
}

static void *return_after_post(void *result)
{
    CHECK_EQ(sem_wait(&semaphore), 0);
    return result;
}

PARITY_TEST(joining_an_os_thread)
{
    pthread_t thread;
    void *result;

    sem_init(&semaphore, 0, 0);
    CHECK_EQ(pthread_create(&thread, nullptr, return_after_post, AS_POINTER(42)), 0);
    RECORD(pthread_timedjoin_np(thread, &result, &past_deadline));
    RECORD(pthread_clockjoin_np(thread, &result, CLOCK_BOOTTIME, &past_deadline));
    RECORD_TIMED(CLOCK_MONOTONIC, 1000,
                 pthread_clockjoin_np(thread, &result, CLOCK_MONOTONIC, &deadline));
    if (!is_instrumented()) /* sanitizers abort */
        RECORD(pthread_join(pthread_self(), nullptr));
    run_after_delay(post_semaphore, 0);
    RECORD(pthread_join(thread, &result));
    RECORD((intptr_t)result);
}

/* ---- <threads.h> ---- */

static mtx_t c11_mutex;
static cnd_t c11_cond;

static void hold_c11_mutex(int)
{
    CHECK_EQ(mtx_lock(&c11_mutex), thrd_success);
    hold_until_released();
    CHECK_EQ(mtx_unlock(&c11_mutex), thrd_success);
}

static void signal_c11_condition(int is_broadcast)
{
    CHECK_EQ(mtx_lock(&c11_mutex), thrd_success);
    CHECK_EQ(is_broadcast ? cnd_broadcast(&c11_cond) : cnd_signal(&c11_cond), thrd_success);
    CHECK_EQ(mtx_unlock(&c11_mutex), thrd_success);
}

static int return_negative_after_post(void *)
{
    return (int)(intptr_t)return_after_post(AS_POINTER(-7));
}

static void count_once_run(void)
{
    once_run_count++;
}

PARITY_TEST(c11_threads)
{
    once_flag flag = ONCE_FLAG_INIT;
    thrd_t thread;
    int exit_code;

    mtx_init(&c11_mutex, mtx_timed | mtx_recursive);
    cnd_init(&c11_cond);
    start_holder(hold_c11_mutex);
    RECORD(mtx_trylock(&c11_mutex));
    RECORD_TIMED(CLOCK_REALTIME, 1000, mtx_timedlock(&c11_mutex, &deadline));
    sem_post(&may_release);
    RECORD(mtx_lock(&c11_mutex));
    RECORD_TIMED(CLOCK_REALTIME, 1000, cnd_timedwait(&c11_cond, &c11_mutex, &deadline));
    for (int is_broadcast = 0; is_broadcast < 2; is_broadcast++) {
        run_after_delay(signal_c11_condition, is_broadcast);
        RECORD(cnd_wait(&c11_cond, &c11_mutex));
    }
    RECORD(mtx_unlock(&c11_mutex));

    once_run_count = 0;
    call_once(&flag, count_once_run);
    call_once(&flag, count_once_run);
    CHECK_EQ(once_run_count, 1);
    if (is_under_thread_sanitizer())
        return; /* it does not intercept thrd_create() */
    sem_init(&semaphore, 0, 0);
    CHECK_EQ(thrd_create(&thread, return_negative_after_post, nullptr), thrd_success);
    run_after_delay(post_semaphore, 0);
    RECORD(thrd_join(thread, &exit_code));
    CHECK_EQ(exit_code, -7);
}
