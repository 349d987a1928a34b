/*
 * Hooks for DNS and other name lookups. glibc's resolver makes internal system calls that cannot be
 * hooked, so the whole lookup runs on the offload thread pool. A job owns copies of its arguments,
 * so that a cancelled thread can abandon it.
 */
#include "retry.h"

#include "flow/flow_internal.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

ST__DEFINE_LINK_ANCHOR(lookup);

/* Enough for a typical struct hostent. The buffer doubles on ERANGE. */
constexpr size_t INITIAL_HOST_BUFFER_SIZE = 1024;

/*
 * Runs `run(job)` on the pool. Returns 0 with the job's errno, or -1 having given `job` to
 * `release`.
 */
static int offload_lookup(void (*run)(void *job), void *job, void (*release)(void *job))
{
    static const struct st__wait_type lookup_wait = {.name = "lookup", .abort_mask = ST__CANCEL};

    if (st__offload("lookup", run, job, release, &lookup_wait, ST_UTIME_NO_TIMEOUT) < 0)
        return st__fail_after_wait();
    return 0;
}

/* Returns true if `name` is nullptr or an IP address literal, which needs no resolver. */
static bool is_numeric_host(const char *name)
{
    struct in6_addr address;

    return !name || inet_pton(AF_INET, name, &address) == 1 ||
           inet_pton(AF_INET6, name, &address) == 1;
}

/* ---- getaddrinfo() ---- */

struct address_job {
    struct addrinfo hints, *found;
    bool has_hints;
    int result;
    const char *service; /* nullptr, or stored after `name` */
    char name[];
};

static void run_getaddrinfo(void *arg)
{
    struct address_job *const job = arg;

    job->result = NEXT(getaddrinfo)(job->name, job->service, job->has_hints ? &job->hints : nullptr,
                                    &job->found);
    job->result = st__correct_lookup_status(job->result);
}

static void free_address_job(void *arg)
{
    struct address_job *const job = arg;

    if (job->result == 0 && job->found)
        freeaddrinfo(job->found);
    free(job);
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found)
{
    if (!st__is_hooked() || is_numeric_host(name) || (hints && (hints->ai_flags & AI_NUMERICHOST)))
        return NEXT(getaddrinfo)(name, service, hints, found);

    const size_t name_size = strlen(name) + 1, service_size = service ? strlen(service) + 1 : 0;
    struct address_job *const job = calloc(1, sizeof *job + name_size + service_size);

    if (!job)
        return EAI_MEMORY;
    memcpy(job->name, name, name_size);
    if (service)
        job->service = memcpy(job->name + name_size, service, service_size);
    if (hints)
        job->hints = *hints;
    job->has_hints = hints != nullptr;
    if (offload_lookup(run_getaddrinfo, job, free_address_job) < 0)
        return EAI_SYSTEM;

    const int result = job->result;

    if (result == 0)
        *found = job->found;
    free(job);
    return result;
}

/* ---- getnameinfo() ---- */

struct name_job {
    struct sockaddr_storage address;
    socklen_t address_size, host_size, service_size;
    int flags, result;
    char host[NI_MAXHOST], service[NI_MAXHOST];
};

static void run_getnameinfo(void *arg)
{
    struct name_job *const job = arg;

    job->result = NEXT(getnameinfo)((struct sockaddr *)&job->address, job->address_size, job->host,
                                    job->host_size, job->service_size ? job->service : nullptr,
                                    job->service_size, job->flags);
    job->result = st__correct_lookup_status(job->result);
}

static socklen_t clamp_size(socklen_t size, socklen_t limit)
{
    return size < limit ? size : limit;
}

int getnameinfo(const struct sockaddr *address, socklen_t address_size, char *host,
                socklen_t host_size, char *service, socklen_t service_size, int flags)
{
    if (!st__is_hooked() || !address || !host || host_size == 0 || (flags & NI_NUMERICHOST))
        return NEXT(getnameinfo)(address, address_size, host, host_size, service, service_size,
                                 flags);

    struct name_job *const job = malloc(sizeof *job);

    if (!job)
        return EAI_MEMORY;
    *job = (struct name_job){
        .address_size = clamp_size(address_size, sizeof job->address),
        .host_size = clamp_size(host_size, sizeof job->host),
        .service_size = service ? clamp_size(service_size, sizeof job->service) : 0,
        .flags = flags,
    };
    memcpy(&job->address, address, job->address_size);
    if (offload_lookup(run_getnameinfo, job, free) < 0)
        return EAI_SYSTEM;

    const int result = job->result;

    if (result == 0) {
        memcpy(host, job->host, strlen(job->host) + 1);
        if (service && service_size > 0)
            memcpy(service, job->service, strlen(job->service) + 1);
    }
    free(job);
    return result;
}

/* ---- The gethostbyname() family ---- */

struct host_job {
    struct st__cleanup cleanup; /* registered while the job is a thread's last result */
    struct hostent entry, *found;
    char *buffer;
    int family, result, host_error;
    socklen_t address_size; /* 0 if `key` is a host name */
    alignas(struct in6_addr) char key[];
};

static void run_gethostby(void *arg)
{
    struct host_job *const job = arg;
    size_t size = INITIAL_HOST_BUFFER_SIZE;

    do {
        free(job->buffer);
        if (!(job->buffer = malloc(size))) {
            job->result = ENOMEM;
            job->host_error = NETDB_INTERNAL;
            return;
        }
        job->result =
            job->address_size
                ? NEXT(gethostbyaddr_r)(job->key, job->address_size, job->family, &job->entry,
                                        job->buffer, size, &job->found, &job->host_error)
                : NEXT(gethostbyname2_r)(job->key, job->family, &job->entry, job->buffer, size,
                                         &job->found, &job->host_error);
        size *= 2;
    } while (job->result == ERANGE);
    if (!job->found && st__detect_lookup_shortage()) {
        job->result = errno;
        job->host_error = NETDB_INTERNAL;
    }
}

static void free_host_job(void *arg)
{
    free(((struct host_job *)arg)->buffer);
    free(arg);
}

/* Returns the completed job, or nullptr with errno set. */
static struct host_job *offload_host_job(const void *key, socklen_t address_size, int family)
{
    const size_t key_size = address_size ? address_size : strlen(key) + 1;
    struct host_job *const job = calloc(1, sizeof *job + key_size);

    if (!job)
        return nullptr;
    job->family = family;
    job->address_size = address_size;
    memcpy(job->key, key, key_size);
    return offload_lookup(run_gethostby, job, free_host_job) < 0 ? nullptr : job;
}

static void free_thread_result(struct st__cleanup *cleanup)
{
    free_host_job(ST__CONTAINER_OF(cleanup, struct host_job, cleanup));
}

/* libc has one static result. This one is per thread, and valid until its next lookup or exit. */
static struct hostent *resolve_to_thread_result(const void *key, socklen_t address_size, int family)
{
    struct host_job *const job = offload_host_job(key, address_size, family);
    struct st__cleanup **const link = st__cleanup_find_link(
        st__get_thread_cleanups(st__get_current_thread()), free_thread_result);
    struct st__cleanup *const previous = *link;

    if (!job) {
        h_errno = NETDB_INTERNAL;
        return nullptr;
    }
    if (previous) {
        st__cleanup_remove(link, previous);
        free_thread_result(previous);
    }
    st__cleanup_push(link, &job->cleanup, free_thread_result);
    if (!job->found)
        h_errno = job->host_error;
    return job->found;
}

/* A bump allocator over the caller's buffer. */
struct arena {
    char *next;
    size_t free_size;
    bool is_exhausted;
};

static void *copy_to_arena(struct arena *arena, const void *bytes, size_t size, size_t alignment)
{
    const size_t padding = -(uintptr_t)arena->next % alignment;

    if (padding + size > arena->free_size) {
        arena->is_exhausted = true;
        return nullptr;
    }

    char *const start = memcpy(arena->next + padding, bytes, size);

    arena->next = start + size;
    arena->free_size -= padding + size;
    return start;
}

/* Copies a nullptr-terminated `list` of items of `size` bytes, or of strings if `size` is 0. */
static char **copy_list_to_arena(struct arena *arena, char *const *list, size_t size)
{
    size_t count = 0;

    while (list[count])
        count++;

    char **const copy = copy_to_arena(arena, list, (count + 1) * sizeof *list, alignof(char *));

    for (size_t i = 0; copy && i < count; i++)
        copy[i] = size ? copy_to_arena(arena, list[i], size, alignof(struct in6_addr))
                       : copy_to_arena(arena, list[i], strlen(list[i]) + 1, 1);
    return copy;
}

static int resolve_to_buffer(const void *key, socklen_t address_size, int family,
                             struct hostent *entry, struct arena arena, struct hostent **found,
                             int *host_error)
{
    struct host_job *const job = offload_host_job(key, address_size, family);

    *found = nullptr;
    *host_error = NETDB_INTERNAL;
    if (!job)
        return errno;

    int result = job->result;

    if (job->found) {
        *entry = job->entry;
        entry->h_addr_list =
            copy_list_to_arena(&arena, entry->h_addr_list, (size_t)entry->h_length);
        entry->h_aliases = copy_list_to_arena(&arena, entry->h_aliases, 0);
        entry->h_name = copy_to_arena(&arena, entry->h_name, strlen(entry->h_name) + 1, 1);
    }
    if (arena.is_exhausted) {
        result = errno = ERANGE;
    } else {
        *found = job->found ? entry : nullptr;
        *host_error = job->host_error;
    }
    free_host_job(job);
    return result;
}

struct hostent *gethostbyname(const char *name)
{
    return st__is_hooked() ? resolve_to_thread_result(name, 0, AF_INET) : NEXT(gethostbyname)(name);
}

struct hostent *gethostbyname2(const char *name, int family)
{
    return st__is_hooked() ? resolve_to_thread_result(name, 0, family)
                           : NEXT(gethostbyname2)(name, family);
}

struct hostent *gethostbyaddr(const void *address, socklen_t size, int family)
{
    if (!st__is_hooked() || size == 0)
        return NEXT(gethostbyaddr)(address, size, family);
    return resolve_to_thread_result(address, size, family);
}

int gethostbyname_r(const char *name, struct hostent *entry, char *buffer, size_t buffer_size,
                    struct hostent **found, int *host_error)
{
    if (!st__is_hooked() || is_numeric_host(name))
        return NEXT(gethostbyname_r)(name, entry, buffer, buffer_size, found, host_error);
    return gethostbyname2_r(name, AF_INET, entry, buffer, buffer_size, found, host_error);
}

int gethostbyname2_r(const char *name, int family, struct hostent *entry, char *buffer,
                     size_t buffer_size, struct hostent **found, int *host_error)
{
    if (!st__is_hooked() || is_numeric_host(name))
        return NEXT(gethostbyname2_r)(name, family, entry, buffer, buffer_size, found, host_error);
    return resolve_to_buffer(name, 0, family, entry, (struct arena){buffer, buffer_size, false},
                             found, host_error);
}

int gethostbyaddr_r(const void *address, socklen_t size, int family, struct hostent *entry,
                    char *buffer, size_t buffer_size, struct hostent **found, int *host_error)
{
    if (!st__is_hooked() || size == 0)
        return NEXT(gethostbyaddr_r)(address, size, family, entry, buffer, buffer_size, found,
                                     host_error);
    return resolve_to_buffer(address, size, family, entry,
                             (struct arena){buffer, buffer_size, false}, found, host_error);
}
