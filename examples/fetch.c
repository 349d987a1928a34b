/* Downloads URLs concurrently with libcurl's blocking interface. */
#include "in_order.h"

#include <curl/curl.h>

static const char usage[] =
    "usage: fetch [-p COUNT] [-r COUNT] [-t SECONDS] URL...\n"
    "Prints the bodies of HTTP and HTTPS URLs in the order given. Follows redirects.\n"
    "  -p  the number of concurrent downloads (16)\n"
    "  -r  retry this many times after a transient failure (2)\n"
    "  -t  the timeout of each attempt (60)\n";

static int max_retries = 2;
static long timeout_seconds = 60;

static bool is_transient_error(CURL *curl, CURLcode result)
{
    long status = 0;

    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    switch (result) {
    case CURLE_HTTP_RETURNED_ERROR:
        return status == 408 || status == 429 || status >= 500;
    case CURLE_COULDNT_CONNECT:
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_GOT_NOTHING:
    case CURLE_PARTIAL_FILE:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
        return true;
    default:
        return false;
    }
}

static bool fetch_url(char **url, FILE *body)
{
    char error[CURL_ERROR_SIZE];
    CURLcode result;
    CURL *curl = curl_easy_init();
    if (!curl)
        errx(EXIT_FAILURE, "cannot start libcurl");

    curl_easy_setopt(curl, CURLOPT_URL, *url);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, body);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, timeout_seconds);
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 20L);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L); /* required in a multithreaded program */
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");

    for (int attempt = 0; (result = curl_easy_perform(curl)) != CURLE_OK; attempt++) {
        if (attempt == max_retries || !is_transient_error(curl, result)) {
            warnx("%s: %s", *url, *error ? error : curl_easy_strerror(result));
            break;
        }
        st_usleep(SECOND / 10 << attempt);
        if (fseek(body, 0, SEEK_SET) < 0) /* a memory stream's size is its final position */
            break;
    }
    curl_easy_cleanup(curl);
    return result == CURLE_OK;
}

int main(int argc, char **argv)
{
    int max_concurrency = 16;

    for (int option; (option = get_next_option(argc, argv, "p:r:t:h", usage)) != -1;) {
        if (option == 'p')
            max_concurrency = parse_number("-p", optarg, 1, 10000);
        else if (option == 'r')
            max_retries = parse_number("-r", optarg, 0, 10);
        else
            timeout_seconds = parse_number("-t", optarg, 1, 86400);
    }
    if (optind == argc)
        errx(EXIT_USAGE, "give at least one URL");
    if (curl_global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        errx(EXIT_FAILURE, "cannot start libcurl");

    init_with_hooks();
    return run_in_order(fetch_url, argv + optind, argc - optind, 1, max_concurrency);
}
