/* A blocking read or write, emulated by non-blocking attempts with waits between them. */
#ifndef ST_HOOK_TRANSFER_H
#define ST_HOOK_TRANSFER_H

#include "fd_wait.h"

#pragma GCC visibility push(hidden)

struct st__transfer;

/* Tries to transfer `iov`, the next bytes. Fails with EAGAIN instead of blocking. */
typedef ssize_t st__attempt_t(struct st__transfer *transfer, const struct iovec *iov, size_t count);

/* Initialized on the fast path. If it grew, GCC would zero it with a slow `rep stos`. */
struct st__transfer {
    struct st__wait_state state;
    st__attempt_t *attempt;
    const struct iovec *iov;
    size_t count;
    size_t done_size; /* bytes transferred so far */
    bool wait_all;    /* continue until all bytes are done; an attempt may clear it */
    int flags;        /* MSG_ flags, for a socket */
    union {
        struct {
            void *address; /* the peer address of sendto() or recvfrom() */
            socklen_t *address_size;
        };
        struct {
            struct msghdr *header;   /* the caller's, or nullptr */
            size_t control_capacity; /* its original msg_controllen */
        };
        size_t max_chunk_size; /* non-sockets: bytes writable after POLLOUT */
    };
};

/* Continues after an attempt that returned `byte_count`. Returns the blocking call's result. */
ssize_t st__transfer_finish(struct st__transfer *transfer, ssize_t byte_count);

/* The attempts for sockets. The _bytes functions take one element, and the others any `count`. */
st__attempt_t st__receive_bytes, st__send_bytes, st__receive_message, st__send_message;

/* Unlike st__iovec_get_size(), this does not validate `iov`: the kernel reports those errors. */
static inline size_t st__sum_iov_lengths(const struct iovec *iov, size_t count)
{
    size_t size = 0;

    for (size_t i = 0; i < count; i++)
        size += iov[i].iov_len;
    return size;
}

#pragma GCC visibility pop

#endif
