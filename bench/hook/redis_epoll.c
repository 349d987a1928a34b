/*
 * Lower bounds: the same requests from an event loop, with no threads.
 *
 *   redis_epoll bare      kernel cost only: fixed bytes, neither formatted nor parsed
 *   redis_epoll hiredis   kernel and hiredis cost
 */
#include "redis.h"

#include <sys/epoll.h>

static const char request[] = "*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n",
                  expected_reply[] = "$5\r\nvalue\r\n";
static int sent_counts[CLIENT_COUNT];
static bool is_bare;

static void send_request(uint32_t index)
{
    redisContext *const client = clients[index];

    if (is_bare)
        REQUIRE(send(client->fd, request, strlen(request), 0) == (ssize_t)strlen(request));
    else
        REQUIRE(redisAppendCommand(client, "GET key") == 0 &&
                redisBufferWrite(client, nullptr) == 0);
    sent_counts[index]++;
}

static void receive_reply(redisContext *client)
{
    char bytes[64];
    void *reply;

    if (is_bare) {
        REQUIRE(recv(client->fd, bytes, sizeof bytes, 0) == (ssize_t)strlen(expected_reply));
        REQUIRE(memcmp(bytes, expected_reply, strlen(expected_reply)) == 0);
    } else {
        REQUIRE(redisBufferRead(client) == 0 && redisGetReplyFromReader(client, &reply) == 0);
        check_reply(reply, "value");
    }
}

int main(int argc, char **argv)
{
    static struct epoll_event events[CLIENT_COUNT];
    const int poller = epoll_create1(0);

    is_bare = argc == 2 && strcmp(argv[1], "bare") == 0;
    connect_clients();
    for (uint32_t i = 0; i < CLIENT_COUNT; i++)
        REQUIRE(epoll_ctl(poller, EPOLL_CTL_ADD, clients[i]->fd,
                          &(struct epoll_event){.events = EPOLLIN, .data.u32 = i}) == 0);

    const double start = get_cpu_ns_per_request();

    for (uint32_t i = 0; i < CLIENT_COUNT; i++)
        send_request(i);
    for (int remaining_count = CLIENT_COUNT * REQUESTS_PER_CLIENT; remaining_count > 0;) {
        const int ready = epoll_wait(poller, events, CLIENT_COUNT, -1);

        for (int i = 0; i < ready; i++, remaining_count--) {
            const uint32_t client = events[i].data.u32;

            receive_reply(clients[client]);
            if (sent_counts[client] < REQUESTS_PER_CLIENT)
                send_request(client);
        }
    }
    bench_report(get_cpu_ns_per_request() - start);
}
