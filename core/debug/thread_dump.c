/* Describes a VP's threads for a dump: groups them by backtrace, and finds deadlocks. */
#include "backtrace.h"
#include "core/park.h"
#include "dump.h"
#include "report_output.h"
#include "wait_graph.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

constexpr size_t MAX_LISTED_COUNT =
    10; /* of a group's threads, or of deadlocks; the rest are counted */
constexpr size_t MAX_CYCLE_LISTED_COUNT = 20; /* of one deadlock's threads */
constexpr size_t MAX_SWITCH_FRAME_COUNT = 5;  /* the scheduler's frames, with nothing inlined */
constexpr size_t BUCKET_COUNT = 4096; /* more than the distinct backtraces of most programs */

/* Threads with the same state, start function and backtrace. */
struct group {
    struct group *next_in_bucket, *next;
    const char *state;
    uintptr_t start, innermost;
    size_t member_count;
    const struct st__wait_node *listed[MAX_LISTED_COUNT];
    size_t stack_used[MAX_LISTED_COUNT];
    struct st__trace trace;
};

struct thread_dump {
    const struct st__vp *vp;
    FILE *out;
    st_utime_t now;
    struct st__tracer tracer;
    struct st__wait_graph graph;
    struct group *groups, **last, *buckets[BUCKET_COUNT];
};

static const char *get_state_name(const struct _st_thread *thread)
{
    if (thread == thread->vp->current)
        return "running";
    switch (thread->state) {
    case ST__ZOMBIE:
        return "exited, not yet joined";
    case ST__PARKED:
        return thread->wait_type->name;
    case ST__NEW:
        return "not yet started";
    default:
        return "runnable";
    }
}

/* ---- Grouping ---- */

/* Removes the scheduler's frames, so that its different switch paths do not split a group. */
static void drop_switch_frames(struct st__images *images, struct st__trace *trace)
{
    size_t dropped_count = 0;

    for (size_t i = 0; i < trace->depth && i < MAX_SWITCH_FRAME_COUNT; i++) {
        const char *const symbol = st__find_symbol(images, trace->frames[i].address);

        if (symbol && (strstr(symbol, "st__suspend") || strstr(symbol, "switch_thread_slow_path")))
            dropped_count = i + 1;
    }
    if (dropped_count == trace->depth)
        return;
    trace->depth -= dropped_count;
    memmove(trace->frames, trace->frames + dropped_count, trace->depth * sizeof *trace->frames);
}

/* Where the switch is inlined, all addresses in one libst function must have the same key. */
static uintptr_t get_innermost_key(struct st__images *images, const struct st__trace *trace)
{
    const uintptr_t address = trace->depth > 0 ? trace->frames[0].address : 0;
    const char *const symbol = address ? st__find_symbol(images, address) : nullptr;

    return symbol && strncmp(symbol, "st_", 3) == 0 ? (uintptr_t)symbol : address;
}

static bool have_same_callers(const struct st__trace *a, const struct st__trace *b)
{
    return a->depth == b->depth &&
           (a->depth == 0 ||
            (a->frames[0].count == b->frames[0].count &&
             memcmp(a->frames + 1, b->frames + 1, (a->depth - 1) * sizeof *a->frames) == 0));
}

static struct group *find_group(struct thread_dump *dump, const struct _st_thread *thread,
                                const struct st__trace *trace)
{
    const char *const state = get_state_name(thread);
    const uintptr_t start = (uintptr_t)thread->start;
    const uintptr_t innermost = get_innermost_key(dump->tracer.images, trace);
    uint64_t hash = start + innermost;

    for (size_t i = 1; i < trace->depth; i++)
        hash = (hash + trace->frames[i].address + trace->frames[i].count) * 0x9e3779b97f4a7c15;

    struct group **const bucket = &dump->buckets[(hash >> 32) % BUCKET_COUNT];
    struct group *group;

    for (group = *bucket; group; group = group->next_in_bucket)
        if (group->state == state && group->start == start && group->innermost == innermost &&
            have_same_callers(&group->trace, trace))
            return group;
    if (!(group = malloc(sizeof *group)))
        return nullptr;
    *group = (struct group){*bucket, nullptr, state, start, innermost, .trace = *trace};
    *bucket = *dump->last = group;
    dump->last = &group->next;
    return group;
}

/* Threads that block others are listed first, and then the longest waits. */
static bool has_higher_priority(const struct st__wait_node *node, const struct st__wait_node *other)
{
    if (node->is_blocker != other->is_blocker)
        return node->is_blocker;
    return node->thread->state == ST__PARKED &&
           node->thread->state_time < other->thread->state_time;
}

static void add_member(struct group *group, const struct st__wait_node *node, size_t stack_used)
{
    size_t index = group->member_count < MAX_LISTED_COUNT ? group->member_count : MAX_LISTED_COUNT;

    for (; index > 0 && has_higher_priority(node, group->listed[index - 1]); index--) {
        if (index < MAX_LISTED_COUNT) {
            group->listed[index] = group->listed[index - 1];
            group->stack_used[index] = group->stack_used[index - 1];
        }
    }
    if (index < MAX_LISTED_COUNT) {
        group->listed[index] = node;
        group->stack_used[index] = stack_used;
    }
    group->member_count++;
}

static int build_groups(struct thread_dump *dump)
{
    struct st__trace trace;

    for (size_t i = 0; i < dump->graph.count; i++) {
        const struct st__wait_node *const node = &dump->graph.nodes[i];
        struct group *group;

        trace.depth = trace.stack_used = 0;
        if (node->thread->state != ST__NEW && node->thread->state != ST__ZOMBIE)
            st__trace_suspended(&dump->tracer, node->thread, &trace);
        drop_switch_frames(dump->tracer.images, &trace);
        if (!(group = find_group(dump, node->thread, &trace)))
            return -1;
        add_member(group, node, trace.stack_used);
    }
    return 0;
}

/* ---- Printing ---- */

static const char *get_plural_suffix(size_t count)
{
    return count == 1 ? "" : "s";
}

static void print_label(FILE *out, const char *prefix, const struct _st_thread *thread)
{
    char label[ST__LABEL_SIZE];

    st__format_thread_label(thread, label);
    fprintf(out, "%s%s", prefix, label);
}

static void print_duration(FILE *out, const char *prefix, st_utime_t microseconds)
{
    fprintf(out, "%s%llu.%03llu s", prefix, microseconds / ST__SECOND_US,
            microseconds / 1000 % 1000);
}

static void print_object(FILE *out, const struct st__wait_node *node)
{
    fprintf(out, ": %s", node->thread->wait_type->name);
    if (node->fd >= 0)
        fprintf(out, " fd %d", node->fd);
    else if (node->object)
        fprintf(out, " %p", node->object);
    if (node->waiter_count > 1)
        fprintf(out, " and %zu more", node->waiter_count - 1);
    if (node->blocker)
        print_label(out, node->owner_id ? " held by " : " ", node->blocker->thread);
    else if (node->owner_id)
        fprintf(out, " held by thread %" PRIu64, node->owner_id);
    if (node->owner_os_thread_id)
        fprintf(out, " %s OS thread %d", node->owner_id ? "of" : "held by",
                node->owner_os_thread_id);
    else if (node->owner_id && (!node->blocker || node->blocker->thread->state == ST__ZOMBIE))
        fputs(" (exited)", out);
}

static void print_member(const struct thread_dump *dump, const struct st__wait_node *node,
                         size_t stack_used)
{
    const struct _st_thread *const thread = node->thread;
    const struct _st_thread *const stack = thread->borrowed_stack ? thread->borrowed_stack : thread;
    const st_utime_t deadline = thread->timer.deadline, clock = dump->vp->timers.now;
    FILE *const out = dump->out;

    print_label(out, "  ", thread);
    if (thread->state == ST__PARKED) {
        print_object(out, node);
        print_duration(out, " for ", dump->now - thread->state_time);
        if (node->has_timeout)
            print_duration(out, ", timeout in ", deadline > clock ? deadline - clock : 0);
    }
    if (stack_used > 0)
        fprintf(out, "; stack %zu of %zu bytes", stack_used,
                stack->chunk ? stack->chunk->pool->stack_size : dump->tracer.primordial.size);
    fputs(node->is_deadlocked ? "; DEADLOCKED\n" : "\n", out);
}

static void print_group(const struct thread_dump *dump, const struct group *group)
{
    const bool is_parked = group->listed[0]->thread->state == ST__PARKED;
    char start[ST__LOCATION_TEXT_SIZE];

    if (group->start)
        st__format_function_name(dump->tracer.images, group->start, start);
    fprintf(dump->out, "%zu thread%s %s%s%s, %s%s\n", group->member_count,
            get_plural_suffix(group->member_count), is_parked ? "waiting (" : "", group->state,
            is_parked ? ")" : "", group->start ? "started at " : "primordial",
            group->start ? start : "");
    for (size_t i = 0; i < group->member_count && i < MAX_LISTED_COUNT; i++)
        print_member(dump, group->listed[i], group->stack_used[i]);
    if (group->member_count > MAX_LISTED_COUNT)
        fprintf(dump->out, "  and %zu more\n", group->member_count - MAX_LISTED_COUNT);
    st__trace_write(dump->tracer.images, &group->trace, dump->out);
    fputc('\n', dump->out);
}

static void print_deadlock(FILE *out, const struct st__wait_node *first)
{
    const struct st__wait_node *node = first;
    size_t length = 0;

    do
        length++;
    while ((node = node->blocker) != first);
    fprintf(out, "DEADLOCK of %zu threads\n", length);
    for (size_t i = 0; i < length && i < MAX_CYCLE_LISTED_COUNT; i++, node = node->blocker) {
        print_label(out, "  ", node->thread);
        print_object(out, node);
        fputc('\n', out);
    }
    if (length > MAX_CYCLE_LISTED_COUNT)
        fprintf(out, "  and %zu more\n", length - MAX_CYCLE_LISTED_COUNT);
    fputc('\n', out);
}

static void print_dump(const struct thread_dump *dump)
{
    const struct st__vp *const vp = dump->vp;
    size_t deadlock_count = 0;

    fprintf(dump->out, "VP of OS thread %d: %zu thread%s, %" PRIu64 " switches\n\n",
            (int)vp->os_thread_id, dump->graph.count, get_plural_suffix(dump->graph.count),
            vp->run_queue.head);
    for (size_t i = 0; i < dump->graph.count; i++)
        if (dump->graph.nodes[i].is_cycle_start && deadlock_count++ < MAX_LISTED_COUNT)
            print_deadlock(dump->out, &dump->graph.nodes[i]);
    if (deadlock_count > MAX_LISTED_COUNT)
        fprintf(dump->out, "and %zu more deadlocks\n\n", deadlock_count - MAX_LISTED_COUNT);
    for (const struct group *group = dump->groups; group; group = group->next)
        print_group(dump, group);
}

int st__dump_threads(const struct st__vp *vp, FILE *out)
{
    struct thread_dump *const dump = malloc(sizeof *dump);
    int result = -1;

    if (!dump)
        return -1;
    *dump = (struct thread_dump){
        .vp = vp,
        .out = out,
        .now = st__get_monotonic_time(),
        .tracer = {st__images_open(true), st__get_os_stack_range(vp)},
        .last = &dump->groups,
    };
    if (dump->tracer.images && st__wait_graph_build(&dump->graph, vp) == 0)
        result = build_groups(dump);
    if (result == 0)
        print_dump(dump);

    for (struct group *group = dump->groups, *next; group; group = next) {
        next = group->next;
        free(group);
    }
    st__wait_graph_free(&dump->graph);
    st__images_close(dump->tracer.images);
    free(dump);
    return result;
}
