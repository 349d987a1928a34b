/* libpq against PostgreSQL. */
#include "server.h"

#include <postgresql/libpq-fe.h>
#include <signal.h>
#include <stdio.h>

static void *open_connection(void)
{
    PGconn *const connection = PQconnectdb("hostaddr=127.0.0.1 user=test dbname=postgres "
                                           "passfile=none sslmode=disable gssencmode=disable");

    if (PQstatus(connection) == CONNECTION_OK)
        return connection;
    PQfinish(connection);
    return nullptr;
}

static bool send_request(void *connection, int delay_ms)
{
    char query[64];

    snprintf(query, sizeof query, "SELECT pg_sleep(%f), 'done'", delay_ms / 1000.0);

    PGresult *const result = PQexec(connection, query);
    const bool done =
        PQresultStatus(result) == PGRES_TUPLES_OK && strcmp(PQgetvalue(result, 0, 1), "done") == 0;

    PQclear(result);
    return done;
}

static bool is_connection_lost(void *connection)
{
    return PQstatus(connection) == CONNECTION_BAD &&
           strstr(PQerrorMessage(connection), "server closed the connection unexpectedly");
}

static void close_connection(void *connection)
{
    PQfinish(connection);
}

HOOKED_TEST(libpq_runs_on_green_threads)
{
    static const struct client libpq = {open_connection, send_request, is_connection_lost,
                                        close_connection};

    prepare_server_test("initdb", "postgresql");
    reserve_port("PGPORT");
    /* SIGQUIT ends every process at once, and unlike SIGKILL leaves no shared memory behind. */
    start_server("initdb --no-sync --no-locale --auth=trust --username=test data >/dev/null\n"
                 "exec postgres -D data -h 127.0.0.1 -k '' -F -N 220 -c shared_buffers=8MB",
                 SIGQUIT);
    wait_for_server(&libpq);
    check_requests_overlap(&libpq);
    check_cancelling_a_request(&libpq);
    check_server_crash(&libpq);
}
