/* An echo server as it would be written for pthreads: blocking sockets, and libc's calls. */
#include "../bench.h"

#include <st_hook.h>
#include <stdint.h>
#include <sys/ioctl.h>

static void *serve_client(void *arg)
{
    const int client = (int)(intptr_t)arg;
    char buffer[2048];
    ssize_t size;

    while ((size = read(client, buffer, sizeof buffer)) > 0)
        if (write(client, buffer, (size_t)size) < 0)
            break;
    close(client);
    return nullptr;
}

int main(void)
{
    REQUIRE(st_init() == 0 && st_hook_enable(1) == 0);

    const int listener = bench_listen();

    REQUIRE(ioctl(listener, FIONBIO, &(int){0}) == 0);
    for (;;) {
        const intptr_t client = accept(listener, nullptr, nullptr);

        REQUIRE(client >= 0 && st_thread_create(serve_client, (void *)client, 0, 0));
    }
}
