/* A TLS connection, as the transport of a stream. */
#ifndef ST_RECORD_LAYER_H
#define ST_RECORD_LAYER_H

#include "net/net_internal.h"
#include "record_scanner.h"

#include <openssl/ssl.h>

/* The EOF or error that ended one direction. Every later call in that direction reports it. */
struct st__tls_error {
    int error;           /* 0 while it is open */
    const char *message; /* a static string, or nullptr to use strerror(error) */
};

/* How much input one call of OpenSSL may process. */
enum st__tls_read_mode {
    ST__TLS_UNTIL_MESSAGE_END, /* a handshake, or a writer that completes a message */
    ST__TLS_BULK_READ,         /* the gate is open, or has admitted this read */
    ST__TLS_SHORT_READ,        /* the gate is closed: a request passes, and a flood is queued */
};

struct st__tls {
    struct st__transport transport;
    SSL *ssl;
    st_stream_t stream;
    st_netfd_t fd;

    struct st__buffer
        pending_input; /* input from before the handshake, or beyond a read's limits */
    struct st__buffer ciphertext_buffer; /* encrypted records that are not yet sent */
    size_t pending_plaintext_size;       /* the plaintext bytes in those records */
    struct st__tls_error in, out;
    size_t ticket_count; /* session tickets to send with the first data that is written */

    int remaining_recv_count; /* for the current OpenSSL call */
    bool is_socket_drained;   /* the last recv() was short */
    bool is_writer_waiting_for_input;

    struct st__tls_record_scanner scanner; /* of the input that OpenSSL has been given */
    enum st__tls_read_mode read_mode;
    bool is_limit_reached;      /* OpenSSL gets no more input in this read */
    st_utime_t bulk_start_time; /* when this read turned out to be bulk work, or 0 */

    char *protocol, *server_name; /* nullptr for none */
};

/* Returns a transport whose input starts with `size` bytes at `pending_input`, or nullptr. */
struct st__tls *st__tls_new(SSL_CTX *ssl_context, st_stream_t stream, const char *pending_input,
                            size_t size);

/* Advances the handshake without blocking. Fails with EAGAIN until it is complete. */
int st__tls_step_handshake(struct st__tls *tls);

/* Fails every later call with `error`, in each direction that has not already ended. */
void st__tls_set_error(struct st__tls *tls, int error, const char *message);

#endif
