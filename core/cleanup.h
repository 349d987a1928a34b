/* Cleanup lists: functions to run, last pushed first, when a thread exits or a VP is destroyed. */
#ifndef ST_CLEANUP_H
#define ST_CLEANUP_H

#include "base.h"

struct st__cleanup {
    struct st__cleanup *next;
    void (*run)(struct st__cleanup *cleanup);
};

static inline void st__cleanup_push(struct st__cleanup **list, struct st__cleanup *cleanup,
                                    void (*run)(struct st__cleanup *))
{
    *cleanup = (struct st__cleanup){*list, run};
    *list = cleanup;
}

/* Removes `cleanup` from `list` without running it. It is nearly always the first element. */
static inline void st__cleanup_remove(struct st__cleanup **list, const struct st__cleanup *cleanup)
{
    while (ST__UNLIKELY(*list != cleanup))
        list = &(*list)->next;
    *list = cleanup->next;
}

/*
 * Returns the pointer to the cleanup whose function is `run`, or else the list's final null
 * pointer. A cleanup that lasts as long as its thread is inserted there, after those of calls in
 * progress.
 */
static inline struct st__cleanup **st__cleanup_find_link(struct st__cleanup **list,
                                                         void (*run)(struct st__cleanup *))
{
    while (*list && (*list)->run != run)
        list = &(*list)->next;
    return list;
}

static inline void st__cleanups_run(struct st__cleanup **list)
{
    while (*list) {
        struct st__cleanup *const cleanup = *list;

        *list = cleanup->next;
        cleanup->run(cleanup);
    }
}

#endif
