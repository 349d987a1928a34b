/* The workload of timers.h, with a thread for each timer and each socket. */
#include "timers.h"

#include <st.h>

static void *sleep_repeatedly(void *)
{
    for (double deadline;; record_expiry(deadline))
        REQUIRE(st_usleep(get_next_duration(&deadline) * 1000) == 0);
    return nullptr;
}

static void *echo_byte(void *end)
{
    for (char bytes[16];;) {
        REQUIRE(st_read(end, bytes, sizeof bytes, ST_UTIME_NO_TIMEOUT) == 1);
        REQUIRE(st_write(end, bytes, 1, ST_UTIME_NO_TIMEOUT) == 1);
    }
    return nullptr;
}

int main(int argc, char **argv)
{
    REQUIRE(argc == 2 && st_init() == 0);
    permille = bench_parse_count(argv[1]);
    for (int i = 0, ends[2]; i < SOCKET_PAIR_COUNT; i++) {
        REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && write(ends[0], "", 1) == 1);
        for (int end = 0; end < 2; end++)
            REQUIRE(st_thread_create(echo_byte, st_netfd_open_socket(ends[end]), 0, 0));
    }
    for (int i = 0; i < TIMER_COUNT; i++)
        REQUIRE(st_thread_create(sleep_repeatedly, nullptr, 0, 0));
    st_thread_exit(nullptr);
}
