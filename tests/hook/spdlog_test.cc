// spdlog, with sinks that block while they hold their mutex.
#define SPDLOG_COMPILED_LIB
#define SPDLOG_FMT_EXTERNAL
#define SPDLOG_SHARED_LIB

#include "cxx_threads.h"

#include <array>
#include <fcntl.h>
#include <poll.h>
#include <spdlog/async.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

constexpr int WRITER_COUNT = 8, LINE_COUNT = 20;

// Larger than the pipe, so that the write of each line waits.
constexpr int PIPE_SIZE = 4 * KIB, LINE_SIZE = 5 * KIB;

class DescriptorSink : public spdlog::sinks::base_sink<std::mutex>
{
  public:
    explicit DescriptorSink(int descriptor) : fd(descriptor)
    {
    }

  private:
    void sink_it_(const spdlog::details::log_msg &message) override
    {
        spdlog::memory_buf_t line;

        formatter_->format(message, line);
        CHECK_EQ(write(fd, line.data(), line.size()), line.size());
    }

    void flush_() override
    {
    }

    const int fd;
};

static std::string make_line(int writer_index, int line_index)
{
    std::string line(LINE_SIZE - 1, static_cast<char>('a' + writer_index));

    line.back() = static_cast<char>('A' + line_index);
    return line;
}

// Checks that each line is whole and in its writer's order.
static void read_lines(int fd)
{
    std::array<int, WRITER_COUNT> line_counts = {};
    std::string line(LINE_SIZE, '\0');

    Ticker::wait_for_ticks();
    for (int i = 0; i < WRITER_COUNT * LINE_COUNT; i++) {
        for (ssize_t offset = 0, size; offset < LINE_SIZE; offset += size)
            CHECK((size = read(fd, &line[offset], LINE_SIZE - offset)) > 0);

        const int writer_index = line[0] - 'a';

        CHECK(line == make_line(writer_index, line_counts.at(writer_index)++) + '\n');
    }
}

// The reader shares the writers' VP, so a writer that blocked the VP would deadlock.
static void check_logger(const std::function<std::shared_ptr<spdlog::logger>(int fd)> &make_logger)
{
    const Ticker ticker;
    const fd_pair fds = open_pipe_fds();

    CHECK_OP(fcntl(fds.peer, F_SETPIPE_SZ, PIPE_SIZE), >, 0);

    const Thread reader(ThreadKind::SAME_VP, [&] { read_lines(fds.local); });
    const auto logger = make_logger(fds.peer);

    logger->set_pattern("%v");
    run_threads(ThreadKind::SAME_VP, WRITER_COUNT, [&](int writer_index) {
        for (int line_index = 0; line_index < LINE_COUNT; line_index++)
            logger->info(make_line(writer_index, line_index));
    });
    logger->flush();
    spdlog::shutdown(); // joins the worker thread, which may still be writing
}

HOOKED_TEST(a_sink_waits_under_its_mutex)
{
    check_logger([](int fd) { return spdlog::create<DescriptorSink>("test", fd); });
}

HOOKED_TEST(the_console_sink_waits_in_stdio)
{
    check_logger([](int fd) {
        CHECK_EQ(dup2(fd, STDOUT_FILENO), STDOUT_FILENO);
        return spdlog::stdout_logger_mt("test");
    });
}

HOOKED_TEST(an_async_logger_waits_for_its_full_queue)
{
    check_logger([](int fd) {
        constexpr size_t QUEUE_LENGTH = 2;

        spdlog::init_thread_pool(QUEUE_LENGTH, 1);
        return spdlog::create_async<DescriptorSink>("test", fd);
    });
}

// set_pattern() needs the sink's mutex, which the worker thread holds during its write.
HOOKED_TEST(a_caller_waits_for_the_sink_of_an_async_logger)
{
    const Ticker ticker;
    const fd_pair fds = open_pipe_fds();
    const int pipe_size = fcntl(fds.peer, F_SETPIPE_SZ, PIPE_SIZE);
    const auto logger = spdlog::create_async<DescriptorSink>("test", fds.peer);
    pollfd entry = {fds.local, POLLIN, 0};

    logger->set_pattern("%v");
    logger->info(std::string(pipe_size, 'a'));
    CHECK_EQ(poll(&entry, 1, -1), 1);

    const Thread reader(ThreadKind::SAME_VP, [&] {
        Ticker::wait_for_ticks();
        for (int i = 0; i < pipe_size; i++)
            CHECK(read_one_byte(AS_POINTER(fds.local)) == AS_POINTER('a'));
        CHECK(read_one_byte(AS_POINTER(fds.local)) == AS_POINTER('\n'));
    });

    logger->set_pattern("%l %v");
    spdlog::shutdown();
}
