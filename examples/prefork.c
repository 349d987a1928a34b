/*
 * An echo server in several processes that share one listening socket. In each child, an accept
 * thread dispatches connections to a fixed pool of worker threads. The parent restarts children
 * that exit.
 */
#include "example.h"

#include <sys/prctl.h>
#include <sys/wait.h>

static const char usage[] =
    "usage: prefork [-p PROCESSES] [-w WORKERS] [-t SECONDS] [-d SECONDS] [HOST:PORT]\n"
    "Sends back whatever its clients send. Listens on " DEFAULT_ADDRESS " by default.\n"
    "  -p  serve in this many processes (4)\n"
    "  -w  worker threads in each; further clients wait for a free one (256)\n"
    "  -t  drop a client that stalls for this long (60)\n"
    "  -d  after SIGTERM or SIGINT, give open connections this long to finish (2)\n";

constexpr int MAX_PROCESS_COUNT = 1024;
constexpr st_utime_t RETRY_INTERVAL_US = 10'000; /* avoids a busy loop while accept fails */

static int process_count = 4, worker_count = 256;
static st_utime_t timeout = 60 * SECOND, drain_time = 2 * SECOND;

/* ---- Child process ---- */

struct worker {
    st_cond_t client_assigned;
    st_netfd_t client;
    struct worker *next_idle;
};

static struct worker *workers, *idle_workers;
static int busy_count;
static st_cond_t worker_freed;

/* Echoes the input until EOF, an error, or `timeout` without progress. */
static void echo_input(st_netfd_t client)
{
    char buffer[2048];
    ssize_t size;

    while ((size = st_read(client, buffer, sizeof buffer, timeout)) > 0)
        if (st_write(client, buffer, (size_t)size, timeout) < 0)
            break;
}

static void *run_worker(void *arg)
{
    struct worker *self = arg;

    for (;;) {
        self->next_idle = idle_workers;
        idle_workers = self;
        st_cond_signal(worker_freed);
        st_cond_wait(self->client_assigned);

        echo_input(self->client);
        st_netfd_close(self->client);
        busy_count--;
    }
    return nullptr;
}

/* An interrupt alone cannot stop the acceptor: st_accept() never waits under a constant load. */
static st_utime_t drain_deadline; /* 0 until the drain begins */

static bool has_backlog(st_netfd_t listener)
{
    return poll(&(struct pollfd){.fd = st_netfd_fileno(listener), .events = POLLIN}, 1, 0) > 0;
}

/* Clients in the listen backlog may have sent their requests, so a drain serves them too. */
static bool should_accept(st_netfd_t listener)
{
    return !drain_deadline || (st_utime() < drain_deadline && has_backlog(listener));
}

/* Returns the next connection, or nullptr if the caller should check its state and try again. */
static st_netfd_t accept_connection(st_netfd_t listener)
{
    static st_utime_t next_warning_time;
    st_netfd_t client = st_accept(listener, nullptr, nullptr,
                                  drain_deadline ? ST_UTIME_NO_WAIT : ST_UTIME_NO_TIMEOUT);

    if (client || errno == EINTR || errno == ETIME || errno == ECONNABORTED)
        return client;
    if (st_utime() >= next_warning_time) {
        warn("cannot accept");
        next_warning_time = st_utime() + SECOND;
    }
    st_usleep(RETRY_INTERVAL_US);
    return nullptr;
}

/* Accepts only while a worker is idle, which leaves the other clients to the other processes. */
static void *dispatch_connections(void *listener)
{
    while (should_accept(listener)) {
        if (!idle_workers) {
            st_cond_timedwait(worker_freed,
                              drain_deadline ? RETRY_INTERVAL_US : ST_UTIME_NO_TIMEOUT);
            continue;
        }
        st_netfd_t client = accept_connection(listener);
        if (!client)
            continue;
        struct worker *worker = idle_workers;
        idle_workers = worker->next_idle;
        worker->client = client;
        busy_count++;
        st_cond_signal(worker->client_assigned);
    }
    return nullptr;
}

static void start_workers(void)
{
    workers = calloc((size_t)worker_count, sizeof *workers);
    worker_freed = st_cond_new();
    if (!workers || !worker_freed)
        err(EXIT_FAILURE, "cannot start the workers");
    for (int i = 0; i < worker_count; i++) {
        workers[i].client_assigned = st_cond_new();
        if (!workers[i].client_assigned || !st_thread_create(run_worker, &workers[i], 0, 0))
            err(EXIT_FAILURE, "cannot start a worker");
    }
}

static void accept_until_stopped(st_netfd_t listener)
{
    st_signals_t signals = catch_stop_signals();
    st_thread_t acceptor = st_thread_create(dispatch_connections, listener, 1, 0);

    if (!acceptor || st_signals_wait(signals, ST_UTIME_NO_TIMEOUT) < 0)
        err(EXIT_FAILURE, "cannot serve");
    drain_deadline = st_utime() + drain_time;
    st_thread_interrupt(acceptor);
    st_thread_join(acceptor, nullptr);
    if (st_utime() >= drain_deadline && has_backlog(listener))
        warnx("the drain timed out with clients in the listen backlog");
    st_netfd_close(listener);
}

static void drain_connections(void)
{
    for (st_utime_t now; busy_count > 0 && (now = st_utime()) < drain_deadline;)
        st_cond_timedwait(worker_freed, drain_deadline - now);
    if (busy_count > 0)
        warnx("connections aborted: %d", busy_count);
}

static int run_child(st_netfd_t listener, pid_t parent)
{
    /* Get SIGTERM when the parent exits. getppid() detects that it has exited already. */
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) < 0 || getppid() != parent)
        return EXIT_FAILURE;
    start_workers();
    accept_until_stopped(listener);
    drain_connections();
    return EXIT_SUCCESS;
}

/* ---- Parent process ---- */

static pid_t children[MAX_PROCESS_COUNT]; /* 0 or -1 if not running */

static void start_missing_children(st_netfd_t listener)
{
    const pid_t parent = getpid();

    for (int i = 0; i < process_count; i++) {
        if (children[i] > 0)
            continue;
        children[i] = fork();
        if (children[i] == 0)
            exit(run_child(listener, parent));
        if (children[i] < 0)
            warn("cannot fork");
        else
            warnx("process %d started", children[i]);
    }
}

static void reap_dead_children(void)
{
    for (int i = 0, status; i < process_count; i++) {
        if (children[i] <= 0 || waitpid(children[i], &status, WNOHANG) <= 0)
            continue;
        if (WIFSIGNALED(status))
            warnx("process %d died: %s", children[i], strsignal(WTERMSIG(status)));
        else
            warnx("process %d exited with status %d", children[i], WEXITSTATUS(status));
        children[i] = 0;
    }
}

int main(int argc, char **argv)
{
    for (int option; (option = get_next_option(argc, argv, "p:w:t:d:h", usage)) != -1;) {
        if (option == 'p')
            process_count = parse_number("-p", optarg, 1, MAX_PROCESS_COUNT);
        else if (option == 'w')
            worker_count = parse_number("-w", optarg, 1, 1000000);
        else if (option == 't')
            timeout = parse_number("-t", optarg, 1, 86400) * SECOND;
        else
            drain_time = parse_number("-d", optarg, 0, 86400) * SECOND;
    }

    if (st_init() < 0)
        err(EXIT_FAILURE, "cannot start");

    /*
     * Blocked signals stay pending until the parent's sigtimedwait(), or until a child catches
     * them.
     */
    sigset_t stop_signals;
    sigemptyset(&stop_signals);
    sigaddset(&stop_signals, SIGTERM);
    sigaddset(&stop_signals, SIGINT);
    sigprocmask(SIG_BLOCK, &stop_signals, nullptr);
    signal(SIGCHLD, SIG_DFL); /* an inherited SIG_IGN would hide exits from waitpid() */
    st_netfd_t listener = listen_on(get_address_argument(argc, argv), 0);

    /* Polling also rate-limits restarts when fork fails or a child exits at startup. */
    const struct timespec interval = {.tv_nsec = 250 * 1000 * 1000};
    do {
        reap_dead_children();
        start_missing_children(listener);
    } while (sigtimedwait(&stop_signals, nullptr, &interval) < 0);

    st_netfd_close(listener);
    for (int i = 0; i < process_count; i++)
        if (children[i] > 0)
            kill(children[i], SIGTERM);
    while (wait(nullptr) > 0)
        continue;
    return EXIT_SUCCESS;
}
