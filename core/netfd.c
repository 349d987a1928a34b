/* Opening and closing netfds. */
#include "netfd.h"

#include "private_fd.h"
#include "udp_coalescing.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>

void st__netfds_init(struct st__vp *vp)
{
    st__list_init(&vp->netfds.open);
    st__list_init(&vp->netfds.closed);
}

void st__netfds_destroy(struct st__vp *vp)
{
    st__coalescing_destroy();
    ST__FOR_EACH (link, &vp->netfds.open)
        ST__CONTAINER_OF(link, struct _st_netfd, link)->vp = nullptr;
    ST__FOR_EACH (link, &vp->netfds.closed)
        free(ST__CONTAINER_OF(link, struct _st_netfd, link));
}

static st_netfd_t create_netfd(int osfd, enum st__netfd_kind kind)
{
    struct st__vp *const vp = st__vp;
    struct st__slot *const slot = st__slot_get_or_create(&vp->poller, osfd);
    st_netfd_t fd;

    if (!slot || st__slot_revalidate(&vp->poller, slot) < 0)
        return nullptr;
    if (!st__list_is_empty(&vp->netfds.closed)) {
        fd = ST__CONTAINER_OF(vp->netfds.closed.next, struct _st_netfd, link);
        st__list_remove(&fd->link);
    } else if (!(fd = calloc(1, sizeof *fd))) {
        return nullptr;
    }
    slot->rcvlowat = ST__RCVLOWAT_UNKNOWN;
    *fd = (struct _st_netfd){
        .vp = vp,
        .slot = slot,
        .osfd = osfd,
        .generation = fd->generation,
        .kind = kind,
    };
    st__list_append(&vp->netfds.open, &fd->link);
    if (kind == ST__MESSAGE_SOCKET)
        st__coalescing_open(fd);
    return fd;
}

st_netfd_t st__netfd_adopt(int osfd, enum st__netfd_kind kind)
{
    st_netfd_t fd = create_netfd(osfd, kind);

    if (!fd) {
        ST__PRESERVE_ERRNO
            st__close_private_fd(osfd);
    }
    return fd;
}

st_netfd_t st_netfd_open(int osfd)
{
    enum st__netfd_kind kind = ST__FILE;
    int type;

    if (!st__vp)
        return st__fail_null(EPERM);
    if (ioctl(osfd, FIONBIO, &(int){1}) < 0)
        return nullptr;
    ST__PRESERVE_ERRNO {
        if (getsockopt(osfd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) == 0)
            kind = type == SOCK_STREAM ? ST__STREAM_SOCKET : ST__MESSAGE_SOCKET;
    }
    return create_netfd(osfd, kind);
}

st_netfd_t st_netfd_open_socket(int osfd)
{
    return st_netfd_open(osfd);
}

st_netfd_t st_open(const char *path, int oflags, mode_t mode)
{
    int osfd;

    if (!path || !st__vp)
        return st__fail_null(path ? EPERM : EINVAL);
    do
        osfd = st__open_private_fd(path, oflags | O_NONBLOCK, mode);
    while (osfd < 0 && errno == EINTR);
    return osfd < 0 ? st__fail_null(errno) : st__netfd_adopt(osfd, ST__FILE);
}

/* A netfd that has outlived its VP can still be freed or closed. */
static int check_closable(const struct _st_netfd *fd)
{
    return fd && !fd->closed && !fd->vp ? 0 : st__netfd_check(fd);
}

/*
 * Wakes the waiters of `fd` with `revents`, and recycles it. The destructor may park, and may still
 * call st_netfd_fileno().
 */
static void destroy_netfd(st_netfd_t fd, uint32_t revents)
{
    struct st__vp *const vp = fd->vp;

    if (fd->coalescer)
        st__coalescing_close(fd);
    fd->closed = true;
    fd->generation++;
    if (vp)
        st__slot_clear(&vp->poller, fd->slot, revents);
    st_netfd_setspecific(fd, nullptr, nullptr);
    fd->osfd = -1;
    if (vp) {
        st__list_remove(&fd->link);
        st__list_append(&vp->netfds.closed, &fd->link);
    } else {
        free(fd);
    }
}

void st_netfd_free(st_netfd_t fd)
{
    if (check_closable(fd) < 0)
        return;
    destroy_netfd(fd, 0);
}

int st__netfd_force_close(st_netfd_t fd)
{
    const int osfd = fd->osfd;

    destroy_netfd(fd, POLLNVAL);
    return st__close_private_fd(osfd);
}

int st_netfd_close(st_netfd_t fd)
{
    if (check_closable(fd) < 0)
        return -1;
    if (fd->vp && st__slot_has_parked_thread(fd->slot))
        return st__fail(EBUSY);
    /* Linux releases the descriptor even if close() fails with EINTR. */
    return st__netfd_force_close(fd) < 0 && errno != EINTR ? st__fail(errno) : 0;
}

int st_netfd_fileno(st_netfd_t fd)
{
    return fd && fd->osfd >= 0 ? fd->osfd : st__fail(EBADF);
}

void st_netfd_setspecific(st_netfd_t fd, void *value, void (*destructor)(void *value))
{
    if (st_netfd_fileno(fd) < 0)
        return;

    const struct _st_netfd previous = *fd;

    fd->value = value;
    fd->destructor = destructor;
    if (previous.value && previous.value != value && previous.destructor)
        previous.destructor(previous.value);
}

void *st_netfd_getspecific(st_netfd_t fd)
{
    return st_netfd_fileno(fd) < 0 ? nullptr : fd->value;
}

int st_netfd_serialize_accept(st_netfd_t fd)
{
    return st_netfd_fileno(fd) < 0 ? -1 : 0;
}
