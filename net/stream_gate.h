/* Waiting at the CPU gate on behalf of a stream, for transports and their handshakes. */
#ifndef ST_STREAM_GATE_H
#define ST_STREAM_GATE_H

#include "core/runtime.h"
#include "stream.h"

/*
 * st__gate_wait(), within the deadline of `direction`. As in st__stream_wait(), the stream is in
 * use meanwhile, and st_stream_abort() ends the wait with ECONNABORTED.
 */
static inline int st__stream_wait_at_gate(st_stream_t stream, enum st__direction direction,
                                          enum st__work_class work_class, st_utime_t timeout)
{
    struct st__stream_side *const side = direction == ST__INPUT ? &stream->in : &stream->out;
    int result = 0;

    if (!side->error && !st__gate_is_open(work_class)) {
        side->waiter = st__get_current_thread();
        result =
            st__gate_wait(work_class, st__min(timeout, st__get_remaining_time(side->deadline)));
        side->waiter = nullptr;
    }
    return side->error ? st__fail(side->error) : result;
}

/*
 * Called after a wait for input. The next ST__BULK_SIZE bytes in each direction are probably a
 * request and its reply, so they do not queue behind continuing transfers. They are still charged
 * to ST__WORK_BULK: as ST__WORK_STARTED, a steady load of replies would starve new handshakes.
 */
static inline void st__renew_gate_exemption(st_stream_t stream)
{
    stream->in.gate_exempt_size = stream->out.gate_exempt_size = ST__BULK_SIZE;
}

/* Accounts for a bulk step that returned `result`. One that moved no data ends the exemption. */
static inline void st__spend_gate_exemption(struct st__stream_side *side, ssize_t result)
{
    if (result > 0)
        side->gate_exempt_size -= st__min(side->gate_exempt_size, (size_t)result);
    else
        side->gate_exempt_size = 0;
}

#endif
