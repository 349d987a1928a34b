/* The process-wide settings that st_init() changes: the descriptor limit and SIGPIPE. */
#include "vp.h"

#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/select.h>

static thread_local int chosen_eventsys = -1; /* an ST_EVENTSYS_ constant, but not DEFAULT */
static atomic_int descriptor_limit = -1;

/* The soft RLIMIT_NOFILE that the program last had, and the one that st_init() set instead. */
static _Atomic(rlim_t) original_soft_limit, applied_soft_limit;

/* Only the process's first VP replaces a handler, so that one installed since then stays. */
static void ignore_sigpipe(void)
{
    static atomic_flag is_ignored = ATOMIC_FLAG_INIT;
    struct sigaction action;

    if (!atomic_flag_test_and_set(&is_ignored) ||
        (sigaction(SIGPIPE, nullptr, &action) == 0 && action.sa_handler == SIG_DFL))
        signal(SIGPIPE, SIG_IGN);
}

int st__raise_descriptor_limit(void)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) < 0)
        return -1;

    /* A program that asks for select may call select(2) itself, on any of its descriptors. */
    static atomic_bool has_chosen_select;

    if (chosen_eventsys == ST_EVENTSYS_SELECT)
        has_chosen_select = true;

    const bool is_capped = has_chosen_select && limit.rlim_max > FD_SETSIZE;
    const struct rlimit new_limit = {is_capped ? FD_SETSIZE : limit.rlim_max, limit.rlim_max};

    if (limit.rlim_cur != applied_soft_limit)
        original_soft_limit = limit.rlim_cur;
    applied_soft_limit = new_limit.rlim_cur;
    if (setrlimit(RLIMIT_NOFILE, &new_limit) == 0)
        limit = new_limit;
    return limit.rlim_cur < INT_MAX ? (int)limit.rlim_cur : INT_MAX;
}

/* prlimit() is a plain system call in every libc; musl's setrlimit() may signal other threads. */
void st__restore_descriptor_limit(void)
{
    struct rlimit limit;

    if (prlimit(0, RLIMIT_NOFILE, nullptr, &limit) == 0 && limit.rlim_cur == applied_soft_limit)
        prlimit(0, RLIMIT_NOFILE, &(struct rlimit){original_soft_limit, limit.rlim_max}, nullptr);
}

void st__apply_process_settings(int limit)
{
    ignore_sigpipe();
    descriptor_limit = limit;
    if (chosen_eventsys < 0)
        chosen_eventsys = ST_EVENTSYS_ALT;
}

void st__reset_eventsys(void)
{
    chosen_eventsys = -1;
}

int st_getfdlimit(void)
{
    return descriptor_limit;
}

int st_set_eventsys(int eventsys)
{
    if (chosen_eventsys >= 0)
        return st__fail(EBUSY);
    if (eventsys < ST_EVENTSYS_DEFAULT || eventsys > ST_EVENTSYS_ALT)
        return st__fail(EINVAL);
    chosen_eventsys = eventsys == ST_EVENTSYS_DEFAULT ? ST_EVENTSYS_ALT : eventsys;
    return 0;
}

int st_get_eventsys(void)
{
    return chosen_eventsys;
}

const char *st_get_eventsys_name(void)
{
    static const char *const names[] = {
        [ST_EVENTSYS_SELECT] = "select",
        [ST_EVENTSYS_POLL] = "poll",
        [ST_EVENTSYS_ALT] = "epoll",
    };

    return chosen_eventsys < 0 ? "" : names[chosen_eventsys];
}
