/*
 * The thread pool. While a job is queued and the limit allows, one worker is searching: it has no
 * job and will check the queues. So a submit seldom takes the lock or makes a system call. A
 * searching worker that takes a job activates another, so a job that blocks delays no other.
 */
#include "thread_pool.h"

#include "lock.h"
#include "spin.h"

#include <pthread.h>
#include <stdlib.h>

/* How long an idle worker spins: about the time that a VP takes to submit its next job. */
constexpr st_utime_t SPIN_TIMEOUT_US = 50;
/* How long a worker sleeps before it exits. This makes the cost of restarting it negligible. */
constexpr st_utime_t IDLE_TIMEOUT_US = 5'000'000;
/*
 * While the queues have jobs, new submissions are moved into them in batches at this interval.
 */
constexpr st_utime_t ENQUEUE_INTERVAL_US = 20;
/* While jobs start at shorter intervals than this, another worker would only add contention. */
constexpr st_utime_t FAST_JOB_INTERVAL_US = 2;
/* The searching worker then sleeps on standby, and measures the rate again at this interval. */
constexpr st_utime_t STANDBY_INTERVAL_US = 200;
/* About the time that an OS thread takes to start. */
constexpr st_utime_t THREAD_START_TIME_US = 50;

struct worker {
    struct st__link link; /* in `pool.sleeping_workers` */
    atomic_int is_activated;
};

/* A sample of `pool.started_job_count`. */
struct progress {
    size_t started_job_count;
    st_utime_t time;
};

static struct {
    alignas(ST__CACHE_LINE_PAIR_SIZE) struct st__lock lock; /* also protects the job queues */
    bool has_spinning_worker; /* a worker spins, waiting for submissions */
    size_t started_job_count; /* never reset */
    st_utime_t last_enqueue_time;
    struct progress activation_progress;
    uint64_t standby_count; /* calls of wait_on_standby(), which it numbers from 1 */
    uint64_t standby_id;    /* the number of the call in progress, or 0 */
    struct st__link sleeping_workers;
    int worker_count;
    int starting_count; /* workers that have yet to take the lock for the first time */
    int running_count;  /* workers that have a job, or are spinning after one */

    /*
     * Written under the lock, but read without it. A submitter pushes a job and then reads this; a
     * searching worker clears this and then checks for jobs. Both are sequentially consistent, so
     * at least one sees the other's write.
     */
    alignas(ST__CACHE_LINE_PAIR_SIZE) atomic_int has_searching_worker;
} pool = {.sleeping_workers = {&pool.sleeping_workers, &pool.sleeping_workers}};

static struct progress sample_progress(void)
{
    return (struct progress){pool.started_job_count, st__get_monotonic_time()};
}

/* ---- Activating a worker. These need the lock. ---- */

static void *worker_main(void *unused);

static int start_worker(void)
{
    pthread_t thread;

    if (st__os_thread_start(&thread, worker_main) < 0)
        return -1;
    pthread_detach(thread);
    pool.worker_count++;
    pool.starting_count++;
    return 0;
}

/* Makes a worker search if a job needs one and the limit allows. Returns any futex to wake. */
static atomic_int *activate_worker(void)
{
    if (pool.has_searching_worker || !(st__jobs_has_runnable() || st__jobs_has_submissions()))
        return nullptr;
    if (st__list_is_empty(&pool.sleeping_workers) &&
        (pool.worker_count >= st__jobs_get_worker_limit() || start_worker() < 0))
        return nullptr;
    pool.has_searching_worker = true;
    pool.activation_progress = sample_progress();
    if (st__list_is_empty(&pool.sleeping_workers))
        return nullptr;

    struct worker *const latest = ST__CONTAINER_OF(pool.sleeping_workers.prev, struct worker, link);

    st__list_remove(&latest->link);
    latest->is_activated = true;
    return &latest->is_activated;
}

/* The worker may have left its wait by the time of the wake; a spurious futex wake is harmless. */
static void unlock_and_wake(atomic_int *futex)
{
    st__unlock(&pool.lock);
    if (futex)
        st__futex_wake(futex);
}

/* ---- A worker. Each step begins and ends with the lock held. ---- */

static void run_next_job(void)
{
    struct st__job *const job = st__jobs_dequeue();
    struct st__inbox *const inbox = job->inbox;
    struct st__job_queue *const queue = job->queue;

    pool.started_job_count++;
    atomic_store_explicit(&job->state, ST__JOB_STARTED, memory_order_relaxed);
    st__inbox_ref(inbox);
    unlock_and_wake(activate_worker());

    errno = 0;
    job->run(job->arg);
    job->error = errno;
    if (atomic_exchange(&job->state, ST__JOB_DONE) == ST__JOB_STARTED) {
        st__inbox_post(inbox, &job->post);
    } else {
        st__sanitize_acquire(job);
        job->release(job->arg);
        free(job);
    }
    st__inbox_unref(inbox);
    st__lock(&pool.lock);
    st__jobs_finish(queue);
}

static bool has_submissions(void *)
{
    return st__jobs_has_submissions();
}

/* Spins for up to SPIN_TIMEOUT_US, as the searching worker if there is none. */
static void spin_for_job(void)
{
    const bool is_searching = !pool.has_searching_worker;

    pool.has_spinning_worker = true;
    if (is_searching)
        pool.has_searching_worker = true;
    st__unlock(&pool.lock);
    st__spin_until(has_submissions, nullptr, SPIN_TIMEOUT_US);
    st__lock(&pool.lock);
    if (is_searching)
        pool.has_searching_worker = false;
    pool.has_spinning_worker = false;
}

static void end_search(void)
{
    pool.standby_id = 0;
    pool.has_searching_worker = false;
}

static bool find_job(void)
{
    if (!st__jobs_has_runnable() && !pool.has_spinning_worker)
        spin_for_job();

    const st_utime_t now = st__get_monotonic_time();

    if (!st__jobs_has_runnable() || now - pool.last_enqueue_time >= ENQUEUE_INTERVAL_US) {
        st__jobs_enqueue_submissions();
        pool.last_enqueue_time = now;
    }
    /*
     * The queues are empty. Clear `has_searching_worker` so that the next submit wakes a worker
     * instead of waiting up to STANDBY_INTERVAL_US.
     */
    if (!st__jobs_has_runnable() && pool.standby_id != 0) {
        end_search();
        st__jobs_enqueue_submissions();
    }
    return st__jobs_has_runnable();
}

static bool is_job_rate_high(struct progress *previous)
{
    const struct progress now = sample_progress();
    const bool is_high =
        (now.started_job_count - previous->started_job_count) * FAST_JOB_INTERVAL_US >
        now.time - previous->time;

    *previous = now;
    return is_high;
}

/*
 * The searching worker sleeps while the others start jobs at a high rate, or until one of them
 * calls end_search().
 */
static void wait_on_standby(void)
{
    struct progress previous = pool.activation_progress;
    const uint64_t id = ++pool.standby_count;

    pool.standby_id = id;
    while (pool.standby_id == id && pool.running_count > 0 && is_job_rate_high(&previous)) {
        st__unlock(&pool.lock);
        st__sleep_os_thread(STANDBY_INTERVAL_US);
        st__lock(&pool.lock);
    }
    if (pool.standby_id == id)
        end_search();
}

/* Returns false if the worker was not activated within IDLE_TIMEOUT_US. */
static bool sleep_until_activated(void)
{
    const st_utime_t deadline = st__get_monotonic_time() + IDLE_TIMEOUT_US;
    struct worker self = {.is_activated = false};

    st__list_append(&pool.sleeping_workers, &self.link);
    st__unlock(&pool.lock);
    for (st_utime_t now; !self.is_activated && (now = st__get_monotonic_time()) < deadline;)
        st__futex_wait(&self.is_activated, false, deadline - now);
    st__lock(&pool.lock);
    if (!self.is_activated)
        st__list_remove(&self.link);
    return self.is_activated;
}

static bool is_over_limit(void)
{
    return pool.worker_count > st__jobs_get_worker_limit();
}

static void *worker_main(void *unused)
{
    pthread_setname_np(pthread_self(), "st-offload");
    st__lock(&pool.lock);
    pool.starting_count--;
    do {
        wait_on_standby();
        pool.running_count++;
        while (find_job() && !is_over_limit())
            run_next_job();
        pool.running_count--;
    } while (!is_over_limit() && sleep_until_activated());
    pool.worker_count--;
    unlock_and_wake(activate_worker());
    return unused;
}

/* ---- The pool's callers ---- */

int st__job_submit(struct st__job *job)
{
    st__jobs_push_submission(job);
    if (pool.has_searching_worker)
        return 0;
    st__lock(&pool.lock);

    atomic_int *const futex = activate_worker();
    const bool has_no_workers = pool.worker_count == 0;

    unlock_and_wake(futex);
    return has_no_workers && st__job_withdraw(job) ? st__fail(EAGAIN) : 0;
}

bool st__job_withdraw(struct st__job *job)
{
    st__lock(&pool.lock);

    const bool is_queued = job->state == ST__JOB_QUEUED;

    if (is_queued) {
        st__jobs_enqueue_submissions();
        st__jobs_remove(job);
    }
    st__unlock(&pool.lock);
    return is_queued;
}

int st__workers_set_limit(int limit)
{
    st__lock(&pool.lock);

    const int previous = st__jobs_set_limit(limit);

    unlock_and_wake(activate_worker());
    return previous;
}

/*
 * Waits for starting workers: they call malloc, and a sanitizer's would stay locked in the child.
 */
void st__workers_before_fork(void)
{
    for (st__lock(&pool.lock); pool.starting_count > 0; st__lock(&pool.lock)) {
        st__unlock(&pool.lock);
        st__sleep_os_thread(THREAD_START_TIME_US);
    }
}

void st__workers_after_fork_in_parent(void)
{
    st__unlock(&pool.lock);
}

void st__workers_after_fork_in_child(void)
{
    st__jobs_clear();
    st__list_init(&pool.sleeping_workers);
    pool.worker_count = pool.running_count = 0;
    pool.standby_id = 0;
    pool.has_searching_worker = pool.has_spinning_worker = false;
    st__unlock(&pool.lock);
}
