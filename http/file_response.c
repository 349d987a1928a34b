/* File responses: validators, preconditions and ranges (RFC 9110, sections 8.8, 13 and 14). */
#include "exchange.h"

#include <sys/stat.h>

/* An upper bound for ETag, Last-Modified, Accept-Ranges and Content-Range together. */
constexpr size_t MAX_FILE_HEADERS_SIZE = 256;

/* The most that is sent in one time slice. It is what the stream passes to one sendfile(2). */
constexpr size_t MAX_PART_SIZE = 2 << 20;

/* sendfile(2) copies nothing, so it is cheaper than a write. */
constexpr size_t FILE_BYTES_PER_NS = 2 * ST__COPIED_BYTES_PER_NS;

struct file_metadata {
    int64_t size;
    time_t last_modified;
    bool is_date_strong;
    char etag[64], date[ST__DATE_SIZE + 1];
};

struct range {
    int64_t first, size;
};

static struct file_metadata get_file_metadata(const struct stat *status)
{
    const time_t now = time(nullptr), mtime = status->st_mtim.tv_sec;
    struct file_metadata file = {
        .size = status->st_size,
        .last_modified = mtime < 0     ? 0
                         : mtime < now ? mtime
                                       : now,
        /*
         * Section 8.8.2.2: a date is weak until a full second has passed, because the file can
         * change again under the same date. A clamped date does not identify a version at all.
         */
        .is_date_strong = mtime >= 0 && mtime < now - 1,
    };
    char *cursor = st__put_number(st__put_string(file.etag, "\""), (uint64_t)mtime, 16);

    cursor = st__put_number(st__put_string(cursor, "."), (uint64_t)status->st_mtim.tv_nsec, 16);
    st__put_string(st__put_number(st__put_string(cursor, "-"), (uint64_t)file.size, 16), "\"");
    st__put_date(file.date, file.last_modified);
    return file;
}

/* ---- Preconditions ---- */

/* Returns true if `list` matches file->etag. An entity tag can contain commas, but no quotes. */
static bool matches_etag_list(const char *list, const struct file_metadata *file,
                              bool is_weak_comparison)
{
    if (strcmp(list, "*") == 0)
        return true;
    for (const char *end;; list = end + 1) {
        list += strspn(list, ST__LIST_SEPARATORS);

        const bool is_weak = strncmp(list, "W/", 2) == 0;
        const char *const etag = is_weak ? list + 2 : list;

        if (*etag != '"' || !(end = strchr(etag + 1, '"')))
            return false;
        if ((is_weak_comparison || !is_weak) && strncmp(etag, file->etag, strlen(file->etag)) == 0)
            return true;
    }
}

static bool parse_date_header(st_http_t http, const char *name, time_t *timestamp)
{
    const char *const text = st_http_header(http, name);

    return text && st__parse_date(text, timestamp);
}

/* Returns 304 or 412 if a precondition fails, or else 200. The order is that of section 13.2.2. */
static int evaluate_preconditions(st_http_t http, const struct file_metadata *file)
{
    const char *const if_match = st_http_header(http, "If-Match");
    const char *const if_none_match = st_http_header(http, "If-None-Match");
    const bool is_get_or_head = http->request.is_head || strcmp(http->request.method, "GET") == 0;
    time_t timestamp;

    if (if_match ? !matches_etag_list(if_match, file, false)
                 : parse_date_header(http, "If-Unmodified-Since", &timestamp) &&
                       file->last_modified > timestamp)
        return 412;
    if (if_none_match)
        return !matches_etag_list(if_none_match, file, true) ? 200 : is_get_or_head ? 304 : 412;
    return is_get_or_head && parse_date_header(http, "If-Modified-Since", &timestamp) &&
                   file->last_modified <= timestamp
               ? 304
               : 200;
}

/* ---- Ranges ---- */

/* Returns 206 and sets *range, or 416, or 200 to ignore multiple ranges or an invalid one. */
static int parse_range(const char *text, int64_t size, struct range *range)
{
    if (!(text = st__skip_prefix(text, "bytes=")))
        return 200;
    text += strspn(text, ST__LIST_SEPARATORS);

    int64_t first = st__parse_number(&text, 10);

    if (*text++ != '-')
        return 200;

    int64_t last = st__parse_number(&text, 10);

    if (text[strspn(text, ST__LIST_SEPARATORS)] || (last < 0 ? first < 0 : last < first))
        return 200;
    if (first < 0) {
        if (size == 0 && last > 0)
            return 200; /* satisfiable, but Content-Range cannot express an empty range */
        first = last < size ? size - last : 0;
        last = -1;
    }
    if (first >= size)
        return 416;
    *range = (struct range){first, (last < 0 || last >= size ? size : last + 1) - first};
    return 206;
}

/* Section 13.1.5: only a strong validator can match. */
static bool matches_if_range(const char *validator, const struct file_metadata *file)
{
    return strcmp(validator, file->etag) == 0 ||
           (file->is_date_strong && strcmp(validator, file->date) == 0);
}

static int evaluate_range(st_http_t http, const struct file_metadata *file, struct range *range)
{
    const char *const range_header = st_http_header(http, "Range");
    const char *const if_range = st_http_header(http, "If-Range");

    if (!range_header || strcmp(http->request.method, "GET") != 0 ||
        (if_range && !matches_if_range(if_range, file)))
        return 200;
    return parse_range(range_header, file->size, range);
}

/* ---- Responding ---- */

static char *put_content_range(char *cursor, int status, int64_t size, struct range range)
{
    cursor = st__put_string(cursor, "Content-Range: bytes ");
    if (status == 206) {
        cursor = st__put_string(st__put_number(cursor, (uint64_t)range.first, 10), "-");
        cursor = st__put_number(cursor, (uint64_t)(range.first + range.size - 1), 10);
    } else {
        cursor = st__put_string(cursor, "*");
    }
    return st__put_string(st__put_number(st__put_string(cursor, "/"), (uint64_t)size, 10), "\r\n");
}

static int add_headers(st_http_t http, int status, const struct file_metadata *file,
                       struct range range)
{
    struct st__buffer *const lines = &http->response.field_lines;

    if (st__buffer_reserve(lines, MAX_FILE_HEADERS_SIZE) < 0)
        return -1;

    char *cursor = st__put_string(st__put_string(lines->data + lines->end, "ETag: "), file->etag);

    cursor = st__put_string(st__put_string(cursor, "\r\nLast-Modified: "), file->date);
    cursor = st__put_string(cursor, "\r\nAccept-Ranges: bytes\r\n");
    if (status == 206 || status == 416)
        cursor = put_content_range(cursor, status, file->size, range);
    lines->end = (size_t)(cursor - lines->data);
    return 0;
}

static int send_range(st_http_t http, int fd, struct range range)
{
    const st_utime_t timeout = http->limits.stall_timeout;
    struct st__response *const response = &http->response;

    while (response->remaining_size > 0) {
        const size_t part_size = st__min((size_t)response->remaining_size, MAX_PART_SIZE);
        const int64_t offset = range.first + range.size - response->remaining_size;

        st__http_charge_time_slice(http, ST__OUTPUT, part_size / FILE_BYTES_PER_NS, timeout);

        const int64_t sent_size =
            st_stream_sendfile(http->stream, fd, offset, (int64_t)part_size, timeout);

        if (sent_size < 0)
            return -1;
        response->remaining_size -= sent_size;
        if (sent_size < (int64_t)part_size)
            return st__fail(ENODATA);
    }
    return 0;
}

int st_http_reply_file(st_http_t http, const char *content_type, int fd)
{
    struct stat file_status;

    if (st__response_check_not_started(http) < 0 || fstat(fd, &file_status) < 0)
        return -1;
    if (!S_ISREG(file_status.st_mode))
        return st__response_replace_with_status(http, 404);
    st__response_remove_header(http, "ETag");
    st__response_remove_header(http, "Last-Modified");
    st__response_remove_header(http, "Accept-Ranges");
    st__response_remove_header(http, "Content-Range");

    const struct file_metadata metadata = get_file_metadata(&file_status);
    const size_t handler_headers_size = http->response.field_lines.end;
    struct range range = {0, metadata.size};
    int status = evaluate_preconditions(http, &metadata);

    if (status == 200)
        status = evaluate_range(http, &metadata, &range);
    if (add_headers(http, status, &metadata, range) < 0 ||
        (status >= 400 ? st_http_reply(http, status, nullptr, nullptr, 0)
                       : st__response_begin(http, status, status == 304 ? nullptr : content_type,
                                            range.size)) < 0) {
        if (http->response.framing == ST__RESPONSE_NOT_STARTED)
            http->response.field_lines.end =
                handler_headers_size; /* the handler can still respond */
        return -1;
    }
    return http->response.framing == ST__FRAMING_LENGTH ? send_range(http, fd, range) : 0;
}
