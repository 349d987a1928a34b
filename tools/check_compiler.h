/* The Makefile preprocesses this first, so that an unsupported compiler reports only this error. */
#if defined(__clang__) ? __clang_major__ < 22 : __GNUC__ < 16
#error libst requires GCC 16 or clang 22, or later: select one with make CC=COMPILER
#endif
