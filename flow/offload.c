/* The VP's side of st_offload(): waiting for a job, cancelling it, fork and VP teardown. */
#include "offload.h"

#include "core/runtime.h"
#include "st_flow.h"
#include "thread_pool.h"
#include "vp_local.h"

#include <pthread.h>
#include <stdlib.h>

/* How often st_destroy() polls for a job that borrows its argument. Such jobs are rare. */
constexpr st_utime_t TEARDOWN_POLL_INTERVAL_US = 200;

struct call {
    struct st__job job; /* first, so that a worker can free the call */
    st_thread_t thread;
    struct st__link link; /* in `vp_state.calls` */
    enum { PENDING, DELIVERED, FORKED } outcome;
};

static thread_local struct {
    struct st__link calls; /* in progress; zero until the VP's first call */
    struct st__cleanup cleanup;
} vp_state;

static void deliver_result(struct st__post *post)
{
    struct call *const call = ST__CONTAINER_OF(post, struct call, job.post);

    call->outcome = DELIVERED;
    st__wake(call->thread);
}

/* Frees a call that has failed, and that no worker has. `release` runs last, as it may throw. */
static void free_failed_call(struct call *call)
{
    void (*const release)(void *) = call->job.release;
    void *const arg = call->job.arg;
    const bool owns_arg = call->outcome != FORKED || call->job.state == ST__JOB_QUEUED;

    free(call);
    if (release && owns_arg)
        release(arg);
}

/* Withdraws or abandons a pending call's job. Returns false if it has to be waited for. */
static bool try_cancel_call(struct call *call)
{
    const bool is_withdrawn = st__job_withdraw(&call->job);

    if (!is_withdrawn && !call->job.release)
        return false;
    st__list_remove(&call->link);
    if (is_withdrawn) {
        free_failed_call(call);
        return true;
    }
    st__sanitize_release(&call->job);
    if (atomic_compare_exchange_strong(&call->job.state, &(int){ST__JOB_STARTED},
                                       ST__JOB_ABANDONED))
        return true;
    st__list_append(call->link.next, &call->link); /* restores its position */
    return false;
}

/* ---- Fork and VP teardown ---- */

static void after_fork_in_child(void)
{
    st__workers_after_fork_in_child();
    if (!vp_state.calls.next)
        return;
    st__inbox_deliver(st__get_inbox());
    ST__FOR_EACH (link, &vp_state.calls) {
        struct call *const call = ST__CONTAINER_OF(link, struct call, link);

        if (call->outcome == PENDING) {
            call->outcome = FORKED;
            st__wake(call->thread);
        }
    }
}

static atomic_int has_fork_handlers;

static void register_fork_handlers(void)
{
    has_fork_handlers = pthread_atfork(st__workers_before_fork, st__workers_after_fork_in_parent,
                                       after_fork_in_child) == 0;
}

static int prepare_process(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, register_fork_handlers);
    return has_fork_handlers ? 0 : st__fail(ENOMEM);
}

/*
 * An exception from `release` is unwinding st_destroy(), whose frames will not use the VP again.
 * Runs the rest of the teardown, starting with the remaining calls, before it propagates.
 */
static void finish_teardown_on_unwind(const bool *is_complete)
{
    if (*is_complete)
        return;
    st__push_vp_cleanup(&vp_state.cleanup, vp_state.cleanup.run);
    st_destroy();
}

/* Ends every call before the VP's stacks are freed, as jobs may borrow from them. */
static void end_calls(struct st__cleanup *)
{
    [[gnu::cleanup(finish_teardown_on_unwind)]] bool is_complete = false;

    ST__FOR_EACH (link, &vp_state.calls)
        if (ST__CONTAINER_OF(link, struct call, link)->outcome == PENDING)
            try_cancel_call(ST__CONTAINER_OF(link, struct call, link));
    ST__FOR_EACH (link, &vp_state.calls) {
        struct call *const call = ST__CONTAINER_OF(link, struct call, link);

        for (; call->outcome == PENDING; st__inbox_deliver(st__get_inbox()))
            st__sleep_os_thread(TEARDOWN_POLL_INTERVAL_US);
        st__list_remove(&call->link);
        free_failed_call(call);
    }
    vp_state.calls.next = nullptr;
    is_complete = true; /* NOLINT(clang-analyzer-deadcode.DeadStores): the cleanup reads it */
}

ST__SLOW static int prepare_vp(void)
{
    if (!st__vp)
        return st__fail(EPERM);
    if (prepare_process() < 0 || !st__inbox_get_or_create())
        return -1;
    st__list_init(&vp_state.calls);
    st__push_vp_cleanup(&vp_state.cleanup, end_calls);
    return 0;
}

/* ---- Submitting and waiting ---- */

static struct call *submit_call(const char *queue, void (*job)(void *), void *arg,
                                void (*release)(void *))
{
    if (!vp_state.calls.next && prepare_vp() < 0)
        return nullptr;

    struct call *const call = malloc(sizeof *call);

    if (!call)
        return nullptr;
    *call = (struct call){
        .job = {.post.deliver = deliver_result,
                .inbox = st__get_inbox(),
                .queue_name = queue,
                .run = job,
                .release = release,
                .arg = arg},
        .thread = st__get_current_thread(),
    };
    st__list_append(&vp_state.calls, &call->link);
    if (st__job_submit(&call->job) == 0)
        return call;
    st__list_remove(&call->link);
    free(call);
    return nullptr;
}

static int wait_for_call(struct call *call, const struct st__wait_type *wait_type,
                         st_utime_t timeout)
{
    static const struct st__wait_type finishing = {.name = "offload"};
    int error;

    if (st__wait(nullptr, wait_type, timeout) < 0) {
        error = errno;
        if (call->outcome == PENDING && try_cancel_call(call))
            return st__fail(error);
        if (error == EINTR)
            st__add_pending_aborts(ST__INTERRUPT);
        if (call->outcome == PENDING)
            st__wait(nullptr, &finishing, ST_UTIME_NO_TIMEOUT);
    }
    st__list_remove(&call->link);
    if (call->outcome == FORKED) {
        free_failed_call(call);
        return st__fail(ECANCELED);
    }
    error = call->job.error;
    free(call);
    st__set_errno(error);
    return 0;
}

/* Checks the arguments, and fails before submitting if an abort is already pending. */
static int check_call(void (*job)(void *), const struct st__wait_type *wait_type)
{
    if (!job || !st__vp)
        return st__fail(job ? EPERM : EINVAL);
    return st__get_pending_aborts() & wait_type->abort_mask
               ? st__wait(nullptr, wait_type, ST_UTIME_NO_TIMEOUT)
               : 0;
}

int st__offload(const char *queue, void (*job)(void *arg), void *arg, void (*release)(void *arg),
                const struct st__wait_type *wait_type, st_utime_t timeout)
{
    struct call *const call =
        check_call(job, wait_type) < 0 ? nullptr : submit_call(queue, job, arg, release);

    if (call)
        return wait_for_call(call, wait_type, timeout);

    if (release)
        ST__PRESERVE_ERRNO
            release(arg);
    return st__fail(errno);
}

int st_offload(const char *queue, void (*job)(void *arg), void *arg, void (*release)(void *arg),
               st_utime_t timeout)
{
    static const struct st__wait_type offloading = {.name = "offload",
                                                    .abort_mask = ST__INTERRUPT | ST__CANCEL};

    return st__offload(queue, job, arg, release, &offloading, timeout);
}

int st_offload_limit(int thread_count)
{
    if (thread_count < 1)
        return st__fail(EINVAL);
    return prepare_process() < 0 ? -1 : st__workers_set_limit(thread_count);
}
