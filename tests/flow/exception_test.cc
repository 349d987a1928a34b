// C++ exceptions in generators, and out of each kind of callback.
#include "../support.h"

#include <cstdlib>
#include <exception>
#include <st_flow.h>

static int get_handled_number()
{
    try {
        throw;
    } catch (int number) {
        return number;
    }
}

static void *yield_inside_catch(void *unused)
{
    CHECK(!std::current_exception());
    try {
        throw 1;
    } catch (int) {
        CHECK_EQ(st_gen_yield(nullptr, nullptr), 0);
        CHECK_EQ(get_handled_number(), 1);
    }
    return unused;
}

TEST(a_generator_and_its_resumer_keep_their_own_exceptions)
{
    st_gen_t gen = st_gen_new(yield_inside_catch, nullptr, 0);

    try {
        throw 2;
    } catch (int) {
        CHECK_EQ(st_gen_resume(gen, nullptr, nullptr), 1);
        CHECK_EQ(get_handled_number(), 2);
    }
    CHECK(!std::current_exception());
    CHECK_EQ(st_gen_resume(gen, nullptr, nullptr), 0);
    CHECK_EQ(st_gen_destroy(gen), 0);
}

constexpr int THROWN_NUMBER = 3;

// Returns the int that `function` throws, or 0 if it returns.
static int catch_number(auto function)
{
    try {
        function();
    } catch (int number) {
        return number;
    }
    return 0;
}

#define CHECK_THROWS(call) CHECK_EQ(catch_number([&] { call; }), THROWN_NUMBER)

template <typename Result, typename... Arguments> static Result throw_number(Arguments...)
{
    throw THROWN_NUMBER;
}

static void *yield_and_throw(void *, st_utime_t)
{
    st_thread_yield();
    throw THROWN_NUMBER;
}

static void *take_throwing_resource(void *pool)
{
    CHECK_THROWS(st_pool_take(static_cast<st_pool_t>(pool), TEST_TIMEOUT_US));
    return nullptr;
}

TEST(an_exception_from_create_frees_the_slot_for_waiters_and_later_calls)
{
    st_pool_t pool = st_pool_new(1, yield_and_throw, free, nullptr);
    st_thread_t waiter = spawn(take_throwing_resource, pool);

    take_throwing_resource(pool);
    join(waiter);
    CHECK_THROWS(st_pool_take(pool, ST_UTIME_NO_WAIT));
    CHECK_EQ(st_pool_destroy(pool), 0);
}

static void *return_resource(void *resource, st_utime_t)
{
    return resource;
}

TEST(an_exception_from_dispose_frees_the_slot_and_destroying_can_be_resumed)
{
    int resource = 0;
    st_pool_t pool = st_pool_new(1, return_resource, throw_number<void, void *>, &resource);

    for (int i = 0; i < 2; i++) {
        CHECK(st_pool_take(pool, ST_UTIME_NO_WAIT) == &resource);
        CHECK_THROWS(st_pool_discard(pool, &resource));
    }
    CHECK_EQ(st_pool_give(pool, st_pool_take(pool, ST_UTIME_NO_WAIT)), 0);
    CHECK_THROWS(st_pool_destroy(pool));
    CHECK_EQ(st_pool_destroy(pool), 0);
}

static void receive_message(void *channel)
{
    CHECK_EQ(st_chan_recv(static_cast<st_chan_t>(channel), nullptr, TEST_TIMEOUT_US), 0);
}

static void *offload_receive(void *channel)
{
    return encode_result(st_offload(nullptr, receive_message, channel, nullptr, TEST_TIMEOUT_US));
}

TEST(an_exception_from_release_leaves_offloading_usable)
{
    st_chan_t channel = st_chan_new(0, 2, ST_CHAN_SHARED);

    st_offload_limit(1);

    st_thread_t blocker = spawn_and_run(offload_receive, channel);

    CHECK_THROWS(
        st_offload(nullptr, receive_message, channel, throw_number<void, void *>, MILLISECOND));
    for (int i = 0; i < 2; i++)
        CHECK_EQ(st_chan_send(channel, nullptr, TEST_TIMEOUT_US), 0);
    CHECK_EQ(join(blocker), 0);
    CHECK(offload_receive(channel) == encode_result(0));
    CHECK_EQ(st_chan_destroy(channel), 0);
    st_destroy();
}

static int release_count, throw_count;

static void count_release_and_throw(void *)
{
    if (release_count++ < throw_count)
        throw THROWN_NUMBER;
}

static void *offload_with_release(void *channel)
{
    st_offload(nullptr, receive_message, channel, count_release_and_throw, TEST_TIMEOUT_US);
    FAIL("st_offload() returned before st_destroy()");
}

static void receive_two_messages(void *channel)
{
    receive_message(channel);
    receive_message(channel);
}

static void *offload_two_receives(void *channel)
{
    return encode_result(
        st_offload(nullptr, receive_two_messages, channel, [](void *) {}, TEST_TIMEOUT_US));
}

static void check_teardown_completes(int exception_count)
{
    constexpr int QUEUED_JOB_COUNT = 3;
    const int descriptor_count = count_descriptors();
    st_chan_t channel = st_chan_new(0, 0, ST_CHAN_SHARED);

    throw_count = exception_count;
    st_offload_limit(1);
    CHECK_EQ(st_init(), 0);

    st_chan_t local_channel = st_chan_new(0, 0, 0);

    // The only worker stays in this job, so the other jobs stay queued.
    spawn_and_run(offload_two_receives, channel);
    CHECK_EQ(st_chan_send(channel, nullptr, TEST_TIMEOUT_US), 0);
    for (int i = 0; i < QUEUED_JOB_COUNT; i++)
        spawn_and_run(offload_with_release, channel);
    CHECK_THROWS(st_destroy());
    CHECK_EQ(release_count, QUEUED_JOB_COUNT);
    CHECK(!st_thread_self());
    CHECK_EQ(st_chan_destroy(local_channel), 0);
    CHECK_EQ(st_chan_send(channel, nullptr, TEST_TIMEOUT_US), 0);

    CHECK_EQ(st_init(), 0);
    CHECK_EQ(st_offload(nullptr, [](void *) {}, nullptr, nullptr, TEST_TIMEOUT_US), 0);
    CHECK_EQ(st_chan_destroy(channel), 0);
    st_destroy();
    while (count_descriptors() != descriptor_count)
        usleep(100); // the worker may still hold the inbox's eventfd
}

BARE_TEST(st_destroy_completes_before_an_exception_from_release_propagates)
{
    check_teardown_completes(1);
}

BARE_TEST(st_destroy_completes_if_several_release_functions_throw)
{
    // The C++ runtime never frees an exception that another replaces, which leak checkers report.
    check_teardown_completes(is_instrumented() ? 1 : 3);
}

static void (*throwing_call)();

static void call_inside_try()
{
    std::set_terminate([] { _exit(THROWN_NUMBER); });
    CHECK_EQ(st_init(), 0);
    try {
        throwing_call();
    } catch (int) {
        FAIL("an exception crossed from one stack to another");
    }
}

static void check_terminates(void (*call)())
{
    throwing_call = call;

    const struct child_result child_result = run_in_child(call_inside_try);

    CHECK_EXIT_STATUS(child_result, THROWN_NUMBER);
}

BARE_TEST(an_exception_that_escapes_its_stack_calls_terminate)
{
    check_terminates([] {
        st_gen_resume(st_gen_new(throw_number<void *, void *>, nullptr, 0), nullptr, nullptr);
    });
    check_terminates([] {
        st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

        st_group_spawn(group, throw_number<int, void *>, nullptr, ST_UTIME_NO_TIMEOUT);
        st_group_wait(group, ST_UTIME_NO_TIMEOUT);
    });
    check_terminates([] {
        st_graph_t graph = st_graph_new(0, 0);

        st_graph_node(graph, throw_number<int, void *>, nullptr);
        st_graph_run(graph, ST_UTIME_NO_TIMEOUT);
    });
    check_terminates([] {
        st_offload(nullptr, throw_number<void, void *>, nullptr, nullptr, ST_UTIME_NO_TIMEOUT);
    });
    check_terminates([] { st_vp_run(1, throw_number<int, int, void *>, nullptr); });
}
