/*
 * A mock resolver for lookup_test, as a shared library that follows the hooks in the search order.
 * Like glibc's, it blocks in a system call that is not hooked. It maps N.test to 127.0.0.N, and
 * sends no DNS query.
 */
#include "mock_resolver.h"

#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */

static int release_fd = -1;

void set_resolver_release_fd(int fd)
{
    release_fd = fd;
}

static void wait_for_release(void)
{
    if (release_fd >= 0)
        syscall(SYS_read, release_fd, &(char){0}, 1);
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found)
{
    typeof(getaddrinfo) *const next_getaddrinfo =
        (typeof(next_getaddrinfo))dlsym(RTLD_NEXT, "getaddrinfo");
    struct addrinfo numeric = hints ? *hints : (struct addrinfo){0};
    char text[32];

    numeric.ai_flags |= AI_NUMERICHOST;
    if (name && strstr(name, ".test")) {
        wait_for_release();
        snprintf(text, sizeof text, "127.0.0.%d", (int)strtol(name, nullptr, 10));
        name = text;
    }
    return next_getaddrinfo(name, service, &numeric, found);
}

int getnameinfo(const struct sockaddr *address, socklen_t address_size, char *host,
                socklen_t host_size, char *service, socklen_t service_size, int flags)
{
    const struct sockaddr_in *const in = (const struct sockaddr_in *)address;

    (void)address_size, (void)flags;
    wait_for_release();
    snprintf(service, service_size, "%d", ntohs(in->sin_port));
    return snprintf(host, host_size, "%u.test", ntohl(in->sin_addr.s_addr) % 256) < (int)host_size
               ? 0
               : EAI_OVERFLOW;
}

static int fill_hostent(int number, struct hostent *entry, char *buffer, size_t buffer_size,
                        struct hostent **found, int *host_error)
{
    struct answer {
        char *addresses[2], *aliases[2];
        struct in_addr address;
        char name[16], alias[ALIAS_SIZE];
    } *const answer = (struct answer *)buffer;

    *found = nullptr;
    *host_error = buffer_size < sizeof *answer ? NETDB_INTERNAL : HOST_NOT_FOUND;
    if (buffer_size < sizeof *answer)
        return errno = ERANGE;
    wait_for_release();
    if (number == 0)
        return 0;
    *answer = (struct answer){.addresses = {(char *)&answer->address},
                              .aliases = {answer->alias},
                              .address = {htonl(0x7f000000 + (uint32_t)number)}};
    snprintf(answer->name, sizeof answer->name, "%u.test", (uint8_t)number);
    memset(answer->alias, 'a', ALIAS_SIZE - 1);
    *entry = (struct hostent){answer->name, answer->aliases, AF_INET, 4, answer->addresses};
    *found = entry;
    return 0;
}

int gethostbyname2_r(const char *name, int family, struct hostent *entry, char *buffer,
                     size_t buffer_size, struct hostent **found, int *host_error)
{
    return fill_hostent(family == AF_INET ? (int)strtol(name, nullptr, 10) : 0, entry, buffer,
                        buffer_size, found, host_error);
}

int gethostbyaddr_r(const void *address, socklen_t size, int family, struct hostent *entry,
                    char *buffer, size_t buffer_size, struct hostent **found, int *host_error)
{
    (void)family;
    return fill_hostent(((const uint8_t *)address)[size - 1], entry, buffer, buffer_size, found,
                        host_error);
}

/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
