/* Calls on a Unix socket whose peer has a full queue, for which epoll reports no event. */
#include "../support.h"

#include <sys/un.h>

enum { MAX_DATAGRAM_COUNT = 100000 };

static struct sockaddr_un address;
static int address_size = sizeof address;

static st_netfd_t open_unix_socket(int type)
{
    st_netfd_t fd = st_netfd_open_socket(socket(AF_UNIX, type, 0));

    CHECK(fd);
    return fd;
}

/* Binds to an abstract name of the kernel's choice. */
static st_netfd_t open_named_socket(int type)
{
    st_netfd_t fd = open_unix_socket(type);

    address.sun_family = AF_UNIX;
    CHECK_EQ(bind(st_netfd_fileno(fd), (struct sockaddr *)&address, sizeof(sa_family_t)), 0);
    CHECK_EQ(
        getsockname(st_netfd_fileno(fd), (struct sockaddr *)&address, (socklen_t *)&address_size),
        0);
    return fd;
}

static int send_byte(st_netfd_t fd, st_utime_t timeout)
{
    return st_sendto(fd, "x", 1, (struct sockaddr *)&address, address_size, timeout);
}

static void *send_with_timeout(void *fd)
{
    return encode_result(send_byte(fd, TEST_TIMEOUT_US));
}

TEST(a_datagram_for_a_full_receiver_times_out_or_is_sent_after_a_read)
{
    st_netfd_t receiver = open_named_socket(SOCK_DGRAM), sender = open_unix_socket(SOCK_DGRAM);
    char byte;

    /* New senders, so that it is not their own buffers that fill. */
    for (int sent_count = 0; send_byte(sender, 0) == 1; sent_count++) {
        CHECK_OP(sent_count, <, MAX_DATAGRAM_COUNT);
        st_netfd_close(sender);
        sender = open_unix_socket(SOCK_DGRAM);
    }
    CHECK_FAILS(send_byte(sender, 5 * MILLISECOND), ETIME);

    st_thread_t thread = spawn_and_run(send_with_timeout, sender);

    CHECK_EQ(st_read(receiver, &byte, 1, 0), 1);
    CHECK_EQ(join(thread), 1);
    close_pair((struct pair){sender, receiver});
}

static int connect_socket(st_netfd_t fd, st_utime_t timeout)
{
    return st_connect(fd, (struct sockaddr *)&address, address_size, timeout);
}

static void *connect_with_timeout(void *fd)
{
    return encode_result(connect_socket(fd, TEST_TIMEOUT_US));
}

TEST(a_connection_to_a_full_backlog_times_out_or_succeeds_after_an_accept)
{
    st_netfd_t listener = open_named_socket(SOCK_STREAM);
    const struct pair clients = {open_unix_socket(SOCK_STREAM), open_unix_socket(SOCK_STREAM)};

    CHECK_EQ(listen(st_netfd_fileno(listener), 0), 0);
    CHECK_EQ(connect_socket(clients.local, 0), 0);
    CHECK_FAILS(connect_socket(clients.peer, 5 * MILLISECOND), ETIME);

    st_thread_t thread = spawn_and_run(connect_with_timeout, clients.peer);

    CHECK_EQ(st_netfd_close(st_accept(listener, nullptr, nullptr, 0)), 0);
    CHECK_EQ(join(thread), 0);
    close_pair(clients);
    CHECK_EQ(st_netfd_close(listener), 0);
}

TEST(a_wait_for_a_full_backlog_ends_on_an_interrupt_or_a_close)
{
    st_netfd_t listener = open_named_socket(SOCK_STREAM),
               pending_client = open_unix_socket(SOCK_STREAM);

    CHECK_EQ(listen(st_netfd_fileno(listener), 0), 0);
    CHECK_EQ(connect_socket(open_unix_socket(SOCK_STREAM), 0), 0);

    st_thread_t thread = spawn_and_run(connect_with_timeout, pending_client);

    st_thread_interrupt(thread);
    CHECK_EQ(join(thread), -EINTR);
    thread = spawn_and_run(connect_with_timeout, pending_client);
    CHECK_EQ(st_netfd_close(pending_client), 0);
    CHECK_EQ(join(thread), -EBADF);
}
