/* Flow's objects within one VP, with each allocation and system call failing in turn. */
#include "fault.h"

#include <st_flow.h>

static int count_run(void *run_count)
{
    ++*(int *)run_count;
    return st_usleep(0);
}

static void use_groups_and_graphs(void)
{
    st_group_t group;
    st_graph_t graph;
    int run_count = 0;

    ATTEMPT(st_init() == 0);
    ATTEMPT(group = st_group_new(2, 20000, TEST_TIMEOUT_US));
    for (int i = 0; i < 5; i++)
        ATTEMPT(st_group_spawn(group, count_run, &run_count, ST_UTIME_NO_TIMEOUT) == 0);
    CHECK_EQ(st_group_wait(group, ST_UTIME_NO_TIMEOUT), 0);
    CHECK_EQ(st_group_destroy(group), 0);
    CHECK_EQ(run_count, 5);

    ATTEMPT(graph = st_graph_new(0, 40000));
    for (int i = 0; i < 12; i++) {
        ATTEMPT(st_graph_node(graph, count_run, &run_count) == i);
        if (i > 0)
            ATTEMPT(st_graph_edge(graph, 0, i) == 0);
    }
    ATTEMPT(st_graph_run(graph, ST_UTIME_NO_TIMEOUT) == 0);
    CHECK_EQ(st_graph_destroy(graph), 0);
    CHECK_EQ(run_count, 5 + 12);
    st_destroy();
}

BARE_TEST(groups_and_graphs_survive_any_failure)
{
    fault_sweep(use_groups_and_graphs);
}

static void *send_letter(void *chan)
{
    ATTEMPT(st_chan_send(chan, "x", ST_UTIME_NO_TIMEOUT) == 0);
    return nullptr;
}

static void use_channels(void)
{
    struct st_case cases[10];
    st_thread_t sender;
    char letter = 0;
    int fds[2];

    ATTEMPT(st_init() == 0);
    CHECK_EQ(pipe(fds), 0);
    for (int i = 0; i < 9; i++) {
        cases[i] = (struct st_case){.op = ST_RECV, .message = &letter};
        ATTEMPT(cases[i].chan = st_chan_new(1, (size_t)i % 3, i % 2 ? ST_CHAN_SHARED : 0));
    }
    cases[9].op = ST_READABLE;
    ATTEMPT(cases[9].fd = st_netfd_open(fds[0]));
    ATTEMPT(sender = st_thread_create(send_letter, cases[3].chan, 1, 0));
    ATTEMPT(st_select(cases, COUNT(cases), TEST_TIMEOUT_US) == 3);
    CHECK_EQ(letter, 'x');
    join(sender);
    for (int i = 0; i < 9; i++)
        CHECK_EQ(st_chan_destroy(cases[i].chan), 0);
    CHECK_EQ(st_netfd_close(cases[9].fd) | close(fds[1]), 0);
    st_destroy();
}

BARE_TEST(channels_survive_any_failure)
{
    fault_sweep(use_channels);
}

static void *create_resource(void *, st_utime_t)
{
    return malloc(1);
}

static void use_other_primitives(void)
{
    st_latch_t latch;
    st_future_t future;
    st_sem_t sem;
    st_rwlock_t lock;
    st_pool_t pool;
    st_gen_t gen;
    void *resources[4];

    ATTEMPT(st_init() == 0);
    ATTEMPT(latch = st_latch_new("name", 1));
    ATTEMPT(future = st_future_new("name"));
    ATTEMPT(sem = st_sem_new(1));
    ATTEMPT(lock = st_rwlock_new());
    ATTEMPT(gen = st_gen_new(return_argument, nullptr, 20000));
    ATTEMPT(pool = st_pool_new(COUNT(resources), create_resource, free, nullptr));
    for (int i = 0; i < COUNT(resources); i++)
        ATTEMPT(resources[i] = st_pool_take(pool, ST_UTIME_NO_WAIT));
    for (int i = 0; i < COUNT(resources); i++)
        CHECK_EQ(st_pool_give(pool, resources[i]), 0);
    CHECK_EQ(st_latch_destroy(latch) | st_future_destroy(future) | st_sem_destroy(sem), 0);
    CHECK_EQ(st_rwlock_destroy(lock) | st_pool_destroy(pool) | st_gen_destroy(gen), 0);
    st_destroy();
}

BARE_TEST(latches_futures_locks_pools_and_generators_survive_any_failure)
{
    fault_sweep(use_other_primitives);
}
