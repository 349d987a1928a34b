/* Building an SSL_CTX from st_tls_options and the files that they name. */
#ifndef ST_CONTEXT_LOADER_H
#define ST_CONTEXT_LOADER_H

#include "st_tls.h"

#include <openssl/ssl.h>

/* A thread pool job. It stores its error, since st_error_text() belongs to a green thread. */
struct st__tls_load_job {
    enum st_tls_role role;
    const struct st_tls_options *options;

    SSL_CTX *context; /* the result, which keeps no pointer to the options, or nullptr */
    int error;
    char message[400];
};

/* Runs `job`, a struct st__tls_load_job. Blocks the OS thread. */
void st__tls_load_context(void *job);

/* Returns the message for `code`, from OpenSSL's error queue. */
const char *st__tls_get_error_text(unsigned long code);

/* context.c: returns a new reference to the current SSL_CTX, which the caller must free. */
SSL_CTX *st__tls_acquire_ssl_context(st_tls_t context);

/* context.c: accessors for the arguments of st_tls_new(). */
enum st_tls_role st__tls_get_role(st_tls_t context);
bool st__tls_is_verification_enabled(st_tls_t context);

#endif
