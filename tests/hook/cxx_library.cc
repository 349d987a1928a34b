// A C++ library for cxx_link_test.sh. A C program calls each function on two green threads.
#include <atomic>
#include <exception>
#include <future>
#include <mutex>
#include <unistd.h>

extern "C" {

// The first caller waits for the second.
int wait_for_peer()
{
    static std::promise<void> promise;
    static std::atomic<bool> has_waiter, is_acknowledged;

    if (has_waiter.exchange(true)) {
        promise.set_value();
        is_acknowledged.wait(false);
    } else {
        promise.get_future().get();
        is_acknowledged = true;
        is_acknowledged.notify_one();
    }
    return 1;
}

// The first caller's attempt throws while the second waits.
int retry_call_once()
{
    static std::once_flag flag;
    static int attempt_count;

    try {
        std::call_once(flag, [] {
            usleep(1000);
            if (++attempt_count == 1)
                throw std::exception();
        });
    } catch (const std::exception &) {
        return attempt_count == 1;
    }
    return attempt_count == 2;
}

// Returns a future that this library's copy of libstdc++ makes ready from another OS thread.
void start_delayed_future(std::future<int> *future)
{
    std::promise<int> promise;

    *future = promise.get_future();
    std::thread([moved = std::move(promise)]() mutable {
        usleep(20000);
        moved.set_value(1);
    }).detach();
}
}
