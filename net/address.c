/* Parsing, resolving (getaddrinfo) and formatting of addresses. */
#include "address.h"

#include "core/runtime.h"
#include "error_message.h"
#include "flow/flow_internal.h"
#include "st_flow.h"

#include <arpa/inet.h>
#include <net/if.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

#define WHITESPACE " \t\r\n\v\f"
#define DIGITS "0123456789"

constexpr size_t MAX_HOST_LENGTH = 254; /* a DNS name with its trailing dot */
constexpr size_t MAX_ADDRESS_LENGTH = MAX_HOST_LENGTH + sizeof "[]:65535" - 1;

/* For type-safe access to the `storage` of a st_address. */
union any_sockaddr {
    struct sockaddr any;
    struct sockaddr_in in;
    struct sockaddr_in6 in6;
    struct sockaddr_un un;
    struct sockaddr_storage storage;
};

static void store_address(struct st_address *address, const void *sockaddr, size_t size)
{
    *address = (struct st_address){.size = (socklen_t)size};
    memcpy(&address->storage, sockaddr, size);
    st__unmap_ipv4(address);
}

/* ---- Parsing ---- */

static bool is_path(const char *text)
{
    return *text == '/' || *text == '@' || strncmp(text, "./", 2) == 0 ||
           strncmp(text, "../", 3) == 0;
}

static int parse_path(const char *path, struct st_address *address)
{
    struct sockaddr_un un = {.sun_family = AF_UNIX};
    const size_t length = strlen(path);
    const bool is_abstract = *path == '@';

    if (length >= sizeof un.sun_path)
        return st__fail_with_message(EINVAL,
                                     "Unix socket path length %zu exceeds the maximum of %zu",
                                     length, sizeof un.sun_path - 1);
    if (is_abstract && length == 1)
        return st__fail_with_message(EINVAL, "the abstract socket name after '@' is empty");
    memcpy(un.sun_path + is_abstract, path + is_abstract, length - is_abstract);
    store_address(address, &un, offsetof(struct sockaddr_un, sun_path) + length + !is_abstract);
    return 1;
}

static int parse_port(const char *text)
{
    const long port = *text && !text[strspn(text, DIGITS)] ? strtol(text, nullptr, 10) : -1;

    if (port < 0 || port > UINT16_MAX)
        return st__fail_with_message(EINVAL, "the port must be a number from 0 to 65535, not '%s'",
                                     text);
    return (int)port;
}

/* Returns the index of the interface whose name or number is `zone`, or 0. */
static uint32_t parse_zone(const char *zone)
{
    const unsigned long long index =
        zone[strspn(zone, DIGITS)] ? if_nametoindex(zone) : strtoull(zone, nullptr, 10);

    return index <= INT32_MAX ? (uint32_t)index : 0;
}

/* Parses a numeric `host`. Returns 1, 0 if it may be a host name, or -1. */
static int parse_numeric_host(char *host, bool is_bracketed, struct st_address *address)
{
    struct sockaddr_in in = {.sin_family = AF_INET};
    struct sockaddr_in6 in6 = {.sin6_family = AF_INET6};

    if (inet_pton(AF_INET, host, &in.sin_addr) == 1) {
        store_address(address, &in, sizeof in);
        return 1;
    }
    /* getaddrinfo(3) reads 10.1 as 10.0.0.1 and 010.0.0.1 as 8.0.0.1, and accepts hexadecimal. */
    if (*host && (!host[strspn(host, DIGITS ".")] || inet_aton(host, &in.sin_addr)))
        return st__fail_with_message(EINVAL, "'%s' is not an IPv4 address", host);
    if (!is_bracketed && !strchr(host, ':'))
        return 0;

    char *const zone = strchr(host, '%');

    if (zone)
        *zone = '\0';
    if (inet_pton(AF_INET6, host, &in6.sin6_addr) != 1)
        return st__fail_with_message(EINVAL, "'%s' is not an IPv6 address", host);
    if (zone && (in6.sin6_scope_id = parse_zone(zone + 1)) == 0)
        return st__fail_with_message(EINVAL, "unknown network interface '%s'", zone + 1);

    /* The kernel ignores the zone of any other address, and reports it without one. */
    if (!IN6_IS_ADDR_LINKLOCAL(&in6.sin6_addr) && !IN6_IS_ADDR_MULTICAST(&in6.sin6_addr))
        in6.sin6_scope_id = 0;
    store_address(address, &in6, sizeof in6);
    return 1;
}

/* Splits `text` in place, points `*host` at the host, and returns the port, or -1. */
static int split_host_port(char *text, char **host, enum st__resolve_mode mode)
{
    char *rest = strchr(text, ':');

    *host = text;
    if (strchr(text, '/'))
        return st__fail_with_message(
            EINVAL, "'%s' is neither HOST:PORT nor a path that starts with / or ./", text);
    if (text[strcspn(text, WHITESPACE)])
        return st__fail_with_message(EINVAL, "'%s' contains whitespace", text);
    if (*text == '[') {
        rest = strchr(text, ']');
        if (!rest || (rest[1] && rest[1] != ':'))
            return st__fail_with_message(EINVAL, "'%s' is not [HOST]:PORT, such as [::1]:80", text);
        if (rest[1] || mode == ST__RESOLVE_LOOKUP)
            *rest = '\0';
        rest = rest[1] ? rest + 1 : nullptr;
        ++*host;
    } else if (strpbrk(text, "[]") || (rest && strchr(rest + 1, ':'))) {
        if (mode != ST__RESOLVE_LOOKUP || strpbrk(text, "[]"))
            return st__fail_with_message(
                EINVAL, "'%s' is not HOST:PORT; IPv6 is written as [::1]:80", text);
        rest = nullptr;
    }
    if (rest) {
        *rest = '\0';
        return parse_port(rest + 1);
    }
    if (mode == ST__RESOLVE_LOOKUP)
        return 0;
    if (!text[strspn(text, DIGITS)])
        return st__fail_with_message(EINVAL,
                                     "'%s' is not HOST:PORT; a port alone is written as :80", text);
    return st__fail_with_message(EINVAL, "'%s' is not HOST:PORT: it has no port", text);
}

/* ---- Name resolution ---- */

constexpr int NO_ADDRESS_IN_FAMILY = -9; /* EAI_ADDRFAMILY, which not every libc names */

/* Heap-allocated, so that a caller that times out can abandon it to the pool thread. */
struct lookup {
    struct addrinfo *results;
    int status;
    char host[];
};

static void run_lookup(void *arg)
{
    /* Without AI_ADDRCONFIG, which hides localhost on a machine that has no other interface. */
    static const struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct lookup *const lookup = arg;

    lookup->status =
        st__correct_lookup_status(getaddrinfo(lookup->host, nullptr, &hints, &lookup->results));
}

static void free_lookup(void *arg)
{
    struct lookup *const lookup = arg;

    if (lookup->status == 0)
        freeaddrinfo(lookup->results);
    free(lookup);
}

/* Appends `result` to the `count` addresses unless it is a duplicate. Returns the new count. */
static int add_unique_address(const struct addrinfo *result, struct st_address *addresses,
                              int count)
{
    store_address(&addresses[count], result->ai_addr, result->ai_addrlen);
    for (int i = 0; i < count; i++)
        if (memcmp(&addresses[i].storage, &addresses[count].storage, sizeof addresses->storage) ==
            0)
            return count;
    return count + 1;
}

/* Stores up to `max_count` of `results` in the order for `mode`, and returns their number. */
static int sort_results(const struct addrinfo *results, enum st__resolve_mode mode,
                        struct st_address *addresses, int max_count)
{
    const int preferred_family = mode >= ST__RESOLVE_UDP_PEER ? AF_INET : results->ai_family;
    const struct addrinfo *next[2] = {results, results}; /* preferred, and other, family */
    int count = 0;

    for (int group = 0; count < max_count && (next[0] || next[1]);) {
        const struct addrinfo *const result = next[group];

        if (!result) {
            group = !group;
            continue;
        }
        next[group] = result->ai_next;
        if (mode == ST__RESOLVE_LOOKUP ? group : group != (result->ai_family != preferred_family))
            continue;
        count = add_unique_address(result, addresses, count);
        if (mode == ST__RESOLVE_CONNECT)
            group = !group;
    }
    return count;
}

/* Maps a failure of getaddrinfo(3) to errno. Only EAI_AGAIN is temporary. */
static int fail_with_lookup_status(int status, const char *host)
{
    if (status == EAI_MEMORY || (status == EAI_SYSTEM && errno != 0))
        return st__fail(status == EAI_MEMORY ? ENOMEM : errno);
    if (status == EAI_AGAIN)
        return st__fail_with_message(EAGAIN, "temporary failure in name resolution for '%s'", host);
    if (status == EAI_NONAME)
        return st__fail_with_message(ENXIO, "no host is named '%s'", host);
    if (status == EAI_NODATA || status == NO_ADDRESS_IN_FAMILY)
        return st__fail_with_message(ENXIO, "host '%s' has no IPv4 or IPv6 address", host);
    return st__fail_with_message(EIO, "getaddrinfo failed for host '%s': %s", host,
                                 gai_strerror(status));
}

static int resolve_name(const char *host, enum st__resolve_mode mode, struct st_address *addresses,
                        int max_count, st_utime_t timeout)
{
    const size_t size = strlen(host) + 1;
    struct lookup *const lookup = malloc(sizeof *lookup + size);

    if (!lookup)
        return -1;
    lookup->status = EAI_AGAIN;
    memcpy(lookup->host, host, size);
    if (st_offload("lookup", run_lookup, lookup, free_lookup, timeout) < 0)
        return -1;

    const int count = lookup->status == 0
                          ? sort_results(lookup->results, mode, addresses, max_count)
                          : fail_with_lookup_status(lookup->status, host);

    free_lookup(lookup);
    return count;
}

/* Stores the wildcard or loopback addresses. The IPv4 wildcard is for a kernel without IPv6. */
static int resolve_empty_host(enum st__resolve_mode mode, struct st_address *addresses,
                              int max_count)
{
    const bool is_wildcard = mode == ST__RESOLVE_BIND;
    const struct sockaddr_in6 in6 = {AF_INET6,
                                     .sin6_addr = is_wildcard ? in6addr_any : in6addr_loopback};
    const struct sockaddr_in in = {AF_INET, .sin_addr = {is_wildcard ? 0 : htonl(INADDR_LOOPBACK)}};
    const bool ipv4_first = mode == ST__RESOLVE_UDP_PEER || max_count == 1;

    store_address(&addresses[!ipv4_first], &in, sizeof in);
    if (max_count == 1)
        return 1;
    store_address(&addresses[ipv4_first], &in6, sizeof in6);
    return 2;
}

/* Returns the number of addresses, whose ports are left 0. */
static int resolve_host(char *host, bool is_bracketed, enum st__resolve_mode mode,
                        struct st_address *addresses, int max_count, st_utime_t timeout)
{
    const int count = parse_numeric_host(host, is_bracketed, addresses);

    if (count != 0)
        return count;
    return *host ? resolve_name(host, mode, addresses, max_count, timeout)
                 : resolve_empty_host(mode, addresses, max_count);
}

int st__resolve(const char *text, enum st__resolve_mode mode, struct st_address *addresses,
                int count, st_utime_t timeout)
{
    char copy[MAX_ADDRESS_LENGTH + 1], *host;

    if (!st__vp)
        return st__fail(EPERM);
    if (!text || !addresses || count < 1)
        return st__fail(EINVAL);
    text += strspn(text, WHITESPACE);

    size_t length = strlen(text);

    while (length > 0 && strchr(WHITESPACE, text[length - 1]))
        length--;
    if (length == 0 || length > MAX_ADDRESS_LENGTH)
        return st__fail_with_message(EINVAL, "the address is %s", length ? "too long" : "empty");
    memcpy(copy, text, length);
    copy[length] = '\0';
    if (is_path(copy))
        return parse_path(copy, addresses);

    const int port = split_host_port(copy, &host, mode);

    count = port < 0 ? -1 : resolve_host(host, host != copy, mode, addresses, count, timeout);

    /* sin_port and sin6_port have the same offset. */
    for (int i = 0; i < count; i++)
        memcpy((char *)&addresses[i].storage + offsetof(struct sockaddr_in, sin_port),
               &(in_port_t){htons((in_port_t)port)}, sizeof(in_port_t));
    return count;
}

int st_resolve(const char *address, struct st_address *addresses, int count, st_utime_t timeout)
{
    return st__resolve(address, ST__RESOLVE_LOOKUP, addresses, count, timeout);
}

static in_port_t get_port(const struct st_address *address)
{
    return (union any_sockaddr){.storage = address->storage}.in.sin_port;
}

bool st__is_self_connected(int osfd, const struct st_address *destination)
{
    struct st_address local = {.size = sizeof local.storage}, peer = local;

    return destination->storage.ss_family != AF_UNIX &&
           getsockname(osfd, (struct sockaddr *)&local.storage, &local.size) == 0 &&
           get_port(&local) == get_port(destination) &&
           getpeername(osfd, (struct sockaddr *)&peer.storage, &peer.size) == 0 &&
           memcmp(&local.storage, &peer.storage, local.size) == 0;
}

/* ---- Formatting ---- */

void st__unmap_ipv4(struct st_address *address)
{
    struct sockaddr_in6 in6;

    memcpy(&in6, &address->storage, sizeof in6);
    if (in6.sin6_family != AF_INET6 || !IN6_IS_ADDR_V4MAPPED(&in6.sin6_addr))
        return;

    struct sockaddr_in in = {.sin_family = AF_INET, .sin_port = in6.sin6_port};

    memcpy(&in.sin_addr, &in6.sin6_addr.s6_addr[12], sizeof in.sin_addr);
    memset(&address->storage, 0, sizeof in6);
    memcpy(&address->storage, &in, sizeof in);
    address->size = sizeof in;
}

static char *format_path(const struct sockaddr_un *un, size_t size, char *text)
{
    const size_t start = offsetof(struct sockaddr_un, sun_path);
    const size_t length = size <= start ? 0 : (size < sizeof *un ? size : sizeof *un) - start;
    const bool is_abstract = length == 0 || un->sun_path[0] == '\0';

    snprintf(text, ST_ADDRESS_TEXT_SIZE, "%s%.*s", is_abstract ? "@" : "",
             length ? (int)length - is_abstract : 0, un->sun_path + is_abstract);
    return text;
}

char *st_address_text(const struct st_address *address, char text[ST_ADDRESS_TEXT_SIZE])
{
    char host[INET6_ADDRSTRLEN + IF_NAMESIZE + 1];

    if (!address || !text)
        return st__fail_null(EINVAL);

    struct st_address unmapped = *address;

    st__unmap_ipv4(&unmapped);

    const union any_sockaddr as = {.storage = unmapped.storage};

    if (as.any.sa_family == AF_UNIX)
        return format_path(&as.un, unmapped.size, text);
    if (getnameinfo(&as.any, unmapped.size, host, sizeof host, nullptr, 0, NI_NUMERICHOST) != 0)
        return st__fail_null(EAFNOSUPPORT);

    const unsigned port = ntohs(as.in.sin_port);

    if (port == 0)
        snprintf(text, ST_ADDRESS_TEXT_SIZE, "%s", host);
    else
        snprintf(text, ST_ADDRESS_TEXT_SIZE, strchr(host, ':') ? "[%s]:%u" : "%s:%u", host, port);
    return text;
}

static char *format_socket_address(const struct _st_netfd *fd, bool peer, char *text)
{
    struct st_address address = {.size = sizeof address.storage};
    struct sockaddr *const sockaddr = (struct sockaddr *)&address.storage;

    if (st__netfd_check(fd) < 0 || (peer ? getpeername(fd->osfd, sockaddr, &address.size)
                                         : getsockname(fd->osfd, sockaddr, &address.size)) < 0)
        return st__fail_null(errno);
    return st_address_text(&address, text);
}

char *st_local_address(st_netfd_t fd, char text[ST_ADDRESS_TEXT_SIZE])
{
    return format_socket_address(fd, false, text);
}

char *st_peer_address(st_netfd_t fd, char text[ST_ADDRESS_TEXT_SIZE])
{
    return format_socket_address(fd, true, text);
}
