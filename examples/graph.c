/*
 * A graph of four tasks: a timer, two concurrent fetches, and a computation on their results that
 * runs on the thread pool so that it does not block the VP.
 *
 *              +--> low  --+
 *     timer ---|           |---> primes
 *              +--> high --+
 */
#include "example.h"

#include <st_flow.h>

static const char usage[] =
    "usage: graph [-t MILLISECONDS] [LOW HIGH]\n"
    "Waits, fetches two numbers concurrently, and counts the primes from LOW to HIGH\n"
    "(1 and 1000000) on another OS thread.\n"
    "  -t  the timeout of the whole graph (10000)\n";

constexpr st_utime_t DELAY_US = SECOND / 10;

/* Keeps the square of a trial divisor within int. */
constexpr long MAX_NUMBER = 999'999'999;

/* Simulates a request to another server. */
struct fetch {
    const char *name, *reply;
    int number;
};

static struct fetch low = {.name = "low", .reply = "1"};
static struct fetch high = {.name = "high", .reply = "1000000"};

/* Owned by the offloaded job, so that the job can be abandoned on a timeout. */
struct prime_range {
    int from, to, prime_count;
};

static int run_timer(void *)
{
    if (st_usleep(DELAY_US) < 0)
        return -1;
    return puts("timer: done");
}

static int fetch_number(void *arg)
{
    struct fetch *const request = arg;
    char *end;

    printf("%s: fetching\n", request->name);
    if (st_usleep(DELAY_US) < 0)
        return -1;

    const long number = strtol(request->reply, &end, 10);

    if (end == request->reply || end[strspn(end, " \t\r\n")] != '\0' || number < -MAX_NUMBER ||
        number > MAX_NUMBER) {
        errno = EBADMSG;
        return -1;
    }
    request->number = (int)number;
    return printf("%s: %d\n", request->name, request->number);
}

static void count_primes(void *arg)
{
    struct prime_range *const range = arg;

    for (int n = range->from > 2 ? range->from : 2; n <= range->to; n++) {
        int divisor = 2;

        while (divisor * divisor <= n && n % divisor != 0)
            divisor++;
        range->prime_count += divisor * divisor > n;
    }
}

static int offload_count(void *)
{
    struct prime_range *const range = malloc(sizeof *range);

    if (!range)
        return -1;
    *range = (struct prime_range){low.number, high.number, 0};
    if (st_offload("primes", count_primes, range, free, ST_UTIME_NO_TIMEOUT) < 0)
        return -1;
    printf("primes: %d\n", range->prime_count);
    free(range);
    return 0;
}

int main(int argc, char **argv)
{
    enum { TIMER, LOW, HIGH, PRIMES, NODE_COUNT };
    static const char *const names[NODE_COUNT] = {"timer", "low", "high", "primes"};
    st_utime_t timeout = 10 * SECOND;

    while (get_next_option(argc, argv, "t:h", usage) != -1)
        timeout = (st_utime_t)parse_number("-t", optarg, 1, 86400000) * 1000;
    if (argc - optind == 2) {
        low.reply = argv[optind];
        high.reply = argv[optind + 1];
    } else if (argc != optind) {
        errx(EXIT_USAGE, "give both LOW and HIGH, or neither");
    }

    st_graph_t graph = st_init() == 0 ? st_graph_new(0, 0) : nullptr;

    if (!graph || st_graph_node(graph, run_timer, nullptr) != TIMER ||
        st_graph_node(graph, fetch_number, &low) != LOW ||
        st_graph_node(graph, fetch_number, &high) != HIGH ||
        st_graph_node(graph, offload_count, nullptr) != PRIMES ||
        st_graph_edge(graph, TIMER, LOW) < 0 || st_graph_edge(graph, TIMER, HIGH) < 0 ||
        st_graph_edge(graph, LOW, PRIMES) < 0 || st_graph_edge(graph, HIGH, PRIMES) < 0)
        err(EXIT_FAILURE, "cannot build the graph");

    const int result = st_graph_run(graph, timeout);

    if (result < 0)
        warn("failed");
    for (int node = 0; node < NODE_COUNT; node++)
        if (st_graph_result(graph, node) < 0)
            warn("%s", names[node]);
    st_graph_destroy(graph);
    return result < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
