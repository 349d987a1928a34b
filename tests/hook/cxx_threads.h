// Threads of each kind for the C++ suites, and a timer that shows whether a VP is blocked.
#ifndef CXX_THREADS_H
#define CXX_THREADS_H

#include "hooked.h"

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <thread>
#include <unistd.h>

enum class ThreadKind : uint8_t { OS_THREAD, SAME_VP, OTHER_VP };

// Runs a function on a new thread. The destructor joins it.
class Thread
{
  public:
    Thread(ThreadKind kind, std::function<void()> thread_function)
        : function(std::move(thread_function))
    {
        if (kind == ThreadKind::SAME_VP)
            green_thread = spawn(run_function, this);
        else if (kind == ThreadKind::OTHER_VP)
            os_thread = std::thread(&Thread::run_vp, this);
        else
            os_thread = std::thread(run_function, this);
    }

    Thread(const Thread &) = delete;
    Thread &operator=(const Thread &) = delete;

    ~Thread()
    {
        if (green_thread)
            join(green_thread);
        else
            os_thread.join();
    }

  private:
    static void *run_function(void *thread)
    {
        static_cast<Thread *>(thread)->function();
        return nullptr;
    }

    void run_vp()
    {
        CHECK(st_init() == 0 && st_hook_enable(1) == 0);
        join(spawn(run_function, this));
        st_destroy();
    }

    std::function<void()> function;
    st_thread_t green_thread = nullptr;
    std::thread os_thread;
};

// Runs function(index) on `thread_count` threads, and joins them.
inline void run_threads(ThreadKind kind, int thread_count, const std::function<void(int)> &function)
{
    std::list<Thread> threads;

    for (int index = 0; index < thread_count; index++)
        threads.emplace_back(kind, [&function, index] { function(index); });
}

// Counts milliseconds on its own thread while it exists. There is one at a time.
class Ticker
{
  public:
    explicit Ticker(ThreadKind kind = ThreadKind::SAME_VP) : thread(kind, [this] { count_ticks(); })
    {
    }

    ~Ticker()
    {
        is_stopped = true;
    }

    // Sleeps on any thread until the ticker has run a few times. Fails if its VP stays blocked.
    static void wait_for_ticks()
    {
        const int64_t deadline = get_monotonic_time() + TEST_TIMEOUT_US;

        for (const unsigned expected = get_tick_count() + 3; get_tick_count() < expected;) {
            if (get_monotonic_time() > deadline)
                FAIL("the ticker's VP is blocked");
            usleep(MILLISECOND);
        }
    }

    // Relaxed, so that the ticker hides no data race from ThreadSanitizer.
    static unsigned get_tick_count()
    {
        return tick_count.load(std::memory_order_relaxed);
    }

  private:
    void count_ticks() const
    {
        while (!is_stopped) {
            usleep(MILLISECOND);
            tick_count.fetch_add(1, std::memory_order_relaxed);
        }
    }

    static inline std::atomic<unsigned> tick_count;
    std::atomic<bool> is_stopped = false;
    Thread thread;
};

#endif
