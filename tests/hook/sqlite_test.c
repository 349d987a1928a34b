/* SQLite with contending writers. Its busy handler sleeps while it holds the connection's mutex. */
#include "hooked.h"

#include <sqlite3.h>
#include <stdio.h>

enum : int { WRITER_COUNT = 6, TRANSACTION_COUNT = 10 };

static char path[] = "/tmp/st-sqlite-XXXXXX";
static long tick_count;
static bool should_stop;

static void *count_ticks(void *)
{
    for (; !should_stop; tick_count++)
        st_usleep(MILLISECOND);
    return nullptr;
}

static void wait_for_tick(void)
{
    for (const long initial_count = tick_count; tick_count == initial_count;)
        usleep(500);
}

static void execute_sql(sqlite3 *database, const char *sql)
{
    if (sqlite3_exec(database, sql, nullptr, nullptr, nullptr) != SQLITE_OK)
        FAIL("%s: %s", sql, sqlite3_errmsg(database));
}

/* The SQL function increment_slowly(N), which runs under the connection's recursive mutex. */
static void increment_slowly(sqlite3_context *context, int, sqlite3_value **arguments)
{
    static bool is_running;

    CHECK(!is_running);
    is_running = true;
    wait_for_tick();
    is_running = false;
    sqlite3_result_int(context, sqlite3_value_int(arguments[0]) + 1);
}

static sqlite3 *open_database(void)
{
    sqlite3 *database;

    CHECK_EQ(
        sqlite3_open_v2(path, &database, SQLITE_OPEN_READWRITE | SQLITE_OPEN_FULLMUTEX, nullptr),
        SQLITE_OK);
    CHECK_EQ(sqlite3_busy_timeout(database, TEST_TIMEOUT_US / MILLISECOND), SQLITE_OK);
    CHECK_EQ(sqlite3_create_function(database, "increment_slowly", 1, SQLITE_UTF8, nullptr,
                                     increment_slowly, nullptr, nullptr),
             SQLITE_OK);
    execute_sql(database, "PRAGMA synchronous = OFF");
    return database;
}

/* Opens its own connection if `shared_database` is nullptr. */
static void *run_writer(void *shared_database)
{
    sqlite3 *const database = shared_database ? shared_database : open_database();

    for (int i = 0; i < TRANSACTION_COUNT; i++)
        execute_sql(database, "UPDATE counter SET value = increment_slowly(value)");
    if (!shared_database)
        CHECK_EQ(sqlite3_close(database), SQLITE_OK);
    return nullptr;
}

static int read_counter(sqlite3 *database)
{
    sqlite3_stmt *statement;

    CHECK_EQ(sqlite3_prepare_v2(database, "SELECT value FROM counter", -1, &statement, nullptr),
             SQLITE_OK);
    CHECK_EQ(sqlite3_step(statement), SQLITE_ROW);

    const int value = sqlite3_column_int(statement, 0);

    sqlite3_finalize(statement);
    return value;
}

static void check_writers(bool shares_connection)
{
    st_thread_t writers[WRITER_COUNT], ticker = spawn(count_ticks, nullptr);

    CHECK_EQ(close(mkstemp(path)), 0);

    sqlite3 *const database = open_database();

    execute_sql(database, "CREATE TABLE counter (value); INSERT INTO counter VALUES (0)");
    for (int i = 0; i < WRITER_COUNT; i++)
        writers[i] = spawn(run_writer, shares_connection ? database : nullptr);
    for (int i = 0; i < WRITER_COUNT; i++)
        join(writers[i]);
    CHECK_EQ(read_counter(database), WRITER_COUNT * TRANSACTION_COUNT);
    CHECK_OP(tick_count, >=, WRITER_COUNT * TRANSACTION_COUNT);
    should_stop = true;
    join(ticker);
    CHECK(sqlite3_close(database) == SQLITE_OK && unlink(path) == 0);
}

HOOKED_TEST(sqlite_writers_with_a_connection_each)
{
    check_writers(false);
}

HOOKED_TEST(sqlite_writers_that_share_a_connection)
{
    check_writers(true);
}
