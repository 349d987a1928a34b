/* Reading the request body: chunked decoding, the size limit and the minimum data rate. */
#include "exchange.h"

#include <limits.h>

/* The limit on a chunk-size line, including its extensions. */
constexpr int MAX_CHUNK_LINE_SIZE = 4096;

/* A chunk-size line without extensions: 16 hexadecimal digits and CRLF. */
constexpr int MAX_PLAIN_CHUNK_LINE_SIZE = 18;

/* The most that one read copies, which bounds how far it overruns a time slice. */
constexpr size_t MAX_READ_SIZE = 256 << 10;

/* The most that is read of a rejected body, so that an endless upload still ends in an error. */
constexpr int64_t MAX_DISCARD_SIZE = 1 << 30;

/* A client that pauses this long within a rejected body has probably stopped sending it. */
constexpr st_utime_t DISCARD_IDLE_TIMEOUT_US = 10'000'000;

static int set_fatal_error(struct st__body *body, int status, int error)
{
    body->status = status;
    return st__fail(body->error = error);
}

static int reject_malformed_body(struct st__body *body)
{
    return set_fatal_error(body, 400, EBADMSG);
}

int st_http_set_limits(st_http_t http, const struct st_http_limits *limits)
{
    if (!http || !limits || limits->body_size < 0)
        return st__fail(EINVAL);
    if (limits->body_size)
        http->limits.body_size = limits->body_size;
    if (limits->stall_timeout)
        http->limits.stall_timeout = limits->stall_timeout;
    if (limits->body_rate)
        http->limits.body_rate = limits->body_rate;
    return 0;
}

/* ---- The minimum data rate: only time spent waiting for input adds to lag_us ---- */

static size_t get_buffered_size(const struct st_http *http)
{
    return st__buffer_get_size(&http->stream->in.buffer);
}

/* Fills the stream's buffer, which is ST__BULK_SIZE once the body exceeds ST__BUFFER_SIZE. */
static ssize_t fill_input_buffer(st_http_t http, st_utime_t timeout)
{
    st_stream_t stream = http->stream;
    const bool is_bulk = http->body.consumed_size >= ST__BUFFER_SIZE && !stream->fd->is_drained &&
                         !get_buffered_size(http);

    stream->in.is_busy = true;

    const ssize_t read_size =
        st__stream_fill(stream, is_bulk ? ST__BULK_SIZE : MAX_CHUNK_LINE_SIZE, timeout);

    stream->in.is_busy = false;
    return read_size;
}

/* Reads into `buf`, or into the stream's buffer if `buf` is nullptr. EOF is a fatal error. */
static ssize_t wait_for_input(st_http_t http, void *buf, size_t size, st_utime_t timeout)
{
    struct st__body *const body = &http->body;
    const st_utime_t max_lag_us = http->limits.stall_timeout, start_time = st_utime();

    st_stream_deadline(http->stream, POLLIN, max_lag_us - st__min(max_lag_us, body->lag_us));

    const ssize_t read_size =
        buf ? st_stream_read(http->stream, buf, size, timeout) : fill_input_buffer(http, timeout);

    st_stream_deadline(http->stream, POLLIN, ST_UTIME_NO_TIMEOUT);
    body->lag_us += st_utime() - start_time;
    if (read_size < 0 && errno == ETIME && body->lag_us >= max_lag_us)
        return set_fatal_error(body, 408, ETIMEDOUT);
    return read_size == 0 ? set_fatal_error(body, 400, ENODATA) : read_size;
}

static void reduce_lag(st_http_t http, size_t size)
{
    struct st__body *const body = &http->body;
    const int rate = http->limits.body_rate;

    if (body->lag_us > 0)
        body->lag_us -= rate < 0 ? body->lag_us : st__min(body->lag_us, size * 1000000ULL / rate);
}

/* ---- Chunk framing. Each function consumes its whole element or nothing. ---- */

static const char *get_buffered_data(const struct st_http *http)
{
    const struct st__buffer *const buffer = &http->stream->in.buffer;

    return buffer->data ? buffer->data + buffer->start : "";
}

static int read_chunk_end(st_http_t http, st_utime_t timeout)
{
    while (get_buffered_size(http) < 2)
        if (wait_for_input(http, nullptr, 0, timeout) < 0)
            return -1;
    if (memcmp(get_buffered_data(http), "\r\n", 2) != 0)
        return reject_malformed_body(&http->body);
    http->body.state = ST__CHUNK_SIZE;
    st__buffer_drop(&http->stream->in.buffer, 2);
    return 0;
}

static int read_chunk_size(st_http_t http, st_utime_t timeout)
{
    struct st__body *const body = &http->body;
    const char *line_feed;

    while (!(line_feed = memchr(get_buffered_data(http), '\n',
                                st__min(get_buffered_size(http), MAX_CHUNK_LINE_SIZE)))) {
        if (get_buffered_size(http) >= MAX_CHUNK_LINE_SIZE)
            return reject_malformed_body(body);
        if (wait_for_input(http, nullptr, 0, timeout) < 0)
            return -1;
    }

    const char *const line = get_buffered_data(http);
    const int64_t length = line_feed + 1 - line;

    if (line_feed == line || line_feed[-1] != '\r' ||
        (body->remaining_size = st__parse_chunk_size(line, line_feed - 1)) < 0)
        return reject_malformed_body(body);

    /* Chunk extensions are limited too, or a small body could require unbounded input. */
    body->extension_size +=
        length > MAX_PLAIN_CHUNK_LINE_SIZE ? length - MAX_PLAIN_CHUNK_LINE_SIZE : 0;
    if (body->extension_size > http->limits.body_size && body->extension_size > MAX_CHUNK_LINE_SIZE)
        return set_fatal_error(body, 413, EMSGSIZE);
    body->state = body->remaining_size > 0 ? ST__BODY_DATA : ST__TRAILERS;
    st__buffer_drop(&http->stream->in.buffer, (size_t)length);
    st__http_charge_time_slice(http, ST__INPUT, (size_t)length, timeout);
    return 0;
}

static int read_trailers(st_http_t http, st_utime_t timeout)
{
    struct st__head_scanner scanner = {};
    int status;

    while (!(status = st__scan_head(&scanner, get_buffered_data(http), get_buffered_size(http), 0,
                                    http->limits.head_size)) &&
           !scanner.is_complete)
        if (wait_for_input(http, nullptr, 0, timeout) < 0)
            return -1;
    if (status == 0 && scanner.line_count > 0)
        status = st__parse_trailers(&http->request, get_buffered_data(http), &scanner);
    if (status)
        return set_fatal_error(&http->body, status,
                               status == 431   ? EMSGSIZE
                               : status == 503 ? ENOMEM
                                               : EBADMSG);
    http->body.state = ST__BODY_COMPLETE;
    return st_stream_consume(http->stream, scanner.scanned_size);
}

/* ---- Reading ---- */

/* Consumes framing. Returns 1 at body data within body_size, 0 at the body's end, or -1. */
static int advance_to_data(st_http_t http, st_utime_t timeout)
{
    struct st__body *const body = &http->body;

    if (body->error)
        return st__fail(body->error);
    for (int result = 0; result == 0;) {
        if (body->state == ST__BODY_COMPLETE)
            return 0;
        if (st__body_is_too_large(http))
            return set_fatal_error(body, 413, EMSGSIZE);
        if (http->request.expects_continue)
            result = st__response_send_continue(http);
        else if (body->state == ST__BODY_DATA)
            return 1;
        else if (body->state == ST__CHUNK_END)
            result = read_chunk_end(http, timeout);
        else if (body->state == ST__CHUNK_SIZE)
            result = read_chunk_size(http, timeout);
        else
            result = read_trailers(http, timeout);
    }
    return -1;
}

/* Consumes up to `size` bytes after advance_to_data() returned 1. A null `buf` discards them. */
static ssize_t consume_data(st_http_t http, void *buf, size_t size, st_utime_t timeout)
{
    struct st__body *const body = &http->body;
    ssize_t read_size;

    size = st__min(st__min(size, MAX_READ_SIZE), (size_t)body->remaining_size);
    if (buf && size >= ST__BUFFER_SIZE && !get_buffered_size(http)) {
        read_size = wait_for_input(http, buf, size, timeout);
    } else if ((read_size =
                    get_buffered_size(http) ? 0 : wait_for_input(http, nullptr, 0, timeout)) >= 0) {
        read_size = (ssize_t)st__min(size, get_buffered_size(http));
        if (buf)
            memcpy(buf, get_buffered_data(http), (size_t)read_size);
        st_stream_consume(http->stream, (size_t)read_size);
    }
    if (read_size < 0)
        return -1;
    reduce_lag(http, (size_t)read_size);
    body->consumed_size += read_size;
    if ((body->remaining_size -= read_size) == 0)
        body->state =
            http->request.content_length == ST__CHUNKED ? ST__CHUNK_END : ST__BODY_COMPLETE;
    st__http_charge_time_slice(
        http, ST__INPUT, ST__BUFFERED_CALL_COST_NS + (size_t)read_size / ST__COPIED_BYTES_PER_NS,
        timeout);
    return read_size;
}

ssize_t st_http_read(st_http_t http, void *buf, size_t size, st_utime_t timeout)
{
    if (!http || size > SSIZE_MAX || (!buf && size > 0))
        return st__fail(EINVAL);
    if (st__check_reader(http->stream) < 0)
        return -1;

    const int result = size > 0 ? advance_to_data(http, timeout) : 0;

    return result > 0 ? consume_data(http, buf, size, timeout) : result;
}

static int grow_buffer(st_http_t http, st_utime_t timeout)
{
    struct st__body *const body = &http->body;
    const int64_t maximum_remaining_size = http->request.content_length == ST__CHUNKED
                                               ? http->limits.body_size - body->consumed_size
                                               : body->remaining_size;

    if (st__body_buffer_grow(http, (size_t)maximum_remaining_size, timeout) == 0)
        return 0;
    if (errno == ENOMEM)
        body->status = 503;
    return errno == ENOBUFS ? set_fatal_error(body, 503, ENOBUFS) : -1;
}

/* The buffer grows with the bytes received, not with Content-Length. */
ssize_t st_http_read_all(st_http_t http, const char **body, st_utime_t timeout)
{
    if (!http || !body)
        return st__fail(EINVAL);
    if (st__check_reader(http->stream) < 0)
        return -1;

    struct st__body_buffer *const buffer = &http->body_buffer;

    for (int result; (result = advance_to_data(http, timeout)) != 0;) {
        if (result < 0 || (buffer->size + 1 >= buffer->capacity && grow_buffer(http, timeout) < 0))
            return -1;

        const ssize_t read_size = consume_data(http, buffer->data + buffer->size,
                                               buffer->capacity - buffer->size - 1, timeout);

        if (read_size < 0)
            return -1;
        buffer->size += (size_t)read_size;
    }
    st__body_buffer_complete(buffer);
    *body = buffer->data ? buffer->data : "";
    return (ssize_t)buffer->size;
}

int st__body_skip(st_http_t http)
{
    const struct st__body *const body = &http->body;
    const int64_t initial_size = body->consumed_size;
    int result = st__check_reader(http->stream);

    while (result >= 0 && (result = advance_to_data(http, ST_UTIME_NO_TIMEOUT)) > 0) {
        if (body->remaining_size > ST__MAX_SKIPPED_BODY_SIZE - (body->consumed_size - initial_size))
            return set_fatal_error(&http->body, 413, EMSGSIZE);
        result = (int)consume_data(http, nullptr, ST__MAX_SKIPPED_BODY_SIZE, ST_UTIME_NO_TIMEOUT);
    }
    return result;
}

bool st__body_is_discardable(const struct st_http *http)
{
    const struct st__body *const body = &http->body;

    return body->state == ST__BODY_DATA && http->request.content_length > 0 &&
           body->remaining_size <= MAX_DISCARD_SIZE && !http->request.expects_continue &&
           (!body->error || body->status == 413 || body->status == 503) &&
           !http->stream->in.is_busy && !st_draining(http->stream);
}

void st__body_discard(st_http_t http)
{
    while (st__body_is_discardable(http) &&
           consume_data(http, nullptr, ST__BULK_SIZE, DISCARD_IDLE_TIMEOUT_US) > 0)
        continue;
}
