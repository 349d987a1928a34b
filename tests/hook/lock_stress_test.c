/* Green threads of two VPs and plain pthreads share every synchronization primitive. */
#include "locks.h"

#include <semaphore.h>
#include <stdatomic.h>

enum : int {
    VP_COUNT = 2,
    THREADS_PER_VP = 4,
    PTHREAD_COUNT = 2,
    WORKER_COUNT = VP_COUNT * THREADS_PER_VP + PTHREAD_COUNT,
    ROUND_COUNT = 12,
    STEPS_PER_ROUND = 40,
    MUTEX_COUNT = 4,
    PERMIT_COUNT = 2,
};

/* Not atomic: a failure of mutual exclusion loses an update, and ThreadSanitizer reports it. */
struct counter {
    long value;
    atomic_long expected;
};

static pthread_mutex_t mutexes[MUTEX_COUNT] = {
    PTHREAD_MUTEX_INITIALIZER,
    PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP,
    PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP, /* the last is robust and process-shared */
};
static pthread_rwlock_t rwlocks[] = {PTHREAD_RWLOCK_INITIALIZER,
                                     PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP};
static pthread_spinlock_t spin_lock;
static struct counter mutex_counters[MUTEX_COUNT], rwlock_counters[COUNT(rwlocks)], spin_counter;

static pthread_mutex_t token_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t token_available = PTHREAD_COND_INITIALIZER;
static int token_count = PERMIT_COUNT;
static sem_t semaphore;
static atomic_int permit_holder_count;

static pthread_barrier_t barrier;
static atomic_int serial_count;
static pthread_once_t once;
static int once_run_count;

static uint64_t base_seed;

/* Sometimes parks or sleeps. */
static void pause_randomly(uint64_t *seed)
{
    const uint64_t choice = get_random_below(seed, 8);

    if (choice == 0)
        usleep((useconds_t)get_random_below(seed, 200));
    else if (choice == 1)
        st_thread_yield();
}

static void increment_slowly(struct counter *counter, uint64_t *seed)
{
    const long value = counter->value;

    pause_randomly(seed);
    counter->value = value + 1;
    atomic_fetch_add_explicit(&counter->expected, 1, memory_order_relaxed);
}

static struct timespec get_random_deadline(uint64_t *seed)
{
    return get_deadline(CLOCK_REALTIME, (int64_t)get_random_below(seed, 300));
}

/* Returns true for 0, and false for `allowed_error`. */
static bool check_result(int result, int allowed_error)
{
    if (result != 0)
        CHECK_EQ(result, allowed_error);
    return result == 0;
}

/* Locks the mutex at `index`, and sometimes a later one as well. */
static void use_mutex_at(int index, uint64_t *seed)
{
    pthread_mutex_t *const mutex = &mutexes[index];
    const struct timespec deadline = get_random_deadline(seed);
    const uint64_t choice = get_random_below(seed, 4);
    const bool is_locked = choice == 0 ? check_result(pthread_mutex_trylock(mutex), EBUSY)
                           : choice == 1
                               ? check_result(pthread_mutex_timedlock(mutex, &deadline), ETIMEDOUT)
                               : check_result(pthread_mutex_lock(mutex), 0);

    if (!is_locked)
        return;
    if (index == 1)
        CHECK(pthread_mutex_lock(mutex) == 0 && pthread_mutex_unlock(mutex) == 0);
    increment_slowly(&mutex_counters[index], seed);
    if (index + 1 < MUTEX_COUNT && get_random_below(seed, 3) == 0)
        use_mutex_at(index + 1, seed);
    CHECK_EQ(pthread_mutex_unlock(mutex), 0);
}

static void use_mutex(uint64_t *seed)
{
    use_mutex_at((int)get_random_below(seed, MUTEX_COUNT), seed);
}

static void use_rwlock(uint64_t *seed)
{
    const uint64_t index = get_random_below(seed, COUNT(rwlocks));
    pthread_rwlock_t *const lock = &rwlocks[index];
    const struct timespec deadline = get_random_deadline(seed);
    const bool is_writer = get_random_below(seed, 2), is_timed = get_random_below(seed, 3) == 0;
    const int result = is_timed ? (is_writer ? pthread_rwlock_timedwrlock
                                             : pthread_rwlock_timedrdlock)(lock, &deadline)
                                : (is_writer ? pthread_rwlock_wrlock : pthread_rwlock_rdlock)(lock);

    if (!check_result(result, is_timed ? ETIMEDOUT : 0))
        return;
    if (is_writer) {
        increment_slowly(&rwlock_counters[index], seed);
    } else {
        const long value = rwlock_counters[index].value;

        pause_randomly(seed);
        CHECK_EQ(rwlock_counters[index].value, value);
    }
    CHECK_EQ(pthread_rwlock_unlock(lock), 0);
}

static void use_spin_lock(uint64_t *seed)
{
    CHECK_EQ(pthread_spin_lock(&spin_lock), 0);
    increment_slowly(&spin_counter, seed);
    CHECK_EQ(pthread_spin_unlock(&spin_lock), 0);
}

static void use_condition(uint64_t *seed)
{
    CHECK_EQ(pthread_mutex_lock(&token_mutex), 0);
    while (token_count == 0) {
        const struct timespec deadline = get_random_deadline(seed);

        if (get_random_below(seed, 2))
            CHECK_EQ(pthread_cond_wait(&token_available, &token_mutex), 0);
        else
            check_result(pthread_cond_timedwait(&token_available, &token_mutex, &deadline),
                         ETIMEDOUT);
    }
    token_count--;
    CHECK_EQ(pthread_mutex_unlock(&token_mutex), 0);
    usleep(1);
    CHECK_EQ(pthread_mutex_lock(&token_mutex), 0);
    CHECK_OP(++token_count, <=, PERMIT_COUNT);
    CHECK_EQ(pthread_mutex_unlock(&token_mutex), 0);
    CHECK_EQ((get_random_below(seed, 8) ? pthread_cond_signal
                                        : pthread_cond_broadcast)(&token_available),
             0);
}

static void use_semaphore(uint64_t *seed)
{
    const struct timespec deadline = get_random_deadline(seed);

    if (get_random_below(seed, 2))
        CHECK_EQ(sem_wait(&semaphore), 0);
    else if (!check_result(sem_timedwait(&semaphore, &deadline) == 0 ? 0 : errno, ETIMEDOUT))
        return;
    CHECK_OP(atomic_fetch_add_explicit(&permit_holder_count, 1, memory_order_relaxed), <,
             PERMIT_COUNT);
    usleep(1);
    atomic_fetch_sub_explicit(&permit_holder_count, 1, memory_order_relaxed);
    CHECK_EQ(sem_post(&semaphore), 0);
}

static void *use_mutex_on_os_thread(void *seed)
{
    use_mutex(seed);
    return seed;
}

static void use_join(uint64_t *seed)
{
    pthread_t thread;
    void *result;

    CHECK_EQ(pthread_create(&thread, nullptr, use_mutex_on_os_thread, seed), 0);
    CHECK(pthread_join(thread, &result) == 0 && result == seed);
}

static void run_once_routine(void)
{
    usleep(2000);
    once_run_count++;
}

/* Returns true in one worker. */
static bool wait_for_all_workers(void)
{
    return !check_result(pthread_barrier_wait(&barrier), PTHREAD_BARRIER_SERIAL_THREAD);
}

static void *run_worker(void *index)
{
    static void (*const steps[])(uint64_t *) = {use_mutex,     use_mutex,     use_rwlock,
                                                use_spin_lock, use_condition, use_semaphore};
    uint64_t seed = base_seed + (uintptr_t)index;

    for (int round = 0; round < ROUND_COUNT; round++) {
        CHECK_EQ(pthread_once(&once, run_once_routine), 0);
        CHECK_EQ(once_run_count, round + 1);
        for (int i = 0; i < STEPS_PER_ROUND; i++)
            steps[get_random_below(&seed, COUNT(steps))](&seed);
        use_join(&seed);
        if (wait_for_all_workers())
            once = PTHREAD_ONCE_INIT;
        serial_count += wait_for_all_workers();
    }
    return nullptr;
}

static void *run_vp(void *first_index)
{
    st_thread_t threads[THREADS_PER_VP];

    CHECK(st_init() == 0 && st_hook_enable(1) == 0);
    for (int i = 0; i < THREADS_PER_VP; i++)
        threads[i] = spawn(run_worker, AS_POINTER((intptr_t)first_index + i));
    for (int i = 0; i < THREADS_PER_VP; i++)
        join(threads[i]);
    st_destroy();
    return nullptr;
}

static void check_counters(const struct counter *counters, int count)
{
    for (int i = 0; i < count; i++) {
        CHECK_OP(counters[i].value, >, 0);
        CHECK_EQ(counters[i].value, counters[i].expected);
    }
}

/* The environment variable SEED selects another sequence of operations. */
BARE_TEST(two_vps_and_pthreads_share_every_primitive)
{
    const char *const seed_text = getenv("SEED");
    pthread_t threads[VP_COUNT + PTHREAD_COUNT];
    pthread_mutexattr_t attributes;

    base_seed = 1 + WORKER_COUNT * (seed_text ? strtoull(seed_text, nullptr, 10) : 0);
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    if (has_robust_futexes())
        pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    CHECK_EQ(pthread_mutex_init(&mutexes[MUTEX_COUNT - 1], &attributes), 0);
    CHECK_EQ(pthread_spin_init(&spin_lock, PTHREAD_PROCESS_PRIVATE), 0);
    CHECK_EQ(sem_init(&semaphore, 0, PERMIT_COUNT), 0);
    CHECK_EQ(pthread_barrier_init(&barrier, nullptr, WORKER_COUNT), 0);

    for (int i = 0, index = 0; i < COUNT(threads); i++) {
        CHECK_EQ(pthread_create(&threads[i], nullptr, i < VP_COUNT ? run_vp : run_worker,
                                AS_POINTER(index)),
                 0);
        index += i < VP_COUNT ? THREADS_PER_VP : 1;
    }
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(pthread_join(threads[i], nullptr), 0);

    check_counters(mutex_counters, MUTEX_COUNT);
    check_counters(rwlock_counters, COUNT(rwlocks));
    check_counters(&spin_counter, 1);
    CHECK_EQ(token_count, PERMIT_COUNT);
    CHECK_EQ(serial_count, ROUND_COUNT);
    CHECK_EQ(pthread_barrier_destroy(&barrier), 0);
}
