/* Fuzzes the parsers of DNS names, host addresses and ALPN lists. */
#include "../../tls/name_parser.h"
#include "../fuzz/fuzz.h"

#include <stdio.h>
#include <strings.h>

/* OpenSSL treats '*' and a leading dot as wildcards, so `host` must have neither. */
static void check_name(const char *host)
{
    const size_t length = strlen(host);

    CHECK(length > 0 && length < ST__HOST_SIZE);
    CHECK_EQ(strspn(host, "abcdefghijklmnopqrstuvwxyz0123456789-_."), length);
    CHECK(host[0] != '.' && host[length - 1] != '.' && !strstr(host, ".."));
}

/* A name that is truncated, for example at a NUL, would match a different host. */
static void check_normalization(const char *name, size_t size)
{
    char host[ST__HOST_SIZE];

    if (!st__normalize_host(host, name, size)) {
        CHECK(!*host);
        return;
    }
    check_name(host);
    CHECK_EQ(strlen(host), size - (name[size - 1] == '.'));
    CHECK_EQ(strncasecmp(host, name, strlen(host)), 0);
}

static void check_host_parsing(const char *text)
{
    char host[ST__HOST_SIZE], reparsed_host[ST__HOST_SIZE], address[2 * ST__HOST_SIZE];
    const enum st__host_kind kind = st__parse_host(host, text);

    if (kind == ST__HOST_INVALID)
        return;
    if (kind == ST__HOST_NAME)
        check_name(host);
    CHECK(strcasestr(text, host) || strcmp(host, "localhost") == 0);
    snprintf(address, sizeof address, strchr(host, ':') ? " [%s]:443\n" : " %s:443\n", host);
    CHECK_EQ(st__parse_host(reparsed_host, address), kind);
    CHECK_EQ(strcmp(reparsed_host, host), 0);
}

/* Each encoded name must equal its element of `list`, without surrounding whitespace. */
static void check_alpn_encoding(const char *list)
{
    static const char spaces[] = " \t\n\v\f\r";
    unsigned char *const encoded = malloc(strlen(list) + 1);

    CHECK(encoded);

    const ssize_t size = st__encode_alpn_protocols(encoded, list);

    for (ssize_t offset = 0; offset < size;) {
        const size_t length = encoded[offset++];

        list += strspn(list, spaces);
        CHECK(length > 0 && length <= strcspn(list, ",") &&
              !memcmp(encoded + offset, list, length));
        list += length + strspn(list + length, spaces);
        offset += (ssize_t)length;
        CHECK(offset == size || *list++ == ',');
    }
    CHECK(size < 0 || !*list);
    free(encoded);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *const text = strndup(size ? (const char *)data : "", size);

    CHECK(text);
    check_normalization((const char *)data, size);
    check_host_parsing(text);
    check_alpn_encoding(text);
    free(text);
    return 0;
}
