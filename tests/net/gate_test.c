/* Bulk I/O through a transport while other transfers saturate the CPU gate. */
#include "net.h"

#include "../../net/stream.h"

/* Each competitor runs one step of STEP_US per poll, so passing the queue takes 100 ms or more. */
constexpr int COMPETITOR_COUNT = 100;
constexpr st_utime_t STEP_US = MILLISECOND;

static st_thread_t competitors[COMPETITOR_COUNT];
static int step_count;
static char payload[2 * ST__BULK_SIZE];

static void *run_bulk_steps(void *)
{
    while (st__gate_wait(ST__WORK_BULK, ST_UTIME_NO_TIMEOUT) == 0) {
        usleep(STEP_US);
        step_count++;
        st__gate_end_step(ST__WORK_BULK, st__gate_begin_step() - SECOND / 10);
    }
    return nullptr;
}

/* Returns a connection whose local end has a transport, and starts the competitors. */
static struct streams open_under_load(void)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));

    attach_scrambler(s.local);
    for (int i = 0; i < COMPETITOR_COUNT; i++)
        competitors[i] = spawn_and_run(run_bulk_steps, nullptr);
    return s;
}

static void close_and_stop_load(struct streams s)
{
    for (int i = 0; i < COMPETITOR_COUNT; i++)
        st_thread_interrupt(competitors[i]);
    for (int i = 0; i < COMPETITOR_COUNT; i++)
        join(competitors[i]);
    abort_and_close_both(s);
}

/* Sends `size` bytes to the local end, which reports an input backlog from then on. */
static void send_bulk_input(struct streams s, size_t size)
{
    CHECK_EQ(st_stream_write(s.peer, payload, size, TEST_TIMEOUT_US), size);
    OK(st_stream_flush(s.peer, TEST_TIMEOUT_US));
    s.local->transport->has_input_backlog = true;
}

TEST(a_read_that_times_out_at_the_gate_returns_available_input)
{
    const struct streams s = open_under_load();
    char byte;

    send_bulk_input(s, 2);
    CHECK_EQ(st_stream_read(s.local, &byte, 1, STEP_US), 1);
    CHECK_EQ(st_stream_read(s.local, &byte, 1, STEP_US), 1);
    CHECK_FAILS(st_stream_read(s.local, &byte, 1, STEP_US), ETIME);
    close_and_stop_load(s);
}

TEST(a_deadline_fails_a_read_that_waits_at_the_gate)
{
    const struct streams s = open_under_load();

    send_bulk_input(s, 1);
    OK(st_stream_deadline(s.local, POLLIN, 10 * STEP_US));
    CHECK_EQ((intptr_t)read_one_byte(s.local), -ETIME);
    close_and_stop_load(s);
}

/* Makes the local end wait for input, and then read a one-byte request. */
static void wait_for_request(struct streams s)
{
    st_thread_t reader = spawn_and_run(read_one_byte, s.local);

    write_and_flush(s.peer, "x");
    CHECK_EQ(join(reader), 1);
}

/* Returns how many steps of the competitors ran during a write of `size` bytes. */
static int count_steps_in_write(st_stream_t stream, size_t size)
{
    const int start_count = step_count;

    CHECK_EQ(st_stream_write(stream, payload, size, TEST_TIMEOUT_US), size);
    return step_count - start_count;
}

static int count_steps_in_read(st_stream_t stream, size_t size)
{
    const int start_count = step_count;

    CHECK_EQ(st_stream_read_exactly(stream, payload, size, TEST_TIMEOUT_US), size);
    return step_count - start_count;
}

TEST(only_the_start_of_each_reply_bypasses_the_queue)
{
    const struct streams s = open_under_load();

    for (int i = 0; i < 2; i++) {
        wait_for_request(s);
        CHECK_OP(count_steps_in_write(s.local, ST__BULK_SIZE), <, COMPETITOR_COUNT / 2);
        CHECK_OP(count_steps_in_write(s.local, ST__BULK_SIZE), >, COMPETITOR_COUNT / 2);
        discard_bytes(st_stream_netfd(s.peer), 2 * ST__BULK_SIZE);
    }
    close_and_stop_load(s);
}

TEST(only_the_start_of_an_upload_bypasses_the_queue)
{
    const struct streams s = open_under_load();

    wait_for_request(s);
    send_bulk_input(s, ST__BULK_SIZE + ST__BUFFER_SIZE);
    CHECK_OP(count_steps_in_read(s.local, ST__BULK_SIZE), <, COMPETITOR_COUNT / 2);
    CHECK_OP(count_steps_in_read(s.local, ST__BUFFER_SIZE), >, COMPETITOR_COUNT / 2);
    close_and_stop_load(s);
}
