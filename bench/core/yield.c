/* The cost of a yield among a given number of threads. */
#include "../bench.h"

#include <limits.h>
#include <st.h>

constexpr long BATCH_SIZE = 20'000;

static long thread_count, yield_count;

[[gnu::noinline]] static void yield_times(long count)
{
    while (count-- > 0) {
        yield_count++;
        st_thread_yield();
    }
}

static void *yield_forever(void *)
{
    yield_times(LONG_MAX);
    return nullptr;
}

static long run_yield_batch(void)
{
    const long round_count = BATCH_SIZE / thread_count + 1;

    yield_count = 0;
    yield_times(round_count);
    REQUIRE(yield_count == round_count * thread_count);
    return yield_count;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2 && st_init() == 0);
    thread_count = bench_parse_count(argv[1]);
    for (long i = 1; i < thread_count; i++)
        REQUIRE(st_thread_create(yield_forever, nullptr, 0, 0));
    bench_report(bench_time(run_yield_batch));
}
