/* Creating and destroying a virtual processor (VP), the registry of VPs, and fork. */
#include "vp.h"

#include "core/debug/interface.h"
#include "guard.h"
#include "inbox.h"
#include "libc.h"
#include "netfd.h"
#include "private_fd.h"
#include "segv.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Defined if the program links a C++ runtime. */
[[gnu::weak]] struct st__exceptions *get_cxx_exceptions(void) __asm__("__cxa_get_globals");

thread_local struct st__vp *st__vp;
unsigned st__fork_count;

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
struct st__link st__registry = {&st__registry, &st__registry};
static bool is_process_prepared;
static pthread_key_t exit_key; /* frees the VP of an OS thread that ends without st_destroy() */

void st__set_errno(int error)
{
    if (st__vp && st__vp->current->errno_with_message == error)
        st__vp->current->errno_with_message = 0;
    errno = error;
}

void st__registry_lock(void)
{
    st__libc.pthread_mutex_lock(&registry_lock);
}

bool st__registry_trylock(void)
{
    return pthread_mutex_trylock(&registry_lock) == 0;
}

void st__registry_unlock(void)
{
    pthread_mutex_unlock(&registry_lock);
}

static void free_vp(struct st__vp *vp)
{
    free(vp->run_queue.ring);
    st__netfds_destroy(vp);
    st__poller_destroy(&vp->poller);
    st__signal_stack_close(vp);
    st__stacks_destroy(&vp->stacks);
    st__vp = nullptr;
    free(vp);
}

static void destroy_vp(void *arg)
{
    struct st__vp *const vp = arg;

    st__cleanups_run(&vp->cleanups);
    st__registry_lock();
    st__list_remove(&vp->link);
    st__registry_unlock();
    st__monitor_update();
    if (vp->inbox)
        st__inbox_close(vp->inbox);
    st__sched_destroy(vp);
    st__sanitize_close();
    pthread_setspecific(exit_key, nullptr);
    st__reset_eventsys();
    free_vp(vp);
}

static void prepare_fork(void)
{
    st__sanitize_fork();
    st__registry_lock();
}

/* The child shares each epoll instance with its parent, and has only the forking OS thread's VP. */
static void reset_child_after_fork(void)
{
    st__fork_count++;
    st__reset_private_fd_lock();
    ST__FOR_EACH (link, &st__registry) {
        struct st__vp *const vp = ST__CONTAINER_OF(link, struct st__vp, link);

        if (vp->inbox)
            st__inbox_reset_after_fork(vp);
        if (vp == st__vp) {
            vp->os_thread_id = gettid();
            st__poller_replace(&vp->poller);
        } else {
            st__poller_drop(&vp->poller);
            st__list_remove(link);
        }
    }
    st__registry_unlock();
    st__monitor_reset_after_fork();
}

static int prepare_process(void)
{
    if (is_process_prepared)
        return 0;
    if (pthread_key_create(&exit_key, destroy_vp) != 0)
        return st__fail(ENOMEM);
    if (pthread_atfork(prepare_fork, st__registry_unlock, reset_child_after_fork) != 0) {
        pthread_key_delete(exit_key);
        return st__fail(ENOMEM);
    }
    st__install_segv_handler();
    is_process_prepared = true;
    return 0;
}

static int register_vp(struct st__vp *vp)
{
    int result;

    st__registry_lock();
    result = prepare_process();
    if (result == 0 && pthread_setspecific(exit_key, vp) != 0)
        result = st__fail(ENOMEM);
    if (!st__list_is_empty(&st__registry))
        st__share_private_fds();
    if (result == 0)
        st__list_append(&st__registry, &vp->link);
    st__registry_unlock();
    return result;
}

int st_init(void)
{
    if (st__vp)
        return 0;

    const int limit = st__raise_descriptor_limit();
    struct st__vp *const vp =
        limit < 0 ? nullptr : aligned_alloc(alignof(struct st__vp), sizeof *vp);

    if (!vp)
        return -1;
    memset(vp, 0, sizeof *vp);
    vp->os_thread = pthread_self();
    vp->os_thread_id = gettid();
    vp->errno_location = &errno;
    vp->exceptions = get_cxx_exceptions ? get_cxx_exceptions() : &vp->no_exceptions;
    st__stacks_init(&vp->stacks);
    st__timers_init(&vp->timers);
    st__netfds_init(vp);
    if (st__poller_init(&vp->poller) < 0 || st__sched_init(vp) < 0 ||
        st__signal_stack_open(vp) < 0 || register_vp(vp) < 0) {
        ST__PRESERVE_ERRNO
            free_vp(vp);
        return -1;
    }
    st__apply_process_settings(limit);
    st__vp = vp;
    st__monitor_update();
    return 0;
}

void st_destroy(void)
{
    struct st__vp *const vp = st__vp;

    if (vp && vp->current == &vp->primordial && !vp->primordial.borrowed_stack)
        destroy_vp(vp);
    else
        errno = EPERM;
}

void st__vp_finish(void)
{
    if (gettid() == getpid())
        exit(EXIT_SUCCESS);
    pthread_exit(nullptr);
}

int st_set_utime_function(st_utime_t (*clock)(void))
{
    st__registry_lock();

    const bool has_no_vp = st__list_is_empty(&st__registry);

    if (has_no_vp)
        st__set_clock(clock);
    st__registry_unlock();
    return has_no_vp ? 0 : st__fail(EINVAL);
}
