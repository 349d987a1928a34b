/* The request loop of an HTTP connection: keep-alive, pipelining and closing. */
#include "exchange.h"
#include "net/net_internal.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

/* Results of read_head() other than 0 and an error status. */
enum : int { CLOSE_WITHOUT_RESPONSE = -1, EMPTY_LINE = -2 };

/* Some clients send an empty line after a body (RFC 9112, section 2.2). */
constexpr int MAX_EMPTY_LINE_COUNT = 4;

/* Stored on the thread's stack. A connection holds no heap memory between requests. */
struct connection {
    struct st__cleanup cleanup; /* runs if the thread exits inside a handler */
    bool is_in_handler;
    bool can_detach; /* st_http_serve() may return while the connection is idle */
    struct st_http http;
};

/* ---- Reading a head ---- */

/* Reads the rest of a partial head within head_timeout. A complete one needs no clock read. */
ST__SLOW static int wait_for_complete_head(st_http_t http, struct st__head_scanner *scanner,
                                           const char **data)
{
    const struct st_http_limits *const limits = &http->limits;
    int status = 0;

    st_stream_deadline(http->stream, POLLIN, limits->head_timeout);
    while (status == 0 && !scanner->is_complete) {
        const ssize_t size =
            st_stream_peek(http->stream, data, scanner->scanned_size + 1, ST_UTIME_NO_TIMEOUT);

        if (size < 0)
            status = errno == ETIME ? 408 : errno == ENOMEM ? 503 : CLOSE_WITHOUT_RESPONSE;
        else if ((size_t)size == scanner->scanned_size)
            status = 400;
        else
            status =
                st__scan_head(scanner, *data, (size_t)size, limits->line_size, limits->head_size);
    }
    st_stream_deadline(http->stream, POLLIN, ST_UTIME_NO_TIMEOUT);
    return status;
}

/*
 * Sends the buffered responses if the next read is going to wait, as that read would. A client that
 * does not accept them is then subject to stall_timeout, instead of idle_timeout first.
 */
static int flush_before_idle(st_http_t http)
{
    st_stream_t stream = http->stream;

    if (st__buffer_get_size(&stream->in.buffer) || !stream->fd->is_drained)
        return 0;
    return st__stream_try_flush(stream) ? st_http_flush(http, ST_UTIME_NO_TIMEOUT) : 0;
}

/* Returns true if input is buffered. */
static inline bool await_request(st_http_t http, st_utime_t timeout, bool can_detach)
{
    st_stream_t stream = http->stream;

    if (st__has_next_request(stream))
        return true;
    return flush_before_idle(http) == 0 &&
           (can_detach ? st__await_request_or_detach(stream, timeout)
                       : st_await_request(stream, timeout)) > 0;
}

static int read_head(st_http_t http, st_utime_t timeout, bool can_detach)
{
    struct st__head_scanner scanner = {};
    struct st__buffer *const input = &http->stream->in.buffer;

    if (!await_request(http, timeout, can_detach))
        return CLOSE_WITHOUT_RESPONSE;

    const char *data = input->data + input->start;
    ssize_t size = (ssize_t)st__buffer_get_size(input);
    int status =
        st__scan_head(&scanner, data, (size_t)size, http->limits.line_size, http->limits.head_size);

    if (status == 0 && !scanner.is_complete) {
        status = wait_for_complete_head(http, &scanner, &data);
        size = st_stream_peek(http->stream, &data, 0, ST_UTIME_NO_WAIT);
    }
    http->request.is_head = size >= 5 && memcmp(data, "HEAD ", 5) == 0; /* also for errors */
    if (status == 0) {
        status =
            scanner.line_count > 0 ? st__parse_head(&http->request, data, &scanner) : EMPTY_LINE;
        st__buffer_drop(input, scanner.scanned_size);
        st__http_charge_time_slice(http, ST__INPUT, ST__REQUEST_COST_NS + scanner.scanned_size,
                                   ST_UTIME_NO_TIMEOUT);
    }
    return status;
}

/* ---- One exchange ---- */

/*
 * Returns true if no more input can follow a request without keep-alive (RFC 9112, section 9.6), so
 * that no lingering close is needed. An empty line can follow a body, and close_notify can follow
 * on TLS.
 */
static bool is_input_finished(const struct st_http *http)
{
    const struct st_stream *const stream = http->stream;

    return http->request.content_length == 0 && http->response.framing != ST__UPGRADED &&
           !stream->transport && stream->fd->is_drained && !st__buffer_get_size(&stream->in.buffer);
}

/* Returns true unless requests with `method` normally have no body. `method` may be null. */
static bool is_upload_method(const char *method)
{
    return method && !st__has_list_member("GET,HEAD,OPTIONS,DELETE,TRACE,CONNECT", method);
}

/*
 * Prepares the lingering close after the last response. Some clients send a body without
 * Content-Length or Transfer-Encoding, and would get EPIPE before they read the response.
 */
static void predict_remaining_input(st_http_t http)
{
    if (http->request.content_length == 0 && is_upload_method(http->request.method) &&
        !st_http_header(http, "Content-Length"))
        http->stream->expects_input = true;
    else if (!http->request.is_keep_alive && is_input_finished(http))
        http->stream->in.is_shut_down = true;
}

/* Returns true if the response is complete. */
static inline bool finish_response(st_http_t http, bool has_handler_failed)
{
    const bool is_complete = st__response_finish(http, has_handler_failed);

    /* Only a reset shows that a response delimited by the end of the connection is truncated. */
    if (!is_complete && http->response.framing == ST__FRAMING_CLOSE) {
        st_http_flush(http, ST_UTIME_NO_TIMEOUT);
        st_stream_abort(http->stream);
    }
    return is_complete;
}

/* Serves one request. Returns true if the connection can be kept alive. */
static bool serve_request(struct connection *connection, st_site_t site, st_utime_t timeout)
{
    st_http_t http = &connection->http;
    int status, empty_line_count = 0;

    /* A detached connection would lose empty_line_count. */
    while ((status = read_head(http, timeout, connection->can_detach && empty_line_count == 0)) ==
               EMPTY_LINE &&
           empty_line_count < MAX_EMPTY_LINE_COUNT)
        empty_line_count++;
    if (ST__UNLIKELY(status != 0)) {
        http->response.should_close = true;
        http->stream->expects_input = is_upload_method(http->request.method);
        if (status != CLOSE_WITHOUT_RESPONSE)
            st__response_send_status(http, status == EMPTY_LINE ? 400 : status);
        return false;
    }
    if (http->request.content_length == ST__CHUNKED) {
        http->body.state = ST__CHUNK_SIZE;
    } else if (http->request.content_length > 0) {
        http->body.state = ST__BODY_DATA;
        http->body.remaining_size = http->request.content_length;
    }
    connection->is_in_handler = true;

    const int result = st__site_dispatch(site, http);

    connection->is_in_handler = false;

    const bool is_complete = finish_response(http, result < 0);

    if (ST__UNLIKELY(http->response.should_close))
        predict_remaining_input(http);
    return is_complete && !http->response.should_close && !http->stream->out.error &&
           (http->body.state == ST__BODY_COMPLETE || st__body_skip(http) == 0);
}

static inline void release_exchange(st_http_t http)
{
    if (http->request.blocks)
        st__request_free(&http->request);
    if (http->body_buffer.maximum_capacity)
        st__body_buffer_release(http);
    if (http->response.field_lines.data)
        st__buffer_release(&http->response.field_lines);
}

/* The cleanup for a thread that exits inside a handler. */
static void abort_exchange(struct st__cleanup *cleanup)
{
    struct connection *const connection = ST__CONTAINER_OF(cleanup, struct connection, cleanup);

    if (connection->http.response.framing == ST__FRAMING_CLOSE)
        st_stream_abort(connection->http.stream);
    release_exchange(&connection->http);
}

/* Sends the last response, with the FIN in the same packet, and discards an unread body. */
static void close_output(st_http_t http)
{
    const bool discards_body = st__body_is_discardable(http);

    /* Otherwise the stream's lingering close discards the body. */
    http->stream->expects_input |=
        !discards_body && http->body.state != ST__BODY_COMPLETE && !http->body.error;
    if (!st__buffer_get_size(&http->stream->out.buffer) && !discards_body)
        return;
    st__set_option(http->stream->fd->osfd, IPPROTO_TCP, TCP_CORK, 1);
    if (st_stream_shutdown(http->stream, http->limits.stall_timeout) < 0) {
        if (errno == ETIME)
            st_stream_abort(http->stream);
    } else if (discards_body) {
        st__body_discard(http);
    }
}

/* Runs when st_http_serve() returns, and when a handler's C++ exception unwinds it. */
static void finish_connection(struct connection *connection)
{
    st_http_t http = &connection->http;

    if (connection->is_in_handler) {
        http->response.should_close = true;
        finish_response(http, true);
        predict_remaining_input(http);
    }
    st__remove_thread_cleanup(&connection->cleanup);
    release_exchange(http);
    close_output(http);
}

/* Not inlined, so that its return address shows whether a caller has work left. */
[[gnu::noinline]] void st_http_serve(st_stream_t stream, void *site)
{
    if (st__check_reader(site ? stream : nullptr) < 0)
        return;

    const struct st_http_limits *const limits = st__site_get_limits(site);
    void *arena[ST__REQUEST_ARENA_SIZE / sizeof(void *)];
    [[gnu::cleanup(finish_connection)]] struct connection connection = {
        .can_detach = st__enable_detaching(stream, st__get_server_handler(), site,
                                           __builtin_return_address(0)),
        .http = {.stream = stream, .body_budget = st__site_get_body_budget(site)}};
    st_http_t http = &connection.http;
    const bool is_kept_alive = stream->server.resumed_deadline && stream->server.has_request;

    st__push_thread_cleanup(&connection.cleanup, abort_exchange);
    stream->is_request_response = true;
    for (st_utime_t timeout = is_kept_alive ? limits->idle_timeout : limits->head_timeout;;
         timeout = limits->idle_timeout) {
        http->limits = *limits;
        http->request = (struct st__request){.arena = arena};
        http->body = (struct st__body){};
        http->response = (struct st__response){};
        if (!serve_request(&connection, site, timeout))
            break;
        release_exchange(http);
    }
}
