/* Runs queries concurrently through a connection pool, with MariaDB's blocking client. */
#include "in_order.h"

#include <mariadb/mysql.h>

static const char usage[] =
    "usage: mysql [-H HOST] [-P PORT] [-u USER] [-d DATABASE] [-c COUNT] QUERY...\n"
    "Runs the queries concurrently on MariaDB or MySQL, and prints their rows in argument order.\n"
    "  -H  the server's name or address (127.0.0.1)\n"
    "  -P  its port (3306)\n"
    "  -u  the user (your login name), whose password is taken from $MYSQL_PWD\n"
    "  -d  the database to use\n"
    "  -c  open at most this many connections (4)\n";

static const char *host = "127.0.0.1", *user, *database;
static unsigned port = 3306;
static st_pool_t pool;

static void *open_connection(void *, st_utime_t)
{
    MYSQL *mysql = mysql_init(nullptr);
    if (!mysql)
        errx(EXIT_FAILURE, "out of memory");

    /* Otherwise "localhost" would mean a Unix socket, whatever the port. */
    mysql_options(mysql, MYSQL_OPT_PROTOCOL, &(unsigned){MYSQL_PROTOCOL_TCP});
    mysql_options(mysql, MYSQL_OPT_CONNECT_TIMEOUT, &(unsigned){10});
    if (mysql_real_connect(mysql, host, user, getenv("MYSQL_PWD"), database, port, nullptr, 0))
        return mysql;
    warnx("%s", mysql_error(mysql));
    mysql_close(mysql);
    errno = ECONNREFUSED;
    return nullptr;
}

static void close_connection(void *mysql)
{
    mysql_close(mysql);
}

/* Prints the rows of every result set to `output`. Returns false on an error. */
static bool print_results(MYSQL *mysql, FILE *output)
{
    do {
        MYSQL_RES *result = mysql_store_result(mysql);
        const unsigned column_count = mysql_field_count(mysql);
        if (!result && column_count > 0)
            return false;

        for (MYSQL_ROW row; result && (row = mysql_fetch_row(result));) {
            const unsigned long *sizes = mysql_fetch_lengths(result);
            for (unsigned i = 0; i < column_count; i++) {
                fwrite(row[i] ? row[i] : "NULL", 1, row[i] ? sizes[i] : strlen("NULL"), output);
                fputc(i + 1 < column_count ? '\t' : '\n', output);
            }
        }
        mysql_free_result(result);
    } while (mysql_next_result(mysql) == 0);
    return mysql_errno(mysql) == 0;
}

static bool run_query(char **query, FILE *output)
{
    MYSQL *mysql = st_pool_take(pool, ST_UTIME_NO_TIMEOUT);
    if (!mysql)
        return false;

    const bool succeeded = mysql_query(mysql, *query) == 0 && print_results(mysql, output);
    if (!succeeded)
        warnx("%s: %s", *query, mysql_error(mysql));
    if (succeeded || mysql_ping(mysql) == 0)
        st_pool_give(pool, mysql);
    else
        st_pool_discard(pool, mysql);
    return succeeded;
}

int main(int argc, char **argv)
{
    int max_connections = 4;

    for (int option; (option = get_next_option(argc, argv, "H:P:u:d:c:h", usage)) != -1;) {
        if (option == 'H')
            host = optarg;
        else if (option == 'P')
            port = (unsigned)parse_number("-P", optarg, 1, 65535);
        else if (option == 'u')
            user = optarg;
        else if (option == 'd')
            database = optarg;
        else
            max_connections = parse_number("-c", optarg, 1, 10000);
    }
    if (optind == argc)
        errx(EXIT_USAGE, "give at least one QUERY");

    init_with_hooks();
    pool = st_pool_new(max_connections, open_connection, close_connection, nullptr);
    if (!pool)
        err(EXIT_FAILURE, "cannot start");

    const int status = run_in_order(run_query, argv + optind, argc - optind, 1, 0);
    st_pool_destroy(pool);
    return status;
}
