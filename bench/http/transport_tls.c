/* The load generator's TLS 1.3 transport, with a full handshake for each connection. */
#include "../bench.h"
#include "transport.h"

#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <unistd.h>

/* Fixes the cipher suite and groups to those of browsers, so that every server does equal work. */
static SSL_CTX *new_context(void)
{
    SSL_CTX *const context = SSL_CTX_new(TLS_client_method());

    REQUIRE(context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
            SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
            SSL_CTX_set1_groups_list(context, "X25519:P-256"));
    return context;
}

void open_transport(struct transport *transport)
{
    static SSL_CTX *context;

    context = context ? context : new_context();
    REQUIRE(setsockopt(transport->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    REQUIRE((transport->session = SSL_new(context)) &&
            SSL_set_fd(transport->session, transport->fd));
    REQUIRE(SSL_connect(transport->session) == 1);
}

void close_transport(struct transport *transport)
{
    SSL_free(transport->session);
    close(transport->fd);
}

ssize_t send_bytes(const struct transport *transport, const void *data, size_t size)
{
    return SSL_write(transport->session, data, (int)size);
}

/* Without read-ahead, OpenSSL reads one record, so epoll still reports the remaining input. */
ssize_t receive_bytes(const struct transport *transport, void *data, size_t size)
{
    return SSL_read(transport->session, data, (int)size);
}
