/* Saving and restoring the thread-local arguments of std::call_once(). */
#include "cxx_once.h"

#include <dlfcn.h>
#include <string.h>

#define ONCE_PROXY_SYMBOL "__once_proxy"
#define ONCE_CALL_SYMBOL "_ZSt11__once_call"
#define ONCE_CALLABLE_SYMBOL "_ZSt15__once_callable"

/* These are defined if libstdc++ was linked into the program or loaded with it. */
[[gnu::weak]] void run_once_callable(void) __asm__(ONCE_PROXY_SYMBOL);
[[gnu::weak]] extern thread_local void *once_call __asm__(ONCE_CALL_SYMBOL);
[[gnu::weak]] extern thread_local void *once_callable __asm__(ONCE_CALLABLE_SYMBOL);

/* Finds the variables in a libstdc++ that dlopen() has loaded, if `routine` belongs to one. */
static void find_loaded_variables(void (*routine)(void), void **variables[static 2])
{
    Dl_info info;

    if (!dladdr((void *)routine, &info) || !info.dli_sname ||
        strcmp(info.dli_sname, ONCE_PROXY_SYMBOL) != 0)
        return;

    void *const library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);

    if (!library)
        return;
    variables[0] = (void **)dlsym(library, ONCE_CALL_SYMBOL);
    variables[1] = (void **)dlsym(library, ONCE_CALLABLE_SYMBOL);
    dlclose(library);
}

struct st__once_arguments st__save_once_arguments(void (*routine)(void))
{
    struct st__once_arguments arguments = {};

    if (routine == run_once_callable) {
        arguments.variables[0] = &once_call;
        arguments.variables[1] = &once_callable;
    } else {
        ST__PRESERVE_ERRNO
            find_loaded_variables(routine, arguments.variables);
    }
    for (size_t i = 0; i < 2; i++)
        if (arguments.variables[i])
            arguments.values[i] = *arguments.variables[i];
    return arguments;
}

void st__restore_once_arguments(const struct st__once_arguments *arguments)
{
    for (size_t i = 0; i < 2; i++)
        if (arguments->variables[i])
            *arguments->variables[i] = arguments->values[i];
}
