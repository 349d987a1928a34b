/* Per-request allocation, and the accessors for the request line and fields. */
#include "exchange.h"

#include <stdlib.h>

/* One allocation. It has the exact size requested, since thousands can last for hours. */
struct st__block {
    struct st__block *next;
};

void *st__request_alloc(struct st__request *request, size_t size)
{
    struct st__block *const block = malloc(sizeof *block + size);

    if (!block)
        return nullptr;
    block->next = request->blocks;
    request->blocks = block;
    return block + 1;
}

void st__request_free(struct st__request *request)
{
    for (struct st__block *block; (block = request->blocks); free(block))
        request->blocks = block->next;
}

const char *st_http_method(st_http_t http)
{
    return http ? http->request.method : st__fail_null(EINVAL);
}

const char *st_http_target(st_http_t http)
{
    return http ? http->request.target : st__fail_null(EINVAL);
}

const char *st_http_path(st_http_t http)
{
    return http ? http->request.path : st__fail_null(EINVAL);
}

st_stream_t st_http_stream(st_http_t http)
{
    return http ? http->stream : st__fail_null(EINVAL);
}

int st_http_fields(st_http_t http, enum st_http_part part, const struct st_http_field **fields)
{
    if (!http || !fields || (unsigned)part > ST_HTTP_PARAMS)
        return st__fail(EINVAL);
    *fields = http->request.parts[part].items;
    return http->request.parts[part].count;
}

static const char *find_field(st_http_t http, enum st_http_part part, const char *name)
{
    if (!http || !name)
        return st__fail_null(EINVAL);

    const struct st__fields *const fields = &http->request.parts[part];
    const bool ignores_case = part == ST_HTTP_HEADERS || part == ST_HTTP_TRAILERS;

    for (int i = 0; i < fields->count; i++)
        if (ignores_case ? st__equals_ignore_case(fields->items[i].name, name)
                         : !strcmp(fields->items[i].name, name))
            return fields->items[i].value;
    return st__fail_null(ENOENT);
}

const char *st_http_header(st_http_t http, const char *name)
{
    return find_field(http, ST_HTTP_HEADERS, name);
}

const char *st_http_trailer(st_http_t http, const char *name)
{
    return find_field(http, ST_HTTP_TRAILERS, name);
}

const char *st_http_query(st_http_t http, const char *name)
{
    return find_field(http, ST_HTTP_QUERY, name);
}

const char *st_http_param(st_http_t http, const char *name)
{
    return find_field(http, ST_HTTP_PARAMS, name);
}
