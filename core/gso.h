/*
 * Sending datagrams in batches. Most of a datagram's cost is in the kernel's network stack, which
 * generic segmentation offload (GSO) traverses once for consecutive datagrams to one peer.
 */
#ifndef ST_GSO_H
#define ST_GSO_H

#include "st.h"

#include <netinet/in.h>

constexpr int ST__MAX_MESSAGE_COUNT = 32; /* in one sendmmsg(2) or recvmmsg(2) */

/* Space for the control messages that carry a segment size and a local address. */
struct st__udp_control {
    alignas(struct cmsghdr) char bytes[CMSG_SPACE(sizeof(int)) +
                                       CMSG_SPACE(sizeof(struct in6_pktinfo))];
};

/* Whether one socket can use GSO. */
struct st__gso {
    bool is_supported;
    size_t failure_size; /* GSO is off from this datagram size up, until `retry_time` */
    st_utime_t retry_time;
};

struct st__datagram {
    const void *data;
    size_t size;
    const void *peer, *local; /* socket addresses; nullptr selects the socket's own */
    socklen_t peer_size, local_size;
};

/* An array of `count` datagrams in any representation. */
struct st__datagram_array {
    const void *elements;
    int count;
    struct st__datagram (*get)(const void *elements, int index);
};

/* The arguments of one sendmmsg(2). The caller provides them, because they take 8 KiB. */
struct st__send_scratch {
    struct mmsghdr messages[ST__MAX_MESSAGE_COUNT];
    struct st__udp_control controls[ST__MAX_MESSAGE_COUNT];
    struct iovec elements[256];
    int end_indexes[ST__MAX_MESSAGE_COUNT]; /* of the datagram after each message's last */
};

/* Initializes `gso` for the UDP socket `osfd`. */
void st__gso_init(struct st__gso *gso, int osfd);

/*
 * Sends some of `array` from `first_index` on, in order and without waiting. Returns how many, or
 * -1 with the error of the datagram at `first_index`, which may be EAGAIN.
 */
int st__send_datagrams(int osfd, struct st__gso *gso, const struct st__datagram_array *array,
                       int first_index, struct st__send_scratch *scratch);

#endif
