// The benchmark of yield.c, on Boost.Fiber.
#include "../bench.h"

#include <boost/fiber/fiber.hpp>
#include <boost/fiber/operations.hpp>
#include <boost/fiber/pooled_fixedsize_stack.hpp>
#include <climits>

static long fiber_count, yield_count;

[[gnu::noinline]] static void yield_times(long count)
{
    for (; count > 0; count--) {
        yield_count++;
        boost::this_fiber::yield();
    }
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2);
    fiber_count = bench_parse_count(argv[1]);

    // The odd size staggers the stacks across the cache, which the default allocator does not.
    boost::fibers::pooled_fixedsize_stack stacks(128 * 1024 + 256);
    for (long i = 1; i < fiber_count; i++)
        boost::fibers::fiber(std::allocator_arg, stacks, yield_times, LONG_MAX).detach();

    bench_report(bench_time([] {
        yield_count = 0;
        yield_times(20000 / fiber_count + 1);
        return yield_count;
    }));
}
