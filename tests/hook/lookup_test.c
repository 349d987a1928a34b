/* Hooked name lookups, against a mock resolver that blocks until the test releases it. */
#include "hooked.h"
#include "mock_resolver.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <sys/resource.h>

static struct fd_pair release_pipe;

static void block_resolver(void)
{
    release_pipe = open_pipe_fds();
    set_resolver_release_fd(release_pipe.local);
}

static int get_host_number(const struct hostent *entry)
{
    CHECK(entry && entry->h_length == 4 && !entry->h_addr_list[1]);
    CHECK(strlen(entry->h_aliases[0]) == ALIAS_SIZE - 1 && !entry->h_aliases[1]);
    CHECK_EQ((int)strtol(entry->h_name, nullptr, 10), entry->h_addr_list[0][3]);
    return (int)strtol(entry->h_name, nullptr, 10);
}

enum variant { ADDRINFO, NAMEINFO, BYNAME, BYNAME2, BYADDR, BYNAME_R, BYADDR_R, VARIANT_COUNT };

/* Resolves host 1 + variant by the call that `arg` selects. Returns encode_result(host number). */
static void *resolve_host(void *arg)
{
    const int variant = (int)(intptr_t)arg;
    const struct sockaddr_in in = {AF_INET, htons(80),
                                   .sin_addr = {htonl(INADDR_LOOPBACK + variant)}};
    char name[32], port[8], buffer[2 * ALIAS_SIZE];
    struct hostent entry, *found = nullptr;
    struct addrinfo *list;
    int number, error;

    snprintf(name, sizeof name, "%d.test", 1 + variant);
    switch (variant) {
    case ADDRINFO:
        if (getaddrinfo(name, "80", nullptr, &list) == EAI_SYSTEM)
            return encode_result(-1);
        CHECK_EQ(((struct sockaddr_in *)list->ai_addr)->sin_port, htons(80));
        number = (uint8_t)ntohl(((struct sockaddr_in *)list->ai_addr)->sin_addr.s_addr);
        freeaddrinfo(list);
        return encode_result(number);
    case NAMEINFO:
        *name = '\0';
        if (getnameinfo((void *)&in, sizeof in, name, sizeof name, port, sizeof port, 0) != 0)
            return encode_result(-1);
        CHECK_EQ((int)strtol(port, nullptr, 10), 80);
        return encode_result((int)strtol(name, nullptr, 10));
    case BYNAME:
        found = gethostbyname(name);
        break;
    case BYNAME2:
        found = gethostbyname2(name, AF_INET);
        break;
    case BYADDR:
        found = gethostbyaddr(&in.sin_addr, 4, AF_INET);
        break;
    case BYNAME_R:
        gethostbyname_r(name, &entry, buffer + 1, sizeof buffer - 1, &found, &error);
        break;
    default:
        gethostbyaddr_r(&in.sin_addr, 4, AF_INET, &entry, buffer, sizeof buffer, &found, &error);
    }
    return encode_result(found ? get_host_number(found) : -1);
}

HOOKED_TEST(lookups_park_and_run_concurrently)
{
    st_thread_t threads[VARIANT_COUNT];

    block_resolver();
    for (int variant = 0; variant < VARIANT_COUNT; variant++)
        threads[variant] = spawn_and_run(resolve_host, AS_POINTER(variant));
    close(release_pipe.peer);
    for (int variant = 0; variant < VARIANT_COUNT; variant++)
        CHECK_EQ(join(threads[variant]), 1 + variant);
}

HOOKED_TEST(each_thread_has_its_own_gethostbyname_result)
{
    CHECK_EQ(get_host_number(gethostbyname("8.test")), 8);

    const struct hostent *const own_result = gethostbyname("9.test");

    CHECK_EQ(join(spawn(resolve_host, AS_POINTER(BYNAME))), 1 + BYNAME);
    CHECK_EQ(get_host_number(own_result), 9);
}

static int resolve_until_cancelled(void *variant)
{
    CHECK_EQ(resolve_host(variant), -ECANCELED);
    append_trace('c');
    return 0;
}

HOOKED_TEST(a_cancelled_thread_abandons_its_lookup)
{
    block_resolver();
    for (int variant = 0; variant < VARIANT_COUNT; variant++) {
        cancel_when_parked(resolve_until_cancelled, AS_POINTER(variant));
        CHECK_TRACE("c");
    }
    close(release_pipe.peer);
    CHECK_EQ(resolve_host(AS_POINTER(ADDRINFO)), 1);
}

HOOKED_TEST(failures_are_those_of_the_resolver)
{
    const struct sockaddr_in in = {.sin_family = AF_INET};
    struct hostent entry, *found;
    struct addrinfo *list;
    char buffer[64];
    int error;

    CHECK_EQ(getaddrinfo("unknown.invalid", nullptr, nullptr, &list), EAI_NONAME);
    CHECK_EQ(getnameinfo((void *)&in, sizeof in, buffer, 2, nullptr, 0, 0), EAI_OVERFLOW);
    CHECK(!gethostbyname("0.test") && h_errno == HOST_NOT_FOUND);
    CHECK_EQ(gethostbyname_r("0.test", &entry, buffer, sizeof buffer, &found, &error), 0);
    CHECK(!found && error == HOST_NOT_FOUND);
    CHECK_EQ(gethostbyname_r("1.test", &entry, buffer, sizeof buffer, &found, &error), ERANGE);
    CHECK(!found && error == NETDB_INTERNAL);
}

HOOKED_TEST(a_lookup_at_the_descriptor_limit_fails_with_emfile)
{
    struct hostent entry, *found;
    struct addrinfo *list;
    struct rlimit limit;
    char buffer[64];
    int error;

    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
    /* The first iteration fails to create the VP's eventfd, and the second in the resolver. */
    for (int i = 0; i < 2; i++) {
        CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}), 0);
        CHECK_ERROR(getaddrinfo("unknown.invalid", nullptr, nullptr, &list), EAI_SYSTEM, EMFILE);
        CHECK_NULL(gethostbyname("0.test"), EMFILE);
        CHECK_EQ(h_errno, NETDB_INTERNAL);
        CHECK_EQ(gethostbyname_r("0.test", &entry, buffer, sizeof buffer, &found, &error), EMFILE);
        CHECK(!found && error == NETDB_INTERNAL);
        CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
        CHECK_EQ(getaddrinfo("unknown.invalid", nullptr, nullptr, &list), EAI_NONAME);
    }
}

HOOKED_TEST(a_numeric_address_starts_no_os_thread)
{
    const int initial_thread_count = count_os_threads();
    struct addrinfo *list;

    CHECK_EQ(getaddrinfo("127.0.0.1", "80", nullptr, &list), 0);
    freeaddrinfo(list);
    CHECK_EQ(count_os_threads(), initial_thread_count);
}

static int return_success(void *unused)
{
    return unused != nullptr;
}

HOOKED_TEST(replacing_a_gethostbyname_result_preserves_other_cleanups)
{
    CHECK_EQ(get_host_number(gethostbyname("1.test")), 1);

    st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

    CHECK_EQ(get_host_number(gethostbyname("2.test")), 2);
    CHECK_EQ(st_group_spawn(group, return_success, nullptr, ST_UTIME_NO_TIMEOUT), 0);
    CHECK_EQ(st_group_destroy(group), 0);
}
