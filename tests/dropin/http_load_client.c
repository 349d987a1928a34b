/* Sends requests to the `server` example of State Threads 1.9, and checks every response. */
#include <err.h>
#include <netinet/in.h>
#include <st.h>
#include <stdlib.h>
#include <string.h>

static constexpr st_utime_t TIMEOUT_US = 60'000'000;

static struct sockaddr_in server;
static long request_count;

static void fetch_page(void)
{
    static const char request[] = "GET / HTTP/1.0\r\n\r\n", status[] = "HTTP/1.0 200 OK\r\n";
    st_netfd_t fd = st_netfd_open_socket(socket(AF_INET, SOCK_STREAM, 0));
    char page[512] = "";

    if (!fd || st_connect(fd, (struct sockaddr *)&server, sizeof server, TIMEOUT_US) < 0 ||
        st_write(fd, request, strlen(request), TIMEOUT_US) < 0 ||
        st_read_fully(fd, page, sizeof page - 1, TIMEOUT_US) < 0 || st_netfd_close(fd) < 0)
        err(1, "a request failed");
    if (strncmp(page, status, strlen(status)) != 0 || !strstr(page, "It worked!</H2>\n"))
        errx(1, "unexpected response: %s", page);
}

static void *run_client(void *unused)
{
    for (long i = 0; i < request_count; i++)
        fetch_page();
    return unused;
}

int main(int argc, char **argv)
{
    if (argc != 4)
        errx(2, "usage: http_load_client PORT CLIENTS REQUESTS");
    server.sin_family = AF_INET;
    server.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    server.sin_port = htons((uint16_t)strtol(argv[1], nullptr, 10));
    request_count = strtol(argv[3], nullptr, 10);

    if (st_init() < 0)
        err(1, "st_init");
    for (long client_count = strtol(argv[2], nullptr, 10); client_count > 0; client_count--)
        if (!st_thread_create(run_client, nullptr, 0, 0))
            err(1, "st_thread_create");
    st_thread_exit(nullptr);
}
