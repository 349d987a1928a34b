/* Fuzzes a connection's input. The response must not depend on how the input is split. */
#include "../fuzz/fuzz.h"
#include "fixture.h"

/* The first input byte selects a prefix, so that the fuzzer quickly reaches deep parser states. */
static const char *const prefixes[] = {
    "",
    "GET /show/",
    "GET /show/ HTTP/1.1\r\nHost: h\r\n",
    "GET /file HTTP/1.1\r\nHost: h\r\n",
    "POST /whole HTTP/1.1\r\nHost: h\r\n",
    "POST /whole HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n",
    "POST /echo HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n",
    "POST /ignore HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n",
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct st_http_limits limits = {
        .line_size = 200, .head_size = 600, .body_size = 1500};
    static st_site_t site;

    if (!site) {
        site = create_test_site(&limits);
        CHECK_EQ(st_site_route(site, nullptr, "/file", send_file,
                               AS_POINTER(create_memory_file("0123456789"))),
                 0);
    }
    if (size == 0)
        return 0;

    const char *const prefix = prefixes[data[0] % COUNT(prefixes)];
    const size_t input_size = strlen(prefix) + size - 1;
    char *const input = malloc(input_size + 1);

    CHECK(input);
    memcpy(stpcpy(input, prefix), data + 1, size - 1);

    char *const unsplit_response = serve_input(site, input, input_size, 0);
    char *const split_response = serve_input(site, input, input_size, 1 + data[0]);

    if (strcmp(unsplit_response, split_response) != 0)
        FAIL("the response was '%s', but when split '%s'", unsplit_response, split_response);
    CHECK(!*unsplit_response || strncmp(unsplit_response, "HTTP/1.1 ", strlen("HTTP/1.1 ")) == 0);
    free(split_response);
    free(unsplit_response);
    free(input);
    return 0;
}
