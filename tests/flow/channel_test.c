/* Channels and select within one VP. Most tests run on both kinds of channel. */
#include "flow.h"

static int flags;

#define CHAN_TEST(name)                                                                            \
    static void name(void);                                                                        \
    TEST(local_##name)                                                                             \
    {                                                                                              \
        name();                                                                                    \
    }                                                                                              \
    TEST(shared_##name)                                                                            \
    {                                                                                              \
        flags = ST_CHAN_SHARED;                                                                    \
        name();                                                                                    \
    }                                                                                              \
    static void name(void)

static st_chan_t new_chan(size_t capacity)
{
    st_chan_t chan = st_chan_new(1, capacity, flags);

    CHECK(chan);
    return chan;
}

static int send_x(void *chan)
{
    return st_chan_send(chan, "x", ST_UTIME_NO_TIMEOUT);
}

static int trace_received(void *chan)
{
    char letter;

    if (st_chan_recv(chan, &letter, ST_UTIME_NO_TIMEOUT) < 0)
        return -1;
    append_trace(letter);
    return 0;
}

/* Selects over `arg`, an array of cases that ends with ST_SKIP, and traces the chosen index. */
static int trace_selected(void *arg)
{
    struct st_case *const cases = arg;
    int count = 0;

    while (cases[count].op != ST_SKIP)
        count++;

    const int chosen = st_select(cases, count + 1, ST_UTIME_NO_TIMEOUT);

    if (chosen < 0)
        return -1;
    append_trace('0' + chosen);
    return cases[chosen].error ? fail_with(AS_POINTER(cases[chosen].error)) : 0;
}

static char received;

static struct st_case make_recv_case(st_chan_t chan)
{
    return (struct st_case){.op = ST_RECV, .chan = chan, .message = &received};
}

static size_t message_size;

static int send_patterns(void *chan)
{
    char message[100];

    for (int i = 0; i < 200; i++)
        OK(st_chan_send(chan, memset(message, i, message_size), ST_UTIME_NO_TIMEOUT));
    return st_chan_close(chan);
}

CHAN_TEST(messages_of_any_size_arrive_whole_and_in_order)
{
    for (message_size = 0; message_size < 100; message_size += 1 + message_size / 9 * 40) {
        for (size_t capacity = 0; capacity < 8; capacity = 2 * capacity + 1) {
            st_chan_t chan = st_chan_new(message_size, capacity, flags);
            st_group_t group = start_group(send_patterns, chan);
            unsigned char message[101];
            int count = 0;

            for (memset(message, 0xff, sizeof message);
                 st_chan_recv(chan, message, ST_UTIME_NO_TIMEOUT) == 0; count++)
                for (size_t i = 0; i <= message_size; i++)
                    CHECK_EQ(message[i], i < message_size ? count : 0xff);
            CHECK_EQ(errno, EPIPE);
            CHECK_EQ(count, 200);
            join_group(group);
            OK(st_chan_destroy(chan));
        }
    }
}

static int trace_run(void *unused)
{
    append_trace('t');
    return unused != nullptr;
}

CHAN_TEST(a_zero_timeout_never_switches)
{
    st_chan_t chan = st_chan_new(0, 200, flags);
    st_group_t group = new_group();

    spawn_task(group, trace_run, nullptr);
    CHECK_FAILS(st_chan_recv(chan, nullptr, ST_UTIME_NO_WAIT), ETIME);
    for (int i = 0; i < 200; i++)
        OK(st_chan_send(chan, nullptr, ST_UTIME_NO_WAIT));
    CHECK_FAILS(st_chan_send(chan, nullptr, ST_UTIME_NO_WAIT), ETIME);
    CHECK_FAILS(st_select(&(struct st_case){.op = ST_SEND, .chan = chan}, 1, 0), ETIME);
    CHECK_TRACE("");
    join_group(group);
    OK(st_chan_destroy(chan));
}

CHAN_TEST(a_failed_wait_transfers_no_message)
{
    st_chan_t chan = new_chan(0);
    const st_utime_t start_time = st_utime();

    CHECK_FAILS(st_chan_send(chan, "a", 2000), ETIME);
    CHECK_OP(st_utime() - start_time, >=, 2000);
    st_thread_interrupt(st_thread_self());
    CHECK_FAILS(st_chan_send(chan, "b", ST_UTIME_NO_TIMEOUT), EINTR);
    OK(st_group_destroy(start_group(send_x, chan)));
    CHECK_FAILS(st_chan_recv(chan, &received, 100), ETIME);
    OK(st_chan_destroy(chan));
}

static int receive_then_see_interrupt(void *chan)
{
    st_thread_t self = st_thread_self();

    OK(st_chan_send(chan, &self, ST_UTIME_NO_TIMEOUT));
    OK(st_chan_recv(chan, &self, ST_UTIME_NO_TIMEOUT));
    CHECK_FAILS(sleep_forever(nullptr), EINTR);
    return 0;
}

CHAN_TEST(an_interrupt_after_delivery_stays_pending)
{
    st_chan_t chan = st_chan_new(sizeof(st_thread_t), 0, flags);
    st_group_t group = start_group(receive_then_see_interrupt, chan);
    st_thread_t thread;

    OK(st_chan_recv(chan, &thread, ST_UTIME_NO_TIMEOUT));
    while (st_chan_send(chan, &thread, ST_UTIME_NO_WAIT) < 0)
        st_thread_yield();
    st_thread_interrupt(thread);
    join_group(group);
    OK(st_chan_destroy(chan));
}

CHAN_TEST(closing_fails_sends_and_keeps_buffered_messages)
{
    st_chan_t chan = new_chan(1);

    OK(st_chan_send(chan, "a", ST_UTIME_NO_TIMEOUT));

    st_group_t sender = start_group(send_x, chan);

    OK(st_chan_close(chan));
    CHECK_FAILS(st_chan_close(chan), EPIPE);
    CHECK_FAILS(send_x(chan), EPIPE);
    OK(trace_received(chan));
    CHECK_FAILS(trace_received(chan), EPIPE);
    CHECK_TRACE("a");
    join_failed_group(sender, EPIPE);
    OK(st_chan_destroy(chan));
}

CHAN_TEST(a_receiver_that_keeps_up_still_gets_the_last_message)
{
    st_chan_t chan = new_chan(8);

    OK(st_chan_send(chan, "a", ST_UTIME_NO_TIMEOUT));
    OK(trace_received(chan));
    OK(st_chan_send(chan, "b", ST_UTIME_NO_TIMEOUT));
    OK(st_chan_close(chan));
    OK(trace_received(chan));
    CHECK_TRACE("ab");
    OK(st_chan_destroy(chan));
}

TEST(a_free_slot_goes_to_the_waiting_sender)
{
    st_chan_t chan = new_chan(1);

    OK(st_chan_send(chan, "a", ST_UTIME_NO_TIMEOUT));

    st_group_t sender = start_group(send_x, chan);

    OK(trace_received(chan));
    CHECK_FAILS(st_chan_send(chan, "b", ST_UTIME_NO_WAIT), ETIME);
    join_group(sender);
    OK(trace_received(chan));
    CHECK_TRACE("ax");
    OK(st_chan_destroy(chan));
}

CHAN_TEST(a_channel_can_be_destroyed_as_soon_as_it_is_closed)
{
    st_chan_t chan = new_chan(1), other = new_chan(0);
    struct st_case cases[3] = {make_recv_case(other), make_recv_case(chan)};
    st_group_t plain = start_group(trace_received, chan),
               selecting = start_group(trace_selected, cases);

    CHECK_FAILS(st_chan_destroy(chan), EBUSY);
    CHECK_FAILS(st_chan_destroy(other), EBUSY);
    OK(st_chan_close(chan));
    OK(st_chan_destroy(chan));
    OK(st_chan_destroy(other));
    join_failed_group(plain, EPIPE);
    join_failed_group(selecting, EPIPE);
    CHECK_TRACE("1");
}

TEST(selects_and_plain_waiters_are_served_in_order)
{
    st_chan_t chan = new_chan(0);
    struct st_case cases[2] = {make_recv_case(chan)};
    st_group_t group = start_group(trace_received, chan);

    spawn_task(group, trace_selected, cases);
    spawn_task(group, trace_received, chan);
    st_thread_yield();
    for (const char *letter = "abc"; *letter; letter++)
        OK(st_chan_send(chan, letter, ST_UTIME_NO_WAIT));
    join_group(group);
    CHECK_TRACE("a0c");
    CHECK_EQ(received, 'b');
    OK(st_chan_destroy(chan));
}

CHAN_TEST(a_select_executes_one_case_only)
{
    for (int count = 2; count < 30; count += 9) {
        struct st_case cases[30] = {0};

        for (int i = 0; i < count; i++)
            cases[i] = (struct st_case){.op = ST_SEND, .chan = new_chan(0), .message = "x"};

        st_group_t group = start_group(trace_selected, cases);

        OK(trace_received(cases[1].chan));
        CHECK_FAILS(st_chan_recv(cases[0].chan, &received, ST_UTIME_NO_WAIT), ETIME);
        join_group(group);
        CHECK_TRACE("x1");
        for (int i = 0; i < count; i++)
            OK(st_chan_destroy(cases[i].chan));
    }
}

CHAN_TEST(a_select_does_not_rendezvous_with_itself)
{
    st_chan_t chan = new_chan(0);
    struct st_case cases[] = {make_recv_case(chan), {.op = ST_SEND, .chan = chan, .message = "x"}};

    CHECK_FAILS(st_select(cases, 2, 1000), ETIME);
    CHECK_FAILS(st_select(nullptr, 0, 100), ETIME);
    OK(st_chan_destroy(chan));
}

CHAN_TEST(cases_that_are_ready_are_equally_likely)
{
    const struct pair pair = open_pipe_pair();
    st_chan_t idle = new_chan(0), closed = new_chan(0);
    struct st_case cases[] = {make_recv_case(closed),
                              make_recv_case(closed),
                              make_recv_case(idle),
                              make_recv_case(idle),
                              {.op = ST_WRITABLE, .fd = pair.peer}};
    int chosen[COUNT(cases)] = {0};

    OK(st_chan_close(closed));
    for (int i = 0; i < 3000; i++)
        chosen[st_select(cases, COUNT(cases), ST_UTIME_NO_TIMEOUT)]++;
    for (int i = 0; i < COUNT(cases); i++)
        CHECK(cases[i].chan == idle ? chosen[i] == 0 : abs(chosen[i] - 1000) < 120);
    OK(st_chan_destroy(idle));
    OK(st_chan_destroy(closed));
    close_pair(pair);
}

CHAN_TEST(a_select_waits_for_descriptors_beside_channels)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    const size_t filled = fill_send_buffer(pair.local);
    st_chan_t chan = new_chan(0);
    struct st_case cases[4] = {make_recv_case(chan),
                               {.op = ST_READABLE, .fd = pair.local},
                               {.op = ST_WRITABLE, .fd = pair.local}};
    st_group_t group = start_group(trace_selected, cases);

    CHECK_FAILS(st_netfd_close(pair.local), EBUSY);
    OK(send_x(chan));
    join_group(group);

    group = start_group(trace_selected, cases);
    write_string(pair.peer, "a");
    join_group(group);
    discard_bytes(pair.local, 1);

    group = start_group(trace_selected, cases);
    discard_bytes(pair.peer, filled);
    join_group(group);

    const int osfd = st_netfd_fileno(pair.local);

    cases[2].op = ST_SKIP;
    group = start_group(trace_selected, cases);
    st_netfd_free(pair.local);
    join_failed_group(group, EBADF);
    OK(st_chan_destroy(chan));
    CHECK_TRACE("0121");
    OK(close(osfd));
    OK(st_netfd_close(pair.peer));
}

CHAN_TEST(a_select_takes_the_message_that_woke_it)
{
    st_chan_t first = new_chan(1), second = new_chan(1);
    struct st_case cases[3] = {make_recv_case(first), make_recv_case(second)};

    for (int round = 0; round < 20; round++) {
        st_group_t group = start_group(trace_selected, cases);

        OK(st_chan_send(first, "a", ST_UTIME_NO_WAIT));
        OK(st_chan_send(second, "b", ST_UTIME_NO_WAIT));
        join_group(group);
        OK(trace_received(second));
        CHECK_TRACE("0b");
    }
    OK(st_chan_destroy(first) | st_chan_destroy(second));
}

TEST(a_read_after_st_readable_does_not_switch)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    struct st_case readable = {.op = ST_READABLE, .fd = pair.local};
    char bytes[8];

    CHECK_FAILS(st_select(&readable, 1, 1), ETIME);
    for (int round = 0; round < 2; round++) {
        st_group_t group = new_group();

        spawn_task(group, trace_run, nullptr);
        write_string(pair.peer, "a");
        OK(st_select(&readable, 1, ST_UTIME_NO_TIMEOUT));
        CHECK_EQ(st_read(pair.local, bytes, sizeof bytes, ST_UTIME_NO_TIMEOUT), 1);
        append_trace('r');
        join_group(group);
        CHECK_TRACE("rt");
    }
    close_pair(pair);
}

/* ---- Spurious wake-ups: another thread takes the message first ---- */

static st_chan_t wakeup_chan;

static struct st_case make_wakeup_case(void)
{
    CHECK(wakeup_chan = st_chan_new(1, 1, ST_CHAN_SHARED));
    return make_recv_case(wakeup_chan);
}

static void wake_spuriously(void)
{
    OK(st_chan_send(wakeup_chan, "x", ST_UTIME_NO_WAIT));
    OK(st_chan_recv(wakeup_chan, &received, ST_UTIME_NO_WAIT));
}

CHAN_TEST(a_channel_destroyed_before_the_retry_counts_as_closed)
{
    struct st_case cases[3] = {make_wakeup_case(), make_recv_case(new_chan(1))};
    st_group_t group = start_group(trace_selected, cases);

    wake_spuriously();
    OK(st_chan_destroy(cases[1].chan));
    join_failed_group(group, EPIPE);
    CHECK_TRACE("1");
    OK(st_chan_destroy(wakeup_chan));
}

TEST(a_descriptor_freed_before_the_retry_is_reported_in_its_case)
{
    const struct pair pair = open_pipe_pair();
    const int osfd = st_netfd_fileno(pair.local);
    struct st_case cases[3] = {make_wakeup_case(), {.op = ST_READABLE, .fd = pair.local}};
    st_group_t group = start_group(trace_selected, cases);

    wake_spuriously();
    st_netfd_free(pair.local);
    join_failed_group(group, EBADF);
    CHECK_TRACE("1");
    OK(st_chan_destroy(wakeup_chan) | close(osfd) | st_netfd_close(pair.peer));
}

static st_utime_t now;
static bool send_at_next_reading;

static st_utime_t read_clock(void)
{
    if (send_at_next_reading) {
        send_at_next_reading = false;
        OK(st_chan_send(wakeup_chan, "x", ST_UTIME_NO_WAIT));
    }
    return now;
}

static int select_for_100_seconds(void *single_case)
{
    return st_select(single_case, 1, 100 * SECOND);
}

BARE_TEST(a_retry_does_not_extend_the_timeout)
{
    OK(st_set_utime_function(read_clock));
    OK(st_init());

    struct st_case single_case = make_wakeup_case();
    st_group_t group = start_group(select_for_100_seconds, &single_case);

    now = 60 * SECOND;
    wake_spuriously();
    OK(st_usleep(0));
    OK(st_usleep(0));
    now = 110 * SECOND;
    join_failed_group(group, ETIME);
    OK(st_chan_destroy(wakeup_chan));
}

/* A select reads the clock after it has found nothing, and before it joins the waiters. */
BARE_TEST(a_message_that_comes_just_before_a_wait_is_not_missed)
{
    struct st_case single_case = make_wakeup_case();

    OK(st_set_utime_function(read_clock));
    OK(st_init());
    send_at_next_reading = true;
    OK(select_for_100_seconds(&single_case));
    CHECK_EQ(received, 'x');
    OK(st_chan_destroy(wakeup_chan));
}

/* ---- Fairness, teardown and invalid arguments ---- */

static int select_forever(void *chan)
{
    struct st_case single_case = make_recv_case(chan);

    while (st_select(&single_case, 1, ST_UTIME_NO_TIMEOUT) == 0)
        continue;
    return -1;
}

static int send_to_self(void *chan)
{
    while (send_x(chan) == 0 && st_chan_recv(chan, &received, ST_UTIME_NO_TIMEOUT) == 0)
        continue;
    return -1;
}

CHAN_TEST(a_loop_on_a_ready_channel_starves_no_timer_and_can_be_cancelled)
{
    st_chan_t chan = new_chan(1);
    st_group_t group = start_group(send_to_self, chan);

    CHECK_FAILS(st_group_wait(group, 1000), ETIME);
    OK(st_group_destroy(group));

    OK(st_chan_close(chan));
    group = start_group(select_forever, chan);
    CHECK_FAILS(st_group_wait(group, 1000), ETIME);
    OK(st_group_destroy(group));
    OK(st_chan_destroy(chan));
}

CHAN_TEST(a_channel_can_be_destroyed_after_its_waiters_vp)
{
    st_chan_t chan = new_chan(0);
    struct st_case cases[20] = {0};

    for (int i = 0; i < COUNT(cases) - 1; i++)
        cases[i] = make_recv_case(chan);

    st_group_t group = start_group(trace_selected, cases);

    spawn_task(group, trace_received, chan);
    st_thread_yield();
    st_destroy();
    CHECK_FAILS(st_chan_send(chan, "x", 100), flags ? ETIME : EPERM);
    OK(st_chan_destroy(chan));
    OK(st_group_destroy(group));
}

CHAN_TEST(bad_arguments_are_refused)
{
    st_chan_t chan = new_chan(1);

    CHECK_NULL(st_chan_new(1, 1, 2), EINVAL);
    CHECK_NULL(st_chan_new(SIZE_MAX / 2, 4, flags), ENOMEM);
    CHECK_FAILS(st_chan_send(chan, nullptr, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_FAILS(st_chan_recv(nullptr, &received, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_FAILS(st_chan_close(nullptr), EINVAL);
    CHECK_FAILS(st_chan_destroy(nullptr), EINVAL);
    CHECK_FAILS(st_select(nullptr, 1, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_FAILS(st_select(nullptr, -1, ST_UTIME_NO_TIMEOUT), EINVAL);
    /* NOLINTNEXTLINE(*EnumCastOutOfRange): the invalid `op` is the input under test */
    CHECK_FAILS(st_select(&(struct st_case){.op = (enum st_op)7}, 1, ST_UTIME_NO_TIMEOUT), EINVAL);
    CHECK_FAILS(st_select(&(struct st_case){.op = ST_READABLE}, 1, ST_UTIME_NO_TIMEOUT), EBADF);
    OK(st_chan_destroy(chan));
}
