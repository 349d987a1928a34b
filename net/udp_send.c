/* st_udp_send(): sends an array of datagrams with sendmmsg(2) and segmentation offload (GSO). */
#include "udp.h"

static struct st__datagram get_datagram(const void *datagrams, int index)
{
    const struct st_datagram *const datagram = (const struct st_datagram *)datagrams + index;
    const struct st_address *const peer = datagram->peer, *const local = datagram->local;

    return (struct st__datagram){
        .data = datagram->data,
        .size = datagram->size,
        .peer = peer ? &peer->storage : nullptr,
        .local = local ? &local->storage : nullptr,
        .peer_size = peer ? peer->size : 0,
        .local_size = local ? local->size : 0,
    };
}

/* Not inlined, so that `scratch` is not on the stack of a parked thread. */
[[gnu::noinline]] static int send_some(st_udp_t udp, const struct st__datagram_array *array,
                                       int first_index)
{
    struct st__send_scratch scratch;

    return st__send_datagrams(udp->fd->osfd, &udp->gso, array, first_index, &scratch);
}

int st_udp_send(st_udp_t udp, const struct st_datagram *datagrams, int count, st_utime_t timeout)
{
    const struct st__datagram_array array = {datagrams, count, get_datagram};
    int done_count = 0;

    if (st__local_check(udp) < 0)
        return -1;
    if (count < 0 || (count > 0 && !datagrams))
        return st__fail(EINVAL);
    udp->sender_count++;
    while (done_count < count && st__flush_datagrams(udp->fd, timeout) == 0) {
        const int sent_count = send_some(udp, &array, done_count);

        if (sent_count > 0)
            done_count += sent_count;
        else if (errno != EAGAIN || st__netfd_wait(udp->fd, POLLOUT, timeout) < 0)
            break;
    }
    udp->sender_count--;
    if (done_count < count)
        st__set_errno(errno);
    return done_count == 0 && count > 0 ? -1 : done_count;
}
