/*
 * A mock transport that behaves as TLS does: it transforms the bytes, buffers read-ahead input, and
 * requires a retried write to repeat the same bytes.
 */
#ifndef TEST_SCRAMBLE_H
#define TEST_SCRAMBLE_H

#include "../support.h"

#include <transport.h>

struct scrambler {
    struct st__transport transport;
    int osfd;
    struct record {
        size_t start, end;
        char bytes[20000];
    } in, out;
};

static inline ssize_t scrambler_read(struct st__transport *transport, void *buf, size_t size)
{
    struct scrambler *const self = (struct scrambler *)transport;
    struct record *const in = &self->in;
    size_t total_size = 0;

    transport->retry_events = POLLIN;
    if (in->start == in->end) {
        const ssize_t read_size = read(self->osfd, in->bytes, sizeof in->bytes);

        if (read_size <= 0)
            return read_size;
        in->start = 0;
        in->end = (size_t)read_size;
    }
    for (; total_size < size && in->start < in->end; total_size++)
        ((char *)buf)[total_size] = (char)~in->bytes[in->start++];
    return (ssize_t)total_size;
}

static inline ssize_t scrambler_write(struct st__transport *transport, const struct iovec *iov,
                                      int count)
{
    struct scrambler *const self = (struct scrambler *)transport;
    struct record *const out = &self->out;
    const size_t committed = out->end;
    size_t size = 0;

    transport->retry_events = POLLOUT;
    for (int i = 0; i < count; i++) {
        for (size_t j = 0; j < iov[i].iov_len && size < sizeof out->bytes; j++, size++) {
            const char byte = (char)~((const char *)iov[i].iov_base)[j];

            CHECK(size >= committed || out->bytes[size] == byte);
            out->bytes[size] = byte;
        }
    }
    CHECK(size > 0 && size >= committed);
    for (out->end = size; out->start < size;) {
        const ssize_t sent_size = write(self->osfd, out->bytes + out->start, size - out->start);

        if (sent_size < 0)
            return -1;
        out->start += (size_t)sent_size;
    }
    out->start = out->end = 0;
    return (ssize_t)size;
}

static inline int scrambler_shutdown(struct st__transport *transport)
{
    CHECK_EQ(((struct scrambler *)transport)->out.end, 0);
    return 0;
}

static inline void scrambler_destroy(struct st__transport *transport)
{
    free(transport);
}

static inline void attach_scrambler(st_stream_t stream)
{
    struct scrambler *const self = calloc(1, sizeof *self);

    CHECK(self);
    self->transport = (struct st__transport){.read = scrambler_read,
                                             .write = scrambler_write,
                                             .shutdown = scrambler_shutdown,
                                             .destroy = scrambler_destroy};
    self->osfd = st_netfd_fileno(st_stream_netfd(stream));
    CHECK_EQ(st__stream_attach(stream, &self->transport), 0);
    CHECK(st__stream_get_transport(stream) == &self->transport);
}

#endif
