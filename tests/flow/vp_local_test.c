/* The sentinels that replace an object's VP: each is recognized only as itself. */
#include "channel.h"
#include "flow.h"

TEST(a_closed_object_gives_ebadf_and_is_reused)
{
    static struct st__closed_list closed_list;
    struct st__local *const object = st__local_new_reusable(&closed_list, sizeof *object);

    OK(st__local_check(object));
    st__local_recycle(&closed_list, object);
    CHECK(object->vp != ST__SHARED && !st__is_orphaned(object));
    CHECK_FAILS(st__local_check(object), EBADF);
    CHECK_FAILS(st__local_check_destroy(object), EBADF);
    CHECK(st__local_new_reusable(&closed_list, sizeof *object) == object);
    OK(st__local_check(object));
    st__local_free(object);
}

TEST(st_destroy_orphans_a_local_channel_but_not_a_shared_one)
{
    st_chan_t local = st_chan_new(0, 1, 0), shared = st_chan_new(0, 1, ST_CHAN_SHARED);

    st_destroy();
    for (int i = 0; i < 2; i++) { /* without a VP, and then with a new one */
        CHECK(st__is_orphaned(local) && !st__is_shared(local));
        CHECK_FAILS(st_chan_send(local, nullptr, ST_UTIME_NO_WAIT), EPERM);
        CHECK(st__is_shared(shared) && !st__is_orphaned(shared));
        CHECK_FAILS(st__local_check_destroy(shared), EPERM);
        OK(st_chan_send(shared, nullptr, ST_UTIME_NO_WAIT));
        OK(st_chan_recv(shared, nullptr, ST_UTIME_NO_WAIT));
        OK(st_init());
    }
    OK(st_chan_destroy(local));
    OK(st_chan_destroy(shared));
}

static void *return_resource(void *resource, st_utime_t)
{
    return resource;
}

static void wait_for_latch(void *latch)
{
    OK(st_latch_wait(latch, ST_UTIME_NO_TIMEOUT));
}

static int destroy_pool(void *pool)
{
    return st_pool_destroy(pool);
}

static void *expect_destroy_to_give_eperm(void *pool)
{
    CHECK_FAILS(st_pool_destroy(pool), EPERM);
    return nullptr;
}

TEST(a_pool_is_not_an_orphan_while_st_pool_destroy_blocks)
{
    st_latch_t latch = st_latch_new(nullptr, 1);
    st_pool_t pool = st_pool_new(1, return_resource, wait_for_latch, latch);

    OK(st_pool_give(pool, st_pool_take(pool, ST_UTIME_NO_WAIT)));

    st_group_t group = start_group(destroy_pool, pool);

    CHECK_FAILS(st_pool_destroy(pool), EBUSY);
    CHECK_NULL(st_pool_take(pool, ST_UTIME_NO_WAIT), EPERM);
    CHECK_FAILS(st_pool_give(pool, latch), EPERM);
    run_on_os_thread(expect_destroy_to_give_eperm, pool);
    OK(st_latch_arrive(latch));
    join_group(group);
    OK(st_latch_destroy(latch));
}
