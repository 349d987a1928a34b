/* Hooked reads and writes return the same results and errno as libc's. */
#include "parity.h"

#include <limits.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/timerfd.h>
#include <termios.h>

enum { PATTERN_SIZE = 1 << 20 };

/* ---- Actions for the helper thread ---- */

static char buffer[16], pattern[PATTERN_SIZE];

static void write_hello_twice(int fd)
{
    write_hello(fd);
    usleep(SHORT_DELAY_US);
    write_hello(fd);
}

static void reset_connection(int fd)
{
    const struct linger zero_linger = {1, 0};

    CHECK_EQ(setsockopt(fd, SOL_SOCKET, SO_LINGER, &zero_linger, sizeof zero_linger), 0);
    close_fd(fd);
}

static void make_pattern(void)
{
    for (int i = 0; i < PATTERN_SIZE; i++)
        pattern[i] = (char)(i % 251);
}

static void read_pattern(int fd)
{
    static char chunk[50000];

    for (ssize_t done = 0, received; done < PATTERN_SIZE; done += received) {
        CHECK_OP(received = read(fd, chunk, sizeof chunk), >, 0);
        CHECK(done + received <= PATTERN_SIZE &&
              memcmp(chunk, pattern + done, (size_t)received) == 0);
    }
}

/* ---- Each read and write call, on each descriptor type ---- */

static struct fd_pair open_small_tcp_fds(void)
{
    const struct fd_pair fds = open_tcp_fds();

    CHECK_EQ(setsockopt(fds.peer, SOL_SOCKET, SO_SNDBUF, &(int){100000}, sizeof(int)), 0);
    return fds;
}

static struct fd_pair open_unix_stream_fds(void)
{
    return open_unix_fds(SOCK_STREAM);
}

static struct fd_pair open_fifo(bool with_writer)
{
    char directory[] = "/tmp/st-fifo-XXXXXX", path[sizeof directory + 2];

    CHECK(mkdtemp(directory));
    snprintf(path, sizeof path, "%s/p", directory);
    CHECK_EQ(mkfifo(path, 0600), 0);

    const int local_fd = open(path, O_RDONLY | O_NONBLOCK);
    const int peer_fd = with_writer ? open(path, O_WRONLY) : -1;

    CHECK(fcntl(local_fd, F_SETFL, 0) == 0 && unlink(path) == 0 && rmdir(directory) == 0);
    return (struct fd_pair){local_fd, peer_fd};
}

static struct fd_pair open_fifo_fds(void)
{
    return open_fifo(true);
}

static void make_raw(int terminal, cc_t min, cc_t timeout_deciseconds)
{
    struct termios modes;

    CHECK_EQ(tcgetattr(terminal, &modes), 0);
    cfmakeraw(&modes);
    modes.c_cc[VMIN] = min;
    modes.c_cc[VTIME] = timeout_deciseconds;
    CHECK_EQ(tcsetattr(terminal, TCSANOW, &modes), 0);
}

static struct fd_pair open_terminal_fds(void)
{
    const int master = posix_openpt(O_RDWR | O_NOCTTY);

    CHECK(master >= 0 && unlockpt(master) == 0);

    const int terminal = open(ptsname(master), O_RDWR | O_NOCTTY);

    make_raw(terminal, 1, 0);
    return (struct fd_pair){terminal, master};
}

enum variant : int {
    READ_WRITE,
    READV_WRITEV,
    RECV_SEND,
    RECVFROM_SENDTO,
    RECVMSG_SENDMSG,
    VARIANT_COUNT,
    FILE_VARIANT_COUNT = RECV_SEND
};

static ssize_t read_with(enum variant variant, int fd, int flags)
{
    struct iovec iov[] = {{buffer, 0}, {buffer, 3}, {buffer + 3, 7}};
    struct sockaddr_storage from;

    memset(buffer, 0, sizeof buffer);
    switch (variant) {
    case READ_WRITE:
        return read(fd, buffer, 10);
    case READV_WRITEV:
        return readv(fd, iov, COUNT(iov));
    case RECV_SEND:
        return recv(fd, buffer, 10, flags);
    case RECVFROM_SENDTO:
        return recvfrom(fd, buffer, 10, flags, (struct sockaddr *)&from, &(socklen_t){sizeof from});
    default:
        return recvmsg(fd, &(struct msghdr){.msg_iov = iov, .msg_iovlen = COUNT(iov)}, flags);
    }
}

static ssize_t write_with(enum variant variant, int fd)
{
    struct iovec iov[] = {{pattern, 7},
                          {pattern, 0},
                          {pattern + 7, 600000},
                          {pattern + 600007, PATTERN_SIZE - 600007}};

    switch (variant) {
    case READ_WRITE:
        return write(fd, pattern, PATTERN_SIZE);
    case READV_WRITEV:
        return writev(fd, iov, COUNT(iov));
    case RECV_SEND:
        return send(fd, pattern, PATTERN_SIZE, 0);
    case RECVFROM_SENDTO:
        return sendto(fd, pattern, PATTERN_SIZE, 0, nullptr, 0);
    default:
        return sendmsg(fd, &(struct msghdr){.msg_iov = iov, .msg_iovlen = COUNT(iov)}, 0);
    }
}

static bool is_partial_write(ssize_t sent)
{
    return sent > 0 && sent < PATTERN_SIZE;
}

static void record_transfers(struct fd_pair (*open_fds)(void), enum variant variant_count)
{
    make_pattern();
    for (enum variant variant = READ_WRITE; variant < variant_count; variant++) {
        const struct fd_pair fds = open_fds();

        run_after_delay(write_hello, fds.peer);
        RECORD(read_with(variant, fds.local, 0));
        RECORD(strcmp(buffer, "hello"));
        run_after_delay(read_pattern, fds.local);
        RECORD(write_with(variant, fds.peer));
        join_helper();
        RECORD((fcntl(fds.local, F_GETFL) | fcntl(fds.peer, F_GETFL)) & O_NONBLOCK);

        CHECK(fcntl(fds.local, F_SETFL, O_NONBLOCK) == 0);
        CHECK(fcntl(fds.peer, F_SETFL, O_NONBLOCK) == 0);
        RECORD(read_with(variant, fds.local, 0));
        RECORD(is_partial_write(write_with(variant, fds.peer)));
        close_fd(fds.local);
        close_fd(fds.peer);
        RECORD(read_with(variant, fds.local, 0));
        RECORD(write_with(variant, fds.peer));
    }
}

static void close_when_readable(int fd)
{
    CHECK_EQ(poll(&(struct pollfd){fd, POLLIN, 0}, 1, -1), 1);
    usleep(SHORT_DELAY_US);
    close_fd(fd); /* with unread data, which resets a connection */
}

static void record_peer_closes(struct fd_pair (*open_fds)(void), enum variant variant_count)
{
    for (enum variant variant = READ_WRITE; variant < variant_count; variant++) {
        struct fd_pair fds = open_fds();

        run_after_delay(close_fd, fds.peer);
        RECORD(read_with(variant, fds.local, 0));
        join_helper();
        fds = open_fds();
        run_after_delay(close_when_readable, fds.local);
        RECORD(is_partial_write(write_with(variant, fds.peer)));
        RECORD(write_with(variant, fds.peer));
        join_helper();
    }
}

PARITY_TEST(tcp)
{
    record_transfers(open_small_tcp_fds, VARIANT_COUNT);
    record_peer_closes(open_small_tcp_fds, VARIANT_COUNT);
}

PARITY_TEST(unix_streams)
{
    record_transfers(open_unix_stream_fds, VARIANT_COUNT);
    record_peer_closes(open_unix_stream_fds, VARIANT_COUNT);
}

PARITY_TEST(pipes)
{
    const struct fd_pair fds = open_pipe_fds();

    record_transfers(open_pipe_fds, FILE_VARIANT_COUNT);
    record_peer_closes(open_pipe_fds, FILE_VARIANT_COUNT);
    for (enum variant variant = READ_WRITE; variant < VARIANT_COUNT; variant++) {
        RECORD(read_with(variant, fds.peer, 0));
        RECORD(write_with(variant, fds.local));
    }
    RECORD(write(fds.peer, "", 0));
}

PARITY_TEST(fifos)
{
    const struct fd_pair fds = open_fifo_fds();

    record_transfers(open_fifo_fds, FILE_VARIANT_COUNT);
    record_peer_closes(open_fifo_fds, FILE_VARIANT_COUNT);
    RECORD(read_with(READ_WRITE, fds.peer, 0));
    RECORD(write_with(READ_WRITE, fds.local));
}

/* poll(2) reports no event, but read() returns EOF without blocking. */
PARITY_TEST(a_fifo_that_has_had_no_writer)
{
    for (enum variant variant = READ_WRITE; variant < FILE_VARIANT_COUNT; variant++)
        RECORD(read_with(variant, open_fifo(false).local, 0));
}

PARITY_TEST(terminals)
{
    const struct fd_pair fds = open_terminal_fds();

    record_transfers(open_terminal_fds, FILE_VARIANT_COUNT);
    make_raw(fds.local, 0, 0);
    RECORD(read_with(READ_WRITE, fds.local, 0));
    make_raw(fds.local, 0, 1);
    RECORD(read_with(READ_WRITE, fds.local, 0));
    make_raw(fds.local, 0, 250);
    run_after_delay(write_hello, fds.peer);
    RECORD(read_with(READ_WRITE, fds.local, 0));
}

PARITY_TEST(terminal_reads_below_vmin)
{
    const struct fd_pair fds = open_terminal_fds();
    char bytes[16];

    make_raw(fds.local, 10, 0);
    run_after_delay(write_hello, fds.peer);
    RECORD(read(fds.local, bytes, 2));
    RECORD(read(fds.local, bytes, 3));
    make_raw(fds.local, 10, 1);
    run_after_delay(write_hello, fds.peer);
    RECORD(read(fds.local, bytes, sizeof bytes));
    make_raw(fds.local, 10, 250);
    write_hello(fds.peer);
    run_after_delay(write_hello, fds.peer);
    RECORD(read(fds.local, bytes, sizeof bytes));

    /* The slave's settings do not apply to the master. */
    make_raw(fds.local, 0, 0);
    run_after_delay(write_hello, fds.local);
    RECORD(read(fds.peer, bytes, sizeof bytes));
}

static void read_until_hangup(int master)
{
    char bytes[4 * KIB];

    while (read(master, bytes, sizeof bytes) > 0)
        continue;
}

PARITY_TEST(terminal_writes_with_output_processing)
{
    const struct fd_pair fds = open_terminal_fds();
    struct termios modes;
    ssize_t total_size = 0;

    CHECK_EQ(tcgetattr(fds.local, &modes), 0);
    modes.c_oflag |= OPOST | ONLCR;
    CHECK_EQ(tcsetattr(fds.local, TCSANOW, &modes), 0);
    run_after_delay(read_until_hangup, fds.peer);
    for (int i = 0; i < 1000; i++)
        total_size += dprintf(fds.local, "%*d\n", 20 + i % 200, i);
    RECORD(total_size);
    RECORD(fcntl(fds.local, F_GETFL));
    close_fd(fds.local);
}

static void increment_eventfd(int fd)
{
    CHECK_EQ(write(fd, &(uint64_t){1}, sizeof(uint64_t)), sizeof(uint64_t));
}

PARITY_TEST(files_and_devices)
{
    const int file = memfd_create("file", 0), event_fd = eventfd(0, 0);

    RECORD(write_with(READV_WRITEV, file));
    RECORD(read_with(READ_WRITE, file, 0));
    RECORD(lseek(file, 0, SEEK_SET));
    RECORD(read_with(READV_WRITEV, file, 0));
    RECORD(read(open("/dev/zero", O_RDONLY), pattern, PATTERN_SIZE));
    RECORD(write_with(READ_WRITE, open("/dev/null", O_WRONLY)));
    RECORD(read_with(READ_WRITE, open("/", O_RDONLY), 0));
    run_after_delay(increment_eventfd, event_fd);
    RECORD(read_with(READ_WRITE, event_fd, 0));
}

static void expire_timer(int timer)
{
    CHECK_EQ(timerfd_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1}}, nullptr), 0);
}

static void update_timestamps(int file)
{
    CHECK_EQ(futimens(file, nullptr), 0);
}

PARITY_TEST(event_descriptors)
{
    const int timer = timerfd_create(CLOCK_MONOTONIC, 0), inotify_fd = inotify_init();
    char path[] = "/tmp/st-watched-XXXXXX", event[sizeof(struct signalfd_siginfo)];
    const int file = mkstemp(path);
    sigset_t signals;

    run_after_delay(expire_timer, timer);
    RECORD(read(timer, event, 1));
    RECORD(read(timer, event, sizeof event));

    CHECK(unlink(path) == 0 && snprintf(event, sizeof event, "/proc/self/fd/%d", file) > 0);
    CHECK_OP(inotify_add_watch(inotify_fd, event, IN_ATTRIB), >=, 0);
    run_after_delay(update_timestamps, file);
    RECORD(read(inotify_fd, event, sizeof event));

    join_helper();
    CHECK(sigemptyset(&signals) == 0 && sigaddset(&signals, SIGUSR1) == 0);
    CHECK_EQ(sigprocmask(SIG_BLOCK, &signals, nullptr), 0);
    run_after_delay(signal_process, SIGUSR1);
    RECORD(read(signalfd(-1, &signals, 0), event, sizeof event));
}

/* ---- Socket flags and options ---- */

PARITY_TEST(timeouts)
{
    for (enum variant variant = READ_WRITE; variant < VARIANT_COUNT; variant++) {
        const struct fd_pair fds = open_unix_stream_fds();
        const int64_t start = get_monotonic_time();

        set_socket_timeout(fds.local, SO_RCVTIMEO, SHORT_DELAY_US);
        set_socket_timeout(fds.peer, SO_SNDTIMEO, SHORT_DELAY_US);
        RECORD(read_with(variant, fds.local, 0));
        CHECK(!is_green_run || get_monotonic_time() - start >= SHORT_DELAY_US);
        RECORD(is_partial_write(write_with(variant, fds.peer)));
        RECORD(write_with(variant, fds.peer));
    }
}

PARITY_TEST(msg_waitall)
{
    for (enum variant variant = RECV_SEND; variant < VARIANT_COUNT; variant++) {
        const struct fd_pair fds = open_tcp_fds(), datagram_fds = open_unix_fds(SOCK_DGRAM),
                             local = open_unix_stream_fds();

        run_after_delay(write_hello_twice, fds.peer);
        RECORD(read_with(variant, fds.local, MSG_WAITALL));
        RECORD(strcmp(buffer, "hellohello"));
        run_after_delay(write_hello_twice, fds.peer);
        RECORD(read_with(variant, fds.local, MSG_WAITALL | MSG_PEEK));
        RECORD(read_with(variant, fds.local, 0));
        RECORD(read_with(variant, fds.local, MSG_WAITALL | MSG_DONTWAIT));

        write_hello(datagram_fds.peer);
        RECORD(read_with(variant, datagram_fds.local, MSG_WAITALL));
        write_hello(local.peer);
        RECORD(read_with(variant, local.local, MSG_WAITALL | MSG_PEEK));
        set_socket_timeout(local.local, SO_RCVTIMEO, SHORT_DELAY_US);
        RECORD(read_with(variant, local.local, MSG_WAITALL));

        write_hello(fds.peer);
        run_after_delay(variant == RECV_SEND ? close_fd : reset_connection, fds.peer);
        RECORD(read_with(variant, fds.local, MSG_WAITALL));
        RECORD(read_with(variant, fds.local, MSG_WAITALL));
        join_helper();
    }
}

PARITY_TEST(reads_that_never_wait)
{
    const struct fd_pair fds = open_tcp_fds(), datagram_fds = open_unix_fds(SOCK_DGRAM);
    static struct iovec too_many[IOV_MAX + 1] = {{buffer, 1}};

    RECORD(read_with(RECV_SEND, fds.local, MSG_OOB));
    RECORD(read_with(RECVMSG_SENDMSG, fds.local, MSG_ERRQUEUE));
    RECORD(read_with(READ_WRITE, create_socket(AF_INET, SOCK_STREAM), 0));
    RECORD(readv(fds.local, too_many, COUNT(too_many)));
    RECORD(readv(fds.local, too_many + 1, 2));
    write_hello(datagram_fds.peer);
    RECORD(read(datagram_fds.local, buffer, 0));
    RECORD(read_with(READ_WRITE, datagram_fds.local, 0));
    RECORD(write(datagram_fds.peer, "", 0));
    RECORD(read_with(READ_WRITE, datagram_fds.local, 0));
}

PARITY_TEST(udp)
{
    struct sockaddr_in address;
    const int local_fd = bind_loopback(SOCK_DGRAM, &address),
              peer_fd = connect_loopback(SOCK_DGRAM, &address);
    struct sockaddr_storage from;
    socklen_t size = sizeof from;

    run_after_delay(write_hello, peer_fd);
    RECORD(recvfrom(local_fd, buffer, 2, MSG_TRUNC, (struct sockaddr *)&from, &size));
    RECORD(size);
    RECORD(sendto(local_fd, "back", 4, 0, (struct sockaddr *)&from, size));
    RECORD(read_with(READ_WRITE, peer_fd, 0));
    RECORD(write_with(RECV_SEND, peer_fd));
    run_after_delay(shut_down_socket, local_fd);
    RECORD(read_with(RECV_SEND, local_fd, 0));
    join_helper();
    close_fd(local_fd);
    write_hello(peer_fd);
    RECORD(read_with(RECV_SEND, peer_fd, 0));
}

union control {
    struct cmsghdr header;
    char bytes[2 * CMSG_SPACE(sizeof(int))];
};

static void receive_descriptors(int fd)
{
    static char chunk[PATTERN_SIZE];
    int control_message_count = 0;

    for (ssize_t done = 0, received; done < PATTERN_SIZE; done += received) {
        union control control;
        struct msghdr header = {.msg_iov = &(struct iovec){chunk, (size_t)(PATTERN_SIZE - done)},
                                .msg_iovlen = 1,
                                .msg_control = &control,
                                .msg_controllen = sizeof control};

        CHECK_OP(received = recvmsg(fd, &header, MSG_WAITALL), >, 0);
        CHECK(done > 0 || received < PATTERN_SIZE); /* SCM_RIGHTS ends a MSG_WAITALL receive */
        control_message_count += header.msg_controllen > 0;
    }
    CHECK_EQ(control_message_count, 1);
}

PARITY_TEST(passing_a_descriptor_with_a_long_message)
{
    const struct fd_pair fds = open_unix_stream_fds();
    union control control = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    const struct msghdr header = {.msg_iov = &(struct iovec){pattern, PATTERN_SIZE},
                                  .msg_iovlen = 1,
                                  .msg_control = &control,
                                  .msg_controllen = CMSG_SPACE(sizeof(int))};

    memcpy(control.bytes + CMSG_LEN(0), &fds.peer, sizeof(int));
    run_after_delay(receive_descriptors, fds.local);
    RECORD(sendmsg(fds.peer, &header, 0));
}

PARITY_TEST(recvmmsg_and_sendmmsg)
{
    const struct fd_pair datagram_fds = open_unix_fds(SOCK_DGRAM), fds = open_unix_stream_fds();
    struct iovec iov[] = {{pattern, 700000}, {pattern + 700000, PATTERN_SIZE - 700000}};
    struct mmsghdr batch[] = {{.msg_hdr = {.msg_iov = iov, .msg_iovlen = 1}},
                              {.msg_hdr = {.msg_iov = iov + 1, .msg_iovlen = 1}}};

    run_after_delay(write_hello_twice, datagram_fds.peer);
    RECORD(recvmmsg(datagram_fds.local, batch, 2, 0, nullptr));
    RECORD(batch[0].msg_len + batch[1].msg_len);
    run_after_delay(write_hello, datagram_fds.peer);
    RECORD(recvmmsg(datagram_fds.local, batch, 2, MSG_WAITFORONE, nullptr));
    run_after_delay(write_hello, datagram_fds.peer);
    RECORD(recvmmsg(datagram_fds.local, batch, 2, 0, &(struct timespec){0, 0}));
    set_socket_timeout(datagram_fds.local, SO_RCVTIMEO, SHORT_DELAY_US);
    RECORD(recvmmsg(datagram_fds.local, batch, 2, 0, nullptr));
    RECORD(sendmmsg(datagram_fds.peer, batch, 2, 0));

    make_pattern();
    run_after_delay(read_pattern, fds.local);
    RECORD(sendmmsg(fds.peer, batch, 2, 0));
    RECORD(batch[0].msg_len + batch[1].msg_len);
}

PARITY_TEST(sendfile_with_o_direct)
{
    const int file = open("/proc/self/exe", O_RDONLY | O_DIRECT);

    RECORD(sendfile(open_unix_stream_fds().peer, file, nullptr, 4096));
}

PARITY_TEST(sendfile_offsets_and_errors)
{
    const struct fd_pair fds = open_small_tcp_fds();
    const int file = memfd_create("file", 0);
    off64_t offset = 0;

    make_pattern();
    RECORD(write_with(READ_WRITE, file));
    run_after_delay(read_pattern, fds.local);
    RECORD(sendfile64(fds.peer, file, &offset, 2 * PATTERN_SIZE));
    RECORD(offset);
    RECORD(sendfile(fds.peer, file, nullptr, PATTERN_SIZE));
    lseek(file, 0, SEEK_SET);
    run_after_delay(read_pattern, fds.local);
    RECORD(sendfile(fds.peer, file, nullptr, 1000));
    RECORD(sendfile(fds.peer, file, nullptr, PATTERN_SIZE));
    RECORD(lseek(file, 0, SEEK_CUR));
    join_helper();
    RECORD(sendfile(fds.peer, -1, nullptr, 1));
    RECORD(sendfile(fds.peer, open("/", O_RDONLY), nullptr, 1));
    RECORD(sendfile(fds.peer, open_pipe_fds().peer, nullptr, 1));
    RECORD(sendfile(fds.peer, file, &(off_t){0}, SIZE_MAX));
    RECORD(sendfile(fds.peer, file, &(off_t){-1}, 1));
    set_socket_timeout(fds.peer, SO_SNDTIMEO, SHORT_DELAY_US);
    offset = 0;

    const ssize_t sent = sendfile64(fds.peer, file, &offset, PATTERN_SIZE);

    RECORD(sent > 0 && sent == offset);
}
