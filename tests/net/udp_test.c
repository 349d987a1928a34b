/* Datagrams in batches. */
#include "net.h"

enum { NO_CHECK = 11 }; /* SO_NO_CHECK: GSO fails without checksums */

static char address[ST_ADDRESS_TEXT_SIZE];

static st_udp_t open_udp(const char *local, const char *remote)
{
    st_udp_t udp = st_udp_open(local, remote, 0, TEST_TIMEOUT_US);

    CHECK(udp);
    return udp;
}

static st_udp_t open_receiver(void)
{
    st_udp_t udp = open_udp("127.0.0.1:0", nullptr);

    CHECK(st_local_address(st_udp_netfd(udp), address));
    return udp;
}

static void set_option(st_udp_t udp, int name)
{
    OK(setsockopt(st_netfd_fileno(st_udp_netfd(udp)), SOL_SOCKET, name, &(int){1}, sizeof(int)));
}

/* Requires exactly the `count` datagrams of `sent`, received in batches of random size. */
static void expect_datagrams(st_udp_t udp, const struct st_datagram *sent, int count,
                             uint64_t *seed)
{
    struct st_datagram received[40];

    for (int done = 0; done < count;) {
        const int batch =
            st_udp_recv(udp, received, 1 + (int)get_random_below(seed, 40), TEST_TIMEOUT_US);

        CHECK(batch > 0 && batch <= count - done);
        for (int i = 0; i < batch; i++, done++) {
            CHECK_EQ(received[i].size, sent[done].size);
            CHECK(memcmp(received[i].data, sent[done].data, received[i].size) == 0);
        }
    }
    CHECK_FAILS(st_udp_recv(udp, received, 1, ST_UTIME_NO_WAIT), ETIME);
}

/* Fills `batch` with runs of random sizes that fit in a socket buffer. Returns the count. */
static int make_batch(struct st_datagram batch[100], const char *bytes, uint64_t *seed)
{
    static const size_t sizes[] = {0, 1, 100, 1199, 1200, 1200, 1201, 9000, 33000, 65507};
    const uint64_t mean_run_length = 1 + get_random_below(seed, 80);
    size_t offset = 0, size = 1200, total = 0;
    int count = 0;

    for (; count < 100; count++) {
        if (get_random_below(seed, mean_run_length) == 0)
            size = sizes[get_random_below(seed, COUNT(sizes))];
        if (count > 0 && (total += size + 500) > 70000)
            break;
        if (count == 0)
            total = size;
        offset += get_random_below(seed, 4) == 0;
        batch[count] = (struct st_datagram){bytes + offset, .size = size};
        offset += size;
    }
    return count;
}

static void check_batches(st_udp_t sender, st_udp_t receiver)
{
    char *const bytes = create_random_bytes(200 * KIB, 1);
    struct st_datagram batch[100];
    uint64_t seed = 1;

    for (int round = 0; round < 200; round++) {
        const int count = make_batch(batch, bytes, &seed);

        CHECK_EQ(st_udp_send(sender, batch, count, TEST_TIMEOUT_US), count);
        expect_datagrams(receiver, batch, count, &seed);
    }
    free(bytes);
    OK(st_udp_close(sender));
    OK(st_udp_close(receiver));
}

TEST(boundaries_and_order_are_kept)
{
    st_udp_t receiver = open_receiver();

    check_batches(open_udp(nullptr, address), receiver);
}

TEST(boundaries_and_order_are_kept_if_gso_fails)
{
    st_udp_t receiver = open_receiver(), sender = open_udp("127.0.0.1:0", address);

    set_option(sender, NO_CHECK);
    check_batches(sender, receiver);
}

TEST(boundaries_and_order_are_kept_with_so_timestamp)
{
    st_udp_t receiver = open_receiver();

    set_option(receiver, SO_TIMESTAMP);
    check_batches(open_udp(nullptr, address), receiver);
}

TEST(a_plain_socket_receives_gso_segments_separately)
{
    struct sockaddr_in plain_address;
    st_netfd_t plain = open_bound_socket(SOCK_DGRAM, &plain_address);
    st_udp_t sender = open_udp(nullptr, st_local_address(plain, address));
    const struct st_datagram run[] = {{"aaa", .size = 3}, {"bbb", .size = 3}, {"cc", .size = 2}};

    CHECK_EQ(st_udp_send(sender, run, 3, TEST_TIMEOUT_US), 3);
    for (int i = 0; i < 3; i++) {
        char text[16] = "";

        CHECK_EQ(st_read(plain, text, sizeof text, TEST_TIMEOUT_US), run[i].size);
        CHECK_TEXT(text, (const char *)run[i].data);
    }
    OK(st_udp_close(sender));
    OK(st_netfd_close(plain));
}

TEST(each_reply_goes_to_the_peer_that_its_request_came_from)
{
    st_udp_t server = open_udp(nullptr, nullptr), clients[2];
    const struct st_datagram requests[2][2] = {{{"a1", .size = 2}, {"a2", .size = 2}},
                                               {{"b1", .size = 2}, {"b2", .size = 2}}};
    struct st_datagram received[4];
    struct st_address first;
    char text[ST_ADDRESS_TEXT_SIZE];
    uint64_t seed = 1;

    CHECK(st_local_address(st_udp_netfd(server), address));
    for (int i = 0; i < 2; i++) {
        clients[i] = open_udp(nullptr, strrchr(address, ':'));
        CHECK_EQ(st_udp_send(clients[i], requests[i], 2, TEST_TIMEOUT_US), 2);
    }
    CHECK_EQ(st_resolve(st_local_address(st_udp_netfd(clients[0]), text), &first, 1, 0), 1);
    for (int done = 0, count; done < 4; done += count) {
        CHECK_OP(count = st_udp_recv(server, received, 4, TEST_TIMEOUT_US), >, 0);
        CHECK(received->peer->size == first.size);
        CHECK_EQ(memcmp(&received->peer->storage, &first.storage, first.size) == 0,
                 *(const char *)received->data == 'a');
        CHECK_EQ(st_udp_send(server, received, count, TEST_TIMEOUT_US), count);
    }
    for (int i = 0; i < 2; i++) {
        expect_datagrams(clients[i], requests[i], 2, &seed);
        OK(st_udp_close(clients[i]));
    }
    OK(st_udp_close(server));
}

TEST(a_reply_comes_from_the_address_that_the_request_went_to)
{
    /* The route back to 127.0.0.1 would choose that as the source. */
    static const char *const cases[][2] = {
        {"0.0.0.0:0", "127.0.0.2"}, {":0", "127.0.0.3"}, {":0", "[::1]"}};
    const struct st_datagram requests[] = {{"ab", .size = 2}, {"cd", .size = 2}};

    for (int i = 0; i < COUNT(cases); i++) {
        st_udp_t server = open_udp(cases[i][0], nullptr);
        char remote[ST_ADDRESS_TEXT_SIZE];
        struct st_datagram received[2];

        CHECK(st_local_address(st_udp_netfd(server), address));
        snprintf(remote, sizeof remote, "%s%s", cases[i][1], strrchr(address, ':'));

        st_udp_t client = st_udp_open(nullptr, remote, 0, TEST_TIMEOUT_US);

        if (!client && *remote == '[')
            test_skip("needs IPv6 on loopback");
        CHECK_EQ(st_udp_send(client, requests, 2, TEST_TIMEOUT_US), 2);
        for (int done = 0, count; done < 2; done += count) {
            CHECK_OP(count = st_udp_recv(server, received, 2, TEST_TIMEOUT_US), >, 0);
            CHECK_TEXT(st_address_text(received->local, address), remote);
            CHECK_EQ(st_udp_send(server, received, count, TEST_TIMEOUT_US), count);
        }
        expect_datagrams(client, requests, 2, &(uint64_t){1});
        CHECK(st_udp_close(client) == 0 && st_udp_close(server) == 0);
    }
}

TEST(a_send_stops_at_the_datagram_that_fails)
{
    static char huge[70000];
    st_udp_t receiver = open_receiver(), sender = open_udp(nullptr, address);
    const struct st_datagram batch[] = {
        {"a", .size = 1}, {"b", .size = 1}, {huge, .size = sizeof huge}, {"c", .size = 1}};

    CHECK_EQ(st_udp_send(sender, batch, 4, TEST_TIMEOUT_US), 2);
    CHECK_EQ(errno, EMSGSIZE);
    CHECK_FAILS(st_udp_send(sender, batch + 2, 2, TEST_TIMEOUT_US), EMSGSIZE);
    CHECK_FAILS(st_udp_send(receiver, batch, 2, TEST_TIMEOUT_US), EDESTADDRREQ);
    OK(st_udp_send(sender, nullptr, 0, TEST_TIMEOUT_US));
    expect_datagrams(receiver, batch, 2, &(uint64_t){1});
    OK(st_udp_close(receiver));
    OK(st_udp_close(sender));
}

static void *receive_datagram(void *udp)
{
    return encode_result(st_udp_recv(udp, &(struct st_datagram){0}, 1, TEST_TIMEOUT_US));
}

TEST(a_receive_waits_and_is_interruptible)
{
    st_udp_t receiver = open_receiver(), sender = open_udp(nullptr, address);
    st_thread_t thread = spawn_and_run(receive_datagram, receiver);

    CHECK_EQ((intptr_t)receive_datagram(receiver), -EBUSY);
    CHECK_FAILS(st_udp_close(receiver), EBUSY);
    CHECK_EQ(st_udp_send(sender, &(struct st_datagram){"", .size = 0}, 1, TEST_TIMEOUT_US), 1);
    CHECK_EQ(join(thread), 1);
    st_thread_interrupt(thread = spawn_and_run(receive_datagram, receiver));
    CHECK_EQ(join(thread), -EINTR);
    CHECK_FAILS(st_udp_recv(receiver, &(struct st_datagram){0}, 1, MILLISECOND), ETIME);
    OK(st_udp_close(receiver));
    OK(st_udp_close(sender));
}

TEST(a_closed_socket_fails_with_ebadf)
{
    st_udp_t udp = open_receiver();

    OK(st_udp_close(udp));
    CHECK_FAILS(st_udp_close(udp), EBADF);
    CHECK_FAILS(st_udp_send(udp, nullptr, 0, 0), EBADF);
    CHECK_EQ((intptr_t)receive_datagram(udp), -EBADF);
    CHECK_NULL(st_udp_netfd(udp), EBADF);
}

TEST(a_socket_needs_an_unused_ip_address)
{
    st_udp_t udp = open_receiver();

    CHECK_NULL(st_udp_open(address, nullptr, 0, TEST_TIMEOUT_US), EADDRINUSE);
    CHECK_NULL(st_udp_open("@x", nullptr, 0, TEST_TIMEOUT_US), EINVAL);
    CHECK_NULL(st_udp_open(nullptr, "@x", 0, TEST_TIMEOUT_US), EINVAL);
    CHECK_TEXT(st_error_text(), "UDP needs HOST:PORT, not a path");
    CHECK_FAILS(st_udp_recv(udp, nullptr, 1, 0), EINVAL);
    CHECK_FAILS(st_udp_send(udp, nullptr, 1, 0), EINVAL);
    st_destroy();
    OK(st_udp_close(udp));
}

static void check_receive_sleeps(st_udp_t udp)
{
    const int64_t start_time = get_monotonic_time(), start_cpu_time = get_cpu_time();

    CHECK_FAILS(st_udp_recv(udp, &(struct st_datagram){0}, 1, 200 * MILLISECOND), ETIME);
    CHECK_OP(get_monotonic_time() - start_time, >=, 190 * MILLISECOND);
    if (!is_instrumented())
        CHECK_OP(get_cpu_time() - start_cpu_time, <, 50 * MILLISECOND);
}

TEST(a_pending_error_queue_neither_spins_nor_hides_datagrams)
{
    const struct st_datagram datagram = {.data = "x", .size = 1};
    char local[ST_ADDRESS_TEXT_SIZE];
    st_udp_t peer = open_receiver(), udp = open_udp(nullptr, address);

    OK(setsockopt(st_netfd_fileno(st_udp_netfd(udp)), IPPROTO_IP, IP_RECVERR, &(int){1},
                  sizeof(int)));
    OK(st_udp_close(peer));
    CHECK_EQ(st_udp_send(udp, &datagram, 1, TEST_TIMEOUT_US), 1);
    CHECK_EQ(receive_datagram(udp), -ECONNREFUSED);
    check_receive_sleeps(udp);

    peer = open_udp(address, st_local_address(st_udp_netfd(udp), local));
    for (int i = 0; i < 3; i++) {
        st_thread_t receiver = spawn_and_run(receive_datagram, udp);

        for (int j = 0; j < 2; j++)
            CHECK_EQ(st_udp_send(peer, &datagram, 1, TEST_TIMEOUT_US), 1);
        CHECK_EQ(join(receiver), 1);
        CHECK_EQ(receive_datagram(udp), 1);
    }
    CHECK(st_udp_close(peer) == 0 && st_udp_close(udp) == 0);
}

TEST(a_receive_after_shutdown_sleeps_until_its_timeout)
{
    st_udp_t peer = open_receiver(), udp = open_udp(nullptr, address);

    OK(shutdown(st_netfd_fileno(st_udp_netfd(udp)), SHUT_RD));
    check_receive_sleeps(udp);
    OK(shutdown(st_netfd_fileno(st_udp_netfd(udp)), SHUT_RDWR));
    check_receive_sleeps(udp);
    CHECK(st_udp_close(peer) == 0 && st_udp_close(udp) == 0);
}

TEST(an_interrupt_fails_a_waiting_receive_and_keeps_the_ready_datagram)
{
    st_udp_t udp = open_receiver(), peer = open_udp(nullptr, address);
    st_thread_t receiver = spawn_and_run(receive_datagram, udp);

    CHECK_EQ(st_udp_send(peer, &(struct st_datagram){.data = "x", .size = 1}, 1, TEST_TIMEOUT_US),
             1);
    block_until(st_udp_netfd(udp), POLLIN);
    st_thread_interrupt(receiver);
    CHECK_EQ(join(receiver), -EINTR);
    CHECK_EQ(receive_datagram(udp), 1);
    CHECK(st_udp_close(peer) == 0 && st_udp_close(udp) == 0);
}
