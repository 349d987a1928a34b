/* Wrapping, closing and reusing descriptors, and kinds other than sockets. */
#include "../support.h"

#include <fcntl.h>
#include <sys/inotify.h>
#include <sys/stat.h>

static bool is_open(int osfd)
{
    return fcntl(osfd, F_GETFD) != -1;
}

/* Checks that a write wakes a reader. This also registers pair.local with epoll. */
static void check_wakes_a_reader(struct pair pair)
{
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
}

static struct pair open_pair_with_number(int osfd)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);

    CHECK_EQ(st_netfd_fileno(pair.local), osfd);
    return pair;
}

TEST(open_makes_a_descriptor_nonblocking_and_keeps_its_other_flags)
{
    int fds[2];

    CHECK_EQ(pipe(fds), 0);
    CHECK_EQ(fcntl(fds[1], F_SETFL, O_APPEND), 0);
    CHECK_EQ(st_netfd_fileno(st_netfd_open(fds[1])), fds[1]);
    CHECK_EQ(fcntl(fds[1], F_GETFL) & (O_APPEND | O_NONBLOCK), O_APPEND | O_NONBLOCK);
    CHECK(fcntl(st_netfd_fileno(open_socket(SOCK_STREAM)), F_GETFL) & O_NONBLOCK);
}

TEST(close_closes_and_free_does_not_and_neither_switches)
{
    const struct pair pair = open_pipe_pair();
    const int closed = st_netfd_fileno(pair.local), freed = st_netfd_fileno(pair.peer);

    spawn(trace_letter, AS_POINTER('!'));
    CHECK_EQ(st_netfd_close(pair.local), 0);
    st_netfd_free(pair.peer);
    CHECK(!is_open(closed) && is_open(freed));
    CHECK_TRACE("");
}

TEST(a_freed_descriptor_can_be_wrapped_again)
{
    struct pair pair = open_unix_pair(SOCK_STREAM);
    const int osfd = st_netfd_fileno(pair.local);

    check_wakes_a_reader(pair);
    st_netfd_free(pair.local);
    pair.local = st_netfd_open(osfd);
    check_wakes_a_reader(pair);
}

TEST(two_wrappers_of_one_descriptor_both_work)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);
    st_netfd_t second_wrapper = st_netfd_open_socket(st_netfd_fileno(pair.local));

    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
    check_wakes_a_reader((struct pair){second_wrapper, pair.peer});
    st_netfd_free(second_wrapper);
    check_wakes_a_reader(pair);
}

static void trace_value(void *letter)
{
    trace_letter(letter);
}

TEST(attached_data_is_destroyed_when_replaced_freed_or_closed)
{
    const struct pair pair = open_pipe_pair();

    CHECK(st_netfd_getspecific(pair.local) == nullptr);
    for (const char *value = "aab"; *value; value++)
        st_netfd_setspecific(pair.local, AS_POINTER(*value), trace_value);
    st_netfd_setspecific(pair.peer, AS_POINTER('c'), trace_value);
    CHECK_EQ(st_netfd_getspecific(pair.local), 'b');
    CHECK_TRACE("a");
    CHECK_EQ(st_netfd_close(pair.local), 0);
    st_netfd_free(pair.peer);
    CHECK_TRACE("bc");

    const struct pair next = open_pipe_pair();
    CHECK(!st_netfd_getspecific(next.local) && !st_netfd_getspecific(next.peer));
    st_netfd_setspecific(next.local, nullptr, trace_value);
    st_netfd_setspecific(next.peer, AS_POINTER('d'), nullptr);
    close_pair(next);
    CHECK_TRACE("");
}

static void *wait_writable(void *fd)
{
    return encode_result(st_netfd_poll(fd, POLLOUT, TEST_TIMEOUT_US));
}

TEST(close_with_a_waiter_is_busy_and_changes_nothing)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t waiter = spawn_and_run(read_byte, pair.local);

    st_netfd_setspecific(pair.local, AS_POINTER('!'), trace_value);
    CHECK_FAILS(st_netfd_close(pair.local), EBUSY);
    write_string(pair.peer, "x");
    CHECK_EQ(join(waiter), 'x');

    const size_t queued_size = fill_send_buffer(pair.local);
    waiter = spawn_and_run(wait_writable, pair.local);
    CHECK_FAILS(st_netfd_close(pair.local), EBUSY);
    discard_bytes(pair.peer, queued_size);
    CHECK_EQ(join(waiter), 0);
    CHECK_TRACE("");
    close_pair(pair);
}

TEST(an_interrupted_waiter_no_longer_makes_close_busy)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    const int osfd = st_netfd_fileno(pair.local);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    st_thread_interrupt(reader);
    close_pair(pair);
    write_string(open_pair_with_number(osfd).peer, "y");
    const intptr_t result = join(reader);
    CHECK(result == -EINTR || result == -EBADF);
}

static void *read_then_replace(void *fd)
{
    const int osfd = st_netfd_fileno(fd);

    CHECK_EQ(read_byte(fd), 'x');
    CHECK_EQ(st_netfd_close(fd), 0);
    write_string(open_pair_with_number(osfd).peer, "y");
    return nullptr;
}

TEST(a_woken_reader_whose_netfd_is_closed_gets_ebadf_not_later_data)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t closer = spawn_and_run(read_then_replace, pair.local);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    write_string(pair.peer, "xx");
    join(closer);
    CHECK_EQ(join(reader), -EBADF);
}

static bool is_replaced;

static void *read_until_replaced(void *arg)
{
    const struct pair *const pair = arg;
    void *result;

    do {
        write_string(pair->peer, "x");
        result = read_byte(pair->local);
    } while (!is_replaced);
    return result;
}

TEST(a_reader_that_yielded_for_fairness_never_gets_later_data)
{
    struct pair pair = open_unix_pair(SOCK_STREAM);
    const int osfd = st_netfd_fileno(pair.local);
    st_thread_t reader = spawn_and_run(read_until_replaced, &pair);

    CHECK_EQ(st_netfd_close(pair.local), 0);
    write_string(open_pair_with_number(osfd).peer, "y");
    is_replaced = true;
    CHECK_EQ(join(reader), -EBADF);
}

TEST(free_wakes_its_waiters_with_ebadf)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);

    fill_send_buffer(pair.local);
    st_thread_t reader = spawn_and_run(read_byte, pair.local),
                writer = spawn_and_run(wait_writable, pair.local);
    st_netfd_free(pair.local);
    CHECK_EQ(join(reader), -EBADF);
    CHECK_EQ(join(writer), -EBADF);
}

TEST(close_gives_ebadf_after_a_raw_close)
{
    const struct pair pair = open_pipe_pair();

    st_netfd_setspecific(pair.local, AS_POINTER('a'), trace_value);
    CHECK_EQ(close(st_netfd_fileno(pair.local)), 0);
    CHECK_EQ(read_byte(pair.local), -EBADF);
    CHECK_FAILS(st_netfd_close(pair.local), EBADF);
    CHECK_TRACE("a");
}

/* Registers pair.local with epoll, closes it with close(2), and returns its number. */
static int close_raw(struct pair pair)
{
    const int osfd = st_netfd_fileno(pair.local);

    check_wakes_a_reader(pair);
    CHECK_EQ(close(osfd), 0);
    return osfd;
}

TEST(a_number_reused_after_a_raw_close_works)
{
    check_wakes_a_reader(open_pair_with_number(close_raw(open_unix_pair(SOCK_STREAM))));
}

TEST(freeing_a_stale_wrapper_does_not_affect_the_reused_number)
{
    const struct pair old = open_unix_pair(SOCK_STREAM),
                      reused = open_pair_with_number(close_raw(old));
    st_thread_t reader = spawn_and_run(read_byte, reused.local);

    st_netfd_free(old.local);
    write_string(reused.peer, "x");
    CHECK_EQ(join(reader), 'x');
}

/* With a duplicate open, epoll keeps reporting a descriptor that can no longer be removed. */
TEST(a_raw_close_with_a_duplicate_left_open_costs_no_cpu)
{
    const struct pair old = open_unix_pair(SOCK_STREAM), other = open_unix_pair(SOCK_STREAM);
    st_thread_t other_thread = spawn_and_run(read_byte, other.local);

    CHECK(dup(st_netfd_fileno(old.local)) != -1);
    close_raw(old);
    write_string(old.peer, "stale");
    check_vp_is_idle();
    write_string(other.peer, "x");
    CHECK_EQ(join(other_thread), 'x');
}

TEST(events_of_a_duplicate_left_open_do_not_reach_the_reused_number)
{
    const struct pair old = open_unix_pair(SOCK_STREAM);

    CHECK(dup(st_netfd_fileno(old.local)) != -1);
    const struct pair reused = open_pair_with_number(close_raw(old));
    write_string(old.peer, "stale");
    CHECK_FAILS(st_netfd_poll(reused.local, POLLIN, 5 * MILLISECOND), ETIME);
    check_vp_is_idle();
    check_wakes_a_reader(reused);
}

TEST(a_close_with_a_duplicate_left_open_costs_no_cpu)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_netfd_t duplicate = st_netfd_open_socket(dup(st_netfd_fileno(pair.local)));

    check_wakes_a_reader(pair);
    CHECK_EQ(st_netfd_close(pair.local), 0);
    write_string(pair.peer, "y");
    check_vp_is_idle();
    CHECK_EQ(read_byte(duplicate), 'y');
}

TEST(descriptors_that_are_ready_or_hung_up_with_no_waiter_cost_no_cpu)
{
    const struct pair unread = open_unix_pair(SOCK_STREAM), hung_up = open_pipe_pair();
    const struct pair writable = open_unix_pair(SOCK_STREAM);

    check_wakes_a_reader(unread);
    write_string(unread.peer, "y");
    check_wakes_a_reader(hung_up);
    CHECK_EQ(st_netfd_close(hung_up.peer), 0);

    st_thread_t reader = spawn_and_run(read_byte, writable.local);
    const size_t queued_size = fill_send_buffer(writable.local);
    st_thread_t writer = spawn_and_run(wait_writable, writable.local);
    discard_bytes(writable.peer, queued_size);
    CHECK_EQ(join(writer), 0);

    check_vp_is_idle();
    write_string(writable.peer, "z");
    CHECK_EQ(join(reader), 'z');
    CHECK_EQ(read_byte(unread.local), 'y');
    check_wakes_a_reader(unread);
    CHECK_EQ(read_byte(hung_up.local), 0);
}

TEST(the_highest_descriptor_number_works)
{
    const struct pair low = open_unix_pair(SOCK_STREAM), high = open_unix_pair(SOCK_STREAM);
    const int limit = st_getfdlimit() < 100000 ? st_getfdlimit() : 100000;
    st_thread_t other_thread = spawn_and_run(read_byte, low.local);
    st_netfd_t moved = st_netfd_open_socket(dup2(st_netfd_fileno(high.local), limit - 1));

    check_wakes_a_reader((struct pair){moved, high.peer});
    write_string(low.peer, "x");
    CHECK_EQ(join(other_thread), 'x');
}

static char temp_directory[] = "/tmp/st_test.XXXXXX";

static void remove_temp_directory(void)
{
    unlink("file");
    rmdir(temp_directory);
}

/* Changes to a new empty directory, in which the test may create "file". */
static void enter_temp_directory(void)
{
    CHECK(mkdtemp(temp_directory));
    CHECK_EQ(chdir(temp_directory), 0);
    CHECK_EQ(atexit(remove_temp_directory), 0);
}

TEST(regular_files_are_always_ready)
{
    char buffer[16] = "";
    struct stat status;

    enter_temp_directory();
    CHECK_NULL(st_open("file", O_RDONLY, 0), ENOENT);
    st_netfd_t file = st_open("file", O_RDWR | O_CREAT, 0600);
    CHECK(file && stat("file", &status) == 0 && (status.st_mode & 0777) == 0600);

    CHECK_EQ(st_netfd_poll(file, POLLIN | POLLOUT, TEST_TIMEOUT_US), 0);
    write_string(file, "hello");
    CHECK_EQ(lseek(st_netfd_fileno(file), 0, SEEK_SET), 0);
    CHECK_EQ(st_read(file, buffer, sizeof buffer, TEST_TIMEOUT_US), 5);
    CHECK_EQ(st_read(file, buffer, sizeof buffer, TEST_TIMEOUT_US), 0);
    CHECK(strcmp(buffer, "hello") == 0);
    CHECK_EQ(st_netfd_close(file), 0);
}

TEST(a_fifo_opens_without_blocking)
{
    enter_temp_directory();
    CHECK_EQ(mkfifo("file", 0600), 0);
    CHECK_NULL(st_open("file", O_WRONLY, 0), ENXIO);
    st_netfd_t reading_end = st_open("file", O_RDONLY, 0);
    check_wakes_a_reader((struct pair){reading_end, st_open("file", O_WRONLY, 0)});
}

static void *read_event(void *fd)
{
    struct {
        uint32_t watch, mask;
        char padding[512];
    } event;

    CHECK_OP(st_read(fd, &event, sizeof event, TEST_TIMEOUT_US), >=, sizeof(struct inotify_event));
    return AS_POINTER(event.mask);
}

TEST(inotify_wakes_its_reader)
{
    st_netfd_t watcher = st_netfd_open(inotify_init());

    enter_temp_directory();
    CHECK(inotify_add_watch(st_netfd_fileno(watcher), ".", IN_CREATE) != -1);
    st_thread_t reader = spawn_and_run(read_event, watcher);
    CHECK(st_open("file", O_WRONLY | O_CREAT, 0600));
    CHECK_EQ(join(reader), IN_CREATE);
}

TEST(a_terminal_wakes_its_reader_for_a_line_and_for_a_hangup)
{
    st_netfd_t master = st_netfd_open(posix_openpt(O_RDWR | O_NOCTTY));

    CHECK(master);
    CHECK_EQ(unlockpt(st_netfd_fileno(master)), 0);
    st_netfd_t terminal = st_open(ptsname(st_netfd_fileno(master)), O_RDWR | O_NOCTTY, 0);
    check_wakes_a_reader((struct pair){master, terminal});

    st_thread_t reader = spawn_and_run(read_byte, terminal);
    write_string(master, "k\n");
    CHECK_EQ(join(reader), 'k');
    CHECK_EQ(read_byte(terminal), '\n');

    reader = spawn_and_run(read_byte, terminal);
    CHECK_EQ(st_netfd_close(master), 0);
    CHECK_EQ(join(reader), 0);
}

TEST(a_wait_for_urgent_data_on_a_regular_file_times_out)
{
    st_netfd_t file = st_open("/proc/self/exe", O_RDONLY, 0);

    CHECK_FAILS(st_netfd_poll(file, POLLPRI, MILLISECOND), ETIME);
    CHECK_EQ(st_netfd_close(file), 0);
}
