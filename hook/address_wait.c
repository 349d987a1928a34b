/*
 * Waiting on an address: a process-wide hash table of FIFO queues, whose records are on the
 * waiters' stacks. A waker on another OS thread posts the record to the inbox of the waiter's VP.
 */
#include "address_wait.h"

enum waiter_state : uint8_t {
    QUEUED,
    POSTED,    /* dequeued; the record must stay valid until the inbox delivers it */
    INHERITED, /* dequeued by fork(); it may be in the inbox too */
    WOKEN,
};

struct st__address_waiter {
    const void *address;
    struct st__link queue_link;            /* a ring of the waiters of `address`, with no head */
    struct st__address_waiter *next_queue; /* in the bucket; valid in a queue's first waiter */
    struct st__link vp_link;               /* in vp_state.waiters */
    struct st__waiter record;
    struct st__inbox *inbox;
    struct st__post post;
    _Atomic(enum waiter_state) state; /* leaves QUEUED only under the bucket's lock */
};

struct st__address_bucket st__address_buckets[1 << ST__ADDRESS_HASH_BITS];

constexpr size_t BUCKET_COUNT = sizeof st__address_buckets / sizeof *st__address_buckets;

static thread_local struct {
    struct st__link waiters; /* the calls of st__wait_on_address() in progress */
    struct st__cleanup cleanup;
    struct st__post fork_post;
    bool is_fork_post_pending;
} vp_state;

/* The bucket locks that this OS thread holds or waits for. A signal handler may find it nonzero. */
static thread_local volatile sig_atomic_t bucket_lock_depth;

/* The parent's process ID while this OS thread is in fork(), otherwise 0. */
static thread_local pid_t forking_pid;

/* ---- Queues. The caller holds the bucket's lock. ---- */

static struct st__address_waiter *get_first_queue(const struct st__address_bucket *bucket)
{
    return atomic_load_explicit(&bucket->queues, memory_order_relaxed);
}

static struct st__address_waiter *find_queue(const struct st__address_bucket *bucket,
                                             const void *address)
{
    struct st__address_waiter *first = get_first_queue(bucket);

    while (first && first->address != address)
        first = first->next_queue;
    return first;
}

static void enqueue_waiter(struct st__address_bucket *bucket, struct st__address_waiter *waiter)
{
    struct st__address_waiter *const first = find_queue(bucket, waiter->address);

    if (first) {
        st__list_append(&first->queue_link, &waiter->queue_link);
        return;
    }
    st__list_init(&waiter->queue_link);
    waiter->next_queue = get_first_queue(bucket);
    atomic_store_explicit(&bucket->queues, waiter, memory_order_relaxed);
}

static void dequeue_waiter(struct st__address_bucket *bucket, struct st__address_waiter *waiter)
{
    struct st__address_waiter *previous = nullptr, *first = get_first_queue(bucket);

    for (; first->address != waiter->address; first = first->next_queue)
        previous = first;
    if (first == waiter) {
        struct st__address_waiter *replacement = waiter->next_queue;

        if (!st__list_is_empty(&waiter->queue_link)) {
            replacement =
                ST__CONTAINER_OF(waiter->queue_link.next, struct st__address_waiter, queue_link);
            replacement->next_queue = waiter->next_queue;
        }
        if (previous)
            previous->next_queue = replacement;
        else
            atomic_store_explicit(&bucket->queues, replacement, memory_order_relaxed);
    }
    st__list_remove(&waiter->queue_link);
}

static void wake_on_own_vp(struct st__address_waiter *waiter)
{
    atomic_store_explicit(&waiter->state, WOKEN, memory_order_relaxed);
    st__wake(waiter->record.thread);
}

static void deliver_wakeup(struct st__post *post)
{
    wake_on_own_vp(ST__CONTAINER_OF(post, struct st__address_waiter, post));
}

/* Posts under the lock, which keeps the waiter's VP and inbox from being destroyed meanwhile. */
static void wake_waiter(struct st__address_bucket *bucket, struct st__address_waiter *waiter)
{
    dequeue_waiter(bucket, waiter);
    if (st__is_hooked() && waiter->inbox == st__get_inbox()) {
        wake_on_own_vp(waiter);
        return;
    }
    waiter->state = POSTED;
    waiter->post.deliver = deliver_wakeup;
    st__sanitize_acquire(waiter);
    ST__PRESERVE_ERRNO
        st__inbox_post(waiter->inbox, &waiter->post);
    st__sanitize_release(st__address_buckets);
}

ST__SLOW static void wake_bucket(struct st__address_bucket *bucket)
{
    while (get_first_queue(bucket))
        wake_waiter(bucket, get_first_queue(bucket));
}

/* ---- fork() ---- */

static void wake_inherited_waiters(struct st__post *)
{
    vp_state.is_fork_post_pending = false;
    ST__FOR_EACH (link, &vp_state.waiters) {
        struct st__address_waiter *const waiter =
            ST__CONTAINER_OF(link, struct st__address_waiter, vp_link);

        if (waiter->state == INHERITED)
            wake_on_own_vp(waiter);
    }
}

static void begin_fork(void)
{
    forking_pid = getpid();
}

static void end_fork(void)
{
    forking_pid = 0;
}

/*
 * Other OS threads may have been in the middle of any operation, so the child empties the table
 * and wakes its own waiters. It does so by a post, which follows those that are in the inbox.
 */
static void reset_after_fork(void)
{
    if (!forking_pid)
        return;
    end_fork();
    for (size_t i = 0; i < BUCKET_COUNT; i++) {
        struct st__address_bucket *const bucket = &st__address_buckets[i];

        if (bucket->queues || bucket->lock) { /* avoids copying pages that are unchanged */
            bucket->queues = nullptr;
            bucket->lock = 0;
        }
    }
    if (!vp_state.cleanup.run || st__list_is_empty(&vp_state.waiters))
        return;
    ST__FOR_EACH (link, &vp_state.waiters) {
        struct st__address_waiter *const waiter =
            ST__CONTAINER_OF(link, struct st__address_waiter, vp_link);

        if (waiter->state != WOKEN)
            waiter->state = INHERITED;
    }
    if (vp_state.is_fork_post_pending)
        return;
    vp_state.is_fork_post_pending = true;
    vp_state.fork_post.deliver = wake_inherited_waiters;
    st__inbox_post(st__get_inbox(), &vp_state.fork_post);
}

[[gnu::constructor(101)]] static void register_fork_handlers(void)
{
    pthread_atfork(begin_fork, end_fork, reset_after_fork);
}

/* ---- Bucket locks ---- */

/* WAKE_REQUESTED asks the holder to wake the whole bucket before it unlocks. */
enum : unsigned { LOCKED = 1, WAKE_REQUESTED = 2 };

/* A holder that takes longer than this many tries is in a system call or preempted. */
constexpr unsigned MAX_SPIN_COUNT = 2000;
constexpr st_utime_t LOCK_RETRY_INTERVAL_US = 20;

static bool try_lock_bucket(struct st__address_bucket *bucket)
{
    return atomic_compare_exchange_strong(&bucket->lock, &(unsigned){0}, LOCKED);
}

ST__SLOW static void lock_contended_bucket(struct st__address_bucket *bucket)
{
    for (unsigned spin_count = 0; bucket->lock || !try_lock_bucket(bucket); spin_count++)
        if (spin_count >= MAX_SPIN_COUNT)
            st__sleep_os_thread(LOCK_RETRY_INTERVAL_US);
}

static inline void lock_bucket(struct st__address_bucket *bucket)
{
    /* Another library's fork handler can unlock a mutex before reset_after_fork() has run. */
    if (ST__UNLIKELY(forking_pid) && forking_pid != getpid())
        reset_after_fork();
    bucket_lock_depth++;
    if (ST__UNLIKELY(!try_lock_bucket(bucket)))
        lock_contended_bucket(bucket);
}

/* Is also the barrier between queuing a waiter and its validation step. */
static inline void unlock_bucket(struct st__address_bucket *bucket)
{
    while (ST__UNLIKELY(!atomic_compare_exchange_strong(&bucket->lock, &(unsigned){LOCKED}, 0))) {
        bucket->lock = LOCKED;
        wake_bucket(bucket);
    }
    bucket_lock_depth--;
}

/* ---- Waking ---- */

/* For a signal handler that may have interrupted the holder of `bucket`, and so cannot wait. */
ST__SLOW static void request_bucket_wakeup(struct st__address_bucket *bucket)
{
    if (atomic_fetch_or(&bucket->lock, LOCKED | WAKE_REQUESTED) & LOCKED)
        return;
    bucket_lock_depth++;
    unlock_bucket(bucket);
}

size_t st__wake_address_slow_path(const void *address, size_t max_count)
{
    struct st__address_bucket *const bucket = st__get_address_bucket(address);
    size_t woken_count = 0;

    if (ST__UNLIKELY(bucket_lock_depth > 0)) {
        request_bucket_wakeup(bucket);
        return 0;
    }
    lock_bucket(bucket);
    for (struct st__address_waiter *first;
         woken_count < max_count && (first = find_queue(bucket, address)); woken_count++)
        wake_waiter(bucket, first);
    unlock_bucket(bucket);
    return woken_count;
}

bool st__has_address_waiters(const void *address)
{
    struct st__address_bucket *const bucket = st__get_address_bucket(address);

    if (!st__may_have_address_waiters(address))
        return false;
    lock_bucket(bucket);

    const bool has_waiters = find_queue(bucket, address) != nullptr;

    unlock_bucket(bucket);
    return has_waiters;
}

/* ---- Waiting ---- */

/* Dequeues `waiter`. Returns false if a waker has done so first. */
static bool cancel_wait(struct st__address_waiter *waiter)
{
    struct st__address_bucket *const bucket = st__get_address_bucket(waiter->address);

    lock_bucket(bucket);

    const bool is_queued = waiter->state == QUEUED;

    if (is_queued)
        dequeue_waiter(bucket, waiter);
    unlock_bucket(bucket);
    return is_queued;
}

/* Returns 0 or an error number. */
static int park_waiter(struct st__address_waiter *waiter, const struct st__wait_type *wait_type,
                       st_utime_t timeout)
{
    int *const errno_location = st__get_errno_location();
    const int saved_errno = *errno_location;

    st__list_init(&waiter->record.link);
    st__record_wait_object(waiter->address, &waiter->record);
    if (st__park(wait_type, timeout) == 0)
        return 0;

    const int error = *errno_location;

    *errno_location = saved_errno;
    return error == ETIME ? ETIMEDOUT : error;
}

/* Ends a wait that failed with `error`. Returns `error`, or 0 if a wake-up came first. */
static int finish_failed_wait(struct st__address_waiter *waiter, int error)
{
    static const struct st__wait_type delivery_wait_type = {.name = "wake-up delivery"};

    if (cancel_wait(waiter))
        return error;
    if (error == EINTR)
        st__add_pending_aborts(ST__INTERRUPT);
    while (waiter->state != WOKEN)
        park_waiter(waiter, &delivery_wait_type, ST_UTIME_NO_TIMEOUT);
    return 0;
}

ST__SLOW static bool create_inbox(void)
{
    bool is_created = false;

    ST__PRESERVE_ERRNO
        is_created = st__inbox_get_or_create() != nullptr;
    return is_created;
}

/* For a VP that has no descriptor left for an inbox: ends a long wait by a spurious wake-up. */
ST__SLOW static int poll_address(struct st__address_waiter *waiter,
                                 const struct st__wait_type *wait_type, st_utime_t timeout)
{
    constexpr st_utime_t POLL_INTERVAL_US = 5000;
    const int error = park_waiter(waiter, wait_type, st__min(timeout, POLL_INTERVAL_US));

    return error == ETIMEDOUT && timeout > 0 ? 0 : error;
}

/* Waits for `timeout`, and then until `deadline` if it has a time. */
static inline int wait_on_address(const void *address, bool (*should_park)(void *arg), void *arg,
                                  const struct st__wait_type *wait_type, st_utime_t timeout,
                                  struct st__deadline deadline)
{
    struct st__address_bucket *const bucket = st__get_address_bucket(address);
    struct st__address_waiter waiter;
    int error = EAGAIN;

    waiter.address = address;
    if (ST__UNLIKELY(!st__get_inbox()) && !create_inbox())
        return should_park(arg) ? poll_address(&waiter, wait_type, timeout) : EAGAIN;
    waiter.record.thread = st__get_current_thread();
    waiter.inbox = st__get_inbox();
    atomic_init(&waiter.state, QUEUED);
    st__sanitize_release(&waiter); /* a waker uses the inbox's descriptor */
    lock_bucket(bucket);
    st__list_append(&vp_state.waiters, &waiter.vp_link);
    enqueue_waiter(bucket, &waiter);
    unlock_bucket(bucket);
    if (should_park(arg) && waiter.state != WOKEN)
        error = park_waiter(&waiter, wait_type, timeout);
    while (error == ETIMEDOUT && deadline.time && waiter.state != WOKEN &&
           (timeout = st__get_wait_timeout(deadline)) > 0)
        error = park_waiter(&waiter, wait_type, timeout);
    if (error)
        error = finish_failed_wait(&waiter, error);
    st__list_remove(&waiter.vp_link);
    return error;
}

int st__wait_on_address(const void *address, bool (*should_park)(void *arg), void *arg,
                        const struct st__wait_type *wait_type, st_utime_t timeout)
{
    return wait_on_address(address, should_park, arg, wait_type, timeout, ST__NO_DEADLINE);
}

int st__wait_on_address_until(const void *address, bool (*should_park)(void *arg), void *arg,
                              const struct st__wait_type *wait_type, struct st__deadline deadline)
{
    return wait_on_address(address, should_park, arg, wait_type, st__get_wait_timeout(deadline),
                           deadline);
}

/* ---- The VP's lifetime ---- */

/* A waker may still be writing to the inbox's descriptor after its waiter has returned. */
static void wait_for_wakers(void)
{
    for (size_t i = 0; i < BUCKET_COUNT; i++) {
        if (st__address_buckets[i].lock) {
            lock_bucket(&st__address_buckets[i]);
            unlock_bucket(&st__address_buckets[i]);
        }
    }
    st__sanitize_acquire(st__address_buckets);
}

/* A waiter that was woken will never run, so its wake-up passes to the next one. */
static void remove_vp_waiters(struct st__cleanup *cleanup)
{
    ST__FOR_EACH (link, &vp_state.waiters) {
        struct st__address_waiter *const waiter =
            ST__CONTAINER_OF(link, struct st__address_waiter, vp_link);

        if (cancel_wait(waiter))
            st__list_remove(link);
    }
    ST__FOR_EACH (link, &vp_state.waiters)
        st__wake_address(ST__CONTAINER_OF(link, struct st__address_waiter, vp_link)->address, 1);
    st__list_init(&vp_state.waiters);
    wait_for_wakers();
    cleanup->run = nullptr;
}

void st__init_address_waits(void)
{
    st__list_init(&vp_state.waiters);
    st__push_vp_cleanup(&vp_state.cleanup, remove_vp_waiters);
}
