/* A strict HTTP response parser, which accepts only what the soak test's servers should send. */
#include "soak.h"

#include <stdio.h>

constexpr size_t LINE_SIZE = 128;

bool send_chunk(struct connection *connection, const void *bytes, size_t size)
{
    char line[LINE_SIZE];

    return send_bytes(connection, line, (size_t)sprintf(line, "%zx\r\n", size)) &&
           send_bytes(connection, bytes, size) && send_bytes(connection, "\r\n", 2);
}

static const char *skip_prefix(const char *line, const char *prefix)
{
    return strncmp(line, prefix, strlen(prefix)) == 0 ? line + strlen(prefix) : nullptr;
}

static size_t parse_size(const char *text, int base)
{
    char *end;
    const size_t size = strtoul(text, &end, base);

    REQUIRE(end > text && !*end, "invalid size '%s'", text);
    return size;
}

static int parse_status(const char *line)
{
    static const char *const status_lines[] = {"100 Continue",
                                               "200 OK",
                                               "204 No Content",
                                               "400 Bad Request",
                                               "404 Not Found",
                                               "405 Method Not Allowed",
                                               "500 Internal Server Error",
                                               "503 Service Unavailable"};
    const char *const status = skip_prefix(line, "HTTP/1.1 ");

    for (int i = 0; status && i < COUNT(status_lines); i++)
        if (strcmp(status, status_lines[i]) == 0)
            return (int)strtol(status, nullptr, 10);
    report_failure("unexpected status line '%s'", line);
}

static void parse_field(struct response *response, const char *line)
{
    const char *value;

    if ((value = skip_prefix(line, "Content-Length: "))) {
        response->remaining_size = parse_size(value, 10);
    } else if ((value = skip_prefix(line, "Content-Type: "))) {
        snprintf(response->type, sizeof response->type, "%.31s", value);
    } else if ((value = skip_prefix(line, "Date: "))) {
        value = strptime(value, "%a, %d %b %Y %T GMT", &(struct tm){});
        REQUIRE(value && !*value, "invalid header '%s'", line);
    } else if (strcmp(line, "Transfer-Encoding: chunked") == 0) {
        response->chunked = true;
    } else if (strcmp(line, "Connection: close") == 0) {
        response->is_last = true;
    } else {
        REQUIRE(strcmp(line, "Allow: GET, HEAD") == 0 ||
                    strcmp(line, "Access-Control-Allow-Origin: *") == 0 ||
                    strcmp(line, "Cache-Control: no-store") == 0,
                "unexpected header '%s'", line);
    }
}

bool read_head(struct response *response, struct connection *connection, int status,
               const char *type)
{
    char line[LINE_SIZE];

    if (!receive_line(connection, line, sizeof line))
        return false;
    *response = (struct response){.connection = connection, .status = parse_status(line)};
    for (;;) {
        if (!receive_line(connection, line, sizeof line))
            return false;
        if (!*line)
            break;
        parse_field(response, line);
    }
    /* After the client's own half-close, the server may reply with an error status. */
    if (response->status != status || connection->has_failed) {
        sprintf(line, "status is %d, expected %d", response->status, status);
        REQUIRE(response->status >= 500 || response->status == 404 || connection->has_failed, "%s",
                line);
        return fail_connection(connection, line);
    }
    REQUIRE(strcmp(response->type, type) == 0, "Content-Type is '%s', expected '%s'",
            response->type, type);
    return true;
}

static bool read_empty_line(struct connection *connection)
{
    char line[LINE_SIZE];

    if (!receive_line(connection, line, sizeof line))
        return false;
    REQUIRE(!*line, "expected CRLF after a chunk, found '%s'", line);
    return true;
}

static bool read_chunk_header(struct response *response)
{
    char line[LINE_SIZE];

    if ((response->in_chunk && !read_empty_line(response->connection)) ||
        !receive_line(response->connection, line, sizeof line))
        return false;
    response->remaining_size = parse_size(line, 16);
    response->chunked = response->in_chunk = response->remaining_size > 0;
    return response->in_chunk || read_empty_line(response->connection);
}

ssize_t read_body(struct response *response, void *buf, size_t size)
{
    size_t offset = 0;

    while (offset < size) {
        if (response->remaining_size == 0 && response->chunked && !read_chunk_header(response))
            return -1;
        if (response->remaining_size == 0)
            break;

        const ssize_t read_size =
            receive_bytes(response->connection, (char *)buf + offset,
                          get_min_size(size - offset, response->remaining_size));

        if (read_size <= 0) {
            fail_connection(response->connection, "truncated body");
            return -1;
        }
        offset += (size_t)read_size;
        response->remaining_size -= (size_t)read_size;
    }
    return (ssize_t)offset;
}
