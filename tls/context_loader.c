/* Building an SSL_CTX from st_tls_options, and its SNI, ALPN and session ticket callbacks. */
#include "context_loader.h"

#include "certificate_table.h"
#include "name_parser.h"

#include <openssl/err.h>
#include <openssl/proverr.h>
#include <openssl/x509v3.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Below 64 KiB, the size at which glibc's free() consolidates and trims the heap. */
constexpr size_t READ_AHEAD_SIZE = 4 * SSL3_RT_MAX_PLAIN_LENGTH - 1024;

/* The data for SNI and ALPN. It is ex_data of the SSL_CTX, which outlives its connections. */
struct selection_data {
    struct st__certificate_table certificate_table;
    unsigned protocols_size;
    unsigned char protocols[]; /* in ALPN wire format */
};

static int selection_data_index;

static void free_selection_data(void *, void *pointer, CRYPTO_EX_DATA *, int, long, void *)
{
    struct selection_data *const selection_data = pointer;

    if (selection_data)
        st__certificate_table_free(&selection_data->certificate_table);
    free(selection_data);
}

/* OpenSSL's atexit handler is disabled: it would free state that other OS threads still use. */
static void init_openssl(void)
{
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
    selection_data_index =
        SSL_CTX_get_ex_new_index(0, nullptr, nullptr, nullptr, free_selection_data);
}

/* ---- Server handshake callbacks ---- */

/*
 * Presents the certificates for the name in SNI. Returns an SSL_TLSEXT_ERR_ code. The callback's
 * argument is left to the program, whose own callbacks may also have switched the SSL_CTX.
 */
static int select_certificate(SSL *ssl)
{
    const struct selection_data *const selection_data =
        SSL_CTX_get_ex_data(SSL_get_SSL_CTX(ssl), selection_data_index);
    const char *const name = SSL_get_servername(ssl, TLSEXT_NAMETYPE_host_name);
    char host[ST__HOST_SIZE];

    if (!name || !st__normalize_host(host, name, strlen(name)))
        return SSL_TLSEXT_ERR_NOACK;

    /* A certificate that the program's callback has set on the connection takes precedence. */
    if (!selection_data ||
        SSL_get_certificate(ssl) != SSL_CTX_get0_certificate(SSL_get_SSL_CTX(ssl)))
        return SSL_TLSEXT_ERR_OK;
    return st__certificate_table_select(&selection_data->certificate_table, ssl, host)
               ? SSL_TLSEXT_ERR_OK
               : SSL_TLSEXT_ERR_ALERT_FATAL;
}

/* Both callbacks select, so that `configure` can replace either and keep the selection by SNI. */
static int handle_server_name(SSL *ssl, int *alert, void *)
{
    *alert = SSL_AD_INTERNAL_ERROR;
    return select_certificate(ssl);
}

static int handle_certificate_lookup(SSL *ssl, void *)
{
    return select_certificate(ssl) != SSL_TLSEXT_ERR_ALERT_FATAL;
}

static int select_alpn_protocol(SSL *, const unsigned char **chosen, unsigned char *length,
                                const unsigned char *offered, unsigned offered_size, void *arg)
{
    const struct selection_data *const selection_data = arg;
    const int found =
        SSL_select_next_proto((unsigned char **)chosen, length, selection_data->protocols,
                              selection_data->protocols_size, offered, offered_size);

    return found == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

/* Resumption skips verification, so a ticket is ignored once its client certificate expires. */
static SSL_TICKET_RETURN validate_ticket(SSL *, SSL_SESSION *session, const unsigned char *, size_t,
                                         SSL_TICKET_STATUS status, void *)
{
    if (status != SSL_TICKET_SUCCESS && status != SSL_TICKET_SUCCESS_RENEW)
        return SSL_TICKET_RETURN_IGNORE_RENEW;

    const X509 *const certificate = SSL_SESSION_get0_peer(session);

    return !certificate || ASN1_TIME_cmp_time_t(X509_get0_notAfter(certificate), time(nullptr)) > 0
               ? SSL_TICKET_RETURN_USE
               : SSL_TICKET_RETURN_IGNORE_RENEW;
}

/* ---- Failures ---- */

const char *st__tls_get_error_text(unsigned long code)
{
    const char *const reason =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);

    return reason ? reason : "unknown error";
}

static bool fail_load(struct st__tls_load_job *load, int error, const char *subject,
                      const char *value, const char *message)
{
    load->error = error;
    snprintf(load->message, sizeof load->message, "%s%s%s: %s", subject, *value ? " " : "", value,
             message);
    return false;
}

static bool fail_out_of_memory(struct st__tls_load_job *load)
{
    return fail_load(load, ENOMEM, "TLS context", "", strerror(ENOMEM));
}

/* Reports the oldest queued error, and rewords OpenSSL's unclear messages for PEM files. */
static bool fail_file_load(struct st__tls_load_job *load, const char *subject, const char *path)
{
    const unsigned long code = ERR_peek_error();
    const int library = ERR_GET_LIB(code), reason = ERR_GET_REASON(code);

    if (ERR_SYSTEM_ERROR(code))
        return fail_load(load, reason, subject, path, st__tls_get_error_text(code));
    if (reason == ERR_R_MALLOC_FAILURE)
        return fail_out_of_memory(load);
    if (library == ERR_LIB_PEM && reason == PEM_R_PROBLEMS_GETTING_PASSWORD)
        return fail_load(load, EINVAL, subject, path,
                         "the key is encrypted, and no passphrase is set");
    if ((library == ERR_LIB_PROV && reason == PROV_R_BAD_DECRYPT) ||
        (library == ERR_LIB_PEM && reason == PEM_R_BAD_DECRYPT))
        return fail_load(load, EINVAL, subject, path, "the passphrase is incorrect");
    if (library == ERR_LIB_OSSL_DECODER ||
        (library == ERR_LIB_PEM && reason == PEM_R_NO_START_LINE))
        return fail_load(load, EINVAL, subject, path, "not found in PEM format");
    return fail_load(load, EINVAL, subject, path, st__tls_get_error_text(code));
}

/* ---- Loading ---- */

/* OpenSSL's default callback, except that it fails where that would prompt at the terminal. */
static int get_passphrase(char *buf, int size, int is_writing, void *passphrase)
{
    if (passphrase)
        return PEM_def_callback(buf, size, is_writing, passphrase);
    ERR_clear_error();
    ERR_raise(ERR_LIB_PEM, PEM_R_PROBLEMS_GETTING_PASSWORD);
    return -1;
}

static void set_defaults(SSL_CTX *context)
{
    /* The system configuration can raise the minimum version, but not lower it. */
    if (SSL_CTX_get_min_proto_version(context) < TLS1_2_VERSION)
        SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS | SSL_MODE_NO_AUTO_CHAIN);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, READ_AHEAD_SIZE);
    SSL_CTX_set_default_passwd_cb(context, get_passphrase);

    /* Clients resume by ticket, which costs a server no memory and its VPs no lock. */
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 1);
    SSL_CTX_set_session_ticket_cb(context, nullptr, validate_ticket, nullptr);
    SSL_CTX_set_session_id_context(context, (const unsigned char *)"st", 2);

    /* Names match as in RFC 9525. Any trusted certificate is a trust anchor, root or not. */
    X509_VERIFY_PARAM *const verify_params = SSL_CTX_get0_param(context);

    X509_VERIFY_PARAM_set_hostflags(verify_params, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS |
                                                       X509_CHECK_FLAG_NEVER_CHECK_SUBJECT);
    X509_VERIFY_PARAM_set_flags(verify_params, X509_V_FLAG_PARTIAL_CHAIN);
}

static bool load_trust_store(struct st__tls_load_job *load)
{
    SSL_CTX *const context = load->context;
    const char *const path = load->options->ca_file;

    if (load->options->skip_verification || (!path && load->role == ST_TLS_SERVER))
        return true;
    SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
    if (!path)
        return SSL_CTX_set_default_verify_paths(context) || fail_out_of_memory(load);
    if (!SSL_CTX_load_verify_file(context, path))
        return fail_file_load(load, "CA certificates", path);
    if (load->role == ST_TLS_SERVER) /* the CA names in CertificateRequest */
        SSL_CTX_set_client_CA_list(context, SSL_load_client_CA_file(path));
    return true;
}

static bool set_up_sni_and_alpn(struct st__tls_load_job *load)
{
    SSL_CTX *const context = load->context;
    const char *const list = load->options->protocols ? load->options->protocols : "";
    struct selection_data *const selection_data =
        calloc(1, sizeof *selection_data + strlen(list) + 1);

    if (!selection_data || !SSL_CTX_set_ex_data(context, selection_data_index, selection_data)) {
        free(selection_data);
        return fail_out_of_memory(load);
    }

    const ssize_t size = st__encode_alpn_protocols(selection_data->protocols, list);

    if (size < 0)
        return fail_load(load, EINVAL, "protocols", list, "each name must have 1 to 255 bytes");
    selection_data->protocols_size = (unsigned)size;
    if (load->role == ST_TLS_CLIENT) /* this OpenSSL call returns 0 on success */
        return !SSL_CTX_set_alpn_protos(context, selection_data->protocols,
                                        selection_data->protocols_size) ||
               fail_out_of_memory(load);
    if (*list)
        SSL_CTX_set_alpn_select_cb(context, select_alpn_protocol, selection_data);
    SSL_CTX_set_tlsext_servername_callback(context, handle_server_name);
    if (load->options->certificate_count > 1)
        SSL_CTX_set_cert_cb(context, handle_certificate_lookup, nullptr);
    return true;
}

static bool run_configure_callback(struct st__tls_load_job *load)
{
    const struct st_tls_options *const options = load->options;

    ERR_clear_error();
    if (options->configure && options->configure(load->context, options->arg) < 0)
        return fail_load(load, EINVAL, "configure()", "", st__tls_get_error_text(ERR_peek_error()));
    if (!SSL_CTX_get_default_passwd_cb(load->context))
        SSL_CTX_set_default_passwd_cb(load->context, get_passphrase);

    /* Session callbacks run only in a cache mode, which set_defaults() turned off. */
    if (load->role == ST_TLS_SERVER && SSL_CTX_sess_get_new_cb(load->context) &&
        SSL_CTX_get_session_cache_mode(load->context) == SSL_SESS_CACHE_OFF)
        SSL_CTX_set_session_cache_mode(load->context, SSL_SESS_CACHE_SERVER);
    return true;
}

static bool read_certificate(struct st__tls_load_job *load, SSL *source_ssl,
                             const struct st_tls_certificate *files)
{
    const char *const key_file = files->key_file ? files->key_file : files->chain_file;

    ERR_clear_error();
    SSL_certs_clear(source_ssl);
    if (!SSL_use_certificate_chain_file(source_ssl, files->chain_file))
        return fail_file_load(load, "certificate", files->chain_file);
    if (!SSL_use_PrivateKey_file(source_ssl, key_file, SSL_FILETYPE_PEM) &&
        ERR_GET_LIB(ERR_peek_error()) != ERR_LIB_X509)
        return fail_file_load(load, "private key", key_file);
    if (!SSL_check_private_key(source_ssl))
        return fail_load(load, EINVAL, "private key", key_file, "does not match the certificate");
    return true;
}

static bool set_default_certificate(SSL_CTX *context, SSL *source_ssl)
{
    STACK_OF(X509) *chain = nullptr;

    SSL_get0_chain_certs(source_ssl, &chain);
    return SSL_CTX_use_cert_and_key(context, SSL_get_certificate(source_ssl),
                                    SSL_get_privatekey(source_ssl), chain, 1);
}

/* Each certificate is loaded and checked in a temporary SSL, which does no I/O. */
static bool load_certificates(struct st__tls_load_job *load)
{
    const int count = load->options->certificate_count;
    struct selection_data *const selection_data =
        SSL_CTX_get_ex_data(load->context, selection_data_index);
    SSL *const source_ssl = SSL_new(load->context);
    bool is_loaded = source_ssl || fail_out_of_memory(load);

    for (int i = 0; is_loaded && i < count; i++) {
        if (!read_certificate(load, source_ssl, &load->options->certificates[i]))
            is_loaded = false;
        else if ((i == 0 && !set_default_certificate(load->context, source_ssl)) ||
                 (count > 1 &&
                  !st__certificate_table_add(&selection_data->certificate_table, source_ssl)))
            is_loaded = fail_out_of_memory(load);
    }
    SSL_free(source_ssl);
    if (is_loaded)
        st__certificate_table_sort(&selection_data->certificate_table);
    return is_loaded;
}

void st__tls_load_context(void *job)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    struct st__tls_load_job *const load = job;

    pthread_once(&once, init_openssl);
    ERR_clear_error();
    load->context =
        SSL_CTX_new(load->role == ST_TLS_SERVER ? TLS_server_method() : TLS_client_method());
    if (!load->context) {
        fail_load(load, ENOMEM, "TLS context", "", st__tls_get_error_text(ERR_peek_error()));
    } else {
        set_defaults(load->context);
        if (!load_trust_store(load) || !set_up_sni_and_alpn(load) ||
            !run_configure_callback(load) || !load_certificates(load)) {
            SSL_CTX_free(load->context);
            load->context = nullptr;
        }
    }
    ERR_clear_error();
}
