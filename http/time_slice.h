/*
 * Fairness between connections. A connection adds up the estimated cost of its work since it last
 * switched, which needs no clock. Past one time slice it passes the CPU gate, which lets the VP
 * poll between such slices however many connections have them.
 */
#ifndef ST_TIME_SLICE_H
#define ST_TIME_SLICE_H

#include "net/net_internal.h"

/* Ordinary requests, pipelines of 16 and writes of 64 KiB stay below it. */
constexpr size_t ST__TIME_SLICE_NS = 24'000;

/* Estimated costs, to which those of the bytes are added. */
constexpr size_t ST__REQUEST_COST_NS = 1000;
constexpr size_t ST__SYSTEM_CALL_COST_NS = 4000;
constexpr size_t ST__BUFFERED_CALL_COST_NS = 50;
constexpr size_t ST__COPIED_BYTES_PER_NS = 4;

struct st__time_slice {
    uint64_t switch_count; /* st__get_switch_count() when the slice began */
    size_t cost_ns;
    st_utime_t charged_until; /* the gate is charged up to this time; 0 if it was not passed */
};

ST__SLOW void st__renew_time_slice(struct st__time_slice *slice, st_stream_t stream,
                                   enum st__direction direction, size_t cost_ns,
                                   st_utime_t timeout);

/*
 * Charges `cost_ns` to `slice`. Can switch, for up to `timeout`, with `direction` of `stream` busy.
 * It cannot fail: an interrupt, a cancellation or an abort is left for the caller's next wait.
 */
static inline void st__charge_transfer(struct st__time_slice *slice, st_stream_t stream,
                                       enum st__direction direction, size_t cost_ns,
                                       st_utime_t timeout)
{
    if (slice->switch_count != st__get_switch_count())
        *slice = (struct st__time_slice){.switch_count = st__get_switch_count()};
    if (ST__UNLIKELY((slice->cost_ns += cost_ns) > ST__TIME_SLICE_NS))
        st__renew_time_slice(slice, stream, direction, cost_ns, timeout);
}

#endif
