/* Helpers that the test suites for st_flow.h share. */
#ifndef TEST_FLOW_H
#define TEST_FLOW_H

#include "../support.h"

#include <st_flow.h>

#define OK(call) CHECK_EQ(call, 0)

static inline st_group_t new_group(void)
{
    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    CHECK(group);
    return group;
}

static inline void spawn_task(st_group_t group, int (*task)(void *), void *arg)
{
    OK(st_group_spawn(group, task, arg, ST_UTIME_NO_TIMEOUT));
}

/* Waits for `group`, checks that it succeeded, and destroys it. */
static inline void join_group(st_group_t group)
{
    OK(st_group_wait(group, ST_UTIME_NO_TIMEOUT));
    OK(st_group_destroy(group));
}

/* Returns a new group whose one task has run as far as its first wait. */
static inline st_group_t start_group(int (*task)(void *), void *arg)
{
    st_group_t group = new_group();

    spawn_task(group, task, arg);
    st_thread_yield();
    return group;
}

/* Waits for `group`, checks that it failed with `error`, and destroys it. */
static inline void join_failed_group(st_group_t group, int error)
{
    CHECK_FAILS(st_group_wait(group, ST_UTIME_NO_TIMEOUT), error);
    OK(st_group_destroy(group));
}

static inline int sleep_forever(void *)
{
    return st_usleep(ST_UTIME_NO_TIMEOUT);
}

static inline int fail_with(void *error)
{
    errno = (int)(intptr_t)error;
    return -1;
}

static inline int increment_counter(void *counter)
{
    ++*(int *)counter;
    return 0;
}

#endif
