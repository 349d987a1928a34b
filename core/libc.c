/* The initial table of libc calls, which libst-hook overwrites. */
#include "libc.h"

#define LIBC_ENTRY(name) name,

struct st__libc st__libc = {ST__LIBC_CALLS(LIBC_ENTRY)};
