/*
 * Hooks for the two calls in which gRPC's synchronous and asynchronous APIs wait. gRPC and Abseil
 * keep the state of a wait in thread-local variables, so a green thread must not park inside one.
 * The wait runs on a helper thread instead.
 */
#include "helper_thread.h"
#include "st_hook.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>

ST__DEFINE_LINK_ANCHOR(grpc);

/* ---- gRPC's C ABI ---- */

struct gpr_timespec {
    int64_t seconds;
    int32_t nanoseconds;
    int clock_type;
};

struct grpc_event {
    int type;
    int success;
    void *tag;
};

constexpr int GRPC_QUEUE_TIMEOUT = 1; /* a grpc_event.type */
constexpr int GPR_TIMESPAN = 3;       /* the clock_type of a relative time */

/* They are weak, so that a statically linked gRPC has no duplicate definition. */
[[gnu::weak]] struct grpc_event
grpc_completion_queue_next(void *queue, struct gpr_timespec deadline, void *reserved);
[[gnu::weak]] struct grpc_event
grpc_completion_queue_pluck(void *queue, void *tag, struct gpr_timespec deadline, void *reserved);

/* ---- Finding gRPC, which dlopen() may load at any time and keep out of the global scope ---- */

struct library_cursor {
    size_t remaining_count;
    const char *path;
};

static int advance_cursor(struct dl_phdr_info *info, size_t, void *arg)
{
    struct library_cursor *const cursor = arg;

    cursor->path = info->dlpi_name;
    return cursor->remaining_count-- == 0;
}

/* Returns the definition of `name` that `hook` overrides, and keeps its library loaded. */
ST__SLOW static void *find_function(const char *name, const void *hook)
{
    void *function = dlsym(RTLD_NEXT, name);

    for (size_t index = 1; !function; index++) { /* index 0 is the program */
        struct library_cursor cursor = {.remaining_count = index};

        if (!dl_iterate_phdr(advance_cursor, &cursor)) {
            fprintf(stderr, "st: libst-hook cannot resolve symbol %s; gRPC is not loaded\n", name);
            abort();
        }

        void *const library = dlopen(cursor.path, RTLD_LAZY | RTLD_NOLOAD);

        if (library && (!(function = dlsym(library, name)) || function == hook)) {
            function = nullptr;
            dlclose(library);
        }
    }
    dlerror(); /* clears the message, which the program would attribute to its own call */
    return function;
}

/* ---- Waiting ---- */

struct queue_wait {
    bool is_pluck; /* selects the member of the union */
    union {
        typeof(grpc_completion_queue_next) *next;
        typeof(grpc_completion_queue_pluck) *pluck;
    };
    void *queue, *tag, *reserved;
    struct gpr_timespec deadline;
    struct grpc_event event;
};

/* Stores the result in wait->event. Returns false on timeout. */
static bool call_grpc(struct queue_wait *wait, struct gpr_timespec deadline)
{
    wait->event = wait->is_pluck ? wait->pluck(wait->queue, wait->tag, deadline, wait->reserved)
                                 : wait->next(wait->queue, deadline, wait->reserved);
    return wait->event.type != GRPC_QUEUE_TIMEOUT;
}

static bool call_grpc_without_hooks(struct queue_wait *wait, struct gpr_timespec deadline)
{
    st_hook_bypass(1);

    const bool has_event = call_grpc(wait, deadline);

    st_hook_bypass(0);
    return has_event;
}

/*
 * st_destroy() cancels the helper thread, which gRPC does not tolerate. So a wait without a
 * deadline leaves gRPC at this interval, which bounds the delay of st_destroy().
 */
constexpr int32_t CANCELLATION_INTERVAL_NS = 100'000'000;

static void wait_on_helper_thread(void *arg)
{
    static const struct gpr_timespec interval = {0, CANCELLATION_INTERVAL_NS, GPR_TIMESPAN};
    struct queue_wait *const wait = arg;
    const bool has_deadline = wait->deadline.seconds != INT64_MAX;

    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    while (!call_grpc(wait, has_deadline ? wait->deadline : interval) && !has_deadline) {
        pthread_setcancelstate(PTHREAD_CANCEL_ENABLE, nullptr);
        pthread_testcancel();
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
    }
}

static struct grpc_event wait_for_event(struct queue_wait *wait)
{
    static const struct st__wait_type queue_wait_type = {.name = "gRPC completion queue"};
    const struct gpr_timespec deadline = wait->deadline;

    if (!st__is_hooked()) {
        call_grpc(wait, deadline);
        return wait->event;
    }
    if (st__charge_time_slice())
        st__yield_and_poll();

    const bool is_poll = deadline.seconds < 0 || (deadline.seconds == 0 && !deadline.nanoseconds);

    if (!call_grpc_without_hooks(wait, (struct gpr_timespec){}) && !is_poll &&
        st__run_on_helper_thread(wait_on_helper_thread, wait, &queue_wait_type) < 0)
        call_grpc_without_hooks(wait, deadline); /* gRPC has no way to report the error */
    return wait->event;
}

struct grpc_event grpc_completion_queue_next(void *queue, struct gpr_timespec deadline,
                                             void *reserved)
{
    static _Atomic(typeof(grpc_completion_queue_next) *) next;

    if (ST__UNLIKELY(!next))
        next = (typeof(grpc_completion_queue_next) *)find_function(
            __func__, (void *)grpc_completion_queue_next);
    return wait_for_event(&(struct queue_wait){
        .next = next, .queue = queue, .reserved = reserved, .deadline = deadline});
}

struct grpc_event grpc_completion_queue_pluck(void *queue, void *tag, struct gpr_timespec deadline,
                                              void *reserved)
{
    static _Atomic(typeof(grpc_completion_queue_pluck) *) pluck;

    if (ST__UNLIKELY(!pluck))
        pluck = (typeof(grpc_completion_queue_pluck) *)find_function(
            __func__, (void *)grpc_completion_queue_pluck);
    return wait_for_event(&(struct queue_wait){.is_pluck = true,
                                               .pluck = pluck,
                                               .queue = queue,
                                               .tag = tag,
                                               .reserved = reserved,
                                               .deadline = deadline});
}
