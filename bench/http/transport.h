/* The load generator's I/O on a blocking socket: transport_plain.c or transport_tls.c. */
#ifndef TRANSPORT_H
#define TRANSPORT_H

#include <sys/types.h>

struct transport {
    int fd;
    struct ssl_st *session;
};

/* Initializes `transport`, whose `fd` has just connected. */
void open_transport(struct transport *transport);
void close_transport(struct transport *transport);

ssize_t send_bytes(const struct transport *transport, const void *data, size_t size);
ssize_t receive_bytes(const struct transport *transport, void *data, size_t size);

#endif
