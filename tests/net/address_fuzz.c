/* Fuzzes address parsing, with a mock resolver that knows no names. */
#include "../fuzz/fuzz.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <st_net.h>

/* Numeric addresses and malformed names must not reach the resolver. */
int getaddrinfo(const char *name, const char *, const struct addrinfo *, struct addrinfo **)
{
    CHECK(*name && !strpbrk(name, ":[]/ \t\r\n") && !inet_aton(name, &(struct in_addr){0}));
    return EAI_NONAME;
}

static void check_error_message(void)
{
    const char *const message = st_error_text();

    CHECK((errno == EINVAL || errno == ENXIO) && strcmp(message, strerror(errno)) != 0);
    for (const char *next = message; *next; next++)
        CHECK((unsigned char)*next >= ' ' && *next != '\x7f');
}

static void check_round_trip(const struct st_address *address)
{
    char text[ST_ADDRESS_TEXT_SIZE];
    struct st_address reparsed;

    CHECK(st_address_text(address, text));
    CHECK_EQ(st_resolve(text, &reparsed, 1, TEST_TIMEOUT_US), 1);
    CHECK(reparsed.size == address->size &&
          !memcmp(&reparsed.storage, &address->storage, reparsed.size));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *const text = strndup(size ? (const char *)data : "", size);
    struct st_address addresses[2];

    CHECK(text);

    const int count = st_resolve(text, addresses, COUNT(addresses), TEST_TIMEOUT_US);

    if (count < 1)
        check_error_message();
    for (int i = 0; i < count; i++)
        check_round_trip(&addresses[i]);
    free(text);
    return 0;
}
