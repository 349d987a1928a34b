/* The limit on the total memory of bodies that st_http_read_all() holds. */
#include "client.h"

static char upload_data[MIB];

/* Requests whose body is in memory, and whose handlers wait for `release_cond`. */
static int held_count, peak_held_count;
static bool is_released;
static st_cond_t release_cond;

static int read_body(st_http_t http, void *)
{
    const char *body;
    const ssize_t size = st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT);

    if (size < 0)
        return -1;
    CHECK(memcmp(body, upload_data, (size_t)size) == 0 && body[size] == '\0');
    if (st_http_query(http, "hold")) {
        if (++held_count > peak_held_count)
            peak_held_count = held_count;
        while (!is_released)
            CHECK_EQ(st_cond_wait(release_cond), 0);
        held_count--;
    }
    return st_http_reply(http, 204, nullptr, nullptr, 0);
}

static void create_site(size_t memory_limit, st_utime_t stall_timeout)
{
    uint64_t seed = 1;

    for (size_t i = 0; i < sizeof upload_data; i++)
        upload_data[i] = (char)get_random_below(&seed, 256);
    release_cond = st_cond_new();
    site = st_site_new(&(struct st_http_limits){.stall_timeout = stall_timeout});
    CHECK_EQ(st_site_set_body_memory_limit(site, memory_limit), 0);
    add_route("POST", "/", read_body, nullptr);
    abort_client(connect_client()); /* starts the server */
}

static void release_handlers(void)
{
    is_released = true;
    st_cond_broadcast(release_cond);
}

static void wait_until_held(int expected_count)
{
    for (const int64_t start_time = get_monotonic_time(); held_count < expected_count;
         st_usleep(MILLISECOND))
        CHECK_OP(get_monotonic_time() - start_time, <, TEST_TIMEOUT_US);
}

struct upload {
    const char *target;
    size_t size;
    bool is_chunked;
};

/* Sends a struct upload in 32 KiB blocks, and returns the response's status. */
static void *run_upload(void *arg)
{
    const struct upload *const upload = arg;
    st_stream_t client = connect_client();
    char head[256];

    sprintf(head,
            upload->is_chunked ? POST("%s") CHUNKED "%zx\r\n"
                               : POST("%s") "Content-Length: %zu\r\n\r\n",
            upload->target, upload->size);
    send_text(client, head);
    for (size_t offset = 0, size; offset < upload->size; offset += size) {
        size = upload->size - offset < 32 * KIB ? upload->size - offset : 32 * KIB;
        CHECK_EQ(st_stream_write(client, upload_data + offset, size, TEST_TIMEOUT_US), size);
        st_usleep(0);
    }
    if (upload->is_chunked)
        send_text(client, "\r\n0\r\n\r\n");
    CHECK_OP(st_stream_read_until(client, head, sizeof head, "\r\n\r\n", TEST_TIMEOUT_US), >, 0);
    abort_client(client);
    return AS_POINTER(strtol(head + strlen("HTTP/1.1 "), nullptr, 10));
}

TEST(interleaved_uploads_all_complete_under_any_limit)
{
    static const size_t limits[] = {1, 300 * KIB, 4 * MIB};
    struct upload uploads[24];
    st_thread_t threads[COUNT(uploads)];
    uint64_t seed = 2;

    create_site(0, 0);
    for (int limit_index = 0; limit_index < COUNT(limits); limit_index++) {
        CHECK_EQ(st_site_set_body_memory_limit(site, limits[limit_index]), 0);
        for (int i = 0; i < COUNT(uploads); i++) {
            uploads[i] =
                (struct upload){"/", i < 4 ? MIB : 1 + get_random_below(&seed, MIB), i % 2};
            threads[i] = spawn(run_upload, &uploads[i]);
        }
        for (int i = 0; i < COUNT(uploads); i++)
            CHECK_EQ(join(threads[i]), 204);
    }
    stop_server();
}

TEST(large_bodies_wait_at_the_limit_while_small_ones_are_served)
{
    struct upload large_upload = {"/?hold", MIB, false};
    st_thread_t threads[24];

    create_site(16 * MIB, 0);
    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = spawn(run_upload, &large_upload);
    wait_until_held(7);
    for (int i = 0; i < 20; i++) {
        CHECK_EQ((intptr_t)run_upload(&(struct upload){"/", 100 * KIB, false}), 204);
        CHECK_EQ((intptr_t)run_upload(&(struct upload){"/", 10 * KIB, true}), 204);
    }
    CHECK_OP(peak_held_count, <=, 16 + 1);
    release_handlers();
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), 204);
    stop_server();
}

TEST(partial_uploads_can_finish_one_at_a_time_in_order_of_arrival)
{
    const size_t body_size = 64 * KIB, first_size = 20 * KIB;
    st_stream_t clients[60];

    create_site(MIB, 2 * TEST_TIMEOUT_US);
    for (int i = 0; i < COUNT(clients); i++) {
        clients[i] = send_text(connect_client(),
                               format_text(POST("/") "Content-Length: %zu\r\n\r\n", body_size));
        CHECK_EQ(st_stream_write(clients[i], upload_data, first_size, TEST_TIMEOUT_US), first_size);
    }
    CHECK_EQ((intptr_t)run_upload(&(struct upload){"/", 1, false}), 204);
    for (int i = COUNT(clients) - 1; i >= 0; i--, st_usleep(0))
        CHECK_OP(st_stream_write(clients[i], upload_data + first_size, body_size - first_size - 1,
                                 TEST_TIMEOUT_US),
                 >, 0);
    for (int i = 0; i < COUNT(clients); i++) {
        CHECK_EQ(st_stream_write(clients[i], upload_data + body_size - 1, 1, TEST_TIMEOUT_US), 1);
        CHECK(strstr(read_until(clients[i], "\r\n\r\n"), " 204 "));
        abort_client(clients[i]);
    }
    stop_server();
}

TEST(slow_uploads_that_declare_more_than_the_limit_do_not_block_a_fast_one)
{
    st_stream_t slow_clients[32];

    create_site(8 * MIB, 0);
    for (int i = 0; i < COUNT(slow_clients); i++)
        slow_clients[i] = send_text(
            connect_client(), format_text(POST("/") "Content-Length: 1000000\r\n\r\n%020000d", 0));
    CHECK_EQ((intptr_t)run_upload(&(struct upload){"/", MIB, false}), 204);
    for (int i = 0; i < COUNT(slow_clients); i++)
        abort_client(slow_clients[i]);
    stop_server();
}

TEST(memory_returns_to_the_system)
{
    struct upload upload = {"/?hold", MIB, false};
    st_thread_t threads[64];

    create_site(0, 0);

    const long initial_size = get_resident_size();

    for (int i = 0; i < COUNT(threads); i++)
        threads[i] = spawn(run_upload, &upload);
    wait_until_held(COUNT(threads));
    release_handlers();
    for (int i = 0; i < COUNT(threads); i++)
        CHECK_EQ(join(threads[i]), 204);
    stop_server();
    if (!is_instrumented())
        CHECK_OP(get_resident_size() - initial_size, <, 20 * MIB);
}

static int interrupt_and_resume_read(st_http_t http, void *)
{
    const char *body;

    CHECK_FAILS(st_http_read_all(http, &body, 20 * MILLISECOND), ETIME);
    st_thread_interrupt(st_thread_self());
    CHECK_FAILS(st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT), EINTR);
    release_handlers();
    return read_body(http, nullptr);
}

TEST(a_wait_for_memory_can_time_out_or_be_interrupted_and_then_resume)
{
    create_site(1, 0);
    add_route("POST", "/resume", interrupt_and_resume_read, nullptr);

    st_thread_t holding_thread = spawn(run_upload, &(struct upload){"/?hold", 30 * KIB, false});

    wait_until_held(1);
    CHECK_EQ((intptr_t)run_upload(&(struct upload){"/resume", 30 * KIB, false}), 204);
    CHECK_EQ(join(holding_thread), 204);
    stop_server();
}

TEST(a_queue_that_does_not_advance_gives_503)
{
    create_site(1, 200 * MILLISECOND);

    st_thread_t holding_thread = spawn(run_upload, &(struct upload){"/?hold", 30 * KIB, false});

    wait_until_held(1);
    CHECK_EQ((intptr_t)run_upload(&(struct upload){"/", 30 * KIB, false}), 503);
    release_handlers();
    CHECK_EQ(join(holding_thread), 204);
    stop_server();
}
