/* An HTTP server. One route replies immediately, and one computes on the thread pool. */
#include "example.h"

#include <st_flow.h>
#include <st_http.h>

static const char usage[] =
    "usage: hello [-j VPS] [HOST:PORT]\n"
    "Answers GET / with a greeting, and GET /primes/N with how many primes are below N.\n"
    "Listens on " DEFAULT_ADDRESS " by default.\n"
    "  -j  serve on this many OS threads (1)\n";

constexpr int MAX_SIEVE_LIMIT = 10'000'000; /* the sieve uses a byte for each number */

static int handle_hello(st_http_t http, void *)
{
    static const char greeting[] = "Hello, World!\n";

    return st_http_reply(http, 200, "text/plain", greeting, sizeof greeting - 1);
}

struct sieve {
    long limit, prime_count; /* `prime_count` is -1 if allocation failed */
};

static void count_primes(void *arg)
{
    struct sieve *sieve = arg;
    char *composite = calloc(sieve->limit + 1, 1);

    sieve->prime_count = composite ? 0 : -1;
    for (long number = 2; composite && number < sieve->limit; number++) {
        if (composite[number])
            continue;
        sieve->prime_count++;
        for (long multiple = number * number; multiple < sieve->limit; multiple += number)
            composite[multiple] = 1;
    }
    free(composite);
}

static int handle_primes(st_http_t http, void *)
{
    char *end, text[64];
    struct sieve sieve = {.limit = strtol(st_http_param(http, "below"), &end, 10)};

    if (*end || sieve.limit < 0 || sieve.limit > MAX_SIEVE_LIMIT) {
        const int size = sprintf(text, "N must be a number from 0 to %d\n", MAX_SIEVE_LIMIT);

        return st_http_reply(http, 400, "text/plain", text, size);
    }
    if (st_offload("primes", count_primes, &sieve, nullptr, 10 * SECOND) < 0 ||
        sieve.prime_count < 0)
        return st_http_reply(http, 503, nullptr, nullptr, 0);
    return st_http_reply(http, 200, "text/plain", text, sprintf(text, "%ld\n", sieve.prime_count));
}

int main(int argc, char **argv)
{
    st_site_t site = st_site_new(nullptr);
    struct st_server_options options = {
        .handler = st_http_serve, .arg = site, .on_error = log_accept_error};

    while (get_next_option(argc, argv, "j:h", usage) != -1)
        options.vps = parse_number("-j", optarg, 1, 1024);
    if (!site || st_site_route(site, "GET", "/", handle_hello, nullptr) < 0 ||
        st_site_route(site, "GET", "/primes/{below}", handle_primes, nullptr) < 0 || st_init() < 0)
        errx(EXIT_FAILURE, "cannot start: %s", st_error_text());

    st_signals_t signals = catch_stop_signals();
    st_netfd_t listener =
        listen_on(get_address_argument(argc, argv), options.vps > 1 ? ST_REUSEPORT : 0);

    stop_on_signal(st_server_start(listener, &options), signals, 5 * SECOND);
    st_site_destroy(site);
    return EXIT_SUCCESS;
}
