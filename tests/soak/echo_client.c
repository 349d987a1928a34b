/*
 * The client for echo and proxy. Both directions carry a pattern concurrently, and each ends with a
 * half-close.
 */
#include "soak.h"

#include <st_tls.h>

constexpr int SIZE_BITS = 23; /* up to 8 MiB, which exceeds the socket buffers */

struct payload {
    uint64_t key;
    size_t size;
};

struct transfer {
    struct connection connection;
    struct payload out, in;
    bool closes_last;        /* half-closes only after it has read EOF */
    bool detects_truncation; /* truncation must appear as an error, not EOF */
};

static struct payload make_random_payload(uint64_t *seed)
{
    const size_t size = get_random_size(seed, SIZE_BITS);

    return (struct payload){get_random_below(seed, UINT64_MAX), size};
}

static void *send_payload(void *arg)
{
    struct transfer *const transfer = arg;

    if (send_pattern(&transfer->connection, transfer->out.key, transfer->out.size) &&
        !transfer->closes_last)
        half_close_connection(&transfer->connection);
    return nullptr;
}

static void receive_payload(struct transfer *transfer)
{
    char block[MAX_BLOCK_SIZE];
    size_t offset = 0;
    ssize_t read_size;

    for (; (read_size = receive_bytes(&transfer->connection, block, sizeof block)) > 0;
         offset += (size_t)read_size) {
        REQUIRE(offset + (size_t)read_size <= transfer->in.size,
                "received more than the %zu bytes sent", transfer->in.size);
        check_bytes(block, get_pattern(transfer->in.key, offset), (size_t)read_size, offset);
    }
    if (read_size == 0 && offset < transfer->in.size) {
        REQUIRE(!transfer->detects_truncation || transfer->connection.has_failed || offset == 0,
                "EOF after %zu bytes of %zu", offset, transfer->in.size);
        fail_connection(&transfer->connection, "premature EOF");
    }
}

static void run_transfer(struct transfer *transfer)
{
    st_thread_t sender = spawn(send_payload, transfer);

    receive_payload(transfer);
    join(sender);
    if (transfer->closes_last && !transfer->connection.has_failed)
        half_close_connection(&transfer->connection);
}

bool run_echo_session(uint64_t seed)
{
    struct transfer transfer = {.out = make_random_payload(&seed)};

    transfer.in = transfer.out;
    if (open_connection(&transfer.connection, seed, soak.exhaustion_epoch))
        run_transfer(&transfer);
    return close_connection(&transfer.connection);
}

/* ---- Proxy sessions ---- */

enum side { CLIENT, BACKEND, NEITHER };

/* The client sends this first, so that the backend knows which data and failures to expect. */
struct plan {
    struct payload payloads[2];
    uint64_t seeds[2];
    unsigned exhaustion_epoch;
    enum side closes_last;
    uint64_t checksum;
};

static uint64_t compute_checksum(const struct plan *plan)
{
    uint64_t checksum = 0;

    for (size_t i = 0; i < offsetof(struct plan, checksum); i++)
        checksum = checksum * 257 + ((const unsigned char *)plan)[i];
    return checksum;
}

static void run_plan(struct transfer *transfer, const struct plan *plan, enum side side)
{
    const enum disconnect_mode peer_mode = get_disconnect_mode(plan->seeds[!side]);

    transfer->out = plan->payloads[side];
    transfer->in = plan->payloads[!side];
    transfer->closes_last = plan->closes_last == side;
    transfer->detects_truncation = peer_mode != DISCONNECT_HALF_CLOSE;
    transfer->connection.may_fail |= peer_mode != DISCONNECT_NEVER;
    run_transfer(transfer);
}

bool run_proxy_session(uint64_t seed)
{
    struct plan plan = {.exhaustion_epoch = soak.exhaustion_epoch,
                        .closes_last = (enum side)get_random_below(&seed, 3)};
    struct transfer transfer;

    for (enum side side = CLIENT; side <= BACKEND; side++) {
        plan.payloads[side] = make_random_payload(&seed);
        plan.seeds[side] = get_random_below(&seed, UINT64_MAX);
    }
    plan.checksum = compute_checksum(&plan);
    if (open_connection(&transfer.connection, plan.seeds[CLIENT], plan.exhaustion_epoch) &&
        send_bytes(&transfer.connection, &plan, sizeof plan))
        run_plan(&transfer, &plan, CLIENT);
    return close_connection(&transfer.connection);
}

/* The client checks any failure that occurs before the plan has arrived. */
void serve_as_backend(st_stream_t stream, void *)
{
    struct plan plan;
    struct transfer transfer;

    if ((soak.backend_tls && st_tls_accept(stream, soak.backend_tls, TEST_TIMEOUT_US) < 0) ||
        st_stream_read_exactly(stream, &plan, sizeof plan, TEST_TIMEOUT_US) <= 0) {
        st_stream_abort(stream);
        return;
    }
    REQUIRE(plan.checksum == compute_checksum(&plan),
            "the plan that the backend received has a wrong checksum");
    init_connection(&transfer.connection, stream, plan.seeds[BACKEND], plan.exhaustion_epoch);
    run_plan(&transfer, &plan, BACKEND);
}
