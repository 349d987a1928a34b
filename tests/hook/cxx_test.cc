// The C++ library's waits give the same results on pthreads and on green threads. A peer ends a
// wait only after the ticker has run, so a wait that blocked the VP would fail its test.
#include "cxx_threads.h"

#include <array>
#include <barrier>
#include <condition_variable>
#include <future>
#include <latch>
#include <linux/futex.h>
#include <mutex>
#include <semaphore>
#include <shared_mutex>
#include <stop_token>
#include <sys/syscall.h>

using namespace std::chrono_literals;
using std::chrono::steady_clock;
using std::chrono::system_clock;

// ---- The harness ----

static ThreadKind peer_kind;

static void run_scenario(void (*scenario)(), bool is_green, ThreadKind kind)
{
    if (is_green)
        CHECK(st_init() == 0 && st_hook_enable(1) == 0);

    const Ticker ticker(is_green ? ThreadKind::SAME_VP : ThreadKind::OS_THREAD);

    peer_kind = kind;
    scenario();
}

#define DEFINE_VARIANT(name, variant, is_green, kind)                                              \
    BARE_TEST(name##_##variant)                                                                    \
    {                                                                                              \
        run_scenario(scenario_##name, is_green, ThreadKind::kind);                                 \
    }

// Defines a test for each combination of the caller's kind and its peers' kind.
#define CXX_PARITY_TEST(name)                                                                      \
    static void scenario_##name();                                                                 \
    DEFINE_VARIANT(name, on_pthreads, false, OS_THREAD)                                            \
    DEFINE_VARIANT(name, on_one_vp, true, SAME_VP)                                                 \
    DEFINE_VARIANT(name, on_several_vps, true, OTHER_VP)                                           \
    DEFINE_VARIANT(name, with_pthread_peers, true, OS_THREAD)                                      \
    DEFINE_VARIANT(name, with_green_peers, false, OTHER_VP)                                        \
    static void scenario_##name()

constexpr auto SHORT_TIMEOUT = 5ms;
constexpr std::chrono::microseconds LONG_TIMEOUT(TEST_TIMEOUT_US);
constexpr int PEER_COUNT = 4;

// Starts a peer that calls `action` once the caller has been waiting for a few ticks.
static Thread run_after_ticks(const std::function<void()> &action)
{
    return {peer_kind, [action] {
                Ticker::wait_for_ticks();
                action();
            }};
}

// Checks that wait(deadline) returns false, and not early, for past and future deadlines.
template <typename Clock> static void check_deadlines(const auto &wait)
{
    const auto deadline = Clock::now() + SHORT_TIMEOUT;

    CHECK(!wait(deadline));
    CHECK(Clock::now() >= deadline);
    CHECK(!wait(deadline));
    CHECK(!wait(typename Clock::time_point(-1500ms)));
}

static void check_timeouts(const auto &wait)
{
    check_deadlines<steady_clock>(wait);
    check_deadlines<system_clock>(wait);
}

// Calls wait(deadline) with distant deadlines of each clock.
static void use_long_timeouts(const auto &wait)
{
    wait(steady_clock::now() + LONG_TIMEOUT);
    wait(system_clock::now() + LONG_TIMEOUT);
}

// Before version 16, libstdc++ compiles an atomic wait into a raw futex call, which blocks.
static void require_library_atomic_waits()
{
    if (_GLIBCXX_RELEASE < 16)
        test_skip("needs the headers of libstdc++ 16");
}

// ---- Futures ----

CXX_PARITY_TEST(future_gets_a_value_or_an_exception)
{
    std::promise<int> fulfilled, failed;
    auto value = fulfilled.get_future(), error = failed.get_future();
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): a lambda reads it
    const Thread peer = run_after_ticks([&] {
        fulfilled.set_value(7);
        Ticker::wait_for_ticks();
        failed.set_exception(std::make_exception_ptr(8));
    });

    errno = EDOM;
    CHECK_EQ(value.get(), 7);
    CHECK_EQ(errno, EDOM);
    try {
        FAIL("get() returned %d", error.get());
    } catch (int thrown) {
        CHECK_EQ(thrown, 8);
    }
}

CXX_PARITY_TEST(future_times_out)
{
    std::promise<void> promise;
    const auto future = promise.get_future();

    CHECK(future.wait_for(0s) == std::future_status::timeout);
    CHECK(future.wait_for(SHORT_TIMEOUT) == std::future_status::timeout);
    check_timeouts([&](auto end) { return future.wait_until(end) == std::future_status::ready; });
    use_long_timeouts([](auto deadline) {
        std::packaged_task<int()> task([] { return 3; });
        auto result = task.get_future();
        const Thread peer = run_after_ticks([&] { task(); });

        CHECK(result.wait_until(deadline) == std::future_status::ready);
        CHECK_EQ(result.get(), 3);
    });
}

CXX_PARITY_TEST(shared_future_wakes_every_waiter)
{
    std::promise<int> promise;
    const auto future = promise.get_future().share();
    const Thread peer = run_after_ticks([&] { promise.set_value(5); });

    run_threads(peer_kind, PEER_COUNT, [future](int) { CHECK_EQ(future.get(), 5); });
}

// The destructor of a future from std::async() joins its thread.
CXX_PARITY_TEST(async_runs_its_function_once)
{
    std::atomic<int> call_count = 0;
    const auto function = [&] {
        Ticker::wait_for_ticks();
        return ++call_count;
    };

    CHECK_EQ(std::async(std::launch::async, function).get(), 1);
    std::ignore = std::async(std::launch::async, function);

    const auto deferred = std::async(std::launch::deferred, function).share();

    run_threads(peer_kind, PEER_COUNT, [deferred](int) { CHECK_EQ(deferred.get(), 3); });
}

// ---- Atomics ----

template <typename Value> static void check_atomic_wait(Value initial, Value changed)
{
    std::atomic<Value> atomic(initial);

    atomic.wait(changed);
    {
        const Thread peer = run_after_ticks([&] {
            atomic.notify_one();
            Ticker::wait_for_ticks();
            atomic = changed;
            atomic.notify_one();
        });

        atomic.wait(initial);
        CHECK(atomic.load() == changed);
    }

    const Thread peer = run_after_ticks([&] {
        atomic = initial;
        atomic.notify_all();
    });

    run_threads(peer_kind, PEER_COUNT, [&](int) {
        atomic.wait(changed);
        CHECK(atomic.load() == initial);
    });
}

CXX_PARITY_TEST(atomics_of_every_size_wait)
{
    using Bytes = std::array<char, 4>;
    using Words = std::array<int64_t, 3>; // not lock-free

    require_library_atomic_waits();
    check_atomic_wait(false, true);
    check_atomic_wait<int16_t>(-1, 255);
    check_atomic_wait(-1, 1);
    check_atomic_wait(1.5F, -1.5F);
    check_atomic_wait<uint64_t>(0, 1ULL << 40);
    check_atomic_wait<void *>(nullptr, &peer_kind);
    check_atomic_wait(Bytes{}, Bytes{0, 0, 0, 1});
    check_atomic_wait(Words{}, Words{0, 0, 1});
}

CXX_PARITY_TEST(atomic_flag_and_atomic_ref_wait)
{
    std::atomic_flag flag;
    long number = 0;
    const std::atomic_ref reference(number);

    require_library_atomic_waits();

    const Thread peer = run_after_ticks([&] {
        flag.test_and_set();
        flag.notify_one();
        Ticker::wait_for_ticks();
        reference = 1;
        reference.notify_one();
    });

    flag.wait(false);
    CHECK(flag.test());
    reference.wait(0);
    CHECK_EQ(reference.load(), 1);
}

template <typename Counter> static void check_hand_offs()
{
    constexpr int HAND_OFF_COUNT = 2000;
    std::atomic<Counter> counter = 0;
    const auto increment_alternately = [&](Counter first) {
        for (Counter value = first; value < HAND_OFF_COUNT; value += 2) {
            counter.wait(value - 1);
            CHECK_EQ(counter.load(), value);
            counter.store(value + 1, std::memory_order_release);
            counter.notify_one();
        }
    };
    const Thread peer(peer_kind, [&] { increment_alternately(1); });

    increment_alternately(0);
}

CXX_PARITY_TEST(no_atomic_notification_is_lost)
{
    require_library_atomic_waits();
    check_hand_offs<int32_t>();
    check_hand_offs<int64_t>();
}

CXX_PARITY_TEST(latch_opens_at_zero)
{
    std::latch latch(PEER_COUNT + 1);

    require_library_atomic_waits();

    const Thread peer = run_after_ticks(
        [&] { run_threads(peer_kind, PEER_COUNT + 1, [&](int) { latch.arrive_and_wait(); }); });

    latch.wait();
    CHECK(latch.try_wait());
}

CXX_PARITY_TEST(barrier_separates_phases)
{
    constexpr int PHASE_COUNT = 5;
    int completed_count = 0;
    std::barrier barrier(PEER_COUNT, [&]() noexcept {
        Ticker::wait_for_ticks();
        completed_count++;
    });

    require_library_atomic_waits();
    run_threads(peer_kind, PEER_COUNT, [&](int) {
        for (int phase = 0; phase < PHASE_COUNT; phase++) {
            barrier.arrive_and_wait();
            CHECK_EQ(completed_count, phase + 1);
        }
    });
}

template <typename Semaphore> static void check_semaphore()
{
    Semaphore semaphore(0);

    CHECK(!semaphore.try_acquire());
    CHECK(!semaphore.try_acquire_for(0s));
    CHECK(!semaphore.try_acquire_for(SHORT_TIMEOUT));
    check_timeouts([&](auto deadline) { return semaphore.try_acquire_until(deadline); });
    use_long_timeouts([&](auto deadline) {
        const Thread peer = run_after_ticks([&] { semaphore.release(); });

        CHECK(semaphore.try_acquire_until(deadline));
    });

    const Thread peer = run_after_ticks([&] { semaphore.release(); });

    run_threads(peer_kind, PEER_COUNT, [&](int) {
        semaphore.acquire();
        CHECK(!semaphore.try_acquire());
        Ticker::wait_for_ticks();
        semaphore.release();
    });
}

CXX_PARITY_TEST(semaphores_wait_and_time_out)
{
    require_library_atomic_waits();
    check_semaphore<std::binary_semaphore>();
    check_semaphore<std::counting_semaphore<8>>();
    check_semaphore<std::counting_semaphore<(_GLIBCXX_RELEASE < 16 ? INT32_MAX : PTRDIFF_MAX)>>();
}

// ---- One-time initialization ----

// Returns its number of calls after a wait. Throws instead for the first `failure_count` calls.
static int initialize_slowly(int failure_count)
{
    static int call_count;
    const int number = ++call_count;

    Ticker::wait_for_ticks();
    CHECK_EQ(call_count, number);
    if (number <= failure_count)
        throw std::exception();
    return number;
}

// Checks that, of the concurrent callers of `get_value`, `failure_count` get an exception.
static void check_initialization(int failure_count, const std::function<int()> &get_value)
{
    std::atomic<int> exception_count = 0;

    run_threads(peer_kind, PEER_COUNT, [&](int) {
        try {
            CHECK_EQ(get_value(), failure_count + 1);
        } catch (const std::exception &) {
            exception_count++;
        }
    });
    CHECK_EQ(exception_count.load(), failure_count);
}

static void check_static_guard(int failure_count)
{
    check_initialization(failure_count, [=] {
        static const int value = initialize_slowly(failure_count);

        return value;
    });
}

CXX_PARITY_TEST(static_guard_runs_one_initializer)
{
    check_static_guard(0);
}

CXX_PARITY_TEST(static_guard_retries_after_an_exception)
{
    check_static_guard(2);
}

CXX_PARITY_TEST(static_guard_waits_for_a_peer)
{
    static std::atomic<bool> has_started;
    const auto get_value = [] {
        static const int value = (has_started = true, initialize_slowly(0));

        return value;
    };
    const Thread peer(peer_kind, get_value);

    while (!has_started)
        usleep(100);
    CHECK_EQ(get_value(), 1);
}

static void check_call_once(int failure_count)
{
    std::once_flag flag;
    int value = 0;

    check_initialization(failure_count, [&] {
        int own_value = 0;

        std::call_once(flag, [&] { value = own_value = initialize_slowly(failure_count); });
        return own_value ? own_value : value;
    });
}

CXX_PARITY_TEST(call_once_runs_one_callable)
{
    check_call_once(0);
}

CXX_PARITY_TEST(call_once_retries_after_an_exception)
{
    check_call_once(2);
}

// ---- Mutexes ----

template <typename Mutex> static void check_mutual_exclusion()
{
    Mutex mutex;
    int counter = 0;

    run_threads(peer_kind, PEER_COUNT, [&](int) {
        const std::lock_guard lock(mutex);
        const int previous = counter;

        Ticker::wait_for_ticks();
        counter = previous + 1;
    });
    CHECK_EQ(counter, PEER_COUNT);

    const std::lock_guard lock(mutex);
    const Thread peer(peer_kind, [&] { CHECK(!mutex.try_lock()); });
}

CXX_PARITY_TEST(mutexes_exclude_other_threads)
{
    check_mutual_exclusion<std::mutex>();
    check_mutual_exclusion<std::recursive_mutex>();
    check_mutual_exclusion<std::timed_mutex>();
    check_mutual_exclusion<std::recursive_timed_mutex>();
    check_mutual_exclusion<std::shared_mutex>();
    check_mutual_exclusion<std::shared_timed_mutex>();
}

CXX_PARITY_TEST(recursive_mutex_counts_its_locks)
{
    std::recursive_mutex mutex;
    const auto check_peer_can_lock = [&](bool expected) {
        const Thread peer(peer_kind, [&] {
            CHECK_EQ(std::unique_lock(mutex, std::try_to_lock).owns_lock(), expected);
        });
    };

    mutex.lock();
    CHECK(mutex.try_lock());
    mutex.unlock();
    check_peer_can_lock(false);
    mutex.unlock();
    check_peer_can_lock(true);
}

template <typename Lock> static void check_timed_lock()
{
    typename Lock::mutex_type mutex;

    use_long_timeouts([&](auto long_deadline) {
        std::unique_lock held(mutex);
        std::atomic<bool> has_timed_out = false;
        const Thread peer(peer_kind, [&] {
            check_timeouts([&](auto deadline) { return Lock(mutex, deadline).owns_lock(); });
            has_timed_out = true;
            CHECK(Lock(mutex, long_deadline).owns_lock());
        });

        while (!has_timed_out)
            Ticker::wait_for_ticks();
        Ticker::wait_for_ticks();
        held.unlock();
    });
}

CXX_PARITY_TEST(timed_mutexes_time_out)
{
    check_timed_lock<std::unique_lock<std::timed_mutex>>();
    check_timed_lock<std::unique_lock<std::recursive_timed_mutex>>();
    check_timed_lock<std::unique_lock<std::shared_timed_mutex>>();
    check_timed_lock<std::shared_lock<std::shared_timed_mutex>>();
}

CXX_PARITY_TEST(shared_mutex_admits_all_readers_before_a_writer)
{
    std::shared_mutex mutex;
    std::atomic<int> entered_count = 0, finished_count = 0;
    const auto wait_for_readers = [&] {
        do
            Ticker::wait_for_ticks();
        while (entered_count < PEER_COUNT);
    };
    const Thread readers(peer_kind, [&] {
        run_threads(peer_kind, PEER_COUNT, [&](int) {
            const std::shared_lock lock(mutex);

            entered_count++;
            wait_for_readers();
            Ticker::wait_for_ticks();
            finished_count++;
        });
    });

    wait_for_readers();

    const std::lock_guard lock(mutex);

    CHECK_EQ(finished_count.load(), PEER_COUNT);
}

CXX_PARITY_TEST(scoped_lock_takes_mutexes_in_any_order)
{
    std::array<std::mutex, 2> mutexes;
    int counter = 0;

    run_threads(peer_kind, PEER_COUNT, [&](int index) {
        const std::scoped_lock lock(mutexes[index % 2], mutexes[1 - index % 2]);

        Ticker::wait_for_ticks();
        counter++;
    });
    CHECK_EQ(counter, PEER_COUNT);
}

// ---- Condition variables and threads ----

template <typename Condition, typename Mutex> static void check_condition()
{
    Condition condition;
    Mutex mutex;
    bool is_ready = false;
    const auto get_ready = [&] { return is_ready; };
    const auto set_ready = [&](bool wakes_all) {
        const std::lock_guard lock(mutex);

        is_ready = true;
        wakes_all ? condition.notify_all() : condition.notify_one();
    };

    check_timeouts([&](auto deadline) {
        std::unique_lock lock(mutex);

        return condition.wait_until(lock, deadline, get_ready);
    });
    use_long_timeouts([&](auto deadline) {
        const Thread peer = run_after_ticks([&] { set_ready(false); });
        std::unique_lock lock(mutex);

        CHECK(condition.wait_until(lock, deadline, get_ready));
        CHECK(decltype(deadline)::clock::now() < deadline);
        is_ready = false;
    });

    const Thread peer = run_after_ticks([&] { set_ready(true); });

    run_threads(peer_kind, PEER_COUNT, [&](int) {
        std::unique_lock lock(mutex);

        condition.wait(lock, get_ready);
    });
}

CXX_PARITY_TEST(condition_variables_wait_and_time_out)
{
    check_condition<std::condition_variable, std::mutex>();
    check_condition<std::condition_variable_any, std::shared_mutex>();
}

CXX_PARITY_TEST(stop_request_ends_a_condition_wait)
{
    std::stop_source source;
    std::condition_variable_any condition;
    std::mutex mutex;
    const Thread peer = run_after_ticks([&] { CHECK(source.request_stop()); });

    run_threads(peer_kind, PEER_COUNT, [&](int) {
        std::unique_lock lock(mutex);

        CHECK(!condition.wait(lock, source.get_token(), [] { return false; }));
        CHECK(source.stop_requested());
    });
}

CXX_PARITY_TEST(threads_are_joined)
{
    int finished_count = 0;
    const auto finish = [&] {
        Ticker::wait_for_ticks();
        finished_count++;
    };

    std::thread(finish).join();
    CHECK_EQ(finished_count, 1);
    {
        const std::jthread worker([&](const std::stop_token &token) {
            while (!token.stop_requested())
                std::this_thread::sleep_for(1ms);
            finish();
        });
    }
    CHECK_EQ(finished_count, 2);
}

// ---- Green threads only ----

HOOKED_TEST(sleep_for_parks)
{
    st_thread_t other = spawn(trace_letter, AS_POINTER('o'));

    std::this_thread::sleep_for(1ms);
    CHECK_TRACE("o");
    join(other);
}

HOOKED_TEST(stop_callback_destructor_waits_for_another_os_thread)
{
    const Ticker ticker;
    std::stop_source source;
    std::atomic<bool> has_started = false, has_finished = false;
    std::jthread requester;

    require_library_atomic_waits();
    {
        const std::stop_callback callback(source.get_token(), [&] {
            has_started = true;
            has_started.notify_one();
            Ticker::wait_for_ticks();
            has_finished = true;
        });

        requester = std::jthread([&] { source.request_stop(); });
        has_started.wait(false);
    }
    CHECK(has_finished);
}

HOOKED_TEST(cancellation_does_not_end_a_future_wait)
{
    const Ticker ticker;
    std::promise<int> promise;
    auto future = promise.get_future();
    const Thread peer(ThreadKind::SAME_VP, [&] {
        Ticker::wait_for_ticks();
        promise.set_value(1);
    });

    cancel_when_parked(
        [](void *arg) {
            CHECK_EQ(static_cast<std::future<int> *>(arg)->get(), 1);
            CHECK_FAILS(usleep(TEST_TIMEOUT_US), ECANCELED);
            return 0;
        },
        &future);
    CHECK(!future.valid());
}

// An allocator waits in this way.
HOOKED_TEST(raw_futex_wait_does_not_park)
{
    const timespec timeout = {0, 1'000'000};
    int word = 0;
    st_thread_t other = spawn(trace_letter, AS_POINTER('o'));

    CHECK_FAILS(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &timeout), ETIMEDOUT);
    CHECK_TRACE("");
    join(other);
}
