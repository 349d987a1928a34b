/*
 * Waiting for raw descriptors, which no netfd wraps: st_poll(). Nothing is known about them between
 * calls, so epoll would take a system call for each descriptor and wait. A wait therefore begins as
 * a direct wait, whose descriptors the VP passes to ppoll() beside its epoll descriptor. Only a
 * wait that lasts is registered with epoll, after which it adds nothing to the cost of a poll.
 */
#include "libc.h"
#include "netfd.h"

#include <stdlib.h>
#include <string.h>

/* A wait for more descriptors than this allocates its watches. */
constexpr size_t STACK_WATCH_COUNT = 8;

/* This many appearances in a ppoll() cost about as much as one epoll_ctl(). */
constexpr unsigned MAX_DIRECT_POLL_COUNT = 4;

/* After a non-blocking poll has found nothing, this many polls do without one. */
constexpr unsigned BLOCKING_POLL_COUNT = 16;

/* An array this long may exceed RLIMIT_NOFILE, which poll(2) is asked to check. */
constexpr size_t MIN_CHECKED_COUNT = 1024;

/* On the stack of the waiting thread. */
struct raw_wait {
    struct st__link link; /* in poller->direct_waits, until it is registered with epoll */
    st_thread_t thread;
    const struct pollfd *pollfds; /* a copy, as another thread may change the caller's array */
    struct st__watch *watches;    /* one for each element of `pollfds` */
    size_t count;
    unsigned poll_count; /* the ppoll() calls that have included it */
    int error;           /* why it could not be registered, or 0 */
};

const struct st__wait_type st__poll_wait_type = {.name = "poll", .abort_mask = ST__ALL_ABORTS};

int st__poll_now(struct pollfd *pollfds, size_t count)
{
    int ready_count;

    do
        ready_count = st__libc.poll(pollfds, count, 0);
    while (ready_count < 0 && errno == EINTR);
    return ready_count;
}

/* ---- On the idle thread ---- */

static struct raw_wait *get_raw_wait(struct st__link *link)
{
    return ST__CONTAINER_OF(link, struct raw_wait, link);
}

/* Registers the descriptors of `wait` with epoll. Wakes its thread if one cannot be. */
static void register_wait(struct st__poller *poller, struct raw_wait *wait)
{
    st__list_detach(&wait->link);
    for (size_t i = 0; i < wait->count; i++) {
        struct st__watch *const watch = &wait->watches[i];
        const int fd = wait->pollfds[i].fd;

        if (fd < 0)
            continue;
        if (watch->is_direct) {
            if (st__slot_register_once(poller, st__slot_find(poller, fd), watch->events) == 0) {
                watch->is_direct = false;
                continue;
            }
            if (errno != EPERM && errno != EBADF)
                wait->error = errno;
        }

        /* The descriptor is closed or epoll does not support it, so its events never change. */
        struct pollfd pollfd = wait->pollfds[i];

        st__poll_now(&pollfd, 1);
        watch->revents |= (uint16_t)pollfd.revents;
        if (watch->revents || wait->error)
            st__wake(wait->thread);
    }
}

/* Fills poller->pollfds: every direct wait, then the epoll descriptor. Returns its length, or 0. */
static size_t gather_pollfds(struct st__poller *poller)
{
    size_t count = 1;

    ST__FOR_EACH (link, &poller->direct_waits) {
        struct raw_wait *const wait = get_raw_wait(link);

        if (wait->thread->state != ST__PARKED)
            st__list_detach(link);
        else if (wait->poll_count++ == MAX_DIRECT_POLL_COUNT)
            register_wait(poller, wait);
        else
            count += wait->count;
    }
    if (count > poller->pollfd_capacity) {
        free(poller->pollfds);
        poller->pollfds = malloc(2 * count * sizeof *poller->pollfds);
        poller->pollfd_capacity = poller->pollfds ? 2 * count : 0;
        if (!poller->pollfds)
            return 0;
    }

    struct pollfd *next = poller->pollfds;

    ST__FOR_EACH (link, &poller->direct_waits) {
        const struct raw_wait *const wait = get_raw_wait(link);

        next = mempcpy(next, wait->pollfds, wait->count * sizeof *next);
    }
    *next = (struct pollfd){.fd = poller->epoll_fd, .events = POLLIN};
    return count;
}

void st__wake_direct_waits(struct st__poller *poller)
{
    const struct pollfd *result = poller->pollfds;

    ST__FOR_EACH (link, &poller->direct_waits) {
        const struct raw_wait *const wait = get_raw_wait(link);

        for (size_t i = 0; i < wait->count; i++, result++) {
            if (result->revents) {
                wait->watches[i].revents |= (uint16_t)result->revents;
                st__wake(wait->thread);
            }
        }
    }
}

/*
 * A poll that may sleep adds itself to the wait queue of each descriptor, which doubles its cost.
 * So a non-blocking one goes first, for as long as that keeps finding events.
 */
static int poll_gathered(struct st__poller *poller, size_t count, st_utime_t timeout)
{
    const struct timespec duration = st__get_sleep_duration(timeout);
    int ready_count;

    if (timeout == 0 || poller->blocking_poll_count-- == 0) {
        ready_count = st__poll_now(poller->pollfds, count);
        if (timeout != 0)
            poller->blocking_poll_count = ready_count > 0 ? 0 : BLOCKING_POLL_COUNT;
        if (timeout == 0 || ready_count != 0)
            return ready_count;
    }
    ready_count = st__libc.ppoll(poller->pollfds, count,
                                 timeout == ST_UTIME_NO_TIMEOUT ? nullptr : &duration, nullptr);
    return ready_count < 0 && errno == EINTR ? st__poll_now(poller->pollfds, count) : ready_count;
}

struct st__direct_result st__poll_direct_waits(struct st__poller *poller, st_utime_t timeout)
{
    const size_t count = gather_pollfds(poller);

    if (st__run_queue_get_length(&st__vp->run_queue) > 0)
        timeout = 0;

    const int ready_count = count > 0 ? poll_gathered(poller, count, timeout) : -1;

    if (ready_count < 0) {
        ST__FOR_EACH (link, &poller->direct_waits)
            register_wait(poller, get_raw_wait(link));
        return (struct st__direct_result){.has_epoll_events = true};
    }

    const bool has_epoll_events = poller->pollfds[count - 1].revents != 0;

    return (struct st__direct_result){has_epoll_events, ready_count > has_epoll_events};
}

/* ---- On the waiting thread ---- */

static inline int add_direct_watch(struct st__poller *poller, const struct pollfd *pollfd,
                                   struct st__watch *watch)
{
    struct st__slot *slot = pollfd->fd < 0 ? nullptr : st__slot_find(poller, pollfd->fd);

    /* A number that is not open may be far too large for the slot table. */
    if (ST__UNLIKELY(!slot) && pollfd->fd >= 0 && fcntl(pollfd->fd, F_GETFD) >= 0 &&
        !(slot = st__slot_get_or_create(poller, pollfd->fd)))
        return -1;
    watch->events = pollfd->events & ST__POLL_EVENTS;
    watch->revents = 0;
    watch->skipped_read = false;
    watch->is_direct = slot != nullptr;
    if (slot)
        st__add_waiter(&slot->watches, &watch->waiter);
    return 0;
}

/* `watches` and `copies` are uninitialized arrays of `count` elements. */
static int wait_with_watches(struct st__watch *watches, struct pollfd *copies,
                             struct pollfd *pollfds, size_t count,
                             const struct st__wait_type *wait_type, st_utime_t timeout)
{
    struct st__poller *const poller = &st__vp->poller;
    int ready_count = 0;

    if (count > 0)
        memcpy(copies, pollfds, count * sizeof *copies);
    while (ready_count == 0) {
        struct raw_wait wait = {
            .thread = st__vp->current, .pollfds = copies, .watches = watches, .count = count};

        for (size_t i = 0; i < count; i++) {
            if (add_direct_watch(poller, &copies[i], &watches[i]) < 0) {
                st__remove_waiters(wait.thread);
                return -1;
            }
        }
        st__list_init(&wait.link);
        if (count > 0)
            st__list_append(&poller->direct_waits, &wait.link);

        const int result = st__park(wait_type, timeout);

        st__list_remove(&wait.link);
        for (size_t i = 0; i < count; i++) {
            const uint32_t revents = result < 0 ? 0 : watches[i].revents;

            pollfds[i].revents = (short)(revents & POLLNVAL ? POLLNVAL : revents);
            ready_count += revents != 0;
        }
        if (result < 0 || wait.error)
            return result < 0 ? -1 : st__fail(wait.error);
    }
    return ready_count;
}

/*
 * Watches that do not fit on the stack, followed by the copies of their pollfds. The cleanup frees
 * them if the VP is destroyed during the wait.
 */
struct heap_watches {
    struct st__cleanup cleanup;
    struct st__watch watches[];
};

static void free_watches(struct st__cleanup *cleanup)
{
    free(ST__CONTAINER_OF(cleanup, struct heap_watches, cleanup));
}

int st__wait_raw(struct pollfd *pollfds, size_t count, const struct st__wait_type *wait_type,
                 st_utime_t timeout)
{
    struct st__watch stack_watches[STACK_WATCH_COUNT];
    struct pollfd stack_copies[STACK_WATCH_COUNT];

    if (count <= STACK_WATCH_COUNT)
        return wait_with_watches(stack_watches, stack_copies, pollfds, count, wait_type, timeout);

    st_thread_t self = st__vp->current;
    struct heap_watches *const allocation =
        malloc(sizeof *allocation + count * (sizeof *allocation->watches + sizeof *pollfds));

    if (!allocation)
        return -1;
    st__cleanup_push(&self->cleanups, &allocation->cleanup, free_watches);

    struct pollfd *const copies = (void *)(allocation->watches + count);
    const int ready_count =
        wait_with_watches(allocation->watches, copies, pollfds, count, wait_type, timeout);

    st__cleanup_remove(&self->cleanups, &allocation->cleanup);
    free(allocation);
    return ready_count;
}

/* As in State Threads, even a call whose descriptors are ready waits for the VP's next poll. */
static int poll_or_wait(struct pollfd *pollfds, size_t count, st_utime_t timeout)
{
    if (count >= MIN_CHECKED_COUNT && st__poll_now(pollfds, count) < 0)
        return -1;

    const int ready_count = st__wait_raw(pollfds, count, &st__poll_wait_type, timeout);

    return ready_count < 0 && errno == ETIME ? 0 : ready_count;
}

int st_poll(struct pollfd *pollfds, int count, st_utime_t timeout)
{
    int ready_count = 0;

    if (count < 0 || (count > 0 && !pollfds))
        return st__fail(EINVAL);
    if (!st__vp)
        return st__fail(EPERM);
    ST__PRESERVE_ERRNO {
        if ((ready_count = poll_or_wait(pollfds, (size_t)count, timeout)) < 0)
            return -1;
    }
    return ready_count;
}
