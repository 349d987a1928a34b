/*
 * Task graphs (DAGs). A node counts its predecessors that have not succeeded and is queued at 0, so
 * a node that depends on a failure never runs. A node gets a thread only just before it runs.
 */
#include "group.h"
#include "st_flow.h"
#include "vp_local.h"

#include <limits.h>
#include <stdlib.h>

constexpr int NONE = -1; /* as an index, no edge; as a node's error, not finished */

/*
 * The most threads that are created before they can run: enough for a wide graph to fan out
 * fast.
 */
constexpr int MAX_UNSTARTED_COUNT = 32;

struct node {
    int (*task)(void *arg);
    void *arg;
    int first_edge, last_edge; /* its list of outgoing edges */
    int predecessor_count;
    int pending_count; /* predecessors that have not succeeded */
    int next_ready;    /* in the ready queue */
    int error;
};

struct edge {
    int after;
    int next; /* the next edge from the same node */
};

struct st_graph {
    struct st__local local;
    int limit, stack_size;
    struct node *nodes;
    struct edge *edges;
    int node_count, node_capacity, edge_count, edge_capacity;

    /* The rest describes a run. */
    st_group_t group; /* nullptr between runs */
    int first_ready, last_ready;
    int ready_count;     /* the length of the ready queue */
    int unstarted_count; /* threads that have not dequeued a node */
    int active_count;    /* all threads, unstarted ones included */
    int error;
};

/* ---- Building ---- */

st_graph_t st_graph_new(int limit, int stack_size)
{
    if (limit < 0 || stack_size < 0)
        return st__fail_null(EINVAL);

    st_graph_t graph = st__local_new(sizeof *graph, 0);

    if (graph) {
        graph->limit = limit ? limit : INT_MAX;
        graph->stack_size = stack_size;
    }
    return graph;
}

static int check_idle(const struct st_graph *graph)
{
    if (st__local_check(graph) < 0)
        return -1;
    return graph->group ? st__fail(EBUSY) : 0;
}

int st_graph_destroy(st_graph_t graph)
{
    if (!st__is_orphaned(graph) && check_idle(graph) < 0)
        return -1;
    if (graph->group)
        st_group_destroy(graph->group);
    free(graph->nodes);
    free(graph->edges);
    st__local_free(&graph->local);
    return 0;
}

/* Returns `array`, reallocated if necessary to hold `count` + 1 elements, or nullptr. */
static void *reserve_element(void *array, size_t size, int count, int *capacity)
{
    if (count < *capacity)
        return array;
    if (count >= INT_MAX / 2)
        return st__fail_null(ENOMEM);
    array = reallocarray(array, 2 * (size_t)count + 1, size);
    if (array)
        *capacity = 2 * count + 1;
    return array;
}

static bool has_node(const struct st_graph *graph, int node)
{
    return node >= 0 && node < graph->node_count;
}

int st_graph_node(st_graph_t graph, int (*task)(void *arg), void *arg)
{
    if (check_idle(graph) < 0)
        return -1;
    if (!task)
        return st__fail(EINVAL);

    struct node *const nodes =
        reserve_element(graph->nodes, sizeof *nodes, graph->node_count, &graph->node_capacity);

    if (!nodes)
        return -1;
    graph->nodes = nodes;
    nodes[graph->node_count] =
        (struct node){.task = task, .arg = arg, .first_edge = NONE, .error = ECANCELED};
    return graph->node_count++;
}

int st_graph_edge(st_graph_t graph, int before, int after)
{
    if (check_idle(graph) < 0)
        return -1;
    if (!has_node(graph, before) || !has_node(graph, after))
        return st__fail(EINVAL);

    struct node *const from = &graph->nodes[before];
    struct edge *const edges =
        reserve_element(graph->edges, sizeof *edges, graph->edge_count, &graph->edge_capacity);

    if (!edges)
        return -1;
    graph->edges = edges;
    edges[graph->edge_count] = (struct edge){after, NONE};
    if (from->first_edge == NONE)
        from->first_edge = graph->edge_count;
    else
        edges[from->last_edge].next = graph->edge_count;
    from->last_edge = graph->edge_count++;
    graph->nodes[after].predecessor_count++;
    return 0;
}

/* ---- The queue of nodes that are ready ---- */

static void push_ready(st_graph_t graph, int node)
{
    if (graph->ready_count++ == 0)
        graph->first_ready = node;
    else
        graph->nodes[graph->last_ready].next_ready = node;
    graph->last_ready = node;
}

static struct node *pop_ready(st_graph_t graph)
{
    struct node *const node = &graph->nodes[graph->first_ready];

    graph->ready_count--;
    graph->first_ready = node->next_ready;
    return node;
}

static void queue_roots(st_graph_t graph)
{
    graph->ready_count = 0;
    for (int i = 0; i < graph->node_count; i++)
        if ((graph->nodes[i].pending_count = graph->nodes[i].predecessor_count) == 0)
            push_ready(graph, i);
}

static void queue_successors(st_graph_t graph, const struct node *node)
{
    for (int i = node->first_edge; i != NONE; i = graph->edges[i].next)
        if (--graph->nodes[graph->edges[i].after].pending_count == 0)
            push_ready(graph, graph->edges[i].after);
}

/* A dry run, in which every node succeeds, reaches them all unless there is a cycle. */
static bool has_cycle(st_graph_t graph)
{
    int reached_count = 0;

    for (queue_roots(graph); graph->ready_count > 0; reached_count++)
        queue_successors(graph, pop_ready(graph));
    return reached_count < graph->node_count;
}

/* ---- Running ---- */

static int node_main(void *arg);

static void record_failure(st_graph_t graph, int error)
{
    if (!graph->error)
        graph->error = error;
}

/* Creates threads for ready nodes. If that fails, it is retried when the next node ends. */
static void spawn_ready_nodes(st_graph_t graph)
{
    while (graph->unstarted_count < graph->ready_count &&
           graph->unstarted_count < MAX_UNSTARTED_COUNT && graph->active_count < graph->limit) {
        if (st_group_spawn(graph->group, node_main, graph, ST_UTIME_NO_WAIT) < 0) {
            if (graph->active_count == 0 && errno != ECANCELED)
                record_failure(graph, errno);
            return;
        }
        graph->unstarted_count++;
        graph->active_count++;
    }
}

/* A node ends in a cleanup, since its task may call st_thread_exit(). */
struct node_run {
    struct st__cleanup cleanup;
    st_graph_t graph;
    struct node *node;
    int error;
};

static void end_node_run(struct st__cleanup *cleanup)
{
    const struct node_run *const node_run = ST__CONTAINER_OF(cleanup, struct node_run, cleanup);
    st_graph_t graph = node_run->graph;

    if (st__is_orphaned(graph))
        return;
    st__end_owned_groups(st__get_task(st__get_current_thread()));
    node_run->node->error = node_run->error;
    if (!node_run->error)
        queue_successors(graph, node_run->node);
    else if (!st_cancelled())
        record_failure(graph, node_run->error);
    graph->active_count--;
    spawn_ready_nodes(graph);
}

static int node_main(void *arg)
{
    st_graph_t graph = arg;
    st_thread_t self = st__get_current_thread();
    struct node_run node_run = {.graph = graph, .node = pop_ready(graph)};

    graph->unstarted_count--;
    spawn_ready_nodes(graph);
    st__cleanup_push(st__get_thread_cleanups(self), &node_run.cleanup, end_node_run);
    errno = 0;
    node_run.error =
        st_cancelled() ? ECANCELED : st__get_task_error(node_run.node->task(node_run.node->arg));
    st__run_key_destructors(self); /* first, as at thread exit: a destructor may use a group */
    st__cleanup_remove(st__get_thread_cleanups(self), &node_run.cleanup);
    end_node_run(&node_run.cleanup);
    return 0;
}

int st_graph_run(st_graph_t graph, st_utime_t timeout)
{
    if (check_idle(graph) < 0)
        return -1;
    for (int i = 0; i < graph->node_count; i++)
        graph->nodes[i].error = ECANCELED;
    if (has_cycle(graph))
        return st__fail(ELOOP);
    graph->group = st_group_new(0, graph->stack_size, ST_UTIME_NO_TIMEOUT);
    if (!graph->group)
        return -1;

    for (int i = 0; i < graph->node_count; i++)
        graph->nodes[i].error = NONE;
    graph->error = 0;
    queue_roots(graph);
    spawn_ready_nodes(graph);
    if (st_group_wait(graph->group, timeout) < 0)
        record_failure(graph, errno);
    st_group_destroy(graph->group);
    graph->group = nullptr;

    for (int i = 0; i < graph->node_count; i++) {
        if (graph->nodes[i].error == NONE)
            graph->nodes[i].error = ECANCELED;
        if (graph->nodes[i].error)
            record_failure(graph, ECANCELED);
    }
    return graph->error ? st__fail(graph->error) : 0;
}

int st_graph_result(st_graph_t graph, int node)
{
    if (st__local_check(graph) < 0)
        return -1;
    if (!has_node(graph, node))
        return st__fail(EINVAL);

    const int error = graph->nodes[node].error;

    return error ? st__fail(error == NONE ? EINPROGRESS : error) : 0;
}
