/* Callbacks and settings that `configure` puts on the SSL_CTX. */
#include "fixture.h"

#include <semaphore.h>

static struct st_tls_options make_options(int (*configure)(SSL_CTX *, void *), const void *arg)
{
    return (struct st_tls_options){.configure = configure, .arg = (void *)arg};
}

/* Runs a handshake for `name`, and destroys both contexts. */
static struct connection connect_contexts(st_tls_t client, st_tls_t server, const char *name)
{
    const struct connection connection = connect_and_handshake(client, server, name);

    OK(st_tls_destroy(client));
    OK(st_tls_destroy(server));
    return connection;
}

/* ---- Passphrases ---- */

static int set_passphrase(SSL_CTX *ssl_context, void *passphrase)
{
    SSL_CTX_set_default_passwd_cb_userdata(ssl_context, passphrase);
    return 0;
}

static int copy_passphrase(char *buf, int size, int, void *passphrase)
{
    return snprintf(buf, (size_t)size, "%s", (const char *)passphrase);
}

static int set_passphrase_callback(SSL_CTX *ssl_context, void *passphrase)
{
    SSL_CTX_set_default_passwd_cb(ssl_context, passphrase ? copy_passphrase : nullptr);
    return set_passphrase(ssl_context, passphrase);
}

static st_tls_t load_encrypted_key(struct st_tls_options options)
{
    const struct st_tls_certificate files = {get_certificate_path("server.crt"),
                                             get_certificate_path("locked.key")};

    options.certificates = &files;
    options.certificate_count = 1;
    return st_tls_new(ST_TLS_SERVER, &options, TEST_TIMEOUT_US);
}

TEST(a_passphrase_is_taken_from_userdata_or_a_callback)
{
    for (int i = 0; i < 2; i++) {
        int (*const configure)(SSL_CTX *, void *) = i ? set_passphrase_callback : set_passphrase;
        st_tls_t server = load_encrypted_key(make_options(configure, "sesame"));

        CHECK(server);
        OK(st_tls_reload(server, TEST_TIMEOUT_US));

        const struct connection connection =
            connect_contexts(create_client_context(nullptr, DEFAULT_OPTIONS), server, "localhost");

        check_round_trip(connection);
        abort_connection(connection);
        CHECK_NULL(load_encrypted_key(make_options(configure, "incorrect")), EINVAL);
        CHECK_CONTAINS(st_error_text(), "the passphrase is incorrect");
        CHECK_NULL(load_encrypted_key(make_options(configure, nullptr)), EINVAL);
        CHECK_CONTAINS(st_error_text(), "the key is encrypted, and no passphrase is set");
    }
}

/* ---- Server name indication ---- */

enum sni_setting { SNI_ARGUMENT, SNI_CALLBACK, SNI_OWN_CERTIFICATE, CERTIFICATE_CALLBACK };

static int callback_count;

static int count_server_name(SSL *, int *, void *arg)
{
    CHECK(!arg);
    callback_count++;
    return SSL_TLSEXT_ERR_OK;
}

static int set_own_certificate(SSL *ssl, int *, void *)
{
    CHECK(SSL_use_certificate_chain_file(ssl, get_certificate_path("wildcard.crt")));
    CHECK(SSL_use_PrivateKey_file(ssl, get_certificate_path("wildcard.key"), SSL_FILETYPE_PEM));
    return SSL_TLSEXT_ERR_OK;
}

static int count_certificate_lookup(SSL *, void *result)
{
    callback_count++;
    return (int)(intptr_t)result;
}

static int apply_sni_setting(SSL_CTX *ssl_context, void *setting)
{
    if (setting == AS_POINTER(SNI_ARGUMENT))
        SSL_CTX_set_tlsext_servername_arg(ssl_context, AS_POINTER(1));
    else if (setting == AS_POINTER(SNI_CALLBACK))
        SSL_CTX_set_tlsext_servername_callback(ssl_context, count_server_name);
    else if (setting == AS_POINTER(SNI_OWN_CERTIFICATE))
        SSL_CTX_set_tlsext_servername_callback(ssl_context, set_own_certificate);
    else
        SSL_CTX_set_cert_cb(ssl_context, count_certificate_lookup, AS_POINTER(1));
    return 0;
}

TEST(sni_selection_works_with_the_programs_callbacks)
{
    for (int setting = SNI_ARGUMENT; setting <= CERTIFICATE_CALLBACK; setting++) {
        const struct st_tls_certificate files[] = {get_certificate_files("server"),
                                                   get_certificate_files("www")};
        struct st_tls_options options = make_options(apply_sni_setting, AS_POINTER(setting));

        options.certificates = files;
        options.certificate_count = COUNT(files);

        const struct connection connection =
            connect_contexts(create_client_context(nullptr, DEFAULT_OPTIONS),
                             create_server_context(nullptr, options), "www.example.test");

        check_round_trip(connection);
        CHECK_TEXT(get_peer_common_name(connection.client.stream),
                   setting == SNI_OWN_CERTIFICATE ? "wildcard" : "www");
        abort_connection(connection);
    }
    CHECK_EQ(callback_count, 2);
}

/* ---- Callbacks that fail a handshake ---- */

static int reject_chain(X509_STORE_CTX *, void *)
{
    return 0;
}

static int set_rejecting_verifier(SSL_CTX *ssl_context, void *)
{
    SSL_CTX_set_cert_verify_callback(ssl_context, reject_chain, nullptr);
    return 0;
}

static int set_suspending_callback(SSL_CTX *ssl_context, void *)
{
    SSL_CTX_set_cert_cb(ssl_context, count_certificate_lookup, AS_POINTER(-1));
    return 0;
}

TEST(a_callback_that_rejects_or_suspends_is_named_in_the_error)
{
    struct connection connection = connect_contexts(
        create_client_context(nullptr, make_options(set_rejecting_verifier, nullptr)),
        create_server_context("server", DEFAULT_OPTIONS), "localhost");

    CHECK_EQ(connection.client.error, EKEYREJECTED);
    CHECK_CONTAINS(connection.client.error_message, "application verification failure");
    abort_connection(connection);

    connection = open_plain_connection(
        create_client_context(nullptr, DEFAULT_OPTIONS),
        create_server_context("server", make_options(set_suspending_callback, nullptr)));
    CHECK_FAILS(st_tls_connect(connection.client.stream, connection.client.context, "localhost", 0),
                ETIME);
    accept_tls(&connection.server);
    CHECK_EQ(connection.server.error, EPROTO);
    CHECK_CONTAINS(connection.server.error_message, "a callback suspended the handshake");
    abort_connection(connection);
    st_tls_destroy(connection.client.context);
    st_tls_destroy(connection.server.context);
}

/* ---- Sessions ---- */

static int count_session(SSL *, SSL_SESSION *)
{
    callback_count++;
    return 0;
}

static int set_ticket_count(SSL_CTX *ssl_context, void *count)
{
    SSL_CTX_sess_set_new_cb(ssl_context, count_session);
    return SSL_CTX_set_num_tickets(ssl_context, (size_t)count) ? 0 : -1;
}

TEST(a_server_sends_the_configured_number_of_tickets_and_reports_each_session)
{
    for (int count = 0; count < 4; count++) {
        callback_count = 0;

        const struct connection connection = connect_contexts(
            create_client_context(nullptr, DEFAULT_OPTIONS),
            create_server_context("server", make_options(set_ticket_count, AS_POINTER(count))),
            "localhost");

        check_round_trip(connection);
        CHECK_EQ(callback_count, count);
        CHECK_EQ(SSL_SESSION_has_ticket(SSL_get_session(st_tls_openssl(connection.client.stream))),
                 count > 0);
        abort_connection(connection);
    }
}

/* ---- Modes and options ---- */

static int set_io_modes(SSL_CTX *ssl_context, void *)
{
    SSL_CTX_set_mode(ssl_context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ASYNC);
    SSL_CTX_clear_mode(ssl_context, SSL_MODE_AUTO_RETRY);
    SSL_CTX_set_options(ssl_context, SSL_OP_IGNORE_UNEXPECTED_EOF);
    return SSL_CTX_set_max_send_fragment(ssl_context, 512) ? 0 : -1;
}

TEST(io_modes_lose_no_data_and_a_missing_close_notify_can_be_ignored)
{
    constexpr size_t SIZE = 20'000;
    const struct connection connection = open_tls_connection(make_options(set_io_modes, nullptr));
    char *const bytes = create_random_bytes(SIZE, 1);

    CHECK_EQ(st_stream_write(connection.client.stream, bytes, SIZE, TEST_TIMEOUT_US), SIZE);
    OK(st_stream_flush(connection.client.stream, TEST_TIMEOUT_US));
    expect_bytes(connection.server.stream, bytes, SIZE);
    OK(shutdown(st_netfd_fileno(st_stream_netfd(connection.server.stream)), SHUT_WR));
    expect_eof(connection.client.stream);
    free(bytes);
    abort_connection(connection);
}

/* ---- The end of a VP ---- */

static sem_t load_started;

static int signal_load(SSL_CTX *, void *)
{
    return sem_post(&load_started);
}

static void *reload_context(void *context)
{
    return encode_result(st_tls_reload(context, TEST_TIMEOUT_US));
}

TEST(a_context_can_be_destroyed_after_its_vp_ends_during_a_reload)
{
    OK(sem_init(&load_started, 0, 0));

    st_tls_t context = create_client_context(nullptr, make_options(signal_load, nullptr));

    OK(sem_wait(&load_started));
    spawn(reload_context, context);
    st_thread_yield();
    OK(sem_wait(&load_started));
    st_destroy();
    OK(st_tls_destroy(context));
}
