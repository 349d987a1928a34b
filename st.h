/*
 * State Threads: green threads (coroutines) for network daemons.
 *
 * Each OS thread that calls st_init() becomes a virtual processor (VP) with threads of its own.
 * They never migrate and are never preempted: a context switch happens only in a call that is
 * marked "Can switch". A thread that waits is "parked": the VP runs other threads meanwhile.
 *
 * These rules hold for every call, and the entries below do not repeat them.
 *
 *   - Failure is -1 or NULL with errno set. A NULL handle or a negative size gives EINVAL (a NULL
 *     or closed st_netfd_t, EBADF). A call that needs a VP gives EPERM before st_init(), and so
 *     does a thread or descriptor of another VP, or a condition or mutex in use there.
 *   - A timeout is in microseconds. It counts from the call and bounds each wait within it.
 *   - A call that has to wait fails with ETIME when its timeout expires, with EINTR after
 *     st_thread_interrupt() (never for an OS signal), and with ECANCELED in a task that has been
 *     cancelled (see st_flow.h).
 */
#ifndef ST_H
#define ST_H

/* Programs written for State Threads rely on these includes. */
#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

/* The version of the State Threads interface that this header provides. */
#define ST_VERSION "1.9"
#define ST_VERSION_MAJOR 1
#define ST_VERSION_MINOR 9

/* Defined because st_set_switch_in_cb() and st_set_switch_out_cb() exist. */
#define ST_SWITCH_CB

#define ST_UTIME_NO_TIMEOUT ((st_utime_t) - 1)
#define ST_UTIME_NO_WAIT 0

#define ST_EVENTSYS_DEFAULT 0
#define ST_EVENTSYS_SELECT 1
#define ST_EVENTSYS_POLL 2
#define ST_EVENTSYS_ALT 3

/* The API of State Threads uses `long long`, which is an extension in C89 and C++98. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wlong-long"

#ifdef __cplusplus
extern "C" {
#endif

typedef unsigned long long st_utime_t;
typedef void (*st_switch_cb_t)(void);

/* The tags are part of the binary interface: C++ mangles them into its callers' symbols. */
typedef struct _st_thread *st_thread_t;
typedef struct _st_cond *st_cond_t;
typedef struct _st_mutex *st_mutex_t;
typedef struct _st_netfd *st_netfd_t;

/* ---- The virtual processor ---- */

/*
 * Makes the calling OS thread a VP, and the caller its first ("primordial") thread. Raises the
 * soft descriptor limit to the hard one, ignores SIGPIPE (only the process's first call replaces a
 * handler), and installs a SIGSEGV handler that reports stack overflows and passes every fault on.
 * Returns 0, also if the VP exists already. Errors: ENOMEM, EMFILE, ENFILE.
 */
int st_init(void);

/*
 * Frees the calling VP; st_init() may follow. Its other threads are discarded without running again
 * and without their destructors. The program must still destroy its conditions and mutexes and
 * close its descriptors. Only the primordial thread may call this: elsewhere it sets errno to
 * EPERM.
 */
void st_destroy(void);

/* Returns the soft RLIMIT_NOFILE that st_init() set, or -1 before st_init(). */
int st_getfdlimit(void);

/*
 * Accepts any ST_EVENTSYS_ constant, once and before st_init(). The VP uses epoll for all of them.
 * With ST_EVENTSYS_SELECT, st_init() sets the soft descriptor limit to FD_SETSIZE at most.
 * Errors: EINVAL; EBUSY, this OS thread has already chosen.
 */
int st_set_eventsys(int eventsys);

/*
 * Return the constant that st_set_eventsys() was given and its name: "select", "poll" or "epoll".
 * The default is ST_EVENTSYS_ALT. Before st_set_eventsys() or st_init(), they return -1 and "".
 */
int st_get_eventsys(void);
const char *st_get_eventsys_name(void);

/*
 * Set `callback` as the function that this VP calls in a thread just after a context switch to it,
 * or just before one from it. NULL sets none. `callback` must not switch. Return the previous
 * callback.
 */
st_switch_cb_t st_set_switch_in_cb(st_switch_cb_t callback);
st_switch_cb_t st_set_switch_out_cb(st_switch_cb_t callback);

/* Tells sanitizers the bounds of the calling OS thread's own stack. Optional; before st_init(). */
void st_set_primordial_stack(void *top, void *bottom);

/* ---- Threads ---- */

/*
 * Creates a thread that will run start(arg), and appends it to the run queue. A stack_size of 0
 * means 128 KiB; others are rounded up, to 16 KiB at least. A guard page lies below the stack. The
 * handle is valid until the thread exits or, if it is joinable, until it is joined. Errors: ENOMEM.
 */
st_thread_t st_thread_create(void *(*start)(void *arg), void *arg, int joinable, int stack_size);

/*
 * Runs the caller's key destructors and ends it with the result `retval`. It does not unwind the
 * stack, so the destructors of C++ local variables do not run. After a VP's last thread the process
 * exits with status 0, or, if the VP is not on the main OS thread, only that OS thread ends.
 */
void st_thread_exit(void *retval);

/*
 * Waits for `thread` to exit, stores its result in *retvalp unless that is NULL, and frees it. Can
 * switch. Errors: EINVAL, it is not joinable, is joined already or has a joiner; EDEADLK, it is the
 * caller.
 */
int st_thread_join(st_thread_t thread, void **retvalp);

/* Returns the calling thread, or NULL where there is no VP. */
st_thread_t st_thread_self(void);

/*
 * Makes the current wait of `thread`, or else its next one, fail with EINTR. A wait lasts until the
 * thread runs again, even if it has been woken. A thread that was handed a mutex, and a read, write
 * or join that need not wait, succeed and leave the interrupt pending. Does nothing to a thread
 * that has exited.
 */
void st_thread_interrupt(st_thread_t thread);

/* Appends the caller to the run queue. Can switch. Leaves an interrupt pending. */
void st_thread_yield(void);

/*
 * Sleep for at least `secs` seconds or `usecs` microseconds, and return 0. Zero lets every runnable
 * thread run; -1, or ST_UTIME_NO_TIMEOUT, sleeps until an interrupt. Can switch.
 */
int st_sleep(int secs);
int st_usleep(st_utime_t usecs);

/*
 * If `on` is nonzero, later threads start at a random offset in their stacks instead of one that
 * cycles through the cache sets. Returns the previous setting.
 */
int st_randomize_stacks(int on);

/* ---- Thread-specific data (thread-local storage for green threads) ---- */

/*
 * Stores a new process-wide key in *keyp. `destructor`, unless NULL, is called with each non-NULL
 * value that is replaced or whose thread exits. Needs no VP. Errors: EAGAIN, no keys are left.
 */
int st_key_create(int *keyp, void (*destructor)(void *value));

/* Returns how many keys a process may create. */
int st_key_getlimit(void);

/* Set the value of `key` in the caller, or in `thread`. Errors: EINVAL, ENOMEM. */
int st_thread_setspecific(int key, void *value);
int st_thread_setspecific2(st_thread_t thread, int key, void *value);

/* Returns the caller's value for `key`, or NULL. */
void *st_thread_getspecific(int key);

/* ---- Condition variables and mutexes: for the threads of one VP, in FIFO order ---- */

/* Returns a new condition variable. Needs no VP. Errors: ENOMEM. */
st_cond_t st_cond_new(void);

/* Frees `cond`. Errors: EBUSY, a thread has yet to return from waiting on it. */
int st_cond_destroy(st_cond_t cond);

/*
 * Wait for a signal. No mutex is needed, as nothing runs between a test and the wait. A thread
 * that is signalled and then interrupted before it runs fails with EINTR, and the signal passes to
 * the next waiter; a broadcast does not. Can switch.
 */
int st_cond_wait(st_cond_t cond);
int st_cond_timedwait(st_cond_t cond, st_utime_t timeout);

/* Wake the first waiter of `cond`, or all of them. With no waiter, they do nothing. */
int st_cond_signal(st_cond_t cond);
int st_cond_broadcast(st_cond_t cond);

/* Returns a new mutex. Needs no VP. Errors: ENOMEM. */
st_mutex_t st_mutex_new(void);

/* Frees `mutex`. Errors: EBUSY, it is locked or a thread has yet to return from waiting for it. */
int st_mutex_destroy(st_mutex_t mutex);

/*
 * Waits for `mutex` and acquires it. A pending interrupt gives EINTR even if it is unlocked. A
 * mutex whose owner exits stays locked. Can switch. Errors: EDEADLK, the caller holds it.
 */
int st_mutex_lock(st_mutex_t mutex);

/* Acquires `mutex` if it is unlocked. Errors: EBUSY. */
int st_mutex_trylock(st_mutex_t mutex);

/* Hands `mutex` to its first waiter, or unlocks it. Errors: EPERM, the caller does not hold it. */
int st_mutex_unlock(st_mutex_t mutex);

/* ---- Time ---- */

/* Returns the monotonic clock in microseconds. Needs no VP. */
st_utime_t st_utime(void);

/* Returns st_utime() as the scheduler last read it. */
st_utime_t st_utime_last_clock(void);

/*
 * Makes `clock` the source of st_utime() and of all timeouts, for the whole process; NULL restores
 * CLOCK_MONOTONIC. Errors: EINVAL, a VP exists.
 */
int st_set_utime_function(st_utime_t (*clock)(void));

/*
 * Turns timer coalescing on or off for the whole process; it is on by default. While a VP would
 * wake 200 times a second or more for sleeps and timeouts of at least 250 ms, it lets those expire
 * late by a sixteenth of their length, 25 ms at most, to share wake-ups. None expires early or out
 * of order. Needs no VP. Returns the previous setting.
 */
int st_set_timer_coalescing(int on);

/* Returns time(NULL). */
time_t st_time(void);

/* Stores `on` and returns the previous setting. It has no effect: st_time() needs no cache. */
int st_timecache_set(int on);

/* ---- File descriptors ---- */

/*
 * Set O_NONBLOCK on `osfd`, a descriptor of any type, and wrap it in a netfd of the calling VP. On
 * failure it stays open. Errors: EBADF, ENOMEM.
 */
st_netfd_t st_netfd_open(int osfd);
st_netfd_t st_netfd_open_socket(int osfd);

/* Calls open(2) with O_NONBLOCK added, and wraps the result. Errors: open's, ENOMEM. */
st_netfd_t st_open(const char *path, int oflags, mode_t mode);

/* Frees `fd` and its attached value, and leaves the descriptor open. Its waiters get EBADF. */
void st_netfd_free(st_netfd_t fd);

/*
 * Frees `fd` and its attached value, and closes the descriptor. A thread that was woken for it but
 * has not yet run gets EBADF. Errors: EBUSY, a thread is waiting on it and nothing was done; those
 * of close(2), after which `fd` is freed too.
 */
int st_netfd_close(st_netfd_t fd);

/* Returns the descriptor. The program may read and write it, but must leave O_NONBLOCK set. */
int st_netfd_fileno(st_netfd_t fd);

/*
 * Attach `value` to `fd`, or return it. `destructor`, unless NULL, is called with it when it is
 * replaced or `fd` is freed, and must not throw a C++ exception.
 */
void st_netfd_setspecific(st_netfd_t fd, void *value, void (*destructor)(void *value));
void *st_netfd_getspecific(st_netfd_t fd);

/* Returns 0: on Linux, processes that share a listening socket need no lock around accept. */
int st_netfd_serialize_accept(st_netfd_t fd);

/*
 * Waits until one of POLLIN, POLLOUT and POLLPRI in `how` holds, or the descriptor hangs up or
 * fails. Runnable threads run first even if it is ready. Can switch. Errors: EBADF; EINVAL, `how`
 * asks for nothing.
 */
int st_netfd_poll(st_netfd_t fd, int how, st_utime_t timeout);

/*
 * Does what poll(2) does, for any descriptors: returns how many have events, or 0 after the
 * timeout. Runnable threads run first even if one is ready. Can switch. Errors: poll's.
 */
int st_poll(struct pollfd *pollfds, int count, st_utime_t timeout);

/*
 * ---- Input and output ----
 *
 * Each call can switch, and has the errors of the system call that it is named after. Any number
 * of threads may wait on one descriptor. A read or accept may let others run first even if it is
 * ready, unless its timeout is zero; a write that fits never does.
 */

/*
 * Accepts a connection, which the caller must close. addr and addrlen may be NULL. Skips
 * connections that have failed in the listen backlog (ECONNABORTED and network errors).
 */
st_netfd_t st_accept(st_netfd_t fd, struct sockaddr *addr, int *addrlen, st_utime_t timeout);

/* Connects a socket. After ETIME or EINTR the attempt goes on, and another call awaits it. */
int st_connect(st_netfd_t fd, const struct sockaddr *addr, int addrlen, st_utime_t timeout);

/* Read the data that is available, waiting for some. Return its size, which is 0 at EOF. */
ssize_t st_read(st_netfd_t fd, void *buf, size_t nbyte, st_utime_t timeout);
ssize_t st_readv(st_netfd_t fd, const struct iovec *iov, int iov_size, st_utime_t timeout);

/* Reads `nbyte` bytes and returns that number, or a smaller one at EOF. */
ssize_t st_read_fully(st_netfd_t fd, void *buf, size_t nbyte, st_utime_t timeout);

/*
 * Write all the data and return its size. After -1, an unknown part has been written. A `timeout`
 * of a second or more restarts whenever the peer takes data.
 */
ssize_t st_write(st_netfd_t fd, const void *buf, size_t nbyte, st_utime_t timeout);
ssize_t st_writev(st_netfd_t fd, const struct iovec *iov, int iov_size, st_utime_t timeout);

/*
 * Transfer *resid bytes, and leave in *resid how many remain, after an error too. Return 0 when
 * none remain, or at EOF.
 */
int st_read_resid(st_netfd_t fd, void *buf, size_t *resid, st_utime_t timeout);
int st_write_resid(st_netfd_t fd, const void *buf, size_t *resid, st_utime_t timeout);

/*
 * The same for iovec arrays. They modify the array in place, and leave *iov and *iov_size
 * describing what remains.
 */
int st_readv_resid(st_netfd_t fd, struct iovec **iov, int *iov_size, st_utime_t timeout);
int st_writev_resid(st_netfd_t fd, struct iovec **iov, int *iov_size, st_utime_t timeout);

/* Receive or send one datagram or message, and return its size. */
int st_recvfrom(st_netfd_t fd, void *buf, int len, struct sockaddr *from, int *fromlen,
                st_utime_t timeout);
int st_sendto(st_netfd_t fd, const void *msg, int len, const struct sockaddr *to, int tolen,
              st_utime_t timeout);
int st_recvmsg(st_netfd_t fd, struct msghdr *msg, int flags, st_utime_t timeout);
int st_sendmsg(st_netfd_t fd, const struct msghdr *msg, int flags, st_utime_t timeout);

/*
 * Turns datagram coalescing on or off for the UDP socket `fd`. It is off at first, unless the
 * environment has ST_UDP_COALESCE=1. While it is on, st_sendto(), and st_sendmsg() without flags or
 * control data, copy a datagram into a queue and return. The queue is sent in order, with
 * segmentation offload (GSO): before the VP next polls or sleeps, before any other send on `fd`,
 * and before `fd` is closed or freed, the VP is destroyed, or the process forks or exits. If a
 * queued datagram fails, the next send on `fd` fails with its error and sends nothing.
 *
 * This call first sends the queue, whatever `on` is, so make it before using the descriptor
 * directly. Can switch. Errors, which leave the setting unchanged: that of a queued datagram;
 * EOPNOTSUPP, `on` is nonzero and `fd` is not a UDP socket; ENOMEM.
 */
int st_netfd_set_coalescing(st_netfd_t fd, int on, st_utime_t timeout);

/* ---- Debugging and statistics; see docs/debugging.md ---- */

/* Returns a number, from 1, that no other thread of the process has or will have; on error, 0. */
unsigned long long st_thread_id(st_thread_t thread);

/* Names `thread` in thread dumps, reports and gdb. The first 31 bytes of `name` are copied. */
int st_thread_setname(st_thread_t thread, const char *name);

/* Returns the name, or "" if there is none. It is valid while the handle is, until renamed. */
const char *st_thread_getname(st_thread_t thread);

typedef struct st_stats {
    size_t runnable; /* threads, the caller among them */
    size_t waiting;
    size_t zombies;        /* exited, and not yet joined */
    size_t timers;         /* armed sleeps and timeouts */
    size_t stack_mapped;   /* bytes of address space, with guards and spare stacks */
    size_t stack_resident; /* bytes of memory in it */

    /* Since st_init(). */
    unsigned long long switches;
    unsigned long long polls;
    unsigned long long timers_expired;
} st_stats_t;

/* Fills in the calling VP's counters. Takes time in proportion to its threads. */
int st_get_stats(st_stats_t *stats);

/*
 * Writes a thread dump to `osfd`: every VP's threads, with backtraces and deadlocks. For a VP that
 * stays busy for half a second it shows only the running thread. Needs no VP, but is not
 * async-signal-safe. Can switch, if `osfd` is non-blocking and full. Errors: ENOMEM, those of
 * write(2).
 */
int st_dump(int osfd);

/*
 * The last two calls are for the whole process, need no VP, and stay in force after a fork. They
 * share one OS thread, which exists while a VP does, and use SIGURG unless the program handles it.
 * The descriptor must stay open. Errors: EBADF; EAGAIN, that OS thread cannot be started.
 */

/* Makes the signal `signo` cause st_dump(osfd), replacing its action. Errors: EINVAL, eventfd's. */
int st_dump_on_signal(int signo, int osfd);

/*
 * Reports to `osfd` each thread that runs for longer than `threshold` without a context switch,
 * with a backtrace taken meanwhile. A system call that it is blocked in is not interrupted.
 * ST_UTIME_NO_TIMEOUT ends the reports. Until this is called, ST_WATCHDOG_MS in the environment
 * sets a threshold for reports to stderr. Errors: EINVAL, `threshold` is under a millisecond.
 */
int st_watchdog(int osfd, st_utime_t threshold);

#ifdef __cplusplus
}
#endif

#pragma GCC diagnostic pop

#endif
