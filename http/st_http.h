/*
 * An HTTP/1.1 server. A handler is an ordinary function that runs on the connection's thread. It
 * reads the request and writes the response, and may block, spawn tasks or use the thread pool.
 *
 *     static int handle_hello(st_http_t http, void *arg)
 *     {
 *         return st_http_reply(http, 200, "text/plain", "Hello, World!\n", 14);
 *     }
 *
 *     st_site_t site = st_site_new(NULL);
 *     struct st_server_options options = {.handler = st_http_serve, .arg = site};
 *
 *     st_site_route(site, "GET", "/", handle_hello, NULL);
 *     st_server_start(listener, &options);
 *
 * The conventions at the top of st.h and st_net.h apply, and also these:
 *
 *   - An st_http_t is one request and its response. It and every pointer obtained from it are valid
 *     until the handler returns. One thread of the VP may read the body while another responds.
 *   - The site's limits bound every wait. A `timeout` argument can only shorten the wait; with
 *     ST_UTIME_NO_TIMEOUT only the limits apply.
 *   - The "head" of a request is its request line and headers.
 */
#ifndef ST_HTTP_H
#define ST_HTTP_H

#include "st_net.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct st_site *st_site_t;
typedef struct st_http *st_http_t;

/* ---- Sites: routes and limits ---- */

/* 0 selects the default. Exceeding a limit gives the listed status and closes the connection. */
struct st_http_limits {
    /* Bytes in the request line: 8 KiB, 414. */
    size_t line_size;

    /* Bytes in the head, or in the trailers: 32 KiB, 431. Each may have 100 fields. */
    size_t head_size;

    /* Bytes in the body, or ST_UNLIMITED: 1 MiB, 413. Checked only as the handler reads. */
    int64_t body_size;

    /* The keep-alive timeout, from a response to the next request: 75 s, with no status. */
    st_utime_t idle_timeout;

    /* From a head's first byte to its last: 10 s, 408. Also, from connecting to the first byte. */
    st_utime_t head_timeout;

    /* How long a response may make no progress, or a body may lag body_rate (408): 60 s. */
    st_utime_t stall_timeout;

    /*
     * The minimum data rate of a request body while a read waits, in bytes per second: 256. Faster
     * periods earn no credit. If it is negative, any received byte resets the lag to 0.
     */
    int body_rate;
};

/*
 * Returns a site with no routes. `limits` is copied, and may be NULL. A site belongs to no VP: once
 * its routes are added, any number of VPs may serve it.
 */
st_site_t st_site_new(const struct st_http_limits *limits);

/*
 * Limits the total memory that st_http_read_all() holds for the site's requests to `size` bytes.
 * 0 selects the default: 256 MiB, or a quarter of RLIMIT_AS or RLIMIT_DATA if that is less. Bodies
 * of up to 16 KiB are not counted, and one body on each VP may exceed the limit. Call it before the
 * site is served.
 */
int st_site_set_body_memory_limit(st_site_t site, size_t size);

/* Frees `site`, which no connection may still use. */
int st_site_destroy(st_site_t site);

/*
 * Routes requests that match `method` (NULL for any) and `pattern` to handler(http, arg). A GET
 * route also serves HEAD. An unmatched request gets 404, or 405 if only its method differs.
 *
 *     /about             exactly that st_http_path(): no query, and no percent-escapes
 *     /live/{name}       one non-empty segment, for st_http_param()
 *     /files/{rest...}   the rest of the path, which may be empty
 *
 * If several patterns match, the first segment in which they differ decides, in the order above.
 * "%2F" does not separate segments: it matches only in a parameter, which gets it as a slash. In a
 * {rest...} it gets 404 if a plain slash would select another route.
 *
 * So a {name} parameter can contain '/'. "/g/private%2Fk" reaches "/g/{p}" with p = "private/k",
 * even if "/g/private/{p}" is another route. Check for '/' before using it as a file name.
 *
 * A handler fails by returning a negative number. If it starts no response, the client gets 500, or
 * the status of a failed body read, or 503 if it was cancelled. If it fails during a response, or
 * writes less than the declared length, the connection closes so that the client detects the
 * truncation. An unread body is skipped, or closes the connection if over 64 KiB remain. A C++
 * exception counts as a failure, closes the connection, and propagates out of st_http_serve().
 *
 * Errors: EINVAL, with details in st_error_text(); EEXIST, `site` already has the route.
 */
int st_site_route(st_site_t site, const char *method, const char *pattern,
                  int (*handler)(st_http_t http, void *arg), void *arg);

/*
 * Serves requests on `stream` until the connection must close. The caller then closes `stream`.
 * This is a handler for st_server_start(), with `site` as its argument. For HTTPS, call it from
 * your own handler, after the TLS handshake. Can switch.
 *
 * As the server's handler, it lets an idle connection give up its thread and its stream, so the
 * next request may have others. As a handler's tail call, it gives up only the thread. A
 * thread-specific value or a netfd destructor prevents both.
 */
void st_http_serve(st_stream_t stream, void *site);

/* ---- The request's head: these calls never switch, and work in offloaded jobs too ---- */

/* Return the method, and the request target without decoding. */
const char *st_http_method(st_http_t http);
const char *st_http_target(st_http_t http);

/*
 * Returns the target's path, decoded, with "." and ".." resolved and repeated slashes merged. No
 * parameter starts with a slash or has a dot segment. So the path and its parameters stay inside a
 * directory that they are appended to. A request gets 400 if its path climbs above the root, if
 * "%2F" starts a segment or delimits a "." or "..", or if its path or query holds "%00".
 */
const char *st_http_path(st_http_t http);

/*
 * Return the value of `name`, or NULL with ENOENT.
 *
 *   - Header and trailer names are case-insensitive, and values are trimmed. Duplicate fields are
 *     joined by ", " (Cookie, by "; "). An absolute-form target overrides Host.
 *   - Trailers are available after the body has been read to its end.
 *   - The query is decoded as application/x-www-form-urlencoded. "?a" gives "", and "?a=1&a=2"
 *     gives "1".
 */
const char *st_http_header(st_http_t http, const char *name);
const char *st_http_trailer(st_http_t http, const char *name);
const char *st_http_query(st_http_t http, const char *name);
const char *st_http_param(st_http_t http, const char *name);

enum st_http_part { ST_HTTP_HEADERS, ST_HTTP_TRAILERS, ST_HTTP_QUERY, ST_HTTP_PARAMS };

struct st_http_field {
    const char *name, *value;
};

/* Sets *fields to the array of fields in `part`, in request order, and returns their count. */
int st_http_fields(st_http_t http, enum st_http_part part, const struct st_http_field **fields);

/*
 * Returns the connection: for its addresses, its TLS session, st_draining() and st_stream_abort().
 * Do not write or close it. Read it only to receive a nonstandard body that ends at EOF: if the
 * request has neither Content-Length nor Transfer-Encoding, and the response will have
 * "Connection: close". The site's limits do not apply to such reads.
 */
st_stream_t st_http_stream(st_http_t http);

/* ---- The request's body ---- */

/* Overrides body_size, stall_timeout and body_rate for this request, where they are nonzero. */
int st_http_set_limits(st_http_t http, const struct st_http_limits *limits);

/*
 * Reads up to `size` bytes of the body into `buf`, and returns the count, or 0 at its end. The
 * first read sends "100 Continue" if the client expects it. So does st_http_begin() with a 2xx
 * status.
 *
 * It can be retried after ETIME or EINTR. These errors are fatal, and select the default status:
 * EMSGSIZE, too large (413, 431); ETIMEDOUT, too slow (408); EBADMSG, malformed (400); ENODATA,
 * truncated (400).
 */
ssize_t st_http_read(st_http_t http, void *buf, size_t size, st_utime_t timeout);

/*
 * Reads the rest of the body into memory, points *body at it, and returns its size. A NUL follows
 * it. Later calls return the same. At the limit of st_site_set_body_memory_limit() it waits for
 * other requests to end, which does not count against the client's body_rate.
 * Errors: as above; ENOMEM (503); ENOBUFS, which is fatal (503): no waiting request of the VP got
 * memory for twice stall_timeout.
 */
ssize_t st_http_read_all(st_http_t http, const char **body, st_utime_t timeout);

/*
 * ---- The response ----
 *
 * Add any headers, and then call one of st_http_reply(), st_http_reply_file(), st_http_begin() and
 * st_http_upgrade(). Those can switch. After one of them, all five fail with EALREADY.
 *
 * `status` is from 200 to 599, and `type` is the Content-Type or NULL. The body is left out for
 * HEAD, 204, 205 and 304. Output is buffered and flushed automatically, as on a stream.
 */

/*
 * Adds a response header. "Connection: close" closes the connection after the response, and
 * "keep-alive" is ignored. Errors: EINVAL, `name` is not a token, `value` (like a `content_type`)
 * has a control character other than tab, or the server writes that field: Content-Length,
 * Content-Type, Date or Transfer-Encoding.
 */
int st_http_add_header(st_http_t http, const char *name, const char *value);

/* Sends a complete response, with the `size` bytes at `body`. */
int st_http_reply(st_http_t http, int status, const char *content_type, const void *body,
                  size_t size);

/*
 * Responds with the file `fd`, which the caller still owns: 200 with ETag and Last-Modified, 206 or
 * 416 for a single range, 304 or 412 for a precondition, or 404 without the added headers if it is
 * not a regular file. Its headers replace added ones of the same names. Errors: ENODATA, the file
 * was truncated during the transfer.
 */
int st_http_reply_file(st_http_t http, const char *content_type, int fd);

/*
 * Starts a streamed response of `length` bytes, which ends when the handler returns. ST_UNLIMITED
 * selects chunked encoding, or for an HTTP/1.0 client a body that ends when the connection closes.
 */
int st_http_begin(st_http_t http, int status, const char *content_type, int64_t length);

/*
 * Write body data, and return its size. st_http_write() buffers small writes. st_http_writev()
 * copies nothing: it sends immediately, in one system call for each 512 KiB if the socket has
 * space.
 *
 * Errors: EINVAL, no response has started; EMSGSIZE, the data would exceed the declared length, and
 * nothing was written; EPIPE, the client has disconnected, or the response has no body, as for
 * HEAD. A timeout or an interrupt ends the output, as on a stream.
 */
ssize_t st_http_write(st_http_t http, const void *buf, size_t size, st_utime_t timeout);
ssize_t st_http_writev(st_http_t http, const struct iovec *iov, int count, st_utime_t timeout);

/* Sends what is buffered now, instead of before the VP's next poll, and reports any error. */
int st_http_flush(st_http_t http, st_utime_t timeout);

/*
 * Adds a trailer field. It is discarded unless the response is chunked. Errors: EINVAL, as for
 * st_http_add_header(), or no response has started.
 */
int st_http_add_trailer(st_http_t http, const char *name, const char *value);

/*
 * Skips any request body, sends 101 with Connection and Upgrade headers, and returns the stream,
 * with any input that followed the request. The handler may read and write it, without the site's
 * limits. It is closed when the handler returns.
 * Errors: EPROTONOSUPPORT, the client did not offer `protocol`, and another response can be sent;
 * those of st_http_read().
 */
st_stream_t st_http_upgrade(st_http_t http, const char *protocol);

#ifdef __cplusplus
}
#endif

#endif
