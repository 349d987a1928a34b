/* Forking after st_init: the child has the threads, and a poller of its own. */
#include "../support.h"

#include <fcntl.h>
#include <stdio.h>

/* Ends a child whose checks have all passed. */
#define SUCCEED() _exit(EXIT_SUCCESS)

static st_cond_t cond;

TEST(threads_continue_in_both_processes)
{
    cond = st_cond_new();
    st_thread_t waiter = spawn_and_run(wait_on_cond, cond);
    st_thread_t sleeper = spawn_and_run(sleep_for, AS_POINTER(10 * MILLISECOND));
    st_thread_t runnable = spawn(return_argument, AS_POINTER(5));
    const pid_t child = fork();

    st_cond_signal(cond);
    CHECK_EQ(join(runnable), 5);
    CHECK_EQ(join(waiter), 0);
    CHECK_EQ(join(sleeper), 0);
    CHECK_EQ(join(spawn(return_argument, AS_POINTER(6))), 6);
    if (child == 0)
        SUCCEED();
    CHECK_EQ(wait_for_child(child), 0);
}

TEST(a_reader_parked_before_the_fork_wakes_in_each_process)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);
    const pid_t child = fork();

    if (child != 0)
        CHECK_EQ(wait_for_child(child), 0);
    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
    if (child == 0)
        SUCCEED();
}

static struct pair shared;
static st_thread_t parked;

static void close_shared(void)
{
    st_thread_interrupt(parked);
    close_pair(shared);
    CHECK_EQ(join(spawn(sleep_for, AS_POINTER(MILLISECOND))), 0);
}

static void check_parent_gets_events_after(void (*child_body)(void))
{
    shared = open_unix_pair(SOCK_STREAM);
    parked = spawn_and_run(read_byte, shared.local);
    const struct child_result child_result = run_in_child(child_body);
    CHECK_EXIT_STATUS(child_result, 0);

    const int64_t start = get_monotonic_time();
    write_string(shared.peer, "x");
    CHECK_EQ(join(parked), 'x');
    CHECK_OP(get_monotonic_time() - start, <, TEST_TIMEOUT_US / 2);
}

TEST(the_parent_gets_events_after_a_close_in_the_child)
{
    check_parent_gets_events_after(close_shared);
}

static void recreate_vp(void)
{
    st_destroy();
    CHECK_EQ(st_init(), 0);
    CHECK_EQ(st_usleep(MILLISECOND), 0);
}

TEST(the_parent_gets_events_after_a_new_vp_in_the_child)
{
    check_parent_gets_events_after(recreate_vp);
}

TEST(the_child_gets_events_after_a_close_in_the_parent)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);
    const pid_t child = fork();

    if (child == 0) {
        CHECK_EQ(join(reader), 'x');
        SUCCEED();
    }
    st_thread_interrupt(reader);
    CHECK_EQ(join(reader), -EINTR);
    CHECK_EQ(st_netfd_close(pair.local), 0);
    write_string(pair.peer, "x");
    CHECK_EQ(wait_for_child(child), 0);
}

TEST(parent_and_child_never_see_each_others_events)
{
    const struct pair done = open_pipe_pair();
    const pid_t child = fork();

    /* The same numbers name different sockets in the two processes. */
    const struct pair own = open_unix_pair(SOCK_STREAM);
    CHECK_FAILS(st_netfd_poll(own.local, POLLIN, MILLISECOND), ETIME);
    if (child == 0) {
        write_string(own.peer, "x");
        write_string(done.peer, "c");
        usleep(200 * MILLISECOND);
        SUCCEED();
    }
    CHECK_EQ(read_byte(done.local), 'c');
    CHECK_FAILS(st_netfd_poll(own.local, POLLIN, 10 * MILLISECOND), ETIME);
    check_vp_is_idle();
    CHECK_EQ(wait_for_child(child), 0);
}

static void *fork_twice_then_serve(void *fd)
{
    st_thread_t reader = spawn_and_run(read_byte, fd);
    const pid_t child = fork();

    if (child != 0) {
        st_thread_interrupt(reader);
        CHECK_EQ(join(reader), -EINTR);
        return AS_POINTER(wait_for_child(child));
    }
    CHECK(setsid() != -1);
    if (fork() != 0)
        SUCCEED();
    CHECK_EQ(join(reader), 'x');
    CHECK_EQ(st_usleep(MILLISECOND), 0);
    write_string(fd, "d");
    SUCCEED();
}

TEST(a_daemon_may_fork_twice_from_any_thread)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);

    CHECK_EQ(join(spawn(fork_twice_then_serve, pair.local)), 0);
    write_string(pair.peer, "x");
    CHECK_EQ(read_byte(pair.peer), 'd');
}

static void close_everything_then_serve(void)
{
    for (int osfd = STDERR_FILENO + 1; osfd < 256; osfd++)
        close(osfd);
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);

    check_vp_is_idle();
    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
}

TEST(a_daemon_may_close_every_descriptor_that_it_inherited)
{
    CHECK_EQ(st_usleep(1), 0);
    const struct child_result child_result = run_in_child(close_everything_then_serve);
    CHECK_EXIT_STATUS(child_result, 0);
}

TEST(children_accept_from_a_shared_listener)
{
    struct sockaddr_in address;
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address);
    pid_t children[3];

    CHECK_NULL(st_accept(listener, nullptr, nullptr, MILLISECOND), ETIME);
    for (int i = 0; i < COUNT(children); i++) {
        children[i] = fork();
        if (children[i] == 0) {
            write_string(st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US), "x");
            SUCCEED();
        }
    }
    for (int i = 0; i < COUNT(children); i++)
        CHECK_EQ(read_byte(connect_to(&address)), 'x');
    for (int i = 0; i < COUNT(children); i++)
        CHECK_EQ(wait_for_child(children[i]), 0);
}

static void exec_shell(void)
{
    execl("/bin/sh", "sh", "-c", "exit 7", (char *)nullptr);
}

static void exec_and_report(void)
{
    CHECK_EQ(run_in_child(exec_shell).status, 7);
}

TEST(a_child_may_exec)
{
    check_parent_gets_events_after(exec_and_report);
}

static int count_inheritable(void)
{
    int count = 0;

    for (int osfd = 0; osfd < 256; osfd++)
        count += fcntl(osfd, F_GETFD) == 0;
    return count;
}

static void check_sleep_opens_nothing_inheritable(void)
{
    const int before = count_inheritable();

    CHECK_EQ(st_init(), 0);
    CHECK_EQ(st_usleep(100), 0);
    CHECK_EQ(count_inheritable(), before);
}

BARE_TEST(the_runtimes_descriptors_are_close_on_exec_in_parent_and_child)
{
    check_sleep_opens_nothing_inheritable();
    const struct child_result child_result = run_in_child(check_sleep_opens_nothing_inheritable);
    CHECK_EXIT_STATUS(child_result, 0);
}

static void *sleep_then_print(void *unused)
{
    CHECK_EQ(st_usleep(MILLISECOND), 0);
    fputs("goodbye", stderr);
    return unused;
}

static void exit_before_the_last_thread(void)
{
    CHECK_EQ(st_init(), 0);
    CHECK(st_thread_create(sleep_then_print, nullptr, 0, 0));
    st_thread_exit(nullptr);
    FAIL("st_thread_exit returned");
}

static void *fork_off_the_main_os_thread(void *unused)
{
    CHECK_EQ(st_init(), 0);
    const struct child_result child_result = run_in_child(exit_before_the_last_thread);
    CHECK_EXIT_STATUS(child_result, 0);
    CHECK(strstr(child_result.errors, "goodbye"));
    st_destroy();
    return unused;
}

BARE_TEST(a_vp_on_another_os_thread_may_fork)
{
    run_on_os_thread(fork_off_the_main_os_thread, nullptr);
}
