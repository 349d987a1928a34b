/* The process-wide set of descriptors that a child of st_child_start() must not inherit. */
#include "private_fd.h"

#include "libc.h"
#include "os_thread.h"
#include "vp.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>

constexpr int FDS_PER_PAGE = 1 << 16;
constexpr int MAX_PAGE_COUNT = INT_MAX / FDS_PER_PAGE + 1;

/* An update lasts for one system call, and a freeze for one vfork. */
constexpr st_utime_t RETRY_INTERVAL_US = 50;

/*
 * A fingerprint for each descriptor number, or 0 if it is not private. Only the descriptor's owner
 * writes it. A close(2) by the program leaves it stale, so the child verifies it before closing.
 */
static atomic_uint first_page[FDS_PER_PAGE];
static _Atomic(atomic_uint *) later_pages[MAX_PAGE_COUNT];

static struct {
    atomic_bool is_shared;           /* the process has had two VPs at once */
    atomic_bool is_sole_vp_updating; /* replaces `update_count` until then, with plain stores */
    atomic_int update_count, freeze_count;
    atomic_int blocked_count; /* updates that wait for a freeze; they go before the next freeze */
} lock;

/* ---- The lock ---- */

static bool is_shared(void)
{
    return atomic_load_explicit(&lock.is_shared, memory_order_relaxed);
}

/* Returns the argument for end_update(). */
static bool begin_update(void)
{
    if (st__vp && !is_shared()) {
        atomic_store_explicit(&lock.is_sole_vp_updating, true, memory_order_relaxed);
        atomic_signal_fence(memory_order_seq_cst);
        if (!is_shared())
            return false;
        lock.is_sole_vp_updating = false;
    }
    lock.update_count++;
    if (lock.freeze_count > 0) {
        lock.blocked_count++;
        do {
            lock.update_count--;
            st__sleep_os_thread(RETRY_INTERVAL_US);
            lock.update_count++;
        } while (lock.freeze_count > 0);
        lock.blocked_count--;
    }
    return true;
}

static void end_update(bool is_counted)
{
    if (is_counted)
        lock.update_count--;
    else
        atomic_store_explicit(&lock.is_sole_vp_updating, false, memory_order_release);
}

void st__freeze_private_fds(void)
{
    while (lock.blocked_count > 0)
        st__sleep_os_thread(RETRY_INTERVAL_US);
    lock.freeze_count++;
    while (lock.update_count > 0 || lock.is_sole_vp_updating)
        st__sleep_os_thread(RETRY_INTERVAL_US);
}

void st__unfreeze_private_fds(void)
{
    lock.freeze_count--;
}

void st__share_private_fds(void)
{
    lock.is_shared = true;
}

void st__reset_private_fd_lock(void)
{
    lock.is_sole_vp_updating = false;
    lock.update_count = lock.freeze_count = lock.blocked_count = 0;
}

/* ---- Fingerprints ---- */

/* These run in the child of a vfork, so they make raw system calls, which nothing intercepts. */

/* The low bits of a fingerprint. The others are a hash. */
enum fingerprint_kind : unsigned { PEER_FINGERPRINT = 1, FILE_FINGERPRINT = 2, KIND_MASK = 3 };

/* The hash is 32-bit FNV-1a. */
static unsigned make_fingerprint(enum fingerprint_kind kind, const void *data, size_t size)
{
    unsigned hash = 0x811c9dc5;

    for (size_t i = 0; i < size; i++)
        /* NOLINTNEXTLINE(*UndefinedBinaryOperatorResult): it cannot split integers into bytes */
        hash = (hash ^ ((const unsigned char *)data)[i]) * 0x01000193;
    return (hash & ~KIND_MASK) | kind;
}

/* O_NONBLOCK distinguishes the result of st_open() from a plain open(2) of the same file. */
static unsigned get_file_fingerprint(int fd)
{
    struct stat status = {};

    syscall(SYS_fstat, fd, &status);

    const uint64_t identity[] = {status.st_dev, status.st_ino,
                                 syscall(SYS_fcntl, fd, F_GETFL) & (O_ACCMODE | O_NONBLOCK)};

    return make_fingerprint(FILE_FINGERPRINT, identity, sizeof identity);
}

/* Returns true if `fd` still refers to the file or connection that `fingerprint` was made from. */
static bool matches_fingerprint(int fd, unsigned fingerprint)
{
    struct sockaddr_storage address = {};
    socklen_t size = sizeof address;

    if ((fingerprint & KIND_MASK) == FILE_FINGERPRINT)
        return get_file_fingerprint(fd) == fingerprint;
    if (syscall(SYS_getpeername, fd, &address, &size) < 0) {
        /* A reset connection has no peer. Unlike a new or listening socket, it reports EOF. */
        struct pollfd pollfd = {.fd = fd, .events = POLLRDHUP};

        return errno == ENOTCONN &&
               syscall(SYS_ppoll, &pollfd, 1L, &(struct timespec){}, nullptr, 0L) > 0 &&
               (pollfd.revents & POLLRDHUP);
    }
    if (make_fingerprint(PEER_FINGERPRINT, &address, size) != fingerprint)
        return false;
    /* All unnamed Unix peers are equal, but unlike a socketpair an accepted socket has a name. */
    return size > sizeof(sa_family_t) ||
           (syscall(SYS_getsockname, fd, &address, &size) == 0 && size > sizeof(sa_family_t));
}

/* ---- The set ---- */

static atomic_uint *get_page(int page_index)
{
    return page_index == 0 ? first_page : later_pages[page_index];
}

static unsigned load_fingerprint(int fd)
{
    const atomic_uint *const page = get_page(fd / FDS_PER_PAGE);

    return page ? atomic_load_explicit(&page[fd % FDS_PER_PAGE], memory_order_relaxed) : 0;
}

static void store_fingerprint(int fd, unsigned fingerprint)
{
    atomic_store_explicit(&get_page(fd / FDS_PER_PAGE)[fd % FDS_PER_PAGE], fingerprint,
                          memory_order_relaxed);
}

/* Returns `fd`. Without memory for its page, closes it and fails with ENOMEM. */
static int add_fd(int fd, unsigned fingerprint)
{
    const int page_index = fd / FDS_PER_PAGE;

    if (!get_page(page_index)) {
        atomic_uint *const page = calloc(FDS_PER_PAGE, sizeof *page), *expected = nullptr;

        if (!page) {
            close(fd);
            return st__fail(ENOMEM);
        }
        if (!atomic_compare_exchange_strong(&later_pages[page_index], &expected, page))
            free(page);
    }
    store_fingerprint(fd, fingerprint);
    return fd;
}

void st__close_private_fds_in_child(void)
{
    for (int fd = STDERR_FILENO; fd < INT_MAX;) {
        const unsigned fingerprint = load_fingerprint(++fd);

        if (!get_page(fd / FDS_PER_PAGE))
            fd |= FDS_PER_PAGE - 1;
        else if (fingerprint && matches_fingerprint(fd, fingerprint))
            syscall(SYS_close, fd);
    }
}

int st__accept_private_fd(int listener, struct sockaddr *address, socklen_t *address_size,
                          int flags)
{
    if (flags & SOCK_CLOEXEC)
        return st__libc.accept4(listener, address, address_size, flags);
    if (address && !address_size)
        return st__fail(EFAULT);

    struct sockaddr_storage peer;
    socklen_t peer_size = sizeof peer;
    const bool is_counted = begin_update();
    int fd = st__libc.accept4(listener, (struct sockaddr *)&peer, &peer_size, flags);

    if (fd >= 0)
        fd = add_fd(fd, make_fingerprint(PEER_FINGERPRINT, &peer, peer_size));
    end_update(is_counted);
    if (fd >= 0 && address) {
        memcpy(address, &peer, st__min(*address_size, peer_size));
        *address_size = peer_size;
    }
    return fd;
}

/* open() can block, so it runs outside the lock and O_CLOEXEC covers the interval. */
int st__open_private_fd(const char *path, int flags, mode_t mode)
{
    const int fd = open(path, flags | O_CLOEXEC, mode);

    if (fd < 0 || (flags & O_CLOEXEC))
        return fd;
    if (add_fd(fd, get_file_fingerprint(fd)) < 0)
        return -1;
    fcntl(fd, F_SETFD, 0);
    return fd;
}

int st__close_private_fd(int fd)
{
    if (!load_fingerprint(fd))
        return close(fd);

    const bool is_counted = begin_update();

    store_fingerprint(fd, 0);

    const int result = close(fd);

    end_update(is_counted);
    return result;
}
