/* Sets and gets keys with hiredis's blocking interface, on a connection for each key. */
#include "in_order.h"

#include <hiredis/hiredis.h>

static const char usage[] = "usage: redis [-H HOST] [-P PORT] KEY VALUE [KEY VALUE]...\n"
                            "Sets each key in Redis, gets it, and prints the value.\n"
                            "  -H  the server's name or address (127.0.0.1)\n"
                            "  -P  its port (6379)\n";

constexpr int MAX_CONNECTION_COUNT = 100;

static const char *host = "127.0.0.1";
static int port = 6379;

/* Returns `reply` if it has type `type`. Otherwise logs it, frees it and returns nullptr. */
static redisReply *expect_reply(redisContext *redis, const char *key, redisReply *reply, int type)
{
    if (reply && reply->type == type)
        return reply;
    warnx("%s: %s", key, !reply ? redis->errstr : reply->str ? reply->str : "unexpected reply");
    freeReplyObject(reply);
    return nullptr;
}

static bool set_and_get(char **pair, FILE *output)
{
    const struct timeval timeout = {.tv_sec = 10};
    const char *key = pair[0], *value = pair[1];
    redisContext *redis = redisConnectWithTimeout(host, port, timeout);
    if (!redis)
        errx(EXIT_FAILURE, "out of memory");
    if (redis->err || redisSetTimeout(redis, timeout) != REDIS_OK) {
        warnx("%s: %s", key, redis->errstr);
        redisFree(redis);
        return false;
    }

    redisReply *set_reply =
        expect_reply(redis, key, redisCommand(redis, "SET %s %s", key, value), REDIS_REPLY_STATUS);
    redisReply *get_reply =
        set_reply ? expect_reply(redis, key, redisCommand(redis, "GET %s", key), REDIS_REPLY_STRING)
                  : nullptr;
    const bool succeeded = get_reply && fprintf(output, "%s = %s\n", key, get_reply->str) > 0;

    freeReplyObject(set_reply);
    freeReplyObject(get_reply);
    redisFree(redis);
    return succeeded;
}

int main(int argc, char **argv)
{
    for (int option; (option = get_next_option(argc, argv, "+H:P:h", usage)) != -1;) {
        if (option == 'H')
            host = optarg;
        else
            port = parse_number("-P", optarg, 1, 65535);
    }
    if (optind == argc)
        errx(EXIT_USAGE, "give at least one KEY and VALUE");
    if ((argc - optind) % 2 != 0)
        errx(EXIT_USAGE, "each KEY needs a VALUE");

    init_with_hooks();
    return run_in_order(set_and_get, argv + optind, argc - optind, 2, MAX_CONNECTION_COUNT);
}
