/* Admission control: whether the process has the descriptors and memory for one more connection. */
#ifndef ST_ADMISSION_H
#define ST_ADMISSION_H

#include "st.h"

#include <stddef.h>

/* As a `descriptor_reserve`: one for each connection, up to a total that depends on the limit. */
constexpr int ST__DEFAULT_DESCRIPTOR_RESERVE = -1;

/* What one accept loop needs, and what it last measured. Zero is the initial state. */
struct st__admission {
    /* Set by the accept loop. */
    int descriptor_reserve; /* free descriptors to keep for each connection */
    int vp_count;           /* accept loops that spend the same measured headroom */
    size_t stack_size;

    int credit_count; /* connections that can be accepted without another measurement */
    st_utime_t measured_at;
    bool has_memory_limit; /* RLIMIT_AS or RLIMIT_DATA was finite then */

    /* This loop's part of the process-wide totals. */
    int published_connection_count;
    long published_default_count;    /* connections that have the default reserve */
    long published_descriptor_count; /* descriptors of an explicit reserve */

    void *held_memory; /* mapped from st__admission_begin() until st__admission_end() */
    size_t held_size;
};

/*
 * Returns 0 if a loop that has `connection_count` connections may accept another, or -1 with EMFILE
 * or ENOMEM. After 0, create the handler's thread and call st__admission_end(), without a switch.
 */
int st__admission_begin(struct st__admission *admission, int connection_count);
void st__admission_end(struct st__admission *admission);

/* Reports that the loop's connections have decreased to `connection_count`. */
void st__admission_release(struct st__admission *admission, int connection_count);

/* Returns whether any accept loop of the process has connections that will release resources. */
bool st__admission_has_connections(void);

/* Returns whether a new descriptor is part of the headroom, so an optional one should be closed. */
bool st__admission_is_reserved(int osfd);

#endif
