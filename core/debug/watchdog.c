/* The watchdog: reports a thread that runs for longer than a threshold without a context switch. */
#include "monitor.h"
#include "report_output.h"
#include "sample.h"

#include <inttypes.h>
#include <stdlib.h>

static void check_vp(struct st__vp *vp, st_utime_t threshold, st_utime_t elapsed, FILE *out)
{
    struct st__watchdog_state *const state = &vp->watchdog_state;
    const uint64_t time_slice = st__get_time_slice(vp);
    const struct _st_thread *const thread = st__get_running_thread(vp);
    char label[ST__LABEL_SIZE];

    if (!state->is_initialized || time_slice != state->time_slice || thread == vp->idle) {
        if (state->reported_id)
            fprintf(out, "st: stall over: thread %" PRIu64 " yielded after about %llu ms\n",
                    state->reported_id, (state->duration + elapsed) / 1000);
        *state = (struct st__watchdog_state){.is_initialized = true, .time_slice = time_slice};
        return;
    }
    state->duration += elapsed;
    if (state->duration < threshold || state->reported_id)
        return;
    state->reported_id = thread->id;
    st__format_thread_label(thread, label);
    fprintf(out, "st: stall: %s has held the VP of OS thread %d for %llu ms, ", label,
            (int)vp->os_thread_id, state->duration / 1000);
    st__sample_thread(vp, thread, time_slice, out);
}

/* A write to `osfd` may block, so it happens after the registry lock is released. */
void st__watchdog_check(int osfd, st_utime_t threshold, st_utime_t elapsed)
{
    char *text = nullptr;
    size_t size = 0;

    st__registry_lock();

    FILE *const out = open_memstream(&text, &size);

    if (out) {
        st__sanitize_begin_racy_reads();
        ST__FOR_EACH (link, &st__registry)
            check_vp(ST__CONTAINER_OF(link, struct st__vp, link), threshold, elapsed, out);
        st__sanitize_end_racy_reads();
        fclose(out);
    }
    st__registry_unlock();
    st__write_report(osfd, text, size);
    free(text);
}
