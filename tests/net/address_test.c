/* Addresses, listening and dialing, with a mock resolver so that no DNS query is sent. */
#include "error_message.h"
#include "net.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

/* ---- The mock resolver ---- */

/* The addresses of the name "hosts", and of "slow", which blocks until `is_resolver_released`. */
static const char *hosts[8];
static atomic_int is_resolver_released, live_result_count;

/* The status and errno for the name "failing". */
static int mock_status, mock_errno;

struct answer {
    struct addrinfo info;
    struct sockaddr_in6 in6;
    struct sockaddr_in in;
};

int getaddrinfo(const char *name, const char *, const struct addrinfo *req, struct addrinfo **pai)
{

    CHECK(!st_thread_self() && req->ai_family == AF_UNSPEC);
    if (strcmp(name, "failing") == 0) {
        errno = mock_errno;
        return mock_status;
    }
    if (strcmp(name, "hosts") != 0 && strcmp(name, "slow") != 0)
        return strcmp(name, "broken") == 0 ? EAI_AGAIN : EAI_NONAME;
    live_result_count++;
    while (*name == 's' && !is_resolver_released)
        usleep(1000);

    struct answer *const answers = calloc(COUNT(hosts), sizeof *answers);

    for (int i = 0; hosts[i]; i++) {
        struct answer *const a = &answers[i];
        const bool is_ipv6 = inet_pton(AF_INET6, hosts[i], &a->in6.sin6_addr) == 1;

        CHECK(is_ipv6 || inet_pton(AF_INET, hosts[i], &a->in.sin_addr) == 1);
        a->in6.sin6_family = AF_INET6;
        a->in.sin_family = AF_INET;
        a->info = (struct addrinfo){.ai_family = is_ipv6 ? AF_INET6 : AF_INET,
                                    .ai_addr = is_ipv6 ? (void *)&a->in6 : (void *)&a->in,
                                    .ai_addrlen = is_ipv6 ? sizeof a->in6 : sizeof a->in,
                                    .ai_next = hosts[i + 1] ? &a[1].info : nullptr};
    }
    *pai = &answers->info;
    return 0;
}

void freeaddrinfo(struct addrinfo *ai)
{
    free(ai);
    live_result_count--;
}

#define SET_HOSTS(...) memcpy(hosts, (const char * [COUNT(hosts)]){__VA_ARGS__}, sizeof hosts)

/* ---- Text ---- */

/* Returns the addresses, each followed by a space, or the error message. */
static const char *resolve_to_text(const char *address)
{
    static char all[1024];
    struct st_address found[8];
    char text[ST_ADDRESS_TEXT_SIZE];
    const int count = st_resolve(address, found, COUNT(found), TEST_TIMEOUT_US);

    for (int i = 0, length = 0; i < count; i++)
        length += sprintf(all + length, "%s ", st_address_text(&found[i], text));
    return count < 0 ? st_error_text() : all;
}

TEST(every_address_form_is_parsed)
{
    static const char *const cases[][2] = {
        {"192.0.2.1:80", "192.0.2.1:80 "},
        {" \t192.0.2.1:0080\r\n", "192.0.2.1:80 "},
        {"[192.0.2.1]:65535", "192.0.2.1:65535 "},
        {"192.0.2.1", "192.0.2.1 "},
        {"[2001:DB8:0::1]:80", "[2001:db8::1]:80 "},
        {"[::1]", "::1 "},
        {"::1", "::1 "},
        {"[::ffff:192.0.2.1]:80", "192.0.2.1:80 "},
        {"[fe80::1%lo]:80", "[fe80::1%lo]:80 "},
        {"[fe80::1%1]:80", "[fe80::1%lo]:80 "},
        {"[2001:db8::1%lo]:80", "[2001:db8::1]:80 "},
        {":80", "[::1]:80 127.0.0.1:80 "},
        {"/run/a b:80", "/run/a b:80 "},
        {"./x", "./x "},
        {"../x", "../x "},
        {"@x", "@x "},
        {"hosts:443", "[::2]:443 [::3]:443 192.0.2.1:443 "},
    };

    SET_HOSTS("::2", "::3", "::2", "192.0.2.1");
    for (int i = 0; i < COUNT(cases); i++)
        CHECK_TEXT(resolve_to_text(cases[i][0]), cases[i][1]);
    CHECK_EQ(live_result_count, 0);
}

TEST(an_invalid_address_has_a_specific_error_message)
{
    char long_name[400] = "", long_path[200] = "/";
    const struct {
        const char *address;
        int error;
        const char *message;
    } cases[] = {
        {" ", EINVAL, "the address is empty"},
        {long_name, EINVAL, "too long"},
        {long_path, EINVAL, "length 199 exceeds the maximum of 107"},
        {"@", EINVAL, "name after '@' is empty"},
        {"hosts", EINVAL, "'hosts' is not HOST:PORT: it has no port"},
        {"[::1]", EINVAL, "'[::1]' is not HOST:PORT: it has no port"},
        {"hosts:", EINVAL, "the port must be a number"},
        {"hosts:65536", EINVAL, "from 0 to 65535, not '65536'"},
        {"hosts:99999999999999999999", EINVAL, "the port must be a number"},
        {"hosts:-1", EINVAL, "not '-1'"},
        {"hosts:8\033x", EINVAL, "not '8?x'"},
        {"::1:80", EINVAL, "IPv6 is written as [::1]:80"},
        {"[::1:80", EINVAL, "is not [HOST]:PORT"},
        {"[::1]80", EINVAL, "is not [HOST]:PORT"},
        {"[]:80", EINVAL, "not an IPv6 address"},
        {"[hosts]:80", EINVAL, "'hosts' is not an IPv6 address"},
        {"[fe80::1%nonesuch]:80", EINVAL, "unknown network interface 'nonesuch'"},
        {"[fe80::1%4294967297]:80", EINVAL, "unknown network interface '4294967297'"},
        {"8080", EINVAL, "a port alone is written as :80"},
        {"0x7f.1:80", EINVAL, "'0x7f.1' is not an IPv4 address"},
        {"0X7F000001:80", EINVAL, "not an IPv4 address"},
        {"127.1:80", EINVAL, "'127.1' is not an IPv4 address"},
        {"127.0.0.256:80", EINVAL, "not an IPv4 address"},
        {"two words:80", EINVAL, "contains whitespace"},
        {"http://hosts:80", EINVAL, "neither HOST:PORT nor a path"},
        {"nobody:80", ENXIO, "no host is named 'nobody'"},
        {"broken:80", EAGAIN, "name resolution for 'broken'"},
    };

    memset(long_name, 'x', sizeof long_name - 1);
    memset(long_path + 1, 'x', sizeof long_path - 2);
    for (int i = 0; i < COUNT(cases); i++) {
        CHECK_NULL(st_listen(cases[i].address, 0, TEST_TIMEOUT_US), cases[i].error);
        CHECK_NULL(st_dial(cases[i].address, TEST_TIMEOUT_US), cases[i].error);
        if (!strstr(st_error_text(), cases[i].message) || errno != cases[i].error)
            FAIL("'%s' gets '%s'", cases[i].address, st_error_text());
    }
    CHECK_NULL(st_dial(nullptr, TEST_TIMEOUT_US), EINVAL);
    CHECK_TEXT(st_error_text(), strerror(EINVAL));
}

TEST(random_valid_addresses_round_trip)
{
    static const char *const parts[] = {"[", "]", ":", "::", "1", "80", "127.0.0.1", "fe80",
                                        "%", ".", "/", "@",  " ", "lo", "65536",     "ffff"};
    uint64_t seed = 1;
    int accepted = 0;

    for (int round = 0; round < 3000; round++) {
        char address[128] = "", text[ST_ADDRESS_TEXT_SIZE];
        struct st_address first, second;

        for (int n = 1 + (int)get_random_below(&seed, 6), length = 0; n > 0; n--)
            length += sprintf(address + length, "%s", parts[get_random_below(&seed, COUNT(parts))]);
        if (st_resolve(address, &first, 1, TEST_TIMEOUT_US) < 0) {
            CHECK(errno == EINVAL || errno == ENXIO);
            continue;
        }
        CHECK_EQ(st_resolve(st_address_text(&first, text), &second, 1, TEST_TIMEOUT_US), 1);
        CHECK(first.size == second.size && !memcmp(&first.storage, &second.storage, first.size));
        accepted++;
    }
    CHECK_OP(accepted, >, 100);
}

TEST(ipv4_mapped_addresses_equal_ipv4_addresses)
{
    struct st_address plain, mapped;

    CHECK_EQ(st_resolve("192.0.2.1:80", &plain, 1, 0), 1);
    CHECK_EQ(st_resolve("[::ffff:192.0.2.1]:80", &mapped, 1, 0), 1);
    CHECK(plain.size == mapped.size && !memcmp(&plain.storage, &mapped.storage, plain.size));
    SET_HOSTS("::ffff:192.0.2.1", "192.0.2.1");
    CHECK_TEXT(resolve_to_text("hosts"), "192.0.2.1 ");
}

static void *fail_and_yield(void *address)
{
    CHECK_NULL(st_dial(address, TEST_TIMEOUT_US), EINVAL);
    st_thread_yield();
    CHECK(strstr(st_error_text(), address));
    errno = EIO;
    CHECK_TEXT(st_error_text(), strerror(EIO));
    return nullptr;
}

TEST(error_messages_are_per_thread)
{
    st_thread_t first = spawn(fail_and_yield, "first"), second = spawn(fail_and_yield, "second");

    join(first);
    join(second);
    errno = EINVAL;
    CHECK_TEXT(st_error_text(), strerror(EINVAL));
}

/* Requires that a failure with `error` discards an unread message for the same errno. */
#define CHECK_NO_STALE_MESSAGE(failed, error)                                                      \
    do {                                                                                           \
        st__fail_with_message(error, "stale");                                                     \
        CHECK((failed) && errno == (error));                                                       \
        CHECK_TEXT(st_error_text(), strerror(error));                                              \
    } while (0)

TEST(a_later_failure_discards_the_error_message)
{
    const struct pair pair = open_tcp_pair();
    st_stream_t counter =
        st_stream_new(st_netfd_open(eventfd(0, 0))); /* a write of under 8 bytes fails */
    st_udp_t udp = st_udp_open("127.0.0.1:0", nullptr, 0, TEST_TIMEOUT_US);
    struct st_address no_port;

    CHECK_NO_STALE_MESSAGE(st_mutex_lock(nullptr) < 0, EINVAL);
    CHECK_NO_STALE_MESSAGE(st_chan_close(nullptr) < 0, EINVAL);
    CHECK_NO_STALE_MESSAGE(!st_child_start(nullptr, nullptr, nullptr, nullptr, nullptr), EINVAL);

    /* These errors come from system calls. */
    CHECK_NO_STALE_MESSAGE(!st_accept(pair.local, nullptr, nullptr, TEST_TIMEOUT_US), EINVAL);
    CHECK_NO_STALE_MESSAGE(!st_signals_new((const int[]){SIGKILL}, 1), EINVAL);
    CHECK_NO_STALE_MESSAGE(!st_open("", O_RDONLY, 0), ENOENT);
    CHECK_NO_STALE_MESSAGE(st_file_open("", O_RDONLY, 0, TEST_TIMEOUT_US) < 0, ENOENT);
    CHECK_NO_STALE_MESSAGE(st_file_fsync(st_netfd_fileno(pair.local), TEST_TIMEOUT_US) < 0, EINVAL);
    CHECK_NO_STALE_MESSAGE(!st_listen("/dev/null/socket", 0, TEST_TIMEOUT_US), ENOTDIR);
    write_text(counter, "x");
    CHECK_NO_STALE_MESSAGE(st_stream_flush(counter, TEST_TIMEOUT_US) < 0, EINVAL);
    CHECK_EQ(st_resolve("127.0.0.1", &no_port, 1, TEST_TIMEOUT_US), 1);
    CHECK_NO_STALE_MESSAGE(st_udp_send(udp, &(struct st_datagram){.peer = &no_port}, 1, 0) < 0,
                           EINVAL);

    const struct streams s = open_streams(pair);

    abort_and_close(s.peer);
    CHECK_NO_STALE_MESSAGE(st_stream_read(s.local, &(char){0}, 1, TEST_TIMEOUT_US) < 0, ECONNRESET);
    abort_and_close(s.local);
    abort_and_close(counter);
    OK(st_udp_close(udp));
}

TEST(an_error_message_survives_cleanup_and_expires_at_a_switch_once_returned)
{
    const struct streams s = open_streams(open_tcp_pair());

    CHECK_NULL(st_dial("", TEST_TIMEOUT_US), EINVAL);
    write_text(s.local, "bye");
    OK(st_stream_close(s.local, MILLISECOND));
    CHECK_TEXT(st_error_text(), "the address is empty");
    CHECK_TEXT(st_error_text(), "the address is empty");
    OK(st_usleep(1));
    CHECK_FAILS(fsync(st_netfd_fileno(st_stream_netfd(s.peer))), EINVAL);
    CHECK_TEXT(st_error_text(), strerror(EINVAL));
    abort_and_close(s.peer);
}

static void *run_dial(void *address)
{
    return st_dial(address, TEST_TIMEOUT_US) ? nullptr : encode_result(-1);
}

TEST(a_slow_lookup_blocks_no_other_and_can_be_abandoned)
{
    SET_HOSTS("127.0.0.1");

    st_thread_t waiter = spawn_and_run(run_dial, "slow:1");

    WAIT_UNTIL(live_result_count == 1);
    CHECK_TEXT(resolve_to_text("hosts"), "127.0.0.1 ");
    CHECK_NULL(st_dial("slow:1", 5 * MILLISECOND), ETIME);
    CHECK_TEXT(st_error_text(), strerror(ETIME));
    st_thread_interrupt(waiter);
    CHECK_EQ(join(waiter), -EINTR);
    is_resolver_released = 1;
    WAIT_UNTIL(live_result_count == 0);
}

static void *resolve_slowly(void *)
{
    return encode_result(st_resolve("slow", &(struct st_address){0}, 1, TEST_TIMEOUT_US));
}

TEST(blocked_lookups_do_not_exhaust_the_thread_pool)
{
    st_thread_t lookups[6];

    SET_HOSTS("127.0.0.1");
    st_offload_limit(4);
    for (int i = 0; i < COUNT(lookups); i++)
        lookups[i] = spawn_and_run(resolve_slowly, nullptr);
    WAIT_UNTIL(live_result_count >= 3);
    OK(close(st_file_open("/dev/null", O_RDONLY, 0, TEST_TIMEOUT_US)));
    CHECK_NULL(st_dial("hosts:1", MILLISECOND), ETIME);
    CHECK_EQ(live_result_count, 3);
    is_resolver_released = 1;
    for (int i = 0; i < COUNT(lookups); i++)
        CHECK_EQ(join(lookups[i]), 1);
}

TEST(each_resolver_status_maps_to_its_errno)
{
    static const struct {
        int status, error, expected;
    } cases[] = {
        {EAI_NONAME, 0, ENXIO},       {EAI_NONAME, ENOENT, ENXIO},  {EAI_NODATA, 0, ENXIO},
        {EAI_AGAIN, 0, EAGAIN},       {EAI_FAIL, 0, EIO},           {EAI_FAMILY, 0, EIO},
        {EAI_MEMORY, 0, ENOMEM},      {EAI_SYSTEM, EACCES, EACCES}, {EAI_SYSTEM, 0, EIO},
        {EAI_NONAME, EMFILE, EMFILE}, {EAI_AGAIN, ENFILE, ENFILE},  {EAI_NONAME, ENOMEM, ENOMEM},
    };

    for (int i = 0; i < COUNT(cases); i++) {
        mock_status = cases[i].status;
        mock_errno = cases[i].error;
        CHECK_EQ(st_resolve("failing", &(struct st_address){0}, 1, TEST_TIMEOUT_US), -1);
        CHECK_EQ(errno, cases[i].expected);
    }
}

TEST(a_lookup_at_the_descriptor_limit_does_not_report_an_unknown_host)
{
    struct st_address address;
    struct rlimit limit;

    CHECK_FAILS(st_resolve("unknown", &address, 1, TEST_TIMEOUT_US), ENXIO);
    OK(getrlimit(RLIMIT_NOFILE, &limit));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}));
    CHECK_FAILS(st_resolve("unknown", &address, 1, TEST_TIMEOUT_US), EMFILE);
    OK(setrlimit(RLIMIT_NOFILE, &limit));
    CHECK_FAILS(st_resolve("unknown", &address, 1, TEST_TIMEOUT_US), ENXIO);
}

/* ---- Listening and dialing ---- */

static void require_ipv6(void)
{
    st_netfd_t listener = st_listen("[::1]:0", 0, TEST_TIMEOUT_US);

    if (!listener)
        test_skip("needs IPv6 on loopback");
    OK(st_netfd_close(listener));
}

/* Returns `host` with the local port of `fd`. */
static const char *format_with_port(const char *host, st_netfd_t fd)
{
    static char address[ST_ADDRESS_TEXT_SIZE];
    char local[ST_ADDRESS_TEXT_SIZE];

    CHECK(st_local_address(fd, local));
    snprintf(address, sizeof address, "%s%s", host, strrchr(local, ':'));
    return address;
}

/* Dials `address`. The peer must start with `expected`, and both ends must agree on addresses. */
static void check_connection(const char *address, st_netfd_t listener, const char *expected)
{
    char first_text[ST_ADDRESS_TEXT_SIZE], second_text[ST_ADDRESS_TEXT_SIZE];
    st_stream_t client = dial_or_fail(address);
    st_netfd_t local_end = st_stream_netfd(client),
               peer_end = st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US);

    CHECK(peer_end && st_peer_address(local_end, first_text) &&
          st_peer_address(peer_end, second_text));
    CHECK(strncmp(first_text, expected, strlen(expected)) == 0);
    CHECK_TEXT(st_local_address(local_end, first_text), second_text);
    CHECK(fcntl(st_netfd_fileno(local_end), F_GETFD) & fcntl(st_netfd_fileno(listener), F_GETFD));
    OK(st_netfd_close(peer_end));
    OK(st_stream_close(client, TEST_TIMEOUT_US));
}

TEST(an_empty_host_listens_on_both_families)
{
    require_ipv6();

    st_netfd_t listener = st_listen(":0", 0, TEST_TIMEOUT_US);

    check_connection(format_with_port("127.0.0.1", listener), listener, "127.0.0.1:");
    check_connection(format_with_port("[::1]", listener), listener, "[::1]:");
    OK(st_netfd_close(listener));
}

TEST(a_name_binds_to_its_first_local_address_with_ipv4_preferred)
{
    char text[ST_ADDRESS_TEXT_SIZE];
    int no_delay = 0;

    SET_HOSTS("::1", "192.0.2.1", "127.0.0.2", "127.0.0.3");

    st_netfd_t listener = st_listen("hosts:0", 0, TEST_TIMEOUT_US);

    CHECK_TEXT(st_local_address(listener, text), format_with_port("127.0.0.2", listener));
    CHECK_NULL(st_peer_address(listener, text), ENOTCONN);
    CHECK_NULL(st_listen(format_with_port("hosts", listener), 0, TEST_TIMEOUT_US), EADDRINUSE);
    OK(getsockopt(st_netfd_fileno(listener), IPPROTO_TCP, TCP_NODELAY, &no_delay,
                  &(socklen_t){sizeof no_delay}));
    CHECK(no_delay);
    CHECK_NULL(st_listen("192.0.2.1:0", 0, TEST_TIMEOUT_US), EADDRNOTAVAIL);
    CHECK_TEXT(st_error_text(), "'192.0.2.1:0' is not an address of this machine");
    OK(st_netfd_close(listener));
}

TEST(sharing_a_port_requires_st_reuseport)
{
    char address[ST_ADDRESS_TEXT_SIZE];
    st_netfd_t first = listen_on_loopback(ST_REUSEPORT, address);

    CHECK_NULL(st_listen(address, 0, TEST_TIMEOUT_US), EADDRINUSE);
    CHECK_NULL(st_listen(address, 2, TEST_TIMEOUT_US), EINVAL);
    OK(st_netfd_close(st_listen(address, ST_REUSEPORT, TEST_TIMEOUT_US)));
    OK(st_netfd_close(first));
}

TEST(a_unix_socket_file_is_replaced_only_if_stale)
{
    char directory[] = "/tmp/st-XXXXXX";

    CHECK(mkdtemp(directory) && chdir(directory) == 0);

    st_netfd_t listener = st_listen("./socket", 0, TEST_TIMEOUT_US);

    CHECK_NULL(st_listen("./socket", 0, TEST_TIMEOUT_US), EADDRINUSE);
    CHECK_NULL(st_accept(listener, nullptr, nullptr, 0), ETIME);
    OK(st_netfd_close(listener));
    CHECK_NULL(st_dial("./socket", TEST_TIMEOUT_US), ECONNREFUSED);
    CHECK((listener = st_listen("./socket", 0, TEST_TIMEOUT_US)));
    check_connection("./socket", listener, "./socket");
    OK(st_netfd_close(listener));

    OK(close(creat("file", 0600)));
    CHECK_NULL(st_listen("./file", 0, TEST_TIMEOUT_US), EADDRINUSE);
    CHECK(unlink("file") == 0 && unlink("socket") == 0 && rmdir(directory) == 0);
}

/* Fills the backlog of `listener`, so that TCP drops further SYNs. Returns the queued client. */
static st_stream_t fill_backlog(st_netfd_t listener)
{
    char address[ST_ADDRESS_TEXT_SIZE];

    OK(listen(st_netfd_fileno(listener), 0));

    st_stream_t client = dial_or_fail(st_local_address(listener, address));

    block_until(listener, POLLIN);
    return client;
}

static void *dial_and_close(void *address)
{
    abort_and_close(dial_or_fail(address));
    return nullptr;
}

TEST(dialing_retries_while_a_unix_backlog_is_full)
{
    char address[32];

    snprintf(address, sizeof address, "@st-test-%d", (int)getpid());

    st_netfd_t listener = st_listen(address, 0, TEST_TIMEOUT_US);
    st_stream_t queued = fill_backlog(listener);
    st_thread_t waiter = spawn_and_run(dial_and_close, address);

    CHECK_NULL(st_dial(address, 5 * MILLISECOND), ETIME);
    OK(st_netfd_close(st_accept(listener, nullptr, nullptr, TEST_TIMEOUT_US)));
    join(waiter);
    abort_and_close(queued);
    OK(st_netfd_close(listener));
}

TEST(a_refused_attempt_starts_the_next_immediately)
{
    char address[ST_ADDRESS_TEXT_SIZE];
    st_netfd_t listener = listen_on_loopback(0, address);

    SET_HOSTS("127.0.0.2", "127.0.0.3", "127.0.0.4", "127.0.0.1");
    check_connection(format_with_port("hosts", listener), listener, "127.0.0.1:");
    SET_HOSTS("127.0.0.2", "127.0.0.3");
    CHECK_NULL(st_dial(format_with_port("hosts", listener), TEST_TIMEOUT_US), ECONNREFUSED);
    OK(st_netfd_close(listener));
}

TEST(an_unresponsive_family_falls_back_to_the_other)
{
    require_ipv6();

    /* `port_holder` reserves the port on all addresses until the three listeners have bound it. */
    st_netfd_t port_holder = st_listen(":0", ST_REUSEPORT, TEST_TIMEOUT_US);
    st_netfd_t unresponsive =
        st_listen(format_with_port("127.0.0.2", port_holder), ST_REUSEPORT, TEST_TIMEOUT_US);
    st_netfd_t later =
        st_listen(format_with_port("127.0.0.3", port_holder), ST_REUSEPORT, TEST_TIMEOUT_US);
    st_netfd_t ipv6 =
        st_listen(format_with_port("[::1]", port_holder), ST_REUSEPORT, TEST_TIMEOUT_US);

    OK(st_netfd_close(port_holder));
    SET_HOSTS("127.0.0.2", "127.0.0.3", "::1");
    CHECK_TEXT(resolve_to_text("hosts"), "127.0.0.2 127.0.0.3 ::1 ");

    st_stream_t queued = fill_backlog(unresponsive);
    const int descriptor_count = count_descriptors();
    const int64_t start = get_monotonic_time();

    check_connection(format_with_port("hosts", ipv6), ipv6, "[::1]:");
    CHECK_OP(get_monotonic_time() - start, >=, 250 * MILLISECOND);
    CHECK_NULL(st_dial(format_with_port("127.0.0.2", ipv6), 5 * MILLISECOND), ETIME);

    st_thread_t interrupted = spawn_and_run(run_dial, (void *)format_with_port("127.0.0.2", ipv6));

    st_thread_interrupt(interrupted);
    CHECK_EQ(join(interrupted), -EINTR);
    CHECK_EQ(count_descriptors(), descriptor_count);
    abort_and_close(queued);
    CHECK(st_netfd_close(unresponsive) == 0 && st_netfd_close(later) == 0 &&
          st_netfd_close(ipv6) == 0);
}

TEST(an_earlier_failure_does_not_shorten_the_attempt_delay)
{
    st_netfd_t reachable = st_listen("127.0.0.4:0", 0, TEST_TIMEOUT_US);
    st_netfd_t unresponsive[] = {
        st_listen(format_with_port("127.0.0.2", reachable), 0, TEST_TIMEOUT_US),
        st_listen(format_with_port("127.0.0.3", reachable), 0, TEST_TIMEOUT_US)};

    const struct streams queued = {fill_backlog(unresponsive[0]), fill_backlog(unresponsive[1])};

    SET_HOSTS("127.0.0.2", "127.0.0.3", "127.0.0.4");
    CHECK_TEXT(resolve_to_text("hosts"), "127.0.0.2 127.0.0.3 127.0.0.4 ");

    /* The first attempt will get the lowest free descriptor. */
    const int descriptor_count = count_descriptors(), first = dup(STDERR_FILENO);
    const int64_t start = get_monotonic_time();

    CHECK(first >= 0);
    OK(close(first));

    st_thread_t dialer = spawn(dial_and_close, (void *)format_with_port("hosts", reachable));

    WAIT_UNTIL(count_descriptors() >= descriptor_count + 2 ||
               get_monotonic_time() - start > 500 * MILLISECOND);
    shutdown(first, SHUT_RDWR);
    join(dialer);
    CHECK_OP(get_monotonic_time() - start, >=, 500 * MILLISECOND);
    abort_and_close_both(queued);
    CHECK(!st_netfd_close(unresponsive[0]) && !st_netfd_close(unresponsive[1]) &&
          !st_netfd_close(reachable));
}

/* Moves the process to a new network namespace that has only loopback and these ephemeral ports. */
static void isolate_network(const char *port_range)
{
    if (unshare(CLONE_NEWNET) < 0 && unshare(CLONE_NEWUSER | CLONE_NEWNET) < 0)
        test_skip("needs permission to create a network namespace");

    const int control = socket(AF_INET, SOCK_DGRAM, 0);
    const int file = open("/proc/sys/net/ipv4/ip_local_port_range", O_WRONLY);

    if (file < 0)
        test_skip("needs a writable /proc/sys/net");
    OK(ioctl(control, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}));
    CHECK_EQ(write(file, port_range, strlen(port_range)), strlen(port_range));
    CHECK(close(control) == 0 && close(file) == 0);
}

TEST(dialing_a_closed_ephemeral_port_does_not_connect_the_socket_to_itself)
{
    isolate_network("40000 40000");
    CHECK_NULL(st_dial("127.0.0.1:40000", TEST_TIMEOUT_US), ECONNREFUSED);
    CHECK_NULL(st_dial("0.0.0.0:40000", TEST_TIMEOUT_US), ECONNREFUSED);
    CHECK_NULL(st_dial(":40000", TEST_TIMEOUT_US), ECONNREFUSED);
    OK(st_netfd_close(st_listen("127.0.0.1:40000", 0, TEST_TIMEOUT_US)));
    require_ipv6();
    CHECK_NULL(st_dial("[::1]:40000", TEST_TIMEOUT_US), ECONNREFUSED);
}

TEST(a_udp_socket_is_its_own_peer_only_if_local_names_that_port)
{
    static const char *const locals[] = {nullptr, ":0", "127.0.0.1:0", "127.0.0.1:40000"};
    char address[ST_ADDRESS_TEXT_SIZE];

    isolate_network("40000 40001");
    for (int i = 0; i < 20 * COUNT(locals); i++) {
        const int index = i % COUNT(locals);
        st_udp_t udp = st_udp_open(locals[index], "127.0.0.1:40000", 0, TEST_TIMEOUT_US);

        CHECK_TEXT(st_local_address(st_udp_netfd(udp), address),
                   index == COUNT(locals) - 1 ? "127.0.0.1:40000" : "127.0.0.1:40001");
        OK(st_udp_close(udp));
    }
}
