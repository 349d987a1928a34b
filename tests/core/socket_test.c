/* Accepting, connecting, datagrams and messages. */
#include "../support.h"

#include <fcntl.h>
#include <stddef.h>
#include <sys/un.h>

static struct sockaddr_in address;

static int connect_with_timeout(st_netfd_t fd, st_utime_t timeout)
{
    return st_connect(fd, (struct sockaddr *)&address, sizeof address, timeout);
}

static void *accept_and_read(void *listener)
{
    st_netfd_t connection = st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US);

    CHECK(connection);
    return read_byte(connection);
}

TEST(accept_gives_the_peers_address_and_a_nonblocking_connection)
{
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address), client = connect_to(&address);
    struct sockaddr_storage peer;
    int size = sizeof peer;
    st_netfd_t server = st_accept(listener, (struct sockaddr *)&peer, &size, TEST_TIMEOUT_US);

    CHECK(server);
    CHECK(fcntl(st_netfd_fileno(server), F_GETFL) & O_NONBLOCK);
    CHECK_EQ(size, sizeof address);
    CHECK_EQ(getsockname(st_netfd_fileno(client), (struct sockaddr *)&address,
                         &(socklen_t){sizeof address}),
             0);
    CHECK(memcmp(&peer, &address, sizeof address) == 0);
}

TEST(several_threads_accept_from_one_listener)
{
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address);
    st_thread_t acceptors[4];

    CHECK_EQ(st_netfd_serialize_accept(listener), 0);
    for (int i = 0; i < COUNT(acceptors); i++)
        acceptors[i] = spawn_and_run(accept_and_read, listener);
    for (int i = 0; i < COUNT(acceptors); i++)
        write_string(connect_to(&address), "x");
    for (int i = 0; i < COUNT(acceptors); i++)
        CHECK_EQ(join(acceptors[i]), 'x');
}

TEST(accept_and_connect_have_the_errors_of_their_system_calls)
{
    const struct pair pair = open_pipe_pair();

    open_bound_socket(SOCK_STREAM, &address);
    CHECK_NULL(st_accept(open_socket(SOCK_STREAM), nullptr, nullptr, TEST_TIMEOUT_US), EINVAL);
    CHECK_NULL(st_accept(pair.local, nullptr, nullptr, TEST_TIMEOUT_US), ENOTSOCK);
    CHECK_FAILS(connect_with_timeout(pair.local, TEST_TIMEOUT_US), ENOTSOCK);
}

TEST(connecting_to_a_port_that_does_not_listen_is_refused)
{
    st_netfd_t placeholder = open_socket(SOCK_STREAM);
    const int osfd = st_netfd_fileno(placeholder);

    address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    CHECK_EQ(bind(osfd, (struct sockaddr *)&address, sizeof address), 0);
    CHECK_EQ(getsockname(osfd, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    CHECK_FAILS(connect_with_timeout(open_socket(SOCK_STREAM), TEST_TIMEOUT_US), ECONNREFUSED);
}

TEST(a_connect_that_timed_out_or_was_interrupted_can_be_awaited_again)
{
    st_netfd_t listener = open_bound_socket(SOCK_STREAM, &address),
               pending_client = open_socket(SOCK_STREAM);

    /* With a full backlog the listener drops the SYN, which is retransmitted after 1 s. */
    CHECK_EQ(listen(st_netfd_fileno(listener), 0), 0);
    connect_to(&address);
    block_until(listener, POLLIN);
    CHECK_FAILS(connect_with_timeout(pending_client, MILLISECOND), ETIME);
    st_thread_interrupt(st_thread_self());
    CHECK_FAILS(connect_with_timeout(pending_client, TEST_TIMEOUT_US), EINTR);

    CHECK(st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US));
    CHECK_EQ(connect_with_timeout(pending_client, TEST_TIMEOUT_US), 0);
    write_string(pending_client, "x");
    CHECK_EQ(accept_and_read(listener), 'x');
}

TEST(a_connect_that_completed_unwatched_succeeds_when_repeated)
{
    st_netfd_t client = open_socket(SOCK_STREAM);

    open_bound_socket(SOCK_STREAM, &address);
    CHECK(connect_with_timeout(client, ST_UTIME_NO_WAIT) == 0 || errno == ETIME);
    block_until(client, POLLOUT);
    CHECK_EQ(connect_with_timeout(client, TEST_TIMEOUT_US), 0);
}

TEST(unix_sockets_connect_and_accept)
{
    st_netfd_t listener = st_netfd_open_socket(socket(AF_UNIX, SOCK_STREAM, 0));
    st_netfd_t client = st_netfd_open_socket(socket(AF_UNIX, SOCK_STREAM, 0));
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    socklen_t size = sizeof name;
    const int osfd = st_netfd_fileno(listener);

    /* An empty name has the kernel pick one. */
    CHECK_EQ(bind(osfd, (struct sockaddr *)&name, offsetof(struct sockaddr_un, sun_path)), 0);
    CHECK_EQ(getsockname(osfd, (struct sockaddr *)&name, &size), 0);
    CHECK_EQ(listen(osfd, 1), 0);
    st_thread_t acceptor = spawn_and_run(accept_and_read, listener);
    CHECK_EQ(st_connect(client, (struct sockaddr *)&name, (int)size, TEST_TIMEOUT_US), 0);
    write_string(client, "x");
    CHECK_EQ(join(acceptor), 'x');
}

static void *echo_datagram(void *fd)
{
    char buffer[16];
    struct sockaddr_storage sender;
    int size = sizeof sender;
    const int received_size =
        st_recvfrom(fd, buffer, sizeof buffer, (struct sockaddr *)&sender, &size, TEST_TIMEOUT_US);

    CHECK_EQ(size, sizeof address);
    return encode_result(
        st_sendto(fd, buffer, received_size, (struct sockaddr *)&sender, size, TEST_TIMEOUT_US));
}

TEST(datagrams_go_to_an_address_and_come_back_even_when_empty)
{
    st_netfd_t client = open_bound_socket(SOCK_DGRAM, &address);
    st_netfd_t server = open_bound_socket(SOCK_DGRAM, &address);

    for (int size = 0; size <= 4; size += 4) {
        st_thread_t echo = spawn_and_run(echo_datagram, server);
        char reply[16];

        CHECK_EQ(st_sendto(client, "ping", size, (struct sockaddr *)&address, sizeof address,
                           TEST_TIMEOUT_US),
                 size);
        CHECK_EQ(st_recvfrom(client, reply, sizeof reply, nullptr, nullptr, TEST_TIMEOUT_US), size);
        CHECK(memcmp(reply, "ping", (size_t)size) == 0);
        CHECK_EQ(join(echo), size);
    }
}

TEST(read_and_write_preserve_datagram_boundaries)
{
    const struct pair pair = open_unix_pair(SOCK_DGRAM);
    const struct iovec iovecs[] = {{"c", 1}, {"de", 2}};
    char buffer[16];

    write_string(pair.peer, "ab");
    CHECK_EQ(st_writev(pair.peer, iovecs, COUNT(iovecs), TEST_TIMEOUT_US), 3);
    CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, TEST_TIMEOUT_US), 2);
    CHECK_EQ(st_read(pair.local, buffer, sizeof buffer, TEST_TIMEOUT_US), 3);
}

static void *send_datagram(void *fd)
{
    return encode_result(st_sendto(fd, "late", 4, nullptr, 0, TEST_TIMEOUT_US));
}

TEST(sendto_waits_for_buffer_space)
{
    const struct pair pair = open_unix_pair(SOCK_DGRAM);
    const size_t queued_size = fill_send_buffer(pair.peer);
    st_thread_t sender = spawn_and_run(send_datagram, pair.peer);

    discard_bytes(pair.local, queued_size);
    CHECK_EQ(join(sender), 4);
    CHECK_EQ(read_byte(pair.local), 'l');
}

TEST(recvmsg_passes_its_flags_in_and_out)
{
    const struct pair pair = open_unix_pair(SOCK_DGRAM);
    char buffer[2];
    struct msghdr message = {.msg_iov = &(struct iovec){buffer, sizeof buffer}, .msg_iovlen = 1};

    write_string(pair.peer, "long");
    CHECK_EQ(st_recvmsg(pair.local, &message, MSG_PEEK, TEST_TIMEOUT_US), 2);
    CHECK(message.msg_flags & MSG_TRUNC);
    CHECK_EQ(st_recvmsg(pair.local, &message, 0, TEST_TIMEOUT_US), 2);
    CHECK_FAILS(st_recvmsg(pair.local, &message, 0, ST_UTIME_NO_WAIT), ETIME);
}

TEST(messages_carry_descriptors)
{
    const struct pair channel = open_unix_pair(SOCK_STREAM), passed_pipe = open_pipe_pair();
    alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = "";
    char byte = 'm';
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control};
    struct cmsghdr *const header = (struct cmsghdr *)control;
    int osfd = st_netfd_fileno(passed_pipe.local);

    header->cmsg_len = CMSG_LEN(sizeof osfd);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(header), &osfd, sizeof osfd);
    CHECK_EQ(st_sendmsg(channel.peer, &message, 0, TEST_TIMEOUT_US), 1);
    CHECK_EQ(st_recvmsg(channel.local, &message, 0, TEST_TIMEOUT_US), 1);
    memcpy(&osfd, CMSG_DATA(header), sizeof osfd);
    CHECK(osfd != st_netfd_fileno(passed_pipe.local));
    write_string(passed_pipe.peer, "x");
    CHECK_EQ(read_byte(st_netfd_open(osfd)), 'x');
}

static void *wait_for_urgent_data(void *fd)
{
    CHECK_EQ(st_netfd_poll(fd, POLLPRI, TEST_TIMEOUT_US), 0);
    return trace_letter(AS_POINTER('u'));
}

TEST(only_urgent_data_wakes_a_poll_for_it)
{
    const struct pair pair = open_tcp_pair();
    const struct msghdr message = {.msg_iov = &(struct iovec){"!", 1}, .msg_iovlen = 1};
    st_thread_t waiter = spawn_and_run(wait_for_urgent_data, pair.local);

    write_string(pair.peer, "x");
    check_vp_is_idle();
    CHECK_TRACE("");
    CHECK_EQ(st_sendmsg(pair.peer, &message, MSG_OOB, TEST_TIMEOUT_US), 1);
    join(waiter);
    CHECK_TRACE("u");
}
