/* Hooks for pthread spin locks. */
#include "lock_wait.h"

ST__DEFINE_LINK_ANCHOR(spin_lock);

static int try_lock(void *lock)
{
    const int result = NEXT(pthread_spin_trylock)(lock);

    if (result == 0)
        st__add_held_lock(lock);
    return result;
}

/* Spins while a holder on another CPU finishes, and then sleeps so that a preempted one runs. */
static int block_on_lock(void *lock, st_utime_t timeout)
{
    constexpr unsigned SPIN_COUNT = 1000;

    for (unsigned i = 0; i < SPIN_COUNT; i++)
        if (try_lock(lock) == 0)
            return 0;
    st__sleep_os_thread(timeout);
    return try_lock(lock);
}

static const struct st__lock_type spin_lock_type = {
    .wait_type = {.name = "pthread spin lock", .get_owner = st__find_lock_holder},
    .try_lock = try_lock,
    .block_on_lock = block_on_lock,
};

int pthread_spin_lock(pthread_spinlock_t *lock)
{
    if (!st__is_hooked())
        return NEXT(pthread_spin_lock)(lock);
    if (try_lock((void *)lock) == 0)
        return 0;
    return st__wait_for_lock(&spin_lock_type, (void *)lock, ST__NO_DEADLINE, ST__CALLER);
}

int pthread_spin_trylock(pthread_spinlock_t *lock)
{
    const int result = try_lock((void *)lock);

    if (result == EBUSY)
        st__yield_to_owner(st__find_lock_holder((const void *)lock));
    return result;
}

/*
 * libc's unlock is a plain store, so it can miss a waiter that another OS thread is queuing. Such a
 * waiter polls, which spares each unlock a memory barrier.
 */
int pthread_spin_unlock(pthread_spinlock_t *lock)
{
    st__remove_held_lock(lock);

    const int result = NEXT(pthread_spin_unlock)(lock);

    if (st__wake_address((const void *)lock, 1) > 0)
        st__yield_to_waiter();
    return result;
}
