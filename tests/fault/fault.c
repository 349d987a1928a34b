/* Fault injection: linker wrappers (--wrap) for libc calls, and a loop that fails each call. */
#include "fault.h"

#include <stdio.h>
#include <sys/epoll.h>
#include <sys/mman.h>

/* Older headers lack these. The numbers are the same on every supported architecture. */
enum { POPULATE_READ = 22, GUARD_INSTALL = 102, EPOLL_PWAIT2 = 441 };

/* A child's exit status when its scenario ended before the call that was to fail. */
enum { NOT_REACHED = 3 };

struct fault_kernel fault_kernel;
long fault_calls;

static long failing_call_number;
static int pending_error; /* what was injected, until a step has failed with it */
static long heap_block_count, mapped_bytes;

static bool inject_failure(const char *name, int error)
{
    if (++fault_calls != failing_call_number)
        return false;
    fprintf(stderr, "call %ld, to %s, fails\n", failing_call_number, name);
    errno = pending_error = error;
    return true;
}

/* Begins the definition of a wrapper. build.mk finds the names to wrap in these macros' uses. */
#define WRAP(name, type, parameters)                                                               \
    type real_##name parameters __asm__("__real_" #name);                                          \
    type wrap_##name parameters __asm__("__wrap_" #name);                                          \
    type wrap_##name parameters

#define WRAP_CALL(name, type, error, parameters, arguments)                                        \
    WRAP(name, type, parameters)                                                                   \
    {                                                                                              \
        return inject_failure(#name, error) ? -1 : real_##name arguments;                          \
    }

#define WRAP_ALLOCATOR(name, old, parameters, arguments)                                           \
    WRAP(name, void *, parameters)                                                                 \
    {                                                                                              \
        void *const block = inject_failure(#name, ENOMEM) ? nullptr : real_##name arguments;       \
        heap_block_count += block && !(old);                                                       \
        return block;                                                                              \
    }

/* clang-format off */
WRAP_ALLOCATOR(malloc, nullptr, (size_t size), (size))
WRAP_ALLOCATOR(calloc, nullptr, (size_t count, size_t size), (count, size))
WRAP_ALLOCATOR(aligned_alloc, nullptr, (size_t alignment, size_t size), (alignment, size))
WRAP_ALLOCATOR(realloc, old, (void *old, size_t size), (old, size))

WRAP_CALL(mprotect, int, ENOMEM, (void *address, size_t size, int protection), (address, size, protection))
WRAP_CALL(sigaltstack, int, ENOMEM, (const void *stack, void *old), (stack, old))
WRAP_CALL(eventfd, int, EMFILE, (unsigned value, int flags), (value, flags))
WRAP_CALL(epoll_create1, int, EMFILE, (int flags), (flags))
WRAP_CALL(ioctl, int, ENOMEM, (int fd, unsigned long request, void *arg), (fd, request, arg))
WRAP_CALL(open, int, EMFILE, (const char *path, int flags, mode_t mode), (path, flags, mode))
WRAP_CALL(poll, int, ENOMEM, (void *set, nfds_t count, int timeout), (set, count, timeout))
WRAP_CALL(epoll_wait, int, EINTR, (int fd, void *events, int count, int timeout),
          (fd, events, count, timeout))
WRAP_CALL(getsockopt, int, ENOBUFS, (int fd, int level, int name, void *value, socklen_t *size),
          (fd, level, name, value, size))
WRAP_CALL(accept4, int, EMFILE, (int fd, void *peer, socklen_t *size, int flags),
          (fd, peer, size, flags))
WRAP_CALL(connect, int, ENOBUFS, (int fd, const void *peer, socklen_t size), (fd, peer, size))
WRAP_CALL(read, ssize_t, EIO, (int fd, void *data, size_t size), (fd, data, size))
WRAP_CALL(readv, ssize_t, EIO, (int fd, const void *vector, int count), (fd, vector, count))
WRAP_CALL(write, ssize_t, EIO, (int fd, const void *data, size_t size), (fd, data, size))
WRAP_CALL(writev, ssize_t, EIO, (int fd, const void *vector, int count), (fd, vector, count))
WRAP_CALL(recv, ssize_t, ENOMEM, (int fd, void *data, size_t size, int flags),
          (fd, data, size, flags))
WRAP_CALL(send, ssize_t, ENOBUFS, (int fd, const void *data, size_t size, int flags),
          (fd, data, size, flags))
WRAP_CALL(recvmsg, ssize_t, ENOMEM, (int fd, void *message, int flags), (fd, message, flags))
WRAP_CALL(sendmsg, ssize_t, ENOBUFS, (int fd, const void *message, int flags), (fd, message, flags))
WRAP_CALL(recvfrom, ssize_t, ENOMEM,
          (int fd, void *data, size_t size, int flags, void *peer, socklen_t *peer_size),
          (fd, data, size, flags, peer, peer_size))
WRAP_CALL(sendto, ssize_t, ENOBUFS,
          (int fd, const void *data, size_t size, int flags, const void *peer, socklen_t peer_size),
          (fd, data, size, flags, peer, peer_size))
/* clang-format on */

/* Not passed to libc's own, whose call to realloc a static link would wrap and count again. */
WRAP(reallocarray, void *, (void *old, size_t count, size_t size))
{
    size_t total;

    return wrap_realloc(old, __builtin_mul_overflow(count, size, &total) ? SIZE_MAX : total);
}

WRAP(free, void, (void *block))
{
    heap_block_count -= block != nullptr;
    real_free(block);
}

WRAP(mmap, void *, (void *address, size_t size, int protection, int flags, int fd, off_t offset))
{
    if (inject_failure("mmap", ENOMEM))
        return MAP_FAILED;
    void *const mapping = real_mmap(address, size, protection, flags, fd, offset);
    if (mapping != MAP_FAILED && !(flags & MAP_FIXED))
        mapped_bytes += (long)size;
    return mapping;
}

WRAP(munmap, int, (void *address, size_t size))
{
    mapped_bytes -= (long)size;
    return real_munmap(address, size);
}

/* Removal needs no resources, so the kernel never refuses it for want of them. */
WRAP(epoll_ctl, int, (int epoll_fd, int operation, int fd, void *event))
{
    if (operation != EPOLL_CTL_DEL && inject_failure("epoll_ctl", ENOMEM))
        return -1;
    return real_epoll_ctl(epoll_fd, operation, fd, event);
}

static int reject_call(int error)
{
    fault_kernel.rejected_count++;
    errno = error ? error : errno;
    return error ? -1 : 0;
}

WRAP(madvise, int, (void *address, size_t size, int advice))
{
    if (fault_kernel.guard_advice == ADVICE_REFUSED && advice == GUARD_INSTALL)
        return reject_call(EINVAL);
    if (fault_kernel.guard_advice == ADVICE_IGNORED &&
        (advice == GUARD_INSTALL || advice == POPULATE_READ))
        return reject_call(0);
    return inject_failure("madvise", ENOMEM) ? -1 : real_madvise(address, size, advice);
}

/* On Linux's 64-bit ABIs, variadic integer arguments travel where fixed ones do. */
WRAP(syscall, long, (long number, long a, long b, long c, long d, long e, long f))
{
    if (number == EPOLL_PWAIT2 && fault_kernel.epoll_pwait2_error)
        return reject_call(fault_kernel.epoll_pwait2_error);
    if (number == EPOLL_PWAIT2 && inject_failure("epoll_pwait2", EINTR))
        return -1;
    return real_syscall(number, a, b, c, d, e, f);
}

void fault_check_expected(const char *file, int line, const char *step)
{
    if (!pending_error || errno == EINTR || (errno != pending_error && errno != ENOMEM))
        test_fail(file, line, "the fault does not explain the failure of %s", step);
    pending_error = 0;
}

static void (*current_scenario)(void);
static long next_failing_call_number;

static void run_scenario(void)
{
    const int descriptor_count = count_descriptors();

    fault_calls = heap_block_count = mapped_bytes = 0;
    failing_call_number = next_failing_call_number;
    current_scenario();
    failing_call_number = 0;
    const bool was_reached = fault_calls >= next_failing_call_number;

    CHECK(st_thread_self() == nullptr);
    CHECK_EQ(heap_block_count, 0);
    CHECK_EQ(mapped_bytes, 0);
    CHECK_EQ(count_descriptors(), descriptor_count);
    if (!was_reached)
        _exit(NOT_REACHED);
}

void fault_sweep(void (*scenario)(void))
{
    current_scenario = scenario;
    for (next_failing_call_number = 1;; next_failing_call_number++) {
        const struct child_result child_result = run_in_child(run_scenario);

        if (child_result.status == NOT_REACHED)
            break;
        CHECK_EXIT_STATUS(child_result, 0);
    }
    CHECK_OP(next_failing_call_number, >, 1);
}
