/*
 * The HTTP request parser, which does no I/O. Its functions return 0 or an error status, which is
 * 503 if allocation fails.
 */
#ifndef ST_REQUEST_H
#define ST_REQUEST_H

#include "st_http.h"
#include "syntax.h"

/* Bounds the quadratic search for duplicate field names. */
constexpr int ST__MAX_FIELD_COUNT = 100;

/* The content_length of a request with chunked transfer coding. */
constexpr int64_t ST__CHUNKED = -1;

struct st__fields {
    struct st_http_field *items;
    int count;
};

/* Holds the head of a simple client, such as curl, and costs a thread no additional stack page. */
constexpr size_t ST__REQUEST_ARENA_SIZE = 320;

/*
 * Zero-initialized, except for an optional `arena`. Its strings are there or in `blocks`, so the
 * stream's buffer can be released.
 */
struct st__request {
    void *arena; /* ST__REQUEST_ARENA_SIZE bytes for the head, aligned for a pointer; or nullptr */
    struct st__block *blocks;
    const char *method, *target;
    const char *path; /* nullptr for "OPTIONS *" */

    /*
     * What routes are matched against. It is `path` itself unless the target has an encoded slash.
     * Then that slash stays "%2F", and a '%' that would read as an escape is "%25". No literal
     * segment of a pattern contains an escape, so only a parameter can match either.
     */
    const char *routing_path;
    struct st__fields parts[ST_HTTP_PARAMS + 1];
    int64_t content_length;
    bool is_head;
    bool is_http_1_0;      /* HTTP/1.0 */
    bool is_keep_alive;    /* the client allows a persistent connection */
    bool expects_continue; /* the client waits for "100 Continue" before it sends the body */
};

/* ---- request.c ---- */

/* Allocates `size` bytes that st__request_free() frees. Returns nullptr on failure. */
void *st__request_alloc(struct st__request *request, size_t size);
void st__request_free(struct st__request *request);

/* ---- request_parser.c ---- */

/* The state of the search for the empty line that ends a head or trailers. Zero-initialized. */
struct st__head_scanner {
    size_t scanned_size; /* includes the empty line once is_complete is set */
    size_t line_offset;  /* of the current line */
    size_t first_line_size;
    int line_count; /* of complete lines before line_offset */
    bool is_complete;
};

/*
 * Resumes scanning `data`, which starts with the bytes of earlier calls. `line_size` limits the
 * request line, and is 0 for trailers. `head_size` limits the total.
 */
int st__scan_head(struct st__head_scanner *scanner, const char *data, size_t size, size_t line_size,
                  size_t head_size);

/* Parse `data` into `request`. scanner->is_complete must be set. */
int st__parse_head(struct st__request *request, const char *data,
                   const struct st__head_scanner *scanner);
int st__parse_trailers(struct st__request *request, const char *data,
                       const struct st__head_scanner *scanner);

/* Returns the size in the chunk-size line `line`, or -1. `end` points to its CR. */
int64_t st__parse_chunk_size(const char *line, const char *end);

/* ---- request_target.c ---- */

bool st__is_valid_host(const char *text);

/*
 * Decodes request->target into its path and query, and sets *host for an absolute-form target.
 * `buffer` must hold the target's length plus 2 bytes.
 */
int st__parse_target(struct st__request *request, char *buffer, const char **host);

#endif
