/*
 * Scalability benchmarks of descriptors and streams. One message is passed around a ring of TCP
 * connections, so all but one are idle.
 */
#include "scale.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <st_net.h>

static const char message[] = "a line of thirty-seven bytes in all.\n";

constexpr ssize_t MESSAGE_SIZE = sizeof message - 1;
constexpr size_t BUFFER_SIZE = 128;
constexpr st_utime_t TIMEOUT_US = 60 * SECOND;

static st_netfd_t *sockets;
static st_stream_t *streams;
static struct pollfd *pollfds;

/* A socket that is connected to itself needs only one descriptor per connection. */
static st_netfd_t connect_to_self(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *const generic = (struct sockaddr *)&address;
    const int fd = socket(AF_INET, SOCK_STREAM, 0);

    REQUIRE(fd >= 0 && setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    REQUIRE(setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger)) ==
            0);
    REQUIRE(bind(fd, generic, sizeof address) == 0);
    REQUIRE(getsockname(fd, generic, &(socklen_t){sizeof address}) == 0);
    REQUIRE(connect(fd, generic, sizeof address) == 0);
    return st_netfd_open_socket(fd);
}

static void send_to_next(long index)
{
    REQUIRE(st_write(sockets[(index + 1) % size], message, MESSAGE_SIZE, TIMEOUT_US) ==
            MESSAGE_SIZE);
}

static void connect_ring(void)
{
    sockets = allocate_array(sizeof *sockets);
    pollfds = allocate_array(sizeof *pollfds);
    for (long i = 0; i < size; i++) {
        REQUIRE((sockets[i] = connect_to_self()));
        pollfds[i] = (struct pollfd){st_netfd_fileno(sockets[i]), POLLIN, 0};
    }
    send_to_next(size - 1);
}

static void connect_streams(void)
{
    connect_ring();
    streams = allocate_array(sizeof *streams);
    for (long i = 0; i < size; i++)
        REQUIRE((streams[i] = st_stream_new(sockets[i])));
}

static void relay_message(long index)
{
    char buffer[BUFFER_SIZE];

    REQUIRE(st_read(sockets[index], buffer, BUFFER_SIZE, TIMEOUT_US) == MESSAGE_SIZE);
    send_to_next(index);
}

static void relay_vectors(long index)
{
    char buffer[BUFFER_SIZE];
    struct iovec parts[] = {{buffer, 5}, {buffer + 5, BUFFER_SIZE - 5}};

    REQUIRE(st_readv(sockets[index], parts, 2, TIMEOUT_US) == MESSAGE_SIZE);
    parts[1].iov_len = MESSAGE_SIZE - 5;
    REQUIRE(st_writev(sockets[(index + 1) % size], parts, 2, TIMEOUT_US) == MESSAGE_SIZE);
}

static void relay_ready(long index)
{
    char buffer[BUFFER_SIZE];

    REQUIRE(recv(pollfds[index].fd, buffer, BUFFER_SIZE, 0) == MESSAGE_SIZE);
    send_to_next(index);
}

static void relay_after_netfd_poll(long index)
{
    REQUIRE(st_netfd_poll(sockets[index], POLLIN, TIMEOUT_US) == 0);
    relay_ready(index);
}

static void relay_after_poll(long index)
{
    REQUIRE(st_poll(&pollfds[index], 1, TIMEOUT_US) == 1);
    relay_ready(index);
}

static void relay_line(long index)
{
    st_stream_t next = streams[(index + 1) % size];
    char line[BUFFER_SIZE];

    REQUIRE(st_stream_read_until(streams[index], line, BUFFER_SIZE, "\n", TIMEOUT_US) ==
            MESSAGE_SIZE);
    REQUIRE(st_stream_write(next, line, MESSAGE_SIZE, TIMEOUT_US) == MESSAGE_SIZE);
    REQUIRE(st_stream_flush(next, TIMEOUT_US) == 0);
}

static void *send_to_first(void *)
{
    send_to_next(size - 1);
    return nullptr;
}

static long poll_all_sockets(void)
{
    char buffer[BUFFER_SIZE];

    REQUIRE(recv(pollfds[0].fd, buffer, BUFFER_SIZE, 0) == MESSAGE_SIZE);
    REQUIRE(st_thread_create(send_to_first, nullptr, 0, 0));
    REQUIRE(st_poll(pollfds, (int)size, TIMEOUT_US) == 1);
    return size;
}

/* ---- Datagrams ---- */

static st_udp_t sender;
static struct st_datagram *datagrams;

/* Nothing reads from `receiver`, so the kernel drops most datagrams on arrival. */
static void prepare_datagrams(void)
{
    static const char payload[900];
    st_udp_t receiver = st_udp_open("127.0.0.1:0", nullptr, 0, ST_UTIME_NO_TIMEOUT);
    char address[ST_ADDRESS_TEXT_SIZE];

    REQUIRE(receiver && st_local_address(st_udp_netfd(receiver), address));
    REQUIRE((sender = st_udp_open(nullptr, address, 0, ST_UTIME_NO_TIMEOUT)));
    datagrams = allocate_array(sizeof *datagrams);
    for (long i = 0; i < size; i++)
        datagrams[i] = (struct st_datagram){.data = payload, .size = sizeof payload};
}

static long send_datagrams(void)
{
    REQUIRE(st_udp_send(sender, datagrams, (int)size, ST_UTIME_NO_TIMEOUT) == size);
    return size;
}

const struct benchmark io_benchmarks[] = {
    {"`st_read` and `st_write`", MAX_FD_COUNT, connect_ring, relay_message, nullptr},
    {"`st_readv` and `st_writev`", MAX_FD_COUNT, connect_ring, relay_vectors, nullptr},
    {"`st_netfd_poll`, read, write", MAX_FD_COUNT, connect_ring, relay_after_netfd_poll, nullptr},
    {"`st_poll` of one, read, write", MAX_FD_COUNT, connect_ring, relay_after_poll, nullptr},
    {"`st_poll` of all, a descriptor", MAX_FD_COUNT, connect_ring, nullptr, poll_all_sockets},
    {"`st_stream_read_until`, write, flush", MAX_FD_COUNT, connect_streams, relay_line, nullptr},
    {"`st_udp_send`, a datagram of the batch", MAX_SIZE, prepare_datagrams, nullptr,
     send_datagrams},
    {},
};
