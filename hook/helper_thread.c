/* Running one blocking call on an OS thread of its own, which reports its end to an eventfd. */
#include "helper_thread.h"

#include "join.h"
#include "retry.h"
#include "scratch.h"
#include "st_hook.h"

#include <sys/eventfd.h>

struct helper {
    struct st__cleanup cleanup;
    void (*function)(void *arg);
    void *arg;
    struct st__scratch_fd event;
    pthread_t thread;
    pid_t pid; /* of the process that has `thread` */
    bool has_returned;
};

static void *run_helper(void *arg)
{
    const struct helper *const helper = arg;

    helper->function(helper->arg);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    eventfd_write(helper->event.fd, 1);
    return nullptr;
}

/* The join must not park, since this also runs during st_destroy(). */
static void stop_helper(struct st__cleanup *cleanup)
{
    const struct helper *const helper = ST__CONTAINER_OF(cleanup, struct helper, cleanup);

    if (helper->pid != st__cached_pid)
        return;
    if (!helper->has_returned)
        pthread_cancel(helper->thread);

    const int was_bypassing = st_hook_bypass(1);

    pthread_join(helper->thread, nullptr);
    st_hook_bypass(was_bypassing);
}

/* Returns 0 or an error number. Retries if the poller is short of memory. */
static int wait_for_helper(struct helper *helper, const struct st__wait_type *wait_type)
{
    struct pollfd entry = {helper->event.fd, POLLIN, 0};

    while (st__wait_raw(&entry, 1, wait_type, ST_UTIME_NO_TIMEOUT) < 0)
        if (errno == ECANCELED || st__wait_retry_interval(wait_type, ST_UTIME_NO_TIMEOUT) < 0)
            return ECANCELED;
    helper->has_returned = entry.revents & POLLIN;
    return helper->pid == st__cached_pid ? 0 : ECHILD;
}

int st__run_on_helper_thread(void (*function)(void *arg), void *arg,
                             const struct st__wait_type *wait_type)
{
    struct helper helper = {.function = function, .arg = arg, .pid = st__cached_pid};
    int error = EAGAIN;

    if (st__get_pending_aborts() & wait_type->abort_mask) {
        error = ECANCELED;
    } else if (st__scratch_fd_open(&helper.event, eventfd(0, EFD_CLOEXEC)) == 0) {
        if (st__start_proxy_thread(&helper.thread, run_helper, &helper) == 0) {
            st__push_thread_cleanup(&helper.cleanup, stop_helper);
            error = wait_for_helper(&helper, wait_type);
            st__remove_thread_cleanup(&helper.cleanup);
            stop_helper(&helper.cleanup);
        }
        st__scratch_fd_close(&helper.event);
    }
    if (!error)
        return 0;
    st__set_errno(error);
    return st__fail_after_wait();
}
