/*
 * The queues of offloaded jobs. VPs only push on a lock-free submission stack, and workers move its
 * jobs into the queues in batches, so the two sides seldom contend for a cache line.
 */
#include "job_queue.h"

#include "lock.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

/* Jobs mostly block, so the number of CPUs is no guide to the number of workers. */
constexpr int DEFAULT_LIMIT = 64;

/*
 * Until the program sets a limit, a queue with few running jobs may exceed DEFAULT_LIMIT, so that
 * the blocked jobs of other queues cannot starve it. The totals bound the number of OS threads in
 * a program that generates queue names.
 */
constexpr int RESERVED_JOB_COUNT = 4;
constexpr int MAX_TOTAL_FOR_RESERVED_JOB = 128;
constexpr int MAX_TOTAL_FOR_FIRST_JOB = 256;

/* By a queue's `running_count`: 0, less than RESERVED_JOB_COUNT, or any other. */
enum priority { HIGH_PRIORITY, MEDIUM_PRIORITY, LOW_PRIORITY, PRIORITY_COUNT };

/* These always exist, and get their RESERVED_JOB_COUNT whatever the total. */
enum { DEFAULT_QUEUE, LOOKUP_QUEUE, FILE_QUEUE, BUILTIN_QUEUE_COUNT };

/* A queue that is not built in exists only while it has waiting or running jobs. */
struct st__job_queue {
    const char *name; /* nullptr if it is built in */
    struct st__link jobs;
    int running_count;
    struct st__link *ready_list; /* the list that `link` is in, or nullptr */
    struct st__link link;
};

static struct {
    alignas(ST__CACHE_LINE_PAIR_SIZE) _Atomic(struct st__link *) newest;
} submissions;

#define EMPTY_LIST(list) {&(list), &(list)}

static struct {
    /* The queues that have waiting jobs. Each list is served round-robin. */
    alignas(ST__CACHE_LINE_PAIR_SIZE) struct st__link ready_lists[PRIORITY_COUNT];
    int running_count;
    int limit;
    bool has_explicit_limit;
    struct st__job_queue builtin[BUILTIN_QUEUE_COUNT];
    void *named; /* a tsearch() tree */
} queues = {
    .ready_lists = {EMPTY_LIST(queues.ready_lists[0]), EMPTY_LIST(queues.ready_lists[1]),
                    EMPTY_LIST(queues.ready_lists[2])},
    .limit = DEFAULT_LIMIT,
    .builtin = {{.jobs = EMPTY_LIST(queues.builtin[0].jobs)},
                {.jobs = EMPTY_LIST(queues.builtin[1].jobs)},
                {.jobs = EMPTY_LIST(queues.builtin[2].jobs)}},
};

void st__jobs_push_submission(struct st__job *job)
{
    job->link.next = atomic_load_explicit(&submissions.newest, memory_order_relaxed);
    st__sanitize_release(&submissions);
    while (!atomic_compare_exchange_weak(&submissions.newest, &job->link.next, &job->link))
        continue;
}

bool st__jobs_has_submissions(void)
{
    return submissions.newest != nullptr;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(((const struct st__job_queue *)a)->name, ((const struct st__job_queue *)b)->name);
}

/* Finds or creates the queue called `name`. Returns the default queue if allocation fails. */
static struct st__job_queue *get_or_create_queue(const char *name)
{
    if (strcmp(name, "lookup") == 0)
        return &queues.builtin[LOOKUP_QUEUE];
    if (strcmp(name, "files") == 0)
        return &queues.builtin[FILE_QUEUE];

    void *const *const found =
        tfind(&(struct st__job_queue){.name = name}, &queues.named, compare_names);

    if (found)
        return *found;

    const size_t size = strlen(name) + 1;
    struct st__job_queue *const queue = malloc(sizeof *queue + size);

    if (!queue)
        return &queues.builtin[DEFAULT_QUEUE];
    *queue = (struct st__job_queue){.name = memcpy(queue + 1, name, size)};
    st__list_init(&queue->jobs);
    if (tsearch(queue, &queues.named, compare_names))
        return queue;
    free(queue);
    return &queues.builtin[DEFAULT_QUEUE];
}

/* Returns the ready list for the queue's state, or nullptr if it has no job that may start. */
static struct st__link *select_ready_list(const struct st__job_queue *queue)
{
    if (st__list_is_empty(&queue->jobs))
        return nullptr;
    /* An unresponsive name server blocks every worker that it gets, for many seconds. */
    if (queue == &queues.builtin[LOOKUP_QUEUE] &&
        queue->running_count >= queues.limit - queues.limit / 4)
        return nullptr;
    if (queue->running_count >= RESERVED_JOB_COUNT)
        return &queues.ready_lists[LOW_PRIORITY];
    return &queues.ready_lists[queue->running_count > 0 ? MEDIUM_PRIORITY : HIGH_PRIORITY];
}

/* Call after each change to `queue`, or to the limit. */
static void update_ready_list(struct st__job_queue *queue)
{
    struct st__link *const ready_list = select_ready_list(queue);

    if (ready_list != queue->ready_list) {
        if (queue->ready_list)
            st__list_remove(&queue->link);
        if (ready_list)
            st__list_append(ready_list, &queue->link);
        queue->ready_list = ready_list;
    }
}

/* Call after a job leaves `queue` or ends. Frees the queue if it is no longer in use. */
static void update_queue(struct st__job_queue *queue)
{
    update_ready_list(queue);
    if (queue->name && queue->running_count == 0 && st__list_is_empty(&queue->jobs)) {
        tdelete(queue, &queues.named, compare_names);
        free(queue);
    }
}

static void enqueue_job(struct st__job *job)
{
    struct st__job_queue *const queue =
        job->queue_name ? get_or_create_queue(job->queue_name) : &queues.builtin[DEFAULT_QUEUE];

    st__list_append(&queue->jobs, &job->link);
    job->queue = queue;
    update_ready_list(queue);
}

void st__jobs_enqueue_submissions(void)
{
    if (!st__jobs_has_submissions())
        return;

    struct st__link *link = atomic_exchange(&submissions.newest, nullptr), *oldest = nullptr;

    st__sanitize_acquire(&submissions);
    for (; link; link = link->next) {
        link->prev = oldest;
        oldest = link;
    }
    while ((link = oldest)) {
        oldest = link->prev;
        enqueue_job(ST__CONTAINER_OF(link, struct st__job, link));
    }
}

/* Returns the queue whose first job should start next, or nullptr if the limits allow none. */
static struct st__job_queue *select_queue(void)
{
    static constexpr int default_totals[PRIORITY_COUNT] = {
        MAX_TOTAL_FOR_FIRST_JOB, MAX_TOTAL_FOR_RESERVED_JOB, DEFAULT_LIMIT};

    for (int priority = 0; priority < PRIORITY_COUNT; priority++) {
        const struct st__link *const ready_list = &queues.ready_lists[priority];
        const int max_total = queues.has_explicit_limit ? queues.limit : default_totals[priority];

        if (!st__list_is_empty(ready_list) && queues.running_count < max_total)
            return ST__CONTAINER_OF(ready_list->next, struct st__job_queue, link);
    }
    for (int i = 0; i < BUILTIN_QUEUE_COUNT && !queues.has_explicit_limit; i++)
        if (queues.builtin[i].ready_list && queues.builtin[i].running_count < RESERVED_JOB_COUNT)
            return &queues.builtin[i];
    return nullptr;
}

bool st__jobs_has_runnable(void)
{
    return select_queue() != nullptr;
}

void st__jobs_remove(struct st__job *job)
{
    st__list_remove(&job->link);
    update_queue(job->queue);
}

struct st__job *st__jobs_dequeue(void)
{
    struct st__job_queue *const queue = select_queue();
    struct st__job *const job = ST__CONTAINER_OF(queue->jobs.next, struct st__job, link);

    st__list_remove(&queue->link);
    queue->ready_list = nullptr;
    queue->running_count++;
    queues.running_count++;
    st__jobs_remove(job);
    return job;
}

void st__jobs_finish(struct st__job_queue *queue)
{
    queue->running_count--;
    queues.running_count--;
    update_queue(queue);
}

int st__jobs_set_limit(int limit)
{
    const int previous_limit = queues.limit;

    queues.limit = limit;
    queues.has_explicit_limit = true;
    update_ready_list(&queues.builtin[LOOKUP_QUEUE]);
    return previous_limit;
}

int st__jobs_get_worker_limit(void)
{
    return queues.has_explicit_limit
               ? queues.limit
               : MAX_TOTAL_FOR_FIRST_JOB + BUILTIN_QUEUE_COUNT * RESERVED_JOB_COUNT;
}

void st__jobs_clear(void)
{
    submissions.newest = nullptr;
    tdestroy(queues.named, free);
    queues.named = nullptr;
    queues.running_count = 0;
    for (int priority = 0; priority < PRIORITY_COUNT; priority++)
        st__list_init(&queues.ready_lists[priority]);
    for (int i = 0; i < BUILTIN_QUEUE_COUNT; i++)
        queues.builtin[i] = (struct st__job_queue){.jobs = EMPTY_LIST(queues.builtin[i].jobs)};
}
