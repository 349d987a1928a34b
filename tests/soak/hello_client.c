/* The client for hello. It pipelines requests, and expects complete responses in order. */
#include "soak.h"

#include <stdio.h>

static const struct request_case {
    const char *request;
    int status;
    const char *body;
} request_cases[] = {
    {"GET /", 200, "Hello, World!\n"},
    {"HEAD /", 200, "Hello, World!\n"},
    {"GET /primes/100", 200, "25\n"},
    {"GET /primes/100000", 200, "9592\n"},
    {"GET /primes/many", 400, "N must be a number from 0 to 10000000\n"},
    {"GET /nowhere", 404, "404 Not Found\n"},
    {"PUT /", 405, "405 Method Not Allowed\n"},
};

/* Later requests are cheap GETs and HEADs, in a number that fills the socket buffers. */
constexpr size_t VARIED_REQUEST_COUNT = 40;
constexpr int BODY_BITS = 15;
constexpr size_t MAX_REQUEST_SIZE = 128 + (1 << BODY_BITS);

struct pipeline {
    struct connection connection;
    uint64_t key;
    size_t count;
    bool half_closes; /* otherwise the last request has "Connection: close" */
};

static const struct request_case *get_request_case(const struct pipeline *pipeline, size_t index)
{
    return &request_cases[get_random_below(&(uint64_t){pipeline->key + index},
                                           index < VARIED_REQUEST_COUNT ? COUNT(request_cases)
                                                                        : 2)];
}

/* Adds a body to a PUT that is not the last request, since the server must then discard it. */
static size_t format_request(char *text, const struct pipeline *pipeline, size_t index)
{
    const struct request_case *const request_case = get_request_case(pipeline, index);
    const bool closes = index == pipeline->count - 1 && !pipeline->half_closes;
    const size_t body = request_case->status == 405 && !closes
                            ? get_random_size(&(uint64_t){pipeline->key - index}, BODY_BITS)
                            : 0;
    const int head = sprintf(text, "%s HTTP/1.1\r\nHost: soak\r\nContent-Length: %zu\r\n%s\r\n",
                             request_case->request, body, closes ? "Connection: close\r\n" : "");

    memcpy(text + head, get_pattern(pipeline->key, index), body);
    return (size_t)head + body;
}

static void *send_requests(void *arg)
{
    struct pipeline *const pipeline = arg;
    char batch[2 * MAX_REQUEST_SIZE];

    for (size_t index = 0; index < pipeline->count;) {
        const size_t batch_size = get_random_size(&pipeline->connection.seed, BODY_BITS);
        size_t size = 0;

        while (index < pipeline->count && size <= batch_size)
            size += format_request(batch + size, pipeline, index++);
        if (!send_bytes(&pipeline->connection, batch, size))
            return nullptr;
    }
    if (pipeline->half_closes)
        half_close_connection(&pipeline->connection);
    return nullptr;
}

static bool check_response(struct connection *connection, const struct request_case *request_case)
{
    const size_t size = strlen(request_case->body);
    struct response response;
    char body[64];

    if (!read_head(&response, connection, request_case->status, "text/plain"))
        return false;
    REQUIRE(response.remaining_size == size, "%s: Content-Length is %zu, expected %zu",
            request_case->request, response.remaining_size, size);
    if (request_case->request[0] == 'H')
        return true;
    if (read_body(&response, body, size) < 0)
        return false;
    check_bytes(body, request_case->body, size, 0);
    return true;
}

bool run_hello_session(uint64_t seed)
{
    struct pipeline pipeline = {.key = seed};

    pipeline.count = 1 + get_random_size(&seed, is_one_in(&seed, 4) ? 16 : 6);
    pipeline.half_closes = is_one_in(&seed, 2);
    if (open_connection(&pipeline.connection, seed, soak.exhaustion_epoch)) {
        pipeline.connection.is_pipelined = pipeline.count > 1;

        st_thread_t sender = spawn(send_requests, &pipeline);
        size_t response_count = 0;

        while (response_count < pipeline.count &&
               check_response(&pipeline.connection, get_request_case(&pipeline, response_count)))
            response_count++;
        if (response_count == pipeline.count)
            expect_connection_eof(&pipeline.connection);
        join(sender);
    }
    return close_connection(&pipeline.connection);
}
