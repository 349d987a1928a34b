/* The state of one HTTP request and its response, and the functions that share it. */
#ifndef ST_EXCHANGE_H
#define ST_EXCHANGE_H

#include "body_buffer.h"
#include "net/net_internal.h"
#include "request.h"
#include "time_slice.h"

/* An unread body is skipped to keep the connection alive, if at most this much remains. */
constexpr int ST__MAX_SKIPPED_BODY_SIZE = 64 * 1024;

/* The part of the request body that the parser expects next. */
enum st__body_state {
    ST__BODY_COMPLETE,
    ST__BODY_DATA,
    ST__CHUNK_END,
    ST__CHUNK_SIZE,
    ST__TRAILERS
};

struct st__body {
    enum st__body_state state;
    int error, status;      /* after a fatal error: the errno value and the response status */
    int64_t remaining_size; /* of the body, or of the chunk */
    int64_t consumed_size;  /* of decoded body data */
    int64_t extension_size; /* total bytes of chunk-size lines beyond MAX_PLAIN_CHUNK_LINE_SIZE */
    st_utime_t lag_us;      /* time waited for input, minus the credit for bytes received */
};

/* How the end of the response body is delimited (RFC 9112, section 6.3). */
enum st__framing {
    ST__RESPONSE_NOT_STARTED,
    ST__FRAMING_NO_BODY,
    ST__FRAMING_LENGTH,
    ST__FRAMING_CHUNKED,
    ST__FRAMING_CLOSE,
    ST__UPGRADED,
};

struct st__response {
    enum st__framing framing;
    bool should_close;             /* the connection closes after this response */
    int64_t remaining_size;        /* of Content-Length */
    struct st__buffer field_lines; /* the handler's unsent headers; later, its trailers */
};

struct st_http {
    st_stream_t stream;
    struct st_http_limits limits;
    struct st__request request;
    struct st__body body;
    struct st__response response;
    struct st__body_budget *body_budget; /* the site's */
    struct st__body_buffer body_buffer;
    struct st__time_slice time_slice;
};

static inline st_utime_t st__http_clamp_timeout(const struct st_http *http, st_utime_t timeout)
{
    return st__min(timeout, http->limits.stall_timeout);
}

static inline void st__http_charge_time_slice(st_http_t http, enum st__direction direction,
                                              size_t cost_ns, st_utime_t timeout)
{
    st__charge_transfer(&http->time_slice, http->stream, direction, cost_ns, timeout);
}

static inline bool st__body_is_too_large(const struct st_http *http)
{
    return http->body.remaining_size > http->limits.body_size - http->body.consumed_size;
}

/* ---- router.c ---- */

/*
 * Returns the address that the program has for st_http_serve(). In an executable that is not
 * position-independent it is a PLT entry, which the file that defines the function cannot see.
 */
typeof(st_http_serve) *st__get_server_handler(void);

const struct st_http_limits *st__site_get_limits(st_site_t site);
struct st__body_budget *st__site_get_body_budget(st_site_t site);

/* Calls the matching route's handler and returns its result, or sends an error status. */
int st__site_dispatch(st_site_t site, st_http_t http);

/* ---- request_body.c ---- */

/*
 * Discards the rest of the body. Errors: st_http_read's; EMSGSIZE, more than
 * ST__MAX_SKIPPED_BODY_SIZE remains.
 */
int st__body_skip(st_http_t http);

/*
 * Many clients send their whole body before they read, and lose the response if a write fails. So
 * after the last response, the rest of a body of known length is read and dropped for as long as it
 * keeps up body_rate. Any other input is left to the stream's lingering close, which has a
 * deadline.
 */
bool st__body_is_discardable(const struct st_http *http);
void st__body_discard(st_http_t http);

/* ---- response.c ---- */

/* Returns 0 if the calling thread may start the response. Errors: EALREADY, it has started. */
int st__response_check_not_started(const struct st_http *http);

/* st_http_begin() for a response that does not depend on the request's body. */
int st__response_begin(st_http_t http, int status, const char *content_type, int64_t length);

/* Buffers "100 Continue" if the response has not started, and clears expects_continue. */
int st__response_send_continue(st_http_t http);

/* Removes every header called `name` that the handler has added. */
void st__response_remove_header(st_http_t http, const char *name);

/* Sends `status` with its reason phrase as a text/plain body, and the headers added so far. */
int st__response_send_status(st_http_t http, int status);

/* st__response_send_status(), after discarding the headers added so far. */
int st__response_replace_with_status(st_http_t http, int status);

/* Finishes the response after the handler has returned. Returns false if it is truncated. */
bool st__response_finish(st_http_t http, bool has_handler_failed);

#endif
