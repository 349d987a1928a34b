/* Runs the client examples' jobs concurrently, and prints their output in argument order. */
#ifndef IN_ORDER_H
#define IN_ORDER_H

#include "example.h"

#include <st_flow.h>
#include <st_hook.h>

struct job {
    char **arguments;
    bool (*run)(char **arguments, FILE *output); /* output is discarded on failure */
    bool finished, succeeded;
    char *output;
    size_t size;
};

/* The first job whose output is not printed yet. The array ends with an unfinished sentinel. */
static struct job *next_to_print;

static inline int run_job(void *arg)
{
    struct job *job = arg;
    FILE *output = open_memstream(&job->output, &job->size);
    if (!output)
        return -1;
    job->succeeded = job->run(job->arguments, output);
    const bool truncated = ferror(output);
    if (fclose(output) != 0 || truncated)
        return -1;

    /* stdio causes no context switch, so the output of two jobs cannot interleave. */
    for (job->finished = true; next_to_print->finished; next_to_print++) {
        if (next_to_print->succeeded)
            fwrite(next_to_print->output, 1, next_to_print->size, stdout);
        free(next_to_print->output);
    }
    return fflush(stdout) == 0 && !ferror(stdout) ? 0 : -1;
}

static inline void init_with_hooks(void)
{
    if (st_init() < 0 || st_hook_enable(1) < 0)
        err(EXIT_FAILURE, "cannot start");
}

/*
 * Calls `run` once for every `arguments_per_job` of the `count` arguments, with at most
 * `max_concurrency` calls in progress (0: unlimited). Returns the process's exit status.
 */
static inline int run_in_order(bool (*run)(char **, FILE *), char **arguments, int count,
                               int arguments_per_job, int max_concurrency)
{
    struct job *jobs = next_to_print = calloc((size_t)count + 1, sizeof *jobs);
    st_group_t group = st_group_new(max_concurrency, 0, ST_UTIME_NO_TIMEOUT);
    int status = EXIT_SUCCESS;

    if (!jobs || !group)
        err(EXIT_FAILURE, "cannot start");
    for (int i = 0; i < count / arguments_per_job; i++) {
        jobs[i] = (struct job){.arguments = arguments + i * arguments_per_job, .run = run};
        if (st_group_spawn(group, run_job, &jobs[i], ST_UTIME_NO_TIMEOUT) < 0 && errno != ECANCELED)
            err(EXIT_FAILURE, "cannot start a job");
    }
    if (st_group_wait(group, ST_UTIME_NO_TIMEOUT) < 0)
        err(EXIT_FAILURE, "cannot write the jobs' output");
    for (int i = 0; i < count / arguments_per_job; i++)
        if (!jobs[i].succeeded)
            status = EXIT_FAILURE;
    st_group_destroy(group);
    free(jobs);
    return status;
}

#endif
