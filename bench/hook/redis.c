/* Blocking hiredis clients on State Threads. */
#include "redis.h"

#include <st_hook.h>

int main(void)
{
    static st_thread_t threads[CLIENT_COUNT];

    connect_clients();
    REQUIRE(st_init() == 0 && st_hook_enable(1) == 0);
    for (int i = 0; i < CLIENT_COUNT; i++)
        REQUIRE(threads[i] = st_thread_create(make_requests, clients[i], 1, 0));

    const double start = get_cpu_ns_per_request();

    for (int i = 0; i < CLIENT_COUNT; i++)
        REQUIRE(st_thread_join(threads[i], nullptr) == 0);
    bench_report(get_cpu_ns_per_request() - start);
}
