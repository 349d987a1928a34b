/*
 * The UDP socket structure. Most of a datagram's cost is in the kernel's network stack, which
 * segmentation offload traverses once for many: UDP_SEGMENT (GSO) to send, and UDP_GRO to receive.
 */
#ifndef ST_UDP_H
#define ST_UDP_H

#include "address.h"
#include "core/runtime.h"
#include "flow/flow_internal.h"

#include <netinet/in.h>

constexpr int ST__UDP_GRO = 104; /* UDP_GRO, which not every libc defines */

/* A receive buffer for a message of any size. Only the pages that data has touched are resident. */
struct st__udp_slot {
    struct st_address peer, local; /* `local.size` is 0 if unknown */
    size_t datagram_size;
    struct st__udp_control controls[6]; /* the program's socket options may add others */
    struct iovec iov;
    char data[1 << 16];
};

struct st_udp {
    struct st__local local;
    st_netfd_t fd;
    int sender_count;
    bool is_receiving;

    in_port_t port; /* the local port, if bound to the wildcard address */
    struct st__gso gso;

    /* The slots double each time that a receive fills them all. */
    struct mmsghdr *messages;
    struct st__udp_slot *slots;
    int capacity, filled_count;
    int next;      /* the first message with datagrams not yet returned */
    size_t offset; /* the bytes of that message already returned */
};

#endif
