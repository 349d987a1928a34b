/* stdio under hooks: libc's results, and several threads on one FILE. */
#include "parity.h"

/* ---- Parity with libc ---- */

static FILE *open_stream(int fd, const char *mode)
{
    FILE *const stream = fdopen(fd, mode);

    CHECK(stream);
    return stream;
}

static void write_line(int fd)
{
    CHECK_EQ(dprintf(fd, "%d\n", 42), 3);
}

static void read_until_eof(int fd)
{
    char buffer[4 * KIB];

    while (read(fd, buffer, sizeof buffer) > 0)
        continue;
}

static void record_stream_reads(struct fd_pair fds)
{
    FILE *const stream = open_stream(fds.local, "r");
    char buffer[8], *line = nullptr;
    size_t capacity = 0;

    run_after_delay(write_line, fds.peer);
    RECORD(fread(buffer, 1, 3, stream));
    run_after_delay(write_line, fds.peer);
    RECORD(fgets(buffer, sizeof buffer, stream) && strcmp(buffer, "42\n") == 0);
    run_after_delay(write_line, fds.peer);
    RECORD(getline(&line, &capacity, stream));
    run_after_delay(write_line, fds.peer);
    RECORD(fscanf(stream, "%7s", buffer));
    RECORD(getc_unlocked(stream));
    run_after_delay(close_fd, fds.peer);
    RECORD(fgetc(stream));
    RECORD(feof(stream) && !ferror(stream));
    RECORD(fclose(stream));
    free(line);
}

static void record_stream_writes(struct fd_pair fds)
{
    static const char bytes[MIB];
    FILE *const stream = open_stream(fds.peer, "w");

    run_after_delay(read_until_eof, fds.local);
    RECORD(fwrite(bytes, 1, sizeof bytes, stream));
    RECORD(fprintf(stream, "%*d", (int)MIB, 1));
    RECORD(dprintf(fds.peer, "%*d", (int)MIB, 1));
    RECORD(fclose(stream));
    join_helper();
}

PARITY_TEST(streams_on_sockets_and_pipes)
{
    record_stream_reads(open_unix_fds(SOCK_STREAM));
    record_stream_reads(open_pipe_fds());
    record_stream_writes(open_unix_fds(SOCK_STREAM));
    record_stream_writes(open_pipe_fds());
}

PARITY_TEST(stream_errors)
{
    const struct fd_pair fds = open_unix_fds(SOCK_STREAM);
    FILE *const input = open_stream(fds.local, "r"), *const output =
                                                         open_stream(dup(fds.local), "w");

    set_socket_timeout(fds.local, SO_RCVTIMEO, SHORT_DELAY_US);
    RECORD(fgetc(input));
    RECORD(ferror(input) && !feof(input));
    close_fd(fds.peer);
    RECORD(fputc('x', output));
    RECORD(fflush(output));
    RECORD(ferror(output));
    RECORD(fclose(input) + fclose(output));
}

PARITY_TEST(streams_on_disk_files)
{
    FILE *const stream = tmpfile();

    CHECK(stream && fseek(stream, 0, SEEK_SET) == 0);
    RECORD(fprintf(stream, "%10000d", 1));
    RECORD(ftell(stream));
    RECORD(fseek(stream, -1, SEEK_END));
    RECORD(fgetc(stream));
    RECORD(fclose(stream));
}

/* ---- Several threads on one FILE ---- */

constexpr int THREAD_COUNT = 4;
constexpr int LINES_PER_THREAD = 60;

/* Not a divisor of the buffer size, and long enough for the lines to fill a pipe several times. */
constexpr int LINE_SIZE = 3001;

static FILE *shared_stream;

/* Writes lines that consist of one `letter`, with each kind of call. */
static void *write_lines(void *letter)
{
    char text[LINE_SIZE + 1] = {[LINE_SIZE - 1] = '\n'};

    memset(text, (int)(intptr_t)letter, LINE_SIZE - 1);
    for (int i = 0; i < LINES_PER_THREAD; i++) {
        if (i % 3 == 0) {
            CHECK_OP(fputs(text, shared_stream), >=, 0);
        } else if (i % 3 == 1) {
            CHECK_EQ(fprintf(shared_stream, "%.1000s%s", text, text + 1000), LINE_SIZE);
        } else {
            flockfile(shared_stream);
            for (int j = 0; j < 10; j++)
                CHECK_EQ(putc_unlocked(text[j], shared_stream), text[j]);
            CHECK_OP(fputs(text + 10, shared_stream), >=, 0);
            funlockfile(shared_stream);
        }
        if (i % 7 == 0)
            CHECK_EQ(fflush(shared_stream), 0);
    }
    return nullptr;
}

/* Returns the number of lines that it read from `stream`, all of which must be intact. */
static void *count_lines(void *stream)
{
    char text[LINE_SIZE + 1];
    intptr_t line_count = 0;

    for (; fgets(text, sizeof text, stream); line_count++)
        CHECK_EQ(strspn(text, (char[]){text[0], 0}), LINE_SIZE - 1);
    return AS_POINTER(line_count);
}

static int run_writers(int vp_index, void *)
{
    st_thread_t writers[THREAD_COUNT];

    for (int i = 0; i < THREAD_COUNT; i++)
        writers[i] = spawn(write_lines, AS_POINTER('a' + vp_index * THREAD_COUNT + i));
    for (int i = 0; i < THREAD_COUNT; i++)
        join(writers[i]);
    return 0;
}

static void check_shared_streams(int buffer_mode, int extra_vp_count)
{
    const struct fd_pair fds = open_pipe_fds();
    FILE *const input = open_stream(fds.local, "r");
    st_thread_t first_reader = spawn(count_lines, input), second_reader = spawn(count_lines, input);

    shared_stream = open_stream(fds.peer, "w");
    CHECK_EQ(setvbuf(shared_stream, nullptr, buffer_mode, 0), 0);
    CHECK_EQ(extra_vp_count ? st_vp_run(extra_vp_count, run_writers, nullptr)
                            : run_writers(0, nullptr),
             0);
    CHECK_EQ(fclose(shared_stream), 0);
    CHECK_EQ(join(first_reader) + join(second_reader),
             (extra_vp_count ? extra_vp_count : 1) * THREAD_COUNT * LINES_PER_THREAD);
    CHECK_EQ(fclose(input), 0);
}

HOOKED_TEST(threads_that_share_a_stream_keep_each_call_atomic)
{
    check_shared_streams(_IOFBF, 0);
    check_shared_streams(_IOLBF, 0);
    check_shared_streams(_IONBF, 0);
}

HOOKED_TEST(vps_that_share_a_stream_keep_each_call_atomic)
{
    check_shared_streams(_IOFBF, 2);
}

static void *put_letter(void *letter)
{
    CHECK_EQ(ftrylockfile(shared_stream), EBUSY);
    return encode_result(fputc((int)(intptr_t)letter, shared_stream));
}

HOOKED_TEST(flockfile_excludes_other_threads_across_a_sleep)
{
    const struct fd_pair fds = open_pipe_fds();
    char text[8] = {};

    shared_stream = open_stream(fds.peer, "w");
    flockfile(shared_stream);
    CHECK_EQ(ftrylockfile(shared_stream), 0);
    fputc('a', shared_stream);

    st_thread_t other = spawn_and_run(put_letter, AS_POINTER('c'));

    funlockfile(shared_stream);
    CHECK_EQ(usleep(1), 0);
    fputc('b', shared_stream);
    funlockfile(shared_stream);
    CHECK_EQ(join(other), 'c');
    CHECK_EQ(fclose(shared_stream), 0);
    CHECK(read(fds.local, text, sizeof text) == 3 && strcmp(text, "abc") == 0);
}

static void *get_byte(void *stream)
{
    return encode_result(fgetc(stream));
}

static void *try_locking(void *stream)
{
    const int result = ftrylockfile(stream);

    if (result == 0)
        funlockfile(stream);
    return AS_POINTER(result);
}

HOOKED_TEST(destroying_a_vp_releases_its_streams)
{
    FILE *const stream = open_stream(open_pipe_fds().local, "r");

    spawn_and_run(get_byte, stream);
    spawn_and_run(get_byte, stream);
    CHECK(run_on_os_thread(try_locking, stream));
    st_destroy();
    CHECK(!run_on_os_thread(try_locking, stream));
    CHECK_EQ(fclose(stream), 0);
}

static void exit_during_a_read(void)
{
    CHECK(st_init() == 0 && st_hook_enable(1) == 0);
    CHECK_EQ(dup2(open_pipe_fds().local, STDIN_FILENO), STDIN_FILENO);
    spawn_and_run(get_byte, stdin);
    exit(3);
}

BARE_TEST(exit_does_not_wait_for_a_parked_reader)
{
    CHECK_EXIT_STATUS(run_in_child(exit_during_a_read), 3);
}

static int read_after_cancellation(void *stream)
{
    CHECK_EQ(get_byte(stream), -ECANCELED);
    CHECK(ferror(stream));
    return 0;
}

HOOKED_TEST(a_stream_is_usable_after_a_cancelled_read)
{
    const struct fd_pair fds = open_pipe_fds();
    FILE *const stream = open_stream(fds.local, "r");

    cancel_when_parked(read_after_cancellation, stream);
    write_hello(fds.peer);
    CHECK_EQ(fgetc(stream), 'h');
    CHECK_EQ(fclose(stream), 0);
}
