/*
 * Private descriptors: those that st_accept() and st_open() created. They have no FD_CLOEXEC, as in
 * State Threads, so st_child_start() closes them in the child by number. One stays private after
 * st_netfd_free(), since it may be in transit to another VP.
 *
 * The child's copy of the descriptor table must agree with the set. So a system call that creates
 * or closes one, and the change to the set, exclude a spawn on another VP.
 */
#ifndef ST_PRIVATE_FD_H
#define ST_PRIVATE_FD_H

#include <sys/socket.h>
#include <sys/types.h>

/* accept4(2) and open(2). The descriptor is private unless `flags` makes it close-on-exec. */
int st__accept_private_fd(int listener, struct sockaddr *address, socklen_t *address_size,
                          int flags);
int st__open_private_fd(const char *path, int flags, mode_t mode);

/* close(2) for a descriptor that may be private. */
int st__close_private_fd(int fd);

/* Between these two calls, no private descriptor is created or closed. They block the OS thread. */
void st__freeze_private_fds(void);
void st__unfreeze_private_fds(void);

/* For the child of a vfork. Descriptors 0, 1 and 2 stay open: they are its standard streams. */
void st__close_private_fds_in_child(void);

/* For st_init(), when the process already has a VP. Turns synchronization on. */
void st__share_private_fds(void);

/* For the child of a fork, which has none of the other OS threads. */
void st__reset_private_fd_lock(void);

#endif
