/*
 * A chat server over TLS, on several cores. Each client has a reader thread and a writer thread.
 * Lines are stored once, in a shared ring buffer in which each client has a read index, so a
 * stalled client delays no other client and uses no extra memory.
 */
#include "example.h"

#include <pthread.h>
#include <st_flow.h>
#include <st_tls.h>

static const char usage[] =
    "usage: chat -c FILE [-k FILE] [-j N] [-t SECONDS] [-d SECONDS] [HOST:PORT]\n"
    "Sends each line from a client to all the others. Listens on " DEFAULT_ADDRESS " by default.\n"
    "  -c  the certificate and its intermediates, in PEM; read again on SIGHUP\n"
    "  -k  the private key, unless it is in the -c file\n"
    "  -j  serve on this many VPs, each on an OS thread of its own (2)\n"
    "  -t  drop a client that stalls for this long (30)\n"
    "  -d  after SIGTERM or SIGINT, give clients this long to receive pending lines (2)\n";

/* The ring buffer's capacity. A client that lags by more lines is disconnected. */
constexpr unsigned long HISTORY_LINE_COUNT = 16384;

/* Rate limit for each sender, so that one client cannot overrun the others' read indexes. */
constexpr st_utime_t LINE_INTERVAL_US = 1000;

struct line {
    unsigned long sender_id;
    size_t size;
    char text[512];
};

struct member {
    struct member *next, **link;
    st_stream_t stream;
    st_chan_t wakeup;         /* holds one empty message if lines may be pending */
    unsigned long id;         /* assigned in join order */
    unsigned long read_index; /* equals `room.write_index` if no line is pending */
};

/* Shared by all VPs. No context switch may occur while `room_lock` is held. */
static struct {
    struct member *members;
    unsigned long last_id, write_index;
    struct line lines[HISTORY_LINE_COUNT];
} room;
static pthread_mutex_t room_lock = PTHREAD_MUTEX_INITIALIZER;

static st_utime_t timeout = 30 * SECOND;

static void add_member(struct member *member)
{
    pthread_mutex_lock(&room_lock);
    member->id = ++room.last_id;
    member->read_index = room.write_index;
    if ((member->next = room.members))
        member->next->link = &member->next;
    member->link = &room.members;
    room.members = member;
    pthread_mutex_unlock(&room_lock);
}

static void remove_member(const struct member *member)
{
    pthread_mutex_lock(&room_lock);
    if ((*member->link = member->next))
        member->next->link = member->link;
    pthread_mutex_unlock(&room_lock);
}

static void broadcast_line(const struct line *line)
{
    pthread_mutex_lock(&room_lock);
    room.lines[room.write_index++ % HISTORY_LINE_COUNT] = *line;
    for (const struct member *member = room.members; member; member = member->next)
        st_chan_send(member->wakeup, nullptr, ST_UTIME_NO_WAIT); /* fails if already pending */
    pthread_mutex_unlock(&room_lock);
}

/*
 * Copies the member's next line to `line`. Returns 1, 0 if none is pending, or -1 with ENOBUFS if
 * it has been overwritten.
 */
static int get_next_line(struct member *member, struct line *line)
{
    pthread_mutex_lock(&room_lock);

    const unsigned long pending_count = room.write_index - member->read_index;

    if (pending_count > 0)
        *line = room.lines[member->read_index++ % HISTORY_LINE_COUNT];
    pthread_mutex_unlock(&room_lock);
    if (pending_count <= HISTORY_LINE_COUNT)
        return pending_count > 0;
    errno = ENOBUFS;
    return -1;
}

static int send_pending_lines(struct member *member)
{
    struct line line;
    int result;

    while ((result = get_next_line(member, &line)) > 0)
        if (line.sender_id != member->id &&
            st_stream_write(member->stream, line.text, line.size, timeout) < 0)
            return -1;
    return result < 0 ? -1 : st_stream_flush(member->stream, timeout);
}

/* The client's writer thread. Runs until `wakeup` is closed. */
static int run_writer(void *arg)
{
    struct member *const member = arg;

    st_stream_write(member->stream, "welcome\n", 8, timeout); /* the flush reports a failure */
    while (send_pending_lines(member) == 0)
        if (st_chan_recv(member->wakeup, nullptr, ST_UTIME_NO_TIMEOUT) < 0)
            return 0;
    warnx("dropping client %lu: %s", member->id,
          errno == ENOBUFS ? "it is too far behind" : st_error_text());
    return st_stream_abort(member->stream); /* also ends the reader */
}

static void run_reader(const struct member *member)
{
    struct line line = {.sender_id = member->id};

    while (!st_draining(member->stream) &&
           st_await_request(member->stream, ST_UTIME_NO_TIMEOUT) > 0) {
        const ssize_t size =
            st_stream_read_until(member->stream, line.text, sizeof line.text, "\n", timeout);

        if (size < 0) {
            warnx("cannot read a line from client %lu: %s", member->id, st_error_text());
            return;
        }
        line.size = (size_t)size;
        broadcast_line(&line);
        st_usleep(LINE_INTERVAL_US);
    }
}

static void serve_client(st_stream_t client, void *tls)
{
    /* Closes an idle connection with EOF on a drain; a failed handshake would reset it. */
    if (st_await_request(client, timeout) <= 0)
        return;
    if (st_tls_accept(client, tls, timeout) < 0) {
        warnx("TLS handshake with a client failed: %s", st_error_text());
        return;
    }

    struct member member = {.stream = client, .wakeup = st_chan_new(0, 1, ST_CHAN_SHARED)};
    st_group_t writer = member.wakeup ? st_group_new(0, 0, ST_UTIME_NO_TIMEOUT) : nullptr;

    if (writer && st_group_spawn(writer, run_writer, &member, ST_UTIME_NO_TIMEOUT) == 0) {
        add_member(&member);
        run_reader(&member);
        remove_member(&member);
        st_chan_close(member.wakeup);
        st_group_wait(writer, ST_UTIME_NO_TIMEOUT);
    } else {
        warn("cannot serve a client");
    }
    st_group_destroy(writer);
    st_chan_destroy(member.wakeup);
}

int main(int argc, char **argv)
{
    struct st_server_options options = {
        .handler = serve_client, .vps = 2, .on_error = log_accept_error};
    struct st_tls_certificate files = {};
    const struct st_tls_options tls_options = {.certificates = &files, .certificate_count = 1};
    st_utime_t drain_time = 2 * SECOND;

    for (int option; (option = get_next_option(argc, argv, "c:k:j:t:d:h", usage)) != -1;) {
        if (option == 'c')
            files.chain_file = optarg;
        else if (option == 'k')
            files.key_file = optarg;
        else if (option == 'j')
            options.vps = parse_number("-j", optarg, 1, 1024);
        else if (option == 't')
            timeout = parse_number("-t", optarg, 1, 86400) * SECOND;
        else
            drain_time = parse_number("-d", optarg, 0, 86400) * SECOND;
    }
    if (!files.chain_file)
        errx(EXIT_USAGE, "a certificate is required: -c FILE");
    if (st_init() < 0)
        err(EXIT_FAILURE, "cannot start");

    st_signals_t signals = catch_stop_and_reload_signals();
    st_tls_t tls = st_tls_new(ST_TLS_SERVER, &tls_options, ST_UTIME_NO_TIMEOUT);

    if (!tls)
        errx(EXIT_FAILURE, "cannot start: %s", st_error_text());
    options.arg = tls;

    st_server_t server = st_server_start(
        listen_on(get_address_argument(argc, argv), options.vps > 1 ? ST_REUSEPORT : 0), &options);

    if (!server)
        errx(EXIT_FAILURE, "cannot serve: %s", st_error_text());
    while (st_signals_wait(signals, ST_UTIME_NO_TIMEOUT) == SIGHUP) {
        if (st_tls_reload(tls, ST_UTIME_NO_TIMEOUT) < 0)
            warnx("keeping the old certificate: %s", st_error_text());
        else
            warnx("reloaded the certificate");
    }
    drain_server(server, signals, drain_time);
    st_tls_destroy(tls);
    return EXIT_SUCCESS;
}
