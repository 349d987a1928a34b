/* Routing: pattern matching, precedence and parameters. */
#include "client.h"

static int describe_route(st_http_t http, void *name)
{
    const struct st_http_field *params;
    const int count = st_http_fields(http, ST_HTTP_PARAMS, &params);
    const char *text = name;

    for (int i = 0; i < count; i++)
        text = format_text("%s %s=%s", text, params[i].name, params[i].value);
    CHECK_EQ(st_http_add_header(http, "Route", text), 0);
    return st_http_reply(http, 204, nullptr, nullptr, 0);
}

static void add_named_route(const char *method, const char *pattern, char *name)
{
    site = site ? site : st_site_new(nullptr);
    add_route(method, pattern, describe_route, name);
}

#define CHECK_ROUTE(line, text)                                                                    \
    CHECK_RESPONSE(line VERSION_AND_HOST "\r\n",                                                   \
                   "HTTP/1.1 204 No Content\r\nRoute: " text "\r\n\r\n")
#define CHECK_NOT_FOUND(line) CHECK(strstr(get_response(line VERSION_AND_HOST "\r\n"), " 404 "))

TEST(a_path_must_match_exactly)
{
    add_named_route("GET", "/", "root");
    add_named_route("GET", "/a b", "file");
    add_named_route("GET", "/a b/", "directory");
    add_named_route("GET", "/5%", "share");
    CHECK_ROUTE("GET /5%25", "share");
    CHECK_ROUTE("GET /?a", "root");
    CHECK_ROUTE("GET /a%20b", "file");
    CHECK_ROUTE("GET //a%20b/.", "directory");
    CHECK_NOT_FOUND("GET /a");
    CHECK_NOT_FOUND("GET /A%20B");
    CHECK_NOT_FOUND("GET /a%20b/c");
}

TEST(parameters_take_a_segment_or_the_rest)
{
    add_named_route("GET", "/a/{x}/b/{y}", "two");
    add_named_route("GET", "/b/{x}/{rest...}", "rest");
    CHECK_ROUTE("GET /a/1/b/%32", "two x=1 y=2");
    CHECK_ROUTE("GET /b/1/2//3/", "rest x=1 rest=2/3/");
    CHECK_ROUTE("GET /b/1/", "rest x=1 rest=");
    CHECK_NOT_FOUND("GET /a/1/b/");
    CHECK_NOT_FOUND("GET /a/1/b/2/");
    CHECK_NOT_FOUND("GET /b/1");
}

TEST(an_encoded_slash_is_data_in_a_parameter)
{
    add_named_route("GET", "/items/{id}", "item");
    add_named_route("GET", "/items/{id}/name", "name");
    add_named_route("GET", "/5%/{id}", "percent");
    add_named_route("GET", "/a/b", "literal");
    CHECK_ROUTE("GET /items/group%2Fname", "item id=group/name");
    CHECK_ROUTE("GET /%69tems/@a%2fb/name?q=1", "name id=@a/b");
    CHECK_ROUTE("GET /items/https%3A%2F%2Fh%2F", "item id=https://h/");
    CHECK_ROUTE("GET /items/a%252F%2F%25%32%35%25", "item id=a%2F/%25%");
    CHECK_ROUTE("GET /5%25/a%2F.b%2F...", "percent id=a/.b/...");
    CHECK_ROUTE("GET /items/a%2Fb/../c", "item id=c");
    CHECK_NOT_FOUND("GET /a%2Fb");
    CHECK_NOT_FOUND("GET /items%2Fa");
    CHECK(strstr(get_response(POST("/items/a%2Fb") "\r\n"), " 405 "));
}

TEST(an_encoded_slash_cannot_make_a_parameter_absolute_or_add_a_dot_segment)
{
    static const char *const segments[] = {"%2F",    "%2Fetc",     "..%2Fa",       "a%2F..",
                                           "a%2F.",  "%2e%2E%2fa", "a%2F..%2F..",  ".%2Fa",
                                           "a/%2Fb", "a%2F../b",   "a%2F%2F..%2Fb"};

    add_named_route("GET", "/items/{id}", "item");
    add_named_route("GET", "/files/{path...}", "file");
    for (int i = 0; i < COUNT(segments); i++) {
        CHECK_REJECTED(format_text(GET("/items/%s"), segments[i]), 400);
        CHECK_REJECTED(format_text(GET("/files/%s"), segments[i]), 400);
    }
}

TEST(an_encoded_slash_cannot_bypass_a_route_through_a_wildcard)
{
    add_named_route("GET", "/{path...}", "public");
    add_named_route("GET", "/admin/{name}", "private");
    add_named_route("GET", "/repos/{id}/{path...}", "repository");
    CHECK_ROUTE("GET /docs%2Fkey", "public path=docs/key");
    CHECK_ROUTE("GET /repos/a%2Fb/c%2Fd/e", "repository id=a/b path=c/d/e");
    CHECK_NOT_FOUND("GET /admin%2Fkey");
    CHECK_NOT_FOUND("GET /admin%2F%2fkey");
}

TEST(a_segment_parameter_can_contain_a_slash_beside_a_deeper_route)
{
    add_named_route("GET", "/g/{p}", "public");
    add_named_route("GET", "/g/private/{p}", "private");
    CHECK_ROUTE("GET /g/private%2Fk", "public p=private/k");
    CHECK_ROUTE("GET /g/private/k", "private p=k");
}

TEST(the_first_segment_that_differs_decides)
{
    add_named_route("GET", "/{all...}", "rest");
    add_named_route("GET", "/{x}/b", "any");
    add_named_route("GET", "/a/{y}", "exact");
    add_named_route("GET", "/c/d", "other");
    add_named_route("PUT", "/e/b", "put");
    CHECK_ROUTE("GET /a/b", "exact y=b");
    CHECK_ROUTE("GET /c/b", "any x=c");
    CHECK_ROUTE("GET /e/b", "any x=e");
    CHECK_ROUTE("GET /a/b/c", "rest all=a/b/c");
}

TEST(a_named_method_comes_before_any)
{
    add_named_route(nullptr, "/a", "any");
    add_named_route("GET", "/a", "get");
    add_named_route("GET", "/b", "get");
    add_named_route("HEAD", "/b", "head");
    CHECK_ROUTE("GET /a", "get");
    CHECK_ROUTE("HEAD /a", "get");
    CHECK_ROUTE("get /a", "any");
    CHECK_ROUTE("HEAD /b", "head");
}

TEST(a_wrong_method_gets_405_with_allow)
{
    add_named_route("GET", "/a", "");
    add_named_route("DELETE", "/b", "");
    add_named_route("PUT", "/{x}", "");

    const char *const response = get_response(POST("/a") "\r\n");

    CHECK(strstr(response, " 405 ") && strstr(response, "\r\nAllow: GET, HEAD, PUT\r\n"));
    CHECK(!strstr(response, CLOSE));
}

TEST(each_of_many_routes_is_found)
{
    static char names[300][8];

    for (int i = 0; i < COUNT(names); i++) {
        sprintf(names[i], "/%d", i * 7 % COUNT(names));
        add_named_route("GET", names[i], names[i]);
    }
    for (int i = 0; i < COUNT(names); i++) {
        const char *const response = get_response(format_text(GET("/%d"), i));

        CHECK(strstr(response, format_text("Route: /%d\r\n", i)));
    }
    CHECK_NOT_FOUND("GET /300");
}

TEST(an_invalid_route_is_rejected_with_a_message)
{
    static const char *const patterns[] = {
        "",       "a",          "//a",         "/a/../b",  "/.",     "/{}",
        "/{a",    "/a}",        "/a{b}",       "/{a}.flv", "/{...}", "/{a...}/",
        "/{a.b}", "/{a}/b/{a}", "/{a}/{a...}", "/a?b=c",   "/a%20b"};

    add_named_route("GET", "/{a}/{ab}", "");
    for (int i = 0; i < COUNT(patterns); i++) {
        CHECK_FAILS(st_site_route(site, "GET", patterns[i], describe_route, nullptr), EINVAL);
        CHECK(strstr(st_error_text(), format_text("the pattern '%s' ", patterns[i])));
    }
    CHECK_FAILS(st_site_route(site, "get", "/", describe_route, nullptr), EINVAL);
    CHECK_FAILS(st_site_route(site, "", "/", describe_route, nullptr), EINVAL);
    CHECK_FAILS(st_site_route(site, "GET", "/", nullptr, nullptr), EINVAL);
    CHECK_FAILS(st_site_route(site, "GET", "/{c}/{d}", describe_route, nullptr), EEXIST);
    CHECK_NOT_FOUND("GET /a");
    CHECK_EQ(st_site_destroy(site), 0);
    site = nullptr;
}
