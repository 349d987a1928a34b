/* Read-write locks. An unlock hands the lock to the first waiters, so the order is FIFO. */
#include "st_flow.h"
#include "vp_local.h"

struct st_rwlock {
    struct st__local local;
    size_t reader_count;
    uint64_t writer_id;        /* the writer's thread id, or 0 */
    struct st__queue waiters;  /* wait data: the lock for a writer, nullptr for a reader */
    size_t waiting_call_count; /* threads in a wait, woken or not */
    /* For thread dumps: the XOR of the readers' ids, and the newest reader until it unlocks. */
    uint64_t reader_id_xor, newest_reader_id;
};

st_rwlock_t st_rwlock_new(void)
{
    st_rwlock_t lock = st__local_new(sizeof *lock, 0);

    if (lock)
        st__queue_init(&lock->waiters);
    return lock;
}

int st_rwlock_destroy(st_rwlock_t lock)
{
    if (st__local_check_destroy(lock) < 0)
        return -1;
    if (!st__is_orphaned(lock) &&
        (lock->writer_id || lock->reader_count || lock->waiting_call_count))
        return st__fail(EBUSY);
    st__local_free(&lock->local);
    return 0;
}

/* Makes `thread` a holder of `lock`. Returns false if that conflicts with a current holder. */
static bool try_grant_lock(st_rwlock_t lock, st_thread_t thread, bool is_writer)
{
    if (lock->writer_id || (is_writer && lock->reader_count))
        return false;

    const uint64_t id = st__get_thread_id(thread);

    if (is_writer) {
        lock->writer_id = id;
    } else {
        lock->reader_id_xor = lock->reader_count++ > 0 ? lock->reader_id_xor ^ id : id;
        lock->newest_reader_id = id;
    }
    return true;
}

static void remove_reader(st_rwlock_t lock, uint64_t id)
{
    lock->reader_count--;
    lock->reader_id_xor ^= id;
    if (lock->newest_reader_id == id)
        lock->newest_reader_id = 0;
}

/* Returns the writer, or else one of the readers if it is known. */
static struct st__owner get_owner(const void *waiters)
{
    const struct st_rwlock *const lock = ST__CONTAINER_OF(waiters, struct st_rwlock, waiters);

    if (lock->reader_count == 0)
        return (struct st__owner){.thread_id = lock->writer_id};
    return (struct st__owner){.thread_id = lock->reader_count == 1 ? lock->reader_id_xor
                                                                   : lock->newest_reader_id};
}

static bool is_waiting_writer(st_thread_t waiter)
{
    return *st__get_wait_data(waiter) != nullptr;
}

static void grant_to_waiters(st_rwlock_t lock)
{
    while (!st__queue_is_empty(&lock->waiters)) {
        st_thread_t first = st__queue_get_first(&lock->waiters);

        if (!try_grant_lock(lock, first, is_waiting_writer(first)))
            return;
        st__queue_wake(&lock->waiters);
    }
}

static int acquire_lock(st_rwlock_t lock, bool is_writer, st_utime_t timeout)
{
    static const struct st__wait_type locking = {
        .name = "rwlock", .abort_mask = ST__INTERRUPT | ST__CANCEL, .get_owner = get_owner};

    if (st__local_check(lock) < 0)
        return -1;

    st_thread_t self = st__get_current_thread();

    if (st__queue_is_empty(&lock->waiters) && try_grant_lock(lock, self, is_writer))
        return 0;
    if (lock->writer_id == st__get_thread_id(self))
        return st__fail(EDEADLK);

    lock->waiting_call_count++;

    const int result =
        st__wait_with_data(is_writer ? lock : nullptr, &lock->waiters, &locking, timeout);

    lock->waiting_call_count--;
    /* A writer whose wait failed may have been blocking the readers behind it. */
    if (result < 0)
        grant_to_waiters(lock);
    return result;
}

int st_rwlock_rdlock(st_rwlock_t lock, st_utime_t timeout)
{
    return acquire_lock(lock, false, timeout);
}

int st_rwlock_wrlock(st_rwlock_t lock, st_utime_t timeout)
{
    return acquire_lock(lock, true, timeout);
}

int st_rwlock_unlock(st_rwlock_t lock)
{
    if (st__local_check(lock) < 0)
        return -1;

    const uint64_t id = st__get_thread_id(st__get_current_thread());

    if (lock->writer_id == id)
        lock->writer_id = 0;
    else if (lock->reader_count > 0)
        remove_reader(lock, id);
    else
        return st__fail(EPERM);
    grant_to_waiters(lock);
    return 0;
}
