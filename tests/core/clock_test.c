/* Timers on a fake clock, where their order and expiry times are exact. */
#include "../support.h"

static st_utime_t now;

static st_utime_t read_fake_clock(void)
{
    return now;
}

static void start_vp_at(st_utime_t start)
{
    now = start;
    CHECK_EQ(st_set_utime_function(read_fake_clock), 0);
    CHECK_EQ(st_init(), 0);
}

/* The first sleep makes the scheduler read the clock; the second lets the woken threads run. */
static void advance_clock(st_utime_t step)
{
    now += step;
    CHECK_EQ(st_usleep(0), 0);
    CHECK_EQ(st_usleep(0), 0);
}

BARE_TEST(the_clock_can_be_replaced_only_while_there_is_no_vp)
{
    start_vp_at(42);
    CHECK_EQ(st_utime(), 42);
    CHECK_EQ(st_utime_last_clock(), 42);
    CHECK_FAILS(st_set_utime_function(nullptr), EINVAL);
    st_destroy();
    CHECK_EQ(st_set_utime_function(nullptr), 0);
    CHECK_OP(get_monotonic_time() - (int64_t)st_utime(), <, TEST_TIMEOUT_US);
}

static void *restore_clock(void *)
{
    return encode_result(st_set_utime_function(nullptr));
}

TEST(a_vp_on_another_os_thread_prevents_replacing_the_clock)
{
    CHECK_EQ(run_on_os_thread(restore_clock, nullptr), -EINVAL);
}

static void *sleep_then_trace(void *letter)
{
    CHECK_EQ(st_sleep(3600), 0);
    return trace_letter(letter);
}

BARE_TEST(timers_with_one_deadline_fire_at_it_in_order)
{
    start_vp_at(0);
    for (const char *letter = "abcde"; *letter; letter++)
        spawn_and_run(sleep_then_trace, AS_POINTER(*letter));
    advance_clock(3600 * SECOND - 1);
    CHECK_TRACE("");
    advance_clock(1);
    CHECK_TRACE("abcde");
}

BARE_TEST(a_clock_that_steps_back_neither_fires_nor_loses_a_timer)
{
    start_vp_at(10000 * SECOND);
    spawn_and_run(sleep_then_trace, AS_POINTER('a'));
    advance_clock(SECOND);
    advance_clock((st_utime_t)(-5000 * SECOND));
    advance_clock(3599 * SECOND - 1);
    CHECK_TRACE("");
    advance_clock(1);
    CHECK_TRACE("a");
}

static void *wait_readable(void *fd)
{
    return encode_result(st_netfd_poll(fd, POLLIN, SECOND));
}

BARE_TEST(no_wait_times_out_with_its_descriptor_ready_however_many_are)
{
    struct pair pairs[300];
    st_thread_t threads[COUNT(pairs)];

    start_vp_at(0);
    for (int i = 0; i < COUNT(pairs); i++) {
        pairs[i] = open_pipe_pair();
        threads[i] = spawn_and_run(wait_readable, pairs[i].local);
    }
    for (int i = 0; i < COUNT(pairs); i++)
        write_string(pairs[i].peer, "x");
    now += SECOND;
    for (int i = 0; i < COUNT(pairs); i++)
        CHECK_EQ(join(threads[i]), 0);
}

static void *read_then_trace(void *fd)
{
    return trace_letter(read_byte(fd));
}

BARE_TEST(ready_io_runs_before_expired_timers)
{
    start_vp_at(0);
    const struct pair pair = open_pipe_pair();
    st_thread_t sleeper = spawn_and_run(sleep_then_trace, AS_POINTER('t'));

    now += 3599 * SECOND;
    spawn_and_run(read_then_trace, pair.local);
    write_string(pair.peer, "r");
    now += SECOND;
    join(sleeper);
    CHECK_TRACE("rt");
}

BARE_TEST(data_that_arrives_with_the_timeout_is_read)
{
    start_vp_at(0);
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    write_string(pair.peer, "x");
    now += 2 * TEST_TIMEOUT_US;
    CHECK_EQ(join(reader), 'x');
}

static void *read_ten_bytes(void *fd)
{
    char buffer[10];

    return encode_result(st_read_fully(fd, buffer, sizeof buffer, SECOND));
}

static void *write_one_mib(void *fd)
{
    static const char zeros[MIB];

    return encode_result(st_write(fd, zeros, sizeof zeros, SECOND));
}

BARE_TEST(a_timeout_bounds_each_wait_of_a_read_not_the_whole_call)
{
    start_vp_at(0);
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_ten_bytes, pair.local);

    for (int i = 0; i < 10; i++) {
        advance_clock(SECOND - 1);
        write_string(pair.peer, "x");
        advance_clock(0);
    }
    CHECK_EQ(join(reader), 10);
}

BARE_TEST(a_timeout_bounds_each_wait_of_a_write_not_the_whole_call)
{
    static char buffer[MIB];

    start_vp_at(0);
    const struct pair pair = open_pipe_pair();
    st_thread_t writer = spawn_and_run(write_one_mib, pair.peer);

    for (ssize_t total = 0, received_size; total < MIB; total += received_size) {
        advance_clock(SECOND - 1);
        received_size = read(st_netfd_fileno(pair.local), buffer, sizeof buffer);
        CHECK_OP(received_size, >, 0);
        advance_clock(0);
    }
    CHECK_EQ(join(writer), MIB);
}

/* ---- Random timers: each fires once its deadline has come, in order, and never before ---- */

enum { SEED_COUNT = 60, SLEEPER_COUNT = 48, STEP_COUNT = 250, MAX_MAGNITUDE = 50 };

static struct sleeper {
    st_thread_t thread;
    st_cond_t cond;
    st_utime_t deadline;
    uint64_t sequence_number; /* in the order of arming */
} sleepers[SLEEPER_COUNT], last_fired;

static uint64_t first_seed, seed, next_sequence_number, fired_count;
static unsigned magnitude;
static bool is_finished;

#define CHECK_PROPERTY(condition)                                                                  \
    ((condition) ? (void)0 : FAIL("seed %ju: %s", (uintmax_t)first_seed, #condition))

static st_utime_t get_random_duration(void)
{
    const st_utime_t scale = 1ULL << get_random_below(&seed, magnitude + 1);

    return scale + (get_random_below(&seed, 2) ? get_random_below(&seed, scale) : 0);
}

static struct sleeper *get_random_sleeper(void)
{
    return &sleepers[get_random_below(&seed, SLEEPER_COUNT)];
}

static void *wait_repeatedly(void *arg)
{
    struct sleeper *const self = arg;

    while (!is_finished) {
        const st_utime_t other_deadline = get_random_sleeper()->deadline;
        const bool is_tie = other_deadline > now && get_random_below(&seed, 4) == 0;
        const st_utime_t timeout = is_tie ? other_deadline - now : get_random_duration();

        self->deadline = now + timeout;
        self->sequence_number = next_sequence_number++;
        if (get_random_below(&seed, 2)
                ? st_usleep(timeout) != 0
                : st_cond_timedwait(self->cond, timeout) == 0 || errno != ETIME)
            continue;
        CHECK_PROPERTY(now >= self->deadline);
        CHECK_PROPERTY(self->deadline >= last_fired.deadline);
        CHECK_PROPERTY(self->deadline > last_fired.deadline ||
                       self->sequence_number > last_fired.sequence_number);
        last_fired = *self;
        fired_count++;
    }
    return nullptr;
}

static st_utime_t get_next_timeout(void)
{
    st_utime_t first = ST_UTIME_NO_TIMEOUT;

    for (int i = 0; i < SLEEPER_COUNT; i++)
        first = sleepers[i].deadline < first ? sleepers[i].deadline : first;
    CHECK_PROPERTY(first > now);
    return first - now;
}

static void take_random_step(void)
{
    const st_utime_t next_timeout = get_next_timeout();

    switch (get_random_below(&seed, 6)) {
    case 0:
        st_cond_signal(get_random_sleeper()->cond);
        advance_clock(0);
        break;
    case 1:
        st_thread_interrupt(get_random_sleeper()->thread);
        advance_clock(0);
        break;
    case 2:
        advance_clock(next_timeout - 1);
        break;
    case 3:
        advance_clock(next_timeout);
        break;
    default:
        advance_clock(get_random_duration());
    }
}

static void run_random_timers(void)
{
    seed = first_seed;
    magnitude = 4 + (unsigned)get_random_below(&seed, MAX_MAGNITUDE - 4);
    is_finished = false;
    last_fired = (struct sleeper){0};
    memset(sleepers, 0, sizeof sleepers);

    /* Starting just below a power of two makes deadlines carry through many radix digits. */
    start_vp_at((1ULL << (10 + get_random_below(&seed, 52))) - get_random_below(&seed, 1000));
    for (int i = 0; i < SLEEPER_COUNT; i++) {
        sleepers[i].cond = st_cond_new();
        sleepers[i].thread = spawn_and_run(wait_repeatedly, &sleepers[i]);
    }
    for (int step = 0; step < STEP_COUNT; step++)
        take_random_step();

    is_finished = true;
    for (int i = 0; i < SLEEPER_COUNT; i++) {
        st_thread_interrupt(sleepers[i].thread);
        join(sleepers[i].thread);
        CHECK_EQ(st_cond_destroy(sleepers[i].cond), 0);
    }
    st_destroy();
}

BARE_TEST(random_timers_fire_in_order_neither_early_nor_late)
{
    for (first_seed = 0; first_seed < SEED_COUNT; first_seed++)
        run_random_timers();
    CHECK_OP(fired_count, >, SEED_COUNT * STEP_COUNT);
}
