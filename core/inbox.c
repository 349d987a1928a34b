/* A VP's inbox: a lock-free stack of posts, and an eventfd written only if the VP is blocked. */
#include "inbox.h"

#include "core/sanitizers/sanitize.h"
#include "libc.h"
#include "vp.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>

struct st__inbox {
    _Atomic(struct st__post *) newest; /* a post, nullptr, or a sentinel */
    atomic_size_t refcount;
    int wakeup_fd;
};

/* Values of `newest`: the inbox is empty and the VP may be blocked; the VP is destroyed. */
static struct st__post armed_sentinel, closed_sentinel;

static int open_wakeup_fd(void)
{
    return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
}

struct st__inbox *st__inbox_get_or_create(void)
{
    struct st__vp *const vp = st__vp;

    if (vp->inbox)
        return vp->inbox;

    struct st__inbox *const inbox = malloc(sizeof *inbox);

    if (!inbox)
        return nullptr;
    *inbox = (struct st__inbox){.refcount = 1, .wakeup_fd = open_wakeup_fd()};
    if (inbox->wakeup_fd < 0 || st__poller_add_wakeup_fd(&vp->poller, inbox->wakeup_fd) < 0) {
        ST__PRESERVE_ERRNO
            st__inbox_unref(inbox);
        return st__fail_null(errno);
    }
    return vp->inbox = inbox;
}

void st__inbox_ref(struct st__inbox *inbox)
{
    atomic_fetch_add_explicit(&inbox->refcount, 1, memory_order_relaxed);
}

void st__inbox_unref(struct st__inbox *inbox)
{
    st__sanitize_release(inbox);
    if (atomic_fetch_sub(&inbox->refcount, 1) > 1)
        return;
    st__sanitize_acquire(inbox);
    if (inbox->wakeup_fd >= 0)
        close(inbox->wakeup_fd);
    free(inbox);
}

bool st__inbox_post(struct st__inbox *inbox, struct st__post *post)
{
    struct st__post *newest = atomic_load(&inbox->newest);

    st__sanitize_release(inbox);
    do {
        if (newest == &closed_sentinel)
            return false;
        post->next = newest == &armed_sentinel ? nullptr : newest;
    } while (!atomic_compare_exchange_weak(&inbox->newest, &newest, post));
    if (newest == &armed_sentinel)
        (void)!st__libc.write(inbox->wakeup_fd, &(uint64_t){1}, sizeof(uint64_t));
    return true;
}

bool st__inbox_arm_wakeup(struct st__inbox *inbox)
{
    return atomic_compare_exchange_strong(&inbox->newest, &(struct st__post *){nullptr},
                                          &armed_sentinel);
}

/* Replaces `newest` with `sentinel`, and delivers the removed posts in FIFO order. */
static void deliver_posts(struct st__inbox *inbox, struct st__post *sentinel)
{
    struct st__post *post = atomic_exchange(&inbox->newest, sentinel);
    struct st__post *oldest = nullptr;

    st__sanitize_acquire(inbox);
    while (post && post != &armed_sentinel) {
        struct st__post *const older = post->next;

        post->next = oldest;
        oldest = post;
        post = older;
    }
    while ((post = oldest)) {
        oldest = post->next;
        post->deliver(post);
    }
}

void st__inbox_deliver(struct st__inbox *inbox)
{
    if (atomic_load_explicit(&inbox->newest, memory_order_relaxed))
        deliver_posts(inbox, nullptr);
}

void st__inbox_close(struct st__inbox *inbox)
{
    deliver_posts(inbox, &closed_sentinel);
    st__inbox_unref(inbox);
}

/* The inherited eventfd is shared with the parent. VPs of other OS threads accept no posts. */
void st__inbox_reset_after_fork(struct st__vp *vp)
{
    struct st__inbox *const inbox = vp->inbox;

    close(inbox->wakeup_fd);
    inbox->wakeup_fd = vp == st__vp ? open_wakeup_fd() : -1;
    vp->poller.wakeup_fd = inbox->wakeup_fd;
    if (vp != st__vp)
        inbox->newest = &closed_sentinel;
}
