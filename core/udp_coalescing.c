/*
 * Datagram coalescing. A netfd borrows one of its VP's queues while it has unsent datagrams. They
 * are sent before the next poll, or earlier if the queue fills or something must come after them.
 */
#include "udp_coalescing.h"

#include "deferred.h"
#include "gso.h"
#include "libc.h"
#include "os_thread.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* A larger datagram exceeds the usual MTU, so GSO would rarely repay the copy. */
constexpr size_t MAX_DATAGRAM_SIZE = 2048;

/* Each is two full GSO messages. A new peer starts only in the first half, so its burst fits. */
constexpr size_t QUEUE_SIZE = 128 * (size_t)1024;
constexpr int QUEUE_DATAGRAM_COUNT = 128;

/* The queues of one VP. This bounds its memory, however many sockets it has. */
constexpr int QUEUE_COUNT = 8;

/*
 * How long a call that cannot park waits for a full socket buffer to take a datagram. Linux holds
 * the packets for an unreachable neighbor for 3 seconds.
 */
constexpr st_utime_t DRAIN_TIMEOUT_US = 4 * ST__SECOND_US;

/* How long exit() waits for the other VPs, which send at their next poll unless blocked. */
constexpr st_utime_t EXIT_TIMEOUT_US = ST__SECOND_US;

/* Between attempts in both waits. poll(2) would spin on a socket with a nonempty error queue. */
constexpr st_utime_t RETRY_INTERVAL_US = 500;

struct queue {
    st_netfd_t fd;            /* nullptr while the queue is free */
    atomic_uint state_number; /* incremented when `fd` changes, so odd while it is set */
    struct st__deferred send_call;
    bool is_blocked;        /* the socket buffer was full, so senders wait instead of appending */
    struct st__watch watch; /* ends the VP's sleep when the socket is writable; wakes no thread */
    int sent_count, count;
    size_t size;
    struct st__datagram datagrams[QUEUE_DATAGRAM_COUNT];
    struct sockaddr_in6 peers[QUEUE_DATAGRAM_COUNT]; /* or IPv4 addresses */
    struct st__send_scratch scratch;
    char data[QUEUE_SIZE];
};

/* The state of a netfd that has coalescing on. */
struct st__coalescer {
    struct queue *queue; /* nullptr if every datagram has been sent */
    int deferred_error;
    bool must_send_next; /* the next datagram binds the socket, or ends one begun by MSG_MORE */
    bool has_probed_gso;
    struct st__gso gso;
};

/* A VP's queues, which are allocated in order as they are needed. */
struct queue_pool {
    struct st__link link; /* in `pools` */
    _Atomic(struct queue *) queues[QUEUE_COUNT];
    unsigned eviction_count;
};

static thread_local struct queue_pool *local_pool;
static struct st__link pools = {&pools, &pools}; /* guarded by the registry's lock */

/* ---- Sending a queue ---- */

static void set_owner(struct queue *queue, st_netfd_t fd)
{
    const unsigned number = atomic_load_explicit(&queue->state_number, memory_order_relaxed);

    queue->fd = fd;
    atomic_store_explicit(&queue->state_number, number + 1, memory_order_relaxed);
}

static void release_queue(struct queue *queue)
{
    st__cancel_deferred(&queue->send_call);
    st__list_detach(&queue->watch.waiter.link);
    queue->fd->coalescer->queue = nullptr;
    set_owner(queue, nullptr);
}

static void defer_error(struct st__coalescer *coalescer, int error)
{
    if (!coalescer->deferred_error)
        coalescer->deferred_error = error;
}

static struct st__datagram get_datagram(const void *datagrams, int index)
{
    return ((const struct st__datagram *)datagrams)[index];
}

/*
 * Sends and releases `queue`, or returns false if the socket buffer fills. A datagram is dropped
 * only if it fails twice, because the first error may be an ICMP reply to an earlier one.
 */
static bool try_send(struct queue *queue)
{
    struct st__coalescer *const coalescer = queue->fd->coalescer;
    const struct st__datagram_array array = {queue->datagrams, queue->count, get_datagram};
    int failed_index = -1;

    while (queue->sent_count < queue->count) {
        const int sent_count = st__send_datagrams(queue->fd->osfd, &coalescer->gso, &array,
                                                  queue->sent_count, &queue->scratch);

        if (sent_count > 0) {
            queue->sent_count += sent_count;
        } else if (errno == EAGAIN) {
            queue->is_blocked = true;
            return false;
        } else {
            defer_error(coalescer, errno);
            if (failed_index == queue->sent_count)
                queue->sent_count++;
            else
                failed_index = queue->sent_count;
        }
    }
    release_queue(queue);
    return true;
}

/* Sends and releases `queue`, blocking the VP while the socket buffer is full. Preserves errno. */
static void drain_queue(struct queue *queue)
{
    st_utime_t deadline = 0;

    ST__PRESERVE_ERRNO {
        for (int sent_count = -1; !try_send(queue); st__sleep_os_thread(RETRY_INTERVAL_US)) {
            const st_utime_t now = st__get_monotonic_time();

            if (queue->sent_count > sent_count) {
                sent_count = queue->sent_count;
                deadline = now + DRAIN_TIMEOUT_US;
            } else if (now >= deadline) {
                defer_error(queue->fd->coalescer, ENOBUFS);
                release_queue(queue);
                break;
            }
        }
    }
}

/* Runs before each poll until the queue is sent. */
static void run_deferred_send(struct st__deferred *call)
{
    struct queue *const queue = ST__CONTAINER_OF(call, struct queue, send_call);
    st_netfd_t fd = queue->fd;

    if (try_send(queue))
        return;
    if (queue->watch.revents & (POLLERR | POLLHUP))
        fd->is_edge_triggered = true; /* as in st__netfd_wait() */
    st__list_detach(&queue->watch.waiter.link);
    if (st__add_watch(fd->slot, &queue->watch, POLLOUT,
                      fd->is_edge_triggered ? ST__EDGE_TRIGGERED : ST__PERSISTENT) < 0) {
        drain_queue(queue);
        return;
    }
    fd->vp->current->waiters = nullptr; /* the queue removes the watch, not the idle thread */
    st__defer(call, run_deferred_send);
}

int st__wait_for_empty_queue(st_netfd_t fd, st_utime_t timeout)
{
    ST__PRESERVE_ERRNO {
        while (fd->coalescer && fd->coalescer->queue && !try_send(fd->coalescer->queue))
            if (st__netfd_wait(fd, POLLOUT, timeout) < 0)
                return -1;
    }
    return 0;
}

int st__flush_coalescer(st_netfd_t fd, st_utime_t timeout)
{
    if (st__wait_for_empty_queue(fd, timeout) < 0)
        return -1;
    if (!fd->coalescer || !fd->coalescer->deferred_error)
        return 0;
    st__set_errno(fd->coalescer->deferred_error);
    fd->coalescer->deferred_error = 0;
    return -1;
}

/* ---- Closing, fork and exit ---- */

/* Drains the calling VP's queues for `osfd`, or all of them if that is -1. */
static void drain_local_queues(int osfd)
{
    struct queue *queue;

    for (int i = 0; local_pool && i < QUEUE_COUNT && (queue = local_pool->queues[i]); i++)
        if (queue->fd && (osfd < 0 || queue->fd->osfd == osfd))
            drain_queue(queue);
}

void st__drain_datagrams(int osfd)
{
    if (local_pool && osfd >= 0)
        drain_local_queues(osfd);
}

void st__coalescing_close(st_netfd_t fd)
{
    if (fd->coalescer->queue)
        drain_queue(fd->coalescer->queue);
    free(fd->coalescer);
    fd->coalescer = nullptr;
}

void st__coalescing_destroy(void)
{
    if (!local_pool)
        return;
    drain_local_queues(-1);
    st__registry_lock();
    st__list_remove(&local_pool->link);
    st__registry_unlock();
    for (int i = 0; i < QUEUE_COUNT; i++)
        free(local_pool->queues[i]);
    free(local_pool);
    local_pool = nullptr;
}

static void drain_before_fork(void)
{
    drain_local_queues(-1);
}

static void remove_other_pools(void)
{
    ST__FOR_EACH (link, &pools)
        if (!local_pool || link != &local_pool->link)
            st__list_remove(link);
}

static void register_fork_handlers(void)
{
    pthread_atfork(drain_before_fork, nullptr, remove_other_pools);
}

/* Sleeps for RETRY_INTERVAL_US. Returns false instead if `deadline` has passed. */
static bool sleep_before_retry(st_utime_t deadline)
{
    if (st__get_monotonic_time() >= deadline)
        return false;
    st__sleep_os_thread(RETRY_INTERVAL_US);
    return true;
}

/* Waits until another VP has sent what is in `queue` now, or until `deadline`. */
static void wait_for_release(const struct queue *queue, st_utime_t deadline)
{
    const unsigned number = queue ? queue->state_number : 0;

    while (number % 2 == 1 && queue->state_number == number && sleep_before_retry(deadline)) {
    }
}

static atomic_bool has_created_pool;

/* The priority makes this follow the program's exit handlers and destructors, which may send. */
[[gnu::destructor(101)]] static void drain_at_exit(void)
{
    if (!has_created_pool)
        return;
    drain_local_queues(-1);

    const st_utime_t deadline = st__get_monotonic_time() + EXIT_TIMEOUT_US;

    while (!st__registry_trylock()) /* the caller may hold it, if it is in a signal handler */
        if (!sleep_before_retry(deadline))
            return;
    ST__FOR_EACH (link, &pools)
        for (int i = 0; i < QUEUE_COUNT; i++)
            wait_for_release(ST__CONTAINER_OF(link, struct queue_pool, link)->queues[i], deadline);
    st__registry_unlock();
}

/* ---- Queuing ---- */

ST__SLOW static bool create_pool(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (!(local_pool = calloc(1, sizeof *local_pool)))
        return false;
    pthread_once(&once, register_fork_handlers);
    has_created_pool = true;
    st__registry_lock();
    st__list_append(&pools, &local_pool->link);
    st__registry_unlock();
    return true;
}

ST__SLOW static struct queue *create_queue(int index)
{
    struct queue *const queue = malloc(sizeof *queue);

    if (queue) {
        memset(queue, 0, offsetof(struct queue, datagrams));
        st__list_init(&queue->watch.waiter.link);
    }
    return local_pool->queues[index] = queue;
}

/* Returns a free queue, sending another netfd's if need be, or nullptr if there is none. */
static struct queue *find_free_queue(void)
{
    if (!local_pool && !create_pool())
        return nullptr;
    for (int i = 0; i < QUEUE_COUNT; i++) {
        struct queue *const queue = local_pool->queues[i];

        if (!queue || !queue->fd)
            return queue ? queue : create_queue(i);
    }

    struct queue *const evicted = local_pool->queues[local_pool->eviction_count++ % QUEUE_COUNT];

    return !evicted->is_blocked && try_send(evicted) ? evicted : nullptr;
}

/* Gives `fd` an empty queue, and schedules sending it. Returns nullptr if none is free. */
static struct queue *acquire_queue(st_netfd_t fd)
{
    struct st__coalescer *const coalescer = fd->coalescer;
    struct queue *queue = nullptr;

    ST__PRESERVE_ERRNO {
        /* Not when the netfd is opened: the program may set UDP_SEGMENT after that. */
        if (!coalescer->has_probed_gso)
            st__gso_init(&coalescer->gso, fd->osfd);
        queue = find_free_queue();
    }
    coalescer->has_probed_gso = true;
    if (!queue)
        return nullptr;
    queue->size = queue->sent_count = queue->count = 0;
    queue->is_blocked = false;
    queue->watch.revents = 0;
    set_owner(queue, fd);
    st__defer(&queue->send_call, run_deferred_send);
    return coalescer->queue = queue;
}

/* Returns the significant size of the address of `message`, or -1 unless it is a valid IP one. */
static int get_peer_size(const struct msghdr *message)
{
    sa_family_t family;

    if (!message->msg_name)
        return 0;
    if (message->msg_namelen < sizeof(struct sockaddr_in) ||
        message->msg_namelen > sizeof(struct sockaddr_storage))
        return -1;
    memcpy(&family, message->msg_name, sizeof family);
    if (family == AF_INET)
        return sizeof(struct sockaddr_in);
    return family == AF_INET6 && message->msg_namelen >= sizeof(struct sockaddr_in6)
               ? (int)sizeof(struct sockaddr_in6)
               : -1;
}

/* Returns the size of the data of `message`, or -1 if it is too large to queue, or invalid. */
static int get_data_size(const struct msghdr *message)
{
    size_t size = 0;

    if ((size_t)message->msg_iovlen > UIO_MAXIOV || (message->msg_iovlen && !message->msg_iov))
        return -1;
    for (size_t i = 0; i < (size_t)message->msg_iovlen; i++) {
        const struct iovec *const element = &message->msg_iov[i];

        if (element->iov_len > MAX_DATAGRAM_SIZE - size || (element->iov_len && !element->iov_base))
            return -1;
        size += element->iov_len;
    }
    return (int)size;
}

/* Returns true if `datagram` is for the same peer as the last one of `queue`, which has some. */
static bool is_same_peer(const struct queue *queue, const struct st__datagram *datagram)
{
    const struct st__datagram *const last = &queue->datagrams[queue->count - 1];

    return last->peer_size == datagram->peer_size &&
           (!datagram->peer || memcmp(last->peer, datagram->peer, last->peer_size) == 0);
}

static bool can_append(const struct queue *queue, const struct st__datagram *datagram)
{
    if (queue->is_blocked)
        return false;
    if (queue->count < QUEUE_DATAGRAM_COUNT / 2 && queue->size < QUEUE_SIZE / 2)
        return true;
    return queue->count < QUEUE_DATAGRAM_COUNT && queue->size + datagram->size <= QUEUE_SIZE &&
           is_same_peer(queue, datagram);
}

/* Appends `datagram`, with copies of its peer's address and of the data of `message`. */
static void append_datagram(struct queue *queue, struct st__datagram datagram,
                            const struct msghdr *message)
{
    datagram.data = queue->data + queue->size;
    if (datagram.peer)
        datagram.peer = memcpy(&queue->peers[queue->count], datagram.peer, datagram.peer_size);
    for (size_t i = 0; i < (size_t)message->msg_iovlen; i++) {
        const struct iovec *const element = &message->msg_iov[i];

        if (element->iov_len > 0)
            memcpy(queue->data + queue->size, element->iov_base, element->iov_len);
        queue->size += element->iov_len;
    }
    queue->datagrams[queue->count++] = datagram;
}

int st__queue_datagram(st_netfd_t fd, const struct msghdr *message, int flags, st_utime_t timeout)
{
    const int size = get_data_size(message), peer_size = get_peer_size(message);
    const struct st__datagram datagram = {
        .size = (size_t)size, .peer = message->msg_name, .peer_size = (socklen_t)peer_size};
    const bool can_queue = size >= 0 && peer_size >= 0 && flags == 0 && !message->msg_controllen;
    struct st__coalescer *coalescer = fd->coalescer;

    if (!can_queue || coalescer->must_send_next || coalescer->deferred_error ||
        (coalescer->queue && !can_append(coalescer->queue, &datagram))) {
        if (st__flush_coalescer(fd, timeout) < 0)
            return -1;
        if (!(coalescer = fd->coalescer)) /* another thread has turned coalescing off */
            return 0;
        if (!can_queue || coalescer->must_send_next) {
            coalescer->must_send_next = flags & MSG_MORE;
            return 0;
        }
    }
    if (!coalescer->queue && !acquire_queue(fd))
        return 0;
    append_datagram(coalescer->queue, datagram, message);
    return 1;
}

/* ---- Turning it on and off ---- */

static int get_socket_option(int osfd, int name)
{
    int value = -1;

    getsockopt(osfd, SOL_SOCKET, name, &value, &(socklen_t){sizeof value});
    return value;
}

static int create_coalescer(st_netfd_t fd)
{
    const int domain = get_socket_option(fd->osfd, SO_DOMAIN);

    if ((domain != AF_INET && domain != AF_INET6) ||
        get_socket_option(fd->osfd, SO_TYPE) != SOCK_DGRAM ||
        get_socket_option(fd->osfd, SO_PROTOCOL) != IPPROTO_UDP)
        return st__fail(EOPNOTSUPP);
    if (!(fd->coalescer = malloc(sizeof *fd->coalescer)))
        return st__fail(ENOMEM);
    *fd->coalescer = (struct st__coalescer){.must_send_next = true};
    return 0;
}

static bool is_on_by_default;

static void read_environment(void)
{
    static const char message[] = "st: ST_UDP_COALESCE must be 0 or 1; coalescing is off\n";
    const char *const text = secure_getenv("ST_UDP_COALESCE");
    char *end;

    if (!text)
        return;

    const long value = strtol(text, &end, 10);

    if (value < 0 || value > 1 || end[strspn(end, " \t\r\n")])
        st__libc.write(STDERR_FILENO, message, sizeof message - 1);
    else
        is_on_by_default = value == 1;
}

void st__coalescing_open(st_netfd_t fd)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    ST__PRESERVE_ERRNO {
        pthread_once(&once, read_environment);
        if (is_on_by_default)
            create_coalescer(fd);
    }
}

int st_netfd_set_coalescing(st_netfd_t fd, int on, st_utime_t timeout)
{
    if (st__netfd_check(fd) < 0 || st__flush_datagrams(fd, timeout) < 0)
        return -1;
    if (on)
        return fd->coalescer ? 0 : create_coalescer(fd);
    if (fd->coalescer)
        st__coalescing_close(fd);
    return 0;
}
