/* Graphs of tasks. */
#include "flow.h"

static st_graph_t graph;

/* Traces `letter`. An uppercase letter then fails, and '~' waits to be cancelled. */
static int run_letter_node(void *letter)
{
    append_trace((intptr_t)letter);
    if (letter == AS_POINTER('~'))
        return sleep_forever(nullptr);
    OK(st_usleep(0));
    return (intptr_t)letter < 'a' ? fail_with(AS_POINTER(EDOM)) : 0;
}

/* Builds `graph` with a node for each letter of `nodes`. `edges` holds pairs of node indexes. */
static void build_graph(const char *nodes, const char *edges)
{
    CHECK(graph = st_graph_new(0, 0));
    for (int i = 0; nodes[i]; i++)
        CHECK_EQ(st_graph_node(graph, run_letter_node, AS_POINTER(nodes[i])), i);
    for (; *edges; edges += edges[2] ? 3 : 2)
        OK(st_graph_edge(graph, edges[0] - '0', edges[1] - '0'));
}

TEST(a_node_runs_after_its_predecessors_in_every_run)
{
    build_graph("dbca", "31 32 10 20 20");
    for (int run = 0; run < 2; run++) {
        OK(st_graph_run(graph, ST_UTIME_NO_TIMEOUT));
        CHECK_TRACE("abcd");
        OK(st_graph_result(graph, 0));
    }
    OK(st_graph_destroy(graph));
}

TEST(a_failure_cancels_only_what_depends_on_it)
{
    build_graph("Abcdef", "01 12 34 45 42");
    CHECK_FAILS(st_graph_run(graph, ST_UTIME_NO_TIMEOUT), EDOM);
    CHECK_TRACE("Adef");
    CHECK_FAILS(st_graph_result(graph, 0), EDOM);
    CHECK_FAILS(st_graph_result(graph, 2), ECANCELED);
    OK(st_graph_result(graph, 5));
    OK(st_graph_destroy(graph));
}

TEST(a_cycle_is_refused_before_anything_runs)
{
    static const char *const cycles[] = {"11", "12 21", "01 12 23 31"};

    for (int i = 0; i < COUNT(cycles); i++) {
        build_graph("abcd", cycles[i]);
        CHECK_FAILS(st_graph_run(graph, ST_UTIME_NO_TIMEOUT), ELOOP);
        CHECK_FAILS(st_graph_result(graph, 0), ECANCELED);
        OK(st_graph_destroy(graph));
    }
    CHECK_TRACE("");
}

static int run_graph(void *)
{
    return st_graph_run(graph, ST_UTIME_NO_TIMEOUT);
}

TEST(a_run_can_time_out_or_be_cancelled_and_is_busy_meanwhile)
{
    build_graph("~b", "01");
    CHECK_FAILS(st_graph_run(graph, 1000), ETIME);

    st_group_t group = start_group(run_graph, nullptr);

    st_thread_yield();
    CHECK_FAILS(st_graph_result(graph, 0), EINPROGRESS);
    CHECK_FAILS(st_graph_run(graph, ST_UTIME_NO_TIMEOUT), EBUSY);
    CHECK_FAILS(st_graph_node(graph, run_letter_node, nullptr), EBUSY);
    CHECK_FAILS(st_graph_edge(graph, 0, 1), EBUSY);
    CHECK_FAILS(st_graph_destroy(graph), EBUSY);
    OK(st_group_cancel(group));
    join_failed_group(group, ECANCELED);
    CHECK_TRACE("~~");

    group = start_group(run_graph, nullptr);
    st_thread_yield();
    st_destroy();
    OK(st_graph_destroy(graph));
    OK(st_group_destroy(group));
}

static int exit_thread(void *unused)
{
    st_thread_exit(unused);
    return -1;
}

TEST(a_node_that_exits_has_succeeded)
{
    build_graph("a", "");
    OK(st_graph_edge(graph, st_graph_node(graph, exit_thread, nullptr), 0));
    OK(st_graph_run(graph, ST_UTIME_NO_TIMEOUT));
    CHECK_TRACE("a");
    OK(st_graph_destroy(graph));
}

static st_group_t remaining_group;

static int exit_slowly_after_cancel(void *unused)
{
    CHECK_FAILS(sleep_forever(unused), ECANCELED);
    for (int i = 0; i < 10; i++)
        st_thread_yield();
    append_trace('w');
    return 0;
}

static int return_without_destroying_group(void *exits)
{
    remaining_group = start_group(exit_slowly_after_cancel, nullptr);
    return exits ? exit_thread(nullptr) : 0;
}

TEST(successors_wait_for_the_groups_that_a_node_did_not_destroy)
{
    for (int exits = 0; exits < 2; exits++) {
        build_graph("a", "");
        OK(st_graph_edge(
            graph, st_graph_node(graph, return_without_destroying_group, AS_POINTER(exits)), 0));
        OK(st_graph_run(graph, ST_UTIME_NO_TIMEOUT));
        CHECK_TRACE("wa");
        OK(st_group_destroy(remaining_group));
        OK(st_graph_destroy(graph));
    }
}

TEST(the_vp_can_be_destroyed_while_a_node_waits_for_its_group)
{
    build_graph("a", "");
    OK(st_graph_edge(graph, st_graph_node(graph, return_without_destroying_group, nullptr), 0));

    st_group_t group = start_group(run_graph, nullptr);

    for (int i = 0; i < 5; i++)
        st_thread_yield();
    st_destroy();
    CHECK_TRACE("");
    OK(st_group_destroy(remaining_group));
    OK(st_graph_destroy(graph));
    OK(st_group_destroy(group));
}

static int arrive_and_wait(void *latch)
{
    OK(st_latch_arrive(latch));
    return st_latch_wait(latch, ST_UTIME_NO_TIMEOUT);
}

TEST(without_a_limit_all_ready_nodes_run_at_once)
{
    st_latch_t latch = st_latch_new(nullptr, 200);

    build_graph("", "");
    OK(st_graph_run(graph, ST_UTIME_NO_TIMEOUT));
    for (int i = 0; i < 200; i++)
        CHECK_EQ(st_graph_node(graph, arrive_and_wait, latch), i);
    OK(st_graph_run(graph, ST_UTIME_NO_TIMEOUT));
    OK(st_graph_destroy(graph));
    OK(st_latch_destroy(latch));
}

static st_thread_t stacks[128];
static int run_count;

static int count_stack(void *unused)
{
    int i = 0;

    while (stacks[i] && stacks[i] != st_thread_self())
        CHECK_OP(++i, <, COUNT(stacks));
    stacks[i] = st_thread_self();
    run_count++;
    return unused != nullptr;
}

TEST(a_large_graph_needs_few_stacks_whether_wide_or_deep)
{
    const int nodes = is_instrumented() ? 1000 : 100000;

    for (int deep = 0; deep < 2; deep++) {
        build_graph("", "");
        for (int i = 0; i < nodes; i++) {
            CHECK_EQ(st_graph_node(graph, count_stack, nullptr), i);
            if (i > 0)
                OK(st_graph_edge(graph, deep ? i - 1 : 0, i));
        }
        OK(st_graph_run(graph, ST_UTIME_NO_TIMEOUT));
        OK(st_graph_destroy(graph));
    }
    CHECK_EQ(run_count, 2 * nodes);
}

enum { NODE_COUNT = 24 };

static uint64_t seed;
static uint32_t predecessors[NODE_COUNT], failing, succeeded, started_nodes; /* sets of nodes */
static int running_count, limit;

static int run_random_node(void *number)
{
    const uint32_t self = 1U << (intptr_t)number;

    CHECK(!(started_nodes & self) && !(predecessors[(intptr_t)number] & ~succeeded));
    started_nodes |= self;
    CHECK_OP(++running_count, <=, limit);
    while (get_random_below(&seed, 2))
        st_thread_yield();
    running_count--;
    if (failing & self)
        return fail_with(AS_POINTER(EDOM));
    succeeded |= self;
    return 0;
}

TEST(random_graphs_run_exactly_the_nodes_that_they_should)
{
    for (int round = 1; round <= (is_instrumented() ? 10 : 200); round++) {
        seed = (uint64_t)round;
        failing = succeeded = started_nodes = 0;
        limit = 1 + (int)get_random_below(&seed, 8);
        graph = st_graph_new(limit, 0);
        for (int i = 0; i < NODE_COUNT; i++) {
            CHECK_EQ(st_graph_node(graph, run_random_node, AS_POINTER(i)), i);
            failing |= (uint32_t)(get_random_below(&seed, 20) == 0) << i;
            for (predecessors[i] = 0; i > 0 && get_random_below(&seed, 3);) {
                const int before = (int)get_random_below(&seed, (uint64_t)i);

                OK(st_graph_edge(graph, before, i));
                predecessors[i] |= 1U << before;
            }
        }
        CHECK_EQ(st_graph_run(graph, ST_UTIME_NO_TIMEOUT), failing ? -1 : 0);
        for (int i = 0; i < NODE_COUNT; i++) {
            CHECK_EQ(started_nodes >> i & 1, !(predecessors[i] & ~succeeded));
            CHECK_EQ(st_graph_result(graph, i) == 0, succeeded >> i & 1);
        }
        OK(st_graph_destroy(graph));
    }
}

TEST(bad_arguments_are_refused)
{
    build_graph("a", "");
    CHECK_NULL(st_graph_new(-1, 0), EINVAL);
    CHECK_FAILS(st_graph_node(graph, nullptr, nullptr), EINVAL);
    CHECK_FAILS(st_graph_edge(graph, 0, 1), EINVAL);
    CHECK_FAILS(st_graph_edge(graph, -1, 0), EINVAL);
    CHECK_FAILS(st_graph_result(graph, 1), EINVAL);
    CHECK_FAILS(st_graph_destroy(nullptr), EINVAL);
    OK(st_graph_destroy(graph));
}
