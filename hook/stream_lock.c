/* Claims on a FILE, and the hooks for flockfile() and for the reads and writes that it excludes. */
#include "stream_lock.h"

#include "retry.h"

#include <limits.h>
#include <stdlib.h>

ST__DEFINE_LINK_ANCHOR(stream_lock);

/* ---- glibc's internals ---- */

/* What FILE's `_lock` points to. */
struct libc_stream_lock {
    int futex, count;
    _Atomic pthread_t owner;
};

/* In FILE's `_flags`: the buffer holds output. */
constexpr int CURRENTLY_PUTTING = 0x800;

/*
 * The innermost claim is stored in FILE's `_freeres_list` with this bit set. glibc initializes that
 * field to nullptr, and next writes it in exit(), after the final flush.
 */
constexpr uintptr_t CLAIM_TAG = 1;

static struct st__stream_claim *get_claim(const FILE *stream)
{
    const uintptr_t value = (uintptr_t)stream->_freeres_list;

    return value & CLAIM_TAG ? (struct st__stream_claim *)(value - CLAIM_TAG) : nullptr;
}

/*
 * Replaces the OS thread's list of cancellation handlers, and returns the old one. printf() links a
 * stack record into it, which a thread must take along when it parks.
 */
static struct _pthread_cleanup_buffer *swap_cleanup_list(struct _pthread_cleanup_buffer *list)
{
    struct _pthread_cleanup_buffer probe;

    _pthread_cleanup_push(&probe, nullptr, nullptr);

    struct _pthread_cleanup_buffer *const previous = probe.__prev;

    probe.__prev = list;
    _pthread_cleanup_pop(&probe, 0);
    return previous;
}

/* Unlocks libc's lock until its count is `kept_count` or it is free. Returns the unlock count. */
static int unlock_down_to(FILE *stream, int kept_count)
{
    const struct libc_stream_lock *const lock = stream->_lock;
    int unlock_count = 0;

    for (; pthread_equal(lock->owner, pthread_self()) && lock->count > kept_count; unlock_count++)
        NEXT(funlockfile)(stream);
    return unlock_count;
}

/* What a stdio call gives up while it is parked. */
struct suspended_call {
    struct _pthread_cleanup_buffer *cleanups;
    int unlock_count;
};

static struct suspended_call suspend_call(FILE *stream, int kept_count)
{
    return (struct suspended_call){swap_cleanup_list(nullptr), unlock_down_to(stream, kept_count)};
}

static void resume_call(FILE *stream, struct suspended_call call)
{
    while (call.unlock_count-- > 0)
        NEXT(flockfile)(stream);
    swap_cleanup_list(call.cleanups);
}

/* ---- Waiting ---- */

static const struct st__wait_type stream_wait = {.name = "stdio stream"};

/* The VP's threads that are inside st__wait_for_stream(). */
static thread_local size_t waiter_count;

static bool is_own_claim(const struct st__stream_claim *claim)
{
    return claim->vp == st__vp && claim->owner == st__get_current_thread();
}

/* The child of a fork has none of the other VPs, so their claims do not count there. */
static struct st__stream_claim *get_foreign_claim(const FILE *stream)
{
    struct st__stream_claim *const claim = get_claim(stream);

    if (!claim || is_own_claim(claim) || (claim->vp != st__vp && claim->pid != st__cached_pid))
        return nullptr;
    return claim;
}

static void wait_for_other_os_thread(void)
{
    if (st__is_hooked())
        st__wait_retry_interval(&stream_wait, ST_UTIME_NO_TIMEOUT);
    else
        NEXT(usleep)(ST__RETRY_INTERVAL_US);
}

static bool wait_for_claims(FILE *stream)
{
    struct st__stream_claim *claim;

    NEXT(flockfile)(stream);
    while ((claim = get_foreign_claim(stream)) && (claim->vp != st__vp || st__is_hooked())) {
        const bool is_local = claim->vp == st__vp;
        const struct suspended_call call =
            suspend_call(stream, claim->is_in_system_call ? INT_MIN : claim->lock_count);

        waiter_count++;
        if (is_local)
            st__wait(&claim->waiters, &stream_wait, ST_UTIME_NO_TIMEOUT);
        else
            wait_for_other_os_thread();
        waiter_count--;
        resume_call(stream, call);
    }

    const bool is_usable = !claim || !claim->is_in_system_call;

    NEXT(funlockfile)(stream);
    return is_usable;
}

bool st__wait_for_stream(FILE *stream)
{
    bool is_usable = true;

    if (ST__UNLIKELY(get_claim(stream)))
        ST__PRESERVE_ERRNO
            is_usable = wait_for_claims(stream);
    return is_usable;
}

/* A woken waiter may be inside fflush(nullptr), which libc's fclose() would wait for. */
void st__wait_before_closing(FILE *stream)
{
    do {
        st__wait_for_stream(stream);
        if (waiter_count == 0 || !st__is_hooked())
            return;
        ST__PRESERVE_ERRNO
            st__yield_and_poll();
    } while (get_foreign_claim(stream));
}

/* ---- Claiming ---- */

static void remove_claim(struct st__stream_claim *claim)
{
    claim->stream->_freeres_list = claim->previous;
    while (st__queue_wake(&claim->waiters))
        continue;
}

/* Runs if the owner exits, or its VP is destroyed. */
static void abandon_claim(struct st__cleanup *cleanup)
{
    struct st__stream_claim *const claim =
        ST__CONTAINER_OF(cleanup, struct st__stream_claim, cleanup);

    NEXT(flockfile)(claim->stream);
    remove_claim(claim);
    unlock_down_to(claim->stream, INT_MIN);
    if (claim->flockfile_count > 0)
        free(claim);
}

void st__claim_stream(struct st__stream_claim *claim, FILE *stream)
{
    const struct libc_stream_lock *const lock = stream->_lock;

    *claim = (struct st__stream_claim){
        .stream = stream,
        .previous = stream->_freeres_list,
        .vp = st__vp,
        .owner = st__get_current_thread(),
        .pid = st__cached_pid,
        .lock_count = pthread_equal(lock->owner, pthread_self()) ? lock->count : INT_MIN,
    };
    st__queue_init(&claim->waiters);
    st__push_thread_cleanup(&claim->cleanup, abandon_claim);
    stream->_freeres_list = (FILE *)((uintptr_t)claim + CLAIM_TAG);
}

void st__release_stream(struct st__stream_claim *claim)
{
    st__remove_thread_cleanup(&claim->cleanup);
    remove_claim(claim);
}

ssize_t st__transfer_with_claim(ssize_t (*transfer)(FILE *stream, void *buffer, size_t size),
                                FILE *stream, void *buffer, size_t size)
{
    const int putting_flag = stream->_flags & CURRENTLY_PUTTING;
    struct st__stream_claim claim;

    /* With no free space, putc() calls the jump table. libc resets the field after a write. */
    if (putting_flag)
        stream->_IO_write_end = stream->_IO_write_ptr;
    NEXT(flockfile)(stream);
    st__claim_stream(&claim, stream);
    claim.is_in_system_call = true;

    const struct suspended_call call = suspend_call(stream, INT_MIN);
    const ssize_t result = transfer(stream, buffer, size);

    resume_call(stream, call);
    st__release_stream(&claim);
    stream->_flags |= putting_flag; /* a reader clears it before it reaches the jump table */
    NEXT(funlockfile)(stream);
    return result;
}

/* ---- flockfile() ---- */

/* Call with libc's lock held. Without memory for a claim, only that lock excludes others. */
static void count_flockfile(FILE *stream)
{
    struct st__stream_claim *claim = get_claim(stream);

    if (claim && is_own_claim(claim)) {
        claim->flockfile_count += claim->flockfile_count > 0;
        claim->lock_count = ((const struct libc_stream_lock *)stream->_lock)->count;
    } else if (st__is_hooked() && (claim = malloc(sizeof *claim))) {
        st__claim_stream(claim, stream);
        claim->flockfile_count = 1;
    }
}

void flockfile(FILE *stream)
{
    if (!st__is_hooked())
        NEXT(flockfile)(stream);
    else
        while (NEXT(ftrylockfile)(stream) != 0)
            ST__PRESERVE_ERRNO
                wait_for_other_os_thread();
    st__wait_for_stream(stream);
    count_flockfile(stream);
}

int ftrylockfile(FILE *stream)
{
    const int result = NEXT(ftrylockfile)(stream);

    if (result != 0)
        return result;
    if (get_foreign_claim(stream)) {
        NEXT(funlockfile)(stream);
        return EBUSY;
    }
    count_flockfile(stream);
    return 0;
}

void funlockfile(FILE *stream)
{
    struct st__stream_claim *const claim = get_claim(stream);

    if (claim && is_own_claim(claim) && claim->flockfile_count > 0) {
        claim->lock_count--;
        if (--claim->flockfile_count == 0) {
            st__release_stream(claim);
            free(claim);
        }
    }
    NEXT(funlockfile)(stream);
}

/* ---- Calls that use the buffer without the jump table ---- */

/*
 * They are weak, because programs define functions with some of these names. The assembler name
 * avoids a conflict with the inline definitions in <stdio.h>.
 */
/* NOLINTBEGIN(bugprone-macro-parentheses): `parameters` and `arguments` are lists */
#define DEFINE_WAITING_HOOK(type, name, stream, parameters, arguments)                             \
    [[gnu::weak]] type st__hook_##name parameters __asm__(#name);                                  \
    type st__hook_##name parameters                                                                \
    {                                                                                              \
        st__wait_for_stream(stream);                                                               \
        return NEXT(name) arguments;                                                               \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

/* clang-format off */
DEFINE_WAITING_HOOK(int, fgetc, stream, (FILE *stream), (stream))
DEFINE_WAITING_HOOK(int, getc, stream, (FILE *stream), (stream))
DEFINE_WAITING_HOOK(int, getchar, stdin, (void), ())
DEFINE_WAITING_HOOK(int, putchar, stdout, (int byte), (byte))
DEFINE_WAITING_HOOK(ssize_t, getline, stream, (char **line, size_t *capacity, FILE *stream),
                    (line, capacity, stream))
DEFINE_WAITING_HOOK(int, ungetc, stream, (int byte, FILE *stream), (byte, stream))
DEFINE_WAITING_HOOK(int, fputc, stream, (int byte, FILE *stream), (byte, stream))
DEFINE_WAITING_HOOK(int, putc, stream, (int byte, FILE *stream), (byte, stream))
DEFINE_WAITING_HOOK(char *, fgets, stream, (char *line, int size, FILE *stream),
                    (line, size, stream))
DEFINE_WAITING_HOOK(char *, __fgets_chk, stream,
                    (char *line, size_t capacity, int size, FILE *stream),
                    (line, capacity, size, stream))
DEFINE_WAITING_HOOK(ssize_t, getdelim, stream,
                    (char **line, size_t *capacity, int delimiter, FILE *stream),
                    (line, capacity, delimiter, stream))
DEFINE_WAITING_HOOK(ssize_t, __getdelim, stream,
                    (char **line, size_t *capacity, int delimiter, FILE *stream),
                    (line, capacity, delimiter, stream))
/* clang-format on */
