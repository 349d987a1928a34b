/* The part of task groups that graphs and servers use besides the public calls. */
#ifndef ST_GROUP_H
#define ST_GROUP_H

#include "core/runtime.h"

struct st__task;

/* Returns the record of `thread`, or nullptr if it is not a task and has created no group. */
static inline struct st__task *st__get_task(st_thread_t thread)
{
    return *st__get_layer_pointer(thread);
}

/* Returns true if `thread` has created a group and not destroyed it. */
bool st__owns_group(st_thread_t thread);

/* Cancels the groups that `task` has created and not destroyed, and waits for their tasks. */
void st__end_owned_groups(struct st__task *task);

#endif
