/* Parsing the request target: the host, the normalized path and the query. */
#include "request.h"

/* Accepts a host name, which may be empty, or a bracketed IPv6 address, with an optional port. */
bool st__is_valid_host(const char *text)
{
    if (*text == '[') {
        const size_t length = strspn(++text, "0123456789abcdefABCDEF:.");

        if (length == 0 || text[length] != ']')
            return false;
        text += length + 1;
    } else {
        text += st__span_class(text, ST__HOST_CHAR);
    }
    if (*text == ':')
        for (text++; *text >= '0' && *text <= '9';)
            text++;
    return !*text;
}

/* ---- The path ---- */

/*
 * Decodes `text` up to a '?' into `path`, and returns where it stopped, or nullptr. Dot segments
 * are resolved after decoding, so "%2e%2e" is "..". An encoded slash is no separator: it is stored
 * as a NUL, which no path can contain, and *path_length counts it.
 */
static const char *decode_path(const char *text, char *path, size_t *path_length)
{
    char *end = path; /* just after a slash, whenever a segment begins */

    for (*end++ = '/'; *text == '/';) {
        char *const segment = end;

        for (text++; *text && *text != '/' && *text != '?'; text++) {
            int byte = (uint8_t)*text;

            if (byte == '#')
                return nullptr;
            if (byte == '%') {
                if ((byte = st__decode_percent_escape(text)) <= 0)
                    return nullptr;
                byte = byte == '/' ? '\0' : byte;
                text += 2;
            }
            *end++ = (char)byte;
        }
        if (end - segment == 2 && segment[0] == '.' && segment[1] == '.') {
            if (segment == path + 1)
                return nullptr;
            for (end = segment - 1; end[-1] != '/';)
                end--;
        } else if (end - segment == 1 && segment[0] == '.') {
            end = segment;
        } else if (end > segment && *text == '/') {
            *end++ = '/';
        }
    }
    *end = '\0';
    *path_length = (size_t)(end - path);
    return text;
}

/*
 * Sets the routing path from the output of decode_path(), and replaces each NUL in `path` with a
 * slash. Returns 400 if that would make a parameter absolute, or give it a dot segment.
 */
[[gnu::cold]] static int resolve_encoded_slashes(struct st__request *request, char *path,
                                                 size_t path_length)
{
    char *routing_end = st__request_alloc(request, 3 * path_length + 1), *path_end = path;

    if (!routing_end)
        return 503;
    request->routing_path = routing_end;
    for (size_t i = 0; i < path_length; i++) {
        const char byte = path[i];
        const bool is_slash = byte == '/' || byte == '\0';

        if (is_slash && i + 1 < path_length) {
            const char *const next = path + i + 1;

            if ((byte == '/' && *next == '\0') || st__is_dot_segment(next, strcspn(next, "/")))
                return 400;
        }
        if (byte == '\0' || st__decode_percent_escape(path + i) >= 0)
            routing_end = st__put_string(routing_end, byte ? "%25" : "%2F");
        else
            *routing_end++ = byte;
        if (!is_slash || path_end == path || path_end[-1] != '/')
            *path_end++ = (char)(is_slash ? '/' : byte);
    }
    *routing_end = *path_end = '\0';
    return 0;
}

/* ---- The query ---- */

/* Decodes up to '&' or `delimiter`, and advances both pointers. An invalid escape is literal. */
static const char *decode_form_component(const char **source, char **destination, char delimiter)
{
    const char *text = *source;
    char *const decoded = *destination, *end = decoded;

    for (; *text && *text != '&' && *text != delimiter; text++) {
        const int byte = st__decode_percent_escape(text);

        if (byte == 0)
            return nullptr;
        *end++ = (char)(byte > 0 ? byte : *text == '+' ? ' ' : *text);
        text += byte > 0 ? 2 : 0;
    }
    *end++ = '\0';
    *source = text;
    *destination = end;
    return decoded;
}

/* Each NUL replaces a separator, so `buffer` needs only the size of `text`. */
[[gnu::noinline]] static int decode_query(struct st__request *request, const char *text,
                                          char *buffer)
{
    struct st__fields *const query = &request->parts[ST_HTTP_QUERY];
    size_t max_count = 1;

    for (const char *separator = text; (separator = strchr(separator, '&')); separator++)
        max_count++;
    if (!(query->items = st__request_alloc(request, max_count * sizeof *query->items)))
        return 503;
    for (; *text; text += *text == '&') {
        if (*text == '&')
            continue;

        struct st_http_field field = {decode_form_component(&text, &buffer, '='), ""};

        if (field.name && *text == '=') {
            text++;
            field.value = decode_form_component(&text, &buffer, '&');
        }
        if (!field.name || !field.value)
            return 400;
        query->items[query->count++] = field;
    }
    return 0;
}

/* ---- The four forms of RFC 9112, section 3.2 ---- */

/* Copies the authority of an absolute-form `target` to `host`. Returns the rest, or nullptr. */
[[gnu::noinline]] static const char *copy_authority(const char *target, char *host)
{
    const char *start = st__skip_prefix(target, "http://");

    if (!start && !(start = st__skip_prefix(target, "https://")))
        return nullptr;

    const size_t length = strcspn(start, "/?");

    *(char *)mempcpy(host, start, length) = '\0';
    return *host && *host != ':' && st__is_valid_host(host) ? start + length : nullptr;
}

int st__parse_target(struct st__request *request, char *buffer, const char **host)
{
    const char *text = request->target;

    if (request->method[0] == 'C' && strcmp(request->method, "CONNECT") == 0)
        return 501;
    if (*text != '/') {
        if (strcmp(text, "*") == 0)
            return strcmp(request->method, "OPTIONS") == 0 ? 0 : 400;
        if (!(text = copy_authority(text, buffer)))
            return 400;
        *host = buffer;
        buffer += strlen(buffer) + 1;
    }

    size_t path_length;

    if (!(text = decode_path(text, buffer, &path_length)) || (*text && strchr(text, '#')))
        return 400;
    request->path = request->routing_path = buffer;

    /* An encoded slash, like any escape, makes the path shorter than its part of the target. */
    if (path_length < (size_t)(text - request->target) && strlen(buffer) < path_length) {
        const int status = resolve_encoded_slashes(request, buffer, path_length);

        if (status)
            return status;
    }
    return *text ? decode_query(request, text + 1, buffer + path_length + 1) : 0;
}
