/*
 * The soak test's driver. It tests all targets concurrently, each from its own process. The first
 * server instance runs for half of the duration, so that leaks accumulate, and must then return to
 * its initial resource usage. Short-lived instances follow, to test shutdown under load.
 */
#include "soak.h"

#include <libgen.h>
#include <regex.h>
#include <signal.h>
#include <st_tls.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>

static const char usage_text[] = "usage: soak SECONDS SEED [REGEX]\n";

#define CA_FILE "../tls/certificates/ca.crt"
#define CERTIFICATE_FILE "../tls/certificates/both.pem"

constexpr int CLIENT_COUNT = 24;
constexpr int MAX_ARGUMENT_COUNT = 24;
constexpr int STACK_SIZE = 256 * KIB;

/* Values of the servers' -t. A client stalls for at most a quarter of the short timeout. */
constexpr int LONG_TIMEOUT_SECONDS = 60;
constexpr int SHORT_TIMEOUT_SECONDS = 2;

static const struct target {
    const char *name;
    bool (*run_session)(uint64_t seed);
    const char *command;
    int vps;
} targets[] = {
    {"echo-j1", run_echo_session, "echo -j 1", 1},
    {"echo-j2", run_echo_session, "echo -j 2", 2},
    {"proxy-j1", run_proxy_session, "proxy -j 1", 1},
    {"proxy-j2", run_proxy_session, "proxy -j 2", 2},
    {"tls-proxy-j1", run_proxy_session, "proxy -j 1", 1},
    {"tls-proxy-j2", run_proxy_session, "proxy -j 2", 2},
    {"hello-j1", run_hello_session, "hello -j 1", 1},
    {"hello-j2", run_hello_session, "hello -j 2", 2},
    {"live", run_live_session, "live -b 1 -m 5 -l 20 -w 0 -t 60 -s 1000", 1},
    {"chaos-j1", run_chaos_session, "chaos_server -j 1", 1},
    {"chaos-j2", run_chaos_session, "chaos_server -j 2", 2},
};

struct soak soak;

static const struct target *target = targets;
static const char *initial_seed;
static uint64_t seed;
static st_server_t backend;
static bool are_clients_running, is_injecting_faults;
static st_utime_t next_session_time; /* no session starts before this time */

static struct {
    long session_count, completed_count, exhaustion_count, signal_count, stop_count;
} statistics;

void report_failure(const char *format, ...)
{
    static bool is_reporting;
    va_list arguments;
    char text[512];

    if (is_reporting)
        st_usleep(ST_UTIME_NO_TIMEOUT); /* until the first report ends the process */
    is_reporting = soak.is_stopping = true;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s: %s\n", target->name, text);
    print_server_diagnostics();
    fprintf(stderr, "FAIL  %s, with SEED=%s: %s\n", target->name, initial_seed, text);
    _exit(EXIT_FAILURE);
}

/* Replaces the definition in tests/test.c, which cannot be linked because it defines main(). */
void test_fail(const char *file, int line, const char *format, ...)
{
    va_list arguments;
    char text[256];

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    report_failure("internal error in the soak test: %s:%d: %s: %s", file, line, text,
                   st_error_text());
}

static bool uses_tls(const struct target *candidate)
{
    return strncmp(candidate->name, "tls", 3) == 0;
}

static bool has_timeout_option(void)
{
    return target->run_session == run_echo_session || target->run_session == run_proxy_session;
}

/* ---- Load and fault injection. Each thread's argument is its seed. ---- */

static st_thread_t spawn_seeded(void *(*start)(void *seed))
{
    st_thread_t thread =
        st_thread_create(start, AS_POINTER(get_random_below(&seed, INTPTR_MAX)), 1, STACK_SIZE);

    CHECK(thread);
    return thread;
}

static void *run_client(void *arg)
{
    for (uint64_t local_seed = (uintptr_t)arg; are_clients_running && !soak.is_stopping;
         statistics.session_count++) {
        const st_utime_t now = st_utime();

        if (now < next_session_time)
            st_usleep(next_session_time - now);

        const bool is_complete = target->run_session(get_random_below(&local_seed, UINT64_MAX));

        statistics.completed_count += is_complete;
        st_usleep(get_random_size(&local_seed, 13));
    }
    return nullptr;
}

/* Sets no memory limit under a sanitizer, whose runtime aborts if it cannot allocate. */
static void start_exhaustion(uint64_t *local_seed)
{
    const uint64_t kind = get_random_below(local_seed, is_instrumented() ? 2 : 3);

    soak.exhaustion_epoch++;
    statistics.exhaustion_count++;
    if (kind == 0)
        limit_server_descriptors(4 - (long)get_random_size(local_seed, 6));
    else if (kind == 1)
        fail_server_allocations();
    else
        limit_server_memory(256 * KIB - (long)get_random_size(local_seed, 26));
}

static void *inject_exhaustion(void *arg)
{
    for (uint64_t local_seed = (uintptr_t)arg; is_injecting_faults;) {
        long usage[RESOURCE_COUNT];

        st_usleep(get_random_below(&local_seed, 600 * MILLISECOND));
        measure_server(usage); /* also tests a thread dump under load */
        start_exhaustion(&local_seed);
        st_usleep(get_random_below(&local_seed, 150 * MILLISECOND));
        remove_server_limits();
        soak.exhaustion_epoch++;
    }
    return nullptr;
}

static void *inject_signals(void *arg)
{
    static const int signals[] = {SIGUSR1, SIGUSR1, SIGPIPE, SIGCHLD, SIGWINCH, SIGSTOP, SIGHUP};

    /* SIGHUP makes chaos_server fork, and sanitizers support no threads or malloc in that child. */
    const bool takes_sighup = target->run_session == run_proxy_session ||
                              (target->run_session == run_chaos_session && !is_instrumented());

    for (uint64_t local_seed = (uintptr_t)arg; is_injecting_faults;
         st_usleep(get_random_below(&local_seed, 100 * MILLISECOND))) {
        const int signal = signals[get_random_below(&local_seed, COUNT(signals) - !takes_sighup)];

        for (size_t remaining = 1 + get_random_size(&local_seed, 6); remaining > 0;
             remaining--, statistics.signal_count++) {
            signal_server(signal, is_one_in(&local_seed, 2));
            st_usleep(get_random_size(&local_seed, 12));
            if (signal == SIGSTOP)
                signal_server(SIGCONT, false);
        }
    }
    return nullptr;
}

static void start_clients(st_thread_t clients[CLIENT_COUNT])
{
    are_clients_running = true;
    for (int i = 0; i < CLIENT_COUNT; i++)
        clients[i] = spawn_seeded(run_client);
}

/* Injects faults for `duration`, and checks that the server recovers. Leaves `clients` running. */
static void inject_faults(st_utime_t duration, st_thread_t clients[CLIENT_COUNT])
{
    is_injecting_faults = true;
    start_clients(clients);

    st_thread_t exhaustion_thread = spawn_seeded(inject_exhaustion),
                signal_thread = spawn_seeded(inject_signals);

    st_usleep(duration);
    is_injecting_faults = false;
    join(exhaustion_thread);
    join(signal_thread);

    const st_utime_t deadline = st_utime() + 2 * TEST_TIMEOUT_US;

    for (const long required_count = statistics.completed_count + CLIENT_COUNT;
         statistics.completed_count < required_count; st_usleep(MILLISECOND))
        REQUIRE(st_utime() < deadline, "the server did not recover after fault injection");
}

static void stop_clients(st_thread_t clients[CLIENT_COUNT])
{
    are_clients_running = false;
    for (int i = 0; i < CLIENT_COUNT; i++)
        join(clients[i]);
}

/* ---- Leak detection ---- */

/*
 * Returns the growth that is no leak: the first offload's eventfd, each VP's buffer cache, and
 * OpenSSL's tables.
 */
static long get_allowed_growth(enum resource resource)
{
    const long heap = target->vps * (3 * MIB / 2) + (uses_tls(target) ? 256 * KIB : 0);

    return resource == EVENTFDS   ? 1
           : resource == HEAP     ? heap
           : resource == RESIDENT ? heap + 2 * MIB
                                  : 0;
}

/* Waits until the server is idle and its usage has returned to `initial`, if that is given. */
static void wait_for_idle_usage(long usage[RESOURCE_COUNT], const long initial[RESOURCE_COUNT])
{
    static const char *const names[RESOURCE_COUNT] = {"green threads", "OS threads",
                                                      "descriptors",   "eventfds",
                                                      "bytes of heap", "resident bytes"};

    for (const st_utime_t deadline = st_utime() + TEST_TIMEOUT_US;;
         st_usleep(initial ? SECOND / 5 : 1000)) {
        const bool measured = measure_server(usage);
        enum resource resource = 0;

        while (resource < RESOURCE_COUNT &&
               (!initial || usage[resource] <= initial[resource] + get_allowed_growth(resource)))
            resource++;
        if (measured && resource == RESOURCE_COUNT)
            return;
        if (st_utime() < deadline)
            continue;
        REQUIRE(resource < RESOURCE_COUNT, "the server did not become idle");
        report_failure("leak: %ld %s, initially %ld", usage[resource], names[resource],
                       initial[resource]);
    }
}

/* ---- Server lifecycle ---- */

static const char *start_backend(char address[ST_ADDRESS_TEXT_SIZE])
{
    st_netfd_t listener = st_listen("127.0.0.1:0", 0, TEST_TIMEOUT_US);
    const struct st_server_options options = {.handler = serve_as_backend,
                                              .stack_size = STACK_SIZE};

    CHECK(listener && (backend = st_server_start(listener, &options)));
    return st_local_address(listener, address);
}

/* Paths are relative to this program's directory, so `command` can be split at spaces. */
static void start_target_server(long usage[RESOURCE_COUNT], int timeout_seconds)
{
    const char *arguments[MAX_ARGUMENT_COUNT] = {};
    char command[512];
    int size = sprintf(command, "./%s", target->command), count = 0;

    soak.drains =
        target->run_session == run_hello_session || (has_timeout_option() && is_one_in(&seed, 2));
    if (has_timeout_option())
        size += sprintf(command + size, " -t %d", timeout_seconds);
    if (target->run_session != run_hello_session)
        size +=
            sprintf(command + size, " -d %d", soak.drains ? 60 : (int)get_random_below(&seed, 2));
    if (target->run_session == run_proxy_session)
        size += sprintf(command + size, " --to %s", start_backend((char[ST_ADDRESS_TEXT_SIZE]){}));
    if (uses_tls(target))
        size += sprintf(command + size, " --cert %s --to-ca %s", CERTIFICATE_FILE, CA_FILE);
    sprintf(command + size, " 127.0.0.1:0");
    for (char *rest = command; rest;)
        arguments[count++] = strsep(&rest, " ");
    start_server(arguments);
    wait_for_idle_usage(usage, nullptr);
}

static void stop_server_and_clients(st_thread_t clients[CLIENT_COUNT])
{
    stop_server(is_one_in(&seed, 2) ? SIGTERM : SIGINT);
    stop_clients(clients);
    CHECK(!backend || st_server_stop(backend, ST_UTIME_NO_TIMEOUT) == 0);
    soak.exhaustion_epoch += soak.exhaustion_epoch % 2;
    statistics.stop_count++;
}

/* Sometimes under resource exhaustion, except with sanitizers: LeakSanitizer could not run. */
static void stop_under_load(void)
{
    st_thread_t clients[CLIENT_COUNT];

    inject_faults(get_random_below(&seed, 300 * MILLISECOND), clients);
    if (!is_instrumented() && is_one_in(&seed, 4))
        start_exhaustion(&seed);
    stop_server_and_clients(clients);
}

/* Checks that slow readers and a SIGSTOP, each longer than the timeout, close no connection. */
static void exceed_timeout_under_load(void)
{
    constexpr st_utime_t duration = SHORT_TIMEOUT_SECONDS * SECOND * 3 / 2;
    st_thread_t clients[CLIENT_COUNT];

    start_target_server((long[RESOURCE_COUNT]){}, SHORT_TIMEOUT_SECONDS);
    soak.slow_reading_end = st_utime() + duration;
    start_clients(clients);
    st_usleep(duration - SECOND);

    /* The timeout of st_dial() bounds the whole call, so no dial may overlap the SIGSTOP. */
    next_session_time = st_utime() + 3 * SECOND / 2;
    st_usleep(SECOND);
    signal_server(SIGSTOP, false);
    st_usleep(duration);
    signal_server(SIGCONT, false);
    st_usleep(300 * MILLISECOND);
    stop_server_and_clients(clients);
}

static void soak_target(st_utime_t duration)
{
    const struct st_tls_options client = {.ca_file = CA_FILE};
    const struct st_tls_options server = {&(struct st_tls_certificate){CERTIFICATE_FILE, nullptr},
                                          .certificate_count = 1};
    const st_utime_t end = st_utime() + duration;
    st_thread_t clients[CLIENT_COUNT];
    long initial[RESOURCE_COUNT], usage[RESOURCE_COUNT];

    CHECK_EQ(st_init(), 0);
    if (uses_tls(target)) {
        CHECK((soak.client_tls = st_tls_new(ST_TLS_CLIENT, &client, TEST_TIMEOUT_US)));
        CHECK((soak.backend_tls = st_tls_new(ST_TLS_SERVER, &server, TEST_TIMEOUT_US)));
    }
    start_target_server(initial, LONG_TIMEOUT_SECONDS);
    inject_faults(duration / 2, clients);
    stop_clients(clients);
    wait_for_idle_usage(usage, initial);
    for (stop_under_load(); st_utime() < end; stop_under_load())
        start_target_server((long[RESOURCE_COUNT]){}, LONG_TIMEOUT_SECONDS);

    /* The timeout also bounds a handshake, and on a loaded machine one can take longer. */
    if (has_timeout_option() && !uses_tls(target))
        exceed_timeout_under_load();
    printf("ok    %-12s %7ld sessions (%ld complete), %ld exhaustions, %ld signals, %ld stops; "
           "heap %+ld KiB, resident %+ld KiB\n",
           target->name, statistics.session_count, statistics.completed_count,
           statistics.exhaustion_count, statistics.signal_count, statistics.stop_count,
           (usage[HEAP] - initial[HEAP]) / KIB, (usage[RESIDENT] - initial[RESIDENT]) / KIB);
    fflush(stdout);
    _exit(EXIT_SUCCESS);
}

/* ---- All targets ---- */

/* Inherited by the servers. Without malloc's caches, a memory limit takes effect immediately. */
static void set_environment(void)
{
    setenv("UBSAN_OPTIONS", "halt_on_error=1:print_stacktrace=1", 0);
    setenv("TSAN_OPTIONS", "halt_on_error=1:atexit_sleep_ms=0", 0);
    setenv("GLIBC_TUNABLES",
           "glibc.malloc.tcache_count=0:glibc.malloc.top_pad=0:glibc.malloc.trim_threshold=0", 0);
}

static bool parse_number(const char *text, uint64_t *number)
{
    *number = strtoull(text, nullptr, 10);
    return *text && !text[strspn(text, "0123456789")];
}

int main(int argc, char **argv)
{
    uint64_t seconds;
    regex_t filter;
    int running_count = 0;

    if (argc < 3 || argc > 4 || !parse_number(argv[1], &seconds) || !parse_number(argv[2], &seed) ||
        regcomp(&filter, argc > 3 && *argv[3] ? argv[3] : ".", REG_EXTENDED | REG_NOSUB) != 0) {
        fputs(usage_text, stderr);
        return EXIT_FAILURE;
    }
    initial_seed = argv[2];
    printf("soaking for %s s, with SEED=%s\n", argv[1], initial_seed);
    CHECK_EQ(chdir(dirname(argv[0])), 0);
    set_environment();
    for (; target < targets + COUNT(targets); target++) {
        const uint64_t local_seed = get_random_below(&seed, UINT64_MAX);

        if (regexec(&filter, target->name, 0, nullptr, 0) != 0)
            continue;
        if (uses_tls(target) && access(CERTIFICATE_FILE, R_OK) < 0) {
            printf("skip  %s: needs libssl-dev and openssl\n", target->name);
            continue;
        }
        fflush(stdout);

        const pid_t child = fork();

        CHECK(child >= 0 && ++running_count);
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            seed = local_seed;
            soak_target(seconds * SECOND);
        }
    }
    regfree(&filter);

    /* PR_SET_PDEATHSIG kills the other targets and their servers when this process exits. */
    int status = running_count == 0;

    while (running_count-- > 0 && wait(&status) > 0 && status == 0)
        continue;
    if (status != 0)
        fprintf(stderr, "the soak test failed with SEED=%s\n", initial_seed);
    return status == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
