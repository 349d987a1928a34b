/* The inbox: lets any OS thread run a function on a VP, typically to wake a thread there. */
#ifndef ST_INBOX_H
#define ST_INBOX_H

struct st__inbox;
struct st__vp;

/* The sender embeds this in its message, and must not modify it until `deliver` is called. */
struct st__post {
    struct st__post *next;
    void (*deliver)(struct st__post *post); /* runs on the idle thread, so must not park */
};

/* Returns the calling VP's inbox, which lasts as long as the VP, or nullptr with errno set. */
struct st__inbox *st__inbox_get_or_create(void);

/* A reference keeps `inbox` valid after its VP is destroyed. Thread-safe. */
void st__inbox_ref(struct st__inbox *inbox);
void st__inbox_unref(struct st__inbox *inbox);

/*
 * Queues `post` and wakes the VP if it is blocked. Any OS thread with a reference may call it.
 * Posts are delivered in FIFO order, at the latest during the VP's destruction. Returns false if
 * the VP is already destroyed.
 */
bool st__inbox_post(struct st__inbox *inbox, struct st__post *post);

/* Only the inbox's own VP calls the following. */

/* Makes the next post wake the poller. Returns false if a post is already queued. */
bool st__inbox_arm_wakeup(struct st__inbox *inbox);
void st__inbox_deliver(struct st__inbox *inbox);
void st__inbox_close(struct st__inbox *inbox);
void st__inbox_reset_after_fork(struct st__vp *vp);

#endif
