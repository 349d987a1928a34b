/*
 * Structured concurrency for State Threads: task groups and graphs, channels, synchronization
 * primitives, generators, a thread pool for blocking calls, and multiple VPs.
 *
 * The rules at the top of st.h apply, and so do these.
 *
 *   - An object belongs to the VP that created it, and gives EPERM on any other OS thread, except
 *     for a shared channel. After st_destroy() an object can only be destroyed.
 *   - Every ..._new() can fail with ENOMEM. Every ..._destroy() fails with EBUSY, and does nothing,
 *     while a thread is waiting on the object, unless its entry says otherwise.
 *   - Waiters are served in FIFO order. A wait either succeeds or has no effect, whatever timeout,
 *     interrupt or cancellation races with it.
 *   - With ST_UTIME_NO_WAIT, a call on a channel, latch, future, semaphore, lock or pool, or a
 *     spawn, does not switch: it succeeds at once or fails with ETIME.
 *   - A C++ exception from a pool's callback, or from a `release` that st_offload() calls,
 *     propagates to the caller and leaves the object usable. One from a `release` that st_destroy()
 *     calls propagates after the VP is destroyed; of several, the last does. One that escapes a
 *     task, a generator, a job, or a `release` on a worker calls std::terminate().
 */
#ifndef ST_FLOW_H
#define ST_FLOW_H

#include "st.h"

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct st_group *st_group_t;
typedef struct st_graph *st_graph_t;
typedef struct st_chan *st_chan_t;
typedef struct st_latch *st_latch_t;
typedef struct st_future *st_future_t;
typedef struct st_sem *st_sem_t;
typedef struct st_rwlock *st_rwlock_t;
typedef struct st_pool *st_pool_t;
typedef struct st_gen *st_gen_t;

/*
 * ---- Task groups ----
 *
 * A task is a function that runs on its own thread. It fails by returning a negative number with
 * errno set (an errno of 0 is reported as EIO). Any other return, or an exit, is a success.
 *
 * Cancelling a group is permanent. Every call that would block in one of its tasks fails with
 * ECANCELED, and the groups that those tasks have created, or create later, are cancelled too.
 * Cancellation is cooperative: each task cleans up and returns. Threads from st_thread_create() are
 * in no group, whichever thread created them.
 */

/*
 * Returns a new group that runs at most `limit` tasks at once (0 for no limit). `stack_size` is as
 * for st_thread_create(). The first failure of a task cancels the group. So does `timeout`, which
 * is the failure ETIME if a task is still running. If the caller exits without destroying the
 * group, it first cancels the group and waits for its tasks; another thread must then destroy it.
 */
st_group_t st_group_new(int limit, int stack_size, st_utime_t timeout);

/*
 * Cancels `group`, waits uninterruptibly for its tasks, and frees it. Can switch. Preserves errno,
 * and never gives EBUSY. Errors: EDEADLK, the caller is a task of `group` or of a descendant.
 */
int st_group_destroy(st_group_t group);

/*
 * Appends task(arg) to the run queue. After a return of 0 the task will run, even if it is
 * cancelled first, so it may own `arg`. Any thread of the VP may spawn. Can switch, but only to
 * wait up to `timeout` while `group` is at its limit. A failed spawn is not a failure of the group.
 * Errors: ECANCELED, `group` is cancelled; ENOMEM.
 */
int st_group_spawn(st_group_t group, int (*task)(void *arg), void *arg, st_utime_t timeout);

/*
 * Waits until `group` has no task, and never returns earlier. `timeout`, an interrupt or the
 * caller's cancellation cancels the group, the first two as the failure ETIME or EINTR, and the
 * wait continues. Returns 0, or -1 with the group's first error. A group that is not cancelled can
 * be reused. Can switch. Errors: EDEADLK, the caller is a task of `group` or of a descendant.
 */
int st_group_wait(st_group_t group, st_utime_t timeout);

/* Cancels `group`, which is not itself a failure. The group's own tasks may call this. */
int st_group_cancel(st_group_t group);

/*
 * Returns 1 if the calling thread is cancelled, or else 0. A thread cannot be cancelled until it
 * switches, so a long computation calls st_thread_yield() before each check.
 */
int st_cancelled(void);

/* st_thread_join() with a timeout, after which the thread can still be joined. Can switch. */
int st_thread_timedjoin(st_thread_t thread, void **retvalp, st_utime_t timeout);

/* ---- Task graphs: tasks with dependencies (a DAG) ---- */

/* Returns an empty graph. `limit` and `stack_size` are as for a group. */
st_graph_t st_graph_new(int limit, int stack_size);

/* Frees `graph`. Errors: EBUSY, it is running. */
int st_graph_destroy(st_graph_t graph);

/* Adds a node for task(arg), and returns its index, from 0. Errors: EBUSY, as above; ENOMEM. */
int st_graph_node(st_graph_t graph, int (*task)(void *arg), void *arg);

/* Makes node `after` depend on node `before`. Errors: EINVAL, no such node; EBUSY; ENOMEM. */
int st_graph_edge(st_graph_t graph, int before, int after);

/*
 * Runs each node once all its predecessors have succeeded. A failure cancels the nodes that depend
 * on it, which never run; the others continue. `timeout`, an interrupt or the caller's cancellation
 * cancels them all. Returns when no node is running: 0 if all succeeded, or else -1 with the first
 * error. A graph can be run again. Can switch. Errors: ELOOP, the graph has a cycle and no node was
 * run; EBUSY; ENOMEM.
 */
int st_graph_run(st_graph_t graph, st_utime_t timeout);

/*
 * Returns 0 if `node` succeeded in the latest run, or else -1 with its error: ECANCELED if it did
 * not run. Errors: EINVAL, no such node; EINPROGRESS, the graph is running and `node` has not
 * ended.
 */
int st_graph_result(st_graph_t graph, int node);

/* ---- Channels: FIFO queues of fixed-size messages, each copied and received exactly once ---- */

/*
 * A shared channel is thread-safe: it may be used from any VP, and from OS threads that have none,
 * where a wait blocks the OS thread. Its waiters are not strictly FIFO, and a VP's first wait on
 * one can fail with ENOMEM or EMFILE. Like a pthread mutex, it is unusable in the child of a fork
 * if another OS thread was using it.
 */
#define ST_CHAN_SHARED 1

/*
 * Returns a new channel that buffers up to `capacity` messages of `size` bytes. If `capacity` is 0
 * it is unbuffered: a send waits for a receive. If `size` is 0, `message` may be NULL below.
 * `flags` is 0 or ST_CHAN_SHARED. Errors: EINVAL.
 */
st_chan_t st_chan_new(size_t size, size_t capacity, int flags);

/* Frees `chan` and discards its buffered messages. */
int st_chan_destroy(st_chan_t chan);

/*
 * Copy a message from `message` to `chan`, or from `chan` to `message`. Can switch, and for
 * fairness occasionally yield even if they need not wait. Errors: EPIPE, `chan` is closed and, for
 * a receive, empty.
 */
int st_chan_send(st_chan_t chan, const void *message, st_utime_t timeout);
int st_chan_recv(st_chan_t chan, void *message, st_utime_t timeout);

/*
 * Makes waiting and later sends fail. Buffered messages can still be received. Errors: EPIPE,
 * `chan` is already closed.
 */
int st_chan_close(st_chan_t chan);

enum st_op {
    ST_SKIP,     /* a case that is never chosen */
    ST_RECV,     /* receive from `chan` into `message` */
    ST_SEND,     /* send `message` on `chan` */
    ST_READABLE, /* `fd` can be read, or has hung up or failed */
    ST_WRITABLE  /* the same for writing */
};

struct st_case {
    enum st_op op;
    int error; /* set in the chosen case: 0; EPIPE, as above; EBADF, `fd` was closed meanwhile */
    st_chan_t chan;
    void *message;
    st_netfd_t fd;
};

/*
 * Waits until one of the `count` `cases` is ready, executes only that one, and returns its index.
 * Among ready cases the choice is uniformly random. Without a VP, only shared channels may be used.
 * Can switch. Errors: ENOMEM.
 */
int st_select(struct st_case *cases, int count, st_utime_t timeout);

/*
 * ---- Latches and futures: one-shot events ----
 *
 * `name` is copied, and may be NULL. It lets any thread of the VP find the object until that is
 * destroyed. Latches and futures have separate namespaces. Errors: EEXIST from st_latch_new() and
 * st_future_new(); ENOENT from st_latch_find() and st_future_find().
 */

/* A countdown latch opens permanently after `count` calls of st_latch_arrive(). */
st_latch_t st_latch_new(const char *name, int count);
st_latch_t st_latch_find(const char *name);
int st_latch_destroy(st_latch_t latch);

/* Decrements the count. Errors: EALREADY, `latch` is open. */
int st_latch_arrive(st_latch_t latch);

/* Waits until the latch is open. Can switch. */
int st_latch_wait(st_latch_t latch, st_utime_t timeout);

/* A future is set once, and any number of threads can get its value. */
st_future_t st_future_new(const char *name);
st_future_t st_future_find(const char *name);
int st_future_destroy(st_future_t future);

/* Sets `future` to `value` and wakes its waiters. Errors: EALREADY, it is already set. */
int st_future_set(st_future_t future, void *value);

/* Waits until `future` is set, and stores its value in *valuep unless that is NULL. Can switch. */
int st_future_get(st_future_t future, void **valuep, st_utime_t timeout);

/* ---- Semaphores and read-write locks ---- */

/* A semaphore starts with `count` permits. */
st_sem_t st_sem_new(int count);
int st_sem_destroy(st_sem_t sem);

/* Waits for a permit and takes it. Can switch. */
int st_sem_wait(st_sem_t sem, st_utime_t timeout);

/* Passes a permit to the first waiter, or increments the count. Errors: EOVERFLOW, at INT_MAX. */
int st_sem_post(st_sem_t sem);

/* A lock for many readers or one writer. Destroying one that is held gives EBUSY. */
st_rwlock_t st_rwlock_new(void);
int st_rwlock_destroy(st_rwlock_t lock);

/*
 * Acquire `lock` for reading or for writing. A reader queues behind a waiting writer, so read locks
 * are not recursive. Can switch. Errors: EDEADLK, the caller holds `lock` for writing.
 */
int st_rwlock_rdlock(st_rwlock_t lock, st_utime_t timeout);
int st_rwlock_wrlock(st_rwlock_t lock, st_utime_t timeout);

/* Releases a read or write lock. Errors: EPERM, `lock` is free or another thread is its writer. */
int st_rwlock_unlock(st_rwlock_t lock);

/* ---- Pools of reusable resources, such as database connections ---- */

/*
 * Returns a new pool of at most `limit` resources, created on demand. create(arg, timeout) returns
 * a resource, or NULL with errno set; dispose(resource) destroys one. Both may block, and run in
 * the thread whose call needs them. Errors: EINVAL, `limit` is less than 1.
 */
st_pool_t st_pool_new(int limit, void *(*create)(void *arg, st_utime_t timeout),
                      void (*dispose)(void *resource), void *arg);

/*
 * Disposes of the resources and frees `pool`. If dispose() throws, call this again for the
 * remaining ones. Can switch. Errors: EBUSY, a resource is taken or is being disposed of.
 */
int st_pool_destroy(st_pool_t pool);

/*
 * Returns the most recently returned resource, or a new one, waiting if `limit` are taken. create()
 * gets the same `timeout`. Can switch. Errors: those of create(); ENOMEM.
 */
void *st_pool_take(st_pool_t pool, st_utime_t timeout);

/* Returns `resource` to `pool` for reuse. Errors: EINVAL, no resource is taken. */
int st_pool_give(st_pool_t pool, void *resource);

/* Disposes of a broken `resource` instead, and frees its slot. Can switch. Errors: the same. */
int st_pool_discard(st_pool_t pool, void *resource);

/*
 * ---- Generators (asymmetric coroutines) ----
 *
 * A generator has a stack but is not a thread: it runs as the thread that resumes it. So it may
 * block, resume other generators, and be interrupted or cancelled, as a called function may.
 * Resuming and yielding let no other thread run. `result` may be NULL. If a thread exits inside
 * generators, they end.
 */

/* Returns a generator whose first resume calls body(arg). `stack_size` is as for a thread. */
st_gen_t st_gen_new(void *(*body)(void *arg), void *arg, int stack_size);

/*
 * Frees `gen`. If it is suspended, it is first run to its end, with the pending st_gen_yield() and
 * any later one failing with ECANCELED. Can switch. Errors: EBUSY, it is running.
 */
int st_gen_destroy(st_gen_t gen);

/*
 * Runs `gen` until it yields (returns 1) or its body returns (returns 0), and stores that value in
 * *result. `value` is passed to the pending st_gen_yield(), if any. Can switch. Errors: EBUSY,
 * `gen` is running; ESRCH, it has ended.
 */
int st_gen_resume(st_gen_t gen, void *value, void **result);

/*
 * Passes `value` to the resumer. Returns 0 when resumed again, with that call's value in *result.
 * Errors: ECANCELED, the generator is being destroyed and should return; EPERM, the caller is not
 * in a generator.
 */
int st_gen_yield(void *value, void **result);

/* ---- Offloading: a thread pool for blocking calls and CPU-bound work ---- */

/*
 * Runs job(arg) on one of the process's pool of OS threads, which have no VP and block signals.
 * Returns 0 once it has run, with errno as the job left it. Jobs wait in the queue named `queue`
 * (NULL for the default). Queues are served round-robin, those with few running jobs first. The
 * library uses "files" and "lookup"; the latter gets three quarters of the limit. Can switch.
 *
 * A timeout, interrupt or cancellation withdraws a job that has not started. For one that has:
 *
 *   - If `release` is NULL, the job borrows `arg`, which may be on the caller's stack. It is waited
 *     for, by st_destroy() too, and the call succeeds. An interrupt stays pending.
 *   - Otherwise the job is abandoned. After any failure `arg` is no longer the caller's:
 *     release(arg) has been called, or the pool's thread will call it when the job ends.
 *
 * In the child of a fork, calls that were in progress fail with ECANCELED, and a job that had
 * started is not released. Errors: ENOMEM, EMFILE; EAGAIN, no OS thread could be started.
 */
int st_offload(const char *queue, void (*job)(void *arg), void *arg, void (*release)(void *arg),
               st_utime_t timeout);

/*
 * Sets the thread pool's maximum size to `thread_count`, and returns the previous limit. Workers
 * start on demand, and exit when idle. Needs no VP. Errors: EINVAL, `thread_count` is less than 1.
 *
 * By default the queues share 64 threads, and a queue with fewer than 4 running jobs gets reserve
 * threads beyond those, so that no queue starves another. A limit that is set here is strict: it
 * has no reserve.
 */
int st_offload_limit(int thread_count);

/* ---- Multiple VPs, for multiple cores ---- */

/*
 * Starts `count` OS threads (0 for one per available CPU: the smaller of the affinity mask's count
 * and the cgroup CPU quota, rounded up), each with a VP on which task(index, arg) runs as in a
 * group, on a stack of 1 MiB. When a task returns, its VP is destroyed. The first failure cancels
 * all the tasks, as does the caller's interrupt or cancellation. Returns when all have ended: 0, or
 * -1 with the first failure. Needs no VP; with one, can switch. Errors: st_init's; EAGAIN, an OS
 * thread could not be started; ECANCELED, in the child of a fork.
 */
int st_vp_run(int count, int (*task)(int index, void *arg), void *arg);

/*
 * Cancels all the tasks of the st_vp_run() that started the caller's VP, including this VP's. Their
 * ECANCELED is then not a failure. Errors: EPERM, st_vp_run() did not start this VP.
 */
int st_vp_stop(void);

#ifdef __cplusplus
}
#endif

#endif
