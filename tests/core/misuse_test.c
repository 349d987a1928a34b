/* Invalid arguments, and calls without a VP or on the wrong one, fail with an error. */
#include "../support.h"

#include <fcntl.h>

static void check_every_call_fails(st_netfd_t fd, int error)
{
    char byte = 0;
    size_t size = 1;
    int count = 1;
    struct iovec vector = {&byte, 1}, *remaining = &vector;
    struct msghdr message = {.msg_iov = &vector, .msg_iovlen = 1};
    const struct sockaddr unspecified_address = {.sa_family = AF_UNSPEC};

    CHECK_FAILS(st_netfd_poll(fd, POLLIN, 0), error);
    CHECK_NULL(st_accept(fd, nullptr, nullptr, 0), error);
    CHECK_FAILS(st_connect(fd, &unspecified_address, sizeof unspecified_address, 0), error);
    CHECK_FAILS(st_read(fd, &byte, 1, 0), error);
    CHECK_FAILS(st_readv(fd, &vector, 1, 0), error);
    CHECK_FAILS(st_read_fully(fd, &byte, 1, 0), error);
    CHECK_FAILS(st_read_resid(fd, &byte, &size, 0), error);
    CHECK_FAILS(st_readv_resid(fd, &remaining, &count, 0), error);
    CHECK_FAILS(st_write(fd, &byte, 1, 0), error);
    CHECK_FAILS(st_writev(fd, &vector, 1, 0), error);
    CHECK_FAILS(st_write_resid(fd, &byte, &size, 0), error);
    CHECK_FAILS(st_writev_resid(fd, &remaining, &count, 0), error);
    CHECK_FAILS(st_recvfrom(fd, &byte, 1, nullptr, nullptr, 0), error);
    CHECK_FAILS(st_sendto(fd, &byte, 1, nullptr, 0, 0), error);
    CHECK_FAILS(st_recvmsg(fd, &message, 0, 0), error);
    CHECK_FAILS(st_sendmsg(fd, &message, 0, 0), error);
    CHECK_FAILS(st_netfd_close(fd), error);
}

static void check_netfd_is_invalid(st_netfd_t fd)
{
    check_every_call_fails(fd, EBADF);
    CHECK_FAILS(st_netfd_fileno(fd), EBADF);
    CHECK_FAILS(st_netfd_serialize_accept(fd), EBADF);
    st_netfd_setspecific(fd, AS_POINTER(1), nullptr);
    CHECK(st_netfd_getspecific(fd) == nullptr);
    st_netfd_free(fd);
}

TEST(a_null_netfd_gives_ebadf)
{
    check_netfd_is_invalid(nullptr);
}

TEST(a_closed_netfd_gives_ebadf_and_does_not_affect_the_reused_number)
{
    const struct pair pair = open_pipe_pair();
    const int osfd = st_netfd_fileno(pair.local);

    CHECK_EQ(st_netfd_close(pair.local), 0);
    CHECK_EQ(dup(STDERR_FILENO), osfd);
    check_netfd_is_invalid(pair.local);
    CHECK_EQ(close(osfd), 0);

    const struct pair next = open_pipe_pair();
    CHECK(next.local != next.peer);
}

TEST(a_descriptor_that_is_not_open_cannot_be_wrapped)
{
    const int invalid[] = {-1, INT32_MIN, 900, INT32_MAX};

    for (int i = 0; i < COUNT(invalid); i++) {
        CHECK_NULL(st_netfd_open(invalid[i]), EBADF);
        CHECK_NULL(st_netfd_open_socket(invalid[i]), EBADF);
    }
}

TEST(null_handles_give_einval)
{
    int key;

    CHECK_EQ(st_key_create(&key, nullptr), 0);
    CHECK_FAILS(st_key_create(nullptr, nullptr), EINVAL);
    CHECK_NULL(st_thread_create(nullptr, nullptr, 0, 0), EINVAL);
    CHECK_FAILS(st_thread_join(nullptr, nullptr), EINVAL);
    CHECK_FAILS(st_thread_setspecific2(nullptr, key, &key), EINVAL);
    CHECK_FAILS(st_cond_destroy(nullptr), EINVAL);
    CHECK_FAILS(st_cond_wait(nullptr), EINVAL);
    CHECK_FAILS(st_cond_timedwait(nullptr, 0), EINVAL);
    CHECK_FAILS(st_cond_signal(nullptr), EINVAL);
    CHECK_FAILS(st_cond_broadcast(nullptr), EINVAL);
    CHECK_FAILS(st_mutex_destroy(nullptr), EINVAL);
    CHECK_FAILS(st_mutex_lock(nullptr), EINVAL);
    CHECK_FAILS(st_mutex_trylock(nullptr), EINVAL);
    CHECK_FAILS(st_mutex_unlock(nullptr), EINVAL);
    st_thread_interrupt(nullptr);
    CHECK_EQ(st_usleep(1), 0);
}

TEST(null_counts_and_vectors_give_einval)
{
    st_netfd_t fd = open_unix_pair(SOCK_STREAM).local;
    char byte = 0;
    struct iovec *remaining = &(struct iovec){&byte, 1};

    CHECK_FAILS(st_read_resid(fd, &byte, nullptr, 0), EINVAL);
    CHECK_FAILS(st_write_resid(fd, &byte, nullptr, 0), EINVAL);
    CHECK_FAILS(st_readv_resid(fd, &remaining, nullptr, 0), EINVAL);
    CHECK_FAILS(st_writev_resid(fd, nullptr, &(int){1}, 0), EINVAL);
    CHECK_FAILS(st_readv(fd, nullptr, 1, 0), EINVAL);
    CHECK_FAILS(st_writev(fd, nullptr, 1, 0), EINVAL);
}

TEST(negative_sizes_give_einval)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    char buffer[8] = "";
    struct iovec vector = {buffer, 1}, *remaining = &vector;
    struct sockaddr unspecified_address = {.sa_family = AF_UNSPEC};

    write_string(pair.peer, "data");
    CHECK_NULL(st_thread_create(return_argument, nullptr, 0, -1), EINVAL);
    CHECK_NULL(st_thread_create(return_argument, nullptr, 0, INT32_MIN), EINVAL);
    CHECK_FAILS(st_poll(&(struct pollfd){.fd = -1}, -1, 0), EINVAL);
    CHECK_FAILS(st_connect(pair.local, &unspecified_address, -1, 0), EINVAL);
    CHECK_FAILS(st_readv(pair.local, &vector, -1, 0), EINVAL);
    CHECK_FAILS(st_writev(pair.local, &vector, -1, 0), EINVAL);
    CHECK_FAILS(st_readv_resid(pair.local, &remaining, &(int){-1}, 0), EINVAL);
    CHECK_FAILS(st_writev_resid(pair.local, &remaining, &(int){-1}, 0), EINVAL);
    CHECK_FAILS(st_recvfrom(pair.local, buffer, -1, nullptr, nullptr, 0), EINVAL);
    CHECK_FAILS(st_sendto(pair.local, buffer, -1, nullptr, 0, 0), EINVAL);
    CHECK_FAILS(st_sendto(pair.local, buffer, 1, &unspecified_address, -1, 0), EINVAL);
    CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, 0), 4);
}

TEST(impossible_sizes_and_missing_messages_give_einval)
{
    const struct pair pair = open_unix_pair(SOCK_STREAM);
    char byte = 0;
    const struct iovec halves[] = {{&byte, SIZE_MAX / 2}, {&byte, SIZE_MAX / 2}};

    CHECK_FAILS(st_read(pair.local, &byte, SIZE_MAX, 0), EINVAL);
    CHECK_FAILS(st_write(pair.local, &byte, SIZE_MAX, 0), EINVAL);
    CHECK_FAILS(st_readv(pair.local, halves, 2, 0), EINVAL);
    CHECK_FAILS(st_writev(pair.local, halves, 2, 0), EINVAL);
    CHECK_FAILS(st_recvmsg(pair.local, nullptr, 0, 0), EINVAL);
    CHECK_FAILS(st_sendmsg(pair.local, nullptr, 0, 0), EINVAL);
}

TEST(a_negative_address_size_loses_no_datagram_or_connection)
{
    const struct pair pair = open_unix_pair(SOCK_DGRAM);
    struct sockaddr_in address;
    struct sockaddr peer;
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address);
    char byte;

    write_string(pair.peer, "x");
    CHECK_FAILS(st_recvfrom(pair.local, &byte, 1, &peer, &(int){-1}, TEST_TIMEOUT_US), EINVAL);
    CHECK_EQ(st_read(pair.local, &byte, 1, SECOND), 1);
    connect_to(&address);
    CHECK_NULL(st_accept(listener, &peer, &(int){-1}, TEST_TIMEOUT_US), EINVAL);
    CHECK(st_accept(listener, nullptr, nullptr, SECOND));
}

TEST(a_second_join_gives_einval)
{
    st_thread_t thread = spawn(return_argument, nullptr);

    join(thread);
    CHECK_FAILS(st_thread_join(thread, nullptr), EINVAL);
    st_thread_interrupt(thread);
    CHECK_EQ(join(spawn(sleep_for, AS_POINTER(1))), 0);
}

TEST(a_second_join_gives_einval_after_the_stack_is_unmapped)
{
    static st_thread_t threads[2000];

    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = spawn(return_argument, nullptr);
    for (int i = 0; i < COUNT(threads); i++)
        join(threads[i]);
    CHECK_EQ(st_usleep(2 * SECOND + 200 * MILLISECOND), 0);
    for (int i = 0; i < COUNT(threads); i++) {
        st_thread_interrupt(threads[i]);
        CHECK_FAILS(st_thread_join(threads[i], nullptr), EINVAL);
    }
}

static void check_needs_a_vp(void)
{
    st_cond_t cond = st_cond_new();
    st_mutex_t mutex = st_mutex_new();
    int key, fds[2];

    CHECK_EQ(st_key_create(&key, nullptr), 0);
    CHECK_EQ(pipe(fds), 0);
    CHECK_NULL(st_thread_create(return_argument, nullptr, 0, 0), EPERM);
    CHECK_FAILS(st_thread_setspecific(key, &key), EPERM);
    CHECK_FAILS(st_sleep(0), EPERM);
    CHECK_FAILS(st_usleep(1), EPERM);
    CHECK_FAILS(st_cond_wait(cond), EPERM);
    CHECK_FAILS(st_cond_timedwait(cond, 1), EPERM);
    CHECK_FAILS(st_mutex_lock(mutex), EPERM);
    CHECK_FAILS(st_mutex_trylock(mutex), EPERM);
    CHECK_FAILS(st_mutex_unlock(mutex), EPERM);
    CHECK_NULL(st_netfd_open(fds[0]), EPERM);
    CHECK_NULL(st_netfd_open_socket(fds[0]), EPERM);
    CHECK_NULL(st_open("/dev/null", O_RDONLY, 0), EPERM);
    CHECK_FAILS(st_poll(nullptr, 0, 1), EPERM);
    st_thread_yield();
    st_destroy();
    CHECK_EQ(st_cond_destroy(cond), 0);
    CHECK_EQ(st_mutex_destroy(mutex), 0);
}

BARE_TEST(calls_that_need_a_vp_give_eperm_before_init_and_after_destroy)
{
    check_needs_a_vp();
    CHECK_EQ(st_init(), 0);
    st_destroy();
    check_needs_a_vp();
}

static struct pair foreign_pair;
static st_thread_t foreign_thread;

static void *use_foreign_handles(void *with_vp)
{
    int key;

    CHECK(!with_vp || st_init() == 0);
    CHECK_EQ(st_key_create(&key, nullptr), 0);
    check_every_call_fails(foreign_pair.local, EPERM);
    CHECK_FAILS(st_thread_join(foreign_thread, nullptr), EPERM);
    CHECK_FAILS(st_thread_setspecific2(foreign_thread, key, &key), EPERM);
    st_thread_interrupt(foreign_thread);
    st_netfd_free(foreign_pair.local);
    st_destroy();
    return nullptr;
}

TEST(threads_and_netfds_of_another_vp_give_eperm_and_stay_usable)
{
    foreign_pair = open_unix_pair(SOCK_STREAM);
    foreign_thread = spawn_and_run(read_byte, foreign_pair.local);
    run_on_os_thread(use_foreign_handles, AS_POINTER(false));
    run_on_os_thread(use_foreign_handles, AS_POINTER(true));
    write_string(foreign_pair.peer, "x");
    CHECK_EQ(join(foreign_thread), 'x');
}

static void *signal_without_a_vp(void *cond)
{
    CHECK_FAILS(st_cond_signal(cond), EPERM);
    CHECK_FAILS(st_cond_broadcast(cond), EPERM);
    return nullptr;
}

TEST(a_condition_with_waiters_on_another_vp_gives_eperm)
{
    st_cond_t cond = st_cond_new();
    st_thread_t waiter = spawn_and_run(wait_on_cond, cond);

    run_on_os_thread(signal_without_a_vp, cond);
    CHECK_FAILS(st_cond_destroy(cond), EBUSY);
    CHECK_EQ(st_cond_signal(cond), 0);
    CHECK_EQ(join(waiter), 0);
    CHECK_EQ(st_cond_destroy(cond), 0);
}
