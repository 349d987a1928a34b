/*
 * The request parser (RFC 9112). Where the RFC lets a server either repair or reject a message,
 * this one rejects it, which prevents request smuggling through a proxy.
 */
#include "request.h"

/* ---- Scanning for the end of the head ---- */

/* Each line is validated when it ends, so the result does not depend on how `data` is split. */
int st__scan_head(struct st__head_scanner *scanner, const char *data, size_t size, size_t line_size,
                  size_t head_size)
{
    const int max_line_count = ST__MAX_FIELD_COUNT + (line_size > 0);

    /* Another protocol, such as TLS, may never send a line feed. */
    if (size > 0 && data[0] != '\r' && !(st__char_classes[(uint8_t)data[0]] & ST__TOKEN_CHAR))
        return 400;
    for (size_t end = scanner->scanned_size; end < size;) {
        const size_t start = scanner->line_offset;

        /* The last line needs no search. */
        const bool is_empty_line = size - start >= 2 && memcmp(data + start, "\r\n", 2) == 0;
        const char *const line_feed =
            is_empty_line ? data + start + 1 : memchr(data + end, '\n', size - end);

        end = line_feed ? (size_t)(line_feed - data) + 1 : size;
        if (start == 0) {
            if (line_size > 0 && (end > line_size || end > head_size))
                return 414;
            scanner->first_line_size = end;
        }
        if (end > head_size)
            return 431;
        scanner->scanned_size = end;
        if (is_empty_line || !line_feed) {
            scanner->is_complete = is_empty_line;
            break;
        }
        if (line_feed[-1] != '\r')
            return 400;
        if (++scanner->line_count > max_line_count)
            return 431;
        scanner->line_offset = end;
    }
    return 0;
}

/* ---- Fields ---- */

static bool has_field(const struct st__fields *fields, const char *name)
{
    for (int i = 0; i < fields->count; i++)
        if (st__equals_ignore_case(fields->items[i].name, name))
            return true;
    return false;
}

/* Joins the values of fields with equal names. They fit in `size`, the size of their lines. */
[[gnu::cold]] static int merge_duplicate_fields(struct st__request *request,
                                                struct st__fields *fields, size_t size)
{
    char *cursor = st__request_alloc(request, size);

    if (!cursor)
        return 503;
    for (int i = 0; i < fields->count; i++) {
        struct st_http_field *const first = &fields->items[i];
        const char *const separator = st__equals_ignore_case(first->name, "cookie") ? "; " : ", ";
        const char *const joined = cursor;
        int kept_count = i + 1;

        cursor = stpcpy(cursor, first->value);
        for (int j = kept_count; j < fields->count; j++) {
            if (st__equals_ignore_case(fields->items[j].name, first->name))
                cursor = stpcpy(stpcpy(cursor, separator), fields->items[j].value);
            else
                fields->items[kept_count++] = fields->items[j];
        }
        cursor++;
        first->value = joined;
        fields->count = kept_count;
    }
    return 0;
}

/* Splits the lines from `line` to `end` into `fields`, in place. Rejects obsolete line folding. */
[[gnu::always_inline]] static inline int
parse_fields(struct st__request *request, struct st__fields *fields, char *line, const char *end)
{
    const size_t size = (size_t)(end - line);
    uint64_t name_hashes = 0; /* a bit for the hash of each name */
    bool has_duplicates = false;

    while (line < end) {
        const size_t length = st__span_token(line);

        if (length == 0 || line[length] != ':')
            return 400;

        char *const after_space = line + length + 1 + (line[length + 1] == ' ');
        char *const value = after_space + st__span_whitespace(after_space);
        char *value_end = value + st__span_field_value(value, (size_t)(end - value));
        char *const next = value_end + 2;
        const uint64_t bit = 1ULL << ((length * 5 + (line[length - 1] & 0x1f)) % 64);

        if (value_end[0] != '\r' || value_end[1] != '\n')
            return 400;
        while (st__is_whitespace(value_end[-1]) && value_end > value)
            value_end--;
        line[length] = *value_end = '\0';
        has_duplicates = has_duplicates || ((name_hashes & bit) && has_field(fields, line));
        name_hashes |= bit;
        fields->items[fields->count++] = (struct st_http_field){line, value};
        line = next;
    }
    return has_duplicates ? merge_duplicate_fields(request, fields, size) : 0;
}

/* Allocates a field for each line, and returns a copy of `data` followed by `extra_size` bytes. */
static inline char *copy_lines(struct st__request *request, struct st__fields *fields,
                               const char *data, const struct st__head_scanner *scanner,
                               size_t extra_size)
{
    const size_t size =
        scanner->line_count * sizeof *fields->items + scanner->scanned_size + extra_size;

    fields->items = request->arena && size <= ST__REQUEST_ARENA_SIZE
                        ? request->arena
                        : st__request_alloc(request, size);
    request->arena = nullptr;
    return fields->items ? memcpy(fields->items + scanner->line_count, data, scanner->scanned_size)
                         : nullptr;
}

int st__parse_trailers(struct st__request *request, const char *data,
                       const struct st__head_scanner *scanner)
{
    struct st__fields fields = {};
    char *const text = copy_lines(request, &fields, data, scanner, 0);
    const int status =
        text ? parse_fields(request, &fields, text, text + scanner->line_offset) : 503;

    if (status == 0)
        request->parts[ST_HTTP_TRAILERS] = fields;
    return status;
}

/* ---- The head ---- */

/* `end` points to the CR of `line`. */
static int parse_request_line(struct st__request *request, char *line, const char *end)
{
    char *const target = line + (memcmp(line, "GET ", 4) == 0 ? 3 : st__span_token(line)) + 1;

    if (target == line + 1 || target[-1] != ' ')
        return 400;

    char *const version = target + st__span_printable('!', target, (size_t)(end - target)) + 1;

    if (version == target + 1 || version[-1] != ' ' || end - version != sizeof "HTTP/1.1" - 1 ||
        memcmp(version, "HTTP/", 5) != 0 || st__get_digit_value(version[5]) > 9 ||
        version[6] != '.' || st__get_digit_value(version[7]) > 9)
        return 400;
    target[-1] = version[-1] = '\0';
    request->method = line;
    request->target = target;
    request->is_http_1_0 = version[7] == '0';
    return version[5] == '1' ? 0 : 505;
}

/* Section 6.3. Duplicate Content-Length fields are a list here, so even equal ones get 400. */
static int parse_body_length(struct st__request *request, const char *length, const char *codings)
{
    if (codings) {
        const char *const comma = strrchr(codings, ',');
        const char *const last = comma ? comma + 1 + st__span_whitespace(comma + 1) : codings;

        if (length || request->is_http_1_0 || !st__equals_ignore_case(last, "chunked"))
            return 400;
        request->content_length = ST__CHUNKED;
        return comma ? 501 : 0;
    }
    if (length) {
        request->content_length = st__parse_number(&length, 10);
        if (request->content_length < 0 || request->content_length == INT64_MAX || *length)
            return 400;
    }
    return 0;
}

/* st__equals_ignore_case() for a lower-case `literal`, which unrolls to a test for each byte. */
[[gnu::always_inline]] static inline bool has_name(const struct st_http_field *field,
                                                   const char *literal)
{
#pragma GCC unroll 32
    for (size_t i = 0; i <= strlen(literal); i++)
        if ((field->name[i] | (literal[i] >= 'a' ? 0x20 : 0)) != literal[i])
            return false;
    return true;
}

/* Applies Host, Connection, Expect, Content-Length and Transfer-Encoding to `request`. */
static int process_control_headers(struct st__request *request, const char *target_host)
{
    struct st__fields *const headers = &request->parts[ST_HTTP_HEADERS];
    const char *connection = nullptr, *length = nullptr, *codings = nullptr, *expect = nullptr;
    struct st_http_field *host = nullptr;

    for (struct st_http_field *field = headers->items; field < headers->items + headers->count;
         field++) {
        if (has_name(field, "host"))
            host = field;
        else if (has_name(field, "connection"))
            connection = field->value;
        else if (has_name(field, "content-length"))
            length = field->value;
        else if (has_name(field, "transfer-encoding"))
            codings = field->value;
        else if (has_name(field, "expect"))
            expect = field->value;
    }
    if (host ? !st__is_valid_host(host->value) : !request->is_http_1_0)
        return 400;
    if (target_host && host)
        host->value = target_host;
    else if (target_host) /* uses the spare element that was allocated for the request line */
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): so `items` is never nullptr */
        headers->items[headers->count++] = (struct st_http_field){"Host", target_host};

    request->is_keep_alive =
        connection ? !st__has_list_member(connection, "close") &&
                         (!request->is_http_1_0 || st__has_list_member(connection, "keep-alive"))
                   : !request->is_http_1_0;
    request->expects_continue = expect && *expect && !request->is_http_1_0;
    if (request->expects_continue && !st__equals_ignore_case(expect, "100-continue"))
        return 417;
    return parse_body_length(request, length, codings);
}

int st__parse_head(struct st__request *request, const char *data,
                   const struct st__head_scanner *scanner)
{
    struct st__fields *const headers = &request->parts[ST_HTTP_HEADERS];
    const size_t line_size = scanner->first_line_size;
    char *const text = copy_lines(request, headers, data, scanner, line_size);
    const char *host = nullptr;
    int status = text ? parse_request_line(request, text, text + line_size - 2) : 503;

    if (status == 0)
        status = parse_fields(request, headers, text + line_size, text + scanner->line_offset);
    if (status == 0)
        status = st__parse_target(request, text + scanner->scanned_size, &host);
    return status ? status : process_control_headers(request, host);
}

/* ---- Chunks ---- */

/* Each skip function returns the end of its element, or nullptr. None advances past a CR. */

static const char *skip_token(const char *text)
{
    const size_t length = st__span_token(text);

    return length > 0 ? text + length : nullptr;
}

static const char *skip_quoted_string(const char *text)
{
    for (text++; *text != '"'; text++) {
        text += *text == '\\';
        if (st__span_field_value(text, 1) == 0)
            return nullptr;
    }
    return text + 1;
}

static const char *skip_delimiter(const char *text, char delimiter)
{
    text += st__span_whitespace(text);
    return *text == delimiter ? text + 1 + st__span_whitespace(text + 1) : nullptr;
}

static const char *skip_extension(const char *text)
{
    const char *const name = skip_delimiter(text, ';');
    const char *const name_end = name ? skip_token(name) : nullptr;
    const char *const value = name_end ? skip_delimiter(name_end, '=') : nullptr;

    if (!value)
        return name_end;
    return *value == '"' ? skip_quoted_string(value) : skip_token(value);
}

int64_t st__parse_chunk_size(const char *line, const char *end)
{
    const int64_t size = st__parse_number(&line, 16);

    while (line && line < end)
        line = skip_extension(line);
    return line && size < INT64_MAX ? size : -1;
}
