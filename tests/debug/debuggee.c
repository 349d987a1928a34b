/*
 * The program that gdb and the sanitizers examine: `debuggee SCENARIO`. Most have a deliberate bug.
 */
#include "borrowed_stack.h"

#include <execinfo.h>
#include <pthread.h>
#include <semaphore.h>
#include <st_flow.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static st_cond_t unsignalled_cond;
static void *volatile sink;

static st_thread_t spawn_and_run(const char *name, void *(*start)(void *arg), void *arg)
{
    st_thread_t thread = st_thread_create(start, arg, 1, 0);

    st_thread_setname(thread, name);
    st_thread_yield();
    return thread;
}

KEEP_FRAME static void wait_forever(void)
{
    st_cond_wait(unsignalled_cond);
    PREVENT_TAIL_CALL;
}

KEEP_FRAME static void *idle_thread(void *arg)
{
    wait_forever();
    PREVENT_TAIL_CALL;
    return arg;
}

static void add_idle_threads(int count)
{
    for (int i = 0; i < count; i++)
        spawn_and_run("idle_thread", idle_thread, nullptr);
}

/* ---- For gdb ---- */

KEEP_FRAME static void *read_request(void *netfd)
{
    char request[16] = "marker";

    st_read(netfd, request, sizeof request, ST_UTIME_NO_TIMEOUT);
    return nullptr;
}

KEEP_FRAME static void *lock_and_wait(void *lock)
{
    st_mutex_lock(lock);
    return idle_thread(nullptr);
}

KEEP_FRAME static void *call_generator(void *arg)
{
    call_on_borrowed_stack(idle_thread, arg);
    PREVENT_TAIL_CALL;
    return nullptr;
}

static void *run_second_vp(void *ready)
{
    st_init();
    st_thread_setname(st_thread_self(), "remote");
    sem_post(ready);
    st_sleep(-1);
    return nullptr;
}

KEEP_FRAME static void *abort_if_null(void *arg)
{
    if (!arg)
        abort();
    return arg;
}

static void park_threads_and_abort(void)
{
    static sem_t ready;
    st_mutex_t lock = st_mutex_new();
    pthread_t os_thread;
    int pipe_fds[2];

    if (pipe(pipe_fds) < 0 || dup2(pipe_fds[0], 42) < 0)
        abort();
    spawn_and_run("reader", read_request, st_netfd_open(42));
    spawn_and_run("holder", lock_and_wait, lock);
    spawn_and_run("locker", lock_and_wait, lock);
    spawn_and_run("generator", call_generator, nullptr);
    spawn_and_run("zombie", abort_if_null, "not");
    add_idle_threads(getenv("MANY_THREADS") ? 300 : 0);
    sem_init(&ready, 0, 0);
    pthread_create(&os_thread, nullptr, run_second_vp, &ready);
    sem_wait(&ready);
    st_thread_join(st_thread_create(abort_if_null, nullptr, 1, 0), nullptr);
}

static void *receive(void *chan)
{
    st_chan_recv(chan, nullptr, ST_UTIME_NO_TIMEOUT);
    return nullptr;
}

static void *select_twice(void *chan)
{
    struct st_case cases[] = {{.op = ST_RECV, .chan = chan}, {.op = ST_RECV, .chan = chan}};

    st_select(cases, 2, ST_UTIME_NO_TIMEOUT);
    return nullptr;
}

static void share_channel_queue(void)
{
    st_chan_t chan = st_chan_new(0, 0, 0);

    spawn_and_run("first", receive, chan);
    spawn_and_run("selector", select_twice, chan);
    spawn_and_run("last", receive, chan);
    abort();
}

KEEP_FRAME static void *print_backtrace(void *arg)
{
    void *frames[32];

    printf("%d frames\n", backtrace(frames, 32));
    return arg;
}

static void run_backtrace(void)
{
    spawn_and_run("tracer", print_backtrace, nullptr);
}

/* ---- Faults ---- */

KEEP_FRAME static char *open_session(void)
{
    char *const session = calloc(1, 40);

    PREVENT_TAIL_CALL;
    return session;
}

KEEP_FRAME static void *close_session(void *session)
{
    free(session);
    PREVENT_TAIL_CALL;
    return nullptr;
}

KEEP_FRAME static void write_byte(volatile char *byte)
{
    *byte = 1;
}

KEEP_FRAME static void *serve_session(void *arg)
{
    char *const session = open_session();

    spawn_and_run("closer", close_session, session);
    write_byte(session); /* NOLINT(clang-analyzer-unix.Malloc) */
    PREVENT_TAIL_CALL;
    return arg;
}

static void use_after_free(void)
{
    add_idle_threads(3);
    st_thread_join(spawn_and_run("server", serve_session, nullptr), nullptr);
}

KEEP_FRAME static void *overrun_after_a_wait(void *size)
{
    char line[24];

    st_usleep(1);
    write_byte(line + (intptr_t)size);
    return nullptr;
}

static void overrun(void)
{
    st_thread_join(spawn_and_run("overrunner", overrun_after_a_wait, (void *)24), nullptr);
}

/* Overwrites the registers and dead frames in which a lost pointer may linger. */
KEEP_FRAME static void clear_stale_pointers(void)
{
    for (int i = 0; i < 4; i++)
        free(sink = calloc(1, 1));
    explicit_bzero(__builtin_alloca(8192), 8192);
}

KEEP_FRAME static void leak_block(size_t size)
{
    sink = malloc(size);
    sink = nullptr;
}

KEEP_FRAME static void *leak_and_exit(void *arg)
{
    leak_block(1001);
    return arg;
}

KEEP_FRAME static void *leak_and_wait(void *arg)
{
    leak_block(1002);
    clear_stale_pointers();
    return idle_thread(arg);
}

KEEP_FRAME static void *return_a_block(void *)
{
    return malloc(1003);
}

KEEP_FRAME static void *ignore_argument(void *)
{
    return nullptr;
}

KEEP_FRAME static void leak_four_blocks(void)
{
    st_thread_t threads[] = {spawn_and_run("", leak_and_exit, nullptr),
                             spawn_and_run("", return_a_block, nullptr)};

    spawn_and_run("", leak_and_wait, nullptr);
    st_thread_create(ignore_argument, malloc(1004), 0, 0);
    st_thread_yield();
    st_thread_join(threads[0], nullptr);
    st_thread_join(threads[1], nullptr);
}

static void leak(void)
{
    leak_four_blocks();
    clear_stale_pointers();
}

static char shared_byte;

KEEP_FRAME static void *write_shared_byte(void *arg)
{
    st_usleep(1);
    write_byte(&shared_byte);
    PREVENT_TAIL_CALL;
    return arg;
}

static void *race_from_another_vp(void *arg)
{
    st_init();
    st_thread_join(spawn_and_run("right", write_shared_byte, nullptr), nullptr);
    return arg;
}

static void race(void)
{
    pthread_t os_thread;

    add_idle_threads(50);
    pthread_create(&os_thread, nullptr, race_from_another_vp, nullptr);
    usleep(50000); /* ThreadSanitizer can miss accesses that come at the same instant */
    st_thread_join(spawn_and_run("left", write_shared_byte, nullptr), nullptr);
    pthread_join(os_thread, nullptr);
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(void);
    } scenarios[] = {{"hang", park_threads_and_abort},
                     {"trace", run_backtrace},
                     {"use-after-free", use_after_free},
                     {"overrun", overrun},
                     {"leak", leak},
                     {"race", race},
                     {"queue", share_channel_queue}};

    if (argc != 2 || st_init() < 0 || !(unsignalled_cond = st_cond_new()))
        return 2;
    for (size_t i = 0; i < sizeof scenarios / sizeof *scenarios; i++)
        if (strcmp(argv[1], scenarios[i].name) == 0)
            scenarios[i].run();
    return 0;
}
