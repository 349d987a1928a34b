/* Distinguishes a lookup that lacked descriptors or memory from one that found no such name. */
#ifndef ST_LOOKUP_ERROR_H
#define ST_LOOKUP_ERROR_H

#include <errno.h>
#include <netdb.h>
#include <sys/eventfd.h>
#include <unistd.h>

/*
 * Call directly after a failed lookup that began with errno 0. Returns true, with errno set to
 * EMFILE, ENFILE or ENOMEM, if that was the cause. glibc reports an unknown name when it cannot
 * open the hosts file or a socket, and does not always leave the cause in errno.
 */
static inline bool st__detect_lookup_shortage(void)
{
    const int error = errno;

    if (error == EMFILE || error == ENFILE || error == ENOMEM)
        return true;

    const int probe_fd = eventfd(0, EFD_CLOEXEC);

    if (probe_fd >= 0)
        close(probe_fd);
    else if (errno == EMFILE || errno == ENFILE)
        return true;
    errno = error;
    return false;
}

/* Returns the `status` of getaddrinfo() or getnameinfo(), or EAI_SYSTEM after such a shortage. */
static inline int st__correct_lookup_status(int status)
{
    const bool is_argument_error = status == EAI_BADFLAGS || status == EAI_FAMILY ||
                                   status == EAI_SOCKTYPE || status == EAI_OVERFLOW;

    if (status == 0 || status == EAI_MEMORY || is_argument_error)
        return status;
    return st__detect_lookup_shortage() ? EAI_SYSTEM : status;
}

#endif
