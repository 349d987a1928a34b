/* A scanner for the boundaries of TLS records, in input that is split at arbitrary offsets. */
#ifndef ST_RECORD_SCANNER_H
#define ST_RECORD_SCANNER_H

#include <openssl/ssl.h>

/* All zero between two records. */
struct st__tls_record_scanner {
    size_t header_size; /* bytes of the current record's header that have been scanned */
    size_t body_size;   /* bytes of its body that remain, once the header is complete */
};

/*
 * Scans `bytes` up to the end of the `max_count`th record that ends in them. Returns the size
 * scanned, and stores the number of records that ended in `record_count`.
 */
static inline size_t st__tls_scan_records(struct st__tls_record_scanner *scanner, const char *bytes,
                                          size_t size, int max_count, int *record_count)
{
    constexpr size_t LENGTH_OFFSET = 3; /* of the header's last field: 16 bits, big-endian */
    size_t offset = 0;

    for (*record_count = 0; offset < size && *record_count < max_count;) {
        if (scanner->header_size < SSL3_RT_HEADER_LENGTH) {
            if (scanner->header_size++ >= LENGTH_OFFSET)
                scanner->body_size = scanner->body_size << 8 | (unsigned char)bytes[offset];
            offset++;
        } else {
            const size_t skipped_size =
                scanner->body_size < size - offset ? scanner->body_size : size - offset;

            scanner->body_size -= skipped_size;
            offset += skipped_size;
        }
        if (scanner->header_size == SSL3_RT_HEADER_LENGTH && scanner->body_size == 0) {
            scanner->header_size = 0;
            ++*record_count;
        }
    }
    return offset;
}

#endif
