/* st_poll against poll(2), and st_netfd_poll. */
#include "../support.h"

#include <fcntl.h>

enum { STALE_EVENTS = 0x7fff, MAX_ENTRY_COUNT = 300 };

struct set {
    int count;
    struct pollfd entries[MAX_ENTRY_COUNT];
};

static struct set set;

static void add_entry(struct set *destination, int osfd, int events)
{
    destination->entries[destination->count++] = (struct pollfd){osfd, (short)events, STALE_EVENTS};
}

/* Calls st_poll() on `polled`, and compares the result with an immediate poll(2). */
static int poll_and_compare(struct set *polled, st_utime_t timeout)
{
    struct set expected = *polled;
    const int ready = st_poll(polled->entries, polled->count, timeout);

    CHECK_EQ(ready, poll(expected.entries, (nfds_t)expected.count, 0));
    for (int i = 0; i < polled->count; i++) {
        CHECK_EQ(polled->entries[i].fd, expected.entries[i].fd);
        CHECK_EQ(polled->entries[i].events, expected.entries[i].events);
        CHECK_EQ(polled->entries[i].revents, expected.entries[i].revents);
    }
    return ready;
}

static void *poll_set(void *polled)
{
    return AS_POINTER(poll_and_compare(polled, TEST_TIMEOUT_US));
}

/* Starts a poll of the set, writes to `fd` once it waits, and returns the poll's result. */
static intptr_t poll_while_writing_to(st_netfd_t fd)
{
    st_thread_t poller = spawn_and_run(poll_set, &set);

    write_string(fd, "x");
    return join(poller);
}

static int open_regular_file(void)
{
    const int fd = open("/proc/self/exe", O_RDONLY);

    CHECK_OP(fd, >=, 0);
    return fd;
}

TEST(a_timeout_gives_zero_and_clears_revents)
{
    add_entry(&set, st_netfd_fileno(open_pipe_pair().local), POLLIN);
    CHECK_EQ(poll_and_compare(&set, MILLISECOND), 0);
}

TEST(an_empty_set_is_a_sleep)
{
    const int64_t start = get_monotonic_time();

    CHECK_EQ(st_poll(nullptr, 0, 2 * MILLISECOND), 0);
    CHECK_OP(get_monotonic_time() - start, >=, 2 * MILLISECOND);
}

TEST(negative_descriptors_are_ignored)
{
    const struct pair pair = open_pipe_pair();

    add_entry(&set, -1, POLLIN);
    add_entry(&set, INT32_MIN, POLLOUT);
    CHECK_EQ(poll_and_compare(&set, MILLISECOND), 0);
    add_entry(&set, st_netfd_fileno(pair.local), POLLIN);
    CHECK_EQ(poll_while_writing_to(pair.peer), 1);
}

TEST(a_hangup_or_error_is_reported_whether_or_not_it_is_requested)
{
    const int requested_events[] = {0, POLLERR, POLLHUP, POLLERR | POLLHUP | POLLNVAL, POLLPRI};

    for (int i = 0; i < 2 * COUNT(requested_events); i++) {
        const struct pair pair = open_pipe_pair();

        set.count = 0;
        add_entry(&set, st_netfd_fileno(i % 2 ? pair.peer : pair.local), requested_events[i / 2]);
        st_thread_t poller = spawn_and_run(poll_set, &set);
        CHECK_EQ(st_netfd_close(i % 2 ? pair.local : pair.peer), 0);
        CHECK_EQ(join(poller), 1);
        CHECK_EQ(set.entries[0].revents, i % 2 ? POLLERR : POLLHUP);
    }
}

TEST(each_duplicate_gets_its_own_revents)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    const int requested_events[] = {POLLIN, POLLPRI, POLLIN, POLLRDNORM, 0};

    for (int i = 0; i < COUNT(requested_events); i++)
        add_entry(&set, st_netfd_fileno(pair.local), requested_events[i]);
    CHECK_EQ(poll_while_writing_to(pair.peer), 3);
}

TEST(a_poll_keeps_waiting_after_another_on_its_descriptor_has_returned)
{
    static struct set writing;
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    const size_t queued_size = fill_send_buffer(pair.local);

    add_entry(&set, st_netfd_fileno(pair.local), POLLIN);
    add_entry(&writing, st_netfd_fileno(pair.local), POLLOUT);

    st_thread_t writer = spawn_and_run(poll_set, &writing);

    CHECK_EQ(poll_while_writing_to(pair.peer), 1);
    discard_bytes(pair.peer, queued_size);
    CHECK_EQ(st_usleep(0), 0);
    CHECK_EQ(st_usleep(0), 0);
    CHECK_EQ(writing.entries[0].revents, POLLOUT);
    CHECK_EQ(join(writer), 1);
}

TEST(the_less_common_events_wake_a_poll)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);

    add_entry(&set, st_netfd_fileno(pair.local), POLLRDNORM);
    CHECK_EQ(poll_while_writing_to(pair.peer), 1);

    set.entries[0].events = POLLRDHUP;
    st_thread_t poller = spawn_and_run(poll_set, &set);
    CHECK_EQ(shutdown(st_netfd_fileno(pair.peer), SHUT_WR), 0);
    CHECK_EQ(join(poller), 1);
}

TEST(a_regular_file_is_ready_but_never_urgent)
{
    const struct pair pair = open_pipe_pair();

    add_entry(&set, open_regular_file(), POLLIN | POLLOUT);
    CHECK_EQ(poll_and_compare(&set, TEST_TIMEOUT_US), 1);
    set.entries[0].events = POLLPRI;
    add_entry(&set, st_netfd_fileno(pair.local), POLLIN);
    CHECK_EQ(poll_while_writing_to(pair.peer), 1);
}

TEST(a_closed_descriptor_gives_pollnval)
{
    const int closed = dup(STDERR_FILENO);

    CHECK_EQ(close(closed), 0);
    add_entry(&set, closed, POLLIN);
    add_entry(&set, INT32_MAX, POLLIN);
    CHECK_EQ(poll_and_compare(&set, TEST_TIMEOUT_US), 2);
    CHECK_EQ(set.entries[0].revents, POLLNVAL);
}

TEST(a_large_set_finds_its_one_ready_descriptor)
{
    struct pair pairs[MAX_ENTRY_COUNT];

    for (int i = 0; i < MAX_ENTRY_COUNT; i++) {
        pairs[i] = open_pipe_pair();
        add_entry(&set, st_netfd_fileno(pairs[i].local), POLLIN);
    }
    CHECK_EQ(poll_while_writing_to(pairs[MAX_ENTRY_COUNT - 2].peer), 1);
    for (int i = 0; i < MAX_ENTRY_COUNT; i++)
        close_pair(pairs[i]);
}

TEST(a_poll_makes_close_busy_and_shares_the_descriptor_with_a_reader)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);

    add_entry(&set, st_netfd_fileno(pair.local), POLLIN);
    st_thread_t poller = spawn_and_run(poll_set, &set);
    CHECK_FAILS(st_netfd_close(pair.local), EBUSY);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);
    write_string(pair.peer, "xy");
    CHECK_EQ(join(poller), 1);
    CHECK_EQ(join(reader), 'x');
}

static void *poll_without_comparing(void *)
{
    return encode_result(st_poll(set.entries, set.count, TEST_TIMEOUT_US));
}

TEST(a_poll_whose_data_was_taken_does_not_report_a_timeout)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    add_entry(&set, st_netfd_fileno(pair.local), POLLIN);
    st_thread_t poller = spawn_and_run(poll_without_comparing, nullptr);
    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
    st_thread_yield();
    write_string(pair.peer, "y");
    CHECK_EQ(join(poller), 1);
}

static void poll_short_lived_descriptors(bool keep_duplicates)
{
    for (int round = 0; round < 5; round++) {
        int fds[2];

        CHECK_EQ(pipe(fds), 0);
        set.count = 0;
        add_entry(&set, fds[0], POLLIN);
        CHECK_EQ(poll_and_compare(&set, MILLISECOND), 0);
        st_thread_t poller = spawn_and_run(poll_set, &set);
        CHECK_EQ(write(fds[1], "x", 1), 1);
        CHECK_EQ(join(poller), 1);
        CHECK(!keep_duplicates || dup2(fds[0], 100 + round) != -1);
        CHECK(close(fds[0]) == 0 && close(fds[1]) == 0);
    }
    check_vp_is_idle();
}

TEST(a_raw_descriptor_may_be_closed_and_reused_between_polls)
{
    poll_short_lived_descriptors(false);
}

TEST(a_raw_descriptor_may_be_closed_with_a_duplicate_left_open)
{
    poll_short_lived_descriptors(true);
}

/* Makes the VP poll often enough that each st_poll() in progress is registered with epoll. */
static void wait_for_registration(void)
{
    constexpr int POLL_COUNT = 20;

    for (int i = 0; i < POLL_COUNT; i++)
        CHECK_EQ(st_usleep(1), 0);
}

TEST(a_long_poll_ignores_the_registration_of_an_earlier_file_with_its_number)
{
    for (int round = 0; round < 3; round++) {
        int fds[2];

        CHECK_EQ(pipe(fds), 0);
        set.count = 0;
        for (int i = 0; i <= round; i++)
            add_entry(&set, fds[0], POLLIN);
        st_thread_t poller = spawn_and_run(poll_set, &set);
        wait_for_registration();
        CHECK_EQ(write(fds[1], "x", 1), 1);
        CHECK_EQ(join(poller), set.count);
        CHECK(close(fds[0]) == 0 && close(fds[1]) == 0);
    }
    check_vp_is_idle();
}

TEST(a_poll_keeps_its_descriptors_if_another_thread_changes_the_array)
{
    const struct pair pair = open_pipe_pair(), other = open_pipe_pair();
    const int replacements[] = {dup2(st_netfd_fileno(other.local), 900), -1};

    for (int round = 0; round < 2 * COUNT(replacements); round++) {
        set.count = 0;
        add_entry(&set, st_netfd_fileno(pair.local), POLLIN);
        st_thread_t poller = spawn_and_run(poll_without_comparing, nullptr);
        set.entries[0].fd = replacements[round / 2];
        if (round % 2 == 1)
            wait_for_registration();
        write_string(pair.peer, "x");
        CHECK_EQ(join(poller), 1);
        CHECK_EQ(read_byte(pair.local), 'x');
    }
}

TEST(random_sets_give_the_same_result_as_poll)
{
    const struct pair idle = open_unix_pair(SOCK_STREAM), readable = open_unix_pair(SOCK_STREAM);
    const struct pair hung_up = open_pipe_pair(), broken = open_pipe_pair();
    const int choices[] = {st_netfd_fileno(idle.local),
                           st_netfd_fileno(readable.local),
                           st_netfd_fileno(readable.peer),
                           st_netfd_fileno(hung_up.local),
                           st_netfd_fileno(broken.peer),
                           open_regular_file(),
                           -1,
                           900};
    const int events[] = {POLLIN, POLLOUT, POLLPRI, POLLERR, POLLHUP, POLLRDHUP, POLLWRNORM, 0};
    uint64_t seed = 1;

    write_string(readable.peer, "x");
    fill_send_buffer(idle.local);
    close_pair((struct pair){hung_up.peer, broken.local});
    for (int round = 0; round < 1000; round++) {
        set.count = 0;
        for (uint64_t remaining_count = get_random_below(&seed, 4); remaining_count > 0;
             remaining_count--) {
            const int osfd = choices[get_random_below(&seed, COUNT(choices))];
            const int first = events[get_random_below(&seed, COUNT(events))];

            add_entry(&set, osfd, first | events[get_random_below(&seed, COUNT(events))]);
        }
        poll_and_compare(&set, get_random_below(&seed, 2) * 20);
    }
}

static void *wait_readable(void *fd)
{
    return encode_result(st_netfd_poll(fd, POLLIN, TEST_TIMEOUT_US));
}

TEST(netfd_poll_waits_for_the_requested_events_and_consumes_nothing)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);

    CHECK_EQ(st_netfd_poll(pair.local, POLLIN | POLLOUT, TEST_TIMEOUT_US), 0);
    CHECK_FAILS(st_netfd_poll(pair.local, POLLIN | POLLPRI, MILLISECOND), ETIME);
    st_thread_t poller = spawn_and_run(wait_readable, pair.local);
    write_string(pair.peer, "x");
    CHECK_EQ(join(poller), 0);
    CHECK_EQ(read_byte(pair.local), 'x');
}

TEST(netfd_poll_returns_on_a_hangup)
{
    const struct pair pair = open_pipe_pair();
    st_thread_t poller = spawn_and_run(wait_readable, pair.local);

    CHECK_EQ(st_netfd_close(pair.peer), 0);
    CHECK_EQ(join(poller), 0);
}

TEST(netfd_poll_refuses_an_empty_request_and_a_closed_descriptor)
{
    const struct pair pair = open_pipe_pair();

    CHECK_FAILS(st_netfd_poll(pair.local, 0, TEST_TIMEOUT_US), EINVAL);
    CHECK_EQ(close(st_netfd_fileno(pair.local)), 0);
    CHECK_FAILS(st_netfd_poll(pair.local, POLLIN, TEST_TIMEOUT_US), EBADF);
}
