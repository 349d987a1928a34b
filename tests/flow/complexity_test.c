/* Workloads that are fast at linear cost, and take ten times the CPU limit at quadratic cost. */
#include "flow.h"

#define CHECK_CPU_TIME() CHECK_OP(get_cpu_time(), <, (is_instrumented() ? 30 : 3) * SECOND)

static int scale_count(int count)
{
    return is_instrumented() ? count / 50 : count;
}

static struct st_case *cases;
static int case_count;

static void make_cases(int count)
{
    case_count = count;
    CHECK(cases = calloc((size_t)count, sizeof *cases));
}

static int select_any(void *)
{
    return st_select(cases, case_count, ST_UTIME_NO_TIMEOUT);
}

TEST(a_wide_select_skips_one_that_has_ended)
{
    make_cases(scale_count(150000));

    struct st_case *const sends = calloc((size_t)case_count, sizeof *sends);

    CHECK(sends);
    for (int i = 0; i < case_count; i++) {
        cases[i] = (struct st_case){.op = ST_RECV, .chan = st_chan_new(0, 0, 0)};
        sends[i] = (struct st_case){.op = ST_SEND, .chan = cases[i].chan};
    }

    st_group_t group = start_group(select_any, nullptr);

    CHECK_OP(st_select(sends, case_count, ST_UTIME_NO_WAIT), >=, 0);
    CHECK_FAILS(st_select(sends, case_count, ST_UTIME_NO_WAIT), ETIME);
    join_group(group);
    for (int i = 0; i < case_count; i++)
        OK(st_chan_destroy(cases[i].chan));
    free(sends);
    CHECK_CPU_TIME();
}

TEST(a_select_skips_its_own_cases)
{
    st_chan_t chan = st_chan_new(0, 0, ST_CHAN_SHARED);

    make_cases(scale_count(300000));
    for (int i = 0; i < case_count; i++)
        cases[i] = (struct st_case){.op = i % 2 ? ST_SEND : ST_RECV, .chan = chan};

    st_group_t group = start_group(select_any, nullptr);

    OK(st_chan_send(chan, nullptr, ST_UTIME_NO_TIMEOUT));
    join_group(group);
    OK(st_chan_destroy(chan));
    CHECK_CPU_TIME();
}

TEST(selects_skip_many_woken_waiters)
{
    st_group_t group = new_group();

    make_cases(2);
    for (int i = 0; i < 2; i++)
        cases[i] = (struct st_case){.op = ST_RECV, .chan = st_chan_new(0, 0, ST_CHAN_SHARED)};
    for (int i = 0; i < scale_count(10000); i++)
        spawn_task(group, select_any, nullptr);
    st_thread_yield();
    OK(st_chan_close(cases[0].chan));
    for (int i = 0; i < scale_count(500000); i++)
        CHECK_FAILS(st_select(&(struct st_case){.op = ST_SEND, .chan = cases[1].chan}, 1, 0),
                    ETIME);
    join_group(group);
    OK(st_chan_destroy(cases[0].chan) | st_chan_destroy(cases[1].chan));
    CHECK_CPU_TIME();
}

static st_group_t ancestors[10000], unrelated;
static int depth;

static int nest_groups(void *unused)
{
    if (depth < scale_count(COUNT(ancestors))) {
        st_group_t group = ancestors[depth++] = new_group();

        spawn_task(group, nest_groups, unused);
        join_group(group);
        return 0;
    }
    for (int i = 0; i < scale_count(500000); i++) {
        CHECK_FAILS(st_group_wait(ancestors[i % depth], ST_UTIME_NO_TIMEOUT), EDEADLK);
        OK(st_group_wait(unrelated, ST_UTIME_NO_TIMEOUT));
    }
    return 0;
}

TEST(a_deeply_nested_task_detects_its_enclosing_groups)
{
    unrelated = new_group();
    nest_groups(nullptr);
    join_group(unrelated);
    CHECK_CPU_TIME();
}
