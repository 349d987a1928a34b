/* Files, and copying to a stream from a file or another stream. */
#include "net.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

enum { FILE_SIZE = 3 * MIB + 17 };

static char *bytes;

/* Returns a file that holds `bytes`. /var/tmp is likelier than /tmp to be on a disk. */
static int create_random_file(void)
{
    char path[] = "/var/tmp/st-XXXXXX";

    OK(close(mkstemp(path)));

    const int file = st_file_open(path, O_RDWR, 0, TEST_TIMEOUT_US);

    CHECK(file >= 0 && unlink(path) == 0 && fcntl(file, F_GETFD) == FD_CLOEXEC);
    bytes = create_random_bytes(FILE_SIZE, 1);
    CHECK_EQ(st_file_pwrite(file, bytes, FILE_SIZE, 0, TEST_TIMEOUT_US), FILE_SIZE);
    return file;
}

static void evict_from_cache(int file, off_t from)
{
    OK(st_file_fdatasync(file, TEST_TIMEOUT_US));
    OK(posix_fadvise(file, from, 0, POSIX_FADV_DONTNEED));
}

/* Not every file system or emulator supports RWF_NOWAIT. */
static bool supports_nowait(int file)
{
    enum { READ_NOWAIT_FLAG = 8 }; /* RWF_NOWAIT */

    return syscall(SYS_preadv2, file, &(struct iovec){&(char){0}, 1}, 1, 0L, 0L,
                   READ_NOWAIT_FLAG) >= 0;
}

/* ---- Files ---- */

TEST(reads_are_complete_when_partly_cached)
{
    const int file = create_random_file();
    static char received[FILE_SIZE];

    CHECK_EQ(st_file_pread(file, received, FILE_SIZE, 0, TEST_TIMEOUT_US), FILE_SIZE);
    CHECK(memcmp(received, bytes, FILE_SIZE) == 0);
    evict_from_cache(file, 2 * MIB);
    CHECK_EQ(st_file_pread(file, received, MIB, 2 * MIB - 5000, TEST_TIMEOUT_US), MIB);
    CHECK(memcmp(received, bytes + 2 * MIB - 5000, MIB) == 0);
    CHECK_EQ(st_file_pread(file, received, 100, FILE_SIZE - 10, TEST_TIMEOUT_US), 10);
    OK(st_file_pread(file, received, 100, FILE_SIZE + 10, TEST_TIMEOUT_US));
}

TEST(a_cached_read_runs_inline_and_yields_after_its_time_slice)
{
    const int file = create_random_file();
    char received[4096];

    if (!supports_nowait(file))
        return;
    st_thread_yield();
    spawn(trace_letter, AS_POINTER('a'));
    CHECK_EQ(st_file_pread(file, received, sizeof received, 8192, TEST_TIMEOUT_US),
             sizeof received);
    CHECK_TRACE("");
    for (int i = 0; i < 100; i++)
        CHECK_EQ(st_file_pread(file, received, sizeof received, 8192, TEST_TIMEOUT_US),
                 sizeof received);
    CHECK_TRACE("a");
    CHECK(memcmp(received, bytes + 8192, sizeof received) == 0);
}

TEST(a_read_that_bypasses_the_cache_goes_to_the_pool)
{
    const int file = create_random_file();
    static alignas(4096) char received[4096];

    OK(st_file_fsync(file, TEST_TIMEOUT_US));
    if (fcntl(file, F_SETFL, O_DIRECT) < 0)
        return;
    spawn(trace_letter, AS_POINTER('a'));
    CHECK_EQ(st_file_pread(file, received, sizeof received, 8192, TEST_TIMEOUT_US),
             sizeof received);
    CHECK_TRACE("a");
    CHECK(memcmp(received, bytes + 8192, sizeof received) == 0);
}

TEST(a_spurious_eof_from_rwf_nowait_is_retried)
{
    /* A seccomp filter by which preadv2() returns 0. musl comes without the kernel's headers. */
    enum {
        LOAD = 0x20,
        IF_EQUAL = 0x15,
        RETURN = 6,
        ZERO = 0x50000,
        ALLOW = 0x7fff0000,
        FILTER = 2
    };
    static const struct instruction {
        uint16_t code;
        uint8_t jump_true, jump_false;
        uint32_t value;
    } instructions[] = {{LOAD, 0, 0, 0},
                        {IF_EQUAL, 0, 1, SYS_preadv2},
                        {RETURN, 0, 0, ZERO},
                        {RETURN, 0, 0, ALLOW}};
    const struct {
        unsigned short count;
        const struct instruction *instructions;
    } program = {COUNT(instructions), instructions};
    const int file = create_random_file();
    char received[100];

    /* An emulator does not support seccomp. */
    if (prctl(PR_SET_NO_NEW_PRIVS, 1L, 0L, 0L, 0L) < 0 ||
        prctl(PR_SET_SECCOMP, (long)FILTER, &program, 0L, 0L) < 0)
        return;
    CHECK_EQ(st_file_pread(file, received, sizeof received, 5, TEST_TIMEOUT_US), sizeof received);
    CHECK(memcmp(received, bytes + 5, sizeof received) == 0);
}

TEST(vectors_may_be_long_and_have_empty_elements)
{
    enum { ELEMENT_COUNT = 3000 };
    const int file = create_random_file();
    static struct iovec out[ELEMENT_COUNT], in[ELEMENT_COUNT];
    static char received[ELEMENT_COUNT];

    for (int i = 0; i < ELEMENT_COUNT; i++) {
        out[i] = (struct iovec){bytes + i, i >= 1100};
        in[i] = (struct iovec){received + i, i >= 1100};
    }
    CHECK_EQ(st_file_pwritev(file, out, ELEMENT_COUNT, 5, TEST_TIMEOUT_US), 1900);
    OK(st_file_fsync(file, TEST_TIMEOUT_US));
    CHECK_EQ(st_file_preadv(file, in, ELEMENT_COUNT, 5, TEST_TIMEOUT_US), 1900);
    CHECK(memcmp(received + 1100, bytes + 1100, 1900) == 0);
}

TEST(file_errors_are_the_system_calls)
{
    const int full = st_file_open("/dev/full", O_WRONLY, 0, TEST_TIMEOUT_US);
    char byte;

    CHECK_FAILS(st_file_open("/no/such/file", O_RDONLY, 0, TEST_TIMEOUT_US), ENOENT);
    CHECK_FAILS(st_file_open(nullptr, O_RDONLY, 0, TEST_TIMEOUT_US), EINVAL);
    CHECK_FAILS(st_file_pwrite(full, "x", 1, 0, TEST_TIMEOUT_US), ENOSPC);
    CHECK_FAILS(st_file_pread(full, &byte, 1, 0, TEST_TIMEOUT_US), EBADF);
    CHECK_FAILS(st_file_pread(full, &byte, 1, -1, TEST_TIMEOUT_US), EINVAL);
    CHECK_FAILS(st_file_preadv(full, nullptr, 1, 0, TEST_TIMEOUT_US), EINVAL);
    CHECK_FAILS(st_file_fsync(-1, TEST_TIMEOUT_US), EBADF);
}

TEST(a_blocked_open_can_be_abandoned_without_a_leak)
{
    char directory[] = "/tmp/st-XXXXXX";

    CHECK(mkdtemp(directory) && chdir(directory) == 0 && mkfifo("fifo", 0600) == 0);
    OK(close(st_file_open(".", O_RDONLY, 0, TEST_TIMEOUT_US)));

    const int descriptor_count = count_descriptors();

    CHECK_FAILS(st_file_open("fifo", O_RDONLY, 0, 20 * MILLISECOND), ETIME);

    /* A write fails once the abandoned open, if it started, has been closed. */
    const int writer = open("fifo", O_WRONLY | O_NONBLOCK);

    if (writer >= 0) {
        WAIT_UNTIL(write(writer, "x", 1) < 0 && errno == EPIPE);
        OK(close(writer));
    }
    CHECK_EQ(count_descriptors(), descriptor_count);
    CHECK(unlink("fifo") == 0 && rmdir(directory) == 0);
}

/* ---- Copying ---- */

struct job {
    st_stream_t to, from;
    int file;
    int64_t offset, limit;
};

static void *send_file(void *arg)
{
    const struct job *const job = arg;

    write_text(job->to, "<");

    const int64_t sent =
        st_stream_sendfile(job->to, job->file, job->offset, job->limit, TEST_TIMEOUT_US);

    write_and_flush(job->to, ">");
    return encode_result(sent);
}

static void check_sending_files(struct streams s, int file)
{
    static const int64_t cases[][3] = {{0, ST_UNLIMITED, FILE_SIZE},
                                       {1, MIB, MIB},
                                       {7, 100, 100},
                                       {FILE_SIZE - 5, MIB, 5},
                                       {MIB, FILE_SIZE, FILE_SIZE - MIB},
                                       {FILE_SIZE + 1, MIB, 0},
                                       {3, 16384, 16384},
                                       {0, 0, 0}};

    for (int i = 0; i < COUNT(cases); i++) {
        struct job job = {s.peer, .file = file, cases[i][0], cases[i][1]};

        if (i == 0)
            evict_from_cache(file, MIB);

        st_thread_t sender = spawn(send_file, &job);

        expect_text(s.local, "<");
        if (cases[i][2] > 0)
            expect_bytes(s.local, bytes + job.offset, (size_t)cases[i][2]);
        expect_text(s.local, ">");
        CHECK_EQ(join(sender), cases[i][2]);
    }
    write_text(s.peer, "kept");
    for (int64_t limit = 1; limit <= MIB; limit *= MIB) {
        const int directory = open("/", O_RDONLY);

        CHECK_FAILS(st_stream_sendfile(s.peer, -1, 0, limit, TEST_TIMEOUT_US), EBADF);
        CHECK_FAILS(st_stream_sendfile(s.peer, directory, 0, limit, TEST_TIMEOUT_US), EISDIR);
        OK(close(directory));
    }
    OK(st_stream_flush(s.peer, TEST_TIMEOUT_US));
    expect_text(s.local, "kept");
    abort_and_close_both(s);
}

TEST(any_part_of_a_file_is_sent_between_other_writes)
{
    const int file = create_random_file();

    check_sending_files(open_streams(open_tcp_pair()), file);
    check_sending_files(open_streams(open_pipe_pair()), file);
    check_sending_files(attach_scramblers(open_streams(open_tcp_pair())), file);
}

/* Sends the first `size` bytes, which fit in the socket. Returns whether a switch occurred. */
static bool send_and_detect_switch(struct streams s, int file, size_t size)
{
    st_stats_t before, after;

    st_thread_yield();
    OK(st_get_stats(&before));
    CHECK_EQ(st_stream_sendfile(s.peer, file, 0, (int64_t)size, TEST_TIMEOUT_US), size);
    OK(st_get_stats(&after));
    expect_bytes(s.local, bytes, size);
    return after.switches != before.switches;
}

static bool is_resident(int file, off_t offset)
{
    void *const page = mmap(nullptr, 1, PROT_READ, MAP_SHARED, file, offset);
    unsigned char resident;

    CHECK(mincore(page, 1, &resident) == 0 && munmap(page, 1) == 0);
    return resident & 1;
}

TEST(a_file_with_an_uncached_middle_is_sent_from_the_pool)
{
    enum { THIRD = 65536, SENT = 2 * THIRD + 100 };
    const int file = create_random_file();

    /* Small writes make small folios, which can be evicted one by one. */
    OK(ftruncate(file, 0));
    for (off_t offset = 0; offset < SENT; offset += 4096)
        CHECK_EQ(pwrite(file, bytes + offset, 4096, offset), 4096);
    OK(fdatasync(file));
    if (!supports_nowait(file))
        return;

    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));

    CHECK(!send_and_detect_switch(s, file, SENT));

    /* A probe result is cached briefly, and a fast disk may complete the read without a wait. */
    const st_utime_t deadline = st_utime() + TEST_TIMEOUT_US;
    bool was_evicted = false;

    do {
        OK(posix_fadvise(file, THIRD, THIRD, POSIX_FADV_DONTNEED));
        was_evicted |= !is_resident(file, THIRD);
        CHECK(st_utime() < deadline);
    } while (!send_and_detect_switch(s, file, SENT) && was_evicted);
    abort_and_close_both(s);
}

TEST(a_small_file_is_buffered_with_its_header_for_any_limit)
{
    const struct streams s = open_streams(open_unix_pair(SOCK_STREAM));
    const int file = create_random_file();

    write_text(s.peer, "head");
    CHECK_EQ(st_stream_sendfile(s.peer, file, FILE_SIZE - 100, ST_UNLIMITED, TEST_TIMEOUT_US), 100);
    CHECK_FAILS(st_stream_read(s.local, &(char){0}, 1, ST_UTIME_NO_WAIT), ETIME);
    OK(st_stream_flush(s.peer, TEST_TIMEOUT_US));
    expect_text(s.local, "head");
    expect_bytes(s.local, bytes + FILE_SIZE - 100, 100);
    abort_and_close_both(s);
}

TEST(a_file_with_a_wrong_st_size_is_sent_completely)
{
    const struct streams s = open_streams(open_tcp_pair());
    const int file = open("/proc/version", O_RDONLY);

    CHECK_OP(st_stream_sendfile(s.peer, file, 0, ST_UNLIMITED, TEST_TIMEOUT_US), >, 10);
    OK(st_stream_flush(s.peer, TEST_TIMEOUT_US));
    expect_text(s.local, "Linux version");
    abort_and_close_both(s);
}

struct file_job {
    st_stream_t stream;
    int file;
    int64_t offset;
};

static void *send_rest_of_file(void *arg)
{
    const struct file_job *const job = arg;

    return encode_result(
        st_stream_sendfile(job->stream, job->file, job->offset, ST_UNLIMITED, TEST_TIMEOUT_US));
}

static void check_file_is_sent(struct streams s, int file, int64_t offset)
{
    struct file_job job = {s.peer, file, offset};
    st_thread_t sender = spawn_and_run(send_rest_of_file, &job);

    expect_bytes(s.local, bytes + offset, (size_t)(FILE_SIZE - offset));
    CHECK_EQ(join(sender), FILE_SIZE - offset);
    abort_and_close_both(s);
}

/* sendfile(2) and splice(2) fail with EINVAL if their target has O_APPEND. */
static void set_append_flag(st_stream_t stream)
{
    OK(fcntl(st_netfd_fileno(st_stream_netfd(stream)), F_SETFL, O_NONBLOCK | O_APPEND));
}

TEST(a_file_is_sent_where_sendfile_is_refused)
{
    const struct streams s = open_streams(open_tcp_pair());

    set_append_flag(s.peer);
    check_file_is_sent(s, create_random_file(), 1001);
}

TEST(a_file_with_o_direct_is_sent_from_any_offset)
{
    const int file = create_random_file();

    if (fcntl(file, F_SETFL, O_DIRECT) < 0)
        test_skip("the file system does not support O_DIRECT");
    check_file_is_sent(open_streams(open_tcp_pair()), file, 0);
    check_file_is_sent(open_streams(open_tcp_pair()), file, 1001);
    check_file_is_sent(open_streams(open_tcp_pair()), file, FILE_SIZE - 99);
}

static void *run_copy(void *arg)
{
    const struct job *const job = arg;

    return encode_result(st_stream_copy(job->to, job->from, job->limit, TEST_TIMEOUT_US));
}

static void *write_bytes(void *stream)
{
    CHECK_EQ(st_stream_write(stream, bytes, FILE_SIZE, TEST_TIMEOUT_US), FILE_SIZE);
    return nullptr;
}

TEST(a_copy_loses_nothing_where_splice_is_refused)
{
    const struct streams source = open_streams(open_tcp_pair()),
                         target = open_streams(open_tcp_pair());
    struct job job = {.to = target.local, .from = source.peer, .limit = FILE_SIZE};

    bytes = create_random_bytes(FILE_SIZE, 2);
    set_append_flag(target.local);

    st_thread_t writer = spawn_and_run(write_bytes, source.local),
                copier = spawn_and_run(run_copy, &job);

    expect_bytes(target.peer, bytes, FILE_SIZE);
    CHECK_EQ(join(copier), FILE_SIZE);
    join(writer);
    abort_and_close_both(source);
    abort_and_close_both(target);
}

static void check_copying(struct streams in, struct streams out)
{
    const int descriptor_count = count_descriptors();
    struct job job = {out.peer, in.local, .limit = 4 + FILE_SIZE + 4 + FILE_SIZE - 9};

    write_and_flush(in.peer, "headbody");
    expect_text(in.local, "head");
    write_text(out.peer, "HEAD");

    st_thread_t copier = spawn(run_copy, &job), writer;

    expect_text(out.local, "HEADbody");
    writer = spawn(write_bytes, in.peer);
    expect_bytes(out.local, bytes, FILE_SIZE);
    join(writer);
    write_and_flush(in.peer, "ping");
    expect_text(out.local, "ping");
    WAIT_UNTIL(count_descriptors() == descriptor_count);

    writer = spawn(write_bytes, in.peer);
    expect_bytes(out.local, bytes, FILE_SIZE - 9);
    CHECK_EQ(join(copier), job.limit);
    join(writer);
    OK(st_stream_close(in.peer, 0));
    CHECK_EQ(st_stream_copy(out.peer, in.local, ST_UNLIMITED, TEST_TIMEOUT_US), 9);
    expect_bytes(out.local, bytes + FILE_SIZE - 9, 9);
    CHECK_EQ(count_descriptors(), descriptor_count - 1);
    abort_and_close(in.local);
    abort_and_close_both(out);
}

TEST(a_copy_forwards_up_to_its_limit_and_closes_its_pipe_when_idle)
{
    bytes = create_random_bytes(FILE_SIZE, 1);
    check_copying(open_streams(open_tcp_pair()), open_streams(open_tcp_pair()));
    check_copying(open_streams(open_unix_pair(SOCK_STREAM)), open_streams(open_tcp_pair()));
    check_copying(open_streams(open_pipe_pair()), open_streams(open_pipe_pair()));
}

TEST(a_copy_works_with_a_transport_on_either_side)
{
    bytes = create_random_bytes(FILE_SIZE, 1);
    check_copying(attach_scramblers(open_streams(open_tcp_pair())), open_streams(open_tcp_pair()));
    check_copying(open_streams(open_tcp_pair()), attach_scramblers(open_streams(open_tcp_pair())));
}

TEST(a_copy_ends_on_a_timeout_or_an_abort)
{
    const struct streams in = open_streams(open_tcp_pair()), out = open_streams(open_tcp_pair());
    struct job job = {out.peer, in.local, .limit = ST_UNLIMITED};
    const int descriptor_count = count_descriptors();

    bytes = create_random_bytes(FILE_SIZE, 1);
    CHECK_FAILS(st_stream_copy(out.peer, in.local, -1, TEST_TIMEOUT_US), EINVAL);
    CHECK_FAILS(st_stream_copy(out.peer, in.local, 1, MILLISECOND), ETIME);
    shrink_send_buffer(out.peer);

    st_thread_t writer = spawn(write_bytes, in.peer), copier = spawn(run_copy, &job);

    expect_bytes(out.local, bytes, FILE_SIZE);
    join(writer);
    OK(st_stream_abort(in.local));
    CHECK_EQ(join(copier), -ECONNABORTED);
    CHECK_EQ(count_descriptors(), descriptor_count);
    abort_and_close_both(in);
    abort_and_close_both(out);
}

TEST(aborting_its_target_ends_a_copy_that_waits_for_input)
{
    const struct streams in = open_streams(open_tcp_pair()), out = open_streams(open_tcp_pair());
    struct job job = {out.peer, in.local, .limit = ST_UNLIMITED};
    st_thread_t copier = spawn_and_run(run_copy, &job);

    OK(st_stream_abort(out.peer));
    CHECK_EQ(join(copier), -ECONNABORTED);
    write_and_flush(in.peer, "intact");
    expect_text(in.local, "intact");
    abort_and_close_both(in);
    abort_and_close_both(out);
}

TEST(a_copy_reads_past_urgent_data)
{
    for (int has_shutdown = 0; has_shutdown <= 1; has_shutdown++) {
        const struct streams in = open_streams(open_tcp_pair()),
                             out = open_streams(open_tcp_pair());
        struct job job = {out.peer, in.local, .limit = ST_UNLIMITED};
        st_thread_t copier = spawn(run_copy, &job);

        free(bytes);
        bytes = create_random_bytes(FILE_SIZE, 1);

        st_thread_t writer = spawn(write_bytes, in.peer);

        expect_bytes(out.local, bytes, FILE_SIZE);
        join(writer);
        CHECK_EQ(send(st_netfd_fileno(st_stream_netfd(in.peer)), "!", 1, MSG_OOB), 1);
        write_and_flush(in.peer, "the rest");
        if (has_shutdown)
            OK(st_stream_shutdown(in.peer, TEST_TIMEOUT_US));
        expect_text(out.local, "the rest");
        OK(st_stream_shutdown(in.peer, TEST_TIMEOUT_US));
        CHECK_EQ(join(copier), FILE_SIZE + 8);
        abort_and_close_both(in);
        abort_and_close_both(out);
    }
}
