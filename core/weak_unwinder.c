/*
 * Keeps libgcc_s out of libst.so's dependencies. A function with a [[gnu::cleanup]] variable refers
 * to these two symbols of the unwinder, which a process has if it can throw a C++ exception. The
 * shared library is linked with --wrap for both, which leaves only the weak references below.
 */
#include <unwind.h>

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker defines these names. */
typedef _Unwind_Reason_Code personality_function(int version, _Unwind_Action actions,
                                                 _Unwind_Exception_Class exception_class,
                                                 struct _Unwind_Exception *exception,
                                                 struct _Unwind_Context *context);

[[gnu::weak]] personality_function __real___gcc_personality_v0;
[[gnu::weak]] void __real__Unwind_Resume(struct _Unwind_Exception *exception);

[[gnu::used]] personality_function __wrap___gcc_personality_v0;
[[gnu::used]] void __wrap__Unwind_Resume(struct _Unwind_Exception *exception);

/* pthread_exit() loads the unwinder privately. The VP's cleanup lists cover that case. */
_Unwind_Reason_Code __wrap___gcc_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class exception_class,
                                                struct _Unwind_Exception *exception,
                                                struct _Unwind_Context *context)
{
    if (!__real___gcc_personality_v0)
        return _URC_CONTINUE_UNWIND;
    return __real___gcc_personality_v0(version, actions, exception_class, exception, context);
}

void __wrap__Unwind_Resume(struct _Unwind_Exception *exception)
{
    __real__Unwind_Resume(exception);
}
/* NOLINTEND(bugprone-reserved-identifier) */
