/* Thread-specific data. */
#include "../support.h"

#include <pthread.h>

static int key;

static void trace_value(void *letter)
{
    trace_letter(letter);
}

static int create_key(void (*destructor)(void *value))
{
    int created = -1;

    CHECK_EQ(st_key_create(&created, destructor), 0);
    CHECK_OP(created, >=, 0);
    return created;
}

static void *set_value_and_yield(void *value)
{
    CHECK(st_thread_getspecific(key) == nullptr);
    CHECK_EQ(st_thread_setspecific(key, value), 0);
    st_thread_yield();
    return st_thread_getspecific(key);
}

TEST(each_thread_has_its_own_value_which_starts_as_null)
{
    key = create_key(nullptr);
    CHECK_EQ(st_thread_setspecific(key, AS_POINTER('m')), 0);
    for (int round = 0; round < 2; round++) {
        st_thread_t a = spawn(set_value_and_yield, AS_POINTER('a')),
                    b = spawn(set_value_and_yield, AS_POINTER('b'));

        CHECK_EQ(join(a), 'a');
        CHECK_EQ(join(b), 'b');
    }
    CHECK_EQ(st_thread_getspecific(key), 'm');
}

TEST(the_destructor_gets_each_value_that_is_replaced_by_another)
{
    key = create_key(trace_value);
    for (const char *value = "aab"; *value; value++)
        CHECK_EQ(st_thread_setspecific(key, AS_POINTER(*value)), 0);
    CHECK_TRACE("a");
    CHECK_EQ(st_thread_setspecific(key, nullptr), 0);
    CHECK_EQ(st_thread_setspecific(key, AS_POINTER('c')), 0);
    CHECK_TRACE("b");
}

TEST(destructors_run_at_exit_not_at_the_join)
{
    key = create_key(trace_value);
    st_thread_t thread = spawn_and_run(set_value_and_yield, AS_POINTER('a'));
    st_thread_yield();
    CHECK_TRACE("a");
    join(thread);
    join(spawn(set_value_and_yield, nullptr));
    CHECK_TRACE("");
}

static void sleep_then_trace(void *letter)
{
    CHECK_EQ(st_usleep(MILLISECOND), 0);
    trace_letter(letter);
}

TEST(a_destructor_may_block_and_the_join_waits_for_it)
{
    key = create_key(sleep_then_trace);
    CHECK_EQ(join(spawn(set_value_and_yield, AS_POINTER('a'))), 'a');
    CHECK_TRACE("a");
}

static int last_key;

static void move_to_last_key(void *value)
{
    CHECK_EQ(st_thread_setspecific(last_key, value), 0);
}

TEST(a_destructor_may_set_a_later_key)
{
    key = create_key(move_to_last_key);
    for (int i = 1; i < st_key_getlimit(); i++)
        last_key = create_key(trace_value);
    join(spawn(set_value_and_yield, AS_POINTER('a')));
    CHECK_TRACE("a");
}

TEST(setspecific2_replaces_another_threads_value)
{
    key = create_key(trace_value);
    st_thread_t thread = spawn_and_run(set_value_and_yield, AS_POINTER('a'));

    CHECK_EQ(st_thread_setspecific2(thread, key, AS_POINTER('b')), 0);
    CHECK_TRACE("a");
    CHECK(st_thread_getspecific(key) == nullptr);
    CHECK_EQ(join(thread), 'b');
    CHECK_TRACE("b");
}

TEST(setspecific2_reaches_a_thread_that_has_not_started)
{
    key = create_key(trace_value);
    st_thread_t thread = spawn(trace_letter, AS_POINTER('a'));

    CHECK_EQ(st_thread_setspecific2(thread, key, AS_POINTER('b')), 0);
    join(thread);
    CHECK_TRACE("ab");
}

TEST(a_key_that_was_never_created_is_invalid)
{
    const int invalid[] = {-1, create_key(nullptr) + 1, st_key_getlimit(), INT32_MAX, INT32_MIN};

    for (int i = 0; i < COUNT(invalid); i++) {
        CHECK_FAILS(st_thread_setspecific(invalid[i], &key), EINVAL);
        CHECK_FAILS(st_thread_setspecific2(st_thread_self(), invalid[i], &key), EINVAL);
        CHECK(st_thread_getspecific(invalid[i]) == nullptr);
    }
}

static void *create_all_keys(void *)
{
    intptr_t key_count = 0;

    for (int created; st_key_create(&created, nullptr) == 0;)
        key_count++;
    CHECK_EQ(errno, EAGAIN);
    return AS_POINTER(key_count);
}

BARE_TEST(racing_os_threads_share_exactly_the_limit_of_keys)
{
    pthread_t os_thread;
    void *other_count;

    CHECK_OP(st_key_getlimit(), >=, 16);
    CHECK_EQ(pthread_create(&os_thread, nullptr, create_all_keys, nullptr), 0);
    const intptr_t own_count = (intptr_t)create_all_keys(nullptr);
    CHECK_EQ(pthread_join(os_thread, &other_count), 0);
    CHECK_EQ(own_count + (intptr_t)other_count, st_key_getlimit());

    CHECK_EQ(st_init(), 0);
    for (int i = 0; i < st_key_getlimit(); i++)
        CHECK_EQ(st_thread_setspecific(i, AS_POINTER(i + 1)), 0);
    for (int i = 0; i < st_key_getlimit(); i++)
        CHECK_EQ(st_thread_getspecific(i), i + 1);
}

static void *use_key_on_own_vp(void *value)
{
    CHECK_EQ(st_init(), 0);
    CHECK_EQ(join(spawn(set_value_and_yield, value)), value);
    st_destroy();
    return nullptr;
}

BARE_TEST(a_key_made_before_init_serves_every_vp)
{
    key = create_key(trace_value);
    run_on_os_thread(use_key_on_own_vp, AS_POINTER('a'));
    use_key_on_own_vp(AS_POINTER('b'));
    use_key_on_own_vp(AS_POINTER('c'));
    CHECK_TRACE("abc");
}

TEST(threads_destroyed_with_their_vp_run_no_destructors)
{
    key = create_key(trace_value);
    spawn_and_run(set_value_and_yield, AS_POINTER('a'));
    st_destroy();
    CHECK_TRACE("");
}

static void set_once_more(void *value)
{
    trace_value(value);
    if (value == AS_POINTER('a'))
        CHECK_EQ(st_thread_setspecific(key, AS_POINTER('b')), 0);
}

TEST(a_value_that_a_destructor_sets_is_destroyed_too)
{
    key = create_key(set_once_more);
    join(spawn(set_value_and_yield, AS_POINTER('a')));
    CHECK_TRACE("ab");
}

static void trace_and_yield(void *value)
{
    trace_value(value);
    CHECK_EQ(st_usleep(0), 0);
}

TEST(a_value_cannot_be_set_in_a_thread_that_has_exited_or_exits_during_the_call)
{
    st_thread_t thread = spawn(return_argument, nullptr);

    key = create_key(trace_and_yield);
    CHECK_EQ(st_thread_setspecific2(thread, key, AS_POINTER('a')), 0);
    CHECK_FAILS(st_thread_setspecific2(thread, key, AS_POINTER('b')), EINVAL);
    CHECK_FAILS(st_thread_setspecific2(thread, key, AS_POINTER('c')), EINVAL);
    join(thread);
    CHECK_TRACE("a");
}
