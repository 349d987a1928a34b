/* The test site, and a mock transport that splits the client's input at seeded offsets. */
#include "fixture.h"

#include "../../net/transport.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

/* ---- Routes ---- */

int reply_with_text(st_http_t http, const char *text)
{
    return st_http_reply(http, 200, nullptr, text, strlen(text));
}

int create_memory_file(const char *text)
{
    const int file = memfd_create("page", MFD_CLOEXEC);

    CHECK_EQ(write(file, text, strlen(text)), strlen(text));
    CHECK_EQ(futimens(file, (struct timespec[2]){[1].tv_sec = 784111777}), 0);
    return file;
}

int send_file(st_http_t http, void *file)
{
    return st_http_reply_file(http, "text/plain", (int)(intptr_t)file);
}

static int reply_with_argument(st_http_t http, void *text)
{
    return reply_with_text(http, text);
}

static void print_fields(FILE *output, st_http_t http, enum st_http_part part, const char *format)
{
    const struct st_http_field *fields;
    const int count = st_http_fields(http, part, &fields);

    for (int i = 0; i < count; i++)
        fprintf(output, format, fields[i].name, fields[i].value);
}

/* Checks that `param` is relative, has no dot segment, and is `path` but for repeated slashes. */
static void check_rest_param(const char *param, const char *path)
{
    CHECK(*param != '/');
    while (*param) {
        const size_t length = strcspn(param, "/");

        CHECK(length > 2 || strspn(param, ".") < length);
        CHECK(strncmp(param, path, length + 1) == 0);
        path += length + (param[length] == '/');
        param += length + strspn(param + length, "/");
    }
    CHECK(!*path);
}

static int describe_request(st_http_t http, void *with_body)
{
    const char *body = "";
    const ssize_t body_size = with_body ? st_http_read_all(http, &body, ST_UTIME_NO_TIMEOUT) : 0;
    char *text;
    size_t size;

    if (body_size < 0)
        return -1;

    FILE *output = open_memstream(&text, &size);

    CHECK(output && body[body_size] == '\0');
    if (with_body) {
        fwrite(body, 1, (size_t)body_size, output);
        print_fields(output, http, ST_HTTP_TRAILERS, "\n%s=%s");
    } else {
        const char *const path = st_http_path(http);

        CHECK(!strstr(path, "//") && !strstr(path, "/../") && !strstr(path, "/./"));
        check_rest_param(st_http_param(http, "rest"), path + strlen("/show/"));
        fprintf(output, "%s %s", st_http_method(http), path);
        print_fields(output, http, ST_HTTP_QUERY, "\n?%s=%s");
        print_fields(output, http, ST_HTTP_HEADERS, "\n%s=%s");
    }
    fclose(output);

    const int result = st_http_reply(http, 200, nullptr, text, size);

    free(text);
    return result;
}

/* Writes full blocks, so that the chunk sizes do not depend on how the body is split. */
static int echo_body(st_http_t http, void *)
{
    char block[1000];
    ssize_t read_size = 1;

    for (bool has_started = false; read_size > 0; has_started = true) {
        size_t size = 0;

        while (size < sizeof block &&
               (read_size =
                    st_http_read(http, block + size, sizeof block - size, ST_UTIME_NO_TIMEOUT)) > 0)
            size += (size_t)read_size;
        if (read_size < 0 ||
            (!has_started && st_http_begin(http, 200, nullptr, ST_UNLIMITED) < 0) ||
            st_http_write(http, block, size, ST_UTIME_NO_TIMEOUT) < 0)
            return -1;
    }
    return 0;
}

st_site_t create_test_site(const struct st_http_limits *limits)
{
    st_site_t site = st_site_new(limits);

    CHECK_EQ(st_site_route(site, "GET", "/", reply_with_argument, "hello"), 0);
    CHECK_EQ(st_site_route(site, nullptr, "/show/{rest...}", describe_request, nullptr), 0);
    CHECK_EQ(st_site_route(site, "POST", "/whole", describe_request, "with its body"), 0);
    CHECK_EQ(st_site_route(site, "PUT", "/whole", describe_request, "with its body"), 0);
    CHECK_EQ(st_site_route(site, "GET", "/whole", describe_request, "with its body"), 0);
    CHECK_EQ(st_site_route(site, nullptr, "/echo", echo_body, nullptr), 0);
    CHECK_EQ(st_site_route(site, nullptr, "/ignore", reply_with_argument, "ignored"), 0);
    return site;
}

/* ---- The mock transport ---- */

struct mock_transport {
    struct st__transport transport;
    const char *input;
    size_t remaining_size;
    uint64_t seed;
    FILE *output;
};

static ssize_t read_mock(struct st__transport *transport, void *buf, size_t size)
{
    struct mock_transport *const mock = (struct mock_transport *)transport;
    size_t read_size = mock->remaining_size < size ? mock->remaining_size : size;

    if (mock->seed && read_size > 0) {
        const size_t max_size = (size_t)1 << get_random_below(&mock->seed, 8);

        read_size = 1 + get_random_below(&mock->seed, read_size < max_size ? read_size : max_size);
    }
    memcpy(buf, mock->input, read_size);
    mock->input += read_size;
    mock->remaining_size -= read_size;
    return (ssize_t)read_size;
}

static ssize_t write_mock(struct st__transport *transport, const struct iovec *iov, int count)
{
    size_t size = 0;

    for (int i = 0; i < count; i++)
        if (iov[i].iov_len > 0)
            size += fwrite(iov[i].iov_base, 1, iov[i].iov_len,
                           ((struct mock_transport *)transport)->output);
    return (ssize_t)size;
}

static int shut_down_mock(struct st__transport *)
{
    return 0;
}

static void destroy_mock(struct st__transport *)
{
}

/* Removes Date headers and replaces each NUL with '0', so that `text` compares as a string. */
static void normalize_output(char *text, size_t size)
{
    static const char date[] = "\r\nDate: Sun, 06 Nov 1994 08:49:37 GMT";
    char *end = text;

    for (size_t i = 0; i < size; i++) {
        if (text[i] == '\r' && size - i >= sizeof date && memcmp(text + i, date, 8) == 0)
            i += sizeof date - 1;
        *end++ = (char)(text[i] ? text[i] : '0');
    }
    *end = '\0';
}

char *serve_input(st_site_t site, const char *input, size_t size, uint64_t seed)
{
    char *text;
    size_t text_size;
    struct mock_transport mock = {{.read = read_mock,
                                   .write = write_mock,
                                   .shutdown = shut_down_mock,
                                   .destroy = destroy_mock},
                                  input,
                                  size,
                                  seed,
                                  open_memstream(&text, &text_size)};
    st_stream_t stream = st_stream_new(st_netfd_open_socket(socket(AF_UNIX, SOCK_STREAM, 0)));

    CHECK(mock.output && st__stream_attach(stream, &mock.transport) == 0);
    st_http_serve(stream, site);
    st_stream_close(stream, 0);
    st_thread_yield();
    fclose(mock.output);
    normalize_output(text, text_size);
    return text;
}
