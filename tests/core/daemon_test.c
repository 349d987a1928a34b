/* The poller keeps working when a daemon closes its descriptors after st_init(). */
#include "../support.h"

#include <fcntl.h>
#include <sys/resource.h>

enum { FD_LIMIT = 64 };

static void close_inherited(void)
{
    for (int fd = STDERR_FILENO + 1; fd < FD_LIMIT; fd++)
        close(fd);
}

static void check_a_read_can_wait(struct pair pair)
{
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
}

TEST(waits_work_after_every_descriptor_is_closed)
{
    close_inherited();

    const struct pair pair = open_unix_pair(SOCK_STREAM);

    check_a_read_can_wait(pair);
    close_pair(pair);
}

static struct pair inherited;

static void use_inherited(void)
{
    check_a_read_can_wait(inherited);
}

TEST(a_fork_keeps_a_descriptor_that_reused_the_epoll_number)
{
    close_inherited();
    inherited = open_unix_pair(SOCK_STREAM);

    const struct child_result child_result = run_in_child(use_inherited);

    CHECK_EXIT_STATUS(child_result, 0);
    close_pair(inherited);
}

BARE_TEST(the_poller_takes_no_standard_descriptor)
{
    close(STDIN_FILENO);
    CHECK_EQ(st_init(), 0);
    CHECK_EQ(open("/dev/null", O_RDONLY), STDIN_FILENO);
}

static void use_inherited_at_the_limit(void)
{
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){FD_LIMIT, FD_LIMIT}), 0);
    while (dup(STDIN_FILENO) >= 0)
        continue;
    use_inherited();
    _exit(0); /* a leak checker would need descriptors */
}

TEST(a_child_that_is_out_of_descriptors_can_wait)
{
    inherited = open_unix_pair(SOCK_STREAM);

    const struct child_result child_result = run_in_child(use_inherited_at_the_limit);

    CHECK_EXIT_STATUS(child_result, 0);
    close_pair(inherited);
}

/* Initializes the VP and returns its epoll descriptor. */
static int start_vp(void)
{
    const int lowest_fd = dup(STDERR_FILENO);

    close(lowest_fd);
    CHECK_EQ(st_init(), 0);
    return lowest_fd;
}

BARE_TEST(a_wait_can_be_added_to_a_descriptor_after_the_poller_is_closed)
{
    const int epoll_fd = start_vp();
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    fill_send_buffer(pair.local);
    CHECK_EQ(close(epoll_fd), 0);
    CHECK_FAILS(st_write(pair.local, "x", 1, MILLISECOND), ETIME);
    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
}

BARE_TEST(timers_fire_while_a_closed_poller_cannot_be_replaced_and_io_resumes_afterwards)
{
    const int epoll_fd = start_vp();
    const struct pair pair = open_unix_pair(SOCK_STREAM), other = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);
    struct rlimit limit;

    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)epoll_fd, limit.rlim_max}), 0);
    CHECK_EQ(close(epoll_fd), 0);
    check_vp_is_idle();
    CHECK_FAILS(st_read(other.local, &(char){0}, 1, TEST_TIMEOUT_US), EMFILE);

    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
}
