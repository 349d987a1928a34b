/* Hooks for the waits of std::future: the members of libstdc++'s __atomic_futex_unsigned_base. */
#include "futex.h"

ST__DEFINE_LINK_ANCHOR(cxx_future);

#define MEMBER(name) "_ZNSt28__atomic_futex_unsigned_base" name
#define WAIT_PARAMETERS                                                                            \
    "EPjjbNSt6chrono8durationIlSt5ratioILl1ELl1EEEENS2_IlS3_ILl1ELl1000000000EEEE"

/* Returns false on timeout. A std::chrono::duration is passed as its count. */
typedef bool wait_function(void *object, const atomic_uint *word, unsigned value, bool has_deadline,
                           int64_t seconds, int64_t nanoseconds);

wait_function wait_until_system_time ST__REPLACES(MEMBER("19_M_futex_wait_until") WAIT_PARAMETERS);
wait_function wait_until_steady_time ST__REPLACES(MEMBER("26_M_futex_wait_until_steady")
                                                      WAIT_PARAMETERS);
void notify_future(const atomic_uint *word) ST__REPLACES(MEMBER("19_M_futex_notify_allEPj"));

static bool wait_for_future(const atomic_uint *word, unsigned value, struct st__deadline deadline,
                            const void *caller)
{
    static const struct st__wait_type future_wait = {.name = "std::future"};
    const struct st__futex_wait wait = {.word = word, .value = value, .deadline = deadline};

    return st__may_caller_park(caller) ? st__park_on_futex(&wait, word, &future_wait)
                                       : st__block_on_futex(&wait);
}

bool wait_until_system_time(void *, const atomic_uint *word, unsigned value, bool has_deadline,
                            int64_t seconds, int64_t nanoseconds)
{
    const struct timespec end = {seconds, nanoseconds};

    return wait_for_future(word, value,
                           (struct st__deadline){CLOCK_REALTIME, has_deadline ? &end : nullptr},
                           ST__CALLER);
}

bool wait_until_steady_time(void *, const atomic_uint *word, unsigned value, bool has_deadline,
                            int64_t seconds, int64_t nanoseconds)
{
    const struct timespec end = {seconds, nanoseconds};

    return wait_for_future(word, value,
                           (struct st__deadline){CLOCK_MONOTONIC, has_deadline ? &end : nullptr},
                           ST__CALLER);
}

void notify_future(const atomic_uint *word)
{
    st__wake_futex_waiters(word);
}
