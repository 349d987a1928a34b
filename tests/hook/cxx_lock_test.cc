// The C++ library's mutexes, condition variables, call_once and thread::join.
#include "hooked.h"

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <shared_mutex>
#include <thread>

using namespace std::chrono_literals;

template <typename Function> static st_thread_t spawn_function(Function &function)
{
    return spawn_and_run(
        [](void *arg) -> void * {
            (*static_cast<Function *>(arg))();
            return nullptr;
        },
        &function);
}

template <typename Mutex, typename Guard = std::unique_lock<Mutex>> static void check_exclusion()
{
    static Mutex mutex;
    auto hold_mutex = [] {
        const std::lock_guard guard(mutex);

        append_trace('a');
        std::this_thread::sleep_for(1ms);
        append_trace('a');
    };
    st_thread_t holder = spawn_function(hold_mutex);
    Guard guard(mutex, std::try_to_lock);

    CHECK(!guard);
    guard.lock();
    CHECK_TRACE("aa");
    join(holder);
}

HOOKED_TEST(std_mutexes_exclude_other_green_threads)
{
    check_exclusion<std::mutex>();
    check_exclusion<std::recursive_mutex>();
    check_exclusion<std::timed_mutex>();
    check_exclusion<std::recursive_timed_mutex>();
    check_exclusion<std::shared_mutex>();
    check_exclusion<std::shared_timed_mutex, std::shared_lock<std::shared_timed_mutex>>();
}

HOOKED_TEST(std_timed_mutexes_time_out)
{
    std::recursive_timed_mutex mutex;
    std::shared_timed_mutex shared_mutex;
    const std::scoped_lock guard(mutex, shared_mutex);
    auto try_both = [&] {
        CHECK(!mutex.try_lock_for(1ms));
        CHECK(!shared_mutex.try_lock_shared_until(std::chrono::system_clock::now() + 1ms));
    };

    join(spawn_function(try_both));
}

HOOKED_TEST(std_thread_join_and_condition_variable_park)
{
    std::mutex mutex;
    std::condition_variable condition;
    int step = 0;
    auto run_step = [&](int expected_step) {
        std::unique_lock lock(mutex);

        condition.wait(lock, [&] { return step == expected_step; });
        step++;
        condition.notify_all();
    };
    auto run_green_steps = [&] {
        run_step(1);
        run_step(3);
    };
    st_thread_t green_thread = spawn_function(run_green_steps);

    std::thread([&] {
        for (const int expected_step : {0, 2, 4})
            run_step(expected_step);
    }).join();
    join(green_thread);

    std::unique_lock lock(mutex);

    CHECK(!condition.wait_for(lock, 1ms, [&] { return step != 5; }));
}

HOOKED_TEST(a_parked_call_once_runs_its_own_function_after_an_exception)
{
    std::once_flag once;
    auto throw_after_sleep = [&] {
        try {
            std::call_once(once, [] {
                std::this_thread::sleep_for(1ms);
                throw 'x';
            });
        } catch (char letter) {
            append_trace(letter);
        }
    };
    st_thread_t first = spawn_function(throw_after_sleep);

    std::call_once(once, append_trace, 'b');
    join(first);
    CHECK_TRACE("xb");
}
