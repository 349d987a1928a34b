/*
 * Prints how many nanoseconds a hooked call costs beyond libc's own, on a socket that is ready.
 *
 *   calls green|outside read|recv|readv|recvmsg|poll|select|epoll|mutex
 *   calls floor recv|recvmsg      the same for a wrapper that only checks the result
 */
#include "../bench.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <pthread.h>
#include <st_hook.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* The overhead is far smaller than the noise, so hooked and libc batches alternate. */
enum { BATCH_SIZE = 128, SAMPLE_COUNT = 1501, MESSAGE_SIZE = 64 };

struct calls {
    typeof(read) *read;
    typeof(write) *write;
    typeof(recv) *recv;
    typeof(send) *send;
    typeof(readv) *readv;
    typeof(writev) *writev;
    typeof(recvmsg) *recvmsg;
    typeof(sendmsg) *sendmsg;
    typeof(poll) *poll;
    typeof(select) *select;
    typeof(epoll_wait) *epoll_wait;
    typeof(pthread_mutex_lock) *pthread_mutex_lock, *pthread_mutex_unlock;
};

#define RESOLVE(library, name) .name = (typeof(name) *)dlsym(library, #name)

static struct calls resolve_calls(void *library)
{
    return (struct calls){
        RESOLVE(library, read),
        RESOLVE(library, write),
        RESOLVE(library, recv),
        RESOLVE(library, send),
        RESOLVE(library, readv),
        RESOLVE(library, writev),
        RESOLVE(library, recvmsg),
        RESOLVE(library, sendmsg),
        RESOLVE(library, poll),
        RESOLVE(library, select),
        RESOLVE(library, epoll_wait),
        RESOLVE(library, pthread_mutex_lock),
        RESOLVE(library, pthread_mutex_unlock),
    };
}

static struct calls libc_calls;

/* The lower bound for a hook: a wrapper whose return, after a system call, is mispredicted. */
#define WRAPPER(name, parameters, arguments)                                                       \
    static ssize_t wrapped_##name parameters                                                       \
    {                                                                                              \
        const ssize_t byte_count = libc_calls.name arguments;                                      \
        REQUIRE(byte_count >= 0);                                                                  \
        return byte_count;                                                                         \
    }

WRAPPER(recv, (int fd, void *buffer, size_t size, int flags), (fd, buffer, size, flags))
WRAPPER(send, (int fd, const void *buffer, size_t size, int flags), (fd, buffer, size, flags))
WRAPPER(recvmsg, (int fd, struct msghdr *header, int flags), (fd, header, flags))
WRAPPER(sendmsg, (int fd, const struct msghdr *header, int flags), (fd, header, flags))

static int fds[2], epoll;
static char message[MESSAGE_SIZE];

/* Each workload makes two calls. */

static void write_and_read(const struct calls *calls)
{
    REQUIRE(calls->write(fds[1], message, MESSAGE_SIZE) == MESSAGE_SIZE);
    REQUIRE(calls->read(fds[0], message, MESSAGE_SIZE) == MESSAGE_SIZE);
}

static void send_and_recv(const struct calls *calls)
{
    REQUIRE(calls->send(fds[1], message, MESSAGE_SIZE, 0) == MESSAGE_SIZE);
    REQUIRE(calls->recv(fds[0], message, MESSAGE_SIZE, 0) == MESSAGE_SIZE);
}

static void writev_and_readv(const struct calls *calls)
{
    const struct iovec iov[] = {{message, 8}, {message + 8, MESSAGE_SIZE - 8}};

    REQUIRE(calls->writev(fds[1], iov, 2) == MESSAGE_SIZE);
    REQUIRE(calls->readv(fds[0], iov, 2) == MESSAGE_SIZE);
}

static void sendmsg_and_recvmsg(const struct calls *calls)
{
    struct msghdr header = {.msg_iov = &(struct iovec){message, MESSAGE_SIZE}, .msg_iovlen = 1};

    REQUIRE(calls->sendmsg(fds[1], &header, 0) == MESSAGE_SIZE);
    REQUIRE(calls->recvmsg(fds[0], &header, 0) == MESSAGE_SIZE);
}

static void poll_both(const struct calls *calls)
{
    for (int i = 0; i < 2; i++)
        REQUIRE(calls->poll(&(struct pollfd){fds[i], POLLOUT, 0}, 1, 1000) == 1);
}

static void select_both(const struct calls *calls)
{
    for (int i = 0; i < 2; i++) {
        fd_set writable;

        FD_ZERO(&writable);
        FD_SET(fds[i], &writable);
        REQUIRE(calls->select(fds[i] + 1, nullptr, &writable, nullptr, &(struct timeval){1, 0}) ==
                1);
    }
}

static void epoll_twice(const struct calls *calls)
{
    for (int i = 0; i < 2; i++)
        REQUIRE(calls->epoll_wait(epoll, &(struct epoll_event){0}, 1, 1000) == 1);
}

static void lock_and_unlock(const struct calls *calls)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

    REQUIRE(calls->pthread_mutex_lock(&mutex) == 0 && calls->pthread_mutex_unlock(&mutex) == 0);
}

static double measure_call_ns(void (*workload)(const struct calls *), const struct calls *calls)
{
    const double start = bench_read_clock(CLOCK_MONOTONIC);

    for (int i = 0; i < BATCH_SIZE; i++)
        workload(calls);
    return (bench_read_clock(CLOCK_MONOTONIC) - start) / (2 * BATCH_SIZE);
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(const struct calls *);
    } workloads[] = {{"read", write_and_read},    {"recv", send_and_recv},
                     {"readv", writev_and_readv}, {"recvmsg", sendmsg_and_recvmsg},
                     {"poll", poll_both},         {"select", select_both},
                     {"epoll", epoll_twice},      {"mutex", lock_and_unlock}};
    static double overhead_ns[SAMPLE_COUNT];
    struct calls hooked = resolve_calls(RTLD_DEFAULT);
    void (*workload)(const struct calls *) = nullptr;

    libc_calls = resolve_calls(dlopen(LIBC_SO, RTLD_NOW));
    REQUIRE(argc == 3 && hooked.read != libc_calls.read);
    for (size_t i = 0; i < sizeof workloads / sizeof *workloads; i++)
        if (strcmp(argv[2], workloads[i].name) == 0)
            workload = workloads[i].run;
    REQUIRE(workload && socketpair(AF_UNIX, SOCK_STREAM, 0, fds) == 0);
    REQUIRE((epoll = epoll_create1(0)) >= 0);
    REQUIRE(epoll_ctl(epoll, EPOLL_CTL_ADD, fds[0], &(struct epoll_event){.events = EPOLLOUT}) ==
            0);
    if (strcmp(argv[1], "green") == 0)
        REQUIRE(st_init() == 0 && st_hook_enable(1) == 0);
    if (strcmp(argv[1], "floor") == 0) {
        hooked.recv = wrapped_recv;
        hooked.send = wrapped_send;
        hooked.recvmsg = wrapped_recvmsg;
        hooked.sendmsg = wrapped_sendmsg;
    }

    for (int i = 0; i < SAMPLE_COUNT; i++) {
        overhead_ns[i] = measure_call_ns(workload, &hooked);
        overhead_ns[i] -= measure_call_ns(workload, &libc_calls);
    }
    qsort(overhead_ns, SAMPLE_COUNT, sizeof *overhead_ns, compare_doubles);
    bench_report(overhead_ns[SAMPLE_COUNT / 2] > 0 ? overhead_ns[SAMPLE_COUNT / 2]
                                                   : 0); /* reports are unsigned */
}
