/* libcurl, and the fetch example, against nginx. */
#include "server.h"

#include <curl/curl.h>
#include <signal.h>
#include <stdio.h>

/* nginx has no sleep directive, so delays are proxy timeouts on an upstream that never responds. */
static const char script[] =
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
    "  -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem 2>/dev/null\n"
    "cat >nginx.conf <<END\n"
    "daemon off; master_process off; pid pid; error_log stderr crit;\n"
    "events { worker_connections 2000; }\n"
    "http {\n"
    "  access_log $PWD/access.log;\n"
    "  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;\n"
    "  uwsgi_temp_path t; scgi_temp_path t;\n"
    "  server {\n"
    "    listen 127.0.0.1:$HTTP; listen 127.0.0.1:$HTTPS ssl;\n"
    "    ssl_certificate cert.pem; ssl_certificate_key key.pem;\n"
    "    location /200 { proxy_pass http://127.0.0.1:$UPSTREAM; proxy_read_timeout 200ms;\n"
    "                    error_page 504 =200 /echo/late; }\n"
    "    location /100000 { proxy_pass http://127.0.0.1:$UPSTREAM; proxy_read_timeout 100s; }\n"
    "    location ~ ^/echo/(.*) { return 200 \"\\$1 \\$scheme\\$http_via\\n\"; }\n"
    "    location ~ ^/moved(.*) { return 302 http://127.0.0.1:$HTTP\\$1; }\n"
    "    location /busy { return 503; }\n"
    "    location /absent { return 404; }\n"
    "  }\n"
    "  server {\n"
    "    listen 127.0.0.1:$PROXY_PORT;\n"
    "    location / { proxy_pass http://127.0.0.1:$HTTP; proxy_set_header Via +proxy; }\n"
    "  }\n"
    "}\n"
    "END\n"
    "exec nginx -p $PWD -c nginx.conf -e stderr";

static int http_port, https_port, proxy_port;

static const struct route {
    const char *scheme, *prefix, *expected_body;
    const int *port, *proxy;
} routes[] =
    {
        {"http", "", "late http\n", &http_port, nullptr},
        {"https", "", "late https\n", &https_port, nullptr},
        {"http", "/moved", "late http\n", &http_port, nullptr},
        {"http", "", "late http+proxy\n", &http_port, &proxy_port},
},
  *route = routes;

struct session {
    CURL *curl;
    CURLcode result;
};

/* Returns true if a GET of `path` returns `expected_body`. */
static bool get_matches(struct session *session, const char *path, const char *expected_body)
{
    char url[128], body[64] = "";
    FILE *const stream = fmemopen(body, sizeof body, "w");

    snprintf(url, sizeof url, "%s://127.0.0.1:%d%s%s", route->scheme, *route->port, route->prefix,
             path);
    curl_easy_setopt(session->curl, CURLOPT_URL, url);
    curl_easy_setopt(session->curl, CURLOPT_WRITEDATA, stream);
    session->result = curl_easy_perform(session->curl);
    fclose(stream);
    return session->result == CURLE_OK && strcmp(body, expected_body) == 0;
}

static void close_session(void *session)
{
    curl_easy_cleanup(((struct session *)session)->curl);
    free(session);
}

static void *open_session(void)
{
    struct session *const session = malloc(sizeof *session);

    CHECK(session && (session->curl = curl_easy_init()));
    curl_easy_setopt(session->curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(session->curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(session->curl, CURLOPT_CAINFO, "cert.pem");
    curl_easy_setopt(session->curl, CURLOPT_PROXY, route->proxy ? "127.0.0.1" : "");
    curl_easy_setopt(session->curl, CURLOPT_PROXYPORT, route->proxy ? (long)*route->proxy : 0L);
    if (get_matches(session, "/echo/late", route->expected_body))
        return session;
    close_session(session);
    return nullptr;
}

static bool send_request(void *session, int delay_ms)
{
    char path[16];

    snprintf(path, sizeof path, "/%d", delay_ms);
    return get_matches(session, path, route->expected_body);
}

/* libcurl retries once on a reused connection, so the error can also be a failed connect. */
static bool is_connection_lost(void *session)
{
    const CURLcode result = ((struct session *)session)->result;

    return result == CURLE_COULDNT_CONNECT || result == CURLE_GOT_NOTHING ||
           result == CURLE_RECV_ERROR || result == CURLE_SEND_ERROR;
}

static void open_unresponsive_upstream(void)
{
    struct sockaddr_in address;
    char port[8];

    listen_on_loopback(SOMAXCONN, &address);
    snprintf(port, sizeof port, "%d", ntohs(address.sin_port));
    CHECK_EQ(setenv("UPSTREAM", port, 1), 0);
}

static void check_fetch(void)
{
    check_command("at=http://127.0.0.1:$HTTP; fetch -p 2 $at/200 $at/moved/echo/a $at/echo/b",
                  "late http\na http\nb http\n", 0);
    check_command("at=http://127.0.0.1:$HTTP; fetch -r 1 $at/busy $at/absent $at/echo/c 2>errors",
                  "c http\n", 1);
    check_command(
        "grep -c /busy access.log; grep -c /absent access.log; grep -Eo '40.$|50.$' errors | sort",
        "2\n1\n404\n503\n", 0);
    check_command("fetch https://127.0.0.1:$HTTPS/echo/d 2>&1 | grep -c certificate", "1\n", 0);
    check_command("fetch file://$PWD/cert.pem 2>/dev/null", "", 1);
}

HOOKED_TEST(libcurl_runs_on_green_threads)
{
    static const struct client libcurl = {open_session, send_request, is_connection_lost,
                                          close_session};

    prepare_server_test("nginx", "nginx");
    http_port = reserve_port("HTTP");
    https_port = reserve_port("HTTPS");
    proxy_port = reserve_port("PROXY_PORT");
    open_unresponsive_upstream();
    CHECK_EQ(curl_global_init(CURL_GLOBAL_DEFAULT), CURLE_OK);
    start_server(script, SIGKILL);
    for (int i = 0; i < COUNT(routes); i++) {
        route = &routes[i];
        wait_for_server(&libcurl);
        check_requests_overlap(&libcurl);
        check_cancelling_a_request(&libcurl);
    }
    route = routes;
    check_fetch();
    check_server_crash(&libcurl);
    curl_global_cleanup();
}
