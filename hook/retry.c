/* Delays between attempts, and the exponential backoff of a cancelled thread. */
#include "retry.h"

#include <stdlib.h>

/* A thread that unwinds after its cancellation makes a few more calls, which are not delayed. */
constexpr unsigned UNDELAYED_FAILURE_COUNT = 8;

/* Well above the CPU time of a failed call. The delay doubles with each further failure. */
constexpr st_utime_t INITIAL_DELAY_US = 250;

/* Allocated at a thread's first ECANCELED, and freed when it exits. */
struct backoff {
    struct st__cleanup cleanup;
    unsigned failure_count;
    st_utime_t next_delay;
};

static void free_backoff(struct st__cleanup *cleanup)
{
    free(ST__CONTAINER_OF(cleanup, struct backoff, cleanup));
}

/* Counts a failure of the calling thread, and returns its delay. */
static st_utime_t advance_backoff(st_utime_t max_delay)
{
    struct st__cleanup **const link =
        st__cleanup_find_link(st__get_thread_cleanups(st__get_current_thread()), free_backoff);

    if (!*link) {
        struct backoff *const created = malloc(sizeof *created);

        if (!created)
            return st__min(INITIAL_DELAY_US, max_delay);
        *created = (struct backoff){.next_delay = INITIAL_DELAY_US};
        st__cleanup_push(link, &created->cleanup, free_backoff);
    }

    struct backoff *const backoff = ST__CONTAINER_OF(*link, struct backoff, cleanup);
    const st_utime_t delay = backoff->next_delay;

    if (backoff->failure_count < UNDELAYED_FAILURE_COUNT) {
        backoff->failure_count++;
        return 0;
    }
    if (delay < max_delay)
        backoff->next_delay *= 2;
    return st__min(delay, max_delay);
}

int st__fail_with_backoff(st_utime_t max_delay)
{
    static const struct st__wait_type backoff_wait = {.name = "backoff after cancellation"};

    if (errno != ECANCELED)
        return -1;

    const st_utime_t delay = advance_backoff(max_delay);

    if (delay > 0)
        st__wait(nullptr, &backoff_wait, delay);
    else
        st__yield_and_poll();
    return st__fail(ECANCELED);
}

int st__wait_retry_interval(const struct st__wait_type *wait_type, st_utime_t timeout)
{
    if (st__wait(nullptr, wait_type, st__min(timeout, ST__RETRY_INTERVAL_US)) < 0 && errno != ETIME)
        return st__fail_after_wait();
    return 0;
}
