/*
 * Task groups. Threads own groups and groups contain tasks, which forms a tree that cancellation
 * propagates down. A task's node is on its own stack, so spawning allocates nothing.
 */
#include "group.h"

#include "st_flow.h"
#include "vp_local.h"

#include <stdlib.h>

/* A task that has started, or another thread that has made a group. */
struct st__task {
    st_group_t group; /* nullptr for the latter */
    st_thread_t thread;
    struct st__link link;         /* in `group->tasks` */
    struct st__link owned_groups; /* the groups that it has created */
    struct st__cleanup cleanup;
};

struct st_group {
    struct st__local local;
    size_t running_count; /* slots in use: tasks, started or not, and woken spawners */
    size_t limit;
    size_t refcount; /* the handle and each waiting call */
    int stack_size;
    int error;         /* the first failure */
    bool is_cancelled; /* implies that its tasks and their groups are */
    struct st__link tasks;
    struct st__queue spawners, waiters;

    struct st__task *owner; /* nullptr once that has exited */
    struct st__link link;   /* in `owner->owned_groups` */
    st_group_t next_to_cancel;
    size_t depth;             /* number of ancestors, which live while it has a task */
    st_group_t jump_ancestor; /* an ancestor, or itself for a root; see set_parent() */

    st_thread_t deadline_thread; /* sleeps until the deadline, if there is one */
    st_utime_t deadline;
};

static inline void set_task(st_thread_t thread, struct st__task *task)
{
    *st__get_layer_pointer(thread) = task;
}

static void unref_group(st_group_t group)
{
    if (--group->refcount == 0)
        st__local_free(&group->local);
}

/* ---- The tree ---- */

/*
 * Sets `depth` and `jump_ancestor`. Two consecutive jumps of equal length are merged into the next,
 * so lengths are 1, 3, 7 and so on (skew binary), and any ancestor is reached in O(log depth)
 * steps.
 */
static void set_parent(st_group_t group, st_group_t parent)
{
    st_group_t target = parent->jump_ancestor;
    const bool has_equal_jumps =
        parent->depth - target->depth == target->depth - target->jump_ancestor->depth;

    group->depth = parent->depth + 1;
    group->jump_ancestor = has_equal_jumps ? target->jump_ancestor : parent;
}

static bool is_caller_inside(const struct st_group *group)
{
    const struct st__task *const task = st__get_task(st__get_current_thread());
    const struct st_group *ancestor = task ? task->group : nullptr;

    while (ancestor && ancestor->depth > group->depth)
        ancestor = ancestor->jump_ancestor->depth >= group->depth ? ancestor->jump_ancestor
                                                                  : ancestor->owner->group;
    return ancestor == group;
}

/* ---- Cancellation ---- */

static void mark_cancelled(st_group_t group, st_group_t *worklist)
{
    if (group->is_cancelled)
        return;
    group->is_cancelled = true;
    group->next_to_cancel = *worklist;
    *worklist = group;
}

/* Cancels `group` and its descendants. Iterative, as deep nesting could overflow the stack. */
static void cancel_group(st_group_t group)
{
    st_group_t worklist = nullptr;

    mark_cancelled(group, &worklist);
    while ((group = worklist)) {
        worklist = group->next_to_cancel;
        if (group->deadline_thread)
            st__abort_wait(group->deadline_thread, ST__CANCEL);
        while (st__queue_wake(&group->spawners))
            group->running_count++;
        ST__FOR_EACH (link, &group->tasks) {
            struct st__task *const task = ST__CONTAINER_OF(link, struct st__task, link);

            st__abort_wait(task->thread, ST__CANCEL);
            ST__FOR_EACH (owned_groups, &task->owned_groups)
                mark_cancelled(ST__CONTAINER_OF(owned_groups, struct st_group, link), &worklist);
        }
    }
}

/* Cancels `group`, and records `error` unless it already has one. */
static void fail_group(st_group_t group, int error)
{
    if (!group->error)
        group->error = error;
    cancel_group(group);
}

int st_group_cancel(st_group_t group)
{
    if (st__local_check(group) < 0)
        return -1;
    cancel_group(group);
    return 0;
}

int st_cancelled(void)
{
    return st__vp && (st__get_pending_aborts() & ST__CANCEL);
}

/* Once this thread is cancelled, the group may have been freed. */
static void *watch_deadline(void *arg)
{
    st_group_t group = arg;

    if (!st_cancelled() && st_usleep(st__get_remaining_time(group->deadline)) == 0)
        fail_group(group, group->running_count > 0 ? ETIME : 0);
    return nullptr;
}

/* ---- Waiting ---- */

/* Waits uninterruptibly until `group` has no task. */
static void drain_group(st_group_t group)
{
    static const struct st__wait_type draining = {.name = "group"};

    while (group->running_count > 0)
        st__wait(&group->waiters, &draining, ST_UTIME_NO_TIMEOUT);
}

int st_group_wait(st_group_t group, st_utime_t timeout)
{
    static const struct st__wait_type waiting = {.name = "group",
                                                 .abort_mask = ST__INTERRUPT | ST__CANCEL};

    if (st__local_check(group) < 0)
        return -1;
    if (is_caller_inside(group))
        return st__fail(EDEADLK);

    const st_utime_t deadline = st__get_deadline(timeout);

    /* Another task may be spawned between the last task's end and the caller's resumption. */
    for (group->refcount++; group->running_count > 0; timeout = st__get_remaining_time(deadline)) {
        if (st__wait(&group->waiters, &waiting, timeout) < 0 &&
            (group->running_count > 0 || errno == EINTR)) {
            fail_group(group, errno == ECANCELED ? 0 : errno);
            drain_group(group);
        }
    }

    const int error = group->error;

    unref_group(group);
    return error ? st__fail(error) : 0;
}

int st_thread_timedjoin(st_thread_t thread, void **retvalp, st_utime_t timeout)
{
    return st__join(thread, retvalp, timeout);
}

/* ---- Tasks ---- */

static void detach_from_owner(st_group_t group)
{
    st__list_detach(&group->link);
    group->owner = nullptr;
}

/* Passes a slot to the first waiting spawner, or frees it. */
static inline void release_slot(st_group_t group)
{
    if (!st__queue_wake(&group->spawners) && --group->running_count == 0)
        st__queue_wake_all(&group->waiters);
}

bool st__owns_group(st_thread_t thread)
{
    const struct st__task *const task = st__get_task(thread);

    return task && !st__list_is_empty(&task->owned_groups);
}

/* During VP teardown no task can run, so the groups are only detached. */
void st__end_owned_groups(struct st__task *task)
{
    ST__FOR_EACH (link, &task->owned_groups)
        if (!st__is_orphaned(ST__CONTAINER_OF(link, struct st_group, link)))
            cancel_group(ST__CONTAINER_OF(link, struct st_group, link));
    while (!st__list_is_empty(&task->owned_groups)) {
        st_group_t group = ST__CONTAINER_OF(task->owned_groups.next, struct st_group, link);

        group->refcount++;
        if (!st__is_orphaned(group))
            drain_group(group);
        detach_from_owner(group);
        unref_group(group);
    }
}

/* The VP may be destroyed during the wait, and then the task's cleanup has to run again. */
ST__SLOW static void end_remaining_groups(struct st__task *task)
{
    st__cleanup_push(st__get_thread_cleanups(task->thread), &task->cleanup, task->cleanup.run);
    st__end_owned_groups(task);
    st__cleanup_remove(st__get_thread_cleanups(task->thread), &task->cleanup);
}

static inline void end_task(struct st__task *task)
{
    if (!st__list_is_empty(&task->owned_groups))
        end_remaining_groups(task);
    set_task(task->thread, nullptr);
    if (task->group && !st__is_orphaned(task->group)) {
        st__list_remove(&task->link);
        release_slot(task->group);
    }
}

static void end_task_at_thread_exit(struct st__cleanup *cleanup)
{
    end_task(ST__CONTAINER_OF(cleanup, struct st__task, cleanup));
}

static void *task_main(void *)
{
    st_thread_t self = st__get_current_thread();
    struct st__task_start *const start = st__get_task_start(self);
    st_group_t group = start->owner;
    int (*const function)(void *) = start->function;
    void *const arg = start->arg;
    struct st__task task = {.group = group, .thread = self};

    start->arg = nullptr; /* or a leak checker would count it as a reference */
    set_task(self, &task);
    st__set_reported_function(self, (void (*)(void))function);
    st__list_init(&task.owned_groups);
    st__cleanup_push(st__get_thread_cleanups(self), &task.cleanup, end_task_at_thread_exit);
    st__list_append(&group->tasks, &task.link);
    if (group->is_cancelled)
        st__add_pending_aborts(ST__CANCEL);

    const int error = st__get_task_error(function(arg));

    if (ST__UNLIKELY(error))
        fail_group(group, error);
    /* Thread exit would run these too, but after `task` has gone out of scope. */
    st__run_key_destructors(self);
    if (ST__UNLIKELY(*st__get_thread_cleanups(self) != &task.cleanup)) {
        st__cleanups_run(st__get_thread_cleanups(self));
    } else {
        *st__get_thread_cleanups(self) = task.cleanup.next;
        end_task(&task);
    }
    return nullptr; /* NOLINT(*StackAddressEscape): both branches above unlink `task` */
}

/* Creates the task's thread in a slot that the caller has reserved. */
static inline int start_task(st_group_t group, int (*task)(void *), void *arg)
{
    st_thread_t thread = group->is_cancelled
                             ? st__fail_null(ECANCELED)
                             : st_thread_create(task_main, nullptr, 0, group->stack_size);

    if (!thread) {
        release_slot(group);
        return -1;
    }
    *st__get_task_start(thread) = (struct st__task_start){group, task, arg};
    return 0;
}

[[gnu::noinline]] static int wait_and_spawn(st_group_t group, int (*task)(void *), void *arg,
                                            st_utime_t timeout)
{
    static const struct st__wait_type spawning = {.name = "spawn",
                                                  .abort_mask = ST__INTERRUPT | ST__CANCEL};

    /* On success the slot keeps `group` alive. On failure it may have been freed. */
    if (st__wait_with_data(nullptr, &group->spawners, &spawning, timeout) < 0)
        return -1;
    return start_task(group, task, arg);
}

int st_group_spawn(st_group_t group, int (*task)(void *arg), void *arg, st_utime_t timeout)
{
    if (st__local_check(group) < 0)
        return -1;
    if (!task)
        return st__fail(EINVAL);
    if (group->running_count >= group->limit && !group->is_cancelled)
        return wait_and_spawn(group, task, arg, timeout);
    group->running_count++;
    return start_task(group, task, arg);
}

/* ---- Creation and destruction ---- */

static void end_owner(struct st__cleanup *cleanup)
{
    struct st__task *const task = ST__CONTAINER_OF(cleanup, struct st__task, cleanup);

    end_task(task);
    free(task);
}

/* Allocates the record for a thread that is not a task. */
ST__SLOW static struct st__task *create_owner_record(st_thread_t self)
{
    struct st__task *const task = calloc(1, sizeof *task);

    if (!task)
        return nullptr;
    task->thread = self;
    st__list_init(&task->owned_groups);
    st__cleanup_push(st__cleanup_find_link(st__get_thread_cleanups(self), end_owner),
                     &task->cleanup, end_owner);
    set_task(self, task);
    return task;
}

st_group_t st_group_new(int limit, int stack_size, st_utime_t timeout)
{
    if (limit < 0 || stack_size < 0)
        return st__fail_null(EINVAL);

    st_group_t group = st__local_new(sizeof *group, 0);

    if (!group)
        return nullptr;

    st_thread_t self = st__get_current_thread();

    group->limit = limit ? (size_t)limit : SIZE_MAX;
    group->refcount = 1;
    group->stack_size = stack_size;
    group->is_cancelled = st__get_pending_aborts() & ST__CANCEL;
    group->jump_ancestor = group;
    st__list_init(&group->tasks);
    st__queue_init(&group->spawners);
    st__queue_init(&group->waiters);
    group->owner = st__get_task(self) ? st__get_task(self) : create_owner_record(self);

    const bool has_deadline = timeout != ST_UTIME_NO_TIMEOUT && !group->is_cancelled;

    if (group->owner && has_deadline) {
        group->deadline = st__get_deadline(timeout);
        group->deadline_thread = st_thread_create(watch_deadline, group, 0, 0);
    }
    if (!group->owner || (has_deadline && !group->deadline_thread)) {
        unref_group(group);
        return nullptr;
    }
    st__list_append(&group->owner->owned_groups, &group->link);
    if (group->owner->group)
        set_parent(group, group->owner->group);
    return group;
}

int st_group_destroy(st_group_t group)
{
    if (st__local_check_destroy(group) < 0)
        return -1;
    if (st__is_orphaned(group)) {
        detach_from_owner(group);
        st__local_free(&group->local); /* its other holders vanished with the VP */
        return 0;
    }
    if (is_caller_inside(group))
        return st__fail(EDEADLK);
    cancel_group(group);
    drain_group(group);
    detach_from_owner(group);
    unref_group(group);
    return 0;
}
