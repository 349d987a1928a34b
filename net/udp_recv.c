/* st_udp_recv(): receives with recvmmsg(2), and splits GRO messages into datagrams. */
#include "udp.h"

#include <stdlib.h>
#include <string.h>

/* Doubles the number of slots. If malloc fails, keeps the current ones. */
ST__SLOW static void grow_slots(st_udp_t udp)
{
    const int capacity = udp->capacity ? 2 * udp->capacity : 1;
    struct mmsghdr *const messages =
        malloc((size_t)capacity * (sizeof *messages + sizeof *udp->slots));

    if (!messages)
        return;
    free(udp->messages);
    udp->messages = messages;
    udp->slots = (struct st__udp_slot *)(messages + capacity);
    udp->capacity = udp->filled_count = udp->next = capacity;
}

/* IP_PKTINFO has a reply address even for a broadcast. IPV6_PKTINFO has none for a multicast. */
static void parse_cmsg(struct st__udp_slot *slot, struct cmsghdr *control, in_port_t port)
{
    const int level = control->cmsg_level, type = control->cmsg_type;
    union {
        int size;
        struct in_pktinfo ipv4;
        struct in6_pktinfo ipv6;
    } data = {.ipv6 = {.ipi6_ifindex = 0}};
    const size_t size = control->cmsg_len - CMSG_LEN(0);

    memcpy(&data, CMSG_DATA(control), size < sizeof data ? size : sizeof data);

    const struct in6_addr *const ipv6 = &data.ipv6.ipi6_addr;

    if (level == IPPROTO_UDP && type == ST__UDP_GRO) {
        slot->datagram_size = (size_t)data.size;
    } else if (level == IPPROTO_IP && type == IP_PKTINFO) {
        const struct sockaddr_in in = {AF_INET, port, .sin_addr = data.ipv4.ipi_spec_dst};

        memcpy(&slot->local.storage, &in, slot->local.size = sizeof in);
    } else if (level == IPPROTO_IPV6 && type == IPV6_PKTINFO && !IN6_IS_ADDR_V4MAPPED(ipv6) &&
               !IN6_IS_ADDR_MULTICAST(ipv6)) {
        const struct sockaddr_in6 in6 = {AF_INET6, port, 0, *ipv6,
                                         IN6_IS_ADDR_LINKLOCAL(ipv6) ? data.ipv6.ipi6_ifindex : 0};

        memcpy(&slot->local.storage, &in6, slot->local.size = sizeof in6);
    }
}

static void parse_message(struct st__udp_slot *slot, struct mmsghdr *message, in_port_t port)
{
    slot->peer.size = message->msg_hdr.msg_namelen;
    st__unmap_ipv4(&slot->peer);
    slot->local.size = 0;
    slot->datagram_size = message->msg_len;
    for (struct cmsghdr *control = CMSG_FIRSTHDR(&message->msg_hdr); control;
         control = CMSG_NXTHDR(&message->msg_hdr, control))
        parse_cmsg(slot, control, port);
}

/* Calls recvmmsg(2) once. Every datagram of the previous call must have been returned. */
static int fill_slots(st_udp_t udp)
{
    if (udp->filled_count == udp->capacity && udp->capacity < ST__MAX_MESSAGE_COUNT)
        grow_slots(udp);
    if (udp->capacity == 0)
        return -1;
    for (int i = 0; i < udp->filled_count; i++) {
        struct st__udp_slot *const slot = &udp->slots[i];

        slot->iov = (struct iovec){slot->data, sizeof slot->data};
        udp->messages[i].msg_hdr = (struct msghdr){
            .msg_name = &slot->peer.storage,
            .msg_namelen = sizeof slot->peer.storage,
            .msg_iov = &slot->iov,
            .msg_iovlen = 1,
            .msg_control = slot->controls,
            .msg_controllen = sizeof slot->controls,
        };
    }

    const int message_count = st__libc.recvmmsg(udp->fd->osfd, udp->messages,
                                                (unsigned)udp->capacity, MSG_DONTWAIT, nullptr);

    udp->next = 0;
    udp->filled_count = message_count < 0 ? 0 : message_count;
    for (int i = 0; i < message_count; i++)
        parse_message(&udp->slots[i], &udp->messages[i], udp->port);
    return message_count;
}

/*
 * Unused slots mean that the last receive emptied the socket, so the wait comes first. It cannot on
 * an edge-triggered netfd, nor for a thread whose wait would fail although datagrams are ready.
 */
static int wait_for_datagrams(st_udp_t udp, st_utime_t timeout)
{
    if (timeout != 0 && st__charge_time_slice() && st__netfd_yield(udp->fd) < 0)
        return -1;

    bool should_wait = timeout != 0 && udp->filled_count < udp->capacity &&
                       !udp->fd->is_edge_triggered && !st__get_pending_aborts();

    for (;; should_wait = true) {
        if (should_wait) {
            const int result = st__netfd_wait(udp->fd, POLLIN, timeout);

            if (result < 0 && errno != ETIME)
                return -1;
            timeout = result < 0 ? 0 : st__netfd_get_retry_timeout(udp->fd, timeout);
        }
        if (fill_slots(udp) > 0)
            return 0;
        if (errno != EAGAIN || timeout == 0)
            return errno == EAGAIN ? st__fail(ETIME) : -1;
    }
}

int st_udp_recv(st_udp_t udp, struct st_datagram *datagrams, int count, st_utime_t timeout)
{
    int result_count = 0;

    if (st__local_check(udp) < 0)
        return -1;
    if (!datagrams || count < 1 || udp->is_receiving)
        return st__fail(udp->is_receiving ? EBUSY : EINVAL);
    if (udp->next == udp->filled_count) {
        udp->is_receiving = true;

        const int result = wait_for_datagrams(udp, timeout);

        udp->is_receiving = false;
        if (result < 0)
            return st__fail(errno);
    }
    while (result_count < count && udp->next < udp->filled_count) {
        const struct st__udp_slot *const slot = &udp->slots[udp->next];
        const size_t total = udp->messages[udp->next].msg_len;
        const size_t size = slot->datagram_size;
        const struct st_address *const local = slot->local.size ? &slot->local : nullptr;

        do {
            const size_t remaining_size = total - udp->offset;

            datagrams[result_count] = (struct st_datagram){
                slot->data + udp->offset, size < remaining_size ? size : remaining_size,
                &slot->peer, local};
            udp->offset += datagrams[result_count++].size;
        } while (result_count < count && udp->offset < total);
        if (udp->offset == total) {
            udp->next++;
            udp->offset = 0;
        }
    }
    return result_count;
}
