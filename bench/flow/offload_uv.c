/* The offload benchmark of flow.c, on libuv's uv_queue_work(). */
#include "../bench.h"

#include <stdlib.h>
#include <uv.h>

static long in_flight, jobs_left;
static uv_work_t *requests;

static void set_flag(uv_work_t *request)
{
    request->data = request;
}

static void on_done(uv_work_t *request, int status);

static void submit(uv_work_t *request)
{
    request->data = nullptr;
    if (jobs_left-- > 0)
        REQUIRE(uv_queue_work(uv_default_loop(), request, set_flag, on_done) == 0);
}

static void on_done(uv_work_t *request, int status)
{
    REQUIRE(status == 0 && request->data);
    submit(request);
}

static long run_offload_batch(void)
{
    const long jobs = jobs_left = 100 * in_flight;

    for (long i = 0; i < in_flight; i++)
        submit(&requests[i]);
    REQUIRE(uv_run(uv_default_loop(), UV_RUN_DEFAULT) == 0);
    return jobs;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2);
    in_flight = bench_parse_count(argv[1]);
    REQUIRE(requests = calloc((size_t)in_flight, sizeof *requests));
    bench_report(bench_time(run_offload_batch));
}
