/*
 * The scheduler. A thread runs until it parks, yields or exits, and then switches directly to the
 * head of the run queue. When the run queue is empty, and periodically when it is not, the idle
 * thread runs instead and refills it from the I/O queue, the inbox and the sleep queue.
 */
#include "core/debug/interface.h"
#include "core/deferred.h"
#include "core/inbox.h"
#include "core/observed_switch.h"
#include "core/park.h"
#include "core/sanitizers/sanitize.h"

#include <stdatomic.h>
#include <stdlib.h>

/* A VP that always has runnable threads still polls this often, at a cost of 0.2%. */
constexpr st_utime_t POLL_INTERVAL_US = 200;

/* A poll that may have overrun its timeout by this much is repeated before timers expire. */
constexpr st_utime_t STALE_POLL_US = 10000;

/* Sleeps that end this soon after a poll resume before the next poll's I/O, not behind it. */
constexpr st_utime_t SLEEP_PRIORITY_WINDOW_US = 500;

/* The most switches between two clock readings, which then cost half a nanosecond a switch. */
constexpr size_t MAX_STRIDE = 64;

/* Stacks are prefetched this many switches ahead, and thread records twice as many. */
constexpr size_t PREFETCH_DISTANCE = 8;

/* The run queue shrinks when its capacity is this many times the thread count, which is rare. */
constexpr size_t RUN_QUEUE_SHRINK_FACTOR = 8;

/* A VP allocates thread ids in blocks of this many, so that creating a thread needs no atomic. */
constexpr uint64_t ID_BLOCK_COUNT = 1000000;

static thread_local st_switch_cb_t switch_in_callback, switch_out_callback;

static struct st__resumption thread_main(void *arg);

/* ---- Context switches ---- */

/* Pops the next thread from the run queue, or takes the idle thread, and makes it vp->current. */
static inline st_thread_t select_next_thread(struct st__vp *vp)
{
    struct st__run_queue *const queue = &vp->run_queue;

    if (ST__UNLIKELY(queue->head == queue->tail || queue->head >= vp->idle_position))
        return vp->current = vp->idle;
    if (ST__UNLIKELY(st__run_queue_get_length(queue) > 2 * PREFETCH_DISTANCE)) {
        __builtin_prefetch(st__run_queue_peek(queue, 2 * PREFETCH_DISTANCE));
        st__prefetch_stack(st__run_queue_peek(queue, PREFETCH_DISTANCE));
    }
    return vp->current = st__run_queue_pop(queue);
}

/* Returns the errno of a failed wait of `thread`, and consumes an interrupt that caused it. */
static int consume_wait_error(st_thread_t thread, const struct st__wait_type *wait_type)
{
    const uint8_t aborts = thread->pending_aborts & wait_type->abort_mask;

    if (thread->pending_aborts & ST__BROKEN_PIPE) {
        thread->pending_aborts &= (uint8_t)~ST__BROKEN_PIPE;
        return EPIPE;
    }
    if (aborts & ST__CANCEL)
        return ECANCELED;
    thread->pending_aborts &= (uint8_t)~aborts;
    return aborts ? EINTR : ETIME;
}

/*
 * The outgoing thread, `self`, sets the errno, floating-point modes and wait result of `next`. That
 * leaves `next` no work in the scheduler, so the switch returns directly into the program.
 */
static inline struct st__resumption
prepare_resumption(const struct st__vp *vp, const struct _st_thread *self, st_thread_t next)
{
    int result = 0;

    if (next->state == ST__FAILED) {
        next->state = ST__RUNNABLE;
        next->saved_errno = consume_wait_error(next, next->wait_type);
        result = -1;
    }
    if (ST__UNLIKELY(!st__md_is_same_fp(&self->fp, &next->fp)))
        st__md_load_fp(&next->fp);
    *vp->errno_location = next->saved_errno;
    return (struct st__resumption){&next->context, result};
}

[[gnu::noinline]] ST__IN_MID_SWITCH static int enter_thread(const struct st__vp *vp,
                                                            st_thread_t self, st_thread_t next)
{
    const struct st__resumption resumption = prepare_resumption(vp, self, next);

    if (next->state != ST__NEW)
        return st__md_switch(&self->context, resumption.context, resumption.result);
    next->state = ST__RUNNABLE;
    return st__md_start(&self->context, next->top, thread_main, next);
}

static void run_switch_callback(const struct st__vp *vp, st_switch_cb_t callback)
{
    if (callback && vp->current != vp->idle)
        callback();
}

/* select_next_thread(), which also notifies the switch callbacks and sanitizers. */
ST__SLOW static st_thread_t select_next_thread_observed(struct st__vp *vp, st_thread_t self)
{
    st_thread_t next = select_next_thread(vp);

    /* A thread that parked before a callback was set has no frame from which to call it. */
    if (next->state != ST__NEW && !next->calls_switch_in)
        run_switch_callback(vp, switch_in_callback);
    st__md_save_fp(&self->fp); /* again, after the callbacks */
    st__begin_observed_switch(vp, &self->context, next);
    return next;
}

/* switch_thread() that saves the C++ exceptions in flight and notifies the observers. */
ST__SLOW static int switch_thread_slow_path(struct st__vp *vp, st_thread_t self)
{
    const struct st__exceptions exceptions = *vp->exceptions;

    run_switch_callback(vp, switch_out_callback);
    *vp->exceptions = (struct st__exceptions){};
    self->calls_switch_in = true;

    const int result = enter_thread(vp, self, select_next_thread_observed(vp, self));

    ST__PRESERVE_ERRNO {
        st__sanitize_end_switch();
        self->calls_switch_in = false;
        *vp->exceptions = exceptions;
        run_switch_callback(vp, switch_in_callback);
    }
    return result;
}

/*
 * Switches from `self` to the next thread. The caller has saved self->fp, except on the idle
 * thread, whose modes never change. Returns when `self` runs again: 0, or -1 if its wait failed.
 */
static inline int switch_thread(struct st__vp *vp, st_thread_t self)
{
    self->saved_errno = *vp->errno_location;
    if (ST__UNLIKELY(st__switch_needs_slow_path(vp)))
        return switch_thread_slow_path(vp, self);

    st_thread_t next = select_next_thread(vp);

    if (ST__UNLIKELY(next->state != ST__RUNNABLE || !st__md_is_same_fp(&self->fp, &next->fp)))
        return enter_thread(vp, self, next);
    *vp->errno_location = next->saved_errno;
    return st__md_switch(&self->context, &next->context, 0);
}

void st__update_switch_observer(struct st__vp *vp)
{
    vp->has_switch_observer = switch_in_callback || switch_out_callback || st__has_sanitizer() ||
                              vp->stacks.guards.absent_count > 0;
}

static st_switch_cb_t set_callback(st_switch_cb_t *setting, st_switch_cb_t callback)
{
    const st_switch_cb_t previous = *setting;

    *setting = callback;
    if (st__vp)
        st__update_switch_observer(st__vp);
    return previous;
}

st_switch_cb_t st_set_switch_in_cb(st_switch_cb_t callback)
{
    return set_callback(&switch_in_callback, callback);
}

st_switch_cb_t st_set_switch_out_cb(st_switch_cb_t callback)
{
    return set_callback(&switch_out_callback, callback);
}

/* ---- Parking ---- */

ST__SLOW static int fail_wait_at_once(st_thread_t self, const struct st__wait_type *wait_type)
{
    st__list_remove(&self->link);
    return st__fail(consume_wait_error(self, wait_type));
}

/* self->link must be in a st__queue, or initialized as an empty list. */
static inline int suspend_thread(struct st__vp *vp, st_thread_t self,
                                 const struct st__wait_type *wait_type)
{
    if (ST__UNLIKELY(self->pending_aborts & wait_type->abort_mask))
        return fail_wait_at_once(self, wait_type);
    self->state = ST__PARKED;
    self->wait_type = wait_type;
    self->state_time = vp->poll_time;
    return switch_thread(vp, self);
}

int st__suspend(struct st__vp *vp, st_thread_t self, const struct st__wait_type *wait_type)
{
    return suspend_thread(vp, self, wait_type);
}

int st__suspend_for(struct st__vp *vp, st_thread_t self, const struct st__wait_type *wait_type,
                    st_utime_t timeout)
{
    st__timer_arm(&vp->timers, &self->timer, timeout, wait_type->use_precise_clock);

    const int result = suspend_thread(vp, self, wait_type);

    st__timer_cancel(&self->timer);
    return result;
}

/* Makes the wait of `thread` fail. It is parked, or was woken and has not run since. */
static void fail_wait(st_thread_t thread)
{
    if (thread->wait_type->abort_mask & ST__CONDITION_WAIT)
        st__abort_condition_wait(thread);
    if (thread->state == ST__PARKED)
        st__unpark(thread, ST__FAILED);
    else
        thread->state = ST__FAILED;
}

void st__abort_wait(st_thread_t thread, uint8_t aborts)
{
    const bool is_woken = thread->state == ST__RUNNABLE && thread != thread->vp->current;

    thread->pending_aborts |= aborts;
    if (thread->state == ST__PARKED && (thread->wait_type->abort_mask & aborts))
        fail_wait(thread);
    if (is_woken && aborts == ST__INTERRUPT &&
        (thread->wait_type->abort_mask & ST__INTERRUPT_AFTER_WAKEUP))
        fail_wait(thread);
}

void st_thread_interrupt(st_thread_t thread)
{
    if (!thread)
        st__set_errno(EINVAL);
    else if (thread->state != ST__FREE && thread->vp != st__vp)
        st__set_errno(EPERM);
    else if (st__is_alive(thread))
        st__abort_wait(thread, ST__INTERRUPT);
}

static const struct st__wait_type sleep_wait_type = {
    .name = "sleep", .abort_mask = ST__INTERRUPT | ST__CANCEL, .use_precise_clock = true};

int st_usleep(st_utime_t usecs)
{
    struct st__vp *const vp = st__vp;

    if (!vp)
        return st__fail(EPERM);
    /* Programs call st_usleep(0) to run all other threads, so let a short wake-up chain finish. */
    if (usecs == 0 && vp->idle_position < vp->stride_start_position + MAX_STRIDE)
        vp->idle_position = vp->stride_start_position + MAX_STRIDE;
    ST__PRESERVE_ERRNO {
        if (st__wait(nullptr, &sleep_wait_type, usecs) < 0 && errno != ETIME)
            return -1;
    }
    return 0;
}

int st_sleep(int secs)
{
    return st_usleep(secs < 0 ? ST_UTIME_NO_TIMEOUT : (st_utime_t)secs * ST__SECOND_US);
}

static inline int yield_thread(struct st__vp *vp, const struct st__wait_type *wait_type)
{
    st_thread_t self = vp->current;

    st__md_save_fp(&self->fp);
    self->wait_type = wait_type;
    st__run_queue_push(&vp->run_queue, self);
    return switch_thread(vp, self);
}

static const struct st__wait_type yield_wait_type = {.name = "yield"};

void st_thread_yield(void)
{
    if (st__vp)
        yield_thread(st__vp, &yield_wait_type);
}

static int yield_and_poll(const struct st__wait_type *wait_type)
{
    struct st__vp *const vp = st__vp;

    if (vp->idle_position > vp->run_queue.tail)
        vp->idle_position = vp->run_queue.tail;
    if (yield_thread(vp, wait_type) < 0)
        return -1;
    return vp->current->pending_aborts & ST__CANCEL ? st__fail(ECANCELED) : 0;
}

int st__yield_and_poll(void)
{
    return yield_and_poll(&yield_wait_type);
}

int st__yield_interruptibly(void)
{
    static const struct st__wait_type interruptible_wait_type = {.name = "yield",
                                                                 .abort_mask = ST__ALL_ABORTS};

    return yield_and_poll(&interruptible_wait_type);
}

/* ---- The idle thread ---- */

static void expire_timers(struct st__vp *vp, bool (*filter)(const struct st__timer *))
{
    struct st__timer *timer;

    while ((timer = st__timers_pop_expired(&vp->timers, filter))) {
        st_thread_t thread = ST__CONTAINER_OF(timer, struct _st_thread, timer);

        if (thread->state == ST__PARKED) {
            fail_wait(thread);
            vp->timers_expired++;
        }
    }
}

/* Returns true for a sleep that has lasted through a poll. No I/O can change its outcome. */
static bool is_polled_sleep(const struct st__timer *timer)
{
    const struct _st_thread *const thread = ST__CONTAINER_OF(timer, struct _st_thread, timer);

    return thread->state == ST__PARKED && thread->wait_type == &sleep_wait_type &&
           thread->state_time != thread->vp->poll_time;
}

/* Runs the deferred calls that are pending now, but not those that they add. */
static void run_deferred_calls(struct st__vp *vp)
{
    struct st__link end_marker;

    st__list_append(&vp->deferred_calls, &end_marker);
    while (vp->deferred_calls.next != &end_marker) {
        struct st__deferred *const deferred =
            ST__CONTAINER_OF(vp->deferred_calls.next, struct st__deferred, link);

        st__cancel_deferred(deferred);
        deferred->run(deferred);
    }
    st__list_remove(&end_marker);
}

/* Does the VP's periodic maintenance. Returns how long until more is due. */
static st_utime_t run_maintenance(struct st__vp *vp)
{
    const st_utime_t trim_timeout = st__stacks_trim(&vp->stacks, vp->poll_time);

    if (vp->thread_count < vp->run_queue.mask / RUN_QUEUE_SHRINK_FACTOR)
        st__run_queue_resize(&vp->run_queue, 2 * vp->thread_count);
    return st__min(trim_timeout, st__poller_verify_slots(&vp->poller, vp->poll_time));
}

/* Wakes the threads with ready I/O, then those whose timers expired. Waits up to `timeout`. */
static void poll_for_work(struct st__vp *vp, st_utime_t timeout)
{
    if (timeout > 0 && vp->inbox && !st__inbox_arm_wakeup(vp->inbox))
        timeout = 0;
    st__poller_poll(&vp->poller, timeout);
    if (vp->inbox)
        st__inbox_deliver(vp->inbox);
    if (vp->debug_request_pending)
        st__handle_debug_request(vp);
    vp->polls++;

    const st_utime_t now = st__get_monotonic_time(), elapsed = now - vp->poll_time;

    vp->poll_time = now;
    st__timers_update_time(&vp->timers, now);
    if (!st__timers_may_be_armed(&vp->timers))
        return;
    /* The process may have been stopped since the poll. I/O that is ready precedes its timeout. */
    if (elapsed > timeout && elapsed - timeout > STALE_POLL_US &&
        st__timers_get_next_timeout(&vp->timers) == 0)
        st__poller_poll(&vp->poller, 0);
    expire_timers(vp, nullptr);
}

/* Refills the run queue, and sleeps first if no thread is runnable. May return with none. */
static void refill_run_queue(struct st__vp *vp)
{
    if (!st__list_is_empty(&vp->deferred_calls))
        run_deferred_calls(vp);

    st_utime_t timeout = run_maintenance(vp);

    if (st__run_queue_get_length(&vp->run_queue) > 0) {
        timeout = 0;
    } else if (st__timers_may_be_armed(&vp->timers)) {
        const st_utime_t now = st__get_monotonic_time(), previous_timer_time = vp->timers.now;

        st__timers_update_time(&vp->timers, now);
        timeout = st__min(timeout, st__timers_get_next_timeout(&vp->timers));
        /* The timers may be on the program's clock, which can advance at another rate. */
        if (timeout == 0 && now - vp->poll_time < SLEEP_PRIORITY_WINDOW_US &&
            vp->timers.now - previous_timer_time < SLEEP_PRIORITY_WINDOW_US) {
            expire_timers(vp, is_polled_sleep);
            if (st__run_queue_get_length(&vp->run_queue) > 0)
                return;
        }
    }
    poll_for_work(vp, timeout);
}

/* Polls if POLL_INTERVAL_US has passed. Returns the stride: the switches until the next call. */
static size_t poll_if_due(struct st__vp *vp, size_t stride)
{
    const st_utime_t elapsed = st__get_monotonic_time() - vp->poll_time;

    if (elapsed >= POLL_INTERVAL_US)
        refill_run_queue(vp);
    else if (vp->inbox)
        st__inbox_deliver(vp->inbox);

    if (elapsed >= 2 * POLL_INTERVAL_US)
        return 1; /* the time slices are long */
    return stride < MAX_STRIDE ? 2 * stride : MAX_STRIDE;
}

/* The primordial thread is still in st_thread_exit(), on the only stack that can end the VP. */
static void resume_primordial_thread(struct st__vp *vp)
{
    vp->thread_count = 1;
    vp->primordial.state = ST__RUNNABLE;
    vp->primordial.wait_type = &yield_wait_type;
    st__run_queue_push(&vp->run_queue, &vp->primordial);
}

static void *idle_main(void *arg)
{
    struct st__vp *const vp = arg;
    const struct st__run_queue *const queue = &vp->run_queue;

    for (size_t stride = 1;; switch_thread(vp, vp->idle)) {
        if (vp->thread_count == 0)
            resume_primordial_thread(vp);
        if (st__run_queue_get_length(queue) > 0)
            stride = poll_if_due(vp, stride);
        for (; st__run_queue_get_length(queue) == 0; stride = 1)
            refill_run_queue(vp);

        /*
         * The threads that are runnable now run before the next poll, which would only repeat their
         * events.
         */
        vp->stride_start_position = queue->head;
        vp->idle_position =
            st__run_queue_get_length(queue) > stride ? queue->tail : queue->head + stride;
    }
    return nullptr;
}

/* ---- Creating, exiting and joining ---- */

static uint64_t allocate_thread_id(struct st__vp *vp)
{
    static _Atomic uint64_t allocated_id_count;

    if (ST__UNLIKELY(vp->next_id == vp->id_limit)) {
        vp->next_id = atomic_fetch_add(&allocated_id_count, ID_BLOCK_COUNT);
        vp->id_limit = vp->next_id + ID_BLOCK_COUNT;
    }
    return ++vp->next_id;
}

static inline st_thread_t allocate_thread(struct st__vp *vp, void *(*start)(void *), void *arg,
                                          size_t stack_size)
{
    st_thread_t thread = st__stack_acquire(vp, stack_size);

    if (!thread)
        return nullptr;
    st__md_save_fp(&thread->fp);
    thread->state = ST__NEW;
    thread->saved_errno = 0;
    thread->pending_aborts = 0;
    thread->start = start;
    thread->arg = arg;
    thread->joiner = nullptr;
    thread->layer_flags = 0;
    return thread;
}

st_thread_t st_thread_create(void *(*start)(void *arg), void *arg, int joinable, int stack_size)
{
    struct st__vp *const vp = st__vp;

    if (!start || stack_size < 0)
        return st__fail_null(EINVAL);
    if (!vp)
        return st__fail_null(EPERM);
    if (vp->thread_count > vp->run_queue.mask &&
        st__run_queue_resize(&vp->run_queue, vp->thread_count + 1) < 0)
        return nullptr;

    st_thread_t thread = allocate_thread(vp, start, arg, (size_t)stack_size);

    if (thread) {
        thread->id = allocate_thread_id(vp);
        thread->is_joinable = joinable != 0;
        vp->thread_count++;
        st__run_queue_push(&vp->run_queue, thread);
    }
    return thread;
}

/* Performs every step of an exit except the final context switch. */
static inline void finish_thread(struct st__vp *vp, st_thread_t self, void *result)
{
    if (self->key_values)
        st__key_values_destroy(self);
    st__cleanups_run(&self->cleanups);
    if (ST__UNLIKELY(vp->has_switch_observer) && self->chunk) {
        run_switch_callback(vp, switch_out_callback);
        st__sanitize_release_stack(self);
    }
    self->result = result;
    vp->thread_count--;
    if (self->is_joinable) {
        self->state = ST__ZOMBIE;
        st__list_append(&vp->zombie_queue, &self->link);
        if (self->joiner)
            st__wake(self->joiner);
    } else if (self->chunk) {
        st__stack_release(vp, self);
    } else {
        self->state = ST__FREE;
    }
}

/* Returns the context to resume instead of `self`, which never runs again. */
static inline struct st__resumption exit_thread(struct st__vp *vp, st_thread_t self, void *result)
{
    finish_thread(vp, self, result);
    *vp->exceptions = (struct st__exceptions){};

    st_thread_t next;

    if (ST__UNLIKELY(vp->has_switch_observer)) {
        next = select_next_thread_observed(vp, self);
    } else {
        /* The modes of `self` are not needed again, and loading is cheaper than reading them. */
        next = select_next_thread(vp);
        st__md_load_fp(&next->fp);
        self->fp = next->fp;
    }
    if (next->state == ST__NEW)
        enter_thread(vp, self, next);
    return prepare_resumption(vp, self, next);
}

ST__IN_MID_SWITCH static struct st__resumption thread_main(void *arg)
{
    st_thread_t self = arg;
    struct st__vp *const vp = st__vp;

    if (ST__UNLIKELY(vp->has_switch_observer))
        st__sanitize_end_switch();
    return exit_thread(vp, self, self->start(self->arg));
}

void st_thread_exit(void *retval)
{
    struct st__vp *const vp = st__vp;

    if (vp && vp->current->chunk) {
        st_thread_t self = vp->current;
        const struct st__resumption next = exit_thread(vp, self, retval);

        st__md_switch(&self->context, next.context, next.result);
    } else if (vp) {
        finish_thread(vp, &vp->primordial, retval);
        st__md_save_fp(&vp->primordial.fp);
        switch_thread(vp, &vp->primordial);
    }
    st__vp_finish();
}

int st__join(st_thread_t thread, void **result, st_utime_t timeout)
{
    static const struct st__wait_type join_wait_type = {.name = "join",
                                                        .abort_mask = ST__ALL_ABORTS};

    struct st__vp *const vp = st__vp;

    if (!thread || thread->state <= ST__RESERVED)
        return st__fail(EINVAL);
    if (thread->vp != vp)
        return st__fail(EPERM);
    if (!thread->is_joinable)
        return st__fail(EINVAL);
    if (thread == vp->current)
        return st__fail(EDEADLK);
    if (thread->joiner)
        return st__fail(EINVAL);

    if (thread->state != ST__ZOMBIE) {
        thread->joiner = vp->current;
        if (st__wait(nullptr, &join_wait_type, timeout) < 0) {
            thread->joiner = nullptr;
            return -1;
        }
    }
    if (result)
        *result = thread->result;
    thread->result = nullptr; /* or a leak checker would treat it as a reference */
    st__list_remove(&thread->link);
    st__stack_release(vp, thread);
    return 0;
}

int st_thread_join(st_thread_t thread, void **retvalp)
{
    return st__join(thread, retvalp, ST_UTIME_NO_TIMEOUT);
}

st_thread_t st_thread_self(void)
{
    return st__vp ? st__vp->current : nullptr;
}

/* ---- Initialization and teardown ---- */

int st__sched_init(struct st__vp *vp)
{
    st__list_init(&vp->zombie_queue);
    st__list_init(&vp->deferred_calls);
    vp->primordial =
        (struct _st_thread){.vp = vp, .state = ST__RUNNABLE, .id = allocate_thread_id(vp)};
    vp->current = &vp->primordial;
    vp->thread_count = 1;
    vp->idle_position = 1;
    vp->poll_time = st__get_monotonic_time();
    st__update_switch_observer(vp);
    vp->idle = allocate_thread(vp, idle_main, vp, 0);
    return vp->idle ? st__run_queue_resize(&vp->run_queue, 1) : -1;
}

static void remove_from_queues(st_thread_t thread, void *)
{
    if (thread->state == ST__PARKED)
        st__list_detach(&thread->link);
    st__remove_waiters(thread);
}

static void free_thread_data(st_thread_t thread, void *)
{
    st__cleanups_run(&thread->cleanups);
    free(thread->key_values);
}

/* The program's conditions and mutexes outlive the VP, so no link of theirs may point into it. */
void st__sched_destroy(struct st__vp *vp)
{
    remove_from_queues(&vp->primordial, nullptr);
    st__stacks_visit(&vp->stacks, remove_from_queues, nullptr);
    free_thread_data(&vp->primordial, nullptr);
    st__stacks_visit(&vp->stacks, free_thread_data, nullptr);
    ST__FOR_EACH (link, &vp->deferred_calls)
        st__cancel_deferred(ST__CONTAINER_OF(link, struct st__deferred, link));
}
