/* A server's certificates, indexed by their DNS subject alternative names. */
#ifndef ST_CERTIFICATE_TABLE_H
#define ST_CERTIFICATE_TABLE_H

#include <openssl/ssl.h>

/* Zero-initialized. It is read-only after sorting, so VPs can share it. */
struct st__certificate_table {
    struct st__certificate_entry *entries;
    size_t count, capacity;
};

/* Adds the certificate, key and chain of `source_ssl` under each of its DNS names. */
bool st__certificate_table_add(struct st__certificate_table *table, SSL *source_ssl);

/* Must be called after the last st__certificate_table_add(). */
void st__certificate_table_sort(struct st__certificate_table *table);

/* Sets the certificates for the normalized `host` on `ssl`, if any. Returns false on failure. */
bool st__certificate_table_select(const struct st__certificate_table *table, SSL *ssl,
                                  const char *host);

void st__certificate_table_free(struct st__certificate_table *table);

#endif
