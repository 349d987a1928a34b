/* A generator that never yields is a call on a borrowed stack. */
#include "borrowed_stack.h"

#include <st_flow.h>
#include <stdlib.h>

KEEP_FRAME void *call_on_borrowed_stack(void *(*start)(void *arg), void *arg)
{
    st_gen_t generator = st_gen_new(start, arg, 0);
    void *result;

    if (st_gen_resume(generator, nullptr, &result) != 0 || st_gen_destroy(generator) < 0)
        abort();
    return result;
}
