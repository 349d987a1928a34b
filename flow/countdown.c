/* Creates and destroys latches and futures, and indexes them by name for each VP. */
#include "countdown.h"

#include <search.h>
#include <string.h>

/* ---- Names ---- */

static thread_local struct {
    void *tree; /* a tsearch() tree of the named countdowns */
    struct st__cleanup cleanup;
} names;

static int compare_names(const void *left, const void *right)
{
    const struct st__countdown *const a = left, *const b = right;

    return a->kind != b->kind ? (int)a->kind - (int)b->kind : strcmp(a->name, b->name);
}

static void clear_names(struct st__cleanup *cleanup)
{
    cleanup->run = nullptr;
    while (names.tree)
        tdelete(*(void **)names.tree, &names.tree, compare_names);
}

static int add_name(struct st__countdown *countdown, const char *name, size_t size)
{
    if (!names.cleanup.run)
        st__push_vp_cleanup(&names.cleanup, clear_names);
    countdown->name = memcpy(countdown + 1, name, size);

    void *const *const tree_node = tsearch(countdown, &names.tree, compare_names);

    return tree_node && *tree_node == countdown ? 0 : st__fail(tree_node ? EEXIST : ENOMEM);
}

void *st__countdown_find(enum st__countdown_kind kind, const char *name)
{
    if (!name || !st__vp)
        return st__fail_null(name ? EPERM : EINVAL);

    void *const *const found =
        tfind(&(struct st__countdown){.kind = kind, .name = name}, &names.tree, compare_names);

    return found ? *found : st__fail_null(ENOENT);
}

/* ---- Creation and destruction ---- */

void *st__countdown_new(enum st__countdown_kind kind, const char *name, int count)
{
    const size_t name_size = name ? strlen(name) + 1 : 0;
    struct st__countdown *const countdown = st__local_new(sizeof *countdown, name_size);

    if (!countdown)
        return nullptr;
    countdown->kind = kind;
    countdown->remaining_count = count;
    st__queue_init(&countdown->waiters);
    if (!name || add_name(countdown, name, name_size) == 0)
        return countdown;
    st__local_free(&countdown->local);
    return nullptr;
}

int st__countdown_destroy(void *handle)
{
    struct st__countdown *const countdown = handle;

    if (st__local_check_destroy(countdown) < 0)
        return -1;
    if (!st__queue_is_empty(&countdown->waiters))
        return st__fail(EBUSY);
    if (countdown->name && !st__is_orphaned(countdown))
        tdelete(countdown, &names.tree, compare_names);
    st__local_free(&countdown->local);
    return 0;
}
