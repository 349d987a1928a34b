/*
 * TLS contexts: creation, reloading and destruction. An SSL_CTX is immutable once loaded, so VPs
 * can share it. A reload creates a new one, and each connection keeps a reference to its own.
 */
#include "context_loader.h"
#include "core/runtime.h"
#include "net/net_internal.h"
#include "st_flow.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

struct st_tls {
    pthread_mutex_t lock; /* guards ssl_context and generation; not held across a switch */
    SSL_CTX *ssl_context;
    unsigned long generation; /* of ssl_context; concurrent loads can finish out of order */
    atomic_ulong last_generation;
    atomic_int active_load_count;
    enum st_tls_role role;
    struct st_tls_options options;            /* a deep copy */
    struct st_tls_certificate certificates[]; /* the storage of options.certificates */
};

/* ---- Options ---- */

static int check_options(enum st_tls_role role, const struct st_tls_options *options)
{
    const int count = options->certificate_count;

    if ((role != ST_TLS_CLIENT && role != ST_TLS_SERVER) || count < 0 ||
        (count > 0 && !options->certificates))
        return st__fail(EINVAL);
    if (role == ST_TLS_SERVER && count == 0)
        return st__fail_with_message(
            EINVAL, "a TLS server needs a certificate, but certificate_count is 0");
    if (role == ST_TLS_CLIENT && count > 1)
        return st__fail_with_message(
            EINVAL, "certificate_count is %d, but a TLS client has at most one certificate", count);
    if (options->skip_verification && options->ca_file)
        return st__fail_with_message(EINVAL, "ca_file cannot be combined with skip_verification");
    for (int i = 0; i < count; i++)
        if (!options->certificates[i].chain_file)
            return st__fail_with_message(EINVAL, "certificates[%d].chain_file is NULL", i);
    return 0;
}

static const char *copy_string(const char *text, bool *is_complete)
{
    const char *const copy = text ? strdup(text) : nullptr;

    *is_complete &= copy || !text;
    return copy;
}

static bool copy_options(st_tls_t context, const struct st_tls_options *options)
{
    bool is_complete = true;

    context->options = *options;
    context->options.certificates = context->certificates;
    context->options.ca_file = copy_string(options->ca_file, &is_complete);
    context->options.protocols = copy_string(options->protocols, &is_complete);
    for (int i = 0; i < options->certificate_count; i++) {
        context->certificates[i].chain_file =
            copy_string(options->certificates[i].chain_file, &is_complete);
        context->certificates[i].key_file =
            copy_string(options->certificates[i].key_file, &is_complete);
    }
    return is_complete;
}

/* ---- Loading ---- */

/* A load in progress. Its cleanup also runs if the VP is destroyed while the thread waits. */
struct pending_load {
    struct st__cleanup cleanup;
    struct st__tls_load_job job;
    st_tls_t context;
};

/* Frees the SSL_CTX that is left in the job. A context whose first load failed is freed too. */
static void finish_load(struct st__cleanup *cleanup)
{
    const struct pending_load *const load = ST__CONTAINER_OF(cleanup, struct pending_load, cleanup);

    SSL_CTX_free(load->job.context);
    st__libc.pthread_mutex_lock(&load->context->lock);

    const bool is_loaded = load->context->ssl_context != nullptr;

    pthread_mutex_unlock(&load->context->lock);
    load->context->active_load_count--;
    if (!is_loaded)
        st_tls_destroy(load->context);
}

static void release_load(struct pending_load *load)
{
    if (st__vp)
        st__remove_thread_cleanup(&load->cleanup);
    ST__PRESERVE_ERRNO
        finish_load(&load->cleanup);
}

static int load_and_replace(st_tls_t context, st_utime_t timeout)
{
    [[gnu::cleanup(release_load)]] struct pending_load load = {
        .job = {.role = context->role, .options = &context->options}, .context = context};
    const unsigned long generation = ++context->last_generation;

    context->active_load_count++;
    if (!st__vp)
        return st__fail(EPERM);
    st__push_thread_cleanup(&load.cleanup, finish_load);
    if (st_offload("tls", st__tls_load_context, &load.job, nullptr, timeout) < 0)
        return -1;
    if (!load.job.context)
        return st__fail_with_message(load.job.error, "%s", load.job.message);
    st__libc.pthread_mutex_lock(&context->lock);
    if (generation > context->generation) {
        SSL_CTX *const old_context = context->ssl_context;

        context->ssl_context = load.job.context;
        context->generation = generation;
        load.job.context = old_context;
    }
    pthread_mutex_unlock(&context->lock);
    return 0;
}

int st_tls_reload(st_tls_t context, st_utime_t timeout)
{
    return context ? load_and_replace(context, timeout) : st__fail(EINVAL);
}

/* ---- Creation and destruction ---- */

st_tls_t st_tls_new(enum st_tls_role role, const struct st_tls_options *options, st_utime_t timeout)
{
    static const struct st_tls_options defaults;

    if (!options)
        options = &defaults;
    if (check_options(role, options) < 0)
        return nullptr;

    st_tls_t context = calloc(1, sizeof *context + (size_t)options->certificate_count *
                                                       sizeof *context->certificates);

    if (!context)
        return nullptr;
    pthread_mutex_init(&context->lock, nullptr);
    context->role = role;
    if (copy_options(context, options))
        return load_and_replace(context, timeout) == 0 ? context : nullptr;
    st_tls_destroy(context);
    return st__fail_null(ENOMEM);
}

int st_tls_destroy(st_tls_t context)
{
    if (!context || context->active_load_count > 0)
        return st__fail(context ? EBUSY : EINVAL);
    for (int i = 0; i < context->options.certificate_count; i++) {
        free((void *)context->certificates[i].chain_file);
        free((void *)context->certificates[i].key_file);
    }
    free((void *)context->options.ca_file);
    free((void *)context->options.protocols);
    SSL_CTX_free(context->ssl_context);
    pthread_mutex_destroy(&context->lock);
    free(context);
    return 0;
}

enum st_tls_role st__tls_get_role(st_tls_t context)
{
    return context->role;
}

bool st__tls_is_verification_enabled(st_tls_t context)
{
    return !context->options.skip_verification;
}

SSL_CTX *st__tls_acquire_ssl_context(st_tls_t context)
{
    st__libc.pthread_mutex_lock(&context->lock);

    SSL_CTX *const ssl_context = context->ssl_context;

    SSL_CTX_up_ref(ssl_context);
    pthread_mutex_unlock(&context->lock);
    return ssl_context;
}
