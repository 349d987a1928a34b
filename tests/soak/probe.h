/* The protocol between process.c and probe.c. A request is one byte on the server's stdin. */
#ifndef PROBE_H
#define PROBE_H

enum : char { PROBE_MEASURE = 'm', PROBE_FAIL_ALLOCATIONS = 's', PROBE_ALLOW_ALLOCATIONS = 'f' };

/* Each reply, on the server's stdout, ends with this prefix, the heap size and a newline. */
#define PROBE_REPLY_PREFIX "heap in use: "

#endif
