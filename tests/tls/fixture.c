/* Creating TLS contexts and connected pairs of streams for tests. */
#include "fixture.h"

#include <limits.h>
#include <stdio.h>

static const char *format_path(const char *name, const char *suffix)
{
    static char paths[32][PATH_MAX];
    static unsigned count;
    const char *const build = getenv("BUILD");
    char *const path = paths[count++ % COUNT(paths)];

    snprintf(path, PATH_MAX, "%s/tests/tls/certificates/%s%s", build ? build : "build", name,
             suffix);
    return path;
}

const char *get_certificate_path(const char *name)
{
    return format_path(name, "");
}

struct st_tls_certificate get_certificate_files(const char *name)
{
    return (struct st_tls_certificate){format_path(name, ".crt"), format_path(name, ".key")};
}

static st_tls_t create_context(enum st_tls_role role, const char *name,
                               struct st_tls_options options)
{
    const struct st_tls_certificate own = get_certificate_files(name ? name : "");

    if (name) {
        options.certificates = &own;
        options.certificate_count = 1;
    }

    st_tls_t context = st_tls_new(role, &options, TEST_TIMEOUT_US);

    if (!context)
        FAIL("no context: %s", st_error_text());
    return context;
}

st_tls_t create_server_context(const char *name, struct st_tls_options options)
{
    return create_context(ST_TLS_SERVER, name, options);
}

st_tls_t create_client_context(const char *name, struct st_tls_options options)
{
    if (!options.ca_file && !options.skip_verification)
        options.ca_file = get_certificate_path("ca.crt");
    return create_context(ST_TLS_CLIENT, name, options);
}

int restrict_to_tls12(SSL_CTX *ssl_context, void *)
{
    return SSL_CTX_set_max_proto_version(ssl_context, TLS1_2_VERSION) ? 0 : -1;
}

struct connection open_plain_connection(st_tls_t client, st_tls_t server)
{
    const struct streams ends = open_streams(open_tcp_pair());

    return (struct connection){{.stream = ends.local, .context = client},
                               {.stream = ends.peer, .context = server}};
}

static void save_handshake_result(struct endpoint *endpoint, int result)
{
    endpoint->error = result < 0 ? errno : 0;
    snprintf(endpoint->error_message, sizeof endpoint->error_message, "%s",
             result < 0 ? st_error_text() : "");
    CHECK_EQ(ERR_peek_error(), 0);
}

void *accept_tls(void *arg)
{
    struct endpoint *const endpoint = arg;

    save_handshake_result(endpoint,
                          st_tls_accept(endpoint->stream, endpoint->context, TEST_TIMEOUT_US));
    return nullptr;
}

void run_handshakes(struct connection *connection, const char *name)
{
    struct endpoint *const client = &connection->client;
    st_thread_t server = spawn(accept_tls, &connection->server);

    save_handshake_result(client,
                          st_tls_connect(client->stream, client->context, name, TEST_TIMEOUT_US));
    join(server);
}

struct connection connect_and_handshake(st_tls_t client, st_tls_t server, const char *name)
{
    struct connection connection = open_plain_connection(client, server);

    run_handshakes(&connection, name);
    return connection;
}

struct connection open_tls_connection(struct st_tls_options client_options)
{
    const struct connection connection =
        connect_and_handshake(create_client_context(nullptr, client_options),
                              create_server_context("server", DEFAULT_OPTIONS), "localhost");

    CHECK_EQ(st_tls_destroy(connection.client.context), 0);
    CHECK_EQ(st_tls_destroy(connection.server.context), 0);
    check_round_trip(connection);
    return connection;
}

void abort_connection(struct connection connection)
{
    st_stream_abort(connection.client.stream);
    st_stream_abort(connection.server.stream);
    st_stream_close(connection.client.stream, TEST_TIMEOUT_US);
    st_stream_close(connection.server.stream, TEST_TIMEOUT_US);
}

void check_round_trip(struct connection connection)
{
    if (connection.client.error || connection.server.error)
        FAIL("client: '%s', server: '%s'", connection.client.error_message,
             connection.server.error_message);
    write_and_flush(connection.client.stream, "ping");
    expect_text(connection.server.stream, "ping");
    write_and_flush(connection.server.stream, "pong");
    expect_text(connection.client.stream, "pong");
}

const char *get_peer_common_name(st_stream_t stream)
{
    static thread_local char name[64];
    const X509 *const peer = SSL_get0_peer_certificate(st_tls_openssl(stream));

    CHECK(peer);

    const X509_NAME *const subject = X509_get_subject_name(peer);
    const int index = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);

    CHECK_OP(index, >=, 0);

    const ASN1_STRING *const text = X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, index));

    snprintf(name, sizeof name, "%.*s", ASN1_STRING_length(text),
             (const char *)ASN1_STRING_get0_data(text));
    return name;
}
