/* st_vp_run(): a group of OS threads, each with a VP that runs one task. */
#include "vp_group.h"

#include "core/runtime.h"
#include "cpu_count.h"
#include "lock.h"
#include "st_flow.h"
#include "vp_local.h"

#include <pthread.h>
#include <stdlib.h>

constexpr int TASK_STACK_SIZE = 1 << 20; /* the task is the VP's main function */

struct member {
    struct vp_group *vp_group;
    pthread_t thread;
    struct st__inbox *inbox; /* set while it can be stopped; under the group's lock */
    struct st__post stop_request;
    st_group_t group; /* used only by the member's VP */
};

struct vp_group {
    int (*task)(int index, void *arg);
    void *arg;
    int (*initialize)(void); /* the caller's `vp_initializer` */
    int started_count;

    struct st__lock lock; /* protects the next four fields */
    int live_count;       /* members that have not ended, and the caller while it starts them */
    int error;            /* the first failure */
    bool is_stopping;
    bool is_stop_requested; /* by st_vp_stop() */

    st_thread_t caller; /* nullptr if it has no VP; only its VP uses the fields below */
    struct st__inbox *caller_inbox;
    struct st__post all_ended;
    bool has_ended;
    bool is_forked;       /* this is the child of a fork, which has none of the members */
    struct st__link link; /* in `awaited_groups` */
    struct st__cleanup cleanup;

    int count;
    struct member members[];
};

static thread_local struct vp_group *current_vp_group;
static thread_local struct st__link awaited_groups; /* zero until the VP's first st_vp_run() */
static thread_local int (*vp_initializer)(void);

void st__set_vp_initializer(int (*initialize)(void))
{
    vp_initializer = initialize;
}

/* ---- Stopping ---- */

static void deliver_stop(struct st__post *post)
{
    const struct member *const member = ST__CONTAINER_OF(post, struct member, stop_request);

    if (member->group)
        st_group_cancel(member->group);
}

/* Cancels every task. `error` is the failure that caused it, or 0 for st_vp_stop(). */
static void stop_members(struct vp_group *vp_group, int error)
{
    st__lock(&vp_group->lock);
    if (!error)
        vp_group->is_stop_requested = true;
    else if (!vp_group->error && !(vp_group->is_stop_requested && error == ECANCELED))
        vp_group->error = error;
    for (int i = 0; i < vp_group->count && !vp_group->is_stopping; i++)
        if (vp_group->members[i].inbox)
            st__inbox_post(vp_group->members[i].inbox, &vp_group->members[i].stop_request);
    vp_group->is_stopping = true;
    st__unlock(&vp_group->lock);
}

int st_vp_stop(void)
{
    if (!current_vp_group)
        return st__fail(EPERM);
    stop_members(current_vp_group, 0);
    st__inbox_deliver(st__get_inbox());
    return 0;
}

/* ---- A member ---- */

/* Sets the inbox for stop requests. Returns whether the group is already stopping. */
static bool set_inbox(struct member *member, struct st__inbox *inbox)
{
    struct vp_group *const vp_group = member->vp_group;

    st__lock(&vp_group->lock);
    member->inbox = inbox;

    const bool is_stopping = vp_group->is_stopping;

    st__unlock(&vp_group->lock);
    return is_stopping;
}

static int member_task(void *arg)
{
    struct member *const member = arg;
    struct vp_group *const vp_group = member->vp_group;

    if (set_inbox(member, st__get_inbox()))
        st_group_cancel(member->group);
    return vp_group->task((int)(member - vp_group->members), vp_group->arg);
}

static int run_task(struct member *member)
{
    int (*const initialize)(void) = member->vp_group->initialize;

    if (st_init() < 0 || (initialize && initialize() < 0) || !st__inbox_get_or_create() ||
        !(member->group = st_group_new(0, TASK_STACK_SIZE, ST_UTIME_NO_TIMEOUT)) ||
        st_group_spawn(member->group, member_task, member, ST_UTIME_NO_TIMEOUT) < 0)
        return -1;
    return st_group_wait(member->group, ST_UTIME_NO_TIMEOUT);
}

/* Decrements `live_count`, and notifies the caller when it reaches 0. */
static void decrement_live_count(struct vp_group *vp_group)
{
    st__lock(&vp_group->lock);

    const bool is_last = --vp_group->live_count == 0;

    st__unlock(&vp_group->lock);
    if (is_last && vp_group->caller)
        st__inbox_post(vp_group->caller_inbox, &vp_group->all_ended);
}

static void *member_main(void *arg)
{
    struct member *const member = arg;

    current_vp_group = member->vp_group;
    if (run_task(member) < 0)
        stop_members(member->vp_group, errno);
    set_inbox(member, nullptr);
    st_group_destroy(member->group);
    member->group = nullptr;
    current_vp_group = nullptr;
    st_destroy();
    decrement_live_count(member->vp_group);
    return nullptr;
}

/* ---- The caller ---- */

static void start_members(struct vp_group *vp_group)
{
    for (; vp_group->started_count < vp_group->count; vp_group->started_count++) {
        struct member *const member = &vp_group->members[vp_group->started_count];
        const int error = pthread_create(&member->thread, nullptr, member_main, member);

        if (error) {
            stop_members(vp_group, error);
            break;
        }
    }
    st__lock(&vp_group->lock);
    vp_group->live_count -= vp_group->count - vp_group->started_count;
    st__unlock(&vp_group->lock);
    decrement_live_count(vp_group);
}

/* Joins the members and frees `vp_group`. Returns its first error, or 0. */
static int join_and_free(struct vp_group *vp_group)
{
    for (int i = 0; i < vp_group->started_count && !vp_group->is_forked; i++)
        st__libc.pthread_join(vp_group->members[i].thread, nullptr);

    const int error = vp_group->is_forked ? ECANCELED : vp_group->error;

    if (vp_group->caller)
        st__inbox_unref(vp_group->caller_inbox);
    free(vp_group);
    return error;
}

static void wake_caller(struct vp_group *vp_group)
{
    vp_group->has_ended = true;
    st__wake(vp_group->caller);
}

static void deliver_all_ended(struct st__post *post)
{
    wake_caller(ST__CONTAINER_OF(post, struct vp_group, all_ended));
}

/* Runs if the caller's VP is destroyed during st_vp_run(). */
static void stop_at_teardown(struct st__cleanup *cleanup)
{
    struct vp_group *const vp_group = ST__CONTAINER_OF(cleanup, struct vp_group, cleanup);

    st__list_remove(&vp_group->link);
    if (!vp_group->is_forked)
        stop_members(vp_group, ECANCELED);
    join_and_free(vp_group);
}

static void after_fork_in_child(void)
{
    if (!awaited_groups.next || st__list_is_empty(&awaited_groups))
        return;
    st__inbox_deliver(st__get_inbox());
    ST__FOR_EACH (link, &awaited_groups) {
        struct vp_group *const vp_group = ST__CONTAINER_OF(link, struct vp_group, link);

        vp_group->is_forked = true;
        wake_caller(vp_group);
    }
}

static atomic_int has_fork_handler;

static void register_fork_handler(void)
{
    has_fork_handler = pthread_atfork(nullptr, nullptr, after_fork_in_child) == 0;
}

static int prepare_to_wait(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, register_fork_handler);
    if (!has_fork_handler)
        return st__fail(ENOMEM);
    if (!awaited_groups.next)
        st__list_init(&awaited_groups);
    return st__inbox_get_or_create() ? 0 : -1;
}

static void wait_for_members(struct vp_group *vp_group)
{
    static const struct st__wait_type running = {.name = "VPs",
                                                 .abort_mask = ST__INTERRUPT | ST__CANCEL};
    static const struct st__wait_type joining = {.name = "VPs"};

    st__cleanup_push(st__get_thread_cleanups(vp_group->caller), &vp_group->cleanup,
                     stop_at_teardown);
    st__list_append(&awaited_groups, &vp_group->link);
    if (st__wait(nullptr, &running, ST_UTIME_NO_TIMEOUT) < 0 && !vp_group->is_forked)
        stop_members(vp_group, errno);
    if (!vp_group->has_ended)
        st__wait(nullptr, &joining, ST_UTIME_NO_TIMEOUT);
    st__list_remove(&vp_group->link);
    st__cleanup_remove(st__get_thread_cleanups(vp_group->caller), &vp_group->cleanup);
}

int st_vp_run(int count, int (*task)(int index, void *arg), void *arg)
{
    if (count < 0 || !task)
        return st__fail(EINVAL);
    if (st__vp && prepare_to_wait() < 0)
        return -1;
    if (count == 0)
        count = st__count_available_cpus();

    struct vp_group *const vp_group =
        calloc(1, sizeof *vp_group + (size_t)count * sizeof *vp_group->members);

    if (!vp_group)
        return -1;
    vp_group->task = task;
    vp_group->arg = arg;
    vp_group->initialize = vp_initializer;
    vp_group->count = count;
    vp_group->live_count = count + 1;
    for (int i = 0; i < count; i++)
        vp_group->members[i] =
            (struct member){.vp_group = vp_group, .stop_request.deliver = deliver_stop};
    if (st__vp) {
        vp_group->caller = st__get_current_thread();
        vp_group->caller_inbox = st__get_inbox();
        vp_group->all_ended.deliver = deliver_all_ended;
        st__inbox_ref(vp_group->caller_inbox);
    }
    start_members(vp_group);
    if (vp_group->caller)
        wait_for_members(vp_group);

    const int error = join_and_free(vp_group);

    return error ? st__fail(error) : 0;
}
