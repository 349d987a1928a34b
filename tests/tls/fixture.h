/* Helpers for the TLS suites. certificates.sh generates the files that they name. */
#ifndef FIXTURE_H
#define FIXTURE_H

#include "../net/net.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <st_tls.h>

#define CHECK_CONTAINS(text, expected_text)                                                        \
    (strstr(text, expected_text) ? (void)0 : FAIL("'%s' should contain '%s'", text, expected_text))

/* Returns the path of the generated file `name`. It is valid for the next 31 calls. */
const char *get_certificate_path(const char *name);

/* The files NAME.crt and NAME.key. */
struct st_tls_certificate get_certificate_files(const char *name);

/* Return a context with the certificate `name`, unless that is null. A client trusts ca.crt. */
st_tls_t create_server_context(const char *name, struct st_tls_options options);
st_tls_t create_client_context(const char *name, struct st_tls_options options);

#define DEFAULT_OPTIONS ((struct st_tls_options){0})

/* For `configure`. */
int restrict_to_tls12(SSL_CTX *ssl_context, void *);

struct endpoint {
    st_stream_t stream;
    st_tls_t context;
    int error; /* of its handshake, or 0 */
    char error_message[400];
};

struct connection {
    struct endpoint client, server;
};

/* Returns two streams that are connected over TCP, before any handshake. */
struct connection open_plain_connection(st_tls_t client, st_tls_t server);

/* A start function: the server's handshake, for a struct endpoint. */
void *accept_tls(void *arg);

/* Runs both handshakes, and stores each result in its endpoint. */
void run_handshakes(struct connection *connection, const char *name);

/* open_plain_connection() followed by run_handshakes(). */
struct connection connect_and_handshake(st_tls_t client, st_tls_t server, const char *name);

/* Returns an established connection. Its contexts are already destroyed. */
struct connection open_tls_connection(struct st_tls_options client_options);

/* Aborts and closes both ends. */
void abort_connection(struct connection connection);

/* Checks that both handshakes succeeded, and that data passes each way. */
void check_round_trip(struct connection connection);

/* Returns the common name in the peer's certificate, until the next call. */
const char *get_peer_common_name(st_stream_t stream);

#endif
