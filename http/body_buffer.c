/*
 * The memory that st_http_read_all() reads a body into, and the limit on its total.
 *
 *   - A request reserves its maximum size in the reservation pool, in order of arrival. It then
 *     never waits, so the oldest uploads can always finish and partial ones cannot deadlock.
 *   - Until then it is in its VP's queue, and the growth pool is charged as its buffer doubles. So
 *     slow uploads that hold every reservation do not stop the others.
 *   - When that pool is full too it waits, and TCP flow control stops the client.
 *   - One waiting request on each VP may exceed the limit, so that a body larger than a pool can
 *     finish too.
 */
#include "exchange.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

constexpr size_t DEFAULT_LIMIT_SIZE = 256 << 20;

/* Not charged: any connection can hold a stream buffer of this size too. */
constexpr size_t INITIAL_CAPACITY_SIZE = ST__BUFFER_SIZE;

/* malloc() is faster than mmap() but can keep what is freed, so it serves only below this total. */
constexpr size_t MAX_HEAP_SIZE = 8 << 20;

/* A charge leaves this many times its size free, so large bodies cannot starve smaller ones. */
constexpr size_t HEADROOM_FACTOR = 8;

/* A waiter is woken only for a reservation, by its own VP, so it also retries at this interval. */
constexpr st_utime_t RETRY_INTERVAL_US = 500'000;

static thread_local struct {
    struct st__link requests; /* initialized on first use */
    st_http_t over_limit_request;
    uint64_t dequeue_count;
} queue;

size_t st__get_default_body_memory_limit(void)
{
    static const int resources[] = {RLIMIT_AS, RLIMIT_DATA};
    size_t size = DEFAULT_LIMIT_SIZE;
    struct rlimit limit;

    for (size_t i = 0; i < sizeof resources / sizeof *resources; i++)
        if (getrlimit(resources[i], &limit) == 0)
            size = st__min(size, limit.rlim_cur / 4);
    return size;
}

/* ---- The budget ---- */

static void remove_charge(st_http_t http)
{
    struct st__body_buffer *const buffer = &http->body_buffer;

    if (buffer->charged_size > 0)
        http->body_budget->charged_sizes[buffer->pool] -= buffer->charged_size;
    buffer->charged_size = 0;
}

/* Replaces the request's charge with `size` bytes of `pool`. Returns false if they do not fit. */
static bool try_charge(st_http_t http, enum st__body_pool pool, size_t size)
{
    struct st__body_buffer *const buffer = &http->body_buffer;
    const size_t pool_size = http->body_budget->limit / ST__BODY_POOL_COUNT;
    const size_t headroom =
        HEADROOM_FACTOR * st__min(size, pool_size / HEADROOM_FACTOR / HEADROOM_FACTOR);
    const size_t replaced_size = buffer->pool == pool ? buffer->charged_size : 0;
    atomic_size_t *const total = &http->body_budget->charged_sizes[pool];
    size_t old_total = *total;

    do {
        if (size > pool_size - headroom || old_total - replaced_size > pool_size - headroom - size)
            return false;
    } while (!atomic_compare_exchange_weak(total, &old_total, old_total - replaced_size + size));
    if (buffer->pool != pool)
        remove_charge(http);
    buffer->pool = pool;
    buffer->charged_size = size;
    return true;
}

static bool try_reserve(st_http_t http)
{
    return try_charge(http, ST__RESERVATION_POOL, http->body_buffer.maximum_capacity);
}

static void dequeue_request(struct st__body_buffer *buffer)
{
    if (!buffer->link.next)
        return;
    st__list_remove(&buffer->link);
    buffer->link.next = nullptr;
    queue.dequeue_count++;
}

static void admit_request(st_http_t http)
{
    dequeue_request(&http->body_buffer);
    if (http->body_buffer.waiter)
        st__wake(http->body_buffer.waiter);
}

static void admit_queued_requests(void)
{
    if (!queue.requests.next)
        return;
    ST__FOR_EACH (link, &queue.requests) {
        st_http_t http = ST__CONTAINER_OF(link, struct st_http, body_buffer.link);

        if (try_reserve(http))
            admit_request(http);
        else if (queue.over_limit_request)
            return;
        else if (http->body_buffer.waiter)
            admit_request(queue.over_limit_request = http);
    }
}

/* Returns true if the buffer may grow to `capacity`. Otherwise the request is in the queue. */
static bool try_acquire(st_http_t http, size_t capacity)
{
    struct st__body_buffer *const buffer = &http->body_buffer;

    if (capacity <= buffer->charged_size || queue.over_limit_request == http)
        return true;
    if (!try_reserve(http)) {
        if (!queue.requests.next)
            st__list_init(&queue.requests);
        if (!buffer->link.next)
            st__list_append(&queue.requests, &buffer->link);
        if (!try_charge(http, ST__GROWTH_POOL, capacity)) {
            if (queue.over_limit_request)
                return false;
            queue.over_limit_request = http;
        } else if (capacity < buffer->maximum_capacity) {
            return true; /* it keeps its position, since it may have to wait later */
        }
    }
    dequeue_request(buffer);
    return true;
}

/* Parks as the stream's reader, so that st_stream_abort() ends the wait. */
static int park_reader(st_http_t http, st_utime_t timeout)
{
    static const struct st__wait_type wait_type = {.name = "HTTP body memory",
                                                   .abort_mask = ST__INTERRUPT | ST__CANCEL};
    struct st__stream_side *const input = &http->stream->in;

    if (!input->error) {
        input->is_busy = true;
        input->waiter = http->body_buffer.waiter = st__get_current_thread();

        const int result = st__wait(nullptr, &wait_type, timeout);

        input->waiter = http->body_buffer.waiter = nullptr;
        input->is_busy = false;
        if (!input->error)
            return result < 0 && errno != ETIME ? -1 : 0;
    }
    return st__stream_fail_with_error(http->stream, ST__INPUT);
}

/* A stalled upload is dropped after one stall_timeout, so the queue gets two to advance. */
ST__SLOW static int wait_for_budget(st_http_t http, size_t capacity, st_utime_t timeout)
{
    const st_utime_t deadline = st__get_deadline(timeout);
    const st_utime_t queue_timeout =
        2 * st__min(http->limits.stall_timeout, ST_UTIME_NO_TIMEOUT / 2);
    st_utime_t queue_deadline = st__get_deadline(queue_timeout);

    do {
        const uint64_t dequeue_count = queue.dequeue_count;
        const st_utime_t remaining_time = timeout == 0 ? 0 : st__get_remaining_time(deadline);

        if (remaining_time == 0)
            return st__fail(ETIME);
        if (st__get_remaining_time(queue_deadline) == 0)
            return st__fail(ENOBUFS);
        if (park_reader(http, st__min(remaining_time, RETRY_INTERVAL_US)) < 0)
            return -1;
        if (queue.dequeue_count != dequeue_count)
            queue_deadline = st__get_deadline(queue_timeout);
    } while (!try_acquire(http, capacity));
    return 0;
}

/* ---- The memory ---- */

static bool needs_mapping(const struct st_http *http, size_t capacity)
{
    const atomic_size_t *const sizes = http->body_budget->charged_sizes;

    return http->body_buffer.maximum_capacity > INITIAL_CAPACITY_SIZE &&
           (capacity > MAX_HEAP_SIZE ||
            sizes[ST__GROWTH_POOL] + sizes[ST__RESERVATION_POOL] > MAX_HEAP_SIZE);
}

static int resize_buffer(st_http_t http, size_t capacity)
{
    struct st__body_buffer *const buffer = &http->body_buffer;
    char *data;

    if (buffer->is_mapped) {
        if ((data = mremap(buffer->data, buffer->capacity, capacity, MREMAP_MAYMOVE)) == MAP_FAILED)
            return st__fail(ENOMEM);
    } else if (needs_mapping(http, capacity)) {
        data = mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (data == MAP_FAILED)
            return st__fail(ENOMEM);
        if (buffer->data)
            memcpy(data, buffer->data, buffer->size);
        free(buffer->data);
        buffer->is_mapped = true;
    } else if (!(data = realloc(buffer->data, capacity))) {
        return st__fail(ENOMEM);
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return 0;
}

int st__body_buffer_grow(st_http_t http, size_t maximum_remaining_size, st_utime_t timeout)
{
    struct st__body_buffer *const buffer = &http->body_buffer;
    size_t capacity =
        buffer->capacity < INITIAL_CAPACITY_SIZE ? INITIAL_CAPACITY_SIZE : 2 * buffer->capacity;

    buffer->maximum_capacity = buffer->size + maximum_remaining_size + 1;

    /* A body whose size is a power of two needs no further step for its NUL. */
    if (capacity + 1 >= buffer->maximum_capacity)
        capacity = buffer->maximum_capacity;
    if (capacity > INITIAL_CAPACITY_SIZE + 1 && !try_acquire(http, capacity) &&
        wait_for_budget(http, capacity, timeout) < 0)
        return -1;
    return resize_buffer(http, capacity);
}

void st__body_buffer_complete(struct st__body_buffer *buffer)
{
    dequeue_request(buffer);
    if (buffer->data)
        buffer->data[buffer->size] = '\0';
}

void st__body_buffer_release(st_http_t http)
{
    struct st__body_buffer *const buffer = &http->body_buffer;

    if (buffer->is_mapped)
        munmap(buffer->data, buffer->capacity);
    else
        free(buffer->data);
    remove_charge(http);
    dequeue_request(buffer);
    if (queue.over_limit_request == http)
        queue.over_limit_request = nullptr;
    *buffer = (struct st__body_buffer){};

    /* The threads of a VP that is being destroyed must not be woken. */
    if (!st__is_orphaned(http->stream))
        admit_queued_requests();
}
