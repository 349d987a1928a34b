/* Collects a dump: requests a description from each VP, and samples those that do not answer. */
#include "dump.h"

#include "core/inbox.h"
#include "core/observed_switch.h"
#include "core/os_thread.h"
#include "monitor.h"
#include "report_output.h"
#include "sample.h"

#include <fcntl.h>
#include <stdlib.h>

constexpr int ANSWER_TIMEOUT_US = 500000; /* a responsive VP answers a thousand times sooner */
constexpr int POLL_INTERVAL_US = 1000;    /* about the time that a small VP takes to answer */

struct text {
    char *bytes; /* nullptr if memory ran out */
    size_t size;
};

/* A request to one VP, protected by the registry lock. It is listed while PENDING. */
struct request {
    struct st__link link;
    struct st__vp *vp; /* may have been destroyed */
    int wakeup_fd;     /* from st__poller_wake() */
    enum { PENDING, IN_PROGRESS, ANSWERED } state;
    struct text answer;
};

static struct st__link pending_requests = {&pending_requests, &pending_requests};

static FILE *open_text(struct text *text)
{
    *text = (struct text){};
    return open_memstream(&text->bytes, &text->size);
}

static void close_text(struct text *text, FILE *out, bool is_complete)
{
    is_complete = is_complete && !ferror(out);
    if (fclose(out) != 0 || !is_complete) {
        free(text->bytes);
        text->bytes = nullptr;
    }
}

/* ---- Answering ---- */

static struct request *claim_request(const struct st__vp *vp)
{
    struct request *found = nullptr;

    st__registry_lock();
    ST__FOR_EACH (link, &pending_requests)
        if (ST__CONTAINER_OF(link, struct request, link)->vp == vp)
            found = ST__CONTAINER_OF(link, struct request, link);
    if (found) {
        st__list_remove(&found->link);
        found->state = IN_PROGRESS;
    }
    st__registry_unlock();
    return found;
}

void st__answer_dump_requests(const struct st__vp *vp)
{
    struct request *request;

    while ((request = claim_request(vp))) {
        FILE *const out = open_text(&request->answer);

        if (out)
            close_text(&request->answer, out, st__dump_threads(vp, out) == 0);
        st__registry_lock();
        request->state = ANSWERED;
        st__registry_unlock();
    }
}

void st__dump_reset_after_fork(void)
{
    st__list_init(&pending_requests);
}

/* ---- Requesting ---- */

/* Returns an array of *count requests, one for each VP, or nullptr. */
static struct request *send_requests(size_t *count)
{
    st__registry_lock();
    *count = st__list_get_length(&st__registry);

    struct request *const requests = calloc(*count + 1, sizeof *requests);
    struct request *request = requests;

    st__sanitize_begin_racy_reads();
    ST__FOR_EACH (link, &st__registry) {
        struct st__vp *const vp = ST__CONTAINER_OF(link, struct st__vp, link);

        if (!requests || request == requests + *count)
            break;
        request->vp = vp;
        st__list_append(&pending_requests, &request->link);
        vp->debug_request_pending = true;
        request++->wakeup_fd = vp == st__vp ? -1 : st__poller_wake(&vp->poller);
    }
    st__sanitize_end_racy_reads();
    st__registry_unlock();
    return requests;
}

static bool is_registered(const struct st__vp *vp)
{
    ST__FOR_EACH (link, &st__registry)
        if (ST__CONTAINER_OF(link, struct st__vp, link) == vp)
            return true;
    return false;
}

/* Describes only the running thread, which might resume the others at any time. */
static void describe_stalled_vp(struct st__vp *vp, FILE *out)
{
    const uint64_t time_slice = st__get_time_slice(vp);
    const struct _st_thread *const thread = st__get_running_thread(vp);
    char label[ST__LABEL_SIZE];

    fprintf(out, "VP of OS thread %d: no answer in %d ms\n\n", (int)vp->os_thread_id,
            ANSWER_TIMEOUT_US / 1000);
    if (thread == vp->idle)
        return;
    st__format_thread_label(thread, label);
    fprintf(out, "%s has not yielded, ", label);
    st__sample_thread(vp, thread, time_slice, out);
    fputc('\n', out);
}

static void answer_for_stalled_vp(struct request *request)
{
    FILE *const out = open_text(&request->answer);

    st__list_remove(&request->link);
    request->state = ANSWERED;
    if (out && is_registered(request->vp)) {
        st__sanitize_begin_racy_reads();
        describe_stalled_vp(request->vp, out);
        st__sanitize_end_racy_reads();
    }
    if (out)
        close_text(&request->answer, out, true);
}

/* The caller's VP answers meanwhile, so that two concurrent dumps do not deadlock. */
static void wait_for_answer(struct request *request, st_utime_t deadline)
{
    for (bool is_answered = false; !is_answered;) {
        if (st__vp)
            st__handle_debug_request(st__vp);
        st__registry_lock();
        if (request->state == PENDING &&
            (!is_registered(request->vp) || st__get_monotonic_time() >= deadline))
            answer_for_stalled_vp(request);
        is_answered = request->state == ANSWERED;
        st__registry_unlock();
        if (!is_answered)
            st__sleep_os_thread(POLL_INTERVAL_US);
    }
    if (request->wakeup_fd >= 0)
        close(request->wakeup_fd);
}

static void collect_dump(struct text *dump)
{
    FILE *const out = open_text(dump);
    size_t count = 0;
    struct request *const requests = out ? send_requests(&count) : nullptr;
    const st_utime_t deadline = st__get_monotonic_time() + ANSWER_TIMEOUT_US;
    bool is_complete = requests != nullptr;

    if (!out)
        return;
    fprintf(out, "st: dump of process %d\n\n", (int)getpid());
    for (size_t i = 0; requests && i < count; i++) {
        const struct text *const answer = &requests[i].answer;

        wait_for_answer(&requests[i], deadline);
        is_complete = is_complete && answer->bytes && fputs(answer->bytes, out) >= 0;
        free(answer->bytes);
    }
    fputs("st: end of dump\n", out);
    free(requests);
    close_text(dump, out, is_complete);
}

ST__IN_MID_SWITCH static struct st__resumption dump_stack_main(void *arg)
{
    st_thread_t stack = arg, self = st__vp->current;

    st__sanitize_end_switch();
    collect_dump(stack->arg);
    st__sanitize_release_stack(stack);
    st__begin_observed_switch(st__vp, &stack->context, self);
    return (struct st__resumption){&self->context, 0};
}

/* A separate stack spares the caller's, and lets the caller be traced like any suspended thread. */
static void collect_dump_on_new_stack(struct st__vp *vp, struct text *dump)
{
    st_thread_t stack = st__stack_acquire(vp, 0), self = vp->current;

    if (!stack)
        return;
    stack->arg = dump;
    st__begin_observed_switch(vp, &self->context, stack);
    st__md_start(&self->context, stack->top, dump_stack_main, stack);
    st__sanitize_end_switch();
    st__stack_release(vp, stack);
}

/* ---- Public calls ---- */

int st_dump(int osfd)
{
    struct text dump = {};

    ST__PRESERVE_ERRNO {
        if (st__vp)
            collect_dump_on_new_stack(st__vp, &dump);
        else
            collect_dump(&dump);
        if (!dump.bytes)
            return st__fail(ENOMEM);

        const int result = st__write_report(osfd, dump.bytes, dump.size);

        free(dump.bytes);
        if (result < 0)
            return -1;
    }
    return 0;
}

static void handle_dump_signal(int)
{
    st__monitor_request_dump();
}

int st_dump_on_signal(int signo, int osfd)
{
    const struct sigaction action = {.sa_handler = handle_dump_signal,
                                     .sa_flags = SA_RESTART | SA_ONSTACK};
    const int previous_fd = st__signal_dump_fd;

    if (signo == ST__SAMPLE_SIGNAL || signo == SIGSEGV)
        return st__fail(EINVAL);
    /* With an inbox, the VP can be woken for a dump even after descriptors have run out. */
    if (fcntl(osfd, F_GETFD) < 0 || (st__vp && !st__inbox_get_or_create()))
        return -1;
    st__signal_dump_fd = osfd;
    if (st__monitor_apply_settings() == 0 && sigaction(signo, &action, nullptr) == 0)
        return 0;
    st__signal_dump_fd = previous_fd;
    st__monitor_update();
    return st__fail(errno);
}
