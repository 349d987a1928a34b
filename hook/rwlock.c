/*
 * Hooks for pthread read-write locks. They use padding that glibc leaves zero: __pad2 is the id of
 * a green writer, and __pad3 counts the green writers that wait for a lock that prefers writers.
 * Readers park on the lock's address, and writers on the next byte.
 */
#include "lock_wait.h"

ST__DEFINE_LINK_ANCHOR(rwlock);

constexpr size_t WRITER_KEY_OFFSET = 1;

static const void *get_writer_key(const pthread_rwlock_t *lock)
{
    return (const char *)lock + WRITER_KEY_OFFSET;
}

static struct st__owner get_writer(const pthread_rwlock_t *lock)
{
    return (struct st__owner){ST__LOAD_FIELD(lock->__data.__pad2),
                              ST__LOAD_FIELD(lock->__data.__cur_writer)};
}

/* Returns the writer, or else a reader on this VP. */
static struct st__owner get_owner(const void *lock)
{
    const struct st__owner writer = get_writer(lock);

    return writer.os_thread_id ? writer : st__find_lock_holder(lock);
}

static struct st__owner get_owner_from_writer_key(const void *key)
{
    return get_owner((const char *)key - WRITER_KEY_OFFSET);
}

static bool prefers_writers(const pthread_rwlock_t *lock)
{
    return lock->__data.__flags == PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP;
}

/* ---- Readers ---- */

static int record_reader(pthread_rwlock_t *lock, int result)
{
    if (result == 0)
        st__add_held_lock(lock);
    return result;
}

/* libc cannot see parked writers, so their precedence is applied here. */
static bool has_preferred_writer(const pthread_rwlock_t *lock)
{
    return ST__LOAD_FIELD(lock->__data.__pad3) > 0;
}

static int try_read_lock(void *lock)
{
    return has_preferred_writer(lock) ? EBUSY
                                      : record_reader(lock, NEXT(pthread_rwlock_tryrdlock)(lock));
}

static int block_on_read_lock(void *lock, st_utime_t timeout)
{
    if (has_preferred_writer(lock)) {
        st__sleep_os_thread(timeout);
        return try_read_lock(lock);
    }

    const struct timespec deadline = st__get_realtime_after(timeout);
    const int result = NEXT(pthread_rwlock_timedrdlock)(lock, &deadline);

    return result == ETIMEDOUT ? EBUSY : record_reader(lock, result);
}

static const struct st__lock_type read_lock_type = {
    .wait_type = {.name = "pthread rwlock", .get_owner = get_owner},
    .try_lock = try_read_lock,
    .block_on_lock = block_on_read_lock,
};

/* ---- Writers ---- */

static int record_writer(pthread_rwlock_t *lock, int result)
{
    if (result == 0 && st__vp)
        ST__STORE_FIELD(lock->__data.__pad2, st__get_current_thread_id());
    return result;
}

static int try_write_lock(void *lock)
{
    return record_writer(lock, NEXT(pthread_rwlock_trywrlock)(lock));
}

static int block_on_write_lock(void *lock, st_utime_t timeout)
{
    const struct timespec deadline = st__get_realtime_after(timeout);
    const int result = NEXT(pthread_rwlock_timedwrlock)(lock, &deadline);

    return result == ETIMEDOUT ? EBUSY : record_writer(lock, result);
}

static const struct st__lock_type write_lock_type = {
    .wait_type = {.name = "pthread rwlock", .get_owner = get_owner_from_writer_key},
    .key_offset = WRITER_KEY_OFFSET,
    .try_lock = try_write_lock,
    .block_on_lock = block_on_write_lock,
};

struct waiting_writer {
    struct st__cleanup cleanup;
    pthread_rwlock_t *lock;
    pid_t pid;
};

/* The child of a fork shares the count of a process-shared lock, which the parent decrements. */
static void remove_waiting_writer(struct st__cleanup *cleanup)
{
    const struct waiting_writer *const writer =
        ST__CONTAINER_OF(cleanup, struct waiting_writer, cleanup);

    if (!writer->lock->__data.__shared || writer->pid == st__cached_pid)
        __atomic_fetch_sub(&writer->lock->__data.__pad3, 1, __ATOMIC_SEQ_CST);
}

/* Keeps new readers out for the whole wait, including the time between a wake-up and the retry. */
static int wait_as_preferred_writer(pthread_rwlock_t *lock, struct st__deadline deadline,
                                    const void *caller)
{
    struct waiting_writer writer = {.lock = lock, .pid = st__cached_pid};

    __atomic_fetch_add(&lock->__data.__pad3, 1, __ATOMIC_SEQ_CST);
    st__push_thread_cleanup(&writer.cleanup, remove_waiting_writer);

    const int result = st__wait_for_lock(&write_lock_type, lock, deadline, caller);

    st__remove_thread_cleanup(&writer.cleanup);
    remove_waiting_writer(&writer.cleanup);
    if (result != 0)
        st__wake_address(lock, SIZE_MAX); /* the readers that it had precedence over */
    return result;
}

/* ---- Locking ---- */

static inline int acquire_lock(const struct st__lock_type *type, pthread_rwlock_t *lock,
                               struct st__deadline deadline, const void *caller)
{
    if (!st__is_valid_deadline(deadline))
        return EINVAL;

    const int result = type->try_lock(lock);

    if (result != EBUSY)
        return result;
    if (st__is_current_thread(get_writer(lock)))
        return EDEADLK;
    if (type == &write_lock_type && prefers_writers(lock))
        return wait_as_preferred_writer(lock, deadline, caller);
    return st__wait_for_lock(type, lock, deadline, caller);
}

static inline int try_acquire_lock(const struct st__lock_type *type, pthread_rwlock_t *lock)
{
    const int result = type->try_lock(lock);

    if (result == EBUSY)
        st__yield_to_owner(get_owner(lock));
    return result;
}

/*
 * Blocks an unhooked reader while green writers have precedence. Returns false if `deadline` passes
 * first. A bypassing thread does not wait, since the writer may be parked on its own VP.
 */
static inline bool wait_for_precedence(const struct st__lock_type *type,
                                       const pthread_rwlock_t *lock, struct st__deadline deadline)
{
    if (type != &read_lock_type || st__hooked_vp)
        return true;
    for (st_utime_t elapsed = 0; has_preferred_writer(lock) && st__is_valid_deadline(deadline);) {
        const st_utime_t timeout = st__get_wait_timeout(deadline);

        if (timeout == 0)
            return false;
        st__sleep_os_thread(st__min(timeout, st__get_next_poll_interval(&elapsed)));
    }
    return true;
}

#define ACQUIRE_LOCK(type, record, deadline, libc_call)                                            \
    (st__is_hooked() ? acquire_lock(&(type), lock, deadline, ST__CALLER)                           \
     : wait_for_precedence(&(type), lock, deadline) ? record(lock, libc_call)                      \
                                                    : ETIMEDOUT)

/* Defines the four calls that lock for `mode`, which is rd or wr. */
#define DEFINE_LOCK_HOOKS(mode, type, record)                                                      \
    int pthread_rwlock_##mode##lock(pthread_rwlock_t *lock)                                        \
    {                                                                                              \
        return ACQUIRE_LOCK(type, record, ST__NO_DEADLINE,                                         \
                            NEXT(pthread_rwlock_##mode##lock)(lock));                              \
    }                                                                                              \
                                                                                                   \
    int pthread_rwlock_try##mode##lock(pthread_rwlock_t *lock)                                     \
    {                                                                                              \
        return st__is_hooked() ? try_acquire_lock(&(type), lock) : (type).try_lock(lock);          \
    }                                                                                              \
                                                                                                   \
    int pthread_rwlock_timed##mode##lock(pthread_rwlock_t *lock, const struct timespec *time)      \
    {                                                                                              \
        const struct st__deadline deadline = {CLOCK_REALTIME, time};                               \
                                                                                                   \
        return ACQUIRE_LOCK(type, record, deadline,                                                \
                            NEXT(pthread_rwlock_timed##mode##lock)(lock, time));                   \
    }                                                                                              \
                                                                                                   \
    int pthread_rwlock_clock##mode##lock(pthread_rwlock_t *lock, clockid_t clock,                  \
                                         const struct timespec *time)                              \
    {                                                                                              \
        const struct st__deadline deadline = {clock, time};                                        \
                                                                                                   \
        return ACQUIRE_LOCK(type, record, deadline,                                                \
                            NEXT(pthread_rwlock_clock##mode##lock)(lock, clock, time));            \
    }

DEFINE_LOCK_HOOKS(rd, read_lock_type, record_reader)
DEFINE_LOCK_HOOKS(wr, write_lock_type, record_writer)

/* ---- Unlocking ---- */

/* The lock may be freed as soon as it is released, so its kind is read first. */
int pthread_rwlock_unlock(pthread_rwlock_t *lock)
{
    const bool wakes_writer_first = prefers_writers(lock);
    const struct st__owner writer = get_writer(lock);

    if (!writer.os_thread_id) {
        st__remove_held_lock(lock);
    } else if (writer.thread_id) {
        /* The threads of a VP continue in the child of fork(), where the OS thread has a new ID. */
        if (st__vp && writer.thread_id == st__get_current_thread_id() && !lock->__data.__shared)
            ST__STORE_FIELD(lock->__data.__cur_writer, st__get_os_thread_id());
        ST__STORE_FIELD(lock->__data.__pad2, 0);
    }

    const int result = NEXT(pthread_rwlock_unlock)(lock);
    size_t woken_count = wakes_writer_first ? st__wake_address(get_writer_key(lock), 1) : 0;

    if (woken_count == 0)
        woken_count = st__wake_address(lock, SIZE_MAX);
    if (!wakes_writer_first)
        woken_count += st__wake_address(get_writer_key(lock), 1);
    if (woken_count > 0)
        st__yield_to_waiter();
    return result;
}
