/* Intrusive circular doubly linked lists. A list's head is a sentinel link. */
#ifndef ST_LIST_H
#define ST_LIST_H

#include <stddef.h>

struct st__link {
    struct st__link *next, *prev;
};

/* The `type` whose `member` is at `pointer`. */
#define ST__CONTAINER_OF(pointer, type, member)                                                    \
    ((type *)(void *)((char *)(pointer) - offsetof(type, member)))

/* Iterates over `list` from first to last. The body may remove `link`. */
#define ST__FOR_EACH(link, list)                                                                   \
    for (struct st__link * (link) = (list)->next, *link##_after = (link)->next; (link) != (list);  \
         (link) = link##_after, link##_after = (link)->next)

static inline void st__list_init(struct st__link *list)
{
    list->next = list;
    list->prev = list;
}

static inline bool st__list_is_empty(const struct st__link *list)
{
    return list->next == list;
}

static inline size_t st__list_get_length(const struct st__link *list)
{
    size_t length = 0;

    for (const struct st__link *link = list->next; link != list; link = link->next)
        length++;
    return length;
}

static inline void st__list_append(struct st__link *list, struct st__link *link)
{
    struct st__link *const last = list->prev;

    link->next = list;
    last->next = link;
    link->prev = last;
    list->prev = link;
}

static inline void st__list_remove(struct st__link *link)
{
    struct st__link *const next = link->next, *const prev = link->prev;

    prev->next = next;
    next->prev = prev;
}

/* Removes `link` and reinitializes it, so that a second removal has no effect. */
static inline void st__list_detach(struct st__link *link)
{
    st__list_remove(link);
    st__list_init(link);
}

#endif
