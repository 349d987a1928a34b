/* The poller: a table with a slot for each descriptor number, mirrored in one epoll instance. */
#include "core/libc.h"
#include "core/netfd.h"
#include "core/os_thread.h"
#include "core/sanitizers/sanitize.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

constexpr int INITIAL_EVENT_CAPACITY = 64; /* doubles whenever a poll fills the array */

/* Between attempts to create an epoll instance, while there is none. */
constexpr st_utime_t RETRY_INTERVAL_US = 10000;

/* A wait that lasts twice this long has its registration verified. Shorter waits cost nothing. */
constexpr st_utime_t VERIFY_INTERVAL_US = 100000;

/* The VP wakes for a verification only if nothing else has woken it for this long. */
constexpr st_utime_t VERIFY_SLACK_US = 25000;

/* A descriptor with only short waits is verified once in this many intervals. */
constexpr uint32_t BUSY_VERIFY_ROUND_COUNT = 32;

/* epoll reports these whether or not they were requested. */
constexpr uint32_t ERROR_EVENTS = EPOLLERR | EPOLLHUP;

/* An event's data has the descriptor in bits 0 to 30, then ONE_SHOT_TAG, then the generation. */
constexpr uint64_t ONE_SHOT_TAG = UINT64_C(1) << 31;
constexpr uint64_t WAKEUP_EVENT_DATA = UINT64_MAX;

/* ---- The slot table ---- */

static int add_page(struct st__poller *poller, size_t page)
{
    if (page >= poller->page_count) {
        const size_t count = 2 * page + 1;
        struct st__slot **const pages = realloc(poller->pages, count * sizeof *pages);

        if (!pages)
            return -1;
        memset(pages + poller->page_count, 0, (count - poller->page_count) * sizeof *pages);
        poller->pages = pages;
        poller->page_count = count;
    }

    struct st__slot *const slots = calloc(ST__SLOTS_PER_PAGE, sizeof *slots);

    if (!slots)
        return -1;
    for (size_t i = 0; i < ST__SLOTS_PER_PAGE; i++) {
        st__list_init(&slots[i].watches);
        slots[i].fd = (int)(page * ST__SLOTS_PER_PAGE + i);
    }
    poller->pages[page] = slots;
    return 0;
}

struct st__slot *st__slot_get_or_create(struct st__poller *poller, int fd)
{
    struct st__slot *const slot = st__slot_find(poller, fd);

    if (slot || add_page(poller, (size_t)fd / ST__SLOTS_PER_PAGE) < 0)
        return slot;
    return st__slot_find(poller, fd);
}

void st__poller_visit(const struct st__poller *poller,
                      void (*visit)(const struct st__slot *, void *), void *context)
{
    for (size_t page = 0; page < poller->page_count; page++)
        for (size_t i = 0; poller->pages[page] && i < ST__SLOTS_PER_PAGE; i++)
            visit(&poller->pages[page][i], context);
}

static struct st__watch *get_watch(struct st__link *link)
{
    return ST__CONTAINER_OF(link, struct st__watch, waiter.link);
}

/* In a callback watch, waiter.list is the handler instead of the slot's list. */
static inline void notify_watch(const struct st__slot *slot, struct st__watch *watch)
{
    if (ST__UNLIKELY(watch->waiter.list != &slot->watches)) {
        st__list_remove(&watch->waiter.link);
        ((const struct st__watch_handler *)watch->waiter.list)->run(watch);
    } else {
        st__wake(watch->waiter.thread);
    }
}

bool st__slot_has_parked_thread(const struct st__slot *slot)
{
    ST__FOR_EACH (link, &slot->watches)
        if (get_watch(link)->waiter.thread->state == ST__PARKED)
            return true;
    return false;
}

static void set_registration(struct st__poller *poller, struct st__slot *slot, uint32_t interest,
                             enum st__registration registration)
{
    poller->registered_count +=
        (size_t)(registration != ST__UNREGISTERED) - (slot->registration != ST__UNREGISTERED);
    slot->registration = registration;
    slot->interest = interest;
    slot->generation++;
}

static void evict_watch(const struct st__slot *slot, struct st__watch *watch, uint32_t revents)
{
    watch->revents |= revents;
    st__list_detach(&watch->waiter.link);
    notify_watch(slot, watch);
}

/*
 * Marks `slot` unregistered, and wakes and removes the watches of that registration with `revents`.
 * Direct watches stay: they may be for a newer file that has the same number.
 */
static void evict_watches(struct st__poller *poller, struct st__slot *slot, uint32_t revents)
{
    set_registration(poller, slot, 0, ST__UNREGISTERED);
    ST__FOR_EACH (link, &slot->watches)
        if (!get_watch(link)->is_direct)
            evict_watch(slot, get_watch(link), revents);
}

/* ---- The epoll instance ---- */

/*
 * A daemon may close every descriptor that it does not know, and reuse the numbers. The poller
 * recognizes its own by this F_SETSIG value, which has no effect on an epoll instance.
 */
constexpr int OWNER_MARKER_SIGNAL = SIGSTKFLT;

static int create_epoll(void)
{
    int epoll_fd = epoll_create1(EPOLL_CLOEXEC);

    if (epoll_fd >= 0 && epoll_fd <= STDERR_FILENO) {
        const int stdio_fd = epoll_fd;

        epoll_fd = fcntl(stdio_fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        close(stdio_fd);
    }
    if (epoll_fd >= 0)
        fcntl(epoll_fd, F_SETSIG, OWNER_MARKER_SIGNAL);
    return epoll_fd;
}

/* Returns true if there is no epoll instance, for example because the program has closed it. */
static bool detect_closed_epoll(struct st__poller *poller)
{
    ST__PRESERVE_ERRNO {
        if (poller->epoll_fd >= 0 && fcntl(poller->epoll_fd, F_GETSIG) != OWNER_MARKER_SIGNAL) {
            poller->epoll_fd = -1;
            poller->is_populated = false;
        }
    }
    return poller->epoll_fd < 0;
}

static int submit_registration(struct st__poller *poller, struct st__slot *slot, int operation,
                               uint32_t interest, enum st__registration registration)
{
    const bool is_one_shot = registration == ST__ONE_SHOT;
    struct epoll_event event = {
        .events = interest | (is_one_shot ? EPOLLONESHOT : 0) |
                  (registration == ST__EDGE_TRIGGERED ? EPOLLET : 0),
        .data.u64 = (uint64_t)(slot->generation + 1) << 32 | (is_one_shot ? ONE_SHOT_TAG : 0) |
                    (uint32_t)slot->fd,
    };

    if (epoll_ctl(poller->epoll_fd, operation, slot->fd, &event) < 0)
        return -1;
    set_registration(poller, slot, interest, registration);
    return 0;
}

/*
 * Returns true if errno, from epoll_ctl(), says that the number no longer refers to the registered
 * file.
 */
static bool is_file_replaced_error(void)
{
    return errno == ENOENT || errno == EBADF || errno == EPERM;
}

/*
 * Updates the registration under parked watches. On failure they wake, and find the error on
 * retrying.
 */
static void submit_or_evict(struct st__poller *poller, struct st__slot *slot, int operation,
                            uint32_t interest)
{
    if (submit_registration(poller, slot, operation, interest, slot->registration) < 0)
        evict_watches(poller, slot, is_file_replaced_error() ? POLLNVAL : 0);
}

/* Edge-triggered, so that the eventfd never has to be read. */
static int register_wakeup_fd(const struct st__poller *poller, int wakeup_fd)
{
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.u64 = WAKEUP_EVENT_DATA};

    return epoll_ctl(poller->epoll_fd, EPOLL_CTL_ADD, wakeup_fd, &event);
}

/* Registers every slot that has watches in an empty epoll instance, which it creates if needed. */
ST__SLOW static int populate_epoll(struct st__poller *poller)
{
    if (detect_closed_epoll(poller))
        poller->epoll_fd = create_epoll();
    if (poller->epoll_fd < 0)
        return -1;
    /* If the program has closed wakeup_fd, all other I/O must still work. */
    if (poller->wakeup_fd >= 0 && register_wakeup_fd(poller, poller->wakeup_fd) < 0 &&
        errno == ENOMEM) {
        st__poller_drop(poller);
        return -1;
    }
    for (size_t page = 0; page < poller->page_count; page++) {
        for (size_t i = 0; poller->pages[page] && i < ST__SLOTS_PER_PAGE; i++) {
            struct st__slot *const slot = &poller->pages[page][i];

            if (st__list_is_empty(&slot->watches))
                set_registration(poller, slot, 0, ST__UNREGISTERED);
            else if (slot->registration != ST__UNREGISTERED)
                submit_or_evict(poller, slot, EPOLL_CTL_ADD, slot->interest);
        }
    }
    poller->is_populated = true;
    return 0;
}

static int ensure_populated(struct st__poller *poller)
{
    return poller->is_populated ? 0 : populate_epoll(poller);
}

int st__poller_init(struct st__poller *poller)
{
    *poller = (struct st__poller){
        .epoll_fd = -1, .wakeup_fd = -1, .event_capacity = INITIAL_EVENT_CAPACITY, .round = 1};
    st__list_init(&poller->direct_waits);
    poller->lacks_pwait2 = st__is_under_valgrind(); /* which may warn of an unknown system call */
    poller->events = malloc(INITIAL_EVENT_CAPACITY * sizeof *poller->events);
    return poller->events ? populate_epoll(poller) : -1;
}

void st__poller_drop(struct st__poller *poller)
{
    if (!detect_closed_epoll(poller))
        close(poller->epoll_fd);
    poller->epoll_fd = -1;
    poller->is_populated = false;
}

void st__poller_replace(struct st__poller *poller)
{
    st__poller_drop(poller);
    poller->epoll_fd = create_epoll();
}

void st__poller_destroy(struct st__poller *poller)
{
    st__poller_drop(poller);
    for (size_t page = 0; page < poller->page_count; page++)
        free(poller->pages[page]);
    free(poller->pages);
    free(poller->events);
    free(poller->pollfds);
}

int st__poller_add_wakeup_fd(struct st__poller *poller, int wakeup_fd)
{
    detect_closed_epoll(poller);
    if (ensure_populated(poller) < 0 || register_wakeup_fd(poller, wakeup_fd) < 0)
        return -1;
    poller->wakeup_fd = wakeup_fd;
    return 0;
}

int st__poller_wake(const struct st__poller *poller)
{
    if (poller->wakeup_fd >= 0 &&
        st__libc.write(poller->wakeup_fd, &(uint64_t){1}, sizeof(uint64_t)) > 0)
        return -1;

    const int event_fd = eventfd(1, EFD_CLOEXEC);

    if (event_fd >= 0)
        register_wakeup_fd(poller, event_fd);
    return event_fd;
}

/* ---- Watches ---- */

/*
 * Adds `events` to the slot's registration if that is still valid. Otherwise leaves it
 * unregistered.
 */
static int renew_registration(struct st__poller *poller, struct st__slot *slot, uint32_t events,
                              enum st__registration registration)
{
    if (ensure_populated(poller) < 0)
        return -1;
    if (slot->registration == ST__UNREGISTERED)
        return 0;
    if (registration != ST__ONE_SHOT || !st__list_is_empty(&slot->watches))
        events |= slot->interest;
    if (submit_registration(poller, slot, EPOLL_CTL_MOD, events, registration) == 0)
        return 0;
    if (detect_closed_epoll(poller))
        return renew_registration(poller, slot, events, registration);
    if (!is_file_replaced_error())
        return -1;
    evict_watches(poller, slot, POLLNVAL);
    return 0;
}

static int register_interest(struct st__poller *poller, struct st__slot *slot, uint32_t events,
                             enum st__registration registration)
{
    if (renew_registration(poller, slot, events, registration) < 0)
        return -1;
    if (slot->registration != ST__UNREGISTERED)
        return 0;
    if (submit_registration(poller, slot, EPOLL_CTL_ADD, events, registration) == 0)
        return 0;
    if (detect_closed_epoll(poller))
        return register_interest(poller, slot, events, registration);
    /* EEXIST: the program closed the number, and then duplicated the same file onto it. */
    return errno == EEXIST ? submit_registration(poller, slot, EPOLL_CTL_MOD, events, registration)
                           : -1;
}

int st__add_watch(struct st__slot *slot, struct st__watch *watch, uint32_t events,
                  enum st__registration registration)
{
    struct st__poller *const poller = &st__vp->poller;

    if (slot->registration != registration || (events & ~slot->interest)) {
        ST__PRESERVE_ERRNO {
            if (register_interest(poller, slot, events, registration) < 0)
                return -1;
        }
    } else {
        if (ST__UNLIKELY(!slot->wait_round)) {
            slot->next_unverified = poller->unverified;
            poller->unverified = slot;
        }
        slot->wait_round = poller->round;
    }
    watch->events = events;
    watch->revents = 0;
    watch->skipped_read = watch->is_direct = false;
    st__add_waiter(&slot->watches, &watch->waiter);
    return 0;
}

int st__add_callback_watch(struct st__slot *slot, struct st__watch *watch, uint32_t events,
                           struct st__watch_handler *handler, st_thread_t owner)
{
    if (st__add_watch(slot, watch, events, ST__PERSISTENT) < 0)
        return -1;
    st__vp->current->waiters = watch->waiter.sibling;
    watch->waiter.thread = owner;
    watch->waiter.list = handler;
    return 0;
}

int st__slot_register_once(struct st__poller *poller, struct st__slot *slot, uint32_t events)
{
    return register_interest(poller, slot, events, ST__ONE_SHOT);
}

int st__slot_revalidate(struct st__poller *poller, struct st__slot *slot)
{
    return slot->registration == ST__UNREGISTERED
               ? 0
               : renew_registration(poller, slot, 0, slot->registration);
}

bool st__slot_verify(struct st__poller *poller, struct st__slot *slot)
{
    if (slot->registration == ST__UNREGISTERED || !poller->is_populated)
        return true;
    if (submit_registration(poller, slot, EPOLL_CTL_MOD, slot->interest, slot->registration) == 0)
        return true;
    evict_watches(poller, slot, 0);
    return false;
}

void st__slot_query_rcvlowat(struct st__slot *slot)
{
    int size = 1;

    ST__PRESERVE_ERRNO
        getsockopt(slot->fd, SOL_SOCKET, SO_RCVLOWAT, &size, &(socklen_t){sizeof size});
    slot->rcvlowat = size > 1 ? ST__RCVLOWAT_RAISED : ST__RCVLOWAT_DEFAULT;
}

/* epoll does not report data below SO_RCVLOWAT, which a watch's skipped read would return. */
static void wake_readers_below_rcvlowat(struct st__slot *slot)
{
    ST__FOR_EACH (link, &slot->watches) {
        struct st__watch *const watch = get_watch(link);

        if (!(watch->events & POLLIN) || !watch->skipped_read)
            continue;
        st__slot_query_rcvlowat(slot);
        if (slot->rcvlowat == ST__RCVLOWAT_RAISED) {
            watch->revents |= POLLIN;
            st__wake(watch->waiter.thread);
        }
    }
}

static void run_verification_round(struct st__poller *poller)
{
    for (struct st__slot **link = &poller->unverified, *slot; (slot = *link);) {
        const bool is_busy = slot->wait_round == poller->round;

        if (!st__list_is_empty(&slot->watches) &&
            (!is_busy || (poller->round / 2 + (uint32_t)slot->fd) % BUSY_VERIFY_ROUND_COUNT == 0) &&
            st__slot_verify(poller, slot))
            wake_readers_below_rcvlowat(slot);
        if (is_busy) {
            link = &slot->next_unverified;
        } else {
            *link = slot->next_unverified;
            slot->wait_round = 0;
        }
    }
    poller->round += 2;
}

st_utime_t st__poller_verify_slots(struct st__poller *poller, st_utime_t now)
{
    if (poller->unverified && now >= poller->next_round_time) {
        run_verification_round(poller);
        poller->next_round_time = now + VERIFY_INTERVAL_US;
    }
    return poller->unverified ? poller->next_round_time - now + VERIFY_SLACK_US
                              : ST_UTIME_NO_TIMEOUT;
}

static void unregister_slot(struct st__poller *poller, struct st__slot *slot)
{
    /*
     * close() does not remove a registration while any descriptor refers to the file. A one-shot
     * registration can stay, because its single event will have a stale generation.
     */
    if (slot->registration >= ST__PERSISTENT && poller->is_populated)
        epoll_ctl(poller->epoll_fd, EPOLL_CTL_DEL, slot->fd, nullptr);
    set_registration(poller, slot, 0, ST__UNREGISTERED);
}

void st__slot_clear(struct st__poller *poller, struct st__slot *slot, uint32_t revents)
{
    unregister_slot(poller, slot);
    ST__FOR_EACH (link, &slot->watches)
        evict_watch(slot, get_watch(link), revents);
}

/* ---- Polling ---- */

static void dispatch_event(struct st__poller *poller, struct st__slot *slot, uint32_t revents)
{
    uint32_t requested_events = 0, unmet_events = 0;

    ST__FOR_EACH (link, &slot->watches) {
        struct st__watch *const watch = get_watch(link);
        const uint32_t events = watch->events | ERROR_EVENTS;

        if (watch->is_direct)
            continue;
        requested_events |= events;
        watch->revents |= revents & events;
        if (watch->revents)
            notify_watch(slot, watch);
        else
            unmet_events |= events;
    }

    if (slot->registration == ST__ONE_SHOT) {
        if (unmet_events)
            submit_or_evict(poller, slot, EPOLL_CTL_MOD, unmet_events);
    } else if (!requested_events) {
        unregister_slot(poller, slot);
    } else if (revents & ~requested_events) {
        submit_or_evict(poller, slot, EPOLL_CTL_MOD, requested_events);
    }
}

static void dispatch_events(struct st__poller *poller, int count)
{
    bool has_stale_event = false;

    for (int i = 0; i < count; i++) {
        const uint64_t data = poller->events[i].data.u64;
        const size_t fd = data & (ONE_SHOT_TAG - 1);

        if (data == WAKEUP_EVENT_DATA)
            continue;

        struct st__slot *const slot =
            &poller->pages[fd / ST__SLOTS_PER_PAGE][fd % ST__SLOTS_PER_PAGE];

        if (slot->generation == data >> 32)
            dispatch_event(poller, slot, poller->events[i].events);
        else if (!(data & ONE_SHOT_TAG))
            has_stale_event = true;
    }
    /*
     * The program closed a registered number, and the file is still open elsewhere. No number is
     * left to unregister it by and it would report forever, so replace the epoll instance.
     */
    if (has_stale_event)
        st__poller_replace(poller);
}

/* epoll_wait() with a `timeout` in microseconds. Returns the number of events, or -1. */
static int wait_precisely(struct st__poller *poller, st_utime_t timeout)
{
    const struct timespec duration = st__get_sleep_duration(timeout);
    int count;

    if (!poller->lacks_pwait2) {
        count = (int)syscall(SYS_epoll_pwait2, poller->epoll_fd, poller->events,
                             poller->event_capacity, &duration, nullptr, 0);
        /* Linux before 5.11 fails with ENOSYS, and older seccomp profiles with EPERM. */
        if (count >= 0 || (errno != ENOSYS && errno != EPERM))
            return count;
        poller->lacks_pwait2 = true;
    }
    count = st__libc.ppoll(&(struct pollfd){poller->epoll_fd, POLLIN, 0}, 1, &duration, nullptr);
    if (count <= 0)
        return count;
    return st__libc.epoll_wait(poller->epoll_fd, poller->events, poller->event_capacity, 0);
}

static bool grow_events(struct st__poller *poller)
{
    struct epoll_event *const events =
        reallocarray(poller->events, 2 * (size_t)poller->event_capacity, sizeof *events);

    if (events) {
        poller->events = events;
        poller->event_capacity *= 2;
    }
    return events != nullptr;
}

static void poll_epoll(struct st__poller *poller, st_utime_t timeout)
{
    int count;

    if (!poller->is_populated) {
        /* populate_epoll() may wake threads, so this poll must not sleep. */
        if (populate_epoll(poller) < 0) {
            st__sleep_os_thread(st__min(timeout, RETRY_INTERVAL_US));
            return;
        }
        timeout = 0;
    }
    /*
     * Every ready descriptor must be seen now, or its thread could time out with data waiting. So a
     * call that filled `events`, or failed with EINTR as it does after SIGCONT, is repeated.
     */
    for (;; timeout = 0) {
        if (timeout == 0 || timeout == ST_UTIME_NO_TIMEOUT)
            count = st__libc.epoll_wait(poller->epoll_fd, poller->events, poller->event_capacity,
                                        timeout == 0 ? 0 : -1);
        else
            count = wait_precisely(poller, timeout);
        if (count < 0 && errno == EINTR && timeout != 0)
            continue;
        if (count < 0)
            detect_closed_epoll(poller);
        dispatch_events(poller, count);
        if (count < poller->event_capacity || !poller->is_populated || !grow_events(poller))
            return;
    }
}

void st__poller_poll(struct st__poller *poller, st_utime_t timeout)
{
    if (st__list_is_empty(&poller->direct_waits)) {
        if (timeout != 0 || poller->registered_count > 0)
            poll_epoll(poller, timeout);
        return;
    }

    /* ppoll() would not notice that another file has the epoll descriptor's number. */
    const bool can_sleep = poller->is_populated && timeout != 0 &&
                           (poller->registered_count == 0 || !detect_closed_epoll(poller));
    const struct st__direct_result result = st__poll_direct_waits(poller, can_sleep ? timeout : 0);
    const bool has_work =
        result.has_direct_events || st__run_queue_get_length(&st__vp->run_queue) > 0;

    /* Direct waits are the most recent, so they are woken last. */
    if (result.has_epoll_events || !poller->is_populated)
        poll_epoll(poller, poller->is_populated || has_work ? 0 : timeout);
    if (result.has_direct_events)
        st__wake_direct_waits(poller);
}
