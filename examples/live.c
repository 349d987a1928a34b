/* An HTTP-FLV relay: a stream that is POSTed to a URL goes to every client that GETs it. */
#define _GNU_SOURCE 1 /* for POLLRDHUP */

#include "example.h"
#include "live/feed.h"

#include <ctype.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <st_http.h>
#include <sys/param.h>

static const char usage[] =
    "usage: live [OPTION]... [HOST:PORT]\n"
    "Relays the FLV that is POSTed to /live/NAME.flv to every client that GETs that URL.\n"
    "Listens on " DEFAULT_ADDRESS " by default.\n"
    "  -m MS       merge delay: tags that arrive within it are sent in one write (350)\n"
    "  -l MS       maximum lag before a player skips to the last keyframe (3000)\n"
    "  -b MIB      ring buffer size for each stream; a tag may use a quarter (16)\n"
    "  -s N        maximum streams (64)\n"
    "  -p N        maximum players (10000)\n"
    "  -t SECONDS  stall timeout (10 for publishers, 60 for players)\n"
    "  -w SECONDS  how long a player waits for a publisher (60)\n"
    "  -d SECONDS  drain timeout after SIGTERM or SIGINT (5)\n";

constexpr st_utime_t MILLISECOND = SECOND / 1000;

/* How often an idle player's thread checks for a drain or a disconnect. */
constexpr st_utime_t PLAYER_POLL_INTERVAL_US = SECOND;

/* The resolution of a publisher's idle time. */
constexpr st_utime_t PUBLISHER_POLL_INTERVAL_US = 250 * MILLISECOND;

constexpr size_t MAX_NAME_LENGTH = 255;

/* TCP_NOTSENT_LOWAT. Without it the kernel queues megabytes for a slow player, hiding its lag. */
constexpr int MAX_UNSENT_SIZE = 128 << 10;

static st_utime_t publisher_wait_timeout = 60 * SECOND;
static st_utime_t publisher_stall_timeout = 10 * SECOND;

/*
 * A slow reader's kernel reopens its receive window in steps of up to about 128 KiB, so a player
 * that reads steadily can show no progress for much longer than a publisher may pause.
 */
static st_utime_t player_stall_timeout = 60 * SECOND;

/* Sends an error and closes the connection, for publishers that do not read the response. */
static int send_error(st_http_t http, int status, const char *message)
{
    char line[128];

    snprintf(line, sizeof line, "%s\n", message);
    st_http_add_header(http, "Connection", "close");
    return st_http_reply(http, status, "text/plain", line, strlen(line));
}

/* Returns the stream name, which is safe to log, or nullptr if the path has no valid one. */
static const char *get_stream_name(st_http_t http)
{
    const char *const name = st_http_param(http, "name");

    if (!name)
        return nullptr;

    const char *const dot = strrchr(name, '.');

    for (const char *cursor = name; *cursor; cursor++)
        if (iscntrl((unsigned char)*cursor))
            return nullptr;
    return dot && dot > name && strcmp(dot, ".flv") == 0 && strlen(name) <= MAX_NAME_LENGTH
               ? name
               : nullptr;
}

/* ---- Publishers ---- */

struct publisher {
    st_http_t http;
    struct feed *feed;
    size_t drain_read_size; /* bytes read since the drain began */
    bool ends_at_eof;       /* the body has no framing, as from `ffmpeg -chunked_post 0` */
    st_utime_t idle_time;   /* since the last input, if `ends_at_eof` */
};

/* Reads as st_http_read() does, which treats a body without framing as empty. */
static ssize_t read_input(struct publisher *publisher, void *buffer, size_t size,
                          st_utime_t timeout)
{
    if (!publisher->ends_at_eof)
        return st_http_read(publisher->http, buffer, size, timeout);

    const ssize_t read_size =
        st_stream_read(st_http_stream(publisher->http), buffer, size, timeout);

    if (read_size >= 0)
        publisher->idle_time = 0;
    else if (errno == ETIME && (publisher->idle_time += timeout) >= publisher_stall_timeout)
        errno = ETIMEDOUT;
    return read_size;
}

/* During a drain, reads only what has already arrived, and at most one ring of it. */
static ssize_t read_remaining_body(struct publisher *publisher, void *buffer, size_t size)
{
    if (publisher->drain_read_size < feed_options.ring_size) {
        const ssize_t read_size = read_input(publisher, buffer, size, ST_UTIME_NO_WAIT);

        if (read_size > 0)
            publisher->drain_read_size += (size_t)read_size;
        if (read_size >= 0 || errno != ETIME)
            return read_size;
    }
    errno = ESHUTDOWN;
    return -1;
}

/* The FLV reader's callback. Its read timeout doubles as the timer for the merge delay. */
static ssize_t read_body(void *source, void *buffer, size_t size)
{
    struct publisher *const publisher = source;

    while (!st_draining(st_http_stream(publisher->http))) {
        const st_utime_t delay = feed_flush_if_due(publisher->feed);
        const st_utime_t timeout = MIN(delay, PUBLISHER_POLL_INTERVAL_US);
        const ssize_t read_size = read_input(publisher, buffer, size, timeout);

        if (read_size > 0)
            feed_record_input(publisher->feed);
        if (read_size >= 0 || errno != ETIME)
            return read_size;
        if (feed_record_idle_time(publisher->feed, timeout)) {
            errno = ESTALE;
            return -1;
        }
    }
    return read_remaining_body(publisher, buffer, size);
}

/*
 * Responds with the status for `error`, and logs the reason, since ffmpeg does not show the
 * response. An empty `message` selects the default for `error`.
 */
static int reject_publisher(st_http_t http, const char *name, int error, const char *message)
{
    static const struct response {
        int error, status;
        const char *default_message;
    } responses[] = {
        {EBADMSG, 400, "malformed chunked encoding"},
        {ENODATA, 400, "publisher disconnected before the end of the body"},
        {ETIMEDOUT, 408, "publisher stalled for longer than the -t timeout"},
        {EEXIST, 409, "stream already has a publisher"},
        {ESTALE, 409, "idle publisher replaced by a new one"},
        {EMSGSIZE, 413, "metadata and sequence headers exceed 1 MiB in total"},
        {ENOTSUP, 415, nullptr},
        {ENOSPC, 503, "too many streams (limit set by -s)"},
        {ESHUTDOWN, 503, "server is shutting down"},
        {0, 500, nullptr},
    };
    const struct response *response = responses;

    while (response->error && response->error != error)
        response++;
    if (!*message)
        message = response->default_message ? response->default_message : strerror(error);
    warnx("%s: %s", name, message);
    return send_error(http, response->status, message);
}

static int publish_stream(st_http_t http, const char *name)
{
    const bool ends_at_eof =
        !st_http_header(http, "Content-Length") && !st_http_header(http, "Transfer-Encoding");
    struct publisher publisher = {
        .http = http, .feed = feed_publish(name), .ends_at_eof = ends_at_eof};

    if (!publisher.feed)
        return reject_publisher(http, name, errno, "");
    warnx("%s: published", name);

    /* The body is unbounded, and a still image has a very low bitrate. */
    st_http_set_limits(http, &(struct st_http_limits){.body_size = ST_UNLIMITED, .body_rate = -1});

    struct flv_reader reader = {
        .read = read_body, .source = &publisher, .max_tag_size = feed_options.ring_size / 4};
    struct flv_tag tag;
    int result;

    while ((result = flv_read_tag(&reader, &tag)) > 0)
        if (feed_append_tag(publisher.feed, &tag, reader.flags) < 0)
            break;

    const int error = errno;

    flv_reader_free(&reader);
    feed_unpublish(publisher.feed);
    if (result != 0)
        return reject_publisher(http, name, error, reader.error_message);
    warnx("%s: ended", name);
    if (publisher.ends_at_eof && st_http_add_header(http, "Connection", "close") < 0)
        return -1;
    return st_http_reply(http, 204, nullptr, nullptr, 0);
}

/* ---- Players ---- */

static int get_socket(st_http_t http)
{
    return st_netfd_fileno(st_stream_netfd(st_http_stream(http)));
}

/* Detects a disconnect when there is nothing to write. */
static bool is_disconnected(st_http_t http)
{
    if (poll(&(struct pollfd){.fd = get_socket(http), .events = POLLRDHUP}, 1, 0) <= 0)
        return false;
    errno = EPIPE;
    return true;
}

/* Sends all available bytes. Returns 1, 0 if there were none, or -1. */
static int send_available(st_http_t http, struct player *player)
{
    struct iovec bytes;
    int result, sent = 0;

    for (; (result = player_get_next_bytes(player, &bytes)) > 0; sent = 1)
        if (st_http_writev(http, &bytes, 1, ST_UTIME_NO_TIMEOUT) < 0)
            return -1;
    return result < 0 ? -1 : sent;
}

/* Returns 0 at the end of the stream, or -1 if the connection has failed. */
static int send_feed(st_http_t http, struct player *player)
{
    setsockopt(get_socket(http), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){MAX_UNSENT_SIZE},
               sizeof(int));
    st_http_set_limits(http, &(struct st_http_limits){.stall_timeout = player_stall_timeout});
    if (st_http_add_header(http, "Cache-Control", "no-store") < 0 ||
        st_http_begin(http, 200, "video/x-flv", ST_UNLIMITED) < 0 ||
        st_http_flush(http, ST_UTIME_NO_TIMEOUT) < 0)
        return -1;
    if (strcmp(st_http_method(http), "HEAD") == 0)
        return 0;

    for (st_utime_t unpublished_time = 0;;) {
        const int sent = send_available(http, player);

        if (sent < 0 || (!sent && is_disconnected(http)))
            return -1;
        if (sent || player_has_publisher(player))
            unpublished_time = 0;
        if (!player_has_publisher(player) &&
            (unpublished_time >= publisher_wait_timeout || st_draining(st_http_stream(http))))
            return 0;
        if (player_wait(player, PLAYER_POLL_INTERVAL_US) < 0) {
            if (errno != ETIME)
                return -1;
            unpublished_time += PLAYER_POLL_INTERVAL_US;
        }
    }
}

static int play_stream(st_http_t http, const char *name)
{
    struct player player;

    if (player_join(&player, name, st_http_stream(http)) < 0)
        return send_error(http, 503,
                          errno == ENOSPC ? "too many players (limit set by -p)" : strerror(errno));

    const int result = publisher_wait_timeout > 0 || player_has_publisher(&player)
                           ? send_feed(http, &player)
                           : send_error(http, 404, "stream has no publisher");

    if (result < 0 && (errno == ETIME || errno == ECONNABORTED))
        warnx("%s: dropped a player that fell behind", name);
    player_leave(&player);
    return result;
}

/* ---- The server ---- */

/* Answers a CORS preflight. A page on any origin may play, with any request headers. */
static int answer_preflight(st_http_t http)
{
    const char *const headers = st_http_header(http, "Access-Control-Request-Headers");

    if (st_http_add_header(http, "Access-Control-Allow-Methods", "GET, HEAD") < 0 ||
        st_http_add_header(http, "Access-Control-Max-Age", "86400") < 0 ||
        (headers && st_http_add_header(http, "Access-Control-Allow-Headers", headers) < 0))
        return -1;
    return st_http_reply(http, 204, nullptr, nullptr, 0);
}

/* Handles every path and method, so that a browser can read error responses too. */
static int dispatch_request(st_http_t http, void *)
{
    const char *const method = st_http_method(http);

    if (st_http_add_header(http, "Access-Control-Allow-Origin", "*") < 0)
        return -1;
    if (strcmp(method, "OPTIONS") == 0)
        return answer_preflight(http);

    const char *const name = get_stream_name(http);

    if (!name)
        return send_error(
            http, 404, "path must be /live/NAME.flv, where NAME.flv is at most 255 bytes of text");
    if (strcmp(method, "GET") == 0 || strcmp(method, "HEAD") == 0)
        return play_stream(http, name);
    if (strcmp(method, "POST") == 0)
        return publish_stream(http, name);
    if (st_http_add_header(http, "Allow", "GET, HEAD, POST, OPTIONS") < 0)
        return -1;
    return send_error(http, 405, "method must be GET, HEAD, POST or OPTIONS");
}

static void run_server(const char *address, st_utime_t drain_timeout)
{
    st_signals_t stop_signals = catch_stop_signals();
    st_site_t site =
        st_site_new(&(struct st_http_limits){.stall_timeout = publisher_stall_timeout});

    if (!site || st_site_route(site, nullptr, "/live/{name}", dispatch_request, nullptr) < 0 ||
        st_site_route(site, nullptr, "/{rest...}", dispatch_request, nullptr) < 0)
        err(EXIT_FAILURE, "cannot start");

    const struct st_server_options options = {
        .handler = st_http_serve, .arg = site, .on_error = log_accept_error};

    stop_on_signal(st_server_start(listen_on(address, 0), &options), stop_signals, drain_timeout);
    st_site_destroy(site);
}

int main(int argc, char **argv)
{
    st_utime_t drain_timeout = 5 * SECOND;

    feed_options = (struct feed_options){.ring_size = 16 << 20,
                                         .max_streams = 64,
                                         .max_players = 10000,
                                         .merge_delay = 350 * MILLISECOND,
                                         .max_lag = 3000 * MILLISECOND};
    for (int option; (option = get_next_option(argc, argv, "m:l:b:s:p:t:w:d:h", usage)) != -1;) {
        if (option == 'm')
            feed_options.merge_delay = parse_number("-m", optarg, 0, 1000) * MILLISECOND;
        else if (option == 'l')
            feed_options.max_lag = parse_number("-l", optarg, 1, 3600000) * MILLISECOND;
        else if (option == 'b')
            feed_options.ring_size = (size_t)parse_number("-b", optarg, 1, 1024) << 20;
        else if (option == 's')
            feed_options.max_streams = parse_number("-s", optarg, 1, 1000000);
        else if (option == 'p')
            feed_options.max_players = parse_number("-p", optarg, 1, 1000000);
        else if (option == 't')
            player_stall_timeout = publisher_stall_timeout =
                parse_number("-t", optarg, 1, 86400) * SECOND;
        else if (option == 'w')
            publisher_wait_timeout = parse_number("-w", optarg, 0, 86400) * SECOND;
        else
            drain_timeout = parse_number("-d", optarg, 0, 86400) * SECOND;
    }

    if (st_init() < 0)
        err(EXIT_FAILURE, "cannot start");
    run_server(get_address_argument(argc, argv), drain_timeout);
    return EXIT_SUCCESS;
}
