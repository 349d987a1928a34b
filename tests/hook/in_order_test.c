/* examples/in_order.h, the job runner of the client examples. */
#include "../support.h"

#undef SECOND /* the examples have their own */
#include "../../examples/in_order.h"

#include <sys/resource.h>

enum { JOB_COUNT = 100 }; /* more than a new VP has stacks for */

static bool return_success(char **, FILE *)
{
    return true;
}

static void run_without_address_space(void)
{
    static char *arguments[JOB_COUNT];

    CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){0, 0}), 0);
    exit(run_in_order(return_success, arguments, JOB_COUNT, 1, JOB_COUNT));
}

TEST(a_job_that_cannot_start_is_reported)
{
    if (is_instrumented())
        test_skip("needs a limit on address space");

    const struct child_result child_result = run_in_child(run_without_address_space);

    CHECK_EXIT_STATUS(child_result, EXIT_FAILURE);
    CHECK(strstr(child_result.errors, "cannot start a job: Cannot allocate memory"));
}
