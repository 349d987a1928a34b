/* Waits whose event another thread consumes, and settings that change between calls. */
#include "../support.h"

#include <sys/ioctl.h>
#include <sys/select.h>

static void *poll_for_input(void *fd)
{
    return encode_result(st_netfd_poll(fd, POLLIN, ST_UTIME_NO_TIMEOUT));
}

TEST(a_poll_returns_although_another_thread_consumes_the_event)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    st_thread_t reader = spawn_and_run(read_byte, pair.local);
    st_thread_t poller = spawn_and_run(poll_for_input, pair.local);

    write_string(pair.peer, "x");
    CHECK_EQ(join(reader), 'x');
    CHECK_EQ(join(poller), 0);
}

TEST(a_read_without_timeout_returns_data_below_a_newly_raised_rcvlowat)
{
    const struct pair pair = open_tcp_pair();
    const int fd = st_netfd_fileno(pair.local);
    char buffer[256];

    CHECK_FAILS(st_read(pair.local, buffer, sizeof buffer, 1), ETIME);
    for (int i = 0; i < 6; i++) {
        if (i == 3)
            CHECK_EQ(setsockopt(fd, SOL_SOCKET, SO_RCVLOWAT, &(int){64}, sizeof(int)), 0);
        write_string(pair.peer, "abc");
        for (int size = 0; size == 0;)
            CHECK_EQ(ioctl(fd, FIONREAD, &size), 0);
        CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, ST_UTIME_NO_TIMEOUT), 3);
    }
}

static void *wait_briefly(void *cond)
{
    return encode_result(st_cond_timedwait(cond, 20 * MILLISECOND));
}

static void *interrupt_thread(void *thread)
{
    st_thread_interrupt(thread);
    return nullptr;
}

TEST(a_signal_does_not_pass_to_a_thread_that_began_to_wait_after_it)
{
    st_cond_t cond = st_cond_new();
    st_thread_t first = spawn_and_run(wait_on_cond, cond);
    st_thread_t later = spawn(wait_briefly, cond);

    spawn(interrupt_thread, first);
    st_cond_signal(cond);
    CHECK_EQ(join(first), -EINTR);
    CHECK_EQ(join(later), -ETIME);
    CHECK_EQ(st_cond_destroy(cond), 0);
}

static void *get_limit_of_new_vp(void *)
{
    CHECK_EQ(st_init(), 0);
    return AS_POINTER(st_getfdlimit());
}

BARE_TEST(a_second_vp_keeps_the_descriptor_limit_for_select)
{
    CHECK_EQ(st_set_eventsys(ST_EVENTSYS_SELECT), 0);
    CHECK_EQ(st_init(), 0);
    CHECK_OP((intptr_t)run_on_os_thread(get_limit_of_new_vp, nullptr), <=, FD_SETSIZE);
}
