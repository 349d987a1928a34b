/* Offloading: the thread pool, its queues, cancellation, fork and VP teardown. */
#include "flow.h"

#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/prctl.h>

static sem_t job_semaphore;
static atomic_int started_count, finished_count, release_count;

[[gnu::constructor]] static void init_job_semaphore(void)
{
    OK(sem_init(&job_semaphore, 0, 0));
}

static void unblock_jobs(int job_count)
{
    while (job_count-- > 0)
        OK(sem_post(&job_semaphore));
}

static void wait_for_count(const atomic_int *counter, int count)
{
    while (*counter < count)
        OK(st_usleep(200));
}

static void block_on_semaphore(void *)
{
    started_count++;
    OK(sem_wait(&job_semaphore));
    finished_count++;
}

static void release_argument(void *arg)
{
    free(arg);
    release_count++;
}

static int offload_borrowing(void *unused)
{
    return st_offload(nullptr, block_on_semaphore, unused, nullptr, ST_UTIME_NO_TIMEOUT);
}

static int offload_owning(void *)
{
    return st_offload(nullptr, block_on_semaphore, malloc(1), release_argument,
                      ST_UTIME_NO_TIMEOUT);
}

static void inspect_worker(void *ran)
{
    sigset_t blocked;

    OK(pthread_sigmask(SIG_BLOCK, nullptr, &blocked));
    CHECK(sigismember(&blocked, SIGTERM) && !sigismember(&blocked, SIGSEGV));
    CHECK(!st_thread_self());
    increment_counter(ran);
    errno = EDOM;
}

TEST(a_job_runs_on_a_worker_and_returns_its_errno)
{
    sigset_t blocked;
    int ran = 0;

    OK(st_offload(nullptr, inspect_worker, &ran, release_argument, ST_UTIME_NO_TIMEOUT));
    CHECK_EQ(errno, EDOM);
    CHECK_EQ(ran, 1);
    CHECK_EQ(release_count, 0);
    OK(pthread_sigmask(SIG_BLOCK, nullptr, &blocked));
    CHECK(!sigismember(&blocked, SIGTERM));
}

TEST(jobs_block_concurrently_up_to_the_limit)
{
    st_group_t group = new_group();

    CHECK_EQ(st_offload_limit(5), 64);
    for (int i = 0; i < 8; i++)
        spawn_task(group, offload_borrowing, nullptr);
    wait_for_count(&started_count, 5);
    OK(st_usleep(5000));
    CHECK_EQ(started_count, 5);
    CHECK_EQ(st_offload_limit(8), 5);
    wait_for_count(&started_count, 8);
    unblock_jobs(8);
    OK(st_group_wait(group, ST_UTIME_NO_TIMEOUT));

    CHECK_EQ(st_offload_limit(1), 8);
    spawn_task(group, offload_borrowing, nullptr);
    spawn_task(group, offload_borrowing, nullptr);
    wait_for_count(&started_count, 9);
    OK(st_usleep(5000));
    CHECK_EQ(started_count, 9);
    unblock_jobs(2);
    join_group(group);
}

static int run_blocking_job(void *queue)
{
    return st_offload(queue, block_on_semaphore, nullptr, nullptr, ST_UTIME_NO_TIMEOUT);
}

static void do_nothing(void *)
{
}

static void check_queue_runs(const char *queue)
{
    OK(st_offload(queue, do_nothing, nullptr, nullptr, TEST_TIMEOUT_US));
}

TEST(saturated_queues_do_not_starve_another_queue)
{
    static char *const queues[] = {nullptr, "lookup", "files", "reports", "thumbnails"};
    constexpr int JOB_COUNT = 70;
    st_group_t group = new_group();

    for (int i = 0; i < COUNT(queues); i++) {
        for (int j = 0; j < JOB_COUNT; j++)
            spawn_task(group, run_blocking_job, queues[i]);
        wait_for_count(&started_count, 64 + 4 * i);
        for (int j = i + 1; j < COUNT(queues); j++)
            check_queue_runs(queues[j]);
        check_queue_runs("unused");
        CHECK_EQ(started_count, 64 + 4 * i);
    }
    unblock_jobs(COUNT(queues) * JOB_COUNT);
    join_group(group);
}

TEST(many_queue_names_get_bounded_threads_and_builtin_queues_still_run)
{
    static char names[300][24];
    st_group_t group = new_group();

    for (int i = 0; i < COUNT(names); i++) {
        snprintf(names[i], sizeof names[i], "user-%d", i);
        spawn_task(group, run_blocking_job, names[i]);
    }
    wait_for_count(&started_count, 256);
    check_queue_runs(nullptr);
    check_queue_runs("files");
    check_queue_runs("lookup");
    CHECK_EQ(started_count, 256);
    unblock_jobs(COUNT(names));
    join_group(group);
}

static void trace_name(void *name)
{
    append_trace(*(char *)name);
}

static int offload_to_queue(void *name)
{
    char copy[] = {*(char *)name, '\0'};

    return st_offload(copy, trace_name, name, nullptr, ST_UTIME_NO_TIMEOUT);
}

TEST(queues_are_served_round_robin)
{
    st_offload_limit(1);

    st_group_t group = start_group(offload_borrowing, nullptr);

    wait_for_count(&started_count, 1);
    for (char *name = "aaaaabbc"; *name; name++)
        spawn_task(group, offload_to_queue, name);
    st_thread_yield();
    unblock_jobs(1);
    join_group(group);
    CHECK_TRACE("abcabaaa");
}

TEST(a_job_that_has_not_started_is_withdrawn)
{
    st_offload_limit(1);

    st_group_t group = start_group(offload_borrowing, nullptr);

    wait_for_count(&started_count, 1);
    CHECK_FAILS(st_offload("q", block_on_semaphore, nullptr, nullptr, 100), ETIME);
    CHECK_FAILS(st_offload("q", block_on_semaphore, malloc(1), release_argument, 100), ETIME);
    CHECK_EQ(release_count, 1);
    unblock_jobs(1);
    join_group(group);
    st_thread_interrupt(st_thread_self());
    CHECK_FAILS(offload_owning(nullptr), EINTR);
    CHECK_EQ(release_count, 2);
    CHECK_EQ(started_count, 1);
}

static int offload_and_expect_pending_interrupt(void *self)
{
    *(st_thread_t *)self = st_thread_self();
    OK(offload_borrowing(nullptr));
    CHECK_EQ(finished_count, 1);
    CHECK_FAILS(sleep_forever(nullptr), EINTR);
    return 0;
}

TEST(a_job_that_borrows_is_waited_for)
{
    st_thread_t thread;
    st_group_t group = start_group(offload_and_expect_pending_interrupt, &thread);

    wait_for_count(&started_count, 1);
    st_thread_interrupt(thread);
    OK(st_usleep(1000));
    unblock_jobs(1);
    join_group(group);

    group = start_group(offload_borrowing, nullptr);
    wait_for_count(&started_count, 2);
    OK(st_group_cancel(group));
    OK(st_usleep(1000));
    unblock_jobs(1);
    join_group(group);
    CHECK_EQ(finished_count, 2);
}

TEST(a_job_that_owns_is_abandoned_and_released_when_it_ends)
{
    st_group_t group = start_group(offload_owning, nullptr);

    wait_for_count(&started_count, 1);
    OK(st_group_cancel(group));
    join_failed_group(group, ECANCELED);
    CHECK_EQ(release_count, 0);
    unblock_jobs(1);
    wait_for_count(&release_count, 1);
}

static void write_late(void *target)
{
    started_count++;
    usleep(20000);
    *(int *)target = 1;
    finished_count++;
}

static int offload_with_stack_argument(void *unused)
{
    int target = unused != nullptr;

    return st_offload(nullptr, write_late, &target, nullptr, ST_UTIME_NO_TIMEOUT);
}

TEST(destroying_the_vp_waits_only_for_jobs_that_borrow)
{
    st_offload_limit(2);

    st_group_t group = start_group(offload_owning, nullptr);

    spawn_task(group, offload_with_stack_argument, nullptr);
    wait_for_count(&started_count, 2);
    spawn_task(group, offload_owning, nullptr);
    st_thread_yield();
    st_destroy();
    CHECK_EQ(finished_count, 1);
    OK(st_group_destroy(group));
    unblock_jobs(3);
    OK(st_init());
    wait_for_count(&release_count, 2);
    OK(offload_borrowing(nullptr));
}

TEST(after_a_fork_jobs_in_flight_fail_and_the_pool_works)
{
    st_offload_limit(1);

    st_group_t running = start_group(offload_borrowing, nullptr),
               queued = start_group(offload_owning, nullptr);
    int ran = 0;

    wait_for_count(&started_count, 1);

    const pid_t child = fork();

    if (child == 0) {
        join_failed_group(running, ECANCELED);
        join_failed_group(queued, ECANCELED);
        CHECK_EQ(release_count, 1);
        /* ThreadSanitizer and qemu-user cannot start a thread in the child of several. */
        if (!is_instrumented())
            OK(st_offload(nullptr, inspect_worker, &ran, nullptr, ST_UTIME_NO_TIMEOUT));
        _exit(EXIT_SUCCESS);
    }
    OK(wait_for_child(child));
    OK(st_group_cancel(queued));
    join_failed_group(queued, ECANCELED);
    unblock_jobs(1);
    join_group(running);
}

static atomic_int slow_to_start, workers_started;

/* Interposes libc's function, which is the first that a worker calls. */
int pthread_setname_np(pthread_t thread, const char *name) /* NOLINT(readability-inconsistent-*) */
{
    CHECK(pthread_equal(thread, pthread_self()));
    if (slow_to_start)
        usleep(20000);
    workers_started++;
    return prctl(PR_SET_NAME, name);
}

static void check_that_a_worker_had_started(void)
{
    CHECK_OP(workers_started, >, 0);
}

TEST(a_fork_waits_for_a_worker_that_is_starting)
{
    slow_to_start = true;

    st_group_t group = start_group(offload_borrowing, nullptr);
    const struct child_result child_result = run_in_child(check_that_a_worker_had_started);

    CHECK_EXIT_STATUS(child_result, EXIT_SUCCESS);
    unblock_jobs(1);
    join_group(group);
}

BARE_TEST(bad_calls_are_refused_and_still_release)
{
    CHECK_FAILS(offload_owning(nullptr), EPERM);
    OK(st_init());
    CHECK_FAILS(st_offload(nullptr, nullptr, malloc(1), release_argument, ST_UTIME_NO_TIMEOUT),
                EINVAL);
    CHECK_EQ(release_count, 2);
    CHECK_FAILS(st_offload_limit(0), EINVAL);
}
