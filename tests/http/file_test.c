/* File responses: ranges and preconditions. */
#include "client.h"

#include <fcntl.h>
#include <sys/stat.h>

#define DIGITS "0123456789"
#define ETAG "\"2ebc98a1.0-a\""
#define EARLIER "Sun, 06 Nov 1994 08:49:36 GMT"
#define FILE_HEADERS "ETag: " ETAG "\r\nLast-Modified: " FILE_DATE "\r\nAccept-Ranges: bytes\r\n"
#define FULL_RESPONSE_HEAD                                                                         \
    OK "Content-Type: text/plain\r\nContent-Length: 10\r\n" FILE_HEADERS "\r\n"

static int add_file_route(const char *contents)
{
    const int file = create_memory_file(contents);

    add_route(nullptr, "/file", send_file, AS_POINTER(file));
    return file;
}

static const char *get_response_with_header(const char *field)
{
    return get_response(format_text("GET /file" VERSION_AND_HOST "%s\r\n\r\n", field));
}

static long get_status_with_header(const char *field)
{
    return strtol(get_response_with_header(field) + strlen("HTTP/1.1 "), nullptr, 10);
}

static void check_range(const char *range, int first, int last)
{
    const char *const response = get_response_with_header(format_text("Range: %s", range));

    CHECK_TEXT(response,
               format_text("HTTP/1.1 206 Partial Content\r\nContent-Type: text/plain\r\n"
                           "Content-Length: %d\r\n" FILE_HEADERS
                           "Content-Range: bytes %d-%d/10\r\n\r\n%.*s",
                           last + 1 - first, first, last, last + 1 - first, &DIGITS[first]));
}

TEST(a_file_comes_with_its_validators)
{
    add_file_route(DIGITS);
    CHECK_RESPONSE(GET("/file") GET("/file"), FULL_RESPONSE_HEAD DIGITS FULL_RESPONSE_HEAD DIGITS);
    CHECK_RESPONSE("HEAD /file" VERSION_AND_HOST "Range: bytes=1-2\r\n\r\n" GET("/"),
                   FULL_RESPONSE_HEAD HELLO);
}

static int add_headers_and_send_file(st_http_t http, void *file)
{
    static const char *const names[] = {"etag", "Last-Modified", "Accept-Ranges", "Content-Range"};

    for (int i = 0; i < COUNT(names); i++)
        CHECK_EQ(st_http_add_header(http, names[i], "mine"), 0);
    CHECK_EQ(st_http_add_header(http, "Cache-Control", "no-cache"), 0);
    return send_file(http, file);
}

TEST(file_headers_replace_the_handlers_headers_of_the_same_names)
{
    add_route("GET", "/described", add_headers_and_send_file,
              AS_POINTER(create_memory_file("abc")));

    const char *const response = get_response(GET("/described"));

    CHECK(!strstr(response, "mine") && strstr(response, "\r\nCache-Control: no-cache\r\nETag: "));
}

TEST(one_range_is_sent)
{
    add_file_route(DIGITS);
    check_range("bytes=0-0", 0, 0);
    check_range("BYTES= 2-4", 2, 4);
    check_range("bytes=,2-4 ,", 2, 4);
    check_range("bytes=9-", 9, 9);
    check_range("bytes=3-10", 3, 9);
    check_range("bytes=3-99999999999999999999999", 3, 9);
    check_range("bytes=-3", 7, 9);
    check_range("bytes=-11", 0, 9);
}

TEST(a_range_beyond_the_end_is_rejected)
{
    add_file_route(DIGITS);
    CHECK_TEXT(get_response_with_header("Range: bytes=10-"),
               "HTTP/1.1 416 Range Not Satisfiable\r\nContent-Length: 0\r\n" FILE_HEADERS
               "Content-Range: bytes */10\r\n\r\n");
    CHECK_EQ(get_status_with_header("Range: bytes=-0"), 416);
    CHECK_EQ(get_status_with_header("Range: bytes=99999999999999999999999-"), 416);
}

TEST(other_ranges_are_ignored)
{
    static const char *const ranges[] = {"",          "bytes=",        "bytes=-",   "bytes=1",
                                         "bytes=4-3", "bytes=0-1,3-4", "lines=1-2", "bytes=1-2x"};

    add_file_route(DIGITS);
    for (int i = 0; i < COUNT(ranges); i++)
        CHECK_TEXT(get_response_with_header(format_text("Range: %s", ranges[i])),
                   FULL_RESPONSE_HEAD DIGITS);
}

TEST(an_empty_file_has_no_ranges)
{
    add_file_route("");
    CHECK_EQ(get_status_with_header("Range: bytes=0-"), 416);
    CHECK_EQ(get_status_with_header("Range: bytes=-1"), 200);
}

TEST(preconditions_are_evaluated_in_rfc_9110_order)
{
    static const struct {
        int status;
        const char *fields;
    } cases[] = {
        {304, "If-None-Match: " ETAG},
        {304, "If-None-Match: \"a,b\" ,W/" ETAG},
        {304, "If-None-Match: *\r\nRange: bytes=1-"},
        {200, "If-None-Match: \"a\"\r\nIf-Modified-Since: " FILE_DATE},
        {304, "If-Modified-Since: " FILE_DATE},
        {304, "If-Modified-Since: Sunday, 06-Nov-94 08:49:37 GMT"},
        {304, "If-Modified-Since: Sun Nov  6 08:49:37 1994"},
        {200, "If-Modified-Since: " EARLIER},
        {200, "If-Modified-Since: Thu, 31 Nov 1994 08:49:37 GMT"},
        {200, "If-Modified-Since: " FILE_DATE ", " FILE_DATE},
        {200, "If-Match: \"a\", " ETAG "\r\nIf-Unmodified-Since: " EARLIER},
        {412, "If-Match: W/" ETAG "\r\nIf-None-Match: *"},
        {412, "If-Unmodified-Since: " EARLIER},
        {200, "If-Unmodified-Since: " FILE_DATE},
        {206, "Range: bytes=1-\r\nIf-Range: " ETAG},
        {206, "Range: bytes=1-\r\nIf-Range: " FILE_DATE},
        {200, "Range: bytes=1-\r\nIf-Range: W/" ETAG},
        {200, "Range: bytes=99-\r\nIf-Range: " EARLIER},
    };

    add_file_route(DIGITS);
    for (int i = 0; i < COUNT(cases); i++)
        if (get_status_with_header(cases[i].fields) != cases[i].status)
            FAIL("%s got %s", cases[i].fields, get_response_with_header(cases[i].fields));
    CHECK_TEXT(get_response_with_header("If-None-Match: *"),
               "HTTP/1.1 304 Not Modified\r\n" FILE_HEADERS "\r\n");
    CHECK(strstr(get_response(POST("/file") "If-None-Match: *\r\n\r\n"), " 412 "));
}

TEST(a_change_within_one_second_changes_the_etag)
{
    const struct timespec times[2] = {[1] = {.tv_sec = 784111777, .tv_nsec = 1}};

    CHECK_EQ(futimens(add_file_route(DIGITS), times), 0);
    CHECK_EQ(get_status_with_header("Range: bytes=1-\r\nIf-Range: " ETAG), 200);
}

TEST(a_weak_if_range_date_gets_the_whole_file)
{
    const int file = add_file_route(DIGITS);
    const time_t modification_times[] = {time(nullptr), time(nullptr) + 3600, -5};

    for (int i = 0; i < COUNT(modification_times); i++) {
        CHECK_EQ(futimens(file, (struct timespec[2]){[1].tv_sec = modification_times[i]}), 0);

        const char *const date = strstr(get_response_with_header("A: b"), "Last-Modified: ") + 15;
        const long status =
            get_status_with_header(format_text("Range: bytes=1-\r\nIf-Range: %.29s", date));

        /* A slow machine can let the first date become strong. */
        CHECK(status == 200 || (i == 0 && time(nullptr) > modification_times[0] + 1));
    }
}

static int send_compressed(st_http_t http, void *file)
{
    CHECK_EQ(st_http_add_header(http, "Content-Encoding", "gzip"), 0);
    return send_file(http, file);
}

TEST(a_directory_gets_404_without_the_added_headers)
{
    add_route("GET", "/file", send_compressed, AS_POINTER(open("/", O_RDONLY)));
    CHECK_RESPONSE(GET("/file"), "HTTP/1.1 404 Not Found\r\nContent-Type: text/plain\r\n"
                                 "Content-Length: 14\r\n\r\n404 Not Found\n");
}

TEST(a_range_may_start_beyond_4_gib)
{
    constexpr int SIZE = 300'000;
    static char sent[SIZE], received[SIZE];
    uint64_t seed = 1;

    for (int i = 0; i < SIZE; i++)
        sent[i] = (char)get_random_below(&seed, 256);
    CHECK_EQ(pwrite(add_file_route(""), sent, SIZE, 5000000000), SIZE);

    st_stream_t client = send_text(connect_client(), "GET /file" VERSION_AND_HOST
                                                     "Range: bytes=5000000000-\r\n\r\n" GET("/"));

    CHECK(strstr(read_until(client, "\r\n\r\n"), " bytes 5000000000-5000299999/5000300000\r\n"));
    CHECK_EQ(st_stream_read_exactly(client, received, SIZE, TEST_TIMEOUT_US), SIZE);
    CHECK(memcmp(received, sent, SIZE) == 0);
    CHECK(strncmp(read_until(client, "hello"), OK, strlen(OK)) == 0);
    abort_client(client);
    stop_server();
}

TEST(a_file_that_shrinks_ends_the_connection)
{
    const int file = add_file_route("");
    static char block[64 * KIB];
    long size = 0;

    CHECK_EQ(ftruncate(file, 1024 * MIB), 0);

    st_stream_t client = send_text(connect_client(), GET("/file") GET("/"));

    read_until(client, "\r\n\r\n");
    CHECK_EQ(ftruncate(file, 0), 0);
    for (ssize_t read_size;
         (read_size = st_stream_read(client, block, sizeof block, TEST_TIMEOUT_US));
         size += read_size)
        CHECK(read_size > 0 && !memchr(block, 'H', (size_t)read_size));
    CHECK_OP(size, <, 1024 * MIB);
    check_closed(client);
    stop_server();
}
