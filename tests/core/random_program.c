/*
 * Runs seeded random programs and prints every call with its result, for comparison between
 * implementations of State Threads. It therefore uses nothing but ST 1.9's interface.
 *
 *   random_program FIRST_SEED COUNT
 *
 * The programs avoid only this library's deliberate differences from ST 1.9:
 *
 *   - A thread that st_cond_signal() woke is not interrupted while the condition has another
 *     waiter. ST 1.9 loses the signal, where this library passes it on.
 *   - A thread unlocks its mutexes before it exits. In ST 1.9 a later thread may inherit them.
 */
#include <st.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_THREAD_COUNT = 24, COND_COUNT = 3, MUTEX_COUNT = 3, KEY_COUNT = 2, STEP_COUNT = 150 };

static struct thread {
    st_thread_t handle; /* nullptr once it is no longer valid */
    bool joinable;
    const void *awaited; /* the condition, mutex or struct thread that its present call is about */
    int sequence_number; /* when it made that call */
    enum { NOT_WOKEN, SIGNALLED, BROADCAST, INTERRUPTED } woken;
} threads[MAX_THREAD_COUNT];

static st_cond_t conds[COND_COUNT];
static st_mutex_t mutexes[MUTEX_COUNT];
static int keys[KEY_COUNT];
static int thread_count, step_count, event_count;
static uint64_t seed;

static int get_random_below(int bound)
{
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (int)((seed >> 33) % (unsigned)bound);
}

/* The primordial thread is -1. */
static int get_self_index(void)
{
    for (int i = 0; i < thread_count; i++)
        if (threads[i].handle == st_thread_self())
            return i;
    return -1;
}

/* Prints a call, and returns its result: -errno for a failure. */
static int trace_call(const char *call, int object, int returned)
{
    const int result = returned == -1 ? -errno : returned;

    printf("%d: %s %d = %d\n", get_self_index(), call, object, result);
    event_count++;
    return result;
}

static void trace_destructor(void *value)
{
    printf("destructor %d\n", (int)(intptr_t)value);
}

static void begin_wait(struct thread *self, const void *awaited)
{
    self->awaited = awaited;
    self->sequence_number = step_count;
    self->woken = NOT_WOKEN;
}

/* Returns the thread that has waited longest for the object and is not yet woken, if any. */
static struct thread *find_first_waiter(const void *object)
{
    struct thread *first = nullptr;

    for (struct thread *thread = threads; thread < threads + thread_count; thread++)
        if (thread->awaited == object && !thread->woken &&
            (!first || thread->sequence_number < first->sequence_number))
            first = thread;
    return first;
}

static bool mark_first_waiter(const void *object, bool is_broadcast)
{
    struct thread *const first = find_first_waiter(object);

    if (first)
        first->woken = is_broadcast ? BROADCAST : SIGNALLED;
    return first;
}

static void *run_thread(void *arg);

static void create_thread(void)
{
    if (thread_count == MAX_THREAD_COUNT)
        return;
    struct thread *const thread = &threads[thread_count++];
    *thread = (struct thread){.joinable = get_random_below(3) != 0};
    thread->handle = st_thread_create(run_thread, thread, thread->joinable, 0);
    trace_call("create", thread_count - 1, thread->handle ? thread->joinable : -1);
}

static void join_thread(int number)
{
    void *result;
    const int returned = st_thread_join(threads[number].handle, &result);

    if (returned == 0)
        threads[number].handle = nullptr;
    trace_call("join", number, returned == 0 ? (int)(intptr_t)result : -1);
}

static void interrupt_thread(int number)
{
    struct thread *const thread = &threads[number];

    if (!thread->handle ||
        (thread->awaited && thread->woken == SIGNALLED && find_first_waiter(thread->awaited)))
        return;
    thread->woken = INTERRUPTED;
    st_thread_interrupt(thread->handle);
    trace_call("interrupt", number, 0);
}

static void broadcast_cond(int cond_index)
{
    while (mark_first_waiter(&conds[cond_index], true))
        continue;
    trace_call("broadcast", cond_index, st_cond_broadcast(conds[cond_index]));
}

static void use_cond(struct thread *self, int cond_index)
{
    const int choice = get_random_below(10);

    if (choice < 4) {
        begin_wait(self, &conds[cond_index]);
        trace_call("wait", cond_index,
                   choice ? st_cond_wait(conds[cond_index])
                          : st_cond_timedwait(conds[cond_index], 3600000000));
    } else if (choice < 8) {
        mark_first_waiter(&conds[cond_index], false);
        trace_call("signal", cond_index, st_cond_signal(conds[cond_index]));
    } else if (choice < 9) {
        broadcast_cond(cond_index);
    } else if (trace_call("destroy cond", cond_index, st_cond_destroy(conds[cond_index])) == 0) {
        conds[cond_index] = st_cond_new();
    }
}

static void use_mutex(struct thread *self, int mutex_index)
{
    const int choice = get_random_below(10);

    if (choice < 4) {
        begin_wait(self, &mutexes[mutex_index]);
        trace_call("lock", mutex_index, st_mutex_lock(mutexes[mutex_index]));
    } else if (choice < 5) {
        trace_call("trylock", mutex_index, st_mutex_trylock(mutexes[mutex_index]));
    } else if (choice < 9) {
        trace_call("unlock", mutex_index, st_mutex_unlock(mutexes[mutex_index]));
    } else if (trace_call("destroy mutex", mutex_index, st_mutex_destroy(mutexes[mutex_index])) ==
               0) {
        mutexes[mutex_index] = st_mutex_new();
    }
}

static void use_key(int key_index)
{
    trace_call("get", key_index, (int)(intptr_t)st_thread_getspecific(keys[key_index]));
    trace_call("set", key_index,
               st_thread_setspecific(keys[key_index], (void *)(intptr_t)get_random_below(4)));
}

static void take_step(struct thread *self)
{
    const int choice = get_random_below(20), other = get_random_below(thread_count);

    if (choice < 2) {
        create_thread();
    } else if (choice < 4) {
        begin_wait(self, &threads[other]);
        if (threads[other].handle)
            join_thread(other);
    } else if (choice < 7) {
        interrupt_thread(other);
    } else if (choice < 13) {
        use_cond(self, get_random_below(COND_COUNT));
    } else if (choice < 19) {
        use_mutex(self, get_random_below(MUTEX_COUNT));
    } else {
        use_key(get_random_below(KEY_COUNT));
    }
    self->awaited = nullptr;
}

static void *run_thread(void *arg)
{
    struct thread *const self = arg;

    trace_call("start", 0, 0);
    while (++step_count < STEP_COUNT && get_random_below(15) != 0)
        take_step(self);
    for (int mutex_index = 0; mutex_index < MUTEX_COUNT; mutex_index++)
        trace_call("unlock", mutex_index, st_mutex_unlock(mutexes[mutex_index]));

    void *const result = (void *)(intptr_t)trace_call("exit", 0, get_random_below(100));
    if (!self->joinable)
        self->handle = nullptr;
    if (get_random_below(2))
        st_thread_exit(result);
    return result;
}

/* Waits until no thread can run. How many sleeps that takes is left out of the trace. */
static void wait_until_idle(void)
{
    for (int before = -1; before != event_count;) {
        before = event_count;
        st_usleep(0);
    }
}

/* Returns one of the threads that are waiting, or -1. */
static int choose_waiter(void)
{
    for (int i = 0, start = get_random_below(thread_count); i < thread_count; i++)
        if (threads[(start + i) % thread_count].awaited)
            return (start + i) % thread_count;
    return -1;
}

static void run_program(void)
{
    thread_count = step_count = 0;
    for (int i = 2 + get_random_below(5); i > 0; i--)
        create_thread();
    for (int waiter_index; wait_until_idle(), (waiter_index = choose_waiter()) != -1;) {
        if (get_random_below(2))
            broadcast_cond(get_random_below(COND_COUNT));
        else
            interrupt_thread(waiter_index);
    }
    for (int i = 0; i < thread_count; i++)
        if (threads[i].handle)
            join_thread(i);
    wait_until_idle();
}

int main(int argc, char **argv)
{
    if (argc != 3 || st_init() != 0) {
        fprintf(stderr, "usage: %s FIRST_SEED COUNT\n", argv[0]);
        return EXIT_FAILURE;
    }
    for (int cond_index = 0; cond_index < COND_COUNT; cond_index++)
        conds[cond_index] = st_cond_new();
    for (int mutex_index = 0; mutex_index < MUTEX_COUNT; mutex_index++)
        mutexes[mutex_index] = st_mutex_new();
    for (int key_index = 0; key_index < KEY_COUNT; key_index++)
        st_key_create(&keys[key_index], trace_destructor);

    const long first = strtol(argv[1], nullptr, 10), end = first + strtol(argv[2], nullptr, 10);
    for (long number = first; number < end; number++) {
        printf("seed %ld\n", number);
        seed = (uint64_t)number * 0x9e3779b97f4a7c15;
        run_program();
    }
    puts("done");
    return EXIT_SUCCESS;
}
