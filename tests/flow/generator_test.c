/* Generators. */
#include "flow.h"

static st_gen_t new_gen(void *(*body)(void *), void *arg)
{
    st_gen_t gen = st_gen_new(body, arg, 0);

    CHECK(gen);
    return gen;
}

/* Yields the sum of its argument and all that it has been given, until it is given 0. */
static void *accumulate_sum(void *sum)
{
    void *term;

    while (st_gen_yield(sum, &term) == 0) {
        if (!term)
            return AS_POINTER(-(intptr_t)sum);
        sum = AS_POINTER((intptr_t)sum + (intptr_t)term);
    }
    CHECK_EQ(errno, ECANCELED);
    CHECK_FAILS(st_gen_yield(nullptr, nullptr), ECANCELED);
    append_trace('u');
    return nullptr;
}

static intptr_t resume_generator(st_gen_t gen, intptr_t value)
{
    void *result;

    CHECK_EQ(st_gen_resume(gen, AS_POINTER(value), &result), 1);
    return (intptr_t)result;
}

TEST(values_go_both_ways_and_no_other_thread_runs)
{
    st_thread_t other_thread = spawn(trace_letter, AS_POINTER('b'));
    st_gen_t gen = new_gen(accumulate_sum, AS_POINTER(1));
    void *result;

    CHECK_EQ(resume_generator(gen, 99), 1);
    CHECK_EQ(resume_generator(gen, 2), 3);
    CHECK_EQ(st_gen_resume(gen, AS_POINTER(4), nullptr), 1);
    OK(st_gen_resume(gen, nullptr, &result));
    CHECK_EQ((intptr_t)result, -7);
    CHECK_FAILS(st_gen_resume(gen, nullptr, nullptr), ESRCH);
    OK(st_gen_destroy(gen));
    CHECK_TRACE("");
    join(other_thread);
}

/* Passes values to and from a generator one level further down, adding 1 to what comes back. */
static void *relay_values(void *levels)
{
    st_gen_t inner = levels ? new_gen(relay_values, AS_POINTER((intptr_t)levels - 1))
                            : new_gen(accumulate_sum, 0);

    for (void *value = nullptr;
         st_gen_yield(AS_POINTER(resume_generator(inner, (intptr_t)value) + 1), &value) == 0;)
        continue;
    OK(st_gen_destroy(inner));
    return nullptr;
}

TEST(generators_nest_deeply_and_unwind_when_destroyed)
{
    st_gen_t gen = new_gen(relay_values, AS_POINTER(499));

    CHECK_EQ(resume_generator(gen, 0), 500);
    CHECK_EQ(resume_generator(gen, 7), 507);
    errno = EDOM;
    OK(st_gen_destroy(gen));
    CHECK_EQ(errno, EDOM);
    CHECK_TRACE("u");
    OK(st_gen_destroy(new_gen(trace_letter, AS_POINTER('n'))));
    CHECK_TRACE("");
}

static void *yield_bytes(void *fd)
{
    while (st_gen_yield(read_byte(fd), nullptr) == 0)
        continue;
    return nullptr;
}

static int trace_next_byte(void *gen)
{
    const intptr_t byte = resume_generator(gen, 0);

    append_trace(byte == -ECANCELED ? '!' : byte);
    return 0;
}

TEST(a_generator_blocks_and_is_cancelled_as_whichever_thread_resumed_it)
{
    const struct pair pair = open_pipe_pair();
    st_gen_t gen = new_gen(yield_bytes, pair.local);
    st_group_t group = start_group(trace_next_byte, gen);

    CHECK_FAILS(st_gen_resume(gen, nullptr, nullptr), EBUSY);
    CHECK_FAILS(st_gen_destroy(gen), EBUSY);
    CHECK_FAILS(st_gen_yield(nullptr, nullptr), EPERM);
    write_string(pair.peer, "a");
    join_group(group);
    OK(st_group_destroy(start_group(trace_next_byte, gen)));
    write_string(pair.peer, "b");
    trace_next_byte(gen);
    CHECK_TRACE("a!b");
    OK(st_gen_destroy(gen));
    close_pair(pair);
}

static void *resume_argument(void *gen)
{
    st_gen_resume(gen, nullptr, nullptr);
    FAIL("the thread should have ended");
}

static void *exit_with_group(void *group)
{
    *(st_group_t *)group = start_group(sleep_forever, nullptr);
    st_thread_exit(AS_POINTER(5));
    return nullptr;
}

static void *check_no_generator(void *unused)
{
    CHECK_FAILS(st_gen_yield(nullptr, nullptr), EPERM);
    return unused;
}

TEST(a_thread_that_exits_inside_generators_ends_them)
{
    st_group_t group;
    st_gen_t inner = new_gen(exit_with_group, &group), outer = new_gen(resume_argument, inner);

    CHECK_EQ(join(spawn(resume_argument, outer)), 5);
    join(spawn(check_no_generator, nullptr));
    CHECK_FAILS(st_gen_resume(inner, nullptr, nullptr), ESRCH);
    OK(st_gen_destroy(inner));
    OK(st_gen_destroy(outer));
    join_failed_group(group, ECANCELED);
}

static void *try_to_destroy_vp(void *unused)
{
    st_destroy();
    CHECK(errno == EPERM && st_thread_self());
    st_gen_yield(unused, nullptr);
    FAIL("a generator cannot run after its VP");
}

TEST(generators_can_be_destroyed_after_their_vp)
{
    st_gen_t suspended = new_gen(try_to_destroy_vp, nullptr);
    st_gen_t running = new_gen(sleep_for, AS_POINTER(TEST_TIMEOUT_US));

    resume_generator(suspended, 0);
    spawn_and_run(resume_argument, running);
    st_destroy();
    OK(st_gen_destroy(suspended));
    OK(st_gen_destroy(running));
}

static void overflow_a_generator(void)
{
    resume_generator(st_gen_new(overflow_stack, nullptr, 32 * KIB), 0);
}

TEST(an_overflow_is_reported_with_the_generators_stack_size)
{
    const struct child_result child_result = run_in_child(overflow_a_generator);

    CHECK(child_result.status != 0 && strstr(child_result.errors, "stack overflow") &&
          strstr(child_result.errors, "32768"));
}

TEST(bad_arguments_are_refused)
{
    CHECK_NULL(st_gen_new(nullptr, nullptr, 0), EINVAL);
    CHECK_NULL(st_gen_new(accumulate_sum, nullptr, -1), EINVAL);
    CHECK_FAILS(st_gen_resume(nullptr, nullptr, nullptr), EINVAL);
    CHECK_FAILS(st_gen_destroy(nullptr), EINVAL);
}
