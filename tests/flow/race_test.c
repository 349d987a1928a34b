/*
 * Seeded stress tests: tasks use a primitive with short timeouts while they are interrupted,
 * cancelled and replaced at random. Afterwards every message, permit and resource must be accounted
 * for.
 */
#include "flow.h"

#include <pthread.h>
#include <stdatomic.h>

enum { WORKER_COUNT = 6, CHANNEL_COUNT = 4, MAX_MESSAGE_COUNT = 1 << 20 };

static thread_local uint64_t seed;

static int draw_random(int bound)
{
    return (int)get_random_below(&seed, (uint64_t)bound);
}

static st_utime_t draw_timeout(void)
{
    static const st_utime_t timeouts[] = {ST_UTIME_NO_WAIT, 1, 30, TEST_TIMEOUT_US,
                                          ST_UTIME_NO_TIMEOUT};

    return timeouts[draw_random(COUNT(timeouts))];
}

/* Returns whether `result` is a success. A failure must be one that the stress test can cause. */
static bool check_result(int result)
{
    CHECK(result >= 0 || errno == ETIME || errno == EINTR || errno == EPIPE ||
          (errno == ECANCELED && st_cancelled()));
    return result >= 0;
}

static void yield_randomly(void)
{
    while (draw_random(2))
        st_thread_yield();
}

struct worker {
    st_group_t group;
    st_thread_t thread;
    void (*step)(void);
};

static int run_worker(void *arg)
{
    struct worker *const worker = arg;

    worker->thread = st_thread_self();
    while (!st_cancelled()) {
        worker->step();
        st_thread_yield();
    }
    return 0;
}

/* Makes workers repeat `step` under random aborts, and calls `perturb`, if any, at random. */
static void run_stress(uint64_t number, void (*step)(void), void (*perturb)(void))
{
    struct worker workers[WORKER_COUNT];

    seed = number;
    for (int i = 0; i < WORKER_COUNT; i++) {
        workers[i].step = step;
        workers[i].group = start_group(run_worker, &workers[i]);
    }
    for (int iteration = 0; iteration < (is_instrumented() ? 150 : 1500); iteration++) {
        struct worker *const target = &workers[draw_random(WORKER_COUNT)];
        const int action = draw_random(16);

        if (action == 0) {
            OK(st_group_destroy(target->group));
            target->group = start_group(run_worker, target);
        } else if (action < 5) {
            st_thread_interrupt(target->thread);
        } else if (action < 7 && perturb) {
            perturb();
        } else {
            OK(st_usleep(action == 7));
        }
    }
    for (int i = 0; i < WORKER_COUNT; i++)
        OK(st_group_cancel(workers[i].group));
    for (int i = 0; i < WORKER_COUNT; i++)
        join_group(workers[i].group);
}

/* ---- Channels ---- */

static st_chan_t shared_chans[CHANNEL_COUNT];
static thread_local st_chan_t chans[CHANNEL_COUNT];
static thread_local struct pair idle_pipe;
static atomic_int message_count, delivery_count;
static atomic_int balance[MAX_MESSAGE_COUNT]; /* for each number, sends less receives */

static void record_transfer(const struct st_case *done)
{
    balance[*(int *)done->message] += done->op == ST_SEND ? 1 : -1;
    delivery_count += done->op == ST_RECV;
}

static void use_channels(void)
{
    struct st_case cases[12];
    int numbers[COUNT(cases)], chosen;
    const int count = draw_random(8) ? 1 + draw_random(3) : COUNT(cases) - 1;

    CHECK(count > 0 && count < COUNT(cases));
    for (int i = 0; i < count; i++) {
        cases[i] = (struct st_case){.op = draw_random(2) ? ST_SEND : ST_RECV,
                                    .chan = chans[draw_random(CHANNEL_COUNT)],
                                    .message = &numbers[i]};
        numbers[i] = cases[i].op == ST_SEND ? message_count++ % MAX_MESSAGE_COUNT : -1;
    }
    cases[count] = (struct st_case){.op = ST_READABLE, .fd = idle_pipe.local};

    /* Nothing cancels an OS thread without a VP. */
    const st_utime_t timeout = st_thread_self() ? draw_timeout() : (st_utime_t)draw_random(100);

    if (count > 1)
        chosen = st_select(cases, count + (idle_pipe.local && draw_random(4) == 0), timeout);
    else if (cases->op == ST_SEND)
        chosen = st_chan_send(cases->chan, numbers, timeout);
    else
        chosen = st_chan_recv(cases->chan, numbers, timeout);

    if (check_result(chosen) && !cases[chosen].error)
        record_transfer(&cases[chosen]);
    for (int i = 0; i < count; i++)
        CHECK(cases[i].op == ST_SEND || i == chosen || numbers[i] == -1);
}

static void close_randomly(void)
{
    if (draw_random(200) == 0)
        st_chan_close(chans[draw_random(CHANNEL_COUNT)]);
}

static void empty_and_destroy(st_chan_t chan)
{
    for (int number; st_chan_recv(chan, &number, ST_UTIME_NO_WAIT) == 0;)
        record_transfer(&(struct st_case){.op = ST_RECV, .message = &number});
    OK(st_chan_destroy(chan));
}

/* Uses the shared channels that there are, and local ones for the rest. */
static int stress_channels(int index, void *round)
{
    idle_pipe = open_pipe_pair();
    for (int i = 0; i < CHANNEL_COUNT; i++)
        chans[i] = shared_chans[i] ? shared_chans[i] : st_chan_new(sizeof(int), i % 2 ? i : 0, 0);
    run_stress((uintptr_t)round * 10 + (uint64_t)index, use_channels, close_randomly);
    for (int i = 0; i < CHANNEL_COUNT; i++)
        if (!shared_chans[i])
            empty_and_destroy(chans[i]);
    close_pair(idle_pipe);
    return 0;
}

static void check_balance(void)
{
    CHECK_OP(delivery_count, >, 20);
    for (int i = 0; i < message_count && i < MAX_MESSAGE_COUNT; i++)
        CHECK_EQ(balance[i], 0);
}

TEST(local_channels_deliver_each_message_once)
{
    for (int round = 1; round <= 5; round++)
        stress_channels(0, AS_POINTER(round));
    check_balance();
}

static atomic_int is_stopping;

static void *use_channels_without_vp(void *round)
{
    seed = (uintptr_t)round;
    for (int i = 0; i < CHANNEL_COUNT; i++)
        chans[i] = shared_chans[i % 2];
    while (!is_stopping) {
        use_channels();
        usleep(10);
    }
    return nullptr;
}

BARE_TEST(shared_and_local_channels_together_deliver_each_message_once)
{
    for (int round = 1; round <= 4; round++) {
        pthread_t plain;

        is_stopping = false;
        shared_chans[0] = st_chan_new(sizeof(int), 0, ST_CHAN_SHARED);
        shared_chans[1] = st_chan_new(sizeof(int), (size_t)round, ST_CHAN_SHARED);
        OK(pthread_create(&plain, nullptr, use_channels_without_vp, AS_POINTER(round)));
        OK(st_vp_run(2, stress_channels, AS_POINTER(round)));
        is_stopping = true;
        OK(pthread_join(plain, nullptr));
        empty_and_destroy(shared_chans[0]);
        empty_and_destroy(shared_chans[1]);
    }
    check_balance();
}

/* ---- Semaphores, locks and pools ---- */

enum { PERMIT_COUNT = 2 };

static int holder_count, writer_count, use_count;

static void hold_permit(int max_holder_count)
{
    use_count++;
    CHECK_OP(++holder_count, <=, max_holder_count);
    yield_randomly();
    holder_count--;
}

static st_sem_t sem;

static void use_semaphore(void)
{
    if (check_result(st_sem_wait(sem, draw_timeout()))) {
        hold_permit(PERMIT_COUNT);
        OK(st_sem_post(sem));
    }
}

TEST(a_semaphore_keeps_its_permits)
{
    sem = st_sem_new(PERMIT_COUNT);
    run_stress(1, use_semaphore, nullptr);
    for (int i = 0; i < PERMIT_COUNT; i++)
        OK(st_sem_wait(sem, ST_UTIME_NO_WAIT));
    CHECK_FAILS(st_sem_wait(sem, ST_UTIME_NO_WAIT), ETIME);
    OK(st_sem_destroy(sem));
    CHECK_OP(use_count, >, 20);
}

static st_rwlock_t lock;

static void use_lock(void)
{
    const bool writing = draw_random(3) == 0;

    if (check_result((writing ? st_rwlock_wrlock : st_rwlock_rdlock)(lock, draw_timeout()))) {
        CHECK_EQ(writer_count, 0);
        writer_count += writing;
        hold_permit(writing ? 1 : WORKER_COUNT);
        writer_count -= writing;
        OK(st_rwlock_unlock(lock));
    }
}

TEST(a_lock_excludes_and_ends_up_free)
{
    lock = st_rwlock_new();
    run_stress(1, use_lock, nullptr);
    OK(st_rwlock_destroy(lock));
    CHECK_OP(use_count, >, 20);
}

static st_pool_t pool;
static int resource_count;

static void *create_resource(void *unused, st_utime_t)
{
    if (st_usleep(0) < 0)
        return unused;
    CHECK_OP(++resource_count, <=, PERMIT_COUNT);
    return calloc(1, sizeof(int));
}

static void dispose_resource(void *resource)
{
    yield_randomly();
    free(resource);
    resource_count--;
}

static void use_pool(void)
{
    int *const users = st_pool_take(pool, draw_timeout());

    if (check_result(users ? 0 : -1) && users) {
        CHECK_EQ(++*users, 1);
        hold_permit(PERMIT_COUNT);
        --*users;
        OK((draw_random(4) ? st_pool_give : st_pool_discard)(pool, users));
    }
}

TEST(a_pool_loses_no_resource)
{
    pool = st_pool_new(PERMIT_COUNT, create_resource, dispose_resource, nullptr);
    run_stress(1, use_pool, nullptr);
    OK(st_pool_destroy(pool));
    CHECK_EQ(resource_count, 0);
    CHECK_OP(use_count, >, 20);
}

/* ---- Latches and futures ---- */

static st_latch_t latch;
static st_future_t future;
static intptr_t generation;

static void await_event(void)
{
    const intptr_t awaited = generation;
    void *value = AS_POINTER(-1);

    if (draw_random(2)) {
        CHECK(!check_result(st_latch_wait(latch, draw_timeout())) || generation > awaited);
    } else if (check_result(st_future_get(future, &value, draw_timeout()))) {
        CHECK_EQ((intptr_t)value, awaited);
        use_count++;
    } else {
        CHECK_EQ((intptr_t)value, -1);
    }
}

static void fire_events(void)
{
    OK(st_latch_arrive(latch) | st_future_set(future, AS_POINTER(generation++)));
    OK(st_latch_destroy(latch) | st_future_destroy(future));
}

static void make_events(void)
{
    CHECK((latch = st_latch_new("event", 1)) && (future = st_future_new("event")));
}

static void renew_events(void)
{
    fire_events();
    make_events();
}

TEST(a_wait_for_an_event_succeeds_only_with_that_event)
{
    make_events();
    run_stress(1, await_event, renew_events);
    fire_events();
    CHECK_OP(use_count, >, 5);
}

/* ---- Groups, generators and jobs ---- */

static void *yield_after_sleeping(void *unused)
{
    while (check_result(st_usleep(0)) && st_gen_yield(nullptr, nullptr) == 0)
        continue;
    return unused;
}

static int run_leaf_task(void *unfinished)
{
    st_gen_t gen = st_gen_new(yield_after_sleeping, nullptr, 0);

    while (draw_random(2) && st_gen_resume(gen, nullptr, nullptr) == 1)
        continue;
    OK(st_gen_destroy(gen));
    --*(int *)unfinished;
    use_count++;
    return draw_random(8) ? 0 : fail_with(AS_POINTER(EPIPE));
}

static void use_group(void);

static int run_branch_task(void *unfinished)
{
    use_group();
    return run_leaf_task(unfinished);
}

static void use_group(void)
{
    st_group_t group = st_group_new(draw_random(3), 0, draw_timeout());
    int unfinished = 0;

    for (int i = draw_random(4); i > 0; i--) {
        if (st_group_spawn(group, draw_random(4) ? run_leaf_task : run_branch_task, &unfinished,
                           draw_timeout()) == 0)
            unfinished++;
        else
            CHECK(errno == ECANCELED || errno == ETIME || errno == EINTR);
    }
    if (draw_random(2)) {
        st_group_wait(group, draw_timeout());
        CHECK_EQ(unfinished, 0);
    }
    OK(st_group_destroy(group));
    CHECK_EQ(unfinished, 0);
}

TEST(no_task_outlives_its_group)
{
    run_stress(1, use_group, nullptr);
    CHECK_OP(use_count, >, 20);
}

static int run_node(void *unfinished)
{
    ++*(int *)unfinished;
    return run_leaf_task(unfinished);
}

/* A diamond: 0, then 1 and 2, then 3. */
static void use_graph(void)
{
    st_graph_t graph = st_graph_new(draw_random(3), 0);
    int unfinished = 0;

    for (int i = 0; i < 4; i++)
        CHECK_EQ(st_graph_node(graph, run_node, &unfinished), i);
    for (int i = 1; i <= 2; i++)
        OK(st_graph_edge(graph, 0, i) | st_graph_edge(graph, i, 3));

    const bool all = check_result(st_graph_run(graph, draw_timeout()));

    CHECK_EQ(unfinished, 0);
    if (st_graph_result(graph, 3) == 0)
        OK(st_graph_result(graph, 0) | st_graph_result(graph, 1) | st_graph_result(graph, 2));
    else
        CHECK(!all);
    OK(st_graph_destroy(graph));
}

TEST(no_node_outlives_its_run_or_passes_a_failure)
{
    run_stress(1, use_graph, nullptr);
    CHECK_OP(use_count, >, 20);
}

static atomic_int argument_count;

static void run_job(void *runs)
{
    ++*(int *)runs;
    if ((uintptr_t)runs / 32 % 4 == 0)
        usleep(20);
}

static void release_argument(void *runs)
{
    CHECK_OP(*(int *)runs, <=, 1);
    free(runs);
    argument_count--;
}

static void use_offload(void)
{
    static const char *const queues[] = {nullptr, "a", "b"};
    int *const runs = calloc(1, sizeof *runs);
    const bool owned = draw_random(2);

    argument_count++;

    const bool ran = check_result(st_offload(queues[draw_random(COUNT(queues))], run_job, runs,
                                             owned ? release_argument : nullptr, draw_timeout()));

    if (ran || !owned) {
        CHECK_EQ(*runs, ran);
        release_argument(runs);
    }
}

static int stress_thread_pool(int index, void *unused)
{
    run_stress((uint64_t)index + 1, use_offload, nullptr);
    return unused != nullptr;
}

TEST(a_job_runs_at_most_once_and_its_argument_has_one_owner)
{
    st_offload_limit(3);
    OK(st_vp_run(2, stress_thread_pool, nullptr));
    while (argument_count > 0)
        OK(st_usleep(200));
    OK(argument_count);
}
