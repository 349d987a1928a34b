/*
 * TLS 1.2 and 1.3 for the streams of st_net.h, on OpenSSL 3 or 4. Link with -lst-tls -lst.
 *
 * A handshake call converts a stream to TLS. It is then read, written, shut down and closed like
 * any other. The conventions at the top of st.h and st_net.h apply. These errors are added, with
 * details in st_error_text():
 *
 *     EKEYREJECTED   certificate verification failed, locally or at the peer
 *     EPROTO         any other TLS failure
 *     ECONNRESET     also for EOF without close_notify, which can be a truncation attack
 *
 * Every call ignores earlier entries in OpenSSL's error queue, and adds none.
 */
#ifndef ST_TLS_H
#define ST_TLS_H

#include "st_net.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct st_tls *st_tls_t;

/* OpenSSL's SSL and SSL_CTX. */
struct ssl_st;
struct ssl_ctx_st;

/* ---- Contexts: certificates and settings. Any number of VPs may share one. ---- */

enum st_tls_role { ST_TLS_CLIENT, ST_TLS_SERVER };

struct st_tls_certificate {
    const char *chain_file; /* PEM: the certificate, and then its intermediates */
    const char *key_file;   /* PEM, or NULL if the key is in `chain_file` too */
};

/* A server needs a certificate. Every other field may be 0. */
struct st_tls_options {
    /*
     * A server selects by SNI: an exact name, then a wildcard, then the first certificate. A client
     * has at most one, and sends it if the server requests it.
     */
    const struct st_tls_certificate *certificates;
    int certificate_count;

    /*
     * PEM: the trust anchors for the peer's chain. If it is NULL, a client uses the system's trust
     * store and a server requests no certificate. Otherwise a server requires one (mutual TLS).
     */
    const char *ca_file;

    /*
     * The ALPN protocols in order of preference, as in "h2,http/1.1". The server's order decides.
     * It rejects a client that offers only other protocols, and accepts one that offers none.
     */
    const char *protocols;

    /* Makes a client accept any certificate, which allows man-in-the-middle attacks. */
    int skip_verification;

    /*
     * Applies other OpenSSL settings, such as ciphers or a key's passphrase. Runs on the thread
     * pool at each load, before the certificates are read. Returns 0, or -1 to fail the load. It
     * must not throw or exit its thread. Callbacks that it installs must not switch threads.
     */
    int (*configure)(struct ssl_ctx_st *ssl_context, void *arg);
    void *arg;
};

/*
 * Copies `options`, which may be NULL, and loads their files on the thread pool of st_offload().
 * `timeout` bounds only the wait for the pool. Errors, with details in st_error_text(): those of
 * open(2); EINVAL, an option or a file's contents are invalid.
 */
st_tls_t st_tls_new(enum st_tls_role role, const struct st_tls_options *options,
                    st_utime_t timeout);

/*
 * Reloads the files as st_tls_new() does, for handshakes that start later. Existing streams are
 * unaffected. After a failure `context` is unchanged.
 */
int st_tls_reload(st_tls_t context, st_utime_t timeout);

/*
 * Frees `context`. Its streams remain usable, even during a handshake. Needs no VP.
 * Errors: EBUSY, a reload is in progress.
 */
int st_tls_destroy(st_tls_t context);

/*
 * ---- Handshakes ----
 *
 * Buffered output is first sent as plaintext, and buffered input becomes the start of the
 * handshake. `timeout` bounds the whole call, including time in the VP's handshake queue. Other
 * threads may only abort `stream` during the call. After a failure it is unusable, and must still
 * be closed.
 *
 * These errors leave it unchanged: EINVAL, `context` has the wrong role, `name` is invalid, or the
 * thread's stack is below ST_TLS_STACK_SIZE; EALREADY, `stream` already uses TLS; ENOTSOCK; EBUSY.
 */

/* The smallest stack for a thread that uses TLS. OpenSSL takes up to half of it. */
#define ST_TLS_STACK_SIZE 32768

/*
 * Runs the handshake as the client. `name` is the host name or IP address that the certificate must
 * match, and may be the address passed to st_dial(). It may be NULL only with `skip_verification`.
 * In TLS 1.3, the first read reports that the server rejected the client certificate.
 */
int st_tls_connect(st_stream_t stream, st_tls_t context, const char *name, st_utime_t timeout);

/*
 * Runs the handshake as the server. A drain bounds the wait for its first byte, as it does in
 * st_await_request(). Errors: ECONNABORTED, a drain has ended that wait.
 */
int st_tls_accept(st_stream_t stream, st_tls_t context, st_utime_t timeout);

/*
 * ---- Negotiated parameters ----
 *
 * Results are valid until `stream` is closed. Errors: EINVAL, `stream` does not use TLS.
 */

/* Returns the protocol that ALPN chose, or "". */
const char *st_tls_protocol(st_stream_t stream);

/* Returns the SNI host name, in lower case and without a trailing dot, or "". */
const char *st_tls_server_name(st_stream_t stream);

/* Returns the SSL object, for example to get the peer's certificate. Do no I/O with it. */
struct ssl_st *st_tls_openssl(st_stream_t stream);

#ifdef __cplusplus
}
#endif

#endif
