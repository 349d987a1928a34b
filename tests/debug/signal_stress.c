/* Creates and joins threads while an OS thread sends signals, each after the last was handled. */
#include <pthread.h>
#include <signal.h>
#include <st.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIGNAL_COUNT = 300, TIMEOUT_S = 20 };

static atomic_int handled_count;
static pthread_t vp_thread;

static void count_signal(int number)
{
    handled_count += number == SIGUSR1;
}

static void *send_signals(void *unused)
{
    for (int sent = 1; sent <= SIGNAL_COUNT; sent++) {
        const time_t deadline = time(nullptr) + TIMEOUT_S;

        for (pthread_kill(vp_thread, SIGUSR1); handled_count < sent; usleep(100)) {
            if (time(nullptr) > deadline) {
                fprintf(stderr, "signal %d is lost\n", sent);
                _exit(EXIT_FAILURE);
            }
        }
    }
    return unused;
}

static void *compute(void *unused)
{
    for (volatile int steps = 0; steps < 20000; steps++)
        continue;
    return unused;
}

int main(void)
{
    pthread_t sender;

    vp_thread = pthread_self();
    signal(SIGUSR1, count_signal);
    if (st_init() < 0 || pthread_create(&sender, nullptr, send_signals, nullptr) != 0)
        return EXIT_FAILURE;
    while (handled_count < SIGNAL_COUNT)
        st_thread_join(st_thread_create(compute, nullptr, 1, 0), nullptr);
    return pthread_join(sender, nullptr);
}
