/* Datagram coalescing of st_sendto() and st_sendmsg(). */
#include "net.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/syscall.h>

/* SO_NO_CHECK, UDP_SEGMENT and UDP_GRO, which not every libc defines. */
enum { NO_CHECK_OPTION = 11, SEGMENT_OPTION = 103, GRO_OPTION = 104 };

constexpr int MAX_DATAGRAM_SIZE = 9000;
constexpr int PACKET_SIZE = 1200;

static st_netfd_t sender, receiver;
static struct sockaddr_in receiver_address;
static bool is_gso_unknown, does_route_reject_gso;
static int rejection_count;

/* The flags of sendmmsg() are unsigned in musl. */
typedef typeof(_Generic(sendmmsg,
                   int (*)(int, struct mmsghdr *, unsigned, int): 0,
                   default: 0U)) sendmmsg_flags;

/* Replaces libc's, to imitate a kernel without UDP_SEGMENT if `is_gso_unknown` is set. */
int getsockopt(int fd, int level, int name, void *optval, socklen_t *optlen)
{
    if (is_gso_unknown && level == IPPROTO_UDP && name == SEGMENT_OPTION)
        return errno = ENOPROTOOPT, -1;
    return (int)syscall(SYS_getsockopt, fd, level, name, optval, optlen);
}

/* Replaces libc's, to imitate a route without GSO if `does_route_reject_gso` is set. */
int sendmmsg(int fd, struct mmsghdr *messages, unsigned vlen, sendmmsg_flags flags)
{
    unsigned accepted_count = does_route_reject_gso ? 0 : vlen;

    while (accepted_count < vlen && messages[accepted_count].msg_hdr.msg_controllen == 0)
        accepted_count++;
    if (accepted_count == 0)
        return rejection_count++, errno = EIO, -1;
    return (int)syscall(SYS_sendmmsg, fd, messages, accepted_count, flags);
}

static void set_option(st_netfd_t fd, int level, int name, int value)
{
    OK(setsockopt(st_netfd_fileno(fd), level, name, &value, sizeof value));
}

/* Returns `size` bytes that identify the datagram `number`, valid until the next call. */
static char *get_payload(int number, int size)
{
    static thread_local char payload[MAX_DATAGRAM_SIZE];
    uint64_t seed = (uint64_t)number + 1;

    for (int i = 0; i < size; i++)
        payload[i] = (char)(i < 8 ? get_random_below(&seed, 256) : (uint64_t)(i + number));
    return payload;
}

static int send_to(st_netfd_t fd, const struct sockaddr_in *peer, int number, int size)
{
    return st_sendto(fd, get_payload(number, size), size, (const struct sockaddr *)peer,
                     sizeof *peer, TEST_TIMEOUT_US);
}

static void send_packets(int first_number, int count)
{
    for (int i = first_number; i < first_number + count; i++)
        CHECK_EQ(send_to(sender, &receiver_address, i, PACKET_SIZE), PACKET_SIZE);
}

/* Blocks the VP, so it cannot be the reason that a queue is sent. */
static void expect_datagram(int osfd, int number, int size)
{
    char data[MAX_DATAGRAM_SIZE + 1];

    CHECK_EQ(poll(&(struct pollfd){osfd, POLLIN, 0}, 1, TEST_TIMEOUT_US / MILLISECOND), 1);
    CHECK_EQ(recv(osfd, data, sizeof data, 0), size);
    CHECK(memcmp(data, get_payload(number, size), (size_t)size) == 0);
}

static void expect_no_datagram(st_netfd_t fd)
{
    CHECK_FAILS(recv(st_netfd_fileno(fd), &(char){0}, 1, 0), EAGAIN);
}

static void expect_packets(int first_number, int count)
{
    for (int i = first_number; i < first_number + count; i++)
        expect_datagram(st_netfd_fileno(receiver), i, PACKET_SIZE);
    expect_no_datagram(receiver);
}

static void open_receiver(void)
{
    receiver = open_bound_socket(SOCK_DGRAM, &receiver_address);
}

/* Opens `sender`, and sends its first datagram, which is never queued. */
static void open_sender(void)
{
    sender = open_socket(SOCK_DGRAM);
    OK(st_netfd_set_coalescing(sender, 1, 0));
    send_packets(0, 1);
    expect_packets(0, 1);
}

static void open_sockets(void)
{
    open_receiver();
    open_sender();
}

static void close_sockets(void)
{
    OK(st_netfd_close(sender));
    OK(st_netfd_close(receiver));
}

/* Sends packets 0 to `count` - 1, and checks that they are still queued. */
static void queue_packets(int count)
{
    send_packets(0, count);
    expect_no_datagram(receiver);
}

/* Moves the process to a new network namespace with only loopback, and runs `command` there. */
static void isolate_network(const char *command)
{
    if (unshare(CLONE_NEWNET) < 0)
        test_skip("needs permission to create a network namespace");
    /* NOLINTNEXTLINE(bugprone-command-processor): the commands are literals */
    if (system("ip link set lo up") != 0 || system(command) != 0)
        test_skip("needs iproute2, and a kernel with the tbf queuing discipline");
}

/* ---- Boundaries and order ---- */

constexpr int PEER_COUNT = 3;
constexpr int MAX_ROUND_DATAGRAM_COUNT = 400;

struct sent_datagram {
    int peer_index, size;
};

/* Sends by one of the calls that a netfd has. Only the first peer is the connected one. */
static void send_by_random_call(st_udp_t udp, const struct sockaddr_in *peer, bool is_connected,
                                int number, int size, uint64_t *seed)
{
    char *const payload = get_payload(number, size);
    const size_t head_size = get_random_below(seed, (uint64_t)size + 1);
    struct iovec iov[] = {{payload, head_size}, {}, {payload + head_size, size - head_size}};
    const struct msghdr message = {
        .msg_name = (void *)peer, .msg_namelen = sizeof *peer, .msg_iov = iov, .msg_iovlen = 3};
    struct st_address address = {.size = sizeof *peer};
    st_netfd_t fd = st_udp_netfd(udp);
    const uint64_t choice = get_random_below(seed, 100);

    memcpy(&address.storage, peer, sizeof *peer);
    if (choice == 0)
        CHECK_EQ(st_udp_send(udp, &(struct st_datagram){payload, size, &address, nullptr}, 1,
                             TEST_TIMEOUT_US),
                 1);
    else if (choice == 1 && is_connected)
        CHECK_EQ(st_write(fd, payload, size, TEST_TIMEOUT_US), size);
    else if (choice == 2 && is_connected && size > 0)
        CHECK_EQ(st_writev(fd, iov, 3, TEST_TIMEOUT_US), size);
    else if (choice < 20)
        CHECK_EQ(st_sendmsg(fd, &message, choice == 3 ? MSG_NOSIGNAL : 0, TEST_TIMEOUT_US), size);
    else
        CHECK_EQ(send_to(fd, is_connected && choice < 30 ? nullptr : peer, number, size), size);
}

/* The peers are three addresses of one socket, so that it sees the order across peers too. */
static void check_random_traffic(int round_count, void (*configure)(st_netfd_t fd))
{
    static const int sizes[] = {0, 1, 90, 90, 1199, 1200, 1200, 1200, 1201, 1600, 2048, 2049, 9000};
    struct sent_datagram sent[MAX_ROUND_DATAGRAM_COUNT];
    struct sockaddr_in peers[PEER_COUNT] = {};
    char text[ST_ADDRESS_TEXT_SIZE];
    st_udp_t sink = st_udp_open("0.0.0.0:0", nullptr, 0, 0);
    uint64_t seed = 1;

    CHECK(sink);
    for (int i = 0; i < PEER_COUNT; i++) {
        OK(getsockname(st_netfd_fileno(st_udp_netfd(sink)), (struct sockaddr *)&peers[i],
                       &(socklen_t){sizeof *peers}));
        peers[i].sin_addr.s_addr = htonl(INADDR_LOOPBACK + i);
    }
    snprintf(text, sizeof text, "127.0.0.1:%d", ntohs(peers->sin_port));

    st_udp_t udp = st_udp_open(nullptr, text, 0, TEST_TIMEOUT_US);

    OK(st_netfd_set_coalescing(st_udp_netfd(udp), 1, 0));
    if (configure)
        configure(st_udp_netfd(udp));
    for (int round = 0; round < round_count; round++) {
        const uint64_t mean_burst_length = 1 + get_random_below(&seed, 60);
        struct sent_datagram next = {0, PACKET_SIZE};
        int count = 0;

        /* The bound keeps a round within the default receive buffer, with its overhead. */
        for (int total = 0; total < 150'000 && count < COUNT(sent); count++) {
            if (get_random_below(&seed, mean_burst_length) == 0)
                next.size = sizes[get_random_below(&seed, COUNT(sizes))];
            if (get_random_below(&seed, mean_burst_length) == 0)
                next.peer_index = (int)get_random_below(&seed, PEER_COUNT);
            send_by_random_call(udp, &peers[next.peer_index], next.peer_index == 0, count,
                                next.size, &seed);
            sent[count] = next;
            total += 2 * next.size + 1000;
        }
        for (int i = 0; i < count; i++) {
            struct st_datagram datagram;

            CHECK_EQ(st_udp_recv(sink, &datagram, 1, TEST_TIMEOUT_US), 1);
            CHECK_EQ(datagram.size, sent[i].size);
            CHECK(memcmp(datagram.data, get_payload(i, sent[i].size), datagram.size) == 0);
            CHECK(memcmp(&datagram.local->storage, &peers[sent[i].peer_index], sizeof *peers) == 0);
        }
        CHECK_FAILS(st_udp_recv(sink, &(struct st_datagram){}, 1, 0), ETIME);
    }
    CHECK(st_udp_close(udp) == 0 && st_udp_close(sink) == 0);
}

TEST(boundaries_and_order_are_kept_across_peers_sizes_and_calls)
{
    check_random_traffic(300, nullptr);
}

static void disable_checksums(st_netfd_t fd)
{
    set_option(fd, SOL_SOCKET, NO_CHECK_OPTION, 1);
}

TEST(boundaries_and_order_are_kept_if_the_socket_rejects_gso)
{
    check_random_traffic(100, disable_checksums);
}

TEST(boundaries_and_order_are_kept_if_the_route_rejects_gso)
{
    does_route_reject_gso = true;
    check_random_traffic(100, nullptr);
    CHECK_OP(rejection_count, >, 0);
    CHECK_OP(rejection_count, <, 20); /* not one for each burst */
}

TEST(boundaries_and_order_are_kept_above_the_mtu)
{
    isolate_network("ip link set lo mtu 1500");
    check_random_traffic(100, nullptr);
}

static void minimize_send_buffer(st_netfd_t fd)
{
    set_option(fd, SOL_SOCKET, SO_SNDBUF, 1);
}

TEST(boundaries_and_order_are_kept_if_the_socket_buffer_fills)
{
    cpu_set_t cpus;

    /* Loopback has a receive queue for each CPU, so it keeps the order only on one. */
    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    OK(sched_setaffinity(0, sizeof cpus, &cpus));
    isolate_network("tc qdisc add dev lo root tbf rate 50mbit burst 10k limit 1m");
    check_random_traffic(30, minimize_send_buffer);
}

/* Returns the size of the next message at `receiver`, which has UDP_GRO set. */
static int get_message_size(void)
{
    /* qemu returns 0 from a recvmsg() that has no iovec. */
    struct msghdr message = {.msg_iov = &(struct iovec){&(char){}, 1}, .msg_iovlen = 1};

    return st_recvmsg(receiver, &message, MSG_TRUNC, TEST_TIMEOUT_US);
}

TEST(a_burst_and_a_shorter_last_datagram_are_one_gso_message)
{
    open_sockets();
    set_option(receiver, IPPROTO_UDP, GRO_OPTION, 1);
    queue_packets(20);
    CHECK_EQ(send_to(sender, &receiver_address, 20, 100), 100);
    CHECK_EQ(get_message_size(), 20 * PACKET_SIZE + 100);
    close_sockets();
}

TEST(a_kernel_without_gso_gets_separate_messages)
{
    is_gso_unknown = true;
    open_sockets();
    set_option(receiver, IPPROTO_UDP, GRO_OPTION, 1);
    queue_packets(40);
    for (int i = 0; i < 40; i++)
        CHECK_EQ(get_message_size(), PACKET_SIZE);
    close_sockets();
}

TEST(a_burst_longer_than_the_queue_arrives_whole)
{
    open_sockets();
    set_option(receiver, IPPROTO_UDP, GRO_OPTION, 1);
    for (int size = 1; size <= PACKET_SIZE; size += PACKET_SIZE - 1) {
        for (int i = 0; i < 135; i++)
            CHECK_EQ(send_to(sender, &receiver_address, i, size), size);
        for (int remaining_size = 135 * size; remaining_size != 0;)
            CHECK_OP(remaining_size -= get_message_size(), >=, 0);
    }
    close_sockets();
}

TEST(the_programs_own_segment_size_still_applies)
{
    open_sockets();
    set_option(sender, IPPROTO_UDP, SEGMENT_OPTION, PACKET_SIZE / 2);
    send_packets(0, 2);
    for (int i = 0; i < 4; i++)
        CHECK_EQ(get_message_size(), PACKET_SIZE / 2);
    close_sockets();
}

TEST(the_datagram_after_msg_more_completes_it)
{
    const struct msghdr head = {.msg_name = &receiver_address,
                                .msg_namelen = sizeof receiver_address,
                                .msg_iov = &(struct iovec){"head", 4},
                                .msg_iovlen = 1};

    open_sockets();
    CHECK_EQ(st_sendmsg(sender, &head, MSG_MORE, TEST_TIMEOUT_US), 4);
    send_packets(0, 3);
    CHECK_EQ(get_message_size(), 4 + PACKET_SIZE);
    OK(st_usleep(0));
    expect_packets(1, 2);
    close_sockets();
}

TEST(ipv6_peers_are_coalesced)
{
    st_udp_t sink = st_udp_open("[::1]:0", nullptr, 0, 0);
    struct sockaddr_storage address = {};

    if (!sink)
        test_skip("needs IPv6 on loopback");
    receiver = st_udp_netfd(sink);
    OK(getsockname(st_netfd_fileno(receiver), (struct sockaddr *)&address,
                   &(socklen_t){sizeof address}));
    CHECK(sender = st_netfd_open(socket(AF_INET6, SOCK_DGRAM, 0)));
    OK(st_netfd_set_coalescing(sender, 1, 0));
    for (int i = 0; i < 5; i++)
        CHECK_EQ(st_sendto(sender, "abc", 3, (struct sockaddr *)&address, sizeof address, 0), 3);
    CHECK_EQ(get_message_size(), 3);
    CHECK_EQ(get_message_size(), 4 * 3);
    CHECK(st_netfd_close(sender) == 0 && st_udp_close(sink) == 0);
}

TEST(each_of_many_interleaved_sockets_keeps_its_order)
{
    st_netfd_t senders[20], receivers[COUNT(senders)];
    struct sockaddr_in addresses[COUNT(senders)];
    int counts[COUNT(senders)] = {};
    uint64_t seed = 1;

    for (int i = 0; i < COUNT(senders); i++) {
        receivers[i] = open_bound_socket(SOCK_DGRAM, &addresses[i]);
        OK(st_netfd_set_coalescing(senders[i] = open_socket(SOCK_DGRAM), 1, 0));
    }
    for (int step = 0; step < 1000; step++) {
        const uint64_t i = get_random_below(&seed, COUNT(senders));

        CHECK_EQ(send_to(senders[i], &addresses[i], counts[i]++, 100), 100);
    }
    OK(st_usleep(1));
    for (int i = 0; i < COUNT(senders); i++) {
        for (int number = 0; number < counts[i]; number++)
            expect_datagram(st_netfd_fileno(receivers[i]), number, 100);
        expect_no_datagram(receivers[i]);
        close_pair((struct pair){senders[i], receivers[i]});
    }
}

/* ---- When the queue is sent ---- */

TEST(the_queue_is_sent_before_the_vp_sleeps)
{
    open_sockets();
    queue_packets(3);
    OK(st_netfd_poll(receiver, POLLIN, TEST_TIMEOUT_US));
    expect_packets(0, 3);
    close_sockets();
}

TEST(the_queue_is_sent_on_a_vp_that_never_sleeps)
{
    const int64_t deadline = get_monotonic_time() + TEST_TIMEOUT_US;

    open_sockets();
    queue_packets(3);
    while (recv(st_netfd_fileno(receiver), &(char){0}, 1, MSG_PEEK) < 0) {
        CHECK_OP(get_monotonic_time(), <, deadline);
        st_thread_yield();
    }
    expect_packets(0, 3);
    close_sockets();
}

TEST(the_queue_is_sent_before_close_free_and_connect)
{
    struct sockaddr_in other_address;
    st_netfd_t other = open_bound_socket(SOCK_DGRAM, &other_address);

    open_sockets();
    queue_packets(3);
    OK(st_netfd_close(sender));
    expect_packets(0, 3);

    open_sender();
    queue_packets(3);

    const int osfd = st_netfd_fileno(sender);

    st_netfd_free(sender);
    OK(close(osfd));
    expect_packets(0, 3);

    open_sender();
    OK(st_connect(sender, (struct sockaddr *)&receiver_address, sizeof receiver_address, 0));
    CHECK_EQ(send_to(sender, nullptr, 0, PACKET_SIZE), PACKET_SIZE);
    OK(st_connect(sender, (struct sockaddr *)&other_address, sizeof other_address, 0));
    expect_packets(0, 1);
    OK(st_netfd_close(other));
    close_sockets();
}

TEST(the_queue_is_sent_before_the_vp_is_destroyed)
{
    open_sockets();
    queue_packets(3);
    st_destroy();
    expect_packets(0, 3);
    close_sockets();
}

static void *queue_on_new_vp(void *)
{
    OK(st_init());
    open_sender();
    queue_packets(3);
    return nullptr;
}

TEST(the_queue_is_sent_before_its_os_thread_ends)
{
    open_receiver();
    run_on_os_thread(queue_on_new_vp, nullptr);
    expect_packets(0, 3);
    close_sockets();
}

static void send_last_packet(void)
{
    send_packets(6, 1);
}

static void queue_and_exit(void)
{
    OK(atexit(send_last_packet));
    send_packets(3, 3);
    exit(EXIT_SUCCESS);
}

TEST(the_queue_is_sent_once_before_fork_and_after_exit_handlers)
{
    open_sockets();
    queue_packets(3);
    CHECK_EXIT_STATUS(run_in_child(queue_and_exit), 0);
    OK(st_usleep(1));
    expect_packets(0, 7);
    close_sockets();
}

static atomic_bool has_queued;

static void *queue_and_compute(void *)
{
    queue_on_new_vp(nullptr);
    has_queued = true;
    busy_wait(2 * MILLISECOND);
    st_sleep(-1);
    return nullptr;
}

static void exit_while_another_vp_has_a_queue(void)
{
    OK(pthread_create(&(pthread_t){0}, nullptr, queue_and_compute, nullptr));
    while (!has_queued)
        sched_yield();
    exit(EXIT_SUCCESS);
}

TEST(exit_waits_for_the_queue_of_another_vp)
{
    open_receiver();
    CHECK_EXIT_STATUS(run_in_child(exit_while_another_vp_has_a_queue), 0);
    expect_packets(0, 3);
    OK(st_netfd_close(receiver));
}

/* ---- A full socket buffer ---- */

/* Opens the sockets on a link that takes 10 ms for a packet, with a send buffer for a few. */
static void open_slow_sockets(void)
{
    isolate_network("tc qdisc add dev lo root tbf rate 1mbit burst 2k limit 1m");
    open_sockets();
    disable_checksums(sender); /* a GSO message would overcommit the buffer instead of blocking */
    minimize_send_buffer(sender);
}

static void check_queue_drains_without_spinning(void)
{
    const int64_t start_time = get_monotonic_time(), start_cpu_time = get_cpu_time();

    send_packets(0, 20);
    for (int i = 0; i < 20; i++) {
        OK(st_netfd_poll(receiver, POLLIN, TEST_TIMEOUT_US));
        expect_datagram(st_netfd_fileno(receiver), i, PACKET_SIZE);
    }
    if (!is_instrumented())
        CHECK_OP(get_cpu_time() - start_cpu_time, <, (get_monotonic_time() - start_time) / 8);
    check_vp_is_idle();
    close_sockets();
}

TEST(a_full_socket_buffer_drains_without_spinning)
{
    open_slow_sockets();
    check_queue_drains_without_spinning();
}

TEST(a_full_socket_buffer_with_a_pending_error_queue_drains_without_spinning)
{
    struct sockaddr_in closed_address;

    open_slow_sockets();
    OK(st_netfd_close(open_bound_socket(SOCK_DGRAM, &closed_address)));
    set_option(sender, IPPROTO_IP, IP_RECVERR, 1);
    CHECK_EQ(send_to(sender, &closed_address, 0, 1), 1);
    CHECK_FAILS(st_read(sender, &(char){0}, 1, TEST_TIMEOUT_US), ECONNREFUSED);
    check_queue_drains_without_spinning();
}

TEST(a_dump_works_while_the_socket_buffer_is_full)
{
    FILE *const output = tmpfile();

    CHECK(output);
    open_slow_sockets();
    send_packets(0, 20);
    OK(st_usleep(1));
    OK(st_dump(fileno(output)));
    OK(fclose(output));
    close_sockets();
}

static void *send_one_packet(void *)
{
    return encode_result(send_to(sender, &receiver_address, 99, PACKET_SIZE));
}

TEST(a_send_behind_a_full_socket_buffer_waits_and_close_loses_nothing)
{
    open_slow_sockets();
    send_packets(0, 60);
    CHECK_FAILS(st_netfd_set_coalescing(sender, 0, 0), ETIME);
    CHECK_FAILS(
        st_sendto(sender, "x", 1, (struct sockaddr *)&receiver_address, sizeof receiver_address, 0),
        ETIME);

    st_thread_t thread = spawn_and_run(send_one_packet, nullptr);

    CHECK_FAILS(st_netfd_close(sender), EBUSY);
    st_thread_interrupt(thread);
    CHECK_EQ(join(thread), -EINTR);
    OK(st_netfd_close(sender));
    expect_packets(0, 60);
    OK(st_netfd_close(receiver));
}

/* ---- Errors ---- */

TEST(a_deferred_error_fails_the_next_send_once_and_drops_only_its_datagrams)
{
    const struct sockaddr_in no_port = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};

    open_sockets();
    send_packets(0, 2);
    for (int i = 0; i < 3; i++)
        CHECK_EQ(send_to(sender, &no_port, 99, PACKET_SIZE), PACKET_SIZE);
    send_packets(2, 2);
    OK(st_usleep(1));
    expect_packets(0, 4);
    CHECK_FAILS(send_to(sender, &receiver_address, 99, PACKET_SIZE), EINVAL);
    send_packets(4, 1);

    CHECK_EQ(send_to(sender, nullptr, 99, 1), 1);
    CHECK_FAILS(st_netfd_set_coalescing(sender, 1, 0), EDESTADDRREQ);
    OK(st_netfd_set_coalescing(sender, 1, 0));
    expect_packets(4, 1);

    CHECK_EQ(send_to(sender, &no_port, 99, 1), 1);
    close_sockets();
}

TEST(an_icmp_error_for_an_earlier_datagram_does_not_drop_a_queued_one)
{
    open_sockets();
    OK(st_connect(sender, (struct sockaddr *)&receiver_address, sizeof receiver_address, 0));
    OK(st_netfd_close(receiver));
    CHECK_EQ(st_write(sender, "x", 1, 0), 1);
    block_until(sender, POLLERR);
    receiver = open_socket(SOCK_DGRAM);
    OK(bind(st_netfd_fileno(receiver), (struct sockaddr *)&receiver_address,
            sizeof receiver_address));
    queue_packets(3);
    CHECK_FAILS(st_netfd_set_coalescing(sender, 1, 0), ECONNREFUSED);
    expect_packets(0, 3);
    close_sockets();
}

TEST(invalid_arguments_fail_at_once)
{
    static char oversized[70000];
    const struct sockaddr *const peer = (struct sockaddr *)&receiver_address;

    open_sockets();
    CHECK_FAILS(st_sendto(sender, oversized, sizeof oversized, peer, sizeof *peer, 0), EMSGSIZE);
    CHECK_FAILS(st_sendto(sender, "x", 1, peer, 4, 0), EINVAL);
    CHECK_FAILS(st_sendto(sender, nullptr, 1, peer, sizeof *peer, 0), EFAULT);
    CHECK_FAILS(st_netfd_set_coalescing(nullptr, 1, 0), EBADF);
    close_sockets();
}

/* ---- Turning it on and off ---- */

TEST(turning_it_off_sends_the_queue_and_then_each_datagram_at_once)
{
    open_sockets();
    queue_packets(3);
    OK(st_netfd_set_coalescing(sender, 0, 0));
    send_packets(3, 2);
    expect_packets(0, 5);
    close_sockets();
}

/* Opens `sender` with ST_UDP_COALESCE set to `value`, and sends two packets. */
static void send_with_environment(const char *value)
{
    OK(value ? setenv("ST_UDP_COALESCE", value, 1) : unsetenv("ST_UDP_COALESCE"));
    open_receiver();
    sender = open_socket(SOCK_DGRAM);
    send_packets(0, 2);
}

TEST(it_is_off_by_default)
{
    send_with_environment(nullptr);
    expect_packets(0, 2);
    close_sockets();
}

static void send_with_invalid_environment(void)
{
    send_with_environment("yes");
    expect_packets(0, 2);
}

TEST(an_invalid_environment_value_is_reported)
{
    const struct child_result result = run_in_child(send_with_invalid_environment);

    CHECK_EXIT_STATUS(result, 0);
    CHECK(strstr(result.errors, "ST_UDP_COALESCE must be 0 or 1"));
}

TEST(the_environment_turns_it_on_for_udp_sockets_only)
{
    send_with_environment("1");
    expect_packets(0, 1);
    OK(st_usleep(1));
    expect_packets(1, 1);
    close_sockets();

    const struct pair pairs[] = {open_unix_pair(SOCK_DGRAM), open_tcp_pair()};

    for (int i = 0; i < COUNT(pairs); i++) {
        CHECK_FAILS(st_netfd_set_coalescing(pairs[i].peer, 1, 0), EOPNOTSUPP);
        OK(st_netfd_set_coalescing(pairs[i].peer, 0, 0));
        for (int number = 0; number < 3; number++) {
            CHECK_EQ(send_to(pairs[i].peer, nullptr, number, 10), 10);
            expect_datagram(st_netfd_fileno(pairs[i].local), number, 10);
        }
        close_pair(pairs[i]);
    }
}
