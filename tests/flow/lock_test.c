/* The internal mutex between OS threads. Its sleeps are untimed, so a lost wake-up hangs a test. */
#include "flow.h"
#include "lock.h"

#include <pthread.h>

constexpr int THREAD_COUNT = 4;
constexpr int ITERATION_COUNT = 20000;

static struct st__lock lock;
static int counter;

static void *increment_under_lock(void *)
{
    for (int i = 0; i < ITERATION_COUNT; i++) {
        st__lock(&lock);

        const int previous = counter;

        /* Outlasts the other threads' backoff, so that they wait on the futex. */
        if (i % 200 == 0)
            usleep(50);
        counter = previous + 1;
        st__unlock(&lock);
    }
    return nullptr;
}

BARE_TEST(the_lock_is_exclusive_and_wakes_every_sleeper)
{
    pthread_t threads[THREAD_COUNT];

    st__lock(&lock);
    for (int i = 0; i < THREAD_COUNT; i++)
        OK(pthread_create(&threads[i], nullptr, increment_under_lock, nullptr));
    while (lock.state != ST__CONTENDED)
        usleep(100);
    st__unlock(&lock);
    for (int i = 0; i < THREAD_COUNT; i++)
        OK(pthread_join(threads[i], nullptr));
    CHECK_EQ(counter, THREAD_COUNT * ITERATION_COUNT);
    CHECK_EQ(lock.state, ST__UNLOCKED);
}
