/*
 * Hooks for std::atomic's wait and notify, and so for std::latch, std::barrier and
 * std::counting_semaphore. They implement version 0 of the ABI in libstdc++'s <bits/atomic_wait.h>,
 * for OS threads too, so they need no libstdc++.
 *
 * An object of 32 bits is its own futex word. Any other has a proxy, a counter that each
 * notification increments. A green thread always queues on the object's address, so objects that
 * share a proxy do not wake each other's green threads.
 */
#include "futex.h"

#include <dlfcn.h>

ST__DEFINE_LINK_ANCHOR(cxx_atomic);

/* ---- The ABI ---- */

/* std::__detail::__wait_args_base */
struct wait_arguments {
    uint32_t flags;
    int memory_order;
    uint64_t old_value; /* of *word */
    void *library_state;
    const atomic_uint *word; /* the object, until set_up_proxy() substitutes a proxy */
    unsigned char word_size; /* 0 for an object that is not a scalar */
};

/* With both flags, a wait only tests the value. */
enum : uint32_t { DO_SPIN = 4, SPIN_ONLY = 8 };

/* std::__detail::__wait_result_type */
struct wait_result {
    uint64_t value;
    unsigned char has_value : 1, has_timed_out : 1;
};

#define SET_UP_PROXY_SYMBOL "_ZNSt8__detail11__wait_args19_M_setup_proxy_waitEPKv"
#define WAIT_SYMBOL "_ZNSt8__detail11__wait_implEPKvRNS_16__wait_args_baseE"
#define WAIT_UNTIL_SYMBOL                                                                          \
    "_ZNSt8__detail17__wait_until_implEPKvRNS_16__wait_args_baseERKNSt6chrono8durationIlSt5ratio"  \
    "ILl1ELl1000000000EEEE"
#define NOTIFY_SYMBOL "_ZNSt8__detail13__notify_implEPKvbRKNS_16__wait_args_baseE"

bool set_up_proxy(struct wait_arguments *arguments, const void *object)
    ST__REPLACES(SET_UP_PROXY_SYMBOL);
struct wait_result wait_on_atomic(const void *object, struct wait_arguments *arguments)
    ST__REPLACES(WAIT_SYMBOL);
struct wait_result wait_on_atomic_until(const void *object, struct wait_arguments *arguments,
                                        const int64_t *deadline_ns) ST__REPLACES(WAIT_UNTIL_SYMBOL);
void notify_atomic(const void *object, bool wakes_all, const struct wait_arguments *arguments)
    ST__REPLACES(NOTIFY_SYMBOL);

/* ---- Programs that hide the hooks ---- */

enum entry_point : uint8_t { SET_UP_PROXY, WAIT, WAIT_UNTIL, NOTIFY, ENTRY_POINT_COUNT };

static _Atomic(void *) overriding_functions[ENTRY_POINT_COUNT];
static atomic_bool has_checked_exports;

/*
 * A program that links the archive may export only some of these four functions, or none. Other
 * callers then reach libstdc++'s, whose state is separate, so all calls must go there.
 */
ST__SLOW static void check_exports(void)
{
    static const char *const symbols[] = {[SET_UP_PROXY] = SET_UP_PROXY_SYMBOL,
                                          [WAIT] = WAIT_SYMBOL,
                                          [WAIT_UNTIL] = WAIT_UNTIL_SYMBOL,
                                          [NOTIFY] = NOTIFY_SYMBOL};
    void *next_functions[ENTRY_POINT_COUNT];
    bool is_any_hidden = false;

    for (size_t i = 0; i < ENTRY_POINT_COUNT; i++) {
        next_functions[i] = dlsym(RTLD_NEXT, symbols[i]);
        if (next_functions[i] && next_functions[i] == dlsym(RTLD_DEFAULT, symbols[i]))
            is_any_hidden = true;
    }
    dlerror(); /* clears the message, which the program would attribute to its own call */
    for (size_t i = 0; is_any_hidden && i < ENTRY_POINT_COUNT; i++)
        overriding_functions[i] = next_functions[i];
    has_checked_exports = true;
}

/* Returns libstdc++'s function if the call must go there, otherwise nullptr. */
static inline void *get_overriding_function(enum entry_point entry_point)
{
    if (ST__UNLIKELY(!has_checked_exports))
        ST__PRESERVE_ERRNO
            check_exports();
    return overriding_functions[entry_point];
}

/* dlsym() could deadlock later, if a library's constructor waits for a thread during dlopen(). */
[[gnu::constructor(101)]] static void check_exports_at_startup(void)
{
    get_overriding_function(WAIT);
}

/* ---- Waiting and notifying ---- */

/* A collision costs OS threads only a spurious wake-up. 64 slots take one page. */
constexpr size_t SLOT_COUNT = 64;

static struct slot {
    alignas(ST__CACHE_LINE) atomic_uint proxy;
    atomic_uint blocked_count; /* OS threads in the kernel; without any, no wake needs a call */
} slots[SLOT_COUNT];

static struct slot *get_slot(const void *object)
{
    return &slots[(size_t)(st__get_address_bucket(object) - st__address_buckets) % SLOT_COUNT];
}

/* Returns false if `object` needs no proxy. Later calls, with nullptr, reload the proxy's value. */
bool set_up_proxy(struct wait_arguments *arguments, const void *object)
{
    typeof(set_up_proxy) *const function = (typeof(function))get_overriding_function(SET_UP_PROXY);

    if (function)
        return function(arguments, object);
    if (object == arguments->word) {
        if (arguments->word_size == sizeof(atomic_uint))
            return false;
        arguments->word = &get_slot(object)->proxy;
        arguments->word_size = sizeof(atomic_uint);
    }
    arguments->old_value = *arguments->word;
    return true;
}

static struct wait_result wait_for_change(const void *object,
                                          const struct wait_arguments *arguments,
                                          const struct timespec *deadline, const void *caller)
{
    static const struct st__wait_type atomic_wait = {.name = "std::atomic"};
    const struct st__futex_wait wait = {.word = arguments->word,
                                        .value = (unsigned)arguments->old_value,
                                        .is_private = true,
                                        .deadline = {CLOCK_MONOTONIC, deadline}};

    if (*wait.word != wait.value)
        return (struct wait_result){};
    if (arguments->flags & DO_SPIN && arguments->flags & SPIN_ONLY)
        return (struct wait_result){.has_timed_out = true};
    if (st__may_caller_park(caller))
        return (struct wait_result){.has_timed_out =
                                        !st__park_on_futex(&wait, object, &atomic_wait)};

    struct slot *const slot = get_slot(object);

    slot->blocked_count++;

    const bool is_woken = st__block_on_futex(&wait);

    slot->blocked_count--;
    return (struct wait_result){.has_timed_out = !is_woken};
}

struct wait_result wait_on_atomic(const void *object, struct wait_arguments *arguments)
{
    typeof(wait_on_atomic) *const function = (typeof(function))get_overriding_function(WAIT);

    return function ? function(object, arguments)
                    : wait_for_change(object, arguments, nullptr, ST__CALLER);
}

/* *deadline_ns is a time of std::chrono::steady_clock, which is CLOCK_MONOTONIC. */
struct wait_result wait_on_atomic_until(const void *object, struct wait_arguments *arguments,
                                        const int64_t *deadline_ns)
{
    typeof(wait_on_atomic_until) *const function =
        (typeof(function))get_overriding_function(WAIT_UNTIL);
    const struct timespec deadline = {*deadline_ns / ST__SECOND_NS, *deadline_ns % ST__SECOND_NS};

    return function ? function(object, arguments, deadline_ns)
                    : wait_for_change(object, arguments, &deadline, ST__CALLER);
}

void notify_atomic(const void *object, bool wakes_all, const struct wait_arguments *arguments)
{
    typeof(notify_atomic) *const function = (typeof(function))get_overriding_function(NOTIFY);

    if (function) {
        function(object, wakes_all, arguments);
        return;
    }

    struct slot *const slot = get_slot(object);
    const bool has_proxy = arguments->word_size != sizeof(atomic_uint);
    const int max_count = wakes_all || has_proxy ? INT_MAX : 1;

    /* Even without a proxy, this orders the caller's store before the tests for waiters. */
    slot->proxy++;
    st__wake_address(object, (size_t)max_count);
    if (slot->blocked_count > 0)
        st__unblock_futex(has_proxy ? &slot->proxy : object, true, max_count);
}
