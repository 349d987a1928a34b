/* Builds the wait-for graph in one pass over each queue, descriptor slot and timer of the VP. */
#include "wait_graph.h"

#include "core/netfd.h"
#include "core/park.h"

#include <stdlib.h>

/* ---- Nodes ---- */

static void add_thread(st_thread_t thread, void *arg)
{
    struct st__wait_graph *const graph = arg;

    if (thread->state <= ST__RESERVED || thread == thread->vp->idle)
        return;
    if (graph->nodes)
        graph->nodes[graph->count] =
            (struct st__wait_node){.thread = thread, .id = thread->id, .fd = -1};
    graph->count++;
}

static void add_threads(struct st__wait_graph *graph, const struct st__vp *vp)
{
    graph->count = 0;
    add_thread((st_thread_t)&vp->primordial, graph);
    st__stacks_visit(&vp->stacks, add_thread, graph);
}

static int compare_ids(const void *left, const void *right)
{
    const struct st__wait_node *const a = left, *const b = right;

    return (a->id > b->id) - (a->id < b->id);
}

static struct st__wait_node *find_node_by_id(const struct st__wait_graph *graph, uint64_t id)
{
    return bsearch(&(struct st__wait_node){.id = id}, graph->nodes, graph->count,
                   sizeof *graph->nodes, compare_ids);
}

/* ---- Queues ---- */

static int compare_threads(const void *left, const void *right)
{
    const uintptr_t a = (uintptr_t)((const struct st__wait_node *)left)->thread;
    const uintptr_t b = (uintptr_t)((const struct st__wait_node *)right)->thread;

    return (a > b) - (a < b);
}

/* Returns nullptr if `link` is not a thread's. The nodes must be sorted by address. */
static struct st__wait_node *find_node_by_link(const struct st__wait_graph *graph,
                                               const struct st__link *link)
{
    return bsearch(&(struct st__wait_node){.thread = (const void *)link}, graph->nodes,
                   graph->count, sizeof *graph->nodes, compare_threads);
}

static void set_object_of_successors(const struct st__wait_graph *graph,
                                     const struct st__link *link, const void *object)
{
    for (struct st__wait_node *node; (node = find_node_by_link(graph, link->next));
         link = link->next)
        node->object = object;
}

/*
 * A queue is a circular list of threads and the object waited on. A channel's also has the waiters
 * of selects, which the first loop mistakes for the object and the second corrects. Leaves the
 * nodes sorted by address.
 */
static void find_queues(const struct st__wait_graph *graph)
{
    const struct st__wait_node *const end = graph->nodes + graph->count;

    qsort(graph->nodes, graph->count, sizeof *graph->nodes, compare_threads);
    for (const struct st__wait_node *node = graph->nodes; node < end; node++) {
        const struct st__link *const previous = node->thread->link.prev;

        if (node->thread->state == ST__PARKED && !find_node_by_link(graph, previous))
            set_object_of_successors(graph, previous, previous);
    }
    for (const struct st__wait_node *node = graph->nodes; node < end; node++)
        for (const struct st__waiter *waiter = node->thread->waiters; waiter;
             waiter = waiter->sibling)
            set_object_of_successors(graph, &waiter->link, waiter->list);
}

static void resolve_lock_owner(const struct st__wait_graph *graph, struct st__wait_node *node)
{
    const struct st__wait_type *const wait_type = node->thread->wait_type;
    const struct st__vp *const vp = node->thread->vp;
    const struct st__owner owner =
        wait_type->get_owner
            ? wait_type->get_owner(node->object)
            : (struct st__owner){.thread_id = st__mutex_get_owner(wait_type, node->object)};

    node->owner_id = owner.thread_id;
    if (owner.os_thread_id != vp->os_thread_id)
        node->owner_os_thread_id = owner.os_thread_id;
    else if (!owner.thread_id)
        node->owner_id = vp->primordial.id; /* it took the lock before st_init() */
    if (node->owner_id && !node->owner_os_thread_id)
        node->blocker = find_node_by_id(graph, node->owner_id);
}

/* ---- Waiters, descriptors and timers ---- */

static void count_waiters(struct st__wait_node *node)
{
    for (const struct st__waiter *waiter = node->thread->waiters; waiter;
         waiter = waiter->sibling) {
        node->object = waiter->list;
        node->waiter_count++;
    }
}

static void record_descriptor(const struct st__slot *slot, void *graph)
{
    ST__FOR_EACH (link, &slot->watches) {
        const struct st__watch *const watch = ST__CONTAINER_OF(link, struct st__watch, waiter.link);
        struct st__wait_node *const node = find_node_by_id(graph, watch->waiter.thread->id);

        /* The idle thread, which has no node, adds the watch of a blocked datagram queue. */
        if (node && node->fd < 0)
            node->fd = slot->fd;
    }
}

static void record_timeout(const struct st__timer *timer, void *graph)
{
    find_node_by_id(graph, ST__CONTAINER_OF(timer, struct _st_thread, timer)->id)->has_timeout =
        true;
}

/* ---- Deadlocks ---- */

static struct st__wait_node *get_untimed_blocker(const struct st__wait_node *node)
{
    return node->has_timeout ? nullptr : node->blocker;
}

/* A node has at most one blocker, so a search has found a cycle if it meets its own `search_id`. */
static void mark_cycle_from(struct st__wait_node *node, size_t search_id)
{
    for (; node && !node->search_id; node = get_untimed_blocker(node))
        node->search_id = search_id;
    if (!node || node->search_id != search_id)
        return;
    node->is_cycle_start = true;
    for (; node && !node->is_deadlocked; node = node->blocker)
        node->is_deadlocked = true;
}

int st__wait_graph_build(struct st__wait_graph *graph, const struct st__vp *vp)
{
    *graph = (struct st__wait_graph){};
    add_threads(graph, vp);
    if (!(graph->nodes = calloc(graph->count + 1, sizeof *graph->nodes)))
        return -1;
    add_threads(graph, vp);
    find_queues(graph);
    qsort(graph->nodes, graph->count, sizeof *graph->nodes, compare_ids);

    for (struct st__wait_node *node = graph->nodes; node < graph->nodes + graph->count; node++) {
        const struct _st_thread *const thread = node->thread;

        if (thread->joiner && thread->joiner->state == ST__PARKED)
            find_node_by_id(graph, thread->joiner->id)->blocker = node;
        if (!node->object && thread->state == ST__PARKED)
            count_waiters(node);
        if (node->object)
            resolve_lock_owner(graph, node);
    }
    st__poller_visit(&vp->poller, record_descriptor, graph);
    st__timers_visit(&vp->timers, record_timeout, graph);
    for (size_t i = 0; i < graph->count; i++) {
        if (graph->nodes[i].blocker)
            graph->nodes[i].blocker->is_blocker = true;
        mark_cycle_from(&graph->nodes[i], i + 1);
    }
    return 0;
}

void st__wait_graph_free(struct st__wait_graph *graph)
{
    free(graph->nodes);
}
