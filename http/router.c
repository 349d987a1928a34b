/* Sites and routing: a trie with one level for each path segment, read-only while it is served. */
#include "exchange.h"
#include "net/net_internal.h"

#include <stdlib.h>

constexpr int KIB = 1024;
constexpr int SECOND_US = 1'000'000;

struct route {
    struct route *next;
    const char *method; /* nullptr for any */
    int (*handler)(st_http_t http, void *arg);
    void *arg;
    int param_count;
    bool has_rest_param;

    /* Each segment's parameter name, or else "", up to the last that has one. A NUL ends each. */
    char names[];
};

/* A trie node, which represents a path prefix. */
struct node {
    struct branch {
        char *segment;
        size_t length;
        struct node *node;
    } *branches; /* sorted by compare_segment() */
    size_t branch_count;
    struct node *param_child;   /* for {name} */
    struct route *exact_routes; /* for a path that ends at this node */
    struct route *rest_routes;  /* for {name...} */
};

struct method {
    struct method *next;
    char name[];
};

struct st_site {
    struct st_http_limits limits;
    struct st__body_budget body_budget;
    struct method *methods; /* the methods of all routes, without duplicates */
    struct node root;
};

st_site_t st_site_new(const struct st_http_limits *limits)
{
    const struct st_http_limits requested = limits ? *limits : (struct st_http_limits){};
    st_site_t site = requested.body_size < 0 ? st__fail_null(EINVAL) : calloc(1, sizeof *site);

    if (!site)
        return nullptr;
    site->body_budget.limit = st__get_default_body_memory_limit();
    site->limits = (struct st_http_limits){
        .line_size = requested.line_size ? requested.line_size : 8 * KIB,
        .head_size = requested.head_size ? requested.head_size : 32 * KIB,
        .body_size = requested.body_size ? requested.body_size : KIB * KIB,
        /* Longer than the minute for which proxies keep a connection, so that they close it. */
        .idle_timeout = requested.idle_timeout ? requested.idle_timeout : 75 * SECOND_US,
        .head_timeout = requested.head_timeout ? requested.head_timeout : 10 * SECOND_US,
        .stall_timeout = requested.stall_timeout ? requested.stall_timeout : 60 * SECOND_US,
        .body_rate = requested.body_rate ? requested.body_rate : 256,
    };
    return site;
}

typeof(st_http_serve) *st__get_server_handler(void)
{
    return st_http_serve;
}

const struct st_http_limits *st__site_get_limits(st_site_t site)
{
    return &site->limits;
}

struct st__body_budget *st__site_get_body_budget(st_site_t site)
{
    return &site->body_budget;
}

int st_site_set_body_memory_limit(st_site_t site, size_t size)
{
    if (!site)
        return st__fail(EINVAL);
    site->body_budget.limit = size ? size : st__get_default_body_memory_limit();
    return 0;
}

static void free_routes(struct route *routes)
{
    for (struct route *route; (route = routes); free(route))
        routes = route->next;
}

static void free_node_contents(struct node *node)
{
    for (size_t i = 0; i < node->branch_count; i++) {
        free_node_contents(node->branches[i].node);
        free(node->branches[i].node);
        free(node->branches[i].segment);
    }
    if (node->param_child)
        free_node_contents(node->param_child);
    free(node->param_child);
    free(node->branches);
    free_routes(node->exact_routes);
    free_routes(node->rest_routes);
}

int st_site_destroy(st_site_t site)
{
    if (!site)
        return st__fail(EINVAL);
    for (struct method *method; (method = site->methods); free(method))
        site->methods = method->next;
    free_node_contents(&site->root);
    free(site);
    return 0;
}

/* ---- Finding a route ---- */

static size_t get_segment_length(const char *segment)
{
    size_t length = 0;

    while (segment[length] && segment[length] != '/')
        length++;
    return length;
}

static int compare_segment(const struct branch *branch, const char *segment, size_t length)
{
    if (branch->length != length)
        return branch->length < length ? -1 : 1;
    return length > 0 ? memcmp(branch->segment, segment, length) : 0;
}

/* Returns the child for `segment`, or nullptr with the insertion position in *index. */
static inline struct node *find_child(const struct node *node, const char *segment, size_t length,
                                      size_t *index)
{
    size_t start = 0;

    for (size_t end = node->branch_count; start < end;) {
        const size_t middle = (start + end) / 2;
        const int order = compare_segment(&node->branches[middle], segment, length);

        if (order == 0)
            return node->branches[middle].node;
        if (order < 0)
            start = middle + 1;
        else
            end = middle;
    }
    *index = start;
    return nullptr;
}

static inline const struct route *select_by_method(const struct route *route, const char *method)
{
    const struct route *fallback = nullptr;

    for (; route; route = route->next) {
        if (!route->method)
            fallback = fallback ? fallback : route;
        else if (strcmp(route->method, method) == 0)
            return route;
        else if (strcmp(method, "HEAD") == 0 && strcmp(route->method, "GET") == 0)
            fallback = route;
    }
    return fallback;
}

/* `path` is empty or starts with a slash. No node is visited twice. */
static const struct route *match_route(const struct node *node, const char *path,
                                       const char *method)
{
    if (!*path++)
        return select_by_method(node->exact_routes, method);

    size_t index;
    const size_t length = get_segment_length(path);
    const struct node *const next = find_child(node, path, length, &index);
    const struct route *route = nullptr;

    if (next)
        route = path[length] ? match_route(next, path + length, method)
                             : select_by_method(next->exact_routes, method);
    if (!route && node->param_child && length > 0)
        route = match_route(node->param_child, path + length, method);
    return route ? route : select_by_method(node->rest_routes, method);
}

/* ---- Adding a route ---- */

static struct node *add_branch(struct node *node, const char *segment, size_t length)
{
    size_t index = 0;
    struct node *next = find_child(node, segment, length, &index);

    if (next)
        return next;

    struct branch *const branches =
        realloc(node->branches, (node->branch_count + 1) * sizeof *branches);

    if (!branches)
        return nullptr;
    node->branches = branches;

    char *const copy = malloc(length + 1);

    if (!copy || !(next = calloc(1, sizeof *next))) {
        free(copy);
        return st__fail_null(ENOMEM);
    }
    memmove(branches + index + 1, branches + index,
            (node->branch_count++ - index) * sizeof *branches);
    branches[index] = (struct branch){memcpy(copy, segment, length), length, next};
    return next;
}

static const char *add_method(st_site_t site, const char *name)
{
    struct method **link = &site->methods;

    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->next;
    if (!*link && (*link = calloc(1, sizeof **link + strlen(name) + 1)))
        st__put_string((*link)->name, name);
    return *link ? (*link)->name : nullptr;
}

static void *reject_pattern(const char *pattern, const char *reason)
{
    st__fail_with_message(EINVAL, "the pattern '%s' %s", pattern, reason);
    return nullptr;
}

/* Such a segment could match only if the client percent-encoded the '?' or '%' itself. */
static bool has_query_or_escape(const char *segment, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (segment[i] == '?' || st__decode_percent_escape(segment + i) >= 0)
            return true;
    return false;
}

/* Adds nodes for `pattern`, stores its parameter names in `route`, and returns its route list. */
static struct route **add_pattern(struct node *node, const char *pattern, struct route *route)
{
    const char *text = pattern;
    char *names = route->names;

    if (*text != '/')
        return reject_pattern(pattern, "does not start with a slash");
    for (size_t length; node && *text++; text += length, *names++ = '\0') {
        length = get_segment_length(text);
        if (length == 0 ? *text == '/' : st__is_dot_segment(text, length))
            return reject_pattern(pattern, "has an empty, '.' or '..' segment");
        if (has_query_or_escape(text, length))
            return reject_pattern(
                pattern, "has a query or a percent-escape; patterns match the decoded path");
        if (strcspn(text, "{}") >= length) {
            node = add_branch(node, text, length);
            continue;
        }

        const size_t name = strcspn(text + 1, "{}./");

        route->has_rest_param = strcmp(text + 1 + name, "...}") == 0;
        if (*text != '{' || name == 0 ||
            (!route->has_rest_param && (name + 2 != length || text[name + 1] != '}')))
            return reject_pattern(pattern,
                                  "has braces that are not a {segment} or a final {rest...}");
        names = mempcpy(names, text + 1, name);
        for (const char *earlier = route->names; earlier < names - name;
             earlier += strlen(earlier) + 1)
            if (strcmp(earlier, names - name) == 0)
                return reject_pattern(pattern, "has a duplicate parameter name");
        route->param_count++;
        if (route->has_rest_param)
            return &node->rest_routes;
        node =
            node->param_child ? node->param_child : (node->param_child = calloc(1, sizeof *node));
    }
    return node ? &node->exact_routes : nullptr;
}

static int add_route(st_site_t site, const char *method, const char *pattern, struct route *route)
{
    if (method && (!(route->method = add_method(site, method)) ||
                   (strcmp(method, "GET") == 0 && !add_method(site, "HEAD"))))
        return -1;

    struct route **link = add_pattern(&site->root, pattern, route);

    if (!link)
        return -1;
    for (; *link; link = &(*link)->next)
        if ((*link)->method == route->method)
            return st__fail(EEXIST);
    *link = route;
    return 0;
}

int st_site_route(st_site_t site, const char *method, const char *pattern,
                  int (*handler)(st_http_t http, void *arg), void *arg)
{
    if (!site || !pattern || !handler)
        return st__fail(EINVAL);
    if (method && (!st__is_token(method) || strpbrk(method, "abcdefghijklmnopqrstuvwxyz")))
        return st__fail_with_message(EINVAL, "method '%s' is not an uppercase token, such as GET",
                                     method);

    struct route *const route = calloc(1, sizeof *route + strlen(pattern) + 1);

    if (!route)
        return -1;
    route->handler = handler;
    route->arg = arg;
    if (add_route(site, method, pattern, route) == 0)
        return 0;
    ST__PRESERVE_ERRNO
        free(route);
    return -1;
}

/* ---- Dispatching ---- */

/* Splits a copy of routing_path into the parameters of `route`. */
[[gnu::noinline]] static int capture_params(struct st__request *request, const struct route *route)
{
    struct st__fields *const params = &request->parts[ST_HTTP_PARAMS];
    const size_t size = strlen(request->routing_path); /* without the first slash, with the NUL */

    if (!(params->items =
              st__request_alloc(request, route->param_count * sizeof *params->items + size)))
        return -1;

    char *segment = memcpy(params->items + route->param_count, request->routing_path + 1, size);

    for (const char *name = route->names; params->count < route->param_count;
         name += strlen(name) + 1) {
        const size_t length = get_segment_length(segment);

        if (*name)
            params->items[params->count++] = (struct st_http_field){name, segment};
        if (params->count < route->param_count || !route->has_rest_param)
            segment[length] = '\0';
        segment += length + 1;
    }
    return 0;
}

/* Decodes the escapes of `text`, a part of a routing path, in place. */
static void decode_escapes(char *text)
{
    char *end = text;

    while (*text) {
        const int byte = st__decode_percent_escape(text);

        *end++ = (char)(byte < 0 ? *text : byte);
        text += byte < 0 ? 1 : 3;
    }
    *end = '\0';
}

/*
 * Decodes the parameters of a request that has encoded slashes. Returns 0 or an error status.
 *
 * A {rest...} handler cannot tell "a%2Fb" from "a/b", so the first must not reach it if the second
 * has another route: "/admin%2Fkey" would bypass "/admin/{name}" and be served by "/{file...}".
 */
ST__SLOW static int decode_params(st_site_t site, struct st__request *request,
                                  const struct route *route)
{
    const struct st__fields *const params = &request->parts[ST_HTTP_PARAMS];

    if (route->has_rest_param) {
        const char *rest = params->items[params->count - 1].value;
        const size_t path_length = strlen(request->routing_path);
        char *const path = st__request_alloc(request, path_length + 1);

        if (!path)
            return 503;

        char *end = mempcpy(path, request->routing_path, path_length - strlen(rest));

        while (*rest) {
            const bool is_encoded_slash = st__decode_percent_escape(rest) == '/';

            *end = (char)(is_encoded_slash ? '/' : *rest);
            end += *end != '/' || end[-1] != '/';
            rest += is_encoded_slash ? 3 : 1;
        }
        *end = '\0';
        if (match_route(&site->root, path, request->method) != route)
            return 404;
    }
    for (int i = 0; i < params->count; i++)
        decode_escapes((char *)params->items[i].value);
    return 0;
}

ST__SLOW static int reject_unrouted_request(st_site_t site, st_http_t http)
{
    size_t size = 1;

    for (const struct method *method = site->methods; method; method = method->next)
        size += strlen(method->name) + 2;

    char *const allowed = st__request_alloc(&http->request, size), *end = allowed;

    if (!allowed)
        return st__response_send_status(http, 503);
    for (const struct method *method = site->methods; method; method = method->next)
        if (match_route(&site->root, http->request.routing_path, method->name))
            end = stpcpy(stpcpy(end, end > allowed ? ", " : ""), method->name);
    if (end == allowed)
        return st__response_send_status(http, 404);
    return st_http_add_header(http, "Allow", allowed) < 0 ? -1
                                                          : st__response_send_status(http, 405);
}

int st__site_dispatch(st_site_t site, st_http_t http)
{
    struct st__request *const request = &http->request;

    if (!request->path)
        return st_http_reply(http, 200, nullptr, nullptr, 0);

    const struct route *const route =
        match_route(&site->root, request->routing_path, request->method);

    if (!route)
        return reject_unrouted_request(site, http);
    if (route->param_count > 0 && capture_params(request, route) < 0)
        return st__response_send_status(http, 503);

    const int status =
        request->routing_path != request->path ? decode_params(site, request, route) : 0;

    return status ? st__response_send_status(http, status) : route->handler(http, route->arg);
}
