/* Lists each VP's objects, to mark them ST__ORPHANED when it is destroyed. */
#include "vp_local.h"

#include <stdlib.h>
#include <string.h>

static thread_local struct {
    struct st__link objects; /* zero until the VP's first object */
    struct st__cleanup cleanup;
} registry;

static void orphan_objects(struct st__cleanup *)
{
    ST__FOR_EACH (link, &registry.objects) {
        ST__CONTAINER_OF(link, struct st__local, link)->vp = ST__ORPHANED;
        st__list_init(link);
    }
    registry.objects.next = nullptr;
}

static void *register_object(struct st__vp *vp, struct st__local *object, size_t size)
{
    if (!registry.objects.next) {
        st__list_init(&registry.objects);
        st__push_vp_cleanup(&registry.cleanup, orphan_objects);
    }
    /* calloc() would bypass malloc's per-thread cache. */
    memset(object + 1, 0, size - sizeof *object);
    object->vp = vp;
    st__list_append(&registry.objects, &object->link);
    return object;
}

void *st__local_new(size_t size, size_t extra_size)
{
    struct st__vp *const vp = st__vp;
    struct st__local *const object = vp ? malloc(size + extra_size) : st__fail_null(EPERM);

    return object ? register_object(vp, object, size) : nullptr;
}

void st__local_free(struct st__local *object)
{
    st__list_remove(&object->link);
    ST__PRESERVE_ERRNO
        free(object);
}

/* ---- Free lists of closed objects ---- */

static void free_closed_objects(struct st__cleanup *cleanup)
{
    struct st__closed_list *const closed =
        ST__CONTAINER_OF(cleanup, struct st__closed_list, cleanup);

    ST__FOR_EACH (link, &closed->objects)
        free(ST__CONTAINER_OF(link, struct st__local, link));
    closed->objects.next = nullptr;
}

void *st__local_new_reusable(struct st__closed_list *closed, size_t size)
{
    if (!closed->objects.next || st__list_is_empty(&closed->objects))
        return st__local_new(size, 0);

    struct st__local *const object = ST__CONTAINER_OF(closed->objects.next, struct st__local, link);

    st__list_remove(&object->link);
    return register_object(st__vp, object, size);
}

void st__local_recycle(struct st__closed_list *closed, struct st__local *object)
{
    if (st__is_orphaned(object)) {
        st__local_free(object);
        return;
    }
    if (!closed->objects.next) {
        st__list_init(&closed->objects);
        st__push_vp_cleanup(&closed->cleanup, free_closed_objects);
    }
    object->vp = ST__CLOSED;
    st__list_remove(&object->link);
    st__list_append(&closed->objects, &object->link);
}
