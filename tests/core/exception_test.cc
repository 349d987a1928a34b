/* C++ exceptions in threads that switch while one is in flight or being handled. */
#include "../support.h"

#include <exception>

namespace
{

struct Failure {
    intptr_t owner;
};

void *rethrow_after_switching(void *owner)
{
    try {
        try {
            throw Failure{reinterpret_cast<intptr_t>(owner)};
        } catch (...) {
            st_thread_yield();
            st_usleep(1);
            throw;
        }
    } catch (const Failure &failure) {
        st_thread_yield();
        return AS_POINTER(failure.owner);
    }
}

struct SwitchesWhenDestroyed {
    ~SwitchesWhenDestroyed()
    {
        CHECK_EQ(std::uncaught_exceptions(), 1);
        st_thread_yield();
        CHECK_EQ(std::uncaught_exceptions(), 1);
    }
};

void *switch_while_unwinding(void *owner)
{
    try {
        const SwitchesWhenDestroyed guard;
        throw Failure{reinterpret_cast<intptr_t>(owner)};
    } catch (const Failure &failure) {
        CHECK_EQ(std::uncaught_exceptions(), 0);
        return AS_POINTER(failure.owner);
    }
}

void *check_sees_no_exception(void *unused)
{
    CHECK(!std::current_exception());
    CHECK_EQ(std::uncaught_exceptions(), 0);
    return unused;
}

void *exit_in_a_handler(void *saved_exception)
{
    try {
        throw Failure{1};
    } catch (const Failure &) {
        *static_cast<std::exception_ptr *>(saved_exception) = std::current_exception();
        st_thread_exit(nullptr);
    }
    return nullptr;
}

void check_exceptions_are_per_thread(void *(*start)(void *owner))
{
    st_thread_t threads[3];

    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = spawn_and_run(start, AS_POINTER(i));
    check_sees_no_exception(nullptr);
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), i);
    check_sees_no_exception(nullptr);
}

void *use_exceptions_on_own_vp(void *unused)
{
    CHECK_EQ(st_init(), 0);
    check_exceptions_are_per_thread(rethrow_after_switching);
    st_destroy();
    return unused;
}

} // namespace

TEST(a_caught_exception_survives_a_switch)
{
    check_exceptions_are_per_thread(rethrow_after_switching);
}

TEST(an_exception_in_flight_survives_a_switch)
{
    check_exceptions_are_per_thread(switch_while_unwinding);
}

TEST(a_thread_created_in_a_handler_starts_with_no_exception)
{
    try {
        throw Failure{1};
    } catch (const Failure &) {
        join(spawn(check_sees_no_exception, nullptr));
        CHECK(std::current_exception());
    }
}

TEST(no_thread_inherits_the_exception_of_one_that_exits_in_a_handler)
{
    enum { ROUND_COUNT = 8 }; /* in some, the idle thread comes between the two */
    static auto *const saved_exception =
        new std::exception_ptr[ROUND_COUNT]; /* nothing will end the handlers */

    for (int i = 0; i < ROUND_COUNT; i++) {
        join(spawn(exit_in_a_handler, &saved_exception[i]));
        check_sees_no_exception(nullptr);
    }
}

TEST(each_vp_keeps_its_own_exceptions)
{
    run_on_os_thread(use_exceptions_on_own_vp, nullptr);
}
