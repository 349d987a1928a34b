/* A TCP proxy with optional TLS on either side. It propagates half-closes and resets. */
#include "example.h"

#include <st_flow.h>
#include <st_tls.h>
#include <sys/ioctl.h>

static const char usage[] =
    "usage: proxy --to HOST:PORT [OPTION...] [HOST:PORT]\n"
    "Connects each client to a server. Listens on " DEFAULT_ADDRESS " by default.\n"
    "  -j N              serve on this many OS threads (1)\n"
    "  -t SECONDS        close a connection that is idle in both directions for this long (60)\n"
    "  -d SECONDS        after SIGTERM or SIGINT, give open connections this long to finish (2)\n"
    "TLS with clients. SIGHUP reloads all files.\n"
    "  --cert FILE       a certificate chain; repeat it for other host names\n"
    "  --key FILE        the key for the --cert before it, unless that file has it\n"
    "  --ca FILE         require a client certificate issued by these CAs\n"
    "  --alpn LIST       the protocols that the server supports, such as h2,http/1.1\n"
    "TLS with the server. Any of these options enables it.\n"
    "  --to-tls          verify its certificate against the system's CAs\n"
    "  --to-ca FILE      verify it against these CAs\n"
    "  --to-name NAME    expect this name, rather than the HOST of --to\n"
    "  --to-cert FILE, --to-key FILE    the proxy's client certificate and key\n";

/* After one direction fails, the time that the other has to forward its remaining data. */
constexpr st_utime_t RESET_GRACE_US = SECOND;

/* The polling interval for a socket's send queue: no event reports that it is empty. */
constexpr st_utime_t SEND_QUEUE_POLL_US = SECOND / 50;

/* The upstream handshake must offer only the client's ALPN protocol, so each has a TLS context. */
struct alpn_context {
    const char *protocol;
    st_tls_t tls;
};

/* Set before the server starts, and then read by every VP. */
static const char *target, *target_name;
static st_tls_t front_tls;
static struct alpn_context *alpn_contexts; /* index 0 has no ALPN protocol */
static int alpn_context_count;             /* 0 if the upstream does not use TLS */
static st_utime_t timeout = 60 * SECOND;

/* ---- One connection: a thread for each direction, and one that enforces the timeout ---- */

struct connection {
    st_cond_t changed;
    int active_count; /* directions that are still copying */
    bool failed;
    st_utime_t deadline;
};

struct direction {
    struct connection *connection;
    st_stream_t to, from;
};

/*
 * Copies until EOF. st_stream_copy() does not report progress, so each call starts only when there
 * is input, which renews the idle deadline, and reads for at most `copy_interval`. Writes have no
 * timeout, because the other direction may be active meanwhile.
 */
static int copy_until_eof(const struct direction *direction)
{
    const st_utime_t copy_interval = timeout / 8; /* also the idle timeout's maximum lateness */

    for (const char *data;;) {
        st_stream_deadline(direction->from, POLLIN, ST_UTIME_NO_TIMEOUT);
        if (st_stream_peek(direction->from, &data, 1, ST_UTIME_NO_TIMEOUT) < 0)
            return -1;
        if (!direction->connection->failed)
            direction->connection->deadline = st_utime() + copy_interval + timeout;
        st_stream_deadline(direction->from, POLLIN, copy_interval);
        if (st_stream_copy(direction->to, direction->from, ST_UNLIMITED, ST_UTIME_NO_TIMEOUT) >= 0)
            return 0;
        if (errno != ETIME)
            return -1;
    }
}

static int forward_direction(void *arg)
{
    const struct direction *direction = arg;
    struct connection *connection = direction->connection;

    if (copy_until_eof(direction) < 0 ||
        st_stream_shutdown(direction->to, ST_UTIME_NO_TIMEOUT) < 0) {
        /* If `to` failed, the other direction must still read its pending input. */
        if (st_stream_flush(direction->to, ST_UTIME_NO_WAIT) == 0)
            st_stream_abort(direction->to);
        connection->failed = true;
        connection->deadline = st_utime() + RESET_GRACE_US;
    }
    connection->active_count--;
    st_cond_signal(connection->changed);
    return 0;
}

/* Returns how many bytes the stream's peer has not yet acknowledged. */
static int get_send_queue_size(st_stream_t stream)
{
    int size = 0;

    ioctl(st_netfd_fileno(st_stream_netfd(stream)), TIOCOUTQ, &size);
    return size;
}

/*
 * Waits for both directions, and returns true if both reached EOF without an error or timeout. A
 * slow reader blocks a write for long, so a change in a send queue also renews the deadline.
 */
static bool monitor_connection(struct connection *connection, st_stream_t client,
                               st_stream_t server)
{
    int client_queue_size = 0, server_queue_size = 0;

    while (connection->active_count > 0) {
        const st_utime_t now = st_utime(), interval = timeout / 8;
        const bool has_expired = now >= connection->deadline;
        const st_utime_t time_left = connection->deadline - now;

        /* After SIGSTOP the deadline may have passed with input waiting, which is read first. */
        const st_utime_t wait_time = has_expired            ? SEND_QUEUE_POLL_US
                                     : time_left < interval ? time_left
                                                            : interval;

        if (st_cond_timedwait(connection->changed, wait_time) == 0)
            continue;
        if (errno != ETIME)
            return false;

        const int client_size = get_send_queue_size(client);
        const int server_size = get_send_queue_size(server);

        if (!connection->failed &&
            (client_size != client_queue_size || server_size != server_queue_size))
            connection->deadline = st_utime() + timeout;
        client_queue_size = client_size;
        server_queue_size = server_size;
        if (has_expired && now >= connection->deadline)
            return false;
    }
    return !connection->failed;
}

/* Waits until the send queue is empty, because a reset discards unacknowledged data. */
static void wait_for_empty_send_queue(st_stream_t stream)
{
    struct pollfd pollfd = {.fd = st_netfd_fileno(st_stream_netfd(stream))};
    st_utime_t deadline = 0;

    for (int queue_size, previous_size = 0;
         ioctl(pollfd.fd, TIOCOUTQ, &queue_size) == 0 && queue_size > 0;
         previous_size = queue_size) {
        if (queue_size != previous_size)
            deadline = st_utime() + timeout;
        if (st_utime() >= deadline || st_poll(&pollfd, 1, SEND_QUEUE_POLL_US) != 0)
            return;
    }
}

static bool relay_connection(st_stream_t client, st_stream_t server)
{
    struct connection connection = {
        .changed = st_cond_new(), .active_count = 2, .deadline = st_utime() + timeout};
    struct direction upstream = {.connection = &connection, .to = server, .from = client};
    struct direction downstream = {.connection = &connection, .to = client, .from = server};
    st_group_t group = connection.changed ? st_group_new(0, 0, ST_UTIME_NO_TIMEOUT) : nullptr;
    const bool started =
        group && st_group_spawn(group, forward_direction, &upstream, ST_UTIME_NO_TIMEOUT) == 0 &&
        st_group_spawn(group, forward_direction, &downstream, ST_UTIME_NO_TIMEOUT) == 0;

    if (!started)
        warn("cannot serve a client");

    const bool is_complete = started && monitor_connection(&connection, client, server);
    const bool has_failed = connection.failed; /* false after an idle timeout */

    st_group_destroy(group);
    st_cond_destroy(connection.changed);
    if (has_failed) {
        wait_for_empty_send_queue(client);
        wait_for_empty_send_queue(server);
    }
    return is_complete;
}

static st_tls_t find_tls_context(const char *protocol)
{
    for (int i = 1; i < alpn_context_count; i++)
        if (strcmp(alpn_contexts[i].protocol, protocol) == 0)
            return alpn_contexts[i].tls;
    return alpn_contexts[0].tls;
}

static st_stream_t dial_target(const char *protocol)
{
    st_stream_t server = st_dial(target, timeout);

    if (server && (!alpn_contexts ||
                   st_tls_connect(server, find_tls_context(protocol), target_name, timeout) == 0))
        return server;
    warnx("cannot reach %s: %s", target, st_error_text());
    st_stream_close(server, ST_UTIME_NO_WAIT);
    return nullptr;
}

static void serve_client(st_stream_t client, void *)
{
    /* Closes an idle connection with EOF on a drain; a failed handshake would reset it. */
    if (front_tls && st_await_request(client, timeout) <= 0)
        return;
    if (front_tls && st_tls_accept(client, front_tls, timeout) < 0) {
        warnx("TLS handshake with a client failed: %s", st_error_text());
        return;
    }

    st_stream_t server = dial_target(front_tls ? st_tls_protocol(client) : "");

    /* Closing an aborted stream sends a reset, so that no peer mistakes truncation for EOF. */
    if (!server || !relay_connection(client, server)) {
        st_stream_abort(client);
        st_stream_abort(server);
    }
    st_stream_close(server, timeout);
}

/* ---- Options and startup ---- */

struct settings {
    int vps;
    st_utime_t drain_time;
    struct st_tls_options front, back;
    struct st_tls_certificate back_certificate;
    bool back_is_tls;
};

enum { TO = 256, CERT, KEY, CA, ALPN, TO_TLS, TO_CA, TO_NAME, TO_CERT, TO_KEY };

static const struct option long_options[] = {
    {"help", no_argument, nullptr, 'h'},
    {"to", required_argument, nullptr, TO},
    {"cert", required_argument, nullptr, CERT},
    {"key", required_argument, nullptr, KEY},
    {"ca", required_argument, nullptr, CA},
    {"alpn", required_argument, nullptr, ALPN},
    {"to-tls", no_argument, nullptr, TO_TLS},
    {"to-ca", required_argument, nullptr, TO_CA},
    {"to-name", required_argument, nullptr, TO_NAME},
    {"to-cert", required_argument, nullptr, TO_CERT},
    {"to-key", required_argument, nullptr, TO_KEY},
    {},
};

/* `certificates` has `argc` elements. */
static void parse_options(int argc, char **argv, struct settings *settings,
                          struct st_tls_certificate *certificates)
{
    int *count = &settings->front.certificate_count;

    for (int option; (option = getopt_long(argc, argv, "j:t:d:h", long_options, nullptr)) != -1;) {
        settings->back_is_tls |= option >= TO_TLS;
        switch (option) {
        case 'j':
            settings->vps = parse_number("-j", optarg, 1, 1024);
            break;
        case 't':
            timeout = parse_number("-t", optarg, 1, 86400) * SECOND;
            break;
        case 'd':
            settings->drain_time = parse_number("-d", optarg, 0, 86400) * SECOND;
            break;
        case TO:
            target = optarg;
            break;
        case CERT:
            certificates[(*count)++] = (struct st_tls_certificate){optarg, nullptr};
            break;
        case KEY:
            if (*count == 0 || certificates[*count - 1].key_file)
                errx(EXIT_USAGE, "each --key must follow its --cert");
            certificates[*count - 1].key_file = optarg;
            break;
        case CA:
            settings->front.ca_file = optarg;
            break;
        case ALPN:
            settings->front.protocols = optarg;
            break;
        case TO_TLS:
            break;
        case TO_CA:
            settings->back.ca_file = optarg;
            break;
        case TO_NAME:
            target_name = optarg;
            break;
        case TO_CERT:
        case TO_KEY:
            *(option == TO_CERT ? &settings->back_certificate.chain_file
                                : &settings->back_certificate.key_file) = optarg;
            settings->back.certificate_count = 1;
            break;
        default:
            fputs(usage, option == 'h' ? stdout : stderr);
            exit(option == 'h' ? EXIT_SUCCESS : EXIT_USAGE);
        }
    }
    settings->front.certificates = certificates;
    settings->back.certificates = &settings->back_certificate;
}

/* Checks only the syntax: the name is resolved for each connection, and need not exist yet. */
static void check_address(const char *option, const char *text)
{
    if (st_resolve(text, &(struct st_address){}, 1, ST_UTIME_NO_WAIT) < 0 && errno == EINVAL)
        errx(EXIT_USAGE, "%s: %s", option, st_error_text());
}

static bool is_path(const char *text)
{
    return strpbrk(text, "/@");
}

static bool has_port(const char *text)
{
    const char *bracket = strchr(text, ']'), *colon = strchr(bracket ? bracket : text, ':');

    return colon && !strchr(colon + 1, ':') && strtol(colon + 1, nullptr, 10) > 0;
}

/* Rejects --to and --to-name values that would fail for every connection. */
static void check_target(bool is_tls)
{
    if (target)
        check_address("--to", target);
    if (!target || !(is_path(target) || has_port(target)))
        errx(EXIT_USAGE, "specify the upstream address with --to HOST:PORT");
    if (target_name)
        check_address("--to-name", target_name);
    else
        target_name = target;
    if (is_tls && is_path(target_name))
        errx(EXIT_USAGE, "specify the host name of the upstream certificate with --to-name NAME");
}

static st_tls_t load_tls(enum st_tls_role role, const struct st_tls_options *options)
{
    st_tls_t context = st_tls_new(role, options, ST_UTIME_NO_TIMEOUT);

    if (!context)
        errx(EXIT_FAILURE, "%s", st_error_text());
    return context;
}

static void load_alpn_contexts(struct st_tls_options options, const char *protocols)
{
    static char *list; /* `alpn_contexts` points into it */

    if (!(list = strdup(protocols)) ||
        !(alpn_contexts = calloc(strlen(list) + 1, sizeof *alpn_contexts)))
        err(EXIT_FAILURE, "cannot start");
    do
        alpn_contexts[alpn_context_count++] =
            (struct alpn_context){options.protocols, load_tls(ST_TLS_CLIENT, &options)};
    while ((options.protocols = strtok(alpn_context_count == 1 ? list : nullptr, ", ")));
}

static void reload_tls(st_tls_t context, const char *side)
{
    if (context && st_tls_reload(context, ST_UTIME_NO_TIMEOUT) < 0)
        warnx("keeping the old files for %s: %s", side, st_error_text());
    else if (context)
        warnx("reloaded the files for %s", side);
}

int main(int argc, char **argv)
{
    struct settings settings = {.vps = 1, .drain_time = 2 * SECOND};
    struct st_tls_certificate certificates[argc];

    parse_options(argc, argv, &settings, certificates);
    if (st_init() < 0)
        err(EXIT_FAILURE, "cannot start");

    const char *address = get_address_argument(argc, argv);
    st_signals_t signals = catch_stop_and_reload_signals();

    check_target(settings.back_is_tls);
    if (settings.front.certificate_count > 0 || settings.front.ca_file || settings.front.protocols)
        front_tls = load_tls(ST_TLS_SERVER, &settings.front);
    if (settings.back_is_tls)
        load_alpn_contexts(settings.back, settings.front.protocols ? settings.front.protocols : "");

    const struct st_server_options options = {
        .handler = serve_client, .vps = settings.vps, .on_error = log_accept_error};
    st_server_t server =
        st_server_start(listen_on(address, settings.vps > 1 ? ST_REUSEPORT : 0), &options);

    if (!server)
        err(EXIT_FAILURE, "cannot serve");
    st_server_reserve_descriptors(server, 1); /* every client needs an upstream connection */
    while (st_signals_wait(signals, ST_UTIME_NO_TIMEOUT) == SIGHUP) {
        reload_tls(front_tls, "clients");
        for (int i = 0; i < alpn_context_count; i++)
            reload_tls(alpn_contexts[i].tls, "the server");
    }
    drain_server(server, signals, settings.drain_time);
    return EXIT_SUCCESS;
}
