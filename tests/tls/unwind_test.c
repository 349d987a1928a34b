/* OpenSSL callbacks that leave by a C++ exception or by st_thread_exit(). */
#include "fixture.h"

#include "core/vp.h"

/* throw.cc. The second returns true if function(arg) throws. */
[[noreturn]] void throw_exception(void);
bool catch_exception(void *(*function)(void *), void *arg);

static bool is_armed, should_throw;
static void *(*operation)(void *endpoint);

static void leave_callback(int, int, int, const void *, size_t, SSL *, void *)
{
    if (!is_armed)
        return;
    is_armed = false;
    ERR_raise(ERR_LIB_SSL, SSL_R_BAD_LENGTH);
    if (should_throw)
        throw_exception();
    st_thread_exit(nullptr);
}

static int set_callback(SSL_CTX *ssl_context, void *)
{
    SSL_CTX_set_msg_callback(ssl_context, leave_callback);
    return 0;
}

static void *run_operation(void *endpoint)
{
    const struct st__cleanup *const cleanups = st__vp->current->cleanups;

    is_armed = true;
    CHECK(catch_exception(operation, endpoint));
    CHECK(st__vp->current->cleanups == cleanups);
    return nullptr;
}

static void *connect_tls(void *arg)
{
    const struct endpoint *const endpoint = arg;

    return encode_result(
        st_tls_connect(endpoint->stream, endpoint->context, "localhost", TEST_TIMEOUT_US));
}

static void *read_stream(void *endpoint)
{
    return read_one_byte(((struct endpoint *)endpoint)->stream);
}

static void *flush_stream(void *endpoint)
{
    write_and_flush(((struct endpoint *)endpoint)->stream, "x");
    return nullptr;
}

static void *write_vector(void *endpoint)
{
    static char bytes[10'000];
    const struct iovec iov[] = {{bytes, sizeof bytes}, {bytes, sizeof bytes}};

    return encode_result(
        st_stream_writev(((struct endpoint *)endpoint)->stream, iov, COUNT(iov), TEST_TIMEOUT_US));
}

static void *flush_by_reading(void *endpoint)
{
    write_text(((struct endpoint *)endpoint)->stream, "x");
    return read_stream(endpoint);
}

static void *shut_down_stream(void *endpoint)
{
    return encode_result(
        st_stream_shutdown(((struct endpoint *)endpoint)->stream, TEST_TIMEOUT_US));
}

static void *close_stream(void *endpoint)
{
    return encode_result(st_stream_close(((struct endpoint *)endpoint)->stream, TEST_TIMEOUT_US));
}

static st_stream_t copy_target;

static void *copy_from_stream(void *endpoint)
{
    return encode_result(
        st_stream_copy(copy_target, ((struct endpoint *)endpoint)->stream, 1, TEST_TIMEOUT_US));
}

static void check_each_operation(void)
{
    void *(*const operations[])(void *) = {connect_tls,  read_stream,      flush_stream,
                                           write_vector, flush_by_reading, shut_down_stream,
                                           close_stream, copy_from_stream};
    st_tls_t client =
        create_client_context(nullptr, (struct st_tls_options){.configure = set_callback});
    st_tls_t server = create_server_context("server", DEFAULT_OPTIONS);

    for (int i = 0; i < COUNT(operations); i++) {
        struct connection connection = open_plain_connection(client, server);

        operation = operations[i];
        if (operation != connect_tls) {
            run_handshakes(&connection, "localhost");
            check_round_trip(connection);
        }
        copy_target = connection.server.stream;
        if (operation == read_stream || operation == copy_from_stream)
            write_and_flush(connection.server.stream, "x");
        join(spawn(run_operation, &connection.client));
        CHECK(!is_armed);
        CHECK_EQ(ERR_peek_error(), 0);
        CHECK_FAILS(st_stream_read(connection.client.stream, &(char){}, 1, 0), ECONNABORTED);
        CHECK_FAILS(st_stream_close(connection.client.stream, TEST_TIMEOUT_US), ECONNABORTED);
        abort_and_close(connection.server.stream);
    }
    OK(st_tls_destroy(client));
    OK(st_tls_destroy(server));
}

TEST(an_exception_from_a_callback_aborts_the_stream)
{
    should_throw = true;
    check_each_operation();
}

TEST(a_thread_exit_in_a_callback_aborts_the_stream)
{
    check_each_operation();
}
