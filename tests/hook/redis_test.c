/* hiredis, and the redis example, against redis-server. */
#include "server.h"

#include <hiredis/hiredis.h>
#include <signal.h>

static int port;

static void *open_connection(void)
{
    redisContext *const context = redisConnect("127.0.0.1", port);

    if (!context->err)
        return context;
    redisFree(context);
    return nullptr;
}

static bool send_request(void *context, int delay_ms)
{
    redisReply *const reply = redisCommand(context, "BLPOP nothing %f", delay_ms / 1000.0);
    const bool timed_out = reply && reply->type == REDIS_REPLY_NIL;

    freeReplyObject(reply);
    return timed_out;
}

/* If the server had yet to read the request, the connection is reset rather than closed. */
static bool is_connection_lost(void *connection)
{
    const redisContext *const context = connection;

    return context->err == REDIS_ERR_EOF || strcmp(context->errstr, strerror(ECONNRESET)) == 0;
}

static void close_connection(void *context)
{
    redisFree(context);
}

HOOKED_TEST(hiredis_runs_on_green_threads)
{
    static const struct client hiredis = {open_connection, send_request, is_connection_lost,
                                          close_connection};

    prepare_server_test("redis-server", "redis-server");
    port = reserve_port("PORT");
    start_server("exec redis-server --bind 127.0.0.1 --port $PORT --save '' --hz 100 "
                 "--loglevel warning",
                 SIGKILL);
    wait_for_server(&hiredis);
    check_requests_overlap(&hiredis);
    check_cancelling_a_request(&hiredis);
    check_command("redis -P $PORT a 1 'b c' '%s 2'", "a = 1\nb c = %s 2\n", 0);
    check_command("redis -P $PORT a 2>&1", "redis: each KEY needs a VALUE\n", 2);
    check_server_crash(&hiredis);
    check_command("redis -P $PORT a 1 2>&1", "redis: a: Connection refused\n", 1);
}
