/* Resolving the definitions that the hooks override, with dlsym(RTLD_NEXT). */
#include "hook.h"

#include <dlfcn.h>
#include <stdlib.h>

struct st__next st__next;

static void *resolve_symbol(const char *name)
{
    void *function = dlsym(RTLD_NEXT, name);

    /* If libc precedes libst-hook in the search order, its definition is the default one. */
    if (!function && !(function = dlsym(RTLD_DEFAULT, name))) {
        fprintf(stderr,
                "st: libst-hook cannot resolve symbol %s; it needs libc as a shared library\n",
                name);
        abort();
    }
    return function;
}

#define RESOLVE_NEXT(name) st__next.name = (typeof(name) *)resolve_symbol(#name);
#define REDIRECT_LIBST(name) st__libc.name = (typeof(name) *)resolve_symbol(#name);

/* Returns true if a library that precedes libst-hook, such as libtsan, intercepts pthread calls. */
static bool has_pthread_interposer(void)
{
    const void *const first = dlsym(RTLD_DEFAULT, "pthread_mutex_unlock");

    return first != (void *)pthread_mutex_unlock && first != (void *)st__next.pthread_mutex_unlock;
}

/* The first call precedes main(), so no other OS thread can be reading the tables. */
void st__resolve_next(void)
{
    ST__PRESERVE_ERRNO {
        ST__NEXT_CALLS(RESOLVE_NEXT)
        ST__LIBC_IO_CALLS(REDIRECT_LIBST)

        /* An interposer sees libst's unlocks and thread creations, so it must see the rest too. */
        if (!has_pthread_interposer()) {
            ST__LIBC_PTHREAD_CALLS(REDIRECT_LIBST)
        }
    }
}
