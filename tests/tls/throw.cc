/* Throwing and catching for unwind_test.c, whose harness headers are C only. */

extern "C" [[noreturn]] void throw_exception()
{
    throw 1;
}

extern "C" bool catch_exception(void *(*function)(void *), void *arg)
{
    try {
        function(arg);
    } catch (int) {
        return true;
    }
    return false;
}
