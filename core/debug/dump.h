/* Thread dumps. Each VP describes its own threads, between two time slices. */
#ifndef ST_DEBUG_DUMP_H
#define ST_DEBUG_DUMP_H

#include "core/vp.h"

#include <stdio.h>

/* In the child of a fork: discards the requests of the parent's other OS threads. */
void st__dump_reset_after_fork(void);

/* Answers each pending request for a dump of `vp`, which is the caller's. */
void st__answer_dump_requests(const struct st__vp *vp);

/* thread_dump.c: describes the threads of `vp`. The caller must not be on the stack of any. */
int st__dump_threads(const struct st__vp *vp, FILE *out);

#endif
