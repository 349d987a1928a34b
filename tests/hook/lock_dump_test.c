/* Thread dumps name the holders of pthread locks and of st_rwlock_t, and mark their deadlocks. */
#include "locks.h"

#include <semaphore.h>
#include <stdio.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_rwlock_t rwlock = PTHREAD_RWLOCK_INITIALIZER;
static pthread_spinlock_t spin_lock;
static st_rwlock_t green_rwlock;

/* Fails unless a dump contains `expected`. */
static void check_dump_contains(const char *expected)
{
    static char text[64 * KIB];
    FILE *const file = tmpfile();

    CHECK(file && st_dump(fileno(file)) == 0);
    CHECK_EQ(fseek(file, 0, SEEK_SET), 0);
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    if (!strstr(text, expected))
        FAIL("\"%s\" is not in the dump:\n%s", expected, text);
}

/* m is the mutex, r and w the rwlock, s the spin lock, and R and W the st_rwlock_t. */
static int acquire_lock(char letter)
{
    switch (letter) {
    case 'm':
        return pthread_mutex_lock(&mutex);
    case 'r':
        return pthread_rwlock_rdlock(&rwlock);
    case 'w':
        return pthread_rwlock_wrlock(&rwlock);
    case 's':
        return pthread_spin_lock(&spin_lock);
    case 'R':
        return st_rwlock_rdlock(green_rwlock, ST_UTIME_NO_TIMEOUT);
    default:
        return st_rwlock_wrlock(green_rwlock, ST_UTIME_NO_TIMEOUT);
    }
}

static void *acquire_locks(void *letters)
{
    for (const char *letter = letters; *letter; letter++) {
        CHECK_EQ(acquire_lock(*letter), 0);
        st_thread_yield();
    }
    return nullptr;
}

/* Each of four threads takes its first lock, and then waits for the next thread's. */
static void check_cycle(const char *const letters[static 4])
{
    st_thread_t threads[4];
    char expected[128];

    CHECK((green_rwlock = st_rwlock_new()) && pthread_spin_init(&spin_lock, 0) == 0);
    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = spawn(acquire_locks, (void *)letters[i]);
    st_thread_yield();
    st_thread_yield();
    check_dump_contains("DEADLOCK of 4 threads");
    snprintf(expected, sizeof expected, "pthread mutex %p held by thread %llu", (void *)&mutex,
             st_thread_id(threads[0]));
    check_dump_contains(expected);
}

HOOKED_TEST(a_dump_marks_a_deadlock_through_writers)
{
    check_cycle((const char *const[]){"mr", "ws", "sR", "Wm"});
}

HOOKED_TEST(a_dump_marks_a_deadlock_through_readers)
{
    check_cycle((const char *const[]){"mw", "rs", "sW", "Rm"});
}

static sem_t acquired, may_release;
static pid_t holder_id;

static void *hold_mutex(void *)
{
    holder_id = gettid();
    CHECK(pthread_mutex_lock(&mutex) == 0 && sem_post(&acquired) == 0);
    CHECK(sem_wait(&may_release) == 0 && pthread_mutex_unlock(&mutex) == 0);
    return nullptr;
}

HOOKED_TEST(a_dump_names_the_os_thread_that_holds_a_mutex)
{
    pthread_t holder;
    char expected[128];

    CHECK(sem_init(&acquired, 0, 0) == 0 && sem_init(&may_release, 0, 0) == 0);
    CHECK(pthread_create(&holder, nullptr, hold_mutex, nullptr) == 0 && sem_wait(&acquired) == 0);

    st_thread_t waiter = spawn_and_run(acquire_locks, "m");

    snprintf(expected, sizeof expected, "%p held by OS thread %d", (void *)&mutex, holder_id);
    check_dump_contains(expected);
    CHECK(sem_post(&may_release) == 0 && pthread_join(holder, nullptr) == 0 && join(waiter) == 0);
}
