/* A C program that loads the library argv[1], and calls its function argv[2] on two threads. */
#include <dlfcn.h>
#include <err.h>
#include <st_hook.h>

static int (*function)(void);
static int success_count;

static void *call_function(void *unused)
{
    const int result = function();

    success_count += result;
    return unused;
}

int main(int, char **argv)
{
    void *const library = dlopen(argv[1], RTLD_NOW);

    if (!library || !(function = (typeof(function))dlsym(library, argv[2])))
        errx(1, "%s", dlerror());
    if (st_init() < 0 || st_hook_enable(1) < 0)
        err(1, "cannot enable hooks");

    st_thread_t other = st_thread_create(call_function, nullptr, 1, 0);

    call_function(nullptr);
    st_thread_join(other, nullptr);
    return success_count != 2;
}
