/* The end of a connection's time slice: charging the CPU gate, and waiting for it. */
#include "time_slice.h"

#include "net/net_internal.h"

constexpr size_t NS_PER_US = 1000;

static void wait_for_next_slice(struct st__time_slice *slice, st_stream_t stream,
                                enum st__direction direction, size_t cost_ns, st_utime_t timeout)
{
    struct st__stream_side *const side = direction == ST__INPUT ? &stream->in : &stream->out;

    /* A handler can far exceed the estimates, so a slice without a switch is measured. */
    if (slice->charged_until && st__gate_begin_step() > slice->charged_until)
        st__gate_end_step(ST__WORK_BULK, slice->charged_until);
    if (timeout != ST_UTIME_NO_WAIT && !side->waiter) {
        const bool was_busy = side->is_busy;

        side->is_busy = true;
        if (st__stream_wait_at_gate(stream, direction, ST__WORK_BULK, timeout) < 0 &&
            errno == EINTR)
            st__abort_wait(st__get_current_thread(), ST__INTERRUPT);
        side->is_busy = was_busy;
        if (direction == ST__OUTPUT)
            st__schedule_flush(stream);
    }

    /* The estimate is charged in advance: a slice that ends in a switch cannot be measured. */
    const st_utime_t now = st__gate_begin_step(), cost_us = cost_ns / NS_PER_US;

    st__gate_end_step(ST__WORK_BULK, now - cost_us);
    *slice = (struct st__time_slice){.switch_count = st__get_switch_count(),
                                     .charged_until = now + cost_us};
}

void st__renew_time_slice(struct st__time_slice *slice, st_stream_t stream,
                          enum st__direction direction, size_t cost_ns, st_utime_t timeout)
{
    ST__PRESERVE_ERRNO
        wait_for_next_slice(slice, stream, direction, cost_ns, timeout);
}
