/* Contexts: loading, reloading, and sharing among VPs. */
#include "fixture.h"

#include <limits.h>
#include <semaphore.h>
#include <st_flow.h>
#include <stdatomic.h>
#include <stdio.h>

static void check_load_fails(enum st_tls_role role, struct st_tls_options options, int error,
                             const char *expected_text)
{
    CHECK_NULL(st_tls_new(role, &options, TEST_TIMEOUT_US), error);
    CHECK_CONTAINS(st_error_text(), expected_text);
}

static void check_files_rejected(const char *chain, const char *key, int error,
                                 const char *expected_text)
{
    const struct st_tls_certificate files = {get_certificate_path(chain),
                                             key ? get_certificate_path(key) : nullptr};

    check_load_fails(ST_TLS_SERVER,
                     (struct st_tls_options){.certificates = &files, .certificate_count = 1}, error,
                     expected_text);
}

TEST(a_load_error_names_the_file_and_the_cause)
{
    check_files_rejected("absent.crt", "server.key", ENOENT, "absent.crt: No such file");
    check_files_rejected("server.crt", "absent.key", ENOENT, "absent.key: No such file");
    check_files_rejected("server.key", "server.key", EINVAL, "server.key: not found in PEM");
    check_files_rejected("server.crt", nullptr, EINVAL, "server.crt: not found in PEM");
    check_files_rejected("server.crt", "www.key", EINVAL,
                         "www.key: does not match the certificate");
    check_files_rejected("server.crt", "rsa.key", EINVAL,
                         "rsa.key: does not match the certificate");
    check_files_rejected("server.crt", "locked.key", EINVAL,
                         "locked.key: the key is encrypted, and no passphrase is set");
    check_load_fails(ST_TLS_CLIENT,
                     (struct st_tls_options){.ca_file = get_certificate_path("absent")}, ENOENT,
                     "absent: No such file");
    check_load_fails(ST_TLS_CLIENT,
                     (struct st_tls_options){.ca_file = get_certificate_path("config")}, EINVAL,
                     "config: no certificate");
}

static int set_invalid_cipher_list(SSL_CTX *ssl_context, void *)
{
    return SSL_CTX_set_cipher_list(ssl_context, "none-such") ? 0 : -1;
}

TEST(invalid_options_are_rejected_with_a_message)
{
    const struct st_tls_certificate certificates[2] = {{0}};
    char long_protocol[257] = "";
    const char *const lists[] = {"h2,", ",h2", "a,,b", " ", long_protocol};

    check_load_fails(ST_TLS_SERVER, DEFAULT_OPTIONS, EINVAL, "needs a certificate");
    check_load_fails(ST_TLS_CLIENT,
                     (struct st_tls_options){.certificates = certificates, .certificate_count = 2},
                     EINVAL, "at most one");
    check_load_fails(ST_TLS_SERVER,
                     (struct st_tls_options){.certificates = certificates, .certificate_count = 2},
                     EINVAL, "certificates[0].chain_file is NULL");
    check_load_fails(ST_TLS_CLIENT, (struct st_tls_options){.ca_file = "x", .skip_verification = 1},
                     EINVAL, "skip_verification");
    check_load_fails(
        ST_TLS_CLIENT,
        (struct st_tls_options){.skip_verification = 1, .configure = set_invalid_cipher_list},
        EINVAL, "no cipher match");
    memset(long_protocol, 'p', 256);
    for (int i = 0; i < COUNT(lists); i++)
        check_load_fails(ST_TLS_CLIENT,
                         (struct st_tls_options){.skip_verification = 1, .protocols = lists[i]},
                         EINVAL, "1 to 255 bytes");
    CHECK_NULL(st_tls_new(ST_TLS_SERVER, &(struct st_tls_options){.certificate_count = 1}, 0),
               EINVAL);
    CHECK_FAILS(st_tls_reload(nullptr, TEST_TIMEOUT_US), EINVAL);
    CHECK_FAILS(st_tls_destroy(nullptr), EINVAL);
}

static void check_server_certificate(st_tls_t client, st_tls_t server, const char *name)
{
    const struct connection connection = connect_and_handshake(client, server, "localhost");

    check_round_trip(connection);
    CHECK_TEXT(get_peer_common_name(connection.client.stream), name);
    abort_connection(connection);
}

static int set_passphrase(SSL_CTX *ssl_context, void *passphrase)
{
    SSL_CTX_set_default_passwd_cb(ssl_context, nullptr);
    SSL_CTX_set_default_passwd_cb_userdata(ssl_context, passphrase);
    return 0;
}

TEST(a_key_may_share_the_file_or_have_a_passphrase)
{
    const struct st_tls_certificate files[] = {
        {get_certificate_path("both.pem"), nullptr},
        {get_certificate_path("server.crt"), get_certificate_path("locked.key")}};
    st_tls_t client = create_client_context(nullptr, DEFAULT_OPTIONS);

    for (int i = 0; i < COUNT(files); i++) {
        st_tls_t server =
            create_server_context(nullptr, (struct st_tls_options){.certificates = &files[i],
                                                                   .certificate_count = 1,
                                                                   .configure = set_passphrase,
                                                                   .arg = "sesame"});

        check_server_certificate(client, server, "server");
        st_tls_destroy(server);
    }
    st_tls_destroy(client);
}

static void replace_symlink(const char *path, const char *name)
{
    char target[PATH_MAX];

    unlink(path);
    CHECK(realpath(get_certificate_path(name), target));
    CHECK_EQ(symlink(target, path), 0);
}

TEST(a_reload_changes_only_later_handshakes)
{
    char temp_directory[] = "/tmp/st-tls-XXXXXX", chain[64], key[64];

    CHECK(mkdtemp(temp_directory));
    snprintf(chain, sizeof chain, "%s/chain", temp_directory);
    snprintf(key, sizeof key, "%s/key", temp_directory);
    replace_symlink(chain, "server.crt");
    replace_symlink(key, "server.key");

    const struct st_tls_certificate files = {chain, key};
    st_tls_t client = create_client_context(nullptr, DEFAULT_OPTIONS);
    st_tls_t server = create_server_context(
        nullptr, (struct st_tls_options){.certificates = &files, .certificate_count = 1});
    const struct connection old_connection = connect_and_handshake(client, server, "localhost");

    replace_symlink(chain, "renewed.crt");
    CHECK_FAILS(st_tls_reload(server, TEST_TIMEOUT_US), EINVAL);
    check_server_certificate(client, server, "server");
    replace_symlink(key, "renewed.key");
    CHECK_EQ(st_tls_reload(server, TEST_TIMEOUT_US), 0);
    check_server_certificate(client, server, "renewed");
    check_round_trip(old_connection);

    abort_connection(old_connection);
    st_tls_destroy(client);
    st_tls_destroy(server);
    CHECK(unlink(chain) == 0 && unlink(key) == 0 && rmdir(temp_directory) == 0);
}

static int try_to_destroy(SSL_CTX *, void *context)
{
    if (*(st_tls_t *)context)
        CHECK_FAILS(st_tls_destroy(*(st_tls_t *)context), EBUSY);
    return 0;
}

TEST(destroy_fails_with_ebusy_during_a_reload)
{
    st_tls_t context = nullptr;

    context = create_client_context(
        nullptr, (struct st_tls_options){.configure = try_to_destroy, .arg = &context});
    CHECK_EQ(st_tls_reload(context, TEST_TIMEOUT_US), 0);
    CHECK_EQ(st_tls_destroy(context), 0);
}

/* The second load is slow, and unlike the others it allows only TLS 1.2. */
static st_tls_t reloaded_context;
static sem_t second_load_started, second_load_released;

static int block_second_load(SSL_CTX *ssl_context, void *load_count)
{
    if (++*(atomic_int *)load_count != 2)
        return 0;
    sem_post(&second_load_started);
    sem_wait(&second_load_released);
    return restrict_to_tls12(ssl_context, nullptr);
}

static void *reload_context(void *)
{
    return encode_result(st_tls_reload(reloaded_context, TEST_TIMEOUT_US));
}

TEST(a_slow_reload_does_not_undo_a_later_one)
{
    atomic_int load_count = 0;
    st_tls_t server = create_server_context("server", DEFAULT_OPTIONS);

    CHECK(sem_init(&second_load_started, 0, 0) == 0 && sem_init(&second_load_released, 0, 0) == 0);
    reloaded_context = create_client_context(
        nullptr, (struct st_tls_options){.configure = block_second_load, .arg = &load_count});

    st_thread_t slow_thread = spawn_and_run(reload_context, nullptr);

    while (sem_trywait(&second_load_started) < 0)
        st_usleep(MILLISECOND);
    CHECK_EQ(st_tls_reload(reloaded_context, TEST_TIMEOUT_US), 0);
    sem_post(&second_load_released);
    CHECK_EQ(join(slow_thread), 0);

    const struct connection connection =
        connect_and_handshake(reloaded_context, server, "localhost");

    CHECK_EQ(SSL_version(st_tls_openssl(connection.client.stream)), TLS1_3_VERSION);
    abort_connection(connection);
    st_tls_destroy(server);
}

static st_tls_t last_client, last_server;

static void run_handshake_at_exit(void)
{
    check_server_certificate(last_client, last_server, "server");
}

/* The atexit handler runs after OpenSSL's, and simulates a VP that is still running. */
static void exit_with_tls_in_use(void)
{
    CHECK_EQ(atexit(run_handshake_at_exit), 0);
    last_client = create_client_context(nullptr, DEFAULT_OPTIONS);
    last_server = create_server_context("server", DEFAULT_OPTIONS);
    exit(0);
}

TEST(tls_works_while_the_process_exits)
{
    const struct child_result child_result = run_in_child(exit_with_tls_in_use);

    CHECK_EXIT_STATUS(child_result, 0);
}

TEST(a_context_can_be_destroyed_during_a_handshake)
{
    const struct st_tls_certificate certificates[] = {get_certificate_files("www"),
                                                      get_certificate_files("server")};
    const struct st_tls_options options = {certificates, 2, .protocols = "h2"};
    struct connection connection = open_plain_connection(
        create_client_context(nullptr, (struct st_tls_options){.protocols = "h2"}),
        create_server_context(nullptr, options));
    st_thread_t thread = spawn_and_run(accept_tls, &connection.server);

    CHECK_EQ(st_tls_destroy(connection.server.context), 0);
    CHECK_EQ(st_tls_connect(connection.client.stream, connection.client.context, "localhost",
                            TEST_TIMEOUT_US),
             0);
    join(thread);
    check_round_trip(connection);
    CHECK_TEXT(st_tls_protocol(connection.client.stream), "h2");
    abort_connection(connection);
    st_tls_destroy(connection.client.context);
}

static int handshake_and_reload(int index, void *arg)
{
    const st_tls_t *const contexts = arg;

    for (int round = 0; round < 10; round++) {
        check_server_certificate(contexts[0], contexts[1], "server");
        if (round % 3 == index)
            CHECK_EQ(st_tls_reload(contexts[round % 2], TEST_TIMEOUT_US), 0);
    }
    return 0;
}

TEST(several_vps_share_contexts_and_reload_them)
{
    const struct st_tls_certificate certificates[] = {get_certificate_files("www"),
                                                      get_certificate_files("server")};
    st_tls_t contexts[] = {
        create_client_context(nullptr, DEFAULT_OPTIONS),
        create_server_context(nullptr, (struct st_tls_options){.certificates = certificates,
                                                               .certificate_count = 2})};

    CHECK_EQ(st_vp_run(3, handshake_and_reload, contexts), 0);
    CHECK_EQ(st_tls_destroy(contexts[0]), 0);
    CHECK_EQ(st_tls_destroy(contexts[1]), 0);
}
