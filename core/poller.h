/* The I/O queue: the threads waiting on each descriptor, and the epoll instance that wakes them. */
#ifndef ST_POLLER_H
#define ST_POLLER_H

#include "timer.h"

#include <stdint.h>

enum { ST__SLOTS_PER_PAGE = 128 };

enum st__registration : uint8_t {
    ST__UNREGISTERED,
    /* For a long wait on a raw descriptor, which the program may close at any time. */
    ST__ONE_SHOT,
    /* For a netfd: level-triggered, and kept until an event finds no watch. */
    ST__PERSISTENT,
    /* For a netfd that epoll reports as failed or shut down although its calls would block. */
    ST__EDGE_TRIGGERED,
};

/* The state of one descriptor number. A slot's address never changes. */
struct st__slot {
    struct st__link watches;
    int fd;
    uint32_t generation; /* an event with another value is stale */
    uint32_t interest;   /* the registered events; includes those of every parked watch */
    enum st__registration registration;
    enum : uint8_t { ST__RCVLOWAT_UNKNOWN, ST__RCVLOWAT_DEFAULT, ST__RCVLOWAT_RAISED } rcvlowat;

    /* In the poller's list of slots that were waited on without an epoll_ctl() call. */
    struct st__slot *next_unverified;
    uint32_t wait_round; /* the poller's `round` at the last such wait; 0 if not in the list */
};

struct st__poller {
    int epoll_fd;      /* or -1 */
    bool is_populated; /* the epoll instance has every registration of the table */
    int wakeup_fd;     /* the inbox's, or -1 */
    size_t registered_count;
    struct st__slot **pages; /* the slots, by descriptor number */
    size_t page_count;
    struct epoll_event *events;
    int event_capacity;
    bool lacks_pwait2;

    /* Waits for raw descriptors that are not registered with epoll, and the array for ppoll(). */
    struct st__link direct_waits;
    struct pollfd *pollfds;
    size_t pollfd_capacity;
    unsigned blocking_poll_count; /* polls left before a non-blocking one is tried again */

    /* For st__poller_verify_slots(). */
    struct st__slot *unverified;
    uint32_t round; /* odd, so never 0 */
    st_utime_t next_round_time;
};

struct st__watch;

int st__poller_init(struct st__poller *poller);
void st__poller_destroy(struct st__poller *poller);

/* Closes the epoll descriptor without unregistering anything. The next use creates another. */
void st__poller_drop(struct st__poller *poller);

/* st__poller_drop(), and creates the new instance at once, while a descriptor number is free. */
void st__poller_replace(struct st__poller *poller);

/* Makes each write to the eventfd `wakeup_fd` end a poll. */
int st__poller_add_wakeup_fd(struct st__poller *poller, int wakeup_fd);

/*
 * Ends the current or next poll, from another OS thread, even if there is no wakeup_fd. Returns a
 * descriptor to close after the VP has woken, or -1.
 */
int st__poller_wake(const struct st__poller *poller);

/* Wakes the watches that have events, waiting up to `timeout` for one. May return early. */
void st__poller_poll(struct st__poller *poller, st_utime_t timeout);

/*
 * A program may dup2() or close and reopen the number under a netfd, which a wait that reuses the
 * registration cannot notice. This renews the registrations under such waits once they last, and
 * wakes the watches whose file has changed. `now` is st__get_monotonic_time(). Returns how long
 * until the next call is due, or ST_UTIME_NO_TIMEOUT.
 */
st_utime_t st__poller_verify_slots(struct st__poller *poller, st_utime_t now);

struct st__direct_result {
    bool has_epoll_events, has_direct_events;
};

/* raw_poll.c: waits up to `timeout` for an event of a direct wait or of the epoll instance. */
struct st__direct_result st__poll_direct_waits(struct st__poller *poller, st_utime_t timeout);

/* raw_poll.c: wakes the direct waits for which that call has just found events. */
void st__wake_direct_waits(struct st__poller *poller);

/* Converts `timeout` for a poll. Linux may extend a sleep by 0.5%, so a long one ends early. */
static inline struct timespec st__get_sleep_duration(st_utime_t timeout)
{
    constexpr st_utime_t LONG_SLEEP_US = ST__SECOND_US / 10;
    constexpr st_utime_t UNDERSHOOT_DIVISOR = 128;

    return st__to_timespec(timeout - (timeout > LONG_SLEEP_US ? timeout / UNDERSHOOT_DIVISOR : 0));
}

/* Adds `events` to the slot's registration, and makes that one-shot. Errors: epoll_ctl's. */
int st__slot_register_once(struct st__poller *poller, struct st__slot *slot, uint32_t events);

/* Returns the slot of the open descriptor `fd`. Errors: ENOMEM. */
struct st__slot *st__slot_get_or_create(struct st__poller *poller, int fd);

/* Calls visit(slot, context) for each slot, in order of descriptor number. */
void st__poller_visit(const struct st__poller *poller,
                      void (*visit)(const struct st__slot *, void *), void *context);

/* Returns the slot of any number `fd`, or nullptr if it has none yet. */
static inline struct st__slot *st__slot_find(const struct st__poller *poller, int fd)
{
    const size_t page = (size_t)fd / ST__SLOTS_PER_PAGE;

    if (page >= poller->page_count || !poller->pages[page])
        return nullptr;
    return &poller->pages[page][(size_t)fd % ST__SLOTS_PER_PAGE];
}

/* For a new netfd: evicts the slot's watches if they were for a file that has since been closed. */
int st__slot_revalidate(struct st__poller *poller, struct st__slot *slot);

/*
 * Returns true if the slot is registered for the file that its number refers to now. Otherwise
 * wakes its watches with no events, so that they register the new file.
 */
bool st__slot_verify(struct st__poller *poller, struct st__slot *slot);

/* Updates slot->rcvlowat from the socket's SO_RCVLOWAT. Preserves errno. */
void st__slot_query_rcvlowat(struct st__slot *slot);

/* Returns true if a thread is parked on the slot's descriptor. */
bool st__slot_has_parked_thread(const struct st__slot *slot);

/* Unregisters the descriptor, and wakes its watches with these `revents`. */
void st__slot_clear(struct st__poller *poller, struct st__slot *slot, uint32_t revents);

/*
 * Adds `watch` for the poll(2) `events` to `slot`; the caller must park next. Fails with EPERM for
 * a file that epoll does not support, such as a regular file, which is always ready.
 */
int st__add_watch(struct st__slot *slot, struct st__watch *watch, uint32_t events,
                  enum st__registration registration);

/*
 * What a callback watch calls instead of waking a thread: once, after it has been removed, for an
 * event or an eviction. `run` may wake threads, but must not park, or add or remove watches.
 */
struct st__watch_handler {
    void (*run)(struct st__watch *watch);
};

/*
 * st__add_watch() for a netfd's `slot` and no waiting thread. Thread dumps attribute the watch to
 * `owner`, which must not exit before it is removed. Destroying the VP abandons it.
 */
int st__add_callback_watch(struct st__slot *slot, struct st__watch *watch, uint32_t events,
                           struct st__watch_handler *handler, st_thread_t owner);

#endif
