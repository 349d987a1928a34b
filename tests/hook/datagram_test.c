/* Hooked calls do not overtake the datagrams that st_sendto() has queued. */
#include "hooked.h"

static void queue_letter(st_netfd_t fd, const char *letter)
{
    CHECK_EQ(st_sendto(fd, letter, 1, nullptr, 0, TEST_TIMEOUT_US), 1);
}

HOOKED_TEST(sends_and_close_follow_coalesced_datagrams)
{
    struct sockaddr_in address;
    st_netfd_t receiver = open_bound_socket(SOCK_DGRAM, &address), sender = open_socket(SOCK_DGRAM);
    const int osfd = st_netfd_fileno(sender);
    struct mmsghdr message = {.msg_hdr = {.msg_iov = &(struct iovec){"-", 1}, .msg_iovlen = 1}};

    CHECK_EQ(st_connect(sender, (struct sockaddr *)&address, sizeof address, 0), 0);
    CHECK_EQ(st_netfd_set_coalescing(sender, 1, 0), 0);
    queue_letter(sender, "a");
    queue_letter(sender, "b");
    CHECK_EQ(send(osfd, "-", 1, 0), 1);
    queue_letter(sender, "c");
    CHECK_EQ(sendto(osfd, "-", 1, MSG_DONTWAIT, nullptr, 0), 1);
    queue_letter(sender, "d");
    CHECK_EQ(sendmsg(osfd, &message.msg_hdr, 0), 1);
    queue_letter(sender, "e");
    CHECK_EQ(sendmmsg(osfd, &message, 1, 0), 1);
    queue_letter(sender, "f");
    CHECK_EQ(write(osfd, "-", 1), 1);
    queue_letter(sender, "g");
    CHECK_EQ(writev(osfd, message.msg_hdr.msg_iov, 1), 1);
    queue_letter(sender, "h");

    const int duplicate = dup(osfd);

    CHECK_EQ(dup2(st_netfd_fileno(receiver), osfd), osfd);
    CHECK_EQ(st_usleep(1), 0);
    CHECK_EQ(dup2(duplicate, osfd), osfd);
    queue_letter(sender, "i");
    CHECK(close(osfd) == 0 && close(duplicate) == 0);
    st_netfd_free(sender);
    for (const char *expected = "ab-c-d-e-f-g-hi"; *expected; expected++)
        CHECK_EQ(read_byte(receiver), *expected);
    CHECK_EQ(st_netfd_close(receiver), 0);
}
