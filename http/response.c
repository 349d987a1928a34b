/* Writing the response: headers, message framing, chunked encoding and protocol upgrade. */
#include "core/runtime.h"
#include "exchange.h"
#include "st_flow.h"

#include <limits.h>

/* An upper bound for the status line and the server's headers, without Content-Type's value. */
constexpr size_t MAX_SERVER_HEADERS_SIZE = 256;

/* A chunk size and its CRLF. */
constexpr size_t MAX_CHUNK_HEADER_SIZE = ST__MAX_NUMBER_SIZE + 2;

/* The most that is sent in one time slice. Smaller parts would cost throughput. */
constexpr size_t MAX_SEND_SIZE = 512 << 10;

/* ST__REQUEST_COST_NS covers a reply's body below this size. */
constexpr size_t UNCHARGED_BODY_SIZE = 1024;

/* ---- The handler's fields ---- */

static bool is_field_value(const char *text, size_t size)
{
    return st__span_field_value(text, size) == size;
}

static bool is_allowed_field(const char *name, const char *value)
{
    return name && value && st__is_token(name) && is_field_value(value, strlen(value)) &&
           !st__equals_ignore_case(name, "Content-Length") &&
           !st__equals_ignore_case(name, "Content-Type") && !st__equals_ignore_case(name, "Date") &&
           !st__equals_ignore_case(name, "Transfer-Encoding");
}

static int append_field_line(struct st__buffer *lines, const char *name, const char *value,
                             size_t length)
{
    const size_t size = strlen(name) + length + 4;

    if (st__buffer_reserve(lines, size) < 0)
        return -1;
    st__put_string(mempcpy(st__put_string(st__put_string(lines->data + lines->end, name), ": "),
                           value, length),
                   "\r\n");
    lines->end += size;
    return 0;
}

/* Adds the options in `list`, except "close" and "keep-alive", which put_framing() writes. */
static int add_connection_options(struct st__response *response, const char *list)
{
    for (const char *end; *(list += strspn(list, ST__LIST_SEPARATORS)); list = end) {
        end = list + strcspn(list, ST__LIST_SEPARATORS);
        if (st__skip_prefix(list, "close") == end)
            response->should_close = true;
        else if (st__skip_prefix(list, "keep-alive") != end &&
                 append_field_line(&response->field_lines, "Connection", list,
                                   (size_t)(end - list)) < 0)
            return -1;
    }
    return 0;
}

void st__response_remove_header(st_http_t http, const char *name)
{
    struct st__buffer *const lines = &http->response.field_lines;

    for (size_t offset = 0; offset < lines->end;) {
        char *const line = lines->data + offset;
        const size_t size = (size_t)((char *)memchr(line, '\n', lines->end - offset) + 1 - line);
        const char *const rest = st__skip_prefix(line, name);

        if (rest && *rest == ':')
            memmove(line, line + size, (lines->end -= size) - offset);
        else
            offset += size;
    }
}

int st__response_check_not_started(const struct st_http *http)
{
    if (st__local_check(http ? http->stream : nullptr) < 0)
        return -1;
    return http->response.framing == ST__RESPONSE_NOT_STARTED ? 0 : st__fail(EALREADY);
}

int st_http_add_header(st_http_t http, const char *name, const char *value)
{
    if (st__response_check_not_started(http) < 0)
        return -1;
    if (!is_allowed_field(name, value))
        return st__fail(EINVAL);
    if (st__equals_ignore_case(name, "Connection"))
        return add_connection_options(&http->response, value);
    return append_field_line(&http->response.field_lines, name, value, strlen(value));
}

int st_http_add_trailer(st_http_t http, const char *name, const char *value)
{
    if (st__local_check(http ? http->stream : nullptr) < 0)
        return -1;
    if (http->response.framing == ST__RESPONSE_NOT_STARTED || !is_allowed_field(name, value))
        return st__fail(EINVAL);
    if (http->response.framing != ST__FRAMING_CHUNKED)
        return 0;
    return append_field_line(&http->response.field_lines, name, value, strlen(value));
}

/* ---- The head ---- */

/*
 * Handles the failure of a flush, and returns -1. A stream stays usable after a flush has timed
 * out, so it is aborted here: otherwise each later flush would wait for another stall_timeout.
 */
ST__SLOW static int abort_if_stalled(st_http_t http, st_utime_t timeout)
{
    if (errno == ETIME && timeout >= http->limits.stall_timeout)
        st_stream_abort(http->stream);
    return -1;
}

int st__response_send_continue(st_http_t http)
{
    static const char line[] = "HTTP/1.1 100 Continue\r\n\r\n";

    http->request.expects_continue = false;
    if (http->response.framing == ST__RESPONSE_NOT_STARTED &&
        st_stream_write(http->stream, line, sizeof line - 1, http->limits.stall_timeout) < 0)
        return -1;
    return 0;
}

static char *put_current_date(char *cursor)
{
    static thread_local struct {
        time_t second;
        char text[ST__DATE_SIZE];
    } cache = {.second = -1};
    const time_t now = time(nullptr);

    if (ST__UNLIKELY(now != cache.second))
        st__put_date(cache.text, cache.second = now);
    return (char *)memcpy(cursor, cache.text, ST__DATE_SIZE) + ST__DATE_SIZE;
}

static inline char *put_status_line(char *cursor, int status)
{
    if (!ST__UNLIKELY(status != 200))
        return st__put_string(cursor, "HTTP/1.1 200 OK");
    cursor = st__put_number(st__put_string(cursor, "HTTP/1.1 "), (unsigned)status, 10);
    return st__put_string(st__put_string(cursor, " "), st__get_reason_phrase(status));
}

/* A client that did not get "100 Continue" may omit its body, so later input is ambiguous. */
static bool must_close_connection(const struct st_http *http)
{
    const struct st__body *const body = &http->body;

    return !http->request.is_keep_alive || http->stream->server.is_draining ||
           (body->state != ST__BODY_COMPLETE &&
            (body->error || http->request.expects_continue ||
             body->remaining_size > ST__MAX_SKIPPED_BODY_SIZE || st__body_is_too_large(http)));
}

/* Selects the framing, and writes its headers (RFC 9112, sections 6 and 9.3). */
static char *put_framing(char *cursor, st_http_t http, int status, int64_t length)
{
    struct st__response *const response = &http->response;

    if (status == 101) {
        response->framing = ST__UPGRADED;
        response->should_close = true;
        return st__put_string(cursor, "Connection: Upgrade\r\n");
    }
    if (status == 204 || status == 304) {
        response->framing = ST__FRAMING_NO_BODY;
    } else if (status == 205) {
        response->framing = ST__FRAMING_NO_BODY;
        cursor = st__put_string(cursor, "Content-Length: 0\r\n");
    } else if (length != ST_UNLIMITED) {
        response->framing = ST__FRAMING_LENGTH;
        response->remaining_size = length;
        cursor = st__put_number(st__put_string(cursor, "Content-Length: "), (uint64_t)length, 10);
        cursor = st__put_string(cursor, "\r\n");
    } else if (http->request.is_http_1_0) {
        response->framing = ST__FRAMING_CLOSE;
    } else {
        response->framing = ST__FRAMING_CHUNKED;
        cursor = st__put_string(cursor, "Transfer-Encoding: chunked\r\n");
    }
    if (http->request.is_head)
        response->framing = ST__FRAMING_NO_BODY;
    response->should_close = response->should_close || response->framing == ST__FRAMING_CLOSE ||
                             must_close_connection(http);
    if (response->should_close)
        return st__put_string(cursor, "Connection: close\r\n");
    return http->request.is_http_1_0 ? st__put_string(cursor, "Connection: keep-alive\r\n")
                                     : cursor;
}

/*
 * Formats the status line and headers directly into the stream's buffer, followed by the `length`
 * bytes at `short_body` unless that is nullptr or the response has no body.
 */
static int write_head(st_http_t http, int status, const char *content_type, int64_t length,
                      const void *short_body)
{
    struct st__buffer *const lines = &http->response.field_lines;
    const size_t type_size = content_type ? strlen(content_type) : 0;

    if (content_type && !is_field_value(content_type, type_size))
        return st__fail(EINVAL);

    const size_t body_size = short_body ? (size_t)length : 0;
    char *const start = st_stream_reserve(
        http->stream, MAX_SERVER_HEADERS_SIZE + type_size + lines->end + body_size,
        http->limits.stall_timeout);

    if (!start)
        return abort_if_stalled(http, ST_UTIME_NO_TIMEOUT);

    char *cursor = st__put_string(
        put_current_date(st__put_string(put_status_line(start, status), "\r\nDate: ")), "\r\n");

    if (content_type)
        cursor = st__put_string(
            mempcpy(st__put_string(cursor, "Content-Type: "), content_type, type_size), "\r\n");
    cursor = put_framing(cursor, http, status, length);
    if (lines->data) {
        cursor = mempcpy(cursor, lines->data, lines->end);
        st__buffer_release(lines);
    }
    cursor = st__put_string(cursor, "\r\n");
    if (short_body && http->response.framing == ST__FRAMING_LENGTH)
        cursor = mempcpy(cursor, short_body, body_size);
    return st_stream_commit(http->stream, (size_t)(cursor - start));
}

static inline int begin_response(st_http_t http, int status, const char *content_type,
                                 int64_t length, const void *short_body)
{
    if (st__response_check_not_started(http) < 0)
        return -1;
    if (status < 200 || status > 599 || length < 0)
        return st__fail(EINVAL);
    return write_head(http, status, content_type, length, short_body);
}

int st__response_begin(st_http_t http, int status, const char *content_type, int64_t length)
{
    return begin_response(http, status, content_type, length, nullptr);
}

/* The handler may read the body next, and "100 Continue" cannot follow a final status. */
int st_http_begin(st_http_t http, int status, const char *content_type, int64_t length)
{
    if (st__response_check_not_started(http) < 0)
        return -1;
    if (ST__UNLIKELY(http->request.expects_continue) && status >= 200 && status < 300 &&
        http->body.state != ST__BODY_COMPLETE && !http->body.error &&
        st__response_send_continue(http) < 0)
        return -1;
    return st__response_begin(http, status, content_type, length);
}

/* ---- The body ---- */

static int check_write(const struct st_http *http, size_t size)
{
    if (st__check_writer(http ? http->stream : nullptr) < 0)
        return -1;
    switch (http->response.framing) {
    case ST__RESPONSE_NOT_STARTED:
    case ST__UPGRADED:
        return st__fail(EINVAL);
    case ST__FRAMING_NO_BODY: /* success would keep a streaming handler running forever */
        return st__fail(EPIPE);
    case ST__FRAMING_LENGTH:
        return (int64_t)size > http->response.remaining_size ? st__fail(EMSGSIZE) : 0;
    default:
        return 0;
    }
}

/* Sends `iov`, which has `size` bytes, at once. The caller has made the output busy. */
static int send_part(st_http_t http, const struct iovec *iov, int count, size_t size,
                     st_utime_t timeout)
{
    st__http_charge_time_slice(http, ST__OUTPUT,
                               ST__SYSTEM_CALL_COST_NS + size / ST__COPIED_BYTES_PER_NS, timeout);
    return st__stream_send(http->stream, iov, count, timeout);
}

/* send_part() for a vector of any size. A short remainder goes with the part before it. */
static int send_vector(st_http_t http, const struct iovec *iov, int count, size_t size,
                       st_utime_t timeout)
{
    struct st__iovec_cursor rest = st__iovec_begin(iov, count);

    while (ST__UNLIKELY((size > MAX_SEND_SIZE + ST__BULK_SIZE || rest.done) && rest.count > 0)) {
        struct iovec first = st__iovec_get_first(&rest);
        size_t part_size = first.iov_len;
        int part_count = 1;

        if (part_size > MAX_SEND_SIZE + ST__BULK_SIZE)
            part_size = first.iov_len = MAX_SEND_SIZE;
        else if (!rest.done)
            while (part_count < rest.count &&
                   part_size + rest.iov[part_count].iov_len <= MAX_SEND_SIZE)
                part_size += rest.iov[part_count++].iov_len;
        if (send_part(http, part_count > 1 ? rest.iov : &first, part_count, part_size, timeout) < 0)
            return -1;
        st__iovec_advance(&rest, part_size);
        if ((size -= part_size) == 0)
            return 0;
    }
    return send_part(http, rest.iov, rest.count, size, timeout);
}

/* st_stream_writev() for `size` bytes, charged to the time slice. Returns -1 on failure. */
static inline ssize_t write_vector(st_http_t http, const struct iovec *iov, int count, size_t size,
                                   st_utime_t timeout)
{
    st_stream_t stream = http->stream;

    if (size < ST__BUFFER_SIZE) {
        st__http_charge_time_slice(
            http, ST__OUTPUT, ST__BUFFERED_CALL_COST_NS + size / ST__COPIED_BYTES_PER_NS, timeout);
        return count == 1 ? st_stream_write(stream, iov->iov_base, size, timeout)
                          : st_stream_writev(stream, iov, count, timeout);
    }
    stream->out.is_busy = true;

    const int result = send_vector(http, iov, count, size, timeout);

    stream->out.is_busy = false;
    return result;
}

/* Sets `first` to the chunk-size line for `size`, stored in `line`, and `last` to CRLF. */
static void set_chunk_framing(struct iovec *first, struct iovec *last,
                              char line[MAX_CHUNK_HEADER_SIZE], size_t size)
{
    *first = (struct iovec){
        line, (size_t)(st__put_string(st__put_number(line, size, 16), "\r\n") - line)};
    *last = (struct iovec){"\r\n", 2};
}

ssize_t st_http_write(st_http_t http, const void *buf, size_t size, st_utime_t timeout)
{
    if (size > SSIZE_MAX || (!buf && size > 0))
        return st__fail(EINVAL);
    if (check_write(http, size) < 0)
        return -1;
    timeout = st__http_clamp_timeout(http, timeout);

    /* An empty chunk would terminate the body. */
    if (http->response.framing == ST__FRAMING_CHUNKED && size > 0) {
        struct iovec chunk[3] = {[1] = {(void *)buf, size}};
        char line[MAX_CHUNK_HEADER_SIZE];

        set_chunk_framing(&chunk[0], &chunk[2], line, size);

        const size_t chunk_size = chunk[0].iov_len + size + chunk[2].iov_len;

        return write_vector(http, chunk, 3, chunk_size, timeout) < 0 ? -1 : (ssize_t)size;
    }
    if (write_vector(http, &(struct iovec){(void *)buf, size}, 1, size, timeout) < 0)
        return -1;
    http->response.remaining_size -= (int64_t)size;
    return (ssize_t)size;
}

/* `chunk` is a variable-length array, because stack pages stay resident once touched. */
static int send_chunk(st_http_t http, const struct iovec *iov, int count, st_utime_t timeout)
{
    const ssize_t size = st__iovec_get_size(iov, count);
    struct iovec chunk[count + 2];
    char line[MAX_CHUNK_HEADER_SIZE];

    memcpy(chunk + 1, iov, (size_t)count * sizeof *iov);
    set_chunk_framing(&chunk[0], &chunk[count + 1], line, (size_t)size);

    const size_t chunk_size = chunk[0].iov_len + (size_t)size + chunk[count + 1].iov_len;

    return size > 0 ? send_vector(http, chunk, count + 2, chunk_size, timeout) : 0;
}

static int send_chunks(st_http_t http, const struct iovec *iov, int count, st_utime_t timeout)
{
    for (int part_count; count > 0; iov += part_count, count -= part_count) {
        part_count = count < IOV_MAX - 2 ? count : IOV_MAX - 2;
        if (send_chunk(http, iov, part_count, timeout) < 0)
            return -1;
    }
    return 0;
}

ssize_t st_http_writev(st_http_t http, const struct iovec *iov, int count, st_utime_t timeout)
{
    const ssize_t size = st__iovec_get_size(iov, count);

    if (size < 0 || check_write(http, (size_t)size) < 0)
        return -1;
    timeout = st__http_clamp_timeout(http, timeout);
    http->stream->out.is_busy = true;

    const int result = http->response.framing == ST__FRAMING_CHUNKED && size > 0
                           ? send_chunks(http, iov, count, timeout)
                           : send_vector(http, iov, count, (size_t)size, timeout);

    http->stream->out.is_busy = false;
    if (result < 0)
        return -1;
    http->response.remaining_size -= size;
    return size;
}

int st_http_flush(st_http_t http, st_utime_t timeout)
{
    if (!http)
        return st__fail(EINVAL);
    if (st_stream_flush(http->stream, st__http_clamp_timeout(http, timeout)) < 0)
        return abort_if_stalled(http, timeout);
    return 0;
}

/* ---- Complete responses ---- */

int st_http_reply(st_http_t http, int status, const char *content_type, const void *body,
                  size_t size)
{
    if (size >= SSIZE_MAX || (!body && size > 0))
        return st__fail(EINVAL);

    const bool is_short = size < UNCHARGED_BODY_SIZE;

    if (begin_response(http, status, content_type, (int64_t)size, is_short ? body : nullptr) < 0)
        return -1;
    if (!is_short && http->response.framing == ST__FRAMING_LENGTH &&
        write_vector(http, &(struct iovec){(void *)body, size}, 1, size,
                     http->limits.stall_timeout) < 0)
        return -1;
    http->response.remaining_size = 0;
    return 0;
}

int st__response_send_status(st_http_t http, int status)
{
    char line[MAX_SERVER_HEADERS_SIZE];
    const char *const end = st__put_string(put_status_line(line, status), "\n");
    const char *const text = line + strlen("HTTP/1.1 ");

    return st_http_reply(http, status, "text/plain", text, (size_t)(end - text));
}

int st__response_replace_with_status(st_http_t http, int status)
{
    st__buffer_release(&http->response.field_lines);
    return st__response_send_status(http, status);
}

/* RFC 9110, section 7.8. */
st_stream_t st_http_upgrade(st_http_t http, const char *protocol)
{
    if (st__response_check_not_started(http) < 0)
        return nullptr;
    if (!protocol || !*protocol)
        return st__fail_null(EINVAL);
    if (http->request.is_http_1_0 ||
        !st__has_list_member(st_http_header(http, "Connection"), "upgrade") ||
        !st__has_list_member(st_http_header(http, "Upgrade"), protocol))
        return st__fail_null(EPROTONOSUPPORT);
    if (st__body_skip(http) < 0)
        return nullptr;
    st__response_remove_header(http, "Connection");
    st__response_remove_header(http, "Upgrade");
    if (st_http_add_header(http, "Upgrade", protocol) < 0 ||
        write_head(http, 101, nullptr, 0, nullptr) < 0 ||
        st_http_flush(http, ST_UTIME_NO_TIMEOUT) < 0)
        return nullptr;
    http->stream->is_request_response = false;
    return http->stream;
}

bool st__response_finish(st_http_t http, bool has_handler_failed)
{
    struct st__response *const response = &http->response;

    switch (response->framing) {
    case ST__RESPONSE_NOT_STARTED:
        return st__response_replace_with_status(http, http->body.status ? http->body.status
                                                      : st_cancelled()  ? 503
                                                                        : 500) == 0;
    case ST__FRAMING_LENGTH:
        return response->remaining_size == 0;
    case ST__FRAMING_CHUNKED: {
        const struct iovec end[] = {
            {"0\r\n", 3}, {response->field_lines.data, response->field_lines.end}, {"\r\n", 2}};

        return !has_handler_failed &&
               st_stream_writev(http->stream, end, 3, http->limits.stall_timeout) >= 0;
    }
    case ST__FRAMING_CLOSE:
        return !has_handler_failed;
    default:
        return true;
    }
}
