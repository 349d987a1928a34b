// The generator benchmark of flow.c, on Boost.Context.
#include "../bench.h"

#include <boost/context/fiber.hpp>

using boost::context::fiber;

int main()
{
    static long number;
    static fiber generator([](fiber &&resumer) {
        for (;;) {
            number++;
            resumer = std::move(resumer).resume();
        }
        return std::move(resumer);
    });

    bench_report(bench_time([] {
        const long batch = 20000;

        number = 0;
        for (long i = 0; i < batch; i++)
            generator = std::move(generator).resume();
        REQUIRE(number == batch);
        return batch;
    }));
}
