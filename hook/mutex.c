/*
 * Hooks for pthread mutexes. glibc records the OS thread that owns one. The hooks add the green
 * thread's id, in a field that glibc does not use for that kind of mutex.
 */
#include "mutex.h"

#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>

ST__DEFINE_LINK_ANCHOR(mutex);

/* The bits of __kind. Static initializers and process-shared mutexes make them part of the ABI. */
enum : int {
    TYPE_MASK = 3,
    ROBUST = 16,
    PRIORITY_INHERIT = 32,
    PROCESS_SHARED = 128,
    NO_ELISION = 512
};

typedef uint32_t short_id_field [[gnu::may_alias]];
typedef uint64_t id_field [[gnu::may_alias]];

static int get_kind(const pthread_mutex_t *mutex)
{
    return ST__LOAD_FIELD(mutex->__data.__kind);
}

static bool is_recursive(int kind)
{
    return (kind & TYPE_MASK) == PTHREAD_MUTEX_RECURSIVE;
}

static bool is_error_checking(int kind)
{
    return (kind & TYPE_MASK) == PTHREAD_MUTEX_ERRORCHECK;
}

/* Returns true if libc compares the owner with the caller. */
static bool checks_owner(int kind)
{
    return is_recursive(kind) || is_error_checking(kind) || (kind & (ROBUST | PRIORITY_INHERIT));
}

/* ---- The owner ---- */

/* Only a robust mutex uses __list, and it does not use the 32 bits at __spins. */
static void set_owner_id(pthread_mutex_t *mutex, int kind, uint64_t thread_id)
{
    if (kind & ROBUST)
        ST__STORE_FIELD(*(short_id_field *)&mutex->__data.__spins, (uint32_t)thread_id);
    else
        ST__STORE_FIELD(*(id_field *)&mutex->__data.__list, thread_id);
}

static inline struct st__owner get_owner(const void *object)
{
    const pthread_mutex_t *const mutex = object;
    const int kind = get_kind(mutex);

    if (!(kind & ROBUST))
        return (struct st__owner){ST__LOAD_FIELD(*(const id_field *)&mutex->__data.__list),
                                  ST__LOAD_FIELD(mutex->__data.__owner)};

    const uint32_t short_id = ST__LOAD_FIELD(*(const short_id_field *)&mutex->__data.__spins);
    const uint64_t current_id = st__get_current_thread_id();

    return (struct st__owner){short_id == (uint32_t)current_id ? current_id : short_id,
                              ST__LOAD_FIELD(mutex->__data.__lock) & FUTEX_TID_MASK};
}

/* Returns true if libc would mistake the caller for the owner, another thread of its VP. */
static inline bool is_held_by_sibling(pthread_mutex_t *mutex, int kind)
{
    const struct st__owner owner = get_owner(mutex);

    if (!owner.os_thread_id)
        return false;
    if (st__is_on_this_vp(owner))
        return !st__is_current_thread(owner);

    /* The threads of a VP continue in the child of fork(), where the OS thread has a new ID. */
    if (owner.thread_id == st__get_current_thread_id() &&
        !(kind & (ROBUST | PRIORITY_INHERIT | PROCESS_SHARED)))
        ST__STORE_FIELD(mutex->__data.__owner, st__get_os_thread_id());
    return false;
}

/* ---- Robust mutexes of a green thread that exits ---- */

struct robust_cleanup {
    struct st__cleanup cleanup;
    uint32_t short_id;
};

/* A pointer in the robust list addresses __next, and its low bit marks priority inheritance. */
static __pthread_list_t *get_list_node(const void *pointer)
{
    return ST__CONTAINER_OF((uintptr_t)pointer & ~(uintptr_t)1, __pthread_list_t, __next);
}

/* Does what the kernel does for an OS thread that exits, so the next owner gets EOWNERDEAD. */
static void abandon_mutex(pthread_mutex_t *mutex)
{
    __pthread_list_t *const node = &mutex->__data.__list;
    int *const word = &mutex->__data.__lock;

    get_list_node(node->__next)->__prev = node->__prev;
    get_list_node(node->__prev)->__next = node->__next;
    *node = (__pthread_list_t){};
    set_owner_id(mutex, ROBUST, 0);
    st__sanitize_release(mutex);
    __atomic_store_n(word, (int)(FUTEX_WAITERS | FUTEX_OWNER_DIED), __ATOMIC_SEQ_CST);
    syscall(SYS_futex, word, FUTEX_WAKE, 1);
    st__wake_address(mutex, 1);
}

/* The kernel owns the state of a priority-inheritance mutex, and releases it with the OS thread. */
static void abandon_robust_mutexes(struct st__cleanup *cleanup)
{
    struct robust_cleanup *const record = ST__CONTAINER_OF(cleanup, struct robust_cleanup, cleanup);
    struct robust_list_head *head;
    size_t head_size;

    if (syscall(SYS_get_robust_list, 0, &head, &head_size) == 0) {
        for (__pthread_list_t *node = get_list_node(head->list.next);
             node != get_list_node(head);) {
            pthread_mutex_t *const mutex = ST__CONTAINER_OF(node, pthread_mutex_t, __data.__list);

            node = get_list_node(node->__next);
            if (!(get_kind(mutex) & PRIORITY_INHERIT) &&
                (uint32_t)get_owner(mutex).thread_id == record->short_id)
                abandon_mutex(mutex);
        }
    }
    free(record);
}

/* The primordial thread stands for the OS thread, and outlives st_destroy(). */
ST__SLOW static void add_robust_cleanup(void)
{
    st_thread_t self = st__get_current_thread();
    struct st__cleanup **const link =
        st__cleanup_find_link(st__get_thread_cleanups(self), abandon_robust_mutexes);

    if (*link || st__is_primordial(self) || !st__is_hooked())
        return;

    struct robust_cleanup *const record = malloc(sizeof *record);

    if (record) {
        record->short_id = (uint32_t)st__get_thread_id(self);
        st__cleanup_push(link, &record->cleanup, abandon_robust_mutexes);
    }
}

/* ---- The fast path ---- */

/*
 * A call into libc would cost more than the operation, so an uncontended private mutex is locked
 * and unlocked here, with the same effect on its fields. These are the values of __lock.
 */
enum : int { UNLOCKED, LOCKED, CONTENDED };

/* False if the next definitions are not libc's: a sanitizer or profiler must see each call. */
static bool is_fast_path_enabled;

[[gnu::constructor(101)]] static void enable_fast_path(void)
{
    void *const libc = dlopen(LIBC_SO, RTLD_LAZY | RTLD_NOLOAD);

    is_fast_path_enabled =
        libc && dlsym(libc, "pthread_mutex_lock") == (void *)NEXT(pthread_mutex_lock);
}

static inline bool has_fast_path(int kind)
{
    return is_fast_path_enabled && !(kind & ~(TYPE_MASK | NO_ELISION));
}

static inline bool is_held_by_caller(const pthread_mutex_t *mutex)
{
    return ST__LOAD_FIELD(*(const id_field *)&mutex->__data.__list) == st__get_current_thread_id();
}

/* Needs a VP. Returns false, with no effect, if the slow path must handle the call. */
[[gnu::always_inline]] static inline bool lock_inline(pthread_mutex_t *mutex)
{
    struct __pthread_mutex_s *const fields = &mutex->__data;
    const int kind = get_kind(mutex);

    if (ST__UNLIKELY(!has_fast_path(kind)))
        return false;

    const struct st__owner self = {st__get_current_thread_id(), st__get_os_thread_id()};

    if (is_recursive(kind) && is_held_by_caller(mutex)) {
        if (fields->__count == UINT_MAX)
            return false;
        fields->__count++;
        return true;
    }
    if (__libc_single_threaded && fields->__lock == UNLOCKED)
        fields->__lock = LOCKED;
    else if (!__atomic_compare_exchange_n(&fields->__lock, &(int){UNLOCKED}, LOCKED, false,
                                          __ATOMIC_ACQUIRE, __ATOMIC_RELAXED))
        return false;
    if (is_recursive(kind))
        fields->__count = 1;
    fields->__nusers++;
    ST__STORE_FIELD(fields->__owner, self.os_thread_id);
    set_owner_id(mutex, PTHREAD_MUTEX_NORMAL, self.thread_id);
    return true;
}

/* Returns false, with no effect, if libc must handle the call. */
[[gnu::always_inline]] static inline bool unlock_inline(pthread_mutex_t *mutex)
{
    struct __pthread_mutex_s *const fields = &mutex->__data;
    const int kind = get_kind(mutex);

    if (ST__UNLIKELY(!has_fast_path(kind)))
        return false;
    if (is_recursive(kind) || is_error_checking(kind)) {
        if (!st__vp || !is_held_by_caller(mutex))
            return false;
        if (is_recursive(kind) && --fields->__count > 0)
            return true;
    }
    set_owner_id(mutex, PTHREAD_MUTEX_NORMAL, 0);
    ST__STORE_FIELD(fields->__owner, 0);
    fields->__nusers--;
    if (__libc_single_threaded)
        fields->__lock = UNLOCKED;
    else if (__atomic_exchange_n(&fields->__lock, UNLOCKED, __ATOMIC_SEQ_CST) == CONTENDED)
        st__futex_wake((atomic_int *)&fields->__lock);
    return true;
}

/* ---- Locking ---- */

static inline int record_owner(pthread_mutex_t *mutex, int kind, int result)
{
    if ((result != 0 && result != EOWNERDEAD) || (is_recursive(kind) && mutex->__data.__count > 1))
        return result;
    set_owner_id(mutex, kind, st__get_current_thread_id());
    if (kind & ROBUST)
        add_robust_cleanup();
    return result;
}

int st__record_mutex_owner(pthread_mutex_t *mutex, int result)
{
    return st__vp ? record_owner(mutex, get_kind(mutex), result) : result;
}

static inline int try_lock(void *object)
{
    pthread_mutex_t *const mutex = object;
    const int kind = get_kind(mutex);

    if (checks_owner(kind) && is_held_by_sibling(mutex, kind))
        return EBUSY;
    return record_owner(mutex, kind, NEXT(pthread_mutex_trylock)(mutex));
}

static int block_on_lock(void *mutex, st_utime_t timeout)
{
    const struct timespec deadline = st__get_realtime_after(timeout);
    const int result = NEXT(pthread_mutex_timedlock)(mutex, &deadline);

    return result == ETIMEDOUT ? EBUSY : st__record_mutex_owner(mutex, result);
}

static const struct st__lock_type mutex_type = {
    .wait_type = {.name = "pthread mutex", .get_owner = get_owner},
    .try_lock = try_lock,
    .block_on_lock = block_on_lock,
};

static int lock_with_libc(pthread_mutex_t *mutex, struct st__deadline deadline)
{
    if (!deadline.time)
        return NEXT(pthread_mutex_lock)(mutex);
    if (deadline.clock == CLOCK_REALTIME)
        return NEXT(pthread_mutex_timedlock)(mutex, deadline.time);
    return NEXT(pthread_mutex_clocklock)(mutex, deadline.clock, deadline.time);
}

ST__SLOW static int lock_contended(pthread_mutex_t *mutex, struct st__deadline deadline,
                                   const void *caller)
{
    if (is_error_checking(get_kind(mutex)) && st__is_current_thread(get_owner(mutex)))
        return EDEADLK;
    if (!st__is_valid_deadline(deadline))
        return EINVAL;
    return st__wait_for_lock(&mutex_type, mutex, deadline, caller);
}

[[gnu::noinline]] static int lock_slow_path(pthread_mutex_t *mutex, struct st__deadline deadline,
                                            const void *caller)
{
    if (!st__vp || !st__is_futex_clock(deadline.clock) || !st__is_hooked())
        return st__record_mutex_owner(mutex, lock_with_libc(mutex, deadline));

    const int result = try_lock(mutex);

    return result == EBUSY ? lock_contended(mutex, deadline, caller) : result;
}

int st__lock_mutex(pthread_mutex_t *mutex, struct st__deadline deadline, const void *caller)
{
    if (st__vp && st__is_futex_clock(deadline.clock) && lock_inline(mutex))
        return 0;
    return lock_slow_path(mutex, deadline, caller);
}

int pthread_mutex_lock(pthread_mutex_t *mutex)
{
    if (!st__vp)
        return NEXT(pthread_mutex_lock)(mutex);
    return lock_inline(mutex) ? 0 : lock_slow_path(mutex, ST__NO_DEADLINE, ST__CALLER);
}

int pthread_mutex_timedlock(pthread_mutex_t *mutex, const struct timespec *deadline)
{
    return st__lock_mutex(mutex, (struct st__deadline){CLOCK_REALTIME, deadline}, ST__CALLER);
}

int pthread_mutex_clocklock(pthread_mutex_t *mutex, clockid_t clock,
                            const struct timespec *deadline)
{
    return st__lock_mutex(mutex, (struct st__deadline){clock, deadline}, ST__CALLER);
}

int pthread_mutex_trylock(pthread_mutex_t *mutex)
{
    if (!st__vp)
        return NEXT(pthread_mutex_trylock)(mutex);
    if (lock_inline(mutex))
        return 0;
    if (!st__is_hooked())
        return st__record_mutex_owner(mutex, NEXT(pthread_mutex_trylock)(mutex));

    const int result = try_lock(mutex);

    if (result == EBUSY)
        st__yield_to_owner(get_owner(mutex));
    return result;
}

/* ---- Unlocking ---- */

/* Clears the owner's id if this unlock releases `mutex`. Returns false if it must fail instead. */
static inline bool prepare_unlock(pthread_mutex_t *mutex, int kind)
{
    if (checks_owner(kind)) {
        if (!st__vp)
            return true;
        if (is_held_by_sibling(mutex, kind) && st__is_hooked())
            return false;
        if (!st__is_on_this_vp(get_owner(mutex)) ||
            (is_recursive(kind) && mutex->__data.__count > 1))
            return true;
    }
    set_owner_id(mutex, kind, 0);
    return true;
}

[[gnu::noinline]] static int unlock_with_libc(pthread_mutex_t *mutex)
{
    return prepare_unlock(mutex, get_kind(mutex)) ? NEXT(pthread_mutex_unlock)(mutex) : EPERM;
}

int st__unlock_mutex(pthread_mutex_t *mutex)
{
    const int result = unlock_inline(mutex) ? 0 : unlock_with_libc(mutex);

    st__wake_address(mutex, 1);
    return result;
}

[[gnu::noinline]] static int wake_waiter(const pthread_mutex_t *mutex, int result)
{
    if (st__wake_address(mutex, 1) > 0)
        st__yield_to_waiter();
    return result;
}

int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
    if (!unlock_inline(mutex))
        return wake_waiter(mutex, unlock_with_libc(mutex));
    return ST__UNLIKELY(st__may_have_address_waiters(mutex)) ? wake_waiter(mutex, 0) : 0;
}
