/* Stubs for libst-tls, so that the proxy builds and serves plain TCP without OpenSSL. */
#include <err.h>
#include <st_tls.h>
#include <stdlib.h>

[[noreturn]] static void exit_without_tls(void)
{
    errx(EXIT_FAILURE, "built without TLS: install OpenSSL 3's headers (libssl-dev), and run make");
}

st_tls_t st_tls_new(enum st_tls_role, const struct st_tls_options *, st_utime_t)
{
    exit_without_tls();
}

int st_tls_reload(st_tls_t, st_utime_t)
{
    exit_without_tls();
}

int st_tls_connect(st_stream_t, st_tls_t, const char *, st_utime_t)
{
    exit_without_tls();
}

int st_tls_accept(st_stream_t, st_tls_t, st_utime_t)
{
    exit_without_tls();
}

const char *st_tls_protocol(st_stream_t)
{
    exit_without_tls();
}
