/*
 * Hooks for accept(), which has no equivalent of MSG_DONTWAIT. A listener is often shared, so the
 * hook must not change its O_NONBLOCK. It polls before accept4() instead, and excludes other
 * acceptors between the two calls: those of this process by a table, and others by a record lock.
 */
#include "accept.h"
#include "fd_wait.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

ST__DEFINE_LINK_ANCHOR(accept);

/* ---- Excluding the acceptors of this process ---- */

/* One for each OS thread that is inside accept(). Only the pages that are used cost memory. */
constexpr size_t MAX_ACCEPTOR_COUNT = 65536;

/* Long enough for another thread's poll() and accept4(). */
constexpr struct timespec EXCLUSION_RETRY_INTERVAL = {.tv_nsec = 50'000};

/* An entry is one of these, or encode_acceptor()'s result. */
enum : int { ENTRY_FREE = 0, ENTRY_FD_CLOSED = INT_MIN };

/*
 * An acceptor adds its entry, and then looks for others on the same socket. A hooked one that finds
 * any retries later: an unhooked one is inside libc's call, and takes the next connection. An
 * unhooked one waits for the hooked ones, which never block while they have an entry.
 */
static atomic_int acceptors[MAX_ACCEPTOR_COUNT];

/* The entries from this index on have never been used. */
static atomic_size_t used_entry_count;

/* Set while this OS thread may have a hooked entry, which a signal handler must not wait for. */
static thread_local volatile sig_atomic_t is_in_hooked_attempt;

static void reset_acceptors(void)
{
    for (size_t i = 0; i < used_entry_count; i++)
        acceptors[i] = ENTRY_FREE;
}

[[gnu::constructor(101)]] static void register_fork_handler(void)
{
    pthread_atfork(nullptr, nullptr, reset_acceptors);
}

static bool is_valid_fd(int fd)
{
    return fd >= 0 && fd < INT_MAX;
}

static int encode_acceptor(int fd, bool is_hooked)
{
    return is_hooked ? fd + 1 : -(fd + 1);
}

/* Returns the new entry, or nullptr if the table is full. */
static atomic_int *add_acceptor(int fd, bool is_hooked)
{
    for (size_t i = 0; i < MAX_ACCEPTOR_COUNT; i++) {
        if (used_entry_count == i)
            atomic_compare_exchange_strong(&used_entry_count, &(size_t){i}, i + 1);
        if (acceptors[i] == ENTRY_FREE &&
            atomic_compare_exchange_strong(&acceptors[i], &(int){ENTRY_FREE},
                                           encode_acceptor(fd, is_hooked)))
            return &acceptors[i];
    }
    return nullptr;
}

static void remove_acceptor(void *entry)
{
    if (entry)
        *(atomic_int *)entry = ENTRY_FREE;
}

void st__forget_unhooked_acceptors(int fd)
{
    for (size_t i = 0; i < used_entry_count && is_valid_fd(fd); i++) {
        int expected = encode_acceptor(fd, false);

        /* The child of vfork() shares the table, but not the descriptors. */
        if (acceptors[i] == expected && getpid() == st__cached_pid)
            atomic_compare_exchange_strong(&acceptors[i], &expected, ENTRY_FD_CLOSED);
    }
}

static bool is_same_socket(int fd, int other_fd)
{
    struct stat status, other_status;

    return fd == other_fd ||
           (fstat(fd, &status) == 0 && fstat(other_fd, &other_status) == 0 &&
            status.st_dev == other_status.st_dev && status.st_ino == other_status.st_ino);
}

/* Looks for an entry other than `own_entry` for the socket of `fd`. */
static bool has_other_acceptor(int fd, const atomic_int *own_entry, bool include_unhooked)
{
    int unrelated_entry = ENTRY_FREE; /* saves the fstat() calls for a pool on another listener */

    for (size_t i = 0; i < used_entry_count; i++) {
        const int entry = acceptors[i];

        if (entry == ENTRY_FREE || entry == ENTRY_FD_CLOSED || entry == unrelated_entry ||
            (entry < 0 && !include_unhooked) || &acceptors[i] == own_entry)
            continue;
        if (is_same_socket(fd, (entry < 0 ? -entry : entry) - 1))
            return true;
        unrelated_entry = entry;
    }
    return false;
}

/* Makes libc's call, which is accept() if `flags` is nullptr, with an entry in `acceptors`. */
static int accept_unhooked(int fd, struct sockaddr *address, socklen_t *size, const int *flags)
{
    atomic_int *const entry = is_valid_fd(fd) ? add_acceptor(fd, false) : nullptr;
    struct _pthread_cleanup_buffer cleanup;

    _pthread_cleanup_push(&cleanup, remove_acceptor, entry);
    ST__PRESERVE_ERRNO
        while (entry && !is_in_hooked_attempt && has_other_acceptor(fd, entry, false))
            NEXT(nanosleep)(&EXCLUSION_RETRY_INTERVAL, nullptr);

    const int client =
        flags ? NEXT(accept4)(fd, address, size, *flags) : NEXT(accept)(fd, address, size);

    _pthread_cleanup_pop(&cleanup, 1);
    return client;
}

/* ---- Excluding other processes ---- */

/*
 * Returns false only if another process holds the lock. Every version of libst-hook takes a write
 * lock that covers this byte for each accept, since it cannot know when another process joins. The
 * byte is beyond any data, in case `fd` is a file on which the caller has locks.
 */
static bool set_record_lock(int fd, short type)
{
    const struct flock lock = {.l_type = type, .l_start = INT64_MAX, .l_len = 1};

    return NEXT(fcntl)(fd, F_SETLK, &lock) == 0 || (errno != EAGAIN && errno != EACCES);
}

/* ---- Accepting ---- */

static void end_hooked_attempt(void *entry)
{
    remove_acceptor(entry);
    is_in_hooked_attempt = false;
}

/* Errors: EAGAIN, the backlog is empty or another acceptor is using `fd`. */
static int try_accept(int fd, struct sockaddr *address, socklen_t *size, int flags)
{
    int client = -1, error = EAGAIN;

    is_in_hooked_attempt = true;

    atomic_int *const entry = add_acceptor(fd, true);
    struct _pthread_cleanup_buffer cleanup;

    _pthread_cleanup_push(&cleanup, end_hooked_attempt, entry);
    if (entry && !has_other_acceptor(fd, entry, true) && set_record_lock(fd, F_WRLCK)) {
        if (st__poll_fd(fd, POLLIN) && (client = NEXT(accept4)(fd, address, size, flags)) < 0)
            error = errno;
        set_record_lock(fd, F_UNLCK);
    }
    _pthread_cleanup_pop(&cleanup, 1);
    return client < 0 ? st__fail(error) : client;
}

static int accept_parking(int fd, struct sockaddr *address, socklen_t *size, int flags)
{
    /* Only chooses which check comes first, so it is harmless if stale. */
    static thread_local bool was_last_listener_blocking;
    struct st__wait_state state = {.fd = fd, .events = POLLIN};

    if (st__charge_read(fd, true) < 0)
        return -1;
    if (!was_last_listener_blocking && !(was_last_listener_blocking = st__is_blocking_fd(&state)))
        return NEXT(accept4)(fd, address, size, flags);

    int client = try_accept(fd, address, size, flags);

    if (client >= 0 || errno != EAGAIN)
        return client;
    if (!(was_last_listener_blocking = st__is_blocking_fd(&state)) ||
        st__get_socket_option(fd, SO_ACCEPTCONN) != 1)
        return NEXT(accept4)(fd, address, size, flags);
    do {
        if (st__wait_for_fd(&state) < 0)
            return -1;
    } while ((client = try_accept(fd, address, size, flags)) < 0 && errno == EAGAIN);
    return client;
}

int accept4(int fd, struct sockaddr *address, socklen_t *size, int flags)
{
    if (!st__is_hooked() || !is_valid_fd(fd) || (flags & ~(SOCK_CLOEXEC | SOCK_NONBLOCK)))
        return accept_unhooked(fd, address, size, &flags);

    const int saved_errno = errno;

    return (int)st__finish_call(accept_parking(fd, address, size, flags), saved_errno);
}

int accept(int fd, struct sockaddr *address, socklen_t *size)
{
    return st__is_hooked() ? accept4(fd, address, size, 0)
                           : accept_unhooked(fd, address, size, nullptr);
}
