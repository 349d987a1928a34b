/* NEXT(name): the definition that a hook overrides, which is libc's or a sanitizer's. */
#ifndef ST_HOOK_NEXT_H
#define ST_HOOK_NEXT_H

#include "core/runtime.h"

#include <netdb.h>
#include <pthread.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/file.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/wait.h>
#include <threads.h>

/* The _FORTIFY_SOURCE entry points, which libc's headers declare only when that macro is set. */
[[noreturn]] void __chk_fail(void);
[[noreturn]] void __longjmp_chk(struct __jmp_buf_tag *env, int value);
ssize_t __read_chk(int fd, void *buffer, size_t size, size_t buffer_size);
ssize_t __recv_chk(int fd, void *buffer, size_t size, size_t buffer_size, int flags);
ssize_t __recvfrom_chk(int fd, void *buffer, size_t size, size_t buffer_size, int flags,
                       struct sockaddr *from, socklen_t *from_size);
int __poll_chk(struct pollfd *fds, nfds_t count, int timeout, size_t buffer_size);
int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                const sigset_t *mask, size_t buffer_size);
int __open_2(const char *path, int flags);
int __openat_2(int directory_fd, const char *path, int flags);
char *__fgets_chk(char *line, size_t capacity, int size, FILE *stream);
int __dprintf_chk(int fd, int flag, const char *format, ...);
int __vdprintf_chk(int fd, int flag, const char *format, va_list arguments);
int __vasprintf_chk(char **text, int flag, const char *format, va_list arguments);

/* glibc's list of handlers that both pthread_cancel() and longjmp() run. No header declares it. */
void _pthread_cleanup_push(struct _pthread_cleanup_buffer *, void (*routine)(void *), void *arg);
void _pthread_cleanup_pop(struct _pthread_cleanup_buffer *, int execute);

#pragma GCC visibility push(hidden)

/* To call NEXT(name), add `name` to one of these lists. */
/* clang-format off */
#define ST__NEXT_IO_CALLS(X) \
    X(read) X(readv) X(recv) X(recvfrom) X(recvmsg) X(recvmmsg) X(write) X(writev) X(send) \
    X(sendto) X(sendmsg) X(sendmmsg) X(sendfile)

#define ST__NEXT_CONNECTION_CALLS(X) \
    X(accept) X(accept4) X(connect)

#define ST__NEXT_CLOSE_CALLS(X) \
    X(close) X(dup2) X(dup3) X(fclose) X(pclose)

#define ST__NEXT_FUTEX_CALLS(X) \
    X(syscall)

#define ST__NEXT_FILE_CALLS(X) \
    X(open) X(openat) X(__openat_2) X(fopen) X(flock) X(fcntl) X(lockf) X(fsync) X(fdatasync) \
    X(splice) X(tee)

#define ST__NEXT_STREAM_CALLS(X) \
    X(flockfile) X(ftrylockfile) X(funlockfile) X(fgetc) X(getc) X(ungetc) X(fputc) X(putc) \
    X(fgets) X(__fgets_chk) X(getdelim) X(__getdelim) X(getline) X(getchar) X(putchar) \
    X(__vdprintf_chk) X(popen)

#define ST__NEXT_PROCESS_CALLS(X) \
    X(wait4) X(waitid) X(system) X(sigwait) X(sigtimedwait) X(sigsuspend) X(pause)

#define ST__NEXT_POLL_CALLS(X) \
    X(poll) X(ppoll) X(select) X(pselect) X(epoll_wait) X(epoll_pwait)

#define ST__NEXT_SLEEP_CALLS(X) \
    X(sleep) X(usleep) X(nanosleep) X(clock_nanosleep)

#define ST__NEXT_LOOKUP_CALLS(X) \
    X(getaddrinfo) X(getnameinfo) X(gethostbyname) X(gethostbyname2) X(gethostbyaddr) \
    X(gethostbyname_r) X(gethostbyname2_r) X(gethostbyaddr_r)

#define ST__NEXT_LOCK_CALLS(X) \
    X(pthread_mutex_lock) X(pthread_mutex_trylock) X(pthread_mutex_timedlock) \
    X(pthread_mutex_clocklock) X(pthread_mutex_unlock) X(pthread_rwlock_rdlock) \
    X(pthread_rwlock_tryrdlock) X(pthread_rwlock_timedrdlock) X(pthread_rwlock_wrlock) \
    X(pthread_rwlock_trywrlock) X(pthread_rwlock_timedwrlock) X(pthread_rwlock_clockrdlock) \
    X(pthread_rwlock_clockwrlock) X(pthread_rwlock_unlock) X(pthread_spin_lock) \
    X(pthread_spin_trylock) X(pthread_spin_unlock) X(pthread_cond_wait) \
    X(pthread_cond_timedwait) X(pthread_cond_clockwait) X(pthread_cond_signal) \
    X(pthread_cond_broadcast) X(pthread_barrier_wait) X(pthread_barrier_destroy) X(pthread_join) \
    X(pthread_timedjoin_np) X(pthread_clockjoin_np) X(sem_wait) X(sem_timedwait) X(sem_clockwait) \
    X(sem_post)

#define ST__NEXT_SIGNAL_CALLS(X) \
    X(sigaction) X(signal) X(sysv_signal) X(siglongjmp) X(__longjmp_chk)

#define ST__NEXT_CALLS(X) \
    ST__NEXT_IO_CALLS(X) \
    ST__NEXT_CONNECTION_CALLS(X) \
    ST__NEXT_CLOSE_CALLS(X) \
    ST__NEXT_FUTEX_CALLS(X) \
    ST__NEXT_FILE_CALLS(X) \
    ST__NEXT_STREAM_CALLS(X) \
    ST__NEXT_PROCESS_CALLS(X) \
    ST__NEXT_POLL_CALLS(X) \
    ST__NEXT_SLEEP_CALLS(X) \
    ST__NEXT_LOOKUP_CALLS(X) \
    ST__NEXT_LOCK_CALLS(X) \
    ST__NEXT_SIGNAL_CALLS(X)
/* clang-format on */

#define ST__NEXT_FIELD(name) typeof(name) *(name);

extern struct st__next {
    ST__NEXT_CALLS(ST__NEXT_FIELD)
} st__next;

/*
 * Fills st__next. It runs on demand, because allocators, sanitizers and other constructors call
 * hooks before the constructor of libst-hook.
 */
[[gnu::cold]] void st__resolve_next(void);

#define NEXT(name) (ST__UNLIKELY(!st__next.name) ? st__resolve_next() : (void)0, st__next.name)

#pragma GCC visibility pop

#endif
