/* The test site, whose routes echo the parsed request, and an in-memory connection to it. */
#ifndef FIXTURE_H
#define FIXTURE_H

#include "../support.h"

#include <st_http.h>

/*
 * Creates a site with these routes, for any method unless one is listed.
 *
 *     GET /              "hello"
 *     /show/{rest...}    the method, path, query and headers, a line each
 *     /whole             for GET, POST or PUT: the body, and then its trailers, a line each
 *     /echo              the body as it arrives, in chunks
 *     /ignore            "ignored", with the body left unread
 */
st_site_t create_test_site(const struct st_http_limits *limits);

/* Responds with 200 and `text`. */
int reply_with_text(st_http_t http, const char *text);

/* Returns a memfd that contains `text`, with the modification time FILE_DATE. */
#define FILE_DATE "Sun, 06 Nov 1994 08:49:37 GMT"
int create_memory_file(const char *text);

/* A handler that responds with the file AS_POINTER(descriptor). */
int send_file(st_http_t http, void *file);

/*
 * Serves `input` through a mock transport, in reads of random sizes (unsplit if `seed` is 0)
 * followed by EOF. Returns the output without its Date headers. The caller frees it.
 */
char *serve_input(st_site_t site, const char *input, size_t size, uint64_t seed);

#endif
