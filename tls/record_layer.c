/*
 * The stream transport for TLS: it moves records between OpenSSL and the socket through a BIO.
 *
 * The BIO appends every write to `ciphertext_buffer`. So no SSL_write() is incomplete when a reader
 * calls OpenSSL, and a flight or a batch of records needs one send(). The BIO reports EAGAIN, EOF
 * and socket errors all as "retry", so that OpenSSL can still use one direction after the other has
 * ended.
 *
 * Nothing here switches, so only one green thread at a time uses OpenSSL's error queue, which
 * belongs to the OS thread.
 */
#include "record_layer.h"

#include "context_loader.h"
#include "core/runtime.h"
#include "net/net_internal.h"

#include <openssl/err.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

constexpr size_t MAX_RECORD_SIZE = SSL3_RT_MAX_PLAIN_LENGTH;

/* The plaintext that one write encrypts, which bounds the memory held for a slow peer. */
constexpr size_t BATCH_SIZE = ST__BULK_SIZE;

/* Exceeded only if the peer triggers replies, such as key updates, and does not read them. */
constexpr size_t MAX_CIPHERTEXT_SIZE = 4 * BATCH_SIZE;

/* For each OpenSSL call, so that a peer that sends only empty records cannot block the VP. */
constexpr int MAX_RECV_COUNT = 4;

/* The st__tls_error.error of an input that has ended with close_notify. */
constexpr int CLEAN_EOF = -1;

/*
 * OpenSSL processes all the input that it has read ahead without returning, if that yields no data.
 * One recv can hold 2,400 key updates, so it is given a bounded number of records at a time.
 */
constexpr int BULK_RECORD_COUNT = 16;

/* A read of less than this size and at most this many records bypasses the gate. */
constexpr size_t SHORT_READ_SIZE = 4096;
constexpr int SHORT_RECORD_COUNT = 2;

/* ---- EOF and errors ---- */

static void set_direction_error(struct st__tls_error *direction_error, int error,
                                const char *message)
{
    if (!direction_error->error)
        *direction_error = (struct st__tls_error){error, message};
}

void st__tls_set_error(struct st__tls *tls, int error, const char *message)
{
    set_direction_error(&tls->in, error, message);
    set_direction_error(&tls->out, error, message);
}

ST__SLOW static int report_error(const struct st__tls *tls,
                                 const struct st__tls_error *direction_error)
{
    if (direction_error->error == CLEAN_EOF)
        return 0;
    if (!direction_error->message)
        return st__fail(direction_error->error);
    if (direction_error->error != EKEYREJECTED)
        return st__fail_with_message(direction_error->error, "TLS: %s", direction_error->message);
    if (SSL_get_shutdown(tls->ssl) & SSL_RECEIVED_SHUTDOWN)
        return st__fail_with_message(direction_error->error,
                                     "the peer rejected the local certificate: %s",
                                     direction_error->message);
    return st__fail_with_message(direction_error->error, "certificate verification failed: %s",
                                 direction_error->message);
}

static void restore_error_message(const struct st__transport *transport,
                                  enum st__direction direction)
{
    const struct st__tls *const tls = (const struct st__tls *)transport;
    const struct st__tls_error *const direction_error =
        direction == ST__INPUT ? &tls->in : &tls->out;

    if (direction_error->error == errno)
        report_error(tls, direction_error);
}

static bool is_certificate_error(unsigned long code)
{
    switch (ERR_GET_LIB(code) == ERR_LIB_SSL ? ERR_GET_REASON(code) : 0) {
    case SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_REVOKED:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_UNKNOWN:
    case SSL_R_SSLV3_ALERT_UNSUPPORTED_CERTIFICATE:
    case SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED:
    case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
        return true;
    default:
        return false;
    }
}

/* A verification callback can fail without setting an error code. */
static const char *get_verify_error_text(const SSL *ssl)
{
    const long code = SSL_get_verify_result(ssl);

    return X509_verify_cert_error_string(code == X509_V_OK ? X509_V_ERR_APPLICATION_VERIFICATION
                                                           : code);
}

/*
 * Empties the error queue, and returns libssl's oldest error, or else the newest of any library.
 * libssl's later errors are generic, such as "record layer failure".
 */
static unsigned long take_protocol_error(void)
{
    unsigned long result = 0;

    for (unsigned long code; (code = ERR_get_error());)
        if (ERR_GET_LIB(result) != ERR_LIB_SSL)
            result = code;
    return result;
}

/* After this, OpenSSL allows no more I/O. */
ST__SLOW static void save_fatal_error(struct st__tls *tls)
{
    const unsigned long code = take_protocol_error();
    const int reason = ERR_GET_LIB(code) == ERR_LIB_SSL ? ERR_GET_REASON(code) : 0;

    if (reason == SSL_R_CERTIFICATE_VERIFY_FAILED)
        st__tls_set_error(tls, EKEYREJECTED, get_verify_error_text(tls->ssl));
    else if (reason == SSL_R_WRONG_VERSION_NUMBER || reason == SSL_R_HTTP_REQUEST)
        st__tls_set_error(tls, EPROTO, "the peer's data is not TLS");
    else if (ERR_GET_REASON(code) == ERR_R_MALLOC_FAILURE)
        st__tls_set_error(tls, ENOMEM, nullptr);
    else
        st__tls_set_error(tls, is_certificate_error(code) ? EKEYREJECTED : EPROTO,
                          st__tls_get_error_text(code));
}

/* The queue is almost always empty, and ERR_peek_error() is much cheaper than clearing it. */
static inline void clear_error_queue(void)
{
    if (ST__UNLIKELY(ERR_peek_error()))
        ERR_clear_error();
}

/* Records the error for the failed call's `result`, unless it is SSL_ERROR_WANT_READ. */
static void handle_ssl_result(struct st__tls *tls, int result)
{
    const int ssl_error = SSL_get_error(tls->ssl, result);

    if (ssl_error == SSL_ERROR_ZERO_RETURN && SSL_is_init_finished(tls->ssl))
        set_direction_error(&tls->in, CLEAN_EOF, nullptr);
    else if (ssl_error == SSL_ERROR_ZERO_RETURN)
        st__tls_set_error(tls, ECONNRESET, "the peer closed the connection during the handshake");
    else if (ssl_error == SSL_ERROR_WANT_X509_LOOKUP ||
             ssl_error == SSL_ERROR_WANT_CLIENT_HELLO_CB ||
             ssl_error == SSL_ERROR_WANT_RETRY_VERIFY)
        st__tls_set_error(tls, EPROTO,
                          "a callback suspended the handshake, which is not supported");
    else if (ssl_error != SSL_ERROR_WANT_READ)
        save_fatal_error(tls);
}

static int fail_with_eagain(struct st__tls *tls, short events)
{
    tls->transport.retry_events = events;
    return st__fail(EAGAIN);
}

/* ---- Calls that a callback ends by a C++ exception or st_thread_exit() ---- */

/* Covers one call of the transport, in which OpenSSL may run the program's callbacks. */
struct call_guard {
    struct st__cleanup cleanup;
    struct st__tls *tls;  /* nullptr once the call has returned */
    int owned_directions; /* POLLIN and POLLOUT: the sides that the caller has made busy */
    struct st__buffer coalescing_buffer; /* encrypt_coalesced_record()'s plaintext */
};

/* OpenSSL's state is undefined now, so the stream is aborted, and left ready to be closed. */
ST__SLOW static void abort_call(struct st__cleanup *cleanup)
{
    struct call_guard *const guard = ST__CONTAINER_OF(cleanup, struct call_guard, cleanup);
    st_stream_t stream = guard->tls->stream;

    ERR_clear_error();
    st__buffer_release(&guard->coalescing_buffer);
    st__tls_set_error(guard->tls, ECONNABORTED, nullptr);
    st_stream_abort(stream);
    if (guard->owned_directions & POLLIN)
        stream->in.is_busy = false;
    if (guard->owned_directions & POLLOUT)
        stream->out.is_busy = false;
}

static inline void begin_call(struct call_guard *guard)
{
    st__push_thread_cleanup(&guard->cleanup, abort_call);
}

/* Marks the call as having returned, and passes `result` on. */
static inline ssize_t finish_call(struct call_guard *guard, ssize_t result)
{
    guard->tls = nullptr;
    return result;
}

static inline void release_call_guard(struct call_guard *guard)
{
    st__remove_thread_cleanup(&guard->cleanup);
    if (ST__UNLIKELY(guard->tls))
        abort_call(&guard->cleanup);
}

/* ---- The BIO ---- */

static int append_bytes(struct st__buffer *buffer, const void *bytes, size_t size)
{
    if (st__buffer_reserve(buffer, size) < 0)
        return -1;
    memcpy(buffer->data + buffer->end, bytes, size);
    buffer->end += size;
    return 0;
}

/* Returns how many of the `size` bytes OpenSSL may have now. Starts timing if that is bulk work. */
static size_t limit_input(struct st__tls *tls, const char *bytes, size_t size)
{
    const bool is_short = tls->read_mode == ST__TLS_SHORT_READ;
    const int max_count = is_short ? SHORT_RECORD_COUNT : BULK_RECORD_COUNT;
    int record_count;
    const size_t allowed_size =
        st__tls_scan_records(&tls->scanner, bytes, size, max_count, &record_count);

    if (tls->read_mode != ST__TLS_UNTIL_MESSAGE_END &&
        (size >= SHORT_READ_SIZE || allowed_size < size || record_count > SHORT_RECORD_COUNT)) {
        tls->is_limit_reached = is_short || allowed_size < size;
        if (!tls->bulk_start_time)
            tls->bulk_start_time = st__gate_begin_step();
    }
    return allowed_size;
}

static size_t read_pending_input(struct st__tls *tls, char *buf, size_t size)
{
    const char *const bytes = tls->pending_input.data + tls->pending_input.start;

    size = limit_input(tls, bytes, st__min(size, st__buffer_get_size(&tls->pending_input)));
    memcpy(buf, bytes, size);
    st__buffer_drop(&tls->pending_input, size);

    /* A read that is repeated without a wait makes no recv, so the repetition is bounded. */
    if (tls->read_mode != ST__TLS_UNTIL_MESSAGE_END)
        tls->remaining_recv_count = 0;
    return size;
}

static size_t receive_from_socket(struct st__tls *tls, char *buf, size_t size)
{
    const ssize_t read_size = st__libc.recv(tls->fd->osfd, buf, size, MSG_DONTWAIT);

    tls->is_socket_drained = read_size < (ssize_t)size;
    tls->remaining_recv_count = tls->is_socket_drained ? 0 : tls->remaining_recv_count - 1;
    if (read_size == 0 && (SSL_get_options(tls->ssl) & SSL_OP_IGNORE_UNEXPECTED_EOF) &&
        SSL_is_init_finished(tls->ssl))
        set_direction_error(&tls->in, CLEAN_EOF, nullptr);
    else if (read_size == 0)
        set_direction_error(&tls->in, ECONNRESET, "unexpected EOF without close_notify");
    else if (read_size < 0 && errno != EAGAIN)
        set_direction_error(&tls->in, errno, nullptr);
    return read_size < 0 ? 0 : (size_t)read_size;
}

/* Receives into `buf`, and moves what exceeds the limits to `pending_input`, which is empty. */
static size_t receive_within_limits(struct st__tls *tls, char *buf, size_t size)
{
    const size_t received_size = receive_from_socket(tls, buf, size);
    const size_t allowed_size = limit_input(tls, buf, received_size);

    if (ST__UNLIKELY(allowed_size < received_size) &&
        append_bytes(&tls->pending_input, buf + allowed_size, received_size - allowed_size) < 0)
        set_direction_error(&tls->in, ENOMEM, nullptr);
    return allowed_size;
}

static int read_bio(BIO *bio, char *buf, size_t size, size_t *read_size)
{
    struct st__tls *const tls = BIO_get_data(bio);

    if (tls->read_mode == ST__TLS_SHORT_READ)
        size = st__min(size, SHORT_READ_SIZE);
    if (ST__UNLIKELY(tls->is_limit_reached))
        *read_size = 0;
    else if (ST__UNLIKELY(tls->pending_input.data))
        *read_size = read_pending_input(tls, buf, size);
    else
        *read_size = tls->remaining_recv_count > 0 && !tls->in.error
                         ? receive_within_limits(tls, buf, size)
                         : 0;
    BIO_clear_retry_flags(bio);
    if (*read_size == 0)
        BIO_set_retry_read(bio);
    return *read_size > 0;
}

static int write_bio(BIO *bio, const char *bytes, size_t size, size_t *written_size)
{
    struct st__tls *const tls = BIO_get_data(bio);
    const bool is_over_limit = st__buffer_get_size(&tls->ciphertext_buffer) > MAX_CIPHERTEXT_SIZE;

    BIO_clear_retry_flags(bio);
    if (is_over_limit || append_bytes(&tls->ciphertext_buffer, bytes, size) < 0) {
        st__tls_set_error(tls, is_over_limit ? ENOBUFS : ENOMEM, nullptr);
        return 0;
    }
    *written_size = size;
    return 1;
}

static long control_bio(BIO *, int command, long, void *)
{
    return command == BIO_CTRL_FLUSH;
}

static BIO_METHOD *bio_method;

static void create_bio_method(void)
{
    if ((bio_method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "st_stream"))) {
        BIO_meth_set_read_ex(bio_method, read_bio);
        BIO_meth_set_write_ex(bio_method, write_bio);
        BIO_meth_set_ctrl(bio_method, control_bio);
    }
}

/*
 * SSL_MODE_RELEASE_BUFFERS misses the buffers that handshake messages and alerts use. Before
 * 3.0.14, freeing them is safe only between records, which is the state "RH".
 */
static void free_idle_buffers(SSL *ssl)
{
    if (!SSL_has_pending(ssl) && strcmp(SSL_rstate_string(ssl), "RH") == 0)
        SSL_free_buffers(ssl);
}

/* ---- Output ---- */

/* Returns 0 once all of `ciphertext_buffer` has been sent. */
static int send_ciphertext(struct st__tls *tls)
{
    struct st__buffer *const ciphertext_buffer = &tls->ciphertext_buffer;

    while (st__buffer_get_size(ciphertext_buffer)) {
        const ssize_t sent_size =
            st__libc.send(tls->fd->osfd, ciphertext_buffer->data + ciphertext_buffer->start,
                          st__buffer_get_size(ciphertext_buffer), MSG_DONTWAIT | MSG_NOSIGNAL);

        if (sent_size >= 0) {
            st__buffer_drop(ciphertext_buffer, (size_t)sent_size);
        } else if (errno == EAGAIN) {
            return fail_with_eagain(tls, POLLOUT);
        } else {
            set_direction_error(&tls->out, errno, nullptr);
            st__buffer_release(ciphertext_buffer);
        }
    }
    return ST__UNLIKELY(tls->out.error) ? report_error(tls, &tls->out) : 0;
}

/*
 * OpenSSL cannot write while it holds a partial handshake message, such as a ticket that spans
 * records. The writer reads exactly the rest: a parked reader would not be woken for later data.
 */
ST__SLOW static int finish_handshake_message(struct st__tls *tls)
{
    tls->remaining_recv_count = MAX_RECV_COUNT;
    SSL_set_read_ahead(tls->ssl, 0);
    clear_error_queue();

    const int result = SSL_do_handshake(tls->ssl);

    if (result <= 0)
        handle_ssl_result(tls, result);
    clear_error_queue();
    SSL_set_read_ahead(tls->ssl, 1);
    tls->is_writer_waiting_for_input = result <= 0;
    if (result > 0)
        return 0;
    if (!tls->in.error)
        return fail_with_eagain(tls, POLLIN);
    set_direction_error(&tls->out, EPIPE, nullptr);
    return report_error(tls, &tls->out);
}

static inline int check_output(struct st__tls *tls)
{
    if (ST__UNLIKELY(tls->out.error))
        return report_error(tls, &tls->out);
    return ST__UNLIKELY(SSL_in_init(tls->ssl)) ? finish_handshake_message(tls) : 0;
}

static void encrypt_record(struct st__tls *tls, const void *bytes, size_t size)
{
    /* A full record usually starts a batch. If this fails, write_bio() grows the buffer. */
    if (size == MAX_RECORD_SIZE && !tls->ciphertext_buffer.data)
        st__buffer_reserve(&tls->ciphertext_buffer, BATCH_SIZE + ST__BULK_MARGIN);
    if (SSL_write(tls->ssl, bytes, (int)size) > 0)
        tls->pending_plaintext_size += size;
    else
        save_fatal_error(tls);
}

/* A record's overhead equals 1 to 2 KB of data, so small iovecs are coalesced into one. */
static void encrypt_coalesced_record(struct st__tls *tls, struct st__iovec_cursor *rest,
                                     struct st__buffer *coalescing_buffer)
{
    if (st__buffer_reserve(coalescing_buffer, MAX_RECORD_SIZE) < 0) {
        set_direction_error(&tls->out, ENOMEM, nullptr);
        return;
    }
    while (rest->count > 0 && coalescing_buffer->end < MAX_RECORD_SIZE) {
        const struct iovec first = st__iovec_get_first(rest);
        const size_t size = first.iov_len < MAX_RECORD_SIZE - coalescing_buffer->end
                                ? first.iov_len
                                : MAX_RECORD_SIZE - coalescing_buffer->end;

        memcpy(coalescing_buffer->data + coalescing_buffer->end, first.iov_base, size);
        coalescing_buffer->end += size;
        st__iovec_advance(rest, size);
    }
    encrypt_record(tls, coalescing_buffer->data, coalescing_buffer->end);
    st__buffer_release(coalescing_buffer);
}

/*
 * Session tickets are sent with the first data. Alone they would cost a send(), and a client that
 * only writes would close with them unread, which resets the connection and loses its unsent data.
 */
static void encrypt_batch(struct st__tls *tls, struct st__iovec_cursor rest,
                          struct st__buffer *coalescing_buffer)
{
    const bool has_handshake_message =
        tls->ticket_count > 0 || SSL_get_key_update_type(tls->ssl) != SSL_KEY_UPDATE_NONE;

    clear_error_queue();
    for (; ST__UNLIKELY(tls->ticket_count > 0); tls->ticket_count--)
        SSL_new_session_ticket(tls->ssl);
    while (rest.count > 0 && tls->pending_plaintext_size < BATCH_SIZE && !tls->out.error) {
        const struct iovec first = st__iovec_get_first(&rest);
        const size_t size = first.iov_len < MAX_RECORD_SIZE ? first.iov_len : MAX_RECORD_SIZE;

        if (size < MAX_RECORD_SIZE && rest.count > 1) {
            encrypt_coalesced_record(tls, &rest, coalescing_buffer);
        } else {
            encrypt_record(tls, first.iov_base, size);
            st__iovec_advance(&rest, size);
        }
    }
    if (ST__UNLIKELY(has_handshake_message || tls->out.error)) {
        clear_error_queue();
        free_idle_buffers(tls->ssl);
    }
}

/* Plaintext counts as written once its records are sent. Until then the caller retries with it. */
static ssize_t write_records(struct st__tls *tls, const struct iovec *iov, int count,
                             struct st__buffer *coalescing_buffer)
{
    if (tls->pending_plaintext_size == 0) {
        if (check_output(tls) < 0)
            return -1;
        encrypt_batch(tls, st__iovec_begin(iov, count), coalescing_buffer);
    }
    if (send_ciphertext(tls) < 0)
        return -1;

    const size_t written = tls->pending_plaintext_size;

    tls->pending_plaintext_size = 0;
    return (ssize_t)written;
}

static int send_close_notify(struct st__tls *tls)
{
    if (!(SSL_get_shutdown(tls->ssl) & SSL_SENT_SHUTDOWN)) {
        if (check_output(tls) < 0)
            return -1;
        clear_error_queue();
        if (SSL_shutdown(tls->ssl) < 0)
            save_fatal_error(tls);
        clear_error_queue();
        free_idle_buffers(tls->ssl);
    }
    return send_ciphertext(tls);
}

/* ---- Input ---- */

/* Decrypts until `buf` is full or OpenSSL has no buffered record. Returns the byte count. */
static size_t decrypt_records(struct st__tls *tls, char *buf, size_t size)
{
    size_t total_size = 0, read_size;

    clear_error_queue();
    do {
        if (!SSL_read_ex(tls->ssl, buf + total_size, size - total_size, &read_size)) {
            handle_ssl_result(tls, 0);
            break;
        }
        total_size += read_size;
        tls->remaining_recv_count = 0;
    } while (total_size < size && SSL_has_pending(tls->ssl));
    clear_error_queue();
    return total_size;
}

static ssize_t read_records(struct st__tls *tls, void *buf, size_t size)
{
    const size_t unsent_size = st__buffer_get_size(&tls->ciphertext_buffer);

    if (ST__UNLIKELY(tls->in.error))
        return report_error(tls, &tls->in);

    /* Input that a writer waits for stays in the socket, so that the poller wakes both threads. */
    tls->remaining_recv_count =
        tls->is_writer_waiting_for_input && SSL_in_init(tls->ssl) ? 0 : MAX_RECV_COUNT;
    tls->is_writer_waiting_for_input = false;

    tls->read_mode = tls->transport.has_input_backlog || st__gate_is_open(ST__WORK_BULK)
                         ? ST__TLS_BULK_READ
                         : ST__TLS_SHORT_READ;

    const size_t total_size = decrypt_records(tls, buf, size);
    const bool has_more_input =
        tls->pending_input.data ||
        (tls->read_mode == ST__TLS_SHORT_READ && tls->is_limit_reached && !tls->is_socket_drained);

    tls->transport.has_input_backlog =
        tls->bulk_start_time && (tls->pending_input.data || !tls->is_socket_drained);
    if (tls->bulk_start_time)
        st__gate_end_step(ST__WORK_BULK, tls->bulk_start_time);
    tls->bulk_start_time = 0;
    tls->is_limit_reached = false;
    tls->read_mode = ST__TLS_UNTIL_MESSAGE_END;

    /* The read produced an alert. If the socket is full, the next write sends it. */
    if (ST__UNLIKELY(st__buffer_get_size(&tls->ciphertext_buffer) > unsent_size))
        send_ciphertext(tls);
    free_idle_buffers(tls->ssl);
    tls->fd->is_drained = total_size > 0 && tls->is_socket_drained && !tls->in.error &&
                          !tls->pending_input.data && !SSL_has_pending(tls->ssl);
    if (total_size > 0)
        return (ssize_t)total_size;
    return tls->in.error ? report_error(tls, &tls->in)
                         : fail_with_eagain(tls, has_more_input ? 0 : POLLIN);
}

/* ---- The handshake and the transport's operations ---- */

static int advance_handshake(struct st__tls *tls)
{
    if (!tls->in.error && !SSL_is_init_finished(tls->ssl)) {
        clear_error_queue();

        const int result = SSL_do_handshake(tls->ssl);

        if (result <= 0)
            handle_ssl_result(tls, result);
        clear_error_queue();
    }
    tls->remaining_recv_count = MAX_RECV_COUNT;

    const int sent = send_ciphertext(tls);

    if (tls->in.error)
        return report_error(tls, &tls->in);
    if (sent < 0)
        return -1;
    if (!SSL_is_init_finished(tls->ssl))
        return fail_with_eagain(tls, POLLIN);
    free_idle_buffers(tls->ssl);
    return 0;
}

int st__tls_step_handshake(struct st__tls *tls)
{
    [[gnu::cleanup(release_call_guard)]] struct call_guard guard = {.tls = tls};

    begin_call(&guard);
    return (int)finish_call(&guard, advance_handshake(tls));
}

static ssize_t read_transport(struct st__transport *transport, void *buf, size_t size)
{
    struct st__tls *const tls = (struct st__tls *)transport;
    [[gnu::cleanup(release_call_guard)]] struct call_guard guard = {.tls = tls,
                                                                    .owned_directions = POLLIN};

    begin_call(&guard);
    return finish_call(&guard, read_records(tls, buf, size));
}

/* While the output is not busy, the caller is a flush: by the reader, unless that is parked. */
static ssize_t write_transport(struct st__transport *transport, const struct iovec *iov, int count)
{
    struct st__tls *const tls = (struct st__tls *)transport;
    const struct st_stream *const stream = tls->stream;
    [[gnu::cleanup(release_call_guard)]] struct call_guard guard = {
        .tls = tls,
        .owned_directions = stream->out.is_busy ? POLLOUT
                            : stream->in.waiter ? 0
                                                : POLLIN};

    begin_call(&guard);
    return finish_call(&guard, write_records(tls, iov, count, &guard.coalescing_buffer));
}

/* st_stream_close() makes both sides busy. st_stream_shutdown() can have a reader beside it. */
static int shut_down_transport(struct st__transport *transport)
{
    struct st__tls *const tls = (struct st__tls *)transport;
    [[gnu::cleanup(release_call_guard)]] struct call_guard guard = {
        .tls = tls, .owned_directions = tls->stream->in.waiter ? POLLOUT : POLLIN | POLLOUT};

    begin_call(&guard);
    return (int)finish_call(&guard, send_close_notify(tls));
}

static void destroy_transport(struct st__transport *transport)
{
    struct st__tls *const tls = (struct st__tls *)transport;

    SSL_free(tls->ssl);
    st__buffer_release(&tls->pending_input);
    st__buffer_release(&tls->ciphertext_buffer);
    free(tls->protocol);
    free(tls->server_name);
    free(tls);
}

struct st__tls *st__tls_new(SSL_CTX *ssl_context, st_stream_t stream, const char *pending_input,
                            size_t size)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct st__tls *const tls = calloc(1, sizeof *tls);

    if (!tls)
        return nullptr;
    pthread_once(&once, create_bio_method);
    tls->transport = (struct st__transport){.read = read_transport,
                                            .write = write_transport,
                                            .shutdown = shut_down_transport,
                                            .restore_error_message = restore_error_message,
                                            .destroy = destroy_transport};
    tls->stream = stream;
    tls->fd = stream->fd;
    tls->ssl = SSL_new(ssl_context);

    BIO *const bio = tls->ssl && bio_method ? BIO_new(bio_method) : nullptr;

    clear_error_queue();
    if (!bio || (size > 0 && append_bytes(&tls->pending_input, pending_input, size) < 0)) {
        BIO_free(bio);
        destroy_transport(&tls->transport);
        return st__fail_null(ENOMEM);
    }

    /* These modes change what SSL_read() and SSL_write() return, so `configure` cannot choose. */
    SSL_set_mode(tls->ssl, SSL_MODE_AUTO_RETRY);
    SSL_clear_mode(tls->ssl, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ASYNC);
    BIO_set_data(bio, tls);
    SSL_set_bio(tls->ssl, bio, bio);
    return tls;
}
