/* Hooked file locks, syncs, FIFO opens and splices return the same results and errno as libc's. */
#include "parity.h"

#include <limits.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

/* ---- File locks ---- */

/* Returns a second open file for `fd`, which flock() and OFD locks treat as another owner. */
static int reopen_fd(int fd)
{
    char path[64];

    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return open(path, O_RDWR);
}

static int lock_byte(int fd, int command, short type, off_t offset)
{
    return fcntl(fd, command, &(struct flock){.l_type = type, .l_start = offset, .l_len = 1});
}

static void release_flock(int fd)
{
    CHECK_EQ(flock(fd, LOCK_UN), 0);
}

static void release_first_byte(int fd)
{
    CHECK_EQ(lock_byte(fd, F_OFD_SETLK, F_UNLCK, 0), 0);
}

PARITY_TEST(whole_file_locks)
{
    const int holder = memfd_create("file", 0), fd = reopen_fd(holder);

    RECORD(flock(holder, LOCK_SH));
    RECORD(flock(fd, LOCK_SH));
    RECORD(flock(fd, LOCK_EX | LOCK_NB));
    run_after_delay(release_flock, holder);
    RECORD(flock(fd, LOCK_EX));
    RECORD(flock(holder, LOCK_SH | LOCK_NB));
    run_after_delay(close_fd, fd);
    RECORD(flock(holder, LOCK_SH));
    RECORD(flock(holder, 0));
    RECORD(flock(-1, LOCK_EX));
}

PARITY_TEST(record_locks)
{
    const int holder = memfd_create("file", 0), fd = reopen_fd(holder);

    for (int variant = 0; variant < 3; variant++) {
        RECORD(lock_byte(holder, F_OFD_SETLKW, F_WRLCK, 0));
        RECORD(lockf(fd, F_TLOCK, 1));
        run_after_delay(release_first_byte, holder);
        RECORD(variant == 0 ? lockf(fd, F_LOCK, 1)
                            : lock_byte(fd, variant == 1 ? F_SETLKW : F_OFD_SETLKW, F_RDLCK, 0));
        RECORD(lock_byte(holder, F_OFD_SETLK, F_WRLCK, 0));
        RECORD(lock_byte(fd, variant == 2 ? F_OFD_SETLKW : F_SETLKW, F_UNLCK, 0));
    }
    RECORD(lock_byte(fd, F_SETLKW, F_WRLCK, -1));
    RECORD(lockf(open_pipe_fds().local, F_LOCK, 1));
}

/* The kernel fails the call of whichever process closes the cycle. */
PARITY_TEST(a_deadlock_of_record_locks_is_detected)
{
    const int fd = memfd_create("file", 0);
    const struct fd_pair ready = open_pipe_fds();

    CHECK_EQ(lock_byte(fd, F_SETLKW, F_WRLCK, 0), 0);

    const pid_t child = fork();

    if (child == 0) {
        st_hook_bypass(1);
        CHECK_EQ(lock_byte(fd, F_SETLKW, F_WRLCK, 1), 0);
        write_hello(ready.peer);
        _exit(lock_byte(fd, F_SETLKW, F_WRLCK, 0) < 0 && errno == EDEADLK);
    }
    CHECK_EQ(read_one_byte(AS_POINTER(ready.local)), 'h');

    const bool has_failed = lock_byte(fd, F_SETLKW, F_WRLCK, 1) < 0 && errno == EDEADLK;

    close_fd(fd);
    RECORD(has_failed + wait_for_child(child));
}

static void *take_flock(void *fd)
{
    return encode_result(flock((int)(intptr_t)fd, LOCK_EX));
}

static int wait_for_locks(void *fd)
{
    CHECK_EQ(take_flock(fd), -ECANCELED);
    CHECK_FAILS(lockf((int)(intptr_t)fd, F_LOCK, 1), ECANCELED);
    return 0;
}

HOOKED_TEST(an_aborted_wait_never_takes_the_file_lock)
{
    const int holder = memfd_create("file", 0), fd = reopen_fd(holder);

    CHECK(flock(holder, LOCK_EX) == 0 && lock_byte(holder, F_OFD_SETLK, F_WRLCK, 0) == 0);
    cancel_when_parked(wait_for_locks, AS_POINTER(fd));
    spawn_and_run(take_flock, AS_POINTER(fd));
    check_vp_is_idle();
    st_destroy();
    release_flock(holder);
    CHECK_EQ(usleep(SHORT_DELAY_US), 0);
    CHECK_EQ(flock(holder, LOCK_EX | LOCK_NB), 0);
}

HOOKED_TEST(a_file_lock_parks_without_a_free_descriptor)
{
    const int holder = memfd_create("file", 0), fd = reopen_fd(holder);
    struct rlimit limit;

    CHECK(flock(holder, LOCK_EX) == 0 && getrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)fd + 1, limit.rlim_max}), 0);

    st_thread_t waiter = spawn_and_run(take_flock, AS_POINTER(fd));

    release_flock(holder);
    CHECK_EQ(join(waiter), 0);
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

/* ---- fsync() ---- */

PARITY_TEST(syncing)
{
    const int fd = memfd_create("file", 0);

    RECORD(fsync(fd));
    RECORD(fdatasync(fd));
    RECORD(fsync(open_pipe_fds().local));
    RECORD(fdatasync(-1));
}

static int sync_after_cancellation(void *)
{
    bool ran = false;

    CHECK_FAILS(pause(), ECANCELED);

    st_thread_t other = spawn(set_flag, &ran);

    CHECK_EQ(fsync(memfd_create("file", 0)), 0);
    CHECK(ran);
    st_thread_join(other, nullptr);
    return 0;
}

HOOKED_TEST(a_sync_parks_and_completes_in_a_cancelled_thread)
{
    cancel_when_parked(sync_after_cancellation, nullptr);
}

/* ---- Opening a FIFO ---- */

static char fifo_directory[32], fifo_path[64];
static int peer_fd;

static void create_fifo(void)
{
    CHECK(mkdtemp(strcpy(fifo_directory, "/tmp/st-fifo-XXXXXX")));
    snprintf(fifo_path, sizeof fifo_path, "%s/fifo", fifo_directory);
    CHECK_EQ(mkfifo(fifo_path, 0600), 0);
}

static void remove_fifo(void)
{
    CHECK(unlink(fifo_path) == 0 && rmdir(fifo_directory) == 0);
}

static void open_peer(int flags)
{
    peer_fd = open(fifo_path, flags);
    CHECK_OP(peer_fd, >=, 0);
}

static void write_to_fifo_and_close(int)
{
    open_peer(O_WRONLY);
    write_hello(peer_fd);
    close_fd(peer_fd);
}

PARITY_TEST(opening_a_fifo)
{
    char line[8];
    int fd;

    create_fifo();
    RECORD(open(fifo_path, O_WRONLY | O_NONBLOCK));
    for (int variant = 0; variant < 3; variant++) {
        run_after_delay(open_peer, variant == 0 ? O_WRONLY : O_RDONLY);
        fd = variant == 0   ? open(fifo_path, O_RDONLY | O_CLOEXEC)
             : variant == 1 ? openat(AT_FDCWD, fifo_path, O_WRONLY | O_APPEND)
                            : creat(fifo_path, 0600);
        RECORD(fcntl(fd, F_GETFL));
        RECORD(fcntl(fd, F_GETFD));
        RECORD(poll(&(struct pollfd){fd, 0, 0}, 1, 0)); /* no POLLHUP or POLLERR: it has a peer */
        join_helper();
        close_fd(fd);
        close_fd(peer_fd);
    }
    run_after_delay(write_to_fifo_and_close, -1);

    FILE *const stream = fopen(fifo_path, "r");

    CHECK(stream);
    RECORD(fread(line, 1, sizeof line, stream));
    RECORD(fclose(stream));
    remove_fifo();
    RECORD(open(fifo_path, O_RDONLY));
}

static int open_both_ends(void *)
{
    CHECK_FAILS(open(fifo_path, O_RDONLY), ECANCELED);
    CHECK_FAILS(open(fifo_path, O_WRONLY), ECANCELED);
    return 0;
}

HOOKED_TEST(a_cancelled_fifo_open_leaks_no_descriptor)
{
    const int initial_fd_count = count_descriptors();

    create_fifo();
    cancel_when_parked(open_both_ends, nullptr);
    remove_fifo();
    CHECK_EQ(count_descriptors(), initial_fd_count);
}

/* ---- splice() and tee() ---- */

static char bulk_data[256 * KIB];

static void read_pipe_capacity(int fd)
{
    CHECK_OP(read(fd, bulk_data, sizeof bulk_data), >, 0);
}

static void receive_bulk_data(int fd)
{
    CHECK_EQ(recv(fd, bulk_data, sizeof bulk_data, MSG_WAITALL), sizeof bulk_data);
}

static ssize_t splice_fds(int in_fd, int out_fd, unsigned flags)
{
    return splice(in_fd, nullptr, out_fd, nullptr, sizeof bulk_data, flags);
}

PARITY_TEST(splicing)
{
    const struct fd_pair first = open_pipe_fds(), second = open_pipe_fds(), tcp = open_tcp_fds();
    const int file = memfd_create("file", 0);
    off64_t offset = 0;

    run_after_delay(write_hello, tcp.peer);
    RECORD(splice_fds(tcp.local, first.peer, 0));
    RECORD(splice_fds(first.local, tcp.local, 0));
    RECORD(splice_fds(first.local, second.peer, SPLICE_F_NONBLOCK));
    run_after_delay(write_hello, first.peer);
    RECORD(tee(first.local, second.peer, 3, 0));
    RECORD(splice_fds(first.local, second.peer, 0));
    RECORD(splice(second.local, nullptr, file, &offset, sizeof bulk_data, 0));
    RECORD(offset);

    CHECK_OP(write(first.peer, bulk_data, (size_t)fcntl(first.peer, F_GETPIPE_SZ)), >, 0);
    run_after_delay(read_pipe_capacity, first.local);
    RECORD(splice_fds(file, first.peer, 0));

    set_socket_timeout(tcp.local, SO_RCVTIMEO, SHORT_DELAY_US);
    RECORD(splice_fds(tcp.local, second.peer, 0));
    RECORD(splice_fds(open_unix_fds(SOCK_STREAM).local, second.peer, SPLICE_F_NONBLOCK));
    RECORD(splice_fds(tcp.local, tcp.peer, 0));
    RECORD(splice_fds(second.peer, first.peer, 0));
    RECORD(splice(second.local, &offset, file, nullptr, 1, 0));
    RECORD(tee(second.local, file, 1, 0));
    run_after_delay(close_fd, second.peer);
    RECORD(splice_fds(second.local, tcp.local, 0));
}

PARITY_TEST(splicing_more_than_a_send_buffer)
{
    const struct fd_pair source = open_pipe_fds(), sockets = open_unix_fds(SOCK_STREAM);

    CHECK_EQ(setsockopt(sockets.peer, SOL_SOCKET, SO_SNDBUF, &(int){PIPE_BUF}, sizeof(int)), 0);
    CHECK_EQ(fcntl(source.peer, F_SETPIPE_SZ, sizeof bulk_data), sizeof bulk_data);
    CHECK_EQ(write(source.peer, bulk_data, sizeof bulk_data), sizeof bulk_data);
    run_after_delay(receive_bulk_data, sockets.local);
    RECORD(splice_fds(source.local, sockets.peer, 0));
}
