/* Groups datagrams into GSO messages, and sends those with sendmmsg(2). */
#include "gso.h"

#include "base.h"
#include "libc.h"

#include <string.h>

constexpr int SEGMENT_OPTION = 103;    /* UDP_SEGMENT, which not every libc defines */
constexpr int MAX_SEGMENT_COUNT = 64;  /* the limit of the first kernels with UDP_SEGMENT */
constexpr size_t MAX_GSO_SIZE = 65507; /* the maximum UDP payload over IPv4 */

/* How long GSO stays off after a route has rejected it. */
constexpr st_utime_t GSO_RETRY_INTERVAL_US = 10'000'000;

/*
 * A kernel that does not know UDP_SEGMENT would send the segments as one datagram. A socket that
 * has the option set expects the kernel to split each datagram by that size.
 */
void st__gso_init(struct st__gso *gso, int osfd)
{
    int size = -1;

    getsockopt(osfd, IPPROTO_UDP, SEGMENT_OPTION, &size, &(socklen_t){sizeof size});
    *gso = (struct st__gso){.is_supported = size == 0};
}

static bool can_segment(const struct st__gso *gso, size_t size)
{
    return gso->is_supported && size <= MAX_GSO_SIZE &&
           (size < gso->failure_size || st_utime_last_clock() >= gso->retry_time);
}

static bool is_same_address(const void *a, socklen_t a_size, const void *b, socklen_t b_size)
{
    return a_size == b_size && (a == b || (a && b && a_size <= sizeof(struct sockaddr_storage) &&
                                           memcmp(a, b, a_size) == 0));
}

/* Returns true if `next` can be a segment after `first` and others, which total `total_size`. */
static bool can_append(const struct st__datagram *first, const struct st__datagram *next,
                       size_t total_size)
{
    return next->size > 0 && next->size <= first->size && total_size + next->size <= MAX_GSO_SIZE &&
           is_same_address(next->peer, next->peer_size, first->peer, first->peer_size) &&
           is_same_address(next->local, next->local_size, first->local, first->local_size);
}

static void append_cmsg(struct msghdr *message, int level, int type, const void *data, size_t size)
{
    const struct cmsghdr header = {
        .cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
    char *const destination = (char *)message->msg_control + message->msg_controllen;

    memset(destination, 0, CMSG_SPACE(size));
    memcpy(destination, &header, sizeof header);
    memcpy(destination + CMSG_LEN(0), data, size);
    message->msg_controllen += CMSG_SPACE(size);
}

static void append_source_address(struct msghdr *message, const void *local)
{
    struct sockaddr_in in;
    struct sockaddr_in6 in6;

    memcpy(&in, local, sizeof in);
    if (in.sin_family == AF_INET) {
        append_cmsg(message, IPPROTO_IP, IP_PKTINFO,
                    &(struct in_pktinfo){.ipi_spec_dst = in.sin_addr}, sizeof(struct in_pktinfo));
    } else {
        memcpy(&in6, local, sizeof in6);
        append_cmsg(message, IPPROTO_IPV6, IPV6_PKTINFO,
                    &(struct in6_pktinfo){in6.sin6_addr, in6.sin6_scope_id},
                    sizeof(struct in6_pktinfo));
    }
}

/*
 * Fills `message` with the datagram at `first_index` and those that can follow it as segments: only
 * the last may be shorter. Its msg_iov must have space for MAX_SEGMENT_COUNT elements, and adjacent
 * buffers share one. Returns the number of datagrams.
 */
static int build_message(struct msghdr *message, const struct st__gso *gso,
                         const struct st__datagram_array *array, int first_index)
{
    const struct st__datagram first = array->get(array->elements, first_index);
    const int max_count = can_segment(gso, first.size)
                              ? (int)st__min(array->count - first_index, MAX_SEGMENT_COUNT)
                              : 1;
    struct iovec *last = message->msg_iov;
    size_t total_size = first.size;
    int count = 1;

    *last = (struct iovec){(void *)first.data, first.size};
    for (; count < max_count && total_size == (size_t)count * first.size; count++) {
        const struct st__datagram next = array->get(array->elements, first_index + count);

        if (!can_append(&first, &next, total_size))
            break;
        if ((const char *)last->iov_base + last->iov_len == next.data)
            last->iov_len += next.size;
        else
            *++last = (struct iovec){(void *)next.data, next.size};
        total_size += next.size;
    }
    message->msg_iovlen = (unsigned)(last - message->msg_iov + 1);
    message->msg_name = (void *)first.peer;
    message->msg_namelen = first.peer_size;
    if (count > 1)
        append_cmsg(message, IPPROTO_UDP, SEGMENT_OPTION, &(uint16_t){(uint16_t)first.size},
                    sizeof(uint16_t));
    if (first.local)
        append_source_address(message, first.local);
    return count;
}

/* Makes one system call. Returns the number of datagrams sent, or -1. */
static int send_messages(int osfd, const struct st__gso *gso,
                         const struct st__datagram_array *array, int first_index,
                         struct st__send_scratch *scratch)
{
    constexpr size_t ELEMENT_CAPACITY = sizeof scratch->elements / sizeof *scratch->elements;
    const struct msghdr *const first = &scratch->messages->msg_hdr;
    int message_count = 0, index = first_index;
    size_t element_count = 0;

    do {
        struct msghdr *const message = &scratch->messages[message_count].msg_hdr;

        *message = (struct msghdr){.msg_iov = scratch->elements + element_count,
                                   .msg_control = &scratch->controls[message_count]};
        index += build_message(message, gso, array, index);
        element_count += message->msg_iovlen;
        scratch->end_indexes[message_count++] = index;
    } while (index < array->count && message_count < ST__MAX_MESSAGE_COUNT &&
             element_count + MAX_SEGMENT_COUNT <= ELEMENT_CAPACITY);

    /* sendto(2) is cheaper for a single datagram. */
    if (message_count == 1 && first->msg_controllen == 0)
        return st__libc.sendto(osfd, first->msg_iov->iov_base, first->msg_iov->iov_len,
                               MSG_DONTWAIT, first->msg_namelen ? first->msg_name : nullptr,
                               first->msg_namelen) < 0
                   ? -1
                   : 1;

    const int sent_count =
        st__libc.sendmmsg(osfd, scratch->messages, (unsigned)message_count, MSG_DONTWAIT);

    return sent_count > 0 && sent_count <= message_count
               ? scratch->end_indexes[sent_count - 1] - first_index
               : -1;
}

/*
 * GSO fails for segments that exceed the path MTU, and with EIO on a route without checksum
 * offload. The datagram itself may also be invalid, which sending it without GSO shows.
 */
int st__send_datagrams(int osfd, struct st__gso *gso, const struct st__datagram_array *array,
                       int first_index, struct st__send_scratch *scratch)
{
    int sent_count = send_messages(osfd, gso, array, first_index, scratch);

    if (sent_count > 0 || scratch->end_indexes[0] == first_index + 1 ||
        (errno != EINVAL && errno != EMSGSIZE && errno != EIO))
        return sent_count;

    const size_t failure_size = errno == EIO ? 0 : array->get(array->elements, first_index).size;

    sent_count = send_messages(osfd, &(struct st__gso){}, array, first_index, scratch);
    if (sent_count > 0) {
        gso->failure_size = failure_size;
        gso->retry_time = st_utime_last_clock() + GSO_RETRY_INTERVAL_US;
    }
    return sent_count;
}
