/* Handshakes: certificate verification, SNI, ALPN, resumption and errors. */
#include "fixture.h"

#include <st_flow.h>

static st_tls_t client, server;

/* Replaces both contexts. They are globals so that LeakSanitizer finds them reachable. */
static void replace_contexts(st_tls_t next_client, st_tls_t next_server)
{
    st_tls_destroy(client);
    st_tls_destroy(server);
    client = next_client;
    server = next_server;
}

static void use_certificate(const char *name)
{
    replace_contexts(create_client_context(nullptr, DEFAULT_OPTIONS),
                     create_server_context(name, DEFAULT_OPTIONS));
}

static void check_accepted(const char *name, const char *sni, const char *presented)
{
    const struct connection connection = connect_and_handshake(client, server, name);

    check_round_trip(connection);
    CHECK_TEXT(st_tls_server_name(connection.server.stream), sni);
    CHECK_TEXT(get_peer_common_name(connection.client.stream), presented);
    abort_connection(connection);
}

static void check_rejected(const char *name, const char *expected_text)
{
    const struct connection connection = connect_and_handshake(client, server, name);

    CHECK_EQ(connection.client.error, EKEYREJECTED);
    CHECK_CONTAINS(connection.client.error_message, "certificate verification failed");
    CHECK_CONTAINS(connection.client.error_message, expected_text);
    CHECK_EQ(connection.server.error, EKEYREJECTED);
    CHECK_CONTAINS(connection.server.error_message, "the peer rejected the local certificate");
    abort_connection(connection);
}

/* ---- Verification ---- */

TEST(an_invalid_certificate_is_rejected_with_the_reason)
{
    static const char *const cases[][2] = {
        {"expired", "has expired"},
        {"not-yet-valid", "not yet valid"},
        {"self-signed", "self-signed"},
        {"www", "localhost: certificate verification failed: hostname mismatch"},
        {"localhost", "hostname mismatch"},
        {"untrusted-client", "unable to get local issuer"},
    };

    for (int i = 0; i < COUNT(cases); i++) {
        use_certificate(cases[i][0]);
        check_rejected("localhost", cases[i][1]);
    }
}

TEST(a_default_client_uses_only_the_system_trust_store)
{
    CHECK_EQ(setenv("SSL_CERT_FILE", get_certificate_path("other-ca.crt"), 1), 0);
    replace_contexts(st_tls_new(ST_TLS_CLIENT, nullptr, TEST_TIMEOUT_US),
                     create_server_context("server", DEFAULT_OPTIONS));
    check_rejected("localhost", "unable to get local issuer");

    CHECK_EQ(setenv("SSL_CERT_FILE", get_certificate_path("ca.crt"), 1), 0);
    CHECK_EQ(st_tls_reload(client, TEST_TIMEOUT_US), 0);
    check_accepted("localhost", "localhost", "server");

    replace_contexts(
        create_client_context(
            nullptr, (struct st_tls_options){.ca_file = get_certificate_path("other-ca.crt")}),
        create_server_context("server", DEFAULT_OPTIONS));
    check_rejected("localhost", "unable to get local issuer");
}

TEST(a_chain_may_end_at_any_trusted_certificate)
{
    static const char *const cases[][2] = {
        {"ca.crt", "chained"}, {"intermediate.crt", "chained"}, {"self-signed.crt", "self-signed"}};

    for (int i = 0; i < COUNT(cases); i++) {
        replace_contexts(
            create_client_context(
                nullptr, (struct st_tls_options){.ca_file = get_certificate_path(cases[i][0])}),
            create_server_context(cases[i][1], DEFAULT_OPTIONS));
        check_accepted("localhost", "localhost", cases[i][1]);
    }
}

TEST(verification_can_be_skipped)
{
    replace_contexts(
        create_client_context(nullptr, (struct st_tls_options){.skip_verification = 1}),
        create_server_context("expired", DEFAULT_OPTIONS));
    check_accepted("elsewhere.test", "elsewhere.test", "expired");
    check_accepted(nullptr, "", "expired");
}

TEST(equivalent_host_spellings_are_accepted)
{
    static const char *const names[] = {"LocalHost", "localhost.", " localhost:443\n", ":443",
                                        "LOCALHOST.:1"};
    static const char *const ip_addresses[] = {"127.0.0.1", "127.0.0.1:443",   "::1",   "[::1]",
                                               "[::1]:443", "[0:0::1%lo]:443", "::0:1", "::1%1"};

    use_certificate("server");
    for (int i = 0; i < COUNT(names); i++)
        check_accepted(names[i], "localhost", "server");
    for (int i = 0; i < COUNT(ip_addresses); i++)
        check_accepted(ip_addresses[i], "", "server");
    check_rejected("127.0.0.2", "IP address mismatch");
    check_rejected("::1:443", "IP address mismatch");
}

TEST(a_wildcard_matches_one_label)
{
    use_certificate("wildcard");
    check_accepted("a.example.test", "a.example.test", "wildcard");
    check_rejected("example.test", "hostname mismatch");
    check_rejected("a.b.example.test", "hostname mismatch");
}

TEST(an_invalid_host_leaves_the_stream_unchanged)
{
    char long_name[300] = "";
    const char *const names[] = {
        "",      " ",   ".",       ".example.test",  "a..b",       "a.b..",
        "a b",   "*.a", "[::1",    "[localhost]",    "localhost:", "/run/x",
        "a:b:1", "@x",  long_name, "b\xc3\xbc.test", nullptr};

    use_certificate("server");

    struct connection connection = open_plain_connection(client, server);

    memset(long_name, 'a', sizeof long_name - 1);
    for (int i = 0; i < COUNT(names); i++) {
        CHECK_FAILS(st_tls_connect(connection.client.stream, client, names[i], TEST_TIMEOUT_US),
                    EINVAL);
        CHECK_CONTAINS(st_error_text(), "name");
    }
    run_handshakes(&connection, "localhost");
    check_round_trip(connection);
    abort_connection(connection);
}

/* ---- SNI, ALPN, client certificates and resumption ---- */

static int restrict_to_rsa(SSL_CTX *ssl_context, void *)
{
    return SSL_CTX_set1_sigalgs_list(ssl_context, "RSA-PSS+SHA256") ? 0 : -1;
}

static st_tls_t create_sni_server_context(void)
{
    const struct st_tls_certificate certificates[] = {
        get_certificate_files("chained"), get_certificate_files("wildcard"),
        get_certificate_files("www"), get_certificate_files("rsa"),
        get_certificate_files("server")};

    return create_server_context(
        nullptr, (struct st_tls_options){.certificates = certificates, .certificate_count = 5});
}

TEST(a_server_chooses_a_certificate_by_name)
{
    replace_contexts(create_client_context(nullptr, DEFAULT_OPTIONS), create_sni_server_context());
    check_accepted("www.example.test", "www.example.test", "www");
    check_accepted("Example.Test.", "example.test", "www");
    check_accepted("mail.example.test", "mail.example.test", "wildcard");
    check_accepted("localhost", "localhost", "chained");
    check_accepted("127.0.0.1", "", "chained");

    replace_contexts(
        create_client_context(nullptr, (struct st_tls_options){.skip_verification = 1}),
        create_sni_server_context());
    check_accepted("a.b.example.test", "a.b.example.test", "chained");
    check_accepted("zzz", "zzz", "chained");

    replace_contexts(
        create_client_context(nullptr, (struct st_tls_options){.configure = restrict_to_rsa}),
        create_sni_server_context());
    check_accepted("www.example.test", "www.example.test", "rsa");
}

static struct connection negotiate_alpn(const char *client_protocols, const char *server_protocols)
{
    replace_contexts(
        create_client_context(nullptr, (struct st_tls_options){.protocols = client_protocols}),
        create_server_context("server", (struct st_tls_options){.protocols = server_protocols}));
    return connect_and_handshake(client, server, "localhost");
}

TEST(the_server_chooses_among_protocols)
{
    static const char *const cases[][3] = {{"http/1.1,h2", "h2,http/1.1", "h2"},
                                           {" a , http/1.1 ", "h2, http/1.1", "http/1.1"},
                                           {nullptr, "h2", ""},
                                           {"h2", "", ""}};
    struct connection connection;

    for (int i = 0; i < COUNT(cases); i++) {
        check_round_trip(connection = negotiate_alpn(cases[i][0], cases[i][1]));
        CHECK_TEXT(st_tls_protocol(connection.client.stream), cases[i][2]);
        CHECK_TEXT(st_tls_protocol(connection.server.stream), cases[i][2]);
        abort_connection(connection);
    }
    connection = negotiate_alpn("imap", "h2");
    CHECK_EQ(connection.client.error, EPROTO);
    CHECK_CONTAINS(connection.client.error_message, "no application protocol");
    CHECK_CONTAINS(connection.server.error_message, "no application protocol");
    abort_connection(connection);
}

static struct connection connect_with_client_certificate(const char *name)
{
    replace_contexts(
        create_client_context(name, DEFAULT_OPTIONS),
        create_server_context("server",
                              (struct st_tls_options){.ca_file = get_certificate_path("ca.crt")}));
    return connect_and_handshake(client, server, "localhost");
}

TEST(a_server_with_ca_file_requires_a_client_certificate)
{
    static const char *const cases[][2] = {{nullptr, "did not return a certificate"},
                                           {"untrusted-client", "unable to get local issuer"},
                                           {"localhost", "purpose"},
                                           {"expired", "has expired"}};
    struct connection connection = connect_with_client_certificate("client");

    check_round_trip(connection);
    CHECK_TEXT(get_peer_common_name(connection.server.stream), "client");
    abort_connection(connection);
    for (int i = 0; i < COUNT(cases); i++) {
        connection = connect_with_client_certificate(cases[i][0]);
        CHECK_EQ(connection.server.error, EKEYREJECTED);
        CHECK_CONTAINS(connection.server.error_message, cases[i][1]);
        CHECK_FAILS(st_stream_read(connection.client.stream, &(char){}, 1, TEST_TIMEOUT_US),
                    EKEYREJECTED);
        CHECK_CONTAINS(st_error_text(), "the peer rejected the local certificate");
        abort_connection(connection);
    }
}

static int restrict_to_tls11(SSL_CTX *ssl_context, void *)
{
    SSL_CTX_set_security_level(ssl_context, 0);
    SSL_CTX_set_min_proto_version(ssl_context, TLS1_1_VERSION);
    SSL_CTX_set_max_proto_version(ssl_context, TLS1_1_VERSION);
    return 0;
}

/* The library's clients do not resume, so a callback sets this session as a handshake starts. */
static SSL_SESSION *session;

static void offer_session(const SSL *ssl, int where, int)
{
    if (where == SSL_CB_HANDSHAKE_START && session)
        CHECK(SSL_set_session((SSL *)ssl, session));
}

static int enable_resumption(SSL_CTX *ssl_context, void *tls12)
{
    SSL_CTX_set_info_callback(ssl_context, offer_session);
    return tls12 ? restrict_to_tls12(ssl_context, nullptr) : 0;
}

/* Returns true if the server resumed `session`, and replaces it with the new one. */
static bool try_resumption(void)
{
    const struct connection connection = connect_and_handshake(client, server, "localhost");
    SSL *const ssl = st_tls_openssl(connection.client.stream);
    const bool resumed = SSL_session_reused(ssl);

    check_round_trip(connection);
    SSL_SESSION_free(session);
    session = SSL_SESSION_dup(SSL_get_session(ssl));
    abort_connection(connection);
    return resumed;
}

static int ticket_count;

static void count_tickets(int sent, int, int type, const void *bytes, size_t, SSL *, void *)
{
    ticket_count +=
        sent && type == SSL3_RT_HANDSHAKE && *(char *)bytes == SSL3_MT_NEWSESSION_TICKET;
}

/* Verifies as in the middle of 2020, when expired.crt was still valid. */
static int set_past_verify_time(SSL_CTX *ssl_context, void *)
{
    X509_VERIFY_PARAM_set_time(SSL_CTX_get0_param(ssl_context), 1593561600);
    SSL_CTX_set_msg_callback(ssl_context, count_tickets);
    return 0;
}

TEST(a_client_can_resume_repeatedly_until_a_reload)
{
    for (int tls12 = 0; tls12 < 2; tls12++) {
        replace_contexts(
            create_client_context(nullptr, (struct st_tls_options){.configure = enable_resumption,
                                                                   .arg = AS_POINTER(tls12)}),
            create_server_context("server", DEFAULT_OPTIONS));
        CHECK(!try_resumption());
        CHECK(try_resumption());
        CHECK(try_resumption());
        CHECK_EQ(st_tls_reload(server, TEST_TIMEOUT_US), 0);
        CHECK(!try_resumption());
    }
}

TEST(resumption_does_not_outlive_the_client_certificate)
{
    for (int round = 0; round < 4; round++) {
        const bool expired = round % 2;

        replace_contexts(
            create_client_context(expired ? "expired" : "client",
                                  (struct st_tls_options){.configure = enable_resumption,
                                                          .arg = AS_POINTER(round / 2)}),
            create_server_context("server",
                                  (struct st_tls_options){.ca_file = get_certificate_path("ca.crt"),
                                                          .configure = set_past_verify_time}));
        CHECK(!try_resumption());
        ticket_count = 0;
        CHECK_EQ(try_resumption(), !expired);
        CHECK_EQ(ticket_count, expired);
    }
}

TEST(versions_below_tls_1_2_are_rejected)
{
    const struct st_tls_options tls11_options = {.configure = restrict_to_tls11};

    for (int i = 0; i < 2; i++) {
        replace_contexts(create_client_context(nullptr, i ? tls11_options : DEFAULT_OPTIONS),
                         create_server_context("server", i ? DEFAULT_OPTIONS : tls11_options));

        const struct connection connection = connect_and_handshake(client, server, "localhost");

        CHECK_EQ(connection.client.error, EPROTO);
        CHECK_EQ(connection.server.error, EPROTO);
        CHECK_CONTAINS(connection.server.error_message, "protocol");
        abort_connection(connection);
    }
}

/* ---- The stream before and after ---- */

static void *start_tls_on_request(void *endpoint)
{
    st_stream_t stream = ((struct endpoint *)endpoint)->stream;

    expect_text(stream, "STARTTLS\n");
    CHECK_EQ(st_stream_write(stream, "OK\n", 3, TEST_TIMEOUT_US), 3);
    return accept_tls(endpoint);
}

TEST(starttls_upgrades_a_plain_stream)
{
    use_certificate("server");

    struct connection connection = open_plain_connection(client, server);
    st_thread_t thread = spawn(start_tls_on_request, &connection.server);

    write_and_flush(connection.client.stream, "STARTTLS\n");
    expect_text(connection.client.stream, "OK\n");
    CHECK_EQ(st_tls_connect(connection.client.stream, client, "localhost", TEST_TIMEOUT_US), 0);
    join(thread);
    check_round_trip(connection);
    abort_connection(connection);
}

TEST(plaintext_injected_after_starttls_fails_the_handshake)
{
    use_certificate("server");

    struct connection connection = open_plain_connection(client, server);

    write_and_flush(connection.client.stream, "STARTTLS\nGET / HTTP/1.1\r\n\r\n");
    start_tls_on_request(&connection.server);
    CHECK_EQ(connection.server.error, EPROTO);
    CHECK_CONTAINS(connection.server.error_message, "is not TLS");
    CHECK_FAILS(st_stream_read(connection.server.stream, &(char){}, 1, TEST_TIMEOUT_US), EPROTO);
    st_stream_write(connection.server.stream, "secret", 6, TEST_TIMEOUT_US);
    CHECK_FAILS(st_stream_flush(connection.server.stream, TEST_TIMEOUT_US), EPROTO);
    abort_connection(connection);
}

static void *send_record_slowly(void *stream)
{
    write_and_flush(stream, "\x16\x03\x03\x3f\xff"); /* the header of a long record */
    while (st_usleep(2 * MILLISECOND) == 0)
        write_and_flush(stream, "x");
    return nullptr;
}

TEST(the_timeout_bounds_the_whole_handshake)
{
    use_certificate("server");
    for (int round = 0; round < 4; round++) {
        const struct connection connection = open_plain_connection(client, server);
        st_stream_t stream = connection.server.stream;
        st_thread_t peer =
            round < 2 ? spawn_and_run(send_record_slowly, connection.client.stream) : nullptr;
        const int64_t start_time = get_monotonic_time();

        CHECK_FAILS(round % 2 ? st_tls_accept(stream, server, 30 * MILLISECOND)
                              : st_tls_connect(stream, client, "localhost", 30 * MILLISECOND),
                    ETIME);
        CHECK_OP(get_monotonic_time() - start_time, >=, 30 * MILLISECOND);
        CHECK_FAILS(st_stream_read(stream, &(char){}, 1, TEST_TIMEOUT_US), ECONNABORTED);
        if (peer) {
            st_thread_interrupt(peer);
            join(peer);
        }
        abort_connection(connection);
    }
}

static int connect_task(void *stream)
{
    return st_tls_connect(stream, client, "localhost", ST_UTIME_NO_TIMEOUT);
}

TEST(a_handshake_ends_on_cancellation_or_eof)
{
    use_certificate("server");
    for (int is_eof = 0; is_eof < 2; is_eof++) {
        const struct connection connection = open_plain_connection(client, server);
        st_group_t group = st_group_new(0, 0, ST_UTIME_NO_TIMEOUT);

        CHECK_EQ(st_group_spawn(group, connect_task, connection.client.stream, ST_UTIME_NO_TIMEOUT),
                 0);
        expect_text(connection.server.stream, "\x16");
        CHECK_EQ(is_eof ? st_stream_shutdown(connection.server.stream, TEST_TIMEOUT_US)
                        : st_group_cancel(group),
                 0);
        CHECK_FAILS(st_group_wait(group, TEST_TIMEOUT_US), is_eof ? ECONNRESET : ECANCELED);
        st_group_destroy(group);
        abort_connection(connection);
    }
}

static void *handshake_and_round_trip(void *connection)
{
    run_handshakes(connection, "www.example.test");
    check_round_trip(*(struct connection *)connection);
    return nullptr;
}

TEST(st_tls_stack_size_is_enough_and_less_is_rejected)
{
    const int min_stack_size = is_instrumented() ? 4 * ST_TLS_STACK_SIZE : ST_TLS_STACK_SIZE;

    replace_contexts(create_client_context("chained", DEFAULT_OPTIONS),
                     create_server_context("rsa", (struct st_tls_options){
                                                      .ca_file = get_certificate_path("ca.crt")}));

    struct connection connection = open_plain_connection(client, server);

    join(st_thread_create(accept_tls, &connection.server, 1, ST_TLS_STACK_SIZE / 2));
    CHECK_EQ(connection.server.error, EINVAL);
    CHECK_CONTAINS(connection.server.error_message, "less than ST_TLS_STACK_SIZE (32768)");

    st_thread_t thread = st_thread_create(accept_tls, &connection.server, 1, min_stack_size);

    CHECK_EQ(st_tls_connect(connection.client.stream, client, "www.example.test", TEST_TIMEOUT_US),
             0);
    join(thread);
    check_round_trip(connection);
    abort_connection(connection);

    connection = open_plain_connection(client, server);
    join(st_thread_create(handshake_and_round_trip, &connection, 1, min_stack_size));
    abort_connection(connection);
}

TEST(misuse_gives_errors)
{
    use_certificate("server");

    struct connection connection = open_plain_connection(client, server);
    const struct pair pipe = open_pipe_pair();
    st_stream_t stream = connection.server.stream, piped = st_stream_new(pipe.local);

    CHECK_FAILS(st_tls_accept(nullptr, server, TEST_TIMEOUT_US), EINVAL);
    CHECK_FAILS(st_tls_accept(stream, nullptr, TEST_TIMEOUT_US), EINVAL);
    CHECK_FAILS(st_tls_accept(stream, client, TEST_TIMEOUT_US), EINVAL);
    CHECK_FAILS(st_tls_connect(stream, server, "localhost", TEST_TIMEOUT_US), EINVAL);
    CHECK_CONTAINS(st_error_text(), "role ST_TLS_SERVER");
    CHECK_FAILS(st_tls_accept(piped, server, TEST_TIMEOUT_US), ENOTSOCK);
    CHECK_NULL(st_tls_protocol(stream), EINVAL);
    CHECK_NULL(st_tls_server_name(nullptr), EINVAL);
    CHECK_NULL(st_tls_openssl(stream), EINVAL);
    run_handshakes(&connection, "localhost");
    CHECK_FAILS(st_tls_accept(stream, server, TEST_TIMEOUT_US), EALREADY);
    check_round_trip(connection);
    abort_connection(connection);
    st_stream_close(piped, TEST_TIMEOUT_US);
    st_netfd_close(pipe.peer);
}
