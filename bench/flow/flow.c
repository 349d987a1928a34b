/* The cost of channels, task groups, generators and offloading. flow_go.go is the Go peer. */
#include "../bench.h"

#include <st_flow.h>
#include <string.h>

constexpr long BATCH_SIZE = 20'000;
constexpr long MAX_RING_SIZE = 10'000;
constexpr int CASE_COUNT = 4;

static long size; /* argv[2]: a thread count, task count or channel capacity */
static st_group_t group;
static alignas(128) st_chan_t chans[MAX_RING_SIZE]; /* aligned to avoid false sharing */

static void make_channels(long count, size_t capacity, int flags)
{
    REQUIRE(count <= MAX_RING_SIZE);
    for (long i = 0; i < count; i++)
        REQUIRE(chans[i] = st_chan_new(sizeof(long), capacity, flags));
}

static void spawn_task(int (*task)(void *), long number)
{
    REQUIRE(st_group_spawn(group, task, (void *)number, ST_UTIME_NO_TIMEOUT) == 0);
}

/* ---- A counter is passed around a ring of threads, over unbuffered channels ---- */

static int forward_counter(void *index)
{
    st_chan_t in = chans[(long)index], out = chans[((long)index + 1) % size];

    for (long number; st_chan_recv(in, &number, ST_UTIME_NO_TIMEOUT) == 0;) {
        number++;
        REQUIRE(st_chan_send(out, &number, ST_UTIME_NO_TIMEOUT) == 0);
    }
    return -1;
}

static long run_ring_batch(void)
{
    long number = 0, round_count = BATCH_SIZE / size + 1;

    for (long i = 0; i < round_count; i++) {
        number++;
        REQUIRE(st_chan_send(chans[1], &number, ST_UTIME_NO_TIMEOUT) == 0);
        REQUIRE(st_chan_recv(chans[0], &number, ST_UTIME_NO_TIMEOUT) == 0);
    }
    REQUIRE(number == round_count * size);
    return number;
}

static double measure_ring(void)
{
    make_channels(size, 0, 0);
    for (long i = 1; i < size; i++)
        spawn_task(forward_counter, i);
    return bench_time(run_ring_batch);
}

/* ---- Group creation, spawn, wait and destruction ---- */

static long tasks_run;

static int count_task(void *)
{
    tasks_run++;
    return 0;
}

static long run_group_batch(void)
{
    for (tasks_run = 0; tasks_run < BATCH_SIZE;) {
        REQUIRE(group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT));
        for (long i = 0; i < size; i++)
            spawn_task(count_task, 0);
        REQUIRE(st_group_wait(group, ST_UTIME_NO_TIMEOUT) == 0 && st_group_destroy(group) == 0);
    }
    return tasks_run;
}

/* ---- One thread selects over four channels, on which another sends round-robin ---- */

static int send_round_robin(void *count)
{
    for (long number = 0;; number++)
        if (st_chan_send(chans[number & ((long)count - 1)], &number, ST_UTIME_NO_TIMEOUT) < 0)
            return -1;
}

static long run_select_batch(void)
{
    static long expected[CASE_COUNT] = {0, 1, 2, 3};
    struct st_case cases[CASE_COUNT];
    long number;

    for (int i = 0; i < CASE_COUNT; i++)
        cases[i] = (struct st_case){.op = ST_RECV, .chan = chans[i], .message = &number};
    for (long i = 0; i < BATCH_SIZE; i++) {
        const int chosen = st_select(cases, CASE_COUNT, ST_UTIME_NO_TIMEOUT);

        REQUIRE(chosen >= 0 && number == expected[chosen]);
        expected[chosen] += CASE_COUNT;
    }
    return BATCH_SIZE;
}

static double measure_select(size_t capacity)
{
    make_channels(CASE_COUNT, capacity, 0);
    spawn_task(send_round_robin, CASE_COUNT);
    return bench_time(run_select_batch);
}

/* ---- One VP sends and another receives ---- */

static long run_receive_batch(void)
{
    static long expected;

    for (long i = 0, number; i < BATCH_SIZE; i++)
        REQUIRE(st_chan_recv(chans[0], &number, ST_UTIME_NO_TIMEOUT) == 0 && number == expected++);
    return BATCH_SIZE;
}

static int send_or_receive(int index, void *result)
{
    if (index == 0)
        return send_round_robin((void *)1);
    *(double *)result = bench_time(run_receive_batch);
    return st_vp_stop();
}

static double measure_cross_vp(void)
{
    double result;

    make_channels(1, (size_t)size, ST_CHAN_SHARED);
    REQUIRE(st_vp_run(2, send_or_receive, &result) == 0);
    return result;
}

/* ---- Generator resume and yield, passing a value in each direction ---- */

static st_gen_t generator;

static void *add_one(void *)
{
    for (void *number = nullptr; st_gen_yield((void *)((long)number + 1), &number) == 0;)
        continue;
    return nullptr;
}

static long run_resume_batch(void)
{
    void *number = nullptr;

    for (long i = 0; i < BATCH_SIZE; i++)
        REQUIRE(st_gen_resume(generator, number, &number) == 1);
    REQUIRE((long)number == BATCH_SIZE);
    return BATCH_SIZE;
}

static double measure_generator(void)
{
    REQUIRE(generator = st_gen_new(add_one, nullptr, 0));
    return bench_time(run_resume_batch);
}

/* ---- `size` threads each offload small jobs sequentially ---- */

static long jobs_left;

static void set_flag(void *flag)
{
    *(int *)flag = 1;
}

static int offload_jobs(void *)
{
    while (jobs_left-- > 0) {
        int ran = 0;

        REQUIRE(st_offload(nullptr, set_flag, &ran, nullptr, ST_UTIME_NO_TIMEOUT) == 0 && ran);
    }
    return 0;
}

static long run_offload_batch(void)
{
    const long jobs = jobs_left = 100 * size;

    for (long i = 0; i < size; i++)
        spawn_task(offload_jobs, 0);
    REQUIRE(st_group_wait(group, ST_UTIME_NO_TIMEOUT) == 0);
    return jobs;
}

int main(int argc, char **argv)
{
    REQUIRE(argc >= 2 && st_init() == 0 && (group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT)));
    size = argc > 2 ? bench_parse_count(argv[2]) : 0;
    if (strcmp(argv[1], "ring") == 0)
        bench_report(measure_ring());
    if (strcmp(argv[1], "group") == 0)
        bench_report(bench_time(run_group_batch));
    if (strcmp(argv[1], "select") == 0)
        bench_report(measure_select((size_t)size));
    if (strcmp(argv[1], "across") == 0)
        bench_report(measure_cross_vp());
    if (strcmp(argv[1], "generator") == 0)
        bench_report(measure_generator());
    REQUIRE(strcmp(argv[1], "offload") == 0);
    bench_report(bench_time(run_offload_batch));
}
