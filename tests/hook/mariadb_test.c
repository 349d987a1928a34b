/* MariaDB's client library, and the mysql example, against mariadbd. */
#include "server.h"

#include <mariadb/errmsg.h>
#include <mariadb/mysql.h>
#include <signal.h>
#include <stdio.h>

static int port;

static void *open_connection(void)
{
    MYSQL *const mysql = mysql_init(nullptr);

    if (mysql_real_connect(mysql, "127.0.0.1", "test", "", nullptr, (unsigned)port, nullptr, 0))
        return mysql;
    mysql_close(mysql);
    return nullptr;
}

static bool send_request(void *mysql, int delay_ms)
{
    char query[64];

    snprintf(query, sizeof query, "SELECT SLEEP(%f), 'done'", delay_ms / 1000.0);

    MYSQL_RES *const result = mysql_query(mysql, query) == 0 ? mysql_store_result(mysql) : nullptr;
    const bool done = result && strcmp(mysql_fetch_row(result)[1], "done") == 0;

    mysql_free_result(result);
    return done;
}

static bool is_connection_lost(void *mysql)
{
    return mysql_errno(mysql) == CR_SERVER_LOST;
}

static void close_connection(void *mysql)
{
    mysql_close(mysql);
}

HOOKED_TEST(libmariadb_runs_on_green_threads)
{
    static const struct client mariadb = {open_connection, send_request, is_connection_lost,
                                          close_connection};

    prepare_server_test("mariadbd", "mariadb-server");
    port = reserve_port("PORT");
    start_server("exec mariadbd --no-defaults --datadir=$PWD --tmpdir=$PWD --socket=$PWD/socket "
                 "--bind-address=127.0.0.1 --port=$PORT --skip-name-resolve --skip-grant-tables "
                 "--skip-innodb --default-storage-engine=MyISAM --max-connections=300 "
                 "--back-log=300 --secure-file-priv=$PWD",
                 SIGKILL);
    wait_for_server(&mariadb);
    check_requests_overlap(&mariadb);
    check_cancelling_a_request(&mariadb);
    check_command("mysql -P $PORT -c 2 'SELECT SLEEP(0.05), NULL' 'DO 1' 'SELECT 2 UNION SELECT 3'",
                  "0\tNULL\n2\n3\n", 0);
    check_command("mysql -P $PORT -c 1 'SELECT nothing' 'SELECT 1' 2>/dev/null", "1\n", 1);
    check_command("mysql -P $PORT -c 1 'KILL CONNECTION_ID()' 'DO 0' 'SELECT 1' 2>/dev/null", "1\n",
                  1);
    check_command("MYSQL_UNIX_PORT=$PWD/none mysql -H localhost -P $PORT 'SELECT 1'", "1\n", 0);
    check_server_crash(&mariadb);
    check_command("mysql -P $PORT 'SELECT 1' 2>&1 | grep -c \"Can't connect\"", "1\n", 0);
    mysql_library_end();
}
