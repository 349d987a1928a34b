/*
 * Binds an ephemeral loopback port, prints it, and keeps it bound until killed. It never listens,
 * so a server that cannot bind port 0 may bind the same one with SO_REUSEADDR.
 */
#include <err.h>
#include <netinet/in.h>
#include <stdio.h>
#include <unistd.h>

int main(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    const int fd = socket(AF_INET, SOCK_STREAM, 0);

    if (fd < 0 || bind(fd, (struct sockaddr *)&address, size) < 0 ||
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
        getsockname(fd, (struct sockaddr *)&address, &size) < 0)
        err(1, "cannot bind an ephemeral port on 127.0.0.1");
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);
    return pause();
}
