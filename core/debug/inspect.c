/* Introspection calls: thread ids and names, and a VP's statistics. */
#include "core/vp.h"

#include <string.h>

unsigned long long st_thread_id(st_thread_t thread)
{
    if (thread && thread->state > ST__RESERVED)
        return thread->id;
    st__set_errno(EINVAL);
    return 0;
}

/* A name is stored outside the thread record with its owner's id, so creation and exit skip it. */
static struct st__debug_info *get_own_debug_info(const struct _st_thread *thread)
{
    if (!thread || thread->state <= ST__RESERVED)
        return st__fail_null(EINVAL);
    return thread->vp == st__vp ? st__get_debug_info(thread) : st__fail_null(EPERM);
}

int st_thread_setname(st_thread_t thread, const char *name)
{
    struct st__debug_info *const info = name ? get_own_debug_info(thread) : st__fail_null(EINVAL);

    if (!info)
        return -1;

    size_t length = strnlen(name, sizeof info->name - 1);

    while (length > 0 && (name[length] & 0xc0) == 0x80)
        length--; /* truncate at a UTF-8 character boundary */
    memmove(info->name, name, length);
    info->name[length] = '\0';
    info->named_thread_id = thread->id;
    st__sanitize_set_name(thread);
    return 0;
}

const char *st_thread_getname(st_thread_t thread)
{
    const struct st__debug_info *const info = get_own_debug_info(thread);

    if (!info)
        return nullptr;
    return info->named_thread_id == thread->id ? info->name : "";
}

static void count_timer(const struct st__timer *timer, void *count)
{
    *(size_t *)count += ST__CONTAINER_OF(timer, struct _st_thread, timer)->state == ST__PARKED;
}

int st_get_stats(st_stats_t *stats)
{
    const struct st__vp *const vp = st__vp;

    if (!stats || !vp)
        return st__fail(stats ? EPERM : EINVAL);

    const size_t runnable = st__run_queue_get_length(&vp->run_queue) + (vp->current != vp->idle);

    *stats = (st_stats_t){
        .runnable = runnable,
        .waiting = vp->thread_count - runnable,
        .zombies = st__list_get_length(&vp->zombie_queue),
        .switches = vp->run_queue.head,
        .polls = vp->polls,
        .timers_expired = vp->timers_expired,
    };
    st__timers_visit(&vp->timers, count_timer, &stats->timers);
    st__stacks_measure(&vp->stacks, &stats->stack_mapped, &stats->stack_resident);
    return 0;
}
