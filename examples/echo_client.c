/* A load generator for an echo server, with a thread for each connection. Verifies every reply. */
#include "example.h"

#include <stdint.h>

static const char usage[] =
    "usage: echo_client [-c CONNECTIONS] [-n REQUESTS] [HOST:PORT]\n"
    "Loads the echo server at HOST:PORT (" DEFAULT_ADDRESS "), and checks every reply.\n"
    "  -c  keep this many connections open (as the descriptor limit allows, up to 5000)\n"
    "  -n  send this many requests on each (40)\n";

constexpr int DEFAULT_CONNECTION_COUNT = 5000;
constexpr size_t MAX_REQUEST_SIZE = 512;
constexpr st_utime_t TIMEOUT_US = 60 * SECOND;

/* For the standard streams and the runtime, in this process and in the server. */
constexpr int RESERVED_FD_COUNT = 32;

struct client {
    st_stream_t stream;
    st_thread_t thread;
    uint64_t random_state; /* seeded with the client's index, so that requests differ */
};

static int request_count = 40;

static uint32_t get_next_random(struct client *client)
{
    client->random_state = client->random_state * 6364136223846793005U + 1442695040888963407U;
    return (uint32_t)(client->random_state >> 32);
}

static void run_round_trip(struct client *client)
{
    unsigned char request[MAX_REQUEST_SIZE], reply[MAX_REQUEST_SIZE];
    const size_t size = 1 + get_next_random(client) % MAX_REQUEST_SIZE;

    for (size_t i = 0; i < size; i++)
        request[i] = (unsigned char)get_next_random(client);
    if (st_stream_write(client->stream, request, size, TIMEOUT_US) < 0)
        err(EXIT_FAILURE, "cannot send");
    const ssize_t received = st_stream_read_exactly(client->stream, reply, size, TIMEOUT_US);
    if (received < 0)
        err(EXIT_FAILURE, "cannot receive");
    if (received == 0)
        errx(EXIT_FAILURE, "unexpected EOF from the server");
    if (memcmp(request, reply, size) != 0)
        errx(EXIT_FAILURE, "a reply differs from its request");
}

static void *send_requests(void *client)
{
    for (int i = 0; i < request_count; i++)
        run_round_trip(client);
    return nullptr;
}

/* The first round trip confirms that the server has accepted, so its backlog never overflows. */
static void connect_client(struct client *client, const char *server)
{
    client->stream = st_dial(server, TIMEOUT_US);
    if (!client->stream && errno == EMFILE)
        errx(EXIT_FAILURE, "cannot open another socket; the limit is %d", st_getfdlimit());
    if (!client->stream)
        errx(EXIT_FAILURE, "cannot connect: %s", st_error_text());
    run_round_trip(client);
}

static void close_client(struct client *client)
{
    char extra;

    if (st_stream_shutdown(client->stream, TIMEOUT_US) < 0 ||
        st_stream_read(client->stream, &extra, 1, TIMEOUT_US) != 0)
        errx(EXIT_FAILURE, "the server did not close cleanly after its last reply");
    st_stream_close(client->stream, TIMEOUT_US);
}

int main(int argc, char **argv)
{
    if (st_init() < 0)
        err(EXIT_FAILURE, "cannot start");
    int connection_count = st_getfdlimit() - RESERVED_FD_COUNT;
    connection_count = connection_count < 1                          ? 1
                       : connection_count < DEFAULT_CONNECTION_COUNT ? connection_count
                                                                     : DEFAULT_CONNECTION_COUNT;

    for (int option; (option = get_next_option(argc, argv, "c:n:h", usage)) != -1;) {
        if (option == 'c')
            connection_count = parse_number("-c", optarg, 1, 1000000);
        else
            request_count = parse_number("-n", optarg, 1, 1000000000);
    }

    const char *server = get_address_argument(argc, argv);
    struct client *clients = calloc((size_t)connection_count, sizeof *clients);
    if (!clients)
        err(EXIT_FAILURE, "cannot start");
    for (int i = 0; i < connection_count; i++) {
        clients[i].random_state = (uint64_t)i;
        connect_client(&clients[i], server);
    }

    const st_utime_t start = st_utime();
    for (int i = 0; i < connection_count; i++) {
        clients[i].thread = st_thread_create(send_requests, &clients[i], 1, 0);
        if (!clients[i].thread)
            err(EXIT_FAILURE, "cannot start a client");
    }
    for (int i = 0; i < connection_count; i++)
        st_thread_join(clients[i].thread, nullptr);
    const double seconds = (double)(st_utime() - start) / SECOND;

    for (int i = 0; i < connection_count; i++)
        close_client(&clients[i]);
    free(clients);

    const double requests = (double)connection_count * request_count;
    printf("connections:         %d\n", connection_count);
    printf("requests:            %.0f, every byte checked\n", requests);
    printf("requests per second: %.0f\n", requests / seconds);
    return EXIT_SUCCESS;
}
