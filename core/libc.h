/*
 * The libc functions that libst calls and libst-hook intercepts. libst calls them through this
 * table, in which libst-hook stores the next definitions (RTLD_NEXT) to bypass its own wrappers.
 */
#ifndef ST_LIBC_H
#define ST_LIBC_H

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

/* clang-format off */
#define ST__LIBC_PTHREAD_CALLS(X) X(pthread_mutex_lock) X(pthread_once) X(pthread_join)
#define ST__LIBC_IO_CALLS(X) \
    X(read) X(readv) X(recv) X(recvfrom) X(recvmsg) \
    X(write) X(writev) X(send) X(sendto) X(sendmsg) \
    X(recvmmsg) X(sendmmsg) X(sendfile) X(splice) \
    X(accept4) X(connect) X(poll) X(ppoll) X(epoll_wait)
#define ST__LIBC_CALLS(X) ST__LIBC_PTHREAD_CALLS(X) ST__LIBC_IO_CALLS(X)
/* clang-format on */

#define ST__LIBC_FIELD(name) typeof(name) *(name);

extern struct st__libc {
    ST__LIBC_CALLS(ST__LIBC_FIELD)
} st__libc;

#endif
