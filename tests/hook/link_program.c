/*
 * For link_test.sh. Prints "parked" if each call that has a fortified form waited for another
 * thread, or "refused". Given a call's name, it makes that one overrun its buffer.
 */
#include <err.h>
#include <pthread.h>
#include <st_hook.h>
#include <stdio.h>
#include <string.h>

static int fds[2];
static const char *overflowing_call = "";

/* This runs before any constructor, as an allocator's calls can. */
static void call_early(void)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

    if (pthread_mutex_lock(&mutex) || pthread_mutex_unlock(&mutex) || usleep(1))
        err(1, "an early call");
}

__attribute__((section(".preinit_array"),
               used)) static void (*const preinit_entry)(void) = call_early;

static void *write_two_bytes(void *unused)
{
    return write(fds[1], "xy", 2) == 2 ? unused : nullptr;
}

/* Schedules a write of two bytes. Returns the item count for `call`: 2 overflows its buffer. */
static size_t prepare_call(const char *call)
{
    char leftover[2];

    recv(fds[0], leftover, sizeof leftover, MSG_DONTWAIT);
    st_thread_create(write_two_bytes, nullptr, 0, 0);
    return strcmp(call, overflowing_call) == 0 ? 2 : 1;
}

int main(int argc, char **argv)
{
    char byte[1];

    if (argc > 1)
        overflowing_call = argv[1];
    if (st_init() < 0 || socketpair(AF_UNIX, SOCK_STREAM, 0, fds) < 0)
        err(1, "cannot start");
    if (st_hook_enable(1) < 0)
        return puts(errno == ENOTSUP ? "refused" : "failed") < 0;

    struct pollfd poll_fds[1] = {{fds[0], POLLIN, 0}};

    if (read(fds[0], byte, prepare_call("read")) > 0 &&
        recv(fds[0], byte, prepare_call("recv"), 0) > 0 &&
        recvfrom(fds[0], byte, prepare_call("recvfrom"), 0, nullptr, nullptr) > 0 &&
        poll(poll_fds, prepare_call("poll"), -1) > 0 &&
        ppoll(poll_fds, prepare_call("ppoll"), nullptr, nullptr) > 0)
        puts("parked");
    return 0;
}
