/* The load generator's plain TCP transport. */
#include "transport.h"

#include <sys/socket.h>
#include <unistd.h>

void open_transport(struct transport *)
{
}

void close_transport(struct transport *transport)
{
    close(transport->fd);
}

ssize_t send_bytes(const struct transport *transport, const void *data, size_t size)
{
    return send(transport->fd, data, size, MSG_NOSIGNAL);
}

ssize_t receive_bytes(const struct transport *transport, void *data, size_t size)
{
    return recv(transport->fd, data, size, 0);
}
