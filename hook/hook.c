/* Initialization of libst-hook, st_hook_enable() and st_hook_bypass(). */
#include "hook.h"

#include "lock_wait.h"
#include "st_hook.h"
#include "stream.h"

#include "flow/flow_internal.h"

#include <dlfcn.h>

struct pollfd st__probe;
thread_local struct st__vp *st__hooked_vp;
pid_t st__cached_pid;

/* The source files that use ST__DEFINE_LINK_ANCHOR. */
/* clang-format off */
#define HOOK_FILES(X) \
    X(barrier) X(c11_threads) X(condition) X(join) X(mutex) X(once) X(rwlock) X(semaphore) \
    X(spin_lock) \
    X(child) X(fifo) X(file_lock) X(file_sync) X(signal_wait) X(splice) X(stream) X(stream_lock) \
    X(close) \
    X(accept) X(connect) \
    X(cxx_atomic) X(cxx_future) X(cxx_guard) X(futex) X(grpc) \
    X(file) \
    X(lookup) \
    X(poll) \
    X(signal_handler) \
    X(sleep) \
    X(socket)
/* clang-format on */

#define DECLARE_LINK_ANCHOR(file) extern const char st__link_anchor_##file;
#define REFERENCE_LINK_ANCHOR(file) &st__link_anchor_##file,

HOOK_FILES(DECLARE_LINK_ANCHOR)

[[gnu::used]] static const char *const link_anchors[] = {HOOK_FILES(REFERENCE_LINK_ANCHOR)};

static void cache_pid(void)
{
    st__cached_pid = getpid();
}

/* Priority 101 runs before the program's own constructors, so that they can use hooks. */
[[gnu::constructor(101)]] static void init_hooks(void)
{
    (void)NEXT(read);
    cache_pid();
    pthread_atfork(nullptr, nullptr, cache_pid);
}

/* ---- Checking the link ---- */

/* Calls poll() as a library would. Comparing addresses fails if a sanitizer interposes first. */
static bool are_calls_interposed(void)
{
    typeof(poll) *const default_poll = (typeof(poll) *)dlsym(RTLD_DEFAULT, "poll");

    return default_poll && default_poll(&st__probe, 0, 0) == 1;
}

/* Returns false if the program contains libst.a and libst-hook.so has also loaded libst.so. */
static bool is_libst_loaded_once(void)
{
    void *const shared = dlopen("libst.so.1", RTLD_LAZY | RTLD_NOLOAD);

    if (!shared) {
        dlerror(); /* clears the message, which the program would attribute to its own call */
        return true;
    }

    const bool is_same_copy = dlsym(shared, "st__vp") == &st__vp;

    dlclose(shared);
    return is_same_copy;
}

/* ---- Public calls ---- */

static thread_local struct st__cleanup vp_cleanup; /* `run` is set while registered */

static void disable_hooks(struct st__cleanup *cleanup)
{
    cleanup->run = nullptr;
    st__hooked_vp = nullptr;
    st__set_vp_initializer(nullptr);
}

static int enable_inherited_hooks(void)
{
    return st_hook_enable(1);
}

int st_hook_enable(int enable)
{
    struct st__vp *const vp = st__vp;
    const int was_enabled = st__hooked_vp != nullptr;

    if (!vp)
        return st__fail(EPERM);
    if (enable && !vp_cleanup.run) {
        ST__PRESERVE_ERRNO {
            if (!are_calls_interposed() || !is_libst_loaded_once())
                return st__fail(ENOTSUP);
            st__install_stream_hooks();
        }
        st__init_address_waits();
        st__init_lock_waits();
        st__push_vp_cleanup(&vp_cleanup, disable_hooks);
        *st__get_layer_flags(st__get_idle_thread()) |= ST__BYPASSING;
    }
    st__hooked_vp = enable ? vp : nullptr;
    st__set_vp_initializer(enable ? enable_inherited_hooks : nullptr);
    return was_enabled;
}

int st_hook_bypass(int enable)
{
    if (!st__vp)
        return st__fail(EPERM);

    uint32_t *const flags = st__get_layer_flags(st__get_current_thread());
    const int was_enabled = (*flags & ST__BYPASSING) != 0;

    *flags = enable ? *flags | ST__BYPASSING : *flags & ~ST__BYPASSING;
    return was_enabled;
}
