/*
 * Hooks for the guard of a function-local static. They do not call libstdc++'s, which can take a
 * second green thread for recursion, but use its encoding, so both can operate on one guard.
 */
#include "futex.h"

ST__DEFINE_LINK_ANCHOR(cxx_guard);

/* The states of a guard. Compiled code tests the first byte before it calls a function. */
enum : unsigned { INITIALIZED = 1, IN_PROGRESS = 1 << 8, HAS_WAITERS = 1 << 16 };

/* The ABI gives a guard 64 bits, of which libstdc++ uses the first 32. */
struct guard {
    atomic_uint state;
    _Atomic(pid_t) os_thread_id; /* of the initializer, or 0 */
};

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(void *) == sizeof(struct guard));

int acquire_guard(struct guard *guard) ST__REPLACES("__cxa_guard_acquire");
void release_guard(struct guard *guard) ST__REPLACES("__cxa_guard_release");
void abort_guard(struct guard *guard) ST__REPLACES("__cxa_guard_abort");

static struct st__owner get_owner(const void *object)
{
    const struct guard *const guard = object;

    return (struct st__owner){st__find_lock_holder(guard).thread_id, guard->os_thread_id};
}

/* Returns 0 if the caller must run the initializer, EALREADY if that has completed, or EBUSY. */
static int try_lock_guard(void *object)
{
    struct guard *const guard = object;
    unsigned state = 0;

    while (!atomic_compare_exchange_weak(&guard->state, &state,
                                         state ? state | HAS_WAITERS : IN_PROGRESS))
        if (state & INITIALIZED)
            return EALREADY;
    if (state)
        return EBUSY;
    guard->os_thread_id = gettid();
    st__add_held_lock(guard);
    return 0;
}

static int block_on_guard(void *object, st_utime_t timeout)
{
    struct guard *const guard = object;
    const bool has_timeout = timeout != ST_UTIME_NO_TIMEOUT;
    const struct timespec end = st__get_realtime_after(has_timeout ? timeout : 0);

    st__block_on_futex(
        &(struct st__futex_wait){.word = &guard->state,
                                 .value = IN_PROGRESS | HAS_WAITERS,
                                 .deadline = {CLOCK_REALTIME, has_timeout ? &end : nullptr}});
    return try_lock_guard(guard);
}

/* Returns 1 if the caller must run the initializer, and 0 if that has completed. */
int acquire_guard(struct guard *guard)
{
    static const struct st__lock_type guard_type = {
        .wait_type = {.name = "static initialization", .get_owner = get_owner},
        .try_lock = try_lock_guard,
        .block_on_lock = block_on_guard,
    };
    int result = try_lock_guard(guard);

    while (result == EBUSY)
        result = st__is_hooked()
                     ? st__wait_for_lock(&guard_type, guard, ST__NO_DEADLINE, ST__CALLER)
                     : block_on_guard(guard, ST_UTIME_NO_TIMEOUT);
    st__sanitize_acquire(guard);
    return result == 0;
}

static void unlock_guard(struct guard *guard, unsigned state)
{
    st__remove_held_lock(guard);
    guard->os_thread_id = 0;
    st__sanitize_release(guard);
    if (atomic_exchange(&guard->state, state) & HAS_WAITERS)
        st__wake_futex_waiters(&guard->state);
}

void release_guard(struct guard *guard)
{
    unlock_guard(guard, INITIALIZED);
}

/* The initializer has thrown, so the next caller of acquire_guard() runs it again. */
void abort_guard(struct guard *guard)
{
    unlock_guard(guard, 0);
}
