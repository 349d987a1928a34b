/*
 * Decides whether a thread parks or blocks for a contended lock.
 *
 * Code that keeps state for each OS thread across a lock call must not park there, or a second
 * green thread would enter that state: allocators are the main case. Such code never switches or
 * sleeps while it holds a lock. So a waiter parks if the holder is a green thread that is switched
 * out, or an OS thread that sleeps or keeps the lock for long. Until then it blocks as libc does.
 */
#include "lock_wait.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/syscall.h>

/* A blocked waiter examines the holder this often. Most critical sections are far shorter. */
constexpr st_utime_t BLOCK_INTERVAL_US = 500;

/* One sample could see a thread that has released the lock and now waits for it. */
constexpr unsigned ASLEEP_SAMPLE_COUNT = 2;

/* A waiter parks after blocking for this long, which is more than a holder's preemption takes. */
constexpr st_utime_t MAX_BLOCK_US = 50'000;

/* The same where the program contains the allocator. It only ends what would be a deadlock. */
constexpr st_utime_t MAX_PROGRAM_BLOCK_US = 1'000'000;

/* Other processes, pthread_cond_wait() and a holder's death release a lock without a wake-up. */
constexpr st_utime_t MIN_POLL_INTERVAL_US = 1000;

thread_local struct st__held_locks st__held_locks;

struct st__owner st__find_lock_holder(const void *lock)
{
    for (size_t i = 0; i < st__held_locks.count; i++)
        if (st__held_locks.entries[i].lock == lock)
            return (struct st__owner){st__held_locks.entries[i].thread_id, st__get_os_thread_id()};
    return (struct st__owner){};
}

/* ---- Callers that must not park ---- */

struct code_segment {
    uintptr_t start, size;
    bool is_in_program;
};

/* OpenSSL's error queue is state of the OS thread, like an allocator's cache. */
static struct code_segment allocator_code, openssl_code;

static bool contains_address(const struct code_segment *segment, const void *address)
{
    return (uintptr_t)address - segment->start < segment->size;
}

/* Replaces *arg, whose `start` is an address, with the segment that contains that address. */
static int match_segment(struct dl_phdr_info *object, size_t, void *arg)
{
    struct code_segment *const result = arg;

    for (const ElfW(Phdr) *header = object->dlpi_phdr;
         header < object->dlpi_phdr + object->dlpi_phnum; header++) {
        const struct code_segment segment = {object->dlpi_addr + header->p_vaddr, header->p_memsz,
                                             !*object->dlpi_name};

        if (header->p_type == PT_LOAD && contains_address(&segment, (void *)result->start)) {
            *result = segment;
            return 1;
        }
    }
    return 0;
}

static struct code_segment find_code_segment(const char *function_name)
{
    struct code_segment segment = {.start = (uintptr_t)dlsym(RTLD_DEFAULT, function_name)};

    if (segment.start)
        dl_iterate_phdr(match_segment, &segment);
    else
        dlerror(); /* clears the message, which the program would attribute to its own call */
    return segment;
}

static bool is_in_excluded_library(const void *caller)
{
    return (contains_address(&allocator_code, caller) && !allocator_code.is_in_program) ||
           (contains_address(&openssl_code, caller) && !openssl_code.is_in_program);
}

bool st__may_caller_park(const void *caller)
{
    return st__is_hooked() && !is_in_excluded_library(caller);
}

/* ---- The registry of hooked VPs ---- */

static thread_local struct vp_entry {
    struct st__link link;
    const struct st__vp *vp;
    pid_t os_thread_id;
    struct st__cleanup cleanup;
} own_entry;

static struct st__link vp_entries = {&vp_entries, &vp_entries};
static pthread_mutex_t vp_entries_lock = PTHREAD_MUTEX_INITIALIZER;

static void unregister_vp(struct st__cleanup *)
{
    NEXT(pthread_mutex_lock)(&vp_entries_lock);
    st__list_remove(&own_entry.link);
    NEXT(pthread_mutex_unlock)(&vp_entries_lock);
    own_entry.vp = nullptr;
    st__held_locks.count = 0;
}

static void register_vp(void)
{
    own_entry.vp = st__vp;
    own_entry.os_thread_id = gettid();
    NEXT(pthread_mutex_lock)(&vp_entries_lock);
    st__list_append(&vp_entries, &own_entry.link);
    NEXT(pthread_mutex_unlock)(&vp_entries_lock);
}

static void reset_registry_after_fork(void)
{
    pthread_mutex_init(&vp_entries_lock, nullptr);
    st__list_init(&vp_entries);
    if (own_entry.vp)
        register_vp();
}

/* A sanitizer defines malloc() too, but has its own locks and forwards the program's calls. */
[[gnu::constructor(101)]] static void init_process(void)
{
    if (!find_code_segment("__sanitizer_get_heap_size").size)
        allocator_code = find_code_segment("malloc");
    openssl_code = find_code_segment("CRYPTO_THREAD_write_lock");
    pthread_atfork(nullptr, nullptr, reset_registry_after_fork);
}

void st__init_lock_waits(void)
{
    register_vp();
    st__push_vp_cleanup(&own_entry.cleanup, unregister_vp);
}

/* ---- Examining the holder ---- */

struct lock_wait {
    const struct st__lock_type *type;
    void *lock;
    const void *key;        /* the address to park on */
    struct st__owner owner; /* the last one seen */
    int result;             /* of the validation step */
    st_utime_t blocked_time, parked_time;
    unsigned asleep_sample_count;
};

static bool has_same_owner(const struct lock_wait *wait)
{
    const struct st__owner owner = wait->type->wait_type.get_owner(wait->key);

    return owner.thread_id == wait->owner.thread_id &&
           owner.os_thread_id == wait->owner.os_thread_id;
}

/* Returns true if wait->owner still held the lock at a time when `vp` ran another thread. */
static bool is_switched_out_on(const struct st__vp *vp, const struct lock_wait *wait)
{
    const uint64_t switch_count = st__load_switch_count(vp);
    const uint64_t running_id = st__load_running_thread_id(vp);

    /* A robust mutex records only 32 bits of the id. */
    return (uint32_t)running_id != (uint32_t)wait->owner.thread_id && has_same_owner(wait) &&
           running_id == st__load_running_thread_id(vp) &&
           switch_count == st__load_switch_count(vp);
}

static bool is_owner_switched_out(const struct lock_wait *wait)
{
    bool is_switched_out = false;

    if (!wait->owner.thread_id)
        return false;
    NEXT(pthread_mutex_lock)(&vp_entries_lock);
    st__sanitize_begin_racy_reads();
    ST__FOR_EACH (link, &vp_entries) {
        const struct vp_entry *const entry = ST__CONTAINER_OF(link, struct vp_entry, link);

        if (entry->os_thread_id == wait->owner.os_thread_id)
            is_switched_out = is_switched_out_on(entry->vp, wait);
    }
    st__sanitize_end_racy_reads();
    NEXT(pthread_mutex_unlock)(&vp_entries_lock);
    return is_switched_out;
}

/* Returns true if the thread is in this process, and is running, preempted or in a page fault. */
static bool is_os_thread_active(pid_t os_thread_id)
{
    char text[64]; /* the path; then "ID (NAME) STATE ...", where NAME has at most 15 bytes */

    snprintf(text, sizeof text, "/proc/self/task/%d/stat", os_thread_id);

    /* Raw system calls are neither hooked nor cancellation points. */
    const long fd = syscall(SYS_openat, AT_FDCWD, text, O_RDONLY | O_CLOEXEC);

    if (fd < 0)
        return errno != ENOENT;

    const long size = syscall(SYS_read, fd, text, sizeof text);
    const char *const name_end = size > 0 ? memrchr(text, ')', (size_t)size) : nullptr;

    syscall(SYS_close, fd);
    return name_end && name_end + 2 < text + size && (name_end[2] == 'R' || name_end[2] == 'D');
}

/* For an owner that is not a thread of this VP. */
static bool should_park_for_owner(struct lock_wait *wait, const void *caller)
{
    if (is_in_excluded_library(caller))
        return false;
    if (st__has_address_waiters(wait->key) || is_owner_switched_out(wait))
        return true;
    if (contains_address(&allocator_code, caller))
        return wait->blocked_time >= MAX_PROGRAM_BLOCK_US;
    if (wait->blocked_time > 0 && wait->asleep_sample_count < ASLEEP_SAMPLE_COUNT) {
        const pid_t os_thread_id = wait->owner.os_thread_id;
        const bool is_active =
            os_thread_id && (is_os_thread_active(os_thread_id) || !has_same_owner(wait));

        wait->asleep_sample_count = is_active ? 0 : wait->asleep_sample_count + 1;
    }
    return wait->asleep_sample_count >= ASLEEP_SAMPLE_COUNT || wait->blocked_time >= MAX_BLOCK_US;
}

/* ---- Waiting ---- */

static bool is_still_held(void *arg)
{
    struct lock_wait *const wait = arg;

    wait->result = wait->type->try_lock(wait->lock);
    return wait->result == EBUSY && has_same_owner(wait);
}

static int park_on_lock(struct lock_wait *wait, st_utime_t timeout)
{
    st__wait_on_address(wait->key, is_still_held, wait, &wait->type->wait_type, timeout);
    return wait->result == EBUSY ? wait->type->try_lock(wait->lock) : wait->result;
}

/* Parks or blocks once. Returns EBUSY if the lock is still held. */
static int wait_once(struct lock_wait *wait, st_utime_t timeout, const void *caller)
{
    wait->owner = wait->type->wait_type.get_owner(wait->key);
    if (st__is_on_this_vp(wait->owner))
        return park_on_lock(wait, timeout);
    if (should_park_for_owner(wait, caller))
        return park_on_lock(wait,
                            st__min(timeout, MIN_POLL_INTERVAL_US +
                                                 st__get_next_poll_interval(&wait->parked_time)));
    wait->blocked_time += BLOCK_INTERVAL_US;
    return wait->type->block_on_lock(wait->lock, st__min(timeout, BLOCK_INTERVAL_US));
}

int st__wait_for_lock(const struct st__lock_type *type, void *lock, struct st__deadline deadline,
                      const void *caller)
{
    struct lock_wait wait = {.type = type, .lock = lock, .key = (char *)lock + type->key_offset};
    int result = EBUSY;

    ST__PRESERVE_ERRNO {
        while (result == EBUSY) {
            const st_utime_t timeout = st__get_wait_timeout(deadline);

            result = timeout > 0 ? wait_once(&wait, timeout, caller) : ETIMEDOUT;
        }
    }
    /* The caller will not unlock, so a wake-up that it consumed passes to the next waiter. */
    if (result != 0)
        st__wake_address(wait.key, 1);
    return result;
}

struct timespec st__get_realtime_after(st_utime_t timeout)
{
    const struct timespec duration = st__to_timespec(timeout);
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);

    const long nanoseconds = now.tv_nsec + duration.tv_nsec;

    return (struct timespec){now.tv_sec + duration.tv_sec + nanoseconds / ST__SECOND_NS,
                             nanoseconds % ST__SECOND_NS};
}

void st__yield_to_owner(struct st__owner owner)
{
    if (st__is_hooked() && st__is_on_this_vp(owner) && !st__is_current_thread(owner) &&
        st__charge_time_slice())
        ST__PRESERVE_ERRNO
            st__yield_and_poll();
}
