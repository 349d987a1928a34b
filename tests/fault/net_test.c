/* st_net.h with each allocation and system call failing in turn. */
#include "fault.h"

#include <signal.h>
#include <st_flow.h>
#include <st_net.h>

static char payload[40000];

/* Most failures are fatal to a stream, so each attempt uses a new connection. */
static bool exchange_data(const char *address)
{
    st_stream_t stream = st_dial(address, TEST_TIMEOUT_US);
    const char *data;

    if (!stream)
        return false;

    const bool is_echoed =
        st_stream_write(stream, "head", 4, TEST_TIMEOUT_US) == 4 &&
        st_stream_write(stream, payload, sizeof payload, TEST_TIMEOUT_US) > 0 &&
        st_stream_shutdown(stream, TEST_TIMEOUT_US) == 0 &&
        st_stream_peek(stream, &data, MIB, TEST_TIMEOUT_US) == 4 + sizeof payload;

    CHECK(!is_echoed ||
          (memcmp(data, "head", 4) == 0 && memcmp(data + 4, payload, sizeof payload) == 0));
    st_stream_close(stream, TEST_TIMEOUT_US);
    return is_echoed;
}

static void echo_stream(st_stream_t stream, void *)
{
    if (st_stream_copy(stream, stream, ST_UNLIMITED, TEST_TIMEOUT_US) < 0)
        st_stream_abort(stream);
}

static void use_streams(void)
{
    char address[ST_ADDRESS_TEXT_SIZE];
    st_netfd_t listener;
    st_server_t server;

    for (size_t i = 0; i < sizeof payload; i++)
        payload[i] = (char)(i % 251);
    ATTEMPT(st_init() == 0);
    CHECK_NULL(st_listen("no port", 0, TEST_TIMEOUT_US), EINVAL);
    ATTEMPT(listener = st_listen("127.0.0.1:0", 0, TEST_TIMEOUT_US));
    CHECK(st_local_address(listener, address));
    ATTEMPT(server =
                st_server_start(listener, &(struct st_server_options){.handler = echo_stream}));

    /* A server failure resets the connection. One fault fails at most one attempt. */
    CHECK(exchange_data(address) || exchange_data(address));
    CHECK_EQ(st_server_stop(server, TEST_TIMEOUT_US), 0);
    st_destroy();
}

BARE_TEST(streams_and_servers_survive_any_failure)
{
    fault_sweep(use_streams);
}

static void use_datagrams(void)
{
    const struct st_datagram sent[] = {{"ab", .size = 2}, {"cd", .size = 2}};
    char address[ST_ADDRESS_TEXT_SIZE];
    struct st_datagram received;
    st_udp_t receiver, sender;

    ATTEMPT(st_init() == 0);
    ATTEMPT(receiver = st_udp_open("127.0.0.1:0", nullptr, 0, TEST_TIMEOUT_US));
    CHECK(st_local_address(st_udp_netfd(receiver), address));
    ATTEMPT(sender = st_udp_open("127.0.0.1:0", address, 0, TEST_TIMEOUT_US));
    for (int i = 0; i < 6; i++) {
        if (i % 2 == 0)
            CHECK_EQ(st_udp_send(sender, sent, 2, TEST_TIMEOUT_US), 2);
        ATTEMPT(st_udp_recv(receiver, &received, 1, TEST_TIMEOUT_US) == 1);
        CHECK(received.size == 2 && memcmp(received.data, sent[i % 2].data, 2) == 0);
    }
    CHECK(st_udp_close(sender) == 0 && st_udp_close(receiver) == 0);
    st_destroy();
}

BARE_TEST(datagrams_survive_any_failure)
{
    fault_sweep(use_datagrams);
}

static void use_signals_and_children(void)
{
    st_signals_t signals;
    st_stream_t input, output;
    st_child_t child;

    ATTEMPT(st_init() == 0);
    ATTEMPT(signals = st_signals_new((const int[]){SIGUSR1}, 1));
    CHECK_EQ(raise(SIGUSR1), 0);
    CHECK_EQ(st_signals_wait(signals, TEST_TIMEOUT_US), SIGUSR1);
    CHECK_EQ(st_signals_destroy(signals), 0);

    ATTEMPT(child = st_child_start((const char *[]){"cat", nullptr}, nullptr, &input, &output,
                                   &output));
    CHECK_EQ(st_stream_close(input, TEST_TIMEOUT_US), 0);
    ATTEMPT(st_child_wait(child, TEST_TIMEOUT_US) == 0);
    CHECK(st_child_destroy(child) == 0 && st_stream_close(output, TEST_TIMEOUT_US) == 0);
    st_destroy();
}

BARE_TEST(signals_and_children_survive_any_failure)
{
    fault_sweep(use_signals_and_children);
}

static int dial_invalid_address(void *)
{
    CHECK_NULL(st_dial("no address", TEST_TIMEOUT_US), EINVAL);
    return 0;
}

static void set_error_message_in_a_task(void)
{
    st_group_t group;

    ATTEMPT(st_init() == 0);
    ATTEMPT(group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT));
    ATTEMPT(st_group_spawn(group, dial_invalid_address, nullptr, ST_UTIME_NO_TIMEOUT) == 0);
    CHECK(st_group_wait(group, TEST_TIMEOUT_US) == 0 && st_group_destroy(group) == 0);
    st_destroy();
}

BARE_TEST(an_error_message_is_freed_with_its_task)
{
    fault_sweep(set_error_message_in_a_task);
}
