/* Parsing and normalization of host names and ALPN lists, independent of the locale. */
#include "name_parser.h"

#include <arpa/inet.h>
#include <limits.h>
#include <string.h>

static bool is_space(char c)
{
    return c == ' ' || (c >= '\t' && c <= '\r');
}

/* Advances *text past leading whitespace, and returns its length without trailing whitespace. */
static size_t trim_whitespace(const char **text, size_t length)
{
    for (; length > 0 && is_space(**text); length--)
        ++*text;
    while (length > 0 && is_space((*text)[length - 1]))
        length--;
    return length;
}

/* No label may be empty: to OpenSSL, a name that starts with a dot matches every subdomain. */
bool st__normalize_host(char host[ST__HOST_SIZE], const char *name, size_t length)
{
    if (length > 0 && name[length - 1] == '.')
        length--;

    bool is_valid = length > 0 && length < ST__HOST_SIZE;

    for (size_t i = 0; is_valid && i < length; i++) {
        const char c = (char)(name[i] >= 'A' && name[i] <= 'Z' ? name[i] - 'A' + 'a' : name[i]);

        host[i] = c;
        if (c == '.')
            is_valid = i > 0 && i < length - 1 && name[i - 1] != '.';
        else
            is_valid = (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '-' || c == '_';
    }
    host[is_valid ? length : 0] = '\0';
    return is_valid;
}

static bool is_ip_address(int family, const char *host)
{
    struct in6_addr address;

    return inet_pton(family, host, &address) == 1;
}

/* Drops the zone ID ("%eth0"), which certificates do not contain. */
static enum st__host_kind parse_ipv6(char host[ST__HOST_SIZE], const char *text, size_t length)
{
    const char *const zone = memchr(text, '%', length);

    if (zone)
        length = (size_t)(zone - text);
    if (length >= ST__HOST_SIZE)
        return ST__HOST_INVALID;
    memcpy(host, text, length);
    host[length] = '\0';
    return is_ip_address(AF_INET6, host) ? ST__HOST_IP_ADDRESS : ST__HOST_INVALID;
}

/* Returns the length of `text` without a trailing ":port". */
static size_t get_length_without_port(const char *text, size_t length)
{
    size_t port_offset = length;

    while (port_offset > 0 && text[port_offset - 1] >= '0' && text[port_offset - 1] <= '9')
        port_offset--;
    return port_offset > 0 && port_offset < length && text[port_offset - 1] == ':' ? port_offset - 1
                                                                                   : length;
}

enum st__host_kind st__parse_host(char host[ST__HOST_SIZE], const char *text)
{
    const size_t total_length = trim_whitespace(&text, strlen(text)),
                 length = get_length_without_port(text, total_length);

    if (length >= 2 && text[0] == '[' && text[length - 1] == ']')
        return parse_ipv6(host, text + 1, length - 2);
    if (memchr(text, ':', length))
        return parse_ipv6(host, text, total_length);
    if (length == 0 && total_length > 0)
        return st__parse_host(host, "localhost");
    if (!st__normalize_host(host, text, length))
        return ST__HOST_INVALID;
    return is_ip_address(AF_INET, host) ? ST__HOST_IP_ADDRESS : ST__HOST_NAME;
}

ssize_t st__encode_alpn_protocols(unsigned char *encoded, const char *list)
{
    unsigned char *end = encoded;

    for (const char *next = list; *list; next++) {
        const char *name = next;

        next += strcspn(next, ",");

        const size_t length = trim_whitespace(&name, (size_t)(next - name));

        if (length == 0 || length > UCHAR_MAX)
            return -1;
        *end++ = (unsigned char)length;
        end = mempcpy(end, name, length);
        if (!*next)
            break;
    }
    return end - encoded;
}
