/* Blocking hiredis clients on an OS thread each. */
#include "redis.h"

#include <pthread.h>

/*
 * All threads and main() wait here three times: after start, after the clock read, and when done.
 */
static pthread_barrier_t barrier;

static void *run_client(void *client)
{
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    make_requests(client);
    pthread_barrier_wait(&barrier);
    pause(); /* excludes thread exit from the measurement */
    return nullptr;
}

int main(void)
{
    connect_clients();
    REQUIRE(pthread_barrier_init(&barrier, nullptr, CLIENT_COUNT + 1) == 0);
    for (int i = 0; i < CLIENT_COUNT; i++)
        REQUIRE(pthread_create(&(pthread_t){0}, nullptr, run_client, clients[i]) == 0);
    pthread_barrier_wait(&barrier);

    const double start = get_cpu_ns_per_request();

    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    bench_report(get_cpu_ns_per_request() - start);
}
