/* The workload of timers.h on libuv, whose cached time is updated before each timer starts. */
#include "timers.h"

#include <unistd.h>
#include <uv.h>

struct timer {
    uv_timer_t handle;
    double deadline;
};

static void on_timer(uv_timer_t *handle);

static void start_timer(struct timer *timer)
{
    uv_update_time(timer->handle.loop);
    uv_timer_start(&timer->handle, on_timer, get_next_duration(&timer->deadline), 0);
}

static void on_timer(uv_timer_t *handle)
{
    record_expiry(((struct timer *)handle)->deadline);
    start_timer((struct timer *)handle);
}

static void get_read_buffer(uv_handle_t *, size_t, uv_buf_t *buffer)
{
    static char bytes[16];

    *buffer = uv_buf_init(bytes, sizeof bytes);
}

static void echo_byte(uv_stream_t *end, ssize_t size, const uv_buf_t *buffer)
{
    REQUIRE(size == 1 && uv_try_write(end, &(uv_buf_t){.base = buffer->base, .len = 1}, 1) == 1);
}

int main(int argc, char **argv)
{
    static uv_pipe_t pairs[SOCKET_PAIR_COUNT][2];
    static struct timer timers[TIMER_COUNT];
    uv_loop_t *const loop = uv_default_loop();

    REQUIRE(argc == 2);
    permille = bench_parse_count(argv[1]);
    for (int i = 0, ends[2]; i < SOCKET_PAIR_COUNT; i++) {
        REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && write(ends[0], "", 1) == 1);
        for (int end = 0; end < 2; end++) {
            uv_pipe_init(loop, &pairs[i][end], 0);
            REQUIRE(uv_pipe_open(&pairs[i][end], ends[end]) == 0);
            uv_read_start((uv_stream_t *)&pairs[i][end], get_read_buffer, echo_byte);
        }
    }
    for (int i = 0; i < TIMER_COUNT; i++) {
        uv_timer_init(loop, &timers[i].handle);
        start_timer(&timers[i]);
    }
    return uv_run(loop, UV_RUN_DEFAULT);
}
