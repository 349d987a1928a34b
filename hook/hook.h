/*
 * Which threads are hooked, and how a hooked call returns. Each source file includes this first,
 * directly or through another header of hook/, because it must precede libc's headers.
 */
#ifndef ST_HOOK_INTERNAL_H
#define ST_HOOK_INTERNAL_H

/* With either macro, libc's headers would rename or define the functions that the hooks define. */
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include "next.h"

#pragma GCC visibility push(hidden)

/*
 * Each source file with hooks defines an anchor and is listed in HOOK_FILES in hook.c, so that a
 * static link includes its hooks even if only shared libraries call them.
 */
#define ST__DEFINE_LINK_ANCHOR(file) const char st__link_anchor_##file = 0

/* poll(&st__probe, 0, 0) returns 1 if the call reaches the hook. */
extern struct pollfd st__probe;

/* ---- Hook state ---- */

/* A thread's layer flags. Its calls park only while none is set. */
enum : uint32_t { ST__BYPASSING = 1, ST__IN_SIGNAL_HANDLER = 2 };

/* The calling OS thread's VP while its hooks are enabled, otherwise nullptr. */
extern thread_local struct st__vp *st__hooked_vp;

/* The cached process ID. It differs from getpid() only in the child of vfork(). */
extern pid_t st__cached_pid;

/* Returns true if the caller may park. */
static inline bool st__is_hooked(void)
{
    const struct st__vp *const vp = st__hooked_vp;

    return vp && !*st__get_layer_flags(st__get_current_thread_of(vp));
}

/* Sends what st_sendto() has queued for `fd`, before a call that must not overtake it. */
static inline void st__send_queued_datagrams(int fd)
{
    const struct st__vp *const vp = st__hooked_vp;

    if (vp && !(*st__get_layer_flags(st__get_current_thread_of(vp)) & ST__IN_SIGNAL_HANDLER))
        st__drain_datagrams(fd);
}

/* ---- Returning from a hooked call ---- */

/* Returns `result`. On success, restores errno to `saved_errno`, as libc would leave it. */
static inline ssize_t st__finish_call(ssize_t result, int saved_errno)
{
    if (result >= 0)
        *st__get_errno_location() = saved_errno;
    return result;
}

#pragma GCC visibility pop

#endif
