/* Parsing and normalization of host names and ALPN protocol lists. */
#ifndef ST_NAME_PARSER_H
#define ST_NAME_PARSER_H

#include <sys/types.h>

constexpr size_t ST__HOST_SIZE = 254; /* the longest name in DNS, and a NUL */

/* Copies `name` in lower case, without a trailing dot. If invalid, stores "" and returns false. */
bool st__normalize_host(char host[ST__HOST_SIZE], const char *name, size_t length);

enum st__host_kind { ST__HOST_INVALID, ST__HOST_NAME, ST__HOST_IP_ADDRESS };

/* Extracts the host from `text`, an address as for st_dial() whose port is optional. */
enum st__host_kind st__parse_host(char host[ST__HOST_SIZE], const char *text);

/*
 * Encodes the comma-separated `list` in ALPN wire format: each name follows a length byte.
 * `encoded` needs strlen(list) + 1 bytes. Returns the size, or -1 if a name is empty or over 255
 * bytes.
 */
ssize_t st__encode_alpn_protocols(unsigned char *encoded, const char *list);

#endif
