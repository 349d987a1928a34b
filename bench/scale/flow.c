/*
 * Scalability benchmarks of channels, locks, latches, futures, groups, generators and offloading.
 */
#include "scale.h"

#include <st_flow.h>
#include <stdio.h>

/* ---- Channels ---- */

struct message {
    char bytes[40];
};

static st_chan_t chan;
static struct st_case *cases;
static struct message message;

static void *send_forever(void *index)
{
    for (;;)
        REQUIRE(st_chan_send(chan, &message, 60 * SECOND) == 0);
    return index;
}

static void start_senders(void)
{
    REQUIRE((chan = st_chan_new(sizeof message, 0, 0)));
    start_threads(send_forever);
}

static long receive_message(void)
{
    struct message received;

    REQUIRE(st_chan_recv(chan, &received, ST_UTIME_NO_TIMEOUT) == 0);
    return 1;
}

static void make_buffered(void)
{
    REQUIRE((chan = st_chan_new(sizeof message, size, 0)));
}

static void make_shared(void)
{
    REQUIRE((chan = st_chan_new(sizeof message, size, ST_CHAN_SHARED)));
}

static long fill_and_empty(void)
{
    for (long i = 0; i < size; i++)
        REQUIRE(st_chan_send(chan, &message, ST_UTIME_NO_TIMEOUT) == 0);
    for (long i = 0; i < size; i++)
        receive_message();
    return size;
}

static void *send_to_any(void *)
{
    for (;; st_thread_yield())
        REQUIRE(st_chan_send(cases[get_random_below(size)].chan, nullptr, ST_UTIME_NO_TIMEOUT) ==
                0);
    return nullptr;
}

static void make_cases(void)
{
    cases = allocate_array(sizeof *cases);
    for (long i = 0; i < size; i++)
        cases[i] = (struct st_case){.op = ST_RECV, .chan = st_chan_new(0, 0, 0)};
    REQUIRE(st_thread_create(send_to_any, nullptr, 0, 0));
}

static long select_one(void)
{
    REQUIRE(st_select(cases, (int)size, ST_UTIME_NO_TIMEOUT) >= 0);
    return size;
}

/* ---- `size` threads contend for a semaphore, an rwlock or a resource pool ---- */

static st_sem_t sem;
static st_rwlock_t rwlock;
static st_pool_t pool;

static void *create_resource(void *arg, st_utime_t)
{
    return arg;
}

static void dispose_of_resource(void *)
{
}

static void create_locks(void)
{
    sem = st_sem_new(3);
    rwlock = st_rwlock_new();
    pool = st_pool_new(3, create_resource, dispose_of_resource, &pool);
    REQUIRE(sem && rwlock && pool);
}

static void hold_permit(long)
{
    REQUIRE(st_sem_wait(sem, ST_UTIME_NO_TIMEOUT) == 0);
    st_thread_yield();
    REQUIRE(st_sem_post(sem) == 0);
}

static void hold_rwlock(long index)
{
    REQUIRE((index % 4 ? st_rwlock_rdlock : st_rwlock_wrlock)(rwlock, ST_UTIME_NO_TIMEOUT) == 0);
    st_thread_yield();
    REQUIRE(st_rwlock_unlock(rwlock) == 0);
}

static void hold_resource(long)
{
    void *const resource = st_pool_take(pool, ST_UTIME_NO_TIMEOUT);

    st_thread_yield();
    REQUIRE(resource && st_pool_give(pool, resource) == 0);
}

/* ---- Latches and futures ---- */

static st_latch_t latch;
static char (*names)[24];

/* A barrier. The first thread to arrive creates the latch, and the last destroys it. */
static void wait_at_barrier(long)
{
    static long arrived_count;

    if (arrived_count++ == 0)
        REQUIRE((latch = st_latch_new(nullptr, (int)size)));
    REQUIRE(st_latch_arrive(latch) == 0);
    if (arrived_count < size) {
        REQUIRE(st_latch_wait(latch, ST_UTIME_NO_TIMEOUT) == 0);
    } else {
        arrived_count = 0;
        REQUIRE(st_latch_destroy(latch) == 0);
    }
}

static void create_named_futures(void)
{
    names = allocate_array(sizeof *names);
    for (long i = 0; i < size; i++) {
        snprintf(names[i], sizeof *names, "job-%d", (int)i);
        REQUIRE(st_future_set(st_future_new(names[i]), nullptr) == 0);
    }
}

static long find_future(void)
{
    REQUIRE(st_future_get(st_future_find(names[get_random_below(size)]), nullptr, 0) == 0);
    return 1;
}

/* ---- Groups and graphs ---- */

static st_graph_t graph;

static int return_success(void *)
{
    return 0;
}

static int wait_for_cancellation(void *)
{
    REQUIRE(st_sleep(-1) < 0 && errno == ECANCELED);
    return 0;
}

static st_group_t spawn_all(int (*task)(void *))
{
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    for (long i = 0; i < size; i++)
        REQUIRE(st_group_spawn(group, task, nullptr, ST_UTIME_NO_TIMEOUT) == 0);
    return group;
}

static long spawn_and_wait(void)
{
    st_group_t group = spawn_all(return_success);

    REQUIRE(st_group_wait(group, ST_UTIME_NO_TIMEOUT) == 0 && st_group_destroy(group) == 0);
    return size;
}

static long spawn_and_cancel(void)
{
    st_group_t group = spawn_all(wait_for_cancellation);

    st_thread_yield();
    REQUIRE(st_group_destroy(group) == 0);
    return size;
}

static void make_graph(void)
{
    graph = st_graph_new(0, 0);
    for (int node = 0; node < size; node++) {
        REQUIRE(st_graph_node(graph, return_success, nullptr) == node);
        for (int edge = 0; node > 0 && edge < 3; edge++)
            REQUIRE(st_graph_edge(graph, (int)get_random_below(node), node) == 0);
    }
}

static long run_graph(void)
{
    REQUIRE(st_graph_run(graph, ST_UTIME_NO_TIMEOUT) == 0);
    return size;
}

/* ---- Generators and offloading ---- */

static st_gen_t *generators;

static void *yield_forever(void *value)
{
    while (st_gen_yield(value, nullptr) == 0)
        continue;
    return nullptr;
}

static void make_generators(void)
{
    generators = allocate_array(sizeof *generators);
    for (long i = 0; i < size; i++)
        REQUIRE((generators[i] = st_gen_new(yield_forever, nullptr, 0)));
}

static long resume_each(void)
{
    for (long i = 0; i < size; i++)
        REQUIRE(st_gen_resume(generators[i], nullptr, nullptr) == 1);
    return size;
}

static void set_flag(void *flag)
{
    *(bool *)flag = true;
}

static void offload_job(long index)
{
    bool ran = false;

    REQUIRE(st_offload(index % 2 ? "odd" : "even", set_flag, &ran, nullptr, ST_UTIME_NO_TIMEOUT) ==
                0 &&
            ran);
}

const struct benchmark flow_benchmarks[] = {
    {"`st_chan_send` and receive, by senders", MAX_SIZE, start_senders, nullptr, receive_message},
    {"`st_chan_send` and receive, by size of buffer", MAX_SIZE, make_buffered, nullptr,
     fill_and_empty},
    {"`st_chan_send` and receive, by size of shared buffer", MAX_SIZE, make_shared, nullptr,
     fill_and_empty},
    {"`st_select`, a case", MAX_SIZE, make_cases, nullptr, select_one},
    {"`st_sem_wait`, yield, post", MAX_SIZE, create_locks, hold_permit, nullptr},
    {"`st_rwlock_*`, yield, unlock", MAX_SIZE, create_locks, hold_rwlock, nullptr},
    {"`st_pool_take`, yield, give", MAX_SIZE, create_locks, hold_resource, nullptr},
    {"`st_latch_arrive` and wait", MAX_SIZE, nullptr, wait_at_barrier, nullptr},
    {"`st_future_find` and get", MAX_SIZE, create_named_futures, nullptr, find_future},
    {"`st_group_spawn` and wait", MAX_SIZE, nullptr, nullptr, spawn_and_wait},
    {"`st_group_spawn` and cancel", MAX_SIZE, nullptr, nullptr, spawn_and_cancel},
    {"`st_graph_run`, a node of three edges", MAX_SIZE, make_graph, nullptr, run_graph},
    {"`st_gen_resume` and yield", MAX_SIZE, make_generators, nullptr, resume_each},
    {"`st_offload`, by jobs in flight", MAX_SIZE, nullptr, offload_job, nullptr},
    {},
};
