/* The wait-for graph of a VP's threads. It is derived on demand, so parking records nothing. */
#ifndef ST_DEBUG_WAIT_GRAPH_H
#define ST_DEBUG_WAIT_GRAPH_H

#include "core/vp.h"

struct st__wait_node {
    const struct _st_thread *thread;
    uint64_t id;
    const void *object;            /* the queue or list that it is on, if any */
    int fd;                        /* or the descriptor that it waits for, or -1 */
    size_t waiter_count;           /* the number of lists that it waits on */
    uint64_t owner_id;             /* the id of the thread that holds its lock, or 0 */
    pid_t owner_os_thread_id;      /* the OS thread that holds it, if not this VP's; or 0 */
    struct st__wait_node *blocker; /* the node of that owner, or of the thread that it joins */
    bool has_timeout;
    bool is_blocker;     /* it is some thread's blocker */
    bool is_deadlocked;  /* it is in a cycle of waits without timeouts */
    bool is_cycle_start; /* set on one node of each such cycle */
    size_t search_id;    /* the first cycle search that visited it, from 1 */
};

struct st__wait_graph {
    struct st__wait_node *nodes; /* sorted by thread id */
    size_t count;
};

/* Returns 0, or -1 with ENOMEM. */
int st__wait_graph_build(struct st__wait_graph *graph, const struct st__vp *vp);
void st__wait_graph_free(struct st__wait_graph *graph);

#endif
