/* Fault injection: the Nth allocation of memory, a descriptor or an OS thread fails. */
#include "flow.h"

#include <stdatomic.h>

static atomic_int countdown; /* the call that takes this to zero fails */

/* build.mk finds the names to wrap in this macro's uses. */
#define WRAP(name, type, failure, parameters, arguments)                                           \
    type real_##name parameters __asm__("__real_" #name);                                          \
    type wrap_##name parameters __asm__("__wrap_" #name);                                          \
    type wrap_##name parameters                                                                    \
    {                                                                                              \
        return --countdown == 0 ? (errno = ENOMEM, failure) : real_##name arguments;               \
    }

/* clang-format off */
WRAP(malloc, void *, nullptr, (size_t size), (size))
WRAP(calloc, void *, nullptr, (size_t count_call, size_t size), (count_call, size))
WRAP(eventfd, int, -1, (unsigned value, int flags), (value, flags))
WRAP(tsearch, void *, nullptr, (void *key, void *root, void *order), (key, root, order))
WRAP(pthread_create, int, EAGAIN, (void *id, void *attr, void *fn, void *arg), (id, attr, fn, arg))
/* clang-format on */

/* Runs a scenario with its first call failing, then its second, until it makes no more. */
static void fail_each_call(int (*scenario)(void))
{
    int failure_count = 0;

    for (int failing_call_index = 1;; failing_call_index++) {
        OK(st_init());
        countdown = failing_call_index;

        const int result = scenario(), error = errno;
        const bool reached = atomic_exchange(&countdown, 0) <= 0;

        CHECK(result == 0 || (reached && (error == ENOMEM || error == EAGAIN)));
        failure_count += result < 0;
        st_destroy();
        if (!reached)
            break;
    }
    CHECK_OP(failure_count, >, 0);
}

static void count_call(void *counter)
{
    increment_counter(counter);
}

static int offload_once(void)
{
    int ran_or_released = 0;
    const int result =
        st_offload("queue", count_call, &ran_or_released, count_call, ST_UTIME_NO_TIMEOUT);

    CHECK_EQ(ran_or_released, 1);
    return result;
}

BARE_TEST(an_offload_runs_or_releases)
{
    fail_each_call(offload_once);
}

static int stop_if_last(int index, void *unused)
{
    return index == 2 ? st_vp_stop() : sleep_forever(unused);
}

static int run_vps(void)
{
    return st_vp_run(3, stop_if_last, nullptr);
}

BARE_TEST(a_vp_that_cannot_start_stops_the_others)
{
    const int descriptors = count_descriptors();

    fail_each_call(run_vps);
    CHECK_EQ(count_descriptors(), descriptors);
}

static int create_named_latch(void)
{
    st_latch_t latch = st_latch_new("name", 1);

    return latch ? st_latch_destroy(latch) : -1;
}

BARE_TEST(a_failure_to_index_a_name_is_reported)
{
    fail_each_call(create_named_latch);
}
