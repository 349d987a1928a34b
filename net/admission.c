/*
 * Admission control. A measurement of the process's limits grants credits, and each accept spends
 * one. So only a server that is close to a limit makes system calls here for each connection.
 */
#include "admission.h"

#include "core/runtime.h"

#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>

/* How long a change of a limit, or a descriptor that is opened elsewhere, can go unnoticed. */
constexpr st_utime_t CREDIT_LIFETIME_US = 10'000;
constexpr long MAX_CREDIT_COUNT = 256;

/* Each credit stands for this many times a connection's share, in case handlers exceed that. */
constexpr long CREDIT_SAFETY_FACTOR = 4;

/* For what the process opens on demand: the offload pool's eventfd, the resolver's files, logs. */
constexpr long SHARED_DESCRIPTOR_COUNT = 16;
constexpr long DESCRIPTOR_SAMPLE_COUNT = 256;

/*
 * The default reserve stops growing at the larger of this count and this fraction of the limit.
 * Of many connections few open a descriptor at once, and a full reserve would halve the capacity.
 */
constexpr long DEFAULT_RESERVE_CAP_COUNT = 512;
constexpr long DEFAULT_RESERVE_CAP_DIVISOR = 32;

constexpr size_t CONNECTION_HEAP_SIZE = 64 << 10; /* two stream buffers and a TLS session */
constexpr size_t MIN_SHARED_MEMORY_SIZE = 256 << 10;
constexpr size_t MAX_SHARED_MEMORY_SIZE = 32 << 20; /* stacks of the offload pool, large buffers */
constexpr size_t STACK_GROWTH_SIZE = 256 << 20;     /* the most that a stack pool maps at once */

/* Sums over all accept loops, each as of its last measurement or lower. */
static atomic_long total_connection_count, total_default_count, total_reserved_descriptor_count;

/* The kernel allocates the lowest free number, so the headroom is the numbers from this one up. */
static atomic_long first_reserved_descriptor;

static long get_minimum(long a, long b)
{
    return a < b ? a : b;
}

static void publish_counts(struct st__admission *admission, int connection_count)
{
    const bool is_default = admission->descriptor_reserve == ST__DEFAULT_DESCRIPTOR_RESERVE;
    const long default_count = is_default ? connection_count : 0;
    const long descriptor_count =
        is_default ? 0 : (long)connection_count * admission->descriptor_reserve;

    total_connection_count += connection_count - admission->published_connection_count;
    total_reserved_descriptor_count += descriptor_count - admission->published_descriptor_count;
    total_default_count += default_count - admission->published_default_count;
    admission->published_default_count = default_count;
    admission->published_connection_count = connection_count;
    admission->published_descriptor_count = descriptor_count;
}

static rlim_t get_soft_limit(int resource)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};

    getrlimit(resource, &limit);
    return limit.rlim_cur;
}

/* ---- Descriptors ---- */

/*
 * Polls evenly spaced numbers below `limit` and counts POLLNVAL. This needs neither /proc nor a
 * free descriptor, takes constant time, and is exact up to DESCRIPTOR_SAMPLE_COUNT.
 */
static long estimate_free_descriptors(long limit)
{
    const long sample_count = get_minimum(limit, DESCRIPTOR_SAMPLE_COUNT);
    struct pollfd samples[DESCRIPTOR_SAMPLE_COUNT];
    long free_count = 0;

    for (long i = 0; i < sample_count; i++)
        samples[i] = (struct pollfd){.fd = (int)(limit - 1 - i * limit / sample_count)};
    if (sample_count == 0 || st__libc.poll(samples, (nfds_t)sample_count, 0) <= 0)
        return 0;
    for (long i = 0; i < sample_count; i++)
        free_count += samples[i].revents == POLLNVAL;
    return free_count * limit / sample_count;
}

/* Returns how many descriptors must stay free for the connections of the whole process. */
static long get_descriptor_headroom(long limit)
{
    const long fraction = limit / DEFAULT_RESERVE_CAP_DIVISOR;
    const long cap = fraction > DEFAULT_RESERVE_CAP_COUNT ? fraction : DEFAULT_RESERVE_CAP_COUNT;

    return get_minimum(total_default_count, cap) + total_reserved_descriptor_count +
           get_minimum(SHARED_DESCRIPTOR_COUNT, limit / 4);
}

/* Returns how many connections the free descriptors allow before the next measurement. */
static long get_descriptor_credits(const struct st__admission *admission, int connection_count)
{
    const long limit = (long)get_soft_limit(RLIMIT_NOFILE);
    const long free_count = estimate_free_descriptors(limit);
    const long share = admission->descriptor_reserve == ST__DEFAULT_DESCRIPTOR_RESERVE
                           ? 2
                           : 1L + admission->descriptor_reserve;
    const long sampling_error = limit / DESCRIPTOR_SAMPLE_COUNT;
    const long headroom = get_descriptor_headroom(limit);
    const long spare_count = free_count - sampling_error - headroom;

    first_reserved_descriptor = limit - headroom;
    if (spare_count >= share)
        return 1 + spare_count / (share * CREDIT_SAFETY_FACTOR * admission->vp_count);

    /* A loop without connections may use the headroom, or a busier server could starve it. */
    return connection_count == 0 && free_count >= share;
}

/* ---- Memory ---- */

/* The mapping counts towards RLIMIT_AS and RLIMIT_DATA, and its pages are never touched. */
static bool hold_memory(struct st__admission *admission, size_t size)
{
    void *const memory = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

    admission->held_memory = memory == MAP_FAILED ? nullptr : memory;
    admission->held_size = size;
    return admission->held_memory;
}

/*
 * Returns how many connections the memory limits allow before the next measurement. A stack pool
 * grows by as much as the limits allow, so the headroom stays mapped while the thread is created.
 */
static long get_memory_credits(struct st__admission *admission, int connection_count)
{
    const rlim_t address_limit = get_soft_limit(RLIMIT_AS);
    const rlim_t data_limit = get_soft_limit(RLIMIT_DATA);
    const rlim_t limit = address_limit < data_limit ? address_limit : data_limit;

    admission->has_memory_limit = limit != RLIM_INFINITY;
    if (!admission->has_memory_limit)
        return MAX_CREDIT_COUNT;

    const size_t headroom = (size_t)get_minimum((long)(limit / 4), MAX_SHARED_MEMORY_SIZE) +
                            (size_t)(total_connection_count + 1) * CONNECTION_HEAP_SIZE;
    const size_t share = admission->stack_size + CONNECTION_HEAP_SIZE;

    if (hold_memory(admission, headroom + 2 * STACK_GROWTH_SIZE * (size_t)admission->vp_count)) {
        st__admission_end(admission);
        return 1 + (long)(STACK_GROWTH_SIZE / (share * CREDIT_SAFETY_FACTOR));
    }
    return hold_memory(admission, headroom) ||
           (connection_count == 0 && hold_memory(admission, MIN_SHARED_MEMORY_SIZE));
}

/* ---- Credits ---- */

ST__SLOW static int measure_headroom(struct st__admission *admission, int connection_count)
{
    publish_counts(admission, connection_count);
    admission->credit_count = 0;
    admission->measured_at = st_utime_last_clock();

    const long descriptor_credits = get_descriptor_credits(admission, connection_count);

    if (descriptor_credits == 0)
        return st__fail(EMFILE);

    const long memory_credits = get_memory_credits(admission, connection_count);

    if (memory_credits == 0)
        return st__fail(ENOMEM);
    admission->credit_count =
        (int)get_minimum(get_minimum(descriptor_credits, memory_credits), MAX_CREDIT_COUNT);
    return 0;
}

int st__admission_begin(struct st__admission *admission, int connection_count)
{
    if ((admission->credit_count == 0 ||
         st_utime_last_clock() - admission->measured_at > CREDIT_LIFETIME_US) &&
        measure_headroom(admission, connection_count) < 0)
        return -1;
    admission->credit_count--;
    return 0;
}

void st__admission_end(struct st__admission *admission)
{
    if (admission->held_memory)
        munmap(admission->held_memory, admission->held_size);
    admission->held_memory = nullptr;
}

void st__admission_release(struct st__admission *admission, int connection_count)
{
    if (connection_count < admission->published_connection_count)
        publish_counts(admission, connection_count);
}

bool st__admission_has_connections(void)
{
    return total_connection_count > 0;
}

bool st__admission_is_reserved(int osfd)
{
    return st__admission_has_connections() && osfd >= first_reserved_descriptor;
}
