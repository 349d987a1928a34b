/*
 * A server that injects the faults that a client cannot cause. POST /FAULT/SEED echoes the body
 * through a task group, a channel and the thread pool, and injects FAULT at a random point:
 *
 *     cancel, timeout, interrupt, exit    abort the request
 *     fork                                a child process briefly holds all descriptors
 *     child                               the body is piped through cat(1)
 *
 * On SIGHUP it forks a child that destroys the inherited runtime and initializes a new one.
 */
#include "../../examples/example.h"

#include <st_flow.h>
#include <st_http.h>
#include <sys/wait.h>

#define REQUIRE(condition) ((condition) ? (void)0 : err(EXIT_FAILURE, "%s", #condition))

static const char usage[] = "usage: chaos_server [-j N] [-d SECONDS] [HOST:PORT]\n";

struct block {
    ssize_t size; /* 0 at EOF */
    char bytes[20000];
};

struct request {
    st_http_t http;
    const char *fault;
    unsigned seed;
    int steps_left; /* until the fault is injected */
    st_group_t group;
    st_chan_t blocks;
    st_stream_t to_cat, from_cat;
    st_thread_t tasks[2]; /* nullptr unless running */
    bool is_complete;
};

static bool has_fault(const struct request *request, const char *fault)
{
    return strcmp(request->fault, fault) == 0;
}

/* Returns a number below 2^bits, whose bit length is roughly uniform. */
static int get_random_size(struct request *request, int bits)
{
    const int bound = 2 << rand_r(&request->seed) % bits;

    return rand_r(&request->seed) % bound;
}

/* Waits for `child` to exit with 0. If the thread is cancelled, the wait blocks the VP. */
static void wait_for_child(pid_t child)
{
    int status;

    while (child > 0 && waitpid(child, &status, st_usleep(1000) == 0 ? WNOHANG : 0) <= 0)
        continue;
    REQUIRE(child < 0 || status == 0);
}

/* Called between the operations of a task. Always returns true, for use in && chains. */
static bool inject_fault_if_due(struct request *request)
{
    if (request->steps_left-- != 0)
        return true;
    if (has_fault(request, "cancel")) {
        st_group_cancel(request->group);
    } else if (has_fault(request, "interrupt")) {
        st_thread_t target = request->tasks[get_random_size(request, 1)];

        if (target)
            st_thread_interrupt(target);
    } else if (has_fault(request, "fork")) {
        const pid_t child = fork();

        if (child == 0) {
            usleep(get_random_size(request, 14));
            _exit(EXIT_SUCCESS);
        }
        wait_for_child(child);
    }
    return true;
}

/* ---- Tasks: the reader inverts each block, and the writer inverts it back ---- */

static void invert_block(void *arg)
{
    struct block *const block = arg;

    for (ssize_t i = 0; i < block->size; i++)
        block->bytes[i] = (char)~block->bytes[i];
}

static bool send_block(struct request *request, const struct block *block)
{
    if (!request->to_cat)
        return st_chan_send(request->blocks, block, ST_UTIME_NO_TIMEOUT) == 0;
    return st_stream_write(request->to_cat, block, sizeof *block, ST_UTIME_NO_TIMEOUT) >= 0 &&
           st_stream_flush(request->to_cat, ST_UTIME_NO_TIMEOUT) == 0;
}

static bool receive_block(struct request *request, struct block *block)
{
    if (!request->from_cat)
        return st_chan_recv(request->blocks, block, ST_UTIME_NO_TIMEOUT) == 0;
    return st_stream_read_exactly(request->from_cat, block, sizeof *block, ST_UTIME_NO_TIMEOUT) > 0;
}

static int read_blocks(void *arg)
{
    struct request *const request = arg;
    struct block block = {.size = 1};
    bool is_ok = true;

    request->tasks[0] = st_thread_self();
    while (is_ok && block.size > 0)
        is_ok = inject_fault_if_due(request) &&
                (block.size = st_http_read(request->http, block.bytes, sizeof block.bytes,
                                           ST_UTIME_NO_TIMEOUT)) >= 0 &&
                inject_fault_if_due(request) &&
                st_offload("in", invert_block, &block, nullptr, ST_UTIME_NO_TIMEOUT) == 0 &&
                inject_fault_if_due(request) && send_block(request, &block);
    request->tasks[0] = nullptr;
    return is_ok ? 0 : -1;
}

/* The offloaded job is abandoned if the task is cancelled, so it owns a copy of `block`. */
static bool restore_and_write(struct request *request, const struct block *block)
{
    struct block *const copy = malloc(sizeof *copy);

    if (!copy || st_offload("out", invert_block, memcpy(copy, block, sizeof *copy), free,
                            ST_UTIME_NO_TIMEOUT) < 0)
        return false;

    const bool sent =
        inject_fault_if_due(request) &&
        st_http_write(request->http, copy->bytes, (size_t)copy->size, ST_UTIME_NO_TIMEOUT) >= 0 &&
        inject_fault_if_due(request) && st_http_flush(request->http, ST_UTIME_NO_TIMEOUT) == 0;

    free(copy);
    return sent;
}

static int write_blocks(void *arg)
{
    struct request *const request = arg;
    struct block block = {.size = 1};
    bool is_ok = true;

    request->tasks[1] = st_thread_self();
    while (is_ok && block.size > 0)
        is_ok = inject_fault_if_due(request) && receive_block(request, &block) &&
                restore_and_write(request, &block);
    request->tasks[1] = nullptr;
    request->is_complete = is_ok;
    return is_ok ? 0 : -1;
}

/* ---- The handler ---- */

static void run_tasks(struct request *request)
{
    const st_utime_t timeout = has_fault(request, "timeout")
                                   ? (st_utime_t)get_random_size(request, 15)
                                   : ST_UTIME_NO_TIMEOUT;

    request->blocks = st_chan_new(sizeof(struct block), get_random_size(request, 2),
                                  get_random_size(request, 1) * ST_CHAN_SHARED);
    request->group = st_group_new(0, 0, timeout);
    if (request->blocks && request->group &&
        st_group_spawn(request->group, read_blocks, request, ST_UTIME_NO_TIMEOUT) == 0 &&
        st_group_spawn(request->group, write_blocks, request, ST_UTIME_NO_TIMEOUT) == 0) {
        if (has_fault(request, "exit"))
            st_usleep(get_random_size(request, 15));
        else
            st_group_wait(request->group, ST_UTIME_NO_TIMEOUT);
    }
    REQUIRE(!request->group || st_group_destroy(request->group) == 0);
    REQUIRE(!request->blocks || st_chan_destroy(request->blocks) == 0);
}

static int echo_body(st_http_t http, void *)
{
    struct request request = {.http = http,
                              .fault = st_http_param(http, "fault"),
                              .seed = (unsigned)strtoull(st_http_param(http, "seed"), nullptr, 10)};
    st_child_t cat = nullptr;

    request.steps_left = get_random_size(&request, 7);
    if (has_fault(&request, "child") &&
        !(cat = st_child_start((const char *[]){"cat", nullptr}, nullptr, &request.to_cat,
                               &request.from_cat, nullptr)))
        return -1;
    if (st_http_begin(http, 200, "application/octet-stream", ST_UNLIMITED) == 0)
        run_tasks(&request);
    if (cat) {
        REQUIRE(st_child_destroy(cat) == 0);
        st_stream_close(request.to_cat, ST_UTIME_NO_WAIT);
        st_stream_close(request.from_cat, ST_UTIME_NO_WAIT);
    }
    if (has_fault(&request, "exit"))
        st_thread_exit(nullptr);
    return request.is_complete ? 0 : -1;
}

/* ---- The process ---- */

/*
 * Runs in a forked child, and must not affect the parent's connections. Under resource exhaustion
 * it may fail, but not crash.
 */
static void reinitialize_in_child(st_server_t server, st_signals_t signals)
{
    static struct block block = {.size = 1};

    st_destroy();
    st_server_stop(server, ST_UTIME_NO_WAIT);
    st_signals_destroy(signals);
    if (st_init() == 0 &&
        st_offload(nullptr, invert_block, &block, nullptr, ST_UTIME_NO_TIMEOUT) == 0)
        REQUIRE(block.bytes[0] != 0 && st_usleep(1000) == 0);
    _exit(EXIT_SUCCESS);
}

int main(int argc, char **argv)
{
    st_site_t site = st_site_new(&(struct st_http_limits){.body_size = ST_UNLIMITED});
    struct st_server_options options = {
        .handler = st_http_serve, .arg = site, .on_error = log_accept_error};
    st_utime_t drain_time = 0;

    for (int option; (option = get_next_option(argc, argv, "j:d:h", usage)) != -1;) {
        if (option == 'j')
            options.vps = parse_number("-j", optarg, 1, 1024);
        else
            drain_time = parse_number("-d", optarg, 0, 86400) * SECOND;
    }
    REQUIRE(st_site_route(site, "POST", "/{fault}/{seed}", echo_body, nullptr) == 0 &&
            st_init() == 0);

    st_signals_t signals = st_signals_new((const int[]){SIGTERM, SIGINT, SIGHUP}, 3);
    st_server_t server = st_server_start(listen_on(get_address_argument(argc, argv), 0), &options);

    REQUIRE(signals && server);
    while (st_signals_wait(signals, ST_UTIME_NO_TIMEOUT) == SIGHUP) {
        const pid_t child = fork();

        if (child == 0)
            reinitialize_in_child(server, signals);
        wait_for_child(child);
    }
    REQUIRE(st_server_stop(server, drain_time) >= 0);
    st_signals_destroy(signals);
    st_site_destroy(site);
    return EXIT_SUCCESS;
}
