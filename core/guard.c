/*
 * Installs the guard below each stack. MADV_GUARD_INSTALL (Linux 6.13) does that in the page
 * tables, without limit. Otherwise a guard is made by mprotect and costs two of the process's
 * vm.max_map_count mappings. Once their budget is spent, a VP moves the guard of its least recently
 * used stack to the stack that it is about to switch to.
 */
#include "guard.h"

#include "libc.h"
#include "os_thread.h"
#include "vp.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Linux's numbers for advice that is newer than many libcs' headers. */
enum { ADVICE_POPULATE_READ = 22, ADVICE_GUARD_INSTALL = 102 };

constexpr long DEFAULT_MAX_MAP_COUNT = 65530;

/* gdb's gcore skips a mapping from its first marker on, so this many guards avoid markers. */
constexpr long GCORE_GUARD_COUNT = 256;

/* A VP may have this many movable guards regardless of the budget. */
constexpr long RESERVED_GUARD_COUNT = 32;

/* A VP needs this many to defer a guard: the running stack's, and evictions for one more. */
constexpr long MIN_MOVABLE_COUNT = 4;

constexpr int REBALANCE_BATCH_COUNT = 64;      /* evictions between two polls */
constexpr st_utime_t RETRY_INTERVAL_US = 1000; /* while another OS thread holds the last mappings */
constexpr int MAX_RETRY_COUNT = 2000;

/* ---- The process's budget ---- */

/* All accesses are relaxed: an ordering would hide races between VPs from ThreadSanitizer. */
static atomic_long mprotect_count, vp_count;
static atomic_long mprotect_limit; /* 0 until a marker has been refused */
static atomic_long default_limit;

static long load_count(atomic_long *count)
{
    return atomic_load_explicit(count, memory_order_relaxed);
}

static void add_count(atomic_long *count, long change)
{
    atomic_fetch_add_explicit(count, change, memory_order_relaxed);
}

static void set_limit(long limit)
{
    atomic_store_explicit(&mprotect_limit, limit, memory_order_relaxed);
}

static long read_max_map_count(void)
{
    const int file = open("/proc/sys/vm/max_map_count", O_RDONLY | O_CLOEXEC);
    char text[24] = "";
    long map_count = DEFAULT_MAX_MAP_COUNT;

    if (file >= 0) {
        if (st__libc.read(file, text, sizeof text - 1) > 0)
            map_count = strtol(text, nullptr, 10);
        close(file);
    }
    return map_count;
}

/* Guards get three quarters of the process's mappings. */
static void initialize_limit(void)
{
    add_count(&default_limit, read_max_map_count() * 3 / 4 / 2);
    set_limit(load_count(&default_limit));
}

/* mprotect has reached vm.max_map_count. Rebalancing will evict a quarter of the guards. */
static void lower_limit(void)
{
    set_limit(load_count(&mprotect_count) * 3 / 4 + 1);
}

static bool is_below_share(const struct st__guards *guards, long limit)
{
    return guards->movable_count < RESERVED_GUARD_COUNT ||
           guards->movable_count < limit / load_count(&vp_count);
}

/* A VP below its share may exceed the limit by an eighth, which makes the other VPs evict. */
static bool is_within_budget(const struct st__guards *guards)
{
    if (guards->movable_count < RESERVED_GUARD_COUNT)
        return true;

    const long limit = load_count(&mprotect_limit);

    return load_count(&mprotect_count) < limit + (is_below_share(guards, limit) ? limit / 8 : 0);
}

/* Shared mappings never merge, so each counts as one. */
static void map_spares(struct st__guards *guards)
{
    while (guards->spare_count < ST__SPARE_MAPPING_COUNT) {
        void *const page = mmap(nullptr, 1, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

        if (page == MAP_FAILED)
            return;
        guards->spare_mappings[guards->spare_count++] = page;
    }
}

static bool unmap_spare(struct st__guards *guards)
{
    if (guards->spare_count == 0)
        return false;
    munmap(guards->spare_mappings[--guards->spare_count], 1);
    return true;
}

/* ---- One guard ---- */

static struct st__guard *get_guard(const struct _st_thread *stack)
{
    return &stack->chunk->guards[stack - stack->chunk->threads];
}

static char *get_guard_start(const struct _st_thread *stack)
{
    return st__stack_get_bottom(stack) - stack->chunk->guard_size;
}

/* Sets the guard's state, and updates `movable`, the counts and vp->has_switch_observer. */
static void set_state(st_thread_t stack, enum st__guard_state state)
{
    struct st__guards *const guards = &stack->vp->stacks.guards;
    struct st__guard *const guard = get_guard(stack);
    const enum st__guard_state previous = guard->state;

    if (state == previous)
        return;
    if (previous == ST__GUARD_MOVABLE)
        st__list_remove(&guard->link);
    if (state == ST__GUARD_MOVABLE)
        st__list_append(&guards->movable, &guard->link);
    guard->stack = stack;
    guard->state = state;

    const int movable_change = (state == ST__GUARD_MOVABLE) - (previous == ST__GUARD_MOVABLE);
    const int pinned_change = (state == ST__GUARD_PINNED) - (previous == ST__GUARD_PINNED);
    const int absent_change = (state == ST__GUARD_ABSENT) - (previous == ST__GUARD_ABSENT);

    add_count(&mprotect_count, movable_change + pinned_change);
    guards->movable_count += movable_change;
    guards->absent_count += absent_change;
    if (absent_change != 0)
        st__update_switch_observer(stack->vp);
    if (absent_change < 0 && guards->absent_count == 0)
        set_limit(load_count(&default_limit)); /* a shortage that lowered it may be over */
}

static bool install_marker(st_thread_t stack)
{
    static _Atomic enum { UNKNOWN, SUPPORTED, IGNORED } advice;
    char *const start = get_guard_start(stack);

    if (advice == IGNORED || madvise(start, stack->chunk->guard_size, ADVICE_GUARD_INSTALL) < 0)
        return false;
    /* An emulator may accept the advice and ignore it. Populating a real guard gives EFAULT. */
    if (advice == UNKNOWN)
        advice =
            madvise(start, 1, ADVICE_POPULATE_READ) < 0 && errno == EFAULT ? SUPPORTED : IGNORED;
    return advice == SUPPORTED;
}

static bool install_by_mprotect(st_thread_t stack)
{
    if (mprotect(get_guard_start(stack), stack->chunk->guard_size, PROT_NONE) < 0)
        return false;
    set_state(stack, ST__GUARD_MOVABLE);
    return true;
}

static bool install_within_budget(struct st__guards *guards, st_thread_t stack)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    st__libc.pthread_once(&once, initialize_limit);
    if (!is_within_budget(guards))
        return false;
    if (install_by_mprotect(stack))
        return true;
    lower_limit();
    return false;
}

/* Removes the least recently used guard, other than the running stack's. False if there is none. */
static bool evict_guard(struct st__guards *guards)
{
    ST__FOR_EACH (link, &guards->movable) {
        st_thread_t stack = ST__CONTAINER_OF(link, struct st__guard, link)->stack;

        if (!st__stack_contains(stack, __builtin_frame_address(0)) &&
            mprotect(get_guard_start(stack), stack->chunk->guard_size, PROT_READ | PROT_WRITE) ==
                0) {
            set_state(stack, ST__GUARD_ABSENT);
            return true;
        }
    }
    return false;
}

/* Mappings that a fork has copied never merge again, so evicting such a guard would free none. */
static void pin_inherited_guards(struct st__guards *guards)
{
    if (guards->fork_count == st__fork_count)
        return;
    guards->fork_count = st__fork_count;
    ST__FOR_EACH (link, &guards->movable)
        set_state(ST__CONTAINER_OF(link, struct st__guard, link)->stack, ST__GUARD_PINNED);
}

static bool install_or_defer(struct st__guards *guards, st_thread_t stack)
{
    pin_inherited_guards(guards);

    const bool is_installed =
        (load_count(&mprotect_count) < GCORE_GUARD_COUNT && install_by_mprotect(stack)) ||
        install_marker(stack) || install_within_budget(guards, stack);
    const bool is_deferred = !is_installed && guards->movable_count >= MIN_MOVABLE_COUNT;

    if (is_deferred) {
        set_state(stack, ST__GUARD_ABSENT);
        map_spares(guards);
    }
    return is_installed || is_deferred;
}

bool st__guard_install(st_thread_t stack)
{
    bool is_successful = false;

    ST__PRESERVE_ERRNO
        is_successful = install_or_defer(&stack->vp->stacks.guards, stack);
    return is_successful;
}

/* The spares are mapped again at once, or a program at the limit would gain one at each move. */
static void move_guard(struct st__guards *guards, st_thread_t stack)
{
    static const char message[] =
        "st: no mapping is left for a stack's guard page; raise vm.max_map_count\n";

    evict_guard(guards);
    for (int retry_count = 0; !install_by_mprotect(stack);) {
        if (unmap_spare(guards) || evict_guard(guards))
            continue;
        if (++retry_count > MAX_RETRY_COUNT) {
            (void)!st__libc.write(STDERR_FILENO, message, sizeof message - 1);
            abort();
        }
        st__sleep_os_thread(RETRY_INTERVAL_US);
    }
    map_spares(guards);
}

void st__guard_ensure(st_thread_t stack)
{
    struct st__guards *const guards = &stack->vp->stacks.guards;
    struct st__guard *const guard = get_guard(stack);

    pin_inherited_guards(guards);
    if (guard->state == ST__GUARD_MOVABLE) {
        st__list_remove(&guard->link);
        st__list_append(&guards->movable, &guard->link);
    } else if (guard->state == ST__GUARD_ABSENT) {
        ST__PRESERVE_ERRNO {
            if (!install_within_budget(guards, stack))
                move_guard(guards, stack);
        }
    }
}

void st__guard_pin(st_thread_t stack)
{
    st__guard_ensure(stack);
    if (get_guard(stack)->state == ST__GUARD_MOVABLE)
        set_state(stack, ST__GUARD_PINNED);
}

void st__guard_release(st_thread_t stack)
{
    set_state(stack, ST__GUARD_MARKER);
}

/* ---- A VP's guards ---- */

void st__guards_init(struct st__guards *guards)
{
    *guards = (struct st__guards){.fork_count = st__fork_count};
    st__list_init(&guards->movable);
    add_count(&vp_count, 1);
}

void st__guards_destroy(struct st__guards *guards)
{
    while (unmap_spare(guards))
        continue;
    add_count(&vp_count, -1);
}

void st__guards_rebalance(struct st__guards *guards)
{
    const long limit = load_count(&mprotect_limit);

    if (limit == 0)
        return;
    pin_inherited_guards(guards);
    for (int i = 0; i < REBALANCE_BATCH_COUNT && load_count(&mprotect_count) > limit &&
                    !is_below_share(guards, limit);
         i++)
        evict_guard(guards);
}
