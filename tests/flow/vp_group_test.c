/* Several VPs, and channels between them. */
#include "cpu_count.h"
#include "flow.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/param.h>

static atomic_int started_count, ended_count;

static int record_os_thread(int index, void *ids)
{
    ((pid_t *)ids)[index] = gettid();
    return st_usleep(100);
}

BARE_TEST(each_index_gets_a_vp_and_an_os_thread)
{
    pid_t ids[3] = {0};

    OK(st_vp_run(3, record_os_thread, ids));
    for (int i = 0; i < 3; i++)
        CHECK(ids[i] && ids[i] != gettid() && ids[i] != ids[(i + 1) % 3]);
    CHECK(!st_thread_self());
}

static int count_vp(int index, void *)
{
    ended_count++;
    return index;
}

TEST(zero_means_a_vp_for_each_cpu)
{
    cpu_set_t cpus;

    OK(sched_getaffinity(0, sizeof cpus, &cpus));
    OK(st_vp_run(0, count_vp, nullptr));
    CHECK_EQ(ended_count, MIN(CPU_COUNT(&cpus), st__get_cgroup_cpu_limit("")));

    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    OK(sched_setaffinity(0, sizeof cpus, &cpus));
    ended_count = 0;
    OK(st_vp_run(0, count_vp, nullptr));
    CHECK_EQ(ended_count, 1);
}

/* VP 1 calls `action`, if it is not nullptr. All VPs then wait in a nested group. */
static int wait_to_be_stopped(int index, void *action)
{
    started_count++;
    if (index == 1 && action && (*(int (**)(void))action)() < 0)
        return -1;

    st_group_t group = new_group();

    st_group_spawn(group, sleep_forever, nullptr, ST_UTIME_NO_TIMEOUT);
    st_group_wait(group, ST_UTIME_NO_TIMEOUT);
    OK(st_group_destroy(group));
    ended_count++;
    return sleep_forever(nullptr);
}

static int fail_with_edom(void)
{
    return fail_with((void *)EDOM);
}

BARE_TEST(one_vp_can_stop_all)
{
    for (int round = 1; round <= 20; round++) {
        OK(st_vp_run(3, wait_to_be_stopped, &(int (*)(void)){st_vp_stop}));
        CHECK_EQ(ended_count, 3 * round);
    }
}

TEST(a_failure_stops_the_others)
{
    CHECK_FAILS(st_vp_run(3, wait_to_be_stopped, &(int (*)(void)){fail_with_edom}), EDOM);
    CHECK_EQ(ended_count, 2);
}

static int run_two(void *unused)
{
    return st_vp_run(2, wait_to_be_stopped, unused);
}

TEST(the_callers_vp_runs_on_and_its_cancellation_reaches_them)
{
    st_group_t group = start_group(run_two, nullptr);

    while (started_count < 2)
        OK(st_usleep(200));
    OK(st_group_cancel(group));
    join_failed_group(group, ECANCELED);
    CHECK_EQ(ended_count, 2);
}

TEST(in_the_child_of_a_fork_the_call_fails)
{
    st_group_t group = start_group(run_two, nullptr);

    while (started_count < 2)
        OK(st_usleep(200));

    const pid_t child = fork();

    if (child == 0) {
        join_failed_group(group, ECANCELED);
        _exit(EXIT_SUCCESS);
    }
    OK(wait_for_child(child));
    OK(st_group_destroy(group));
}

TEST(destroying_the_callers_vp_stops_them)
{
    st_group_t group = start_group(run_two, nullptr);

    st_destroy();
    CHECK_EQ(ended_count, 2);
    OK(st_group_destroy(group));
}

enum { SENDER_COUNT = 2, MESSAGE_COUNT = 2000 };

struct message {
    int sender, number;
    int *payload; /* ordinary memory, which the channel has to order */
};

static atomic_int received_count;

static void *receive_all(void *chan)
{
    int latest[SENDER_COUNT] = {0};
    struct message message;

    while (st_chan_recv(chan, &message, ST_UTIME_NO_TIMEOUT) == 0) {
        CHECK_OP(message.number, >, latest[message.sender]);
        CHECK_EQ(*message.payload, message.number);
        latest[message.sender] = message.number;
        free(message.payload);
        received_count++;
    }
    CHECK_EQ(errno, EPIPE);
    return nullptr;
}

static int send_or_receive(int index, void *chan)
{
    if (index == SENDER_COUNT)
        return receive_all(chan) != nullptr;
    for (int i = 1; i <= MESSAGE_COUNT; i++) {
        const struct message message = {index, i, malloc(sizeof(int))};

        *message.payload = i;
        OK(st_chan_send(chan, &message, ST_UTIME_NO_TIMEOUT));
    }
    return ++ended_count % SENDER_COUNT == 0 ? st_chan_close(chan) : 0;
}

/* No wait has a timeout, so a wake-up that is lost hangs the test. */
BARE_TEST(a_shared_channel_connects_vps_and_a_plain_os_thread)
{
    for (size_t capacity = 0; capacity < 100; capacity = 8 * capacity + 1) {
        st_chan_t chan = st_chan_new(sizeof(struct message), capacity, ST_CHAN_SHARED);
        pthread_t plain;

        received_count = 0;
        OK(pthread_create(&plain, nullptr, receive_all, chan));
        OK(st_vp_run(SENDER_COUNT + 1, send_or_receive, chan));
        OK(pthread_join(plain, nullptr));
        CHECK_EQ(received_count, SENDER_COUNT * MESSAGE_COUNT);
        OK(st_chan_destroy(chan));
    }
}

static int receive_signal(void *chan)
{
    return st_chan_recv(chan, nullptr, ST_UTIME_NO_TIMEOUT);
}

static void *wait_as_second_receiver(void *chan)
{
    OK(st_init());

    st_group_t group = start_group(receive_signal, chan);

    started_count++;
    join_group(group);
    return nullptr;
}

TEST(a_wakeup_for_a_destroyed_vp_goes_to_the_next_waiter)
{
    st_chan_t chan = st_chan_new(0, 1, ST_CHAN_SHARED);
    st_group_t group = start_group(receive_signal, chan);
    pthread_t other;

    OK(pthread_create(&other, nullptr, wait_as_second_receiver, chan));
    while (!started_count)
        OK(st_usleep(200));
    OK(st_chan_send(chan, nullptr, ST_UTIME_NO_WAIT));
    st_destroy();
    OK(pthread_join(other, nullptr));
    OK(st_group_destroy(group));
    OK(st_chan_destroy(chan));
}

TEST(bad_calls_are_refused)
{
    CHECK_FAILS(st_vp_run(-1, count_vp, nullptr), EINVAL);
    CHECK_FAILS(st_vp_run(1, nullptr, nullptr), EINVAL);
    CHECK_FAILS(st_vp_stop(), EPERM);
}
