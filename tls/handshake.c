/* The TLS handshake, which runs on the caller's thread, and the accessors for its results. */
#include "context_loader.h"
#include "core/runtime.h"
#include "flow/flow_internal.h"
#include "name_parser.h"
#include "net/net_internal.h"
#include "record_layer.h"

#include <openssl/err.h>
#include <string.h>

/* A handshake takes about four steps. One that a peer prolongs loses its priority at the gate. */
constexpr int MAX_PRIORITY_STEP_COUNT = 16;

/* ---- Attaching the transport ---- */

static int check_handshake_arguments(st_stream_t stream, st_tls_t context, enum st_tls_role role)
{
    if (!st_stream_netfd(stream))
        return -1;
    if (!context)
        return st__fail(EINVAL);
    if (st__tls_get_role(context) != role)
        return st__fail_with_message(EINVAL, "the TLS context has role %s",
                                     role == ST_TLS_CLIENT ? "ST_TLS_SERVER" : "ST_TLS_CLIENT");

    /* OpenSSL's stack depth depends on the peer's input, so the size is checked in advance. */
    if (st__get_current_stack_size() < ST_TLS_STACK_SIZE)
        return st__fail_with_message(EINVAL,
                                     "thread stack_size %zu is less than ST_TLS_STACK_SIZE (%d)",
                                     st__get_current_stack_size(), ST_TLS_STACK_SIZE);
    if (st__stream_get_transport(stream))
        return st__fail(EALREADY);
    return st_stream_netfd(stream)->kind == ST__STREAM_SOCKET ? 0 : st__fail(ENOTSOCK);
}

/* Keeps the SSL_CTX alive during a wait, in which the st_tls_t or the VP can be destroyed. */
struct context_reference {
    struct st__cleanup cleanup;
    SSL_CTX *ssl_context;
};

static void free_context_reference(struct st__cleanup *cleanup)
{
    ST__PRESERVE_ERRNO
        SSL_CTX_free(ST__CONTAINER_OF(cleanup, struct context_reference, cleanup)->ssl_context);
}

static void release_context_reference(struct context_reference *context_reference)
{
    st__remove_thread_cleanup(&context_reference->cleanup);
    free_context_reference(&context_reference->cleanup);
}

/* Creates the TLS transport, moves the buffered input into it, and attaches it to `stream`. */
static struct st__tls *create_transport(st_stream_t stream, SSL_CTX *ssl_context)
{
    const char *data;
    const ssize_t size = st_stream_peek(stream, &data, 0, ST_UTIME_NO_WAIT);

    if (size < 0)
        return nullptr;

    const st_utime_t start_time = st__gate_begin_step();
    struct st__tls *const tls = st__tls_new(ssl_context, stream, data, (size_t)size);

    st__gate_end_step(ST__WORK_NEW, start_time);
    if (!tls || (st_stream_consume(stream, (size_t)size) == 0 &&
                 st__stream_attach(stream, &tls->transport) == 0))
        return tls;
    ST__PRESERVE_ERRNO
        tls->transport.destroy(&tls->transport);
    return st__fail_null(errno);
}

/*
 * A server waits for the client's first byte before it allocates OpenSSL's state. Unless a request
 * came before it, as in STARTTLS, a drain bounds that wait as it does the wait for a first request.
 */
static int wait_for_peer(st_stream_t stream, bool is_server, st_utime_t timeout)
{
    if (!is_server || stream->server.has_request)
        return st_stream_peek(stream, &(const char *){}, is_server, timeout) < 0 ? -1 : 0;

    const int result = st_await_request(stream, timeout);

    if (result == 0 && !stream->in.is_shut_down)
        return st__fail_with_message(
            ECONNABORTED, "TLS: the server is draining, and no ClientHello was received");
    return result < 0 ? -1 : 0;
}

/*
 * Returns the new transport of `stream`, once the CPU gate has admitted the first handshake step.
 * Any failure but EBUSY aborts the stream, so that a caller that ignores it cannot send plaintext.
 */
static struct st__tls *start_transport(st_stream_t stream, st_tls_t context, st_utime_t deadline)
{
    const bool is_server = st__tls_get_role(context) == ST_TLS_SERVER;
    [[gnu::cleanup(release_context_reference)]] struct context_reference context_reference = {
        .ssl_context = st__tls_acquire_ssl_context(context)};
    struct st__tls *tls = nullptr;

    st__push_thread_cleanup(&context_reference.cleanup, free_context_reference);
    if (st_stream_flush(stream, st__get_remaining_time(deadline)) == 0 &&
        wait_for_peer(stream, is_server, st__get_remaining_time(deadline)) == 0 &&
        st__stream_wait_at_gate(stream, ST__INPUT, ST__WORK_NEW,
                                st__get_remaining_time(deadline)) == 0)
        tls = create_transport(stream, context_reference.ssl_context);
    if (!tls && errno != EBUSY)
        st_stream_abort(stream);
    return tls;
}

/* Sets the identity to verify, and SNI for a DNS name. RFC 6066 forbids IP addresses in SNI. */
static bool set_expected_host(SSL *ssl, enum st__host_kind kind, const char *host)
{
    X509_VERIFY_PARAM *const verify_params = SSL_get0_param(ssl);

    if (kind == ST__HOST_IP_ADDRESS)
        return X509_VERIFY_PARAM_set1_ip_asc(verify_params, host);
    return kind == ST__HOST_INVALID || (X509_VERIFY_PARAM_set1_host(verify_params, host, 0) &&
                                        SSL_set_tlsext_host_name(ssl, host));
}

/* ---- The handshake ---- */

static int save_negotiated_parameters(struct st__tls *tls)
{
    const char *const name = SSL_get_servername(tls->ssl, TLSEXT_NAMETYPE_host_name);
    const unsigned char *protocol;
    unsigned length;
    char host[ST__HOST_SIZE];

    SSL_get0_alpn_selected(tls->ssl, &protocol, &length);
    if (length > 0 && !(tls->protocol = strndup((const char *)protocol, length)))
        return -1;
    if (name && st__normalize_host(host, name, strlen(name)) && !(tls->server_name = strdup(host)))
        return -1;
    return 0;
}

static int run_handshake_step(struct st__tls *tls, enum st__work_class work_class)
{
    const st_utime_t start_time = st__gate_begin_step();
    const int result = st__tls_step_handshake(tls);

    st__gate_end_step(work_class, start_time);
    return result;
}

/* A handshake has started once it has written a flight, not when part of a ClientHello is read. */
static enum st__work_class get_work_class(const struct st__tls *tls, int step_count)
{
    return step_count < MAX_PRIORITY_STEP_COUNT && BIO_number_written(SSL_get_wbio(tls->ssl)) > 0
               ? ST__WORK_STARTED
               : ST__WORK_NEW;
}

static int run_handshake_steps(struct st__tls *tls, st_stream_t stream, st_utime_t deadline)
{
    enum st__work_class work_class = ST__WORK_NEW;

    for (int step_count = 0; run_handshake_step(tls, work_class) < 0;) {
        const short events = tls->transport.retry_events;
        const enum st__direction direction = events == POLLIN ? ST__INPUT : ST__OUTPUT;

        if (errno != EAGAIN)
            return -1;
        step_count += step_count < MAX_PRIORITY_STEP_COUNT;
        work_class = get_work_class(tls, step_count);
        if (st__stream_wait(stream, direction, events, st__get_remaining_time(deadline)) < 0 ||
            st__stream_wait_at_gate(stream, direction, work_class,
                                    st__get_remaining_time(deadline)) < 0)
            return -1;
    }
    return save_negotiated_parameters(tls);
}

static int run_handshake(struct st__tls *tls, st_stream_t stream, st_utime_t deadline)
{
    if (run_handshake_steps(tls, stream, deadline) == 0)
        return 0;
    st__tls_set_error(tls, ECONNABORTED, nullptr);
    return -1;
}

int st_tls_connect(st_stream_t stream, st_tls_t context, const char *name, st_utime_t timeout)
{
    char host[ST__HOST_SIZE];
    const enum st__host_kind kind = name ? st__parse_host(host, name) : ST__HOST_INVALID;

    if (check_handshake_arguments(stream, context, ST_TLS_CLIENT) < 0)
        return -1;
    if (name && kind == ST__HOST_INVALID)
        return st__fail_with_message(
            EINVAL, "TLS server name '%.300s' is not a valid host name or IP address", name);
    if (!name && st__tls_is_verification_enabled(context))
        return st__fail_with_message(EINVAL,
                                     "name is NULL, but certificate verification requires it");

    const st_utime_t deadline = st__get_deadline(timeout);
    struct st__tls *const tls = start_transport(stream, context, deadline);

    if (!tls)
        return -1;
    SSL_set_connect_state(tls->ssl);
    if (!set_expected_host(tls->ssl, kind, host)) {
        ERR_clear_error();
        st__tls_set_error(tls, ENOMEM, nullptr);
    }
    if (run_handshake(tls, stream, deadline) == 0)
        return 0;
    return name && errno == EKEYREJECTED
               ? st__fail_with_message(errno, "%s: %s", host, st_error_text())
               : -1;
}

/* A resumed session with a client certificate gets no new ticket, so it must be verified again. */
static bool should_issue_ticket(const SSL *ssl)
{
    /* With SSL_OP_NO_TICKET, a TLS 1.3 ticket is the key of an entry in the session cache. */
    const bool can_resume =
        !(SSL_get_options(ssl) & SSL_OP_NO_TICKET) ||
        (SSL_CTX_get_session_cache_mode(SSL_get_SSL_CTX(ssl)) & SSL_SESS_CACHE_SERVER);

    return SSL_version(ssl) >= TLS1_3_VERSION && can_resume &&
           !(SSL_session_reused(ssl) && SSL_get0_peer_certificate(ssl));
}

int st_tls_accept(st_stream_t stream, st_tls_t context, st_utime_t timeout)
{
    if (check_handshake_arguments(stream, context, ST_TLS_SERVER) < 0)
        return -1;

    const st_utime_t deadline = st__get_deadline(timeout);
    struct st__tls *const tls = start_transport(stream, context, deadline);

    if (!tls)
        return -1;

    const size_t ticket_count = SSL_get_num_tickets(tls->ssl);

    SSL_set_num_tickets(tls->ssl, 0); /* record_layer.c sends them with the first data */
    SSL_set_accept_state(tls->ssl);
    if (run_handshake(tls, stream, deadline) < 0)
        return -1;
    tls->ticket_count = should_issue_ticket(tls->ssl) ? ticket_count : 0;
    return 0;
}

/* ---- Negotiated parameters ---- */

static const struct st__tls *get_tls_transport(st_stream_t stream)
{
    if (!st_stream_netfd(stream))
        return nullptr;

    const struct st__transport *const transport = st__stream_get_transport(stream);

    return transport ? (const struct st__tls *)transport : st__fail_null(EINVAL);
}

const char *st_tls_protocol(st_stream_t stream)
{
    const struct st__tls *const tls = get_tls_transport(stream);

    if (!tls)
        return nullptr;
    return tls->protocol ? tls->protocol : "";
}

const char *st_tls_server_name(st_stream_t stream)
{
    const struct st__tls *const tls = get_tls_transport(stream);

    if (!tls)
        return nullptr;
    return tls->server_name ? tls->server_name : "";
}

SSL *st_tls_openssl(st_stream_t stream)
{
    const struct st__tls *const tls = get_tls_transport(stream);

    return tls ? tls->ssl : nullptr;
}
